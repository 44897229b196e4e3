"""DeepSpeed's engine. usage: zero.py BACKEND STAGE PRECISION. On Gloo it is a plain script."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from common import digest, report
from deepspeed import ops

import regroup.torch

ACCUMULATION, STEPS = 2, 8
backend, stage, precision = sys.argv[1:]
ops.__compatible_ops__.clear()  # Or it would compile an all_reduce of its own.
dist.init_process_group(backend)
training = regroup.torch.Training() if backend == "regroup" else None
torch.manual_seed(0)
net = torch.nn.Sequential(
    torch.nn.Linear(3, 600),
    torch.nn.Dropout(0.1),
    torch.nn.Linear(600, 600),
    torch.nn.Linear(600, 1),
)
groups = [{"params": net[0].parameters()}, {"params": net[2:].parameters(), "weight_decay": 0}]
engine, *_ = deepspeed.initialize(
    model=net,
    optimizer=torch.optim.AdamW(groups, lr=0.001),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 1000},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
        "bf16": {"enabled": precision == "bfloat16"},
    },
)


def train(microbatches):
    for id in microbatches:
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(id))
        x = x.to(getattr(torch, precision))
        engine.backward((engine(x) - x[:, :1]).square().mean())
        engine.step()


if training:
    training.protect(engine)
    training.run(STEPS, lambda step: train(step.microbatches))
else:
    for step in range(STEPS):
        first = (step * dist.get_world_size() + dist.get_rank()) * ACCUMULATION
        train(range(first, first + ACCUMULATION))
    dist.barrier()
report(bits=digest(list(net.parameters()), engine.global_steps, engine.get_lr()))

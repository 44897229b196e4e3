"""usage: trainer.py ddp|fsdp|replica|tp STEPS

Trains a small model with dropout, and writes a digest of all its state to the file "result".
fsdp shards it over pairs of ranks. tp is replica, with the hidden layer split over pairs.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # Or the first optimizer would, for seconds, while peers wait.
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import regroup.torch
from regroup.torch import mpu

kind, steps = sys.argv[1], int(sys.argv[2])
is_exact = kind in ("replica", "tp")

dist.init_process_group("regroup")
if kind == "tp":
    mpu.initialize_model_parallel(2, 1)
training = regroup.torch.Training(6 if is_exact else None)
torch.manual_seed(mpu.get_tensor_model_parallel_rank() if kind == "tp" else 0)
model = nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 4))
if kind == "ddp":
    model = DistributedDataParallel(model)
elif kind == "fsdp":
    shape = (dist.get_world_size() // 2, 2)
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))
elif kind == "tp":
    for parameter in model.parameters():
        parameter.tensor_model_parallel = True
if is_exact:
    optimizer = regroup.torch.ReplicaOptimizer(
        model.parameters(), optim.AdamW, lr=0.01, max_norm=1, exact=True
    )
else:
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
training.protect(model, optimizer, scheduler)


def loss_of(seed: int) -> torch.Tensor:
    torch.manual_seed(seed)
    x = torch.randn(8, 16)
    y = model(x)
    if kind == "tp":
        whole = y.detach().clone()
        dist.all_reduce(whole, group=mpu.get_tensor_model_parallel_group())
        y = y + (whole - y.detach())
    return (y - x[:, :4].sin()).square().mean()


def train(step: regroup.torch.Step) -> None:
    if dist.get_world_size() < int(os.environ["WORLD_SIZE"]):
        time.sleep(1)  # Or the steps would run out while a new worker imports PyTorch.
    if not is_exact:
        optimizer.zero_grad()
        for microbatch in step.microbatches:
            step.backward(loss_of(step.seed(microbatch)))
        optimizer.step()
    else:
        for microbatch in step.microbatches:
            loss = loss_of(step.seed(microbatch))
            loss.backward()
            optimizer.accumulate(step, loss)
        optimizer.step(step)
    step.on_update(scheduler.step)


def save() -> None:
    tensors = list(model.state_dict().values())
    if not is_exact:
        tensors += [each for state in optimizer.state.values() for each in state.values()]
    tensors = [each.to_local() if hasattr(each, "to_local") else each for each in tensors]
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()
    digests = [""] * dist.get_world_size()
    dist.all_gather_object(digests, digest)
    draft = Path(f"result.{os.getpid()}")
    draft.write_text(f"{sorted(set(digests))} {scheduler.get_last_lr()}")
    draft.replace("result")


training.run(steps, train)
training.once(save)

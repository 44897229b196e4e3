"""Times a step of megatron-core's GPT on GPUs, with Megatron's optimizer on NCCL or with Regroup's.

usage: regroup run -n RANKS -- python megatron_step.py {nccl | regroup}
"""

import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from regroup.torch import Training, megatron, mpu

VOCABULARY, LENGTH, ROWS, PASSES, STEPS = 32768, 1024, 8, 2, 12


def build(make_optimizer: Callable[..., Any]) -> tuple[Any, Any]:
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    sizes = {"num_layers": 24, "hidden_size": 1024, "num_attention_heads": 8}
    config = TransformerConfig(**sizes, **precision, finalize_model_grads_func=finalize_model_grads)
    gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    overlaps = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True, **overlaps
    )
    model = DistributedDataParallel(config, buckets, Float16Module(config, gpt))
    config.no_sync_func = model.no_sync
    settings = OptimizerConfig(lr=1e-4, use_distributed_optimizer=True, **precision)
    return model, make_optimizer(settings, [model])


def forward(_: Iterator[None], model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
    text = torch.randint(VOCABULARY, (ROWS, LENGTH), device="cuda")
    positions = torch.arange(LENGTH, device="cuda").expand(ROWS, -1)
    return model(text, positions, None, labels=text), lambda losses: (losses.mean(), {})


def train(*_: object) -> None:
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=itertools.repeat(None),
        model=[model],
        num_microbatches=PASSES,
        seq_length=LENGTH,
        micro_batch_size=ROWS,
    )
    optimizer.step()
    ends.append(time.perf_counter())


ends: list[float] = []
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
if sys.argv[1] == "regroup":
    mpu.initialize()
    training = Training(PASSES * dist.get_world_size())
    megatron.initialize()
    model, optimizer = build(functools.partial(megatron.DistributedOptimizer, training))
    training.run(STEPS, train)
else:
    store = f"file://{os.environ['REGROUP_RUN_DIR']}/store"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("nccl", store, rank=rank, world_size=size)
    parallel_state.initialize_model_parallel()
    model, optimizer = build(get_megatron_optimizer)
    for _step in range(STEPS):
        train()
seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[2:]))
print(f"a step takes {1000 * seconds:.1f} ms on {sys.argv[1]}")

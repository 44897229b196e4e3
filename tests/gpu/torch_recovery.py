"""Takes a large sharded optimizer through each kind of recovery, and compares it with PyTorch's.

Run it on three ranks with one warm spare, no restarts and a checkpoint folder.
"""

import argparse
import os
import subprocess
import time
from pathlib import Path

import torch
import torch.distributed as dist

from regroup.torch import ReplicaOptimizer, Training

FAULTS = "kill@rank=1,step=5,point=vote;kill@rank=2,step=7,point=vote"
STEPS, MICROBATCHES, SETTINGS = 8, 6, {"lr": 0.01, "eps": 1e-3}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("launcher", help="the path of `regroup`")
parser.add_argument("--device", default="cuda")
args = parser.parse_args()
IS_CUDA = args.device == "cuda"
COUNT = 1 << (25 if IS_CUDA else 12)  # A repair of that size goes from device to device.
RUN_DIR = Path(os.environ["REGROUP_RUN_DIR"])
os.environ.update(REGROUP_INJECT=FAULTS)
if IS_CUDA:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def make_model():
    return torch.nn.ParameterList([torch.linspace(-1, 1, COUNT, device=args.device)])


def loss_of(model, id):
    return (model[0] - id % 5).square().sum()


def await_file(name):
    deadline = time.monotonic() + 60
    while not (RUN_DIR / name).exists():
        assert time.monotonic() < deadline, f"there is no file '{name}'"
        time.sleep(0.01)


def read_garbage():
    """Rank 0 aborts while the others are in their kernels, which then end with no error."""
    count, rank = torch.ones(1 << 20, device=args.device), dist.get_rank()
    if rank == 0:
        await_file("launched-1"), await_file("launched-2")
        job.abort("a test")
    work = dist.all_reduce(count, async_op=True)
    (RUN_DIR / f"launched-{rank}").touch()
    work.wait()
    assert count.eq(3).all()


def fill_the_cache():
    """The two ranks that will survive leave all free memory in PyTorch's cache."""
    dist.barrier()
    for rank in (1, 0):
        if rank == dist.get_rank():
            free, _ = torch.cuda.mem_get_info()
            torch.empty(free // (rank + 1) - (1 << 26), dtype=torch.uint8, device="cuda")
        dist.barrier()


def train(step):
    if step.number == 2 and job.generation == 0:
        read_garbage()
    if step.number == 3 and dist.get_rank() == 0:
        await_file("spare")
        subprocess.run([args.launcher, "ctl", "checkpoint-now", RUN_DIR], check=True)
    for id in step.microbatches:
        step.backward(loss_of(model, id))
    if step.number == 7 and dist.get_world_size() == 3 and IS_CUDA:
        fill_the_cache()
    optimizer.step()


dist.init_process_group("regroup")
training, model = Training(MICROBATCHES), make_model()
job = training.job
optimizer = ReplicaOptimizer(model.parameters(), torch.optim.AdamW, **SETTINGS)
training.protect(model, optimizer)
if job.options.rank is None:
    (RUN_DIR / "spare").touch()
training.run(STEPS, train)

twin = make_model()
reference = torch.optim.AdamW(twin.parameters(), **SETTINGS)
for first in range(0, STEPS * MICROBATCHES, MICROBATCHES):
    for id in range(first, first + MICROBATCHES):
        (loss_of(twin, id) / MICROBATCHES).backward()
    reference.step()
    reference.zero_grad()
torch.testing.assert_close(model[0], twin[0], rtol=0, atol=1e-4)
assert dist.get_world_size() == 2 and job.generation >= 3
assert list(Path(job.options.checkpoint_dir).glob("step-0000000[3-7]*/manifest.json"))
print("the checks of recoveries have passed")

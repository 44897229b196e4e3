"""Trains one small DDP model until it is killed, under any of three kinds of fault tolerance:

    torch_trainer.py regroup
    torch_trainer.py torchrun
    torch_trainer.py torchft RANK RANKS HEARTBEAT_MS GLOO_TIMEOUT_MS    # and TORCHFT_LIGHTHOUSE

Each worker logs the steps that it commits to log/PID.jsonl, as regroup-train does.
"""

import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT_EVERY = 10


class Trainer:
    def __init__(self, log: TextIO) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.file = log

    def compute(self, wrapped: nn.Module, weight: float = 1) -> None:
        self.optimizer.zero_grad()
        (wrapped(torch.randn(32, 128)).square().mean() * weight).backward()

    def log(self, step: int, generation: int, rank: int, world: int) -> None:
        line = {"step": step, "generation": generation, "rank": rank, "world": world}
        print(json.dumps(line | {"pid": os.getpid(), "time": time.monotonic()}), file=self.file)

    def state_dict(self) -> dict[str, object]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, object]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def with_regroup(trainer: Trainer) -> None:
    import regroup.torch

    dist.init_process_group("regroup")
    training = regroup.torch.Training()
    wrapped = DistributedDataParallel(trainer.model)
    training.protect(wrapped, trainer.optimizer)

    def attempt(step: regroup.torch.Step) -> None:
        job = training.job
        trainer.compute(wrapped, step.weight)
        trainer.optimizer.step()
        trainer.log(step.number, job.generation, job.rank, job.world_size)

    training.run(10**9, attempt)


def with_torchrun(trainer: Trainer) -> None:
    dist.init_process_group("gloo")
    restarts, checkpoint, done = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), Path("saved"), 0
    if checkpoint.exists():
        done, state = torch.load(checkpoint)
        trainer.load_state_dict(state)
    wrapped = DistributedDataParallel(trainer.model)
    for step in itertools.count(done + 1):
        trainer.compute(wrapped)
        trainer.optimizer.step()
        trainer.log(step, restarts, dist.get_rank(), dist.get_world_size())
        if dist.get_rank() == 0 and step % CHECKPOINT_EVERY == 0:
            torch.save((step, trainer.state_dict()), "saving")
            Path("saving").replace(checkpoint)


def with_torchft(trainer: Trainer, rank: int, ranks: int, heartbeat: int, timeout: int) -> None:
    """Each worker is a replica group of its own, which is what lets the others go on."""
    import torchft  # type: ignore[import-not-found]

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(milliseconds=timeout)),
        load_state_dict=trainer.load_state_dict,
        state_dict=trainer.state_dict,
        min_replica_size=ranks - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"worker_{rank}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=heartbeat),
    )
    parameters = list(trainer.model.parameters())
    while True:
        manager.start_quorum()
        trainer.compute(trainer.model)
        # One bucket, by hand: the DDP wrapper of torchft 0.2.0 raises if an all_reduce fails.
        bucket = torch.cat([each.grad.flatten() for each in parameters])
        manager.allreduce(bucket).wait()
        for each, part in zip(parameters, bucket.split([each.numel() for each in parameters])):
            each.grad = part.view_as(each)
        if manager.should_commit():
            trainer.optimizer.step()
            world = manager.num_participants()
            trainer.log(manager.current_step(), manager._quorum_id, rank, world)


def main(system: str, *numbers: str) -> None:
    Path("log").mkdir(exist_ok=True)
    with Path(f"log/{os.getpid()}.jsonl").open("w", buffering=1) as log:
        if system == "torchft":
            with_torchft(Trainer(log), *map(int, numbers))
        else:
            {"regroup": with_regroup, "torchrun": with_torchrun}[system](Trainer(log))


if __name__ == "__main__":
    main(*sys.argv[1:])

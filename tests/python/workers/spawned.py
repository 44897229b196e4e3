"""Starts its own ranks, with no launcher, and recovers by hand."""

import os
import signal

import torch
import torch.distributed as dist
from common import report
from ports import reserve_port

import regroup.torch


def work(rank, port):
    dist.init_process_group("regroup", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
    everyone = dist.new_group()
    job = regroup.torch.job()
    # A forked loader worker keeps its parent's sockets open for some seconds after the kill.
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    recoveries = []
    _hook = job.after_recovery(recoveries.append)
    job.once(lambda: next(batches))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if not recoveries:  # A rank that was still in the vote has recovered inside once().
        try:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        except regroup.StepAborted:
            job.recover()
    faults = [(each.fault.rank, each.fault.evidence) for each in recoveries]
    assert faults == [(1, "its process ended")]
    total = torch.tensor(10 + dist.get_rank(everyone))
    dist.all_reduce(total, group=everyone)
    report(total=total.item(), world=dist.get_world_size())


port = reserve_port()
context = torch.multiprocessing.get_context("fork")
processes = [context.Process(target=work, args=(rank, port)) for rank in range(3)]
for process in processes:
    process.start()
for process in processes:
    process.join()
assert [process.exitcode for process in processes] == [0, -signal.SIGKILL, 0]

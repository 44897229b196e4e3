"""A DDP script that uses the back end and nothing else of Regroup's."""

import os
import signal

import torch
import torch.distributed as dist
from common import report
from torch.nn.parallel import DistributedDataParallel

import regroup.torch  # noqa: F401

dist.init_process_group("regroup")
model = DistributedDataParallel(torch.nn.Linear(4, 4))
dist.barrier()
if dist.get_rank() == 0:
    model.module.weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
model(torch.ones(4)).sum().backward()
report(passed_backward=True)

"""Frozen: every later release must pass this file as it is.

It resumes from zero.tar.gz, a checkpoint of step 12 in which each of two ranks has its own partition
of the optimizer's state:

    regroup run -n 2 --checkpoint-dir saved --checkpoint-keep 1 -- python zero_trainer.py make
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from regroup.torch import Training

SAVED_STEP, LAST_STEP = 12, 20
x = torch.linspace(-1, 1, 8).view(-1, 2)
steps = []


def make_model():
    model = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    return model


def loss_of(model, x):
    return (model(x) - 2 * x[:, :1] - 1).square().mean()


def train(step):
    steps.append(step.number)
    if sys.argv[1:] == ["make"] and step.number > SAVED_STEP:
        training.job.request_stop("the sample is made")
    for microbatch in step.microbatches:
        step.backward(loss_of(model, x.chunk(2)[microbatch % 2]))
    optimizer.step()
    optimizer.zero_grad()


dist.init_process_group("regroup")
training = Training(microbatches=2)
model, twin = DistributedDataParallel(make_model()), make_model()
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
training.protect(model, optimizer)
training.run(LAST_STEP, train)

adam = torch.optim.Adam(twin.parameters(), lr=0.05)
for _ in range(LAST_STEP):
    adam.zero_grad()
    loss_of(twin, x).backward()
    adam.step()
torch.testing.assert_close(model.module.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)
assert steps[0] == SAVED_STEP + 1
os.write(1, b"passed\n")

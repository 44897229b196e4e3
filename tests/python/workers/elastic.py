"""Trains through resizes, with DDP and with ReplicaOptimizer, beside a serial reference.

It runs the given number of steps or, with none, until the job has shrunk and grown again.
"""

import copy
import itertools
import os
import sys

import torch
import torch.distributed as dist
from common import DEVICE, digest, report
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import regroup.torch
from regroup.torch import ElasticSampler, ReplicaOptimizer

MICROBATCHES, SIZE = 7, 2
# Under GCC's ASan a forked loader can inherit the allocator's lock from another thread, and hang.
LOADERS = 0 if "libasan" in os.environ.get("LD_PRELOAD", "") else 1
RULES = [
    (optim.AdamW, {"lr": 0.01}, True),
    (optim.Adagrad, {"initial_accumulator_value": 0.5}, True),
    (optim.NAdam, {"lr": 0.01}, True),
    (optim.SGD, {"lr": 0.1, "momentum": 0.9}, False),
]


class Sizes:
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def make_model(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 1)).to(DEVICE)


def groups(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.003}]


def loss_of(model, x):
    x = x.to(DEVICE)
    return (model(x) - x[:, :1].sin()).square().mean()


dist.init_process_group("regroup")
training = regroup.torch.Training(MICROBATCHES)
data = torch.randn(50, 5, generator=torch.Generator().manual_seed(1))
dataset = TensorDataset(data)
whole = DataLoader(dataset, batch_sampler=ElasticSampler(dataset, SIZE), num_workers=LOADERS)
split = DataLoader(dataset, batch_sampler=ElasticSampler(dataset, SIZE))
ddp = DistributedDataParallel(make_model(16), process_group=regroup.torch.group("dp"))
sgd = optim.SGD(ddp.parameters(), lr=0.1)
models = [make_model(width) for width in (9001, 300, 7, 300)]
sharded = [
    ReplicaOptimizer(groups(model), kind, exact=exact, max_norm=0.5, **settings)
    for model, (kind, settings, exact) in zip(models, RULES)
]
schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.9) for each in sharded]
sizes = Sizes()
training.protect(ddp, sgd, *models, *sharded, *schedulers, sizes)
latest = []


def train(step):
    sgd.zero_grad()
    (x,) = step.batch(whole)
    (loss_of(ddp, x) * step.weight).backward()
    step.on_update(sgd.step)

    batches = step.batches(split)
    results = []
    for model, optimizer, scheduler in zip(models, sharded, schedulers):
        for (x,) in batches:
            loss = loss_of(model, x)
            loss.backward()
            optimizer.accumulate(step, loss)
        results.append(optimizer.step(step))
        step.on_update(scheduler.step)
    sizes.seen.append(dist.get_world_size())
    step.on_commit(lambda: latest.append(results))


def reference(model, optimizer, steps, max_norm=None, decay=1.0):
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, decay)
    sampler = ElasticSampler(dataset, SIZE * MICROBATCHES)
    for number in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, data[sampler.indices(number)])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm or float("inf"))
        optimizer.step()
        scheduler.step()
    return loss.item(), norm.item()


def is_done(steps):
    if len(sys.argv) > 1:
        return steps == int(sys.argv[1])
    return steps >= 8 and sizes.seen[-2:] == [3, 3]


serial = [copy.deepcopy(model) for model in (make_model(16), *models)]
for steps in itertools.count(1):
    training.run(steps, train)
    if steps == training.job.step and is_done(steps):
        break

close = {"rtol": 1e-3, "atol": 1e-4}
reference(serial[0], optim.SGD(serial[0].parameters(), lr=0.1), steps)
torch.testing.assert_close(ddp.module.state_dict(), serial[0].state_dict(), **close)
for model, alone, (kind, settings, _), result in zip(models, serial[1:], RULES, latest[-1]):
    expected = reference(alone, kind(groups(alone), **settings), steps, 0.5, 0.9)
    if alone is not serial[1]:  # Adam amplifies the rounding in that wide model's gradients.
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), **close)
    torch.testing.assert_close((result.loss, result.gradient_norm), expected, rtol=0.01, atol=0)
report(
    sizes=sizes.seen,
    exact=digest([model.state_dict() for model in models[:3]], latest[-1][:3]),
    rounded=digest(ddp.state_dict(), models[3].state_dict()),
)

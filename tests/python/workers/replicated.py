"""Trains many small DDP models at once, with all that can be protected, and reports the bits."""

import contextlib
import random

import numpy
import torch
import torch.distributed as dist
from common import DEVICE, digest, report
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler

import regroup.torch


class Rebinding(optim.Optimizer):
    """Changes nothing in place."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["velocity"] = state.get("velocity", 0) * 0.5 + parameter.grad
            parameter.data = parameter.data - self.param_groups[0]["lr"] * state["velocity"]


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4, 300)
        )
        self.late = nn.Linear(300, 300)  # It gets its optimizer state in step 4.
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, number):
        self.calls = self.calls + 1
        x = self.layers(x.view(-1, 2, 2, 2))
        return self.late(x) if number >= 4 else x


class Cursor:
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


dist.init_process_group("regroup")
training = regroup.torch.Training()
rank = dist.get_rank()
torch.manual_seed(rank)
random.seed(rank)
numpy.random.seed(rank)
generators = [torch.Generator().manual_seed(rank), random.Random(rank)]
generators.append(numpy.random.default_rng(rank))

# Start-up collectives, which are replayed to a replacement.
dist.barrier()
names = ["a name"]
dist.broadcast_object_list(names)
dist.all_gather_object([None] * dist.get_world_size(), names)
noisy = DistributedDataParallel(
    Noisy().to(DEVICE, memory_format=torch.channels_last),
    find_unused_parameters=True,
    bucket_cap_mb=0.01,
)
adam = optim.AdamW(noisy.parameters(), fused=True)
scaler = torch.amp.GradScaler(DEVICE, growth_interval=3)

classes = [optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adamax, optim.ASGD, optim.Muon]
classes += [optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, Rebinding]
classes += [lambda p: optim.Adam(p, amsgrad=True), lambda p: optim.SGD(p, 0.1, momentum=0.9)]
stack = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in classes)).to(DEVICE)
optimizers = [make(layer.parameters()) for make, layer in zip(classes, stack)]
stack = DistributedDataParallel(stack, process_group=dist.new_group(), bucket_cap_mb=0.0005)
stack.register_comm_hook(stack.process_group, fp16_compress_hook)
static = DistributedDataParallel(
    nn.Linear(8, 2).to(DEVICE), static_graph=True, gradient_as_bucket_view=True
)
optimizers.append(optim.Adam(static.parameters()))
table = DistributedDataParallel(nn.Embedding(20, 3, sparse=True).to(DEVICE))
optimizers.append(optim.SparseAdam(table.parameters()))
schedulers = [lr_scheduler.OneCycleLR(adam, 0.01, 20), lr_scheduler.MultiStepLR(optimizers[0], [6])]
cursor = Cursor()
models = [noisy, stack, static, table]
training.protect(*models, adam, *optimizers, *schedulers, scaler, cursor, *generators)


def draw():
    cursor.position += 1
    shift = random.random() + numpy.random.rand() + generators[1].random() + generators[2].random()
    x = torch.randn(6, 8) + torch.randn(8, generator=generators[0]) + shift / cursor.position
    return x.to(DEVICE)


def train(step):
    for last in (False, True):
        with contextlib.nullcontext() if last else noisy.no_sync():
            scaler.scale(noisy(draw(), step.number).square().mean() * step.weight).backward()
    scaler.unscale_(adam)
    nn.utils.clip_grad_norm_(noisy.parameters(), 0.5)
    for model in (stack, static):
        model(draw()).square().mean().backward()
    table(torch.randint(20, (4,), device=DEVICE)).square().mean().backward()

    @step.on_update
    def update():
        scaler.step(adam)
        scaler.update()
        for each in optimizers + schedulers:
            each.step()
        for model in models:
            model.zero_grad()


def evaluate():
    loss = stack.module(draw()).sum().detach()
    dist.all_reduce(loss)


for last_step in (6, 12):
    training.run(last_step, train)
    training.once(evaluate)
everything = [*models, adam, *optimizers, *schedulers, scaler, cursor]
report(
    rank=dist.get_rank(),
    bits=[digest(each.state_dict()) for each in everything] + [digest(draw())],
    scale=scaler.get_scale(),
)

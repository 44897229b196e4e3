"""FSDP2 on a mesh of all ranks. It compares itself with a serial run of three batches a step.

usage: flat_fsdp.py {shrink | grow}. To shrink, it starts on three ranks and has a loader.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from regroup.torch import Training

STEPS = 8
DATA = torch.randn(96, 3, generator=torch.Generator().manual_seed(0))


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def loss_of(model, x):
    return (model(x) - x.prod(1, keepdim=True)).square().mean()


def await_spares():
    while dist.get_rank() == 0 and dist.get_world_size() + spares() < 3:
        time.sleep(0.05)


def spares():
    command = [os.environ["LAUNCHER"], "status", "--json", os.environ["REGROUP_RUN_DIR"]]
    return json.loads(subprocess.check_output(command))["spares"]


grows = sys.argv[1] == "grow"
dist.init_process_group("regroup")
training = Training(3) if grows else Training()
model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02, eps=1e-3)
loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA, shuffle=False))
training.protect(model, optimizer)
steps = []


def train(step):
    steps.append(step.number)
    time.sleep(0.1)  # A snapshot is written meanwhile.
    if grows and step.number == 2 and dist.get_world_size() < 3:
        await_spares()
    for batch in (DATA.split(4)[id] for id in step.microbatches) if grows else step.batches(loader):
        step.backward(loss_of(model, batch))
    optimizer.step()
    optimizer.zero_grad()


def report():
    twin = make_model()
    alone = torch.optim.Adam(twin.parameters(), lr=0.02, eps=1e-3)
    for batch in DATA.split(12):
        loss_of(twin, batch).backward()
        alone.step()
        alone.zero_grad()
    pairs = zip(model.parameters(), twin.parameters())
    gap = max((own.full_tensor() - other).abs().max().item() for own, other in pairs)
    result = {"world": dist.get_world_size(), "gap": gap, "first_step": steps[0]}
    Path(f"{os.getpid()}.json").write_text(json.dumps(result))


training.run(STEPS, train)
training.once(report)

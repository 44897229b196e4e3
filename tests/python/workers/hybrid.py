"""FSDP2 with two copies of two shards. It reports the bits after 6 steps, and the weights at 9."""

import torch
import torch.distributed as dist
from common import DEVICE, digest, report
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regroup.torch

dist.init_process_group("regroup")
training = regroup.torch.Training()
mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))
replicas = mesh["replicate"]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 33), nn.Tanh(), nn.Linear(33, 1))
for module in (*model[::2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
training.protect(model, optimizer)
results = {}


def train(step):
    for id in step.microbatches:
        x = torch.randn(4, 5, generator=torch.Generator().manual_seed(step.seed(id))).to(DEVICE)
        step.backward((model(x) - x[:, :1]).square().mean())
    optimizer.step()
    optimizer.zero_grad()


def weights():
    return torch.cat([each.full_tensor().flatten() for each in model.parameters()])


training.run(6, train)
training.once(lambda: results.update(bits=digest(weights())))
training.run(9, train)
training.once(lambda: results.update(weights=weights().tolist()))
assert mesh.shape == (dist.get_world_size() // 2, 2) and replicas.size() == mesh.size(0)
assert mesh.mesh[tuple(mesh.get_coordinate())] == dist.get_rank()
assert mesh["replicate"].mesh.tolist() == dist.get_process_group_ranks(replicas.get_group())
assert replicas.mesh.tolist() == mesh["replicate"].mesh.tolist()
report(world=dist.get_world_size(), **results)

"""Keeps a (replicate, shard) DeviceMesh, and the slices of it, true through a resize."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import regroup
from regroup.torch._compat import Handler, intercept, move_device_mesh

# Meshes compare by their ranks, so these are kept by their ids.
_slices = weakref.WeakValueDictionary[int, DeviceMesh]()


def track_slices() -> None:
    def note(original: Handler, mesh: DeviceMesh, names: Any) -> DeviceMesh:
        part: DeviceMesh = original(mesh, names)
        _slices[id(part)] = part
        return part

    intercept(DeviceMesh, "__getitem__", note)


def follow_resizes(job: regroup.Job, mesh: DeviceMesh) -> regroup.Registration:
    """The mesh's groups are fixed lists of ranks, and a resize moves members to other ranks. The
    job's named groups follow their members, so those take over."""
    groups = [mesh.get_group(dimension) for dimension in range(2)]
    for group, name in zip(groups, ("dp", "tp")):
        if group is not dist.group.WORLD:
            group.core = job.group(name)

    def update(_: object) -> None:
        move_device_mesh(mesh, torch.arange(job.world_size).view(job.mesh.dp, -1))
        for part in list(_slices.values()):
            if part.ndim == 1 and any(part.get_group() is each for each in groups):
                move_device_mesh(part, torch.tensor(part.get_group().core.ranks))

    return job.after_recovery(update)

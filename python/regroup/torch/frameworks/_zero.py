"""ZeRO: every rank has all weights, but only its own partition of the optimizer's state.

A partition has no copy, and the update ends by gathering the weights. So the job counts its ranks as
tp, and recovers from a checkpoint in memory. This module has what ZeRO's implementations share, and
the adapter for PyTorch's own.
"""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from regroup import MeshShape, UsageError
from regroup.torch.training._adapter import Adapter
from regroup.torch.training._training import Training
from regroup.torch.training.state._protected import DENSE


def partition(training: Training, groups: list[dist.ProcessGroup], whole: list[object]) -> None:
    """Sets a job up for optimizer state that is partitioned over `groups`. Its models, and the
    objects in `whole`, are the same on all ranks."""
    job = training.job
    shape = MeshShape(tp=job.options.world_size)
    # A member that joins late already sees this shape in the job, but must still call set_mesh().
    if job.mesh.shape not in (MeshShape(), shape) or any(e.size() != shape.tp for e in groups):
        raise UsageError("Regroup protects ZeRO only if it partitions the state over all ranks")
    job.set_mesh(shape)
    job.allow_communication_in_updates()
    training._guards.allows_late_communication = True
    training._data_ranks.shard_group = dist.group.WORLD
    for target in training._state.targets:
        is_whole = isinstance(target.object, Module) or any(target.object is e for e in whole)
        target.group = "world" if is_whole and target.group == DENSE else target.group


class ZeroRedundancyAdapter(Adapter):
    """For `torch.distributed.optim.ZeroRedundancyOptimizer`, which has the settings, and keeps the
    state of this rank's parameters in an ordinary optimizer."""

    def parts_of(self, target: Any) -> list[Any] | None:
        if not _is_zero_redundancy(target):
            return None
        if not isinstance(getattr(target, "optim", None), Optimizer):
            raise UsageError(
                "overlap_with_ddp updates the weights before a fault could be survived"
            )
        target._regroup_delegates = True
        return [target, target.optim]

    def configure(self, training: Training, models: list[Module], others: list[Module]) -> None:
        if found := list(filter(_is_zero_redundancy, training._state.of_type(Optimizer))):
            partition(training, [each.process_group for each in found], found)


def _is_zero_redundancy(target: object) -> bool:
    package = sys.modules.get("torch.distributed.optim")
    return package is not None and isinstance(target, package.ZeroRedundancyOptimizer)

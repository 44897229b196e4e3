"""The adapter for `torch.distributed.pipelining`."""

import weakref
from typing import Any

import torch.distributed as dist
from torch.nn import Module

from regroup import MeshShape, UsageError
from regroup.torch._compat import reset_schedule, stages_of, watch_schedules
from regroup.torch.training._adapter import Adapter
from regroup.torch.training._training import Training
from regroup.torch.training.state._protected import ProtectedState


class PipeliningAdapter(Adapter):
    """Tells the job that the stages hold different state, and restarts schedules after a fault.

    A schedule's stages exchange their shapes in its first step. A replacement's is such a first
    step, so the survivors must repeat the exchange.
    """

    def __init__(self) -> None:
        self._schedules = weakref.WeakSet[Any]()
        watch_schedules(self._schedules.add)

    def configure(self, training: Training, models: list[Module], others: list[Module]) -> None:
        job = training.job
        for schedule in self._schedules:
            ranks = dist.get_process_group_ranks(stages_of(schedule)[0].group or dist.group.WORLD)
            shape = MeshShape(pp=len(ranks))
            if len(ranks) == job.world_size and job.mesh.shape in (MeshShape(), shape):
                job.set_mesh(shape)
            if ranks != job.group("pp").ranks:
                raise UsageError(
                    f"the pipeline runs on the ranks {ranks}, and the job's mesh has "
                    f"{job.group('pp').ranks} for it. Call regroup.torch.job().set_mesh() first"
                )
        self.reset(training._state)  # It tries the names that a fault needs.

    def reset(self, state: ProtectedState) -> None:
        for schedule in self._schedules:
            reset_schedule(schedule)

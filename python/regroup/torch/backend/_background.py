"""The process group of a `dcp.async_save`, whose thread communicates while the training goes on."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

import regroup
from regroup import StepAborted
from regroup.torch import _compat
from regroup.torch.backend import _session
from regroup.torch.backend._operation import Operation
from regroup.torch.backend._process_group import ProcessGroup
from regroup.torch.backend._work import Work


class _BackgroundOperation(Operation):
    """Always blocks, and never runs in a later generation than its save began in. A replacement
    would take no part in it."""

    def __init__(self, session: _session.Session, group: regroup.Group, recoveries: int) -> None:
        super().__init__(session, group)
        self._recoveries = recoveries

    def start(self, results: list[torch.Tensor], options: object = None) -> Work:
        with self._session.recovery_lock:
            if self._session.recoveries != self._recoveries:
                raise RuntimeError("a fault has cut this save short; save again")
            try:
                self.batch.run()
            except StepAborted as fault:  # The training thread meets the fault by itself.
                raise RuntimeError(f"a fault has cut this save short: {fault}") from None
        return self._deliver_now(results)


class _BackgroundGroup(ProcessGroup):
    """A twin of a group, whose operations cannot be mistaken for the training thread's."""

    def __init__(self, session: _session.Session, group: ProcessGroup) -> None:
        super().__init__(session, session.job.duplicate(group.core))
        self._recoveries = session.recoveries

    def _begin(self, same_results: bool = False) -> Operation:
        return _BackgroundOperation(self._session, self.core, self._recoveries)

    def barrier(self, opts: Any = None) -> Work:
        return self._barrier(opts)


def save(
    original: _compat.Handler, /, *arguments: Any, process_group: Any = None, **keywords: Any
) -> Any:
    """Starts a save in the background, on a twin of its group."""
    group = process_group or dist.GroupMember.WORLD
    if not isinstance(group, ProcessGroup):
        return original(*arguments, process_group=process_group, **keywords)
    twin = _BackgroundGroup(_session.current(), group)
    forget = _compat.register_twin(twin, group)
    future = original(*arguments, process_group=twin, **keywords)
    future.add_done_callback(lambda _: forget())
    return future

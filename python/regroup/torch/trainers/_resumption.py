"""Tells all workers of a launch which checkpoint of the framework's the script resumes from.

The job may also resume from a checkpoint of Regroup's, which overwrites what the framework has
loaded. `Loop` loads the framework's again if that is the later one. A worker that starts late must
reach the same decision, so the answer for each of the script's loops is kept in the job's store.
"""

from __future__ import annotations

from typing import NamedTuple

from regroup import StoreOp
from regroup.torch import _codec
from regroup.torch.backend import _session

_loops = 0  # How many loops the script has made.


class Checkpoint(NamedTuple):
    """A checkpoint of the framework's. `step` is by the framework's own count."""

    path: str
    step: int


def is_late() -> bool:
    """Whether other workers have set the script's next loop up, and have trained since. The
    framework's checkpoint may then be gone, or be a later one that is half written."""
    if not _session.has_joined():
        return False
    job, training = _session.job(), _session.training()
    is_behind = job.catching_up if training and training._state.is_declared else job.step > 0
    return is_behind and job.store(StoreOp.get, _key()) is not None


def propose(loaded: Checkpoint | None) -> Checkpoint | None:
    """Says what this worker has loaded for the next loop. Returns the first worker's answer."""
    own = _codec.encode(loaded and list(loaded))
    first = _codec.decode(_session.job().store(StoreOp.compare_set, _key(), own) or own)
    return None if first is None else Checkpoint(*first)


def begin_loop(loaded: Checkpoint | None) -> Checkpoint | None:
    """Like `propose`, and moves on to the script's next loop."""
    global _loops
    agreed = propose(loaded)
    _loops += 1
    return agreed


def _key() -> str:
    return f"loops/{_loops}/checkpoint"

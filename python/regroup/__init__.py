"""Fault-tolerant collectives for training.

This module is Regroup's C++ API under the same names, for any array that speaks DLPack or the
buffer protocol. `regroup.torch` builds the PyTorch back end on it.
"""

import logging
from collections.abc import Callable

from regroup._core import (
    Batch,
    Buffer,
    Cause,
    Checkpoint,
    Coordinates,
    Copy,
    DataType,
    Fault,
    Group,
    Job,
    Mesh,
    MeshShape,
    MindSpeedFlags,
    Next,
    Options,
    Protection,
    Reason,
    Recovery,
    ReduceOp,
    Registration,
    ResizableState,
    Seeds,
    Shard,
    ShardedState,
    Step,
    StoreOp,
    Strategies,
    TensorInfo,
    Transport,
    Work,
    __version__,
    no_microbatch,
)
from regroup._logging import log_to
from regroup.errors import StepAborted, Terminated, UsageError

__all__ = [
    "Batch",
    "Buffer",
    "Cause",
    "Checkpoint",
    "Coordinates",
    "Copy",
    "DataType",
    "Fault",
    "Group",
    "Job",
    "Mesh",
    "MeshShape",
    "MindSpeedFlags",
    "Next",
    "Options",
    "Protection",
    "Reason",
    "Recovery",
    "ReduceOp",
    "Registration",
    "ResizableState",
    "Seeds",
    "Shard",
    "ShardedState",
    "Step",
    "StepAborted",
    "StoreOp",
    "Strategies",
    "TensorInfo",
    "Terminated",
    "Transport",
    "UsageError",
    "Work",
    "__version__",
    "guarded_main",
    "log_to",
    "no_microbatch",
]


def guarded_main(program: Callable[[], object]) -> None:
    """Runs `program`, and exits with 2 on a UsageError, so that no launcher starts it again.

    If `program` returns an integer other than 0, that is the exit status.
    """
    try:
        status = program()
    except UsageError as error:
        logging.getLogger("regroup").exception("wrong usage")
        raise SystemExit(2) from error
    if type(status) is int and status != 0:
        raise SystemExit(status)

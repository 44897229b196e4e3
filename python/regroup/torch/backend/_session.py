"""This process's job, which every process group shares, from the first of them until exit."""

from __future__ import annotations

import atexit
import contextlib
import enum
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist

from regroup import Job, MeshShape, Options, Recovery, StepAborted, Terminated, UsageError, errors
from regroup.torch import _compat
from regroup.torch.backend._replay import StartUpRecord
from regroup.torch.backend._work import WorkTracker

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

_current: Session | None = None


class Stage(enum.Enum):
    """Where the script is."""

    start_up = enum.auto()  # Before its first run.
    between_calls = enum.auto()
    library = enum.auto()  # Inside run() or once(), but in none of its own bodies.
    section = enum.auto()
    compute = enum.auto()  # In a step, before the commit point.
    update = enum.auto()


class Session:
    def __init__(self, options: Options) -> None:
        options.save_without_rank_zero = True
        self.job = Job.join(options)
        if "RANK" in os.environ:
            os.environ["RANK"] = str(self.job.rank)  # A spare's was only a guess.
        self.works = WorkTracker()
        self.record = StartUpRecord(self.job)
        self.stage = Stage.start_up
        self.training: Training | None = None
        self.fault: StepAborted | None = None  # The first that an operation has met since recovery.
        self.refusal: UsageError | None = None  # Likewise, in the body that is running.
        self.exit: SystemExit | None = None
        """The script's own, since its last call began. An exit handler has no other way to it."""
        self.groups: dict[str, dist.ProcessGroup] = {}  # Of the mesh, by name.
        self.is_wrapping = False  # In the constructor of DistributedDataParallel.
        self.rank_override: tuple[int, int] | None = None
        """A rank and a size that the default group claims, while a stream is read for another."""
        self._pid = os.getpid()
        self._hooks = [
            self.job.before_recovery(lambda _: self.works.resolve_all()),
            self.job.after_recovery(self._on_recovery),
        ]

    @property
    def is_in_call(self) -> bool:
        """Whether the script is inside `run()` or `once()`."""
        return self.stage not in (Stage.start_up, Stage.between_calls)

    @contextlib.contextmanager
    def at(self, stage: Stage) -> Iterator[None]:
        before, self.stage = self.stage, stage
        try:
            yield
        finally:
            self.stage = before

    @contextlib.contextmanager
    def stopping_if_refused(self) -> Iterator[None]:
        """Around code that may be part of an update. A member that is refused there has a torn copy
        and leaves at once, so it cannot wait for its exit to stop the job."""
        try:
            yield
        except UsageError as error:
            if self.stage is Stage.update:
                self.job.request_stop(f"UsageError: {error}")
            raise

    def set_mesh(self, shape: MeshShape) -> None:
        self.job.set_mesh(shape)
        self._renumber()

    def after_recovery(self, hook: Callable[[], object]) -> None:
        self._hooks.append(self.job.after_recovery(lambda _: hook()))

    def once(self, body: Callable[[], object]) -> bool:
        if self.training is not None:
            return self.training.once(body)
        with self.at(Stage.section):
            return self.job.once(body)

    def record_fault(self, fault: StepAborted) -> None:
        if self.fault is None:
            # A copy, since the traceback would keep a whole step's activations alive.
            self.fault = StepAborted(str(fault), fault.fault)

    def refuse(self, message: str) -> UsageError:
        """For an error that PyTorch's C++ may turn into one of its own on the way out."""
        self.refusal = UsageError(message)
        return self.refusal

    def _on_recovery(self, _: Recovery) -> None:
        self.fault = None
        self._renumber()

    def _renumber(self) -> None:
        tables = _compat.rank_tables()
        for group in tables:
            if hasattr(group, "core"):
                tables[group] = {rank: index for index, rank in enumerate(group.core.ranks)}

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        error = sys.exc_info()[1] or getattr(sys, "last_value", None) or self.exit
        failed = error is not None and not is_clean_exit(error)
        # A program that cannot recover ends the job. If it died too, the launcher would start
        # replacements that have nothing to join.
        gave_up = self.fault is not None and self.training is None
        if isinstance(error, UsageError) and self.training is not None:
            self._stop(error)
        if not failed and self.training and (refusal := self.training._refusal_at_exit()):
            self._exit_refused(f"UsageError: {refusal}")
        with self.at(Stage.library):
            if error is not None and failed and not gave_up:
                self.job.fail(errors._describe(error))
            else:
                self.job.finish()
        self.works.close()

    def _exit_refused(self, message: str) -> None:
        """The script has ended well, and an exit handler has no other way to change its status."""
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        self.job.abandon()
        os._exit(1)

    def _stop(self, error: UsageError) -> None:
        """Every replacement would repeat the script's mistake, and a job that went on without this
        rank could finish with status 0. So the ranks save what they have committed, and stop."""
        if not self.job.catching_up:
            with contextlib.suppress(Terminated, UsageError), self.at(Stage.library):
                self.job.stop(f"UsageError: {error}")


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def join(options: Options | None = None) -> Session:
    """Joins the job, unless this process has. A spare waits here for a rank."""
    global _current
    if _current is None:
        _current = Session(options or Options.from_environment())
        if multiprocessing.parent_process() is None:
            atexit.register(_current.close)
        else:  # Such a process may end without running exit handlers.
            multiprocessing.util.Finalize(None, _current.close, exitpriority=0)
    return _current


def current() -> Session:
    if _current is None:
        raise UsageError('call torch.distributed.init_process_group("regroup") first')
    return _current


def has_joined() -> bool:
    return _current is not None


def training() -> Training | None:
    return None if _current is None else _current.training


def job() -> Job:
    """The job that `init_process_group("regroup")` has joined."""
    return current().job

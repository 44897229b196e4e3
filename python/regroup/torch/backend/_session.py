"""This process's membership of the job, from its first process group until it exits."""

from __future__ import annotations

import atexit
import contextlib
import enum
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist

from regroup import (
    Group,
    Job,
    MeshShape,
    Options,
    Recovery,
    StepAborted,
    Terminated,
    UsageError,
    errors,
)
from regroup.torch import _compat
from regroup.torch.backend import _devices
from regroup.torch.backend._mailbox import Mailbox
from regroup.torch.backend._replay import StartUpRecord
from regroup.torch.backend._work import WorkTracker

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

_current: Session | None = None
_adjustments: list[Callable[[Options], object]] = []


class Stage(enum.Enum):
    """Where the training thread is in the script. That decides what the script may do."""

    start_up = enum.auto()  # Before the first run(), and outside once().
    between_calls = enum.auto()  # After the first run(), and outside run() and once().
    library = enum.auto()  # Inside run() or once(), but in Regroup's own code.
    section = enum.auto()  # In the body of once().
    compute = enum.auto()  # In a step, before the commit point.
    update = enum.auto()  # In a step, after the commit point.


class Session:
    """The job, and the state that all process groups and the Training share.

    The training thread owns it. Autograd's threads and the thread "regroup-futures" read it when
    they run an operation, and may set `fault` and `refusal`. It relies on the GIL.
    """

    def __init__(self, options: Options) -> None:
        options.save_without_rank_zero = True
        for adjust in _adjustments:
            adjust(options)
        _devices.prepare(options)
        self.job = Job.join(options)
        if "RANK" in os.environ:
            os.environ["RANK"] = str(self.job.rank)  # A spare has only now been given its rank.
        self.works = WorkTracker(self.job)
        self.record = StartUpRecord(self.job)
        self.stage = Stage.start_up
        self.training: Training | None = None
        # The first fault that any operation has raised since the last recovery.
        self.fault: StepAborted | None = None
        # The error that `refuse` has made in the body that is running.
        self.refusal: UsageError | None = None
        self.exit: SystemExit | None = None
        """The SystemExit that the script has raised since its last call of run() or once() began.
        Python does not show that exception to an exit handler."""
        self.groups: dict[str, dist.ProcessGroup] = {}  # The mesh's groups, by name.
        self.is_wrapping = False  # True inside the constructor of a data-parallel wrapper.
        self.rank_override: tuple[int, int] | None = None
        """The rank and size that the default group reports while this process reads the data stream
        of another rank. Datasets often ask for those to choose their shard."""
        self.stores: list[dist.Store] = []
        """One for each `init_process_group`. PyTorch's C++ does not keep them alive."""
        self.mailboxes: dict[int, Mailbox] = {}  # By the index of their group.
        self.recovery_lock = threading.Lock()
        """A recovery cannot begin while a background thread holds this."""
        self.recoveries = 0  # How many have begun.
        self._pid = os.getpid()
        self._is_closed = False
        self._hooks = [
            self.job.before_recovery(lambda _: self._end_generation()),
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
        """Asks the job to stop if a UsageError leaves an update.

        `close` normally does that at exit. But an error in an update leaves this member's state
        half written, so the member leaves the job at once, and by its exit it can ask for nothing.
        """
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
        """Runs `body` as a section, whether or not the script has made its Training yet."""
        if self.training is not None:
            return self.training.once(body)
        with self.at(Stage.section):
            return self.job.once(body)

    def record_fault(self, fault: StepAborted) -> None:
        if self.fault is None:
            # A copy, since the traceback would keep a whole step's activations alive.
            self.fault = StepAborted(str(fault), fault.fault)

    @contextlib.contextmanager
    def recording_faults(self) -> Iterator[None]:
        try:
            yield
        except StepAborted as fault:
            self.record_fault(fault)
            raise

    def refuse(self, message: str) -> UsageError:
        """Makes a UsageError for the caller to raise, and remembers it.

        PyTorch's C++ may replace the error with one of its own. Training then raises the original.
        """
        self.refusal = UsageError(message)
        return self.refusal

    def mailbox(self, group: Group) -> Mailbox:
        if group.index not in self.mailboxes:
            self.mailboxes[group.index] = Mailbox(self.job, group)
        return self.mailboxes[group.index]

    def _end_generation(self) -> None:
        with self.recovery_lock:
            self.recoveries += 1
        self.works.resolve_all()
        for mailbox in self.mailboxes.values():
            mailbox.clear()

    def _on_recovery(self, _: Recovery) -> None:
        self.fault = None
        self._renumber()

    def _renumber(self) -> None:
        """Brings PyTorch's table of each group's ranks up to date after a resize or a new mesh."""
        tables = _compat.rank_tables()
        for group in list(tables):
            if hasattr(group, "core") and group in tables:
                tables[group] = {rank: index for index, rank in enumerate(group.core.ranks)}

    def close(self) -> None:
        """The exit handler. It tells the job whether the script has finished or failed."""
        if os.getpid() != self._pid:  # A forked child, such as a loader's worker, is no member.
            return
        if self._is_closed:
            return
        self._is_closed = True
        if self.training is not None:
            self.training._end_held_output(writes=True)
        error = sys.exc_info()[1] or getattr(sys, "last_value", None) or self.exit
        failed = error is not None and not is_clean_exit(error)
        # A script with no Training cannot recover from a fault, so it finishes the job. If it
        # reported a failure instead, the launcher would start replacements with no job to join.
        gave_up = self.training is None and (bool(self.fault) or isinstance(error, StepAborted))
        if isinstance(error, UsageError) and self.training is not None:
            self._stop(error)
        has_chosen_to_end = not failed and not isinstance(error, Terminated)
        if has_chosen_to_end and self.training and (refusal := self.training._refusal_at_exit()):
            self._exit_refused(f"UsageError: {refusal}")
        with self.at(Stage.library):
            if error is not None and failed and not gave_up:
                self.job.fail(errors._describe(error))
            else:
                self.job.finish()
        self.works.close()
        _devices.close()

    def _exit_refused(self, message: str) -> None:
        """Fails a script that was about to exit with status 0. An exit handler can change the
        status only through `os._exit`."""
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        self.job.abandon()
        os._exit(1)

    def _stop(self, error: UsageError) -> None:
        """Stops the whole job with a checkpoint, because of a mistake in the script.

        A replacement would repeat the mistake. And a job that went on without this rank could
        finish with status 0, which would hide it.
        """
        if not self.job.catching_up:
            with contextlib.suppress(Terminated, UsageError), self.at(Stage.library):
                self.job.stop(f"UsageError: {error}")


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and not error.code


def before_join(adjust: Callable[[Options], object]) -> None:
    """Lets `adjust` change the options that this process will join with."""
    if _current is not None:
        raise UsageError("the job's options cannot change after init_process_group()")
    _adjustments.append(adjust)


def join(options: Options | None = None) -> Session:
    """Joins the job, unless this process already has. A spare blocks here until it gets a rank."""
    global _current
    if _current is None:
        options = options or Options.from_environment()
        with _compat.importing_ahead() if options.rank is None else contextlib.nullcontext():
            _current = Session(options)
        if multiprocessing.parent_process() is None:
            atexit.register(_current.close)
        else:  # A child of `multiprocessing` may end without running `atexit` handlers.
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

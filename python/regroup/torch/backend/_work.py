"""The handles that PyTorch gets for operations in progress, and their futures."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch.futures import Future

import regroup
from regroup.torch._compat import with_method_aliases
from regroup.torch.backend._store import poll


class Handle(Protocol):
    """Something in progress, such as a `regroup.Work`."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...


@with_method_aliases
class Work(dist.Work):
    """The handle of one operation. Any thread may call it.

    `finish` waits for the operation, and copies its results into `tensors`. It runs exactly once,
    on the first thread that needs the results. `started` is the core's handle, if there is still
    something to wait for.
    """

    def __init__(
        self,
        works: WorkTracker,
        tensors: list[torch.Tensor],
        finish: Callable[[], None],
        started: Handle | None = None,
    ) -> None:
        super().__init__()
        self._works = works
        self._tensors = tensors
        self._finish: Callable[[], None] | None = finish
        self._started = started
        self._error: BaseException | None = None
        self._lock = threading.Lock()  # Held while `_finish` runs, so that it runs only once.
        self._on_end: Callable[[], None] | None = None
        self.source: torch.Tensor | int | None = None
        """For a receive, the sender's rank. A tensor holds it once the message has come."""

    def on_end(self, callback: Callable[[], None]) -> None:
        """Sets a function to run when the operation is resolved, which may be now."""
        with self._lock:
            if self._finish is not None:
                self._on_end = callback
                return
        callback()

    def resolve(self) -> None:
        """Waits for the operation. An error is not raised, but kept for `wait` and the future."""
        self._end(waits=True)

    def dismiss(self) -> None:
        """Counts the operation as resolved, without running `finish`."""
        self._end(waits=False)

    def _end(self, waits: bool) -> None:
        with self._lock:
            if self._finish is None:
                return
            try:
                if waits:
                    self._finish()
            except (Exception, regroup.Terminated) as error:  # noqa: BLE001
                self._error = error
            self._finish = self._started = None
            if self._on_end is not None:
                self._on_end()
        self._works.forget(self)

    def is_ready(self) -> bool:
        """Whether the core has finished the operation, so that `resolve` will not wait for a
        peer."""
        started = self._started
        return started is None or started.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """As with Gloo, the operation goes on after `timeout`, and may be awaited again."""
        if timeout:
            with contextlib.suppress(regroup.StepAborted):  # `resolve` reports that.
                if not poll(self._works.job, self.is_ready, timeout):
                    raise RuntimeError(f"Operation timed out! It is unfinished after {timeout}")
        self.resolve()
        if self._error is not None:
            raise self._error
        self._works.resolve_ready()
        return True

    def is_completed(self) -> bool:
        if self.is_ready():
            self.resolve()
        return self._finish is None

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def source_rank(self) -> int:
        if self.source is None:
            raise regroup.UsageError("only a receive has a source rank")
        self.wait()
        return int(self.source)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> Future:
        resolved = Future(devices=list({each.device for each in self._tensors if each.is_cuda}))
        # PyTorch's C++ sees a future as failed only if a callback has raised. It would treat an
        # exception from set_exception() as the future's tensors, and crash. So the future that is
        # returned is the result of a callback.
        future = resolved.then(self._outcome)
        # Callbacks may issue operations, and NCCL needs those in the same order on all ranks. A
        # message is not awaited, since its peer may be waiting for a later one.
        if self.source is None and any(each.is_cuda for each in self._tensors):
            self.resolve()
        self._works.complete(self, resolved)
        return future

    def _outcome(self, _: Future) -> list[torch.Tensor]:
        if self._error is not None:
            raise self._error
        return self._tensors


class WorkTracker:
    """Holds every operation in progress in this process, and completes their futures.

    Any thread that starts an operation may call it. It starts the thread "regroup-futures" when a
    future first has to wait, and the callbacks of such futures run on that thread.
    """

    def __init__(self, job: regroup.Job) -> None:
        self.job = job
        # PyTorch lets a caller drop the handle of a running operation. The core would treat that as
        # a cancellation, so the handles are kept here until they are resolved.
        self._pending: dict[int, Work] = {}
        self._queue: queue.Queue[tuple[Work, Future] | None] = queue.Queue()
        self._thread: threading.Thread | None = None

    def keep(self, work: Work) -> None:
        self.resolve_ready()
        self._pending[id(work)] = work

    def forget(self, work: Work) -> None:
        self._pending.pop(id(work), None)

    def resolve_ready(self) -> None:
        """Resolves the pending operations in their order, up to the first that is not ready."""
        for work in list(self._pending.values()):
            if not work.is_ready():
                break
            work.resolve()

    def complete(self, work: Work, future: Future) -> None:
        """Sets the result of `future` once `work` is resolved."""
        # A callback may start an operation and wait for its future, as PowerSGD's callbacks do. If
        # the futures thread queued that future for itself, it would deadlock.
        if work.is_ready() or threading.current_thread() is self._thread:
            work.resolve()
            future.set_result(work._tensors)
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="regroup-futures", daemon=True)
            self._thread.start()
        self._queue.put((work, future))

    def _serve(self) -> None:
        while (entry := self._queue.get()) is not None:
            work, future = entry
            work.resolve()
            future.set_result(work._tensors)
            del entry, work, future  # Or their tensors would stay alive while the queue is empty.
            self._queue.task_done()

    def resolve_all(self) -> None:
        """Runs before a recovery, so that no callback of the old generation runs in the new one."""
        self._queue.join()
        for work in list(self._pending.values()):
            work.resolve()

    def close(self) -> None:
        if self._thread is not None:
            self._queue.put(None)
            self._thread.join()

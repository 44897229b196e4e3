"""The handle of an operation on CUDA tensors, which behaves as ProcessGroupNCCL's does."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

import torch
from torch.futures import Future

import regroup
from regroup.torch.backend._session import Session
from regroup.torch.backend._work import Work


class StreamWork(Work):
    """An operation that runs on a stream of the core's. Any thread may call it.

    `deliver` copies the results to `tensors`, and is put on that stream at once. It holds the
    temporary tensors, so it is kept until it has run, or the stream that allocated them waits.
    """

    def __init__(
        self,
        session: Session,
        tensors: list[torch.Tensor],
        started: regroup.Work,
        deliver: Callable[[], None] | None,
    ) -> None:
        super().__init__(session.works, tensors, self._await_device, started)
        self._session, self._core, self._deliver = session, started, deliver
        self._origin = torch.cuda.current_stream()  # The core has made its device the current one.
        self.stream = torch.cuda.ExternalStream(started.stream, self._origin.device)
        self._delivered: torch.cuda.Event | None = None
        if deliver is not None:
            with torch.cuda.stream(self.stream):
                deliver()
            self._delivered = self.stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Makes the current stream wait. The host waits only if it is given a `timeout`."""
        if timeout:
            super().wait(timeout)
        current = torch.cuda.current_stream(self._origin.device)
        if self._delivered is not None:
            current.wait_event(self._delivered)
        with self._session.recording_faults():
            self._core.wait(current.cuda_stream)
        if current.cuda_stream == self._origin.cuda_stream:
            self._deliver = None
            self.dismiss()
        return True

    def is_ready(self) -> bool:
        return self._core.done() and (self._delivered is None or self._delivered.query())

    def is_completed(self) -> bool:
        return self.is_ready() and super().is_completed()

    def get_future(self) -> Future:
        """The future is complete at once, so its callbacks run on the caller's thread, in the same
        order on every rank. PyTorch makes whatever uses its value wait for the stream."""
        future = Future(devices=[self._origin.device])
        with torch.cuda.stream(self.stream):
            future.set_result(self._tensors)
        return future

    def _await_device(self) -> None:
        with self._session.recording_faults():
            self._core.wait()
        if self._delivered is not None:
            self._delivered.synchronize()
        self._deliver = None

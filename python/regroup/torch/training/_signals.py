"""Keeps a script's own signal handlers out of updates.

Python runs a handler between any two instructions, and most handlers end the script. In an update
that would tear this rank's state, and a scheduler signals all ranks at once.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from regroup.torch.backend._session import Session, Stage

Handler = Callable[[int, FrameType | None], object]


class Signals:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._guards: dict[int, Handler] = {}
        self._held: list[tuple[Handler, int]] = []
        self._pid = os.getpid()

    def guard_handlers(self) -> None:
        """Those that the script has installed since the last call."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            handler = signal.getsignal(number)
            if callable(handler) and handler is not self._guards.get(number):
                self._guards[number] = self._guard(handler)
                signal.signal(number, self._guards[number])

    def _guard(self, handler: Handler) -> Handler:
        def guard(number: int, frame: FrameType | None) -> None:
            is_unsafe = self._session.stage in (Stage.update, Stage.library)
            # A second Ctrl-C gets through, for an update that hangs.
            is_again = number == signal.SIGINT and (handler, number) in self._held
            if is_unsafe and not is_again and os.getpid() == self._pid:
                self._held.append((handler, number))
            else:
                handler(number, frame)

        return guard

    def deliver(self) -> None:
        """Runs the handlers whose signals came at a bad time."""
        while self._held:
            handler, number = self._held.pop(0)
            handler(number, None)

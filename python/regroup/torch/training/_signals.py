"""Keeps a script's signal handlers out of updates, and notes the script's exits.

Python runs a handler between any two instructions, and most handlers end the script. In an update
that would leave this rank's state half written. A cluster's scheduler signals all ranks at once, so
no whole copy would remain.
"""

from __future__ import annotations

import builtins
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from regroup.torch import _compat
from regroup.torch.backend import _session
from regroup.torch.backend._session import Session, Stage

SignalHandler = Callable[[int, FrameType | None], object]


class Signals:
    """Wraps the script's handlers, and holds their signals back in updates and in Regroup's code.

    Python runs signal handlers only on the main thread, so this does nothing on any other.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._wrappers: dict[int, SignalHandler] = {}
        self._held: list[tuple[SignalHandler, int]] = []
        self._pid = os.getpid()

    def wrap_handlers(self) -> None:
        """Wraps the handlers that the script has installed since the last call."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            handler = signal.getsignal(number)
            if callable(handler) and handler is not self._wrappers.get(number):
                self._wrappers[number] = self._wrap(handler)
                signal.signal(number, self._wrappers[number])

    def _wrap(self, handler: SignalHandler) -> SignalHandler:
        def wrapper(number: int, frame: FrameType | None) -> None:
            is_unsafe = self._session.stage in (Stage.update, Stage.library)
            # A second Ctrl-C is never held, so that a user can end an update that hangs.
            is_again = number == signal.SIGINT and (handler, number) in self._held
            if is_unsafe and not is_again and os.getpid() == self._pid:
                self._held.append((handler, number))
            else:
                handler(number, frame)

        return wrapper

    def deliver(self) -> None:
        """Runs the handlers of the signals that were held back."""
        while self._held:
            handler, number = self._held.pop(0)
            handler(number, None)


def watch_exits() -> None:
    """Makes `sys.exit` and `exit` note their SystemExit, which an exit handler cannot see."""

    def note_exit(original: _compat.Handler, /, *arguments: object, **keywords: object) -> None:
        try:
            original(*arguments, **keywords)
        except SystemExit as error:
            if _session.has_joined() and threading.current_thread() is threading.main_thread():
                _session.current().exit = error
            raise

    for owner in (sys, builtins):
        if hasattr(owner, "exit"):
            _compat.intercept(owner, "exit", note_exit)

"""Forwards the core's log to Python's `logging` module.

The core's threads must not wait for the GIL, so they queue their lines. The daemon thread
"regroup-log" empties that queue.
"""

import atexit
import logging
import threading
import time

from regroup import _core

_SECONDS_BETWEEN_DRAINS = 0.1

_lock = threading.RLock()  # Guards the two variables below, and keeps the lines in order.
_logger: logging.Logger | None = None
_thread: threading.Thread | None = None


def log_to(logger: logging.Logger | None) -> None:
    """Sends Regroup's log lines to `logger` in place of standard error. None undoes that.

    A background thread delivers the lines, up to 0.1 s late. REGROUP_LOG_LEVEL still decides which
    lines are logged.
    """
    global _logger, _thread
    with _lock:
        _core._queue_logs(logger is not None)
        _drain()
        _logger = logger
        if logger is not None and _thread is None:
            _thread = threading.Thread(target=_drain_for_ever, name="regroup-log", daemon=True)
            _thread.start()
            atexit.register(log_to, None)


def _drain() -> None:
    with _lock:
        if _logger is not None:
            for level, line in _core._take_logs():
                _logger.log(level, "%s", line)


def _drain_for_ever() -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_DRAINS)
        _drain()

"""The three kinds of failure: a fault, a mistake of the caller's, and the end of a member."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regroup._core import Fault, Reason

# The packages whose frames lie between a script's line and a refusal of it, or the real sys.exit().
_LIBRARIES = ("regroup", "torch")


class StepAborted(RuntimeError):
    """A fault ended this generation.

    Protected state is untouched, and every operation raises this again until `Job.recover` has
    returned. `Job.run` does that by itself.
    """

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault


class UsageError(ValueError):
    """The caller's mistake. Nothing was sent, and the job is as it was."""


class Terminated(SystemExit):
    """This member's part in the job is over, and no retry can change that.

    `except Exception` does not catch it. Left alone, it ends the process with the status that a
    launcher expects: 0 if finished or drained, 75 if stopped with a checkpoint, else 1.
    """

    def __init__(self, message: str, reason: Reason, exit_status: int) -> None:
        super().__init__(message)
        self.reason = reason
        self.code = self.exit_status = exit_status
        # Python prints nothing for a SystemExit that has a status.
        logging.getLogger("regroup").log(logging.ERROR if exit_status else logging.INFO, message)


def _describe(error: BaseException) -> str:
    """One line about an exception that leaves a step or a hook, to send to the other ranks.

    The extension calls this function by name.
    """
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SystemExit | UsageError):  # Name the script's line, not Regroup's.
        packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
        folders = tuple(folder + os.sep for package in packages for folder in package)
        frames = [each for each in frames if not each.filename.startswith(folders)]
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    text = "".join(traceback.format_exception_only(error)).strip() + where
    return text.encode(errors="replace").decode()

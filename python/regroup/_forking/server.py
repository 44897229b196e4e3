"""The fork server's process, and the standbys that it forks."""

from __future__ import annotations

import atexit
import ctypes
import gc
import json
import os
import signal
import socket
import sys
import time
from types import CodeType

from regroup._forking import replacement
from regroup._forking.description import Description, connect
from regroup._forking.imports import Imports, Unfit
from regroup._forking.prologue import LIBRARIES

_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>.
_COUNT_VARIABLE = "REGROUP_FORK_IMPORTS"  # From one attempt to the next: how many are fit.


def serve() -> CodeType:
    """Runs the server. It returns only in a replacement, with the code to run as `__main__`.

    The arguments are the number of the interpreter's own words in the workers' command, and that
    command.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    count = int(os.environ.pop(_COUNT_VARIABLE, sys.maxsize))
    command = replacement.Command(sys.argv[2:], int(sys.argv[1]), dict(os.environ))
    sys.argv = command.arguments()
    launcher_pid = os.getppid()
    with connect() as launcher:
        launcher.send(b"server")
        worker = Description(**json.loads(_receive_file(launcher)))
        try:
            if worker.command != command.words or not command.is_supported():
                raise Unfit(0, "the command is not a plain Python script or module")
            prologue = command.prologue(worker.files)
            imports = Imports(worker, prologue, count)
        except Unfit as unfit:
            if unfit.count == 0:
                launcher.send(f"refusal {unfit}".encode(errors="replace"))
                os._exit(0)
            # An import cannot be undone, so this starts over, and stops short of that one.
            launcher.send(f"limit {unfit}".encode(errors="replace"))
            environment = command.environment | {_COUNT_VARIABLE: str(unfit.count)}
            os.execvpe(sys.orig_argv[0], sys.orig_argv, environment)
        left = [name for name in LIBRARIES if name in worker.files and name not in sys.modules]
        if left and count == sys.maxsize:
            why = f"{prologue.end} might prepare the import of {', '.join(left)}"
            launcher.send(f"limit {why}".encode(errors="replace"))
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # Or a replacement's first collection would copy most of the shared pages.
        atexit.register(gc.unfreeze)  # Or extensions would report leaks as a replacement exits.
        launcher.send(b"ready")
        while launcher.recv(16):
            if _fork_for(launcher_pid):
                break
        else:
            os._exit(0)
    imports.reseed()
    return replacement.begin(command, imports, _stand_by())


def _fork_for(launcher_pid: int) -> bool:
    """Returns True in a new process that is the launcher's child, as every worker is. The launcher
    is a subreaper, so it adopts a grandchild of this process once the child has exited."""
    if (child := os.fork()) != 0:
        if os.waitpid(child, 0)[1] != 0:
            raise ChildProcessError("cannot fork")
        return False
    child = os.getpid()
    if os.fork() != 0:
        os._exit(0)
    while os.getppid() == child:
        time.sleep(0.001)
    if os.getppid() != launcher_pid:
        os._exit(0)
    return True


def _stand_by() -> list[str]:
    """Waits until the launcher needs a worker, and takes that worker's output pipes. Returns the
    changes to its environment, each NAME=VALUE or a NAME to remove."""
    with connect() as launcher:
        launcher.send(b"standby")
        for stream in (1, 2):
            pipe = _receive_descriptor(launcher)
            os.dup2(pipe, stream)
            os.close(pipe)
        if not (changes := launcher.recv(1 << 16)):
            os._exit(0)
    return os.fsdecode(changes).split("\0")[:-1]


def _receive_descriptor(launcher: socket.socket) -> int:
    """Exits if the launcher has gone."""
    descriptors = socket.recv_fds(launcher, 16, 1)[1]
    if not descriptors:
        os._exit(0)
    return descriptors[0]


def _receive_file(launcher: socket.socket) -> bytes:
    with open(_receive_descriptor(launcher), "rb") as file:
        file.seek(0)
        return file.read()

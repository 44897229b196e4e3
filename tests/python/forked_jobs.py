"""Jobs whose workers are forked from this process, which has made PyTorch's slow imports.

A real `regroup coordinator` runs each job. This module stands in for the launcher: it gives workers
the same variables, and starts dead ones again.
"""

import atexit
import contextlib
import ipaddress
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it on first use.
import torch.distributed.fsdp
from jobs import BUILD, Journal, clean_environment, new_run_dir

import regroup.torch  # noqa: F401

TIMEOUT_S = 120
FIXED_SIZE = "retry,recover"  # The strategies of a job that never changes its size.

torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.


@dataclass
class Launch:
    world: int
    faults: list[str] = field(default_factory=list)
    """Entries of REGROUP_INJECT, or "die@LABEL" for a call of `may_die`."""
    strategies: str = ""
    spares: int = 0
    restarts: int = 0
    variables: dict[str, object] = field(default_factory=dict)


@dataclass
class Outcome:
    status: int
    log: str
    results: list
    """What the program has returned, in each worker that came to its end."""
    unfired: list[str]
    """The faults of the launch that were never injected."""
    journal: Journal

    @property
    def has_damage(self):
        """Damage that a member finds during another fault's recovery is only in the log."""
        return "memory" in self.journal.causes or "damaged" in self.log


def may_die(label):
    """Kills the first worker that comes here, if the launch's faults include "die@LABEL"."""
    if f"die@{label}" in os.environ.get("DEATHS", "").split(";"):
        with contextlib.suppress(FileExistsError):
            Path(f"died at {label}").touch(exist_ok=False)
            os.write(2, f"injecting die@{label}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)


def run(folder, program, launch):
    """Runs `program()` in each worker, in `folder`. The status is the job's."""
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / f"log{len(list(folder.glob('log*')))}"
    # A loopback address of this process's own, where no other test can have taken the port.
    address = f"{ipaddress.ip_address('127.64.0.0') + os.getpid()}:29400"
    run_dir = new_run_dir(folder)
    command = [BUILD / "bin/regroup", "coordinator", "--listen", address, "--run-dir", run_dir]
    with subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE) as coordinator:
        workers = _Workers(folder, log, program, launch, address, run_dir)
        try:
            workers.supervise(coordinator)
        finally:
            workers.kill_all()
            coordinator.kill()
    text = log.read_text(errors="replace")
    paths = [folder / f"{pid}.result" for pid in workers.finished]
    return Outcome(
        1 if workers.has_failed_late or coordinator.returncode < 0 else coordinator.returncode,
        text,
        [pickle.loads(path.read_bytes()) for path in paths if path.exists()],
        [fault for fault in launch.faults if f"injecting {fault}\n" not in text],
        Journal(run_dir),
    )


class _Workers:
    """The worker processes of one job. It forks them, reaps them, and restarts the failed ones."""

    def __init__(self, folder, log, program, launch, address, run_dir):
        self._folder, self._log, self._program, self._launch = folder, log, program, launch
        self._running = {}  # By process id: the worker's RANK, and whether it is an initial member.
        self._restarts = launch.restarts
        self._address, self._run_dir = address, run_dir
        self.finished = []
        self.has_failed_late = False
        # Whether every worker so far has died. The coordinator then waits for a replacement.
        self._has_lost_all = True

    def supervise(self, coordinator):
        launch, stderr = self._launch, coordinator.stderr.fileno()
        deadline = time.monotonic() + TIMEOUT_S
        assert b"listens on" in (first := os.read(stderr, 4096)), first
        for index in range(launch.world + launch.spares):
            self._start(min(index, launch.world - 1), index < launch.world)
        is_over = False
        while self._has_members() if is_over else self._running:
            if time.monotonic() > deadline:
                raise TimeoutError(f"the job has hung:\n{self._log.read_text(errors='replace')}")
            if select.select([] if is_over else [stderr], [], [], 0.005)[0]:
                text = os.read(stderr, 1 << 16)
                with self._log.open("ab") as file:
                    file.write(text)
                is_over = not text
            for pid in list(self._running):
                if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    self._reap(pid)
        if select.select([stderr], [], [], 0)[0]:
            with self._log.open("ab") as file:
                file.write(os.read(stderr, 1 << 16))
        if not self._has_lost_all or b"the job ends" in self._log.read_bytes():
            coordinator.wait(TIMEOUT_S)

    def _has_members(self):
        """Whether any running worker is known to have joined. A replacement that has yet to join
        would wait in vain for a job that is over, so it does not count."""
        running = self._running.items()
        return any(is_initial or self._path(pid).exists() for pid, (_, is_initial) in running)

    def _path(self, pid):
        return self._folder / f"{pid}.result"

    def _reap(self, pid):
        rank, _ = self._running.pop(pid)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # Its loaders' processes are in its group.
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._has_lost_all &= status not in (0, 75)
        if status == 0:
            self.finished.append(pid)
        elif self._path(pid).exists():
            self.has_failed_late = True
        elif status not in (2, 75) and self._restarts > 0:
            self._restarts -= 1
            self._start(rank, is_initial=False)

    def kill_all(self):
        self._restarts = 0
        for pid in list(self._running):
            os.kill(pid, signal.SIGKILL)
            self._reap(pid)

    def _start(self, rank, is_initial):
        launch = self._launch
        variables = {
            "REGROUP_COORDINATOR": self._address,
            "REGROUP_RUN_DIR": self._run_dir,
            "REGROUP_SPARE": "" if is_initial else 1,
            "RANK": rank,
            "WORLD_SIZE": launch.world,
            "HIGH_AVAILABILITY": launch.strategies,
            "REGROUP_HEARTBEAT_TIMEOUT": "30s",
            "REGROUP_OP_TIMEOUT": "60s",
            "REGROUP_JOIN_TIMEOUT": "60s",
            "REGROUP_INJECT": ";".join(e for e in launch.faults if not e.startswith("die@")),
            "DEATHS": ";".join(launch.faults),
            **launch.variables,
        }
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            status = 1
            try:
                status = self._work({key: str(value) for key, value in variables.items()})
            finally:
                os._exit(status)
        self._running[pid] = rank, is_initial

    def _work(self, variables):
        """Runs the program in a forked child, and ends as the interpreter would end a script."""
        os.setpgid(0, 0)
        environment = clean_environment() | variables
        os.environ.clear()
        os.environ.update(environment)
        log = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        os.chdir(self._folder)
        logging.root.handlers.clear()  # Drop pytest's handlers.
        atexit._clear()
        vars(sys).pop("last_value", None)
        status = 0
        try:
            Path(f"{os.getpid()}.result").write_bytes(pickle.dumps(self._program()))
        except SystemExit as error:
            status = 1 if isinstance(error.code, str) else error.code or 0
            print(f"{type(error).__name__}: {error}")
        except BaseException as error:  # noqa: BLE001
            status, sys.last_value = 1, error
            traceback.print_exc()
        atexit._run_exitfuncs()
        return status

"""Runs real jobs for the tests."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_TREE", ROOT / "build"))
WORKERS = Path(__file__).parent / "workers"
IS_UNDER_ASAN = "libasan" in os.environ.get("LD_PRELOAD", "")


def clean_environment():
    """This process's environment, without the variables that configure the user's own jobs."""
    theirs = ("REGROUP_", "HIGH_AVAILABILITY", "RANK", "WORLD_SIZE", "MASTER_", "PYTHONPATH")
    return {key: value for key, value in os.environ.items() if not key.startswith(theirs)}


class Journal:
    """What the journals in a run folder record. Tests judge by this, not by the log's wording."""

    def __init__(self, run_dir):
        self._events = []
        for path in sorted(run_dir.glob("trace/*.jsonl")):
            # A killed process may leave half a line, or an empty file.
            lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            self._events += [each | {"role": lines[0]["role"]} for each in lines[1:]]

    def events(self, role, event, *fields):
        """Those fields of each such event of the "coordinator", or of every "member"."""
        found = (each for each in self._events if (each["role"], each["event"]) == (role, event))
        return [tuple(each[field] for field in fields) for each in found]

    @property
    def causes(self):
        """The cause of each fault."""
        return [cause for (cause,) in self.events("coordinator", "faulted", "cause")]

    @property
    def decisions(self):
        """The strategy of each recovery, and the world size after it."""
        return self.events("coordinator", "decided", "strategy", "world")

    @property
    def ending(self):
        """The reason for which the job has ended, and the coordinator's message."""
        [ended] = self.events("coordinator", "ended", "reason", "message")
        return ended

    @property
    def steps(self):
        """The numbers of the steps that this launch has committed."""
        spans = self.events("member", "steps", "last", "count")
        return sorted({last - back for last, count in spans for back in range(count)})


def new_run_dir(folder):
    """A test may launch several jobs in one folder. Each gets a run folder of its own."""
    return folder / f"run{len(list(folder.glob('run[0-9]*')))}"


def saved_steps(checkpoint_dir):
    """The steps of the finalized checkpoints in that folder."""
    manifests = checkpoint_dir.glob("step-*/manifest.json")
    return sorted({int(each.parent.name[5:13]) for each in manifests})


@dataclass
class Outcome:
    log: str
    reports: list
    journal: Journal | None = None

    def only(self, key):
        """The value of `key`, which must be the same in every report."""
        values = [report[key] for report in self.reports]
        assert values and all(value == values[0] for value in values), values
        return values[0]


def forked(folder, worker, packages=(), variables=()):
    """Runs a worker that forks its own jobs, and returns their outcomes by name."""
    environment = clean_environment() | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [BUILD / "python", *packages])),
    }
    environment.update(variables)
    command = [sys.executable, WORKERS / worker]
    subprocess.run(command, cwd=folder, env=environment, timeout=500, check=True)
    return json.loads((folder / "outcomes").read_text())


def launch(
    folder,
    ranks,
    *program,
    inject=(),
    strategies="",
    flags=(),
    status=0,
    variables=(),
    installed=None,
    packages=(),
):
    """Runs a Python program under `regroup run`, and checks its status and that each fault fired.

    A worker reports by writing JSON to `PID.json` in its current folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    environment = clean_environment() | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HIGH_AVAILABILITY": strategies,
        "OMP_NUM_THREADS": "1",
        "REGROUP_INJECT": ";".join(inject),
    }
    environment.update(variables)
    if installed:
        launcher, python = installed / "regroup", installed / "python"
    else:
        launcher, python = BUILD / "bin" / "regroup", sys.executable
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [BUILD / "python", *packages]))
    command = [launcher, "run", "-n", ranks, "--heartbeat-timeout", "30s", "--op-timeout", "90s"]
    run_dir = new_run_dir(folder)
    command += ["--run-dir", run_dir, *flags, "--", python, *program]
    result = subprocess.run(
        ["timeout", "--signal=INT", "--kill-after=10", "240", *map(str, command)],
        cwd=folder,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(result.stdout)
    assert result.returncode == status
    for fault in inject:
        assert f"injecting {fault}\n" in result.stdout
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("[0-9]*.json"))]
    return Outcome(result.stdout, reports, Journal(run_dir))

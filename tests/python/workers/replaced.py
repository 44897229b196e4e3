"""Reports what it finds as it starts, and then runs a few empty steps."""

import json
import os
import signal
import sys
from pathlib import Path

import scipy

# isort: split
import own  # It may prepare for the next import.
import peft

import regroup
from regroup._forking.description import describe_to_launcher

# These differ from launch to launch.
LAUNCHS = ("COORDINATOR", "LAUNCHER", "MEMORY_SERVER", "FORK_SOCKET", "JOB_KEY", "RUN_DIR")
ignored = {"MASTER_PORT", *(f"REGROUP_{name}" for name in LAUNCHS)}
main = vars(sys.modules["__main__"])
status = Path("/proc/self/status").read_text().splitlines()
descriptors = [Path("/proc/self/fd", name) for name in sorted(os.listdir("/proc/self/fd"))]
process = {
    "arguments": [sys.argv, sys.orig_argv, sys.executable],
    "flags": [repr(sys.flags), sys.warnoptions, __debug__],
    "path": [sys.path, os.getcwd()],
    "main": [repr(main.get(f"__{key}__")) for key in ("name", "file", "package", "cached", "doc")],
    "spec": [getattr(main["__spec__"], "name", None), type(main["__loader__"]).__name__],
    "globals": sorted(main),
    "environment": {name: value for name, value in os.environ.items() if name not in ignored},
    "descriptors": [
        (each.name, os.readlink(each).partition(":")[0], os.get_inheritable(int(each.name)))
        for each in descriptors
        if each.is_symlink()
    ],
    "streams": [
        (e.write_through, e.line_buffering, e.seekable()) for e in (sys.stdout, sys.stderr)
    ],
    "kernel": [e for e in status if e.startswith(("SigBlk", "SigIgn", "SigCgt", "Umask", "Thr"))],
    "handlers": [str(signal.getsignal(each)) for each in (signal.SIGINT, signal.SIGTERM)],
    "priority": os.nice(0),
    "leads its group": os.getpgrp() == os.getpid(),
    "parent": Path(f"/proc/{os.getppid()}/comm").read_text(),
}
report = {
    "process": process,
    "is_replacement": "REGROUP_SPARE" in os.environ,
    "preloaded": [
        name
        for name in ("scipy", "peft", "scipy.late")
        if getattr(sys.modules.get(name), "importer", os.getpid()) != os.getpid()
    ],
    "found": getattr(own, "found", getattr(peft, "value", None)),
    "versions": [getattr(each, "version", 1) for each in (own, scipy)],
}
Path(f"{os.getpid()}.json").write_text(json.dumps(report))

with regroup.Job.join() as job:
    describe_to_launcher("scipy.late")
    job.run(getattr(own, "last_step", lambda job: 4)(job), getattr(own, "body", lambda step: None))

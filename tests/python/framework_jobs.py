"""Runs one script twice: on the stock framework with Gloo, and under `regroup.auto` with faults."""

import importlib
import ipaddress
import json
import os
import pickle
from pathlib import Path

import forked_jobs
import torch
from loops import finish
from workers.ports import reserve_port

KEEPING = {"REGROUP_CHECKPOINT_DIR": "../kept"}


def _as_under_torchrun(world):
    os.environ.update(LOCAL_RANK=os.environ["RANK"], LOCAL_WORLD_SIZE=str(world))
    os.environ.update(TORCHELASTIC_RUN_ID="test", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


def on_gloo(folder, script, world=2):
    """Returns rank 0's result."""
    folder.mkdir(parents=True, exist_ok=True)
    host = str(ipaddress.ip_address("127.64.0.0") + os.getpid())
    port = str(reserve_port())

    def work(rank):
        os.chdir(folder)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR=host, MASTER_PORT=port)
        _as_under_torchrun(world)
        Path(f"{rank}.result").write_bytes(pickle.dumps(script()))
        torch.distributed.barrier()

    torch.multiprocessing.start_processes(work, nprocs=world, start_method="fork")
    return pickle.loads((folder / "0.result").read_bytes())


def protected(script, world):
    def program():
        _as_under_torchrun(world)
        importlib.import_module("regroup.auto")
        return script()

    return program


def replaced(folder, script, *faults, world=2, **settings):
    settings = {"strategies": forked_jobs.FIXED_SIZE, "restarts": len(faults)} | settings
    outcome = finish(folder, protected(script, world), world, list(faults), **settings)
    assert len(outcome.results) == world and "NOT protected" not in outcome.log
    return outcome


def shrunk(folder, script, *faults, world=2):
    outcome = finish(folder, protected(script, world), world, list(faults))
    assert len(outcome.results) < world and "NOT protected" not in outcome.log
    return outcome


def stopped(folder, script, fault):
    """Runs a job that saves to the folder of `KEEPING` at its first fault."""
    launch = forked_jobs.Launch(2, [fault], "dump", variables=KEEPING)
    outcome = forked_jobs.run(folder, protected(script, 2), launch)
    assert (outcome.status, outcome.unfired) == (75, []), outcome.log


def note(record):
    """Appends to the job's log of records, as a reporter would."""
    with open("records", "a") as file:
        print(json.dumps(record), file=file)


def records(folder):
    return [json.loads(line) for line in (folder / "records").read_text().splitlines()]


def files(folder):
    return sorted(str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())

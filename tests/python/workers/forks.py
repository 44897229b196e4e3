"""Jobs with no launcher, whose ranks are forked from a process that has made the slow imports."""

import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it on first use.
import torch.distributed as dist
from ports import reserve_port


def members(group):
    """The world ranks in a group, as a collective finds them."""
    value = torch.tensor([2 ** dist.get_rank()])
    dist.all_reduce(value, group=group)
    return [rank for rank in range(dist.get_world_size()) if value.item() >> rank & 1]


def run(program, world, *faults, spares=0):
    """Runs `program` on forked ranks, and checks that each fault fired. Returns every process's
    exit status, and the reports."""
    port = reserve_port()

    def main(rank):
        initial = {"RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        spare = {"REGROUP_COORDINATOR": f"127.0.0.1:{port}"}
        os.environ.update(initial if rank < world else spare, WORLD_SIZE=str(world))
        os.environ.update(REGROUP_HEARTBEAT_TIMEOUT="30s", REGROUP_OP_TIMEOUT="60s")
        os.environ.update(REGROUP_INJECT=";".join(faults))
        os.chdir(folder)
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
        program()

    folder = Path(tempfile.mkdtemp(dir="."))
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=main, args=(rank,), daemon=True) for rank in range(world + spares)]
    for each in ranks:
        each.start()
    deadline = time.monotonic() + 120
    for each in ranks:
        each.join(deadline - time.monotonic())
        each.kill()
    log = (folder / "log").read_text()
    print(log, flush=True)
    for fault in faults:
        assert f"injecting {fault}\n" in log
    reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return {"statuses": [each.exitcode for each in ranks], "reports": reports}


def write_outcomes(outcomes):
    Path("outcomes").write_text(json.dumps(outcomes))

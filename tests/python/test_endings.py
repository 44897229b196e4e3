"""However a script ends, its last committed step is on disk, and status 0 means finished."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import forked_jobs
import pytest
import torch
import torch.distributed as dist
from jobs import BUILD, clean_environment
from loops import (
    adam,
    assert_all_close,
    finish,
    make_net,
    ordinary_step,
    start,
    train_alone,
    weights,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from regroup.torch import ReplicaOptimizer

STEPS, MICROBATCHES = 8, 3
SHARDED = {"REGROUP_REPLICAS": 1}


def script(in_step=None, in_update=None, between_runs=None, sharded=False):
    def program():
        training, net = start(MICROBATCHES), make_net()
        if sharded:
            model, optimizer = (
                net,
                ReplicaOptimizer(net.parameters(), torch.optim.Adam, lr=0.02, eps=1e-3),
            )
        else:
            model, optimizer = DDP(net), adam(net.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        training.protect(model, optimizer)

        def train(step):
            if in_step:
                in_step(step)
            ordinary_step(model, optimizer)(step)
            if in_update:
                in_update(step)

        training.run(4, train)
        scheduler.step()
        if between_runs:
            between_runs()
        training.run(STEPS, train)
        return weights(net)

    return program


def end(folder, program, *launch, **settings):
    outcome = forked_jobs.run(folder, program, forked_jobs.Launch(*launch, **settings))
    print(outcome.log)
    assert not outcome.unfired
    return outcome


def assert_resumes_after(folder, step, sharded=False):
    """Resumes from the checkpoint folder that the job has created, and checks the final weights."""
    [saved] = folder.glob("regroup-checkpoints-*")
    variables = {"REGROUP_CHECKPOINT_DIR": saved}
    outcome = finish(folder, script(sharded=sharded), 2, variables=variables)
    assert outcome.journal.steps == list(range(step + 1, STEPS + 1))
    net = make_net()
    optimizer = adam(net.parameters())
    train_alone(net, [optimizer], range(1, 5), MICROBATCHES)
    optimizer.param_groups[0]["lr"] /= 2
    train_alone(net, [optimizer], range(5, STEPS + 1), MICROBATCHES)
    assert_all_close(outcome, weights(net))


def read_sample(step):
    if 16 in step.microbatches:
        raise OSError("an image file is truncated")


@pytest.mark.parametrize(("world", "sharded"), [(1, False), (3, False), (3, True)])
def test_a_bad_sample_stops_the_job(tmp_path, world, sharded):
    program = script(in_step=read_sample, sharded=sharded)
    outcome = end(tmp_path, program, world, restarts=3, variables=SHARDED if sharded else {})
    assert outcome.status == 75 and "OSError: an image file is truncated" in outcome.log
    assert_resumes_after(tmp_path, 5, sharded)


def raise_error():
    raise KeyError("accuracy")


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(60)


@pytest.mark.parametrize("ranks", [[1], [0, 1, 2]])
@pytest.mark.parametrize(
    "leave", [raise_error, lambda: sys.exit(3), lambda: sys.exit("no"), interrupt]
)
def test_leaving_between_runs_stops_the_job(tmp_path, leave, ranks):
    program = script(between_runs=lambda: dist.get_rank() in ranks and leave(), sharded=True)
    assert end(tmp_path, program, 3, variables=SHARDED).status == 75
    assert_resumes_after(tmp_path, 4, sharded=True)


def test_one_rank_that_exits_with_0_between_runs_stops_the_job(tmp_path):
    program = script(between_runs=lambda: dist.get_rank() == 1 and sys.exit(), sharded=True)
    variables = SHARDED | {"REGROUP_HEARTBEAT_TIMEOUT": "2s"}
    assert end(tmp_path, program, 3, variables=variables).status == 75
    assert_resumes_after(tmp_path, 4, sharded=True)


def test_an_exit_with_0_in_a_step_is_not_a_finish(tmp_path):
    program = script(in_step=lambda step: step.number == 6 and sys.exit(0))
    assert end(tmp_path, program, 2).status == 75
    assert_resumes_after(tmp_path, 5)


def test_running_out_of_memory_gets_one_more_try(tmp_path):
    def allocate(step):
        if step.number == 3 and dist.get_rank() == 1 and not Path("tried").exists():
            Path("tried").touch()
            torch.empty(1 << 60, dtype=torch.uint8)

    outcome = finish(tmp_path, script(in_step=allocate), 2)
    assert outcome.journal.causes == ["application"] and len(outcome.results) == 2


def test_copies_that_are_all_torn_are_not_saved(tmp_path):
    outcome = end(tmp_path, script(in_update=lambda step: step.number == 6 and raise_error()), 2)
    reason, message = outcome.journal.ending
    assert (outcome.status, reason) == (1, "state lost") and "up to 5, are lost" in message
    assert not list(tmp_path.glob("regroup-checkpoints-*/step-00000006*"))


def test_a_job_that_ends_without_its_first_rank_0_saves(tmp_path):
    outcome = finish(tmp_path, script(), 3, ["kill@rank=0,step=3"])
    assert "began as rank 0 is gone" in outcome.log
    assert_resumes_after(tmp_path, STEPS)


def test_a_job_that_keeps_its_rank_0_leaves_no_folder(tmp_path):
    finish(tmp_path, script(), 3, ["kill@rank=1,step=3"])
    assert not list(tmp_path.glob("regroup-checkpoints-*"))


def preempt(step):
    if step.number == 6:
        os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("exits", [False, True])
def test_sigterm_saves_and_the_scripts_own_handler_runs(tmp_path, exits):
    def handler(*_):
        print("the script's handler")
        if exits:
            sys.exit(0)

    def program():
        signal.signal(signal.SIGTERM, handler)
        # In an update, an exit would leave the state half written.
        return script(in_update=preempt)()

    outcome = end(tmp_path, program, 2)
    assert outcome.status == 75 and outcome.log.count("the script's handler") == 2
    [saved] = tmp_path.glob("regroup-checkpoints-*/step-*")
    step = int(saved.name[5:13])
    assert step in (6, 7)  # The ranks may only agree on the stop at the next vote.
    assert_resumes_after(tmp_path, step)


def test_a_job_with_no_folder_is_told_of_an_earlier_save_or_refused_if_requeued(tmp_path):
    requeued = {"SLURM_RESTART_COUNT": 1}
    assert end(tmp_path, script(in_step=read_sample), 2, variables=requeued).status == 75
    [saved] = tmp_path.glob("regroup-checkpoints-*")
    advice = f"has saved step 5; to resume, give --checkpoint-dir '{saved.name}'"

    refused = end(tmp_path, script(), 2, variables=requeued)
    assert refused.status != 0 and advice in refused.log and refused.journal.steps == []
    assert finish(tmp_path, script(), 2).log.count(advice) == 1
    assert_resumes_after(tmp_path, 5)


def test_sigterm_saves_though_the_step_never_lets_go_of_the_interpreter(tmp_path):
    def compute(step):
        if step.number == 6:
            torch.manual_seed(5)  # State that changes in a body is saved as it was before.
            preempt(step)
            sum(range(1 << 60))

    variables = SHARDED | {"REGROUP_GRACE_PERIOD": "4s"}
    program = script(in_step=compute, sharded=True)
    assert end(tmp_path, program, 2, variables=variables).status == 75
    assert_resumes_after(tmp_path, 5, sharded=True)


def test_a_fault_before_training_ends_the_job_and_chaos_starts_it_again(tmp_path):
    script = """
import os, torch, torch.distributed as dist, regroup.torch
is_first_launch = not os.path.exists("struck")
dist.init_process_group("regroup")
while is_first_launch:
    try:
        dist.all_reduce(torch.ones(1))
    except regroup.StepAborted:
        open("struck", "w").close()
        raise
regroup.torch.Training().run(5, lambda step: None)
"""
    flags = "-n", "2", "--kinds", "abort", "--at", "collective", "--faults", "1", "--json"
    command = [BUILD / "bin/regroup", "chaos", *flags, "--", sys.executable, "-c", script]
    environment = clean_environment() | {"PYTHONPATH": str(BUILD / "python")}
    job = subprocess.run(
        command,
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    summary = json.loads(job.stdout.splitlines()[-1])
    assert (job.returncode, summary["failed_starts"], summary["step"]) == (0, 1, 5)
    assert "a rank has failed before its first call" in job.stderr

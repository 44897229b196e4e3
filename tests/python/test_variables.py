"""The numbers that a script keeps in plain variables survive faults."""

import os
import time

import forked_jobs
import numpy
import pytest
import torch
import torch.distributed as dist
from jobs import saved_steps
from loops import (
    SAVING,
    adam,
    finish,
    make_net,
    ordinary_step,
    refusal,
    replaced,
    start,
    train_alone,
    weights,
)
from torch.nn.parallel import DistributedDataParallel as DDP

iter_num = 0


def counting_loop():
    """A loop as nanoGPT has it, which sets the learning rate from a plain variable."""
    training, model = start(2), DDP(make_net())
    optimizer = adam(model.parameters())
    training.protect(model, optimizer)
    attempts = in_epoch = own = 0

    def train(step):
        global iter_num
        nonlocal attempts, in_epoch, own
        attempts += 1
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + iter_num + in_epoch)
        ordinary_step(model, optimizer)(step)
        iter_num += 1
        in_epoch += 1
        own += dist.get_rank()  # This one differs by rank, which must not disturb the others.

    for last_step in range(3, int(os.environ.get("LAST_STEP", "9")) + 1, 3):
        in_epoch = 0
        training.run(last_step, train)
    return weights(model), iter_num, attempts


def assert_counted_nine_steps(outcome):
    net = make_net()
    optimizer = adam(net.parameters())
    for done in range(9):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + done + done % 3)
        train_alone(net, [optimizer], [done + 1], 2)
    for trained, count, _ in outcome.results:
        torch.testing.assert_close(trained, weights(net), atol=1e-5, rtol=0)
        assert count == 9


@pytest.mark.parametrize(
    ("fault", "first_steps"),
    [
        ("kill@rank=0,step=2", [2]),
        ("kill@rank=1,step=4", [4]),
        ("kill@rank=0,step=5,point=update", [5, 6]),  # The victim alone may have passed the vote.
        ("kill@rank=1,step=8", [8]),
    ],
)
def test_a_replacement_gets_the_counters_of_the_body(tmp_path, fault, first_steps):
    outcome = replaced(tmp_path, counting_loop, 2, fault)
    assert_counted_nine_steps(outcome)
    # What a body counts before its commit point belongs to the process.
    assert 10 - min(attempts for _, _, attempts in outcome.results) in first_steps


def test_a_replacement_gets_what_an_update_changed_though_its_saved_copy_was_damaged(tmp_path):
    flip = "bitflip@rank=1,step=5,point=commit,state=training/amendment"
    faults = [flip, "kill@rank=1,step=6"]
    launch = forked_jobs.Launch(2, faults, strategies=forked_jobs.FIXED_SIZE, restarts=1)
    outcome = forked_jobs.run(tmp_path, counting_loop, launch)
    assert (outcome.status, outcome.unfired, len(outcome.results)) == (0, [], 2)
    assert_counted_nine_steps(outcome)


@pytest.mark.parametrize(("saved_step", "ranks"), [(5, 2), (6, 1)])
def test_a_job_resumes_with_the_counters_of_the_body(tmp_path, saved_step, ranks):
    finish(tmp_path, counting_loop, 2, variables=SAVING | {"LAST_STEP": 6})
    resuming = SAVING | {"REGROUP_RESUME_STEP": saved_step}
    outcome = finish(tmp_path, counting_loop, ranks, variables=resuming)
    assert outcome.journal.steps == [*range(saved_step + 1, 10)]
    assert_counted_nine_steps(outcome)


@pytest.mark.parametrize("saved_step", [1, 3])
def test_counters_go_back_with_the_job(tmp_path, saved_step):
    def program():
        training, done, numbers = start(), 0, []

        def train(step):
            nonlocal done
            if numbers == [1, 2, 3, 4] and training.job.generation == 0 == dist.get_rank():
                training.job.roll_back(saved_step, "for the test")
            step.commit()
            done += 1
            numbers.append(done)

        training.run(6, train)
        return numbers

    outcome = finish(tmp_path, program, 2, variables=SAVING | {"REGROUP_CHECKPOINT_KEEP": 9})
    assert outcome.results == [[1, 2, 3, 4, *range(saved_step + 1, 7)]] * 2


best_loss = 1e9


def keep_best(loss):
    global best_loss
    is_best = loss < best_loss
    best_loss = min(best_loss, loss)
    return is_best


@pytest.mark.parametrize("number", [float, numpy.float64, torch.tensor])
@pytest.mark.parametrize(
    "fault",
    ["kill@rank=0,step=5", "kill@rank=0,step=5,point=section", "abort@rank=0,step=1,point=vote"],
)
def test_a_fault_neither_forgets_the_best_loss_nor_adds_one_twice(tmp_path, fault, number):
    def program():
        training, model = start(2), DDP(make_net())
        optimizer, total = adam(model.parameters()), 0
        training.protect(model, optimizer)

        def train(step):
            nonlocal total
            total += number(0.5)
            ordinary_step(model, optimizer)(step)

        def evaluate():
            if dist.get_rank() == 0 and keep_best(number(1.0 * training.job.step)):
                (tmp_path / "best").write_text(str(training.job.step))

        for last_step in (2, 4, 6):
            training.run(last_step, train)
            training.once(evaluate)
        return float(total)

    outcome = replaced(tmp_path, program, 2, fault)
    assert outcome.results == [3.0, 3.0]
    assert (tmp_path / "best").read_text() == "2"


@pytest.mark.parametrize(
    ("ranks", "kills", "restarts"),
    [(2, [3], 0), (3, [3, 7], 0), (3, [7], 1), (4, [3, 4], 0)],
    ids=["shrinks", "shrinks twice", "grows back", "shrinks twice between evaluations"],
)
def test_the_next_rank_0_takes_over_the_best_loss_and_keeps_its_own_sums(
    tmp_path, ranks, kills, restarts
):
    def program():
        training, best, own = start(4), None, 0.0
        addend = 1.0 + dist.get_rank()
        is_first = training.job.generation == 0

        def train(step):
            nonlocal own
            own += addend
            time.sleep(0.02 if dist.get_world_size() < final_size else 0)  # To wait for growth.

        def evaluate():
            nonlocal best
            loss = abs(training.job.step - 5.9)
            if dist.get_rank() == 0 and (best is None or loss < best):
                best = loss
                with (tmp_path / "best").open("a") as file:
                    file.write(f"{training.job.step} ")

        for last_step in (2, 6, 8, 3000 if restarts else 9):
            training.run(last_step, train)
            training.once(evaluate)
        return not is_first or own == addend * training.job.step

    final_size = ranks - len(kills) + restarts
    faults = [f"kill@rank=0,step={step},generation={i}" for i, step in enumerate(kills)]
    outcome = finish(tmp_path, program, ranks, faults, restarts=restarts)
    assert outcome.results == [True] * final_size
    assert (tmp_path / "best").read_text() == "2 6 "


def test_a_counter_never_moves_the_end_of_a_resumed_run(tmp_path):
    def program():
        training, done = start(), 0

        def train(step):
            nonlocal done
            step.commit()
            done += 1

        for _ in range(3):
            training.run(done + 3, train)
        return done

    assert finish(tmp_path, program, 1, variables=SAVING).results == [9]
    assert "must not decide" in refusal(tmp_path, program, 1, variables=SAVING)
    assert saved_steps(tmp_path / "saved")[-1] == 9

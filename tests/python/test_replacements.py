"""A worker that starts late runs the script from its top."""

import atexit
import os
import re
import time
from pathlib import Path

import forked_jobs
import pytest
import torch
import torch.distributed as dist
from forked_jobs import may_die
from jobs import saved_steps
from loops import (
    SAVING,
    adam,
    assert_all_close,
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

from regroup.torch import Training, group, mpu


def learn_from_each_other():
    rank = dist.get_rank()
    total, names, parts = torch.tensor(10 + rank), [os.getpid()], [None] * 3
    dist.all_reduce(total, async_op=True).wait()
    may_die("start-up")
    dist.broadcast_object_list(names)
    dist.all_gather_object(parts, f"rank {rank}")
    mine = [None]
    dist.scatter_object_list(mine, [f"for {each}" for each in range(3)] if rank == 0 else None)
    learnt = {"total": total.item(), "name": names[0], "parts": parts, "mine": mine[0]}
    message = torch.tensor(7 if rank == 0 else 0)
    if rank < 2:
        dist.send(message, 1) if rank == 0 else dist.recv(message, 0)
    return learnt | {"message": message.item(), "rank": rank}


@pytest.mark.parametrize(
    ("fault", "is_before_training"),
    [
        ("kill@rank=0,step=3", False),
        ("kill@rank=0,step=3", True),
        ("kill@rank=1,step=3", False),
        ("kill@rank=1,step=1", True),
        ("die@start-up", False),
    ],
)
def test_start_up_collectives_give_a_replacement_what_its_rank_got(
    tmp_path, fault, is_before_training
):
    def program():
        dist.init_process_group("regroup")
        training = None if is_before_training else Training()
        learnt = learn_from_each_other()
        (training or Training()).run(5, lambda step: None)
        return learnt

    results = sorted(replaced(tmp_path, program, 3, fault).results, key=lambda each: each["rank"])
    common = {"total": 33, "name": results[2]["name"], "parts": ["rank 0", "rank 1", "rank 2"]}
    assert results == [
        common | {"mine": f"for {rank}", "message": 7 * (rank < 2), "rank": rank}
        for rank in range(3)
    ]


@pytest.mark.parametrize(
    ("faults", "variables"),
    [(["kill@rank=2,step=1,op=all_reduce"], {}), ([], {"REGROUP_GRACE_PERIOD": "1s"})],
    ids=["another dies", "its grace runs out"],
)
def test_a_worker_that_is_told_to_leave_stays_through_the_start_up(tmp_path, faults, variables):
    def program():
        training = start()
        if dist.get_rank() == 1:
            training.job.request_leave()
        recoveries = torch.tensor(0)
        while not recoveries:
            time.sleep(0.01)
            recoveries += training.job.generation
            dist.all_reduce(recoveries)
        training.run(5, lambda step: None)
        return dist.get_world_size()

    outcome = finish(tmp_path, program, 3, faults, restarts=len(faults), variables=variables)
    assert outcome.results == [2, 2]


def test_a_job_that_has_shrunk_to_one_rank_records_its_start_up_too(tmp_path):
    def program():
        training, factor = start(), torch.tensor(dist.get_rank() + 7)
        training.once(dist.barrier)
        dist.broadcast(factor, 0)
        training.run(600, lambda step: time.sleep(0.1 * (dist.get_world_size() == 1)))
        return factor.item(), dist.get_world_size()

    outcome = finish(tmp_path, program, 2, ["kill@rank=1,point=section"], restarts=1)
    assert outcome.results == [(7, 2)] * 2 and outcome.journal.decisions[0][1] == 1


def test_a_rank_that_stands_by_in_the_start_up_gets_the_results_that_come_later(tmp_path):
    def program():
        mpu.initialize_model_parallel(2, 1)
        training, factor = Training(), torch.tensor(7)
        training.once(dist.barrier)
        dist.all_reduce(factor)
        training.run(600, lambda step: time.sleep(0.1 * (dist.get_world_size() == 2)))
        return factor.item(), dist.get_world_size()

    outcome = finish(tmp_path, program, 4, ["kill@rank=1,point=section"], restarts=1)
    assert outcome.results == [(14, 4)] * 4


def test_a_late_worker_that_is_sent_away_is_not_blamed_for_ending_early(tmp_path):
    def program():
        training = start()
        training.protect(scaler := torch.amp.GradScaler("cpu"))
        if training.job.step > 0:
            atexit.register(scaler.set_growth_interval, 5)  # As after a load that was cut short.
            training.job.request_leave()
            atexit.register(Path("sent away").touch)
        training.run(0, lambda step: None)
        training.run(600, lambda step: time.sleep(0.1 * (not Path("sent away").exists())))
        return True

    outcome = finish(tmp_path, program, 2, ["kill@rank=1,step=2"], restarts=1)
    assert "has left the job" in outcome.log and "UsageError" not in outcome.log


def test_each_group_of_an_axis_has_start_up_results_of_its_own(tmp_path):
    def program():
        mpu.initialize(tp=2)
        training, rank = Training(), dist.get_rank()
        total, message = torch.tensor(rank), torch.tensor(rank)
        dist.all_reduce(total, group=group("tp"))
        exchange = dist.recv if rank % 2 else dist.send
        exchange(message, rank ^ 1, group("tp"))
        training.run(4, lambda step: None)
        return rank, total.item(), message.item()

    outcome = replaced(tmp_path, program, 4, "kill@rank=1,step=2", "kill@rank=3,step=3")
    assert sorted(outcome.results) == [(0, 1, 0), (1, 1, 0), (2, 5, 2), (3, 5, 2)]


@pytest.mark.parametrize("is_protected", [True, False])
def test_a_large_start_up_result_must_land_in_protected_state(tmp_path, is_protected):
    def program():
        training, table = start(), torch.nn.Embedding(1 << 19, 2)
        table.weight.detach().fill_(dist.get_rank() + 1)
        dist.broadcast(table.weight.detach(), 0)
        training.protect(*[table] * is_protected)
        training.run(4, lambda step: None)
        return table.weight.unique().tolist()

    if is_protected:
        assert replaced(tmp_path, program, 2, "kill@rank=1,step=3").results == [[1], [1]]
    else:
        assert "too much to replay" in refusal(tmp_path, program, 2)


def test_ranks_come_back_when_the_job_is_whole_again(tmp_path):
    def program():
        first = int(os.environ["RANK"])
        training = start()
        training.run(3000, lambda step: time.sleep(0.02 * (dist.get_world_size() < 4)))
        return first, dist.get_rank()

    outcome = finish(
        tmp_path, program, 4, ["kill@rank=0,step=5", "kill@member=3,step=7"], restarts=2
    )
    assert "shrink" in dict(outcome.journal.decisions)
    assert sorted(outcome.results) == [(rank, rank) for rank in range(4)]


def saving_each_epoch(in_section):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        for epoch in (1, 2, 3):
            training.run(3 * epoch, ordinary_step(model, optimizer))

            def save(name=f"epoch{epoch}"):
                if dist.get_rank() == 0:
                    torch.save(model.module.state_dict(), name)

            training.once(save) if in_section else save()

    return program


def test_a_replacement_overwrites_no_earlier_file(tmp_path):
    replaced(tmp_path, saving_each_epoch(in_section=True), 2, "kill@rank=0,step=8")
    net = make_net()
    optimizer = adam(net.parameters())
    for epoch in (1, 2, 3):
        train_alone(net, [optimizer], range(3 * epoch - 2, 3 * epoch + 1), 2)
        torch.testing.assert_close(torch.load(tmp_path / f"epoch{epoch}"), net.state_dict())


def test_saving_between_runs_is_refused_with_the_steps_so_far_saved(tmp_path):
    launch = forked_jobs.Launch(2, restarts=3, variables={"REGROUP_CHECKPOINT_DIR": "saved"})
    outcome = forked_jobs.run(tmp_path, saving_each_epoch(in_section=False), launch)
    assert outcome.status == 75 and "Put the saving in training.once()" in outcome.log
    assert saved_steps(tmp_path / "saved") == [3] and not (tmp_path / "epoch2").exists()


@pytest.mark.parametrize("is_halfway", [True, False])
def test_a_job_that_is_refused_between_runs_resumes_with_each_write_once(tmp_path, is_halfway):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        for last_step in (2, 4):
            training.run(last_step, ordinary_step(model, optimizer))
            optimizer.param_groups[0]["lr"] /= 2
            if "MISTAKE" in os.environ and is_halfway:
                optimizer.step()
            elif "MISTAKE" in os.environ and dist.get_rank() == 0:
                model.state_dict()
            optimizer.param_groups[0]["lr"] /= 5
        return optimizer.param_groups[0]["lr"]

    saving = {"REGROUP_CHECKPOINT_DIR": "saved"}
    refusal(tmp_path, program, 2, variables=saving | {"MISTAKE": 1})
    assert saved_steps(tmp_path / "saved") == [2]
    resumed = finish(tmp_path, program, 2, variables=saving)
    assert resumed.journal.steps == [3, 4] and resumed.results == [pytest.approx(0.02 / 100)] * 2


def test_a_replacement_after_the_last_step_ends_with_the_trained_weights(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        optimizer = adam(model.parameters())
        training.protect(model, optimizer)
        for last_step in (2, 4):
            training.run(last_step, ordinary_step(model, optimizer))
        trained = weights(model)
        training.once(lambda: may_die("the last section"))
        return trained

    net = make_net()
    train_alone(net, [adam(net.parameters())], range(1, 5), 2)
    assert_all_close(replaced(tmp_path, program, 2, "die@the last section"), weights(net))


class Patience:
    best, bad = 1e9, 0

    def state_dict(self):
        return {"best": self.best, "bad": self.bad}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("in_section", [True, False])
def test_a_late_worker_never_ends_the_job_early_by_what_it_sees_on_its_way(tmp_path, in_section):
    def program():
        training, model, patience = start(), DDP(make_net()), Patience()
        optimizer = adam(model.parameters())
        training.protect(model, optimizer, patience)

        def evaluate():
            loss = -min(optimizer.state[model.module[0].bias]["step"].item(), 8)
            patience.bad = 0 if loss < patience.best else patience.bad + 1
            patience.best = min(loss, patience.best)

        for epoch in range(1, 20):
            training.run(2 * epoch, ordinary_step(model, optimizer))
            training.once(evaluate) if in_section else evaluate()
            if patience.bad == 2:
                break
        return training.job.step

    if in_section:
        assert replaced(tmp_path, program, 2, "kill@rank=1,step=7", **SAVING).results == [12, 12]
    else:
        settings = {"strategies": forked_jobs.FIXED_SIZE, "restarts": 1, "variables": SAVING}
        log = refusal(tmp_path, program, 2, ["kill@rank=1,step=7"], **settings)
        assert "must not decide from them" in log and saved_steps(tmp_path / "saved")[-1] == 6


def logs_each_epoch(epochs):
    training, seen = start(), []
    for epoch in range(1, epochs + 1):
        training.run(2 * epoch, lambda step: seen.append(step.number))
        if dist.get_rank() == 0:
            print(f"epoch {epoch} has ended with step {seen[-1] if seen else 0}")
    return True


def epochs_in(outcome):
    return re.findall(r"epoch (\d) has ended with step (\d)", outcome.log)


@pytest.mark.parametrize("step", [5, 6])
def test_a_replacement_does_not_print_the_epochs_that_it_skips(tmp_path, step):
    fault = f"kill@rank=0,step={step},point=compute"
    outcome = replaced(tmp_path, lambda: logs_each_epoch(4), 2, fault)
    assert epochs_in(outcome) == [("1", "2"), ("2", "4"), ("3", "6"), ("4", "8")]


@pytest.mark.parametrize("lines", [1, 5000])
def test_a_script_that_ends_behind_the_job_prints_all_its_last_words(tmp_path, lines):
    def program():
        logs_each_epoch(1)
        for number in range(lines):
            print("prediction", number)
        return True

    finish(tmp_path, lambda: logs_each_epoch(3), 1, variables=SAVING)
    log = finish(tmp_path, program, 1, variables=SAVING).log
    assert re.findall(r"prediction (\d+)", log) == [str(number) for number in range(lines)]


def test_state_that_a_replacement_lacks_is_found_after_its_first_step(tmp_path):
    def program():
        training, model, steps = start(), DDP(make_net()), []
        training.protect(model)

        def train(step):
            step.commit()
            steps.append(step.number)
            model.module[0].bias.detach().add_(len(steps))

        training.run(50, train)

    settings = {"strategies": forked_jobs.FIXED_SIZE, "restarts": 1}
    log = refusal(tmp_path, program, 2, ["kill@rank=1,step=4"], **settings)
    assert "after step 4, the copies of 'model/module.0.bias' differ" in log

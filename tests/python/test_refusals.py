"""Mistakes that a fault would turn into wrong results are refused in the first steps."""

import copy
from types import SimpleNamespace

import forked_jobs
import pytest
import torch
import torch.distributed as dist
from loops import adam, finish, loss_of, make_net, ordinary_step, refusal, start, train_alone
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader


def backward(script, step):
    for id in step.microbatches:
        step.backward(loss_of(script.model, id))


def usual(script, step):
    ordinary_step(script.model, script.optimizer)(step)


def unweighted(script, step):
    loss_of(script.model, step.microbatches[0]).backward()
    script.optimizer.step()


def never_clears(script, step):
    backward(script, step)
    script.optimizer.step()


def accumulates_over_steps(script, step):
    backward(script, step)
    if step.number % 3 == 0:
        script.optimizer.step(), script.optimizer.zero_grad()


def clears_before_the_update(script, step):
    backward(script, step)
    step.on_update(script.optimizer.step)
    script.optimizer.zero_grad()


def steps_another_optimizer(script, step):
    backward(script, step)
    script.spare_optimizer.step()


def trains_another_module(script, step):
    step.backward(loss_of(script.spare_model, 0))


def scales(script, step):
    step.backward(script.scaler.scale(loss_of(script.model, 0)))
    script.scaler.step(script.optimizer)


def averages(script, step):
    usual(script, step)
    script.average.update_parameters(script.model.module)


def follows_with_a_target(script, step):
    usual(script, step)
    for target, source in zip(script.target.parameters(), script.model.parameters()):
        target.data.lerp_(source.data, 0.1)


def keeps_a_teacher(script, step):
    usual(script, step)
    script.teacher = copy.deepcopy(script.model.module)


def logs_too_late(script, step):
    usual(script, step)
    dist.all_reduce(torch.ones(1))


def logs_each_microbatch(script, step):
    for id in step.microbatches:
        step.backward(loss_of(script.model, id))
        dist.all_reduce(torch.ones(1))


def writes_too_early(script, step):
    script.model.module[0].weight.detach().clamp_(-0.1, 0.1)
    usual(script, step)


def writes_too_early_unseen(script, step):
    script.model.module[0].weight.data.mul_(0.5)
    usual(script, step)


def keeps_an_iterator(script, step):
    next(script.batches)


def skips_a_microbatch(script, step):
    step.backward(loss_of(script.model, step.microbatches[0]))


def accumulates_by_its_own_count(script, step):
    for id in range(8):
        step.backward(loss_of(script.model, id) / 8)


def says_when_to_reduce(script, step):
    for id in range(8):
        script.model.require_backward_grad_sync = id == 7
        step.backward(loss_of(script.model, id) / 8)


def passes_again(script, step):
    usual(script, step)
    backward(script, step)


def leaves_ddp_out(script, step):
    ordinary_step(script.model.module, script.optimizer)(step)


MISTAKES = {
    unweighted: "step.weight",
    never_clears: "gradients of an earlier step",
    accumulates_over_steps: "give Training more microbatches",
    clears_before_the_update: "Call optimizer.step() itself",
    steps_another_optimizer: "SGD, trains the model and is not protected",
    trains_another_module: "DistributedDataParallel module is not protected",
    scales: "GradScaler is not protected",
    averages: "changes in a step and is not protected",
    follows_with_a_target: "a module, Sequential, changes in a step",
    keeps_a_teacher: "keeps a copy of its Sequential",
    logs_too_late: "Move that before it",
    logs_each_microbatch: "communicate once after the loop",
    writes_too_early: "has written 'model/module.0.weight' before the commit point",
    writes_too_early_unseen: "has written 'model/module.0.weight' before the commit point",
    keeps_an_iterator: "step.batches(loader)",
    skips_a_microbatch: "Call it once for each",
    accumulates_by_its_own_count: "Training(microbatches=N)",
    says_when_to_reduce: "require_backward_grad_sync away. To accumulate gradients",
    passes_again: "take turns",
    leaves_ddp_out: "gradients are not reduced",
}


@pytest.mark.parametrize("body", MISTAKES, ids=lambda each: each.__name__)
def test_a_mistake_stops_the_job_and_says_what_to_write(tmp_path, body):
    def program():
        training, model = start(4), DDP(make_net())
        script = SimpleNamespace(
            model=model,
            optimizer=adam(model.parameters()),
            spare_optimizer=torch.optim.SGD(model.parameters()),
            spare_model=DDP(make_net()),
            scaler=torch.amp.GradScaler("cpu"),
            average=torch.optim.swa_utils.AveragedModel(model.module),
            target=copy.deepcopy(model.module),
            batches=iter(DataLoader(range(99))),
        )
        training.protect(model, script.optimizer)

        def train(step):
            with open("attempts", "a") as file:
                print(step.number, file=file)
            body(script, step)

        training.run(9, train)

    outcome = forked_jobs.run(tmp_path, program, forked_jobs.Launch(3, restarts=3))
    print(outcome.log)
    has_stepped = any(tmp_path.glob("regroup-checkpoints-*/step-00000001*"))
    attempts = [int(each) for each in (tmp_path / "attempts").read_text().split()]
    assert has_stepped or 2 not in attempts
    assert outcome.status == (75 if has_stepped else 1)
    _, message = outcome.journal.ending
    assert "has stopped the job: UsageError" in message
    assert MISTAKES[body] in outcome.log
    assert 3 not in attempts and attempts.count(1) <= 3


def test_a_loop_outside_run_is_refused_at_its_first_step(tmp_path):
    def program():
        start()
        model = DDP(make_net())
        train_alone(model, [adam(model.parameters())], [1], 1)

    outcome = forked_jobs.run(tmp_path, program, forked_jobs.Launch(2))
    assert outcome.status == 1 and "call training.run(steps, train)" in outcome.log


def test_a_refusal_names_the_line_of_the_script(tmp_path):
    def program():
        training, model = start(), DDP(make_net())
        script = SimpleNamespace(model=model, optimizer=adam(model.parameters()))
        training.protect(model, script.optimizer)
        training.run(1, lambda step: unweighted(script, step))

    line = unweighted.__code__.co_firstlineno + 2
    assert f"step.weight ({__file__}:{line})" in refusal(tmp_path, program, 2)


def test_a_model_and_an_optimizer_of_no_concern_are_left_alone(tmp_path):
    def program():
        training, model, other = start(), DDP(make_net()), copy.deepcopy(make_net())
        optimizer, others = adam(model.parameters()), adam(other.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(others, 1)
        training.protect(model, optimizer)

        def train(step):
            train_alone(other, [others, scheduler], [step.number], 1)
            copy.deepcopy(model.module)
            ordinary_step(model, optimizer)(step)

        training.run(2, train)
        train_alone(other, [others, scheduler], [3], 1)
        other.state_dict()
        training.run(3, train)
        return scheduler.last_epoch

    assert finish(tmp_path, program, 2).results == [4, 4]

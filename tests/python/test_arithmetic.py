"""Alarms, audits and skipped steps: wrong arithmetic commits nothing, and healthy runs feel none."""

import ctypes
import functools
import json
import math
import os
import signal
import subprocess
import time

import forked_jobs
import pytest
import torch
import torch.distributed as dist
from audited import Trainer, make_net, states, verdicts
from forked_jobs import FIXED_SIZE, Launch
from jobs import BUILD, ROOT, clean_environment, saved_steps
from loops import (
    SAVING,
    adam,
    assert_all_close,
    finish,
    loss_of,
    ordinary_step,
    samples,
    start,
    train_alone,
    weights,
)
from loops import make_net as make_plain_net
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from regroup import MeshShape, _core
from regroup.torch import ReplicaOptimizer, Training, group, job
from regroup.torch.training.checks._side_effects import why_unsafe
from regroup.torch.training.optimizer._shards import Shards

EVERY_STEP = {"REGROUP_AUDIT_EVERY": 1}
NEVER = {"REGROUP_AUDIT_EVERY": 0}


def train(folder, program, *faults, world=3, spares=0, **variables):
    settings = {"strategies": FIXED_SIZE, "spares": spares, "variables": variables}
    return finish(folder, program, world, list(faults), **settings)


def stopped(folder, program, *faults, world=3, spares=0, **variables):
    launch = Launch(world, list(faults), spares=spares, variables=SAVING | variables)
    outcome = forked_jobs.run(folder, program, launch)
    print(outcome.log)
    assert (outcome.status, outcome.unfired) == (75, [])
    return outcome


def explain(folder):
    command = [BUILD / "bin/regroup", "explain", folder / "run0", "--json"]
    incidents = json.loads(subprocess.check_output(command))
    return [(each["step"], each["cause"], each["verdict"], each["culprits"]) for each in incidents]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return states(train(tmp_path_factory.mktemp("healthy"), Trainer(), **NEVER))


def bad_sample(model, step, id):
    """Microbatch 10 is in step 4 of three ranks."""
    return loss_of(lambda x: model(x * (math.nan if id == 10 else 1)), id)


def skipping(model, step, id):
    if id == 10:
        step.skip("sample 10 is torn")
    return loss_of(model, id)


# Alarms.


def test_a_passing_nan_is_redone_and_counted_against_its_rank(tmp_path, healthy):
    outcome = train(tmp_path, Trainer(), "glitch@rank=2,step=4,error=nan")
    assert states(outcome) == healthy
    assert all(each["ended"] == [*range(1, 9)] for each in outcome.results)
    assert explain(tmp_path) == [(4, "arithmetic", "passing fault", [2])]


def test_a_bad_batch_is_skipped_as_if_the_script_had_asked(tmp_path, healthy):
    found = train(tmp_path / "found", Trainer(loss=bad_sample))
    asked = train(tmp_path / "asked", Trainer(loss=skipping))
    assert states(found) == states(asked) != healthy
    assert all(each.isfinite().all() for each in found.results[0]["state"].values())
    assert [each["skipped"] for each in found.results + asked.results] == [[4]] * 6
    assert asked.results[0]["began"] == found.results[0]["ended"] == [*range(1, 9)]
    assert explain(tmp_path / "found") == [(4, "skipped", "bad data", [])]
    assert verdicts(asked) == [("skipped", 4, -1)] and "sample 10 is torn" in asked.log


def test_a_device_that_gives_nan_is_evicted_and_no_step_is_skipped(tmp_path, healthy):
    outcome = train(tmp_path, Trainer(), "miscompute@rank=0,step=4,error=nan", spares=1, **NEVER)
    assert states(outcome) == healthy
    assert explain(tmp_path) == [(4, "arithmetic", "bad device", [0])]


def with_ddp():
    model = DDP(make_plain_net())
    return model, adam(model.parameters())


def with_fsdp():
    model = make_plain_net()
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    return model, adam(model.parameters())


def with_replica_optimizer():
    model = make_plain_net()
    return model, ReplicaOptimizer(model.parameters(), torch.optim.Adam, lr=0.02, eps=1e-3)


@pytest.mark.parametrize("make", [with_ddp, with_fsdp, with_replica_optimizer])
@pytest.mark.parametrize("is_deferred", [False, True])
def test_each_kind_of_optimizer_redoes_a_fault_and_skips_bad_data(tmp_path, make, is_deferred):
    def program():
        training, (model, optimizer), struck = start(2), make(), []
        training.protect(model, optimizer)

        def body(step):
            model.zero_grad()
            for id in step.microbatches:
                is_bad = id == 7 or (id == 2 and not struck)
                struck.extend([id] * (id == 2))
                if id == 9:
                    step.skip("it is torn")
                step.backward(loss_of(model, id) * (math.nan if is_bad else 1))
            if not is_deferred:
                optimizer.step()
            elif make is with_replica_optimizer:
                optimizer.step(step)
            else:
                step.on_update(optimizer.step)

        training.run(6, body)
        whole = []
        training.once(lambda: whole.extend(map(unsharded, model.parameters())))
        return whole

    outcome = train(tmp_path, program, world=2)
    net = make_plain_net()
    assert_all_close(outcome, weights(train_alone(net, [adam(net.parameters())], [1, 2, 3, 6], 2)))
    assert verdicts(outcome) == [("passing fault", 2, 0), ("bad data", 4, -1), ("skipped", 5, -1)]


def unsharded(parameter):
    whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
    return whole.detach().clone()


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 100, dist.get_world_size()))


@pytest.mark.parametrize("is_stream", [False, True])
def test_replays_leave_a_loader_in_its_place(tmp_path, is_stream):
    def program():
        training, (model, optimizer) = start(), with_ddp()
        training.protect(model, optimizer)
        data = Stream() if is_stream else range(100)
        loader = DataLoader(
            data, 1, sampler=None if is_stream else DistributedSampler(data, shuffle=False)
        )

        def body(step):
            for (id,) in step.batches(loader):
                step.backward(loss_of(model, int(id)) * (math.nan if id == 7 else 1))
            optimizer.step()
            optimizer.zero_grad()

        training.run(5, body)
        return weights(model)

    outcome, net = train(tmp_path, program), make_plain_net()
    assert_all_close(outcome, weights(train_alone(net, [adam(net.parameters())], [1, 2, 4, 5], 3)))
    assert verdicts(outcome) == [("bad data", 3, -1)] and "so have other ranks" in outcome.log


@pytest.mark.parametrize("zero", [0, 0.0])
@pytest.mark.parametrize("bad_step", [1, 3])
def test_replays_add_nothing_to_a_running_sum(tmp_path, zero, bad_step):
    def program():
        training, (model, optimizer), total = start(3), with_ddp(), zero
        training.protect(model, optimizer)

        def body(step):
            nonlocal total
            total += 0.5
            for id in step.microbatches:
                is_bad = step.number == bad_step and id % 3 == 1
                step.backward(loss_of(model, id) * (math.nan if is_bad else 1))
            optimizer.step()
            optimizer.zero_grad()

        training.run(4, body)
        return total

    outcome = train(tmp_path, program)
    assert verdicts(outcome) == [("bad data", bad_step, -1)]
    assert outcome.results == [2.0] * 3


def test_an_overflow_under_a_scaler_is_no_alarm(tmp_path):
    def program():
        training, (model, optimizer), began = start(), with_ddp(), []
        scaler = torch.amp.GradScaler("cpu", 256.0)
        training.protect(model, optimizer, scaler)

        def body(step):
            began.append(step.number)
            for id in step.microbatches:
                step.backward(scaler.scale(loss_of(model, id) * (math.inf if id == 2 else 1)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        training.run(3, body)
        return began, scaler.get_scale()

    outcome = train(tmp_path, program, world=2)
    assert outcome.results == [([1, 2, 3], 128.0)] * 2 and verdicts(outcome) == []


def test_a_batched_gradient_passes_the_hooks(tmp_path):
    def with_jacobian(model, step, id):
        outputs, weight = model.module(samples(id)), model.module[0].weight
        torch.autograd.grad(outputs, weight, torch.ones(2, 4, 1), is_grads_batched=True)
        return loss_of(model, id)

    assert verdicts(train(tmp_path, Trainer(2, loss=with_jacobian), world=2)) == []


def test_a_spike_is_an_alarm_by_option_even_after_a_resume(tmp_path):
    def spiking(model, step, id):
        return loss_of(model, id) * (1e4 if id == 38 else 1)

    settings = SAVING | {"REGROUP_SPIKE_FACTOR": 100}
    train(tmp_path, Trainer(18, loss=spiking), world=2, **settings)
    outcome = train(tmp_path, Trainer(22, loss=spiking), world=2, **settings)
    assert verdicts(outcome) == [("bad data", 20, -1)]
    assert verdicts(train(tmp_path / "plain", Trainer(22, loss=spiking), world=2)) == []


def test_the_script_can_raise_an_alarm(tmp_path, healthy):
    struck = []

    def doubting(model, step, id):
        if id == 10 and not struck:
            struck.append(id)
            step.alarm("the loss looks odd")
            return 2 * loss_of(model, id)
        return loss_of(model, id)

    outcome = train(tmp_path, Trainer(loss=doubting))
    assert states(outcome) == healthy and verdicts(outcome) == [("passing fault", 4, -1)]


# Skipped steps.


@pytest.mark.parametrize("point", ["vote", "voted", "update"])
def test_a_skip_holds_when_its_rank_dies(tmp_path, point):
    program = Trainer(5, loss=skipping, net=make_plain_net)
    outcome = train(tmp_path / "hit", program, f"kill@rank=1,step=4,point={point}", spares=1)
    assert states(outcome) == states(train(tmp_path / "calm", program))
    assert [each["skipped"] for each in outcome.results] == [[4]] * 3


def test_a_job_that_only_skips_stops_with_a_checkpoint(tmp_path):
    def diverged(model, step, id):
        return loss_of(model, id) * (math.nan if step.number > 3 else 1)

    outcome = stopped(tmp_path, Trainer(50, loss=diverged), world=2, REGROUP_MAX_SKIPS=4)
    assert verdicts(outcome)[-1] == ("no culprit", 8, -1) and "--max-skips" in outcome.log
    resumed = finish(tmp_path, Trainer(9), 2, variables=SAVING)
    assert resumed.results[0]["skipped"] == [4, 5, 6, 7]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_weights_that_an_update_has_spoiled_are_never_saved(tmp_path, is_scaled):
    def program():
        training, (model, optimizer) = start(), with_ddp()
        scaler = torch.amp.GradScaler("cpu", 4.0, enabled=is_scaled)
        training.protect(model, optimizer, scaler)

        def body(step):
            optimizer.param_groups[0]["lr"] = math.inf if step.number == 4 else 0.01
            for id in step.microbatches:
                step.backward(scaler.scale(loss_of(model, id)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        training.run(50, body)

    outcome = stopped(tmp_path, program, world=2, REGROUP_CHECKPOINT_KEEP=1)
    assert saved_steps(tmp_path / "saved") == [3] and "non-finite" in outcome.log


def raising(training):
    raise ValueError("the loss is not finite")


def hanging(training):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(100)


ENDINGS = {
    "the run ends": (4, None, [], 0),
    "the job regroups": (4, None, ["leave@rank=2,step=4,point=update"], 0),
    "the job is stopped": (9, lambda training: training.job.request_stop("it is late"), [], 75),
    "the script raises": (9, raising, [], 75),
    "the script hangs": (9, hanging, [], 75),
    "a newcomer has joined": (9, raising, ["kill@rank=2,step=4,point=update"], 75),
}


@pytest.mark.parametrize(
    "make, ending",
    [*((with_ddp, each) for each in ENDINGS), (with_replica_optimizer, "the script raises")],
)
def test_no_ending_saves_spoiled_weights(tmp_path, make, ending):
    last_step, after, faults, status = ENDINGS[ending]

    def program():
        training, (model, optimizer) = start(), make()
        training.protect(model, optimizer)

        def body(step):
            if step.number == 5:
                after(training)
            optimizer.param_groups[0]["lr"] = math.inf if step.number == 4 else 0.01
            ordinary_step(model, optimizer)(step)

        training.run(last_step, body)

    settings = SAVING | {"REGROUP_CHECKPOINT_KEEP": 1, "REGROUP_GRACE_PERIOD": "2s"}
    spares = int(ending == "a newcomer has joined")
    launch = Launch(3, faults, spares=spares, variables=settings)
    outcome = forked_jobs.run(tmp_path, program, launch)
    print(outcome.log)
    assert (outcome.status, outcome.unfired) == (status, [])
    assert saved_steps(tmp_path / "saved") == [3] and "step 4 is not saved" in outcome.log
    assert make is not with_ddp or not list(tmp_path.glob("saved/step-00000004*"))


def test_a_roll_back_can_skip_microbatches(tmp_path):
    def regretting(model, step, id):
        if step.number == 6 and job().generation == 0 and job().rank == 1:
            job().roll_back(3, "the loss has drifted", bad=(10, 11))
        return loss_of(model, id)

    settings = SAVING | {"REGROUP_CHECKPOINT_KEEP": 9, "REGROUP_CHECKPOINT_EVERY": 3}
    outcome = train(tmp_path / "back", Trainer(loss=regretting), **settings)
    assert states(outcome) == states(train(tmp_path / "asked", Trainer(loss=skipping)))
    assert [each["skipped"] for each in outcome.results] == [[4]] * 3


# Audits.


def test_audits_change_no_bit_and_call_no_body_again(tmp_path, healthy):
    for name, variables in {"default": {}, "always": EVERY_STEP}.items():
        outcome = train(tmp_path / name, Trainer(), **variables)
        assert states(outcome) == healthy and verdicts(outcome) == []
        assert all(each["began"] == [*range(1, 9)] for each in outcome.results)
        assert "not audited" not in outcome.log


@pytest.mark.parametrize("error", ["small", "bits"])
def test_an_audit_keeps_a_passing_error_out(tmp_path, healthy, error):
    outcome = train(tmp_path, Trainer(), f"glitch@rank=1,step=5,error={error}", **EVERY_STEP)
    assert states(outcome) == healthy and verdicts(outcome) == [("passing fault", 5, 1)]


def test_an_audit_names_a_bad_device_before_it_commits(tmp_path, healthy):
    outcome = train(tmp_path, Trainer(), "miscompute@rank=2,step=5", spares=1, **EVERY_STEP)
    assert states(outcome) == healthy
    assert explain(tmp_path) == [(5, "arithmetic", "bad device", [2])]


def test_a_bad_newcomer_is_found_in_its_first_step_by_default(tmp_path, healthy):
    faults = "kill@rank=1,step=4", "miscompute@rank=1,generation=1,error=bits"
    outcome = train(tmp_path, Trainer(), *faults, spares=2)
    assert states(outcome) == healthy and verdicts(outcome) == [("bad device", 4, 1)]


def test_the_job_can_go_back_to_its_last_clean_audit(tmp_path, healthy):
    settings = {"REGROUP_AUDIT_EVERY": 3, "REGROUP_AUDIT_ROLL_BACK": "on", **SAVING}
    settings["REGROUP_CHECKPOINT_EVERY"] = 3
    outcome = train(
        tmp_path, Trainer(), "miscompute@rank=0,step=4,error=bits", spares=1, **settings
    )
    assert states(outcome) == healthy and verdicts(outcome) == [("bad device", 6, 0)]
    assert outcome.journal.decisions == [("roll back", 3)]


def test_it_needs_no_folder_for_that(tmp_path, healthy):
    settings = {"REGROUP_AUDIT_EVERY": 3, "REGROUP_AUDIT_ROLL_BACK": "on"}
    fault = "miscompute@rank=0,step=4,error=bits"
    outcome = train(tmp_path, Trainer(), fault, spares=1, **settings)
    assert states(outcome) == healthy and verdicts(outcome) == [("bad device", 6, 0)]
    assert "from memory" in outcome.log


def test_two_ranks_that_disagree_stop_and_blame_nobody(tmp_path):
    stopped(tmp_path, Trainer(), "miscompute@rank=1,step=4", world=2, **EVERY_STEP)
    assert explain(tmp_path) == [(4, "arithmetic", "no culprit", [])]
    assert saved_steps(tmp_path / "saved")[-1] == 3


@pytest.mark.parametrize("variables, step", [({}, 4), (NEVER, 5)])
def test_one_of_two_ranks_that_keeps_giving_nan_stops_the_job(tmp_path, variables, step):
    stopped(tmp_path, Trainer(), "miscompute@rank=1,step=4,error=nan", world=2, **variables)
    assert explain(tmp_path)[-1] == (step, "arithmetic", "no culprit", [])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_spare_is_the_third_opinion_of_two_ranks(tmp_path, rank):
    wanted = states(train(tmp_path / "calm", Trainer(), world=2))
    settings = {"REGROUP_AUDIT_EVERY": 3, "REGROUP_AUDIT_ROLL_BACK": "on"}
    for error, step, variables in (("bits", 6, settings), ("nan", 4, {})):
        fault = f"miscompute@rank={rank},step=4,error={error}"
        outcome = train(tmp_path / error, Trainer(), fault, world=2, spares=1, **variables)
        assert states(outcome) == wanted
        assert explain(tmp_path / error) == [
            (step, "arithmetic", "no culprit", []),
            (step, "arithmetic", "bad device", [rank]),
        ]


@pytest.mark.parametrize("spares", [0, 1])
def test_two_ranks_that_take_data_by_rank_skip_a_bad_batch(tmp_path, spares):
    def by_rank(model, step, id):
        return bad_sample(model, step, 2 * step.number + job().rank)

    outcome = train(tmp_path, Trainer(loss=by_rank), world=2, spares=spares)
    assert verdicts(outcome) == [("bad data", 5, -1), ("no culprit", 5, -1)]


class Noisy(nn.Module):
    def forward(self, x):
        return x * (1 + os.urandom(1)[0] / 1e3 + os.urandom(1)[0] / 1e5)


class OnRankZero(nn.Module):
    def forward(self, x):
        return x * (1.5 if dist.get_rank() == 0 else 1)


@pytest.mark.parametrize("layer", [Noisy, OnRankZero])
def test_a_program_that_does_not_repeat_its_bits_is_told_once(tmp_path, layer):
    outcome = train(tmp_path, Trainer(net=lambda: make_net().append(layer())), **EVERY_STEP)
    assert verdicts(outcome) == [("not repeatable", 1, -1)] and explain(tmp_path) == []
    assert all(each["began"] == [*range(1, 9)] for each in outcome.results)


def noisy_net():
    return make_net().append(Noisy())


def noisy_loss(model, step, id):
    return Noisy()(loss_of(model, id))


@pytest.mark.parametrize(
    "program, world, spares",
    [
        (Trainer(5, net=noisy_net), 3, 0),
        (Trainer(5, net=noisy_net), 2, 1),
        (Trainer(5, loss=noisy_loss), 3, 0),
    ],
)
def test_nan_costs_no_step_in_a_program_that_does_not_repeat_its_bits(
    tmp_path, program, world, spares
):
    fault = "miscompute@rank=1,step=4,error=nan"
    outcome = finish(tmp_path, program, world, [fault], spares=spares)
    assert [each["skipped"] for each in outcome.results] == [[]] * 2
    assert explain(tmp_path)[-1] == (4, "arithmetic", "bad device", [1])


@pytest.mark.parametrize("is_by_rank", [False, True])
def test_such_a_program_skips_a_bad_batch(tmp_path, is_by_rank):
    def loss(model, step, id):
        return bad_sample(model, step, 3 * step.number - 3 + job().rank if is_by_rank else id)

    outcome = train(tmp_path, Trainer(5, loss=loss, net=noisy_net), spares=1)
    assert [each["skipped"] for each in outcome.results] == [[4]] * 3
    # Data by rank looks like a bad device, until the spare gets the same.
    assert verdicts(outcome).count(("bad device", 4, 1)) == is_by_rank


def test_a_newcomer_is_not_blamed_for_a_layer_that_thaws_in_its_first_step(tmp_path):
    def thawing(model, step, id):
        model.module[0].requires_grad_(step.number > 3)
        return loss_of(model, id)

    outcome = train(tmp_path, Trainer(5, loss=thawing), "kill@rank=1,step=4", spares=1)
    assert verdicts(outcome) == []


@pytest.mark.parametrize("world", [2, 3])
def test_damaged_weights_are_repaired_and_blame_no_device(tmp_path, world):
    struck = []

    def flipping(model, step, id):
        if step.number == 4 and job().rank == 1 and not struck:
            struck.append(id)
            model.module[0].weight.data[0, 0] += 1
        return loss_of(model, id)

    launch = Launch(world, variables=EVERY_STEP)
    outcome = forked_jobs.run(tmp_path, Trainer(loss=flipping), launch)
    assert (outcome.status, outcome.journal.causes, verdicts(outcome)) == (0, ["memory"], [])


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.knob = {"factor": 1.0}

    def forward(self, x):
        return x * self.knob["factor"] * float(os.environ.get("FACTOR", "1"))


def annealed(change):
    def annealing(model, step, id):
        if step.number == 2:
            change(model.module[-1])  # No newcomer runs this step.
        return loss_of(model, id)

    return Trainer(loss=annealing, net=lambda: make_net().append(Scaling()))


@pytest.mark.parametrize("world", [2, 3])
def test_a_newcomer_that_lacks_unprotected_state_stops_the_job_unblamed(tmp_path, world):
    program = annealed(lambda layer: layer.knob.update(factor=0.5))
    outcome = stopped(tmp_path, program, "kill@rank=1,step=4", world=world, spares=1)
    assert verdicts(outcome) == [("no culprit", 4, -1)] and "'Scaling.knob'" in outcome.log
    assert saved_steps(tmp_path / "saved")[-1] == 3


def test_state_that_no_survey_finds_stops_the_job_at_the_second_newcomer(tmp_path):
    program = annealed(lambda _: os.environ.update(FACTOR="0.5"))
    outcome = stopped(tmp_path, program, "kill@rank=1,step=4", spares=3)
    assert verdicts(outcome) == [("bad device", 4, 1), ("no culprit", 4, -1)]
    assert "training.protect" in outcome.log and saved_steps(tmp_path / "saved")[-1] == 3


def test_a_penalty_outside_the_model_is_no_fault_and_hides_none(tmp_path):
    def penalized(model, step, id):
        return loss_of(model, id) + (step.number > 2) * model.module[0].weight.square().sum()

    fault = "miscompute@rank=1,step=6"
    outcome = train(tmp_path, Trainer(loss=penalized), fault, spares=1, **EVERY_STEP)
    assert verdicts(outcome) == [("bad device", 6, 1)]
    assert all(each["began"].count(3) <= 1 for each in outcome.results)


seen = []
own_generator = torch.Generator().manual_seed(0)


class Appending(nn.Module):
    def forward(self, x):
        seen.append(len(x))
        return x


class Drawing(nn.Module):
    def forward(self, x):
        return x + torch.rand((), generator=own_generator)


class Printing(nn.Module):
    def forward(self, x):
        os.write(2, b"a pass\n")
        return x


rand = ctypes.CDLL(None).rand


class Native(nn.Module):
    def forward(self, x):
        return x + rand() % 8


class Settings(dict):
    __getattr__ = dict.__getitem__  # A missing attribute raises KeyError.


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: seen.append(0))
    return layer


@pytest.mark.parametrize("layer", [Appending, Drawing, Printing, Native, hooked])
def test_a_model_with_side_effects_is_not_audited_by_default(tmp_path, layer):
    def program():
        result = Trainer(2, net=lambda: make_net().append(layer()))()
        return result | {"seen": len(seen)}

    outcome = train(tmp_path / "default", program, world=2)
    wanted = train(tmp_path / "never", program, world=2, **NEVER)
    assert states(outcome) == states(wanted)
    assert outcome.results[0]["seen"] == wanted.results[0]["seen"]
    assert outcome.log.count("a pass") == wanted.log.count("a pass")


@pytest.mark.parametrize("native", [_core, _core.Options, _core.Options(), torch.add, math.sin])
def test_only_the_native_code_of_known_libraries_is_trusted(native):
    class Using(nn.Module):
        def forward(self, x):
            return native, x

    is_trusted = not why_unsafe(Using(), is_requested=False)
    assert is_trusted == (native is torch.add or native is math.sin)


class Counting(list):
    loops = 0

    def __iter__(self):
        Counting.loops += 1
        return super().__iter__()


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings, self.widths = Settings(rate=0.1), Counting([1])

    def forward(self, x):
        return nn.functional.dropout(x, self.settings.rate, self.training)


def test_a_model_of_the_scripts_own_is_audited_by_default_and_does_not_notice(tmp_path):
    def program():
        return Trainer(net=lambda: make_net().append(Configured()))() | {"loops": Counting.loops}

    faults = "abort@rank=0,step=3", "miscompute@rank=1,generation=1"
    outcome = train(tmp_path, program, *faults, spares=1)
    assert verdicts(outcome) == [("bad device", 3, 1)]
    assert [each["loops"] for each in outcome.results] == [0] * 3


def test_without_ddp_an_audit_calls_the_body_for_the_neighbours_share(tmp_path):
    def program():
        training, model = start(), make_net()
        torch.manual_seed(1 + training.job.rank)
        optimizer, results = ReplicaOptimizer(model.parameters(), torch.optim.Adam), []
        training.protect(model, optimizer)

        def body(step):
            for id in step.microbatches:
                step.backward(model(samples(id)).square().mean())
            results.append((step.number, optimizer.step()))

        training.run(6, body)
        assert len(dict(results)) == len(results)
        return {"rank": training.job.rank, "state": model.state_dict()}

    faults = "glitch@rank=0,step=2,error=bits", "miscompute@rank=2,step=4,error=bits"
    outcome = train(tmp_path / "hit", program, *faults, spares=1, **EVERY_STEP)
    assert states(outcome) == states(train(tmp_path / "calm", program))
    assert verdicts(outcome) == [("passing fault", 2, 0), ("bad device", 4, 2)]


@pytest.mark.parametrize("axis, culprit", [("tp", 3), ("pp", 1), ("pp", 4)])
def test_what_ranks_exchange_names_the_first_wrong_one(tmp_path, axis, culprit):
    """The fault is in an activation, so it spoils the gradients of both ranks of the replica."""

    def program():
        dist.init_process_group("regroup")
        job().set_mesh(MeshShape(**{axis: 2}))
        training, pair, layer = Training(), group(axis), nn.Linear(3, 3)
        nn.init.constant_(layer.weight, 0.1 + pair.rank()), nn.init.zeros_(layer.bias)
        optimizer = ReplicaOptimizer(layer.parameters(), torch.optim.Adam)
        training.protect(layer, optimizer)
        is_faulty = job().generation == 0 and job().member == culprit + 1

        def forward(step, x):
            return layer(x) * (1.001 if is_faulty and step.number >= 3 else 1)

        def body(step):
            for x in map(samples, step.microbatches):
                if axis == "tp":
                    whole = (part := forward(step, x)).detach().clone()
                    dist.all_reduce(whole, group=pair, async_op=True).wait()
                    part.backward(whole)
                elif pair.rank() == 0:
                    dist.send((y := forward(step, x)).detach(), group=pair, group_dst=1)
                    dist.recv(gradient := torch.empty_like(x), group=pair, group_src=1)
                    y.backward(gradient)
                else:
                    dist.recv(x, group=pair, group_src=0)
                    forward(step, x.requires_grad_()).square().mean().backward()
                    dist.send(x.grad, group=pair, group_dst=0)
                optimizer.accumulate(step)
            optimizer.step()

        training.run(4, body)

    outcome = train(tmp_path, program, world=6, spares=1, **EVERY_STEP)
    assert verdicts(outcome) == [("bad device", 3, culprit)]


@pytest.mark.parametrize("is_lasting", [False, True])
def test_a_checksum_finds_a_wrong_reduction_in_exact_mode(tmp_path, is_lasting):
    def program(is_faulty=True):
        training, model, reduce, struck = start(), make_plain_net(), Shards.reduce, []
        optimizer = ReplicaOptimizer(model.parameters(), torch.optim.Adam, exact=True)
        training.protect(model, optimizer)

        def reduce_wrongly(shards):
            reduce(shards)
            if is_faulty and job().step == 2 and (is_lasting or len(struck) < 2):
                struck.append(True)
                shards.all_sums()[0][:2] += torch.tensor([1 << 36, -1 << 36])

        Shards.reduce = reduce_wrongly
        training.run(4, ordinary_step(model, optimizer))
        return {"rank": job().rank, "state": model.state_dict()}

    if is_lasting:
        assert verdicts(stopped(tmp_path, program, world=2, **EVERY_STEP)) == [
            ("no culprit", 3, -1)
        ]
        return
    outcome = train(tmp_path / "hit", program, world=2, **EVERY_STEP)
    assert states(outcome) == states(train(tmp_path / "calm", lambda: program(False), world=2))
    assert verdicts(outcome) == [("passing fault", 3, -1)] and "checksum" in outcome.log


# The C++ trainer.


def regroup_train(folder, *flags, inject="", trainer=(), command="run", status=0):
    folder.mkdir()
    program = [BUILD / "bin/regroup-train", "--data", ROOT / "LICENSE", "--steps", "12", "--exact"]
    program += ["--microbatches", "3", "--save", "model", *trainer]
    launcher = [BUILD / "bin/regroup", command, "--heartbeat-timeout", "30s", "--run-dir", "run0"]
    environment = clean_environment() | {"REGROUP_INJECT": inject}
    run = functools.partial(subprocess.run, cwd=folder, env=environment, timeout=120)
    assert run([*launcher, *flags, "--", *program]).returncode == status
    return (folder / "model").read_bytes() if status == 0 else None


def test_the_cpp_trainer_ends_on_the_right_bits(tmp_path):
    wanted = regroup_train(tmp_path / "calm", "-n", "3")
    faults = "glitch@rank=0,step=3,error=nan;miscompute@rank=1,step=6,error=nan"
    assert regroup_train(tmp_path / "alarms", "-n", "3", inject=faults) == wanted
    assert explain(tmp_path / "alarms") == [
        (3, "arithmetic", "passing fault", [0]),
        (6, "arithmetic", "bad device", [1]),
    ]
    flags = "-n", "3", "--audit-every", "1"
    assert regroup_train(tmp_path / "audits", *flags, inject="miscompute@rank=2,step=5") == wanted
    assert explain(tmp_path / "audits") == [(5, "arithmetic", "bad device", [2])]


def test_a_bad_rank_of_a_tensor_group_is_named(tmp_path):
    split = ("--tp", "2")
    wanted = regroup_train(tmp_path / "calm", "-n", "2", trainer=split)
    for error, flags in (("small", ["--audit-every", "1"]), ("nan", [])):
        folder, fault = tmp_path / error, f"miscompute@rank=3,step=3,error={error}"
        assert regroup_train(folder, "-n", "6", *flags, inject=fault, trainer=split) == wanted
        assert explain(folder) == [(3, "arithmetic", "bad device", [3])]


def test_a_spare_outvotes_one_of_two_cpp_ranks(tmp_path):
    flags = "-n", "2", "--spares", "1", "--audit-every", "1"
    regroup_train(tmp_path / "job", *flags, inject="miscompute@rank=1,step=9")
    assert explain(tmp_path / "job")[1:] == [(9, "arithmetic", "bad device", [1])]


def test_chaos_injects_wrong_arithmetic(tmp_path):
    flags = "-n", "3", "--audit-every", "1", "--kinds", "glitch,miscompute", "--every", "2"
    regroup_train(tmp_path / "job", *flags, "--seed", "1", "--result", "model", command="chaos")

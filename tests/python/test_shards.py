"""State with no copy: FSDP2 on a flat mesh and ZeRO, and their checkpoints at other sizes."""

import functools
import subprocess
import sys

import forked_jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import BUILD, WORKERS, clean_environment, launch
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
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ExponentialLR

from regroup import UsageError
from regroup.torch import checkpoint

MICROBATCHES = 6


def shard(net, **settings):
    return fully_shard(net, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **settings)


def whole_weights(training, model):
    found = []

    def gather():
        found[:] = [each.full_tensor().detach() for each in model.parameters()]

    training.once(gather)
    return found


def serial(steps, net=None):
    net = net or make_net()
    return train_alone(net, [adam(net.parameters())], range(1, steps + 1), MICROBATCHES)


def sharded(steps, **settings):
    training = start(MICROBATCHES)
    model = shard(make_net(), **settings)
    optimizer = adam(model.parameters())
    training.protect(model, optimizer)
    training.run(steps, ordinary_step(model, optimizer))
    return whole_weights(training, model)


def test_fsdp_ends_on_the_same_bits_through_replacements(tmp_path):
    program = functools.partial(sharded, 8)
    clean = replaced(tmp_path / "clean", program, 2)
    faults = ["kill@rank=1,step=1,point=vote", "kill@rank=0,step=6,op=reduce_scatter"]
    outcome = replaced(tmp_path / "faults", program, 2, *faults)
    assert ("roll back", 2) in outcome.journal.decisions
    assert_all_close(outcome, clean.results[0], atol=0)


def by_columns(parameter):
    return Shard(1) if parameter.shape == (8, 8) else Shard(0)


def test_a_checkpoint_loads_at_other_sizes_and_along_other_axes(tmp_path):
    for steps, world, settings in (
        (2, 3, {}),
        (4, 2, {"shard_placement_fn": by_columns}),
        (6, 1, {}),
        (8, 3, {}),
    ):
        program = functools.partial(sharded, steps, **settings)
        outcome = finish(tmp_path, program, world, variables=SAVING)
        assert outcome.journal.steps == [steps - 1, steps]
    assert_all_close(outcome, weights(serial(8)))


def thawing(steps):
    training = start(MICROBATCHES)
    net = make_net()
    net[0].requires_grad_(False)
    model = shard(net)
    optimizer = adam(model.parameters())
    training.protect(model, optimizer)
    training.run(2, ordinary_step(model, optimizer))
    model.requires_grad_(True)
    training.run(steps, ordinary_step(model, optimizer))
    return whole_weights(training, model)


def test_the_moments_of_a_thawed_layer_load_at_another_size(tmp_path):
    finish(tmp_path, functools.partial(thawing, 4), 3, variables=SAVING)
    outcome = finish(tmp_path, functools.partial(thawing, 6), 2, variables=SAVING)
    net = make_net()
    optimizer = adam(net.parameters())
    net[0].requires_grad_(False)
    train_alone(net, [optimizer], (1, 2), MICROBATCHES).requires_grad_(True)
    assert_all_close(outcome, weights(train_alone(net, [optimizer], range(3, 7), MICROBATCHES)))


def test_a_checkpoint_of_another_model_is_refused_by_name(tmp_path):
    def wider():
        training = start(MICROBATCHES)
        model = shard(nn.Sequential(nn.Linear(3, 9)))
        training.protect(model)
        training.run(3, lambda step: None)

    finish(tmp_path, functools.partial(sharded, 1), 3, variables=SAVING)
    outcome = forked_jobs.run(tmp_path, wider, forked_jobs.Launch(2, variables=SAVING))
    assert outcome.status == 1
    assert "'model/0.weight' is [8, 3] of float32 there, and [9, 3]" in outcome.journal.ending[1]


def test_fsdp_shrinks_by_a_restart_and_keeps_its_samples(tmp_path):
    """The first worker to die is not replaced. The second dies while the new job loads."""
    faults = ["kill@rank=0,step=5", "kill@rank=1,point=load"]
    outcome = launch(
        tmp_path, 3, WORKERS / "flat_fsdp.py", "shrink", inject=faults, flags=["--max-restarts", 0]
    )
    assert outcome.only("world") == 1 and outcome.only("gap") < 1e-5
    assert outcome.only("first_step") > 1


def test_fsdp_does_not_shrink_before_a_step_has_fixed_the_scripts_own_batch(tmp_path):
    settings = {"inject": ["kill@rank=2,point=start"], "flags": ["--max-restarts", 0], "status": 1}
    outcome = launch(tmp_path, 3, WORKERS / "flat_fsdp.py", "grow", **settings)
    assert outcome.journal.steps == []


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_grows_by_a_restart_and_redoes_no_step(tmp_path, ranks):
    flags = ["--spares", 3 - ranks, "--max-world-size", 3]
    variables = {"LAUNCHER": str(BUILD / "bin/regroup")}
    outcome = launch(
        tmp_path, ranks, WORKERS / "flat_fsdp.py", "grow", flags=flags, variables=variables
    )
    assert outcome.only("world") == 3 and outcome.only("gap") < 1e-5
    assert outcome.only("first_step") > 1


def zero_redundancy(as_view):
    training = start(MICROBATCHES)
    model = DDP(make_net())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.Adam, parameters_as_bucket_view=as_view, lr=0.02, eps=1e-3
    )
    scheduler = ExponentialLR(optimizer, 0.9)
    training.protect(model, optimizer)
    train = ordinary_step(model, optimizer)
    training.run(8, lambda step: (train(step), scheduler.step()))
    return weights(model)


@pytest.mark.parametrize("as_view", [False, True])
def test_zero_redundancy_optimizer_survives_faults_in_its_update(tmp_path, as_view):
    faults = [
        "kill@rank=1,step=1,point=vote",
        "abort@rank=0,step=3,op=broadcast",
        "abort@rank=1,step=4,point=voted",
        "kill@rank=0,step=6,op=broadcast",
    ]
    outcome = replaced(tmp_path, functools.partial(zero_redundancy, as_view), 2, *faults)
    net = make_net()
    optimizer = adam(net.parameters())
    scheduler = ExponentialLR(optimizer, 0.9)
    assert_all_close(outcome, weights(train_alone(net, [optimizer, scheduler], range(1, 9), 6)))


class Mixed(nn.Module):
    """Has tied weights, buffers of several types, and a weight that is not in row-major order."""

    def __init__(self):
        super().__init__()
        self.net, self.norm = make_net(), nn.BatchNorm1d(3)
        self.tied = self.net[2]
        self.net[0].weight.data = self.net[0].weight.data.t().contiguous().t()
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("average", torch.zeros(1))

    def forward(self, x):
        return self.net(self.norm(x))


def mixed():
    training = start(MICROBATCHES)
    net = Mixed()
    model = DDP(net)
    optimizer = adam(model.parameters())
    training.protect(model, optimizer)
    train = ordinary_step(model, optimizer)
    training.run(3, lambda step: (train(step), net.average.add_(1)))
    return dist.get_rank(), {key: each.clone() for key, each in net.state_dict().items()}


def export(folder, *arguments):
    environment = clean_environment() | {
        "PYTHON_EXEC": sys.executable,
        "PYTHONPATH": BUILD / "python",
    }
    command = [BUILD / "bin/regroup", "checkpoint", "export", "saved", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, timeout=120, check=False).returncode


def test_an_export_is_the_state_dict_of_the_unwrapped_model(tmp_path):
    wanted = dict(finish(tmp_path, mixed, 2, variables=SAVING).results)[0]
    assert export(tmp_path, "my model.safetensors", "--only", "model") == 0
    torch.testing.assert_close(load_file(tmp_path / "my model.safetensors"), wanted, atol=0, rtol=0)
    assert checkpoint.load(tmp_path / "saved", step=2)["average"] == 2
    with pytest.raises(UsageError, match="no object named 'modle'; it has model, optimizer"):
        checkpoint.export_safetensors(tmp_path / "saved", tmp_path / "other", only="modle")
    assert not (tmp_path / "other").exists()


def scheduled(steps, *, wrap=shard, source=None, lr=0.02, overridden=()):
    training = start(MICROBATCHES)
    model = wrap(make_net())
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, eps=1e-3)
    scheduler = ExponentialLR(optimizer, 0.9)
    training.protect(model, optimizer)
    training.override(*overridden)
    if source:
        training.start_from(source)
    train = ordinary_step(model, optimizer)
    training.run(steps, lambda step: (train(step), scheduler.step()))
    return whole_weights(training, model) if wrap is shard else weights(model)


def plain_objects():
    net = make_net()
    optimizer = adam(net.parameters())
    return net, optimizer, ExponentialLR(optimizer, 0.9)


def plain_weights(steps):
    net, *updaters = plain_objects()
    return weights(train_alone(net, updaters, range(1, steps + 1), MICROBATCHES))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_pytorch_goes_on_from_an_exported_dcp_folder(tmp_path):
    finish(tmp_path, functools.partial(scheduled, 3), 3, variables=SAVING)
    assert checkpoint.export_dcp(tmp_path / "saved", tmp_path / "dcp") == 3
    net, optimizer, scheduler = plain_objects()
    state = dict(zip(("model", "optimizer"), get_state_dict(net, optimizer)))
    state |= {"scheduler": scheduler.state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    set_state_dict(
        net, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    scheduler.load_state_dict(state["scheduler"])
    train_alone(net, [optimizer, scheduler], range(state["step"] + 1, 7), MICROBATCHES)
    torch.testing.assert_close(weights(net), plain_weights(6), atol=1e-5, rtol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("wrap", [shard, DDP])
def test_a_job_starts_from_a_dcp_folder_with_its_moments_and_step(tmp_path, wrap):
    net, optimizer, scheduler = plain_objects()
    train_alone(net, [optimizer, scheduler], (1, 2, 3), MICROBATCHES)
    state = dict(zip(("model", "optim"), get_state_dict(net, optimizer)))
    dcp.save({"app": state | {"lr": scheduler.state_dict()}}, checkpoint_id=tmp_path / "dcp")
    program = functools.partial(scheduled, 6, wrap=wrap, source="dcp")
    outcome = replaced(tmp_path, program, 2, "kill@rank=1,step=4")
    assert outcome.journal.steps == [4, 5, 6]
    assert_all_close(outcome, plain_weights(6))


def test_an_overridden_rate_keeps_its_place_in_the_schedule_through_a_fault(tmp_path):
    finish(tmp_path, functools.partial(scheduled, 3, wrap=DDP), 2, variables=SAVING)
    program = functools.partial(scheduled, 7, wrap=DDP, lr=0.01, overridden=["lr"])
    outcome = replaced(tmp_path, program, 2, "abort@rank=0,step=4", "kill@rank=1,step=6", **SAVING)
    net, optimizer, scheduler = plain_objects()
    train_alone(net, [optimizer, scheduler], (1, 2, 3), MICROBATCHES)
    optimizer.param_groups[0]["lr"] /= 2
    assert_all_close(outcome, weights(train_alone(net, [optimizer, scheduler], range(4, 8), 6)))

    misspelt = functools.partial(scheduled, 8, wrap=DDP, overridden=["learning_rate"])
    assert "override() names 'learning_rate'" in refusal(tmp_path, misspelt, 1)

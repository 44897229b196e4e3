"""`mpu` and the buffer layouts, with stand-ins. test_stacks.py has the real packages."""

import json
import signal
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import WORKERS, Outcome, forked, launch
from torch import nn, optim
from workers.trainers import Wrapper

from regroup import MeshShape, UsageError
from regroup.torch import BufferLayout, ReplicaOptimizer, mpu

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    return forked(tmp_path_factory.mktemp("startup"), "startup.py")


def test_the_accessors_and_their_groups_follow_a_resize(started):
    statuses, reports = started["resized"].values()
    assert statuses == [0, KILLED] + [0] * 6
    assert [each["worlds"] for each in reports] == [[8, 4, 4]] * 4
    assert any(each["moved"] for each in reports)


def test_another_rank_builds_first_if_rank_zero_dies(started):
    statuses, reports = started["builder_dies"].values()
    assert statuses == [KILLED, 0, 0]
    assert sorted(each["got"] for each in reports) in (["built", "by 2"], ["built", "by 3"])


def test_an_adopted_gloo_job_survives_a_death(started):
    statuses, reports = started["adopted"].values()
    assert statuses == [0, KILLED, 0, 0]
    assert [each["last"] for each in reports] == [[[0, 1], [0, 1]]] * 2


def test_initialize_adopts_the_back_end_and_seeds(backend):
    world = dist.group.WORLD
    assert mpu.initialize(seed=5) is None
    assert dist.group.WORLD is world and mpu.is_initialized() and torch.initial_seed() == 5
    assert mpu.get_data_parallel_group() is mpu.get_data_parallel_group()
    assert mpu.get_virtual_pipeline_model_parallel_world_size() is None


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: mpu.initialize(seed=0), "seed"),
        (lambda: mpu.initialize(tp=2), "not divisible"),
        (lambda: mpu.initialize(pp=2, defer=True), "not divisible"),
        (lambda: mpu.initialize_model_parallel(1, 1, 2), "virtual"),
        (lambda: (mpu.initialize(defer=True), mpu.get_data_parallel_group()), "has finished"),
        (mpu.get_tensor_model_parallel_rank, r"initialize\(\) first"),
        (lambda: mpu.rank_zero_first(print), r"initialize\(\) first"),
        (mpu.get_seeds, "has not yet"),
        (lambda: mpu.mesh_of(json), "json is no mpu"),
    ],
)
def test_mpu_says_what_is_wrong(single_rank, call, complaint):
    with pytest.raises(UsageError, match=complaint):
        call()


def foreign(**sizes):
    answers = {f"get_{key}_parallel_world_size": (lambda n=n: n) for key, n in sizes.items()}
    return SimpleNamespace(**answers)


@pytest.mark.parametrize(
    ("given", "world", "shape"),
    [
        (None, 1, {}),
        (foreign(model=4, data=3), 12, {"tp": 4}),
        (foreign(slice=2, model=6, pipe=3), 6, {"tp": 2, "pp": 3}),
        (foreign(tensor_model=2, slice=5, pipeline_model=3, pipe=5), 6, {"tp": 2, "pp": 3}),
        (foreign(context=2, expert_model=4, data=2), 4, {"cp": 2, "ep": 4}),
    ],
)
def test_a_mesh_is_read_by_the_newest_name(given, world, shape):
    mesh = mpu.mesh_of(given)
    assert (mesh.world, mesh.shape) == (world, MeshShape(**shape))


def test_a_mesh_must_fit_the_world(backend):
    with pytest.raises(UsageError, match="but the world is 1"):
        mpu.mesh_of(foreign(model=2, data=2))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    statuses, reports = forked(tmp_path_factory.mktemp("layouts"), "layouts.py").values()
    assert statuses == [0, KILLED, 0, KILLED, 0]
    outcome = Outcome("", reports)
    assert outcome.only("world") == 2
    return outcome


@pytest.mark.parametrize("layout", [each.name for each in BufferLayout])
def test_each_layout_ends_on_the_fault_free_bits(faulty, layout):
    has_experts = layout == "dense_and_expert"
    for name in [f"{layout}/plain"] + ([] if has_experts else [f"{layout}/exact"]):
        for report in faulty.reports:
            assert report["faulty"][name] == report["fault_free"][name]
        assert len({report["fault_free"][name] for report in faulty.reports}) == 1 + has_experts
        serial = faulty.only("serial")[has_experts]
        assert faulty.only("norms")[name] == pytest.approx(serial, rel=0.01)


@pytest.mark.parametrize("layout", ["flat", "bucketed", "parameters_and_gradients"])
def test_the_layout_is_told_from_a_wrapper_its_chunks_or_its_buffers(layout):
    model = Wrapper(nn.Linear(2, 2), layout)
    (buffers,) = (value for key, value in vars(model).items() if key.endswith("buffers") and value)
    for given in (model, [model, model], buffers):
        assert BufferLayout.of(given).name == layout


def test_buckets_are_reduced_in_the_backward_pass_where_that_changes_no_bit(tmp_path):
    fault = "abort@rank=1,step=3,op=reduce_scatter"
    outcome = launch(tmp_path, 3, WORKERS / "overlap.py", inject=[fault])
    for way, (without, with_overlap) in outcome.only("bits").items():
        assert with_overlap == without, way
    # The first step of each generation only watches: 1, 3 after the fault, and 5 when it is redone.
    assert outcome.only("generation") == 2 and outcome.only("gathered_buckets") == 3
    assert outcome.only("early") == {
        "plain": [2, 4, 6],
        "no_sync_forgotten": [],
        "scaled_by_rank": [],
        "changes_its_ways": [2, 4],
    }


class ZeroBuffer:
    data = torch.zeros(4)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ([ZeroBuffer()], "test_megatron.ZeroBuffer has an unknown buffer layout.*MemoryBuffer"),
        (nn.Linear(2, 2), "Linear has an unknown"),
        (torch.zeros(4), "torch.Tensor has an unknown"),
        ("buffers", "^str has an unknown"),
        ({}, "the dict holds no gradient buffers"),
        ([Wrapper(nn.Linear(2, 2), kind) for kind in ("flat", "bucketed")], "bucketed and flat"),
        (Wrapper(nn.Linear(2, 2), "flat"), "parameter 'weight' has no main_grad in the buffers"),
    ],
)
def test_unknown_buffers_are_refused_by_name(given, complaint):
    model = Wrapper(nn.Linear(2, 2), "flat").module
    with pytest.raises(UsageError, match=complaint):
        ReplicaOptimizer(model.named_parameters(), optim.SGD, buffers=given)


def test_the_trainers_buffer_is_the_gradient_and_the_rate_is_that_at_the_step(training):
    model = Wrapper(nn.Linear(2, 1, bias=False), "flat")
    weight = model.module.weight
    nn.init.zeros_(weight)
    optimizer = ReplicaOptimizer([weight], optim.SGD, buffers=model, lr=1)
    training.protect(optimizer)

    def body(step):
        assert training.current_step is step
        model._grad_buffers[torch.float32].data[:2] += torch.tensor([24, 32])
        assert optimizer.step(step, loss_scale=4).gradient_norm == 5
        optimizer.param_groups[0]["lr"] = 10

    training.run(2, body)
    assert weight.tolist() == [[-33, -44]]
    assert optimizer._shards[0].sums[0] is weight.main_grad and training.current_step is None

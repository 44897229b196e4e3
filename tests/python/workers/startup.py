"""Three ways to start. Each rank asserts what `mpu` answers."""

import os
import random
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy
import torch
import torch.distributed as dist
from common import report
from forks import members, run, write_outcomes

from regroup.torch import Training, job, mpu

OLD_NAMES = (["model"], ["pipe"], ["data"])


def check_answers(held):
    """Checks the accessors against the arithmetic of tp = 2 and pp = 2 in the order tp-pp-dp."""
    rank, world = dist.get_rank(), dist.get_world_size()
    tp, pp, dp = rank % 2, rank // 2 % 2, rank // 4
    tensor, pipeline = [rank - tp, rank - tp + 1], [rank - 2 * pp, rank - 2 * pp + 2]
    data = list(range(rank % 4, world, 4))
    expected = dict.fromkeys(("tensor_model", "slice", "model", "expert_tensor"), (tp, tensor))
    expected |= dict.fromkeys(("pipeline_model", "pipe"), (pp, pipeline))
    expected |= dict.fromkeys(("data", "expert_data"), (dp, data))
    expected |= dict.fromkeys(("context", "expert_model"), (0, [rank]))
    for name, (index, ranks) in expected.items():
        group = held.setdefault(name, getattr(mpu, f"get_{name}_parallel_group")())
        assert getattr(mpu, f"get_{name}_parallel_rank")() == dist.get_rank(group) == index
        assert getattr(mpu, f"get_{name}_parallel_world_size")() == len(ranks)
        assert members(group) == dist.get_process_group_ranks(group) == ranks
    assert mpu.get_tensor_model_parallel_src_rank() == tensor[0]
    assert mpu.get_data_parallel_src_rank() == data[0]
    assert mpu.get_pipeline_model_parallel_next_rank() == pipeline[1 - pp]
    assert mpu.get_pipeline_model_parallel_last_rank() == pipeline[1]
    assert (mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()) == (pp == 0, pp == 1)
    assert mpu.is_pipeline_last_stage(vp_stage=0) is False
    assert mpu.is_rank_in_embedding_group(vp_stage=1) == (pp == 1)
    assert members(mpu.get_embedding_group()) == pipeline
    assert (mpu.get_position_embedding_group(check_initialized=False) is None) == (pp == 1)

    old = SimpleNamespace(
        **{name: getattr(mpu, name) for name in dir(mpu) if name.split("_")[1:2] in OLD_NAMES}
    )
    for mesh in (mpu.mesh_of(mpu), mpu.mesh_of(old)):
        assert all(mesh.groups(axis) == job().mesh.groups(axis) for axis in ("tp", "dp", "pp"))
    assert mpu.mesh_of(None).dp == world


def resized():
    finish = mpu.initialize(2, 2, order="tp-pp-dp", virtual_stages=2, seed=7, defer=True)
    rank = int(os.environ["RANK"])
    assert (mpu.get_tensor_model_parallel_rank(), mpu.get_data_parallel_world_size()) == (
        rank % 2,
        2,
    )
    assert not dist.is_initialized() and not mpu.is_initialized()
    finish()
    seed = 7 + 100 * (rank // 2 % 2)
    assert (torch.initial_seed(), random.random()) == (seed, random.Random(seed).random())
    assert numpy.random.rand() == numpy.random.RandomState(seed).rand()
    assert mpu.get_seeds().tensor == seed + 2718 + rank % 2

    held, worlds = {}, []

    def train(step):
        check_answers(held)
        step.on_commit(lambda: worlds.append(dist.get_world_size()))

    Training().run(3, train)
    report(worlds=worlds, moved=dist.get_rank() != rank)


def builder_dies():
    mpu.initialize_model_parallel(1, 1)
    index = Path("index")

    def build():
        if index.exists():
            return index.read_text()
        assert dist.get_rank() == 0
        if os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        index.write_text(f"by {job().member}")
        return "built"

    report(got=mpu.rank_zero_first(build))


def adopted():
    dist.init_process_group("gloo")
    gloo = dist.group.WORLD
    mpu.initialize(tp=2)
    assert (dist.get_backend(), dist.get_backend(gloo)) == ("regroup", "gloo")
    assert members(gloo) == members(None) == [0, 1, 2, 3]
    sums = []
    Training().run(
        2, lambda _: sums.append((members(None), members(mpu.get_model_parallel_group())))
    )
    report(last=sums[-1])


outcomes = {
    "resized": run(resized, 8, "kill@rank=1,step=2,point=vote"),
    "builder_dies": run(builder_dies, 3),
    "adopted": run(adopted, 4, "kill@rank=1,step=2"),
}
write_outcomes(outcomes)

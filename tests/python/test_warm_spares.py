"""Spares that build their model before the job needs them."""

import functools
import time
from pathlib import Path

import forked_jobs
import torch.distributed as dist
from loops import adam, assert_all_close, finish, make_net, ordinary_step, start, weights
from test_shards import MICROBATCHES, serial, shard, whole_weights
from torch.nn.parallel import DistributedDataParallel

from regroup.torch import job

STEPS = 6


def await_built_spares(count):
    deadline = time.monotonic() + forked_jobs.TIMEOUT_S / 2
    while len(list(Path().glob("built-*"))) < count:
        assert time.monotonic() < deadline, "the spares have not built their models"
        time.sleep(0.01)


def script(wrap, spares):
    training = start(MICROBATCHES)
    model = wrap(make_net())
    optimizer = adam(model.parameters())
    training.protect(model, optimizer)
    if job().options.rank is None:
        Path(f"built-{dist.get_rank()}").touch()

    def train(step):
        if step.number == 2:
            await_built_spares(spares)
        ordinary_step(model, optimizer)(step)

    training.run(STEPS, train)
    return weights(model) if wrap is DistributedDataParallel else whole_weights(training, model)


def run(folder, wrap, spares, *faults):
    """Returns the decisions, and the ranks that the spares have built for."""
    program, variables = functools.partial(script, wrap, spares), {"REGROUP_WARM_SPARES": "on"}
    outcome = finish(folder, program, 2, list(faults), spares=spares, variables=variables)
    assert len(outcome.results) == 2
    assert_all_close(outcome, weights(serial(STEPS)))
    return outcome.journal.decisions, sorted(int(e.name[6:]) for e in folder.glob("built-*"))


def test_a_spare_that_was_built_for_the_last_rank_takes_the_first(tmp_path):
    fault = "kill@rank=0,step=4,point=vote"
    assert run(tmp_path, DistributedDataParallel, 1, fault) == ([("replace", 2)], [1])


def test_each_shard_gets_a_spare_of_its_own(tmp_path):
    fault = "kill@rank=0,step=4,point=vote"
    assert run(tmp_path, shard, 2, fault) == ([("roll back", 2)], [0, 1])


def test_a_warm_spare_that_is_never_needed_leaves_quietly(tmp_path):
    assert run(tmp_path, DistributedDataParallel, 1) == ([], [1])

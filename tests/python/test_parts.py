"""What one rank can show: the sampler, the codec, and the errors for wrong use."""

import math
import pickle
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import init_process_group
from torch.utils.data import DataLoader

from regroup import UsageError
from regroup.torch import ElasticSampler, ReplicaOptimizer, _codec
from regroup.torch.training.state import _parts


def test_the_sampler_gives_each_epoch_every_sample_once():
    sampler = ElasticSampler(range(10), 4)
    samples = [index for microbatch in range(5) for index in sampler.indices(microbatch)]
    assert sorted(samples[:10]) == sorted(samples[10:]) == list(range(10))
    assert samples[:10] != samples[10:]
    assert ElasticSampler(range(3), 7, shuffle=False).indices(1) == [1, 2, 0, 1, 2, 0, 1]


def test_a_retried_step_gets_its_batch_and_its_random_numbers_again(training):
    loader = DataLoader(range(99), batch_sampler=ElasticSampler(range(99), 2, shuffle=False))
    attempts = []

    def body(step):
        attempts.append((step.batch(loader).tolist(), torch.rand(()).item()))
        if len(attempts) == 2:
            training.job.abort("again")

    training.run(3, body)
    assert [batch[0] for batch, _ in attempts] == [0, 4, 4, 8]
    assert attempts[1] == attempts[2]
    with pytest.raises(UsageError, match="step.batch"):
        iter(ElasticSampler(range(9)))


def test_the_codec_keeps_types_and_never_unpickles(monkeypatch):
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    value = {
        (1, "a"): [None, True, 2**70, -math.inf, 0.1, "é", b"\0\xff", ()],
        "tuple": OrderedDict(milestones=Counter([3, 3])),
        2: [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.empty(0, 2), torch.tensor(True)],
        3: [np.float32(0.1), np.arange(3, dtype=np.uint32)],
    }
    assert repr(_codec.decode(_codec.encode(value) + bytes(9))) == repr(value)
    with pytest.raises(UsageError, match="format version 2"):
        _codec.decode(b"\2" + _codec.encode(value)[1:])
    with pytest.raises(UsageError, match="ndarray"):
        _codec.encode(np.array([print]))


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        (3, "cannot protect a int"),
        (Holder(print), "'Holder': it holds a builtin_function"),
        (optim.LBFGS([torch.ones(1, requires_grad=True)]), "cannot protect LBFGS"),
        (nn.ParameterList([torch.ones(4)[::2]]), "has gaps"),
    ],
)
def test_says_what_it_cannot_protect(training, target, complaint):
    with pytest.raises(UsageError, match=complaint):
        training.protect(target)
        training.run(1, lambda step: None)


def test_an_exception_leaves_the_state_of_the_last_step(training):
    model, holder = nn.Linear(2, 2), Holder(0)
    optimizer = optim.Adam(model.parameters())
    training.protect(model, optimizer, holder)

    def body(step):
        holder.value += 1
        model(torch.ones(2)).sum().backward()
        if step.number == 3:
            raise LookupError("a bad sample")
        optimizer.step()
        optimizer.zero_grad()

    with pytest.raises(LookupError):
        training.run(5, body)
    assert (holder.value, optimizer.state[model.bias]["step"], model.bias.grad) == (2, 2, None)


def test_a_state_dictionary_past_its_limit_is_refused_before_a_vote(training, monkeypatch):
    monkeypatch.setattr(_parts, "MAX_DICTIONARY_BYTES", 1 << 16)
    small, large = Holder(b""), Holder(bytes(1 << 17))
    training.protect(small)
    training.protect(large, capacity=1 << 18)
    training.run(1, lambda step: None)
    small.value = large.value
    with pytest.raises(UsageError, match="'Holder' takes 131,.* larger capacity"):
        training.run(2, lambda step: None)
    assert training.job.step == 1


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Muon, optim.LBFGS, optim.SparseAdam])
def test_only_element_wise_optimizers_are_sharded(training, kind):
    with pytest.raises(UsageError, match=kind.__name__):
        training.protect(ReplicaOptimizer(nn.Linear(2, 2).parameters(), kind))
        training.run(1, lambda step: None)


@pytest.mark.parametrize(("exact", "bad"), [(False, math.nan), (True, math.inf), (True, 1e9)])
def test_a_step_with_a_bad_gradient_is_skipped(training, exact, bad):
    weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    optimizer = ReplicaOptimizer([weight], optim.SGD, lr=0.25, exact=exact)
    training.protect(optimizer)
    results = []

    def body(step):
        for _ in step.microbatches:
            (weight.sum() * (bad if step.number == 2 else 1)).backward()
            optimizer.accumulate(step, step.number)
        results.append(optimizer.step(step))

    training.run(3, body)
    assert [(each.loss, each.skipped) for each in results] == [(1, False), (2, True), (3, False)]
    assert weight.tolist() == [0.5] * 3


def test_exact_mode_needs_each_microbatch_by_itself(training):
    weight = torch.ones(3, requires_grad=True)
    optimizer = ReplicaOptimizer([weight], optim.SGD, exact=True)
    training.protect(optimizer)
    with pytest.raises(UsageError, match="after each backward pass"):
        training.run(1, lambda step: (weight.sum().backward(), optimizer.step(step)))


def test_the_back_end_may_be_named_for_each_device(single_rank):
    init_process_group("cpu:regroup,cuda:regroup")  # As imported before regroup.torch.
    assert dist.get_backend() == "regroup"
    dist.barrier()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: dist.recv(torch.ones(1)), "alone in its group"),
        (lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND), "need integers"),
        (lambda: dist.all_reduce(torch.ones(1, device="meta")), "not on meta"),
        (lambda: dist.all_gather([torch.ones(1)] * 2, torch.ones(1)), "has 1 ranks"),
        (lambda: dist.all_gather([torch.ones(2)], torch.ones(1)), "has 2 elements"),
    ],
)
def test_the_back_end_says_what_it_cannot_do(backend, call, complaint):
    with pytest.raises(UsageError, match=complaint):
        call()

"""No kill, resize or resume skips or repeats a sample."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from jobs import IS_UNDER_ASAN
from loops import SAVING, adam, finish, make_net, refusal, replaced, start
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from regroup.torch import ElasticSampler, ReplicaOptimizer, Training

SAMPLES = 46

forks_loaders = pytest.mark.skipif(
    IS_UNDER_ASAN,
    reason="a forked loader can inherit the lock of GCC's ASan allocator from another thread",
)


class Seen:
    def __init__(self):
        self.steps = []

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def recording(make_loader):
    """A program that returns each step's samples."""

    def program():
        training, seen, model = start(), Seen(), DDP(make_net())
        loader, optimizer = (
            make_loader(dist.get_rank(), dist.get_world_size()),
            adam(model.parameters()),
        )
        training.protect(model, optimizer, seen)

        def train(step):
            own, shares = [], [None] * dist.get_world_size()
            for batch in step.batches(loader):
                own += batch.tolist()
                step.backward(model(batch.float().expand(3, -1).T).mean())
            dist.all_gather_object(shares, own)
            optimizer.step()
            optimizer.zero_grad()
            seen.steps.append(sorted(sample for share in shares for sample in share))

        training.run(int(os.environ["STEPS"]), train)
        return seen.steps

    return program


def drawn_on_gloo(make_loader, ranks, steps):
    def batches(loader):
        for epoch in range(steps):
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            yield from (each.tolist() for each in loader)

    streams = [batches(make_loader(rank, ranks)) for rank in range(ranks)]
    return [sorted(sample for each in streams for sample in next(each)) for _ in range(steps)]


class Lines(IterableDataset):
    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        worker = get_worker_info()
        own = range(self.rank, SAMPLES, self.world_size)
        return iter(own[worker.id :: worker.num_workers] if worker else own)


class ResumableLines(Lines):
    done = 0

    def __iter__(self):
        for sample in list(super().__iter__())[self.done :]:
            self.done += 1
            yield sample
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def sampled(rank, ranks, size=4, **settings):
    data = range(SAMPLES)
    return DataLoader(data, size, sampler=DistributedSampler(data, ranks, rank), **settings)


LOADERS = {
    "sampler": sampled,
    "sampler with workers": lambda *rank_and_size: sampled(
        *rank_and_size, num_workers=2, drop_last=True
    ),
    "stream": lambda *rank_and_size: DataLoader(Lines(*rank_and_size), 4),
    "stream with workers": lambda *rank_and_size: DataLoader(
        Lines(*rank_and_size), 4, num_workers=2
    ),
    "stateful loader": lambda *rank_and_size: StatefulDataLoader(Lines(*rank_and_size), 4),
    "stateful stream": lambda *rank_and_size: StatefulDataLoader(ResumableLines(*rank_and_size), 4),
    "stateful stream with workers": lambda *rank_and_size: StatefulDataLoader(
        ResumableLines(*rank_and_size), 4, num_workers=2
    ),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=forks_loaders if "workers" in k else ()) for k in LOADERS]
)
def test_each_step_has_the_samples_of_the_first_size(tmp_path, kind):
    program = recording(LOADERS[kind])
    faults = ["abort@rank=1,step=2,point=vote", "kill@rank=0,step=3,point=update"]
    finish(tmp_path, program, 3, faults, variables=SAVING | {"STEPS": 6})
    finish(tmp_path, program, 1, variables=SAVING | {"STEPS": 7})
    larger = finish(tmp_path, program, 4, variables=SAVING | {"STEPS": 10})
    assert larger.results == [drawn_on_gloo(LOADERS[kind], 3, 10)] * 3
    assert "microbatches = 3 (the script has 4)" in larger.log
    assert ("standby",) in larger.journal.events("member", "entered", "phase")


@forks_loaders
def test_a_rank_with_no_microbatch_draws_nothing_from_a_loader_with_workers(tmp_path):
    def program():
        dist.init_process_group("regroup")
        training, model = Training(1), make_net()
        optimizer = ReplicaOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        data, seen = torch.ones(9, 3), []
        loader = DataLoader(data, batch_sampler=ElasticSampler(data, 3), num_workers=1)
        training.protect(model, optimizer)

        def train(step):
            for batch in step.batches(loader):
                step.backward(model(batch).mean())
                seen.append(step.number)
            optimizer.step()
            optimizer.zero_grad()

        training.run(2, train)
        return seen

    assert sorted(finish(tmp_path, program, 2).results) == [[], [1, 2]]


def test_a_resume_says_which_settings_it_keeps(tmp_path):
    finish(tmp_path, recording(sampled), 2, variables=SAVING | {"STEPS": 2})
    edited = recording(lambda *rank_and_size: sampled(*rank_and_size, size=2))
    outcome = finish(tmp_path, edited, 2, variables=SAVING | {"STEPS": 4})
    assert outcome.results == [drawn_on_gloo(sampled, 2, 4)] * 2
    assert "from the checkpoint: batch_size = 4 (the script has 2)" in outcome.log


def test_a_resume_that_can_give_some_rank_no_share_and_may_not_shrink_is_refused(tmp_path):
    program, variables = recording(sampled), SAVING | {"STEPS": 2}
    finish(tmp_path, program, 2, variables=variables)
    log = refusal(tmp_path, program, 3, strategies="recover", variables=variables | {"STEPS": 3})
    assert "resume on fewer ranks" in log


class Augmented:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index + torch.rand(()).item() + random.random()


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=forks_loaders)])
def test_random_augmentation_is_the_same_through_a_replacement(tmp_path, workers):
    def make_loader(rank, ranks):
        torch.manual_seed(rank), random.seed(rank)
        data = Augmented()
        return DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=workers)

    fault_free = replaced(tmp_path / "fault_free", recording(make_loader), 2, STEPS=8)
    killed = replaced(tmp_path / "killed", recording(make_loader), 2, "kill@rank=1,step=4", STEPS=8)
    assert killed.results == fault_free.results
    fractions = [sample % 1 for step in fault_free.results[0] for sample in step]
    assert len(set(fractions)) == len(fractions)


def test_a_stream_that_no_other_rank_could_take_over_is_refused_at_once(tmp_path):
    class Private(IterableDataset):
        def __init__(self, rank, ranks):
            self.lines = range(rank, SAMPLES, ranks)

        def __iter__(self):
            return iter(self.lines)

    def make_loader(rank, ranks):
        return DataLoader(Private(rank, ranks), 4)

    assert "cannot read the stream" in refusal(
        tmp_path, recording(make_loader), 3, variables={"STEPS": 1}
    )
    outcome = finish(
        tmp_path,
        recording(lambda *_: make_loader),
        3,
        ["kill@rank=1,step=2"],
        variables={"STEPS": 6},
    )
    assert outcome.results[0] == drawn_on_gloo(make_loader, 3, 6)

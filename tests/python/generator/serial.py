"""Runs a generated script in one process, with PyTorch alone: the result that it should have.

Each name of `script.DISTRIBUTED_IMPORTS` has a stand-in. One process plays every rank of the first
launch, and goes through the whole global batch.
"""

import contextlib
import itertools
from types import SimpleNamespace

import torch
from generator.script import IMPORTS
from torch.utils.data import DistributedSampler, IterableDataset


def run(text, slots):
    """Runs the script in the current folder, and returns its results."""
    names = {}
    dist = _Dist()

    def sampler(data, **settings):
        return DistributedSampler(data, dist.size, dist.rank, **settings)

    names.update(
        dist=dist,
        DDP=_Wrapper,
        allreduce_hook=None,
        init_device_mesh=lambda *_, **__: None,
        fully_shard=lambda module, **_: module,
        DistributedSampler=sampler,
        ElasticSampler=_ElasticSampler,
        ReplicaOptimizer=_clipping_optimizer,
        Training=lambda microbatches=slots: _Training(names, slots, microbatches),
        may_die=lambda _: None,
    )
    exec(compile(IMPORTS + text, "serial", "exec"), names)  # noqa: S102
    return names["results"]


class _Dist:
    rank, size = 0, 1

    def get_rank(self):
        return self.rank

    def get_world_size(self):
        return self.size

    def __getattr__(self, _):
        """Collectives of one rank change nothing."""
        return lambda *_, **__: None


class _Wrapper(torch.nn.Module):
    def __init__(self, module, **_):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)

    def register_comm_hook(self, *_):
        pass

    def no_sync(self):
        return contextlib.nullcontext()


def _clipping_optimizer(parameters, kind, max_norm=None, exact=False, **settings):
    def clip(optimizer, *_):
        groups = optimizer.param_groups
        torch.nn.utils.clip_grad_norm_([p for each in groups for p in each["params"]], max_norm)

    optimizer = kind(parameters, **settings)
    if max_norm:
        optimizer.register_step_pre_hook(clip)
    return optimizer


class _ElasticSampler:
    def __init__(self, data, size, shuffle):
        self._length, self._size, self._shuffle = len(data), size, shuffle

    def __iter__(self):
        samples = (each for epoch in itertools.count() for each in self._order(epoch))
        while True:
            yield list(itertools.islice(samples, self._size))

    def _order(self, epoch):
        generator = torch.Generator().manual_seed(epoch)
        shuffled = torch.randperm(self._length, generator=generator).tolist()
        return shuffled if self._shuffle else range(self._length)


class _Training:
    def __init__(self, names, slots, microbatches):
        self._names, self._slots, self._microbatches = names, slots, microbatches
        self._done = 0
        self._streams = {}
        self._generators = {}

    def protect(self, *_, **__):
        pass

    def once(self, body):
        body()

    def run(self, last_step, body):
        for number in range(self._done + 1, last_step + 1):
            first = (number - 1) * self._microbatches
            ids = list(range(first, first + self._microbatches))
            step = SimpleNamespace(
                number=number,
                microbatches=ids,
                global_microbatches=len(ids),
                weight=1,
                batches=lambda _, ids=ids: self._batches(ids),
                batch=lambda _, ids=ids: torch.cat(list(self._batches(ids))),
                backward=lambda loss: (loss / self._microbatches).backward(),
                commit=lambda: None,
                on_update=lambda update: update(),
                on_commit=lambda committed: committed(),
            )
            body(step)
        self._done = last_step

    def _batches(self, ids):
        """The ranks take turns. Each has its own generator, and only rank 0's buffers are kept."""
        net, seed = self._names["net"], self._names.get("RANK_SEED")
        for slot in (id % self._slots for id in ids):
            kept = {name: each.clone() for name, each in net.named_buffers()}
            if seed is not None:
                first = torch.Generator().manual_seed(seed + slot).get_state()
                torch.set_rng_state(self._generators.get(slot, first))
            yield self._next_batch(slot)
            self._generators[slot] = torch.get_rng_state()
            for name, each in net.named_buffers() if slot != 0 else ():
                each.copy_(kept[name])

    def _next_batch(self, slot):
        dist = self._names["dist"]
        dist.rank, dist.size = slot, self._slots
        loader = self._names["loader"]
        is_elastic = isinstance(getattr(loader, "batch_sampler", None), _ElasticSampler)
        try:
            # An ElasticSampler's ranks share one sequence, which draws from no generator.
            with torch.random.fork_rng([], enabled=is_elastic):
                return next(self._streams.setdefault(0 if is_elastic else slot, self._epochs()))
        finally:
            dist.rank, dist.size = 0, 1

    def _epochs(self):
        dist = self._names["dist"]
        loader = self._names["make_loader"](dist.rank, dist.size)
        for epoch in itertools.count():
            shuffler = (
                loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler
            )
            if hasattr(shuffler, "set_epoch"):
                shuffler.set_epoch(epoch)
            yield from loader

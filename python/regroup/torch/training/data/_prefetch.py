"""Runs a copy of the script's DataLoader over the batches that this rank will need."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from regroup import UsageError
from regroup.torch._compat import drop_persistent_iterator
from regroup.torch._generators import global_generators

# Gives the indices of each batch from some step on, for ever, as if there will be no fault.
Schedule = Callable[[], Iterator[Any]]


class SeededIndices(list[Any]):
    """A loader's workers start again after a fault, and their generators with them. So a worker
    seeds those from each batch that it takes up, and random augmentation is always the same."""

    seed = 0

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            for generator in global_generators(on_host=True).values():
                generator.seed(self.seed)
        return super().__iter__()


class _Sampler:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __iter__(self) -> Iterator[Any]:
        return self._schedule()


def copy_of(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A DataLoader refuses most assignments once it is made, so they go through `vars`."""
    if not getattr(loader, "in_order", True):
        raise UsageError("the loader must deliver its batches in order")
    other = object.__new__(type(loader))
    vars(other).update(vars(loader), generator=copy.deepcopy(loader.generator))
    drop_persistent_iterator(other)
    return other


def draw_base_seed(generator: torch.Generator | None) -> None:
    """As `iter(loader)` does at the start of an epoch. Dropout goes on from there."""
    torch.empty((), dtype=torch.int64).random_(generator=generator)


class Prefetcher:
    def __init__(self) -> None:
        self._batches: Iterator[Any] | None = None
        self._expected: object = None

    def stop(self) -> None:
        self._batches = self._expected = None

    def fetch(
        self,
        loader: DataLoader[Any],
        schedule: Schedule,
        count: int,
        now: object,
        following: object,
        fetching: Callable[[], contextlib.AbstractContextManager[object]],
    ) -> Iterator[Any]:
        """Gives the first `count` batches of the schedule. `now` and `following` stand for this
        step's part of it and the next one's. If `now` was not expected, the loader starts anew."""
        if count == 0:
            return  # The loader's workers would search an endless schedule for a first batch.
        if self._expected != now or self._batches is None:
            self.stop()
            own = copy_of(loader)
            if hasattr(own, "state_dict"):
                own.__class__ = DataLoader  # The schedule is all the state that there is.
            key = "sampler" if own.batch_sampler is None else "batch_sampler"
            vars(own)[key] = _Sampler(schedule)
            # A loader draws its workers' seed here, which a run with no fault would not.
            with torch.random.fork_rng([]):
                self._batches = iter(own)
        batches, self._expected = self._batches, None
        for number in range(1, count + 1):
            with fetching():
                batch = next(batches)
            if number == count:
                self._expected = following
            yield batch

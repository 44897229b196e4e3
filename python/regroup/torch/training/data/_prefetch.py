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

# Yields the sample indices of each of this rank's batches, from some step on and without end, on
# the assumption that no fault will come.
Schedule = Callable[[], Iterator[Any]]


class SeededIndices(list[Any]):
    """The sample indices of one batch, with a seed for the loader's worker that reads them.

    A loader's workers restart after a fault, and so do their generators. Seeding those for each
    batch makes random augmentation the same with and without faults.
    """

    seed = 0

    def __iter__(self) -> Iterator[Any]:
        if get_worker_info() is not None:
            for generator in global_generators(on_host=True).values():
                generator.seed(self.seed)
        return super().__iter__()


class _Sampler:
    """A Schedule in the form of a DataLoader's sampler."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule

    def __iter__(self) -> Iterator[Any]:
        return self._schedule()


def copy_of(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A shallow copy with its own generator and workers. A DataLoader refuses most assignments once
    it is made, so they go through `vars`."""
    if not getattr(loader, "in_order", True):
        raise UsageError("the loader must deliver its batches in order")
    other = object.__new__(type(loader))
    vars(other).update(vars(loader), generator=copy.deepcopy(loader.generator))
    drop_persistent_iterator(other)
    return other


def draw_base_seed(generator: torch.Generator | None) -> None:
    """Draws the number that `iter(loader)` draws at the start of an epoch. Dropout may use the same
    generator, so leaving this out would change its masks from those of a run without Regroup."""
    torch.empty((), dtype=torch.int64).random_(generator=generator)


class Prefetcher:
    """Keeps one iterator of a loader alive from step to step, so that its workers can read
    ahead."""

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
        """Yields the first `count` batches of the schedule.

        `now` identifies this step's part of the schedule, and `following` the next step's. If `now`
        is not what the previous call gave as `following`, the batches that were read ahead are
        wrong, and the loader restarts.
        """
        if count == 0:
            return  # The loader's workers would search an endless schedule for a first batch.
        if self._expected != now or self._batches is None:
            self.stop()
            own = copy_of(loader)
            if hasattr(own, "state_dict"):
                own.__class__ = DataLoader  # The schedule replaces a stateful loader's own state.
            key = "sampler" if own.batch_sampler is None else "batch_sampler"
            vars(own)[key] = _Sampler(schedule)
            # iter() draws a seed for the workers. A run with no fault would not draw one here.
            with torch.random.fork_rng([]):
                self._batches = iter(own)
        batches, self._expected = self._batches, None
        for number in range(1, count + 1):
            with fetching():
                batch = next(batches)
            if number == count:
                self._expected = following
            yield batch

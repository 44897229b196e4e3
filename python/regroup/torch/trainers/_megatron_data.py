"""Megatron-LM's batches, for any number of data-parallel ranks.

A slot is one of the S data-parallel ranks that the job began with. Microbatch k of a global batch
is batch k // S of slot k % S, and the present rank r of d takes every d-th microbatch from r on. At
the first size, that is what Megatron does.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.training import global_vars
from megatron.training.datasets import data_samplers

from regroup.torch.backend import _session
from regroup.torch.trainers._attributes import overriding
from regroup.torch.trainers._loop import protected_training
from regroup.torch.training.data._prefetch import copy_of


def count_microbatches(*, is_training: bool) -> int:
    """The number of microbatches in a global batch, of training or of an evaluation."""
    config = global_vars.get_run_config()
    if is_training:
        return config.train.global_batch_size // config.train.micro_batch_size
    return config.validation.eval_global_batch_size // config.validation.eval_micro_batch_size


def share_of(microbatches: int) -> range:
    """The numbers of this rank's microbatches in a global batch."""
    job = _session.job()
    return range(job.mesh.coordinates(job.rank).dp, microbatches, job.mesh.dp)


class Batches:
    """Takes the place of one of Megatron's data iterators. Call `seek` before each global batch."""

    def __init__(self, loader: Any, slots: int, is_cyclic: bool) -> None:
        self._loader, self._slots, self._is_cyclic = loader, slots, is_cyclic
        self._batches: Iterator[Any] | None = None  # A stage that reads nothing never opens it.
        self._consumed, self._share, self._left = 0, range(0), 0

    def seek(self, consumed: int, microbatches: int) -> None:
        """Goes to the global batch that comes after `consumed` samples."""
        share = share_of(microbatches)
        following = self._consumed + microbatches * self._loader.batch_sampler.micro_batch_size
        if (consumed, list(share), self._left) != (following, list(self._share), 0):
            self._batches = None
        self._consumed, self._share, self._left = consumed, share, len(share)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        with protected_training()._guards.fetching():
            if self._batches is None:
                loader = copy_of(self._loader)
                vars(loader)["batch_sampler"] = _Indices(self._samplers(), self._share, self._slots)
                self._batches = iter(loader)
            self._left -= 1
            return next(self._batches)

    def _samplers(self) -> dict[int, Iterator[list[int]]]:
        """Megatron's own sampler for each slot that this rank's share touches."""
        samplers: dict[int, Iterator[list[int]]] = {}
        for slot in sorted({number % self._slots for number in self._share}):
            ranks = {"_MPU_DATA_PARALLEL_RANK": slot, "_MPU_DATA_PARALLEL_WORLD_SIZE": self._slots}
            with overriding(parallel_state, **ranks):
                loader = data_samplers.build_pretraining_data_loader(
                    self._loader.dataset, self._consumed
                )
            epochs = itertools.cycle if self._is_cyclic else iter
            samplers[slot] = itertools.chain.from_iterable(epochs([loader.batch_sampler]))
        return samplers


class _Indices:
    """A batch sampler that gives one share of each global batch. A loader may call `iter` twice."""

    def __init__(self, samplers: dict[int, Iterator[list[int]]], share: range, slots: int) -> None:
        self._samplers, self._share, self._slots = samplers, share, slots

    def __iter__(self) -> Iterator[list[int]]:
        firsts = itertools.cycle(range(0, self._share.stop, self._slots))
        for first, row in zip(firsts, zip(*self._samplers.values())):
            for slot, indices in zip(self._samplers, row):
                if first + slot in self._share:
                    yield indices

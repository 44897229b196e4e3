"""Samplers that go by microbatch, so that a step's samples do not depend on the number of ranks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from regroup import UsageError


class ElasticSampler:
    """A `batch_sampler` for a DataLoader that is read through `Step.batch` or `Step.batches`.

    The epochs of `dataset`, each in its own order, form one endless sequence. Microbatch i is its
    samples from i * `microbatch_size` on, whichever rank takes it. So no fault or resize skips or
    repeats a sample, and the job's step is all the state that there is.
    """

    def __init__(
        self, dataset: Sized, microbatch_size: int = 1, *, shuffle: bool = True, seed: int = 0
    ) -> None:
        if len(dataset) < 1 or microbatch_size < 1:
            raise UsageError(
                f"a sampler needs samples and a positive microbatch size, but has {len(dataset)} "
                f"and {microbatch_size}"
            )
        self.microbatch_size = microbatch_size
        self._length, self._shuffle, self._seed = len(dataset), shuffle, seed
        self._order: tuple[int, torch.Tensor] | None = None

    def indices(self, microbatch: int) -> list[int]:
        """The samples of a microbatch."""
        indices: list[int] = []
        while (missing := self.microbatch_size - len(indices)) > 0:
            epoch, first = divmod((microbatch + 1) * self.microbatch_size - missing, self._length)
            last = min(first + missing, self._length)
            indices += (
                self._epoch(epoch)[first:last].tolist() if self._shuffle else range(first, last)
            )
        return indices

    def _epoch(self, epoch: int) -> torch.Tensor:
        if self._order is None or self._order[0] != epoch:
            generator = torch.Generator().manual_seed(self._seed + epoch)
            self._order = epoch, torch.randperm(self._length, generator=generator)
        return self._order[1]

    def __iter__(self) -> Iterator[list[int]]:
        raise UsageError("read this loader through step.batch() or step.batches()")

    def _settings(self) -> dict[str, Any]:
        return {"batch_size": self.microbatch_size, "shuffle": self._shuffle, "seed": self._seed}

    def _with_settings(self, settings: dict[str, Any]) -> ElasticSampler:
        """A copy that has the settings of the job's first launch."""
        other = copy.copy(self)
        other.microbatch_size, other._order = settings["batch_size"], None
        other._shuffle, other._seed = settings["shuffle"], settings["seed"]
        return other


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    found = (
        each for each in (sampler, loader.batch_sampler) if isinstance(each, DistributedSampler)
    )
    return next(found, None)


class SlotSamplers:
    """Computes the batches that a loader with a DistributedSampler gives each data slot."""

    def __init__(self, loader: DataLoader[Any], settings: dict[str, Any], slots: int) -> None:
        self._batch_sampler, self._sampler = loader.batch_sampler, distributed_sampler_of(loader)
        self._settings, self._slots = settings, slots
        self._epochs: dict[int, dict[int, list[Any]]] = {}
        self._lengths: dict[int, int] = {}

    @staticmethod
    def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
        sampler: Any = distributed_sampler_of(loader)
        settings = {"shuffle": sampler.shuffle, "seed": sampler.seed}
        settings["sampler's drop_last"] = sampler.drop_last
        for key in ("batch_size", "drop_last"):
            if loader.batch_sampler is not sampler and hasattr(loader.batch_sampler, key):
                settings[key] = getattr(loader.batch_sampler, key)
        return settings

    def length(self, epoch: int, slot: int) -> int:
        """The number of batches that each slot has in that epoch. If it is not known yet, this
        lists the batches of `slot`, so pass a slot that will be needed anyway."""
        if epoch not in self._lengths:
            self.batches(epoch, slot)
        return self._lengths[epoch]

    def batch(self, epoch: int, slot: int, number: int) -> Any:
        return self.batches(epoch, slot)[number]

    def batches(self, epoch: int, slot: int) -> list[Any]:
        if slot not in self._epochs.get(epoch, {}):
            self._epochs = {key: each for key, each in self._epochs.items() if key >= epoch - 1}
            batches = self._epochs.setdefault(epoch, {})[slot] = list(
                self._sampler_for(epoch, slot)
            )
            if not batches or self._lengths.setdefault(epoch, len(batches)) != len(batches):
                raise UsageError(
                    "the loader must give every rank equally many batches, one or more"
                )
        return self._epochs[epoch][slot]

    def _sampler_for(self, epoch: int, slot: int) -> Any:
        """A copy of the script's sampler, as the rank of that slot would have made it."""
        sampler: Any = copy.copy(self._sampler)
        drops = self._settings["sampler's drop_last"]
        if (sampler.num_replicas, sampler.drop_last) != (self._slots, drops):
            samples, rest = divmod(len(sampler.dataset), self._slots)
            sampler.num_samples = samples + (rest > 0 and not drops)
            sampler.total_size = sampler.num_samples * self._slots
        sampler.rank, sampler.num_replicas, sampler.drop_last = slot, self._slots, drops
        sampler.shuffle, sampler.seed = self._settings["shuffle"], self._settings["seed"]
        sampler.set_epoch(epoch)
        if self._batch_sampler is None or self._batch_sampler is self._sampler:
            return sampler
        batch_sampler = copy.copy(self._batch_sampler)
        batch_sampler.sampler = sampler
        for key in self._settings.keys() & {"batch_size", "drop_last"}:
            setattr(batch_sampler, key, self._settings[key])
        return batch_sampler

"""Reads a framework's training data by slot, and finds its place again after a fault.

A slot is one of the ranks that the job began with. A rank reads its first slot, the *lead*, with
the process's own random generators, and so draws exactly what the stock framework would. It reads
any other slot, and every stream, with private copies of those generators.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from regroup import UsageError
from regroup.torch import _codec
from regroup.torch._generators import Generator, generator_of, global_generators
from regroup.torch.trainers._loop import Loop
from regroup.torch.training.data._prefetch import draw_base_seed
from regroup.torch.training.data._streams import digest_of


@dataclass
class Source:
    """A framework's training loader, for any slot."""

    open: Callable[[int, int, int], Iterator[Any]]
    """Takes a slot, an epoch and a number of batches to leave out. For a stream that is 0."""
    is_stream: bool = False
    """Whether it can only be read in order, and may have no length."""
    is_dealt: bool = False
    """Whether the slots divide one stream among them, which all ranks must then read alike."""
    generator: torch.Generator | None = None
    """The sampler's own generator. All ranks take rank 0's state of it when an epoch begins."""


class _Reader:
    """One slot's iterator. With `states`, it runs on those states of the generators."""

    def __init__(self, generators: dict[str, Generator], states: bytes | None) -> None:
        self._generators, self.states = generators, states
        self.batches: Iterator[Any] = iter(())
        self.ahead: list[Any] = []  # A stream's batches that have been read, but not yet taken.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self.states is None:
            yield
            return
        outside = _get_states(self._generators)
        _put_states(self._generators, self.states)
        try:
            yield
        finally:
            self.states = _get_states(self._generators)
            _put_states(self._generators, outside)


class SlotReaders:
    """The iterators of this rank's slots. They last as long as no step is redone or moved."""

    def __init__(self, loop: Loop, source: Source) -> None:
        self._training, self._job, self.source = loop.training, loop.job, source
        self._generators = global_generators(on_host=True)
        if (sampler := generator_of(source.generator)) is not None:
            self._generators["sampler"] = sampler
        self._readers: list[_Reader] = []
        self._place: object = None  # The slots, epoch and batch that `_readers` stand at.
        # Protected: the latest epoch, and the generators' states when it was opened.
        self._epoch, self._opening = -1, b""
        # Protected: their states before the lead's latest fetch, if that drew from them. A loader
        # may fetch one batch ahead, and a new iterator must fetch that one in the same way.
        self._last_fetch = b""
        loop.protect("loop/data", self._get, self._put)

    def read(self, slots: list[int], epoch: int, first: int, count: int) -> tuple[list[Any], bool]:
        """For each slot, `count` batches from number `first` on, or fewer at a stream's end. The
        flag says that a stream has no more. All ranks call it together."""
        with self._training._guards.fetching():
            if self._place != (slots, epoch, first):
                self._open(slots, epoch, first)
            self._place = None
            if self.source.is_stream:
                batches, has_ended = self._from_streams(count)
            else:
                batches, has_ended = [self._fetch(each, count) for each in self._readers], False
        self._place = slots, epoch, first + count
        return batches, has_ended

    def reread(self, slot: int, epoch: int, number: int) -> Any:
        """One batch of this epoch again, with no communication."""
        reader = self._reader_at(slot, epoch, number)
        with reader.active():
            return next(reader.batches)

    def close(self) -> None:
        self._readers, self._place = [], None

    def _fetch(self, reader: _Reader, count: int) -> list[Any]:
        with reader.active():
            batches = list(itertools.islice(reader.batches, count - 1))
            before = _get_states(self._generators) if reader.states is None else b""
            batches += itertools.islice(reader.batches, 1)
            if reader.states is None:
                self._last_fetch = b"" if before == _get_states(self._generators) else before
        if len(batches) < count:
            raise UsageError("the training loader has fewer batches than its len() says")
        return batches

    def _from_streams(self, count: int) -> tuple[list[Any], bool]:
        """An epoch ends with the shortest of all slots' streams."""
        for each in self._readers:
            with each.active():
                each.ahead += itertools.islice(each.batches, count + 1 - len(each.ahead))
        own = min(len(each.ahead) for each in self._readers)
        available = min(map(int, self._job.world().all_gather_bytes(b"%d" % own)))
        if available == 0:
            raise UsageError("the training stream has no batch for some rank")
        taken = min(available, count)
        batches = [each.ahead[:taken] for each in self._readers]
        for each in self._readers:
            del each.ahead[:taken]
        return batches, available <= count

    def _open(self, slots: list[int], epoch: int, first: int) -> None:
        self.close()
        is_new = epoch != self._epoch
        if is_new:
            self._begin_epoch(epoch)
        if self.source.is_stream:
            limit = 100 * self._job.options.op_timeout
            with self._job.long_phase("reading a stream up to its place", limit):
                self._readers = [self._reader_at(slot, epoch, first) for slot in slots]
            if is_new:
                draw_base_seed(None)
            return
        if is_new:
            lead = _Reader(self._generators, None)
            lead.batches = self.source.open(slots[0], epoch, first)
        else:
            lead = self._reader_at(slots[0], epoch, first)
            lead.states = None
        self._readers = [lead, *(self._reader_at(slot, epoch, first) for slot in slots[1:])]

    def _begin_epoch(self, epoch: int) -> None:
        world, source = self._job.world(), self.source
        is_first, self._epoch, self._last_fetch = self._epoch < 0, epoch, b""
        if source.generator is not None:
            sampler = {"sampler": self._generators["sampler"]}
            _put_states(sampler, world.broadcast_bytes(_get_states(sampler), 0))
        self._opening = _get_states(self._generators)
        if source.is_dealt:
            self._opening = world.broadcast_bytes(self._opening, 0)
        if source.is_dealt and is_first:
            reader = self._reader_at(0, epoch, 0)
            with reader.active():
                digest = digest_of(next(reader.batches, None))
            if len(set(world.all_gather_bytes(digest.encode()))) > 1:
                raise UsageError(
                    "the training stream differs between ranks, so none could go on with it if "
                    "rank 0 were lost. Give its shuffling a fixed seed"
                )

    def _reader_at(self, slot: int, epoch: int, first: int) -> _Reader:
        """Skips by index where it can, except for two batches. The first of those makes the sampler
        shuffle as it did at the opening, and the second repeats the last fetch."""
        reader = _Reader(self._generators, self._opening)
        skipped = 0 if self.source.is_stream else max(first - 2, 0)
        with reader.active():
            reader.batches = self.source.open(slot, epoch, skipped)
            for number in range(skipped, first):
                if 0 < number == first - 1 and self._last_fetch:
                    _put_states(self._generators, self._last_fetch)
                next(reader.batches, None)
        return reader

    def _get(self) -> list[Any]:
        generator = self.source.generator
        sampler = None if generator is None else generator.get_state()
        return [self._epoch, self._opening, self._last_fetch, sampler]

    def _put(self, saved: list[Any]) -> None:
        self._epoch, self._opening, self._last_fetch, sampler = saved
        if self.source.generator is not None:
            self.source.generator.set_state(sampler)
        if self._epoch < 0 or (isinstance(self._place, tuple) and self._place[1] != self._epoch):
            self.close()


def _get_states(generators: dict[str, Generator]) -> bytes:
    return _codec.encode({name: each.get() for name, each in generators.items()})


def _put_states(generators: dict[str, Generator], states: bytes) -> None:
    for name, state in _codec.decode(states).items():
        generators[name].put(state)

"""A vector that lies in several tensors, and the collectives that shard it where it lies."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence

import torch

import regroup
from regroup import Shard
from regroup.torch._tensors import buffer


class Scattered:
    """Each run is an offset in the vector and a flat tensor. The gaps between them read as zeros.

    Offsets are the same on every rank, wherever its runs lie in memory. Megatron pads its buffers
    for the data-parallel size, so a member that joins a resized job lays them out otherwise.
    """

    def __init__(self, runs: Iterable[tuple[int, torch.Tensor]], device: torch.device) -> None:
        self._runs = [(offset, run) for offset, run in runs if len(run) != 0]
        self._ends = [offset + len(run) for offset, run in self._runs]
        self._device = device

    def within(self, begin: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Views of the runs in a range, with their offsets from `begin`."""
        for index in range(bisect.bisect_right(self._ends, begin), len(self._runs)):
            offset, run = self._runs[index]
            if max(offset, begin) >= end:
                break
            yield max(offset - begin, 0), run[max(begin - offset, 0) : end - offset]

    def read(self, begin: int, end: int, dtype: torch.dtype) -> torch.Tensor:
        """A copy of a range."""
        parts = list(self.within(begin, end))
        is_whole = sum(len(part) for _, part in parts) == end - begin
        make = torch.empty if is_whole else torch.zeros
        values = make(end - begin, dtype=dtype, device=self._device)
        for at, part in parts:
            values[at : at + len(part)].copy_(part)
        return values

    def write(self, begin: int, values: torch.Tensor) -> None:
        for at, part in self.within(begin, begin + len(values)):
            part.copy_(values[at : at + len(part)])

    def broadcast(self, group: regroup.Group, root: int) -> None:
        batch = group.batch()
        for _, run in self._runs:
            batch.broadcast(buffer(run), root)
        batch.run()

    def reduce(self, group: regroup.Group, shards: Sequence[Shard]) -> None:
        """Leaves the group's sums with every holder of each shard."""
        batch, rank = group.batch(), group.rank
        for run, own, lengths in self._cut(shards, rank):
            batch.reduce_scatter(buffer(run), buffer(own), lengths)
        batch.run()

        batch = group.batch()
        for shard in shards:
            owner, *others = shard.holders
            if rank != owner and rank not in others:
                continue
            for _, part in self.within(shard.offset, shard.offset + shard.count):
                if rank != owner:
                    batch.recv(buffer(part), owner)
                    continue
                for holder in others:
                    batch.send(buffer(part), holder)
        batch.run()

    def gather(self, group: regroup.Group, shards: Sequence[Shard]) -> None:
        """Gives every rank each shard as its owner has it."""
        batch = group.batch()
        for run, own, lengths in self._cut(shards, group.rank):
            batch.all_gather(buffer(own), buffer(run), lengths)
        batch.run()

    def _cut(
        self, shards: Sequence[Shard], rank: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[int]]]:
        """Each run, the part of it that `rank` owns, and the lengths of every rank's part."""
        ends = [shard.offset + shard.count for shard in shards]
        for offset, run in self._runs:
            lengths, at = [0] * len(ends), offset
            owner = bisect.bisect_right(ends, offset)
            while at < offset + len(run):
                lengths[owner] = min(ends[owner], offset + len(run)) - at
                at += lengths[owner]
                owner += 1
            yield run, run.narrow(0, sum(lengths[:rank]), lengths[rank]), lengths

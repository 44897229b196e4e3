"""A vector that lies in several tensors, and collectives that work on those tensors in place."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterable, Iterator, Sequence

import torch

import regroup
from regroup import Buffer, Shard, _core
from regroup.torch._tensors import buffer


class Scattered:
    """A vector made of runs. Each run is an offset in the vector, and a flat tensor that holds the
    elements from there on. Runs are in ascending order, and the gaps between them read as zeros.

    Offsets are the same on every rank, wherever that rank's tensors lie in memory. The memory can
    differ: Megatron pads its buffers for the data-parallel size, so a member that joins a resized
    job lays them out differently. Use it from the training thread.
    """

    def __init__(self, runs: Iterable[tuple[int, torch.Tensor]], device: torch.device) -> None:
        self._runs = [(offset, run) for offset, run in runs if len(run) != 0]
        self._ends = [offset + len(run) for offset, run in self._runs]
        self._device = device

    def within(self, begin: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Views of the parts of the runs between `begin` and `end`, with offsets from `begin`."""
        for index in range(bisect.bisect_right(self._ends, begin), len(self._runs)):
            offset, run = self._runs[index]
            if max(offset, begin) >= end:
                break
            yield max(offset - begin, 0), run[max(begin - offset, 0) : end - offset]

    def read(self, begin: int, end: int, dtype: torch.dtype) -> torch.Tensor:
        """A new tensor with the elements from `begin` up to `end`."""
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

    def reduce(
        self, group: regroup.Group, shards: Sequence[Shard], reduced: Container[int] = ()
    ) -> None:
        """Leaves the group's sums with every holder of each shard. The owners have those of the
        runs at the offsets `reduced` already, from `start_reducing`."""
        parts = self._buffers()
        left = [each for each in parts if each[0] not in reduced]
        _core.reduce_to_holders(group, left, shards, [each for each in parts if each[0] in reduced])

    def start_reducing(self, group: regroup.Group, shards: Sequence[Shard]) -> regroup.Work:
        """Starts to bring the group's sums to the owner of each shard."""
        return _core.start_reducing_to_owners(group, self._buffers(), shards)

    def gather(self, group: regroup.Group, shards: Sequence[Shard]) -> None:
        """Gives every rank each shard as its owner has it."""
        _core.gather_from_owners(group, self._buffers(), shards)

    def start_gathering(self, group: regroup.Group, shards: Sequence[Shard]) -> regroup.Work:
        return _core.start_gathering_from_owners(group, self._buffers(), shards)

    def _buffers(self) -> list[tuple[int, Buffer]]:
        return [(offset, buffer(run)) for offset, run in self._runs]

"""Carries what a script has written to its parameters over into their master weights."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from regroup import ShardedState


def update_masters(
    masters: ShardedState, offsets: list[int], parameters: list[torch.Tensor], run_length: int
) -> None:
    """Call it in an update. Each parameter begins at its offset in `masters`."""

    def pairs(offset: int, master: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        first = max(bisect.bisect_right(offsets, offset) - 1, 0)
        for at, parameter in zip(offsets[first:], parameters[first:]):
            begin, end = max(at, offset), min(at + parameter.numel(), offset + len(master))
            if at >= offset + len(master):
                break
            if begin < end:
                written = parameter.detach().reshape(-1)[begin - at : end - at]
                yield master[begin - offset : end - offset], written

    def kernel(offset: int, arrays: list[Any]) -> None:
        for master, written in pairs(offset, torch.from_dlpack(arrays[0])):
            take_in_writes(master, written)

    for index, each in enumerate(masters.copies()):
        held = pairs(each.offset, torch.from_dlpack(each.values))
        if _any_differ((master.to(own.dtype), own) for master, own in held):
            ShardedState.update([masters], index, kernel, run_length=run_length)


def take_in_writes(master: torch.Tensor, parameter: torch.Tensor) -> None:
    """Copies to `master` the elements that the script has written in `parameter`.

    An element that still equals its rounded master weight is unchanged, and keeps its extra bits.
    """
    master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))


def _any_differ(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """On a device `torch.equal` waits for each pair, so there this waits once for all."""
    flags = []
    for one, other in pairs:
        if not one.is_cpu:
            flags.append(one.ne(other).any())
        elif not torch.equal(one, other):
            return True
    return bool(flags and torch.stack(flags).any())

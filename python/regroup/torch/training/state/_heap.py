"""Protected memory for tensors that appear after the first run has begun."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

import regroup
from regroup import Protection, UsageError
from regroup.torch._compat import local
from regroup.torch._tensors import buffer
from regroup.torch.training.state._parts import ALIGNMENT, Part, TensorMeta, Values

Key = tuple[Any, ...]


class Heap(Part):
    """Resizable protected memory, such as for the moments of a layer that thaws. Most jobs use
    none.

    A protected table lists its tensors, so a member that has never seen them can find them. When
    the set of tensors changes, they all move to a new block, in the order of their keys.
    """

    def __init__(self, name: str, devices: Iterable[torch.device]) -> None:
        self._name = name
        self._blocks = {
            each.type: torch.empty(0, dtype=torch.uint8, device=each) for each in devices
        }
        self._states: dict[str, regroup.ResizableState] = {}
        self._table: list[list[Any]] = []
        self._values = Values(name, lambda: self._table, self._lay_out, is_optional=True)
        self.views: dict[Key, torch.Tensor] = {}

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        for device, block in sorted(self._blocks.items()):
            self._states[device] = job.protect_resizable(
                f"{self._name}/{device}",
                buffer(block),
                lambda count, device=device: self._resize(device, count),  # type: ignore[misc]
                Protection.replicated,
                group,
            )
        return self._values.declare(job, group)

    def memory(self) -> list[torch.Tensor]:
        return list(self._blocks.values())

    def assign(self, tensors: dict[Key, torch.Tensor]) -> None:
        """Makes `views` hold the values of exactly these tensors. Call it only in an update."""
        table = [_describe(key, tensors[key]) for key in sorted(tensors, key=repr)]
        if table != self._table:
            sizes = dict.fromkeys(self._blocks, 0)
            for key, device, dtype, shape, _ in table:
                if device not in sizes:
                    raise UsageError(f"{key} lies on {device}, where no protected parameter does")
                sizes[device] += padded_bytes(getattr(torch, dtype), shape)
            for device, size in sizes.items():
                self._states[device].assign(self._resize(device, size))
            self._lay_out(table)
            self._values.store()
        for key, tensor in tensors.items():
            if local(tensor).data_ptr() != self.views[key].data_ptr():
                self.views[key].copy_(local(tensor).detach())

    def load(self) -> None:
        self._values.load()

    def _resize(self, device: str, count: int) -> regroup.Buffer:
        self._blocks[device] = self._blocks[device].new_zeros(count)
        return buffer(self._blocks[device])

    def _lay_out(self, table: list[list[Any]]) -> None:
        """Makes `views` from a table whose rows are those of `_describe`."""
        self._table, self.views = table, {}
        offsets = dict.fromkeys(self._blocks, 0)
        for key, device, name, shape, strides in table:
            dtype, begin = getattr(torch, name), offsets[device]
            offsets[device] += padded_bytes(dtype, shape)
            values = self._blocks[device][begin : offsets[device]].view(dtype)
            self.views[key] = values.as_strided(shape, strides).data


def _describe(key: Key, tensor: torch.Tensor) -> list[Any]:
    meta = TensorMeta(tensor)
    dtype = str(meta.dtype).removeprefix("torch.")
    return [key, meta.kind[0].type, dtype, list(meta.shape), list(meta.strides)]


def padded_bytes(dtype: torch.dtype, shape: list[int]) -> int:
    return int(-(-torch.Size(shape).numel() * dtype.itemsize // ALIGNMENT) * ALIGNMENT)

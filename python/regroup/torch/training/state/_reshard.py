"""Loads a checkpoint whose DTensors were cut for another number of ranks."""

from __future__ import annotations

from typing import Any

import torch

import regroup
from regroup import UsageError
from regroup.torch import _codec
from regroup.torch._tensors import buffer
from regroup.torch.training.state import _index
from regroup.torch.training.state._heap import padded_bytes
from regroup.torch.training.state._index import Index, Placed
from regroup.torch.training.state._saved import HEAP, Saved, lay_out_heap, owner_in_heap


class Resharder:
    """The job's `on_reshard` hook. The core asks it for one state after another."""

    def __init__(self, job: regroup.Job, index: Index) -> None:
        self._job, self._index = job, index
        self._saved: Saved | None = None
        self._own: dict[str, Any] = {}
        self._asked: set[str] = set()

    def __call__(self, checkpoint: regroup.Checkpoint, name: str) -> regroup.Buffer | str:
        try:
            values = self._values_of(self._open(checkpoint, name), name)
        except UsageError as error:
            return str(error)
        return buffer(values)

    def _open(self, checkpoint: regroup.Checkpoint, name: str) -> Saved:
        """Reads the checkpoint's index once for each load. A load begins when a name comes again."""
        if self._saved is None or name in self._asked:
            stage = self._job.mesh.coordinates(self._job.rank).pp
            self._saved, self._asked = None, set()
            self._saved, self._own = Saved(checkpoint, stage), _index.decode(self._index.data)
        self._asked.add(name)
        self._saved.checkpoint = checkpoint
        return self._saved

    def _values_of(self, saved: Saved, name: str) -> torch.Tensor:
        if name == _index.NAME:
            return _tensor_of(self._index.data)
        if (heap := HEAP.fullmatch(name)) is not None:
            table = self._heap_table(saved, heap[1])
            if heap[2] is None:
                return _tensor_of(_codec.encode(table) if table else b"")
            return _fill(saved, lay_out_heap(heap[1], table, self._own).get(name, []), padded=True)
        if name in self._own["arrays"]:
            return _fill(saved, self._own["arrays"][name], padded=name in self._own["arenas"])
        return saved.common(name)

    def _heap_table(self, saved: Saved, name: str) -> list[Any]:
        """The saved table, with this rank's shapes for the tensors that are spread."""
        place, table = saved.places[0], []
        for key, device, dtype, shape, strides in saved.value(name, place, []):
            try:
                stored, own = (owner_in_heap(e, key)[1] for e in (saved.indices[place], self._own))
            except (KeyError, IndexError):
                raise UsageError("it has state that the script adds after its first run") from None
            if stored.whole is not None and shape == stored.shape:
                shape, strides = own.shape, own.strides
            table.append([key, device, dtype, shape, strides])
        return table


def _fill(saved: Saved, tensors: list[Placed], *, padded: bool) -> torch.Tensor:
    """The bytes of an array that holds these tensors."""
    size = (
        padded_bytes if padded else lambda dtype, shape: torch.Size(shape).numel() * dtype.itemsize
    )
    ends = (each.offset + size(getattr(torch, each.dtype), each.shape) for each in tensors)
    data = torch.zeros(max(ends, default=0), dtype=torch.uint8)
    for each in tensors:
        if each.bytes != 0:
            each.view(data[each.offset :][: each.bytes]).copy_(saved.tensor(each.label, each))
    return data


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0).byte()

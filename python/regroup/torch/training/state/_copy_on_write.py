"""Lets a section write weights and optimizer state, and undoes that if a fault cuts it short.

Protected memory must not change before a vote. So each storage is shared with a lazy clone while
the section runs. PyTorch moves a storage to new memory when it is first written, and the clone
keeps the protected memory as it was. A section that only reads copies nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from regroup.torch import _compat
from regroup.torch._compat import storage_id


class _Snapshot:
    """One storage. `original` has its values from before the section."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.is_lazy = _compat.HAS_COPY_ON_WRITE
        self.share()

    def share(self) -> None:
        try:
            self.original = _compat.lazy_clone(self.whole) if self.is_lazy else self.whole.clone()
        except RuntimeError:  # The memory is not PyTorch's own, as that of a mapped file.
            self.is_lazy, self.original = False, self.whole.clone()

    def has_moved(self) -> bool:
        return self.is_lazy and not _compat.is_copy_on_write(self.whole)

    def unshare(self) -> None:
        """For one that has not moved. With the clone gone, it takes its memory back as it is."""
        self.original = None
        self.whole.data_ptr()

    def restore(self) -> torch.Tensor | None:
        """Puts the storage back as it was. Returns its new values, if it may have any."""
        if self.has_moved():
            _compat.swap_memory(self.whole, self.original)
            self.whole.data_ptr()
            return self.original
        if self.is_lazy:
            self.unshare()
            return None
        if torch.equal(self.whole, self.original):
            return None
        written = self.whole.clone()
        self.whole.copy_(self.original)
        return written

    def pin(self) -> None:
        """Keeps the storage in its first memory, and the original values in a real copy."""
        if self.is_lazy:
            written = self.restore()
            self.is_lazy = False
            self.share()
            if written is not None:
                self.whole.copy_(written)


class SectionWrites:
    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextlib.contextmanager
    def deferring(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Afterwards the tensors are as they were, until `apply`."""
        self._pending = []
        for tensor in tensors:
            if (key := storage_id(tensor)) not in self._snapshots and tensor.numel() != 0:
                self._snapshots[key] = _Snapshot(tensor)
        numpy = torch.Tensor.numpy

        def pinned_numpy(tensor: torch.Tensor, **keywords: Any) -> Any:
            # The array would outlive the memory that a moved storage has.
            if (
                type(tensor) is torch.Tensor
                and not tensor.is_sparse
                and storage_id(tensor) in self._snapshots
            ):
                self._snapshots[storage_id(tensor)].pin()
            return numpy(tensor, **keywords)

        torch.Tensor.numpy = pinned_numpy
        try:
            yield
        finally:
            torch.Tensor.numpy = numpy
            snapshots, self._snapshots = self._snapshots.values(), {}
            pairs = [(each.whole, each.restore()) for each in snapshots]
        self._pending = [(storage, written) for storage, written in pairs if written is not None]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For `torch.save`, which asks for write access that it does not use."""
        idle = [each for each in self._snapshots.values() if each.is_lazy and not each.has_moved()]
        for each in idle:
            each.unshare()
        snapshots, self._snapshots = self._snapshots, {}
        try:
            yield
        finally:
            self._snapshots = snapshots
            for each in idle:
                each.share()

    def apply(self) -> None:
        pending, self._pending = self._pending, []
        for storage, written in pending:
            storage.copy_(written)

    def discard(self) -> None:
        self._pending = []

"""Lets a section write weights and optimizer state, and undoes that if a fault cuts it short.

Protected memory must not change before a vote. So while the section runs, each protected storage
shares its memory with a lazy clone. On the first write PyTorch moves the storage to new memory, and
the clone keeps the protected memory as it was. A section that only reads copies nothing. Where
PyTorch cannot clone lazily, a real copy is made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from regroup.torch import _compat
from regroup.torch._compat import storage_id


class _Snapshot:
    """One storage during a section. `whole` views all of it, and `original` has its old values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.is_lazy = _compat.HAS_COPY_ON_WRITE
        self.share()

    def share(self) -> None:
        try:
            self.original = _compat.lazy_clone(self.whole) if self.is_lazy else self.whole.clone()
        except RuntimeError:  # PyTorch does not own the memory, as with a mapped file.
            self.is_lazy, self.original = False, self.whole.clone()

    def has_moved(self) -> bool:
        """Whether a write has moved the storage out of its protected memory."""
        return self.is_lazy and not _compat.is_copy_on_write(self.whole)

    def unshare(self) -> None:
        """Drops the clone of a storage that has not moved. `data_ptr()` counts as a write, so the
        storage, now the only owner, takes its memory back with no copy."""
        self.original = None
        self.whole.data_ptr()

    def restore(self) -> torch.Tensor | None:
        """Puts the storage back as it was. Returns the section's values, or None if it wrote
        none."""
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
        """Switches to a real copy, so that the storage stays at its protected address."""
        if self.is_lazy:
            written = self.restore()
            self.is_lazy = False
            self.share()
            if written is not None:
                self.whole.copy_(written)


class SectionWrites:
    """Holds back a section's writes to protected tensors until the section has committed."""

    def __init__(self) -> None:
        self._snapshots: dict[int, _Snapshot] = {}
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextlib.contextmanager
    def deferring(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """The code inside sees its own writes. Afterwards the tensors are as before, until
        `apply`."""
        self._pending = []
        for tensor in tensors:
            if (key := storage_id(tensor)) not in self._snapshots and tensor.numel() != 0:
                self._snapshots[key] = _Snapshot(tensor)
        numpy = torch.Tensor.numpy

        def pinned_numpy(tensor: torch.Tensor, **keywords: Any) -> Any:
            # A NumPy array keeps the storage's address, and would dangle once the storage moved.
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
        """Suspends the sharing for `torch.save`. That asks for write access although it only reads,
        which would copy every storage."""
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

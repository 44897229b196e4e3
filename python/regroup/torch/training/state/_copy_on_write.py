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


class _Shared:
    """One storage. `original` has its values from before the section."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.is_lazy = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
        self.share()

    def share(self) -> None:
        try:
            self.original = torch._lazy_clone(self.whole) if self.is_lazy else self.whole.clone()
        except RuntimeError:  # The memory is not PyTorch's own, as that of a mapped file.
            self.is_lazy, self.original = False, self.whole.clone()

    def has_moved(self) -> bool:
        return self.is_lazy and not torch._C._is_cow_tensor(self.whole)

    def unshare(self) -> None:
        """For one that has not moved. With the clone gone, it takes its memory back as it is."""
        self.original = None
        self.whole.data_ptr()

    def withdraw(self) -> torch.Tensor | None:
        """Puts the storage back as it was. Returns its new values, if it may have any."""
        if self.has_moved():
            self.whole.untyped_storage()._swap_data_ptr_(self.original.untyped_storage())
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
            written = self.withdraw()
            self.is_lazy = False
            self.share()
            if written is not None:
                self.whole.copy_(written)


class SectionWrites:
    def __init__(self) -> None:
        self._shared: dict[int, _Shared] = {}
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    @contextlib.contextmanager
    def diverted(self, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        """Afterwards the tensors are as they were, until `apply`."""
        self._pending = []
        for tensor in tensors:
            if (key := _key(tensor)) not in self._shared and tensor.numel() != 0:
                self._shared[key] = _Shared(tensor)
        numpy = torch.Tensor.numpy

        def pinned_numpy(tensor: torch.Tensor, **keywords: Any) -> Any:
            # The array would outlive the memory that a moved storage has.
            if (
                type(tensor) is torch.Tensor
                and not tensor.is_sparse
                and _key(tensor) in self._shared
            ):
                self._shared[_key(tensor)].pin()
            return numpy(tensor, **keywords)

        torch.Tensor.numpy = pinned_numpy
        try:
            yield
        finally:
            torch.Tensor.numpy = numpy
            shared, self._shared = self._shared.values(), {}
            pairs = [(each.whole, each.withdraw()) for each in shared]
        self._pending = [(home, written) for home, written in pairs if written is not None]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For `torch.save`, which asks for write access that it does not use."""
        idle = [each for each in self._shared.values() if each.is_lazy and not each.has_moved()]
        for each in idle:
            each.unshare()
        shared, self._shared = self._shared, {}
        try:
            yield
        finally:
            self._shared = shared
            for each in idle:
                each.share()

    def apply(self) -> None:
        pending, self._pending = self._pending, []
        for home, written in pending:
            home.copy_(written)

    def discard(self) -> None:
        self._pending = []


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)

"""The building blocks of protected state.

The core protects ranges of memory. A `Part` ties some Python objects to such ranges. Its `store`
brings the memory up to date from the objects. Its `load` brings the objects up to date after a
recovery has rewritten the memory. Everything in this package runs on the training thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

import regroup
from regroup import Protection, UsageError
from regroup.torch import _codec
from regroup.torch._compat import dtensor_spec, forget_unscaling, is_distributed, local
from regroup.torch._tensors import buffer, flat, is_dense
from regroup.torch.training._adapter import ADAPTERS

MAX_DICTIONARY_BYTES = 1 << 30


class Part:
    """Some objects, and the protected memory that holds their state."""

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        """Registers the memory with the job. Returns the handles that keep it registered."""
        raise NotImplementedError

    def memory(self) -> list[torch.Tensor]:
        """The tensors that are protected in place. No second copy exists to undo a write to
        them."""
        return []


class Blob:
    """Protected bytes whose length may change."""

    def __init__(self, name: str, protection: Protection) -> None:
        self.name, self._protection = name, protection
        self.data = bytearray()
        self._state: regroup.ResizableState | None = None

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        self._state = job.protect_resizable(
            self.name, self.data, self._resize, self._protection, group
        )
        return [self._state]

    def assign(self, data: bytes) -> None:
        if len(data) != len(self.data):
            self._resize(len(data))
            if self._state is not None:
                self._state.assign(self.data)
        self.data[:] = data

    def _resize(self, count: int) -> bytearray:
        self.data = bytearray(count)
        return self.data


class Values(Part):
    """A value that `get` returns and `put` takes, encoded into a Blob."""

    def __init__(
        self,
        name: str,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        protection: Protection = Protection.rewound,
        *,
        capacity: int = 0,
        is_optional: bool = False,
    ) -> None:
        """With `is_optional`, the Blob is empty until the first `store`, and a checkpoint may lack
        it. An empty Blob stands for the value that `get` returned at the declaration."""
        self.name, self.get, self.put = name, get, put
        self.blob = Blob(name, protection)
        self._limit = max(capacity, MAX_DICTIONARY_BYTES)
        self._is_optional = is_optional
        self._initial = b""

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        if self._is_optional:
            self._initial = self.encode()
        else:
            self.store()
        return self.blob.declare(job, group)

    def encode(self) -> bytes:
        try:
            return _codec.encode(self.get())
        except UsageError as error:
            raise UsageError(f"state '{self.name}': {error}") from None

    def check_size(self) -> None:
        """Call this before a vote. An error in the update would leave every copy half written."""
        if len(self.blob.data) > self._limit:
            raise UsageError(
                f"state '{self.name}' takes {len(self.blob.data):,} bytes, and the limit is "
                f"{self._limit:,}; give protect() a larger capacity"
            )

    def store(self) -> None:
        self.blob.assign(self.encode())

    def load(self) -> None:
        self.put(self.decode())

    def decode(self) -> Any:
        return _codec.decode(bytes(self.blob.data) or self._initial)


class NamedStates:
    """Several objects, by name, in one protected state.

    The job's list of states is frozen at the first run, so objects that are protected later go in
    here. An object that the saved state lacks was protected after the save, and is left as it is.
    """

    def __init__(self) -> None:
        self._accessors: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {}

    def add(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self._accessors[name] = get, put

    def get(self) -> dict[str, Any]:
        return {name: get() for name, (get, _) in self._accessors.items()}

    def put(self, saved: dict[str, Any]) -> None:
        for name, (_, put) in self._accessors.items():
            if name in saved:
                put(saved[name])


class Weights(Part):
    """Tensors that only an update changes, protected in place."""

    def __init__(
        self,
        tensors: Iterable[tuple[str, torch.Tensor]],
        protection: Protection = Protection.replicated,
    ) -> None:
        self._protection = protection
        self._entries = [(name, tensor, local(tensor).detach()) for name, tensor in tensors]
        for name, _, memory in self._entries:
            if memory.layout is not torch.strided or not is_dense(memory):
                raise UsageError(f"'{name}' cannot be protected: its memory has gaps or repeats")
        self._addresses = [memory.data_ptr() for _, _, memory in self._entries]

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        return [
            job.protect(name, buffer(flat(memory)), self._protection, group)
            for name, _, memory in self._entries
            if memory.numel() != 0
        ]

    def memory(self) -> list[torch.Tensor]:
        return [memory for _, _, memory in self._entries]

    def trained_states(self) -> list[str]:
        return [name for name, tensor, _ in self._entries if tensor.requires_grad]

    def store(self) -> None:
        """Moves back into protected memory any tensor that `tensor.data = ...` has rebound."""
        for name, tensor, memory in self._rebound():
            if is_distributed(tensor) or not matches(local(tensor), memory):
                raise UsageError(
                    f"'{name}' has changed its memory, shape, type or device since the first "
                    "run(); move or convert the model before that"
                )
            tensor.data = memory.copy_(tensor.detach())

    def load(self) -> None:
        for _, tensor, memory in self._rebound():
            if not is_distributed(tensor):
                tensor.data = memory

    def _rebound(self) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        pairs = zip(self._entries, self._addresses)
        return [each for each, address in pairs if local(each[1]).data_ptr() != address]


ALIGNMENT = 64  # Bytes, as PyTorch's own allocator gives.


class Arena:
    """Packs many tensors into few protected states: one block for each device and type.

    `views` has a tensor in those blocks for each template, in the same order.
    """

    def __init__(self, templates: Iterable[torch.Tensor | TensorMeta]) -> None:
        metas = [each if isinstance(each, TensorMeta) else TensorMeta(each) for each in templates]
        sizes: dict[tuple[torch.device, torch.dtype], int] = {}
        offsets = []
        for meta in metas:
            unit = ALIGNMENT // meta.dtype.itemsize
            offsets.append(sizes.get(meta.kind, 0))
            sizes[meta.kind] = offsets[-1] + -(-meta.shape.numel() // unit) * unit
        self.blocks = {
            kind: torch.zeros(size, device=kind[0], dtype=kind[1]) for kind, size in sizes.items()
        }
        self._metas, self._offsets = metas, offsets
        self.views = [
            # `.data` gives each view its own version counter. Otherwise autograd would treat a
            # write to one view as a write to all of them.
            self.blocks[meta.kind].as_strided(meta.shape, meta.strides, offset).data
            for meta, offset in zip(metas, offsets)
        ]

    def declare(
        self, job: regroup.Job, group: regroup.Group, name: str, protection: Protection
    ) -> list[object]:
        return [
            job.protect(_block_name(name, kind), buffer(flat(memory)), protection, group)
            for kind, memory in self.blocks.items()
            if memory.numel() != 0
        ]

    def positions(self, name: str) -> list[tuple[str, TensorMeta, int]]:
        """For each view: the name of its state, its description, and its offset in bytes."""
        return [
            (_block_name(name, meta.kind), meta, offset * meta.dtype.itemsize)
            for meta, offset in zip(self._metas, self._offsets)
        ]


def _block_name(name: str, kind: tuple[torch.device, torch.dtype]) -> str:
    return f"{name}/{kind[0].type}/{str(kind[1]).removeprefix('torch.')}"


class TensorMeta:
    """The shape, strides, type and device of a tensor's local part. It keeps no memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        own = local(tensor)
        if own.layout is not torch.strided:
            raise UsageError("sparse tensors cannot be protected")
        self.shape, self.dtype, self.kind = own.shape, own.dtype, (own.device, own.dtype)
        is_plain = own.is_contiguous() and own.dim() < 2
        self.strides = own.stride() if is_plain else torch.empty_like(own, device="meta").stride()
        self.spec = dtensor_spec(tensor)


def matches(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (tensor.shape, tensor.dtype, tensor.device) == (other.shape, other.dtype, other.device)


def accessors(target: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """The `get` and `put` of an object with `state_dict` and `load_state_dict`."""
    if not (hasattr(target, "state_dict") and hasattr(target, "load_state_dict")):
        raise UsageError(
            f"cannot protect a {type(target).__qualname__}: it is no module, optimizer or "
            "generator, and lacks state_dict() or load_state_dict()"
        )

    def put(state: Any) -> None:
        for adapter in ADAPTERS:
            adapter.before_load(target)
        target.load_state_dict(state)
        if isinstance(target, torch.amp.GradScaler) and target.is_enabled():
            forget_unscaling(target)  # An aborted step may have called unscale_().

    return target.state_dict, put

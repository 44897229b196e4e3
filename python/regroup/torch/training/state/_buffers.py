"""A model's state besides its parameters. Any pass may change it, and it may differ by rank."""

from __future__ import annotations

import operator
from typing import Any

import torch

import regroup
from regroup import Protection
from regroup.torch._compat import buffer_table, copy_each, local, non_persistent_buffers, version
from regroup.torch.training._adapter import ADAPTERS
from regroup.torch.training.state._parts import Arena, Part, TensorMeta, matches

# A non-persistent buffer is usually a constant or a cache. It is protected only once it has
# changed, and only while it keeps its shape, since a module can rebuild a cache that has grown.
# Undoing the first change needs a copy of the first values, which only buffers up to this size get.
_MAX_COPIED_BYTES = 1 << 16

_PLAIN = (bool, int, float, str)


class Buffers(Part):
    """The persistent buffers that still have their first shape, type and device.

    A module may assign a new tensor to a buffer, so buffers cannot be protected in place. They are
    looked up by name, and copied into an arena.
    """

    def __init__(self, name: str, model: torch.nn.Module) -> None:
        self._name = name
        self.entries = [
            (module, key)
            for module in model.modules()
            for key, value in buffer_table(module).items()
            if value is not None and key not in non_persistent_buffers(module)
        ]
        tensors = [local(buffer_table(module)[key]) for module, key in self.entries]
        self._arena, self._scratch = Arena(tensors), Arena(tensors)

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        self.store()
        return self._arena.declare(job, group, self._name, Protection.inherited)

    def positions(self) -> list[tuple[str, TensorMeta, int]]:
        """Of each of `entries`, as `Arena.positions` gives it."""
        return self._arena.positions(self._name)

    def fits(self, index: int) -> bool:
        """Whether that buffer still matches its view in the arena."""
        module, key = self.entries[index]
        tensor = buffer_table(module).get(key)
        return tensor is not None and matches(local(tensor), self._arena.views[index])

    def store(self) -> None:
        self._copy_to(self._arena)

    def load(self) -> None:
        self.apply(dict(enumerate(self._arena.views)))

    def keep(self) -> None:
        """Remembers the current values for `rewind`, until the next call of `changes`."""
        self._copy_to(self._scratch)

    def rewind(self) -> None:
        self.apply({i: each for i, each in enumerate(self._scratch.views) if self.fits(i)})

    def changes(self) -> dict[int, torch.Tensor]:
        """The current values of the buffers that have changed since `store`, by their index."""
        self._copy_to(self._scratch)
        if all(map(_same_bits, self._scratch.blocks.values(), self._arena.blocks.values())):
            return {}
        pairs = enumerate(zip(self._scratch.views, self._arena.views))
        return {index: now for index, (now, stored) in pairs if not _same_bits(now, stored)}

    def apply(self, values: dict[int, torch.Tensor]) -> None:
        for index, value in values.items():
            module, key = self.entries[index]
            if not self.fits(index):
                buffer_table(module)[key] = torch.empty_like(self._arena.views[index])
            local(buffer_table(module)[key]).data.copy_(value)

    def _copy_to(self, arena: Arena) -> None:
        sources = [
            local(buffer_table(module)[key]).detach()
            if self.fits(index)
            else self._arena.views[index]
            for index, (module, key) in enumerate(self.entries)
        ]
        if sources:
            copy_each(arena.views, sources)


def _same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (one, other))))


class ModuleState:
    """What `Buffers` leaves out: extra state, training modes, and buffers that are new, have
    changed their shape, or are not persistent. A module's number is its index in
    `model.modules()`."""

    def __init__(self, model: torch.nn.Module, buffers: Buffers | None) -> None:
        self.modules = list(model.modules())
        self._buffers = buffers
        entries = [] if buffers is None else buffers.entries
        self._in_arena = {(id(module), key): index for index, (module, key) in enumerate(entries)}
        self._with_extra_state = [
            number
            for number, module in enumerate(self.modules)
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state
        ]
        self._caches = {
            (number, key): _Cache(value)
            for number, module in enumerate(self.modules)
            for key, value in buffer_table(module).items()
            if value is not None and key in non_persistent_buffers(module)
        }
        self._unset = [
            (module, key)
            for module in self.modules
            for key, value in buffer_table(module).items()
            if value is None and key not in non_persistent_buffers(module)
        ]

    def get(self) -> dict[str, Any]:
        buffers = [
            [number, key, value, key not in non_persistent_buffers(module)]
            for number, module in enumerate(self.modules)
            if buffer_table(module)
            for key, value in buffer_table(module).items()
            if self._covers(number, key, value)
        ]
        extra = {
            number: self.modules[number].get_extra_state() for number in self._with_extra_state
        }
        return {"buffers": buffers, "extra": extra}

    def put(self, state: dict[str, Any]) -> None:
        for (number, key), cache in self._caches.items():
            buffer_table(self.modules[number])[key] = cache.reset(
                buffer_table(self.modules[number]).get(key)
            )
        for module, key in self._unset:
            buffer_table(module)[key] = None
        for number, key, value, is_persistent in state["buffers"]:
            module = self.modules[number]
            own = buffer_table(module).get(key)
            if own is not None and value is not None and matches(own, value):
                buffer_table(module)[key] = own.clone() if own.is_inference() else own
                buffer_table(module)[key].detach().copy_(value)
            else:
                module.register_buffer(key, value, is_persistent)
        for number, extra in state["extra"].items():
            self.modules[number].set_extra_state(extra)

    def get_modes(self) -> bytes:
        return bytes(each.training for each in self.modules)

    def put_modes(self, modes: bytes) -> None:
        for module, is_training in zip(self.modules, modes):
            vars(module)["training"] = bool(is_training)

    def _covers(self, number: int, key: str, value: torch.Tensor | None) -> bool:
        """Whether `get` must include that buffer."""
        index = self._in_arena.get((id(self.modules[number]), key))
        if self._buffers is not None and index is not None:
            return not self._buffers.fits(index)
        if key not in non_persistent_buffers(self.modules[number]):
            return value is not None
        cache = self._caches.get((number, key))
        return cache is not None and cache.has_changed(value)


class Attributes:
    """The numbers, strings and flags that modules keep as plain attributes, such as a counter or a
    rate of dropout that the script anneals. Only values that differ from the first are stored."""

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        found = [
            (module, key, value)
            for module in modules
            if not any(adapter.owns_attributes(module) for adapter in ADAPTERS)
            for key, value in (_class_attributes(type(module)) | vars(module)).items()
            if type(value) in _PLAIN and not key.startswith("_") and key != "training"
        ]
        self._modules = [module for module, _, _ in found]
        self._entries = {
            f"{number}/{key}": (vars(module), key, first)
            for number, (module, key, first) in enumerate(found)
        }
        self._first = self._read()

    def get(self) -> dict[str, Any]:
        now = self._read()
        if all(map(operator.is_, now, self._first)):
            return {}
        return {
            name: value
            for name, module, value, first in zip(self._entries, self._modules, now, self._first)
            if type(value) in _PLAIN and value != first and not _has_cache(module)
        }

    def put(self, changes: dict[str, Any]) -> None:
        for name in self._entries.keys() & {*self.get(), *changes}:
            values, key, first = self._entries[name]
            values[key] = changes.get(name, first)

    def _read(self) -> list[Any]:
        return [values.get(key, first) for values, key, first in self._entries.values()]


def _class_attributes(kind: type) -> dict[str, Any]:
    own = (each for each in reversed(kind.__mro__) if not each.__module__.startswith("torch."))
    return {key: value for each in own for key, value in vars(each).items()}


def _has_cache(module: torch.nn.Module) -> bool:
    """Whether the module may hold an unprotected cache. Its attributes may then describe the cache,
    as a rotary embedding's length does, and restoring them without it would be wrong."""
    has_tensors = any(isinstance(each, torch.Tensor) for each in vars(module).values())
    return has_tensors or bool(non_persistent_buffers(module))


class _Cache:
    """Remembers a non-persistent buffer as the script first made it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)
        is_small = local(tensor).nbytes <= _MAX_COPIED_BYTES
        self._values = tensor.detach().clone() if is_small else None

    def has_changed(self, now: torch.Tensor | None) -> bool:
        """Whether the buffer was written, or replaced by a tensor of the same shape."""
        if now is self._tensor:
            return bool(now is not None and version(now) != self._version)
        return now is not None and matches(now, self._tensor)

    def reset(self, now: torch.Tensor | None) -> torch.Tensor | None:
        """Returns the tensor that the buffer should be in order to count as unchanged."""
        if not self.has_changed(now):
            return now
        if self._values is not None:
            self._version = version(self._tensor.detach().copy_(self._values))
        return self._tensor

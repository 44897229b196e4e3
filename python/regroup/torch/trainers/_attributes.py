"""Protects the plain attributes of objects that have no `state_dict`, such as callbacks."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = (list, tuple, deque)
_MOST_ITEMS_AT_START = 256


class PlainAttributes:
    """The attributes of `owner` that hold only numbers, text and tensors, or containers of those.

    An attribute that is large from the start is taken for constant data, such as a vocabulary.
    """

    def __init__(self, owner: object, ignored: Collection[str] = ()) -> None:
        self._values = getattr(owner, "__dict__", {})
        large = (key for key, each in self._values.items() if _size(each) > _MOST_ITEMS_AT_START)
        self._ignored = {*ignored, *large}

    def get(self) -> dict[str, Any]:
        values = self._values.items()
        return {k: plain(v) for k, v in values if k not in self._ignored and is_plain(v)}

    def put(self, saved: dict[str, Any]) -> None:
        for key, value in saved.items():
            self._values[key] = _refilled(self._values.get(key), value)


@contextlib.contextmanager
def overriding(owner: Any, **values: Any) -> Iterator[None]:
    """Sets attributes of one object for a while, so that they win over a subclass's too."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(before)


def is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in _SCALARS:
        return True
    if kind in _SEQUENCES:
        return all(map(is_plain, value))
    if isinstance(value, dict) and kind.__module__ in ("builtins", "collections"):
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if kind is torch.Tensor:
        return bool(value.layout is torch.strided and not value.is_meta)
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
    return is_array and value.dtype.kind in "biufc"


def plain(value: Any) -> Any:
    """A copy of the containers in `value`, with every kind of dictionary as a `dict`."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if type(value) is deque:
        return deque(map(plain, value), value.maxlen)
    return type(value)(map(plain, value)) if type(value) in _SEQUENCES else value


def _refilled(old: Any, new: Any) -> Any:
    """Keeps an existing list or dictionary, which may be a `defaultdict`, or have other owners."""
    if isinstance(old, dict) and isinstance(new, dict):
        items = {key: _refilled(old.get(key), each) for key, each in new.items()}
        old.clear()
        for key, each in items.items():
            old[key] = each
        return old
    if type(old) is list and type(new) is list:
        old[:] = new
        return old
    return new


def _size(value: Any) -> int:
    if type(value) in _SEQUENCES or type(value) is dict:
        if len(value) > _MOST_ITEMS_AT_START:
            return len(value)
        return sum(map(_size, value.values() if type(value) is dict else value))
    if isinstance(value, torch.Tensor):
        return int(value.numel())
    return int(value.size) if type(value).__name__ == "ndarray" else 1

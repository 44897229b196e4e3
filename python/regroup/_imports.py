"""Runs code when the script imports a module, so that Regroup need not import it first."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[Any], object]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self.under_way: set[str] = set()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self.hooks:
            return None
        hooks = self.hooks.pop(name)  # So that the search below passes this finder by.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hooks  # The caller may only be asking whether the module exists.
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_hooks(module: ModuleType) -> None:
            self.under_way.add(name)
            try:
                execute(module)
            finally:
                self.under_way.discard(name)
            for hook in self.hooks.pop(name, ()):
                hook(module)

        spec.loader.exec_module = execute_then_hooks  # type: ignore[method-assign]
        return spec


_finder = _Finder()
sys.meta_path.insert(0, _finder)


def when_imported(name: str, hook: Hook) -> None:
    """Calls `hook` with the module: now if it is imported, and otherwise as its import ends."""
    if name in sys.modules and name not in _finder.under_way:
        hook(sys.modules[name])
    else:
        _finder.hooks.setdefault(name, []).append(hook)


def watch(name: str) -> None:
    """Lets `when_imported` be called in the middle of that module's import, as by a hook on a
    module that it imports."""
    when_imported(name, lambda _: None)

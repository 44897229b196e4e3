"""Notes which loaders, schedulers, wrappers and copies of modules the script makes.

A script passes objects to `protect`, but cannot be asked for the ones that it has forgotten, and it
may make them before its Training. So these patches are on PyTorch's classes, from the import on.
They change no behaviour. `_guards` has the patches that act, once there is a Training.
"""

import gc
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from regroup.torch import _compat
from regroup.torch.backend import _session


@dataclass(frozen=True)
class Origin:
    """When the script made an object."""

    number: int
    """Counts the tracked objects in the order of their making."""
    after_step: int
    """The last step of the previous `run`. A worker that starts late finds the same number."""
    in_body: bool
    """Whether the object was made inside `run` or `once`, which a late worker may skip."""


_origins = weakref.WeakKeyDictionary[Any, Origin]()
_numbers = itertools.count()


@dataclass
class CopiedModules:
    """The modules that were made by copying or unpickling, or have had weights loaded."""

    modules: weakref.WeakSet[torch.nn.Module]
    count: int = 0
    """How many have ever been added. It tells a reader cheaply that there are new ones."""


copied = CopiedModules(weakref.WeakSet())


def origin(made: object) -> Origin:
    """An object from before the import of Regroup counts as made at start-up."""
    return _origins.get(made) or Origin(-1, 0, False)


def alive(kind: type) -> list[Any]:
    """The tracked instances of `kind` that still exist, in the order in which they were made."""
    return sorted(
        (each for each in _origins if isinstance(each, kind)), key=lambda e: origin(e).number
    )


def made_outside_bodies(kind: type) -> list[Any]:
    """The instances in `alive(kind)` that a worker which starts late makes too."""
    return [each for each in alive(kind) if not origin(each).in_body]


def modules_around(parameters: list[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost modules that hold any of `parameters`, in the order of that list."""
    indices = {id(each): index for index, each in enumerate(parameters)}
    everything = gc.get_objects() if indices else ()
    modules = [
        e for e in everything if issubclass(type(e), torch.nn.Module) and _compat.is_constructed(e)
    ]
    inner = {id(child) for each in modules for child in each.children()}
    found = {}
    for module in (each for each in modules if id(each) not in inner):
        if own := [indices[id(each)] for each in module.parameters() if id(each) in indices]:
            found[min(own)] = module
    return [found[index] for index in sorted(found)]


def track(kind: type) -> None:
    """Records the origin of every later instance of `kind` and its subclasses."""

    def new(cls: type, *_: object, **__: object) -> object:
        made: object = object.__new__(cls)
        if type(made).__hash__ is not None:
            training = _session.training()
            after_step = 0 if training is None else training._previous_last_step
            in_body = training is not None and training._session.is_in_call
            _origins[made] = Origin(next(_numbers), after_step, in_body)
        return made

    kind.__new__ = new  # type: ignore[assignment, method-assign]


def _note_copy(
    original: _compat.Handler, module: torch.nn.Module, /, *arguments: Any, **keywords: Any
) -> Any:
    result = original(module, *arguments, **keywords)
    if type(module).__hash__ is not None and module not in copied.modules:
        copied.modules.add(module)
        copied.count += 1
    return result


def install() -> None:
    track(DataLoader)
    track(LRScheduler)
    for name in ("__setstate__", "load_state_dict"):
        _compat.intercept(torch.nn.Module, name, _note_copy)

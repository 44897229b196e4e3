"""Where Regroup listens in on PyTorch, for what it has no hooks for or only on single objects.

A script can pass objects to `protect`, but it cannot be asked for those that it has forgotten.
Hooks on a script's own objects would also travel with its pickles and copies. Until a process has a
Training, these only count what is made.
"""

from __future__ import annotations

import builtins
import functools
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from regroup.torch.backend import _session
from regroup.torch.backend._session import Stage


@dataclass(frozen=True)
class Origin:
    """When the script made an object."""

    number: int
    after_step: int
    """The last step of the run before. It is the same on a worker that starts late."""
    in_body: bool


_origins = weakref.WeakKeyDictionary[Any, Origin]()
_numbers = itertools.count()


@dataclass
class Copied:
    """The modules that are copies, or have had weights loaded."""

    modules: weakref.WeakSet[torch.nn.Module]
    count: int = 0


copied = Copied(weakref.WeakSet())


def origin(made: object) -> Origin:
    """One from before the import counts as made at start-up."""
    return _origins.get(made) or Origin(-1, 0, False)


def alive(kind: type) -> list[Any]:
    """In the order in which they were made."""
    return sorted(
        (each for each in _origins if isinstance(each, kind)), key=lambda e: origin(e).number
    )


def modules_around(parameters: list[torch.Tensor]) -> list[torch.nn.Module]:
    """The outermost modules that have any of these, in their order."""
    places = {id(each): place for place, each in enumerate(parameters)}
    everything = gc.get_objects() if places else ()
    modules = [
        e
        for e in everything
        if issubclass(type(e), torch.nn.Module) and vars(e).get("_modules") is not None
    ]
    inner = {id(child) for each in modules for child in each.children()}
    found = {}
    for module in (each for each in modules if id(each) not in inner):
        if own := [places[id(each)] for each in module.parameters() if id(each) in places]:
            found[min(own)] = module
    return [found[place] for place in sorted(found)]


def _track(kind: type) -> None:
    def new(cls: type, *_: object, **__: object) -> object:
        made: object = object.__new__(cls)
        training = _session.training()
        stage = Stage.start_up if training is None else training._session.stage
        if type(made).__hash__ is not None:
            after_step = 0 if training is None else training._previous_last_step
            in_body = stage not in (Stage.start_up, Stage.between_calls)
            _origins[made] = Origin(next(_numbers), after_step, in_body)
        return made

    kind.__new__ = new  # type: ignore[assignment, method-assign]


def _wrap(owner: Any, name: str, method: str) -> None:
    """With a Training, that method of its guards gets the original and the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        training = _session.training()
        if training is None:
            return original(*arguments, **keywords)
        return getattr(training._guards, method)(original, *arguments, **keywords)

    setattr(owner, name, wrapper)


def _marking_constructor(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        session = _session.current() if _session.has_joined() else None
        if session is None or session.stage not in (Stage.start_up, Stage.between_calls):
            return original(*arguments, **keywords)
        session.is_wrapping = True
        try:
            return original(*arguments, **keywords)
        finally:
            session.is_wrapping = False

    return wrapper


def _noting_copy(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        result = original(module, *arguments, **keywords)
        if type(module).__hash__ is not None and module not in copied.modules:
            copied.modules.add(module)
            copied.count += 1
        return result

    return wrapper


def _noting_exit(original: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(original)
    def wrapper(*arguments: object, **keywords: object) -> None:
        try:
            original(*arguments, **keywords)
        except SystemExit as error:
            if _session.has_joined() and threading.current_thread() is threading.main_thread():
                _session.current().exit = error
            raise

    return wrapper


def _before_any_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if (training := _session.training()) is not None:
        training._guards.before_any_step(optimizer)


def install() -> None:
    for kind in (DataLoader, DistributedDataParallel, LRScheduler):
        _track(kind)
    for name in ("__setstate__", "load_state_dict"):
        setattr(torch.nn.Module, name, _noting_copy(getattr(torch.nn.Module, name)))
    DistributedDataParallel.__init__ = _marking_constructor(DistributedDataParallel.__init__)


@functools.cache
def install_for_training() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
    for owner in (sys, builtins):
        if hasattr(owner, "exit"):
            vars(owner)["exit"] = _noting_exit(owner.exit)
    _wrap(DistributedDataParallel, "_pre_forward", "before_ddp_forward")
    _wrap(DistributedDataParallel, "_post_forward", "after_ddp_forward")
    for name in ("_pre_forward", "_post_forward"):  # torch.compile cannot trace what they call.
        wrapper = getattr(DistributedDataParallel, name)
        setattr(DistributedDataParallel, name, torch._disable_dynamo(wrapper))
    _wrap(torch.amp.GradScaler, "step", "step_scaler")
    _wrap(torch.nn.Module, "state_dict", "read_state")
    _wrap(torch.nn.Module, "__getstate__", "pickle_module")
    _wrap(torch.nn.Module, "__setstate__", "unpickle_module")
    _wrap(torch.optim.Optimizer, "state_dict", "read_state")
    _wrap(torch.serialization, "_save", "save")
    _wrap(_BaseDataLoaderIter, "__init__", "begin_iteration")
    _wrap(_BaseDataLoaderIter, "__next__", "next_batch")

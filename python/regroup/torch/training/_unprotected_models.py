"""Finds modules that follow the training and are not protected: an average, a target network.

Such a module is a copy of another, or has had weights loaded into it. If it then changes in a step,
or was copied from weights that had already trained, a replacement's would be wrong.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

import torch

from regroup.torch._compat import local
from regroup.torch.training import _patches
from regroup.torch.training.state._protected import ProtectedState

_FINGERPRINT_ELEMENTS = 16


class UnprotectedModelWatch:
    def __init__(self, state: ProtectedState) -> None:
        self._state = state
        self._seen = -1  # How many modules `_patches` had noted when `_watched` was made.
        self._watched = weakref.WeakSet[torch.nn.Module]()
        self._fingerprints = weakref.WeakKeyDictionary[torch.nn.Module, list[torch.Tensor]]()
        self._snapshots = weakref.WeakSet[torch.nn.Module]()

    def rescan(self) -> None:
        self._seen = -1

    def note_snapshot(self, copy: torch.nn.Module) -> None:
        """Of a protected module that has trained."""
        self._snapshots.add(copy)

    def note_optimizer(self, parameters: Iterable[torch.Tensor]) -> None:
        """A module that an optimizer of its own trains is no concern of the job's."""
        ids = {id(each) for each in parameters} if self._fingerprints else set()
        for module in list(self._fingerprints):
            if any(id(each) in ids for each in module.parameters()):
                del self._fingerprints[module]

    def before_step(self) -> str:
        """Returns a refusal, or nothing."""
        if self._unprotected(self._snapshots):
            gc.collect()
            if kept := self._unprotected(self._snapshots):
                self._snapshots.clear()
                return (
                    f"the script keeps a copy of its {type(kept[0]).__name__} from during the "
                    "training, which a replacement would not have. Make the copy before the first "
                    "run, give it to training.protect(), and load weights into it"
                )
        if self._seen != _patches.copied.count:
            self._seen = _patches.copied.count
            self._watched = weakref.WeakSet(self._unprotected(_patches.copied.modules))
        self._fingerprints.clear()
        self._fingerprints.update(
            {each: [p.clone() for p in _fingerprint(each)] for each in self._watched}
        )
        return ""

    def after_step(self) -> str:
        for module, before in self._fingerprints.items():
            if not all(map(_is_same, before, _fingerprint(module))):
                return (
                    f"a module, {type(module).__name__}, changes in a step and is not protected, "
                    "so a replacement's would start again. Give it to training.protect()"
                )
        return ""

    def _unprotected(self, modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
        """Only the outermost."""
        known = self._state.parameters
        found = [each for each in modules if any(p not in known for p in each.parameters())]
        found = [each for each in found if id(each) not in self._state.modules]
        inner = {id(child) for each in found for child in each.children()}
        return [each for each in found if id(each) not in inner]


def _fingerprint(module: torch.nn.Module) -> list[torch.Tensor]:
    """A few values, since a write through `.data` shows in no version counter."""
    parameters = [local(each).detach() for each in module.parameters() if not each.is_meta]
    ends = (each for each in parameters[:1] + parameters[-1:] if each.numel() != 0)
    return [each.as_strided((min(each.numel(), _FINGERPRINT_ELEMENTS),), (1,)) for each in ends]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """One that has moved to another type or device has not followed anything."""
    is_alike = (one.dtype, one.device) == (other.dtype, other.device)
    return not is_alike or bool(torch.equal(one.nan_to_num(), other.nan_to_num()))

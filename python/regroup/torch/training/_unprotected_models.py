"""Finds unprotected modules that depend on the training, such as an average or a target network.

Such a module is a copy of another, or has had weights loaded into it. A replacement would have the
wrong one if the module changes in a step, or was copied from weights that had already trained.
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
    """Compares fingerprints of such modules around each step, on the training thread."""

    def __init__(self, state: ProtectedState) -> None:
        self._state = state
        self._seen = -1  # The value of `_patches.copied.count` when `_watched` was made.
        self._watched = weakref.WeakSet[torch.nn.Module]()
        self._fingerprints = weakref.WeakKeyDictionary[torch.nn.Module, list[torch.Tensor]]()
        self._snapshots = weakref.WeakSet[torch.nn.Module]()

    def rescan(self) -> None:
        self._seen = -1

    def note_snapshot(self, copy: torch.nn.Module) -> None:
        """Called for a deep copy of a protected module that is made after the first run began."""
        self._snapshots.add(copy)

    def note_optimizer(self, parameters: Iterable[torch.Tensor]) -> None:
        """Ignores, for this step, a module that an unrelated optimizer trains with `parameters`."""
        ids = {id(each) for each in parameters} if self._fingerprints else set()
        for module in list(self._fingerprints):
            if any(id(each) in ids for each in module.parameters()):
                del self._fingerprints[module]

    def before_step(self) -> str:
        """Takes the fingerprints. Returns the message of a refusal, or ""."""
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
        """Compares the fingerprints. Returns the message of a refusal, or ""."""
        for module, before in self._fingerprints.items():
            if not all(map(_is_same, before, _fingerprint(module))):
                return (
                    f"a module, {type(module).__name__}, changes in a step and is not protected, "
                    "so a replacement's would start again. Give it to training.protect()"
                )
        return ""

    def _unprotected(self, modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
        """The outermost of `modules` that are not protected and have an unprotected parameter."""
        known = self._state.parameters
        found = [each for each in modules if any(p not in known for p in each.parameters())]
        found = [each for each in found if id(each) not in self._state.modules]
        inner = {id(child) for each in found for child in each.children()}
        return [each for each in found if id(each) not in inner]


def _fingerprint(module: torch.nn.Module) -> list[torch.Tensor]:
    """Views of a few values of the first and the last parameter. Version counters would be cheaper,
    but they miss writes through `.data`."""
    parameters = [local(each).detach() for each in module.parameters() if not each.is_meta]
    ends = (each for each in parameters[:1] + parameters[-1:] if each.numel() != 0)
    return [each.as_strided((min(each.numel(), _FINGERPRINT_ELEMENTS),), (1,)) for each in ends]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A move to another type or device does not count as a change."""
    is_alike = (one.dtype, one.device) == (other.dtype, other.device)
    return not is_alike or bool(torch.equal(one.nan_to_num(), other.nan_to_num()))

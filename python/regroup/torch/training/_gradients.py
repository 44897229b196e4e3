"""Gradients are not protected: a recovery clears them. So none may be carried between steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from regroup import UsageError
from regroup.torch._compat import local, stored_values, version
from regroup.torch.training.state._optimizer_state import parameters_of

CARRIED_GRADIENTS = (
    "gradients of an earlier step are used in this one, and a fault would lose them. Call "
    "optimizer.zero_grad() and optimizer.step() in every step. To accumulate, give Training more "
    "microbatches, and loop over step.batches(loader) with step.backward(loss)"
)

# What a parameter's gradient is at the end of a step.
NONE, CLEARED, UNUSED = range(3)


class GradientWatch:
    """Most scripts leave gradients behind, and clear them in the next step. It is a mistake only if
    they are still there when a backward pass adds to them, or an optimizer steps."""

    def __init__(self, on_gradient: Callable[[], None]) -> None:
        self._on_gradient = on_gradient
        self._optimizers: list[Optimizer] = []
        self._hooked: set[int] = set()
        self._leftover: set[int] = set()  # The ids of parameters whose gradient is from before.
        self._carried: dict[int, torch.Tensor] = {}  # Whether that was not zero when it grew.
        self._stepped: list[Optimizer] = []
        self._follows_update = True
        self._attempt = object()

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)

    def begin_step(self) -> None:
        self._attempt, self._leftover, self._carried, self._stepped = object(), set(), {}, []
        for parameter in (each for one in self._optimizers for each in parameters_of(one)):
            if parameter.requires_grad and id(parameter) not in self._hooked:
                self._hooked.add(id(parameter))
                hook = functools.partial(self._hook, parameter)
                parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))
            if (gradient := parameter.grad) is not None:
                self._leftover.add(id(parameter))
                gradient._regroup_leftover = (self._attempt, version(gradient))

    def _hook(self, parameter: torch.Tensor, _: torch.Tensor) -> None:
        self.before_backward((parameter,))

    def before_backward(self, parameters: Iterable[torch.Tensor]) -> None:
        self._on_gradient()
        for parameter in parameters if self._leftover else ():
            if id(parameter) in self._leftover:
                self._leftover.remove(id(parameter))
                if parameter.grad is not None:
                    self._carried[id(parameter)] = _is_nonzero(parameter.grad)

    def before_update(self, optimizer: Optimizer) -> None:
        self._stepped.append(optimizer)
        if not (self._leftover or self._carried):
            return
        flags = []
        for parameter in parameters_of(optimizer):
            gradient = parameter.grad
            if id(parameter) in self._carried:
                flags.append(self._carried[id(parameter)])
            elif id(parameter) in self._leftover and gradient is not None:
                mark = (self._attempt, version(gradient))
                if getattr(gradient, "_regroup_leftover", None) == mark:
                    flags.append(_is_nonzero(gradient))
        if _any(flags):
            raise UsageError(CARRIED_GRADIENTS)

    def before_vote(self) -> None:
        """With two optimizers that take turns, one's pass may spoil the other's gradients, and that
        one clears them later. So this counts only where no optimizer has used the earlier ones."""
        if not self._follows_update and _any(list(self._carried.values())):
            raise UsageError(CARRIED_GRADIENTS)

    def end_step(self, parameters: list[torch.Tensor]) -> bytes:
        """For each of `parameters`: NONE, CLEARED or UNUSED.

        An optimizer treats a gradient of zeros unlike none at all, so a recovery has to know.
        """
        self._follows_update, self._leftover = bool(self._stepped), set()
        kinds = {}
        for optimizer in self._optimizers:
            for each in parameters_of(optimizer):
                if each.grad is not None and not each.grad.is_sparse:
                    is_used = optimizer in self._stepped or not _is_nonzero(each.grad)
                    kinds[id(each)] = CLEARED if is_used else UNUSED
        return bytes(kinds.get(id(each), NONE) for each in parameters) if kinds else b""


def restore(parameters: list[torch.Tensor], kinds: bytes) -> None:
    """Half a backward pass must not count in the next attempt. A gradient that no optimizer has
    used is lost, and what takes its place gets the script refused if it does not clear it."""
    for parameter in parameters:
        parameter.grad = None
    for parameter, kind in zip(parameters, kinds):
        if kind != NONE:
            parameter.grad = torch.full_like(parameter, float(kind == UNUSED))


def _is_nonzero(gradient: torch.Tensor) -> torch.Tensor:
    """It does not wait for the device."""
    return stored_values(local(gradient)).any()


def _any(flags: list[torch.Tensor]) -> bool:
    return bool(flags) and bool(torch.stack([each.to(flags[0].device) for each in flags]).any())

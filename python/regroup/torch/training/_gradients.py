"""Refuses gradients that are carried from one step to the next, since a recovery loses them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer

from regroup import UsageError
from regroup.torch._compat import local, stored_values, version
from regroup.torch.training.state._optimizer_state import parameters_of

if TYPE_CHECKING:
    from regroup.torch.training.checks._checks import Checks

CARRIED_GRADIENTS = (
    "gradients of an earlier step are used in this one, and a fault would lose them. Call "
    "optimizer.zero_grad() and optimizer.step() in every step. To accumulate, give Training more "
    "microbatches, and loop over step.batches(loader) with step.backward(loss)"
)

# A parameter's gradient at the end of a step: absent; zero or already used by an optimizer; or not
# zero and not yet used. Checkpoints store these numbers.
NONE, CLEARED, UNUSED = range(3)


class GradientWatch:
    """Detects a step that uses the gradients of an earlier step.

    Most scripts leave gradients behind, and clear them early in the next step. That is a mistake
    only if they are still there when a backward pass adds to them, or when an optimizer steps.
    Autograd's threads call `before_backward`, and the training thread calls the rest.
    """

    def __init__(self, on_gradient: Callable[[], None], checks: Checks) -> None:
        self._on_gradient, self._checks = on_gradient, checks
        self._optimizers: list[Optimizer] = []
        self._hooked: set[int] = set()
        # The ids of the parameters that began this step with a gradient, and have had no new one.
        self._leftover: set[int] = set()
        # For parameters that have had a new one: whether the old gradient was still nonzero then.
        self._carried: dict[int, torch.Tensor] = {}
        self._stepped: list[Optimizer] = []
        self._follows_update = True  # Whether any optimizer stepped in the previous step.
        self._attempt = object()  # Marks a leftover gradient as seen in this attempt.

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)

    def begin_step(self) -> None:
        self._attempt, self._leftover, self._carried, self._stepped = object(), set(), {}, []
        for parameter in (each for one in self._optimizers for each in parameters_of(one)):
            can_train = parameter.is_floating_point() or parameter.is_complex()
            if id(parameter) not in self._hooked and can_train and not parameter.is_inference():
                self._hooked.add(id(parameter))
                hook = functools.partial(self._hook, parameter)
                # The body may thaw a frozen parameter. A newcomer must then see its gradient as
                # the other ranks do, or its digests would differ from theirs.
                trains, parameter.requires_grad = parameter.requires_grad, True
                parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))
                parameter.requires_grad = trains
            if (gradient := parameter.grad) is not None:
                self._leftover.add(id(parameter))
                gradient._regroup_leftover = (self._attempt, version(gradient))

    def _hook(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | None:
        if not self._checks.audit.is_replaying:
            self.before_backward((parameter,))
        return self._checks.on_gradient(parameter, gradient)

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
        """Refuses accumulation across steps in which no optimizer steps.

        When two optimizers take turns, a pass for one may add to the other's old gradients, which
        that other clears before it uses them. So the check applies only if the previous step had no
        update.
        """
        if not self._follows_update and _any(list(self._carried.values())):
            raise UsageError(CARRIED_GRADIENTS)

    def end_step(self, parameters: list[torch.Tensor]) -> bytes:
        """Returns NONE, CLEARED or UNUSED for each of `parameters`, or nothing if all are NONE.

        An optimizer treats a gradient of zeros differently from no gradient, so a recovery must
        know which of the two to restore.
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
    """Resets the gradients after a recovery, to the `kinds` that `end_step` returned.

    This drops the aborted attempt's gradients. An UNUSED gradient cannot be restored. It is filled
    with ones, so that a script which uses it without clearing it is still refused.
    """
    for parameter in parameters:
        parameter.grad = None
    for parameter, kind in zip(parameters, kinds):
        if kind != NONE:
            parameter.grad = torch.full_like(parameter, float(kind == UNUSED))


def _is_nonzero(gradient: torch.Tensor) -> torch.Tensor:
    """Returns a tensor, so that the host need not wait for the device."""
    return stored_values(local(gradient)).any()


def _any(flags: list[torch.Tensor]) -> bool:
    return bool(flags) and bool(torch.stack([each.to(flags[0].device) for each in flags]).any())

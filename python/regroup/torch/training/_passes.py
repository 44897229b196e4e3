"""Follows the forward and backward passes of one attempt at a step."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from regroup import UsageError
from regroup.torch._compat import is_in_autograd, map_tensors
from regroup.torch._tensors import tensors_in
from regroup.torch.training._adapter import averages_gradients

T = TypeVar("T")

_HOW_TO_WEIGHT = (
    "Call step.backward(loss) in a loop over step.batches(loader), or over step.microbatches if "
    "there is no loader, or multiply the mean loss of this rank's share by step.weight"
)
_HOW_TO_ACCUMULATE = (
    "To accumulate gradients, make it Training(microbatches=N), where N counts those of all ranks, "
    "and loop over step.microbatches or step.batches(loader). Give step.backward() each one's "
    "loss, and do not divide it by their number"
)
_COLLECTIVE_IN_LOOP = (
    "the script communicates inside its loop over the microbatches, of which ranks have different "
    "numbers after a fault. Add up what it needs, and communicate once after the loop"
)


@dataclass(frozen=True)
class Share:
    """How a step's `total` microbatches are divided among its data-parallel `ranks`."""

    own: int
    """The number that this rank has."""
    ranks: int
    total: int
    may_change: bool
    """Whether shares may differ from those of the first launch at full size, now or later."""
    may_be_uneven: bool
    """Whether some ranks may make more passes than others, now or later."""

    @property
    def most(self) -> int:
        return -(-self.total // self.ranks)

    @property
    def is_uneven(self) -> bool:
        return self.total % self.ranks != 0


@dataclass
class _Forward:
    """A forward pass through a module that may communicate, with what is needed to repeat it."""

    module: torch.nn.Module
    arguments: Any
    with_gradient: bool
    autocast: dict[str, torch.dtype]
    used_outputs: set[int] = field(default_factory=set)


class Passes:
    """Weights each backward pass, lets a wrapper reduce only in the last, and keeps the ranks'
    collectives matched when their shares differ.

    It sees only the passes through watched modules: data-parallel wrappers, and models that
    communicate. The training thread calls it. So do autograd's hooks, while the training thread
    waits in a backward pass.
    """

    def __init__(self, share: Share, *, sums_gradients: bool) -> None:
        """`sums_gradients` if a ReplicaOptimizer sums the ranks' gradients. Wrappers average
        them."""
        self.share, self._sums_gradients = share, sums_gradients
        self.is_weighted = False  # The script has read step.weight.
        # The script has read step.global_microbatches, so it may weight the loss by itself.
        self.knows_total = False
        self.is_one_batch = False  # The script has taken its whole share with step.batch().
        self.has_made_gradients = False
        self.is_in_backward = False  # In a backward pass that this object has started.
        self.depth = 0  # How deeply forward passes through watched modules are nested.
        self.is_in_wrapper = False  # In a wrapper's own work before a forward pass.
        self._loops = 0  # How many loops over the microbatches are under way.
        self._iteration = 0  # The index in the innermost of those loops.
        self._backward_calls = 0
        # Whether a plain loss.backward() has run outside those loops, and through a wrapper.
        self._has_pass_outside_loop = self._has_wrapped_gradients = False
        # Whether a collective across data ranks has run inside a pass, and outside a pass but in
        # the current iteration of a loop, or in a completed one.
        self._communicates = self._communicates_in_iteration = self._communicates_in_loop = False
        # The forward passes since the last `backward`, or since this iteration began.
        self._forwards: list[_Forward] = []
        # How many calls of `backward` have gone through each module.
        self._finished: Counter[torch.nn.Module] = Counter()
        # The value of `_backward_calls` at each module's first forward pass.
        self._first_seen: dict[torch.nn.Module, int] = {}
        # For each wrapper that has left out its reduction, a function that turns it back on.
        self.deferred_reductions: dict[torch.nn.Module, Callable[[], None]] = {}
        # The wrappers whose last pass the script has run with the reduction switched off.
        self._unreduced: set[torch.nn.Module] = set()

    @property
    def communicates(self) -> bool:
        """Whether a pass has communicated across data ranks, besides reducing its gradients."""
        return self._communicates

    def loop(self, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, one for each microbatch, and notes what happens in each iteration.

        A script may keep the iterator, and never ask for more after the last item. So a collective
        in the last iteration counts as inside the loop only if the loop then runs to its end.
        """
        self._loops += 1
        try:
            for self._iteration, item in enumerate(items):
                self._forwards = []
                yield item
                self._communicates_in_loop |= self._communicates_in_iteration
            if self._forwards and self._iteration + 1 == self.share.own < self._required_passes():
                self._iteration += 1
                self._run_padding_pass(self._forwards[:])
        finally:
            self._loops -= 1
            self._communicates_in_iteration = False

    # Events from hooks, adapters and the back end.

    def note_gradient(self) -> None:
        self.has_made_gradients = True
        if not self.is_in_backward:
            self._has_pass_outside_loop |= self._loops == 0

    @contextlib.contextmanager
    def in_wrapper(self) -> Iterator[None]:
        """Surrounds a data-parallel wrapper's own work, whose collectives all ranks make."""
        self.is_in_wrapper = True
        try:
            yield
        finally:
            self.is_in_wrapper = False

    def note_collective(self) -> None:
        """Called for each collective whose group has ranks with different samples."""
        if self.is_in_backward or is_in_autograd() or self.is_in_wrapper:
            return
        if self.depth > 0:
            self._communicates = True
        elif self._loops > 0:
            self._communicates_in_iteration = True
            if self.share.may_be_uneven and self._iteration + 1 < self.share.own:
                raise UsageError(_COLLECTIVE_IN_LOOP)

    def enter(self, module: torch.nn.Module, arguments: Any) -> bool:
        """Called before a forward pass through a watched module.

        Returns True if the pass follows an earlier microbatch's, so that some ranks may not make
        it.
        """
        self.depth += 1
        if self.depth > 1 or self.is_in_backward:
            return False
        is_later = self._backward_calls > self._first_seen.setdefault(module, self._backward_calls)
        is_later |= self._is_in_uneven_loop() and self._iteration > 0
        devices = (each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each))
        autocast = {each: torch.get_autocast_dtype(each) for each in devices}
        kept = arguments if self.share.own < self.share.most else None
        self._forwards.append(_Forward(module, kept, torch.is_grad_enabled(), autocast))
        return is_later

    def leave(self, output: Any, before_backward: Callable[[], None] | None = None) -> None:
        """Called after that forward pass. It hooks the outputs to see a backward pass begin."""
        self.depth -= 1
        if self.depth > 0 or self.is_in_backward:
            return
        forward = self._forwards[-1]

        def note(index: int) -> None:
            forward.used_outputs.add(index)
            self.note_gradient()
            if before_backward is not None:
                before_backward()
            if self.is_in_backward:
                return
            self._has_wrapped_gradients |= averages_gradients(forward.module)
            # A plain loss.backward() reduces every time, as it does without Regroup. The exception
            # is a loop in which ranks make different numbers of passes.
            if forward.module in self.deferred_reductions and not self._is_in_uneven_loop():
                self.deferred_reductions.pop(forward.module)()

        for index, tensor in enumerate(tensors_in(output)):
            if tensor.requires_grad:
                tensor.register_hook(lambda _, index=index: note(index))

    def defers_reduction(
        self, wrapper: torch.nn.Module, would_reduce: bool, must_reduce: bool
    ) -> bool:
        """Whether `wrapper` should leave its reduction out of the pass that is under way.

        `would_reduce` is False if the script has switched the reduction off. `must_reduce` says
        that the wrapper cannot leave one out. If the answer is True, the adapter adds an entry to
        `deferred_reductions`.
        """
        self._communicates |= must_reduce
        if not torch.is_grad_enabled() or self.is_in_backward:
            return False
        done = max(self._finished[wrapper], self._iteration if self._loops else 0)
        is_last = done + 1 >= self._required_passes() or must_reduce
        if is_last and not would_reduce:
            self._unreduced.add(wrapper)
        else:
            self._unreduced.discard(wrapper)
            self.deferred_reductions.pop(wrapper, None)
        return would_reduce and not is_last

    # Calls from Step and ReplicaOptimizer.

    def backward(self, loss: torch.Tensor, *, retain_graph: bool) -> float:
        """Implements `Step.backward`. Returns the factor by which it has scaled each microbatch."""
        forwards = self._forwards
        trained = {forward.module for forward in forwards if forward.with_gradient}
        if any(self._finished[each] >= self._own_passes() for each in trained):
            raise UsageError(
                f"step.backward() was called more often than this rank has microbatches, "
                f"{self._own_passes()}. If a microbatch has several losses, add them up. "
                f"{_HOW_TO_ACCUMULATE}"
            )
        if self._unreduced & trained:
            raise UsageError(
                "step.backward() decides when DDP reduces; take no_sync() or "
                f"require_backward_grad_sync away. {_HOW_TO_ACCUMULATE}"
            )
        is_wrapped = any(map(averages_gradients, trained))
        factor = (
            self.share.ranks / self.share.total if is_wrapped or not self._sums_gradients else 1
        )
        microbatches = self.share.own if self.is_one_batch else 1
        self._run_backward([loss * (factor * microbatches)], None, retain_graph)
        self._finished.update(trained)
        is_done = trained and all(self._finished[each] == self._own_passes() for each in trained)
        if is_done and self._own_passes() < self._required_passes():
            self._run_padding_pass(forwards)
        return factor

    def factor_of_plain_backward(self, is_exact: bool) -> float:
        """The ratio of the gradients from `loss.backward()` to the plain sum over the
        microbatches."""
        if self.is_weighted and not self._has_wrapped_gradients and not is_exact:
            return self.share.ranks / self.share.total
        is_joined = self.is_one_batch and self.share.most > 1
        if self._has_pass_outside_loop and (self.share.may_change or is_joined):
            raise UsageError(
                "ReplicaOptimizer cannot tell whether this loss is a mean or a sum over the rank's "
                f"microbatches, of which it may have several. {_HOW_TO_WEIGHT}"
            )
        return 1.0

    def before_vote(self) -> None:
        short = [count for count in self._finished.values() if count < self._own_passes()]
        if short:
            raise UsageError(
                f"this rank has {self._own_passes()} microbatches, but step.backward() was called "
                f"for {short[0]}. Call it once for each, in a loop over step.batches(loader)"
            )
        is_weighted = self.is_weighted or self.knows_total
        if self.share.may_change and self._has_wrapped_gradients and not is_weighted:
            raise UsageError(
                "the loss is not weighted, so the gradient would be wrong as soon as a fault or a "
                f"resume changes the ranks' shares of the batch. {_HOW_TO_WEIGHT}"
            )
        if self.share.may_be_uneven and self._communicates_in_loop:
            raise UsageError(_COLLECTIVE_IN_LOOP)

    def close(self) -> None:
        """Breaks the reference cycles between this object and its hooks on tensors."""
        self._forwards, self.deferred_reductions = [], {}

    def _own_passes(self) -> int:
        return 1 if self.is_one_batch else max(self.share.own, 1)

    def _required_passes(self) -> int:
        """If passes communicate, every rank must make as many as the rank with the largest
        share."""
        return (
            self.share.most if self._communicates and not self.is_one_batch else self._own_passes()
        )

    def _is_in_uneven_loop(self) -> bool:
        return self._loops > 0 and self.share.is_uneven

    def _run_backward(self, roots: list[Any], gradients: Any, retain_graph: bool) -> None:
        self.is_in_backward = True
        try:
            torch.autograd.backward(roots, gradients, retain_graph=retain_graph)
        finally:
            self.is_in_backward = False
        self._forwards, self.deferred_reductions = [], {}
        self._backward_calls += 1

    def _run_padding_pass(self, forwards: list[_Forward]) -> None:
        """Repeats the last pass, to match the collectives of the ranks that have one microbatch
        more.

        The repeat has a gradient of zero, and leaves generators and buffers as they were.
        """
        buffers = [each for forward in forwards for each in forward.module.buffers()]
        before = [each.clone() for each in buffers]
        roots = []
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            for forward in forwards:
                arguments, keywords = map_tensors(_detached, forward.arguments)
                with contextlib.ExitStack() as modes:
                    modes.enter_context(torch.set_grad_enabled(forward.with_gradient))
                    for device, dtype in forward.autocast.items():
                        modes.enter_context(torch.autocast(device, dtype))
                    outputs = tensors_in(forward.module(*arguments, **keywords))
                roots += [
                    each for index, each in enumerate(outputs) if index in forward.used_outputs
                ]
            self._run_backward(roots, [torch.zeros_like(each) for each in roots], False)
        for buffer, values in zip(buffers, before):
            buffer.data.copy_(values)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """A copy outside the old graph. It is no leaf, so that the module may write it in place."""
    return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor

"""The forward and backward passes of one attempt at a step, over this rank's microbatches."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from regroup import UsageError
from regroup.torch._tensors import tensors_in

T = TypeVar("T")

_WEIGH = (
    "Use `for batch in step.batches(loader): step.backward(loss)`, or multiply the mean loss of "
    "this rank's share by step.weight"
)
_COLLECTIVE_IN_LOOP = (
    "the script communicates inside its loop over the microbatches, of which ranks have different "
    "numbers after a fault. Add up what it needs, and communicate once after the loop"
)


@dataclass(frozen=True)
class Share:
    """How a step's microbatches fall to the data-parallel ranks."""

    own: int
    ranks: int
    total: int
    may_change: bool
    """Ranks may have other shares than those that the script was written for, now or later."""
    may_be_uneven: bool
    """Some ranks may make more passes than others, now or later."""

    @property
    def most(self) -> int:
        return -(-self.total // self.ranks)

    @property
    def is_uneven(self) -> bool:
        return self.total % self.ranks != 0


@dataclass
class _Call:
    """A forward pass through a module that may communicate."""

    module: torch.nn.Module
    arguments: Any
    with_gradient: bool
    autocast: dict[str, torch.dtype]
    used_outputs: set[int] = field(default_factory=set)


class Passes:
    """Weights each backward pass, lets DDP reduce only in the last, and keeps ranks in step."""

    def __init__(self, share: Share, *, sums_gradients: bool) -> None:
        """`sums_gradients` if a ReplicaOptimizer does, where DDP and FSDP average them."""
        self.share, self._sums_gradients = share, sums_gradients
        self.is_weighted = False  # The script has asked what to weight its loss by.
        self.knows_total = False  # Or for the global batch's size, to work that out itself.
        self.is_one_batch = False  # It has asked for its whole share at once.
        self.has_made_gradients = False
        self.is_in_backward = False
        self.depth = 0  # Of forward passes through such modules.
        self.is_in_wrapper = False  # In DDP's own work around a forward pass.
        self._loops = 0  # Over the microbatches, that are under way.
        self._turn = 0  # Of the innermost.
        self._backward_calls = 0
        self._has_pass_outside_loop = self._has_wrapped_gradients = False
        self._communicates = self._communicates_in_turn = self._communicates_in_loop = False
        self._calls: list[_Call] = []  # Since the last `backward`, or the start of this turn.
        self._finished: Counter[torch.nn.Module] = Counter()  # Passes through each module.
        self._first_seen: dict[torch.nn.Module, int] = {}
        self._deferred: dict[DistributedDataParallel, Callable[[], None]] = {}
        self._unreduced: set[DistributedDataParallel] = set()

    def loop(self, items: Iterable[T]) -> Iterator[T]:
        """A script may also keep the iterator, and never ask for more after the last item. What it
        does from then on is not part of the loop."""
        self._loops += 1
        try:
            for self._turn, item in enumerate(items):
                self._calls = []
                yield item
                self._communicates_in_loop |= self._communicates_in_turn
            if self._calls and self._turn + 1 == self.share.own < self._expected():
                self._turn += 1
                self._repeat(self._calls[:])
        finally:
            self._loops -= 1
            self._communicates_in_turn = False

    # What PyTorch tells it.

    def note_gradient(self) -> None:
        self.has_made_gradients = True
        if not self.is_in_backward:
            self._has_pass_outside_loop |= self._loops == 0

    def note_collective(self) -> None:
        """One that spans data-parallel ranks."""
        is_autograd = self.is_in_backward or torch._C._current_graph_task_id() >= 0
        if is_autograd or self.is_in_wrapper:
            return
        if self.depth > 0:
            self._communicates = True
        elif self._loops > 0:
            self._communicates_in_turn = True
            if self.share.may_be_uneven and self._turn + 1 < self.share.own:
                raise UsageError(_COLLECTIVE_IN_LOOP)

    def enter(self, module: torch.nn.Module, arguments: Any) -> None:
        self.depth += 1
        if self.depth > 1 or self.is_in_backward:
            return
        is_later = self._backward_calls > self._first_seen.setdefault(module, self._backward_calls)
        is_later |= self._is_in_uneven_loop() and self._turn > 0
        if is_later and isinstance(module, DistributedDataParallel):
            module.require_forward_param_sync = False  # Not all ranks make this pass.
        devices = (each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each))
        autocast = {each: torch.get_autocast_dtype(each) for each in devices}
        kept = arguments if self.share.own < self.share.most else None
        self._calls.append(_Call(module, kept, torch.is_grad_enabled(), autocast))

    def leave(self, output: Any, before_backward: Callable[[], None] | None = None) -> None:
        self.depth -= 1
        if self.depth > 0 or self.is_in_backward:
            return
        call = self._calls[-1]

        def note(index: int) -> None:
            call.used_outputs.add(index)
            self.note_gradient()
            if before_backward is not None:
                before_backward()
            if self.is_in_backward:
                return
            self._has_wrapped_gradients |= _averages(call.module)
            # In a plain backward pass the script decides when DDP reduces, while all ranks can.
            if call.module in self._deferred and not self._is_in_uneven_loop():
                self._deferred.pop(call.module)()

        for index, tensor in enumerate(tensors_in(output)):
            if tensor.requires_grad:
                tensor.register_hook(lambda _, index=index: note(index))

    def after_ddp_forward(
        self, ddp: DistributedDataParallel, output: Any, post_forward: Callable[..., Any]
    ) -> Any:
        """DDP decides here whether the backward pass will reduce, before the script has shown how
        it calls that. So any pass but the last is left unarmed until its backward pass begins."""
        is_live = torch.is_grad_enabled() and not self.is_in_backward
        self._communicates |= ddp.static_graph  # Its reducer cannot leave out a pass.
        done = max(self._finished[ddp], self._turn if self._loops else 0)
        is_last = done + 1 >= self._expected() or ddp.static_graph
        defers = is_live and ddp.require_backward_grad_sync and not is_last
        if is_live and is_last and not ddp.require_backward_grad_sync:
            self._unreduced.add(ddp)
        elif is_live:
            self._unreduced.discard(ddp)
            self._deferred.pop(ddp, None)
        if defers:
            used = list(tensors_in(output)) if ddp.find_unused_parameters else []
            self._deferred[ddp] = lambda: ddp.reducer.prepare_for_backward(used)
            with ddp.no_sync():
                output = post_forward(ddp, output)
            ddp.require_forward_param_sync = True
        else:
            output = post_forward(ddp, output)
        self.leave(output)
        return output

    # What the script asks of it.

    def backward(self, loss: torch.Tensor, *, retain_graph: bool) -> float:
        """Returns the factor on each microbatch's gradient."""
        calls = self._calls
        trained = {call.module for call in calls if call.with_gradient}
        if any(self._finished[each] >= self._own() for each in trained):
            raise UsageError(
                f"step.backward() was called more often than this rank has microbatches, "
                f"{self._own()}. Add up a microbatch's losses, and call it once"
            )
        if self._unreduced & trained:
            raise UsageError("step.backward() decides when DDP reduces; take no_sync() away")
        is_wrapped = any(_averages(each) for each in trained)
        factor = (
            self.share.ranks / self.share.total if is_wrapped or not self._sums_gradients else 1
        )
        microbatches = self.share.own if self.is_one_batch else 1
        self._run_backward([loss * (factor * microbatches)], None, retain_graph)
        self._finished.update(trained)
        is_done = trained and all(self._finished[each] == self._own() for each in trained)
        if is_done and self._own() < self._expected():
            self._repeat(calls)
        return factor

    def factor_of_plain_backward(self, is_exact: bool) -> float:
        """By which gradients that came from `loss.backward()` exceed the microbatches' sum."""
        if self.is_weighted and not self._has_wrapped_gradients and not is_exact:
            return self.share.ranks / self.share.total
        is_joined = self.is_one_batch and self.share.most > 1
        if self._has_pass_outside_loop and (self.share.may_change or is_joined):
            raise UsageError(
                "ReplicaOptimizer cannot tell whether this loss is a mean or a sum over the rank's "
                f"microbatches, of which it may have several. {_WEIGH}"
            )
        return 1.0

    def before_vote(self) -> None:
        short = [count for count in self._finished.values() if count < self._own()]
        if short:
            raise UsageError(
                f"this rank has {self._own()} microbatches, but step.backward() was called for "
                f"{short[0]}. Call it once for each, in a loop over step.batches(loader)"
            )
        is_weighted = self.is_weighted or self.knows_total
        if self.share.may_change and self._has_wrapped_gradients and not is_weighted:
            raise UsageError(
                "the loss is not weighted, so the gradient would be wrong as soon as a fault or a "
                f"resume changes the ranks' shares of the batch. {_WEIGH}"
            )
        if self.share.may_be_uneven and self._communicates_in_loop:
            raise UsageError(_COLLECTIVE_IN_LOOP)

    def close(self) -> None:
        """Hooks on tensors refer back to these."""
        self._calls, self._deferred = [], {}

    def _own(self) -> int:
        return 1 if self.is_one_batch else max(self.share.own, 1)

    def _expected(self) -> int:
        return self.share.most if self._communicates and not self.is_one_batch else self._own()

    def _is_in_uneven_loop(self) -> bool:
        return self._loops > 0 and self.share.is_uneven

    def _run_backward(self, roots: list[Any], gradients: Any, retain_graph: bool) -> None:
        self.is_in_backward = True
        try:
            torch.autograd.backward(roots, gradients, retain_graph=retain_graph)
        finally:
            self.is_in_backward = False
        self._calls, self._deferred = [], {}
        self._backward_calls += 1

    def _repeat(self, calls: list[_Call]) -> None:
        """Other ranks have one microbatch more, and need this one in its collectives. It repeats
        its last pass with no weight, and no effect on generators or buffers."""
        buffers = [each for call in calls for each in call.module.buffers()]
        before = [each.clone() for each in buffers]
        roots = []
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            for call in calls:
                arguments, keywords = tree_map_only(torch.Tensor, _cut_off, call.arguments)
                with contextlib.ExitStack() as modes:
                    modes.enter_context(torch.set_grad_enabled(call.with_gradient))
                    for device, dtype in call.autocast.items():
                        modes.enter_context(torch.autocast(device, dtype))
                    outputs = tensors_in(call.module(*arguments, **keywords))
                roots += [each for index, each in enumerate(outputs) if index in call.used_outputs]
            self._run_backward(roots, [torch.zeros_like(each) for each in roots], False)
        for buffer, values in zip(buffers, before):
            buffer.data.copy_(values)


def _averages(module: torch.nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel) or hasattr(module, "_get_fsdp_state")


def _cut_off(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor

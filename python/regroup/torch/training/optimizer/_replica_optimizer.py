"""An element-wise `torch.optim` optimizer, with its state sharded and each shard replicated.

The fixed-point sums, the reduction, the norm and the gather are those of the C++ optimizer, from
include/regroup/gradient_reducer.hpp. The update rule is PyTorch's, but see `_rule.FUSED_DEVICES`.
"""

from __future__ import annotations

import array
import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

import regroup
from regroup import UsageError, _core
from regroup.torch._compat import is_distributed, version
from regroup.torch._tensors import buffer
from regroup.torch.backend import _session
from regroup.torch.frameworks._megatron import TrainerBuffers
from regroup.torch.training._adapter import is_expert
from regroup.torch.training._gradients import CARRIED_GRADIENTS
from regroup.torch.training.optimizer._buckets import Buckets
from regroup.torch.training.optimizer._rule import Rule
from regroup.torch.training.optimizer._shards import GRANULE, Shards, WholeState
from regroup.torch.training.optimizer._unsharded import Unsharded
from regroup.torch.training.state._optimizer_state import parameters_of, settings_of

if TYPE_CHECKING:
    from regroup.torch.training._step import Step


@dataclass(frozen=True)
class StepResult:
    """The outcome of a step. It is the same on every rank."""

    loss: float
    """The mean over the global batch of what `accumulate` was given."""
    gradient_norm: float
    """Before clipping. Infinite if the step was skipped."""
    skipped: bool
    """A gradient was not finite or, in exact mode, too large. The step commits, and is a no-op."""


@dataclass
class _Attempt:
    """What the optimizer has been given in one attempt at a step."""

    step: Step | None = None
    losses: list[float] = field(default_factory=list)
    terms: int = 0  # How many times gradients have been added to the sums.
    with_gradient: set[int] = field(default_factory=set)  # Ids of parameters that have had one.
    overflowed: bool = False
    # Whether the script or `Step.backward` has handed gradients over microbatch by microbatch.
    was_accumulated: bool = False
    # These describe the last `Step.backward`, whose gradients still lie in the parameters: its
    # loss, the factor that its gradients carry, and their version counters.
    last_loss: float | None = None
    last_factor: float = 1.0
    last_versions: list[int] | None = None
    # These are set once the gradients are reduced.
    result: StepResult | None = None
    settings: object = None
    updates: list[Callable[[], None]] = field(default_factory=list)
    has_stepped: bool = False


class ReplicaOptimizer(Optimizer):
    """Runs `optimizer_class(..., **defaults)` on shards of float32 master weights.

    It reduces the gradients itself, so the model is not wrapped in DistributedDataParallel. Every
    holder of a shard computes the same update, and a resize reshards. With `exact`, gradients are
    summed as 64-bit fixed point, and weights are bit-identical for any number of ranks.

    `buffers` are a Megatron trainer's own, in any `BufferLayout`. The gradients are then the
    parameters' `main_grad`, and are reduced where they lie. The trainer's own reduction is stopped.

    Use it from the training thread.
    """

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: type[Optimizer],
        *,
        buffers: Any = None,
        max_norm: float | None = None,
        exact: bool = False,
        fraction_bits: int = 40,
        **defaults: Any,
    ) -> None:
        if max_norm is not None and not max_norm > 0:
            raise UsageError(f"max_norm must be positive, not {max_norm}")
        if not 0 <= fraction_bits <= 60:
            raise UsageError(f"fraction_bits must be from 0 to 60, not {fraction_bits}")
        self._rule = Rule(optimizer_class, defaults)
        super().__init__(params, self._rule.defaults)
        self._parameters = [each for each in parameters_of(self) if each.requires_grad]
        if len({each.device for each in self._parameters}) != 1:
            raise UsageError("the trained parameters must lie on one device")
        for each in self._parameters:
            if is_distributed(each) or not each.is_floating_point() or each.itemsize > 4:
                raise UsageError("parameters must be plain float32, bfloat16 or float16 tensors")
        self._buffers = None if buffers is None else TrainerBuffers(buffers)
        if self._buffers is not None:
            self._adopt(self._buffers)
        self._max_norm = max_norm
        self._exact = exact
        self._fraction_bits = fraction_bits
        self._unit = 2.0**-fraction_bits if exact else 1.0  # The value of a sum of 1.
        self._shards: list[Shards] = []
        self._unsharded: list[Unsharded] = []  # One item, once the optimizer is protected.
        self._attempt = _Attempt()
        self._has_dropped_gradients = False
        self._initial: WholeState | None = None  # Another optimizer's state, to go on from.

    def accumulate(self, step: Step, loss: torch.Tensor | float | None = None) -> None:
        """Takes the parameters' gradients, and clears them. `loss` is one microbatch's mean.

        `Step.backward` calls it. A script that calls `backward` itself does, after each microbatch.
        """
        attempt = self._begin(step)
        attempt.was_accumulated = True
        if loss is not None:
            attempt.last_loss = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
        self._take_gradients(step)

    def step(self, step: Step | None = None, *, loss_scale: float = 1.0) -> StepResult:
        """Reduces the gradients, and updates. Every rank calls it, once in a step.

        With no argument it is the step's commit point, like any optimizer's `step`. Given `step`,
        it leaves the update to `step.on_update`, with the hyperparameters as they are now.

        The gradient is the sum over all microbatches, divided by their number and by `loss_scale`.
        """
        if not 0 < loss_scale < math.inf:
            raise UsageError(f"loss_scale must be positive and finite, not {loss_scale}")
        if callable(step):
            raise UsageError("ReplicaOptimizer takes no closure; call it first")
        training = _session.training()
        current = step or (training and training.current_step)
        if not current or (step is None and self._buffers is not None):
            raise UsageError(
                "call step() in a body of Training.run(), and with buffers= give it the step"
            )
        attempt = self._attempt if self._attempt.step is current else self._begin(current)
        if attempt.has_stepped:
            raise UsageError(f"the optimizer has already stepped in step {current.number}")
        result = attempt.result or self._reduce(current, loss_scale)
        if attempt.settings != repr((settings_of(self), loss_scale)):
            raise UsageError(
                "this optimizer's gradients were reduced at the commit point, and its settings "
                "have changed since. Change them, and pass any loss_scale, before the first step()"
            )
        attempt.has_stepped = True
        if step is None:
            current.commit()
        for update in map(current._training._checks.unless_skipped, attempt.updates):
            update() if current.committed else current.on_update(update)
        attempt.updates = []
        return replace(result, skipped=True) if current.skipped else result

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops what `accumulate` has taken, unless it has been reduced."""
        super().zero_grad(set_to_none)
        self._has_dropped_gradients = False
        attempt = self._attempt
        if attempt.result is None and (attempt.terms or attempt.last_versions is not None):
            self._attempt = _Attempt(attempt.step)
            parts: list[Shards | Unsharded] = [*self._shards, *self._unsharded]
            for each in parts:
                each.clear()

    def state_dict(self) -> dict[str, Any]:
        raise UsageError("no rank holds this optimizer's state; the job's checkpoints save it")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise UsageError("no rank holds this optimizer's state; a job resumes from its checkpoints")

    def _adopt(self, buffers: TrainerBuffers) -> None:
        """Checks that every trained parameter lies in `buffers`, and takes over their reduction."""
        for number, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                if parameter.requires_grad:
                    names = group.get("param_names")
                    name = repr(names[index]) if names else f"{index} of group {number}"
                    buffers.check(name, parameter)
        buffers.take_over(self._note_term, self._finish_buckets, self._await_weights)

    def _buckets(self) -> list[Buckets]:
        return [each.buckets for each in self._shards if each.buckets is not None]

    def _note_term(self, parameter: torch.Tensor, is_last: bool) -> None:
        for each in self._buckets():
            each.note_term(parameter, is_last)

    def _finish_buckets(self) -> None:
        for each in self._buckets():
            each.finish()

    def _await_weights(self, parameters: Collection[torch.Tensor] | None) -> None:
        for each in self._shards:
            if each.gathers is not None:
                each.gathers.wait(parameters)

    def _is_expert(self, parameter: torch.Tensor) -> bool:
        return is_expert(parameter) or bool(self._buffers and self._buffers.is_expert(parameter))

    def _parts(
        self, job: regroup.Job, name: str, capacity: int, group: str
    ) -> Iterator[tuple[Shards, str]]:
        """Creates the state to protect: that of the dense parameters, and that of the experts.

        Each comes with the name of the group that it is sharded over.
        """
        self._shards, self._unsharded = [], []
        adopted, exact = self._buffers is not None, self._exact
        sharded = {id(each) for each in self._parameters}
        for expert, label, copies in ((False, name, group), (True, f"{name}/experts", "expert_dp")):
            parameters = [each for each in self._parameters if self._is_expert(each) == expert]
            if not parameters:
                continue
            shards = Shards(
                label, self, parameters, self._rule, exact=exact, adopted=adopted, capacity=capacity
            )
            shards.settings = (
                f"max_norm={self._max_norm}, unit={self._unit}, exact={exact}, adopted={adopted}"
            )
            shards.trainer = self._buffers
            if self._buffers is not None and not exact:
                shards.early = {id(p) for p in parameters if self._buffers.may_reduce_early(p)}
            if self._initial is not None:
                shards.start_from(self._initial)
            self._shards.append(shards)
            yield shards, copies
        self._initial = None
        self._unsharded = [
            Unsharded(job, job.group(group), self, sharded, self._rule, exact, adopted)
        ]

    def _whole_state(self) -> WholeState:
        """All ranks call it, in a section."""
        whole = WholeState()
        for each in self._shards:
            each.gather_into(whole)
        return whole

    def _terms_in_buffers(self) -> list[torch.Tensor]:
        """The trainer's gradient buffers, if they hold terms that must still be added to the sums.

        That is so only in exact mode. Otherwise those buffers are the sums themselves.
        """
        if self._buffers is None or not self._exact:
            return []
        return [each.main_grad for each in self._parameters]

    def _gradient_versions(self) -> list[int]:
        return [-1 if each.grad is None else version(each.grad) for each in parameters_of(self)]

    def _before_backward(self, step: Step) -> None:
        if self._attempt.step is step and self._attempt.last_versions is not None:
            self._take_gradients(step)

    def _after_backward(self, step: Step, loss: torch.Tensor, factor: float) -> None:
        """Notes a backward pass, but leaves its gradients in the parameters for now.

        `_reduce` can then detect a script that changes them, as `clip_grad_norm_` would.
        """
        if self._buffers is None and not self._has_gradients():
            return  # The loss was another model's.
        attempt = self._begin(step)
        if self._exact and (factor != 1 or step._passes.is_one_batch):
            raise UsageError(
                "exact mode needs each microbatch's gradient by itself: use step.batches(), and "
                "keep DDP and FSDP out of the loss"
            )
        attempt.was_accumulated, attempt.last_factor = True, factor
        microbatches = len(step.microbatches) if step._passes.is_one_batch else 1
        attempt.last_loss = float(loss.detach()) * microbatches
        attempt.last_versions = self._gradient_versions()

    def _before_vote(self, step: Step, *, in_body: bool) -> None:
        """Reduces the gradients at a commit point in the body, if no `step` call has done so.

        With several optimizers, the first one's `step` is the commit point. The script may step
        this optimizer afterwards, but nothing may communicate then.
        """
        for each in self._buckets():
            each.wait()
        attempt = self._attempt if self._attempt.step is step else _Attempt()
        if attempt.result is not None or not in_body:
            return
        has_gradients = step._passes.has_made_gradients and (attempt.terms or self._has_gradients())
        anywhere = bytearray([bool(has_gradients)])  # Some ranks may have had no microbatch.
        self._shards[0].job.world().all_reduce(anywhere, op=regroup.ReduceOp.max)
        if anywhere[0]:
            self._reduce(step, 1.0)

    def _after_step(self) -> None:
        attempt, self._attempt = self._attempt, _Attempt()
        if not attempt.has_stepped and (attempt.terms or attempt.last_versions is not None):
            self._has_dropped_gradients = True

    def _take_gradients(self, step: Step) -> None:
        """Adds the parameters' gradients to the sums as one term, and clears them."""
        attempt = self._attempt
        loss, factor = attempt.last_loss, attempt.last_factor
        attempt.last_loss, attempt.last_factor, attempt.last_versions = None, 1.0, None
        if loss is not None:
            attempt.losses.append(loss)
        if not self._has_gradients():
            return
        if self._has_dropped_gradients:
            raise UsageError(CARRIED_GRADIENTS)
        attempt.terms += 1
        if self._exact and attempt.terms > len(step.microbatches):
            raise UsageError("exact mode takes one set of gradients for each microbatch")
        # The loss scale is known only in `step`, so it is removed after the terms are rounded.
        fixed_point = _core.FixedPointFormat(
            self._shards[0].job.mesh, step._total, 1, self._fraction_bits, loss_scale=1.0
        )
        targets = [pair for each in self._shards for pair in zip(each.parameters, each.sums)]
        targets += [pair for each in self._unsharded for pair in each.sums()]
        for parameter, sums in targets:
            term = self._term_of(parameter)
            if term is None or parameter.numel() == 0:
                continue
            attempt.with_gradient.add(id(parameter))
            if self._exact:
                terms = buffer(term.float().contiguous().view(-1))
                attempt.overflowed |= not fixed_point.accumulate(terms, buffer(sums.view(-1)))
            else:
                self._note_term(parameter, is_last=False)
                sums.add_(term, alpha=1 / factor)
        super().zero_grad()
        for each in self._terms_in_buffers():
            each.zero_()

    def _reduce(self, step: Step, loss_scale: float) -> StepResult:
        """Does all of the step's communication, and leaves the updates in the attempt."""
        attempt = self._begin(step)
        if attempt.last_versions not in (None, self._gradient_versions()):
            raise UsageError(
                "the script has changed gradients that ReplicaOptimizer has yet to reduce, as "
                "clip_grad_norm_ would. Give the optimizer max_norm= instead"
            )
        is_one_sum = attempt.last_versions is None and self._has_gradients()
        if self._exact and len(step.microbatches) > 1 and is_one_sum:
            raise UsageError("exact mode needs accumulate() after each backward pass")
        if is_one_sum and not attempt.was_accumulated and self._buffers is None:
            attempt.last_factor = step._passes.factor_of_plain_backward(self._exact)
        self._take_gradients(step)

        masks = [self._has_gradient(each.group, each.parameters) for each in self._shards]
        with step._training._checks.checking_reduction(self._shards if self._exact else []):
            for shards in self._shards:
                shards.reduce()
        for each in self._unsharded:
            each.reduce(self._has_gradient(each.group, each.parameters()))
        job = self._shards[0].job
        # The tensor-parallel ranks of a stage all have the same loss, so only one counts it.
        losses = attempt.losses if job.mesh.coordinates(job.rank).tp == 0 else []
        scale = self._unit / step._total / loss_scale
        loss, norm, skipped, scale = _core.summarize_step(
            job.world(), *self._squares(), losses, step._total, scale, self._max_norm or 0.0
        )
        checks, can_replay = step._training._checks, self._buffers is None
        skipped = checks.after_reduction(
            step._core, loss, norm, is_scaled=loss_scale != 1, can_replay=can_replay
        )
        if not skipped:
            settings = copy.deepcopy(settings_of(self))
            for shards, mask in zip(self._shards, masks):
                attempt.updates.append(partial(shards.apply, shards.plan(mask, scale, settings)))
            attempt.updates += [partial(each.apply, scale, settings) for each in self._unsharded]
        attempt.settings = repr((settings_of(self), loss_scale))
        attempt.result = StepResult(loss, norm, skipped)
        return attempt.result

    def _has_gradient(self, group: regroup.Group, parameters: list[torch.Tensor]) -> list[bool]:
        """For each parameter, whether any rank of `group` has a gradient for it.

        A trainer's own buffers hold a gradient for every parameter that is not frozen.
        """
        if self._buffers is not None or not parameters:
            return [each.requires_grad for each in parameters]
        mask = bytearray(id(each) in self._attempt.with_gradient for each in parameters)
        group.all_reduce(mask, op=regroup.ReduceOp.max)
        return [bool(each) for each in mask]

    def _has_gradients(self) -> bool:
        if any(parameter.grad is not None for parameter in parameters_of(self)):
            return True
        return any(each.any() for each in self._terms_in_buffers())

    def _term_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The part of the parameter's gradient that is not yet in the sums."""
        term = None if parameter.grad is None else parameter.grad.detach().to_dense()
        if self._buffers is None or not self._exact:
            return term
        return parameter.main_grad if term is None else parameter.main_grad + term

    def _begin(self, step: Step) -> _Attempt:
        if not self._shards:
            raise UsageError(
                "give the ReplicaOptimizer to Training.protect() before the first run()"
            )
        if self._attempt.step is not step:
            self._attempt = _Attempt(step)
            for each in self._unsharded:
                each.clear()
        if self._attempt.result is not None:
            raise UsageError(
                f"the optimizer has already reduced its gradients in step {step.number}"
            )
        return self._attempt

    def _squares(self) -> tuple[list[float], list[tuple[int, regroup.Buffer]]]:
        """This rank's terms of the squared norm: one for each granule of the sums that it owns. On
        a device the core computes those of the shards, from the sums that are returned too.

        No shard cuts a granule, so the terms are the same for any number of ranks.
        """
        squares = [math.inf] if self._attempt.overflowed else []
        on_device: list[tuple[int, regroup.Buffer]] = []
        for shards in self._shards:
            if shards.parameters[0].is_cuda:
                on_device += shards.owned_in_place()
                continue
            for sums, _ in shards.owned():
                squares += _granule_squares(sums)
        for each in self._unsharded:
            for sums in each.owned():
                squares += _granule_squares(sums)
        return squares, on_device

    def _count_zeros(self) -> int:
        """The zeros in the whole model's gradient. All ranks call it after `step`, in its body."""
        owned = (each for shards in self._shards for each in shards.owned())
        zeros = array.array("q", [sum(count - int(sums.count_nonzero()) for sums, count in owned)])
        self._shards[0].job.world().all_reduce(zeros)
        return zeros[0]


def _granule_squares(sums: torch.Tensor) -> list[float]:
    """The sum of the squares in each granule. It overwrites `sums`.

    It adds in a fixed order, because the order in CUDA's `sum` depends on the number of rows.
    """
    rows = sums.square_().view(-1, GRANULE)
    while rows.shape[1] > 1:
        front, back = rows.chunk(2, 1)
        rows = front.add_(back)
    return rows[:, 0].tolist()

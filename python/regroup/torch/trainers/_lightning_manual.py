"""Lightning's loop for a module that does its own optimization, as a GAN does.

Such a `training_step` may step one optimizer, and then communicate for the next, so it has no one
commit point. It runs in a section instead, whose writes are undone after a fault. A section goes on
through the batches until some optimizer has stepped, and an empty step before it counts it.
"""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from regroup import UsageError
from regroup.torch._compat import stored_values
from regroup.torch.trainers._lightning_loop import FitLoop, OneBatch
from regroup.torch.trainers._loop import warn_on_rank_zero
from regroup.torch.training._step import Step
from regroup.torch.training.state._optimizer_state import parameters_of

_POLL_SECONDS = 0.5


class ManualFitLoop(FitLoop):
    _waits_since: float | None = None  # When this process began to wait for lost ranks.

    def train(self, step: Step) -> None:
        self.check_slots(step)
        self.phases = ["train_batches"]

    def train_batches(self) -> None:
        if self.job.world_size < self.slots:
            return self._await_lost_ranks()
        trainer, loop, self._waits_since = self._trainer, self._batches, None
        self.phases = ["validate", "end_epoch"]
        with _Updates(trainer.optimizers).watching() as updates:
            while True:
                number = loop.batch_progress.current.ready
                [[batch]], is_last = self.readers.read(
                    [self.job.rank], trainer.current_epoch, number, 1
                )
                is_last |= number + 1 >= trainer.num_training_batches
                try:
                    loop.advance(OneBatch(batch=batch, done=is_last))
                except StopIteration:  # A hook has asked to skip the rest of the epoch.
                    self.phases = ["end_epoch"]
                    return
                if is_last or not updates.is_accumulating():
                    return
                self.validate()
                if loop.done:
                    self.phases = ["end_epoch"]
                    return

    def before_agreement(self) -> None:
        """Notes which gradients the section leaves behind, as `Training` does after a step. If the
        script goes on to use them, it is then refused after a recovery too."""
        state = self.training._state
        state.gradient_kinds = self.training._guards.gradients.end_step(state.parameters.all)

    def _await_lost_ranks(self) -> None:
        """No rank can take over another's batch, since the weights may change in the middle of it.
        The job grows only after a step, so it makes empty ones with a pause between them."""
        job, now, limit = self.job, time.monotonic(), self.job.options.join_timeout.total_seconds()
        if self._waits_since is None:
            self._waits_since = now
            warn_on_rank_zero(
                f"manual optimization needs all {self.slots} ranks, so the job waits for "
                f"replacements, for {limit:g} s at most"
            )
        if now > self._waits_since + limit:
            job.request_stop(f"manual optimization needs {self.slots} ranks, and none has come")
        time.sleep(_POLL_SECONDS)


class _Updates:
    """Watches the optimizers through one section. It refuses an update that uses gradients from
    before the section, because a recovery does not restore those."""

    def __init__(self, optimizers: list[Optimizer]) -> None:
        self._optimizers, self._has_stepped = optimizers, False
        self._parameters = [each for one in optimizers for each in parameters_of(one)]
        # The ids of the parameters that may still have a gradient from before the section.
        self._leftover = {id(each) for each in self._parameters if each.grad is not None}

    @contextlib.contextmanager
    def watching(self) -> Iterator[_Updates]:
        with contextlib.ExitStack() as hooks:
            for optimizer in self._optimizers:
                hooks.enter_context(optimizer.register_step_post_hook(self._after_step))
            for each in self._parameters:
                if id(each) in self._leftover and each.requires_grad:
                    hook = functools.partial(self._before_gradient, each)
                    hook = torch.utils.hooks.unserializable_hook(hook)
                    hooks.enter_context(each.register_hook(hook))
            yield self

    def is_accumulating(self) -> bool:
        return not self._has_stepped and any(each.grad is not None for each in self._parameters)

    def _before_gradient(self, parameter: torch.Tensor, _: torch.Tensor) -> None:
        if id(parameter) in self._leftover and not _has_gradient(parameter):
            self._leftover.remove(id(parameter))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._has_stepped = True
        if any(id(e) in self._leftover and _has_gradient(e) for e in parameters_of(optimizer)):
            raise UsageError(
                "an optimizer steps with gradients from before an earlier batch's step(), or from "
                "an earlier epoch, and a fault would lose those. Call zero_grad() between any two "
                "of its steps. To accumulate, step all optimizers in the same batches, and also "
                "when self.trainer.is_last_batch"
            )


def _has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and bool(stored_values(parameter.grad).any())

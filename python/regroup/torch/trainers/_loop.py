"""What the adapters share: a framework's training loop, as a plan of steps and sections.

A step is one optimizer step, with all of its accumulation. What the framework does between two
steps is a list of named phases, and each phase that has work to do runs as a section.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from regroup import Next, StoreOp, UsageError
from regroup.torch import _codec
from regroup.torch.backend import _session
from regroup.torch.backend._session import Stage
from regroup.torch.trainers._attributes import is_plain, plain
from regroup.torch.training._step import Step
from regroup.torch.training._training import Training

_MOST_RESULT_BYTES = 64 << 10

_has_warned = False
_calls = 0  # How many of the script's calls `as_section` has run or skipped.


class Loop:
    """A `Plan`. A subclass adds `train`, a method for each phase, and the framework's state."""

    def __init__(self, phases: list[str]) -> None:
        self.job, self.training = _session.job(), protected_training()
        self.phases = phases
        """Those that must come before the next step."""
        self.is_over = self.is_running = False
        self._deferred: list[Callable[[], object]] = []
        self._restarts = (0, 0)  # The job's generation, and the replays of steps.
        self.training._state.add_shared("loop", self._get, self._put)

    def run(self) -> None:
        self.is_running = True
        try:
            self.training.follow(self)
        finally:
            self.is_running = False

    def once(self, body: Callable[[], object]) -> None:
        """Runs work that comes after the loop as one more section."""

        def attempt() -> None:
            self._begin_body()
            body()

        self.is_running = True
        try:
            self.training.once(attempt)
        finally:
            self.is_running = False
        self.run_deferred()

    # For subclasses to define.

    def train(self, step: Step) -> None:
        """Makes one optimizer step, and sets `phases`."""
        raise NotImplementedError

    def is_due(self, phase: str) -> bool:
        """Whether the phase needs a section. It is asked once, in an update, and may do work that
        needs none."""
        raise NotImplementedError

    def get_shared(self) -> dict[str, Any]:
        """The framework's state that is the same on all ranks. After a section, it is rank 0's."""
        raise NotImplementedError

    def put_shared(self, saved: dict[str, Any]) -> None:
        raise NotImplementedError

    def before_body(self) -> None:
        """Runs first in each attempt at a step or a section."""

    def before_agreement(self) -> None:
        """Runs on every rank at the end of a section's body."""

    def after_recovery(self) -> None:
        """Runs on every rank before its first attempt in a new generation, and before a replay."""

    # For subclasses to call.

    def after_vote(self, effect: Callable[[], object]) -> None:
        """Puts off an effect that a redo must not repeat, such as a line in a log."""
        if _session.current().stage in (Stage.compute, Stage.section) and self.is_running:
            self._deferred.append(effect)
        else:
            effect()

    def run_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for effect in deferred:
            effect()

    # The plan.

    def next(self) -> Next.Kind:
        if self.is_over:
            return Next.Kind.end
        return Next.Kind.section if self.phases else Next.Kind.step

    def step(self, step: Step) -> None:
        self._begin_body()
        self.train(step)
        step.commit()
        self._update()

    def section(self) -> Callable[[], None]:
        self._begin_body()
        getattr(self, self.phases.pop(0))()
        self.before_agreement()
        agreed = self.job.world().broadcast_bytes(_codec.encode(self.get_shared()), 0)
        self.put_shared(_codec.decode(agreed))
        return self._update

    def _begin_body(self) -> None:
        self._deferred = []
        # No hook would do: a late worker may have had its recovery before it made this loop.
        if self._restarts != (restarts := (self.job.generation, self.training._checks.replays)):
            self._restarts = restarts
            self.after_recovery()
        self.before_body()

    def _update(self) -> None:
        self.run_deferred()
        while self.phases and not self.is_due(self.phases[0]):
            del self.phases[0]

    def _get(self) -> list[Any]:
        return [self.phases, self.is_over, self.get_shared()]

    def _put(self, saved: list[Any]) -> None:
        self.phases, self.is_over, shared = saved
        self.put_shared(shared)


def protected_training() -> Training:
    """The process's Training. Once that exists, a fault in a start-up collective is survived."""
    return _session.training() or Training(_session.job().options.world_size)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Surrounds a framework's whole call. Until its loop begins, collectives are recorded for
    workers that start late, even if an earlier loop has already run."""
    if not _session.has_joined() or (session := _session.current()).stage != Stage.between_calls:
        yield
        return
    session.stage = Stage.start_up
    try:
        yield
    finally:
        session.stage = Stage.between_calls


def is_late() -> bool:
    """Whether this worker will get its state from ranks that have already trained."""
    if not _session.has_joined():
        return False
    job, training = _session.job(), _session.training()
    return job.catching_up if training and training._state.is_declared else job.step > 0


def as_section(name: str, call: Callable[[], Any]) -> Any:
    """Runs a call of the script's, such as `evaluate()`, so that it survives a fault. A worker that
    starts late skips it, and gets its result from the job."""
    global _calls
    if _has_warned or not _session.has_joined() or (session := _session.current()).is_in_call:
        return call()
    _calls += 1
    job, key = session.job, f"results/{_calls}"
    results: list[Any] = []

    def body() -> None:
        results[:] = [call()]
        if job.rank == 0 and results[0] is not None and is_plain(results[0]):
            data = _codec.encode(plain(results[0]))
            if len(data) <= _MOST_RESULT_BYTES:
                job.store(StoreOp.set, key, data)

    if session.once(body):
        return results[0]
    if (data := job.store(StoreOp.get, key)) is not None:
        return _codec.decode(data)
    if name.startswith(("save", "push")):
        return None
    raise UsageError(
        f"this worker has started after the job's call of {name}(), whose result is not kept"
    )


def warn_unprotected(reason: str) -> None:
    """Also drops a Training that has never run, whose guards would refuse the stock loop."""
    global _has_warned
    if (training := _session.training()) is not None and not training._state.is_declared:
        _session.current().training = None
    if not _has_warned and os.environ.get("RANK", "0") == "0":
        message = "this training is NOT protected, and a fault will end it: %s"
        logging.getLogger("regroup").warning(message, reason)
    _has_warned = True


def warn_at_first_unprotected_step() -> None:
    def check(*_: object) -> None:
        if _session.training() is None and not _has_warned:
            warn_unprotected(
                "its loop is not that of Hugging Face, Lightning or Megatron-LM. See the manual's page "
                "on PyTorch for a loop of your own"
            )

    register_optimizer_step_pre_hook(check)


def require_hooks(
    framework: str, version: str, known: str, hooks: dict[Any, dict[str, str]]
) -> None:
    """Refuses a framework unless each owner in `hooks` has the named functions, with at least the
    parameters that are listed for them."""
    for owner, functions in hooks.items():
        for name, parameters in functions.items():
            function = getattr(owner, name, None)
            if not callable(function) or not (
                set(re.findall(r"\w+", parameters)) <= set(inspect.signature(function).parameters)
            ):
                raise UsageError(
                    f"Regroup cannot protect {framework} {version}, which has no "
                    f"{owner.__name__}.{name}({parameters}). It knows {framework} {known}"
                )

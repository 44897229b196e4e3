"""Watches what a script does with PyTorch, and refuses what a fault would turn into wrong results.

Each refusal comes at the first step that shows the mistake, and says what to write instead. A
method whose first argument is `original` runs in place of a function of PyTorch's: see
`install_guards`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import regroup
from regroup import UsageError
from regroup.torch import _compat
from regroup.torch._compat import Handler, is_distributed, local, version
from regroup.torch._tensors import on_stream
from regroup.torch.backend import _session
from regroup.torch.backend._session import Stage
from regroup.torch.training import _patches
from regroup.torch.training._adapter import averages_gradients
from regroup.torch.training._gradients import GradientWatch
from regroup.torch.training._passes import Passes
from regroup.torch.training._unprotected_models import UnprotectedModelWatch
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer
from regroup.torch.training.state._optimizer_state import parameters_of

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

IN_BODY = (Stage.section, Stage.compute, Stage.update)
_IN_STEP = (Stage.compute, Stage.update)

_LATE_COMMUNICATION = (
    "the script communicates after the commit point, optimizer.step(), where a fault could leave "
    "the step half done. Move that before it, as for an all_reduce of the loss. Models that each "
    "need a backward pass through DDP can make both first, or take turns by step.number. Evaluate "
    "with training.once() between two runs"
)
_STALE_SAVE = (
    "the script reads a state_dict() between two runs. A worker that starts late repeats that with "
    "other weights, and would overwrite the file. Put the saving in training.once()"
)
_COLLECTIVE_BETWEEN_CALLS = (
    "the script communicates between two calls of run() or once(). A worker that starts late "
    "repeats that, and nobody would answer. Put it in training.once()"
)


class Guards:
    """The checks of one Training. It also makes a protected optimizer's `step` the commit point.

    It belongs to the training thread. Autograd's threads call it too, while that thread waits in a
    backward pass. Its patches run on any thread that calls the patched function.
    """

    def __init__(self, training: Training) -> None:
        self._training, self._session, self._state = training, training._session, training._state
        self.gradients = GradientWatch(self._note_gradient, training._checks)
        self._unprotected_models = UnprotectedModelWatch(self._state)
        self._watched: set[int] = set()  # The ids of the protected objects that have hooks.
        self._versions: list[int] = []  # Each parameter's version when the step began.
        self._stepping: list[Optimizer] = []  # The protected optimizers whose step() is running.
        self._deferred: list[_DeferredUpdate] = []
        self._running: _DeferredUpdate | None = None
        self._is_saving = self._is_fetching = False
        self._being_copied: list[type] = []  # The types of protected modules in a deep copy.
        self._has_read_state = False  # The script has read a state_dict() since its last run.
        self._next_refusal = ""
        self.allows_late_communication = False
        """An adapter sets this if the job survives a fault in an update, by a roll-back."""

    # Calls and steps.

    def refuse_next(self, message: str) -> None:
        """Raises UsageError at the start of the next step or section. Raising it in an update would
        leave this rank's state half written."""
        self._next_refusal = self._next_refusal or message

    def begin_run(self) -> None:
        if self._has_read_state:
            self._has_read_state = False
            self.refuse_next(_STALE_SAVE)

    def begin_body(self) -> None:
        """Raises a refusal that was put off. By now the job has adopted what the script wrote
        between calls, so the checkpoint that follows the refusal includes those writes."""
        message, self._next_refusal = self._next_refusal, ""
        if message:
            raise UsageError(message)

    def watch_targets(self) -> None:
        """Adds hooks to the objects that have been protected since the last call."""
        self._unprotected_models.rescan()
        for target in self._state.targets:
            if id(each := target.object) in self._watched:
                continue
            self._watched.add(id(each))
            if isinstance(each, Optimizer):
                self.gradients.add(each)
                # This runs after the script's own hooks.
                each.register_step_pre_hook(self._before_step)
                each.register_step_post_hook(self._after_step)
            elif isinstance(each, torch.nn.Module):
                # SyncBatchNorm communicates in a pass. Adapters watch the models that they wrap.
                communicates = torch.nn.SyncBatchNorm in map(type, each.modules())
                if communicates and not any(map(averages_gradients, each.modules())):
                    watch_passes(each)

    def begin_step(self) -> None:
        self.refuse_next(self._unprotected_models.before_step())
        self.begin_body()
        self._versions = [version(each) for each in self._state.parameters.all]
        self._stepping, self._deferred, self._being_copied = [], [], []
        self.gradients.begin_step()

    def before_vote(self) -> None:
        parameters = self._state.parameters
        versions = [version(each) for each in parameters.all]
        if versions != self._versions:
            written = next(
                i for i, pair in enumerate(zip(versions, self._versions)) if pair[0] != pair[1]
            )
            raise UsageError(
                f"the script has written '{parameters.names[written]}' before the commit point, "
                "where a fault could not undo it. Write it after optimizer.step() or "
                "step.commit(). In place of an Embedding's max_norm, call torch.embedding_renorm_ "
                "there"
            )
        self.gradients.before_vote()
        for deferred in self._deferred:
            deferred.close()

    @property
    def has_deferred_updates(self) -> bool:
        return bool(self._deferred)

    def end_step(self) -> None:
        self.refuse_next(self._unprotected_models.after_step())

    # Optimizers.

    def before_any_step(self, optimizer: Optimizer) -> None:
        """Refuses the step of an optimizer that trains the model, unless it is protected and in a
        body."""
        stage, state = self._session.stage, self._state
        if hasattr(optimizer, "_regroup_trial") or (stage in IN_BODY and state.has(optimizer)):
            return
        if self._stepping and (not optimizer.state or optimizer.state is self._stepping[-1].state):
            return  # A protected optimizer is delegating to this one.
        if not self._is_of_model(parameters_of(optimizer)):
            return self._unprotected_models.note_optimizer(parameters_of(optimizer))
        if stage in IN_BODY:
            raise UsageError(
                f"an optimizer, {type(optimizer).__name__}, trains the model and is not protected, "
                "so a replacement's would start again. Give it to training.protect()"
            )
        raise UsageError(
            "the optimizer steps outside training.run(), where no fault can be survived. Put the "
            "loop's body in a function `train(step)`, and call training.run(steps, train)"
        )

    def _is_of_model(self, parameters: list[torch.Tensor]) -> bool:
        """Whether any of `parameters` is protected, or belongs to a data-parallel model."""
        if any(each in self._state.parameters or is_distributed(each) for each in parameters):
            return True
        if self._stepping and isinstance(self._stepping[-1], ReplicaOptimizer):
            return False
        models = _patches.made_outside_bodies(torch.nn.Module)  # Only wrappers are tracked.
        models += [] if self._state.is_declared else self._state.of_type(torch.nn.Module)
        ids = {id(each) for each in parameters}
        is_leaf = any(each.requires_grad for each in parameters)
        return is_leaf and any(id(each) in ids for model in models for each in model.parameters())

    def _before_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
        """Makes a protected optimizer's `step` the commit point. With a closure, which still
        computes, the commit point comes after the closure. A ReplicaOptimizer commits by itself."""
        step = self._training.current_step
        if self._session.stage not in _IN_STEP or optimizer in self._stepping:
            return None
        self._stepping.append(optimizer)
        if self._running is not None:
            self._running.check(optimizer)

        def commit() -> None:
            self.gradients.before_update(optimizer)
            if step is not None and not isinstance(optimizer, ReplicaOptimizer):
                step.commit()
            self._training._checks.hide_gradients(optimizer)
            self._state.before_update_of(optimizer)

        closure = keywords.get("closure") or next(iter(arguments[1:]), None)
        if not callable(closure) or isinstance(optimizer, ReplicaOptimizer):
            return commit()

        def closure_then_commit() -> Any:
            loss = closure()
            commit()
            return loss

        if keywords.get("closure"):
            return arguments, {**keywords, "closure": closure_then_commit}
        return (arguments[0], closure_then_commit, *arguments[2:]), keywords

    def _after_step(self, *_: object) -> None:
        self._stepping.clear()
        with on_stream(self._state.stream):  # It waits, if the script has stepped on another.
            self._training._checks.show_gradients()

    def step_scaler(
        self, original: Handler, scaler: Any, optimizer: Optimizer, *rest: Any, **keys: Any
    ) -> Any:
        step, is_ours = self._training.current_step, self._state.has(optimizer)
        if is_ours and scaler.is_enabled() and self._session.stage in IN_BODY:
            if isinstance(optimizer, ReplicaOptimizer):
                raise UsageError(
                    "ReplicaOptimizer takes no GradScaler; give its step() a loss_scale"
                )
            if not self._state.has(scaler):
                raise UsageError(
                    "the GradScaler is not protected, so a replacement's would start again. Give "
                    "it to training.protect()"
                )
        result = original(scaler, optimizer, *rest, **keys)
        if is_ours and self._session.stage in _IN_STEP:
            # If a gradient has overflowed, the scaler has skipped optimizer.step(). This call is
            # still the commit point.
            self.gradients.before_update(optimizer)
            if step is not None:
                step.commit()
        return result

    def defer(self, update: Callable[[], object]) -> Callable[[], None]:
        """Wraps a function given to `on_update`, so that it runs with the checks of an update."""
        plain = [e for e in self._state.of_type(Optimizer) if not isinstance(e, ReplicaOptimizer)]
        deferred = _DeferredUpdate(update, plain if self._session.stage is Stage.compute else [])
        self._deferred.append(deferred)

        def run() -> None:
            self._running = deferred
            try:
                with self._session.at(Stage.update), self._session.stopping_if_refused():
                    update()
            finally:
                self._running = None

        return run

    # Passes and collectives.

    def _note_gradient(self) -> None:
        if (passes := current_passes()) is not None:
            passes.note_gradient()

    def note_collective(self, group: regroup.Group) -> None:
        """Refuses a collective that comes where a fault or a replacement would leave it
        unmatched."""
        stage = self._session.stage
        is_allowed = self.allows_late_communication and self._training.current_step is not None
        if stage is Stage.update and not is_allowed:
            raise self._session.refuse(_LATE_COMMUNICATION)
        if stage is Stage.between_calls:
            self.refuse_next(_COLLECTIVE_BETWEEN_CALLS)
            if self._training.job.catching_up:
                raise self._session.refuse(_COLLECTIVE_BETWEEN_CALLS)
        if (passes := current_passes()) is not None and self._training._data_ranks.differ_in(group):
            passes.note_collective()

    # Saving and copying.

    def read_state(self, original: Handler, owner: Any, *rest: Any, **keys: Any) -> Any:
        self._note_read(owner)
        return original(owner, *rest, **keys)

    def pickle_module(self, original: Handler, module: torch.nn.Module) -> Any:
        if self._is_saving:
            self._note_read(module)
        elif id(module) in self._state.modules:
            self._being_copied.append(type(module))
        return original(module)

    def unpickle_module(self, original: Handler, module: torch.nn.Module, state: Any) -> None:
        """Notices a deep copy of a protected module. `deepcopy` calls `__getstate__` on the module,
        copies its children, and then calls `__setstate__` on the copy, which comes here."""
        original(module, state)
        if self._being_copied[-1:] == [type(module)]:
            self._being_copied.pop()
            self._unprotected_models.note_snapshot(module)

    def save(self, original: Handler, *arguments: Any, **keywords: Any) -> Any:
        self._is_saving = True
        try:
            with self._training._section_writes.reading():
                return original(*arguments, **keywords)
        finally:
            self._is_saving = False

    def _note_read(self, owner: object) -> None:
        if self._session.stage is not Stage.between_calls:
            return
        if id(owner) in self._state.modules or self._state.has(owner):
            # Reading the state after the last run is fine. So this is a mistake only if another run
            # follows, or if this worker already has a later step's weights.
            self._has_read_state = True
            if self._training._is_skipping_run:
                raise UsageError(_STALE_SAVE)

    # Data.

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Surrounds reads from iterators that Regroup itself puts back after a fault."""
        self._is_fetching = True
        try:
            yield
        finally:
            self._is_fetching = False

    def begin_iteration(self, original: Handler, iterator: Any, *rest: Any, **keys: Any) -> None:
        original(iterator, *rest, **keys)
        iterator._regroup_attempt = self._training._attempts

    def next_batch(self, original: Handler, iterator: Any) -> Any:
        is_older = getattr(iterator, "_regroup_attempt", None) != self._training._attempts
        if self._session.stage in _IN_STEP and is_older and not self._is_fetching:
            raise UsageError(
                "the step takes a batch from an iterator that outlives it, so a fault would skip "
                "or repeat samples. Use `for batch in step.batches(loader)`"
            )
        return original(iterator)


class _DeferredUpdate:
    """A function given to `on_update`, which runs later than its line in the body.

    If the function steps an optimizer, then a `zero_grad()` or a scheduler's step further down the
    body would come first, and change the result. This class detects that.
    """

    def __init__(self, update: Callable[[], object], optimizers: list[Optimizer]) -> None:
        self._update = update
        self._before = [(each, _rates(each), _gradient_versions(each)) for each in optimizers]
        self._too_early: dict[int, str] = {}

    def close(self) -> None:
        """Notes, at the commit point, what has changed since `on_update` was called."""
        for optimizer, rates, versions in self._before:
            if (
                versions
                and _gradient_versions(optimizer) != versions
                and not _has_gradient(optimizer)
            ):
                self._too_early[id(optimizer)] = "its gradients are cleared"
            elif _rates(optimizer) != rates:
                self._too_early[id(optimizer)] = "its scheduler steps"
            if self._update == optimizer.step:
                self.check(optimizer)
        self._before = []

    def check(self, optimizer: Optimizer) -> None:
        """Called when the function steps `optimizer`."""
        if id(optimizer) in self._too_early:
            raise UsageError(
                f"on_update() puts off the optimizer's step until the end of the body, and "
                f"{self._too_early[id(optimizer)]} before then. Call optimizer.step() itself, in "
                "its usual place"
            )


def _rates(optimizer: Optimizer) -> list[object]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [version(each) if isinstance(each, torch.Tensor) else each for each in rates]


def _gradient_versions(optimizer: Optimizer) -> list[int]:
    """The list changes when the gradients are cleared. It is empty if there are no gradients."""
    gradients = (each.grad for each in parameters_of(optimizer))
    return [version(each) for each in gradients if each is not None]


def _has_gradient(optimizer: Optimizer) -> bool:
    gradients = (each.grad for each in parameters_of(optimizer))
    return any(each is not None and (each.is_sparse or local(each).any()) for each in gradients)


# The hooks below are plain functions, so that a module which has them can still be copied.


def current_passes() -> Passes | None:
    """The passes of the step that is running, until its commit point."""
    training = _session.training()
    step = training and training.current_step
    return step._passes if step and _session.current().stage is Stage.compute else None


def watch_passes(module: torch.nn.Module) -> None:
    """Reports each pass through `module`, which may communicate, to the step's `Passes`."""
    module.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True)
    module.register_forward_hook(_leave)


@_compat.never_compiled
def _enter(module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
    if (passes := current_passes()) is not None:
        passes.enter(module, (arguments, keywords))


@_compat.never_compiled
def _leave(module: torch.nn.Module, _: Any, output: Any) -> None:
    if (training := _session.training()) and (passes := current_passes()):
        # A sharded parameter gets its gradient by assignment, so its own hooks never run.
        watch, known = training._guards.gradients, training._state.parameters.all
        passes.leave(output, lambda: watch.before_backward(filter(is_distributed, known)))


def _handler(method: Callable[..., Any]) -> Handler:
    """Calls that method of the Training's guards or, with no Training, the original function."""

    def handle(original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        if (training := _session.training()) is None:
            return original(*arguments, **keywords)
        return method(training._guards, original, *arguments, **keywords)

    return handle


def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    if (training := _session.training()) is not None:
        training._guards.before_any_step(optimizer)


def install_guards() -> None:
    """Patches PyTorch's classes. Hooks on single objects would miss the objects that a script has
    not protected, and would travel with its copies and pickles."""
    register_optimizer_step_pre_hook(_before_any_step)
    _compat.intercept_save(_handler(Guards.save))
    for owner, name, method in (
        (torch.amp.GradScaler, "step", Guards.step_scaler),
        (torch.nn.Module, "state_dict", Guards.read_state),
        (torch.nn.Module, "__getstate__", Guards.pickle_module),
        (torch.nn.Module, "__setstate__", Guards.unpickle_module),
        (Optimizer, "state_dict", Guards.read_state),
        (_compat.LoaderIterator, "__init__", Guards.begin_iteration),
        (_compat.LoaderIterator, "__next__", Guards.next_batch),
    ):
        _compat.intercept(owner, name, _handler(method))

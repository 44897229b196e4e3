"""Follows what a script does with PyTorch, and refuses what a fault would make wrong.

Each refusal comes at the first step that shows the mistake, and says what to write instead. Methods
whose first argument is `original` stand in for a function of PyTorch's: see `_patches`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import regroup
from regroup import UsageError
from regroup.torch._tensors import is_distributed, local, version
from regroup.torch.backend import _session
from regroup.torch.backend._session import Stage
from regroup.torch.frameworks import _wrappers
from regroup.torch.training import _patches
from regroup.torch.training._gradients import GradientWatch
from regroup.torch.training._passes import Passes
from regroup.torch.training._unprotected_models import Followers
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer
from regroup.torch.training.state._optimizer_state import parameters_of

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

_IN_BODY = (Stage.section, Stage.compute, Stage.update)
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
_UNANSWERED = (
    "the script communicates between two calls of run() or once(). A worker that starts late "
    "repeats that, and nobody would answer. Put it in training.once()"
)


class Guards:
    def __init__(self, training: Training) -> None:
        self._training, self._session, self._state = training, training._session, training._state
        self.gradients = GradientWatch(self._note_gradient)
        self._followers = Followers(self._state)
        self._watched: set[int] = set()
        self._checked_wrappers: set[int] = set()
        self._versions: list[int] = []
        self._stepping: list[Optimizer] = []
        self._deferred: list[_Deferred] = []
        self._running: _Deferred | None = None
        self._is_saving = self.is_fetching = False
        self._being_copied: list[type] = []
        self._has_read_state = False
        self._next_refusal = ""

    @property
    def _passes(self) -> Passes | None:
        step = self._training.current_step
        return step._passes if step and self._session.stage is Stage.compute else None

    # Calls and steps.

    def refuse_next(self, message: str) -> None:
        """In the next step or section. An error in an update would tear this rank's state."""
        self._next_refusal = self._next_refusal or message

    def begin_run(self) -> None:
        if self._has_read_state:
            self._has_read_state = False
            self.refuse_next(_STALE_SAVE)

    def begin_body(self) -> None:
        """Only here has the job adopted what the script wrote between calls, and can save it."""
        message, self._next_refusal = self._next_refusal, ""
        if message:
            raise UsageError(message)

    def watch_targets(self) -> None:
        self._followers.rescan()
        for target in self._state.targets:
            if id(each := target.object) in self._watched:
                continue
            self._watched.add(id(each))
            if isinstance(each, Optimizer):
                self.gradients.add(each)
                each.register_step_pre_hook(self._before_step)  # After the script's own hooks.
                each.register_step_post_hook(lambda *_: self._stepping.clear())
            elif isinstance(each, torch.nn.Module):
                for module in _communicating_roots(each):
                    module.register_forward_pre_hook(_enter, prepend=True, with_kwargs=True)
                    module.register_forward_hook(_leave)

    def begin_step(self) -> None:
        self.refuse_next(self._followers.before_step())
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

    def end_step(self) -> None:
        self.refuse_next(self._followers.after_step())

    # Optimizers.

    def before_any_step(self, optimizer: Optimizer) -> None:
        stage, state = self._session.stage, self._state
        if hasattr(optimizer, "_is_trial") or (stage in _IN_BODY and state.has(optimizer)):
            return
        if self._stepping and (not optimizer.state or optimizer.state is self._stepping[-1].state):
            return  # A protected optimizer has it do the work.
        if not self._is_of_model(parameters_of(optimizer)):
            return self._followers.note_optimizer(parameters_of(optimizer))
        if stage in _IN_BODY:
            raise UsageError(
                f"an optimizer, {type(optimizer).__name__}, trains the model and is not protected, "
                "so a replacement's would start again. Give it to training.protect()"
            )
        raise UsageError(
            "the optimizer steps outside training.run(), where no fault can be survived. Put the "
            "loop's body in a function `train(step)`, and call training.run(steps, train)"
        )

    def _is_of_model(self, parameters: list[torch.Tensor]) -> bool:
        if any(each in self._state.parameters or is_distributed(each) for each in parameters):
            return True
        if self._stepping and isinstance(self._stepping[-1], ReplicaOptimizer):
            return False
        wrappers = _patches.alive(DistributedDataParallel)
        models = [each for each in wrappers if not _patches.origin(each).in_body]
        models += [] if self._state.is_declared else self._state.of_type(torch.nn.Module)
        ids = {id(each) for each in parameters}
        is_leaf = any(each.requires_grad for each in parameters)
        return is_leaf and any(id(each) in ids for model in models for each in model.parameters())

    def _before_step(self, optimizer: Optimizer, arguments: Any, keywords: Any) -> Any:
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

    def step_scaler(
        self,
        original: Callable[..., Any],
        scaler: Any,
        optimizer: Optimizer,
        *rest: Any,
        **keys: Any,
    ) -> Any:
        step, is_ours = self._training.current_step, self._state.has(optimizer)
        if is_ours and scaler.is_enabled() and self._session.stage in _IN_BODY:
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
            # It has left the optimizer out if a gradient overflowed. The rest is an update as ever.
            self.gradients.before_update(optimizer)
            if step is not None:
                step.commit()
        return result

    def defer(self, update: Callable[[], object]) -> Callable[[], None]:
        plain = [e for e in self._state.of_type(Optimizer) if not isinstance(e, ReplicaOptimizer)]
        deferred = _Deferred(update, plain if self._session.stage is Stage.compute else [])
        self._deferred.append(deferred)

        def run() -> None:
            self._running = deferred
            try:
                with self._session.at(Stage.update), self._session.stopping_if_refused():
                    update()
            finally:
                self._running = None

        return run

    # Passes.

    def _note_gradient(self) -> None:
        if (passes := self._passes) is not None:
            passes.note_gradient()

    def before_ddp_forward(
        self,
        original: Callable[..., Any],
        ddp: DistributedDataParallel,
        /,
        *inputs: Any,
        **keys: Any,
    ) -> Any:
        if self._session.stage in _IN_BODY and not _patches.origin(ddp).in_body:
            self._check_wrapper(ddp)
        if (replicated := self._state.replicated.get(ddp)) is not None:
            replicated.before_forward(ddp)
        if (passes := self._passes) is None:
            return original(ddp, *inputs, **keys)
        passes.enter(ddp, (inputs, keys))
        passes.is_in_wrapper = True
        try:
            return original(ddp, *inputs, **keys)
        finally:
            passes.is_in_wrapper = False

    def after_ddp_forward(
        self, original: Callable[..., Any], ddp: DistributedDataParallel, output: Any
    ) -> Any:
        passes = self._passes
        return passes.after_ddp_forward(ddp, output, original) if passes else original(ddp, output)

    def _check_wrapper(self, ddp: DistributedDataParallel) -> None:
        if id(ddp) in self._checked_wrappers or not self._state.is_declared:
            return
        self._state.adopt_wrappers([ddp])
        with_buffers = [each for each in ddp.modules() if each._buffers]
        if ddp not in self._state.replicated or any(
            id(each) not in self._state.modules for each in with_buffers
        ):
            raise UsageError(
                "a DistributedDataParallel module is not protected, so a replacement's would start "
                "again. Give it to training.protect()"
            )
        self._checked_wrappers.add(id(ddp))

    def note_collective(self, group: regroup.Group) -> None:
        stage = self._session.stage
        if stage is Stage.update:
            raise self._session.refuse(_LATE_COMMUNICATION)
        if stage is Stage.between_calls:
            self.refuse_next(_UNANSWERED)
            if self._training.job.catching_up:
                raise self._session.refuse(_UNANSWERED)
        if (passes := self._passes) is not None and self._training._spans_data(group):
            passes.note_collective()

    # Files.

    def read_state(self, original: Callable[..., Any], owner: Any, *rest: Any, **keys: Any) -> Any:
        self._note_read(owner)
        return original(owner, *rest, **keys)

    def pickle_module(self, original: Callable[..., Any], module: torch.nn.Module) -> Any:
        if self._is_saving:
            self._note_read(module)
        elif id(module) in self._state.modules:
            self._being_copied.append(type(module))
        return original(module)

    def unpickle_module(
        self, original: Callable[..., None], module: torch.nn.Module, state: Any
    ) -> None:
        """A deep copy takes a module's state, copies its children, and then comes here."""
        original(module, state)
        if self._being_copied[-1:] == [type(module)]:
            self._being_copied.pop()
            self._followers.note_snapshot(module)

    def save(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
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
            # After the last run it is right, so it is only the next run that shows the mistake.
            self._has_read_state = True
            if self._training._is_far_behind:
                raise UsageError(_STALE_SAVE)

    # Data.

    def begin_iteration(
        self, original: Callable[..., None], iterator: Any, *rest: Any, **keys: Any
    ) -> None:
        original(iterator, *rest, **keys)
        iterator._regroup_step = self._training._attempts

    def next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        is_older = getattr(iterator, "_regroup_step", None) != self._training._attempts
        if self._session.stage in _IN_STEP and is_older and not self.is_fetching:
            raise UsageError(
                "the step takes a batch from an iterator that outlives it, so a fault would skip "
                "or repeat samples. Use `for batch in step.batches(loader)`"
            )
        return original(iterator)


class _Deferred:
    """A function given to `on_update`. It runs later than it stands in the body, and an optimizer's
    step there must not be overtaken by what follows it."""

    def __init__(self, update: Callable[[], object], optimizers: list[Optimizer]) -> None:
        self._update = update
        self._before = [(each, _rates(each), _gradient_marks(each)) for each in optimizers]
        self._overtaken: dict[int, str] = {}

    def close(self) -> None:
        """At the commit point."""
        for optimizer, rates, marks in self._before:
            if marks and _gradient_marks(optimizer) != marks and not _has_gradient(optimizer):
                self._overtaken[id(optimizer)] = "its gradients are cleared"
            elif _rates(optimizer) != rates:
                self._overtaken[id(optimizer)] = "its scheduler steps"
            if self._update == optimizer.step:
                self.check(optimizer)
        self._before = []

    def check(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._overtaken:
            raise UsageError(
                f"on_update() puts off the optimizer's step until the end of the body, and "
                f"{self._overtaken[id(optimizer)]} before then. Call optimizer.step() itself, in "
                "its usual place"
            )


def _rates(optimizer: Optimizer) -> list[object]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [each._version if isinstance(each, torch.Tensor) else each for each in rates]


def _gradient_marks(optimizer: Optimizer) -> list[int]:
    """They change when the gradients are cleared. Empty if there are none."""
    gradients = (each.grad for each in parameters_of(optimizer))
    return [version(each) for each in gradients if each is not None]


def _has_gradient(optimizer: Optimizer) -> bool:
    gradients = (each.grad for each in parameters_of(optimizer))
    return any(each is not None and (each.is_sparse or local(each).any()) for each in gradients)


def _communicating_roots(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those whose forward pass communicates, and that DDP does not wrap."""
    roots = list(_wrappers.outermost_fsdp(model))
    kinds = {type(each) for each in model.modules()}
    if not roots and torch.nn.SyncBatchNorm in kinds and DistributedDataParallel not in kinds:
        return [model]
    return roots


# These are no methods, so that a module with them can still be copied.


@torch._disable_dynamo
def _enter(module: torch.nn.Module, arguments: Any, keywords: Any) -> None:
    training = _session.training()
    if training is not None and (passes := training._guards._passes) is not None:
        passes.enter(module, (arguments, keywords))


@torch._disable_dynamo
def _leave(module: torch.nn.Module, _: Any, output: Any) -> None:
    training = _session.training()
    if training is not None and (passes := training._guards._passes) is not None:
        # FSDP's gradients do not come through its sharded parameters' hooks.
        watch, known = training._guards.gradients, training._state.parameters.all
        passes.leave(output, lambda: watch.before_backward(filter(is_distributed, known)))

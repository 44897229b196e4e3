"""The training loop: `Job.run`, with PyTorch's objects and protected memory kept consistent."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import regroup
from regroup import Next, UsageError
from regroup._forking.description import describe_to_launcher
from regroup.torch._compat import IMPORTED_ON_DEMAND, child_schedulers
from regroup.torch._tensors import on_stream
from regroup.torch.backend import _session
from regroup.torch.backend._replay import MAX_OPERATIONS
from regroup.torch.backend._session import Stage
from regroup.torch.training import _patches
from regroup.torch.training._adapter import ADAPTERS
from regroup.torch.training._data_ranks import DataRanks
from regroup.torch.training._guards import Guards, install_guards
from regroup.torch.training._held_output import HeldOutput
from regroup.torch.training._settings import Settings
from regroup.torch.training._signals import Signals, watch_exits
from regroup.torch.training._step import Step
from regroup.torch.training.checks._checks import Checks
from regroup.torch.training.data._cursors import Data
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer
from regroup.torch.training.state import _protected
from regroup.torch.training.state._copy_on_write import SectionWrites
from regroup.torch.training.state._optimizer_state import parameters_of
from regroup.torch.training.state._protected import ProtectedState, Target


@functools.cache
def _install_patches() -> None:
    install_guards()
    watch_exits()
    for adapter in ADAPTERS:
        adapter.install()


def _parts_of(target: object) -> list[Any]:
    found = (each.parts_of(target) for each in ADAPTERS)
    return next((parts for parts in found if parts is not None), [target])


class Plan(Protocol):
    """A loop for `Training.follow`."""

    def next(self) -> Next.Kind:
        """Says whether `step`, `section` or the end comes next. It must decide from protected state
        alone, and change nothing."""

    def step(self, step: Step) -> object: ...

    def section(self) -> Callable[[], object] | None:
        """It may return a function to run once on every survivor after the vote, which may not
        communicate."""


class Training:
    """Runs steps, and recovers from faults in them. A process has one, and uses it from one thread.

    Each step has `microbatches` over all ranks together, whatever the number of ranks. The default
    is one for each data-parallel rank of the job at its largest size. A job that resumes keeps the
    number that its checkpoint has.
    """

    def __init__(self, microbatches: int | None = None, *, seed: int = 0) -> None:
        self._session = _session.current()
        if self._session.training is not None:
            raise UsageError("this process already has a Training; its run() can be called again")
        if self._session.record.is_full:
            raise UsageError(
                f"the script has made {MAX_OPERATIONS:,} collectives, which is more than can be "
                "replayed to a replacement. Make the Training first, and put them in once()"
            )
        self.job = self._session.job
        self.current_step: Step | None = None
        """The attempt at a step whose body is running, if any."""
        self._state = ProtectedState(self.job)
        self._settings = Settings(self.job, self._state, microbatches, seed)
        self._data_ranks = DataRanks(self.job)
        self._checks = Checks(self)
        self._guards = Guards(self)
        self._signals = Signals(self._session)
        self._data = Data(self)
        self._section_writes = SectionWrites()
        self._held_output: HeldOutput | None = None
        self._hooks: list[regroup.Registration] = []
        # The ranks whose first weights this member has missed in DDP's constructor.
        self._missed_sources: set[int] = set()
        # The last step of the previous run, and of the current or latest run.
        self._previous_last_step = self._last_step = 0
        # How many bodies have begun, and how many runs the job had left behind when they came.
        self._attempts = self._skipped_runs = 0
        # Stage.compute or Stage.section from a body's vote until its update is stored.
        self._voted_on: Stage | None = None

        _install_patches()
        self._session.training = self
        self._session.record.start_sending()

    def protect(
        self, *objects: Any, per_rank: bool = False, capacity: int = 0, group: str = "dp-cp"
    ) -> None:
        """Adds modules, optimizers, generators, and objects with `state_dict` and its loader.

        The global generators are always protected, and so are the schedulers of protected
        optimizers. `group` holds the ranks with the same state. A state dictionary may differ by
        rank only with `per_rank`, and take more than 1 GiB only with a larger `capacity`.
        """
        self._refuse_inside_call("protect")
        for each in (part for one in objects for part in _parts_of(one)):
            # `Step.batches` protects a loader's cursor by itself.
            if self._state.has(each) or isinstance(each, torch.utils.data.DataLoader):
                continue
            kind = "optimizer" if isinstance(each, Optimizer) else type(each).__name__
            target = Target("model" if isinstance(each, torch.nn.Module) else kind, each)
            target.per_rank, target.capacity, target.group = per_rank, capacity, group
            _protected.check_protectable(target)
            target.name = self._state.unique_name(target.name)
            if self._state.is_declared:
                self._state.add_late(target)
            self._state.targets.append(target)

    def start_from(self, folder: str | os.PathLike[str], *, step: int | None = None) -> None:
        """Loads the protected model, its optimizer and its scheduler from a folder of
        `torch.distributed.checkpoint`. A job with no checkpoint of its own then begins after that
        folder's step, or after `step`."""
        from regroup.torch.checkpoint._dcp import import_dcp

        models, optimizers = (self._state.of_type(each) for each in (torch.nn.Module, Optimizer))
        schedulers = self._outermost_schedulers()
        is_plain = not self._state.of_type(ReplicaOptimizer) and not self._state.is_declared
        if not is_plain or len(models) != 1 or max(len(optimizers), len(schedulers)) > 1:
            raise UsageError(
                "start_from() comes before the first run, when one model is protected, with at most "
                "one optimizer of torch.optim's kind and one scheduler"
            )
        optimizer, scheduler = (next(iter(each), None) for each in (optimizers, schedulers))
        self.job.start_after(import_dcp(folder, models[0], optimizer, scheduler, step))

    def override(self, *settings: str) -> None:
        """Lets the script's values of these optimizer settings, such as "lr" or "weight_decay", win
        over a checkpoint's. A scheduled learning rate is scaled, and keeps its place in the
        schedule."""
        if self._state.is_declared:
            raise UsageError("override() must come before the first run()")
        self._settings.overridden.update(settings)

    def run(self, last_step: int, body: Callable[[Step], object]) -> None:
        """Calls `body` until step `last_step` has committed. After a fault it repeats the step."""
        self._watch_variables(body)
        self._begin_run("run", last_step)
        with self._in_call():
            self.job.run(last_step, lambda core: self._attempt(core, body))
        self._end_run()

    def follow(self, plan: Plan) -> None:
        """A run for a loop that decides as it goes when to evaluate, save or stop.

        A worker that starts late goes straight to the plan's next step or section.
        """
        reached = [0, 0]  # The job's step and sections after the plan's latest step or section.
        self._state.add_shared(
            "training/plan", lambda: reached, functools.partial(reached.__setitem__, slice(None))
        )

        def attempt(core: regroup.Step) -> None:
            if plan.next() is Next.Kind.step:
                reached[:] = core.number, 0
                return self._attempt(core, plan.step)
            reached[:] = self.job.step, self.job.sections + 1
            if (update := self._attempt_section(plan.section)) is not None:
                core.on_update(functools.partial(self._update_section, update))

        self._begin_run("follow", sys.maxsize)
        self._session.stage = Stage.between_calls
        try:
            with self._in_call():
                self.job.follow(lambda: Next(plan.next(), *reached), attempt)
        finally:
            self._last_step = max(reached[0], self._previous_last_step)
        self._end_run()

    def once(self, body: Callable[[], object]) -> bool:
        """Runs work that is not a step, such as evaluation, until it has succeeded on every rank.

        If a fault cuts `body` short, its changes to protected state are undone. A member that joins
        later skips the call, and gets False.
        """
        self._watch_variables(body)
        self._begin_call("once")
        with self._in_call():
            has_run = self.job.once(lambda: self._attempt_section(body))
        if not self.job.catching_up:
            self._end_held_output(writes=True)
        return has_run

    # Sections.

    def _attempt_section(self, body: Callable[[], Any]) -> Any:
        self._guards.begin_body()
        if not self._state.is_declared:
            with self._in_body(Stage.section):
                return body()
        with self._section_writes.deferring(self._state.memory()), self._in_body(Stage.section):
            result = body()
        for adapter in ADAPTERS:
            adapter.after_section(self._state)
        self._state.refuse_new_parameters()
        self._store_before_vote(Stage.section)
        return result

    def _update_section(self, update: Callable[[], object]) -> None:
        self._section_writes.apply()
        with self._session.at(Stage.update), self._session.stopping_if_refused():
            update()
        self._state.rank_state.amend()

    # What every call of run() and once() does.

    def _refuse_inside_call(self, name: str) -> None:
        if self._session.is_in_call:
            raise UsageError(f"{name}() cannot be called from a step or from once()")

    def _watch_variables(self, body: object) -> None:
        self._state.rank_state.variables.watch(body)
        self._state.rank_state.handover.begin_call()

    def _begin_call(self, name: str) -> None:
        """Picks up the parameters, schedulers and wrappers that are new since the last call."""
        self._refuse_inside_call(name)
        if self._state.is_declared:
            self._state.rescan()
            self._adopt_schedulers()
            self._guards.watch_targets()

    def _begin_run(self, name: str, last_step: int) -> None:
        describe_to_launcher(IMPORTED_ON_DEMAND)
        self._end_held_output(writes=False)
        self._begin_call(name)
        self._guards.begin_run()
        if not self._state.is_declared:
            self._declare()
        self._last_step = max(last_step, self._previous_last_step)

    def _end_run(self) -> None:
        self._previous_last_step = self._last_step
        self._skipped_runs += self._is_skipping_run
        if self.job.catching_up:
            self._held_output = HeldOutput()

    def _end_held_output(self, *, writes: bool) -> None:
        if self._held_output is not None:
            self._held_output.end(writes=writes)

    def _declare(self) -> None:
        """Declares all protected state to the job, at the start of the first run."""
        job, state = self.job, self._state
        fault = self._session.fault
        if fault is not None and fault.fault.rank in self._missed_sources and job.step == 0:
            # The source of DDP's broadcast has failed before this member got the first weights.
            # Only a replacement for that rank can make them again, so wait for one.
            job.recover_at_full_size()
        models = state.of_type(torch.nn.Module)
        known = {id(each) for model in models for each in model.parameters()}
        trained = (each for one in state.of_type(Optimizer) for each in parameters_of(one))
        forgotten = _patches.modules_around([each for each in trained if id(each) not in known])
        for adapter in ADAPTERS:
            adapter.configure(self, models, forgotten)
        self._data.initial_rank_and_size = _, size = self._data_ranks.rank_and_size()
        self._settings.declare(shards=size // job.mesh.dp)
        for adapter in ADAPTERS:
            adapter.before_declare(self)
        state.add_values(self._data.values)
        self._adopt_schedulers()
        self._hooks = [
            job.after_update(self._store),
            job.after_restore(self._load),
            job.after_recovery(lambda _: self._reset_frameworks()),
        ]
        state.declare()
        self._checks.declare()
        for model in forgotten:
            state.add_buffers_of(model)
        self._guards.watch_targets()
        self._check_start_up()
        self._session.record.is_in_store = True
        self._session.stage = Stage.between_calls

    def _check_start_up(self) -> None:
        """A replacement must get each start-up result from the record or from protected state."""
        strategies = self.job.options.strategies
        if not self._session.record.too_large or not (strategies.recover or strategies.elastic):
            return
        models = self._state.of_type(torch.nn.Module)
        # Megatron's wrapper has a list that hides the method `buffers`.
        buffers = (each for model in models for each in torch.nn.Module.buffers(model))
        kept = {each.untyped_storage().data_ptr() for each in (*self._state.memory(), *buffers)}
        for large in self._session.record.too_large:
            if large.storage not in kept:
                raise UsageError(
                    f"a start-up collective gave {large.description}, which is too much to replay "
                    "to a replacement, and is not in a protected tensor. Let each rank compute or "
                    "read that itself, or call it in training.once() and keep the result in a model"
                )

    def _adopt_schedulers(self) -> None:
        for each in self._outermost_schedulers():
            if not self._state.has(each):
                self._state.add_scheduler(each, _patches.origin(each).after_step)

    def _outermost_schedulers(self) -> list[LRScheduler]:
        """Those of protected optimizers. A scheduler inside another, such as a SequentialLR, is
        already part of the outer one's state."""
        schedulers = [each for each in _patches.alive(LRScheduler) if self._is_of_optimizer(each)]
        driven = {id(each) for one in schedulers for each in child_schedulers(one)}
        return [each for each in schedulers if id(each) not in driven]

    def _is_of_optimizer(self, scheduler: LRScheduler) -> bool:
        return self._state.has(getattr(scheduler, "optimizer", None))

    @contextlib.contextmanager
    def _in_call(self) -> Iterator[None]:
        """Surrounds the core's `run` or `once`, and delivers the signals that were held
        meanwhile."""
        self._voted_on = self._session.exit = None
        if self._state.is_declared:
            self._signals.wrap_handlers()
            self.job.handle_signals()
        try:
            with self._session.at(Stage.library):
                yield
        except SystemExit as error:
            with contextlib.suppress(SystemExit):  # A handler's status must not replace this one.
                self._signals.deliver()
            if not isinstance(error, regroup.Terminated) and not error.code:
                error.code = 1  # Status 0 would tell the launcher that the work is finished.
            self._session.exit = error
            raise
        except Exception:
            self._reset_frameworks()  # The script may catch the exception and train on.
            with contextlib.suppress(SystemExit):
                self._signals.deliver()
            raise
        self._signals.deliver()

    @contextlib.contextmanager
    def _in_body(self, stage: Stage) -> Iterator[None]:
        """Surrounds one attempt at the script's body of a step or a section."""
        session = self._session
        session.refusal = None
        self._attempts += 1
        with session.at(stage), session.stopping_if_refused():
            try:
                self._signals.deliver()
                yield
            except Exception as error:
                # PyTorch's C++ replaces a back end's exceptions with its own. Raise the original.
                cause = session.refusal or session.fault
                if cause is not None and cause is not error:
                    raise cause from error
                raise

    # Steps.

    def _attempt(self, core: regroup.Step, body: Callable[[Step], object]) -> None:
        self._settings.limit_ranks_to_microbatches()
        self._guards.begin_step()
        step = self.current_step = Step(self, core, self._checks.begin_run(core.number))
        try:
            with self._in_body(Stage.compute):
                body(step)
                if not step.committed:
                    self._before_vote(step, in_body=False)
        finally:
            self.current_step = None
            step._passes.close()
            self._checks.end_run()

    def _before_vote(self, step: Step, *, in_body: bool) -> None:
        """Runs the last checks of a step. `in_body` if the commit point is before the body's
        end."""
        for optimizer in self._state.sharded:
            optimizer._before_vote(step, in_body=in_body)
        step._passes.before_vote()
        self._guards.before_vote()
        for adapter in ADAPTERS:
            adapter.before_vote()
        may_update = in_body or self._guards.has_deferred_updates
        self._store_before_vote(Stage.compute)
        # This waits for the device, which is idle from then on. So it comes last.
        self._checks.before_vote(may_update=may_update, communicates=step._passes.communicates)

    def _store_before_vote(self, stage: Stage) -> None:
        if any(
            _patches.origin(each).in_body and self._is_of_optimizer(each)
            for each in _patches.alive(LRScheduler)
        ):
            raise UsageError(
                "a scheduler was made inside a step or a section, so a replacement would not have "
                "it. Make it between two runs, or use SequentialLR"
            )
        self._state.check_sizes()
        self._state.rank_state.handover.before_vote(self.job)
        self._state.rank_state.store()
        self._voted_on = stage

    def _store(self) -> None:
        """Copies the objects' state to protected memory: after the update of a step or a section,
        and at the start of a call, which adopts what the script wrote between calls."""
        voted_on, self._voted_on = self._voted_on, None
        state = self._state
        self._section_writes.apply()
        if voted_on is Stage.compute:
            state.gradient_kinds = self._guards.gradients.end_step(state.parameters.all)
            for optimizer in state.sharded:
                optimizer._after_step()
            self._guards.end_step()
        stage = Stage.library if voted_on is None else Stage.update
        with self._session.at(stage), self._session.stopping_if_refused(), on_stream(state.stream):
            state.store()
        after_step = voted_on is Stage.compute
        changed = [] if voted_on is Stage.section else state.rank_state.amend(after_step=after_step)
        if changed and after_step:
            self._guards.refuse_next(
                f"'{changed[0]}' is protected per rank, and changes after the commit point, where "
                "no other rank can keep a copy of the change. Change it before optimizer.step()"
            )

    def _load(self) -> None:
        """Copies protected memory back to the objects, after a recovery or a resume has restored
        it."""
        self._voted_on = None
        self._section_writes.discard()
        with on_stream(self._state.stream):
            self._state.load(is_skipping_run=self._is_skipping_run)
        self._settings.after_load()

    def _reset_frameworks(self) -> None:
        for adapter in ADAPTERS:
            adapter.reset(self._state)

    # For the session, the guards and the back end.

    @property
    def _is_skipping_run(self) -> bool:
        """Whether the job is past the end of the script's latest run. A worker that starts late is
        in that state until its script reaches the run that the job is in."""
        return self.job.step > self._last_step

    def _refusal_at_exit(self) -> str:
        """A message if a late worker's script has ended before it reached the job's step, or "".

        One such exit is right: if the job has already decided to stop early, and keeps that in a
        protected object, the worker sees the decision after its first run and changes nothing.
        """
        if not self._is_skipping_run or (self._skipped_runs < 2 and not self._state.has_changed()):
            return ""
        return (
            f"the script has ended after its run to step {self._last_step}, and the job is at step "
            f"{self.job.step}. A worker that starts late has the job's weights between all earlier "
            "runs, so it must not decide from them. Evaluate in training.once(), and keep the "
            "decision to stop early in a protected object"
        )

    def _note_missed_weights(self, source: int) -> None:
        """Notes that DDP's constructor has skipped its broadcast of the weights from rank
        `source`."""
        if not self._state.is_declared:
            self._missed_sources.add(source)
            self.job.missed_start_up()

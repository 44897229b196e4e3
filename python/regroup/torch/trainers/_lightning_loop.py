"""Lightning's loop over epochs and batches, as a plan. It calls Lightning's own parts."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset

from regroup.torch.backend import _session
from regroup.torch.trainers._attributes import PlainAttributes, is_plain, plain
from regroup.torch.trainers._lightning_metrics import Metrics
from regroup.torch.trainers._readers import Source
from regroup.torch.trainers._resumption import Checkpoint
from regroup.torch.trainers._slot_loop import Pass, SlotLoop
from regroup.torch.training._step import Step
from regroup.torch.training.data._prefetch import copy_of
from regroup.torch.training.data._sampler import SlotSamplers
from regroup.torch.training.data._streams import loader_for


class _EndOfBatchIsDeferred(Exception):
    """Leaves Lightning's `advance` before `on_train_batch_end`, with that hook's arguments."""


class OneBatch(SimpleNamespace):
    """Stands in for Lightning's data fetcher. It has `batch` and `done`."""

    def __next__(self) -> tuple[Any, int, int]:
        return self.batch, 0, 0


def _source_of(fit: Any, rank: int, slots: int) -> Source:
    """It looks at the loop's loader at each opening, since Lightning may reload that."""

    def batches_of(loader: Any, slot: int, epoch: int, skipped: int) -> Any:
        if isinstance(loader.dataset, IterableDataset):
            return loader_for(loader, (rank, slots), (slot, slots))
        samplers = SlotSamplers(loader, SlotSamplers.settings_of(loader), slots)
        own, key = copy_of(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(own)[key] = samplers.batches(epoch, slot)[skipped:]
        return own

    def open_slot(slot: int, epoch: int, skipped: int) -> Iterator[Any]:
        session, combined = _session.current(), copy.copy(fit._combined_loader)
        combined._iterator = None
        combined.flattened = [batches_of(e, slot, epoch, skipped) for e in combined.flattened]
        batches = None
        while True:
            session.rank_override = slot, slots  # A stream may ask for its rank to find its part.
            try:
                batches = iter(combined) if batches is None else batches
                batch = next(batches, None)
            finally:
                session.rank_override = None
            if batch is None:
                return
            yield batch[0]

    loaders = fit._combined_loader.flattened
    return Source(open_slot, len(loaders) > 1 or isinstance(loaders[0].dataset, IterableDataset))


class FitLoop(SlotLoop):
    """One call of `Trainer.fit`. `package` is `lightning.pytorch` or `pytorch_lightning`."""

    def __init__(self, package: Any, trainer: Any, weights_only: bool | None) -> None:
        job, fit, path = _session.job(), trainer.fit_loop, trainer.ckpt_path
        loaded = Checkpoint(str(path), trainer.global_step) if path else None
        super().__init__(_source_of(fit, job.rank, job.options.world_size), ["begin_epoch"], loaded)
        self._package, self._trainer, self._weights_only = package, trainer, weights_only
        self._fit, self._batches, self._module = fit, fit.epoch_loop, trainer.lightning_module
        self._forward = self._module.forward
        self._call = importlib.import_module(f"{package.__name__}.trainer.call")
        self._bars = [e for e in trainer.callbacks if isinstance(e, package.callbacks.ProgressBar)]
        self._bars_epoch: int | None = None  # The epoch that this process has started the bars for.
        self._must_reload = False

        self._row: list[Pass] = []  # The passes of the batch that is under way.
        self._defers_end = False  # Whether its `on_train_batch_end` runs in a section.
        # The arguments of that hook. A replacement has only the plain outputs, from `_outputs`.
        self._end_arguments: tuple[Any, ...] | None = None
        self._outputs: dict[str, Any] = {}
        self._protect()

    def _protect(self) -> None:
        trainer, package = self._trainer, self._package
        callbacks = [each for each in trainer.callbacks if each not in self._bars]
        held = (value for each in callbacks for value in vars(each).values())
        models = [e for e in held if isinstance(e, torch.nn.Module) and e is not self._module]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.training.protect(
            trainer.strategy.model,
            *models,
            *trainer.optimizers,
            *(each.scheduler for each in trainer.lr_scheduler_configs),
            *([] if scaler is None else [scaler]),
        )
        results = f"{package.__name__}.trainer.connectors.logger_connector.result"
        stock = {*vars(package.LightningModule()), "_hparams_name", "_hparams_initial"}
        parts: list[Any] = [Metrics(trainer, importlib.import_module(results))]
        parts += [PlainAttributes(self._module, stock), *map(PlainAttributes, callbacks)]
        for each in parts:
            self.protect("loop/part", each.get, each.put)
        self.protect(
            "loop/outputs", lambda: self._outputs, functools.partial(setattr, self, "_outputs")
        )

    # Steps.

    def train(self, step: Step) -> None:
        trainer, loop = self._trainer, self._batches
        first, accumulation = loop.batch_progress.current.ready, trainer.accumulate_grad_batches
        count = int(min(accumulation - first % accumulation, trainer.num_training_batches - first))
        rows, has_ended = self.passes(step, trainer.current_epoch, first, count)
        has_ended |= first + len(rows) >= trainer.num_training_batches
        self.phases, self._outputs, self._end_arguments = ["validate", "end_epoch"], {}, None
        for self._row in rows:
            is_last = self._row is rows[-1]
            self._defers_end = is_last and self._has_hooks_at_end_of_batch()
            try:
                loop.advance(OneBatch(batch=self._row[-1].batch, done=is_last and has_ended))
            except _EndOfBatchIsDeferred as deferred:
                self._end_arguments = deferred.args
                self.phases.insert(0, "end_batch")
            except StopIteration:  # A hook has asked to skip the rest of the epoch.
                self.phases = ["end_epoch"]
                break
            if not is_last:
                self.validate()
        self._row, self._defers_end = [], False

    def _has_hooks_at_end_of_batch(self) -> bool:
        """Whether any `on_train_batch_end` may communicate or save, which an update must not."""
        package, name = self._package, "on_train_batch_end"

        def is_idle(callback: Any) -> bool:
            hook = getattr(type(callback), name)
            if hook is not getattr(package.callbacks.ModelCheckpoint, name):
                return hook is getattr(package.Callback, name) or callback in self._bars
            every = callback._every_n_train_steps
            is_due = every > 0 and (self._trainer.global_step + 1) % every == 0
            return not is_due and callback._train_time_interval is None

        is_own = getattr(type(self._module), name) is not getattr(package.LightningModule, name)
        return is_own or not all(map(is_idle, self._trainer.callbacks))

    def before_hooks(self, name: str, arguments: tuple[Any, ...]) -> None:
        if name == "on_train_batch_end" and self._defers_end:
            raise _EndOfBatchIsDeferred(*arguments)

    def make_closure(self, make: Any, keywords: Any, optimizer: Any, index: int) -> Any:
        """Lightning's closure for the lead slot, which first makes this rank's other passes."""
        *others, lead = closures = [
            make(self._keywords_of(each.batch, index), optimizer, index) for each in self._row[:-1]
        ] + [make(keywords, optimizer, index)]
        for closure, own in zip(closures, self._row):
            if closure is not closures[0]:
                closure._zero_grad_fn = None
            if own.weight != 1:
                closure._backward_fn = functools.partial(
                    _weighted, closure._backward_fn, own.weight
                )
        forward = lead._step_fn

        def forward_after_others() -> Any:
            for closure in others:
                with self._trainer.strategy.block_backward_sync():
                    closure()
            result = forward()
            if self._defers_end:
                self._outputs = {k: plain(v) for k, v in result.asdict().items() if is_plain(v)}
            return result

        lead._step_fn = forward_after_others
        return lead

    def _on_device(self, batch: Any) -> Any:
        batch = self._trainer.precision_plugin.convert_input(batch)
        batch = self._module._on_before_batch_transfer(batch, dataloader_idx=0)
        return self._trainer.strategy.batch_to_device(batch, dataloader_idx=0)

    def _keywords_of(self, batch: Any, index: int) -> Any:
        return self._batches._build_kwargs({}, self._on_device(batch), index)

    # Phases.

    def is_due(self, phase: str) -> bool:
        loop = self._batches
        if phase == "validate" and not loop._should_check_val_fx(None):
            self.validate()
            return False
        if phase == "end_epoch":
            return bool(loop._is_training_done or loop.done)
        return phase != "begin_epoch" or not self._fit.done

    def begin_epoch(self) -> None:
        loop, self._bars_epoch, self.phases = self._batches, self._trainer.current_epoch, []
        self._fit.on_advance_start()
        self._fit._combined_loader._iterator.reset()  # This ends that iterator's workers.
        loop.reset()
        has_stopped_at_validation = loop.val_loop.restarted_mid_evaluation or loop.restarted_on_last
        if loop.restarting and has_stopped_at_validation and loop._should_check_val_fx(None):
            loop._skip_next_val = not loop.val_loop.restarted_mid_evaluation
            self.validate()
        self.phases = ["end_epoch"]

    def end_batch(self) -> None:
        trainer, index = self._trainer, self._batches.batch_idx
        if (arguments := self._end_arguments) is None or arguments[2] != index:
            slot = min(self.job.rank, self.slots - 1)
            batch = self._on_device(self.readers.reread(slot, trainer.current_epoch, index))
            arguments = self._outputs, batch, index
        trainer._results.batch = arguments[1]
        self._call._call_callback_hooks(trainer, "on_train_batch_end", *arguments)
        self._call._call_lightning_module_hook(trainer, "on_train_batch_end", *arguments)
        trainer._logger_connector.on_batch_end()
        self._batches.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def validate(self) -> None:
        """Ends a batch, with validation if that is due."""
        self._batches.on_advance_end(None)
        self._batches.on_iteration_done()

    def end_epoch(self) -> None:
        self._fit.on_advance_end()
        self._fit.on_iteration_done()
        self.phases = ["begin_epoch", "finish"]

    def finish(self) -> None:
        self.is_over, self._fit._restarting = True, False
        self._fit.on_run_end()

    # Recoveries.

    def before_body(self) -> None:
        trainer, fit = self._trainer, self._fit
        if self._must_reload:
            with torch.random.fork_rng([]):
                reloaded, fit._combined_loader = fit._last_train_dl_reload_epoch, None
                fit.setup_data()
                fit._last_train_dl_reload_epoch, self._must_reload = reloaded, False
        if self._bars_epoch is None and self.phases[:1] != ["begin_epoch"]:
            self._bars_epoch = trainer.current_epoch
            for each in self._bars:
                each.on_train_epoch_start(trainer, self._module)

    def after_recovery(self) -> None:
        trainer, validation = self._trainer, self._batches.val_loop
        trainer.training = True
        # Lightning redirects `forward` for a call through DDP, and a fault there leaves it so.
        self._module.forward = self._forward
        validation._results.clear()
        validation._combined_loader = None  # All ranks deal it again, for the new size.
        self._must_reload = trainer.reload_dataloaders_every_n_epochs > 0
        self._row, self._defers_end = [], False

    # State.

    def count_steps(self) -> int:
        return int(self._trainer.global_step)

    def limits(self) -> list[tuple[object, str]]:
        of_steps = [(self._batches, "min_steps"), (self._batches, "max_steps")]
        return [*of_steps, (self._fit, "min_epochs"), (self._fit, "max_epochs")]

    def load(self, checkpoint: Checkpoint) -> None:
        fit = self._fit
        self._trainer._checkpoint_connector.restore(checkpoint.path, self._weights_only)
        fit.reset()
        if not fit._iteration_based_training():  # As in `on_run_start`, whose hooks have run.
            fit.epoch_progress.current.completed = fit.epoch_progress.current.processed

    def _loops(self) -> tuple[Any, ...]:
        return self._fit, self._batches, self._batches.val_loop

    def _progress(self) -> list[Any]:
        loop = self._batches
        return [
            self._fit.epoch_progress,
            loop.batch_progress,
            loop.scheduler_progress,
            loop.automatic_optimization.optim_progress,
            loop.manual_optimization.optim_step_progress,
            loop.val_loop.batch_progress,
        ]

    def get_shared(self) -> dict[str, Any]:
        trainer, scalars = self._trainer, (bool, int, float, str)
        return {
            "progress": [each.state_dict() for each in self._progress()],
            "loops": [
                {key: value for key, value in vars(each).items() if type(value) in scalars}
                for each in self._loops()
            ],
            "trainer": [bool(trainer.should_stop), trainer.accumulate_grad_batches],
        }

    def put_shared(self, saved: dict[str, Any]) -> None:
        for progress, values in zip(self._progress(), saved["progress"]):
            progress.load_state_dict(values)
        for loop, values in zip(self._loops(), saved["loops"]):
            vars(loop).update(values)
        self._trainer.should_stop, self._trainer.accumulate_grad_batches = saved["trainer"]


def _weighted(backward: Any, weight: float, loss: torch.Tensor) -> None:
    backward(loss * weight)

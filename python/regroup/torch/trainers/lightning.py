"""Protects Lightning's `Trainer` with DDP, or with FSDP2 in `ModelParallelStrategy`. It knows Lightning 2.6.

This module keeps Lightning's idea of the ranks true, and its files right through a fault.
`_lightning_loop` has the loop, and `_lightning_manual` its form for manual optimization.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import importlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from regroup import StoreOp, UsageError
from regroup.torch._compat import Handler, intercept
from regroup.torch.backend import _session
from regroup.torch.trainers import _loop, _resumption
from regroup.torch.trainers._attributes import overriding
from regroup.torch.trainers._lightning_loop import FitLoop
from regroup.torch.trainers._lightning_manual import ManualFitLoop
from regroup.torch.training.data._sampler import distributed_sampler_of

_SECTIONS = ("validate", "test", "predict", "save_checkpoint")
_LONGEST_PREPARATION = timedelta(days=1)


def install(package: Any = None) -> None:
    """`package` is `lightning.pytorch`, which is the default, or `pytorch_lightning`."""
    _adapter_for(package or importlib.import_module("lightning.pytorch"))


class _Adapter:
    """The patches of one of the two packages. They all run on the training thread."""

    def __init__(self, package: Any) -> None:
        self._package = package
        self._loop: FitLoop | None = None
        self._weights_only: bool | None = None  # The argument of the latest `fit`.
        is_unified = package.__name__ == "lightning.pytorch"
        self._fabric = "lightning.fabric" if is_unified else "lightning_fabric"
        self._is_patched = self._follows_ranks = False
        intercept(package.Trainer, "__init__", self._construct)

    def _find(self, path: str) -> Any:
        """A module, or with a colon a name in it. A leading "~" stands for Fabric's package."""
        module, _, name = path.partition(":")
        root = self._fabric if module.startswith("~") else self._package.__name__
        found = importlib.import_module(f"{root}.{module.lstrip('~')}")
        return getattr(found, name) if name else found

    def _patch(self) -> None:
        package = self._package
        try:
            strategies = package.strategies.DDPStrategy, package.strategies.ModelParallelStrategy
            fit = self._find("loops.fit_loop:_FitLoop")
            epoch = self._find("loops.training_epoch_loop:_TrainingEpochLoop")
            optimization = self._find("loops.optimization.automatic:_AutomaticOptimization")
            data = self._find("trainer.connectors.data_connector:_DataConnector")
            signals = self._find("trainer.connectors.signal_connector:_SignalConnector")
            barrier = self._find("~utilities.distributed:_InfiniteBarrier")
            writer = self._find("~loggers.csv_logs:_ExperimentWriter")
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"Regroup cannot protect Lightning {package.__version__}: {error}. It knows 2.6"
            ) from error
        patches: list[tuple[Any, str, Handler]] = [
            (package.Trainer, "_run", self._run),
            (fit, "run", self._fit),
            (epoch, "_broadcast_sigterm_tensor", self._unless_protected),
            (signals, "register_signal_handlers", self._unless_protected),
            (optimization, "_make_closure", self._make_closure),
            (self._find("trainer.call"), "_call_callback_hooks", self._call_hooks),
            *((each, "setup_environment", self._set_up_environment) for each in strategies),
            (data, "prepare_data", _prepare_data),
            (data, "_prepare_dataloader", _deal_loader),
            (barrier, "__enter__", self._unless_protected),
            (barrier, "__exit__", self._unless_protected),
            (package.callbacks.ModelCheckpoint, "file_exists", _file_existed),
            (writer, "_check_log_dir_exists", _keep_csv_file),
            (writer, "save", _append_to_csv_file),
        ]
        hooks: dict[Any, dict[str, str]] = {
            fit: dict.fromkeys(("on_advance_start", "on_advance_end", "on_iteration_done"), ""),
            epoch: {"advance": "data_fetcher", "_build_kwargs": "", "_should_check_val_fx": ""},
        }
        for owner, name, _ in patches:
            hooks.setdefault(owner, {})[name] = ""
        _loop.require_hooks("Lightning", package.__version__, "2.6", hooks)
        for owner, name, handler in patches:
            intercept(owner, name, handler)
        for name in _SECTIONS:
            intercept(package.Trainer, name, functools.partial(_as_section, name))
        for each in strategies:
            each.global_rank = _live(each.global_rank, lambda _: dist.get_rank())
            each.world_size = _live(each.world_size, lambda _: dist.get_world_size())
            each.root_device = property(functools.partial(_root_device, each.root_device.fget))
        strategies[0].distributed_sampler_kwargs = _live(
            strategies[0].distributed_sampler_kwargs,
            lambda own: _dealing(own.lightning_module.trainer),
        )

    # Ranks.

    def _construct(self, original: Handler, /, *arguments: Any, **keywords: Any) -> None:
        if not self._is_patched:
            self._patch()
            self._is_patched = True
        if "REGROUP_COORDINATOR" in os.environ:  # A spare waits here, before it acts on a rank.
            self._follow_ranks(_session.join())
        original(*arguments, **keywords)

    def _follow_ranks(self, session: _session.Session) -> None:
        def set_rank() -> None:
            for path in ("utilities.rank_zero", "~utilities.rank_zero"):
                self._find(path).rank_zero_only.rank = session.job.rank

        if not self._follows_ranks:
            session.after_recovery(set_rank)
        self._follows_ranks = True
        set_rank()

    # Set-up.

    def _run(
        self, original: Handler, trainer: Any, model: Any, ckpt_path: Any = None, **rest: Any
    ) -> Any:
        if trainer.state.fn != "fit":
            return original(trainer, model, ckpt_path, **rest)
        self._weights_only = rest.get("weights_only")
        with _loop.setting_up():
            return original(trainer, model, None if _resumption.is_late() else ckpt_path, **rest)

    def _unless_protected(self, original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        """Regroup handles SIGTERM itself, and `_prepare_data` has the barrier."""
        return None if _session.has_joined() else original(*arguments, **keywords)

    def _set_up_environment(self, original: Handler, strategy: Any) -> None:
        original(strategy)  # It makes the process group.
        if not _session.has_joined():
            return
        session, trainer = _session.current(), strategy.lightning_module.trainer
        self._follow_ranks(session)
        if trainer.state.fn == "fit":
            _loop.protected_training()
        # A worker that starts late would number its logs as a new experiment.
        loggers = [each for each in trainer.loggers if hasattr(each, "_get_next_version")]
        versions = [each.version if session.job.rank == 0 else None for each in loggers]
        for each, version in zip(loggers, trainer.strategy.broadcast(versions)):
            each._version = version

    # The loop.

    def _fit(self, original: Handler, fit: Any) -> None:
        trainer = fit.trainer
        with torch.random.fork_rng([]):  # It opens the loader, and either loop does so again.
            fit.setup_data()
        if fit.skip:
            return None
        if reason := self._why_unprotected(trainer):
            _loop.warn_unprotected(reason)
            return original(fit)
        fit.reset()
        fit.on_run_start()
        kind = FitLoop if trainer.lightning_module.automatic_optimization else ManualFitLoop
        self._loop = kind(self._package, trainer, self._weights_only)
        try:
            with contextlib.ExitStack() as stack:
                for each in trainer.loggers:
                    log, save = map(self._loop.deferred, (each.log_metrics, each.save))
                    stack.enter_context(overriding(each, log_metrics=log, save=save))
                self._loop.run()
        finally:
            self._loop = None
        return None

    def _why_unprotected(self, trainer: Any) -> str:
        strategy = trainer.strategy
        if type(strategy).setup is self._package.strategies.ModelParallelStrategy.setup:
            if strategy._tensor_parallel_size != 1:
                return "ModelParallelStrategy is supported only with tensor_parallel_size=1"
            if not trainer.lightning_module.automatic_optimization:
                return "manual optimization is supported only with DDP"
        elif type(strategy).setup is not self._package.strategies.DDPStrategy.setup:
            name = type(strategy).__name__
            return f"its strategy is {name}, and only DDP and ModelParallelStrategy are supported"
        if not (_session.has_joined() and dist.get_backend() == "regroup"):
            return 'the Trainer has no process group of the "regroup" back end'
        if type(trainer.fit_loop._data_fetcher).__name__ != "_PrefetchDataFetcher":
            return "training_step(dataloader_iter) is not supported"
        if getattr(trainer, "_val_check_time_interval", None) is not None:
            return "the ranks would disagree on a val_check_interval that is a time"
        for each in trainer.fit_loop._combined_loader.flattened:
            if not isinstance(each, DataLoader) or not (
                isinstance(each.dataset, IterableDataset) or distributed_sampler_of(each)
            ):
                return "a training loader must have a DistributedSampler or an IterableDataset"
        return ""

    def _make_closure(self, original: Handler, optimization: Any, /, *arguments: Any) -> Any:
        make = functools.partial(original, optimization)
        return make(*arguments) if self._loop is None else self._loop.make_closure(make, *arguments)

    def _call_hooks(
        self, original: Handler, trainer: Any, name: str, *rest: Any, **keys: Any
    ) -> Any:
        if self._loop is not None:
            self._loop.before_hooks(name, rest)
        return original(trainer, name, *rest, **keys)


_adapter_for = functools.cache(_Adapter)


def _live(stock: property, live: Any) -> property:
    def get(strategy: Any) -> Any:
        is_ours = _session.has_joined() and dist.is_initialized()
        return live(strategy) if is_ours else stock.__get__(strategy)

    return property(get)


def _root_device(stock: Any, strategy: Any) -> torch.device:
    """A spare's LOCAL_RANK is past the devices that the script has asked for."""
    devices, index = strategy.parallel_devices, strategy.local_rank
    if not devices or index < len(devices):
        return stock(strategy)
    return devices[0] if devices[0].type == "cpu" else torch.device(devices[0].type, index)


def _as_section(name: str, original: Handler, trainer: Any, /, *rest: Any, **keys: Any) -> Any:
    """Lightning moves the model to the CPU after each call, but protected memory cannot move."""
    training = _session.training()
    if training is None or _session.current().is_in_call or trainer.lightning_module is None:
        return _loop.as_section(name, functools.partial(original, trainer, *rest, **keys))

    def call() -> Any:
        try:
            return original(trainer, *rest, **keys)
        finally:
            _move(trainer, trainer.strategy.root_device)

    before = trainer.lightning_module.device
    _move(trainer, trainer.strategy.root_device)
    try:
        return _loop.as_section(name, call)
    finally:
        _move(trainer, before)


def _move(trainer: Any, device: torch.device) -> None:
    if trainer.lightning_module.device != device:
        trainer.lightning_module.to(device)
        for optimizer in trainer.optimizers:  # A load puts each state where its parameter is.
            optimizer.load_state_dict(_state_of(optimizer))


def _state_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    with _session.current().at(_session.Stage.library):
        return optimizer.state_dict()


def _prepare_data(original: Handler, connector: Any) -> None:
    if not (_session.has_joined() and dist.is_initialized()):
        return original(connector)
    with _session.job().long_phase("prepare_data()", _LONGEST_PREPARATION):
        original(connector)
        dist.barrier()
    return None


def _dealing(trainer: Any) -> dict[str, int]:
    """Training data is dealt to the slots, and other data to the present ranks."""
    size = _session.job().options.world_size if trainer.training else dist.get_world_size()
    return {"num_replicas": size, "rank": min(dist.get_rank(), size - 1)}


def _deal_loader(original: Handler, connector: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Deals the script's own DistributedSampler anew, which may be from before a resize."""
    loader = original(connector, *arguments, **keywords)
    sampler: Any = distributed_sampler_of(loader) if isinstance(loader, DataLoader) else None
    if type(sampler) is DistributedSampler and _session.has_joined() and _session.job().generation:
        settings = {name: vars(sampler)[name] for name in ("shuffle", "seed", "drop_last")}
        dealt = DistributedSampler(sampler.dataset, **_dealing(connector.trainer), **settings)
        vars(sampler).update(vars(dealt), epoch=sampler.epoch)
    return loader


def _file_existed(original: Handler, callback: Any, path: Any, trainer: Any) -> bool:
    """Gives a redone section the answer that its first attempt got. Otherwise ModelCheckpoint would
    take the aborted attempt's file for another run's, and add "-v1" to the name."""
    if _session.training() is None:
        return bool(original(callback, path, trainer))
    job, answer = _session.job(), None
    if job.rank == 0:
        key, exists = f"lightning/{job.step}.{job.sections}/{path}", callback._fs.exists(path)
        answer = job.store(StoreOp.compare_set, key, b"1" if exists else b"0")
    return bool(trainer.strategy.broadcast(answer) == b"1")


def _keep_csv_file(original: Handler, writer: Any) -> None:
    """A new writer deletes the file of metrics. That of a new rank 0 goes on with it instead."""
    if not (_session.has_joined() and _session.job().step > 0):
        original(writer)


def _append_to_csv_file(original: Handler, writer: Any) -> None:
    """Another worker may have been rank 0 since this one last wrote, and have added columns."""
    if writer.metrics and writer._fs.isfile(path := writer.metrics_file_path):
        with writer._fs.open(path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
    original(writer)

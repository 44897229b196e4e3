"""Protects Megatron-LM's `pretrain()`, and gives it MindSpeed's flags. It knows megatron-core 0.21.

Megatron sets everything up as usual, but gets the mesh's groups and Regroup's optimizer. Its loop
over the iterations is then replaced by `PretrainLoop`. Megatron goes on counting with the number of
data-parallel ranks that the job began with, so its global batch and its schedule never change.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from regroup import MeshShape, UsageError
from regroup.torch import _flags
from regroup.torch._compat import Handler, intercept
from regroup.torch.backend import _registration, _session
from regroup.torch.trainers import _loop, _megatron_options, _resumption
from regroup.torch.trainers._attributes import overriding
from regroup.torch.training._training import Training

_HOOKS = {
    "train": "forward_step_func, train_data_iterator, model, optimizer, opt_param_scheduler, "
    "config, checkpointing_context, run_eval, callback_manager",
    "train_step": "forward_backward_func, iteration",
    "training_log": "is_first_iteration, num_microbatches, seqlen_squared_sum_in_batch",
    "evaluate": "is_test",
    "get_megatron_optimizer": "config_overrides",
    "build_train_valid_test_data_loaders": "build_train_dataloader",
    "checkpoint_and_decide_exit": "callback_manager",
    "post_training_step_callbacks": "prof",
    "consume_seqlen_stats_in_iteration": "",
    "_should_compute_params_norm": "",
}
# Arguments of `train` with which a script takes over a part of the loop.
_OWN_PARTS = ("pg_collection", "p2p_communicator", "run_train_loop_without_updates")


def install(module: Any = None) -> None:
    """Call it before the script parses its arguments."""
    _adapter_for(module or importlib.import_module("megatron.training.training"))


class _LoopReached(Exception):
    """Leaves Megatron's `train` once that has prepared for its loop."""


class _Adapter:
    """The patches of Megatron's module `training`. They all run on the training thread."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._slots = 0  # The number of data-parallel ranks that the job began with.
        self._loop: _loop.Loop | None = None
        self._load: Callable[[], tuple[int, float]] | None = None  # The script's load_checkpoint.
        self._test_start: int | None = None  # `consumed_valid_samples` when the test began.
        intercept(
            importlib.import_module("megatron.training.arguments"),
            "add_megatron_arguments",
            lambda original, parser: _flags.add_arguments(original(parser)),
        )
        intercept(stock, "initialize_megatron", self._initialize)

    # Set-up.

    def _initialize(self, original: Handler, /, **keywords: Any) -> Any:
        stock, core = self._stock, importlib.import_module("megatron.core")
        _loop.require_hooks("megatron-core", core.__version__, "0.21", {stock: _HOOKS})
        config = self._config = stock.get_run_config()
        if config.validation.skip_train:
            return original(**keywords)
        if keywords.get("skip_model_parallel_init") or _session.has_joined():
            raise UsageError(
                "Regroup can protect one pretrain(), which must make all groups itself"
            )
        _megatron_options.refuse_unsupported(config, stock.get_args())
        _megatron_options.hand_over(config)
        _flags.apply_arguments(stock.get_args())
        _session.before_join(functools.partial(_megatron_options.adjust, config))
        _registration.replace_all_backends()
        self._slots = config.get_batch_parallel_size()
        intercept(type(config), "get_batch_parallel_size", lambda *_: self._slots)
        intercept(core.parallel_state, "initialize_model_parallel", self._make_groups)
        intercept(core.Timers, "log", _log_timers)
        for name, handler in (
            ("get_megatron_optimizer", self._make_optimizer),
            ("load_checkpoint", self._load_checkpoint),
            ("build_train_valid_test_data_iterators", self._make_iterators),
            ("get_forward_backward_func", self._make_schedule),
            ("train", self._train),
            ("evaluate_and_print_results", self._evaluate),
            ("save_checkpoint_and_time", self._save),
            ("print_rank_last", self._print),
            ("get_tensorboard_writer", self._get_writer),
            ("get_wandb_writer", self._get_writer),
        ):
            intercept(stock, name, handler)
        return original(**keywords)

    def _make_groups(self, original: Handler, tp: int, pp: int, virtual: Any, **keys: Any) -> Any:
        from regroup.torch.megatron import _making_mesh_groups
        from regroup.torch.trainers._megatron_data import count_microbatches

        session, args, config = _session.current(), self._stock.get_args(), self._config
        cp, ep = keys["context_parallel_size"], keys["expert_model_parallel_size"]
        session.set_mesh(
            MeshShape(tp=tp, cp=cp, ep=ep, pp=pp, order=keys["order"], virtual_stages=virtual or 1)
        )
        args.rank, args.world_size = session.job.rank, session.job.world_size
        most = session.job.options.max_world_size // (tp * cp * pp)
        if config.validation.eval_iters and most > count_microbatches(is_training=False):
            raise UsageError(f"an evaluation has too few microbatches for {most} replicas")
        Training(count_microbatches(is_training=True))
        with _making_mesh_groups():
            return original(tp, pp, virtual, **keys)

    def _make_optimizer(self, original: Handler, config: Any, chunks: Any, **keys: Any) -> Any:
        from megatron.core.optimizer import _get_param_groups

        from regroup.torch.trainers._megatron_checkpoints import CheckpointedOptimizer

        # The stages exchange their kinds of groups. Unlike the world, a pipeline keeps its size, so
        # that can be replayed to a late worker.
        stages = _registration.group("pp")
        groups = _get_param_groups(chunks, config, keys["config_overrides"], stages)
        make_stock = functools.partial(original, config, chunks, **keys)
        return CheckpointedOptimizer(_loop.protected_training(), config, chunks, groups, make_stock)

    def _load_checkpoint(
        self, original: Handler, model: Any, optimizer: Any, scheduler: Any, **keys: Any
    ) -> Any:
        """A worker that starts late loads nothing, and gets the state from the job."""

        def load() -> Any:
            # The scheduler adds the steps that it loads to its own, and a load may be repeated.
            scheduler.step(-scheduler.num_steps)
            return original(model, optimizer, scheduler, **keys)

        self._load, results = load, [(0, 0)]

        def body() -> None:
            with optimizer.loading():
                results.append(load())
            if iteration := results[-1][0]:
                _resumption.propose(
                    _resumption.Checkpoint(str(self._config.checkpoint.load), iteration)
                )

        _session.current().once(body)
        return results[-1]

    def _make_iterators(self, _: Handler, provider: Any, **keywords: Any) -> Any:
        from regroup.torch.trainers._megatron_data import Batches

        if not keywords.get("build_train_dataloader", True):
            raise UsageError("Regroup cannot protect a pretrain() that has a next_train_iterator")
        train, valid, test = self._stock.build_train_valid_test_data_loaders(provider)
        is_cyclic = self._config.data.dataloader.dataloader_type == "cyclic"
        loaders = train, valid and valid[0], test
        return [None if each is None else Batches(each, self._slots, is_cyclic) for each in loaders]

    # Training.

    def _make_schedule(self, original: Handler, /, **keywords: Any) -> Any:
        """Gives Megatron's schedule this rank's share of the global batch."""
        from regroup.torch.trainers._megatron_data import count_microbatches, share_of

        schedule = original(**keywords)

        def run(*, data_iterator: Any, num_microbatches: int, **keys: Any) -> Any:
            state, is_training = self._stock.get_train_state(), not keys["forward_only"]
            count = count_microbatches(is_training=is_training)
            evaluated = state.consumed_valid_samples - (self._test_start or 0)
            for each in data_iterator if isinstance(data_iterator, list) else [data_iterator]:
                if each is not None:
                    each.seek(state.consumed_train_samples if is_training else evaluated, count)
            share = len(share_of(count))
            return schedule(data_iterator=data_iterator, num_microbatches=share, **keys)

        return run

    def _train(self, original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        from regroup.torch.trainers._megatron_loop import PretrainLoop

        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        if parts := [name for name in _OWN_PARTS if given.get(name)]:
            raise UsageError(f"Regroup cannot protect a pretrain() that has a {parts[0]}")
        callbacks = given["callback_manager"]
        trigger = callbacks.trigger

        def trigger_and_leave(event: str) -> None:
            trigger(event)
            if event == "on_train_start":
                raise _LoopReached

        # Regroup's optimizer gathers the weights, so Megatron has no hook to switch off.
        self._stock.should_disable_forward_pre_hook = lambda *_: False
        try:
            with overriding(callbacks, trigger=trigger_and_leave):
                original(*arguments, **keywords)
        except _LoopReached:
            pass
        loop = self._loop = PretrainLoop(given, self._load)
        loop.run()
        if writer := self._stock.get_tensorboard_writer():
            writer.flush()
        if loop.exits:
            sys.exit(0)
        state = self._stock.get_train_state()
        return state.iteration, state.num_floating_point_operations_so_far

    def _save(self, original: Handler, /, *arguments: Any, **keywords: Any) -> None:
        if _session.current().is_in_call:  # The loop has also made the save that follows it.
            original(*arguments, **keywords)

    def _evaluate(self, original: Handler, /, *arguments: Any, **keywords: Any) -> None:
        """After the loop, an evaluation is a section of its own."""
        evaluate = functools.partial(original, *arguments, **keywords)
        if self._loop is None or _session.current().is_in_call:
            return evaluate()

        def body() -> None:
            if keywords.get("is_test"):
                self._test_start = self._stock.get_train_state().consumed_valid_samples
            evaluate()

        return self._loop.once(body)

    def _print(self, original: Handler, message: str) -> None:
        report = functools.partial(original, message)
        report() if self._loop is None else self._loop.after_vote(report)

    def _get_writer(self, original: Handler) -> Any:
        from regroup.torch.trainers._megatron_loop import DeferredWriter

        writer = original()
        return DeferredWriter(self._loop, writer) if writer and self._loop else writer


_adapter_for = functools.cache(_Adapter)


def _log_timers(original: Handler, /, *arguments: Any, **keywords: Any) -> None:
    """It gathers a row from each rank, so at start-up it could not be replayed at another size."""
    log = functools.partial(original, *arguments, **keywords)
    log() if _session.current().is_in_call else _session.current().once(log)

"""The adapter for DeepSpeed's engine with ZeRO stage 1 or 2. It knows release 0.20."""

from __future__ import annotations

import sys
from typing import Any

from torch.nn import Module

from regroup import UsageError
from regroup._imports import when_imported
from regroup.torch._compat import intercept
from regroup.torch.backend._start_up import construct_wrapper
from regroup.torch.frameworks._zero import partition
from regroup.torch.training._adapter import Adapter
from regroup.torch.training._training import Training
from regroup.torch.training.state._protected import ProtectedState

_ENGINE_MODULE = "deepspeed.runtime.engine"
_COUNTERS = (
    "global_steps",
    "global_samples",
    "micro_steps",
    "skipped_steps",
    "_is_gradient_accumulation_boundary",
)
# What `DeepSpeedEngine.reset` uses of the ZeRO optimizer.
_NEEDED = (
    "ipg_buckets",
    "params_already_reduced",
    "averaged_gradients",
    "all_grad_tensors",
    "extra_large_param_to_reduce",
    "_release_ipg_buffers",
    "_release_preflattened_grad_buffers",
    "_backward_hook_state",
)


class DeepSpeedAdapter(Adapter):
    """`training.protect(engine)` protects its model, optimizer, scheduler and counters."""

    def __init__(self) -> None:
        when_imported(
            _ENGINE_MODULE,
            lambda stock: intercept(stock.DeepSpeedEngine, "__init__", construct_wrapper),
        )
        self._engines: dict[int, DeepSpeedEngine] = {}

    def parts_of(self, target: Any) -> list[Any] | None:
        stock = sys.modules.get(_ENGINE_MODULE)
        if stock is None or not isinstance(target, stock.DeepSpeedEngine):
            return None
        if reason := why_unsupported(target):
            raise UsageError(f"Regroup cannot protect this DeepSpeed engine: {reason}")
        own = self._engines.setdefault(id(target), DeepSpeedEngine(target))
        schedulers = [] if target.lr_scheduler is None else [target.lr_scheduler]
        return [target.module, target.optimizer.optimizer, own, *schedulers]

    def configure(self, training: Training, models: list[Module], others: list[Module]) -> None:
        engines = [each.engine for each in training._state.of_type(DeepSpeedEngine)]
        if not engines:
            return
        partition(training, [each.optimizer.dp_process_group for each in engines], [])
        accumulation = engines[0].gradient_accumulation_steps()
        training._settings.suggest_microbatches(accumulation * training.job.options.world_size)

        def check_boundaries() -> None:
            if any(map(_is_accumulating, engines)):
                training._guards.refuse_next(
                    "a step has ended in the middle of DeepSpeed's gradient accumulation, which a "
                    "fault would lose. Call engine.backward() and engine.step() once for each of "
                    "step.microbatches, and give Training no number of microbatches"
                )

        self._hook = training.job.after_update(check_boundaries)

    def reset(self, state: ProtectedState) -> None:
        for each in state.of_type(DeepSpeedEngine):
            each.reset()


def _is_accumulating(engine: Any) -> bool:
    if (is_boundary := engine._is_gradient_accumulation_boundary) is not None:
        return not is_boundary  # The script tells the engine where a step ends, as Accelerate does.
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def why_unsupported(engine: Any) -> str:
    zero, version = engine.optimizer, sys.modules["deepspeed"].__version__
    if (
        type(zero).__name__ != "DeepSpeedZeroOptimizer"
        or type(engine).__name__ != "DeepSpeedEngine"
    ):
        return "only ZeRO stages 1 and 2 are supported, with no pipeline"
    if zero.cpu_offload or engine.has_moe_layers or engine.torch_autocast_enabled():
        return "offload_optimizer, experts and torch_autocast are not supported"
    if missing := [name for name in _NEEDED if not hasattr(zero, name)]:
        return f"release {version} has no {missing[0]}. Regroup knows 0.20"
    return ""


class DeepSpeedEngine:
    """An engine's counters and loss scale. Checkpoints store them under the name of the class."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def state_dict(self) -> dict[str, Any]:
        scaler = vars(self.engine.optimizer.loss_scaler).items()
        return {
            "counters": {name: getattr(self.engine, name) for name in _COUNTERS},
            "scaler": {key: value for key, value in scaler if type(value) in (bool, int, float)},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, value in saved["counters"].items():
            setattr(self.engine, name, value)
        vars(self.engine.optimizer.loss_scaler).update(saved["scaler"])

    def reset(self) -> None:
        """Drops the gradients of an attempt, wherever on their way to the partitions they are."""
        engine, zero = self.engine, self.engine.optimizer
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero._release_preflattened_grad_buffers()
        zero.zero_grad()
        for table in (zero.averaged_gradients, zero.all_grad_tensors):
            table.update(dict.fromkeys(table))
        zero.extra_large_param_to_reduce.clear()
        zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)
        for parameters in zero.previous_reduced_grads.values():
            parameters.clear()
        zero.micro_step_id = -1
        zero._backward_hook_state.backward_active_depth = 0
        zero._backward_hook_state.reset_for_new_step()
        zero._hp_optimizer_states_linked = False  # Its views may be of tensors that are gone.
        engine.losses, engine._running_engine_step = None, False
        for timer in getattr(engine.timers, "timers", {}).values():
            timer.reset()

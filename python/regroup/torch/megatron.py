"""For a `megatron-core` training loop: groups that follow a resize, and Regroup's optimizer."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer.grad_scaler import ConstantGradScaler, DynamicGradScaler

from regroup import UsageError
from regroup.torch._compat import buffer_table
from regroup.torch._tensors import buffer
from regroup.torch.backend import _registration
from regroup.torch.frameworks._megatron import TrainerBuffers
from regroup.torch.mpu import _startup
from regroup.torch.training._step import Step
from regroup.torch.training._training import Training
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer

__all__ = ["DistributedOptimizer", "initialize"]

# The mesh's name for each group that Megatron makes, by Megatron's `group_desc`.
_GROUPS = {
    "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    "CONTEXT_PARALLEL_GROUP": "cp",
    "DATA_PARALLEL_GROUP": "dp",
    "DATA_PARALLEL_GROUP_WITH_CP": "dp-cp",
    "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
    "MODEL_PARALLEL_GROUP": "tp-pp",
    "EMBEDDING_GROUP": "embedding",
    "POSITION_EMBEDDING_GROUP": "position_embedding",
    "TENSOR_AND_CONTEXT_PARALLEL_GROUP": "tp-cp",
    "TENSOR_AND_DATA_PARALLEL_GROUP": "tp-dp",
    "TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP": "tp-dp-cp",
    "EXPERT_MODEL_PARALLEL_GROUP": "ep",
    "EXPERT_TENSOR_PARALLEL_GROUP": "expert_tp",
    "EXPERT_DATA_PARALLEL_GROUP": "expert_dp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "expert_tp-ep",
    "EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP": "expert_tp-ep-pp",
    "INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP": "world",
}
# Suffixes of descriptions under which Megatron makes a second group of the same ranks.
_VARIANT = re.compile(r"_(GLOO|AG|WITH_EGTP|WITH_GTP_REMAT)$")

# Globals of `parallel_state` that list a group's ranks. A resize makes them stale.
_RANK_LISTS = {
    "_TENSOR_MODEL_PARALLEL_GLOBAL_RANKS": "tp",
    "_CONTEXT_PARALLEL_GLOBAL_RANKS": "cp",
    "_DATA_PARALLEL_GLOBAL_RANKS": "dp",
    "_DATA_PARALLEL_GLOBAL_RANKS_WITH_CP": "dp-cp",
    "_PIPELINE_GLOBAL_RANKS": "pp",
    "_MODEL_PARALLEL_GLOBAL_RANKS": "tp-pp",
    "_EMBEDDING_GLOBAL_RANKS": "embedding",
    "_POSITION_EMBEDDING_GLOBAL_RANKS": "position_embedding",
    "_EXPERT_MODEL_PARALLEL_RANKS": "ep",
}

# Settings that Regroup's optimizer would otherwise ignore in silence.
_UNSUPPORTED = (
    "check_for_large_grads",
    "dsa_indexer_clip_grad",
    "embedding_min_norm",
    "grad_buffer_offload",
    "optimizer_cuda_graph",
    "use_layer_wise_distributed_optimizer",
    "use_precision_aware_optimizer",
    "optimizer_cpu_offload",
    "reuse_grad_buf_for_mxfp8_param_ag",
    "fp8_param_gather",
    "fp4_param_gather",
)


def initialize() -> None:
    """Runs Megatron's `initialize_model_parallel` for the job's mesh. Call `mpu.initialize` first.

    Megatron's groups are then the mesh's, so they stay right through a resize. This also seeds
    Megatron's CUDA generators.
    """
    shape = _startup.joined().job.mesh.shape
    if parallel_state.is_initialized():
        raise UsageError("Megatron has made its groups already, as lists that no resize can follow")
    if shape.split_rank is not None:
        raise UsageError("megatron-core has no split rank")
    with _making_mesh_groups():
        parallel_state.initialize_model_parallel(
            shape.tp,
            shape.pp,
            shape.virtual_stages if shape.virtual_stages > 1 else None,
            context_parallel_size=shape.cp,
            expert_model_parallel_size=shape.ep,
            order=shape.order,
        )
    if _startup.state.seeds is not None and torch.cuda.is_available():
        tensor_parallel.model_parallel_cuda_manual_seed(_startup.state.seeds.base)


@contextlib.contextmanager
def _making_mesh_groups() -> Iterator[None]:
    """Surrounds `initialize_model_parallel`, so that it gets the mesh's groups."""
    session = _startup.joined()
    job, shape = session.job, session.job.mesh.shape

    def name_of(description: str, ranks: list[int]) -> str | None:
        name = _GROUPS.get(_VARIANT.sub("", description))
        # The group of any axis of size 1 holds just this member, whatever its rank becomes.
        if name is None and len(ranks) == 1:
            name = next((a for a in ("cp", "ep", "pp", "tp") if getattr(shape, a) == 1), None)
        if name is not None and job.rank in ranks and job.group(name).ranks != ranks:
            raise UsageError(f"Megatron's {description} is {ranks}, which is not the mesh's {name}")
        return name

    with _registration.naming(name_of):
        yield

    def refresh_rank_lists() -> None:
        for variable, name in _RANK_LISTS.items():
            if getattr(parallel_state, variable, None) is not None:
                setattr(parallel_state, variable, job.group(name).ranks)

    session.after_recovery(refresh_rank_lists)


class DistributedOptimizer:
    """Replaces the result of `get_megatron_optimizer(config, model_chunks)`.

    The chunks must be wrapped in Megatron's DistributedDataParallel, whose buffers this optimizer
    reduces in place. It protects the chunks, its own state and Megatron's generators with
    `training`. Without `param_groups`, it groups the parameters as Megatron does. Use it from the
    training thread.
    """

    is_stub_optimizer = False

    def __init__(
        self,
        training: Training,
        config: Any,
        model_chunks: Sequence[torch.nn.Module],
        *,
        param_groups: Iterable[dict[str, Any]] | None = None,
        exact: bool = False,
    ) -> None:
        self.config, self.model_chunks = config, list(model_chunks)
        self._training, self._exact = training, exact
        self._gradients = TrainerBuffers(self.model_chunks).gradients
        first = self.model_chunks[0]
        for name in _UNSUPPORTED:
            if any(
                getattr(each, name, False) for each in (config, getattr(first, "ddp_config", 0))
            ):
                raise UsageError(f"Regroup's optimizer does not support {name}")
        if math.isfinite(getattr(config, "grad_norm_skip_threshold", math.inf)):
            raise UsageError("Regroup's optimizer does not support grad_norm_skip_threshold")
        for owner, name in ((first.config, "use_mup"), (config, "rmsnorm_weight_decay_mult")):
            if param_groups is None and getattr(owner, name, None) not in (None, False):
                raise UsageError(f"with {name}, give Regroup's optimizer the param_groups")
        self._refuses_nan = getattr(getattr(first, "ddp_config", 0), "check_for_nan_in_grad", False)
        self._is_per_token = getattr(first.config, "calculate_per_token_loss", False)
        if exact and (self._is_per_token or training.job.mesh.shape.ep > 1):
            raise UsageError(
                "exact mode needs each microbatch's gradient by itself, which neither "
                "calculate_per_token_loss nor expert parallelism gives"
            )
        optimizer_class, defaults = _optimizer_of(config)
        self.optimizer = ReplicaOptimizer(
            _param_groups(config, self.model_chunks) if param_groups is None else param_groups,
            optimizer_class,
            buffers=self.model_chunks,
            max_norm=config.clip_grad if config.clip_grad > 0 else None,
            exact=exact,
            **defaults,
        )
        self.grad_scaler = _scaler(config)
        self._one = torch.ones(1, device=self._gradients[0].device)
        self._on_start = training.job.on_start(self._tie_embeddings)
        self._forget_first_tying()
        training.protect(*self.model_chunks, self.optimizer)
        training.protect(ParallelGenerators(), per_rank=True)
        training.protect(RouterBiases(self.model_chunks))
        if self.grad_scaler is not None:
            training.protect(self.grad_scaler)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def get_parameters(self) -> list[torch.Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def get_loss_scale(self) -> torch.Tensor:
        return self._one if self.grad_scaler is None else self.grad_scaler.scale

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return self.get_loss_scale() * loss

    def accumulate(self) -> None:
        """In exact mode, give the schedule one microbatch at a time, and call this after each."""
        if not self._exact:
            raise UsageError(
                "accumulate() is for exact mode; give the schedule step.passes at once"
            )
        self.optimizer.accumulate(self._step())

    def step(self) -> tuple[bool, float | None, int | None]:
        """Returns whether there is an update, the gradient's norm, and its number of zeros.

        The parameters change after the step's vote, with the learning rate as it is now.
        """
        step = self._step()
        # Reading a scale waits for the device, which is then idle while the reductions start.
        scale = 1.0 if self.grad_scaler is None else self.grad_scaler.scale.item()
        loss_scale = scale * self._rescale_gradients(step)
        result = self.optimizer.step(step, loss_scale=loss_scale)
        if result.skipped and self._refuses_nan:
            raise RuntimeError("a gradient is not finite, and check_for_nan_in_grad is set")
        if self.grad_scaler is not None:
            self.grad_scaler.update(result.skipped)
        if result.skipped:
            return False, None, None
        zeros = self.optimizer._count_zeros() if self.config.log_num_zeros_in_grad else 0
        return True, result.gradient_norm, zeros

    def reload_model_params(self, state_dict: Any = None) -> None:
        """Has nothing to do, since the first run copies the parameters to the master weights."""
        if self.optimizer._shards:
            raise UsageError("weights must be loaded before the first run()")

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def sharded_state_dict(self, *_: object, **__: object) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def _step(self) -> Step:
        if self._training.current_step is None:
            raise UsageError("the optimizer can be used only in the body given to Training.run()")
        return self._training.current_step

    def _rescale_gradients(self, step: Step) -> float:
        """Gives every rank's gradients the same scale, and returns that scale.

        ReplicaOptimizer expects the plain sum of the microbatches' gradients. But Megatron's
        schedule has divided by this rank's number of passes, which after a resize may differ by
        rank.
        """
        mesh = self._training.job.mesh
        if self._is_per_token:  # Megatron has divided by the global batch's tokens instead.
            return 1 / step.global_microbatches
        if self._exact:
            return mesh.shape.cp
        most = -(-step.global_microbatches // mesh.dp)
        if step.passes != most:
            for each in self._gradients:
                each.mul_(step.passes / most)
        return mesh.shape.cp / most

    def _tie_embeddings(self) -> None:
        """Copies the first stage's embedding to the other stages that share it.

        Megatron does so in a start-up collective, which is too large to replay to a replacement. So
        it is done again when the job first fills its state.
        """
        group = self._training.job.group("embedding")
        if not group.is_member or group.size == 1:
            return
        for parameter in self._embeddings():
            first = parameter.detach().clone()
            group.broadcast(buffer(first.view(-1)), 0)
            parameter.detach().copy_(first)

    def _forget_first_tying(self) -> None:
        """Only `_tie_embeddings` makes up for a start-up result that is too large to replay. The
        wrapper has since moved the weights, so their address no longer tells which one that is."""
        group: Any = parallel_state.get_embedding_group(check_initialized=False)
        for parameter in self._embeddings() if hasattr(group, "core") else ():
            self._training._session.record.forget_large(group.core, parameter.numel())

    def _embeddings(self) -> list[torch.Tensor]:
        return [each for each in self.get_parameters() if getattr(each, "shared_embedding", False)]


class ParallelGenerators:
    """The generators in Megatron's tracker, which dropout in tensor-parallel regions uses.

    Checkpoints store this state under the name of the class, so the name must stay.
    """

    def state_dict(self) -> dict[str, torch.Tensor]:
        states = tensor_parallel.get_cuda_rng_tracker().get_states()
        return {name: _state_of(state) for name, state in states.items()}

    def load_state_dict(self, saved: dict[str, torch.Tensor]) -> None:
        tracker = tensor_parallel.get_cuda_rng_tracker()
        states = tracker.get_states()
        for name, state in saved.items():
            is_graph_safe = isinstance(states.get(name), torch.Generator)
            states[name] = states[name].set_state(state) if is_graph_safe else state
        if saved:
            tracker.set_states(states)


class RouterBiases:
    """The routers' expert biases, as state that is the same on every rank.

    They are buffers, which would be protected for each rank. But a rank that growth adds needs the
    shared values too. Checkpoints store this state under the name of the class.
    """

    def __init__(self, chunks: list[torch.nn.Module]) -> None:
        modules = (module for chunk in chunks for module in chunk.modules())
        self._routers = [
            each for each in modules if buffer_table(each).get("expert_bias") is not None
        ]
        # Megatron would convert the bias to float32 in the first forward pass.
        for each in self._routers:
            each.expert_bias.data = each.expert_bias.float()

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return {"biases": [each.expert_bias for each in self._routers]}

    def load_state_dict(self, saved: dict[str, list[torch.Tensor]]) -> None:
        for router, bias in zip(self._routers, saved["biases"], strict=True):
            router.expert_bias.copy_(bias)


def _state_of(state: torch.Tensor | torch.Generator) -> torch.Tensor:
    return state.get_state() if isinstance(state, torch.Generator) else state


def _optimizer_of(config: Any) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    if config.lr is None:
        raise UsageError("the OptimizerConfig has no lr")
    defaults = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.optimizer == "sgd":
        return torch.optim.SGD, defaults | {"momentum": config.sgd_momentum}
    if config.optimizer != "adam":
        raise UsageError(f"the optimizer must be 'adam' or 'sgd', not {config.optimizer!r}")
    is_decoupled = getattr(config, "decoupled_weight_decay", True)
    defaults |= {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}
    return torch.optim.AdamW if is_decoupled else torch.optim.Adam, defaults


def _scaler(config: Any) -> Any:
    if config.loss_scale and (config.fp16 or config.bf16):
        return ConstantGradScaler(config.loss_scale)
    if not config.fp16:
        return None
    return DynamicGradScaler(
        initial_scale=config.initial_loss_scale,
        min_scale=config.min_loss_scale,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=config.loss_scale_window,
        hysteresis=config.hysteresis,
    )


def _param_groups(config: Any, chunks: list[torch.nn.Module]) -> list[dict[str, Any]]:
    """Groups the parameters as Megatron does, with the keys that its scheduler reads.

    Megatron's own function communicates, which a replacement could not repeat.
    """
    named_by_kind: dict[tuple[bool, bool], list[tuple[str, torch.Tensor]]] = {}
    for index, chunk in enumerate(chunks):
        for name, parameter in chunk.named_parameters(f"chunk{index}" if len(chunks) > 1 else ""):
            is_embedding = getattr(parameter, "is_embedding_or_output_parameter", False)
            key = (_decays(config, name, parameter), is_embedding and bool(config.decoupled_lr))
            if parameter.requires_grad:
                named_by_kind.setdefault(key, []).append((name, parameter))

    groups = []
    for (decays, is_decoupled), named in named_by_kind.items():
        max_lr, min_lr = config.lr, config.min_lr
        if is_decoupled:
            max_lr = config.decoupled_lr
            min_lr = min_lr if config.decoupled_min_lr is None else config.decoupled_min_lr
        groups.append(
            {
                "params": named,
                "lr": max_lr,
                "weight_decay": config.weight_decay * decays,
                "max_lr": max_lr,
                "wd_mult": float(decays),
                "lr_mult": 1.0,
                "is_decoupled_lr": is_decoupled,
                "default_config": not is_decoupled,
            }
            | ({} if min_lr is None else {"min_lr": min_lr})
        )
    return groups


def _decays(config: Any, name: str, parameter: torch.Tensor) -> bool:
    if getattr(config, "apply_wd_to_qk_layernorm", False) and re.search(r"[qk]_layernorm\.", name):
        return True
    return parameter.dim() != 1 and not name.endswith(".bias")

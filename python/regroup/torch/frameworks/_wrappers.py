"""What PyTorch's data-parallel wrappers need around a recovery."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import regroup
from regroup import MeshShape, UsageError
from regroup.torch._generators import generator_of
from regroup.torch._tensors import is_distributed
from regroup.torch.backend._process_group import ProcessGroup

# What Megatron's routers count through a step, and clear only at its end.
_ROUTER_COUNTS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")


def is_fsdp(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def outermost_fsdp(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    if not is_fsdp(model):
        for child in model.children():
            yield from outermost_fsdp(child)
    elif hasattr(model, "reset_iter_state"):
        yield model
    else:
        raise UsageError("FSDP cannot recover in this PyTorch, which lacks reset_iter_state()")


def reset(modules: Iterable[torch.nn.Module]) -> None:
    """Forgets the pass that a fault has cut short. See `Replicated` for DDP."""
    for module in modules:
        if is_fsdp(module) and module._get_fsdp_state()._is_root:
            _reset_fsdp(module)
        for key in _ROUTER_COUNTS if module._buffers else ():
            if module._buffers.get(key) is not None and key in module._non_persistent_buffers_set:
                module._buffers[key].zero_()


def reshard(modules: Iterable[torch.nn.Module]) -> None:
    """After a forward pass alone, FSDP leaves gathered copies in the place of some parameters. What
    a script then wrote to those would depend on whether a recovery had come between."""
    for module in filter(is_fsdp, modules):
        module.reshard()


class Replicated:
    """Keeps one DistributedDataParallel module's reducer fit for the next pass."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        if not isinstance(ddp.process_group, ProcessGroup):
            raise UsageError('DistributedDataParallel must use a group of the "regroup" back end')
        if ddp.mixed_precision is not None or ddp._delay_all_reduce_params:
            raise UsageError(
                "DistributedDataParallel cannot recover with mixed_precision or "
                "delay_all_reduce_named_params; torch.autocast works"
            )
        self._ddp = weakref.ref(ddp)
        self.parameters: list[torch.Tensor] = []
        self._trained: list[bool] | None = None  # Which of them the reducer was built for.
        self._buckets: dict[int, list[int]] = {}  # As a hook with state has last seen them.

    def rescan(self) -> None:
        """Between calls, where the script may have given the module other parameters."""
        ddp = self._ddp()
        parameters = [] if ddp is None else list(ddp.module.parameters())
        if list(map(id, parameters)) != list(map(id, self.parameters)):
            self.parameters, self._trained = parameters, None

    def reset(self) -> None:
        """A fault wedges the reducer, and its buckets are no longer those that a newcomer makes."""
        self._trained = None
        if (ddp := self._ddp()) is not None:
            # After no_sync(), survivors would skip a broadcast that a newcomer makes.
            ddp.require_forward_param_sync = True

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        """A reducer covers the parameters that were not frozen when it was built, and no others."""
        trained = [each.requires_grad for each in self.parameters]
        if trained != self._trained and (any(trained) or self._trained is None):
            self._trained = trained
            self._renew(ddp)

    def _renew(self, ddp: DistributedDataParallel) -> None:
        parameters, sparse = ddp._build_params_for_reducer()
        if not parameters:
            return
        ddp._remove_autograd_hooks()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        # What a hook keeps for each bucket fits only the buckets that it was made for.
        buckets = [self._buckets[index] for index in sorted(self._buckets, reverse=True)]
        assign = dist._compute_bucket_assignment_by_size
        if sorted(index for bucket in buckets for index in bucket) == list(range(len(parameters))):
            sizes = [ddp.bucket_bytes_cap] * len(buckets)
            dist._compute_bucket_assignment_by_size = lambda *_: (buckets, sizes)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
        finally:
            dist._compute_bucket_assignment_by_size = assign
        ddp._has_rebuilt_buckets = False
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        numbers = {id(each): number for number, each in enumerate(parameters)}
        for hook, state in ddp._comm_hooks:
            watched = self._watching(hook, numbers) if _attributes(state) else hook
            dist._register_comm_hook(ddp.reducer, state, watched)

    def _watching(self, hook: Callable[..., Any], numbers: dict[int, int]) -> Callable[..., Any]:
        def watched(state: object, bucket: dist.GradBucket) -> Any:
            if bucket.index() == 0:
                self._buckets = {}
            self._buckets[bucket.index()] = [numbers[id(each)] for each in bucket.parameters()]
            return hook(state, bucket)

        return watched

    def hook_state(self) -> list[Any]:
        """That of its communication hook, such as PowerSGD's errors, which differ by rank."""
        states = [
            {key: _get(value) for key, value in _attributes(state).items()}
            for state in self._hook_states()
        ]
        return [self._buckets, states]

    def put_hook_state(self, saved: list[Any]) -> None:
        self._buckets, states = saved
        for state, values in zip(self._hook_states(), states):
            own = _attributes(state)
            for key in own.keys() - values.keys() if isinstance(state, dict) else ():
                del state[key]
            for key, value in values.items():
                if (generator := generator_of(own.get(key))) is not None:
                    generator.put(value)
                elif isinstance(state, dict):
                    state[key] = value
                else:
                    setattr(state, key, value)

    def _hook_states(self) -> list[Any]:
        ddp = self._ddp()
        return [] if ddp is None else [state for _, state in ddp._comm_hooks]


def _attributes(state: Any) -> dict[Any, Any]:
    """What a hook's state object holds that is data."""
    if state is None or isinstance(state, dist.ProcessGroup):
        return {}
    if isinstance(state, dict):
        held = state
    else:
        slots = (name for kind in type(state).__mro__ for name in getattr(kind, "__slots__", ()))
        held = {name: getattr(state, name) for name in slots if hasattr(state, name)}
        held |= getattr(state, "__dict__", {})
    no_data = dist.ProcessGroup | torch.futures.Future | torch.cuda.Stream | torch.dtype
    return {k: v for k, v in held.items() if not (callable(v) or isinstance(v, no_data))}


def _get(value: Any) -> Any:
    generator = generator_of(value)
    return value if generator is None else generator.get()


def _reset_fsdp(root: torch.nn.Module) -> None:
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for group in state._fsdp_param_groups:
            group._all_gather_result = None  # Waiting for it would raise the old fault.
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
    root.reset_iter_state()


def adopt_mesh(job: regroup.Job, parameters: Iterable[torch.Tensor]) -> None:
    """Lays the job out as FSDP has: a shard of the model is a tp place, and its copies are dp."""
    spread = {(p.device_mesh, p.placements) for p in parameters if is_distributed(p)}
    if not spread:
        return
    mesh = next(iter(spread))[0]
    is_hybrid = mesh.ndim == 2 and all(places[0].is_replicate() for _, places in spread)
    is_known = (
        all(other == mesh for other, _ in spread)
        and (mesh.ndim == 1 or is_hybrid)
        and mesh.mesh.flatten().tolist() == list(range(job.world_size))
    )
    if not is_known and job.mesh.shape == MeshShape():
        raise UsageError(
            "the parameters' DeviceMesh must be all ranks in order, as (shard,) or "
            "(replicate, shard); for any other, call regroup.torch.job().set_mesh() first"
        )
    # A newcomer already sees the job's mesh, but has to declare it all the same.
    shape = MeshShape(tp=mesh.size(mesh.ndim - 1))
    if not is_known or job.mesh.shape not in (MeshShape(), shape):
        return
    job.set_mesh(shape)
    if is_hybrid:
        # The mesh's groups are lists of ranks, and a resize moves members to other ranks.
        for dimension, name in enumerate(("dp", "tp")):
            if mesh.get_group(dimension) is not dist.group.WORLD:
                mesh.get_group(dimension).core = job.group(name)


def shard_group(models: Iterable[torch.nn.Module]) -> dist.ProcessGroup | None:
    """The ranks that share one FSDP model between them. Each trains on samples of its own."""
    for module in (each for model in models for each in model.modules() if is_fsdp(each)):
        for group in module._get_fsdp_state()._fsdp_param_groups:
            return getattr(group.mesh_info, "shard_process_group", None)
    return None

"""Reads a mesh from another library's `mpu` object."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from regroup import Mesh, MeshShape, UsageError

# The names that libraries have used for each axis, newest first. The newest name that an object has
# must win: Megatron and DeepSpeed's pipeline grid both have a newer name for tp, and use "model" to
# mean tp and pp together.
_NAMES = {
    "tp": ("tensor_model", "slice", "model"),
    "cp": ("context",),
    "ep": ("expert_model",),
    "dp": ("data",),
    "pp": ("pipeline_model", "pipe"),
}


def mesh_of(mpu: Any = None) -> Mesh:
    """The mesh that an `mpu` object describes, under any of Megatron's or DeepSpeed's names.

    An axis that the object has no accessor for has size 1. The order of the axes is inferred from
    the object's groups. With no object, every rank is data-parallel.
    """
    world = dist.get_world_size() if dist.is_initialized() else None
    if mpu is None:
        return Mesh(world or 1)
    sizes = {axis: _ask_axis(mpu, axis, "world_size") for axis in _NAMES}
    if all(size is None for size in sizes.values()):
        raise UsageError(
            f"{getattr(mpu, '__name__', type(mpu).__qualname__)} is no mpu: it has no "
            "get_tensor_model_parallel_world_size(), nor another name for a parallel size"
        )
    tp, cp, ep, dp, pp = (size or 1 for size in sizes.values())
    world = world or tp * cp * dp * pp
    if sizes["dp"] and world != tp * cp * dp * pp:
        raise UsageError(
            f"the mpu has tp * cp * dp * pp = {tp} * {cp} * {dp} * {pp}, but the world is {world}"
        )
    if _call(mpu, "get_expert_tensor_parallel_world_size") not in (None, tp):
        raise UsageError("a mesh splits experts over as many tensor ranks as other layers")

    shape = functools.partial(
        MeshShape,
        tp=tp,
        cp=cp,
        ep=ep,
        pp=pp,
        virtual_stages=_call(mpu, "get_virtual_pipeline_model_parallel_world_size") or 1,
        split_rank=_call(mpu, "get_pipeline_model_parallel_split_rank"),
    )
    mesh = Mesh(world, shape())
    return _ordered(mpu, world, shape) if dist.is_initialized() else mesh


def _ordered(mpu: Any, world: int, shape: Callable[..., MeshShape]) -> Mesh:
    """Tries each order of the axes, Megatron's default first, until this rank's groups match."""
    groups = {axis: _ask_axis(mpu, axis, "group") for axis in _NAMES}
    theirs = {
        axis: dist.get_process_group_ranks(group)
        for axis, group in groups.items()
        if isinstance(group, dist.ProcessGroup)
    }
    for axes in itertools.permutations(_NAMES):
        try:
            ordered = Mesh(world, shape(order="-".join(axes)))
        except UsageError:
            continue  # In this order the dense and expert grids have different stages.
        if all(ordered.group_of(axis, dist.get_rank()) == theirs[axis] for axis in theirs):
            return ordered
    raise UsageError(f"no order of the axes gives the mpu's groups, {theirs}")


def _ask_axis(mpu: Any, axis: str, what: str) -> Any:
    names = (f"get_{name}_parallel_{what}" for name in _NAMES[axis])
    return next((getattr(mpu, name)() for name in names if hasattr(mpu, name)), None)


def _call(mpu: Any, name: str) -> Any:
    return getattr(mpu, name)() if hasattr(mpu, name) else None

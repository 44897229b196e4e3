"""The adapter for FSDP2, `torch.distributed.fsdp.fully_shard`."""

import math
from collections.abc import Iterator

import torch
from torch.nn import Module

from regroup import Job, MeshShape, Registration, UsageError
from regroup.torch._compat import (
    fsdp_shard_groups,
    is_distributed,
    is_fsdp,
    local,
    reset_fsdp,
    settle_fsdp,
)
from regroup.torch.frameworks._device_mesh import follow_resizes, track_slices
from regroup.torch.training._adapter import Adapter
from regroup.torch.training._guards import watch_passes
from regroup.torch.training._training import Training
from regroup.torch.training.state._protected import ProtectedState


class FsdpAdapter(Adapter):
    """Derives the job's mesh from the model's, and resets FSDP's buffers after a fault."""

    def __init__(self) -> None:
        track_slices()

    def averages_gradients(self, module: Module) -> bool:
        return is_fsdp(module)

    def configure(self, training: Training, models: list[Module], others: list[Module]) -> None:
        if any(is_fsdp(each) for model in others for each in model.modules()):
            raise UsageError("an FSDP module is not protected. Give it to training.protect()")
        sharded = [each for model in models for each in model.modules() if is_fsdp(each)]
        for each in sharded:
            each.reshard()  # A forward pass alone leaves gathered copies in place of the shards.
            settle_fsdp(each)
        self._follower = _adopt_mesh(training.job, models)
        groups = (group for each in sharded for group in fsdp_shard_groups(each))
        training._data_ranks.shard_group = next(groups, None)
        for root in (each for model in models for each in _outermost(model)):
            watch_passes(root)
            training._state.wrappers.add(root)
            training._state.has_swapped_parameters = True
            # There is nothing to reset yet. It tries the names that a fault needs.
            reset_fsdp(root)

    def before_declare(self, training: Training) -> None:
        """FSDP cannot change a model's shards in process. But a script whose mesh is simply all ranks
        runs at any size, so the launcher may start it again with another."""
        job, state = training.job, training._state
        models = state.of_type(Module)
        sharded = [each for model in models for each in model.parameters() if is_distributed(each)]
        is_flat = all(
            e.device_mesh.ndim == 1 and e.device_mesh.size() == job.world_size for e in sharded
        )
        if not (sharded and is_flat and training._data_ranks.shard_group) or job.mesh.dp != 1:
            return
        if training._settings.needs_first_size:
            return
        ranks, most = job.world_size, training._settings.microbatches

        def allow(*_: object) -> None:
            # The script may derive its microbatches from the size, and only a step fixes them.
            keeps_size = job.step == 0 and training._settings.is_batch_given
            job.allow_resize_by_restart(ranks if keeps_size else _least_ranks(state, ranks), most)

        job.allow_resize_by_restart(1, most)
        self._hook = job.before_recovery(allow)

    def after_section(self, state: ProtectedState) -> None:
        """After a forward pass with no backward pass, FSDP leaves gathered copies in place of some
        parameters. A recovery would drop those copies, so the effect of a later write to them would
        depend on whether a recovery had come first. Resharding now gives every run the same one."""
        for module in filter(is_fsdp, state.modules.values()):
            module.reshard()

    def reset(self, state: ProtectedState) -> None:
        for module in filter(is_fsdp, state.modules.values()):
            reset_fsdp(module)


def _least_ranks(state: ProtectedState, ranks: int) -> int:
    """The fewest devices that the model fits on. Protected state and gradients are spread over them,
    and the rest of this rank's peak, such as activations, stays as it is."""
    tensors = [each for each in state.memory() if each.is_cuda]
    if not tensors:
        return 1
    gradients = (local(each).nbytes for each in state.parameters.all if each.requires_grad)
    spread = sum(each.nbytes for each in tensors) + sum(gradients)
    rest = max(torch.cuda.max_memory_reserved(tensors[0].device) - spread, 0)
    room = 0.95 * torch.cuda.get_device_properties(tensors[0].device).total_memory - rest
    return ranks if room <= spread else math.ceil(spread * ranks / room)


def _outermost(model: Module) -> Iterator[Module]:
    """The FSDP modules in `model` that no other FSDP module contains."""
    if not is_fsdp(model):
        for child in model.children():
            yield from _outermost(child)
    else:
        yield model


def _adopt_mesh(job: Job, models: list[Module]) -> Registration | None:
    """Gives the job the layout of the parameters' DeviceMesh: shards are tp, and replicas dp."""
    parameters = (each for model in models for each in model.parameters())
    spread = {(p.device_mesh, p.placements) for p in parameters if is_distributed(p)}
    if not spread:
        return None
    mesh = next(iter(spread))[0]
    is_hybrid = mesh.ndim == 2 and all(placements[0].is_replicate() for _, placements in spread)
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
    # A member that joins late already sees this shape in the job, but must still call set_mesh().
    shape = MeshShape(tp=mesh.size(mesh.ndim - 1))
    if not is_known or job.mesh.shape not in (MeshShape(), shape):
        return None
    job.set_mesh(shape)
    return follow_resizes(job, mesh) if is_hybrid else None

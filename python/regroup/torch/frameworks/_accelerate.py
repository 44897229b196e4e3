"""The adapter for Hugging Face's Accelerate. It knows release 1.16."""

from __future__ import annotations

import copy
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from regroup import UsageError
from regroup._imports import when_imported
from regroup.torch._compat import Handler, intercept
from regroup.torch.backend import _session
from regroup.torch.training._adapter import Adapter
from regroup.torch.training.data._prefetch import copy_of
from regroup.torch.training.state._protected import ProtectedState

# For each prepared loader, its dataset before Accelerate divided that among the ranks.
_whole_datasets = weakref.WeakKeyDictionary[Any, Any]()


def set_ranks(rank: int, size: int) -> None:
    """Accelerate keeps the rank and the size in two dictionaries that all its objects share."""
    from accelerate.state import AcceleratorState, PartialState

    for shared in (PartialState._shared_state, AcceleratorState._shared_state):
        if "num_processes" in shared:
            shared.update(process_index=rank, num_processes=size)


def loader_of_slot(prepared: Any, slot: int, slots: int, epoch: int, skipped: int = 0) -> Any:
    """An iterable of the batches that `prepared` would give rank `slot` of `slots`. Unlike
    `prepared`, it does not communicate."""
    from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard

    prepared.set_epoch(epoch)
    prepared.rng_types = None
    if isinstance(prepared, DataLoaderDispatcher):
        return _Dealt(prepared, slot, slots)
    if isinstance(prepared.dataset, IterableDataset):
        loader = copy_of(prepared.base_dataloader)
        dataset = vars(loader)["dataset"] = copy.copy(prepared.dataset)
        if isinstance(dataset, IterableDatasetShard):
            dataset.num_processes, dataset.process_index = slots, slot
        elif slots > 1:
            dataset = _whole_datasets[prepared].shard(num_shards=slots, index=slot)
            dataset.set_epoch(epoch)
            vars(loader)["dataset"] = dataset
        return loader
    if skipped == 0 and getattr(prepared.batch_sampler, "process_index", 0) == slot:
        return prepared
    loader = sys.modules["accelerate"].skip_first_batches(prepared, skipped)
    shard = loader.batch_sampler.batch_sampler = copy.copy(prepared.batch_sampler)
    shard.process_index, loader.iteration = slot, epoch
    return loader


class _Dealt:
    """One slot's part of what a DataLoaderDispatcher deals out. There rank 0 reads a batch for each
    rank, joins them, and slices the whole evenly."""

    def __init__(self, dispatcher: Any, slot: int, slots: int) -> None:
        self._dispatcher, self._slot, self._slots = dispatcher, slot, slots
        self.dataset = copy.copy(dispatcher.dataset)

    def __iter__(self) -> Iterator[Any]:
        from accelerate.utils import concatenate, find_batch_size

        dispatcher, slots = self._dispatcher, self._slots
        cut = functools.partial(dispatcher.slice_fn, process_index=self._slot, num_processes=slots)
        loader = copy_of(dispatcher.base_dataloader)
        vars(loader)["dataset"] = self.dataset
        batches, first = iter(loader), None
        wanted = 1 if dispatcher.split_batches else slots
        while group := list(itertools.islice(batches, wanted)):
            if len(group) < wanted and dispatcher._drop_last:
                return
            whole = concatenate(group, dim=0)
            first = cut(whole, slice(0, slots)) if first is None else first
            size, rest = divmod(find_batch_size(whole), slots)
            if rest != 0 and not dispatcher._drop_last:
                whole, size = concatenate([whole, first], dim=0), size + 1
            yield cut(whole, slice(self._slot * size, (self._slot + 1) * size))


class _Shards(DistributedSampler[Any]):
    """A prepared loader's batches of indices, as a sampler that `Step.batches` can give any rank
    and epoch. Accelerate shuffles with one generator that runs on from epoch to epoch."""

    def __init__(self, prepared: Any) -> None:
        from accelerate.data_loader import BatchSamplerShard

        shard = prepared.batch_sampler
        self._shard = shard if isinstance(shard, BatchSamplerShard) else BatchSamplerShard(shard)
        super().__init__(prepared.dataset, self._shard.num_processes, self._shard.process_index)
        self._sampler: Any = vars(self._shard.batch_sampler).get("sampler", ())
        self._states: list[torch.Tensor] = []  # The generator's, at the start of each epoch.
        if "generator" in dir(self._sampler) and "set_epoch" not in dir(self._sampler):
            if self._sampler.generator is None:
                self._sampler.generator = torch.Generator().manual_seed(torch.initial_seed())
            self._states.append(self._sampler.generator.get_state())
            dist.broadcast(self._states[0], 0)

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.epoch)
        while self._states:
            sampler.generator.set_state(self._states[min(self.epoch, len(self._states) - 1)])
            if self.epoch < len(self._states):
                break
            list(sampler)
            self._states.append(sampler.generator.get_state())
        shard = copy.copy(self._shard)
        shard.num_processes, shard.process_index = self.num_replicas, self.rank
        return iter(list(shard))


class AccelerateAdapter(Adapter):
    """Protects all that an Accelerator has prepared, and keeps its rank and size true."""

    def __init__(self) -> None:
        self._sources = weakref.WeakKeyDictionary[Any, Any]()  # By prepared loader.
        self._is_in_use = False  # The script has protected an Accelerator.
        when_imported("accelerate.accelerator", self._patch)

    def parts_of(self, target: Any) -> list[Any] | None:
        module = sys.modules.get("accelerate.accelerator")
        if module is None or not isinstance(target, module.Accelerator):
            return None
        if target.gradient_accumulation_steps != 1:
            raise UsageError(
                "under Regroup a step does all of its accumulation. Leave Accelerate's "
                "gradient_accumulation_steps at 1, and give Training more microbatches"
            )
        if reason := why_unsupported(target):
            raise UsageError(f"this Accelerator cannot be protected: {reason}")
        self._is_in_use = True
        for loader in target._dataloaders:
            if loader not in self._sources:
                self._sources[loader] = _source_of(loader)
        return [
            *target._models,
            *(each.optimizer for each in target._optimizers),
            *(each.scheduler for each in target._schedulers),
            *([] if target.scaler is None else [target.scaler]),
            *target._custom_objects,
        ]

    def plain_loader(self, loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
        if not hasattr(loader, "base_dataloader"):
            return None
        if loader not in self._sources:
            raise UsageError("call training.protect(accelerator) after it has prepared this loader")
        from accelerate.utils import send_to_device

        device = _device()
        return self._sources[loader], functools.partial(send_to_device, device=device)

    def reset(self, state: ProtectedState) -> None:
        if "accelerate.state" in sys.modules:
            set_ranks(dist.get_rank(), dist.get_world_size())
            shared = sys.modules["accelerate.state"].GradientState._shared_state
            if shared:  # An iterator that a fault has cut short never signs off.
                sys.modules["accelerate.state"].GradientState().dataloader_references = [None]

    def _patch(self, module: Any) -> None:
        intercept(module, "prepare_data_loader", _note_dataset)
        intercept(module.Accelerator, "backward", self._backward)
        intercept(module.AcceleratedScheduler, "step", self._step_scheduler)

    def _backward(self, original: Handler, accelerator: Any, loss: Any, **keywords: Any) -> Any:
        training = _session.training()
        if not (self._is_in_use and training and (step := training.current_step)):
            return original(accelerator, loss, **keywords)
        scaled = loss if accelerator.scaler is None else accelerator.scaler.scale(loss)
        return step.backward(scaled, **keywords)

    def _step_scheduler(self, original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        """Accelerate steps a scheduler once for each rank. A resize must not change that pace."""
        training = _session.training()
        if not (self._is_in_use and training and training._state.is_declared):
            return original(*arguments, **keywords)
        set_ranks(dist.get_rank(), training._settings.slots)
        try:
            return original(*arguments, **keywords)
        finally:
            set_ranks(dist.get_rank(), dist.get_world_size())


def _has_known_sharding(accelerator: Any) -> bool:
    if accelerator.distributed_type.value == "DEEPSPEED":
        return accelerator.state.deepspeed_plugin.zero_stage in (1, 2)
    return bool(accelerator.is_fsdp2)


def why_unsupported(accelerator: Any, *, allows_sharding: bool = False) -> str:
    kind = accelerator.distributed_type.value
    if kind == "NO" and _session.has_joined() and _session.job().options.world_size > 1:
        return "Accelerate has found no device, so each rank trains alone; tell it to use the CPU"
    is_sharded = allows_sharding and _has_known_sharding(accelerator)
    if kind != "NO" and not kind.startswith("MULTI_") and not is_sharded:
        known = "DDP, FSDP2 and ZeRO stages 1 and 2 are" if allows_sharding else "DDP is"
        return f"it uses {kind}, and only {known} supported"
    config = getattr(accelerator, "parallelism_config", None)
    return "" if config is None else "it has a parallelism_config"


def _device() -> torch.device:
    return sys.modules["accelerate.state"].PartialState().device


def _source_of(prepared: Any) -> Any:
    if is_stream(prepared):
        return lambda slot, slots: loader_of_slot(prepared, slot, slots, 0)
    loader: DataLoader[Any] = copy_of(prepared.base_dataloader)
    vars(loader)["batch_sampler"] = _Shards(prepared)
    return loader


def is_stream(prepared: Any) -> bool:
    return isinstance(prepared.dataset, IterableDataset) or hasattr(prepared, "slice_fn")


def _note_dataset(original: Handler, loader: Any, /, *arguments: Any, **keywords: Any) -> Any:
    prepared = original(loader, *arguments, **keywords)
    _whole_datasets[prepared] = loader.dataset
    return prepared

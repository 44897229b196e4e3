"""The settings that a job keeps from its first launch, whatever a later launch's script says."""

from __future__ import annotations

import copy
import logging
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import regroup
from regroup import UsageError
from regroup.torch.training import _patches
from regroup.torch.training.state._optimizer_state import settings_of
from regroup.torch.training.state._parts import Values
from regroup.torch.training.state._protected import ProtectedState


def warn_of_overrides(job: regroup.Job, kept: dict[str, Any], own: dict[str, Any]) -> None:
    """Logs, on rank 0, each setting in which the checkpoint (`kept`) overrides the script
    (`own`)."""
    differences = [
        f"{key} = {value!r} (the script has {own[key]!r})"
        for key, value in kept.items()
        if own.get(key, value) != value
    ]
    if differences and job.rank == 0:
        message = "resuming with these settings from the checkpoint: %s"
        logging.getLogger("regroup").warning(message, "; ".join(differences))


class Settings:
    """The global batch, the seed and the number of data slots, as protected state.

    A resume that changed those would skip or repeat samples, so the checkpoint's values win. Only
    the training thread uses it.
    """

    def __init__(
        self, job: regroup.Job, state: ProtectedState, microbatches: int | None, seed: int
    ) -> None:
        if microbatches is not None:
            job.set_batching(microbatches, seed=seed)
        self._job, self._state = job, state
        self._microbatches, self.seed = microbatches, seed
        self.is_batch_given = microbatches is not None
        self._shards = 1  # The ranks that share one FSDP model.
        self.slots = 1
        """The number of data slots: one for each data-parallel rank that the job began with."""
        self._own: dict[str, Any] = {}  # As this launch's script has them.
        self._kept: dict[str, Any] | None = None  # As the job's first launch had them.
        self._has_warned = False
        self.needs_first_size = False
        """Whether the script cannot resume with another number of ranks."""
        self.overridden: set[str] = set()
        """The optimizer settings in which this launch's script wins."""
        self._own_groups: dict[str, list[dict[str, Any]]] = {}  # By the optimizer's name.

    @property
    def microbatches(self) -> int:
        """As this launch's script has them."""
        return self._microbatches or 0

    def suggest_microbatches(self, count: int) -> None:
        """For a framework that knows the global batch. The script's own number wins."""
        self._microbatches = self._microbatches or count

    def declare(self, shards: int) -> None:
        options, mesh, self._shards = self._job.options, self._job.mesh, shards
        self.slots = options.world_size * mesh.dp // mesh.world * shards
        largest = max(options.world_size, options.max_world_size) * mesh.dp // mesh.world * shards
        self._microbatches = self._microbatches or largest
        self._job.set_batching(self._microbatches, seed=self.seed)
        self._own = self._describe()
        optimizers = (each for each in self._state.targets if isinstance(each.object, Optimizer))
        self._own_groups = {
            each.name: copy.deepcopy(settings_of(each.object)) for each in optimizers
        }
        known = {key for groups in self._own_groups.values() for group in groups for key in group}
        if unknown := sorted(self.overridden - known):
            raise UsageError(
                f"override() names {unknown[0]!r}, and the protected optimizers have only "
                f"{', '.join(sorted(known)) or 'no settings'}"
            )
        self._state.add_values(Values("training/settings", self._get, self._put, is_optional=True))

    def after_load(self) -> None:
        if self._kept is None:
            # Only after the first load do all ranks have the same optimizer settings.
            self._kept = self._describe()
        else:
            self._override(self._kept)
            if not self._has_warned:
                warn_of_overrides(self._job, self._kept, self._own | {"slots": self._kept["slots"]})
        self._has_warned = True
        self.slots, self.seed = self._kept["slots"], self._kept["seed"]
        self._job.set_batching(self._kept["microbatches"], seed=self.seed)

    def _override(self, kept: dict[str, Any]) -> None:
        """Applies the script's new values. `kept` then has them too, so that a later load leaves
        alone whatever the script has done to those settings since."""
        if not self.overridden or self._job.catching_up:
            return
        for target in (each for each in self._state.targets if each.name in self._own_groups):
            groups = zip(target.object.param_groups, self._own_groups[target.name])
            for index, (group, own) in enumerate(groups):
                for key in self.overridden & own.keys():
                    name = f"{target.name}[{index}].{key}"
                    if key == "lr" and "initial_lr" in own.keys() & group.keys():
                        self._rescale(target.object, index, float(own["initial_lr"]))
                    elif name not in kept or kept[name] != own[key]:
                        group[key] = copy.deepcopy(own[key])
                    kept.update({name: self._own[name]} if name in self._own else {})

    def _rescale(self, optimizer: Optimizer, index: int, initial: float) -> None:
        """Gives one group's schedule a new initial learning rate."""
        group = optimizer.param_groups[index]
        if (before := float(group["initial_lr"])) == initial:
            return
        if before == 0 or "max_lr" in group:
            raise UsageError("this schedule has rates of its own, so override() cannot scale it")
        group["lr"] = group["lr"] * (initial / before)
        group["initial_lr"] = initial
        for each in _patches.alive(LRScheduler):
            if getattr(each, "optimizer", None) is optimizer and hasattr(each, "base_lrs"):
                each.base_lrs[index] = initial

    def limit_ranks_to_microbatches(self) -> None:
        """Runs before each step. Ranks that would get no microbatch stand by as spares."""
        job, options = self._job, self._job.options
        microbatches = self._kept["microbatches"] if self._kept else 0
        # With no wrapper a rank can have an empty share, if the script chose this batch itself.
        if not self._state.wrappers and microbatches == self._microbatches:
            return
        limit = microbatches // self._shards * (job.mesh.world // job.mesh.dp)
        if limit >= job.world_size:
            if options.strategies.elastic:
                job.limit_world_size(limit)
            return
        if not (options.strategies.elastic and options.min_world_size <= limit and job.step > 0):
            ranks = job.mesh.dp * self._shards
            whose = "the checkpoint's steps have" if job.step > 0 else "a step has"
            raise UsageError(
                f"{whose} {microbatches} microbatches, and the job has {ranks} "
                "data-parallel ranks, FSDP's shard ranks included. Each needs one: "
                + ("resume on fewer ranks" if job.step > 0 else "give Training more")
            )
        # The limit ends this generation. A rank that was still loading the checkpoint would then
        # have to start loading again, so wait for all ranks first.
        job.world().barrier()
        job.limit_world_size(limit)

    def _get(self) -> dict[str, Any] | None:
        return self._kept

    def _put(self, kept: dict[str, Any] | None) -> None:
        self._kept = kept

    def _describe(self) -> dict[str, Any]:
        """Includes the settings of optimizers and schedulers only for `warn_of_overrides`. Those
        objects are restored from their own state."""
        described = {"microbatches": self._microbatches, "seed": self.seed, "slots": self.slots}
        for target in self._state.targets:
            if isinstance(target.object, Optimizer):
                parts = enumerate(settings_of(target.object))
                named = {f"{target.name}[{index}].": part for index, part in parts}
            elif isinstance(target.object, LRScheduler):
                named = {f"{type(target.object).__name__}.": vars(target.object)}
            else:
                continue
            for prefix, values in named.items():
                described |= {prefix + k: v for k, v in values.items() if _is_setting(k, v)}
        return described


def _is_setting(key: str, value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    is_plain = all(type(each) in (bool, int, float, str) for each in items)
    return is_plain and not key.startswith(("_", "initial_", "last_"))

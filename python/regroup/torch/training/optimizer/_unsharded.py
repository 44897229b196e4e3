"""The parameters that a ReplicaOptimizer has begun to train since it laid out its shards."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

import regroup
from regroup import UsageError
from regroup.torch._tensors import buffer
from regroup.torch.training._adapter import is_expert
from regroup.torch.training.optimizer._rule import Rule
from regroup.torch.training.optimizer._shards import GRANULE, counted
from regroup.torch.training.optimizer._writes import take_in_writes
from regroup.torch.training.state._optimizer_state import parameters_of


class Unsharded:
    """Trains the parameters that were frozen at first, or are in a group that was added later.

    Every rank keeps all of their state in `optimizer.state`, where it is protected like that of any
    optimizer. Only the training thread uses it.
    """

    def __init__(
        self,
        job: regroup.Job,
        group: regroup.Group,
        optimizer: Optimizer,
        sharded: set[int],
        rule: Rule,
        exact: bool,
        adopted: bool,
    ) -> None:
        self._job, self.group, self._optimizer, self._sharded = job, group, optimizer, sharded
        self._rule, self._adopted = rule, adopted
        self._dtype = torch.int64 if exact else torch.float32
        self._sums: dict[torch.Tensor, torch.Tensor] = {}

    def parameters(self) -> list[torch.Tensor]:
        """The unsharded parameters that require gradients now."""
        all_ = parameters_of(self._optimizer)
        trained = [each for each in all_ if id(each) not in self._sharded and each.requires_grad]
        if trained and (self._adopted or any(map(is_expert, trained))):
            raise UsageError(
                "an expert's parameter, or one in a trainer's own buffers, cannot begin to train "
                "after the optimizer was made. Make the optimizer first, and freeze it then"
            )
        return trained

    def clear(self) -> None:
        self._sums = {}

    def sums(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each of those parameters, with the tensor in which its gradients are summed."""
        for each in self.parameters():
            if each not in self._sums:
                self._sums[each] = torch.zeros(each.shape, dtype=self._dtype, device=each.device)
            yield each, self._sums[each]

    def reduce(self, has_gradient: list[bool]) -> None:
        self._sums = dict(pair for pair, has in zip(list(self.sums()), has_gradient) if has)
        if self._sums:
            batch = self.group.batch()
            for sums in self._sums.values():
                batch.all_reduce(buffer(sums.view(-1)))
            batch.run()

    def owned(self) -> Iterator[torch.Tensor]:
        """The sums that this rank counts in the norm, as float64 and padded to whole granules."""
        if self._sums and self.group.rank == 0:
            is_counted = counted(self._job, self.group, list(self._sums))
            for sums in (each for each, counts in zip(self._sums.values(), is_counted) if counts):
                padding = (0, -sums.numel() % GRANULE)
                yield torch.nn.functional.pad(sums.view(-1).double(), padding)

    def apply(self, scale: float, settings: list[dict[str, Any]]) -> None:
        for group, own in zip(self._optimizer.param_groups, settings):
            for parameter in (each for each in group["params"] if each in self._sums):
                state = self._optimizer.state[parameter]
                master = state.pop("master", None)
                if master is None:
                    master = parameter.detach().float()
                else:
                    take_in_writes(master, parameter.detach())
                gradient = self._sums[parameter].float().mul_(scale)
                state.update(self._rule.apply(own, master.detach(), gradient, state or None))
                if parameter.dtype is not torch.float32:
                    state["master"] = master
                    parameter.detach().copy_(master)
        self.clear()

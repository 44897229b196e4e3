"""Gathers a trainer's weights bucket by bucket, while its next forward pass goes on."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

import torch

import regroup
from regroup import Shard
from regroup.torch.training.optimizer._buckets import in_buckets, wait_for
from regroup.torch.training.optimizer._scattered import Scattered


class Gathers:
    """The gathers of one `Shards`. On a device, each wait holds up only the current stream, and the
    job waits for the rest before a vote or a section. Use it from the training thread."""

    def __init__(
        self, group: regroup.Group, parameters: Sequence[tuple[int, torch.Tensor]]
    ) -> None:
        """Each parameter comes with its offset in the sharded vector, in the model's order."""
        self._group, self._device = group, parameters[0][1].device
        buckets = in_buckets(parameters)
        self._index = {id(each): i for i, one in enumerate(buckets) for _, each in one}
        self._buckets = [
            Scattered(((at, each.detach().view(-1)) for at, each in one), self._device)
            for one in buckets
        ]
        self._works: deque[regroup.Work] = deque()  # Of the last buckets, which nobody has awaited.

    def start(self, shards: Sequence[Shard]) -> None:
        self._works.clear()
        self._works.extend(each.start_gathering(self._group, shards) for each in self._buckets)

    def wait(self, parameters: Iterable[torch.Tensor] | None = None) -> None:
        """Waits for the buckets up to the last that has one of `parameters`, or for all."""
        if not self._works:
            return
        later = 0
        if parameters is not None:
            last = max((self._index.get(id(each), -1) for each in parameters), default=-1)
            later = len(self._buckets) - 1 - last
        while len(self._works) > later:
            wait_for(self._works.popleft(), self._device)

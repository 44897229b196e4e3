"""Reduces a trainer's gradients bucket by bucket, while its backward pass goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

import regroup
from regroup import Shard
from regroup.torch.backend import _session
from regroup.torch.training.optimizer._scattered import Scattered

BUCKET_ELEMENTS = 40_000_000
"""Megatron's default. Its own buckets depend on the data-parallel size, so a newcomer's differ."""


def in_buckets(
    parameters: Sequence[tuple[int, torch.Tensor]],
) -> list[list[tuple[int, torch.Tensor]]]:
    """Cuts a list of offsets and parameters into buckets, and sorts each by offset."""
    buckets: list[list[tuple[int, torch.Tensor]]] = []
    room = 0
    for offset, parameter in parameters:
        if room <= 0:
            buckets.append([])
            room = BUCKET_ELEMENTS
        buckets[-1].append((offset, parameter))
        room -= parameter.numel()
    return [sorted(each, key=lambda entry: entry[0]) for each in buckets]


def wait_for(work: regroup.Work, device: torch.device) -> None:
    """On a device, only the current stream waits."""
    with _session.current().recording_faults():
        if work.stream is None:
            work.wait()
        else:
            work.wait(torch.cuda.current_stream(device).cuda_stream)


class Buckets:
    """The gradients of one `Shards` that may be reduced before the optimizer's step.

    The trainer says when a gradient has got its last term, but a script can make that untrue, as by
    running its schedule twice or scaling the gradients. So the first step of each generation only
    watches, and later ones overlap if no rank's gradient has changed after that point. The sums have
    the same bits either way. If a term still comes after its bucket has started, the step is redone.

    The training thread and autograd's use it, one at a time.
    """

    def __init__(
        self,
        job: regroup.Job,
        group: regroup.Group,
        parameters: Sequence[tuple[int, torch.Tensor]],
        shards: Callable[[], Sequence[Shard]],
    ) -> None:
        """Each parameter comes with its offset in the sharded vector, in ascending order."""
        self._job, self._group, self._shards = job, group, shards
        self._device = parameters[0][1].device
        self._buckets = in_buckets(parameters[::-1])  # The order of a backward pass.
        self._sums = [
            Scattered(((at, each.main_grad.view(-1)) for at, each in one), self._device)
            for one in self._buckets
        ]
        self._index = {id(each): i for i, one in enumerate(self._buckets) for _, each in one}
        self._watched_in: int | None = None  # The generation of the last step that only watched.
        self._was_regular = False
        self._works: list[regroup.Work] = []
        self._started_in = job.generation
        self.clear()

    def clear(self) -> None:
        """Call it before each attempt at a step, and before the gradients are zeroed."""
        if self._started_in == self._job.generation:  # Otherwise a recovery has ended them.
            self.wait()
        self._works = []
        self._started = 0  # How many buckets.
        # By the id of each parameter that has had its last term: in a step that watches, the
        # fingerprint of its gradient at that time.
        self._complete: dict[int, torch.Tensor | None] = {}
        self._missing = [len(each) for each in self._buckets]

    def note_term(self, parameter: torch.Tensor, is_last: bool) -> None:
        """The trainer has added a term to the parameter's gradient."""
        index = self._index.get(id(parameter))
        if index is None:
            return
        if index < self._started:
            self._job.abort("a gradient has got another term after its reduction had begun")
        elif is_last:
            self._note_complete(parameter)
            self._start_complete()

    def finish(self) -> None:
        """The trainer says that its backward passes are over. Every rank has then started the same
        buckets, whichever gradients it has had."""
        for bucket in self._buckets:
            for _, parameter in bucket:
                self._note_complete(parameter)
        self._start_complete()
        self.wait()

    def wait(self) -> None:
        works, self._works = self._works, []
        for work in works:
            wait_for(work, self._device)

    def reduced(self) -> set[int]:
        """A collective, in the optimizer's step. Returns the offsets of the gradients whose sums
        are with their owners."""
        self.finish()
        if self._watches():
            parameters = (each for bucket in self._buckets for _, each in bucket)
            same = [_fingerprint(each) == self._complete[id(each)] for each in parameters]
            is_regular = bytearray([bool(torch.stack(same).all())])
            self._group.all_reduce(is_regular, op=regroup.ReduceOp.min)
            self._watched_in, self._was_regular = self._job.generation, bool(is_regular[0])
        return {offset for each in self._buckets[: self._started] for offset, _ in each}

    def _could_overlap(self) -> bool:
        """The same on all ranks. With uneven shares, each has yet to weight its own gradients."""
        step = getattr(_session.training(), "current_step", None)
        if step is None or step.committed or self._group.size == 1:
            return False
        return bool(step.global_microbatches % self._job.mesh.dp == 0)

    def _watches(self) -> bool:
        return self._watched_in != self._job.generation and self._could_overlap()

    def _note_complete(self, parameter: torch.Tensor) -> None:
        if id(parameter) not in self._complete:
            self._complete[id(parameter)] = _fingerprint(parameter) if self._watches() else None
            self._missing[self._index[id(parameter)]] -= 1

    def _start_complete(self) -> None:
        """Buckets start in their order, so that it is the same on all ranks."""
        while self._started < len(self._buckets) and self._missing[self._started] == 0:
            if not self._was_regular or self._watches() or not self._could_overlap():
                return
            sums = self._sums[self._started]
            self._started += 1
            self._started_in = self._job.generation
            with _session.current().recording_faults():
                work = sums.start_reducing(self._group, self._shards())
            self._works.append(work)


def _fingerprint(parameter: torch.Tensor) -> torch.Tensor:
    """The sum of the bits of its gradient, which does not depend on the order of the additions."""
    gradient = parameter.main_grad
    return gradient.view(torch.int32 if gradient.itemsize == 4 else torch.int16).sum()

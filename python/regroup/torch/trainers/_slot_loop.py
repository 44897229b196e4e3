"""A framework's data-parallel loop, whose batches are those of the ranks that the job began with.

Those ranks are called slots. After a shrink, some ranks make the passes of several slots. The
others make as many, with a weight of zero, because a pass may communicate.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from regroup import UsageError
from regroup.torch.trainers._loop import Loop
from regroup.torch.trainers._readers import SlotReaders, Source
from regroup.torch.trainers._resumption import Checkpoint
from regroup.torch.training._step import Step


@dataclass
class Pass:
    """One forward and backward pass."""

    slot: int | None
    """None for a pass that only keeps this rank's collectives matched with the others'."""
    batch: Any
    weight: float
    """The factor for the loss that turns DDP's average over ranks into the average over slots."""


class SlotLoop(Loop):
    def __init__(self, source: Source, phases: list[str], loaded: Checkpoint | None) -> None:
        super().__init__(phases, loaded)
        self.slots = self.job.options.world_size
        self.training._settings.needs_first_size = True  # See `check_slots`.
        self.readers = SlotReaders(self, source)

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.readers.close()

    def check_slots(self, step: Step) -> None:
        if step.global_microbatches != self.slots:
            raise UsageError(
                f"Regroup's checkpoint is of a job of {step.global_microbatches} ranks, and the "
                f"framework has now planned its batches for {self.slots}. Start as many ranks as "
                "then, or resume from a checkpoint of the framework's, with an empty "
                "--checkpoint-dir"
            )

    def passes(self, step: Step, epoch: int, first: int, count: int) -> tuple[list[Any], bool]:
        """For each of `count` batch numbers, this rank's list of `Pass`, which ends with the pass of
        its lead slot (see `_readers`). At a stream's end there may be fewer numbers, and the second
        result is then true."""
        self.check_slots(step)
        slots = [id % self.slots for id in step.microbatches[:]]
        batches, has_ended = self.readers.read(slots, epoch, first, count)
        ranks = self.job.world_size
        padding = -(-self.slots // ranks) - len(slots)
        rows = [
            [Pass(None, copy.deepcopy(row[0]), 0.0) for _ in range(padding)]
            + [Pass(*pair, ranks / self.slots) for pair in zip(slots, row)][::-1]
            for row in zip(*batches)
        ]
        return rows, has_ended

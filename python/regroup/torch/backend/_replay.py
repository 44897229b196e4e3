"""Records the results of start-up collectives, and replays them to workers that start later.

A replacement runs the script from its top while the other ranks train, so no peer takes part in its
start-up collectives. It gets the results that its rank got at first instead. The job keeps the
results as text, under these keys:

    KEY                 the generation in which the operation completed
    KEY#GENERATION      its result, if that is the same on every rank
    KEY#GENERATION@R    the result on rank R of its group, if not

KEY is SEQUENCE/NUMBER. A sequence is the collectives of one group, or the messages with one tag from
one rank of a group to another, and NUMBER counts the operations in that sequence.
"""

from __future__ import annotations

import base64
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import regroup
from regroup import StoreOp, UsageError
from regroup.torch import _codec

# The limits on one result. Pickled objects travel as bytes, and get the larger limit. A large
# result of floats is normally weights, which a replacement gets as protected state anyway.
MAX_OBJECT_BYTES = 16 << 20
MAX_FLOAT_BYTES = 1 << 20
MAX_TOTAL_BYTES = 28 << 20
MAX_OPERATIONS = 20_000
_TOO_LARGE = "-"
_MESH_GROUP = re.compile(r"[a-z_-]+")  # The name of a list of ranks has digits.


@dataclass(frozen=True)
class Entry:
    """Identifies one operation in the record, and holds the tensors that receive its results."""

    sequence: str
    number: int
    results: Sequence[torch.Tensor]
    rank: int | None
    """This member's rank in the group, or None if all ranks get the same results."""
    is_written: bool = True
    """False for a message that this rank sends. That is recorded for its receiver, and a replay
    leaves the sender's tensor alone."""

    @property
    def key(self) -> str:
        return f"{self.sequence}/{self.number}"

    def result_key(self, generation: int | str) -> str:
        return f"{self.key}#{generation}" + ("" if self.rank is None else f"@{self.rank}")


@dataclass(frozen=True)
class LargeResult:
    """A result that was too large to record."""

    sequence: str
    storage: int
    """The address of the storage that has received it."""
    elements: int
    description: str


class StartUpRecord:
    """This process's access to the record. It is used by the thread that runs the start-up."""

    def __init__(self, job: regroup.Job) -> None:
        self._job = job
        self._counts: Counter[str] = Counter()
        self._bytes = 0
        # A script with no Training never has a replacement. So results wait here, and go to the job
        # only when a Training calls `start_sending`. From then on, `_unsent` is None.
        self._unsent: list[tuple[Entry, list[torch.Tensor] | None]] | None = []
        self.too_large: list[LargeResult] = []
        self.is_in_store = False
        """Set at the first run, when the job's record closes. A framework's second loop has a
        start-up too, whose results go to the job's store."""

    @property
    def is_full(self) -> bool:
        return self._counts.total() >= MAX_OPERATIONS

    def name_of(self, group: regroup.Group) -> str:
        """All groups of one axis of the mesh share an index, so their coordinates tell them apart.
        A rank that the job has gained counts as one of those that it began with."""
        mesh = self._job.mesh
        if not _MESH_GROUP.fullmatch(group.name):
            return str(group.index)
        at = mesh.coordinates(group.ranks[0])
        initial_dp = self._job.options.world_size * mesh.dp // self._job.world_size
        return f"{group.index}.{at.tp}.{at.cp}.{at.dp % max(initial_dp, 1)}.{at.pp}"

    def next_number(self, sequence: str) -> int:
        return self._counts[sequence]

    def count(self, entry: Entry) -> None:
        """Moves on to the next number in the entry's sequence."""
        self._counts[entry.sequence] += 1

    def has(self, entry: Entry) -> bool:
        """Whether the operation has completed, in this process or in an earlier one."""
        return self._recall(entry.key) is not None

    def has_next(self, group: regroup.Group, ahead: int = 0) -> bool:
        """Whether the group's next collective has completed, or the one `ahead` of that."""
        sequence = self.name_of(group)
        return self.has(Entry(sequence, self.next_number(sequence) + ahead, (), None))

    def start_sending(self) -> None:
        """Sends the results so far to the job. Later results go there at once."""
        unsent, self._unsent = self._unsent or [], None
        for entry, values in unsent:
            self._send(entry, values)
            self.complete(entry)

    def add(self, entry: Entry, values: Sequence[torch.Tensor]) -> None:
        """Records `values` as the entry's results. A replay uses them only after `complete`."""
        size = sum(each.nbytes for each in values)
        is_float = any(each.is_floating_point() or each.is_complex() for each in values)
        limit = MAX_FLOAT_BYTES if is_float else MAX_OBJECT_BYTES
        fits = size <= min(limit, max(MAX_TOTAL_BYTES - self._bytes, 64))
        self._bytes += size if fits else 0
        if not fits and entry.is_written:
            self.too_large += [
                LargeResult(
                    entry.sequence,
                    each.untyped_storage().data_ptr(),
                    each.numel(),
                    f"{size:,} bytes of {each.dtype}",
                )
                for each in entry.results
            ]
        if self._unsent is None:
            self._send(entry, list(values) if fits else None)
        else:
            outline = Entry(entry.sequence, entry.number, (), entry.rank)
            self._unsent.append((outline, [v.detach().clone() for v in values] if fits else None))

    def forget_large(self, group: regroup.Group, elements: int) -> None:
        """Forgets one large result of a collective of `group`, which the caller will make again."""
        wanted = self.name_of(group), elements
        for each in self.too_large:
            if (each.sequence, each.elements) == wanted:
                return self.too_large.remove(each)

    def complete(self, entry: Entry) -> None:
        if self._unsent is None:
            self._remember(entry.key, str(self._job.generation))

    def _remember(self, key: str, text: str) -> None:
        if self.is_in_store:
            self._job.store(StoreOp.compare_set, f"start-up/{key}", text.encode())
        else:
            self._job.remember(key, text)

    def _recall(self, key: str) -> str | None:
        if not self.is_in_store:
            return self._job.recall(key)
        value = self._job.store(StoreOp.get, f"start-up/{key}")
        return None if value is None else value.decode()

    def _send(self, entry: Entry, values: list[torch.Tensor] | None) -> None:
        text = _TOO_LARGE if values is None else base64.b64encode(_codec.encode(values)).decode()
        self._remember(entry.result_key(self._job.generation), text)

    def replay(self, entry: Entry) -> None:
        """Copies the recorded results into the entry's tensors."""
        if not (entry.results and entry.is_written):
            return
        text = self._recall(entry.result_key(self._recall(entry.key) or 0))
        if text == _TOO_LARGE:
            self._job.missed_start_up()
            return
        values = [] if text is None else _codec.decode(base64.b64decode(text))
        if [_size_and_type(each) for each in values] != [
            _size_and_type(each) for each in entry.results
        ]:
            raise UsageError(
                "this worker has started late, and a collective of its start-up does not fit the "
                "one that its rank made at first. Make the same calls on every start, or put them "
                "in training.once() and keep their results in protected state"
            )
        with torch.inference_mode():
            for result, value in zip(entry.results, values):
                result.detach().copy_(value.view(result.shape))


def _size_and_type(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return tensor.numel(), tensor.dtype

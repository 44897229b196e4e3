"""The results of start-up collectives, recorded for workers that start later.

A replacement runs the script from its top while the others train, so nobody answers its start-up
collectives. It gets the results that its rank had at first. The job keeps them as text, under these
keys:

    KEY                 the generation in which the operation completed
    KEY#GENERATION      its result, if that is the same on every rank
    KEY#GENERATION@R    the result on rank R of its group, if not

KEY names the group, and counts the operations on it.
"""

from __future__ import annotations

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import regroup
from regroup import UsageError
from regroup.torch import _codec

# Objects travel as bytes. Floats past their limit are weights, which protected state brings along.
MAX_OBJECT_BYTES = 16 << 20
MAX_FLOAT_BYTES = 1 << 20
MAX_TOTAL_BYTES = 28 << 20
MAX_OPERATIONS = 20_000
_TOO_LARGE = "-"


@dataclass(frozen=True)
class Entry:
    """One operation's place in the record."""

    sequence: str
    number: int
    results: Sequence[torch.Tensor]
    rank: int | None
    """In the group, if the results differ by rank."""
    is_written: bool = True
    """A message that this rank sends is recorded for its receiver, and is left as it is here."""

    @property
    def key(self) -> str:
        return f"{self.sequence}/{self.number}"

    def result_key(self, generation: int | str) -> str:
        return f"{self.key}#{generation}" + ("" if self.rank is None else f"@{self.rank}")


class StartUpRecord:
    def __init__(self, job: regroup.Job) -> None:
        self._job = job
        self._counts: Counter[str] = Counter()
        self._bytes = 0
        # Until the script makes a Training it may never have a replacement, and nothing is sent.
        self._unsent: list[tuple[Entry, list[torch.Tensor] | None]] | None = []
        self.too_large: list[tuple[int, str]] = []
        """The storage, and a description, of each result that is not recorded."""

    @property
    def is_full(self) -> bool:
        return self._counts.total() >= MAX_OPERATIONS

    def next_number(self, sequence: str) -> int:
        return self._counts[sequence]

    def count(self, entry: Entry) -> None:
        self._counts[entry.sequence] += 1

    def has(self, entry: Entry) -> bool:
        return self._job.recall(entry.key) is not None

    def start_sending(self) -> None:
        """From now on, results go to the job."""
        unsent, self._unsent = self._unsent or [], None
        for entry, values in unsent:
            self._send(entry, values)
            self.complete(entry)

    def add(self, entry: Entry, values: Sequence[torch.Tensor]) -> None:
        """Records `values` as the entry's results. They count once it is `complete`."""
        size = sum(each.nbytes for each in values)
        is_float = any(each.is_floating_point() or each.is_complex() for each in values)
        limit = MAX_FLOAT_BYTES if is_float else MAX_OBJECT_BYTES
        fits = size <= min(limit, max(MAX_TOTAL_BYTES - self._bytes, 64))
        self._bytes += size if fits else 0
        if not fits and entry.is_written:
            self.too_large += [
                (each.untyped_storage().data_ptr(), f"{size:,} bytes of {each.dtype}")
                for each in entry.results
            ]
        if self._unsent is None:
            self._send(entry, list(values) if fits else None)
        else:
            outline = Entry(entry.sequence, entry.number, (), entry.rank)
            self._unsent.append((outline, [v.detach().clone() for v in values] if fits else None))

    def complete(self, entry: Entry) -> None:
        if self._unsent is None:
            self._job.remember(entry.key, str(self._job.generation))

    def _send(self, entry: Entry, values: list[torch.Tensor] | None) -> None:
        text = _TOO_LARGE if values is None else base64.b64encode(_codec.encode(values)).decode()
        self._job.remember(entry.result_key(self._job.generation), text)

    def replay(self, entry: Entry) -> None:
        if not (entry.results and entry.is_written):
            return
        text = self._job.recall(entry.result_key(self._job.recall(entry.key) or 0))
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

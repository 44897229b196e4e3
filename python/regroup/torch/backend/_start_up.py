"""Operations outside steps and sections, where no vote and no retry of a body covers a fault."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import regroup
from regroup import StepAborted
from regroup.torch._compat import Handler
from regroup.torch.backend import _session
from regroup.torch.backend._operation import Operation
from regroup.torch.backend._replay import MAX_OPERATIONS, Entry
from regroup.torch.backend._session import Session, Stage
from regroup.torch.backend._work import Work


class RetryOperation(Exception):
    """A fault came before any rank had completed the operation, and the job is at full size
    again."""


def begin_operation(session: Session, group: regroup.Group, same_results: bool) -> Operation:
    """Chooses the kind of operation that suits the script's stage, or refuses the call.

    `same_results` says that the operation gives every rank the same results.
    """
    training = session.training
    if session.is_wrapping and (training is not None or session.job.step > 0):
        return SkippableOperation(session, group)
    if training is not None:
        training._guards.note_collective(group)
    if session.stage is not Stage.start_up or session.is_wrapping:
        return Operation(session, group)
    # In a job that has shrunk, a late worker may find the same group larger, and need the record.
    is_always_alone = group.size == 1 and session.job.world_size >= session.job.options.world_size
    if is_always_alone and (training is not None or session.job.step > 0):
        return SkippableOperation(session, group)
    if not session.record.is_full:
        return RecordedOperation(session, group, same_results)
    if training is not None:
        raise session.refuse(
            f"the script has made {MAX_OPERATIONS:,} collectives before its first training.run(), "
            "which is the limit. Train inside run(), and put other work in training.once()"
        )
    return Operation(session, group)


def construct_wrapper(original: Handler, /, *arguments: Any, **keywords: Any) -> None:
    """Runs the constructor of a data-parallel wrapper, whose collectives may be skipped."""
    if not _session.has_joined() or (session := _session.current()).is_in_call:
        return original(*arguments, **keywords)
    session.is_wrapping = True
    try:
        return original(*arguments, **keywords)
    finally:
        session.is_wrapping = False


class SkippableOperation(Operation):
    """An operation that a rank can skip: in a group of one, or in the constructor of DDP.

    That constructor compares and broadcasts the parameters. The job does both again when it first
    fills its protected state, so nothing is lost if a fault or a late start skips them here.
    """

    stages_outputs, may_spoil_inputs = True, False

    def __init__(self, session: Session, group: regroup.Group) -> None:
        super().__init__(session, group)
        self._fallbacks: list[tuple[torch.Tensor, torch.Tensor]] = []

    def fallback_output(self, output: torch.Tensor, source: torch.Tensor) -> None:
        self._fallbacks.append((output, source))

    def start(self, results: list[torch.Tensor], options: object = None) -> Work:
        session = self._session
        # Only a start-up with no fault so far has all ranks in this call. After a recovery some
        # ranks may be past it, and the peers of a worker that starts late always are.
        is_live = session.stage is Stage.start_up and session.job.generation == 0
        try:
            if is_live:
                self._run_confirmed()
        except StepAborted as fault:
            session.record_fault(fault)
            is_live = False
        if not is_live:
            self._after = [functools.partial(_tile, *pair) for pair in self._fallbacks]
            if session.is_wrapping and self._group.rank != 0 and session.training is not None:
                session.training._note_missed_weights(self._group.ranks[0])
        return self._deliver_now(results)


class RecordedOperation(Operation):
    """An operation of the script's before its first run. See `_replay` for the record.

    It is replayed if the record has it, and otherwise runs and is recorded. Once the script has a
    Training, a fault waits for a replacement and then raises RetryOperation.
    """

    needs_results_on_host, may_spoil_inputs = True, False

    def __init__(self, session: Session, group: regroup.Group, same_results: bool) -> None:
        super().__init__(session, group)
        self._same_results = same_results
        self._recovers = session.training is not None

    def start(self, results: list[torch.Tensor], options: object = None) -> Work:
        record, entries = self._session.record, self._entries(results)
        if all(record.has(entry) for entry in entries):
            work = self._replay(entries, results)
        elif self._is_late():
            raise self._session.refuse(
                "this worker has started late, and makes a collective that the first workers did "
                "not make at their start. Make the same calls on every start"
            )
        elif self._recovers and not self.messages:
            work = self._run_atomically(entries[0], results)
        else:
            # `_after` runs in reverse, so this records the results once they are delivered.
            self._after.insert(0, lambda: self._record(entries))
            work = self._start(results, options)
        for entry in entries:
            record.count(entry)
        return work

    def _is_late(self) -> bool:
        """A framework's second loop has a start-up of its own, after some steps."""
        job, training = self._session.job, self._session.training
        return job.catching_up if training and training._state.is_declared else job.step > 0

    def _entries(self, results: Sequence[torch.Tensor]) -> list[Entry]:
        record, group = self._session.record, self._group
        if not self.messages:
            sequence, rank = record.name_of(group), None if self._same_results else group.rank
            return [Entry(sequence, record.next_number(sequence), results, rank)]
        entries, earlier = [], Counter[str]()
        for message in self.messages:
            sequence = self._sequence(message.peer, message.tag, message.is_send)
            number = record.next_number(sequence) + earlier[sequence]
            earlier[sequence] += 1
            tensors = [message.tensor]
            if message.peer is None:
                assert self.source is not None
                tensors.append(self.source)
            entries.append(Entry(sequence, number, tensors, None, not message.is_send))
        return entries

    def _sequence(self, peer: int | None, tag: int, is_send: bool) -> str:
        own = self._group.rank
        route = f"{own}>{peer}" if is_send else f"{'any' if peer is None else peer}>{own}"
        return f"{self._session.record.name_of(self._group)}:{route}" + (f":{tag}" if tag else "")

    def _count_at_source(self) -> None:
        """After a receive from any source, skips the message in the sequence of its sender."""
        if self.source is not None:
            sequence = self._sequence(int(self.source), self.messages[0].tag, is_send=False)
            self._session.record.count(Entry(sequence, 0, (), None))

    def _replay(self, entries: list[Entry], results: list[torch.Tensor]) -> Work:
        for entry in entries:
            self._session.record.replay(entry)
        self._after = []
        self._count_at_source()
        return self._deliver_now(results)

    def _record(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._session.record.add(entry, entry.results)
            self._session.record.complete(entry)
        self._count_at_source()

    def _start(self, results: list[torch.Tensor], options: object) -> Work:
        try:
            return super().start(results, options)
        except StepAborted:
            if not self._recovers:
                raise
        self._session.job.recover_at_full_size()
        raise RetryOperation

    def _run_atomically(self, entry: Entry, results: list[torch.Tensor]) -> Work:
        """Runs a collective so that after a fault the ranks either all keep it or all retry it.

        A rank enters the barrier only after it has recorded its results. So a rank that passes the
        barrier knows that all results are recorded, and marks the entry complete for everyone.
        """
        job, record = self._session.job, self._session.record
        inputs = [each.detach().clone() for each in results]
        work = None
        try:
            self._run_confirmed()
            work = self._deliver_now(results)
            record.add(entry, results)
            self._group.barrier()
            record.complete(entry)
        except StepAborted:
            job.recover_at_full_size()
        if work is not None and record.has(entry):
            return work
        with torch.inference_mode():
            for result, before in zip(results, inputs):
                result.detach().copy_(before)
        raise RetryOperation


def _tile(output: torch.Tensor, source: torch.Tensor) -> None:
    """Fills `output` with repeats of `source`, if a whole number of them fits."""
    if source.numel() != 0 and output.numel() % source.numel() == 0:
        copies = source.detach().reshape(-1).repeat(output.numel() // source.numel())
        output.detach().copy_(copies.view(output.shape))

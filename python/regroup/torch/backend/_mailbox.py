"""Matches messages by tag, and receives from any source.

The core delivers the messages between two ranks in order, and has no tags. Messages with tag 0 use
it directly. Others go over the group's duplicate, as a header and a payload, and the receiver sorts
them here. A receive from any source probes each peer in turn.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch

import regroup
from regroup import Terminated, UsageError
from regroup.torch._tensors import buffer

_FIRST_PAUSE, _LONGEST_PAUSE = 2e-5, 2e-3  # Seconds between two rounds of probes.


@dataclass(eq=False)
class Receive:
    """A posted receive. Like a handle of the core, it has `wait` and `done`."""

    vector: torch.Tensor
    source: int | None
    """None for any source, until a message has matched."""
    tag: int
    deadline: float
    error: BaseException | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def done(self) -> bool:
        return self.ended.is_set()

    def wait(self) -> None:
        self.ended.wait()  # The mailbox's thread keeps the deadline.
        if self.error is not None:
            raise self.error


class Mailbox:
    """The posted receives of one group, and the tagged messages that came before their receives.

    Any thread may send and post. The thread "regroup-mailbox" runs while a receive is posted, so
    that a peer's send ends even if this rank is busy.
    """

    def __init__(self, job: regroup.Job, group: regroup.Group) -> None:
        self._job, self._group, self._tagged = job, group, job.duplicate(group)
        self._lock = threading.Lock()  # Guards `_posted` and `_thread`.
        self._posted: list[Receive] = []
        self._thread: threading.Thread | None = None
        # The source, tag and bytes of each message that came early. The thread owns it.
        self._early: list[tuple[int, int, torch.Tensor]] = []

    @property
    def awaits_untagged(self) -> bool:
        """If so, a later receive with tag 0 must be posted here too, or it could take the message
        that the thread has just probed."""
        return any(each.tag == 0 for each in self._posted[:])

    def send(self, vector: torch.Tensor, peer: int, tag: int) -> regroup.Work:
        batch = self._tagged.batch()
        batch.send(buffer(torch.tensor([tag, vector.nbytes])), peer)
        batch.send(buffer(vector.view(torch.uint8)), peer)
        return batch.start()

    def post(self, vector: torch.Tensor, source: int | None, tag: int, limit: timedelta) -> Receive:
        """`vector` is flat, and on the host."""
        if source is not None and source not in self._peers():
            raise UsageError(f"recv: rank {source} is no peer of this rank in its group")
        if not self._peers():
            raise UsageError("recv: this rank is alone in its group, so there is no source")
        receive = Receive(vector, source, tag, time.monotonic() + limit.total_seconds())
        with self._lock:
            self._posted.append(receive)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="regroup-mailbox", daemon=True
                )
                self._thread.start()
        return receive

    def clear(self) -> None:
        """Runs after a fault, which ends the thread, and drops the old generation's messages."""
        if (thread := self._thread) is not None:
            thread.join()
        self._early = []

    def _peers(self) -> list[int]:
        return [rank for rank in range(self._group.size) if rank != self._group.rank]

    def _serve(self) -> None:
        pause = _FIRST_PAUSE
        while True:
            with self._lock:
                if not (posted := self._posted[:]):
                    self._thread = None
                    return
            try:
                ended = self._match_one(posted)
            except (regroup.StepAborted, Terminated, UsageError) as error:
                ended = posted
                for each in ended:
                    each.error = error
            with self._lock:
                self._posted = [each for each in self._posted if each not in ended]
            for each in ended:
                each.ended.set()
            time.sleep(0 if ended else pause)
            pause = _FIRST_PAUSE if ended else min(2 * pause, _LONGEST_PAUSE)

    def _match_one(self, posted: list[Receive]) -> list[Receive]:
        """Finds a message that has come, and gives it to the earliest receive that it matches."""
        self._job.check()

        def first(source: int, tag: int) -> Receive | None:
            return next((e for e in posted if e.tag == tag and e.source in (None, source)), None)

        sources = {each.source for each in posted}
        for peer in self._peers():
            if (receive := first(peer, 0)) is not None and self._group.probe(peer):
                self._group.recv(buffer(receive.vector), peer)
                receive.source = peer
                return [receive]
            while sources & {None, peer} and self._tagged.probe(peer):
                self._take_tagged(peer)
        for index, (source, tag, payload) in enumerate(self._early):
            if (receive := first(source, tag)) is not None:
                del self._early[index]
                _deliver(receive, source, payload)
                return [receive]
        if late := next((each for each in posted if time.monotonic() > each.deadline), None):
            sender = "any rank" if late.source is None else f"rank {late.source}"
            self._job.abort(f"a recv with tag {late.tag} from {sender} has reached its timeout")
        return []

    def _take_tagged(self, peer: int) -> None:
        header = torch.empty(2, dtype=torch.int64)
        self._tagged.recv(buffer(header), peer)
        tag, size = header.tolist()
        payload = torch.empty(size, dtype=torch.uint8)
        self._tagged.recv(buffer(payload), peer)
        self._early.append((peer, tag, payload))


def _deliver(receive: Receive, source: int, payload: torch.Tensor) -> None:
    receive.source = source
    if payload.nbytes != receive.vector.nbytes:
        receive.error = UsageError(
            f"recv: the message with tag {receive.tag} from rank {source} has {payload.nbytes} "
            f"bytes, and the tensor {receive.vector.nbytes}"
        )
        return
    with torch.inference_mode():
        receive.vector.view(torch.uint8).copy_(payload)

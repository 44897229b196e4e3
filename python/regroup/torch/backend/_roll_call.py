"""The first half of `monitored_barrier`, which finds out who is missing.

It goes through the job's store, because a collective that timed out would be a fault of the job.
"""

from __future__ import annotations

from datetime import timedelta

from regroup import Group, Job
from regroup.torch.backend._store import JobStore, poll


class RollCall:
    """The roll calls of one group. Each rank adds itself to a list, and rank 0 gives the verdict."""

    def __init__(self, job: Job, group: Group) -> None:
        self._job, self._group = job, group
        self._generation = self._number = 0

    def take(self, timeout: timedelta, group_timeout: timedelta, names_all: bool) -> None:
        """Raises RuntimeError, in Gloo's words, unless all ranks come within `timeout` of rank 0."""
        if self._generation != self._job.generation:
            self._generation, self._number = self._job.generation, 0
        self._number += 1
        if self._group.rank == 0:
            return self._call(timeout, names_all)
        store = self._store(self._number)
        store.append("present", f"{self._group.rank} ")
        if not poll(self._job, lambda: store.check(["verdict"]), max(timeout, group_timeout)):
            error = "it has not come"
        elif not (error := store.get("verdict").decode()):
            return
        raise RuntimeError(
            f"Rank {self._group.rank} successfully reached monitoredBarrier, but received errors "
            f"while waiting for send/recv from rank 0: {error}"
        )

    def _call(self, timeout: timedelta, names_all: bool) -> None:
        store = self._store(self._number)
        store.append("present", "0 ")

        def missing() -> list[int]:
            present = set(map(int, store.get("present").split()))
            return [rank for rank in range(self._group.size) if rank not in present]

        poll(self._job, lambda: not missing(), timeout)
        error, absent = "", missing()
        if absent and not timeout:
            error = "Rank 0 timed out in monitoredBarrier after 0 ms"
        elif absent:
            who = f"Ranks {', '.join(map(str, absent))}" if names_all else f"Rank {absent[0]}"
            error = (
                f"{who} failed to pass monitoredBarrier in {timeout.total_seconds() * 1e3:.0f} ms"
            )
        store.set("verdict", error)
        if error:
            raise RuntimeError(error)
        for key in ("present", "verdict"):  # All ranks are past the previous roll call.
            self._store(self._number - 1).delete_key(key)

    def _store(self, number: int) -> JobStore:
        group = f"{self._group.index}.{self._group.ranks[0]}"  # Groups of the mesh share an index.
        return JobStore(self._job, f"roll call/{group}/{self._generation}/{number}/")

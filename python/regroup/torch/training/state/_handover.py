"""Passes the variables that only rank 0 changes to the worker that becomes rank 0 next.

A script often tracks its best loss under `if dist.get_rank() == 0`. A shrink that loses rank 0 gives
that part to a worker that still has the first value, and would save a worse model over the best one.
So rank 0 sends its variables to the others before each vote. A successor takes those that it has not
changed itself.
"""

from __future__ import annotations

from typing import Any

import regroup
from regroup.torch import _codec
from regroup.torch.training.state._variables import Numbers, Variables


class Handover:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        # What rank 0 has last sent. None if this worker has rank 0's own state.
        self._sent: Numbers | None = None
        # Each variable's text when it was first watched, or when this worker ceased to be rank 0.
        self._untouched: dict[str, str] = {}
        # The generation in which rank 0 has said that it has no variables, in the current call.
        self._idle_in: int | None = None

    def begin_call(self) -> None:
        self._untouched = self._variables.texts() | self._untouched
        self._idle_in = None

    def before_vote(self, job: regroup.Job) -> None:
        """A collective. The ranks may run different functions, so only rank 0 can tell them that
        there is nothing to send."""
        if self._idle_in == job.generation:
            return
        own = _codec.encode(self._variables.get()) if job.rank == 0 and self._untouched else b""
        sent = job.world().broadcast_bytes(own, 0)
        self._sent = None if job.rank == 0 else _codec.decode(sent) if sent else {}
        self._idle_in = None if sent else job.generation

    def after_restore(self, rank: int) -> None:
        """Call it once this object and the variables have their protected values again."""
        texts = self._variables.texts()
        if self._sent is None and rank != 0:
            self._sent = self._variables.get()
            self._untouched |= texts
        elif self._sent is not None and rank == 0:
            untouched = texts.items() & self._untouched.items()
            self._variables.put({key: self._sent[key] for key, _ in untouched if key in self._sent})
            self._sent = None

    def get(self) -> list[Any]:
        return [self._sent, self._untouched]

    def put(self, saved: list[Any]) -> None:
        self._sent, untouched = saved
        self._untouched |= untouched

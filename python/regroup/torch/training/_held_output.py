"""Keeps a late worker from printing again, and wrongly, what the job has printed long ago.

Between the runs that it skips, its script says "epoch 1: loss 0.0" from values that belong to no
epoch. That output is held back, and dropped when the next run begins. If the script ends or catches up
before that, it is written after all.
"""

from __future__ import annotations

import sys
from typing import Any

_MOST_WRITES = 1000  # A script that prints more than that is at work on something else.


class HeldOutput:
    """Stands in for `sys.stdout` until `end`. A script that has kept a reference to it, as a handler
    of `logging` does, writes through from then on."""

    def __init__(self) -> None:
        self._stream = sys.stdout
        self._held: list[str] | None = []
        sys.stdout = self

    def end(self, *, writes: bool) -> None:
        held, self._held = self._held, None
        if sys.stdout is self:
            sys.stdout = self._stream
        if held and writes:
            print(*held, sep="", end="", file=self._stream, flush=True)

    def write(self, text: str) -> int:
        if self._held is not None and len(self._held) == _MOST_WRITES:
            self.end(writes=True)
        (self._stream.write if self._held is None else self._held.append)(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

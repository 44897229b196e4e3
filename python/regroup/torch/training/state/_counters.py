"""Keeps the counters that a script has as plain variables, such as `iter_num`.

A loop that has become a function counts with `global iter_num` and `iter_num += 1`. A worker that
starts late would count from the start again, and so set another learning rate or read other data.

A *counter* is an integer variable that the body's own code advances with `+=`, once an update has
changed it. A variable that changes only before the commit point counts attempts and not steps, and
a script may rely on a fault leaving it alone.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CellType, CodeType
from typing import Any

# For each variable that holds an integer: the value, and whether it is known to be a counter.
Counts = dict[str, tuple[int, bool]]


class Counters:
    """The variables that the bodies of all runs so far advance."""

    def __init__(self) -> None:
        self._variables: dict[str, tuple[Callable[[], object], Callable[[int], None]]] = {}
        self._counters: set[str] = set()

    def watch(self, body: Any) -> None:
        while isinstance(body := inspect.unwrap(body), functools.partial):
            body = body.func
        if not isinstance(code := getattr(body, "__code__", None), CodeType):
            return
        cells = dict(zip(code.co_freevars, body.__closure__ or ()))
        for operation, name in _advanced_variables(code):
            key = f"{body.__qualname__}/{name}"
            if operation == "STORE_GLOBAL":
                self._variables[key] = (
                    functools.partial(body.__globals__.get, name),
                    functools.partial(body.__globals__.__setitem__, name),
                )
            elif operation == "STORE_DEREF" and name in cells:
                self._variables[key] = (
                    functools.partial(_contents, cells[name]),
                    functools.partial(setattr, cells[name], "cell_contents"),
                )

    def get(self) -> Counts:
        values = ((key, get()) for key, (get, _) in self._variables.items())
        return {key: (each, key in self._counters) for key, each in values if type(each) is int}

    def put(self, saved: Counts) -> None:
        self._counters.update(key for key, (_, is_counter) in saved.items() if is_counter)
        for key in self._counters & saved.keys() & self._variables.keys():
            self._variables[key][1](saved[key][0])

    def changes(self, stored: Counts, *, by_update: bool) -> Counts:
        """What differs from `stored`. With `by_update`, that shows which variables are counters."""
        if by_update:
            now = self.get()
            self._counters.update(key for key in now.keys() & stored if now[key] != stored[key])
        return {key: count for key, count in self.get().items() if count != stored.get(key)}


def _advanced_variables(code: CodeType) -> Iterator[tuple[str, str]]:
    """The instruction that stores the result of each `+=`, with the name that it stores to."""
    instructions = (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for first, second in itertools.pairwise(instructions):
        if first.opname == "INPLACE_ADD" or (first.opname, first.argrepr) == ("BINARY_OP", "+="):
            yield second.opname, second.argval


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None

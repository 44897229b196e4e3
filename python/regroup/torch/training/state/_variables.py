"""Keeps the numbers that a script carries from step to step in plain variables.

A loop that has become a function says `global iter_num, best_loss`. A worker that starts late would
have their first values, and so set another learning rate, or save a worse model over the best one.

Two kinds of `global` and `nonlocal` variable are kept:

- A *counter* is an integer that is advanced with `+=`, once an update has changed it. One that
  changes only before the commit point counts attempts, and a script may rely on a fault leaving it
  alone.
- A *running value* is a float, or a scalar tensor on the host, that a function reads and assigns.

Anything else, such as a flag that says whether a file is open, may belong to the process.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

import torch

# For each variable that holds a number: the value, and whether it is known to be kept.
Numbers = dict[str, tuple[Any, bool]]


@dataclass
class _Variable:
    get: Callable[[], object]
    set: Callable[[object], None]
    is_advanced: bool


class Variables:
    """Those of the functions given to `run` and `once` so far, and of the functions that they name
    in the same module."""

    def __init__(self) -> None:
        self._variables: dict[str, _Variable] = {}
        self._counters: set[str] = set()

    def watch(self, body: Any) -> None:
        while isinstance(body := inspect.unwrap(body), functools.partial):
            body = body.func
        if not isinstance(body := getattr(body, "__func__", body), FunctionType):
            return
        functions = [body]
        for function in functions:
            code, names = function.__code__, function.__globals__
            cells = dict(zip(code.co_freevars, function.__closure__ or ()))
            for name, is_advanced in _carried_variables(code).items():
                self._variables[f"{function.__qualname__}/{name}"] = _Variable(
                    *(_access_cell(cells[name]) if name in cells else _access_global(names, name)),
                    is_advanced,
                )
            for each in (*map(names.get, code.co_names), *map(_contents, cells.values())):
                called: Any = inspect.unwrap(each) if type(each) is FunctionType else None
                if getattr(called, "__globals__", None) is names and called not in functions:
                    functions.append(called)

    def get(self) -> Numbers:
        numbers: Numbers = {}
        for key, variable in self._variables.items():
            if _is_real(value := variable.get()):
                numbers[key] = value, True
            elif type(value) is int:  # A sum of floats may begin as 0.
                numbers[key] = value, key in self._counters
        return numbers

    def texts(self) -> dict[str, str]:
        """For each variable, a text that changes with its number, and is empty if it holds none."""
        numbers = {key: format(value) for key, (value, _) in self.get().items()}
        return dict.fromkeys(self._variables, "") | numbers

    def put(self, saved: Numbers) -> None:
        for key, (value, is_kept) in saved.items():
            if is_kept and type(value) is int:
                self._counters.add(key)
            variable = self._variables.get(key)
            if variable and (is_kept or key in self._counters or _is_real(variable.get())):
                variable.set(value)

    def changes(self, stored: Numbers, *, by_update: bool) -> Numbers:
        """What differs from `stored`. With `by_update`, that shows which integers are counters."""
        numbers = self.get()
        for key, (value, _) in numbers.items() if by_update else ():
            has_moved = type(value) is int and value != stored.get(key, (value,))[0]
            if has_moved and self._variables[key].is_advanced:
                self._counters.add(key)
                numbers[key] = value, True
        return {key: number for key, number in numbers.items() if number != stored.get(key)}


def _is_real(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return isinstance(value, float)
    return (
        value.is_cpu and value.ndim == 0 and value.is_floating_point() and not value.requires_grad
    )


@functools.cache
def _carried_variables(code: CodeType) -> dict[str, bool]:
    """The outer variables that the code both reads and assigns, and whether it does so by `+=`."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    read = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF")}
    carried: dict[str, bool] = {}
    for before, this in itertools.pairwise(instructions):
        is_nonlocal = this.opname == "STORE_DEREF" and this.argval in code.co_freevars
        if (is_nonlocal or this.opname == "STORE_GLOBAL") and this.argval in read:
            is_sum = before.opname == "INPLACE_ADD" or before.argrepr == "+="
            carried[this.argval] = is_sum or carried.get(this.argval, False)
    return carried


_Access = tuple[Callable[[], object], Callable[[object], None]]


def _access_global(names: dict[str, object], name: str) -> _Access:
    return functools.partial(names.get, name), functools.partial(names.__setitem__, name)


def _access_cell(cell: CellType) -> _Access:
    return functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents")


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None

"""Turns a forked process into what the interpreter would have made of the workers' command."""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, NoReturn

from regroup._forking.description import this_worker
from regroup._forking.imports import Imports, thread_names
from regroup._forking.prologue import Prologue, Use


@dataclass
class Command:
    words: list[str]
    start: int
    """The index of the script, or of `-m` or `-c`."""
    environment: dict[str, str]

    @property
    def program(self) -> list[str]:
        return self.words[self.start :]

    def is_supported(self) -> bool:
        return self.program[0] in ("-m", "-c") or self.program[0].endswith(".py")

    def arguments(self) -> list[str]:
        """`sys.argv` as it is while the interpreter looks for the program."""
        first, *rest = self.program
        return [first, *rest[1:]] if first in ("-m", "-c") else [first, *rest]

    def folder(self) -> str | None:
        """What the interpreter puts first on `sys.path`."""
        if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
            return None
        first = self.program[0]
        return {"-c": "", "-m": os.getcwd()}.get(first, os.path.dirname(os.path.realpath(first)))

    def prologue(self, imported: Iterable[str]) -> Prologue:
        if self.program[:2] != ["-m", "regroup.auto"]:
            return Prologue(self.program, self.folder(), imported)
        inner = Command(self.words, self.start + 2, self.environment)
        prologue = Prologue(inner.program, inner.folder(), imported)
        prologue.steps.insert(0, Use("regroup.auto"))
        return prologue


def begin(command: Command, imports: Imports, changes: list[str]) -> CodeType:
    """Applies the launcher's changes to the environment, and returns the program's code."""
    this_worker.is_forked = True
    for change in changes:
        name, has_value, value = change.partition("=")
        for environment in (os.environ, command.environment):
            if has_value:
                environment[name] = value
            else:
                environment.pop(name, None)
    folder = os.getcwd()

    def start_afresh() -> NoReturn:
        os.chdir(folder)
        os.execvpe(command.words[0], command.words, command.environment)

    names = (change.partition("=")[0] for change in changes)
    differs = any(imports.conflicts(name, os.environ.get(name), at_start=True) for name in names)
    if differs or imports.are_stale():
        start_afresh()
    _guard_environment(imports, start_afresh)  # Loading a module runs the code of its packages.
    try:
        return _load(command)
    except (ImportError, OSError, SyntaxError, ValueError):
        start_afresh()  # The interpreter reports it in its own way.


def _load(command: Command) -> CodeType:
    """Sets up `sys` and `__main__` for the program."""
    sys.orig_argv = command.words
    importlib.invalidate_caches()
    first, *rest = command.program
    main = vars(sys.modules["__main__"])
    for name in [name for name in main if not name.startswith("__")]:
        del main[name]
    if (folder := command.folder()) is not None:
        sys.path.insert(0, folder)
    if first == "-c":
        return compile(rest[0], "<string>", "exec", dont_inherit=True)
    if first != "-m":
        path = os.path.join(os.getcwd(), first)
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        with open(path, "rb") as script:
            return compile(script.read(), path, "exec", dont_inherit=True)
    spec: Any = importlib.util.find_spec(rest[0])
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{rest[0]}.__main__")
    if spec is None or (code := spec.loader.get_code(spec.name)) is None:
        raise ImportError(rest[0])
    sys.argv[0] = spec.origin
    main.update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    main.update(__package__=spec.parent, __spec__=spec)
    return code  # type: ignore[no-any-return]


def _guard_environment(imports: Imports, start_afresh: Callable[[], NoReturn]) -> None:
    """The server has seen only the variables that one worker had when it began to train. If this
    one sets another that the imports depend on, it starts over, as long as it has not joined."""
    pid, put, unset = os.getpid(), os.putenv, os.unsetenv

    def check(name: Any, value: str | None) -> None:
        if this_worker.has_begun or os.getpid() != pid:
            return
        if imports.conflicts(os.fsdecode(name), value) and "regroup-member\n" not in thread_names():
            start_afresh()

    def putenv(name: Any, value: Any, /) -> None:
        check(name, os.fsdecode(value))
        put(name, value)

    def unsetenv(name: Any, /) -> None:
        check(name, None)
        unset(name)

    os.putenv, os.unsetenv = putenv, unsetenv  # `os.environ` calls these.

"""What a running worker tells the fork server about itself."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

SOCKET_VARIABLE = "REGROUP_FORK_SOCKET"


@dataclass
class Description:
    command: list[str]
    environment: dict[str, str]
    files: dict[str, str]
    """The file of each module, in the order in which their imports ended."""
    on_demand: str | None
    """A module that its library imports at first need, after the program's prologue."""
    borrowed: dict[str, list[str]]
    """What `borrowed` gives for that module's library."""


@dataclass
class _Worker:
    is_forked: bool = False
    has_begun: bool = False
    """It has come to its first run of steps."""


this_worker = _Worker()


def connect() -> socket.socket:
    launcher = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        launcher.connect("\0" + os.environ[SOCKET_VARIABLE])
    except BaseException:
        launcher.close()
        raise
    return launcher


def loaded_files() -> dict[str, str]:
    return {name: file for name, file, _ in _loaded_modules()}


def describe_to_launcher(on_demand: str | None = None) -> None:
    """Call it once the program has made its imports. Without a launcher that listens, or under a
    wrapper that a replacement must go through too, it does nothing."""
    had_begun, this_worker.has_begun = this_worker.has_begun, True
    if had_begun or this_worker.is_forked or SOCKET_VARIABLE not in os.environ:
        return
    # Any object may lie in `sys.modules`, and no job is to fail for want of a fork server.
    with contextlib.suppress(Exception), connect() as launcher:
        peer = launcher.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        if struct.unpack("3i", peer)[0] != os.getppid():
            return
        patches = borrowed(on_demand.partition(".")[0]) if on_demand else {}
        description = Description(
            sys.orig_argv, dict(os.environ), loaded_files(), on_demand, patches
        )
        with tempfile.TemporaryFile("w", encoding="ascii") as file:
            file.write(json.dumps(vars(description)))
            file.flush()
            socket.send_fds(launcher, [b"description"], [file.fileno()], socket.MSG_NOSIGNAL)


def _loaded_modules() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, file and globals of each module, without aliases."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays lazy.
            spec = names.get("__spec__")
            if spec is not None and spec.name == name and spec.has_location:
                yield name, spec.origin, names


def borrowed(library: str) -> dict[str, list[str]]:
    """For each module of the library, its functions and classes that come from elsewhere. A patch
    adds to them. Regroup's own patches do not count, as they bear any order of imports."""

    def home(value: Any) -> str:
        if type(value) is FunctionType:
            return str(value.__globals__.get("__name__"))
        kind = value if issubclass(type(value), type) else type(value)
        return str(vars(kind).get("__module__"))

    return {
        module: [
            f"{name} from {home(value)}"
            for name, value in list(names.items())
            if callable(value)
            and type(value) is not BuiltinFunctionType
            and home(value).partition(".")[0] not in (library, "regroup")
        ]
        for module, _, names in _loaded_modules()
        if module.partition(".")[0] == library
    }

"""State that each rank has for itself: generators, buffers, and objects protected `per_rank`.

This state is stored before each vote, and the vote carries it to its mirrors on other ranks. What
the script changes after that, in an update or between two calls, goes into an *amendment*. The
amendment is usually empty, or else the same on all ranks. So if a rank dies before its amendment
has reached a mirror, its replacement gets another rank's. Each amended value has the checksum of
the value that it replaces, and is applied only if that matches. Amended buffers and variables are
always applied.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import regroup
from regroup import Protection
from regroup.torch import _codec
from regroup.torch._generators import Generator, global_generator, global_generators, seed_from
from regroup.torch.training.state._buffers import Buffers
from regroup.torch.training.state._entry_changes import apply_changes, changes_between
from regroup.torch.training.state._handover import Handover
from regroup.torch.training.state._parts import Blob, NamedStates, Values
from regroup.torch.training.state._variables import Variables

_GENERATORS = "generators"
_VARIABLES = "training/variables"


class RankState:
    """Declares, stores and restores all of this rank's own state."""

    def __init__(self) -> None:
        self._values: list[tuple[Values, str]] = []
        self._buffers: list[tuple[Buffers, str]] = []
        self._script_objects: set[str] = set()
        self._amended_by_entry: set[str] = set()
        self._generators: dict[str, Generator] = {}
        self._global_values = Values(
            _GENERATORS, self._get_globals, self._put_globals, Protection.inherited
        )
        self.variables = Variables()
        self.handover = Handover(self.variables)
        self._numbers = Values(
            _VARIABLES,
            self.variables.get,
            self.variables.put,
            Protection.inherited,
            is_optional=True,
        )
        self._amendment = Blob("training/amendment", Protection.inherited)
        # A rank that growth adds inherits another rank's generators. That is right if the script
        # seeds all ranks alike. If it does not, the two ranks would draw the same numbers. Digests
        # of the generators' first states tell the cases apart: `_first_digests` are inherited with
        # the generators, and `_own_first_digests` are this process's.
        self._first_digests: dict[str, int] = {}
        self._own_first_digests: dict[str, int] = {}
        # This is never inherited, so it is 0 on a rank that has only another rank's state.
        self._has_voted = bytearray(1)
        self.add("training/seeds", lambda: self._first_digests, self._put_first_digests)

    def add(
        self, name: str, get: Callable[[], Any], put: Callable[[Any], object], group: str = "dp-cp"
    ) -> None:
        self._values.append((Values(name, get, put, Protection.inherited), group))

    def add_named_states(self, name: str, states: NamedStates) -> None:
        """They are amended entry by entry, as some may differ by rank while others change alike."""
        self.add(name, states.get, states.put)
        self._amended_by_entry.add(name)

    def add_object(self, values: Values, group: str) -> None:
        """Adds an object that the script has protected `per_rank`. Another rank's amendment could
        not replace this rank's changes to it, so `amend` reports those."""
        self._values.append((values, group))
        self._script_objects.add(values.name)

    def add_generator(self, name: str, generator: Generator, group: str) -> None:
        self._generators[name] = generator
        self.add(name, generator.get, generator.put, group)

    def add_buffers(self, buffers: Buffers, group: str) -> int:
        """Returns the number by which an amendment refers to them."""
        self._buffers.append((buffers, group))
        return len(self._buffers) - 1

    def declare(self, job: regroup.Job) -> list[object]:
        self._job = job
        self._own_first_digests = {name: each.digest() for name, each in self._all_generators()}
        self._first_digests = dict(self._own_first_digests)
        dense = job.group("dp-cp")
        registrations = self._global_values.declare(job, dense)
        registrations += self._numbers.declare(job, dense)
        registrations += self._amendment.declare(job, dense)
        for part, group in (*self._values, *self._buffers):
            registrations += part.declare(job, job.group(group))
        voted = job.protect("training/voted", self._has_voted, Protection.per_rank, dense)
        return [*registrations, voted]

    def store(self) -> None:
        """Call this before a vote. It empties the amendment."""
        self._global_values.store()
        self._numbers.store()
        for values, _ in self._values:
            values.store()
            values.check_size()
        for buffers, _ in self._buffers:
            buffers.store()
        self._amendment.assign(b"")
        self._has_voted[0] = 1

    def amend(self, *, after_step: bool = False) -> list[str]:
        """Records all changes since `store`. Returns the names of `per_rank` objects among them."""
        changes: dict[str, Any] = {}
        if self._global_values.encode() != self._global_values.blob.data:
            stored = self._global_values.decode()
            for name, generator in global_generators().items():
                before, now = _codec.encode(stored.get(name)), _codec.encode(generator.get())
                if now != before:
                    changes[f"{_GENERATORS}/{name}"] = [zlib.crc32(before), now]
        for values, _ in self._values:
            if (now := values.encode()) == values.blob.data:
                continue
            if values.name in self._amended_by_entry:
                changes[values.name] = changes_between(values.decode(), values.get(), levels=2)
            else:
                changes[values.name] = [zlib.crc32(values.blob.data), now]
        if numbers := self.variables.changes(self._numbers.decode(), by_update=after_step):
            changes[_VARIABLES] = numbers
        buffers = {i: each for i, (b, _) in enumerate(self._buffers) if (each := b.changes())}
        self._amendment.assign(_codec.encode([changes, buffers]) if changes or buffers else b"")
        return sorted(self._script_objects & changes.keys())

    def load(self, *, is_skipping_run: bool) -> None:
        """A worker that skips a run keeps its own variables. Its script may compute the end of its
        next run from them, which the job's later values would move."""
        data = bytes(self._amendment.data)
        amendment: Any = _codec.decode(data) if data else [{}, {}]
        changes, buffers = amendment
        stored = self._global_values.decode()
        for name in {*stored, *global_generators()}:
            before, now = changes.get(f"{_GENERATORS}/{name}", (None, None))
            if before == zlib.crc32(_codec.encode(stored.get(name))):
                stored[name] = _codec.decode(now)
        self._put_globals(stored)
        for index, (each, _) in enumerate(self._buffers):
            each.load()
            each.apply(buffers.get(index, {}))
        for values, _ in self._values:
            value, change = values.decode(), changes.get(values.name)
            if isinstance(change, dict):
                apply_changes(value, change)
            elif change and change[0] == zlib.crc32(values.blob.data):
                value = _codec.decode(change[1])
            values.put(value)
        if not is_skipping_run:
            self.variables.put(self._numbers.decode() | changes.get(_VARIABLES, {}))
            self.handover.after_restore(self._job.rank)
        if not self._has_voted[0]:
            self._reseed_inherited_generators()

    def keep_buffers(self) -> None:
        """Call this at the start of a step. `rewind_buffers` goes back there, in its update."""
        for buffers, _ in self._buffers:
            buffers.keep()

    def rewind_buffers(self) -> None:
        for buffers, _ in self._buffers:
            buffers.rewind()

    def get_generators(self) -> dict[str, Any]:
        return {name: generator.get() for name, generator in self._all_generators()}

    def put_generators(self, states: dict[str, Any]) -> None:
        for name, generator in self._all_generators():
            if name in states:
                generator.put(states[name])

    def _reseed_inherited_generators(self) -> None:
        for name, generator in self._all_generators():
            own = self._own_first_digests.get(name)
            if self._first_digests.get(name) != own:
                generator.seed(seed_from(own, self._job.step, self._job.rank))
        self._first_digests = dict(self._own_first_digests)

    def _all_generators(self) -> list[tuple[str, Generator]]:
        named = [(f"{_GENERATORS}/{name}", each) for name, each in global_generators().items()]
        return named + list(self._generators.items())

    def _put_first_digests(self, digests: dict[str, int]) -> None:
        self._first_digests = digests

    @staticmethod
    def _get_globals() -> dict[str, Any]:
        return {name: generator.get() for name, generator in global_generators().items()}

    @staticmethod
    def _put_globals(states: dict[str, Any]) -> None:
        for name, state in states.items():
            global_generator(name).put(state)

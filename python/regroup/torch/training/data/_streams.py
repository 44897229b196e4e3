"""Data that can only be read in order: an IterableDataset, or any iterable from a function.

Each data slot has a stream of its own, and a rank reads the streams whose batches it needs. If the
loader has `state_dict`, as StatefulDataLoader does, a rank takes over a slot by loading the state
that the previous reader has shared. Otherwise it reads the stream again from its start.
"""

from __future__ import annotations

import contextlib
import copy
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from regroup import UsageError
from regroup.torch import _codec
from regroup.torch._generators import global_generator, global_generators, seed_from
from regroup.torch.backend import _session
from regroup.torch.training._data_ranks import DataRanks
from regroup.torch.training.data._prefetch import copy_of, draw_base_seed

# Attributes in which datasets commonly keep the rank and the number of ranks that they were made
# for, and attributes that hold further such objects. A wrong guess is caught, because the first
# batch of a stream that is read for another rank is compared with that rank's own.
_RANK_NAMES = ("rank", "global_rank", "dp_rank", "shard", "shard_id", "shard_index")
_SIZE_NAMES = ("world_size", "world", "num_replicas", "dp_world_size", "num_shards", "shards")
_NESTED_NAMES = ("dataset", "data", "distributed")

_NOT_PORTABLE = (
    "this rank cannot read the stream of rank {slot} as that rank has, which it needs after a "
    "fault or a resume. The stream must give the same batches each time, and may depend on the "
    "rank only through dist.get_rank() in __iter__, or attributes `rank` and `world_size`. Or give "
    "step.batches() a function `lambda rank, ranks: DataLoader(...)`, made once"
)


class Stream:
    """Reads one source of batches for any slot.

    The cursor has three lists, by slot: `seeds` for the slot's generators, the digest of its
    `first` batch, and its reader's last shared state in `states`. It also has `is_stateful`, and
    `drawn`, the number of batches that all slots together have given.
    """

    def __init__(self, ranks: DataRanks, initial: tuple[int, int], slots: int) -> None:
        self._job, self._ranks, self._initial, self._slots = _session.job(), ranks, initial, slots
        self._readers: dict[int, _Reader] = {}
        self._verified: set[int] = set()

    def draw(
        self,
        source: Any,
        cursor: dict[str, Any],
        start: dict[str, Any],
        draws: list[tuple[int, int]],
    ) -> list[Any]:
        """Returns a batch for each (slot, number) in `draws`.

        It is a collective of all ranks if the stream is new or has state. `start` is the cursor as
        it was when the step began.
        """
        if "first" not in cursor:
            self._open(source, cursor)
        slots = {slot for slot, _ in draws}
        self._readers = {slot: each for slot, each in self._readers.items() if slot in slots}
        batches = [self._batch(source, cursor, start, slot, number) for slot, number in draws]
        if any(self._readers[slot].draws_seed(number) for slot, number in draws):
            draw_base_seed(None)
        for slot, reader in self._readers.items():
            reader.forget_before(min(number for own, number in draws if own == slot))
        if cursor["is_stateful"]:
            states = list(cursor["states"])
            for slot, state in self._all_gather(
                {s: each.state() for s, each in self._readers.items()}
            ):
                if states[slot] is None or state["count"] > states[slot]["count"]:
                    states[slot] = state
            cursor["states"] = states
        return batches

    def _batch(
        self, source: Any, cursor: dict[str, Any], start: dict[str, Any], slot: int, number: int
    ) -> Any:
        reader = self._readers.get(slot)
        if reader is None or not reader.can_read(number):
            if slot not in self._verified:
                self._verify(source, cursor, slot)
            reader = self._readers[slot] = self._new_reader(source, cursor["seeds"][slot], slot)
            if state := start.get("states", {slot: None})[slot]:
                reader.load(state)
        if number - reader.count < self._slots:
            return reader.read(number)
        limit = 10 * self._job.options.op_timeout
        with self._job.long_phase("reading a stream up to its place", limit):
            return reader.read(number)

    def _open(self, source: Any, cursor: dict[str, Any]) -> None:
        """Records each slot's seeds and first batch. It also reads one slot a second time, another
        rank's if the job can resize, to refuse now a stream that would fail after a fault."""
        rank, ranks = self._ranks.rank_and_size()
        found = {}
        for slot in range(rank, self._slots, ranks):
            # Derive the seeds from this rank's generators. Ranks that the script seeds alike then
            # get equal seeds, which a stream needs if it shuffles before it splits.
            digests = {
                name: each.digest() for name, each in global_generators(on_host=True).items()
            }
            seeds = {name: seed_from(each, slot // ranks) for name, each in digests.items()}
            reader = self._new_reader(source, seeds, slot)
            found[slot] = seeds, digest_of(reader.read(0)), reader.has_state()
        known = dict(self._all_gather(found))
        cursor["seeds"], cursor["first"], stateful = map(list, zip(*map(known.get, sorted(known))))
        cursor["is_stateful"], cursor["states"] = stateful[0], [None] * self._slots
        self._verified = set()
        may_resize = len(self._ranks.possible_sizes()) > 1
        self._verify(source, cursor, (rank + may_resize) % self._slots)

    def _verify(self, source: Any, cursor: dict[str, Any], slot: int) -> None:
        first = self._new_reader(source, cursor["seeds"][slot], slot).read(0)
        if digest_of(first) != cursor["first"][slot]:
            raise UsageError(_NOT_PORTABLE.format(slot=slot))
        self._verified.add(slot)

    def _all_gather(self, values: dict[int, Any]) -> list[tuple[int, Any]]:
        """All ranks' (slot, value) pairs. Ranks that hold parts of one model read the same slots,
        so a slot may appear several times, with equal values."""
        everyone = self._job.world().all_gather_bytes(_codec.encode(values))
        return [pair for each in everyone for pair in _codec.decode(each).items()]

    def _new_reader(self, source: Any, seeds: dict[str, int], slot: int) -> _Reader:
        is_world = self._ranks.rank_and_size()[1] == self._job.world_size
        rank_override = (slot, self._slots) if is_world else None
        reader = _Reader(seeds, rank_override)
        with reader.isolated():
            if isinstance(source, DataLoader):
                reader.open(loader_for(source, self._initial, (slot, self._slots)))
            else:
                reader.open(source(slot, self._slots))
        return reader


class _Reader:
    """Reads one slot's batches, epoch after epoch. `count` is how many it has read."""

    def __init__(self, seeds: dict[str, int], rank_override: tuple[int, int] | None) -> None:
        self._session, self._rank_override, self._seeds = _session.current(), rank_override, seeds
        self._generators: dict[str, Any] = {}
        self._batches: Iterator[Any] | None = None
        self._epoch = 0
        self.count = 0
        # A step that is redone needs its batches again. The body may have written to the first
        # ones, so these are copies.
        self._recent: dict[int, Any] = {}
        self._epoch_starts = {0}

    def open(self, iterable: Any) -> None:
        self._iterable = iterable

    def has_state(self) -> bool:
        """Whether the stream can be resumed from a state dictionary.

        If the dataset has no state, StatefulDataLoader only counts batches, and its count is wrong
        after a load. Such a stream counts as having no state, and is read again from its start.
        """
        if not all(hasattr(self._iterable, each) for each in ("state_dict", "load_state_dict")):
            return False
        return not isinstance(self._iterable, DataLoader) or _has_dataset_state(self.state()["own"])

    def can_read(self, number: int) -> bool:
        return number >= self.count or number in self._recent

    def read(self, number: int) -> Any:
        if number in self._recent:
            return copy.deepcopy(self._recent[number])
        with self.isolated():
            while self.count <= number:
                batch = self._next()
        self._recent[number] = copy.deepcopy(batch)
        return batch

    def draws_seed(self, number: int) -> bool:
        """Whether the script's own loop would draw from the global generator before that batch."""
        loader = self._iterable
        if not isinstance(loader, DataLoader) or loader.generator is not None:
            return False
        return number == 0 if loader.persistent_workers else number in self._epoch_starts

    def forget_before(self, number: int) -> None:
        self._recent = {key: each for key, each in self._recent.items() if key >= number}

    def state(self) -> dict[str, Any]:
        with self.isolated():
            own = self._iterable.state_dict()
        return {"count": self.count, "epoch": self._epoch, "own": own, "random": self._generators}

    def load(self, state: dict[str, Any]) -> None:
        self.count, self._epoch = state["count"], state["epoch"]
        with self.isolated():
            self._iterable.load_state_dict(copy.deepcopy(state["own"]))
            self._begin_epoch()
        self._generators = state["random"]

    def _begin_epoch(self) -> None:
        dataset = getattr(self._iterable, "dataset", self._iterable)
        if self._epoch > 0 and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(self._epoch)
        self._batches = iter(self._iterable)

    def _next(self) -> Any:
        for is_new_epoch in (False, True):
            if is_new_epoch:
                self._epoch += 1
                self._epoch_starts.add(self.count)
            if self._batches is None or is_new_epoch:
                self._begin_epoch()
            assert self._batches is not None
            with contextlib.suppress(StopIteration):
                batch = next(self._batches)
                self.count += 1
                return batch
        raise UsageError(f"the stream has ended after {self.count} batches, and cannot begin again")

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Runs the code inside with the slot's own generators, and with the slot as the process's
        rank.

        Worker processes that a loader forks meanwhile inherit both.
        """
        generators = {name: global_generator(name) for name in self._seeds}
        before = {name: each.get() for name, each in generators.items()}
        for name, each in generators.items():
            each.put(self._generators[name]) if self._generators else each.seed(self._seeds[name])
        claimed = dict(zip(("RANK", "WORLD_SIZE"), map(str, self._rank_override or ())))
        variables = {name: os.environ[name] for name in claimed if name in os.environ}
        os.environ.update({name: claimed[name] for name in variables})
        self._session.rank_override = self._rank_override
        try:
            yield
        finally:
            self._session.rank_override = None
            os.environ.update(variables)
            self._generators = {name: each.get() for name, each in generators.items()}
            for name, each in generators.items():
                each.put(before[name])


def _has_dataset_state(state: Mapping[str, Any]) -> bool:
    """Looks for the keys under which StatefulDataLoader keeps a dataset's own state."""
    if any(state.get(key) is not None for key in ("dataset_state", "dataset_iter_state")):
        return True
    return any(_has_dataset_state(each) for each in state.values() if isinstance(each, Mapping))


def loader_for(loader: DataLoader[Any], initial: tuple[int, int], wanted: tuple[int, int]) -> Any:
    """A copy of a loader that was made for the `initial` rank and size, changed to the `wanted`."""
    own, dataset = copy_of(loader), loader.dataset
    # Share arrays and long collections with the original. They are only read, and may be most of
    # the process's memory.
    held = getattr(dataset, "__dict__", {}).values()
    shared = {id(each): each for each in held if hasattr(each, "shape") or _is_long(each)}
    try:
        vars(own)["dataset"] = copy.deepcopy(dataset, shared)
    except (TypeError, RuntimeError) as error:
        raise UsageError(f"{_NOT_PORTABLE.format(slot=wanted[0])} ({error})") from error
    _renumber(own.dataset, initial, wanted)
    return own


def _is_long(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) > 100_000


def _renumber(owner: object, initial: tuple[int, int], wanted: tuple[int, int]) -> None:
    attributes = getattr(owner, "__dict__", {})
    for key, value in attributes.items():
        name = key.lstrip("_")
        if name in _NESTED_NAMES:
            _renumber(value, initial, wanted)
        for names, old, new in zip((_RANK_NAMES, _SIZE_NAMES), initial, wanted):
            if name in names and type(value) is int and value == old:
                attributes[key] = new


def digest_of(batch: object) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            digest.update(_codec.encode(value.cpu()))
        elif isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                add(each)
        elif hasattr(value, "tobytes"):
            digest.update(value.tobytes())
        elif isinstance(value, str | bytes | int | float):
            digest.update(repr(value).encode())
        elif hasattr(value, "__dict__"):
            add(vars(value))

    add(batch)
    return digest.hexdigest()[:16]

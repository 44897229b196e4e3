"""Keeps track of how far each loader has been read, by data slot and not by rank.

A job has one *slot* for each data-parallel rank that it began with. A slot's samples are those that
this rank would have drawn. Each microbatch of a step is one batch of one slot, whichever rank takes
it. So no fault, resize or resume skips or repeats a sample. Everything in this package runs on the
training thread, or in a loader's worker processes.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterableDataset

from regroup import UsageError
from regroup.torch._generators import seed_from
from regroup.torch.training import _patches
from regroup.torch.training._adapter import ADAPTERS
from regroup.torch.training._passes import Passes
from regroup.torch.training._settings import warn_of_overrides
from regroup.torch.training._step import MicrobatchList, Step
from regroup.torch.training.data._prefetch import Prefetcher, SeededIndices, draw_base_seed
from regroup.torch.training.data._sampler import (
    ElasticSampler,
    SlotSamplers,
    distributed_sampler_of,
)
from regroup.torch.training.data._streams import Stream
from regroup.torch.training.state._parts import Values

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

# A loader's protected state. Checkpoints store its keys. `key` and `script` identify the loader, by
# facts that a worker which starts late knows too. `script` has the loader's settings in the latest
# launch, and `settings` those in the first launch, which are the ones in force. The other keys
# depend on the kind of loader: see `_from_slots` and `Stream`.
Cursor = dict[str, Any]

# An epoch, and the number of batches that all slots together have drawn in it.
Offset = tuple[int, int]


class Data:
    """Implements `Step.batches` for all loaders of a Training, and protects their cursors."""

    def __init__(self, training: Training) -> None:
        self._training, self._settings = training, training._settings
        self._cursors: list[Cursor] = []
        self.values = Values("training/data", lambda: self._cursors, self._put, is_optional=True)
        # The data-parallel rank and size that the script has built its loaders for.
        self.initial_rank_and_size = (0, 1)
        self._step: Step | None = None
        self._first_step: int | None = None  # The first step in which this process has drawn data.
        # By the id of each loader used in this attempt: it, its cursor, and the cursor's old value.
        self._drawn: dict[int, tuple[Any, Cursor, Cursor]] = {}
        self._caches = weakref.WeakKeyDictionary[Any, dict[Any, Any]]()

    def _put(self, cursors: list[Cursor]) -> None:
        self._cursors, self._step = cursors, None

    def batches(self, step: Step, loader: Any, groups: list[list[int]]) -> Sequence[Any]:
        """Returns one batch for each list of microbatches in `groups`.

        A rank with no microbatches must call it too, so that the cursor advances on every rank.
        """
        if step is not self._step:
            self._step, self._drawn = step, {}
            self._first_step = self._first_step or step.number
        unwrapped = (each.plain_loader(loader) for each in ADAPTERS)
        loader, finish = next(filter(None, unwrapped), (loader, lambda batch: batch))
        if not (kind := _kind_of(loader)):
            raise UsageError(
                "step.batches() takes a DataLoader with a DistributedSampler, an ElasticSampler or "
                "an IterableDataset, or a function of a rank and a number of ranks that gives a "
                "stream"
            )
        if id(loader) not in self._drawn:
            cursor = self._cursor_of(loader, kind, step)
            self._drawn[id(loader)] = loader, cursor, dict(cursor)
        _, cursor, start = self._drawn[id(loader)]
        indices = [[id - step._first for id in group] for group in groups]
        if kind == "slots":
            lazy = self._from_slots(step, loader, cursor, start, indices)
            return _LazyBatches(step._passes, map(finish, lazy), len(groups))
        batches = (
            self._from_stream(step, loader, cursor, start, indices)
            if kind == "stream"
            else self._from_elastic(step, loader, cursor, groups)
        )
        return MicrobatchList(step._passes, list(map(finish, batches)))

    # Finding a loader's cursor.

    def _cursor_of(self, loader: Any, kind: str, step: Step) -> Cursor:
        """Finds or makes the loader's cursor. Loaders that look the same are told apart by the
        order in which a step first uses them."""
        key, script = _key_of(loader, kind), _settings_of(loader, kind)
        taken = [id(cursor) for _, cursor, _ in self._drawn.values()]
        free = [each for each in self._cursors if each["key"] == key and id(each) not in taken]
        for cursor in free:
            if cursor["script"] == script:
                return cursor
        if step.number == self._first_step:
            # The script may have been edited before a resume. Then this loader matches no cursor,
            # and its old cursor matches no loader, so pair those two up.
            others = [(each, _kind_of(each)) for each in _patches.alive(DataLoader)]
            known = [_settings_of(*pair) for pair in others if pair[1] and _key_of(*pair) == key]
            for cursor in (each for each in free if each["script"] not in known):
                self._resume(cursor, script, kind)
                return cursor
        self._cursors.append({"key": key, "script": script, "settings": script})
        return self._cursors[-1]

    def _resume(self, cursor: Cursor, script: dict[str, Any], kind: str) -> None:
        """Gives a saved cursor to a loader whose settings have changed, if the samples are the
        same."""
        kept = cursor["settings"]
        changed = [key for key in script if script[key] != kept.get(key)]
        if kind == "stream" or "samples" in changed:
            raise UsageError(
                f"the checkpoint's place in the data is of a loader with {kept}, and this one has "
                f"{script}. Resume with the same loader, or make this one between two runs, where "
                "it begins at its own start"
            )
        warn_of_overrides(self._training.job, kept, script)
        cursor["script"] = script

    def _begins_run(self, step: Step) -> bool:
        return step.number == self._training._previous_last_step + 1

    def _cached(self, loader: Any, name: object, make: Any) -> Any:
        """An object that lives as long as `loader` does. `make` makes it on first use."""
        cache = self._caches.setdefault(loader, {})
        if name not in cache:
            cache[name] = make()
        return cache[name]

    # The three kinds of loader.

    def _from_elastic(
        self, step: Step, loader: DataLoader[Any], cursor: Cursor, groups: list[list[int]]
    ) -> Iterator[Any]:
        settings, period, seed = cursor["settings"], step._total, self._settings.seed
        sampler = self._cached(
            loader, repr(settings), lambda: loader.batch_sampler._with_settings(settings)
        )

        def schedule() -> Iterator[Any]:
            for offset in itertools.count(0, period):
                for group in groups:
                    samples = [each for id in group for each in sampler.indices(id + offset)]
                    yield _seeded(samples, seed, group[0] + offset)

        following = [[id + period for id in group] for group in groups]
        prefetcher = self._cached(loader, "prefetcher", Prefetcher)
        return prefetcher.fetch(
            loader, schedule, len(groups), groups, following, self._training._guards.fetching
        )

    def _from_slots(
        self,
        step: Step,
        loader: DataLoader[Any],
        cursor: Cursor,
        start: Cursor,
        groups: list[list[int]],
    ) -> Iterator[Any]:
        """Reads a loader with a DistributedSampler. `groups` has indices within the step.

        The cursor has the next Offset as `place`, the first as `began`, and the last epoch that the
        script has set as `set_epoch`.
        """
        slots, total, seed = self._settings.slots, step._total, self._settings.seed
        settings = cursor["settings"]
        samplers = self._cached(
            loader, repr(settings), lambda: SlotSamplers(loader, settings, slots)
        )
        prefetcher = self._cached(loader, "prefetcher", Prefetcher)
        own_slot = _draw_of(groups[0][0] if groups else 0, total, slots) % slots
        is_batched = loader.batch_sampler is not None
        if not is_batched and any(len(group) > 1 for group in groups):
            raise UsageError(
                "a loader with batch_size=None cannot join batches; use step.batches()"
            )

        def advance(offset: Offset, draws: int) -> Offset:
            epoch, drawn = offset[0], offset[1] + draws
            while drawn >= (length := samplers.length(epoch, own_slot) * slots):
                epoch, drawn = epoch + 1, drawn - length
            return epoch, drawn

        first = self._first_offset(step, loader, cursor, start)
        following = advance(first, total)
        # If an epoch begins in this step, do once what the script's own iter(loader) would do.
        if cursor.get("place") != following and (first[1] == 0 or following > (first[0] + 1, 0)):
            if first == cursor["began"] or not loader.persistent_workers:
                draw_base_seed(loader.generator)
            if self._begins_run(step):
                # The loader's workers have the dataset as it was before this run.
                prefetcher.stop()
        cursor["place"] = following

        def schedule() -> Iterator[Any]:
            offset = first
            while True:
                for group in groups:
                    offsets = [advance(offset, _draw_of(index, total, slots)) for index in group]
                    parts = [samplers.batch(e, at % slots, at // slots) for e, at in offsets]
                    samples = [each for part in parts for each in part] if is_batched else None
                    yield parts[0] if samples is None else _seeded(samples, seed, offsets[0])
                offset = advance(offset, total)

        now, then = (first, groups), (following, groups)
        return prefetcher.fetch(
            loader, schedule, len(groups), now, then, self._training._guards.fetching
        )

    def _first_offset(
        self, step: Step, loader: DataLoader[Any], cursor: Cursor, start: Cursor
    ) -> Offset:
        """The offset at which this step begins.

        Epochs follow each other without the script's help. The script's `set_epoch` takes effect
        only where a loop of its own would have begun again: at the end of an epoch, or in a new
        run.
        """
        sampler: Any = distributed_sampler_of(loader)
        if "place" not in start:
            sizes = (self.initial_rank_and_size[1], self._settings.slots)
            if sampler.num_replicas not in sizes and step.number == 1:
                raise UsageError(
                    f"the DistributedSampler is for {sampler.num_replicas} ranks, but the job has "
                    f"{sizes[0]} data-parallel ones; give it those as num_replicas and rank"
                )
            cursor["began"], cursor["set_epoch"] = (sampler.epoch, 0), sampler.epoch
            return sampler.epoch, 0
        is_new_loop = start["place"][1] == 0 or self._begins_run(step)
        if is_new_loop and sampler.epoch > start["set_epoch"]:
            cursor["set_epoch"] = sampler.epoch
            return sampler.epoch, 0
        return start["place"]

    def _from_stream(
        self, step: Step, source: Any, cursor: Cursor, start: Cursor, groups: list[list[int]]
    ) -> list[Any]:
        if any(len(group) > 1 for group in groups) or step._passes.is_one_batch:
            raise UsageError("a stream's batches cannot be joined into one; use step.batches()")
        slots, total, ranks = self._settings.slots, step._total, self._training._data_ranks
        stream = self._cached(
            source, "stream", lambda: Stream(ranks, self.initial_rank_and_size, slots)
        )
        first = start.get("drawn", 0)

        def draws_of(indices: list[int]) -> list[tuple[int, int]]:
            """For each microbatch, its slot and the number of its batch in that slot."""
            return [divmod(first + _draw_of(each, total, slots), slots)[::-1] for each in indices]

        with self._training._guards.fetching():
            batches = stream.draw(source, cursor, start, draws_of([each for (each,) in groups]))
        cursor["drawn"] = first + total
        return batches


class _LazyBatches(Sequence[Any]):
    """A sequence that loads each batch when the loop comes to it, as a DataLoader does."""

    def __init__(self, passes: Passes, batches: Iterator[Any], count: int) -> None:
        self._passes, self._batches, self._count = passes, batches, count
        self._loaded: list[Any] = []

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(self._count)[index]]
        while len(self._loaded) <= range(self._count)[index]:
            self._loaded.append(next(self._batches))
        return self._loaded[range(self._count)[index]]

    def __iter__(self) -> Iterator[Any]:
        return self._passes.loop(self[index] for index in range(self._count))


def _draw_of(index: int, total: int, slots: int) -> int:
    """Converts a microbatch's index in its step to the number of its draw.

    Draws go round the slots, while each rank has consecutive microbatches. This order gives every
    rank the batches of its own slot as long as the job has its first size.
    """
    if total % slots != 0:
        return index
    slot, number = divmod(index, total // slots)
    return number * slots + slot


def _seeded(samples: list[Any], *values: object) -> SeededIndices:
    indices = SeededIndices(samples)
    indices.seed = seed_from(*values)
    return indices


def _kind_of(loader: Any) -> str:
    """How the loader is read: "stream", "elastic" or "slots". It is "" if the loader cannot be
    used."""
    if not isinstance(loader, DataLoader):
        return "stream" if callable(loader) else ""
    if isinstance(loader.dataset, IterableDataset):
        return "stream"
    if isinstance(loader.batch_sampler, ElasticSampler):
        return "elastic"
    return "" if distributed_sampler_of(loader) is None else "slots"


def _key_of(loader: Any, kind: str) -> list[Any]:
    if not isinstance(loader, DataLoader):
        return [kind, getattr(loader, "__qualname__", type(loader).__name__), 0]
    return [kind, type(loader.dataset).__name__, _patches.origin(loader).after_step]


def _settings_of(loader: Any, kind: str) -> dict[str, Any]:
    if kind == "elastic":
        return {"samples": loader.batch_sampler._length, **loader.batch_sampler._settings()}
    if kind == "slots":
        return {"samples": len(loader.dataset), **SlotSamplers.settings_of(loader)}
    names = ("batch_size", "drop_last", "num_workers") if isinstance(loader, DataLoader) else ()
    return {name: getattr(loader, name) for name in names}

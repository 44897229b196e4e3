"""Publishes a trainer's parameters to inference ranks of another layout.

See docs/weight-sync.md. `include/regroup/weight_sync.hpp` holds the contracts.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist

from regroup import Buffer, Group, Job, Transport, UsageError, _core
from regroup.torch import _codec, _compat, _tensors
from regroup.torch.backend import _session
from regroup.torch.frameworks._megatron import tensor_parallel_split

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Split", "WeightReceiver", "WeightSender"]

Model: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]
_Ranges: TypeAlias = list[tuple[int, int]]

_LONGEST_WAIT = 1e9  # Seconds. Infinity is no timedelta.
_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


@dataclass(frozen=True)
class Split:
    """Which part of a whole tensor this rank has."""

    axis: int
    _: KW_ONLY
    sections: Sequence[int] = (1,)
    """The proportions of fused parts that are each split over tp: (1, 1) for gate and up."""
    size: int | None = None
    """The whole length of the axis. By default, tp times this rank's."""
    ranges: Sequence[tuple[int, int]] | None = None
    """In place of `sections`: the (begin, end) ranges that this rank has, in their order."""

    def _resolve(self, length: int, tp_rank: int, tp: int) -> tuple[int, _Ranges]:
        """The whole length of the axis, and this rank's ranges of it."""
        size = length * tp if self.size is None else self.size
        if self.ranges is not None:
            return size, list(self.ranges) or [(0, 0)]
        total = sum(self.sections)
        if total <= 0 or any(size * section % total for section in self.sections):
            raise UsageError(f"{size} cannot be cut in the proportions {tuple(self.sections)}")
        sections = [size * section // total for section in self.sections]
        return size, _core._split_evenly(sections, tp_rank, tp)


def _split_of_dtensor(tensor: Any) -> Split | None:
    """Follows DTensor's rule: each axis of the mesh chunks the range that the previous one left."""
    split = None
    mesh = tensor.device_mesh
    for index, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ != "Shard" or (split and split.axis != placement.dim):
            raise UsageError(f"only plain shards of one axis can be synced: {tensor.placements}")
        size = tensor.shape[placement.dim]
        begin, end = split.ranges[0] if split and split.ranges else (0, size)
        step = -((begin - end) // mesh.size(index))
        begin = min(begin + step * mesh.get_local_rank(index), end)
        split = Split(placement.dim, size=size, ranges=[(begin, min(begin + step, end))])
    return split


def _split_of(name: str, tensor: Any, splits: Mapping[str, Split | None]) -> Split | None:
    for pattern, split in splits.items():
        if fnmatchcase(name, pattern):
            return split
    if _compat.is_distributed(tensor):
        return _split_of_dtensor(tensor)
    if marked := tensor_parallel_split(tensor):
        axis, parts = marked
        return Split(axis, sections=(1,) * parts)
    return None


def _duration(seconds: float) -> timedelta:
    if not seconds >= 0:
        raise UsageError(f"a time must be 0 seconds or more, not {seconds}")
    return timedelta(seconds=min(seconds, _LONGEST_WAIT))


def _options(timeout: float, **values: object) -> _core._SyncOptions:
    options = _core._SyncOptions()
    options.timeout = _duration(timeout)
    for name, value in values.items():
        if value is not None:
            setattr(options, name, value)
    return options


class _Weights:
    """A model's tensors. Offloading may move them, so each call looks them up again by name."""

    def __init__(self, chunks: Sequence[Model], writes: bool) -> None:
        self._chunks, self._writes = chunks, writes
        self._shapes: dict[tuple[int, str], torch.Size] = {}

    def describe(
        self, splits: Mapping[str, Split | None], tp_rank: int, tp: int
    ) -> list[_core._Weight]:
        weights, problems = [], []
        for chunk, name, tensor in self._named():
            try:
                split = _split_of(name, tensor, splits)
                local, buffer = _compat.local(tensor), self._buffer(name, tensor)
                shape, axis = list(local.shape), 0
                ranges: _Ranges = []
                if split is not None:
                    if not -len(shape) <= split.axis < len(shape):
                        raise UsageError(f"it has no axis {split.axis}")
                    axis = split.axis % len(shape)
                    shape[axis], ranges = split._resolve(shape[axis], tp_rank, tp)
            except UsageError as error:
                problems.append(f"\n  invalid: {name}: {error}")
                continue
            # An element of a type that the core lacks travels as several bytes or reals.
            parts = local.element_size() // _tensors.flat(local.new_empty(1)).element_size()
            shape += [parts] * (parts > 1)
            # With no range the core would refuse copies that differ at all, as buffers may.
            ranges = ranges or [(0, shape[axis] if shape else 1)]
            weights.append((name, buffer, shape, axis, ranges, chunk))
            self._shapes[chunk, name] = local.shape
        if problems:
            raise UsageError("these weights cannot be synced:" + "".join(problems))
        return weights

    def buffers(self) -> list[Buffer]:
        now = {(chunk, name): tensor for chunk, name, tensor in self._named(every=True)}
        changed = [
            key[1]
            for key, shape in self._shapes.items()
            if key not in now or _compat.local(now[key]).shape != shape
        ]
        if changed:
            raise UsageError(f"these weights are gone, or have another shape: {', '.join(changed)}")
        return [self._buffer(key[1], now[key]) for key in self._shapes]

    def sample_whole_parameters(
        self, splits: Mapping[str, Split | None]
    ) -> dict[tuple[int, str], list[float]]:
        """A few values of each parameter that has no split. Buffers may differ between ranks."""
        samples = {}
        for chunk, name, tensor in self._named():
            is_parameter = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            if is_parameter and _split_of(name, tensor, splits) is None:
                values = _compat.local(tensor).detach().flatten()
                samples[chunk, name] = values[:: len(values) // 64 + 1].tolist()
        return samples

    def _named(self, every: bool = False) -> Iterator[tuple[int, str, torch.Tensor]]:
        """Each tensor, with its chunk and its name. A sender offers a tied weight under all of its
        names. A receiver writes it only once, under the first, unless `every` is set."""
        seen = set()
        for chunk, model in enumerate(self._chunks):
            is_module = isinstance(model, torch.nn.Module)
            named = (
                model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else model
            )
            for name, tensor in named.items():
                if is_module and name.endswith("_extra_state"):
                    continue
                if not isinstance(tensor, torch.Tensor):
                    raise UsageError(f"{name} is a {type(tensor).__name__}, not a tensor")
                if every or not self._writes or id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield chunk, name, tensor

    def _buffer(self, name: str, tensor: torch.Tensor) -> Buffer:
        local = _compat.local(tensor).detach()
        if self._writes and not local.is_contiguous():
            raise UsageError(f"a receiver writes {name} in place, so it must be contiguous")
        return _tensors.buffer(_tensors.flat(local.contiguous()))


class _Closing:
    """What a sender and a receiver share: `close`, and use in a `with` statement."""

    _core: _core._WeightSender | _core._WeightReceiver

    def close(self) -> None:
        """Closes the connections, and frees the copies of the weights."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WeightSender(_Closing):
    """A training rank's side. Every rank makes one. The constructor does not communicate.

    `model` is a module, a mapping from names to tensors, or a list of those with one for each
    virtual pipeline stage. `splits` maps name patterns, such as "*.o_proj.weight", to how tp splits
    those tensors, and the first match counts. With no match, a DTensor or a parameter of Megatron's
    describes its own split, and any other tensor is whole. Times are in seconds.
    """

    _core: _core._WeightSender

    def __init__(
        self,
        model: Model | Sequence[Model],
        *,
        splits: Mapping[str, Split | None] | None = None,
        job: Job | None = None,
        address: str | None = None,
        key: str | None = None,
        transport: Transport | None = None,
        timeout: float = 5,
        copies: int | None = None,
    ) -> None:
        self._job = job = job or _session.job()
        self._splits = splits or {}
        coordinates = job.mesh.coordinates(job.rank)
        self._weights = _Weights(model if isinstance(model, Sequence) else [model], writes=False)
        self._core = _core._WeightSender(
            job.world(),
            coordinates,
            self._weights.describe(self._splits, coordinates.tp, job.mesh.shape.tp),
            _options(timeout, address=address, key=key, transport=transport, copies=copies),
        )

    def publish(self, version: int) -> None:
        """Offers the model's current weights. It is a collective: call it in a step or in
        once()."""
        if self._job.mesh.shape.tp > 1:
            self._refuse_unknown_splits()
        self._core.publish(version, self._weights.buffers())

    def _refuse_unknown_splits(self) -> None:
        """A collective. The shares of a parameter whose split is not known look like copies, and a
        receiver would get any of them. Real copies may have drifted a little, by rounding."""
        job, own = self._job, self._weights.sample_whole_parameters(self._splits)
        ep = job.mesh.coordinates(job.rank).ep
        data = job.group("tp").broadcast_bytes(_codec.encode([ep, own]), 0)
        first_ep, first = _codec.decode(data)
        unlike = [
            key[1]
            for key, values in own.items()
            if ep == first_ep and len(other := first.get(key, ())) == len(values)
            if math.dist(values, other) > math.hypot(*other) / 4
        ]
        everyone = job.world().all_gather_bytes(", ".join(unlike).encode())
        if names := next(filter(None, everyone), b"").decode():
            raise UsageError(f"tp ranks differ in these parameters, so give their splits: {names}")

    def await_receivers(self, count: int, patience: float) -> int:
        """Waits up to `patience` for `count` receivers to switch to the last version, and returns
        how many have. It is a collective too."""
        return self._core.await_receivers(count, _duration(patience))


class WeightReceiver(_Closing):
    """An inference rank's side, outside the training job.

    The ranks of `group`, a process group of any back end, switch versions together. `tp_rank` and
    `tp` default to this process's rank in `group`, and its size. The other arguments are as for
    WeightSender.
    """

    _core: _core._WeightReceiver

    def __init__(
        self,
        model: Model,
        *,
        splits: Mapping[str, Split | None] | None = None,
        group: dist.ProcessGroup | Group | None = None,
        tp_rank: int | None = None,
        tp: int | None = None,
        first_layer: int = 0,
        prefixes: Sequence[str] | None = None,
        address: str | None = None,
        key: str | None = None,
        transport: Transport | None = None,
        timeout: float = 5,
    ) -> None:
        if tp_rank is None and tp is None:
            if isinstance(group, Group):
                tp_rank, tp = group.rank, group.size
            else:
                tp_rank, tp = (0, 1) if group is None else (group.rank(), group.size())
        if tp_rank is None or tp is None:
            raise UsageError("give both tp_rank and tp, or neither")
        if isinstance(prefixes, str):
            raise UsageError("prefixes must be a list of strings")
        self._group = group
        self._weights = _Weights([model], writes=True)
        self._core = _core._WeightReceiver(
            self._weights.describe(splits or {}, tp_rank, tp),
            _options(
                timeout,
                address=address,
                key=key,
                transport=transport,
                first_layer=first_layer,
                prefixes=prefixes,
            ),
        )

    @property
    def version(self) -> int | None:
        """The version that the model holds, or None before the first update."""
        return self._core.version()

    def update(self, patience: float = 0) -> bool:
        """Switches the model to the trainer's last version, whole, or leaves it untouched.

        Waits up to `patience` for a new version. Every rank of the group calls it, and gets the
        same answer. A UsageError lists every weight that is missing, ambiguous or misshapen.
        """
        return self._core.update(_duration(patience), self._weights.buffers(), self._maximum)

    def fetch(self, patience: float = 0) -> int | None:
        """Transfers a new version without touching the model, and returns its number.

        Another thread may call this during inference. A later `update` then only has to switch.
        """
        deadline = time.monotonic() + _duration(patience).total_seconds()
        while True:
            left = max(deadline - time.monotonic(), 0)
            version = self._core.fetch(_duration(min(left, _SECONDS_BETWEEN_SIGNAL_CHECKS)))
            if version is not None or left == 0:
                return version

    def _maximum(self, values: list[int]) -> list[int]:
        """The element-wise maximum over the group, by which its ranks agree on a version."""
        if self._group is None:
            return values
        if isinstance(self._group, Group):
            tensor = torch.tensor(values, device="cpu")
            self._group.all_reduce(_tensors.buffer(tensor), op=_core.ReduceOp.max)
        else:
            device = "cuda" if dist.get_backend(self._group) == "nccl" else "cpu"
            tensor = torch.tensor(values, device=device)
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

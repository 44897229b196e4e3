"""How the back end gets into `torch.distributed`.

PyTorch's interface for back ends is not enough in four places, so some of its functions are
wrapped. Each wrapper passes other back ends' calls through.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import regroup
from regroup import Options, UsageError
from regroup.torch.backend import _session
from regroup.torch.backend._process_group import ProcessGroup
from regroup.torch.backend._replay import Entry

NAME = "regroup"

# The core of the process group that PyTorch is about to ask for.
_next: regroup.Group | None = None

# While set, it gives the mesh's name for a new group, from that group's description and ranks.
Namer = Callable[[str, list[int]], str | None]
_namer: Namer | None = None


def register() -> None:
    dist.Backend.register_backend(NAME, _create, devices=["cpu", "cuda"])
    c10d.rendezvous = functools.partial(_rendezvous, c10d.rendezvous)
    c10d._new_process_group_helper = functools.partial(_declare, c10d._new_process_group_helper)
    c10d.broadcast_object_list = dist.broadcast_object_list = _replaying(c10d.broadcast_object_list)
    c10d.batch_isend_irecv = dist.batch_isend_irecv = _batching(c10d.batch_isend_irecv)


def group(name: str) -> ProcessGroup:
    """This member's group of the job's mesh, such as "dp" or "tp", as a process group.

    Unlike a list of ranks, it follows the member through a resize.
    """
    global _next
    session = _session.current()
    if session.groups.get(name) in c10d._world.pg_map:
        return session.groups[name]
    core = session.job.group(name)
    if not core.is_member:
        return dist.GroupMember.NON_GROUP_MEMBER
    _next = core
    try:
        session.groups[name] = dist.new_group(core.ranks, backend=NAME)
    finally:
        _next = None
    return session.groups[name]


@contextlib.contextmanager
def naming(namer: Namer) -> Iterator[None]:
    """Makes `new_group` give groups of the mesh, to code that knows only lists of ranks."""
    global _namer
    _namer = namer
    try:
        yield
    finally:
        _namer = None


def _create(*_: object) -> ProcessGroup:
    assert _next is not None
    return ProcessGroup(_session.current(), _next)


def _rendezvous(
    original: Callable[..., Any], url: str, rank: int = -1, world_size: int = -1, **keywords: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    """PyTorch's own needs a RANK, which a spare lacks, and makes a store that dies with rank 0."""
    # The back end is not among the arguments. Wrapping init_process_group() would show it, but not
    # in a script that has imported that function by name.
    if sys._getframe(1).f_locals.get("backend") != NAME:
        return iter(original(url, rank, world_size, **keywords))
    job = _session.join(_options(url, rank, world_size)).job
    return iter([(dist.HashStore(), job.rank, job.world_size)])


def _options(url: str, rank: int, world_size: int) -> Options:
    options = Options.from_environment()
    if options.coordinator or options.rendezvous:
        return options  # The launcher's word counts, and a replacement has no rank of its own.
    address = urlparse(url)
    if address.scheme == "tcp":
        options.master = address.netloc
    elif address.scheme != "env":
        raise UsageError(f"init_method must be env:// or tcp://HOST:PORT, not {url!r}")
    if rank >= 0:
        options.rank = rank
    if world_size >= 0:
        options.world_size = world_size
    return options


def _declare(
    original: Callable[..., Any],
    size: int,
    rank: int | None,
    ranks: list[int],
    backend: str,
    store: dist.Store,
    group_name: str,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """PyTorch tells a back end of a group only on its members, but all must count it."""
    global _next
    # There is no shared store for another back end to meet at, and it would not survive a fault.
    if isinstance(dist.GroupMember.WORLD, ProcessGroup):
        backend = dist.Backend(NAME)
    if backend == NAME and _next is None:
        job = _session.join().job
        name = _namer and _namer(keywords.get("group_desc") or "", ranks)
        _next = job.group(name) if name else _core(job, ranks, group_name)
    try:
        return original(size, rank, ranks, backend, store, group_name, *arguments, **keywords)
    finally:
        _next = None


def _core(job: regroup.Job, ranks: list[int], name: str) -> regroup.Group:
    if not ranks:
        return job.world()
    if not name.isdigit():  # PyTorch counts the groups that all ranks make, and hashes the others.
        raise UsageError("every rank must call new_group(), without use_local_synchronization")
    if ranks == list(range(job.world_size)):
        # All ranks, however many there will be. A member that joins a smaller job says the same.
        ranks = list(range(max(job.options.world_size, job.options.max_world_size)))
    return job.group(ranks)


def _batching(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch starts each message by itself. On a stream, two ranks that send first would hang."""

    @functools.wraps(function)
    def wrapper(p2p_op_list: list[dist.P2POp]) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group = p2p_op_list[0].group or dist.GroupMember.WORLD
        if isinstance(group, ProcessGroup):
            return [group.exchange(p2p_op_list)] * len(p2p_op_list)
        return function(p2p_op_list)

    return wrapper


def _replaying(broadcast_object_list: Callable[..., Any]) -> Callable[..., Any]:
    """The source keeps its own objects. One that has started late must take those that its rank
    sent at first, so it goes through the recorded transfers as a receiver."""
    signature = inspect.signature(broadcast_object_list)

    @functools.wraps(broadcast_object_list)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        group = call.arguments.get("group") or dist.GroupMember.WORLD
        if isinstance(group, ProcessGroup) and _session.current().stage is _session.Stage.start_up:
            record, stream = _session.current().record, str(group.core.index)
            # The sizes travel first, and then the objects.
            if record.has(Entry(stream, record.next_number(stream) + 1, (), None)):
                call.arguments.update(src=None, group_src=(group.rank() + 1) % group.size())
        return broadcast_object_list(*call.args, **call.kwargs)

    return wrapper

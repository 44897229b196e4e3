"""Registers the back end with `torch.distributed`.

PyTorch's interface for back ends is not enough in four places: the rendezvous, the making of a
group, `batch_isend_irecv` and `broadcast_object_list`. `_compat` intercepts those, and each handler
here passes the calls of other back ends through.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist

import regroup
from regroup import Options, UsageError
from regroup.torch import _compat
from regroup.torch.backend import _session
from regroup.torch.backend._process_group import ProcessGroup
from regroup.torch.backend._replay import Entry

NAME = "regroup"

Namer = Callable[[str, list[int]], str | None]
"""Takes a new group's description and ranks. Returns the mesh's name for that group, if any."""
_namer: Namer | None = None


def register() -> None:
    _compat.register_backend(NAME, _declare_group)
    _compat.intercept_rendezvous(_join)
    _compat.intercept_collective("broadcast_object_list", _broadcast_object_list)
    _compat.intercept_collective("batch_isend_irecv", _batch_isend_irecv)


def group(name: str) -> ProcessGroup:
    """This member's group of the job's mesh, such as "dp" or "tp", as a process group.

    Unlike a list of ranks, the group follows the member through a resize.
    """
    session = _session.current()
    if session.groups.get(name) not in _compat.rank_tables():  # It is new, or was destroyed.
        core = session.job.group(name)
        if not core.is_member:
            return dist.GroupMember.NON_GROUP_MEMBER
        with naming(lambda *_: name):
            session.groups[name] = dist.new_group(core.ranks, backend=NAME)
    return session.groups[name]


@contextlib.contextmanager
def naming(namer: Namer) -> Iterator[None]:
    """Makes `new_group` return groups of the mesh, for code that knows only lists of ranks."""
    global _namer
    _namer = namer
    try:
        yield
    finally:
        _namer = None


def _is_ours(backend: str) -> bool:
    """PyTorch also takes a back end for each device, as in "cpu:regroup,cuda:regroup"."""
    return NAME in re.split("[:,]", backend)


def _join(backend: str, url: str, rank: int, world_size: int) -> tuple[int, int] | None:
    """Joins the job in place of PyTorch's rendezvous. That needs a RANK, which a spare lacks, and
    it makes a store that would die with rank 0."""
    if not _is_ours(backend):
        return None
    job = _session.join(_options(url, rank, world_size)).job
    return job.rank, job.world_size


def _options(url: str, rank: int, world_size: int) -> Options:
    options = Options.from_environment()
    if options.coordinator or options.rendezvous:
        return options  # A launcher's settings win: the script cannot know a replacement's rank.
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


def _declare_group(
    backend: str, ranks: list[int], description: str, is_on_all_ranks: bool
) -> Callable[[], ProcessGroup] | None:
    """The job numbers groups in the order of their declaration, so non-members declare them too."""
    # Under a Regroup default group, every group is Regroup's. Another back end would have no shared
    # store for its rendezvous, and would not survive a fault.
    if not _is_ours(backend) and not isinstance(dist.GroupMember.WORLD, ProcessGroup):
        return None
    session = _session.join()
    name = _namer and _namer(description, ranks)
    core = session.job.group(name) if name else _group_of(session.job, ranks, is_on_all_ranks)
    return lambda: ProcessGroup(session, core)


def _group_of(job: regroup.Job, ranks: list[int], is_on_all_ranks: bool) -> regroup.Group:
    if not ranks:
        return job.world()
    if not is_on_all_ranks:
        raise UsageError("every rank must call new_group(), without use_local_synchronization")
    if ranks == list(range(job.world_size)):
        # A list of all ranks means all ranks at any size. With the largest size spelt out, a member
        # that joins while the job is smaller declares the same list as the others did.
        ranks = list(range(max(job.options.world_size, job.options.max_world_size)))
    return job.group(ranks)


def _batch_isend_irecv(original: _compat.Handler, p2p_op_list: list[dist.P2POp]) -> Any:
    """Starts the messages as one batch. PyTorch would start them one by one, and a CUDA stream runs
    them in turn, so two ranks that both send first would hang."""
    _compat.check_messages(p2p_op_list)
    group = p2p_op_list[0].group or dist.GroupMember.WORLD
    if isinstance(group, ProcessGroup):
        return [group.exchange(p2p_op_list)] * len(p2p_op_list)
    return original(p2p_op_list)


def _broadcast_object_list(original: _compat.Handler, /, *arguments: Any, **keywords: Any) -> Any:
    """Makes a worker that starts late act as a receiver of a recorded broadcast.

    PyTorch leaves the source's list as it is. But a replacement for the source must end up with the
    objects that its rank sent at first, since the other ranks hold those.
    """
    if not _session.has_joined() or _session.current().stage is not _session.Stage.start_up:
        return original(*arguments, **keywords)
    call = inspect.signature(original).bind(*arguments, **keywords)
    group = call.arguments.get("group") or dist.GroupMember.WORLD
    if isinstance(group, ProcessGroup):
        record, sequence = _session.current().record, str(group.core.index)
        # PyTorch broadcasts the sizes and then the objects, so look for the second operation.
        if record.has(Entry(sequence, record.next_number(sequence) + 1, (), None)):
            call.arguments.update(src=None, group_src=(group.rank() + 1) % group.size())
    return original(*call.args, **call.kwargs)

"""A trainer's start-up, in Megatron's order: environment, device, mesh and seeds."""

from __future__ import annotations

import contextlib
import os
import random
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from regroup import Mesh, MeshShape, Options, Seeds, UsageError
from regroup.torch import _compat
from regroup.torch.backend import _registration, _session
from regroup.torch.backend._process_group import ProcessGroup
from regroup.torch.backend._rendezvous import reserved_address

T = TypeVar("T")


@dataclass
class State:
    """What `mpu` remembers for the whole process. Only the training thread changes it."""

    is_initialized: bool = False
    deferred: MeshShape | None = None  # Set between initialize(defer=True) and its second half.
    seeds: Seeds | None = None
    virtual_stage: int | None = None


state = State()


def initialize(
    tp: int = 1,
    pp: int = 1,
    *,
    cp: int = 1,
    ep: int = 1,
    order: str = "tp-cp-ep-dp-pp",
    virtual_stages: int = 1,
    split_rank: int | None = None,
    seed: int = 1234,
    vary_by_dp: bool = False,
    defer: bool = False,
) -> Callable[[], None] | None:
    """Joins the job that the environment names, picks the CUDA device, sets the mesh, and seeds.

    If a default process group exists, the job is formed from its ranks. With `defer`, this only
    checks its arguments, and returns a function that does the rest. Ranks and sizes can be asked
    for before that function is called, but groups cannot.
    """
    shape = MeshShape(
        tp=tp,
        cp=cp,
        ep=ep,
        pp=pp,
        order=order,
        virtual_stages=virtual_stages,
        split_rank=split_rank,
    )
    Mesh().seeds(seed, 0)  # Refuses a bad seed before anything has happened.

    def finish() -> None:
        initialize_mesh(shape)
        job = _session.job()
        state.seeds = job.mesh.seeds(seed, job.rank, vary_by_dp=vary_by_dp)
        _seed(state.seeds.base)

    if not defer:
        finish()
        return None
    if not dist.is_initialized():
        Mesh(Options.from_environment().world_size, shape)  # Refuses a shape that does not fit.
    state.deferred = shape
    return finish


def initialize_mesh(shape: MeshShape) -> None:
    if not dist.is_initialized():
        ordinal = _local_device()  # First, or a spare with no device would fail only when needed.
        dist.init_process_group(_registration.NAME)
        if torch.cuda.is_available():
            torch.cuda.set_device(
                dist.get_rank() % torch.cuda.device_count() if ordinal is None else ordinal
            )
    elif not isinstance(dist.GroupMember.WORLD, ProcessGroup):
        _adopt()
    _session.current().set_mesh(shape)
    state.is_initialized, state.deferred = True, None


def mesh_and_rank() -> tuple[Mesh, int]:
    """The mesh as it is now, and this member's rank."""
    if state.deferred is not None:
        if dist.is_initialized():
            return Mesh(dist.get_world_size(), state.deferred), dist.get_rank()
        options = Options.from_environment()
        if options.rank is not None and not _session.has_joined():
            return Mesh(options.world_size, state.deferred), options.rank
        _session.join().set_mesh(state.deferred)  # Only the job can tell a replacement its rank.
    job = joined().job
    return job.mesh, job.rank


def joined() -> _session.Session:
    if not _session.has_joined():
        raise UsageError(
            "call regroup.torch.mpu.initialize() first, and what it returns if deferred"
        )
    return _session.current()


def rank_zero_first(build: Callable[[], T]) -> T:
    """Calls `build` on rank 0 while the others wait, and then on the others.

    If rank 0 dies, whoever takes its rank builds instead, so `build` must cope with half-written
    files. It may not communicate. The wait is bounded by the operation timeout.
    """
    session = joined()
    built: list[T] = []

    def build_on_rank_zero() -> None:
        if session.job.rank == 0 and not built:
            built.append(build())

    session.once(build_on_rank_zero)
    return built[0] if built else build()


def _local_device() -> int | None:
    """The CUDA device that LOCAL_RANK names, if there is CUDA and that is set."""
    local = os.environ.get("LOCAL_RANK", "").strip()
    if not local or not torch.cuda.is_available():
        return None
    count = torch.cuda.device_count()
    if not (local.isdecimal() and int(local) < count):
        raise UsageError(f"LOCAL_RANK is {local!r}, but the CUDA devices are 0 to {count - 1}")
    return int(local)


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    try:
        import numpy
    except ImportError:
        return
    numpy.random.seed(seed % 2**32)


def _adopt() -> None:
    """Forms the job from the ranks of another back end, and makes Regroup's world the default
    group.

    The other back end's groups go on working for code that holds them, until the first fault.
    """
    options = Options.from_environment()
    with contextlib.ExitStack() as reservation:
        if not (options.coordinator or options.rendezvous):
            _agree_on_contact(options, reservation)
        job = _session.join(options).job
    if (job.rank, job.world_size) != (dist.get_rank(), dist.get_world_size()):
        raise UsageError(
            f"this is rank {job.rank} of {job.world_size} in the job, but {dist.get_rank()} of "
            f"{dist.get_world_size()} in the default process group"
        )
    _compat.set_default_group(_registration.group("world"))


def _agree_on_contact(options: Options, reservation: contextlib.ExitStack) -> None:
    """The other back end's store has taken MASTER_PORT, so rank 0 picks a new port and a key."""
    options.rank, options.world_size = dist.get_rank(), dist.get_world_size()
    hosts = [""] * options.world_size
    dist.all_gather_object(hosts, socket.gethostname())
    host = os.environ.get("MASTER_ADDR") or hosts[0] if len(set(hosts)) > 1 else "127.0.0.1"
    contact = ["", ""]
    if options.rank == 0:
        contact = [reservation.enter_context(reserved_address(host)), secrets.token_hex(32)]
    dist.broadcast_object_list(contact)
    options.master, options.job_key = contact[0], options.job_key or contact[1]

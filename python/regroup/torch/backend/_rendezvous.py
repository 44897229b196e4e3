"""Turns the arguments of `init_process_group` into the options that the process joins with."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist

from regroup import Options, UsageError
from regroup.torch.backend import _session

LONGEST_TIMEOUT = timedelta(days=365)


def join(
    url: str, rank: int, size: int, timeout: timedelta | None, open_store: Callable[[], dist.Store]
) -> _session.Session:
    """Joins the job, unless this process has. A `rank` or `size` of -1 was not given.

    `open_store` gives the store of a URL that is neither env:// nor tcp://.
    """
    address = urlparse(url)
    query = parse_qs(address.query)
    rank, size = int(query.get("rank", [rank])[0]), int(query.get("world_size", [size])[0])
    if _session.has_joined():
        job = _session.current().job
        _check_size(size, job.options.world_size, job.world_size)
        return _session.current()

    with contextlib.ExitStack() as until_joined:
        if os.environ.get("REGROUP_COORDINATOR") or os.environ.get("REGROUP_RENDEZVOUS"):
            # A launcher's settings win, since the script cannot know a replacement's rank.
            options = Options.from_environment()
            if "WORLD_SIZE" in os.environ:
                _check_size(size, options.world_size)
        else:
            options = _read_options(rank, size, address.scheme != "env")
            if address.scheme == "tcp":
                options.master = address.netloc
            elif address.scheme != "env":
                options.master = until_joined.enter_context(_agreed_address(open_store(), options))
        if timeout is not None:
            # Votes and transfers wait as long as the script's collectives, but never less long.
            options.op_timeout = max(options.op_timeout, min(timeout, LONGEST_TIMEOUT))
        return _session.join(options)


def _check_size(size: int, *actual: int) -> None:
    if size >= 0 and size not in actual:
        raise UsageError(
            f"init_process_group was given world_size={size}, but this process is in a job of "
            f"{actual[-1]} ranks"
        )


def _read_options(rank: int, size: int, has_address: bool) -> Options:
    """Reads the environment as if it held the arguments, since MASTER_ADDR counts only beside
    WORLD_SIZE. With no address at all, Slurm's or MPI's variables may still give one."""
    given = {
        name: str(value) for name, value in (("RANK", rank), ("WORLD_SIZE", size)) if value >= 0
    }
    before = {name: os.environ.get(name) for name in given}
    if has_address or "MASTER_ADDR" in os.environ or "MASTER_PORT" in os.environ:
        os.environ.update(given)
    try:
        options = Options.from_environment()
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    options.rank = rank if rank >= 0 else options.rank
    options.world_size = size if size >= 0 else options.world_size
    return options


@contextlib.contextmanager
def _agreed_address(store: dist.Store, options: Options) -> Iterator[str]:
    """Lets rank 0 choose the coordinator's address, and tells the others through `store`."""
    store.set(f"regroup/host/{options.rank}", socket.gethostname())
    if options.rank != 0:
        yield store.get("regroup/address").decode()
        return
    hosts = {store.get(f"regroup/host/{rank}") for rank in range(options.world_size)}
    host = "127.0.0.1" if len(hosts) == 1 else options.local_addr or socket.gethostname()
    with reserved_address(host) as address:
        store.set("regroup/address", address)
        yield address


@contextlib.contextmanager
def reserved_address(host: str) -> Iterator[str]:
    """A socket that is bound but does not listen keeps a port free for the coordinator."""
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(address)
        yield f"{f'[{host}]' if ':' in host else host}:{reservation.getsockname()[1]}"

"""Runs StreamWork on the doubles of CUDA and NCCL, with stand-ins for PyTorch's CUDA classes."""

import contextlib
import ctypes
import gc
import os
import threading
import types
import weakref
from unittest import mock

import torch
import torch.distributed as dist
from common import report
from torch.utils.dlpack import to_dlpack

import regroup
import regroup.torch
from regroup.torch.backend import _session, _stream_work

cuda = ctypes.CDLL(os.environ["REGROUP_CUDA_LIBRARY"])
pointer, FLOAT, DEVICE = ctypes.c_void_p, 4, 5


def create(function, argument):
    handle = pointer()
    assert function(ctypes.byref(handle), ctypes.c_size_t(argument)) == 0
    return handle.value


class Event:
    def __init__(self, stream):
        self.handle = pointer(create(cuda.cuEventCreate, 0))
        cuda.cuEventRecord(self.handle, pointer(stream.cuda_stream))

    def query(self):
        return cuda.cuEventQuery(self.handle) == 0

    def synchronize(self):
        while not self.query():
            os.sched_yield()


class Stream:
    device = "cuda"

    def __init__(self, handle=None, device=None):
        self.cuda_stream = handle or create(cuda.cuStreamCreate, 1)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        cuda.cuStreamWaitEvent(pointer(self.cuda_stream), event.handle, 0)


current = [Stream()]


@contextlib.contextmanager
def on(stream):
    current.append(stream)
    yield
    current.pop()


def copy(to, source):
    stream = pointer(current[-1].cuda_stream)
    assert cuda.cuMemcpyAsync(pointer(to), pointer(source), ctypes.c_size_t(FLOAT), stream) == 0


class Value:
    """One float on the device."""

    def __init__(self, value):
        self.address, host = create(cuda.cuMemAlloc_v2, FLOAT), ctypes.c_float(value)
        with on(Stream()):
            copy(self.address, ctypes.addressof(host))

    def read(self):
        host = ctypes.c_float()
        copy(ctypes.addressof(host), self.address)
        return host.value

    def buffer(self):
        """Rewrites the address and the device with which a DLTensor begins."""
        capsule, contents = to_dlpack(torch.zeros(1)), ctypes.pythonapi.PyCapsule_GetPointer
        contents.restype, contents.argtypes = pointer, [ctypes.py_object, ctypes.c_char_p]
        tensor = contents(capsule, b"dltensor")
        pointer.from_address(tensor).value = self.address
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = [2, DEVICE]
        return regroup.Buffer(capsule, current[-1].cuda_stream)


def start(output):
    """An all_reduce whose result is copied to `output`. Also gives a reference to its staging."""
    staged = Value(1 + job.rank)
    started = job.world().batch().all_reduce(staged.buffer()).start()
    work = _stream_work.StreamWork(
        session, [], started, lambda: copy(output.address, staged.address)
    )
    session.works.keep(work)
    return work, weakref.ref(staged)


def rank_zero_first(body):
    """Rank 1 begins only once rank 0 has returned, so rank 0's host must not wait for it."""
    if job.rank == 1:
        job.world().barrier()
    result = body()
    if job.rank == 0:
        job.world().barrier()
    return result


def check():
    job.world().all_reduce(Value(0).buffer())  # Builds the communicator.
    output, other, threads = Value(0), Stream(), []

    def wait_elsewhere():
        work, staged = start(output)
        work.get_future().then(lambda _: threads.append(threading.current_thread()))
        with on(other):
            work.wait()
        assert job.rank == 1 or (not work.is_completed() and staged() is not None)
        return work, staged

    work, staged = rank_zero_first(wait_elsewhere)
    assert threads == [threading.current_thread()]
    with on(other):
        assert output.read() == 3
    session.works.resolve_all()
    assert work.is_completed() and staged() is None

    def wait_here():
        work, staged = start(output)
        work.wait()
        assert staged() is None and (job.rank == 1 or not work.is_completed())

    output = Value(0)
    rank_zero_first(wait_here)
    assert output.read() == 3


gc.disable()
dist.init_process_group("regroup")
session, job = _session.current(), regroup.torch.job()
stand_in = types.SimpleNamespace(
    current_stream=lambda *_: current[-1], ExternalStream=Stream, stream=on
)
with (
    mock.patch.object(_stream_work, "torch", types.SimpleNamespace(cuda=stand_in)),
    mock.patch.object(_stream_work, "Future", lambda devices: torch.futures.Future()),
):
    job.once(check)

released = []
regroup._core.set_cache_release(lambda: released.append(job.generation))


def fail_once():
    job.world().all_reduce(Value(0).buffer())
    if job.generation == 0:
        job.abort("a test")


job.once(fail_once)
ordinal = ctypes.c_int()
cuda.cuCtxGetDevice(ctypes.byref(ordinal))
report(device=ordinal.value, released=released)

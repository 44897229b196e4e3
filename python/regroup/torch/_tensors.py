"""Converts tensors to what the core takes: flat buffers of the types that it knows."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch.utils.dlpack import to_dlpack

from regroup import Buffer, UsageError

CORE_TYPES = frozenset(
    (torch.float32, torch.float64, torch.float16, torch.bfloat16)
    + (torch.int8, torch.uint8, torch.int32, torch.int64)
)


def flat(dense: torch.Tensor) -> torch.Tensor:
    """A one-dimensional view of a tensor that `is_dense`, in the order of its memory.

    Complex numbers become pairs of reals. Any other type that the core lacks becomes bytes.
    """
    vector = dense.detach().as_strided((dense.numel(),), (1,))
    if vector.is_complex():
        return torch.view_as_real(vector).view(-1)
    return vector if vector.dtype in CORE_TYPES else vector.view(torch.uint8)


def buffer(vector: torch.Tensor) -> Buffer:
    """A view of a flat tensor. The core uses a CUDA tensor in the order of the current stream."""
    if vector.is_cuda:
        return Buffer(to_dlpack(vector), torch.cuda.current_stream(vector.device).cuda_stream)
    if not vector.is_cpu:
        raise UsageError(f"a tensor must be on the CPU or a CUDA device, not on {vector.device}")
    return Buffer(to_dlpack(vector))


def stream_of(tensors: Iterable[torch.Tensor]) -> torch.cuda.Stream | None:
    """The stream that `buffer` now gives these tensors. None if none is on a CUDA device."""
    device = next((each.device for each in tensors if each.is_cuda), None)
    return None if device is None else torch.cuda.current_stream(device)


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Puts work on `stream`, in order with the current stream's work before and after it.

    The core checks and copies protected state on the stream that it was declared on, but a script
    may have changed to another since.
    """
    if stream is None or (current := torch.cuda.current_stream(stream.device)) == stream:
        yield
        return
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements fill a range of memory with no gaps or repeats, in any
    order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != expected:
            return bool(tensor.numel() == 0)
        expected *= size
    return True


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The tensors in nested lists, tuples, mappings and dataclasses, such as a module's output."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, each.name) for each in dataclasses.fields(value)])

"""Tensors as the core sees them: flat, and of the types that it knows."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch.utils.dlpack import to_dlpack

from regroup import Buffer, UsageError

CORE_TYPES = frozenset(
    (torch.float32, torch.float64, torch.float16, torch.bfloat16)
    + (torch.int8, torch.uint8, torch.int32, torch.int64)
)


def flat(dense: torch.Tensor) -> torch.Tensor:
    """The memory of a tensor without gaps, as a vector. Types that the core lacks become bytes."""
    vector = dense.detach().as_strided((dense.numel(),), (1,))
    if vector.is_complex():
        return torch.view_as_real(vector).view(-1)
    return vector if vector.dtype in CORE_TYPES else vector.view(torch.uint8)


def buffer(vector: torch.Tensor) -> Buffer:
    """A view of a flat tensor, on the current stream if it has one."""
    if vector.is_cuda:
        return Buffer(to_dlpack(vector), torch.cuda.current_stream(vector.device).cuda_stream)
    if not vector.is_cpu:
        raise UsageError(f"a tensor must be on the CPU or a CUDA device, not on {vector.device}")
    return Buffer(to_dlpack(vector))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill a range of memory, in any order."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size != 1 and stride != expected:
            return bool(tensor.numel() == 0)
        expected *= size
    return True


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Those of a module's output, at any depth."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, each.name) for each in dataclasses.fields(value)])

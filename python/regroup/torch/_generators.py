"""The random number generators of PyTorch, Python and NumPy, behind one interface."""

from __future__ import annotations

import array
import hashlib
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from regroup.torch import _codec


@dataclass(frozen=True)
class Generator:
    """Functions that read, restore and seed one generator's state."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]

    def digest(self) -> int:
        """A hash of the current state."""
        return seed_from(self.get())


def seed_from(*values: object) -> int:
    """A 63-bit seed that depends only on `values`, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(_codec.encode(values)).digest()[:8], "little") >> 1


def _get_python() -> list[Any]:
    version, words, gaussian = random.getstate()
    return [version, array.array("I", words).tobytes(), gaussian]


def _put_python(state: list[Any]) -> None:
    version, words, gaussian = state
    random.setstate((version, tuple(array.array("I", words)), gaussian))


def global_generator(name: str) -> Generator:
    """The default generator of "torch", "cuda", "python" or "numpy"."""
    if name == "torch":
        return _of_torch(torch.default_generator)
    if name == "cuda":
        return Generator(torch.cuda.get_rng_state, torch.cuda.set_rng_state, torch.cuda.manual_seed)
    if name == "python":
        return Generator(_get_python, _put_python, random.seed)
    import numpy.random

    return _of_numpy(numpy.random)


def global_generators(*, on_host: bool = False) -> dict[str, Generator]:
    """The default generators that the script may have used so far. `on_host` leaves out CUDA's."""
    names = ["torch", "python"]
    names += ["cuda"] if not on_host and torch.cuda.is_initialized() else []
    names += ["numpy"] if "numpy.random" in sys.modules else []
    return {name: global_generator(name) for name in names}


def generator_of(target: Any) -> Generator | None:
    """Wraps a generator object of PyTorch, Python or NumPy. Returns None for any other object."""
    if isinstance(target, torch.Generator):
        return _of_torch(target)
    if isinstance(target, random.Random):
        return Generator(target.getstate, target.setstate, target.seed)
    if "numpy.random" in sys.modules and isinstance(
        target, sys.modules["numpy.random"].RandomState
    ):
        return _of_numpy(target)
    if not hasattr(target, "bit_generator"):
        return None
    bits = target.bit_generator
    return Generator(
        lambda: bits.state,
        lambda state: setattr(bits, "state", state),
        lambda seed: setattr(bits, "state", type(bits)(seed).state),
    )


def _of_torch(generator: torch.Generator) -> Generator:
    return Generator(generator.get_state, generator.set_state, generator.manual_seed)


def _of_numpy(legacy: Any) -> Generator:
    return Generator(
        lambda: legacy.get_state(legacy=False),
        legacy.set_state,
        lambda seed: legacy.seed(seed % 2**32),
    )

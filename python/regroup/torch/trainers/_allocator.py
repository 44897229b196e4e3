"""Keeps the memory of a step on the CPU from going back to the kernel after every pass.

glibc returns free memory at the top of its heap, and the next pass then faults it in again. A stock
optimizer happens to prevent much of that, because it makes its state in the first step, above the
activations. Protected state exists before that step, so nothing holds the top of the heap in place.
"""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From <malloc.h>.
_MOST_KEPT_BYTES = 1 << 30
# Setting one threshold stops glibc from adapting the other. This is as far as it would raise that.
_LEAST_MAPPED_BYTES = 32 << 20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_")


def keep_freed_memory() -> None:
    """Does nothing if the user has tuned glibc's allocator, or with another C library."""
    if any(map(os.getenv, _VARIABLES)) or "glibc.malloc." in os.getenv("GLIBC_TUNABLES", ""):
        return
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) is not None:
        mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT_BYTES)

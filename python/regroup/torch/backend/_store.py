"""PyTorch's `Store`, on the key-value store that the job shares."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from regroup import Job, StepAborted, StoreOp

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.05  # Seconds between two polls.


def poll(job: Job, is_ready: Callable[[], object], timeout: timedelta) -> bool:
    """Waits for `is_ready`, and returns False if the time runs out. A fault raises StepAborted."""
    deadline, pause = time.monotonic() + timeout.total_seconds(), _FIRST_PAUSE
    while not is_ready():
        try:
            job.check()
        except StepAborted:
            if is_ready():  # A peer may have done its part just before it left.
                break
            raise
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class JobStore(dist.Store):
    """The keys that begin with `prefix`. Any thread may call it."""

    def __init__(self, job: Job, prefix: str) -> None:
        super().__init__()
        self._job, self._prefix = job, prefix

    def set(self, key: str, value: str | bytes) -> None:
        self._ask(StoreOp.set, key, value)

    def get(self, key: str) -> bytes:
        while (value := self._ask(StoreOp.get, key)) is None:
            self.wait([key])
        return value

    def add(self, key: str, amount: int) -> int:
        return int(self._ask(StoreOp.add, key, str(amount)) or 0)

    def append(self, key: str, value: str | bytes) -> None:
        self._ask(StoreOp.append, key, value)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        value = self._ask(StoreOp.compare_set, key, desired, expected)
        return _encoded(expected) if value is None else value  # As a TCPStore answers.

    def delete_key(self, key: str) -> bool:
        return self._ask(StoreOp.erase, key) is not None

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._ask(StoreOp.get, key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        timeout = timeout or self.timeout
        if not poll(self._job, lambda: self.check(keys), timeout):
            raise dist.DistStoreError(f"wait timeout after {timeout}, keys: {list(keys)}")

    def list_keys(self) -> list[str]:
        keys = (self._ask(StoreOp.list, "") or b"").decode().split("\0")[:-1]
        return [each.removeprefix(self._prefix) for each in keys]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> JobStore:
        return self

    # The names under which PyTorch's C++ calls them.
    deleteKey, getNumKeys, listKeys = delete_key, num_keys, list_keys

    def _ask(
        self, op: StoreOp, key: str, value: str | bytes = b"", expected: str | bytes = b""
    ) -> bytes | None:
        return self._job.store(op, self._prefix + key, _encoded(value), _encoded(expected))

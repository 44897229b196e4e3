"""Sends and receives, including those that the core cannot match by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from regroup.torch.backend._work import Handle


@dataclass
class Message:
    """One send or receive, as the script has asked for it."""

    tensor: torch.Tensor
    is_send: bool
    peer: int | None
    """None for a receive from any source."""
    tag: int


@dataclass
class Handles:
    """Several handles as one."""

    handles: Sequence[Handle]

    def done(self) -> bool:
        return all(each.done() for each in self.handles)

    def wait(self) -> None:
        for each in self.handles:
            each.wait()

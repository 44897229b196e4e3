"""Sends and receives, including those that the core cannot match by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from regroup.torch.backend._work import Handle, Work


@dataclass
class Message:
    """One send or receive, as the script has asked for it."""

    tensor: torch.Tensor
    is_send: bool
    peer: int | None
    """None for a receive from any source."""
    tag: int


@dataclass
class HeldMessages:
    """Messages that will start as one batch, and that batch's handle once they have."""

    messages: list[Message] = field(default_factory=list)
    work: Work | None = None


@dataclass
class Handles:
    """Several handles as one."""

    handles: Sequence[Handle]

    def done(self) -> bool:
        return all(each.done() for each in self.handles)

    def wait(self) -> None:
        for each in self.handles:
            each.wait()

"""The interface through which `Training` supports a parallelism framework.

The adapters are in `regroup.torch.frameworks`. To support another framework, subclass `Adapter`
there, and add an instance to `ADAPTERS` in `regroup/torch/__init__.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module

if TYPE_CHECKING:
    from regroup.torch.training._training import Training
    from regroup.torch.training.state._protected import ProtectedState


class Adapter:
    """What one framework needs of `Training`. The defaults suit a framework that needs nothing.

    A process has one instance of each adapter. Every adapter is asked about every object, whatever
    frameworks the script uses. The calls come from the training thread, except that
    `averages_gradients` may also come from an autograd thread.
    """

    # Questions about the script's objects.

    def averages_gradients(self, module: Module) -> bool:
        """Whether the backward pass of `module` averages gradients over the data-parallel ranks."""
        return False

    def owns_attributes(self, module: Module) -> bool:
        """Whether the plain attributes of `module` are the framework's, and are no model state."""
        return False

    def is_expert(self, parameter: Tensor) -> bool:
        """Whether the copies of `parameter` lie in the group expert_dp, and not in dp-cp."""
        return False

    def parts_of(self, target: object) -> list[Any] | None:
        """If `target` is a container of the framework's, the objects to protect in its place."""
        return None

    def plain_loader(self, loader: object) -> tuple[Any, Callable[[Any], Any]] | None:
        """If the framework has wrapped `loader`: a source that `Step.batches` can read, which is
        the same at each call, and a function that finishes each of its batches."""
        return None

    # Events, in the order in which they first come.

    def install(self) -> None:
        """Runs once, when the process makes its Training. It may patch the framework."""

    def configure(self, training: Training, models: list[Module], others: list[Module]) -> None:
        """Runs before the first run declares its state. It may set the mesh, or refuse the script.

        `models` are protected. `others` are not, but have parameters in a protected optimizer.
        """

    def before_declare(self, training: Training) -> None:
        """Runs after `configure`, once the size of the global batch is known."""

    def scan(self, state: ProtectedState) -> None:
        """Runs at the start of each call, from the first run on, to find what is new."""

    def before_load(self, target: object) -> None:
        """Runs before Regroup calls `load_state_dict` on a protected object."""

    def before_vote(self) -> None:
        """Runs at the end of a step's passes. It may communicate."""

    def after_section(self, state: ProtectedState) -> None:
        """Runs after the body of `once()`, before the vote."""

    def reset(self, state: ProtectedState) -> None:
        """Discards whatever is left of a pass that a fault or an exception has cut short."""


ADAPTERS: list[Adapter] = []


def averages_gradients(module: Module) -> bool:
    return any(each.averages_gradients(module) for each in ADAPTERS)


def is_expert(parameter: Tensor) -> bool:
    return any(each.is_expert(parameter) for each in ADAPTERS)

"""An optimizer's update rule, apart from where its state lies."""

from __future__ import annotations

import copy
from collections import defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

from regroup import Buffer, UsageError, _core
from regroup.torch._tensors import buffer

FUSED_DEVICES = ("cuda",)
"""Where AdamW runs as the core's kernel. That reads and writes each element once, where PyTorch's
makes ten passes, and it rounds a little differently."""


class Rule:
    """The update rule of a `torch.optim` class, as a function of a vector, its gradient and its
    state. It keeps no state between calls. Use it from the training thread."""

    def __init__(self, optimizer_class: type[Optimizer], defaults: dict[str, Any]) -> None:
        self._class, self._arguments = optimizer_class, defaults
        self._name = optimizer_class.__name__
        self._optimizer = optimizer_class([torch.zeros(1, 1)], **defaults)
        self.defaults: dict[str, Any] = self._optimizer.defaults

    def apply(
        self,
        settings: dict[str, Any],
        values: torch.Tensor,
        gradient: torch.Tensor,
        state: dict[str, Any] | None,
    ) -> dict[str, Any]:
        """Updates `values`, and returns their new state. `state` is None in the first step."""
        values.grad = gradient
        groups = [{**settings, "params": [values]}]
        optimizer = self._optimizer
        if state is None:
            optimizer = self._class(groups, **self._arguments)  # Adagrad makes its state here.
        else:
            optimizer.param_groups, optimizer.state = groups, defaultdict(dict, {values: state})
        optimizer.step()
        return dict(optimizer.state.pop(values, {}))

    def vectors(self, settings: dict[str, Any], device: torch.device) -> list[str]:
        """The names of the state that has a value for each element.

        Refuses an optimizer whose result depends on how its parameters are cut.
        """
        start = torch.linspace(-1, 2, 8, device=device)

        def train(part: slice) -> tuple[torch.Tensor, dict[str, Any]]:
            values = start[part].clone()
            state = self.apply(settings, values, start[part].exp(), None)
            return values - start[part], state

        try:
            moved, state = train(slice(None))
            halves = torch.cat([train(slice(4))[0], train(slice(4, None))[0]])
        except Exception as error:
            raise UsageError(f"{self._name} cannot step a flat vector: {error!r}") from error
        shapes = {key: value.shape for key, value in state.items() if torch.is_tensor(value)}
        if not torch.allclose(moved, halves, rtol=1e-3) or set(shapes.values()) - {(), (8,)}:
            raise UsageError(f"{self._name} is not element-wise, so it cannot be sharded")
        return [key for key, shape in shapes.items() if shape]

    def apply_in_place(
        self,
        settings: dict[str, Any],
        values: torch.Tensor,
        gradient: torch.Tensor,
        vectors: dict[str, torch.Tensor],
        scalars: dict[str, Any] | None,
    ) -> dict[str, Any]:
        """Updates `values` and `vectors`. Returns the new scalar state, such as the step count, and
        leaves `scalars` as it is. That is None in the first step."""
        state = None
        if scalars is not None:
            state = {key: each.detach() for key, each in vectors.items()}
            for key, value in scalars.items():
                state[key] = value.clone() if torch.is_tensor(value) else copy.deepcopy(value)
        original = values.detach()
        state = self.apply(settings, values, gradient, state)
        # The first step allocates its own state, and any step may replace a tensor instead of
        # writing it. Such results are copied back into the shard's memory.
        for now, slot in [(values, original), *((state[key], vectors[key]) for key in vectors)]:
            if now.data_ptr() != slot.data_ptr():
                slot.copy_(now)
        return {key: value for key, value in state.items() if key not in vectors}

    def is_fused(self, settings: dict[str, Any], device: torch.device) -> bool:
        """Whether `apply_fused` computes this rule."""
        is_adam = self._class in (torch.optim.AdamW, torch.optim.Adam)
        if not is_adam or device.type not in FUSED_DEVICES:
            return False
        decays_weights = settings.get("decoupled_weight_decay") or not settings["weight_decay"]
        return bool(decays_weights and not settings["amsgrad"] and not settings["maximize"])

    def apply_fused(
        self,
        settings: dict[str, Any],
        values: torch.Tensor,
        sums: list[tuple[int, Buffer]],
        scale: float,
        vectors: dict[str, torch.Tensor],
        scalars: dict[str, Any] | None,
    ) -> None:
        """The gradient is `sums` times `scale`. Each part of them has its offset in `values`."""
        _core.apply_adamw(
            sums,
            buffer(values),
            buffer(vectors["exp_avg"]),
            buffer(vectors["exp_avg_sq"]),
            lr=float(settings["lr"]),
            betas=(float(settings["betas"][0]), float(settings["betas"][1])),
            eps=settings["eps"],
            weight_decay=settings["weight_decay"],
            number=1 if scalars is None else float(scalars["step"]) + 1,
            scale=scale,
        )

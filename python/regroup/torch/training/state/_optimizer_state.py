"""Protects the state of a `torch.optim` optimizer, which usually does not exist yet.

A trial step on scratch parameters shows which tensors the optimizer will make, and each gets a slot
of protected memory. The real optimizer still makes them itself, so that their first values are its
own. After every update, a tensor that is new, or that it has rebound, is moved into its slot.
What the trial cannot show, such as the state of a layer that is frozen now, goes to the heap.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch.optim import Optimizer

import regroup
from regroup import Protection, UsageError
from regroup.torch._tensors import is_distributed, local
from regroup.torch.training.state._heap import Heap, Key
from regroup.torch.training.state._parts import Arena, Form, Part, Values, matches

_MEMBERS = ("params", "param_names")


class Parameters:
    """Every protected parameter, numbered alike on all members, as they run the same script."""

    def __init__(self) -> None:
        self.all: list[torch.Tensor] = []
        self.names: list[str] = []
        self._numbers: dict[int, int] = {}

    def add(self, name: str, parameter: torch.Tensor) -> bool:
        """Returns whether it is new."""
        if parameter in self:
            return False
        self._numbers[id(parameter)] = len(self.all)
        self.all.append(parameter)
        self.names.append(name)
        return True

    def number(self, parameter: torch.Tensor) -> int:
        if parameter not in self:
            raise UsageError(
                "an optimizer has gained a parameter that was made inside a step or a section, "
                "which a replacement would not have. Make it between two runs, or before the first"
            )
        return self._numbers[id(parameter)]

    def __contains__(self, parameter: object) -> bool:
        return id(parameter) in self._numbers


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's hyperparameters, which schedulers change."""
    return [
        {key: value for key, value in group.items() if key not in _MEMBERS}
        for group in optimizer.param_groups
    ]


def put_settings(optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=True):
        for key in [key for key in group if key not in values and key not in _MEMBERS]:
            del group[key]
        for key, value in values.items():
            if isinstance(group.get(key), torch.Tensor) and isinstance(value, torch.Tensor):
                group[key].detach().copy_(value)  # A captured graph reads it where it is.
            else:
                group[key] = value


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _forms(state: dict[Any, Any]) -> dict[Any, Form]:
    return {key: Form(value) for key, value in state.items() if isinstance(value, torch.Tensor)}


def _try_step(
    optimizer: Optimizer, group: dict[str, Any], parameter: torch.Tensor
) -> dict[Any, Form]:
    scratch = torch.ones_like(parameter).requires_grad_()
    scratch.grad = torch.ones_like(parameter)
    if isinstance(optimizer, torch.optim.SparseAdam):
        scratch.grad = scratch.grad.to_sparse(1)
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer))
    vars(shadow).pop("step", None)  # A scheduler's wrapper, which is bound to the real one.
    shadow.param_groups = [{**group, "params": [scratch]}]
    shadow.state = defaultdict(dict)
    shadow._is_trial = True
    shadow._optimizer_step_pre_hooks = shadow._optimizer_step_post_hooks = OrderedDict()
    try:
        with torch.random.fork_rng([scratch.device] if scratch.is_cuda else []):
            shadow.step()
    except Exception as error:
        raise UsageError(
            f"cannot protect {type(optimizer).__name__}: step() must work with no closure and "
            f"without communicating, but a trial raised {error!r}"
        ) from error
    return _forms(shadow.state[scratch])


def _foresee(optimizer: Optimizer) -> list[dict[Any, Form]]:
    """The tensors that each parameter's state will have."""
    foreseen = []
    for group in optimizer.param_groups:
        tried: dict[object, dict[Any, Form]] = {}
        for parameter in group["params"]:
            if optimizer.state.get(parameter) or not parameter.requires_grad:
                foreseen.append(_forms(optimizer.state.get(parameter, {})))
                continue
            form = Form(parameter)
            alike = (form.shape, form.strides, form.kind, form.spec)
            if alike not in tried:
                tried[alike] = _try_step(optimizer, group, parameter)
            foreseen.append(tried[alike])
    return foreseen


def _as_distributed(slot: torch.Tensor, spec: Any) -> torch.Tensor:
    if spec is None:
        return slot.detach()
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        slot, spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
    )


class OptimizerState(Part):
    """Its parameter groups, their settings, and each parameter's state.

    An index counts the parameters that the optimizer had at first, and then all protected ones.
    """

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        parameters: Parameters,
        heap: Heap,
        *,
        capacity: int = 0,
        foresees: bool = True,
    ) -> None:
        self._name, self._optimizer, self._known, self.heap = name, optimizer, parameters, heap
        self._first = parameters_of(optimizer)
        self._indices = {id(each): index for index, each in enumerate(self._first)}
        self._first_groups = self._groups()
        self.is_late = not foresees
        foreseen = _foresee(optimizer) if foresees else []
        places = [(i, key, form) for i, forms in enumerate(foreseen) for key, form in forms.items()]
        self._arena = Arena(form for _, _, form in places)
        self._slots = {
            (index, key): (number, _as_distributed(slot, form.spec))
            for number, ((index, key, form), slot) in enumerate(zip(places, self._arena.slots))
        }
        self._in_heap: list[tuple[int, Any, bool]] = []  # With whether it is a DTensor.
        self._filled, self._others = bytearray(), list[list[Any]]()
        self.values = Values(name, self._collect, self._distribute, capacity=capacity)

    def declare(self, job: regroup.Job, group: regroup.Group) -> list[object]:
        self.gather()
        tensors = self._arena.declare(job, group, self._name, Protection.replicated)
        return tensors + self.values.declare(job, group)

    def memory(self) -> list[torch.Tensor]:
        return list(self._arena.blocks.values())

    def gather(self) -> dict[Key, torch.Tensor]:
        """Moves tensors into their slots, and returns those that have none. The heap must take
        those, and `bind_heap` follow, before `values` is stored."""
        self._filled, self._others, self._in_heap = bytearray(len(self._slots)), [], []
        homeless = {}
        states = self._optimizer.state
        by_index = {self._index(each): state for each, state in states.items() if state}
        for index, state in sorted(by_index.items()):
            for key, value in state.items():
                if not isinstance(value, torch.Tensor):
                    self._others.append([index, key, value])
                    continue
                number, slot = self._slots.get((index, key), (0, None))
                home = None if slot is None else self._arena.slots[number]
                if home is not None and value is slot and local(slot).data_ptr() == home.data_ptr():
                    self._filled[number] = 1
                elif home is not None and matches(local(value), home):
                    home.copy_(local(value).detach())
                    local(slot).data = home  # The optimizer may have written `state[key].data = `.
                    state[key], self._filled[number] = slot, 1
                else:
                    self._in_heap.append((index, key, is_distributed(value)))
                    homeless[self._name, index, key] = value
        self._in_heap.sort(key=repr)
        return homeless

    def has_groups(self, collected: dict[str, Any]) -> bool:
        """Whether the optimizer's parameter groups are those of that state."""
        return bool((collected.get("groups") or self._first_groups) == self._groups())

    def _index(self, parameter: torch.Tensor) -> int:
        index = self._indices.get(id(parameter))
        return len(self._first) + self._known.number(parameter) if index is None else index

    def _parameter(self, index: int) -> torch.Tensor:
        first = len(self._first)
        return self._first[index] if index < first else self._known.all[index - first]

    def _groups(self) -> list[dict[str, list[Any]]]:
        return [
            {key: list(group[key]) for key in _MEMBERS if key in group}
            | {"params": [self._index(each) for each in group["params"]]}
            for group in self._optimizer.param_groups
        ]

    def bind_heap(self) -> None:
        for index, key, is_dtensor in self._in_heap:
            parameter, slot = self._parameter(index), self.heap.slots[self._name, index, key]
            state = self._optimizer.state[parameter]
            if key not in state or local(state[key]).data_ptr() != slot.data_ptr():
                state[key] = _as_distributed(slot, parameter._spec if is_dtensor else None)

    def _collect(self) -> dict[str, Any]:
        groups = self._groups()
        return {
            "settings": settings_of(self._optimizer),
            "filled": bytes(self._filled),
            "others": self._others,
            "groups": None if groups == self._first_groups else groups,
            "heap": self._in_heap,
        }

    def _distribute(self, collected: dict[str, Any]) -> None:
        groups, saved = self._optimizer.param_groups, collected.get("groups") or self._first_groups
        groups[:] = [*groups, *({} for _ in saved)][: len(saved)]
        for group, members in zip(groups, saved):
            group.update({key: list(values) for key, values in members.items()})
            group["params"] = [self._parameter(index) for index in members["params"]]
        put_settings(self._optimizer, collected["settings"])
        self._put_state(collected)

    def load_first_state(self) -> None:
        """That of the parameters which it began with. The script has yet to add any others."""
        collected, count = self.values.decode(), len(self._first)
        for key in ("others", "heap"):
            collected[key] = [each for each in collected.get(key, []) if each[0] < count]
        self._put_state(collected)

    def _put_state(self, collected: dict[str, Any]) -> None:
        state = self._optimizer.state
        state.clear()
        for (index, key), (number, slot) in self._slots.items():
            if collected["filled"][number]:
                local(slot).data = self._arena.slots[number]
                state[self._first[index]][key] = slot
        for index, key, value in collected["others"]:
            state[self._parameter(index)][key] = value
        self._in_heap = collected.get("heap", [])
        self.bind_heap()

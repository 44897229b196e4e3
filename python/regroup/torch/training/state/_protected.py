"""Turns everything that a script has given to `Training.protect` into parts of protected state."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import regroup
from regroup import Protection, UsageError
from regroup.torch._compat import is_distributed
from regroup.torch._generators import generator_of
from regroup.torch._tensors import stream_of
from regroup.torch.training import _gradients
from regroup.torch.training._adapter import ADAPTERS, is_expert
from regroup.torch.training.optimizer._replica_optimizer import ReplicaOptimizer
from regroup.torch.training.optimizer._shards import Shards
from regroup.torch.training.state._buffers import Attributes, Buffers, ModuleState
from regroup.torch.training.state._describe import describe
from regroup.torch.training.state._heap import Heap, Key
from regroup.torch.training.state._index import Index
from regroup.torch.training.state._optimizer_state import OptimizerState, Parameters, parameters_of
from regroup.torch.training.state._parts import NamedStates, Part, Values, Weights, accessors
from regroup.torch.training.state._rank_state import RankState
from regroup.torch.training.state._reshard import Resharder

# The group that holds the copies of all state but the experts'.
DENSE = "dp-cp"


@dataclass
class Target:
    """One protected object, with its stored name and the arguments of `protect`."""

    name: str
    object: Any
    per_rank: bool = False
    capacity: int = 0
    group: str = DENSE
    is_adopted: bool = False
    """Whether Regroup has found the object by itself, and the script has not protected it."""


class ProtectedState:
    """All protected objects of a Training, and the parts that hold their state.

    The names and the order of the parts are stored in checkpoints. "Late" means protected or made
    after the first run began. Only the training thread changes it.
    """

    def __init__(self, job: regroup.Job) -> None:
        self._job = job
        self.targets: list[Target] = []
        self.is_declared = False
        self.stream: torch.cuda.Stream | None = None  # That of the state on a CUDA device.
        self.parameters = Parameters()
        # Every protected module and submodule, by id.
        self.modules: dict[int, torch.nn.Module] = {}
        self.sharded: list[ReplicaOptimizer] = []
        self.wrappers = weakref.WeakSet[torch.nn.Module]()
        """The modules that average the protected parameters' gradients. Adapters add them."""
        self.has_swapped_parameters = False
        """An adapter sets this if its modules hold temporary parameters at times, as FSDP's do."""
        self.rank_state = RankState()
        self.gradient_kinds = b""  # What `GradientWatch.end_step` has last returned.
        self._names: Counter[str] = Counter()
        self._registrations: list[object] = []

        self._weights: list[Weights | Shards] = []
        self._heaps: dict[str, Heap] = {}
        self._late_parameters: list[int] = []  # Their numbers. Their values lie in the heap.
        self._optimizers: list[OptimizerState] = []
        self._values: list[Values] = []
        self._late, self.late_per_rank = NamedStates(), NamedStates()
        # The settings of optimizers, and the schedulers. `load` may have to leave these out.
        self._schedule: list[Values] = []
        self._late_schedule = NamedStates()
        self.buffers: dict[str, tuple[int, Buffers]] = {}
        """For each model's name, its buffers with their number in the amendment."""
        self._index = Index(
            lambda: describe(self), lambda: (len(self.targets), len(self.parameters.all))
        )

    def of_type(self, kind: Any) -> list[Any]:
        return [each.object for each in self.targets if isinstance(each.object, kind)]

    def has(self, each: object) -> bool:
        return any(each is target.object for target in self.targets)

    def unique_name(self, kind: str) -> str:
        """Returns `kind` the first time, and then `kind` with the numbers 2, 3 and so on."""
        self._names[kind] += 1
        return kind if self._names[kind] == 1 else f"{kind}{self._names[kind]}"

    def add_values(self, values: Values) -> None:
        """Adds state of Regroup's own. Call it before `declare`."""
        self._values.append(values)

    def add_shared(self, name: str, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        """Adds a value that is the same on all ranks, before or after `declare`."""
        self._late.add(self.unique_name(name), get, put)

    def add_inherited(
        self, name: str, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        """Likewise for a value that differs by rank. Unlike an object that is protected per rank,
        it may change in an update: see `_rank_state`."""
        states = self.late_per_rank if self.is_declared else self.rank_state
        states.add(self.unique_name(name), get, put)

    # Declaring.

    def declare(self) -> None:
        self.sharded = self.of_type(ReplicaOptimizer)
        parts = [*self._model_parts()]
        groups = {DENSE, *(each.group for each in self.targets)}
        groups |= {"expert_dp"} if any(map(is_expert, self.parameters.all)) else set()
        devices = {torch.device("cpu"), *(each.device for each in self.parameters.all)}
        self._heaps = {each: Heap(f"training/heap/{each}", devices) for each in sorted(groups)}
        parts += [(heap, group) for group, heap in self._heaps.items()]
        own = list(self._values)
        for target in self.targets:
            parts += () if target.is_adopted else self._other_parts(target)
        self._scan_frameworks()

        self._late.add("parameters", self._get_parameter_flags, self._put_parameter_flags)
        late = Values("training/late", self._late.get, self._late.put, is_optional=True)
        schedule = self._late_schedule
        late_schedule = Values("training/schedule", schedule.get, schedule.put, is_optional=True)
        self._values.append(late)
        # Load this first: it restores the parameter groups that Shards then loads settings for.
        self._schedule.insert(0, late_schedule)
        handover = self.rank_state.handover
        self.late_per_rank.add("training/handover", handover.get, handover.put)
        self.rank_state.add_named_states("training/rank", self.late_per_rank)
        parts += [(each, DENSE) for each in (*own, late, late_schedule, self._index)]

        registrations = self.rank_state.declare(self._job)
        for part, group in parts:
            registrations += part.declare(self._job, self._job.group(group))
        if any(map(is_distributed, self.parameters.all)):
            registrations.append(self._job.on_reshard(Resharder(self._job, self._index)))
        self.stream = stream_of([*self.memory(), *self.parameters.all])
        self._registrations, self.is_declared = registrations, True

    def _model_parts(self) -> Iterator[tuple[Part, str]]:
        """The parts for parameters, each with its group's name. Modules come before optimizers, so
        that a parameter which both have is stored under its name in the module."""
        sharded = {id(each) for optimizer in self.sharded for each in optimizer._parameters}
        for kind in (torch.nn.Module, Optimizer):
            for target in (each for each in self.targets if isinstance(each.object, kind)):
                named = [pair for pair in self._register(target) if id(pair[1]) not in sharded]
                for group, expert in ((target.group, False), ("expert_dp", True)):
                    weights = Weights(pair for pair in named if is_expert(pair[1]) == expert)
                    self._weights.append(weights)
                    yield weights, group
                if kind is torch.nn.Module:
                    buffers = Buffers(f"{target.name}/buffers", target.object)
                    number = self.rank_state.add_buffers(buffers, target.group)
                    self.buffers[target.name] = number, buffers
                    self._add_module(target, buffers)

    def _register(self, target: Target) -> list[tuple[str, torch.Tensor]]:
        """Numbers the target's parameters, and returns the new ones with their names."""
        each = target.object
        is_module = isinstance(each, torch.nn.Module)
        named = each.named_parameters() if is_module else enumerate(parameters_of(each))
        pairs = [(f"{target.name}/{key}", parameter) for key, parameter in named]
        return [pair for pair in pairs if self.parameters.add(*pair)]

    def _add_module(self, target: Target, buffers: Buffers | None) -> None:
        state = ModuleState(target.object, buffers)
        self.modules |= {id(each): each for each in state.modules}
        if buffers is None:
            self.late_per_rank.add(target.name, state.get, state.put)
        else:
            self.rank_state.add(f"{target.name}/extra", state.get, state.put, target.group)
        self.late_per_rank.add(f"{target.name}/modes", state.get_modes, state.put_modes)
        attributes = Attributes(state.modules)
        self.late_per_rank.add(f"{target.name}/attributes", attributes.get, attributes.put)

    def _other_parts(self, target: Target) -> Iterator[tuple[Part, str]]:
        """The parts for a target's state besides parameters and buffers, each with its group's
        name."""
        name, each, capacity = target.name, target.object, target.capacity
        if isinstance(each, ReplicaOptimizer):
            self._add_late_optimizer(target)
            for shards, group in each._parts(self._job, name, capacity, target.group):
                self._weights.append(shards)
                self._schedule.append(shards.values)
                yield shards, group
        elif isinstance(each, Optimizer):
            group = _group_of(each, target.group)
            state = OptimizerState(
                name, each, self.parameters, self._heaps[group], capacity=capacity
            )
            self._optimizers.append(state)
            self._schedule.append(state.values)
            yield state, group
        elif (generator := generator_of(each)) is not None:
            self.rank_state.add_generator(name, generator, target.group)
        elif not isinstance(each, torch.nn.Module):
            protection = Protection.per_rank if target.per_rank else Protection.rewound
            values = Values(name, *accessors(each), protection, capacity=capacity)
            if target.per_rank:
                self.rank_state.add_object(values, target.group)
                return
            (self._schedule if isinstance(each, LRScheduler) else self._values).append(values)
            yield values, target.group

    # What the script adds between two calls. A late worker adds the same objects, as its script
    # runs up to the call that the job is in.

    def add_late(self, target: Target) -> None:
        each = target.object
        if isinstance(each, ReplicaOptimizer):
            raise UsageError("a ReplicaOptimizer must be protected before the first run()")
        if isinstance(each, torch.nn.Module | Optimizer):
            self._add_late_parameters(target)
        if isinstance(each, torch.nn.Module):
            self._add_module(target, None)
        elif isinstance(each, Optimizer):
            self._add_late_optimizer(target)
        elif (generator := generator_of(each)) is not None:
            self.late_per_rank.add(target.name, generator.get, generator.put)
        else:
            states = self._late_schedule if isinstance(each, LRScheduler) else self._late
            (self.late_per_rank if target.per_rank else states).add(target.name, *accessors(each))

    def add_scheduler(self, scheduler: LRScheduler, after_step: int) -> None:
        """Adopts a scheduler that the script has not protected. Its name has a form of its own, so
        that it does not shift the numbers in the names of the script's protected schedulers."""
        name = self.unique_name(f"{type(scheduler).__name__} after step {after_step} ")
        self.targets.append(Target(name, scheduler, is_adopted=True))
        self._late_schedule.add(name, *accessors(scheduler))

    def add_buffers_of(self, module: torch.nn.Module) -> None:
        """Adopts the buffers of a module that is not protected, though its optimizer is."""
        target = Target(self.unique_name("training/module"), module, is_adopted=True)
        self.targets.append(target)
        self._add_module(target, None)

    def _add_late_optimizer(self, target: Target) -> None:
        heap = self._heaps.get(target.group, self._heaps[DENSE])
        state = OptimizerState(
            target.name, target.object, self.parameters, heap, probes_state=False
        )
        self._optimizers.append(state)
        self._late_schedule.add(target.name, state.values.get, state.values.put)

    def _add_late_parameters(self, target: Target) -> None:
        for name, parameter in self._register(target):
            if is_distributed(parameter) or is_expert(parameter):
                raise UsageError(f"'{name}' is sharded, and must exist before the first run()")
            self._late_parameters.append(self.parameters.number(parameter))

    def _growable(self) -> Iterator[Target]:
        """The targets that may have gained parameters. Modules are left out if some hold temporary
        parameters, as FSDP's do until the next pass, since those would look new."""
        for target in self.targets:
            is_module = isinstance(target.object, torch.nn.Module)
            if isinstance(target.object, Optimizer) or (
                is_module and not self.has_swapped_parameters
            ):
                yield target

    def rescan(self) -> None:
        """Protects the parameters and wrappers that the script has made since the last call."""
        for target in self._growable():
            self._add_late_parameters(target)
        self._scan_frameworks()

    def _scan_frameworks(self) -> None:
        for adapter in ADAPTERS:
            adapter.scan(self)

    def refuse_new_parameters(self) -> None:
        """Raises UsageError if a section has made a parameter. A late worker would skip that
        section."""
        for each in (target.object for target in self._growable()):
            own = each.parameters() if isinstance(each, torch.nn.Module) else parameters_of(each)
            for parameter in own:
                self.parameters.number(parameter)

    # Moving between the objects and protected memory.

    def memory(self) -> list[torch.Tensor]:
        parts = (*self._weights, *self._optimizers, *self._heaps.values())
        return [tensor for part in parts for tensor in part.memory()]

    def before_update_of(self, optimizer: Optimizer) -> None:
        for each in self._optimizers:
            each.start_in_arena(optimizer)

    def trained_states(self) -> list[str]:
        """The names of the job's states that hold trained weights."""
        return [name for part in self._weights for name in part.trained_states()]

    def has_changed(self) -> bool:
        """Whether any of the script's rewound objects, schedulers aside, differs from its stored
        state."""
        names = {each.name for each in self.targets}
        return any(each.encode() != each.blob.data for each in self._values if each.name in names)

    def check_sizes(self) -> None:
        for values in (*self._values, *self._schedule):
            values.check_size()

    def store(self) -> None:
        for_heap: dict[Heap, dict[Key, torch.Tensor]] = {each: {} for each in self._heaps.values()}
        for number in self._late_parameters:
            for_heap[self._heaps[DENSE]]["parameter", number] = self.parameters.all[number]
        for state in self._optimizers:
            for_heap[state.heap] |= state.gather()
        for heap, tensors in for_heap.items():
            heap.assign(tensors)
        self._bind_late_parameters()
        for state in self._optimizers:
            state.bind_heap()
        for part in (*self._weights, *self._values, *self._schedule):
            part.store()
        self._index.store()

    def load(self, *, is_skipping_run: bool) -> None:
        """Restores the objects from protected memory.

        A late worker's script repeats the changes that were made between earlier runs. With the
        job's current schedule it could step a scheduler past its end, or add a parameter group
        twice. So the schedule is loaded only once the script has reached the job's run and made the
        same groups.
        """
        for weights in self._weights:
            weights.load()
        for values in self._values:
            values.load()
        for heap in self._heaps.values():
            heap.load()
        if not is_skipping_run and (not self._job.catching_up or self._has_saved_structure()):
            self._bind_late_parameters()
            for values in self._schedule:
                values.load()
        else:
            for state in (each for each in self._optimizers if not each.is_late):
                state.load_first_state()
        _gradients.restore(self.parameters.all, self.gradient_kinds)
        self.rank_state.load(is_skipping_run=is_skipping_run)

    def _has_saved_structure(self) -> bool:
        """Whether every optimizer has the parameter groups that its saved state has."""
        late = self._schedule[0].decode()
        return all(
            state.has_groups(
                late.get(state.values.name, {}) if state.is_late else state.values.decode()
            )
            for state in self._optimizers
        )

    def _bind_late_parameters(self) -> None:
        views = self._heaps[DENSE].views
        for number in self._late_parameters:
            parameter, view = self.parameters.all[number], views.get(("parameter", number))
            if view is not None and parameter.data_ptr() != view.data_ptr():
                parameter.data = view

    def _get_parameter_flags(self) -> list[bytes]:
        return [bytes(each.requires_grad for each in self.parameters.all), self.gradient_kinds]

    def _put_parameter_flags(self, saved: list[bytes]) -> None:
        trains, self.gradient_kinds = saved
        for parameter, flag in zip(self.parameters.all, trains):
            parameter.requires_grad = bool(flag)


def check_protectable(target: Target) -> None:
    """Raises at the call of `protect` what `declare` or a step would otherwise raise later."""
    each = target.object
    if isinstance(each, torch.nn.Module | Optimizer):
        if target.per_rank:
            kind = "optimizers" if isinstance(each, Optimizer) else "models"
            raise UsageError(f"{kind} are the same on every rank of their group")
    elif generator_of(each) is None:
        Values(type(each).__name__, *accessors(each)).encode()


def _group_of(optimizer: Optimizer, dense: str) -> str:
    kinds = {is_expert(each) for each in parameters_of(optimizer)}
    if len(kinds) > 1:
        raise UsageError(
            "dense and expert parameters have their copies on different ranks: give each kind its "
            "own optimizer, or use ReplicaOptimizer"
        )
    return "expert_dp" if True in kinds else dense

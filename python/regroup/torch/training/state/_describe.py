"""Makes the index of a Training's protected state. `Index` has the format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from regroup.torch.training.optimizer._shards import Shards
from regroup.torch.training.state._index import Placed, label_of, prefixes
from regroup.torch.training.state._parts import TensorMeta

if TYPE_CHECKING:
    from regroup.torch.training.state._protected import ProtectedState, Target


def describe(state: ProtectedState) -> dict[str, Any]:
    known = state.parameters
    parameters = [Placed.of(name, TensorMeta(each)) for name, each in zip(known.names, known.all)]
    arrays = {each.label: [each] for each in parameters}
    arenas = set()
    for optimizer in state._optimizers:
        for parameter, key, (name, meta, offset) in optimizer.positions():
            label = label_of(optimizer.name, known.names[known.number(parameter)], key)
            arrays.setdefault(name, []).append(Placed.of(label, meta, offset))
            arenas.add(name)
    for shards in (each for each in state._weights if isinstance(each, Shards)):
        masters = arrays[f"{shards._name}/master"] = []
        for parameter, offset in zip(shards.parameters, shards._offsets):
            meta = TensorMeta(torch.empty(parameter.shape, dtype=torch.float32, device="meta"))
            masters.append(Placed.of(known.names[known.number(parameter)], meta, 4 * offset))
    models = (each for each in state.targets if isinstance(each.object, torch.nn.Module))
    return {
        "arrays": arrays,
        "parameters": parameters,
        "models": {each.name: _describe_model(state, each) for each in models},
        "optimizers": {e.name: list(map(known.number, e.first)) for e in state._optimizers},
        "groups": {each.name: each.first_groups for each in state._optimizers},
        "views": {each.name: list(map(list, each.views)) for each in state._optimizers},
        "arenas": sorted(arenas),
        "heaps": [f"training/heap/{group}" for group in state._heaps],
        "schedulers": [each.name for each in state.targets if isinstance(each.object, LRScheduler)],
    }


def _describe_model(state: ProtectedState, target: Target) -> dict[str, Any]:
    known, model = state.parameters, target.object
    numbers = {id(each): number for number, each in enumerate(model.modules())}
    modules: list[list[str]] = [[] for _ in numbers]
    labels = {}
    for prefix, module in prefixes(model):
        modules[numbers[id(module)]].append(prefix)
        for key, each in module.named_parameters(recurse=False, remove_duplicate=False):
            if each in known:
                labels[prefix + key] = known.names[known.number(each)]
    amendment, buffers = state.buffers.get(target.name, (None, None))
    positions = [] if buffers is None else zip(buffers.entries, buffers.positions())
    return {
        "parameters": labels,
        "prefixes": modules,
        "buffers": [
            [numbers[id(module)], key, name, list(Placed.of(key, meta, offset))]
            for (module, key), (name, meta, offset) in positions
        ],
        "amendment": amendment,
    }

"""Regroup's optimizer, in the checkpoints of Megatron-LM.

Megatron's own optimizer knows its formats, so one is made for the time of a load, and its state is
taken over. The shards of its distributed optimizer fit only the size that the job began with. So a
save uses Megatron's format "fully_reshardable", which has a tensor for each parameter.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.optimizer import get_param_id_to_sharded_param_map

from regroup.torch._tensors import buffer
from regroup.torch.megatron import DistributedOptimizer
from regroup.torch.training._training import Training
from regroup.torch.training.optimizer._shards import WholeState


class CheckpointedOptimizer(DistributedOptimizer):
    """`groups` are Megatron's, with those that are empty on this stage. `make_stock` makes
    Megatron's own optimizer, and communicates."""

    def __init__(
        self,
        training: Training,
        config: Any,
        chunks: list[torch.nn.Module],
        groups: list[dict[str, Any]],
        make_stock: Callable[[], Any],
    ) -> None:
        names = {
            each: name
            for index, chunk in enumerate(chunks)
            for name, each in chunk.named_parameters(f"chunk{index}")
        }
        self._groups = [g | {"params": [(names[p], p) for p in g["params"]]} for g in groups]
        super().__init__(
            training, config, chunks, param_groups=[g for g in self._groups if g["params"]]
        )
        self._make_stock = make_stock
        self._stock: Any = None  # During a load.

    def step(self) -> tuple[bool, float | None, int | None]:
        is_updated, norm, zeros = super().step()
        return is_updated, norm, zeros if self.config.log_num_zeros_in_grad else None

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Surrounds `load_checkpoint`, in a section before the first run."""
        with self._stock_optimizer() as self._stock:
            self._has_state = False
            yield
            self.optimizer._initial = self._state_of(self._stock) if self._has_state else None

    @contextlib.contextmanager
    def reloading(self, after_vote: Callable[[Callable[[], None]], None]) -> Iterator[None]:
        """The same in a run, where sharded state can change only after the vote."""
        with self._stock_optimizer() as self._stock:
            self._has_state = False
            yield
            if not self._has_state:
                self._stock.reload_model_params()
            whole = self._state_of(self._stock)
        for each in self.optimizer._shards:
            after_vote(functools.partial(each.overwrite, whole))

    def sharded_state_dict(self, model_state: Any, **keywords: Any) -> Any:  # type: ignore[override]
        if self._stock is not None:
            return self._stock.sharded_state_dict(model_state, **keywords)
        whole = self.optimizer._whole_state()
        if self.config.use_distributed_optimizer:
            kinds = sorted({bool(each["is_expert_parallel"]) for each in self._groups})
            states = [self._reshardable(whole, model_state, is_expert) for is_expert in kinds]
            return states[0] if len(states) == 1 else dict(enumerate(states))
        with self._stock_optimizer() as stock:
            self._fill(stock, whole)
            return stock.sharded_state_dict(model_state, **keywords)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stock.load_state_dict(state_dict)
        self._has_state = True
        if self.grad_scaler is not None:
            self.grad_scaler.load_state_dict(_parts(self._stock)[0].grad_scaler.state_dict())

    def load_parameter_state(self, *arguments: Any, **keywords: Any) -> None:
        self._stock.load_parameter_state(*arguments, **keywords)

    def reload_model_params(self, state_dict: Any = None) -> None:
        if state_dict is not None:  # It has weights of more bits than the model's.
            self._stock.reload_model_params(state_dict=state_dict)
            self._has_state = True

    @contextlib.contextmanager
    def _stock_optimizer(self) -> Iterator[Any]:
        try:
            yield self._make_stock()
        finally:
            self._stock = None
            for each in self.get_parameters():  # Megatron would take these for the master weights.
                vars(each).pop("main_param", None)
                vars(each).pop("main_param_sharded", None)

    def _state_of(self, stock: Any) -> WholeState:
        whole, job = WholeState(), self._training.job
        keys = self.optimizer._rule.vectors(self.optimizer.defaults, torch.device("cpu"))
        for parameter in self.get_parameters():
            whole.tensors[parameter] = {k: torch.zeros(parameter.shape) for k in ["master", *keys]}
        steps = [0]
        for parameter, part, master, state, group in _holdings(stock, self.get_parameters()):
            steps.append(int(state.get("step", group.get("step", 0))))
            for key, values in whole.tensors[parameter].items():
                if (held := master if key == "master" else state.get(key)) is not None:
                    values.view(-1)[part] = held.detach().view(-1)
        if self.config.use_distributed_optimizer:  # Each rank has zeros outside its shard.
            for parameter, tensors in whole.tensors.items():
                group = job.group("expert_dp" if self.optimizer._is_expert(parameter) else "dp-cp")
                for values in tensors.values():
                    group.all_reduce(buffer(values.view(-1)))
        step = max(map(int, job.world().all_gather_bytes(b"%d" % max(steps))))
        if self.config.optimizer == "sgd":
            whole.scalars = {}
        elif step > 0:
            whole.scalars = {"step": torch.tensor(float(step))}
        return whole

    def _fill(self, stock: Any, whole: WholeState) -> None:
        """Gives the state to a stock optimizer that is not distributed."""
        scalars = whole.scalars or {}
        for parameter, _, master, state, group in _holdings(stock, self.get_parameters()):
            tensors = {k: v.to(master.device) for k, v in whole.tensors[parameter].items()}
            values = tensors.pop("master")
            if master is not parameter:
                master.detach().copy_(values)
            state.update(tensors)
            # PyTorch's optimizers count steps by parameter, and NVIDIA's by group.
            if "bias_correction" in group:
                group["step"] = int(scalars.get("step", 0))
            else:
                state.update(scalars)
        for part in _parts(stock):
            if self.grad_scaler is not None:
                part.grad_scaler.load_state_dict(self.grad_scaler.state_dict())

    def _reshardable(self, whole: WholeState, model_state: Any, is_expert: bool) -> dict[str, Any]:
        """What Megatron's distributed optimizer saves of the dense or of the expert parameters."""
        step = int((whole.scalars or {}).get("step", 0))
        groups = [
            {"bias_correction": True, **self.optimizer.defaults, **each, "step": step}
            for each in self._groups
            if each["is_expert_parallel"] == is_expert
        ]
        parameters = [parameter for each in groups for parameter in each.pop("params")]
        for each in groups:
            each.pop("param_names", None)
        tensors = {}
        for index, saved in get_param_id_to_sharded_param_map(model_state, parameters).items():
            retyped = {"dtype": torch.float32} if hasattr(saved, "dtype") else {}
            named = {_KEYS.get(k, k): v for k, v in whole.tensors[parameters[index]].items()}
            tensors[index] = {
                key: dataclasses.replace(
                    saved,
                    key=f"optimizer.state.{key}.{saved.key}",
                    data=values.view(saved.data.shape),
                    **retyped,
                )
                for key, values in named.items()
            }
        scaler = {} if self.grad_scaler is None else {"grad_scaler": self.grad_scaler.state_dict()}
        return scaler | {
            "optimizer": {"param_groups": groups},
            "param_state": tensors,
            "param_state_sharding_type": "fully_reshardable",
        }


_KEYS = {"master": "param"}


def _parts(stock: Any) -> list[Any]:
    return [each for each in stock.chained_optimizers if not each.is_stub_optimizer]


def _holdings(stock: Any, parameters: list[torch.Tensor]) -> Iterator[tuple[Any, ...]]:
    """For each parameter of which this rank holds some state: the parameter, the slice of its
    elements, and their master weights, state and group."""
    for part in _parts(stock):
        inner = part.optimizer
        groups = {master: group for group in inner.param_groups for master in group["params"]}
        if hasattr(part, "model_param_group_index_map"):
            for parameter, (number, index) in part.model_param_group_index_map.items():
                master = inner.param_groups[number]["params"][index]
                held = part._get_model_param_range_map(parameter)["param"]
                elements = slice(held.start, held.end)
                yield parameter, elements, master, inner.state[master], groups[master]
            continue
        for parameter in parameters:
            if (master := getattr(parameter, "main_param", parameter)) in groups:
                yield parameter, slice(None), master, inner.state[master], groups[master]

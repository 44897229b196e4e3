"""The adapter for Megatron and its forks, and access to their gradient buffers.

Megatron's objects are recognised by their attributes, so this module does not import Megatron. The
public module `regroup.torch.megatron` does.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from regroup import UsageError
from regroup.torch._compat import buffer_table, non_persistent_buffers
from regroup.torch.training._adapter import Adapter

if TYPE_CHECKING:
    from regroup.torch.training.state._protected import ProtectedState

# Non-persistent buffers in which Megatron's routers count through a step.
_ROUTER_COUNTS = ("local_tokens_per_expert", "global_tokens_per_expert", "ga_steps")

# The attributes in which Megatron's data-parallel wrapper keeps its dense buffers, from the oldest
# release to the newest, and the attribute for the experts' buffers.
_DENSE = ("_grad_buffers", "grad_buffers", "buffers")
_EXPERT = "expert_parallel_buffers"

# The methods that communicate, in any release, on a wrapper, a buffer or a group of buckets.
_COMMUNICATING_METHODS = (
    "allreduce_gradients",
    "register_grad_ready",
    "start_grad_sync",
    "finish_grad_sync",
    "start_param_sync",
    "finish_param_sync",
)

# Marks of parameters whose gradients Megatron sums over tp or pp, after the backward pass.
_SUMMED_LATER = (
    "average_gradients_across_tp_domain",
    "flextron_router_pp_sync",
    "is_embedding_or_output_parameter",
    "pipeline_parallel",
    "sequence_parallel",
    "shared",
    "shared_embedding",
    "sum_gradients_across_tp_domain",
)


class MegatronAdapter(Adapter):
    """Reads Megatron's marks on parameters, and makes up for two habits of its classes."""

    def is_expert(self, parameter: torch.Tensor) -> bool:
        return not getattr(parameter, "allreduce", True)

    def before_load(self, target: Any) -> None:
        """Megatron's scheduler adds the steps that it loads to the steps that it already has."""
        if any(kind.__name__ == "OptimizerParamScheduler" for kind in type(target).__mro__):
            target.num_steps = 0

    def reset(self, state: ProtectedState) -> None:
        """Megatron clears the routers' counts only at a step's end, which an abort skips."""
        for module in filter(buffer_table, state.modules.values()):
            for key in non_persistent_buffers(module).intersection(_ROUTER_COUNTS):
                if (counts := buffer_table(module).get(key)) is not None:
                    counts.zero_()


def tensor_parallel_split(tensor: Any) -> tuple[int, int] | None:
    """The axis along which Megatron has split `tensor` over tp, and its number of fused parts."""
    if not getattr(tensor, "tensor_model_parallel", False):
        return None
    return tensor.partition_dim, getattr(tensor, "partition_stride", 1)


class BufferLayout(enum.Enum):
    """How a trainer keeps its gradients."""

    flat = "one flat gradient buffer for each type (MemoryBuffer)"
    bucketed = "gradients in padded buckets (GradBuffer)"
    parameters_and_gradients = "parameters and gradients in buckets (ParamAndGradBuffer)"
    dense_and_expert = "dense and expert buffers apart (expert_parallel_buffers)"

    @staticmethod
    def of(buffers: Any) -> BufferLayout:
        """Finds the layout of a data-parallel wrapper, a buffer, or a list or dictionary of them.

        Raises UsageError, with the name of the class, for an object of any other kind.
        """
        return TrainerBuffers(buffers).layout


class TrainerBuffers:
    """The flat gradient buffers that a trainer owns. Each parameter's `main_grad` is a view of one.

    Only the training thread uses it.
    """

    def __init__(self, given: Any) -> None:
        self._communicating: list[Any] = []
        self._dense: list[torch.Tensor] = []
        self._expert: list[torch.Tensor] = []
        self._layouts: set[BufferLayout] = set()
        self._modules: list[Any] = []  # The data-parallel wrappers that were given.
        self._wrappers: list[Any] = []  # Those that ask for reductions during the backward pass.
        for each in _items(given):
            if isinstance(each, torch.nn.Module):
                self._add_wrapper(each)
            else:
                self._dense.append(self._add_buffer(each))
        if not self._layouts:
            raise UsageError(f"the {_class_name(given)} holds no gradient buffers")
        if len(self._layouts) > 1:
            names = " and ".join(sorted(layout.name for layout in self._layouts))
            raise UsageError(f"the buffers are of several layouts: {names}")
        self.layout = BufferLayout.dense_and_expert if self._expert else next(iter(self._layouts))
        self.gradients = self._dense + self._expert

    def is_expert(self, parameter: torch.Tensor) -> bool:
        return any(_contains(each, parameter.main_grad) for each in self._expert)

    def check(self, name: str, parameter: torch.Tensor) -> None:
        """Raises UsageError unless the parameter's `main_grad` can be reduced where it lies."""
        gradient = getattr(parameter, "main_grad", None)
        if gradient is None or not any(_contains(each, gradient) for each in self.gradients):
            raise UsageError(f"parameter {name} has no main_grad in the buffers that were given")
        if (gradient.shape, gradient.device) != (parameter.shape, parameter.device):
            raise UsageError(f"parameter {name} and its main_grad differ in shape or device")
        if gradient.dtype not in (torch.float32, parameter.dtype):
            raise UsageError(
                f"parameter {name} is {parameter.dtype}, so its main_grad must be that or "
                f"torch.float32, not {gradient.dtype}"
            )
        if not (parameter.is_contiguous() and gradient.is_contiguous()):
            raise UsageError(f"parameter {name} and its main_grad must be contiguous")

    def may_reduce_early(self, parameter: torch.Tensor) -> bool:
        """Whether the trainer reports the gradient's last term, and leaves it alone afterwards."""
        is_split = getattr(parameter, "tensor_model_parallel", False) or self.is_expert(parameter)
        return (
            any(parameter in each.param_to_bucket_group for each in self._wrappers)
            and is_split
            and parameter.dim() > 1
            and parameter.numel() > 0
            and not any(getattr(parameter, mark, False) for mark in _SUMMED_LATER)
        )

    def take_over(
        self,
        note_term: Callable[[torch.Tensor, bool], None],
        finish: Callable[[], None],
        await_weights: Callable[[Collection[torch.Tensor] | None], None],
    ) -> None:
        """Disables the trainer's own reductions and gathers, whose shards assume a fixed world
        size.

        The buffers' and buckets' methods are disabled too. A schedule may already hold bound
        methods of the wrapper, which would still call them.

        With `overlap_grad_reduce`, the trainer calls `note_term` for each term of a gradient, with
        whether it is the last, and `finish` when it wants the reductions to have ended. With
        `overlap_param_gather`, it calls `await_weights` before it reads some parameters, or all.
        """
        for each in self._communicating:
            for method in _COMMUNICATING_METHODS:
                if hasattr(each, method):
                    setattr(each, method, _do_nothing)

        def register(group: Any, parameter: torch.Tensor, *_: object, **__: object) -> None:
            note_term(parameter, group.is_last_microbatch)

        for wrapper in self._wrappers:
            wrapper.finish_grad_sync = lambda *_, **__: finish()
            for group in wrapper.param_to_bucket_group.values():
                group.register_grad_ready = functools.partial(register, group)
                group.finish_grad_sync = wrapper.finish_grad_sync

        def await_all_then(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            await_weights(None)
            return original(*arguments, **keywords)

        def start_sync(*_: object, force_sync: bool = False, **__: object) -> None:
            await_weights(None if force_sync else ())

        def finish_sync(group: Any, *_: object, **__: object) -> None:
            await_weights(group.params)

        for wrapper in filter(_has_forward_hooks, self._modules):
            disable = wrapper.disable_forward_pre_hook
            wrapper.disable_forward_pre_hook = functools.partial(await_all_then, disable)
            wrapper.start_param_sync = start_sync
            for group in wrapper.param_to_bucket_group.values():
                group.finish_param_sync = functools.partial(finish_sync, group)

    def forward_order(self) -> list[torch.Tensor]:
        """The models' parameters, if the trainer can say when it needs each. Otherwise none."""
        if not all(map(_has_forward_hooks, self._modules)):
            return []
        return list(dict.fromkeys(each for one in self._modules for each in one.parameters()))

    def asks_for_weights(self) -> bool:
        """Whether the hooks through which it says so are in place now."""
        return all(each.remove_forward_pre_hook_handles for each in self._modules)

    def _add_wrapper(self, wrapper: torch.nn.Module) -> None:
        # Look in vars(), since getattr() would find the method `buffers` that every module has.
        dense = [each for key in _DENSE if (each := vars(wrapper).get(key)) is not None]
        if not dense:
            raise _unknown_layout(wrapper)
        self._dense += [self._add_buffer(each) for each in _items(dense)]
        self._expert += [self._add_buffer(each) for each in _items(getattr(wrapper, _EXPERT, []))]
        self._communicating.append(wrapper)
        self._modules.append(wrapper)
        if _overlaps(wrapper):
            self._wrappers.append(wrapper)
        for key in ("bucket_groups", "expert_parallel_bucket_groups"):
            self._communicating += getattr(wrapper, key, [])

    def _add_buffer(self, buffer: Any) -> torch.Tensor:
        if hasattr(buffer, "buckets") and hasattr(buffer, "grad_data"):
            layout, gradients = BufferLayout.parameters_and_gradients, buffer.grad_data
        elif hasattr(buffer, "buckets"):
            layout, gradients = BufferLayout.bucketed, getattr(buffer, "data", None)
        elif isinstance(getattr(buffer, "numel", None), int):
            layout, gradients = BufferLayout.flat, getattr(buffer, "data", None)
        else:
            raise _unknown_layout(buffer)
        if not isinstance(gradients, torch.Tensor) or gradients.dim() != 1:
            raise _unknown_layout(buffer)
        weights = getattr(buffer, "param_data", None)
        if weights is not None and _contains(gradients, weights):
            raise UsageError(
                f"the {_class_name(buffer)} keeps its parameters in its gradients' memory"
            )
        self._layouts.add(layout)
        self._communicating.append(buffer)
        return gradients


def _overlaps(wrapper: Any) -> bool:
    """A loss per token scales the gradients after the backward pass. Their bits would then depend
    on whether they have been reduced by then."""
    return (
        hasattr(wrapper, "param_to_bucket_group")
        and getattr(getattr(wrapper, "ddp_config", None), "overlap_grad_reduce", False)
        and not getattr(getattr(wrapper, "config", None), "calculate_per_token_loss", False)
    )


def _has_forward_hooks(wrapper: Any) -> bool:
    return hasattr(wrapper, "param_to_bucket_group") and getattr(wrapper, "use_forward_hook", False)


def _items(given: Any) -> Iterator[Any]:
    if isinstance(given, Mapping | list | tuple):
        for each in given.values() if isinstance(given, Mapping) else given:
            yield from _items(each)
    else:
        yield given


def _contains(whole: torch.Tensor, part: torch.Tensor) -> bool:
    """Whether the memory of `part` lies within that of `whole`."""
    if part.numel() == 0:
        return True
    return bool(0 <= part.data_ptr() - whole.data_ptr() <= whole.nbytes - part.nbytes)


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def _unknown_layout(value: object) -> UsageError:
    known = "; ".join(layout.value for layout in BufferLayout)
    return UsageError(f"{_class_name(value)} has an unknown buffer layout. The known ones: {known}")


def _do_nothing(*_: object, **__: object) -> None:
    pass

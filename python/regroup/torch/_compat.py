"""Everything that Regroup needs of PyTorch beyond its public interface.

No other module names a private attribute, function or module of PyTorch, or replaces a function of
`torch.distributed`; tests/python/test_source.py checks that. So this is the file to review for a
new release of PyTorch. It works with 2.8 and later.
"""

from __future__ import annotations

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import dataloader

T = TypeVar("T")

Handler = Callable[..., Any]
"""Runs in place of a function. It gets the original function, and then the call's arguments."""


def intercept(owner: Any, name: str, handler: Handler) -> None:
    """Sends every later call of a class's or a module's function to `handler`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return handler(original, *arguments, **keywords)

    setattr(owner, name, wrapper)


# Tensors and autograd.

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

copy_each = torch._foreach_copy_
"""Takes a list of destinations and a list of sources, and copies them in few kernels."""
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
"""Takes a function and nested containers, and applies the function to each tensor in them."""
never_compiled = torch._disable_dynamo
"""A decorator that keeps `torch.compile` from tracing a function."""


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a DTensor. Importing that class would cost half a second."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def zero_all(tensors: list[torch.Tensor]) -> None:
    """Fills the tensors with zeros, in as few kernel launches as PyTorch can."""
    torch._foreach_zero_(tensors)


def version(tensor: torch.Tensor) -> int:
    """A number that rises with each write in place, except for writes through `.data`."""
    if type(tensor) in _PLAIN_TENSORS or not is_distributed(tensor):
        return tensor._version
    return tensor._version + tensor._local_tensor._version  # Each counts only its own writes.


def dtensor_spec(tensor: torch.Tensor) -> Any:
    """A hashable description of how a DTensor is spread over ranks. None for other tensors."""
    return tensor._spec if is_distributed(tensor) else None


def wrap_dtensor(part: torch.Tensor, spec: Any) -> torch.Tensor:
    """A new tensor on the memory of `part`: a DTensor with that `dtensor_spec`, if it has one."""
    if spec is None:
        return part.detach()
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
    )


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The values of a sparse tensor, which need not be coalesced, or a dense tensor itself."""
    return tensor._values() if tensor.is_sparse else tensor


def is_in_autograd() -> bool:
    """Whether the autograd engine is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() >= 0


# Copy-on-write storage. A lazy clone shares its source's memory until either is written.

HAS_COPY_ON_WRITE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
lazy_clone = torch._lazy_clone
is_copy_on_write = torch._C._is_cow_tensor


def swap_memory(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchanges the memory behind two storages. Every view of either sees the change."""
    one.untyped_storage()._swap_data_ptr_(other.untyped_storage())


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies a storage. Unlike `data_ptr()`, this does not count as a write."""
    return tensor.untyped_storage()._cdata


# Modules, optimizers and loaders.

buffer_table = operator.attrgetter("_buffers")
"""Gives a module's own dictionary of buffers by name. It may be written, and may hold None."""
non_persistent_buffers = operator.attrgetter("_non_persistent_buffers_set")
"""Gives the names of a module's buffers that its `state_dict()` leaves out."""
LoaderIterator = dataloader._BaseDataLoaderIter
"""The base class of what `iter(loader)` returns."""


def is_constructed(module: torch.nn.Module) -> bool:
    """Whether `Module.__init__` has run. Most methods fail before that."""
    return vars(module).get("_modules") is not None


def drop_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks = optimizer._optimizer_step_post_hooks = OrderedDict()


def child_schedulers(scheduler: object) -> Any:
    """The schedulers that a SequentialLR or a ChainedScheduler steps."""
    return getattr(scheduler, "_schedulers", ())


def forget_unscaling(scaler: torch.amp.GradScaler) -> None:
    """Lets `unscale_()` be called again, as `update()` would."""
    scaler._per_optimizer_states.clear()


def drop_persistent_iterator(loader: dataloader.DataLoader[Any]) -> None:
    loader._iterator = None


def intercept_save(handler: Handler) -> None:
    """Intercepts the body of `torch.save`, so it also sees scripts that imported that by name."""
    intercept(torch.serialization, "_save", handler)


# torch.distributed.

check_messages = c10d._check_p2p_op_list
"""Raises unless its argument is a valid list for `batch_isend_irecv`."""
set_default_group = c10d._update_default_pg

# Other names under which PyTorch calls a process group's methods. Its C++ uses the camel-case ones:
# without getSize(), DDP would go on dividing by the size that the group began with. The last five
# are the names in earlier releases.
_METHOD_ALIASES = {
    "getRank": "rank",
    "getSize": "size",
    "_start_coalescing": "begin_coalescing",
    "_end_coalescing": "finish_coalescing",
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}


def with_method_aliases(process_group: type[T]) -> type[T]:
    """A class decorator that adds `_METHOD_ALIASES`."""
    for alias, name in _METHOD_ALIASES.items():
        setattr(process_group, alias, getattr(process_group, name))
    return process_group


def rank_tables() -> dict[dist.ProcessGroup, dict[int, int]]:
    """PyTorch's writable table of the live groups: for each, its ranks by their world ranks."""
    return c10d._world.pg_group_ranks


def premultiplier(op: dist.ReduceOp) -> Any:
    """The factor of a PREMUL_SUM."""
    return op.__getstate__()[1]


def intercept_collective(name: str, handler: Handler) -> None:
    """Intercepts a public function of `torch.distributed`, in both modules that offer it."""
    intercept(c10d, name, handler)
    setattr(dist, name, getattr(c10d, name))


def intercept_rendezvous(join: Callable[[str, str, int, int], tuple[int, int] | None]) -> None:
    """Lets `init_process_group` do without PyTorch's rendezvous and its shared store.

    `join` gets the back end's name, the URL, the rank and the world size. It returns the real rank
    and size, or None to let PyTorch go ahead.

    PyTorch does not pass the back end to the rendezvous, and a script may have imported
    `init_process_group` by name before it could be wrapped. But that function always normalises its
    argument with `Backend(name)` just before the rendezvous, so the name is taken from there.
    """
    backend = ""

    def note_backend(original: Handler, /, *arguments: Any, **keywords: Any) -> str:
        nonlocal backend
        backend = original(*arguments, **keywords)
        return backend

    def rendezvous(original: Handler, url: str, rank: int = -1, size: int = -1, **rest: Any) -> Any:
        if joined := join(backend, url, rank, size):
            return iter([(dist.HashStore(), *joined)])
        return original(url, rank, size, **rest)

    intercept(dist.Backend, "__new__", note_backend)
    intercept(c10d, "rendezvous", rendezvous)


def register_backend(
    name: str, declare: Callable[[str, list[int], str, bool], Callable[[], Any] | None]
) -> None:
    """Registers a back end that learns of every new group. PyTorch tells only a group's members.

    `declare` runs on every rank, for groups of any back end. It gets the back end that was asked
    for, the ranks (none for the default group), the description, and whether all ranks are making
    the call. To take the group over, it returns a function that makes the process group.
    """
    create: Any = None

    def new_group(original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal create
        size, rank, ranks, backend, store, group_name, *rest = arguments
        # PyTorch numbers the groups that all ranks make, and names the others by a hash.
        create = declare(backend, ranks, keywords.get("group_desc") or "", group_name.isdigit())
        backend = name if create else backend
        return original(size, rank, ranks, backend, store, group_name, *rest, **keywords)

    dist.Backend.register_backend(name, lambda *_: create(), devices=["cpu", "cuda"])
    intercept(c10d, "_new_process_group_helper", new_group)


# DistributedDataParallel.

communication_hooks = operator.attrgetter("_comm_hooks")
"""Gives the (hook, state) pairs that `register_comm_hook` has added to a DDP module."""
delayed_parameters = operator.attrgetter("_delay_all_reduce_params")
"""Gives a DDP module's `delay_all_reduce_named_params`."""


def intercept_ddp_forward(before: Handler, after: Handler) -> None:
    """Intercepts DDP's own work before and after the forward pass of the module that it wraps."""
    for name, handler in (("_pre_forward", before), ("_post_forward", after)):
        intercept(DistributedDataParallel, name, handler)
        wrapper = getattr(DistributedDataParallel, name)
        setattr(DistributedDataParallel, name, never_compiled(wrapper))


def rebuild_reducer(
    ddp: DistributedDataParallel, buckets: list[list[int]], wrap_hook: Callable[..., Any]
) -> None:
    """Gives `ddp` a new reducer for the parameters that now require gradients. It sends nothing.

    The reducer gets `buckets`, lists of indices into those parameters, if they name each one once.
    Each communication hook is registered again as `wrap_hook(hook, state, parameters)`.
    """
    parameters, sparse = ddp._build_params_for_reducer()
    if not parameters:
        return
    ddp._remove_autograd_hooks()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    assign = dist._compute_bucket_assignment_by_size
    if sorted(index for bucket in buckets for index in bucket) == list(range(len(parameters))):
        sizes = [ddp.bucket_bytes_cap] * len(buckets)
        dist._compute_bucket_assignment_by_size = lambda *_: (buckets, sizes)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    finally:
        dist._compute_bucket_assignment_by_size = assign
    ddp._has_rebuilt_buckets = False
    if ddp.static_graph:
        ddp.static_graph = False  # Or the next call would do nothing.
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, wrap_hook(hook, state, parameters))


# FSDP2.


def is_fsdp(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` has been applied to `module`. Importing FSDP would be slow."""
    return hasattr(module, "_get_fsdp_state")


def fsdp_shard_groups(module: torch.nn.Module) -> list[dist.ProcessGroup | None]:
    """For each group of an FSDP module's own parameters, the ranks that it is sharded over."""
    groups = module._get_fsdp_state()._fsdp_param_groups
    return [getattr(each.mesh_info, "shard_process_group", None) for each in groups]


def reset_fsdp(module: torch.nn.Module) -> None:
    """If this FSDP module is a root, discards the unfinished pass of all modules under it."""
    if not module._get_fsdp_state()._is_root:
        return
    for state in module._get_fsdp_state()._state_ctx.all_states:
        for group in state._fsdp_param_groups:
            group._all_gather_result = None  # Waiting for this gather would raise the old fault.
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
    module.reset_iter_state()

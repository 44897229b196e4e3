"""Everything that Regroup needs of PyTorch beyond its public interface.

No other module names a private attribute, function or module of PyTorch, or replaces a function of
`torch.distributed`; tests/python/test_source.py checks that. So this is the file to review for a
new release of PyTorch. It works with 2.8 to 2.16. A later release is accepted if it still has these
names: those that only a recovery needs are tried in the first step.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import dataloader

from regroup import UsageError
from regroup._imports import when_imported

T = TypeVar("T")
P = ParamSpec("P")

Handler = Callable[..., Any]
"""Runs in place of a function. It gets the original function, and then the call's arguments."""


def intercept(owner: Any, name: str, handler: Handler) -> None:
    """Sends every later call of a class's or a module's function to `handler`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        return handler(original, *arguments, **keywords)

    setattr(owner, name, wrapper)


def _refuses_if_moved(function: Callable[P, T]) -> Callable[P, T]:
    """Turns the error from a private name that has gone, or takes other arguments, into a
    refusal."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except (AttributeError, TypeError) as error:
            raise UsageError(
                f"this script could not recover with PyTorch {torch.__version__}, whose internals "
                f"Regroup does not know ({error}). See the versions in the manual"
            ) from error

    return wrapper


def _overwrite(owner: object, name: str, value: object) -> None:
    """Like `setattr`, but it fails if there is no such attribute."""
    getattr(owner, name)
    setattr(owner, name, value)


# Tensors and autograd.

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

copy_each = torch._foreach_copy_
"""Takes a list of destinations and a list of sources, and copies them in few kernels."""
zero_each = torch._foreach_zero_
"""Takes a list of tensors, and fills them with zeros in few kernels."""
norm_each = torch._foreach_norm
"""Takes a list of tensors, and gives the Euclidean norm of each, in few kernels."""
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
"""Takes a function and nested containers, and applies the function to each tensor in them."""
never_compiled = torch._disable_dynamo
"""A decorator that keeps `torch.compile` from tracing a function."""
IMPORTED_ON_DEMAND = "torch._dynamo"
"""The module that PyTorch imports for its first optimizer or DTensor."""


def is_distributed(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a DTensor. Importing that class would cost half a second."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def version(tensor: torch.Tensor) -> int:
    """A number that rises with each write in place, except for writes through `.data`."""
    if type(tensor) in _PLAIN_TENSORS or not is_distributed(tensor):
        return tensor._version
    return tensor._version + tensor._local_tensor._version  # Each counts only its own writes.


@contextlib.contextmanager
def importing_ahead() -> Iterator[None]:
    """While the caller waits, imports what PyTorch would import for its first optimizer or DTensor.
    That takes longer than all the rest of a small model's set-up."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(importlib.import_module, IMPORTED_ON_DEMAND)
        yield


def dtensor_spec(tensor: torch.Tensor) -> Any:
    """A hashable description of how a DTensor is spread over ranks. None for other tensors."""
    return tensor._spec if is_distributed(tensor) else None


def move_device_mesh(mesh: Any, ranks: torch.Tensor) -> None:
    """Gives a DeviceMesh other ranks, and keeps its groups. It keeps its hash too, since PyTorch
    uses meshes as keys."""
    place = mesh.get_coordinate()
    if place and torch.equal(mesh.mesh.long(), ranks) and ranks[tuple(place)] == dist.get_rank():
        return
    hash(mesh)
    fresh = vars(type(mesh)(mesh.device_type, ranks, _init_backend=False))
    layout = ("mesh", "_flatten_mesh_list", "_layout", "_rank_map", "_flatten_rank_map")
    for name in {*layout, "_rank", "_coordinate_on_dim"} & fresh.keys():
        setattr(mesh, name, fresh[name])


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


def plain_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's stored values, outside autograd. None if they lie in no ordinary memory, as under
    `vmap` or in a quantized subclass."""
    part = local(tensor)
    if type(part) not in _PLAIN_TENSORS or not (part.is_sparse or torch._C._has_storage(part)):
        return None
    return stored_values(part.detach() if part.requires_grad else part)


def is_in_autograd() -> bool:
    """Whether the autograd engine is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() >= 0


is_profiling = torch.autograd._profiler_enabled


@functools.cache
def _event_ender(_pid: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(1, "regroup-profiler")


def begin_profiler_event(name: str, inputs: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Returns the function that ends the event.

    The event is asynchronous, as Gloo's are, so that it may overlap others. The profiler takes it
    for that only if it ends on another thread.
    """
    event = torch.autograd._record_function_with_args_enter(name, *inputs)
    ended: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    return lambda: _event_ender(os.getpid()).submit(ended.set_result, None).result()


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


def has_pass_hooks(modules: list[torch.nn.Module], parameters: Sequence[torch.Tensor]) -> bool:
    """Whether a pass would run a hook, other than the one that Regroup has on each parameter."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    everywhere = vars(torch.nn.modules.module)
    return (
        any(everywhere.get(f"_global_{kind}_hooks") for kind in kinds)
        or any(vars(each).get(f"_{kind}_hooks") for each in modules for kind in kinds)
        or any(len(each._backward_hooks or ()) > 1 for each in parameters)
    )


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` has wrapped the module, its call or its `forward`."""
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def drop_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks = optimizer._optimizer_step_post_hooks = OrderedDict()


def child_schedulers(scheduler: object) -> Any:
    """The schedulers that a SequentialLR or a ChainedScheduler steps."""
    return getattr(scheduler, "_schedulers", ())


@_refuses_if_moved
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

# Other names under which PyTorch calls the methods of groups and handles. Its C++ uses the camel-case ones:
# without getSize(), DDP would go on dividing by the size that the group began with. The last five
# are the names in earlier releases.
_METHOD_ALIASES = {
    "getRank": "rank",
    "getSize": "size",
    "recvAnysource": "recv_anysource",
    "_source_rank": "source_rank",
    "_device_types": "device_types",
    "_get_backend": "backend_of",
    "_set_default_timeout": "set_timeout",
    "start_coalescing": "begin_coalescing",
    "end_coalescing": "finish_coalescing",
    "_start_coalescing": "begin_coalescing",
    "_end_coalescing": "finish_coalescing",
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}


def with_method_aliases(kind: type[T]) -> type[T]:
    """A class decorator that adds `_METHOD_ALIASES` for the methods that the class defines."""
    for alias, name in _METHOD_ALIASES.items():
        if name in vars(kind):
            setattr(kind, alias, vars(kind)[name])
    return kind


def rank_tables() -> dict[dist.ProcessGroup, dict[int, int]]:
    """PyTorch's writable table of the live groups: for each, its ranks by their world ranks."""
    return c10d._world.pg_group_ranks


def register_twin(twin: dist.ProcessGroup, group: dist.ProcessGroup) -> Callable[[], object]:
    """Makes PyTorch know `twin` as it knows `group`, until the returned function is called."""
    world = c10d._world
    tables = (world.pg_map, world.pg_group_ranks, world.pg_backend_config)
    for table in tables:
        table[twin] = table[group]
    return lambda: [table.pop(twin, None) for table in tables]


def premultiplier(op: dist.ReduceOp) -> Any:
    """The factor of a PREMUL_SUM."""
    factor = op.__getstate__()[1]
    return factor.reshape(()) if isinstance(factor, torch.Tensor) else factor


def intercept_collective(name: str, handler: Handler) -> None:
    """Intercepts a public function of `torch.distributed`, in both modules that offer it."""
    original = getattr(c10d, name)
    intercept(c10d, name, handler)
    setattr(dist, name, wrapper := getattr(c10d, name))
    # Dynamo's table of collectives gets the wrapper too, whether it is made before this or after.
    module = sys.modules.get("torch.distributed._functional_collectives")
    if original in (remaps := getattr(module, "traceable_collective_remaps", {})):
        remaps[wrapper] = remaps.pop(original)


def intercept_set_timeout(handler: Handler) -> None:
    intercept(c10d, "_set_pg_timeout", handler)


def intercept_background_saves(handler: Handler) -> None:
    """Intercepts the call in which `dcp.async_save` hands its work to a thread."""
    for kind in ("thread", "process"):
        name = f"_{kind.title()}BasedAsyncCheckpointExecutor"
        when_imported(
            f"torch.distributed.checkpoint._async_{kind}_executor",
            lambda module, name=name: intercept(getattr(module, name), "execute_save", handler),  # type: ignore[misc]
        )


def intercept_symmetric_memory(handler: Handler) -> None:
    """Intercepts the allocation of symmetric memory, and its rendezvous."""
    owner = torch._C._distributed_c10d._SymmetricMemory
    for name in ("empty_strided_p2p", "rendezvous"):
        intercept(owner, name, handler)


def _given(timeout: timedelta | None) -> timedelta | None:
    """None if `timeout` is the object that PyTorch puts in when the script gives none."""
    is_default = timeout is c10d.default_pg_timeout or timeout is c10d.default_pg_nccl_timeout
    return None if is_default else timeout


def intercept_rendezvous(join: Callable[..., tuple[dist.Store, int, int] | None]) -> None:
    """Lets `init_process_group` do without PyTorch's rendezvous.

    `join` gets the back end's name, the URL, the rank, the world size, the script's timeout, and a
    function that opens PyTorch's store for that URL. It returns a store with the real rank and
    size, or None to let PyTorch go ahead.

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
        meet = functools.partial(original, url, rank, size, **rest)
        timeout = _given(rest.get("timeout"))
        joined = join(backend, url, rank, size, timeout, lambda: next(meet())[0])
        return meet() if joined is None else iter([joined])

    intercept(dist.Backend, "__new__", note_backend)
    intercept(c10d, "rendezvous", rendezvous)


def register_backend(name: str, declare: Callable[..., Callable[[], Any] | None]) -> None:
    """Registers a back end that learns of every new group. PyTorch tells only a group's members.

    `declare` gets the fields of a `NewGroup`, on every rank that makes the call, for groups of any
    back end. To take the group over, it returns a function that makes the process group.
    """
    create: Any = None

    def new_group(original: Handler, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal create
        size, rank, ranks, backend, store, group_name, *rest = arguments
        # PyTorch numbers the groups that all ranks make, and names the others by a hash.
        is_numbered = group_name.isdigit() and len(group_name) < 10
        description, timeout = keywords.get("group_desc") or "", _given(keywords.get("timeout"))
        options = keywords.get("backend_options")
        create = declare(
            backend, ranks, rank, size, store, description, timeout, is_numbered, options
        )
        backend = name if create else backend
        return original(size, rank, ranks, backend, store, group_name, *rest, **keywords)

    dist.Backend.register_backend(name, lambda *_: create(), devices=["cpu", "cuda"])
    intercept(c10d, "_new_process_group_helper", new_group)
    # PyTorch's flight recorder needs a C++ back end. Regroup has a recorder of its own.
    if hasattr(c10d, recorder := "_maybe_attach_flight_recorder"):
        intercept(c10d, recorder, lambda original, *given: None if create else original(*given))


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


class _WithoutZeros(_python_dispatch.TorchDispatchMode):
    """The reducer shows its buckets only with zeros of their size, as large as all gradients."""

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_zeros = op is torch.ops.aten.zeros_like.default
        return arguments[0].new_empty(0) if is_zeros else op(*arguments, **(keywords or {}))


@_refuses_if_moved
def reordered_buckets(ddp: DistributedDataParallel, *, reorder: bool) -> list[list[int]] | None:
    """The buckets, in their order, once the reducer has sorted them as the gradients come. Each is a
    list of indices into the parameters that require gradients.

    The reducer sorts them in the forward pass after its first reduction. With `reorder`, it does so
    now if it can, in a collective.
    """
    if reorder and not ddp._has_rebuilt_buckets and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return None
    parameters, sparse = ddp._build_params_for_reducer()
    if any(sparse):
        return []  # The reducer cannot show a sparse bucket.
    numbers = {id(each): index for index, each in enumerate(parameters)}
    with _WithoutZeros():
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [[numbers[id(each)] for each in bucket.parameters()] for bucket in buckets]


@_refuses_if_moved
def rebuild_reducer(ddp: DistributedDataParallel, buckets: list[list[int]]) -> None:
    """Gives `ddp` a new reducer for the parameters that now require gradients. It sends nothing.

    The reducer begins with `buckets`, from `reordered_buckets`, if they name each parameter once.
    """
    parameters, sparse = ddp._build_params_for_reducer()
    if not parameters:
        return
    ddp._remove_autograd_hooks()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    assign = dist._compute_bucket_assignment_by_size
    if sorted(index for bucket in buckets for index in bucket) == list(range(len(parameters))):
        sizes = [ddp.bucket_bytes_cap] * len(buckets)
        dist._compute_bucket_assignment_by_size = lambda *_: (buckets[::-1], sizes)  # DDP reverses.
    try:
        with torch.inference_mode(False), torch.enable_grad():
            ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
    finally:
        dist._compute_bucket_assignment_by_size = assign
    _overwrite(ddp, "_has_rebuilt_buckets", False)
    if ddp.static_graph:
        ddp.static_graph = False  # Or the next call would do nothing.
        ddp._set_static_graph()
    for hook, state in ddp._comm_hooks:
        dist._register_comm_hook(ddp.reducer, state, hook)


# FSDP2.


def is_fsdp(module: torch.nn.Module) -> bool:
    """Whether `fully_shard` has been applied to `module`. Importing FSDP would be slow."""
    return hasattr(module, "_get_fsdp_state")


@_refuses_if_moved
def fsdp_shard_groups(module: torch.nn.Module) -> list[dist.ProcessGroup | None]:
    """For each group of an FSDP module's own parameters, the ranks that it is sharded over."""
    groups = _fsdp_groups(module._get_fsdp_state())
    return [getattr(each.mesh_info, "shard_process_group", None) for each in groups]


@_refuses_if_moved
def settle_fsdp(module: torch.nn.Module) -> None:
    """Does now what FSDP does to a module's shards in its first forward pass. Older releases move
    an uneven shard to new memory there, which must not happen to protected state."""
    for group in _fsdp_groups(module._get_fsdp_state()):
        if group.is_sharded and not group._reset_sharded_params:
            for parameter in group.fsdp_params:
                parameter.reset_sharded_param()
                parameter._init_extensions()
            group._reset_sharded_params = True


@_refuses_if_moved
def reset_fsdp(module: torch.nn.Module) -> None:
    """Discards the unfinished pass of an FSDP module. A root also resets FSDP's own record of it."""
    state = module._get_fsdp_state()
    if not state._is_root:
        return _drop_fsdp_pass(state)
    for each in state._state_ctx.all_states:
        _drop_fsdp_pass(each)
    if hasattr(module, "reset_iter_state"):
        return module.reset_iter_state()
    # Older releases have no such call. Waiting for the device makes their events needless.
    state._device_handle.synchronize()
    _overwrite(state._state_ctx, "iter_forward_root", None)
    _overwrite(state._state_ctx, "post_backward_final_callback_queued", False)
    for name in ("all_gather_state", "reduce_scatter_state"):
        _overwrite(state._comm_ctx, name, None)
    state._comm_ctx.post_forward_order.clear()
    for each in state._state_ctx.all_states:
        each._modules_to_run_forward.clear()
        each._training_state = idle = type(each._training_state).IDLE
        for group in _fsdp_groups(each):
            for name in _FSDP_PASS_FIELDS:
                _overwrite(group, name, None)
            group._post_forward_indices.clear()
            group._training_state = idle
            group._to_sharded()


_FSDP_PASS_FIELDS = (
    "_all_reduce_state",
    "_partial_reduce_output",
    "_post_reduce_event",
    "_reshard_after_forward_event",
)


def _fsdp_groups(state: Any) -> list[Any]:
    """In older releases a module has at most one group of parameters."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _drop_fsdp_pass(state: Any) -> None:
    for group in _fsdp_groups(state):
        _overwrite(group, "_all_gather_result", None)  # Waiting for it would raise the old fault.
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None
            if "unsharded_accumulated_grad" in vars(parameter):  # Later, it is only a property.
                parameter.unsharded_accumulated_grad = None


# torch.distributed.pipelining.


def watch_schedules(note: Callable[[Any], object]) -> None:
    """Calls `note` with each pipeline schedule that the script makes."""

    def construct(original: Handler, schedule: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(schedule, *arguments, **keywords)
        note(schedule)

    when_imported(
        "torch.distributed.pipelining.schedules",
        lambda module: intercept(module._PipelineSchedule, "__init__", construct),
    )


@_refuses_if_moved
def stages_of(schedule: Any) -> list[Any]:
    return [schedule._stage] if hasattr(schedule, "_stage") else schedule._stages


@_refuses_if_moved
def reset_schedule(schedule: Any) -> None:
    """Discards the unfinished step, and makes the stages exchange their shapes again."""
    flags = [
        name for name in vars(schedule) if re.fullmatch(r"_(stages?|p2p)_\w*initialized", name)
    ]
    for name in flags or ["_stage_initialized"]:
        _overwrite(schedule, name, False)
    schedule._internal_losses.clear()
    # Only some schedules keep these.
    for name in ("fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "backward_counter"):
        getattr(schedule, name, {}).clear()
    for stage in stages_of(schedule):
        stage.clear_runtime_states()
        for cache in (stage.bwd_cache, stage.backward_state, stage.dw_runner):
            cache.clear()
        stage.grad_recv_info.clear()
        if getattr(stage, "inputs_meta", None) is not None and stage.args_recv_info:
            stage.inputs_meta = stage._outputs_meta = None  # Older releases infer them only once.
        stage.args_recv_info.clear()

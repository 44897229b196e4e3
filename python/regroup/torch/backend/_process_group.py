"""Implements each method that `torch.distributed` calls, on a group of the core."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import regroup
from regroup import StepAborted, UsageError
from regroup.torch._compat import begin_profiler_event, is_profiling, with_method_aliases
from regroup.torch.backend._messages import HeldMessages, Message
from regroup.torch.backend._operation import Operation, concatenated, counts, counts_if_uneven
from regroup.torch.backend._rendezvous import LONGEST_TIMEOUT
from regroup.torch.backend._roll_call import RollCall
from regroup.torch.backend._session import Session, Stage
from regroup.torch.backend._start_up import RetryOperation, begin_operation
from regroup.torch.backend._stream_work import StreamWork
from regroup.torch.backend._work import Work

T = TypeVar("T")


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise UsageError(f"a process takes part with one tensor, not {len(items)}")
    return items[0]


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _op(options: Any) -> dist.ReduceOp:
    """The reduction. Like PyTorch's own groups, this accepts options, a bare op, or None."""
    return dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def _root(options: Any) -> int:
    return 0 if options is None else int(getattr(options, "rootRank", options))


def _profiled(
    name: str, inputs: Sequence[Tensor], start: Callable[..., Work], *arguments: Any
) -> Work:
    """Starts an operation, with an event in PyTorch's profiler if that is running."""
    if not is_profiling():
        return start(*arguments)
    end = begin_profiler_event(f"regroup:{name}", inputs)
    work = start(*arguments)
    work.on_end(end)
    return work


def _retried(method: Callable[..., T]) -> Callable[..., T]:
    """Repeats a start-up operation that a fault has cut short. Each repeat follows a recovery, so
    the job's limits on recoveries end the loop."""

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> T:
        while True:
            try:
                return method(*arguments, **keywords)
            except RetryOperation:
                continue

    return wrapper


@with_method_aliases
class ProcessGroup(dist.ProcessGroup):
    """A process group that outlives every recovery. Its size and this member's rank may change.

    `core` is the `regroup.Group` beneath it. PyTorch calls it from the training thread and from
    autograd's threads, and callbacks of futures call it from "regroup-futures".
    """

    supports_splitting = supports_coalescing = False

    def __init__(self, session: Session, core: regroup.Group) -> None:
        super().__init__(core.rank, core.size)
        self.core = core
        self._session = session
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        self._held = HeldMessages()
        self._has_used_device = False
        self._collective_stream: torch.cuda.Stream | None = None
        self._timeout = session.job.options.op_timeout
        self._roll_call = RollCall(session.job, core)

    def rank(self) -> int:
        override = self._session.rank_override
        return override[0] if override and self is dist.GroupMember.WORLD else self.core.rank

    def size(self) -> int:
        override = self._session.rank_override
        return override[1] if override and self is dist.GroupMember.WORLD else self.core.size

    def getBackendName(self) -> str:
        return "regroup"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def device_types(self) -> list[torch.device]:
        return [torch.device(each) for each in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]

    def backend_of(self, device: torch.device) -> ProcessGroup:
        """PyTorch's own groups have a back end for each kind of device. This one serves all."""
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        """An operation that waits for longer is a fault of the job."""
        self._timeout = min(timeout or LONGEST_TIMEOUT, LONGEST_TIMEOUT)
        self.core.set_timeout(self._timeout)
        self._session.job.duplicate(self.core).set_timeout(self._timeout)

    def abort(self) -> None:
        self._session.job.abort("a process group was aborted")

    # Reductions.

    def allreduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensors = _listed(tensors)
        if _only(tensors).is_sparse:
            return _profiled("sparse_all_reduce", tensors, self._allreduce_sparse, tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    @_retried
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        operation = self._begin(same_results=True)
        for tensor in tensors:
            operation.reduce(
                tensor, tensor, _op(opts), lambda i, o, op: operation.batch.all_reduce(i, o, op=op)
            )
        return self._start("all_reduce", operation, tensors, tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """Always blocks, because the ranks must learn each other's sizes before they gather."""
        if _op(opts) != dist.ReduceOp.SUM:
            raise UsageError("sparse tensors can only be summed")
        own = tensor.detach().coalesce()
        length = torch.tensor([own.values().shape[0]])
        lengths = length.new_empty(self.size())
        self.all_gather_single(lengths, length).wait()

        def gather(rows: Tensor) -> Tensor:
            parts = [rows.new_zeros((count, *rows.shape[1:])) for count in lengths.tolist()]
            self.allgather([parts], [rows]).wait()
            return torch.cat(parts)

        indices, values = gather(own.indices().T).T, gather(own.values())
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work(self._session.works, [tensor], lambda: None)

    @_retried
    def reduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(_listed(tensors)), _root(opts)
        operation = self._begin()
        operation.reduce(
            tensor,
            tensor if self.rank() == root else None,
            _op(opts),
            lambda i, o, op: operation.batch.reduce(i, o, root, op=op),
        )
        return self._start("reduce", operation, [tensor], [tensor], opts)

    @_retried
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        output, parts = _only(outputs), self._one_per_rank(_only(inputs))
        sizes = [part.numel() * (2 if part.is_complex() else 1) for part in parts]
        lengths = sizes if len(set(sizes)) > 1 else None
        operation = self._begin()
        operation.reduce(
            concatenated(parts),
            output,
            _op(opts),
            lambda i, o, op: operation.batch.reduce_scatter(i, o, lengths, op=op),
            offset=sum(sizes[: self.rank()]),
        )
        operation.fallback_output(output, parts[self.rank()])
        return self._start("reduce_scatter", operation, parts, [output], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_retried
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        operation = self._begin()
        for output, terms in zip(outputs, inputs, strict=True):
            offset = self.rank() * output.numel()
            operation.reduce(
                terms,
                output,
                _op(opts),
                lambda i, o, op: operation.batch.reduce_scatter(i, o, op=op),
                offset,
            )
            if operation.stages_outputs:
                operation.fallback_output(
                    output, terms.reshape(-1)[offset : offset + output.numel()]
                )
        return self._start("reduce_scatter", operation, inputs, outputs, opts)

    # Operations that only move data.

    @_retried
    def barrier(self, opts: Any = None) -> Work:
        if self._has_used_device:  # NCCL's barrier waits for both of these.
            torch.cuda.current_stream().synchronize()
            if self._collective_stream is not None:
                self._collective_stream.synchronize()
        if not self._is_section():
            return self._barrier(opts)
        self._session.once(lambda: None)
        return Work(self._session.works, [], lambda: None)

    @_retried
    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier whose error names the ranks that have not come. That is no fault of the job."""
        session = self._session
        timeout = self._timeout if timeout is None else timeout
        take = functools.partial(self._roll_call.take, timeout, self._timeout, wait_all_ranks)
        if self._is_section():
            session.once(take)
            return
        if session.stage is not Stage.start_up or not session.record.has_next(self.core):
            with contextlib.suppress(StepAborted):  # The barrier meets the same fault.
                take()
        self._barrier(None).wait()

    def _is_section(self) -> bool:
        """Between two runs, a barrier is a section: it survives a fault, and a late worker skips
        it."""
        return self._session.stage is Stage.between_calls and self is dist.GroupMember.WORLD

    def _barrier(self, opts: Any) -> Work:
        operation = self._begin(same_results=True)
        operation.batch.barrier()
        timeout = getattr(opts, "timeout", None)
        if timeout is None or timeout <= timedelta():  # Negative if the script gave none.
            return self._start("barrier", operation, [], [], opts)
        self.core.set_timeout(min(timeout, LONGEST_TIMEOUT))
        try:
            return self._start("barrier", operation, [], [], opts)
        finally:
            self.core.set_timeout(self._timeout)

    @_retried
    def broadcast(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(_listed(tensors)), _root(opts)
        operation = self._begin(same_results=True)
        values = operation.read(tensor) if self.rank() == root else operation.write(tensor)
        operation.batch.broadcast(values, root)
        return self._start("broadcast", operation, [tensor], [tensor], opts)

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather_coalesced([[part] for part in _only(outputs)], [_only(inputs)], opts)

    @_retried
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if any(len(each) != len(inputs) for each in outputs):
            raise UsageError(f"all_gather: each rank's list needs {len(inputs)} tensors")
        operation = self._begin(same_results=True)
        for index, tensor in enumerate(inputs):
            parts = self._one_per_rank([each[index] for each in outputs])
            whole = operation.write_each(parts)
            operation.batch.all_gather(operation.read(tensor), whole, counts_if_uneven(parts))
            for part in parts:
                operation.fallback_output(part, tensor)
        results = [part for each in outputs for part in each]
        return self._start("all_gather", operation, inputs, results, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_retried
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        operation = self._begin(same_results=True)
        for output, tensor in zip(outputs, inputs, strict=True):
            operation.batch.all_gather(operation.read(tensor), operation.write(output))
            operation.fallback_output(output, tensor)
        return self._start("all_gather", operation, inputs, outputs, opts)

    @_retried
    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        tensor, root = _only(inputs), _root(opts)
        parts = self._one_per_rank(_only(outputs)) if self.rank() == root else []
        if parts and counts_if_uneven(parts):
            raise UsageError("gather: the tensors of the list differ in size")
        operation = self._begin()
        whole = operation.write_each(parts) if parts else None
        operation.batch.gather(operation.read(tensor), whole, root)
        for part in parts:
            operation.fallback_output(part, tensor)
        return self._start("gather", operation, inputs, parts, opts)

    @_retried
    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        output, root = _only(outputs), _root(opts)
        operation = self._begin()
        whole = None
        if self.rank() == root:
            parts = self._one_per_rank(_only(inputs))
            if counts_if_uneven(parts):
                raise UsageError("scatter: the tensors of the list differ in size")
            whole = operation.read(concatenated(parts))
            operation.fallback_output(output, parts[root])
        operation.batch.scatter(whole, operation.write(output), root)
        return self._start("scatter", operation, outputs, outputs, opts)

    @_retried
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        operation = self._begin()
        operation.batch.all_to_all(
            operation.read(concatenated(self._one_per_rank(inputs))),
            operation.write_each(self._one_per_rank(outputs)),
            counts(inputs),
            counts(outputs),
        )
        for output, tensor in zip(outputs, inputs):
            operation.fallback_output(output, tensor)
        return self._start("all_to_all", operation, inputs, outputs, opts)

    @_retried
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        operation = self._begin()
        sent, received = operation.read(input), operation.write(output)
        if output_rows or input_rows:
            blocks = self._blocks(input, input_rows), self._blocks(output, output_rows)
            operation.batch.all_to_all(sent, received, *blocks)
        else:
            operation.batch.all_to_all(sent, received)
        operation.fallback_output(output, input)
        return self._start("all_to_all", operation, [input], [output], opts)

    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self.exchange("send", [Message(_only(tensors), True, peer, tag)])

    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        return self.exchange("recv", [Message(_only(tensors), False, peer, tag)])

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        return self.exchange("recvAnySource", [Message(_only(tensors), False, None, tag)])

    def exchange(self, name: str, messages: Sequence[Message]) -> Work:
        """Starts the messages as one batch. While the group coalesces, those of CUDA tensors wait
        for the rest: a pair's stream runs them in turn, so two ranks that send first would hang."""
        if self._coalesced is None or not all(each.tensor.is_cuda for each in messages):
            return self._exchange(name, messages)
        held = self._held
        held.messages += messages

        def wait() -> None:
            self._start_held(held).wait()

        work = Work(self._session.works, [each.tensor for each in messages], wait)
        work.source = messages[0].peer
        return work

    def _start_held(self, held: HeldMessages) -> Work:
        if held is self._held:
            self._held = HeldMessages()
        if held.work is None:
            held.work = self._exchange("coalesced", held.messages)
        return held.work

    @_retried
    def _exchange(self, name: str, messages: Sequence[Message]) -> Work:
        operation = self._begin()
        for each in messages:
            operation.add_message(each, self._timeout)
        tensors = [each.tensor for each in messages]
        work = self._start(name, operation, tensors, tensors)
        work.source = messages[0].peer if operation.source is None else operation.source
        return work

    def begin_coalescing(self, device: torch.device) -> None:
        """Collectives still start one by one. `finish_coalescing` gives one handle for all."""
        self._coalesced = []

    def finish_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        if self._held.messages:
            works.append(self._start_held(self._held))
        if len(works) == 1 and isinstance(works[0], StreamWork):
            return works[0]

        def wait_for_all() -> None:
            for work in works:
                work.wait()

        return Work(self._session.works, [], wait_for_all)

    def _begin(self, same_results: bool = False) -> Operation:
        return begin_operation(self._session, self.core, same_results)

    def _start(
        self,
        name: str,
        operation: Operation,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        opts: Any = None,
    ) -> Work:
        """`name` and `inputs` are for PyTorch's profiler."""
        work = _profiled(name, inputs, operation.start, list(results), opts)
        if operation.on_device:
            self._has_used_device = True
            if isinstance(work, StreamWork) and not operation.messages:
                self._collective_stream = work.stream
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _one_per_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.size():
            raise UsageError(
                f"a list has {len(tensors)} tensors, but the group has {self.size()} ranks"
            )
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise UsageError("the tensors of a list differ in type")
        return tensors

    def _blocks(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """Converts all_to_all's split sizes from rows to elements. No sizes mean an even split."""
        if any(count < 0 for count in rows):
            raise UsageError(f"all_to_all: the split sizes {list(rows)} cannot be negative")
        (row,) = counts([tensor.new_empty(math.prod(tensor.shape[1:]), device="meta")])
        return [count * row for count in rows or [len(tensor) // self.size()] * self.size()]

"""The back end: each method that `torch.distributed` calls, on a group of the core."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

import regroup
from regroup import UsageError
from regroup.torch.backend._operation import Transfer, counts, joined, uneven
from regroup.torch.backend._session import Session, Stage
from regroup.torch.backend._start_up import TryAgain, begin_transfer
from regroup.torch.backend._work import Work

T = TypeVar("T")


def _only(items: Sequence[T]) -> T:
    if len(items) != 1:
        raise UsageError(f"a process takes part with one tensor, not {len(items)}")
    return items[0]


def _listed(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _op(options: Any) -> dist.ReduceOp:
    """PyTorch's own groups also take the operation in place of the options, or neither."""
    return dist.ReduceOp.SUM if options is None else getattr(options, "reduceOp", options)


def _root(options: Any) -> int:
    return 0 if options is None else int(getattr(options, "rootRank", options))


def _operation(method: Callable[..., Work]) -> Callable[..., Work]:
    """Each try costs the job a fault, so the job's own limits end the loop."""

    @functools.wraps(method)
    def wrapper(*arguments: Any, **keywords: Any) -> Work:
        while True:
            try:
                return method(*arguments, **keywords)
            except TryAgain:
                continue

    return wrapper


class ProcessGroup(dist.ProcessGroup):
    """It outlives every recovery, while its size and this member's rank in it may change.

    `core` is the `regroup.Group` beneath it.
    """

    def __init__(self, session: Session, core: regroup.Group) -> None:
        super().__init__(core.rank, core.size)
        self.core = core
        self._session = session
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None

    def rank(self) -> int:
        stand_in = self._session.stand_in
        return stand_in[0] if stand_in and self is dist.GroupMember.WORLD else self.core.rank

    def size(self) -> int:
        stand_in = self._session.stand_in
        return stand_in[1] if stand_in and self is dist.GroupMember.WORLD else self.core.size

    # PyTorch's C++ calls the camel-case names. Without getSize(), DDP would go on dividing by the
    # size that the group began with.
    getRank = rank
    getSize = size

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

    def abort(self) -> None:
        self._session.job.abort("a process group was aborted")

    # Reductions.

    def allreduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensors = _listed(tensors)
        if _only(tensors).is_sparse:
            return self._allreduce_sparse(tensors[0], opts)
        return self.allreduce_coalesced(tensors, opts)

    @_operation
    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        transfer = self._transfer(is_alike=True)
        for tensor in tensors:
            transfer.reduce(
                tensor, tensor, _op(opts), lambda i, o, op: transfer.batch.all_reduce(i, o, op=op)
            )
        return self._start(transfer, tensors, opts)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        """It blocks, since the ranks first have to learn each other's sizes."""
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

    @_operation
    def reduce(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(_listed(tensors)), opts.rootRank
        transfer = self._transfer()
        transfer.reduce(
            tensor,
            tensor if self.rank() == root else None,
            _op(opts),
            lambda i, o, op: transfer.batch.reduce(i, o, root, op=op),
        )
        return self._start(transfer, [tensor], opts)

    @_operation
    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        output, parts = _only(outputs), self._one_each(_only(inputs))
        sizes = [part.numel() * (2 if part.is_complex() else 1) for part in parts]
        lengths = sizes if len(set(sizes)) > 1 else None
        transfer = self._transfer()
        transfer.reduce(
            joined(parts),
            output,
            _op(opts),
            lambda i, o, op: transfer.batch.reduce_scatter(i, o, lengths, op=op),
            offset=sum(sizes[: self.rank()]),
        )
        transfer.instead(output, parts[self.rank()])
        return self._start(transfer, [output], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @_operation
    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        transfer = self._transfer()
        for output, terms in zip(outputs, inputs, strict=True):
            offset = self.rank() * output.numel()
            transfer.reduce(
                terms,
                output,
                _op(opts),
                lambda i, o, op: transfer.batch.reduce_scatter(i, o, op=op),
                offset,
            )
            if transfer.stages:
                transfer.instead(output, terms.reshape(-1)[offset : offset + output.numel()])
        return self._start(transfer, outputs, opts)

    # Movements.

    @_operation
    def barrier(self, opts: Any = None) -> Work:
        session = self._session
        is_between_calls = session.training is not None and session.stage is Stage.between_calls
        if is_between_calls and self is dist.GroupMember.WORLD:
            # As a section it outlives a fault, and a worker that is catching up skips it.
            assert session.training is not None
            session.training.once(lambda: None)
            return Work(session.works, [], lambda: None)
        transfer = self._transfer(is_alike=True)
        transfer.batch.barrier()
        return self._start(transfer, [], opts)

    @_operation
    def broadcast(self, tensors: Tensor | Sequence[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(_listed(tensors)), _root(opts)
        transfer = self._transfer(is_alike=True)
        values = transfer.read(tensor) if self.rank() == root else transfer.write(tensor)
        transfer.batch.broadcast(values, root)
        return self._start(transfer, [tensor], opts)

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self.allgather_coalesced([[part] for part in _only(outputs)], [_only(inputs)], opts)

    @_operation
    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        if any(len(each) != len(inputs) for each in outputs):
            raise UsageError(f"all_gather: each rank's list needs {len(inputs)} tensors")
        transfer = self._transfer(is_alike=True)
        for index, tensor in enumerate(inputs):
            parts = self._one_each([each[index] for each in outputs])
            whole = transfer.write_each(parts)
            transfer.batch.all_gather(transfer.read(tensor), whole, uneven(parts))
            for part in parts:
                transfer.instead(part, tensor)
        return self._start(transfer, [part for each in outputs for part in each], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @_operation
    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        transfer = self._transfer(is_alike=True)
        for output, tensor in zip(outputs, inputs, strict=True):
            transfer.batch.all_gather(transfer.read(tensor), transfer.write(output))
            transfer.instead(output, tensor)
        return self._start(transfer, outputs, opts)

    @_operation
    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        tensor, root = _only(inputs), _root(opts)
        parts = self._one_each(_only(outputs)) if self.rank() == root else []
        if parts and uneven(parts):
            raise UsageError("gather: the tensors of the list differ in size")
        transfer = self._transfer()
        whole = transfer.write_each(parts) if parts else None
        transfer.batch.gather(transfer.read(tensor), whole, root)
        for part in parts:
            transfer.instead(part, tensor)
        return self._start(transfer, parts, opts)

    @_operation
    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        output, root = _only(outputs), _root(opts)
        transfer = self._transfer()
        whole = None
        if self.rank() == root:
            parts = self._one_each(_only(inputs))
            if uneven(parts):
                raise UsageError("scatter: the tensors of the list differ in size")
            whole = transfer.read(joined(parts))
            transfer.instead(output, parts[root])
        transfer.batch.scatter(whole, transfer.write(output), root)
        return self._start(transfer, [output], opts)

    @_operation
    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        transfer = self._transfer()
        transfer.batch.all_to_all(
            transfer.read(joined(self._one_each(inputs))),
            transfer.write_each(self._one_each(outputs)),
            counts(inputs),
            counts(outputs),
        )
        for output, tensor in zip(outputs, inputs):
            transfer.instead(output, tensor)
        return self._start(transfer, outputs, opts)

    @_operation
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        transfer = self._transfer()
        sent, received = transfer.read(input), transfer.write(output)
        if output_rows or input_rows:
            blocks = self._blocks(input, input_rows), self._blocks(output, output_rows)
            transfer.batch.all_to_all(sent, received, *blocks)
        else:
            transfer.batch.all_to_all(sent, received)
        transfer.instead(output, input)
        return self._start(transfer, [output], opts)

    @_operation
    def send(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        transfer = self._transfer()
        transfer.send(_only(tensors), peer)
        return self._start(transfer, tensors)

    @_operation
    def recv(self, tensors: Sequence[Tensor], peer: int, tag: int = 0) -> Work:
        transfer = self._transfer()
        transfer.recv(_only(tensors), peer)
        return self._start(transfer, tensors)

    @_operation
    def exchange(self, messages: Sequence[dist.P2POp]) -> Work:
        transfer = self._transfer()
        for each in messages:
            if each.op is dist.isend:
                transfer.send(each.tensor, each.group_peer)
            else:
                transfer.recv(each.tensor, each.group_peer)
        return self._start(transfer, [each.tensor for each in messages])

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int = 0) -> Work:
        raise UsageError("recv needs a source rank")

    # What other versions of PyTorch call them.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None

        def wait_for_all() -> None:
            for work in works:
                work.wait()

        return Work(self._session.works, [], wait_for_all)

    def _transfer(self, is_alike: bool = False) -> Transfer:
        return begin_transfer(self._session, self.core, is_alike)

    def _start(self, transfer: Transfer, results: Sequence[Tensor], opts: Any = None) -> Work:
        work = transfer.start(list(results), opts)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _one_each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.size():
            raise UsageError(
                f"a list has {len(tensors)} tensors, but the group has {self.size()} ranks"
            )
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise UsageError("the tensors of a list differ in type")
        return tensors

    def _blocks(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        if any(count < 0 for count in rows):
            raise UsageError(f"all_to_all: the split sizes {list(rows)} cannot be negative")
        (row,) = counts([tensor.new_empty(math.prod(tensor.shape[1:]), device="meta")])
        return [count * row for count in rows or [len(tensor) // self.size()] * self.size()]

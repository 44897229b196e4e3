"""Turns one call of `torch.distributed` into a batch of the core, with any copies that it needs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import regroup
from regroup import Buffer, ReduceOp, StepAborted, UsageError
from regroup.torch._compat import premultiplier
from regroup.torch._tensors import CORE_TYPES, buffer, flat
from regroup.torch.backend._messages import Handles, Message
from regroup.torch.backend._session import Session
from regroup.torch.backend._stream_work import StreamWork
from regroup.torch.backend._work import Handle, Work

_Kind = dist.ReduceOp.RedOpType
_OPS = {
    _Kind.SUM: ReduceOp.sum,
    _Kind.PRODUCT: ReduceOp.prod,
    _Kind.MIN: ReduceOp.min,
    _Kind.MAX: ReduceOp.max,
    _Kind.AVG: ReduceOp.avg,
    _Kind.PREMUL_SUM: ReduceOp.sum,
}
_BITWISE = {_Kind.BAND: operator.and_, _Kind.BOR: operator.or_, _Kind.BXOR: operator.xor}


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the core can use the tensor's memory as it is."""
    if tensor.layout is not torch.strided:
        raise UsageError(f"only all_reduce takes sparse tensors, and this one is {tensor.layout}")
    return bool(tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg())


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )


def concatenated(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def counts(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The length of each tensor in the elements of `flat`, which may be bytes or halves."""
    unit = flat(torch.empty(1, dtype=tensors[0].dtype)).numel()
    return [tensor.numel() * unit for tensor in tensors]


def counts_if_uneven(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    lengths = counts(tensors)
    return lengths if len(set(lengths)) > 1 else None


class Operation:
    """One call of a process group.

    The group adds the core's operations to `batch`, with buffers from `read` and `write`, and then
    calls `start`. One thread builds it, but its results may be delivered on another, through
    `Work`.
    """

    stages_outputs = False
    """Whether results go to temporary memory first, and reach the outputs only on success. A failed
    operation leaves garbage in the memory that it was given."""

    needs_results_on_host = False
    """Whether the copies in `_after` read the results on the host, and so must wait for them."""

    may_spoil_inputs = True
    """False if the call may be skipped or made again."""

    def __init__(self, session: Session, group: regroup.Group) -> None:
        self.batch = group.batch()
        self._group = group
        self._session = session
        self.on_device = False
        self.messages: list[Message] = []
        # For each message that goes through the mailbox, a function that starts it.
        self._mail: list[Callable[[], Handle]] = []
        self.source: torch.Tensor | None = None
        """For a receive from any source, it gets the sender's rank."""
        # The copies that deliver the results once the batch has finished. They run last to first.
        self._after: list[Callable[[], object]] = []

    def add_message(self, message: Message, timeout: timedelta) -> None:
        self.messages.append(message)
        tensor, peer, tag = message.tensor, message.peer, message.tag
        if peer is None and tensor.is_cuda:
            raise UsageError("recv needs a source rank for a CUDA tensor, as it does with NCCL")
        if peer is None or tag != 0:
            return self._add_mail(message, timeout)
        if message.is_send:
            self.batch.send(self.read(tensor), peer)
            return
        mailbox = self._session.mailboxes.get(self._group.index)
        if mailbox is not None and tensor.is_cpu and mailbox.awaits_untagged:
            return self._add_mail(message, timeout)
        self.batch.recv(self.write(tensor), peer)

    def _add_mail(self, message: Message, timeout: timedelta) -> None:
        """The mailbox works on the host, so it gets a copy of a CUDA tensor."""
        mailbox, tensor, peer = self._session.mailbox(self._group), message.tensor, message.peer
        is_usable = _is_plain(tensor) and tensor.is_cpu
        staged = tensor if is_usable else _plain_copy(tensor).cpu()
        if message.is_send:
            assert peer is not None
            self._mail.append(lambda: mailbox.send(flat(staged), peer, message.tag))
            return
        if not is_usable:
            self._after.append(lambda: tensor.detach().copy_(staged))
        source = torch.tensor(-1)
        self.source = source if peer is None else self.source

        def post() -> Handle:
            receive = mailbox.post(flat(staged), peer, message.tag, timeout)
            self._after.append(lambda: source.fill_(receive.source))
            return receive

        self._mail.append(post)

    def read(self, tensor: torch.Tensor) -> Buffer:
        """A buffer with the tensor's values, for the core to read."""
        self.on_device |= tensor.is_cuda
        return buffer(flat(tensor if _is_plain(tensor) else _plain_copy(tensor)))

    def write(self, tensor: torch.Tensor) -> Buffer:
        """A buffer with the tensor's values, for the core to write. The tensor gets the result."""
        self.on_device |= tensor.is_cuda
        if _is_plain(tensor) and not self.stages_outputs:
            return buffer(flat(tensor))
        staged = _plain_copy(tensor)
        self._after.append(lambda: tensor.detach().copy_(staged))
        return buffer(flat(staged))

    def write_each(self, tensors: Sequence[torch.Tensor]) -> Buffer:
        """One buffer for the core to write, whose consecutive parts then go to the tensors."""
        sizes = [tensor.numel() for tensor in tensors]
        staged = tensors[0].new_empty(sum(sizes))
        self.on_device |= staged.is_cuda

        def deliver() -> None:
            for tensor, part in zip(tensors, staged.split(sizes)):
                tensor.detach().copy_(part.view(tensor.shape))

        self._after.append(deliver)
        return buffer(flat(staged))

    def fallback_output(self, output: torch.Tensor, source: torch.Tensor) -> None:
        """Says that if the operation is skipped, `output` is to be filled with repeats of `source`.

        Only a SkippableOperation is ever skipped.
        """

    def reduce(
        self,
        terms: torch.Tensor,
        output: torch.Tensor | None,
        op: dist.ReduceOp,
        enqueue: Callable[[Buffer, Buffer | None, ReduceOp], object],
        offset: int = 0,
    ) -> None:
        """Adds a reduction of `terms` over the group, and emulates the types and ops that the core
        lacks.

        `enqueue` adds the core's operation to the batch. `output` gets the reduced elements from
        `offset` on, and is None on a rank that gets no result.
        """
        kind = getattr(op, "op", op)
        if kind in _BITWISE:
            return self._reduce_bitwise(terms, output, _BITWISE[kind], offset)
        core_op = _OPS[kind]
        if terms.is_complex() and core_op not in (ReduceOp.sum, ReduceOp.avg):
            raise UsageError(f"complex tensors have no {core_op.name}")
        if terms.dtype is torch.bool:
            if core_op is ReduceOp.avg:
                raise UsageError("bool tensors have no avg")
            core_op = ReduceOp.max if core_op is ReduceOp.sum else core_op
        elif terms.dtype not in CORE_TYPES and not terms.is_complex():
            # bfloat16 holds every 8-bit float. The host sums it as float32, and rounds once.
            wide = torch.bfloat16 if terms.is_floating_point() else torch.int64
            terms, output = terms.detach().to(wide), self._widened(output, wide)
        is_in_place = output is terms
        if kind == _Kind.PREMUL_SUM and is_in_place and self.may_spoil_inputs:
            with torch.inference_mode():
                terms.mul_(premultiplier(op))
        elif kind == _Kind.PREMUL_SUM:
            terms = terms.detach() * premultiplier(op)
        written = None if output is None else self.write(output)
        enqueue(
            written if written is not None and output is terms else self.read(terms),
            written,
            core_op,
        )

    def _widened(self, output: torch.Tensor | None, wide: torch.dtype) -> torch.Tensor | None:
        if output is None:
            return None
        staged = output.new_empty(output.shape, dtype=wide)
        self._after.append(lambda: output.detach().copy_(staged))
        return staged

    def _reduce_bitwise(
        self,
        terms: torch.Tensor,
        output: torch.Tensor | None,
        combine: Callable[[Any, Any], Any],
        offset: int,
    ) -> None:
        """The core has no bitwise reductions, so each rank gathers all terms and combines them."""
        if terms.is_floating_point() or terms.is_complex():
            raise UsageError(f"bitwise reductions need integers, not {terms.dtype}")
        everyone = terms.new_empty((self._group.size, terms.numel()))
        self.batch.all_gather(self.read(terms), buffer(flat(everyone)))
        if output is not None:
            wanted = everyone[:, offset : offset + output.numel()]
            self._after.append(
                lambda: output.copy_(functools.reduce(combine, wanted).view(output.shape))
            )

    def start(self, results: list[torch.Tensor], options: object = None) -> Work:
        """Starts the batch. If `options` ask for a blocking call, it also waits for the results."""
        try:
            if not getattr(options, "asyncOp", True):
                self.batch.run()
                return self._deliver_now(results)
            core = self.batch.start()
            started: Handle = core
            if self._mail:
                started = Handles([core, *(start() for start in self._mail)])
        except StepAborted as fault:
            self._session.record_fault(fault)
            raise
        if self._mail or self.needs_results_on_host or core.stream is None:
            work = self._work(results, started)
        else:
            work = StreamWork(self._session, results, core, self._deliver if self._after else None)
        self._session.works.keep(work)
        return work

    def _run_confirmed(self) -> None:
        """Runs the batch, and returns only if its results are valid.

        If a peer aborts, NCCL may finish with garbage and no error. In a step the vote catches
        that. No vote follows here, so a barrier on the host confirms that all ranks have succeeded.
        """
        if not self.on_device:
            return self.batch.run()
        self.batch.start().wait()
        self._group.barrier()

    def _deliver_now(self, results: list[torch.Tensor]) -> Work:
        work = self._work(results, None)
        work.wait()
        return work

    def _work(self, results: list[torch.Tensor], started: Handle | None) -> Work:
        cuda = next((tensor.device for tensor in results if tensor.is_cuda), None)
        stream = None if cuda is None else torch.cuda.current_stream(cuda)
        return Work(self._session.works, results, lambda: self._finish(started, stream), started)

    def _finish(self, started: Handle | None, stream: torch.cuda.Stream | None) -> None:
        try:
            if started is not None:
                started.wait()
        except StepAborted as fault:
            self._session.record_fault(fault)
            raise
        if not self._after:
            return
        if stream is None:
            return self._deliver()
        with torch.cuda.stream(stream):
            self._deliver()
        if started is not None:  # The waiter may be on another stream than the caller was.
            stream.synchronize()

    def _deliver(self) -> None:
        # This thread may be in another autograd mode than the caller was. Inference mode may write
        # any tensor, including an inference tensor or a leaf that requires gradients.
        with torch.inference_mode():
            for action in reversed(self._after):
                action()

"""Audits a step by repeating one pass through a DDP module, on the next rank.

The script's body is not called again. A rank records what goes into its first pass: the inputs,
generators and buffers, and the gradients that come back into the outputs. Another rank runs the bare
module on that record, and the core compares the digests of the parameters' gradients.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

import regroup
from regroup.torch import _codec
from regroup.torch._compat import buffer_table
from regroup.torch._tensors import buffer, flat, tensors_in
from regroup.torch.training.checks._side_effects import Survey, why_unsafe

if TYPE_CHECKING:
    from regroup._core import StepChecks
    from regroup.torch.training.state._protected import ProtectedState

_MAX_RECORD_BYTES = 256 << 20
_DEVICES = ("cpu", "cuda")


class _Recording:
    """What is known so far of the pass that this rank offers."""

    def __init__(self, module: torch.nn.Module, forward: bytes) -> None:
        self.module, self.forward = module, forward
        self.survey: Survey | None = Survey(module)  # Until the forward pass has returned.
        self.output_gradients: dict[int, torch.Tensor] = {}
        self.has_loss = False  # The first output to get a gradient was a scalar.
        self.digests: dict[int, int] = {}  # By the id of the parameter.
        self.is_complete = False


class PassAudit:
    """The training thread calls it. Autograd's threads run its hooks, while that thread waits."""

    def __init__(self, job: regroup.Job, core: StepChecks, state: ProtectedState) -> None:
        self._job, self._core, self._state = job, core, state
        self._is_requested = job.options.audit_every is not None
        self.is_recording = False
        """Whether this run is audited, and has not found that it cannot be."""
        self.is_replaying = False
        self._is_due = self._has_told = False
        self._recording: _Recording | None = None
        self._replayed: dict[int, int] = {}

    def begin(self, is_due: bool) -> None:
        self._is_due = self.is_recording = is_due
        self._recording = None

    # The real pass. The DDP adapter calls the first two, if `is_recording`.

    def before_forward(self, module: torch.nn.Module, arguments: Any) -> None:
        if not torch.is_grad_enabled():
            return
        if (recording := self._recording) is not None:
            recording.is_complete = bool(recording.output_gradients)
            if not recording.is_complete and module is recording.module:
                self._decline("one backward pass covers several forward passes")
            return
        with self._declining_on_error():
            self._record(module, arguments)

    def _record(self, module: torch.nn.Module, arguments: Any) -> None:
        if reason := why_unsafe(module, is_requested=self._is_requested):
            return self._decline(reason)
        modules = list(module.modules())
        forward = {
            "model": self._models().index(module),
            "arguments": arguments,
            "buffers": [dict(buffer_table(each)) for each in modules],
            "modes": [each.training for each in modules],
            "generators": self._state.rank_state.get_generators(),
            "autocast": {
                each: str(torch.get_autocast_dtype(each)).removeprefix("torch.")
                for each in filter(torch.is_autocast_enabled, _DEVICES)
            },
        }
        if data := self._encode(forward):
            self._recording = _Recording(module, data)

    def after_forward(self, module: torch.nn.Module, output: Any) -> None:
        recording = self._recording
        if recording is None or recording.module is not module or recording.survey is None:
            return
        before, recording.survey = recording.survey, None
        with self._declining_on_error():
            if before.values != Survey(module).values:
                self._decline("its forward pass changes something other than buffers")
        if not self.is_recording:
            return

        def note(index: int, gradient: torch.Tensor | None) -> None:
            if gradient is None or recording.is_complete or recording.has_loss:
                return
            # A model that returns its loss may also return the logits that lead to it. Those get
            # their gradient from the loss, so it need not travel.
            recording.has_loss = gradient.dim() == 0 and not recording.output_gradients
            recording.output_gradients.setdefault(index, gradient.detach().clone())

        for index, tensor in enumerate(tensors_in(output)):
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient, index=index: note(index, gradient))

    def on_gradient(
        self, parameter: torch.Tensor, values: torch.Tensor, result: torch.Tensor | None
    ) -> torch.Tensor | None:
        """Notes a parameter's gradient. Returns `result`, or what must take its place."""
        if self.is_replaying:
            self._replayed[id(parameter)] = self._digest(values)
            # Autograd would otherwise keep a second copy of all gradients.
            is_dense = values.shape == parameter.shape
            return values.new_zeros(()).expand_as(values) if is_dense else None
        recording = self._recording
        is_open = recording is not None and recording.output_gradients and not recording.is_complete
        if recording is not None and is_open and id(parameter) not in recording.digests:
            recording.digests[id(parameter)] = self._digest(values)
        return result

    # The audit. All ranks take part, even one that has no pass to offer.

    def finish(self, *, communicates: bool) -> None:
        if not self._is_due:
            return
        if communicates:
            self._decline("its passes communicate")
        recording, own, record = self._recording, None, b""
        self.begin(False)
        if recording is not None and (own := _joined(recording.digests, recording.module)):
            backward = self._encode(recording.output_gradients)
            record = _codec.encode([recording.forward, backward]) if backward else b""

        def repeat(shift: int) -> int | None:
            other = self._core.exchange(record, shift)
            # If this rank has declined its own pass, it may not be safe to run another's.
            return self._try_replay(other) if record and other else None

        self._core.audit(own if record else None, repeat)

    def _try_replay(self, record: bytes) -> int | None:
        digest = None
        with self._declining_on_error():
            digest = self._replay(*map(_codec.decode, _codec.decode(record)))
        return digest

    @contextlib.contextmanager
    def _declining_on_error(self) -> Iterator[None]:
        """An audit does with the script's objects what the script itself never would. If that
        fails, or runs out of memory, the step must go on."""
        try:
            yield
        except regroup.StepAborted:
            raise
        except Exception as error:  # noqa: BLE001
            self._decline(f"the attempt has raised {error!r}")

    def _replay(self, forward: dict[str, Any], gradients: dict[int, torch.Tensor]) -> int:
        module = self._models()[forward["model"]]
        arguments, keywords = forward["arguments"]
        with self._as_in(forward, module), torch.enable_grad():
            with contextlib.ExitStack() as modes:
                for device in _DEVICES[: 1 + torch.cuda.is_initialized()]:
                    name = forward["autocast"].get(device)
                    dtype = getattr(torch, name) if name else None
                    modes.enter_context(torch.autocast(device, dtype, enabled=bool(name)))
                outputs = list(tensors_in(module(*arguments, **keywords)))
            for index, gradient in gradients.items():
                # The recorded gradient already has what reaches this output through another.
                outputs[index].register_hook(lambda _, gradient=gradient: gradient)
            trained = [each for each in module.parameters() if each.requires_grad]
            roots = [outputs[index] for index in gradients]
            torch.autograd.grad(roots, trained, list(gradients.values()), allow_unused=True)
        return _joined(self._replayed, module)

    @contextlib.contextmanager
    def _as_in(self, forward: dict[str, Any], module: torch.nn.Module) -> Iterator[None]:
        """Gives the module and the generators the recorded state, and afterwards their own."""
        rank_state, modules = self._state.rank_state, list(module.modules())
        generators = rank_state.get_generators()
        tables = [table for each in modules for table in (vars(each), buffer_table(each))]
        contents = [dict(each) for each in tables]
        gradients = [(each, each.grad) for each in module.parameters()]
        self.is_replaying, self._replayed = True, {}
        try:
            for each, buffers, mode in zip(modules, forward["buffers"], forward["modes"]):
                buffer_table(each).update(buffers)
                vars(each)["training"] = mode
            for parameter, _ in gradients:
                parameter.grad = None  # A custom function may write there by itself.
            rank_state.put_generators(forward["generators"])
            yield
        finally:
            self.is_replaying = False
            for table, before in zip(tables, contents):
                for key in table.keys() - before.keys():
                    del table[key]
                table.update(before)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            rank_state.put_generators(generators)

    def _models(self) -> list[torch.nn.Module]:
        """The modules in the DDP wrappers, in an order that all ranks share."""
        modules = (each.module for each in self._state.wrappers if hasattr(each, "module"))
        return sorted(modules, key=lambda e: self._state.parameters.number(next(e.parameters())))

    def _digest(self, values: torch.Tensor) -> int:
        return self._core.digest_of(buffer(flat(values.contiguous())))

    def _encode(self, value: object) -> bytes:
        """Returns nothing, and declines the audit, if the value cannot be sent."""
        tensors = list(tensors_in(value))
        if not all(type(each) is torch.Tensor and each.layout is torch.strided for each in tensors):
            self._decline("a pass has a tensor that is sparse, or of a subclass")
        elif sum(each.nbytes for each in tensors) > _MAX_RECORD_BYTES:
            self._decline(f"the tensors of a pass take more than {_MAX_RECORD_BYTES >> 20} MiB")
        else:
            try:
                return _codec.encode(value)
            except regroup.UsageError:
                self._decline("its arguments are not tensors, numbers and plain containers")
        return b""

    def _decline(self, reason: str) -> None:
        self.is_recording, self._recording = False, None
        if not self._has_told and self._job.rank == 0:
            level = logging.WARNING if self._is_requested else logging.INFO
            logging.getLogger("regroup").log(level, "the model is not audited: %s", reason)
        self._has_told = True


def _joined(digests: dict[int, int], module: torch.nn.Module) -> int:
    own: Iterable[int] = (digests.get(id(each), 0) for each in module.parameters())
    return sum(own) % 2**64

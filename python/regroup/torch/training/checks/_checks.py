"""Raises the alarms of a step, hands its gradients to the core, and holds back a skipped update.

The core decides when a body runs again, and with whose share. See docs/arithmetic.md.
"""

from __future__ import annotations

import array
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import Optimizer

import regroup
from regroup.torch import _codec
from regroup.torch._compat import is_distributed, local, norm_each, plain_values
from regroup.torch._tensors import buffer, flat
from regroup.torch.training.checks._pass_audit import PassAudit
from regroup.torch.training.checks._side_effects import Survey, is_lightning
from regroup.torch.training.state._optimizer_state import parameters_of

if TYPE_CHECKING:
    from regroup.torch.training._training import Training
    from regroup.torch.training.optimizer._shards import Shards

_NOT_FINITE = "a gradient is not finite"


class Checks:
    """The checks of one Training's arithmetic. It belongs to the training thread. Autograd's threads
    call `on_gradient`, while that thread waits in a backward pass."""

    def __init__(self, training: Training) -> None:
        self._training, self._job, self._state = training, training.job, training._state
        self._core = training.job.checks()
        self._spike_factor = training.job.options.spike_factor
        self.audit = PassAudit(training.job, self._core, training._state)
        self.replays = 0
        """How often a body has been called again with no recovery in between."""
        self.is_skipping = False
        """Whether the step that is past its vote is skipped."""
        self._attempt = (-1, 0)  # The generation and the step of the latest call of a body.
        self._is_computing = self._wants_digests = self._scans_every_gradient = False
        self._may_miscompute = False  # A fault is injected. A glitch ends at its first gradient.
        self._losses: list[torch.Tensor] = []
        self._sums: list[torch.Tensor] = []  # Of this rank's gradients, before their reduction.
        self._held_back: list[tuple[torch.Tensor, torch.Tensor]] = []

    def declare(self) -> None:
        devices = {each.device for each in self._state.parameters.all if each.is_cuda}
        platform = (
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
            sorted(map(torch.cuda.get_device_name, devices)) or torch.get_num_threads(),
        )
        # Lightning's pass is the whole `training_step`, which only a call of the body can repeat.
        wrappers, mesh = self._state.wrappers, self._job.mesh
        has_ddp = any(isinstance(each, DDP) and not is_lightning(each.module) for each in wrappers)
        self._core.set_framework(has_ddp and mesh.dp == mesh.world, repr(platform))
        self._watches = [
            self._job.watch_weights(self._state.trained_states(), self._are_weights_finite),
            self._job.watch_program(self._describe_models),
        ]

    def _describe_models(self) -> str:
        models = self._state.of_type(torch.nn.Module)
        bare = (each.module if isinstance(each, DDP) else each for each in models)
        with contextlib.suppress(Exception):  # The script's objects may not bear the inspection.
            return Survey(torch.nn.ModuleList(bare)).describe()
        return ""

    def _are_weights_finite(self) -> bool:
        return _are_finite([e for e in self._state.parameters.all if e.requires_grad])[0]

    # One call of a body.

    def begin_run(self, number: int) -> int:
        """Returns by how many data-parallel replicas this call's share is shifted."""
        core, attempt = self._core, (self._job.generation, number)
        if attempt == self._attempt:
            self.replays += 1
            self._training._reset_frameworks()
        self._attempt, self._is_computing, self.is_skipping = attempt, True, False
        self._wants_digests, self._scans_every_gradient = (
            core.wants_digests,
            core.scans_every_gradient,
        )
        self._may_miscompute = core.miscomputes
        self._losses, self._sums = [], []
        self._state.rank_state.keep_buffers()
        self.audit.begin(core.is_audit_due)
        if shift := core.shift:
            # The share's owner would have drawn its dropout from its own generators.
            own = _codec.encode(self._state.rank_state.get_generators())
            self._state.rank_state.put_generators(_codec.decode(core.exchange(own, shift)))
        return shift

    def end_run(self) -> None:
        self._is_computing, self._losses, self._sums = False, [], []
        self.audit.begin(False)

    def on_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(local(loss.detach()))
        if self._wants_digests and not (self._may_miscompute and self._core.miscomputes):
            # Under FSDP no hook sees a gradient before its reduction, so this is all the digest.
            self._core.inspect(_copy_for_core(self._losses[-1]))

    def on_gradient(self, parameter: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor | None:
        """A hook on each trained parameter. It returns a gradient only to replace that one."""
        if not self._is_computing or gradient is None:
            return None
        if (values := plain_values(gradient)) is None:
            return None
        result = None
        miscomputes = self._may_miscompute and self._core.miscomputes
        if miscomputes and not (gradient.is_sparse or is_distributed(gradient)):
            values = result = values.clone(memory_format=torch.contiguous_format)
            self._core.inspect(buffer(flat(values)))
        elif self._wants_digests:
            self._core.inspect(_copy_for_core(values))
        if values.is_cpu or self._scans_every_gradient:
            # This names the source of a passing fault. On a GPU it is worth a kernel for each
            # gradient only once such a fault has been seen.
            self._sums.append(values.sum(dtype=torch.float32 if values.itemsize < 4 else None))
        return self.audit.on_gradient(parameter, values, result)

    def before_vote(self, *, may_update: bool, communicates: bool) -> None:
        """`communicates` if the model does so inside a pass."""
        if may_update:
            self._check_gradients()
        self.audit.finish(communicates=communicates)
        self._is_computing = False

    @contextlib.contextmanager
    def checking_reduction(self, parts: list[Shards]) -> Iterator[None]:
        """Surrounds the reduction of exact mode's sums. It does nothing if there are no `parts`."""
        core, sums = self._core, [each.all_sums() for each in parts]
        if not (sums and core.wants_digests):
            yield
            return
        balance = sum(core.checksum_of(buffer(values), 0) for values, _ in sums)
        yield
        for values, own in sums:
            owned = values[own.offset : own.offset + own.count]
            balance -= core.checksum_of(buffer(owned), own.offset)
        core.check_reduction(balance % 2**64)

    def after_reduction(
        self, step: regroup.Step, loss: float, norm: float, *, is_scaled: bool, can_replay: bool
    ) -> bool:
        """For a ReplicaOptimizer, whose loss and norm are the same on all ranks. Returns whether
        the step is skipped."""
        is_finite = math.isfinite(norm)
        alarms = is_finite and can_replay and self._core.observe(loss, norm)
        if not is_finite and not is_scaled:
            alarms = can_replay
            (step.alarm if can_replay else step.skip)(_NOT_FINITE)
            self._note_own_values()
        if alarms or self._core.is_auditing:
            self._core.examine()
        return not is_finite or self._core.is_skipping

    def _check_gradients(self) -> None:
        gradients = [each.grad for each in self._state.parameters.all if each.grad is not None]
        are_finite, square = _are_finite(gradients)
        # A GradScaler finds its scale by overflowing, and skips those steps itself.
        has_scaler = any(each.is_enabled() for each in self._state.of_type(torch.amp.GradScaler))
        if not are_finite and not (has_scaler and self._are_weights_finite()):
            self._core.alarm(_NOT_FINITE)
            self._note_own_values()
        if self._spike_factor and not self._state.sharded and not has_scaler:
            totals = array.array("d", [_total(self._losses), len(self._losses), square])
            self._job.world().all_reduce(totals)
            loss, norm = totals[0] / max(totals[1], 1), math.sqrt(totals[2] / self._job.mesh.dp)
            self._core.observe(loss, norm)

    def _note_own_values(self) -> None:
        if not math.isfinite(_total(self._losses) + _total(self._sums)):
            self._core.note_own_non_finite()

    # A skipped step.

    def begin_update(self) -> bool:
        """Runs first in each step's update. Returns whether the step is skipped."""
        self.is_skipping = self._core.is_skipping
        if self.is_skipping:
            # A bad batch also spoils running statistics, and a script may update by itself.
            self._state.rank_state.rewind_buffers()
            for each in self._state.parameters.all:
                if each.grad is not None:
                    local(each.grad).detach().zero_()
        return self.is_skipping

    def hide_gradients(self, optimizer: Optimizer) -> None:
        """In a skipped step, this makes the optimizer's `step` pass over all parameters. A gradient
        of zeros would still move them, by momentum and by weight decay."""
        for each in parameters_of(optimizer) if self.is_skipping else ():
            if each.grad is not None:
                self._held_back.append((each, each.grad))
                each.grad = None

    def show_gradients(self) -> None:
        while self._held_back:
            parameter, gradient = self._held_back.pop()
            parameter.grad = gradient

    def unless_skipped(self, update: Callable[[], None]) -> Callable[[], None]:
        return lambda: None if self.is_skipping else update()


def _copy_for_core(values: torch.Tensor) -> regroup.Buffer:
    return buffer(flat(values.clone(memory_format=torch.contiguous_format)))


def _are_finite(tensors: list[torch.Tensor]) -> tuple[bool, float]:
    """Also gives the sum of all squares."""
    tensors = [each for each in map(plain_values, tensors) if each is not None]
    norms = norm_each(tensors) if tensors else []
    devices = dict.fromkeys(each.device for each in norms)
    vectors = [torch.stack([each for each in norms if each.device == one]) for one in devices]
    square = sum(each * each for vector in vectors for each in vector.tolist())
    # A norm is quicker than a test of each element, but can overflow by itself.
    return math.isfinite(square) or all(each.isfinite().all() for each in tensors), square


def _total(tensors: list[torch.Tensor]) -> float:
    return sum(each.real.sum(dtype=torch.float64).item() for each in tensors)

"""The object that the body of a step is given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

import regroup
from regroup import UsageError
from regroup.torch.backend._session import Stage
from regroup.torch.training._passes import Passes, Share

if TYPE_CHECKING:
    from regroup.torch.training._training import Training

Function = TypeVar("Function", bound=Callable[[], object])


class Step:
    """One attempt at an optimizer step. Use it from the training thread.

    Its body computes up to the commit point: the first `step()` of a protected optimizer, or
    `commit()`, or else the body's end. A fault may make that part run again. The ranks then vote,
    and every survivor runs the rest of the body, the update, exactly once. Only the update may
    change weights and optimizer state, and it may not communicate.
    """

    def __init__(self, training: Training, core: regroup.Step, shift: int) -> None:
        """The share is that of the data-parallel replica which is `shift` places on."""
        self._training, self._core = training, core
        self.number = core.number
        """The number of the step. The first is 1."""
        self.committed = False
        """Whether the body is past its commit point."""
        self.skipped = False
        """After the commit point: whether the step is skipped, so that no optimizer updates."""
        self.replaying = core.replaying
        """Whether this call of the body is only for comparison, and will not get past its commit
        point."""
        core.on_update(self._begin_update)
        self._total = core.global_microbatches
        self._first = training.job.consumed_microbatches
        rank, ranks = training._data_ranks.rank_and_size()
        rank = (rank + shift * ranks // training.job.mesh.dp) % ranks if shift else rank
        each, more = divmod(self._total, ranks)
        begin = self._first + rank * each + min(rank, more)
        self._ids = list(range(begin, begin + each + (rank < more)))
        sizes = training._data_ranks.possible_sizes()
        is_even = all(self._total % each == 0 for each in sizes)
        may_change = not is_even or [*sizes[:2]] != [training._settings.slots]
        # With experts, the script itself makes `passes` passes on every rank.
        has_experts = training.job.mesh.shape.ep > 1
        share = Share(len(self._ids), ranks, self._total, may_change, not (is_even or has_experts))
        self._passes = Passes(share, sums_gradients=bool(training._state.sharded))
        self.microbatches: list[int] = MicrobatchList(self._passes, self._ids)
        """This rank's share of the global batch, as numbers that count through the whole run."""
        self.passes = max(len(self._ids), share.most if has_experts else 0)
        """How many forward passes to make. With ep above 1 all ranks must make equally many, so a
        rank with a shorter share ends with an empty pass."""

    @property
    def global_microbatches(self) -> int:
        """The number of microbatches in this step, over all ranks."""
        self._passes.knows_total = True
        return self._total

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss that makes the average over ranks equal the global
        batch's mean. It is 1 if all ranks have equal shares."""
        self._passes.is_weighted = True
        return self._passes.share.own * self._passes.share.ranks / self._total

    def seed(self, id: int) -> int:
        """A seed that depends on the training's seed and the microbatch alone."""
        return self._core.seed(id)

    def batches(self, loader: Any) -> Sequence[Any]:
        """This rank's share of the step, as one batch for each of `microbatches`.

        `loader` is a DataLoader with a DistributedSampler, an ElasticSampler or an IterableDataset.
        It can also be a function of a rank and a number of ranks, which gives that rank's stream.
        """
        return self._training._data.batches(self, loader, [[id] for id in self._ids])

    def batch(self, loader: Any) -> Any:
        """This rank's whole share as one batch. A shrink makes it larger, unlike `batches`."""
        if not self._ids:
            raise UsageError(
                f"this rank has no share of the step's {self._total} microbatches; "
                "give Training at least one for each data-parallel rank"
            )
        self._passes.is_one_batch = True
        return self._training._data.batches(self, loader, [self._ids])[0]

    def backward(self, loss: torch.Tensor, *, retain_graph: bool = False) -> None:
        """Takes the mean loss of one microbatch, once for each of `microbatches`.

        The gradient is then that of the global batch's mean loss. DDP reduces in the last call.
        """
        if self.committed:
            raise UsageError(
                "step.backward() comes after the commit point. Make every backward pass before the "
                "first optimizer.step(), or let the models take turns, one in each step"
            )
        sharded = self._training._state.sharded
        for optimizer in sharded:
            optimizer._before_backward(self)
        self._training._checks.on_loss(loss)
        factor = self._passes.backward(loss, retain_graph=retain_graph)
        for optimizer in sharded:
            optimizer._after_backward(self, loss, factor)

    def commit(self) -> None:
        """The commit point, for an update that no optimizer makes.

        It returns only if every survivor commits the step. A second call does nothing.
        """
        if self.committed:
            return
        session = self._training._session
        self._training._before_vote(self, in_body=True)
        self.committed, session.stage = True, Stage.update
        try:
            self._core.commit()
        except BaseException:
            self.committed, session.stage = False, Stage.compute
            raise

    def skip(self, reason: str) -> None:
        """Makes every rank skip this step's update. Call it on any rank, before the commit point,
        and go on with the body as usual: the other ranks expect this one's passes."""
        self._core.skip(reason)

    def alarm(self, reason: str) -> None:
        """Says that a result looks wrong. Call it like `skip`. The job calls the body again to find
        out why, and then commits a good result, evicts a device, or skips the step."""
        self._core.alarm(reason)

    def _begin_update(self) -> None:
        self.skipped = self._training._checks.begin_update()

    def on_update(self, update: Function) -> Function:
        """Hands `update` to the step to run once the vote has passed. After that, it runs at
        once."""
        if self.committed:
            update()
        else:
            self._core.on_update(self._training._guards.defer(update))
        return update

    def on_commit(self, committed: Function) -> Function:
        """Adds a function that runs once after the update. It may change nothing protected."""
        self._core.on_commit(committed)
        return committed


class MicrobatchList(list[Any]):
    """A list with an item for each microbatch. It tells `passes` when the script loops over it.

    A copy or a pickle of it is a plain list.
    """

    def __init__(self, passes: Passes, items: list[Any]) -> None:
        super().__init__(items)
        self._passes = passes

    def __iter__(self) -> Iterator[Any]:
        return self._passes.loop(super().__iter__())

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

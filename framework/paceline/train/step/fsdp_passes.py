"""Gives the ranks of a model under FSDP equally many passes, since each pass gathers shards from all."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from paceline.data.iterators import EpochIterator
from paceline.data.loading import Counted
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.sync.coordinator import Op
from paceline.sync.engine import SyncEngine
from paceline.sync.strategies.fsdp import FsdpGradients
from paceline.train.step.accumulation import MeanLoss, Weight, correct


class FsdpPasses:
    """Lets a rank that has run out stand in: it goes through another rank's batch, with weight 0."""

    def __init__(self, sync: SyncEngine) -> None:
        self._sync = sync
        # Whether any of the ranks may have another batch in this epoch.
        self.go_on = False

    @property
    def _gradients(self) -> FsdpGradients:
        assert self._sync.fsdp is not None
        return self._sync.fsdp

    def take(self, batches: EpochIterator) -> Counted | None:
        """Return this rank's next batch, or one that it has borrowed, or None once all have run out."""
        gradients, counted = self._gradients, batches.take()
        check_in = gradients.check_in(Op.NEXT_BATCH, (counted and int(counted[1]), not batches.is_over()))
        self.go_on = False
        if any(status.op != Op.NEXT_BATCH for status in check_in.statuses):
            return None  # Another rank has left its loop.
        examples, go_on = zip(*check_in.values, strict=True)
        if (counted := _own_or_borrowed(gradients.context.group, counted, examples)) is not None:
            self.go_on, gradients.is_standing_in = any(go_on), batches.has_run_out
            gradients.weigh_by([0 if each is None else each or 1 for each in examples])
        return counted

    def backward(self, loss: Tensor, weight: Weight, backward: Callable[[Tensor], None]) -> None:
        """Serve `run.backward`. With no weight, the step's examples count."""
        with self._gradients.own_pass():
            if weight is not None:
                self._gradients.agree_on_pass(float(weight), passes_left=0)
            backward(_with_graph(loss))

    def accumulate(
        self,
        parts: Sequence[tuple[Any, int]],
        forward: Callable[[Any], tuple[Tensor, Weight]],
        backward: Callable[[Tensor], None],
        parameters: list[Tensor],
    ) -> tuple[Tensor, Weight]:
        """Leave the gradient of all ranks' batches on the shards, and return this rank's loss and weight.

        The total weight is known only with the last pass, so the shares are taken of a guess until then.
        """
        mean, number, left, total, guess = MeanLoss(), 0, 1, 0.0, 0.0
        while left:
            part, count = parts[min(number, len(parts) - 1)]
            loss, given = forward(part)
            number += 1
            weight = float(mean.add(loss, given, count)) if number <= len(parts) else 0.0
            with self._gradients.own_pass():
                in_pass, left = self._gradients.agree_on_pass(weight, max(len(parts) - number, 0))
                total, guess = total + in_pass, guess or in_pass * (1 + left)
                backward(_with_graph(loss) if in_pass == guess else _with_graph(loss) * (in_pass / guess))
        for parameter in () if total else parameters:
            parameter.grad = None
        correct(parameters, guess, total)
        return mean.result()


def padded_batches(batches: Iterator[Counted], island: Group) -> Iterator[tuple[Any, int | None]]:
    """Yield this rank's batches, and then others' with None for their examples, until all have run out."""
    while True:
        counted = next(batches, None)
        if (given := _own_or_borrowed(island, counted, island.all_gather(counted and 1))) is None:
            return
        yield counted or (given[0], None)


def _own_or_borrowed(group: Group, counted: Counted | None, examples: Sequence[int | None]) -> Counted | None:
    """Give a batch to each rank whose `examples` are None, if another has one."""
    lender = next((rank for rank, each in enumerate(examples) if each is not None), None)
    if lender is None or None not in examples:
        return counted
    lent = group.all_gather_tensors(counted[0] if counted and group.rank == lender else None)[lender]
    return counted or (lent, 0)


def _with_graph(loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise PacelineError(
            "Under FSDP every rank must run backward, since the others need its shards. Even with weight 0, "
            "return a loss that comes from the model."
        )
    return loss

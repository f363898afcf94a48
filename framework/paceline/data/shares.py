"""Cuts each step's examples among the ranks by their shares, for `sync.balance`."""

from collections.abc import Sequence
from typing import Any

from paceline.data.sampler import DistributedBatchSampler

# From this step of an epoch on, the shares. With None, each rank keeps the batch that the sampler gives it.
Change = tuple[int, Sequence[float] | None]


def cut(examples: int, shares: Sequence[float], least: int) -> list[int]:
    """Return whole numbers near the shares that add up to `examples`, and are each at least `least`."""
    exact = [examples * share / sum(shares) for share in shares]
    sizes = [max(int(each), least) for each in exact]
    while (missing := examples - sum(sizes)) != 0:
        step = 1 if missing > 0 else -1
        free = [rank for rank, size in enumerate(sizes) if size + step >= least]
        sizes[max(free, key=lambda rank: step * (exact[rank] - sizes[rank]))] += step
    return sizes


class Shares:
    """Gives each rank its share of the examples that all ranks would have had in a step with equal batches.

    A loader's workers take batches ahead of the loop. So a change holds from a step that no rank has drawn.
    """

    def __init__(self, first: Sequence[float]) -> None:
        self.latest = list(first)
        self.changes: list[Change] = []
        # The steps of this epoch whose batches have been drawn, and those that have ended.
        self._drawn = self._ended = 0
        # The steps since an optimizer last stepped, and how many its gradients then came from.
        self._accumulated = self._accumulation = 0
        # A whole step's examples, and the fewest that a rank may get.
        self.examples, self.least = 0, 1

    def begin_epoch(self, sampler: DistributedBatchSampler, taken: int, changes: Sequence[Change]) -> None:
        """Begin after `taken` steps. A resumed epoch has `changes` of its own."""
        assert sampler.size is not None
        self._drawn, self._ended, self.examples = taken, taken, sampler.size * len(self.latest)
        self.least = min(1 + sampler.needs_pairs, sampler.size)
        self.changes = [*changes] or [(0, self.latest)]

    def sizes(self) -> list[int]:
        """Return each rank's examples in a whole step, under the latest shares."""
        return cut(self.examples, self.latest, self.least)

    def end_step(self, has_trained: bool) -> None:
        self._ended, self._accumulated = self._ended + 1, self._accumulated + 1
        if has_trained:
            self._accumulation, self._accumulated = self._accumulated, 0

    def first_free_step(self) -> int | None:
        """Return the first step not yet drawn that begins an accumulation of gradients, if that is known."""
        if not self._accumulation:
            return None
        return self._drawn + (self._ended - self._accumulated - self._drawn) % self._accumulation

    def change(self, step: int, shares: Sequence[float]) -> None:
        self.latest = list(shares)
        self.changes = [*self.changes, (step, self.latest)]

    def batch(self, batches: Sequence[Any], number: int) -> Any:
        """Return the examples that take the place of the sampler's batch of that number."""
        step, rank = divmod(number, ranks := len(self.latest))
        self._drawn = step + 1
        shares = next(shares for first, shares in reversed(self.changes) if first <= step)
        numbers = range(step * ranks, min((step + 1) * ranks, len(batches)))
        examples = [index for each in numbers for index in batches[each]]
        if shares is None or len(numbers) < ranks or len(examples) < self.least * ranks:
            return batches[number]
        sizes = cut(len(examples), shares, self.least)
        return examples[sum(sizes[:rank]) : sum(sizes[: rank + 1])]

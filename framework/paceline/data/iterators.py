"""Iterators over one epoch's batches on this rank, which can say how far they have come."""

import copy
import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paceline.data.inspection import generators_of
from paceline.data.loading import Counted
from paceline.data.randomness import random_state, set_random_state
from paceline.data.sampler import DistributedBatchSampler
from paceline.state import State

_MOST_DRAWS = 8


class EpochIterator(ABC):
    """Gives this rank's batches of one epoch, each with its number of examples."""

    batches: Iterator[Counted]

    def __init__(self, source: Any, shape: State) -> None:
        """`shape` is what must not change about the source while an epoch is under way."""
        self.source, self._shape = source, shape
        # The batches given so far, with those before a resume.
        self.taken = 0
        self.has_run_out = False
        # Whether Paceline has split the script's stream between the ranks.
        self.is_split = False

    def take(self) -> Counted | None:
        item = None if self.has_run_out else next(self.batches, None)
        self.has_run_out = item is None
        self.taken += item is not None
        return item

    def close(self) -> None:
        """Let a loader's workers go. The state can still be read."""
        self.batches = iter(())

    @abstractmethod
    def is_over(self) -> bool:
        """Say whether it is known to have no batch left."""

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        """Return the place in the epoch. With `repeats_last`, a resume gives the latest batch again."""
        return {"taken": self.taken - repeats_last, "shape": self._shape, "generators": self._generators()}

    def _generators(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in generators_of(self.source)]


class ShardedIterator(EpochIterator):
    """Gives batches that Paceline has chosen. They are known by number, so a resume loads none twice."""

    def __init__(
        self, source: Any, shape: State, sampler: DistributedBatchSampler, stores_order: bool
    ) -> None:
        super().__init__(source, shape)
        self._sampler, self._stores_order = sampler, stores_order
        self._numbers, self._count = array("q"), -1

    def start(
        self,
        numbers: Iterable[int],
        skipped: int,
        load: Callable[[Iterator[tuple[int, Any]]], Iterator[Counted]],
    ) -> None:
        """Start on the batches of those `numbers`, after `skipped`. `load` gets each with its number."""
        self._count = len(numbers) if isinstance(numbers, range) else -1
        numbers = iter(numbers)
        self._numbers.extend(itertools.islice(numbers, skipped))
        self.taken = skipped

        def noted() -> Iterator[tuple[int, Any]]:
            for number in numbers:
                self._numbers.append(number)
                yield number, self._sampler.batches[number]

        self.batches = load(noted())

    def is_over(self) -> bool:
        return self.has_run_out or self.taken == self._count

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        return super().state_dict(repeats_last) | {
            "kind": "dealt",
            # Workers are given batches ahead of the loop.
            "numbers": np.array(self._numbers[: self.taken], np.int64),
            "deal": self._sampler.state_dict(self._stores_order),
        }


class StreamIterator(EpochIterator):
    """Gives batches that the source makes itself. It resumes by its `state_dict`, or by being read again."""

    def __init__(
        self, source: Any, shape: State, device: torch.device, holder: Any, count: int | None, is_warm: bool
    ) -> None:
        """`holder` has the `state_dict`, and `is_warm` says that workers persist from an earlier epoch."""
        super().__init__(source, shape)
        self._device, self._holder, self._count = device, holder, count
        self._origin = self._now()
        # torch's generator before the latest batches that drew from it. An endless stream reshuffles in
        # mid-epoch, and reading it again would draw without the model's own draws in between.
        self._draws: dict[int, torch.Tensor] = {}
        self._earlier_draws: Mapping[int, torch.Tensor] = {}
        # On another number of ranks, a sampler is drawn again from this.
        self._first_draw = {key: self._origin[key] for key in ("random", "generators")} | {"is_warm": is_warm}

    def take(self) -> Counted | None:
        # One that did not shuffle at its start is not watched, which would cost time in every step.
        if (self.taken and not self._draws) or isinstance(self.source, torch.utils.data.DataLoader):
            return super().take()
        if (number := self.taken) in self._earlier_draws:
            torch.set_rng_state(self._earlier_draws[number])
        before, item = torch.get_rng_state(), super().take()
        if not torch.equal(before, torch.get_rng_state()):
            self._draws = dict([*self._draws.items(), (number, before)][-_MOST_DRAWS:])
        return item

    def load_state_dict(self, saved: State) -> None:
        """Go back to the point from which the source has to be read again, before it is opened."""
        self._origin, self._first_draw = dict(saved["origin"]), saved["first_draw"]
        self.taken, self.has_run_out = self._origin["taken"], saved["has_run_out"]
        self._earlier_draws = saved.get("draws", {})
        set_random_state(self._origin["random"], self._device)
        set_generators(self.source, self._origin["generators"])
        if self._holder is not None and self._origin["source"] is not None:
            self._holder.load_state_dict(copy.deepcopy(self._origin["source"]))

    def skip_to(self, taken: int, alive: Callable[[], None]) -> None:
        while self.taken < taken and self.take() is not None:
            alive()

    def is_over(self) -> bool:
        # A stream's length may be an estimate, which at worst puts a checkpoint off by one step.
        return self.has_run_out or self.taken == self._count

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        is_current = self.has_run_out or (self._holder is not None and not repeats_last and self.taken > 0)
        return super().state_dict(repeats_last) | {
            "kind": "stream",
            "has_run_out": self.has_run_out,
            "origin": self._now() if is_current else self._origin,
            "first_draw": self._first_draw,
            "draws": self._draws,
            "is_split": self.is_split,
        }

    def _now(self) -> dict[str, Any]:
        has_state = self._holder is not None and self.taken > 0
        return {
            "taken": self.taken,
            "random": random_state(self._device),
            "generators": self._generators(),
            "source": self._holder.state_dict() if has_state else _state_before_reading(self._holder),
        }


def set_generators(source: Any, states: Iterable[torch.Tensor]) -> None:
    for generator, state in zip(generators_of(source), states, strict=False):
        generator.set_state(state)


def _state_before_reading(holder: Any) -> Any:
    """Return a stream's first state. Asking a loader would start it, and draw from the generators."""
    if holder is None or isinstance(holder, torch.utils.data.DataLoader):
        return None
    try:
        return copy.deepcopy(holder.state_dict())
    except (AttributeError, KeyError, TypeError):
        return None  # Its `__iter__` makes what its state is read from.

"""One pass's batches on this rank, and how far it has come in them."""

import copy
import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paceline.data.dealing import Deal
from paceline.data.loaders import Counted, generators_of
from paceline.data.randomness import random_state, set_random_state

State = Mapping[str, Any]

_MOST_DRAWS = 8


class Feed(ABC):
    batches: Iterator[Counted]

    def __init__(self, source: Any, shape: State) -> None:
        """`shape` is what must not change about the source while a pass is under way."""
        self.source, self._shape = source, shape
        # The batches given so far, with those before a resume.
        self.taken = 0
        self.has_run_out = False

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
        """Whether it is known to have no batch left."""

    def state(self, repeats_last: bool) -> dict[str, Any]:
        """With `repeats_last`, a resumed feed gives the latest batch again."""
        return {"taken": self.taken - repeats_last, "shape": self._shape, "generators": self._generators()}

    def _generators(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in generators_of(self.source)]


class DealtFeed(Feed):
    """Batches that Paceline has dealt. They are known by number, so a resume loads none of the finished."""

    def __init__(self, source: Any, shape: State, deal: Deal, stores_order: bool) -> None:
        super().__init__(source, shape)
        self._deal, self._stores_order = deal, stores_order
        self._numbers, self._count = array("q"), -1

    def start(
        self,
        numbers: Iterable[int],
        skipped: int,
        load: Callable[[Iterator[tuple[int, Any]]], Iterator[Counted]],
    ) -> None:
        """`numbers` are those of this rank's batches. `load` gets each with its number."""
        self._count = len(numbers) if isinstance(numbers, range) else -1
        numbers = iter(numbers)
        self._numbers.extend(itertools.islice(numbers, skipped))
        self.taken = skipped

        def noted() -> Iterator[tuple[int, Any]]:
            for number in numbers:
                self._numbers.append(number)
                yield number, self._deal.batches[number]

        self.batches = load(noted())

    def is_over(self) -> bool:
        return self.has_run_out or self.taken == self._count

    def state(self, repeats_last: bool) -> dict[str, Any]:
        return super().state(repeats_last) | {
            "kind": "dealt",
            # Workers are given batches ahead of the loop.
            "numbers": np.array(self._numbers[: self.taken], np.int64),
            "deal": self._deal.state(self._stores_order),
        }


class StreamFeed(Feed):
    """Batches that the source makes itself. It resumes through a `state_dict`, or by being read again."""

    def __init__(
        self, source: Any, shape: State, device: torch.device, holder: Any, count: int | None, is_warm: bool
    ) -> None:
        """`holder` has the `state_dict`, and `is_warm` says that workers persist from an earlier pass."""
        super().__init__(source, shape)
        self._device, self._holder, self._count = device, holder, count
        self._origin = self._now()
        # torch's generator before the latest batches that drew from it. An endless stream reshuffles in
        # mid-pass, and reading it again would draw without the model's own draws in between.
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

    def go_back_to(self, saved: State) -> None:
        """Before the source is opened: to the point from which it has to be read again."""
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

    def state(self, repeats_last: bool) -> dict[str, Any]:
        is_current = self.has_run_out or (self._holder is not None and not repeats_last and self.taken > 0)
        return super().state(repeats_last) | {
            "kind": "stream",
            "has_run_out": self.has_run_out,
            "origin": self._now() if is_current else self._origin,
            "first_draw": self._first_draw,
            "draws": self._draws,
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
    """Asking a loader for its state would start its iterator, and draw from the generators."""
    if holder is None or isinstance(holder, torch.utils.data.DataLoader):
        return None
    try:
        return copy.deepcopy(holder.state_dict())
    except (AttributeError, KeyError, TypeError):
        return None  # Its `__iter__` makes what its state is read from.

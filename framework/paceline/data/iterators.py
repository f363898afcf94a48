"""Iterates over one epoch's batches on this rank, and saves how far that has come."""

import copy
import itertools
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from paceline.data.continuity import RANDOM_AHEAD, RANDOM_WORKERS, BatchMarks, draws_at_random, rows_of
from paceline.data.inspection import generators_of, is_hugging_face
from paceline.data.loading import Counted
from paceline.data.randomness import random_state, set_random_state
from paceline.data.sampler import DistributedBatchSampler, Shares
from paceline.data.wrappers import forget_loaded_place, lasting_holder, loses_examples
from paceline.distributed.worker import Worker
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

    def why_inexact(self) -> str | None:
        """Return why a resume would not go on exactly from here, if that is known."""
        return None

    @abstractmethod
    def is_over(self) -> bool:
        """Say whether it is known to have no batch left."""

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        """Return the place in the epoch. With `repeats_last`, a resume gives the latest batch again."""
        return {
            "taken": self.taken - repeats_last,
            "is_over": self.is_over() and not repeats_last,
            "shape": self._shape,
            "rows": rows_of(self.source),
            "generators": self._generators(),
        }

    def _generators(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in generators_of(self.source)]


class ShardedIterator(EpochIterator):
    """Gives batches that Paceline has chosen. They are known by number, so a resume loads none twice."""

    def __init__(
        self,
        source: Any,
        shape: State,
        sampler: DistributedBatchSampler,
        stores_order: bool,
        shares: Shares | None,
    ) -> None:
        super().__init__(source, shape)
        self._sampler, self._stores_order, self._shares = sampler, stores_order, shares
        # The numbers that a queue has given. Those that are taken in turn follow from the rank.
        self._numbers, self._count = array("q"), -1

    def start(
        self,
        numbers: Iterable[int],
        skipped: int,
        load: Callable[[Iterator[tuple[int, Any]]], Iterator[Counted]],
    ) -> None:
        """Start on the batches of those `numbers`, after `skipped`. `load` gets each with its number."""
        self.taken = skipped
        if isinstance(numbers, range):
            self._count, numbers = len(numbers), numbers[skipped:]

        def noted() -> Iterator[tuple[int, Any]]:
            for number in numbers:
                if self._count < 0:
                    self._numbers.append(number)
                batches = self._sampler.batches
                yield number, self._shares.batch(batches, number) if self._shares else batches[number]

        self.batches = load(noted())

    def is_over(self) -> bool:
        return self.has_run_out or self.taken == self._count

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        return super().state_dict(repeats_last) | {
            "kind": "dealt",
            # Workers are given batches ahead of the loop.
            "numbers": np.array(self._numbers[: self.taken], np.int64) if self._count < 0 else None,
            "deal": self._sampler.state_dict(self._stores_order),
            "shares": self._shares and self._shares.changes,
        }


class StreamIterator(EpochIterator):
    """Gives batches that the source makes itself. It resumes by its `state_dict`, or by being read again."""

    def __init__(
        self, source: Any, shape: State, worker: Worker, holder: Any, count: int | None, is_warm: bool
    ) -> None:
        """`holder` has the `state_dict`, and `is_warm` says that workers persist from an earlier epoch."""
        super().__init__(source, shape)
        self._device, self._holder, self._count = worker.device, holder, count
        self._marks = BatchMarks(worker.findings)
        self._origin = self._now()
        # torch's generator before the latest batches that drew from it. An endless stream reshuffles in
        # mid-epoch, and reading it again would draw without the model's own draws in between.
        self._draws: dict[int, torch.Tensor] = {}
        self._earlier_draws: Mapping[int, torch.Tensor] = {}
        # On another number of ranks, a sampler is drawn again from this.
        self._first_draw = {key: self._origin[key] for key in ("random", "generators")} | {"is_warm": is_warm}

    def open(self, read: Callable[[], Iterator[Counted]]) -> None:
        """Start on the batches that `read` gives."""
        self.batches = read()
        if self._holder is not None:
            self.batches = itertools.chain.from_iterable(self._after_loading(self.batches, read))

    def take(self) -> Counted | None:
        return self._marks.take(self.taken, self._take)

    def _after_loading(
        self, batches: Iterator[Counted], read: Callable[[], Iterator[Counted]]
    ) -> Iterator[Iterator[Counted]]:
        """Yield the first batch and then the others, from a source that may have been given a state.

        A state from the end of the last epoch may lead to no batch. The source is then read anew.
        """
        first = deque(itertools.islice(batches, 1))
        forget_loaded_place(self.source)
        if first or self.taken:
            yield (first.pop() for _ in range(len(first)))
            yield batches
        else:
            set_random_state(self._origin["random"], self._device)
            set_generators(self.source, self._origin["generators"])
            yield read()

    def _take(self) -> Counted | None:
        # One that did not shuffle at its start is not watched, which would cost time in every step.
        if (self.taken and not self._draws) or isinstance(self.source, DataLoader):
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
        holder = self._holder if self.taken else lasting_holder(self._holder)
        if holder is not None and self._origin["source"] is not None:
            holder.load_state_dict(copy.deepcopy(self._origin["source"]))
        elif not self.has_run_out:
            # Format 1 has the state of a shuffled stream, though that would lose the buffer's examples.
            self.taken = 0
        self._marks.load_state_dict(saved.get("marks", {}), self.taken)

    def why_inexact(self) -> str | None:
        source, drew = self.source, self._marks.drew
        if isinstance(source, DataLoader) and source.num_workers:
            is_lost = self._holder is not None or source.persistent_workers
            return RANDOM_WORKERS if is_lost and self._draws_in_workers else None
        stream = source.dataset if isinstance(source, DataLoader) else source
        is_ahead = drew.get(0) and (loses_examples(source) or drew.get(1) is False)
        return RANDOM_AHEAD if is_ahead and is_hugging_face(stream, "IterableDataset") else None

    @cached_property
    def _draws_in_workers(self) -> bool:
        return draws_at_random(self.source.dataset)

    def skip_to(self, taken: int, alive: Callable[[], None]) -> None:
        while self.taken < taken and self.take() is not None:
            alive()

    def is_over(self) -> bool:
        # A stream's length may be an estimate, which at worst puts a checkpoint off by one step.
        return self.has_run_out or self.taken == self._count

    def state_dict(self, repeats_last: bool = False) -> dict[str, Any]:
        # After a resume, a worker's state is its first again until it has given a batch.
        least = self._origin["taken"] + max(
            getattr(self.source, "num_workers", 1) * bool(self._origin["taken"]), 1
        )
        is_current = self.has_run_out or (
            self._holder is not None and not repeats_last and self.taken >= least
        )
        return super().state_dict(repeats_last) | {
            "kind": "stream",
            "has_run_out": self.has_run_out,
            "origin": self._now() if is_current else self._origin,
            "first_draw": self._first_draw,
            "draws": self._draws,
            "marks": self._marks.state_dict(),
            "is_split": self.is_split,
        }

    def _now(self) -> dict[str, Any]:
        has_state = self._holder is not None and self.taken > 0
        return {
            "taken": self.taken,
            "random": random_state(self._device),
            "generators": self._generators(),
            "source": self._holder.state_dict()
            if has_state
            else _state_before_reading(lasting_holder(self._holder)),
        }


def set_generators(source: Any, states: Iterable[torch.Tensor]) -> None:
    for generator, state in zip(generators_of(source), states, strict=False):
        generator.set_state(state)


def _state_before_reading(holder: Any) -> Any:
    """Return a stream's first state. Asking a loader would start it, and draw from the generators."""
    if holder is None or isinstance(holder, DataLoader):
        return None
    try:
        return copy.deepcopy(holder.state_dict())
    except (AttributeError, KeyError, TypeError):
        return None  # Its `__iter__` makes what its state is read from.

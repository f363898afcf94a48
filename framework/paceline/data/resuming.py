"""Resumes data: the rest of an interrupted epoch, and the state and attributes that sources keep."""

import contextlib
import copy
import logging
import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, Subset
from xxhash import xxh3_64_intdigest

from paceline.checkpoint.torch_state import access_to
from paceline.data.comparison import AllGather
from paceline.data.inspection import (
    ordering_sampler,
    plain_batching,
    reference,
    samplers_of,
    sharding_sampler,
)
from paceline.data.iterators import set_generators
from paceline.data.randomness import GENERATORS, set_random_state
from paceline.data.sampler import Change, DistributedBatchSampler, Finished, SamplerOrder, Shares, draw_order
from paceline.data.wrappers import starts_afresh
from paceline.distributed.topology import DataShard
from paceline.errors import ConfigError
from paceline.heap import live_objects, live_types
from paceline.state import State

log = logging.getLogger(__name__)

_MOST_EPOCHS = 8

STOCK_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


@dataclass
class RemainingBatches:
    """Works out this rank's batches in the epoch that was interrupted, on the same ranks or on others.

    `of(rank)` is the saved `EpochIterator.state_dict` of one of `ranks` ranks. With `reshards`, what is left
    is sharded anew.
    """

    of: Callable[[int], State]
    ranks: int
    reshards: bool
    shard: DataShard

    @property
    def own(self) -> State:
        return self.of(self.shard.shard if self.shard.shard < self.ranks else 0)

    @property
    def has_same_source(self) -> bool:
        """Whether `own` describes this rank's source, which a stream on another number of ranks is not."""
        return bool(self.ranks == self.shard.shards or self.own["kind"] == "dealt")

    def require_same(self, shape: State) -> None:
        for what, now in shape.items():
            if None not in (now, then := self.own["shape"].get(what)) and then != now:
                raise _conflict(f"the source's {what} is {then} there, but {now} here")

    def sampler_for(
        self, source: Any, fresh: DistributedBatchSampler | None, shards: int, all_gather: AllGather
    ) -> tuple[DistributedBatchSampler | None, int]:
        """Return the sampler, unless the source makes its own batches, and this rank's finished count."""
        if self.of(0)["kind"] == "dealt":
            return self._sharded_again(source, fresh, shards)
        if self.ranks == self.shard.shards:
            return None, self.own["taken"]
        taken = [self.of(rank)["taken"] for rank in range(self.ranks)]
        if isinstance(source, DataLoader) and type(sharding_sampler(source)) is DistributedSampler:
            if (batching := plain_batching(source)) is not None:
                left = _not_yet_sampled(
                    sharding_sampler(source), [each * batching.batch_size for each in taken]
                )
                return DistributedBatchSampler(left, batching.batch_size, 1, batching.drop_last).without(
                    Finished(0, []), shards
                ), 0
        elif self.ranks == 1 and fresh is not None:
            # The loader cut its own batches, and so did not even out the last.
            as_run = replace(self._drawn_again(source, fresh, all_gather), needs_pairs=False)
            return replace(as_run.without(Finished(taken[0], []), shards), needs_pairs=fresh.needs_pairs), 0
        if self.shard.shard == 0 and any(taken):
            log.warning(
                "The ranks' streams cannot be sharded anew, so they share out the %d batches that were "
                "finished, and skip those. That is exact only if each takes every nth batch of one stream.",
                sum(taken),
            )
        return None, len(range(self.shard.shard, sum(taken), self.shard.shards))

    def changes_of(self, shares: Shares) -> list[Change]:
        """Return the shares for the rest of the epoch: the saved ones, if they were to come to the latest."""
        if self.reshards:
            return []
        if (saved := self.own.get("shares")) and saved[-1][1] == shares.latest:
            return list(saved)
        # With equal batches, a preempted rank may have been saved some steps behind the others.
        return [(0, None), (max(self.of(rank)["taken"] for rank in range(self.ranks)), shares.latest)]

    def _sharded_again(
        self, source: Any, fresh: DistributedBatchSampler | None, shards: int
    ) -> tuple[DistributedBatchSampler, int]:
        saved, derived, recipe = self.of(0)["deal"], None, None
        if saved.get("recipe"):
            sampler = ordering_sampler(source) if isinstance(source, DataLoader) else None
            if (recipe := SamplerOrder.from_state_dict(sampler, saved["recipe"])) is None:
                raise _conflict("the source is not the DataLoader that was saved, or has another sampler")
            derived, _ = recipe.draw()
        elif saved["order"] is None:
            if fresh is None or isinstance(source, DataLoader):
                raise _conflict(f"the source is a data set there, but a {type(source).__name__} here")
            derived = fresh.order
        sampler = DistributedBatchSampler.from_state_dict(saved, derived, recipe)
        if not self.reshards:
            return sampler, self.own["taken"]
        return sampler.without(Finished.of([*map(self._finished_by, range(self.ranks))]), shards), 0

    def _finished_by(self, rank: int) -> Any:
        numbers, taken = self.of(rank)["numbers"], self.of(rank)["taken"]
        return range(rank, rank + taken * self.ranks, self.ranks) if numbers is None else numbers[:taken]

    def _drawn_again(
        self, loader: DataLoader[Any], fresh: DistributedBatchSampler, all_gather: AllGather
    ) -> DistributedBatchSampler:
        """Draw the order again that a lone rank's own loader drew, from the generators at that time."""
        first = self.of(0)["first_draw"]
        set_random_state(first["random"], torch.device("cpu"))
        set_generators(loader, first["generators"])
        if not first["is_warm"]:
            # A loader first draws its workers' seed, unless they persist.
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
        order, recipe = draw_order(ordering_sampler(loader), self.shard.shard == 0, all_gather)
        return replace(fresh, order=order, recipe=recipe, shards=1)


def _conflict(difference: str) -> ConfigError:
    return ConfigError(
        f"The script conflicts with its checkpoint: {difference}. Finish the epoch on the same data, or "
        "choose a new run_dir."
    )


def _not_yet_sampled(sampler: DistributedSampler[Any], examples_by_rank: Sequence[int]) -> Any:
    whole = DistributedSampler[Any](sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(sampler.epoch)
    order, ranks = np.array(list(whole)), len(examples_by_rank)
    spots = np.arange(len(order))
    return order[spots // ranks >= np.array(examples_by_rank)[spots % ranks]]


class SourceStates:
    """Tracks what sources keep from one epoch to the next: generators, a `state_dict`, persistent workers.

    A resumed run gives each epoch that it skips the state in which that epoch's source was saved.
    """

    def __init__(self) -> None:
        self._parts: dict[int, list[Callable[[], Any]]] = {}

    def last_epochs(self) -> list[int]:
        """Return the numbers of the finished epochs whose sources are still alive."""
        return [number for number, parts in self._parts.items() if any(part() is not None for part in parts)]

    def begin_epoch(self, parts: Sequence[Any]) -> None:
        """Forget these parts, since the epoch that is running saves its own source."""
        ids = set(map(id, parts))
        self._parts = {
            number: earlier
            for number, earlier in list(self._parts.items())[-_MOST_EPOCHS:]
            if any(part() is not None and id(part()) not in ids for part in earlier)
        }

    def end_epoch(self, number: int, parts: Sequence[Any]) -> None:
        if parts:
            self._parts[number] = list(map(reference, parts))

    def state_dict(self) -> dict[int, list[Any]]:
        return {number: [_state_of(part()) for part in self._parts[number]] for number in self.last_epochs()}


def load_states(parts: Sequence[Any], states: Sequence[Any]) -> None:
    for part, state in zip(parts, states, strict=False):
        if isinstance(part, torch.Generator) and isinstance(state, torch.Tensor):
            part.set_state(state)
        elif hasattr(part, "load_state_dict") and state is not None and not starts_afresh(part):
            part.load_state_dict(copy.deepcopy(state))


def _state_of(part: Any) -> Any:
    if isinstance(part, torch.Generator):
        return part.get_state()
    return part.state_dict() if hasattr(part, "load_state_dict") and not starts_afresh(part) else None


@dataclass(eq=False)
class _Part:
    """A sampler, a data set or a collator, with digests of its attributes as they first were."""

    owner: weakref.ref[Any]
    is_sampler: bool
    first: dict[str, int]

    def read(self) -> dict[str, bytes]:
        """Return the pickles of its generators and, for a sampler, of its numbers and indices."""
        owner, found = self.owner(), {}
        # A sampler that takes the epoch derives the rest from that.
        has_numbers = self.is_sampler and not hasattr(owner, "set_epoch")
        for name, value in getattr(owner, "__dict__", {}).items():
            if isinstance(value, GENERATORS) and (access := access_to(value)):
                with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
                    found[name] = pickle.dumps(_as_array(access[0]()))
            elif has_numbers and _are_numbers(value):
                found[name] = pickle.dumps(_as_array(value))
        return found

    def changed(self) -> dict[str, bytes]:
        return {
            name: each
            for name, each in self.read().items()
            if xxh3_64_intdigest(each) != self.first.get(name)
        }

    def load(self, state: State) -> None:
        attributes = getattr(self.owner(), "__dict__", {})
        for name, saved in state.items():
            present = attributes.get(name)
            if isinstance(present, torch.Generator | torch.Tensor) and isinstance(saved, np.ndarray):
                saved = torch.from_numpy(saved.copy())
            if isinstance(present, GENERATORS) and (access := access_to(present)):
                access[1](saved)
            else:
                attributes[name] = copy.deepcopy(saved)


class SourceAttributes:
    """Follows the generators of a source's parts, and a sampler's counters and indices.

    A checkpoint has those that have changed, as they are and as they were when the epoch began.
    """

    def __init__(self) -> None:
        self._parts: dict[int, _Part] = {}
        self._current: list[_Part] = []
        self._at_start: list[dict[str, bytes]] = []
        # What a checkpoint has of other sources' parts, and the objects that may be those.
        self._waiting: list[tuple[str, State]] = []
        self._candidates: list[weakref.ref[Any]] = []

    def begin_epoch(self, source: Any, collate: Any, saved: list[State]) -> None:
        """Begin an epoch, before its order is drawn. `saved` is `at_start` of the one that it resumes."""
        self._parts = {key: part for key, part in self._parts.items() if part.owner() is not None}
        self._current = [self._part_for(*pair) for pair in _owners_in(source, collate)]
        for part, state in zip(self._current, saved, strict=False):
            part.load(state)
        self._at_start = [part.changed() for part in self._current]

    def end_epoch(self) -> None:
        self._current, self._at_start = [], []

    def at_start(self) -> list[dict[str, Any]]:
        return list(map(_unpickled, self._at_start))

    def state_dict(self) -> dict[str, Any]:
        others = [part for part in self._parts.values() if part.owner() is not None]
        others = [part for part in others if part not in self._current]
        named = [(type(part.owner()).__qualname__, _unpickled(part.changed())) for part in others]
        return {
            "current": [_unpickled(part.changed()) for part in self._current],
            "others": [pair for pair in named + self._waiting if pair[1]],
        }

    def load_state_dict(self, state: State | None) -> None:
        """Restore them at the saved place. A part that the script makes later starts afresh."""
        if state is None:
            return
        for part, saved in zip(self._current, state["current"], strict=False):
            # A sampler that is under way has come here by itself.
            part.load({} if part.is_sampler else saved)
        self._parts = {id(part.owner()): part for part in self._current}
        if waiting := list(state["others"]):
            kinds = (
                kind for kind in live_types() if kind.__qualname__ in dict(waiting) and kind.__weakrefoffset__
            )
            self._waiting, self._candidates = waiting, list(map(weakref.ref, live_objects(*kinds)))

    def _part_for(self, owner: Any, is_sampler: bool) -> _Part:
        if (part := self._parts.get(id(owner))) is None:
            part = self._parts[id(owner)] = _Part(weakref.ref(owner), is_sampler, {})
            part.first = {name: xxh3_64_intdigest(each) for name, each in part.read().items()}
            waiting = next((pair for pair in self._waiting if pair[0] == type(owner).__qualname__), None)
            if waiting and any(each() is owner for each in self._candidates):
                self._waiting = [pair for pair in self._waiting if pair is not waiting]
                part.load(waiting[1])
        return part


def _owners_in(source: Any, collate: Any) -> list[tuple[Any, bool]]:
    """Return the parts of a source that may keep such state, each with whether it is a sampler."""
    samplers, data = [], source
    if isinstance(source, DataLoader):
        samplers, data, collate = samplers_of(source), source.dataset, source.collate_fn
    while isinstance(data, Subset):
        data = data.dataset
    found = [(each, True) for each in samplers if type(each) not in STOCK_SAMPLERS]
    found += [(each, False) for each in (data, collate, getattr(data, "transform", None))]
    return [pair for pair in found if hasattr(pair[0], "__dict__") and type(pair[0]).__weakrefoffset__]


def _are_numbers(value: Any) -> bool:
    """Say whether it is a number, or holds only those, to judge by its first item."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.ndim <= 1 and value.dtype in (torch.int64, torch.float64, torch.float32)
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuf"
    if type(value) in (list, dict):
        first = next(iter(value.values() if isinstance(value, dict) else value), 0)
        return not isinstance(first, torch.Tensor) and _are_numbers(first)
    return isinstance(value, int | float | np.integer)


def _as_array(value: Any) -> Any:
    """Return a tensor as an array, whose pickle depends only on its values."""
    return value.detach().clone().numpy() if isinstance(value, torch.Tensor) else value


def _unpickled(pickles: dict[str, bytes]) -> dict[str, Any]:
    """Return the values. The pickles were made in this process, and no checkpoint holds one."""
    return {name: pickle.loads(each) for name, each in pickles.items()}

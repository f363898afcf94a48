"""Resumes data: the rest of an interrupted epoch, and what sources keep between epochs."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from paceline.data.comparison import AllGather
from paceline.data.inspection import ordering_sampler, plain_batching, reference, sharding_sampler
from paceline.data.iterators import set_generators
from paceline.data.order import SamplerOrder, draw_order
from paceline.data.randomness import set_random_state
from paceline.data.sampler import DistributedBatchSampler, Finished
from paceline.data.shares import Change, Shares
from paceline.data.wrappers import starts_afresh
from paceline.distributed.topology import DataShard
from paceline.errors import ConfigError
from paceline.state import State

log = logging.getLogger(__name__)


_MOST_EPOCHS = 8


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

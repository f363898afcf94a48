"""What is left of the pass in which a checkpoint was taken, on the same ranks or on others."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from paceline.data.dealing import Deal
from paceline.data.feeds import State, set_generators
from paceline.data.loaders import draw_as_iterating, index_sampler, plain_batching, sharding_sampler
from paceline.data.randomness import set_random_state
from paceline.distributed.world import World
from paceline.errors import ConfigError

log = logging.getLogger(__name__)


@dataclass
class Leftovers:
    """`of(rank)` is the saved `Feed.state` of one of `ranks` ranks. `regroups` deals batches anew."""

    of: Callable[[int], State]
    ranks: int
    regroups: bool
    world: World

    @property
    def own(self) -> State:
        return self.of(self.world.rank if self.world.rank < self.ranks else 0)

    def require_same(self, shape: State) -> None:
        for what, now in shape.items():
            if None not in (now, then := self.of(0)["shape"].get(what)) and then != now:
                raise ConfigError(
                    f"The script conflicts with its checkpoint: the source's {what} is {then} there, but "
                    f"{now} here. Finish the epoch on the same data, or choose a new run_dir."
                )

    def deal(self, source: Any, fresh: Deal | None, shares: int) -> tuple[Deal | None, int]:
        """The batches to deal, unless the source makes its own, and how many of this rank's have finished."""
        if self.of(0)["kind"] == "dealt":
            return self._dealt_again(source, fresh, shares)
        if self.ranks == self.world.size:
            return None, self.own["taken"]
        taken = [self.of(rank)["taken"] for rank in range(self.ranks)]
        if isinstance(source, DataLoader) and type(sharding_sampler(source)) is DistributedSampler:
            if (batching := plain_batching(source)) is not None:
                left = _not_yet_sampled(
                    sharding_sampler(source), [each * batching.batch_size for each in taken]
                )
                return Deal(left, batching.batch_size, 1, batching.drop_last).without((), shares), 0
        elif self.ranks == 1 and fresh is not None:
            # The loader cut its own batches, and so did not even out the last.
            as_run = replace(self._drawn_again(source, fresh), needs_pairs=False)
            return replace(as_run.without(range(taken[0]), shares), needs_pairs=fresh.needs_pairs), 0
        if self.world.rank == 0:
            log.warning(
                "The ranks' own streams cannot be dealt anew, so they share out the %d batches that were "
                "finished, and skip those. That is exact only if each takes every nth batch of one stream.",
                sum(taken),
            )
        return None, len(range(self.world.rank, sum(taken), self.world.size))

    def _dealt_again(self, source: Any, fresh: Deal | None, shares: int) -> tuple[Deal, int]:
        saved = self.of(0)["deal"]
        if saved["order"] is None and (fresh is None or isinstance(source, DataLoader)):
            raise ConfigError(
                f"The script conflicts with its checkpoint: the source is a data set there, but a "
                f"{type(source).__name__} here. Finish the epoch on the same data, or choose a new run_dir."
            )
        deal = (
            Deal(**saved)
            if fresh is None or saved["order"] is not None
            else replace(fresh, shares=saved["shares"])
        )
        if not self.regroups:
            return deal, self.own["taken"]
        feeds = map(self.of, range(self.ranks))
        return deal.without({int(n) for feed in feeds for n in feed["numbers"][: feed["taken"]]}, shares), 0

    def _drawn_again(self, loader: DataLoader[Any], fresh: Deal) -> Deal:
        """One rank has iterated the loader itself, so its order follows from the generators at that time."""
        first = self.of(0)["first_draw"]
        set_random_state(first["random"], torch.device("cpu"))
        set_generators(loader, first["generators"])
        batching = plain_batching(loader)
        order = draw_as_iterating(
            loader, index_sampler(loader) if batching is None else batching.sampler, first["is_warm"]
        )
        return replace(fresh, order=self.world.gather(order if self.world.rank == 0 else None)[0], shares=1)


def _not_yet_sampled(sampler: DistributedSampler[Any], examples_by_rank: Sequence[int]) -> Any:
    whole = DistributedSampler[Any](sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
    whole.set_epoch(sampler.epoch)
    order, ranks = np.array(list(whole)), len(examples_by_rank)
    spots = np.arange(len(order))
    return order[spots // ranks >= np.array(examples_by_rank)[spots % ranks]]

"""Goes on from weights that the script has set, as when it loads the best model or resets a layer.

A rule with a centre would take such a change for training. It would overshoot it, or go back to the centre.
"""

import logging
from collections.abc import Callable, Collection, Sequence

from paceline.sync.context import SyncContext
from paceline.sync.coordinator import Op
from paceline.sync.load_watch import LoadWatch
from paceline.sync.resharding import SavedReplicas, load_mean
from paceline.sync.rules import never_syncs
from paceline.sync.strategies import Strategies
from paceline.sync.strategies.base import Strategy
from paceline.sync.weights import backed_up

log = logging.getLogger(__name__)

# Weights that are set before so many epochs in a row are set before every one.
_HABIT_EPOCHS = 3
_SET_IN_EVERY_EPOCH = (
    "The script sets weights, such as {}, after every epoch. Each time the ranks average them, and sync={} "
    "starts afresh for them, which costs a transfer and the rule's momentum. Make a routine change, such as "
    "clipping or a mask, inside the step."
)


class LoadedWeights:
    """Gives all ranks the weights that the script has set outside a step, and restarts the rule from them.

    All ranks call each method together.
    """

    def __init__(self, context: SyncContext, strategies: Strategies) -> None:
        self._context, self._strategies = context, strategies
        self._group, self._replica, self._clock = context.group, context.replica, context.clock
        self._has_peers = context.group.size > 1 and not never_syncs(context.rule)
        self.watch = LoadWatch(context.replica)
        self._streak = 0

    def across_last_syncs(self, is_in_step: bool, join: Callable[[], int]) -> int:
        """Call `join`, and keep a model that was loaded before a `break` through the syncs that are left.

        `join` returns the furthest rank's global step, and so does this.
        """
        replica, loaded = self._replica, {}
        if is_in_step and self._strategy.accept_load():
            replica.refresh()
            loaded = replica.trained | replica.averaged | replica.copied
        with backed_up([*loaded.values()], self._group.device):
            global_step = join()
        if (strategy := self._strategies.at(global_step)).remembers_weights():
            by_rank = self._group.all_gather([name for name in loaded if name in replica.trained])
            if self._restart_from(by_rank, strategy):
                self._context.counters.holds_consensus = False  # A resume may go on with this epoch.
        return global_step

    def end_epoch(self) -> None:
        if self._has_peers or self._strategy.remembers_weights():
            self.watch.start()

    def begin_epoch(self) -> None:
        if self._clock.global_step < self._strategies.handover:
            self.watch.stop()  # The gradient strategy compares the ranks, and copies rank 0's weights.
        names = self.keep(Op.BEGIN_EPOCH)
        self._streak = self._streak + 1 if names else 0
        if self._streak == _HABIT_EPOCHS and self._strategy.remembers_weights():
            text = _SET_IN_EVERY_EPOCH.format(names[0], self._context.rule.name)
            self._group.worker.findings.warn("rule_restarted", text, on_all_ranks=True)

    def keep(self, op: str) -> list[str]:
        """Go on from what the script has set since the last epoch, and return those tensors' names."""
        if not self.watch.is_watching:
            return []
        names = self.watch.changed(is_final=op == Op.FINISH)
        self.watch.stop()
        gathered = self._context.coordinator.all_gather(op, (self._replica.digest, names))
        digests, by_rank = zip(*gathered, strict=True)
        if len(set(digests)) > 1:
            self._context.require_same_models()
        # `run.sync` asks for the mean of all ranks.
        return self._restart_from(by_rank, self._strategy, counts_all_ranks=op == Op.ASKED_SYNC)

    def restart_whole(self, has_loaded: Sequence[bool], strategy: Strategy | None = None) -> None:
        """Start afresh from the model that the script has loaded on those ranks."""
        context, steps = self._context, self._group.all_gather(self._clock.steps)
        rank_weights = list(map(float, has_loaded))
        with self._strategies.transferring(self._group):
            if self._has_peers:
                if context.differ(self._group.all_gather(self._replica.fingerprint(True))):
                    context.weight_sync.average(rank_weights, steps)
                context.weight_sync.average_buffers(rank_weights, steps)
            context.counters.work, context.counters.holds_consensus = 0, True
            (strategy or self._strategy).take_over(steps)

    def reshard(self, saved: SavedReplicas, strategy: Strategy) -> None:
        """Put back what the script had set between epochs, once `strategy` has loaded the saved consensus."""
        by_replica = [
            {name for state in saved.members(replica) for name in state.get("loaded", ())}
            for replica in range(len(saved.states))
        ]
        rank_weights = _shares_of([*map(bool, by_replica)])
        names = [name for name in self._named_in(by_replica) if saved.copies_of(name)]
        for name in names:
            load_mean(self._replica.trained[name], saved.copies_of(name), rank_weights)
        if names:
            strategy.restart(names)
        if self.watch.is_watching:
            self.watch.start()

    @property
    def _strategy(self) -> Strategy:
        return self._strategies.at(self._clock.global_step)

    def _restart_from(
        self, by_rank: Sequence[list[str]], strategy: Strategy, counts_all_ranks: bool = False
    ) -> list[str]:
        """Give all ranks the mean of the tensors that any has set, and start the rule afresh for those."""
        context, trained, names = self._context, self._replica.trained, self._named_in(by_rank)
        # Under FSDP, a change to a tensor may reach only some of its shards.
        size = context.ranks_per_replica
        firsts = [rank - rank % size for rank in range(self._group.size)]
        rank_weights = _shares_of([counts_all_ranks or any(by_rank[at : at + size]) for at in firsts])
        if not names or (all(rank_weights) and not strategy.remembers_weights()):
            return []  # The next sync takes the same mean.
        log.info(
            "The script has set %d of %d trained tensors, such as %s.", len(names), len(trained), names[0]
        )
        if len(names) == len(trained):
            self.restart_whole([*map(bool, rank_weights)], strategy)
        with self._strategies.transferring(self._group):
            if len(names) < len(trained):
                plan = context.transport.plan([trained[name] for name in names], exact=True)
                context.transport.reduce_update_gather(plan, rank_weights)
                context.weight_sync.average_buffers(rank_weights, self._group.all_gather(self._clock.steps))
            strategy.restart(names)
        return names

    def _named_in(self, lists: Sequence[Collection[str]]) -> list[str]:
        named = {name for names in lists for name in names}
        return [name for name in self._replica.trained if name in named]


def _shares_of(has_loaded: Sequence[bool]) -> list[float]:
    """Return the ranks' weights in the mean. If rank 0 has loaded something, ranks that have not get none."""
    return [float(own or not has_loaded[0]) for own in has_loaded]

"""The strategy for a model under FSDP while all ranks share gradients: in a warm-up or sync=gradient."""

from paceline.sync.context import SyncContext, rank_weights_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.saved_replicas import SavedReplicas
from paceline.sync.strategies.base import Strategy

_DIVERGED = (
    "By step {}, the islands' weights differed, though synced gradients should keep them equal. They have "
    "taken their mean. Give every rank the same learning rate, and skip optimizer.step() on all or on none."
)


class FsdpStrategy(Strategy):
    """Averages the buffers in each period, and hands over to `successor`. `FsdpGradients` does the rest."""

    def __init__(self, context: SyncContext, successor: Strategy | None = None) -> None:
        super().__init__(context)
        self._successor = successor

    def advance(self) -> bool:
        self._counters.syncs += 1
        return super().advance()

    def sync(self, check_in: CheckIn) -> None:
        hands_over = self._successor and check_in.global_step == self._rule.warmup_steps
        with self._context.memory.syncing(), self.transferring():
            have_diverged = self._have_diverged(check_in)
            if check_in.op == Op.PERIODIC_SYNC and not (hands_over or have_diverged):
                self._weight_sync.check_weights(check_in.steps)
            else:
                self._weight_sync.average(rank_weights_of(check_in), check_in.steps)
                if self._successor:
                    self._successor.take_over(check_in.steps)
            self._average_buffers(check_in)
        self._end_period(check_in)

    def reshard(self, saved: SavedReplicas) -> None:
        self._load_saved_mean(saved, weighs_work=True)
        if self._successor:
            self._successor.take_over([self._clock.steps] * self._group.size)

    def _have_diverged(self, check_in: CheckIn) -> bool:
        """Say at a period's end whether the islands' weights differ, and warn of it. It waits for a GPU."""
        context = self._context
        if check_in.op != Op.PERIODIC_SYNC or context.ranks_per_replica == self._group.size:
            return False
        if have_diverged := context.differ(self._group.all_gather(context.replica.fingerprint(True))):
            text = _DIVERGED.format(check_in.global_step)
            self._group.worker.findings.warn("diverged", text, on_all_ranks=True)
        return have_diverged

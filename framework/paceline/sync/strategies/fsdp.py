"""The strategy for a model under FSDP while all ranks share gradients: in a warm-up or sync=gradient."""

from paceline.sync.context import SyncContext, rank_weights_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.saved_replicas import SavedReplicas
from paceline.sync.strategies.base import Strategy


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
            if check_in.op == Op.PERIODIC_SYNC and not hands_over:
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

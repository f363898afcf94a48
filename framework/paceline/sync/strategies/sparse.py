"""The strategies of `sync=sparse_link`: periodic or streaming syncs that send edited tensors in full."""

import contextlib
from collections.abc import Iterator
from typing import Any

from paceline.state import State
from paceline.sync.context import ReplicaStatus, SyncContext, rank_weights_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.edits import EditWatch
from paceline.sync.strategies.periodic import PeriodicStrategy
from paceline.sync.strategies.streaming import StreamingStrategy


class SparseStrategy(PeriodicStrategy):
    """Sends whole the tensors that the script has set, and all of them in `run.sync` and a closing sync."""

    def __init__(self, context: SyncContext) -> None:
        self._edits = EditWatch(context.replica, context.counters.edited, context.group.worker.findings)
        super().__init__(context)

    def start(self) -> None:
        super().start()
        self._edits.end_step(may_wait=True)
        self._outer_state.rebase_only(self._counters.edited)
        self._counters.edited.clear()

    def begin_epoch(self) -> None:
        # They come last, after those of a sharded optimizer, which write the other ranks' shards.
        self.close()
        self._hooks = [
            register(hook)
            for each in self._replica.optimizers
            for register, hook in [
                (each.register_step_pre_hook, self._edits.detect_writes),
                (each.register_step_post_hook, self._edits.mark_clean),
            ]
        ]
        self._edits.end_step(may_wait=True)
        super().begin_epoch()

    def end_step(self) -> None:
        self._edits.end_step(may_wait=False)

    def sync(self, check_in: CheckIn) -> None:
        self.merge()
        statuses = map(ReplicaStatus._make, check_in.of_world.values)
        edited = {name for status in statuses for name in status.edited}
        stateless = self._outer_state.refresh()
        is_whole = check_in.op != Op.PERIODIC_SYNC
        names = [
            name for name in self._replica.trained if name not in stateless and (is_whole or name in edited)
        ]
        if names:
            with self._blocking():
                sent_before = self._transport.sent_bytes
                self._average_named(names, rank_weights_of(check_in), check_in.steps)
                self._outer_state.rebase_only({*names})
                self._context.metrics.carried_bytes += self._transport.sent_bytes - sent_before
        self._edits.after_sync(names, is_periodic=not is_whole)
        super().sync(check_in)

    def end_epoch(self) -> None:
        super().end_epoch()
        if self._replica_slice.parts > 1:
            self._edits.mark_clean()  # A rank whose batches ran out has just got its island's weights.

    @contextlib.contextmanager
    def consensus(self, check_in: CheckIn) -> Iterator[None]:
        self._edits.detect_writes()
        try:
            with super().consensus(check_in):
                yield
        finally:
            self._edits.mark_clean()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._edits.state_dict()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if "edits" in state:
            self._edits.load_state_dict(state)

    def _note_weights(self, *_: object) -> None:
        self._edits.mark_clean()

    def _measure_drift(self, rank_weights: list[float]) -> None:
        """Measure nothing, since the sample could be larger than the sync."""


class SparseStreamingStrategy(SparseStrategy, StreamingStrategy):
    """Sends edited tensors whole as `SparseStrategy` does, under `sync.overlap_steps`."""

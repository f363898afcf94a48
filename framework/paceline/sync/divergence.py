"""Finds replicas that have diverged though their gradients are averaged, and makes them equal again."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from paceline.distributed.agreement import digest
from paceline.state import State
from paceline.sync.checksums import Fingerprint, checksums
from paceline.sync.context import SyncContext

_DIVERGED = (
    "By step {step}, {name} differed between ranks {ranks}, though synced gradients should keep them equal. "
    "The ranks have taken their mean. Call run.sync() after an init from the data or a reset in the loop, "
    "skip optimizer.step() on all ranks or on none, and run no backward after the gradients are synced."
)
_UNATTACHED = (
    "By step {step}, {name} differed between ranks {ranks}. No attached optimizer holds it, so its gradients "
    "are not synced, and the ranks only take its mean every sync.every steps. Pass every optimizer to "
    "run.attach(model, optimizer, ...), and call run.step or run.sync_gradients with each."
)


class DivergenceCheck:
    """Compares the ranks' fingerprints, and at a difference compares and mends their tensors.

    All ranks call each method together. Those that have missed steps are left out, and catch up later.
    """

    def __init__(self, context: SyncContext, scaler: Sequence[Any]) -> None:
        self._context, self._group, self._replica = context, context.group, context.replica
        self._optimizer_state, self._scaler = context.optimizer_state, scaler
        self._steady = context.steady
        # A GPU's fingerprint from the last period, or the digest of it that a checkpoint held.
        self._pending: Fingerprint | bytes | None = None

    def at_period(self, steps: Sequence[int]) -> None:
        """Compare without waiting for a GPU, whose fingerprint is therefore read one period later."""
        if self._group.device.type == "cpu":
            self.now(steps)
        elif self._group.size > 1:
            if self._pending is not None:
                has_arrived = isinstance(self._pending, bytes) or self._pending.has_arrived()
                digests = self._group.all_gather(self._pending_digest() if has_arrived else None)
                if None in digests:
                    return
                if len({digests[rank] for rank in self._ranks()}) > 1:
                    self._average(self._differing(self._replica.trained), steps)
            self._pending = Fingerprint(self._replica.trained.values())

    def now(self, steps: Sequence[int]) -> None:
        """Compare the present weights, which waits for a GPU."""
        if self._may_differ(self._replica.trained):
            self._average(self._differing(self._replica.trained), steps)

    def before_epoch(self) -> None:
        """Give all ranks rank 0's values of what the script has set between epochs, as `attach` does."""
        replica = self._replica
        tensors = replica.trained | {name: replica.parameters[name] for name in replica.unfrozen()}
        if not self._may_differ(tensors):
            return
        differing = self._differing(tensors)
        if not all(replica.is_optimized(tensors[name]) for name in differing):
            # An optimizer that is not attached may have trained them, on data that must not be lost.
            self._average(differing, [self._context.clock.steps] * self._group.size)
        elif differing:
            leader = self._ranks()[0]
            self._context.weight_sync.broadcast(leader, [tensors[name] for name in differing])
            self._optimizer_state.copy_from(leader, self._scaler)

    def forget(self) -> None:
        """Drop the pending fingerprint, whose weights have been replaced."""
        self._pending = None

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._pending_digest()}

    def load_state_dict(self, state: State) -> None:
        self._pending = state.get("fingerprint")  # The first release did not save it.

    def _pending_digest(self) -> bytes | None:
        return self._pending.digest() if isinstance(self._pending, Fingerprint) else self._pending

    def _ranks(self) -> list[int]:
        return [rank for rank in range(self._group.size) if rank not in self._steady.joined]

    def _may_differ(self, tensors: Mapping[str, Tensor]) -> bool:
        self.forget()
        if self._group.size == 1:
            return False
        gathered = self._group.all_gather((digest([*tensors]), Fingerprint(tensors.values()).digest()))
        names, values = zip(*gathered, strict=True)
        # Ranks that train different parameters agree on them at their next check-in.
        return len(set(names)) == 1 and len({values[rank] for rank in self._ranks()}) > 1

    def _differing(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Map the name of each tensor that differs to a rank on which it does. Unlike GPUs agree on this."""
        sums = self._group.all_gather(checksums(tensors.values(), is_portable=True))
        first, *others = self._ranks()
        return {
            name: rank
            for index, name in enumerate(tensors)
            for rank in reversed(others)
            if sums[rank][index] != sums[first][index]
        }

    def _average(self, differing: dict[str, int], steps: Sequence[int]) -> None:
        if not differing:
            return
        context, replica, ranks = self._context, self._replica, self._ranks()
        context.weight_sync.check_weights(steps)
        context.require_finite()
        rank_weights = [float(rank in ranks) for rank in range(self._group.size)]
        plan = context.transport.plan([replica.parameters[name] for name in differing])
        context.transport.reduce_update_gather(plan, rank_weights)
        optimized = [name for name in differing if replica.is_optimized(replica.parameters[name])]
        unattached = [name for name in differing if name not in optimized]
        if optimized:
            self._optimizer_state.average(rank_weights)
            # Counters, such as Adam's step, have no mean.
            self._optimizer_state.copy_from(ranks[0], self._scaler)
        for kind, text, names in (
            ("diverged", _DIVERGED, optimized),
            ("unattached_optimizer", _UNATTACHED, unattached),
        ):
            if names:
                pair = " and ".join(
                    str(self._group.global_ranks[at]) for at in (ranks[0], differing[names[0]])
                )
                message = text.format(step=max(steps), name=names[0], ranks=pair)
                self._group.worker.findings.warn(
                    kind, message, on_all_ranks=self._group.size == self._group.worker.size
                )

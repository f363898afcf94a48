"""Reduces gradients under memory.shard=gradients, so that each rank keeps only those that it owns."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from paceline.optimizer.shard import SHARDS
from paceline.sync.gradients.buckets import Bucket, Filled, ParameterList, mask_of
from paceline.sync.gradients.hooks import BackwardHooks, expected_order
from paceline.sync.gradients.reducer import Exchange, GradientReducer


class ScatteringReducer(GradientReducer):
    """Keeps this rank's rows of each bucket once it is averaged, and frees the bucket.

    So at most two buckets exist at once: one on its way, and one that backward fills. Each micro-batch is an
    exchange of its own, and what is kept is the running mean over those, by their weights.
    """

    _exchange: Exchange

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._on_its_way: Filled = []
        # The parameters whose gradients this exchange has freed, and its share of the running mean.
        self._freed = 0
        self._share: float | Tensor | None = None
        # For each optimizer with micro-batches to come, the weight of those so far.
        self._weights: dict[int, Any] = {}
        for each in self._hooks:
            each.bucket_all()

    def propose_order(self, which: int, loss: Tensor | None) -> list[int] | None:
        hooks = self._hooks[which]
        return None if loss is None or hooks.has_order else expected_order(loss, hooks.parameters.parameters)

    def can_overlap(self, which: int) -> bool:
        return not self._talks_in_backward

    def begin(self, exchange: Exchange) -> None:
        super().begin(exchange)
        self._exchange, self._freed, self._share = exchange, 0, None
        optimizer = self._replica.optimizers[which := exchange.signature.optimizer]
        self._shard = SHARDS[optimizer]
        self._shard.refresh(optimizer)
        if which not in self._weights:
            self._shard.drop_gradients()

    @contextlib.contextmanager
    def sending(self, exchange: Exchange) -> Iterator[None]:
        with self._hooks[exchange.signature.optimizer].watching(self._send):
            yield

    def _send(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        with self._group.worker.waits.waiting_in_backward():
            self._free_arrived()
            self._on_its_way = [(bucket, gradients)]
            if self._may_overlap:
                self._all_reduce.send(bucket, gradients)
            else:
                self._all_reduce.send_the_rest(self._on_its_way)
                self._free_arrived()

    def _send_now(self, waiting: list[Bucket]) -> int:
        missing = 0
        for bucket in waiting:
            self._free_arrived()
            missing |= super()._send_now([bucket])
            self._on_its_way = [(bucket, [each.grad for each in bucket.parameters if each.grad is not None])]
        self._free_arrived()
        return missing

    def _with_gradients(self, hooks: BackwardHooks) -> int:
        return super()._with_gradients(hooks) | self._freed

    def _end(self, parameters: ParameterList, used: int) -> None:
        shard, exchange = self._shard, self._exchange
        self._take_share()
        shard.used.update(parameters.parameters[index] for index in parameters.indices_in(used))
        # The others have only the zeros that stood in for missing gradients.
        shard.gradients = {each: kept for each, kept in shard.gradients.items() if each in shard.used}
        if not exchange.passes_left:
            del self._weights[exchange.signature.optimizer]

    def _free_arrived(self) -> None:
        self._all_reduce.wait()
        for bucket, gradients in self._on_its_way:
            self._shard.keep_gradients(
                dict(zip(bucket.parameters, gradients, strict=True)), self._take_share()
            )
            self._hooks[self._exchange.signature.optimizer].free(bucket, gradients)
            self._freed |= mask_of(bucket.indices)
        self._on_its_way = []

    def _take_share(self) -> float | Tensor:
        """Return this exchange's share of the running mean. At first, make room for it."""
        if self._share is None:
            which, weight = self._exchange.signature.optimizer, self._all_reduce.total_weight()
            self._share, earlier = 1.0, self._weights.get(which)
            self._weights[which] = total = weight if earlier is None else weight + earlier
            if earlier is not None:
                if isinstance(total, Tensor):
                    self._share = (weight / total).nan_to_num(0.0).float()
                else:
                    self._share = weight / (total or 1)
                self._shard.scale_gradients(1 - self._share)
        return self._share

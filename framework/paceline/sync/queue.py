"""The queue from which the ranks of an asynchronous rule draw a pass's batches."""

from collections.abc import Iterator

import torch.distributed as dist

_CLOSED = 2**40


class Queue:
    """Two counters in the rendezvous store. A round is one started iteration for each rank.

    Ranks are told of a round only if all of them will still start an iteration in or after it, so what
    one rank finds due, the others do too.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int, batches: int, prefetched: int) -> None:
        self.closed = False
        self._store, self._rank, self._ranks, self._batches = store, rank, ranks, batches
        self._last_sure_round = max(batches // ranks - 1 - prefetched, 0) if batches >= ranks else -1

    def __iter__(self) -> Iterator[int]:
        """Each rank's first batch is set aside for it, so that all of them see the first round."""
        index = self._rank
        while index < self._batches:
            yield index
            index = self._ranks + self._store.add("drawn", 1) - 1

    def start_iteration(self, close: bool) -> tuple[int, int]:
        """The present round, and the latest that every rank is sure to see, or -1.

        Once any rank has passed `close`, each rank's next iteration is its last.
        """
        closings, started = divmod(self._store.add("started", 1 + close * _CLOSED) - 1, _CLOSED)
        present = started // self._ranks
        if closings > close:
            self._last_sure_round = min(self._last_sure_round, int(self._store.get("closed in")))
        elif close:
            self._store.set("closed in", str(present))
        self.closed = closings > 0
        return present, min(present, self._last_sure_round)

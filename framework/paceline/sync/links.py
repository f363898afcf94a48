"""Opens a run's transports, with the compressor and the executors that go with them."""

from typing import cast

from paceline.distributed.topology import Topology
from paceline.sync.compression.compressor import open_compressor
from paceline.sync.compression.sparse import SparseCompressor
from paceline.sync.executor import CommExecutor, open_executor
from paceline.sync.rules import Payload, SparseLink, SyncRule, payload_of
from paceline.sync.transports import open_transport


class Links:
    """Holds the transport `inside` this rank's island, and the one `between` the replicas.

    With no islands, the first sends nothing. Only what goes between the replicas is compressed.
    """

    def __init__(self, rule: SyncRule, topology: Topology) -> None:
        island, replicas, self._worker = topology.island, topology.replicas, topology.worker
        count = 2 if min(island.size, replicas.size) > 1 else 1
        # Islands are meant for several nodes, so shared memory can be asked for only inside them.
        choice = "auto" if island.size > 1 and rule.transport == "shared" else rule.transport
        self.inside = open_transport(rule.transport, island, count)
        self.between = open_transport(choice, replicas, count)
        self.compressor, self.sparse = None, None
        if payload_of(rule) is Payload.SPARSE_CHANGE and not self.between.is_local:
            self.sparse = SparseCompressor(cast(SparseLink, rule), self.between)
        elif rule.compress != "none" and not self.between.is_local:
            self.compressor = open_compressor(rule.compress, self.between)
        self._executors: list[CommExecutor] = []

    def form_one_island(self) -> None:
        """Follow `Topology.form_one_island`, in a run that began with no islands."""
        self.inside, self.between, self.compressor, self.sparse = self.between, self.inside, None, None

    def new_executor(self, is_inside: bool) -> CommExecutor:
        """Return an executor whose transfers queue behind no other's."""
        transport = self.inside if is_inside else self.between
        self._executors.append(executor := open_executor(self._worker, transport.device))
        return executor

    def staging_bytes(self) -> int:
        """Return what the transports and the compressor hold on this rank's device."""
        parts = (self.inside, self.between, self.compressor)
        return sum(part.bytes_on(self._worker.device) for part in parts if part)

    def close(self) -> None:
        for executor in self._executors:
            executor.close()

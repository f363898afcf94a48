"""Opens the transports and makes the context of each level: all ranks, inside an island, and between."""

from dataclasses import replace
from typing import NamedTuple, cast

from paceline.distributed.group import Group
from paceline.distributed.topology import Topology
from paceline.sync.compression.compressor import open_compressor
from paceline.sync.compression.sparse import SparseCompressor
from paceline.sync.context import SyncContext, SyncCounters
from paceline.sync.executor import CommExecutor, open_executor
from paceline.sync.metrics import IslandMetrics
from paceline.sync.optimizer_state import OptimizerStateSync
from paceline.sync.replica_slice import ReplicaSlice
from paceline.sync.rules import Payload, SparseLink, SyncRule, payload_of
from paceline.sync.steady import SteadyState
from paceline.sync.transports import open_transport
from paceline.sync.transports.base import Transport
from paceline.sync.transports.islands import IslandTransport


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
        self.inside.free_staging()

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


class Levels(NamedTuple):
    """Holds the context of each level. With no islands there is no `inside`, and `between` is the world."""

    world: SyncContext
    inside: SyncContext | None
    between: SyncContext


def levels_of(flat: SyncContext, topology: Topology, links: Links) -> Levels:
    """Return the levels, from a context that is complete for a run with no islands."""
    island, replicas, replica = topology.island, topology.replicas, flat.replica
    if island.size == 1 and not replica.is_sharded:
        return Levels(flat, None, flat)

    across = IslandTransport(links.inside, links.between)

    def moved(context: SyncContext, group: Group, transport: Transport, shard: ReplicaSlice) -> SyncContext:
        between = (replicas, links.between) if transport is across else None
        return replace(
            context,
            group=group,
            transport=transport,
            replica_slice=shard,
            weight_sync=flat.weight_sync.on(group, shard, transport),
            optimizer_state=OptimizerStateSync(group, transport, replica.optimizers, between),
        )

    executor, whole = links.new_executor(is_inside=island.size > 1), flat.replica_slice
    world = replace(
        moved(flat, topology.world, across, whole),
        # Steps that all islands share always check in, so this only notes who has missed any.
        steady=SteadyState(topology.world),
        executor=executor,
        ranks_per_replica=island.size if replica.is_sharded else 1,
    )
    inside = replace(
        moved(flat, island, links.inside, whole),
        parent=world,
        is_inside=True,
        counters=SyncCounters(),
        metrics=IslandMetrics(flat.metrics),
        compressor=None,
        executor=executor,
    )
    between = replace(moved(flat, replicas, links.between, ReplicaSlice(replica, links.inside)), parent=world)
    return Levels(world, inside, between)

"""Makes a `SyncContext` for each level of a run: all ranks, inside an island, and between islands."""

from dataclasses import replace
from typing import NamedTuple

from paceline.distributed.group import Group
from paceline.distributed.topology import Topology
from paceline.sync.context import SyncContext, SyncCounters
from paceline.sync.links import Links
from paceline.sync.metrics import IslandMetrics
from paceline.sync.optimizer_state import OptimizerStateSync
from paceline.sync.replica_slice import ReplicaSlice
from paceline.sync.steady import SteadyState
from paceline.sync.transports.base import Transport
from paceline.sync.transports.islands import IslandTransport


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

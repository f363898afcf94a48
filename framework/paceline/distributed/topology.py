"""Divides the ranks of a run into groups, connects them, and closes them at the end."""

import atexit
import contextlib
import logging
import os
import socket
from collections import Counter
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from paceline._torch import init_fake_process_group, nccl_options
from paceline.distributed.device import (
    LATE_CHANNELS,
    choose_backend,
    choose_device,
    has_channel_limit,
    identify,
    limit_channels,
    scripts_gpu,
)
from paceline.distributed.group import Group
from paceline.distributed.worker import Worker
from paceline.errors import ConfigError, PacelineError, PeerError
from paceline.settings import NODE

log = logging.getLogger(__name__)

# NCCL's watchdog ends the process with no message or summary, so Paceline's must come first.
_NCCL_GRACE = timedelta(seconds=60)
# How long the rank that holds the store stays for the others. After a failure they only read its cause.
_FAREWELL_S, _FAILED_FAREWELL_S = 10.0, 1.0
# The default groups that runs have made. A later run that fails ends such a group, so the next can start.
_own_groups: WeakSet[Any] = WeakSet()
# By the default group, its subgroups. Later runs use them again, since a communicator costs device memory.
_subgroups: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()


class DataShard(NamedTuple):
    """Which of `shards` parts of the data a rank trains on."""

    shard: int
    shards: int


class Topology:
    """Names the parts that this rank plays. Each component gets only the one that it needs.

    `world` holds all ranks: they keep in step through it, and each writes one log and one checkpoint file.
    `island` holds the consecutive ranks that train one model with this one, and `replicas` the rank at this
    one's place in each island. With no islands, the island is this rank and the replicas are the world.
    `data_shard` is this rank's share of the data.
    """

    world: Group
    island: Group
    replicas: Group

    def __init__(self, timeout_s: float) -> None:
        self.worker = Worker(timeout_s)
        self.data_shard = DataShard(self.worker.rank, self.worker.size)
        self._groups: list[Group] = []
        self._owns_default_group = False
        self._mesh: DeviceMesh | None = None

    def connect(self) -> None:
        """Join the other ranks on the host. No GPU is touched."""
        worker = self.worker
        worker.connect()
        self.world = self.replicas = Group(worker, "world", range(worker.size))
        self.island = Group(worker, "alone", [worker.rank])
        self._groups.append(self.world)
        if worker.size > 1:
            if worker.launch.is_scripts:
                worker.find_local_rank(self.world.all_gather(socket.gethostname()))
            node = (socket.gethostname(), worker.rank - worker.launch.local_rank)
            worker.nodes, pids = zip(*self.world.all_gather((node, os.getpid())), strict=True)
            for rank, pid in enumerate(pids):
                if worker.nodes[rank] == node and rank != worker.rank:
                    with contextlib.suppress(psutil.Error):
                        worker.heartbeat.neighbours[rank] = psutil.Process(pid)
            worker.heartbeat.monitor_peers()

    def form_islands(self, setting: int | str) -> None:
        """Divide the ranks into islands of `sync.island_size`. A lone rank is its own, at any setting."""
        worker, (size, rank) = self.worker, (self.worker.size, self.worker.rank)
        count = self._ranks_per_node() if setting == NODE else 1 if size == 1 else int(setting)
        if size % count:
            fitting = ", ".join(str(each) for each in range(1, size + 1) if size % each == 0)
            raise ConfigError(
                f"sync.island_size={setting} does not divide the {size} ranks into islands of one size. "
                f"Choose one of: {fitting}, node."
            )
        if count == size:
            self.form_one_island()
        elif count > 1:
            first = rank - rank % count
            self.island = Group(worker, f"island{rank // count}", range(first, first + count))
            self.replicas = Group(worker, f"replicas{rank % count}", range(rank % count, size, count))
            self._groups += [self.island, self.replicas]
            worker.heartbeat.island_size = count

    @property
    def sharers(self) -> Group:
        """The ranks among which `memory.shard` divides an optimizer."""
        return self.island if self.island.size > 1 else self.world

    def form_one_island(self) -> None:
        """Make all ranks one island. It needs no other rank, and no new connection."""
        self.island, self.replicas = self.world, Group(self.worker, "alone", [self.worker.rank])

    def _ranks_per_node(self) -> int:
        nodes = self.worker.nodes
        counts = list(Counter(nodes).values())
        if any(node != nodes[rank - rank % counts[0]] for rank, node in enumerate(nodes)) or any(
            count != counts[0] for count in counts
        ):
            raise ConfigError(
                f"sync.island_size=node needs equally many consecutive ranks on each node, but the nodes "
                f"have {counts}. Give it a number that divides all of these."
            )
        return counts[0]

    def choose_device(self, device: str, backend: str) -> None:
        """Choose each rank's device and their backend, without creating a CUDA context."""
        worker = self.worker
        own = scripts_gpu() if device in ("auto", "cuda") and _has_scripts_group() else None
        # Any use of CUDA leaves a rank on GPU 0. If all are there, it is a choice only if they can share.
        if (any(self.world.all_gather(own)) or backend == "gloo") and own is not None:
            device = f"cuda:{own}"
        chosen = choose_device(device, worker.launch)
        identities = self.world.all_gather(identify(chosen))
        ranks_on_device = identities.count(identities[worker.rank])
        worker.use_device(chosen, choose_backend(backend, identities), ranks_on_device)

    def bind_device(self) -> None:
        if self.worker.device.type == "cuda":
            torch.cuda.set_device(self.worker.device)

    def open_device_group(self, *, uses_all_to_all: bool = False) -> None:
        """Make torch's default group, unless the script has. It lasts, so a user's calls work after the run.

        With `uses_all_to_all`, NCCL gets few channels for it, since each costs device memory for every peer.
        """
        worker, world = self.worker, self.world
        # A rank that has failed is noticed in this gather, and not inside torch's set-up.
        if found := next(filter(None, world.all_gather(worker.launch.disagreement)), None):
            fix = "The run follows the group. Start the script without torchrun, or give the group its ranks."
            worker.findings.warn("process_group", f"{found} {fix}", on_all_ranks=True)
        if world.size == 1:
            return
        is_nccl = worker.backend == "nccl"
        has_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
        if is_nccl and uses_all_to_all and not has_channel_limit():
            if not has_nccl:
                limit_channels()
            elif world.rank == 0:
                log.warning("%s", LATE_CHANNELS)
        settings = self._group_settings()
        if not dist.is_initialized():
            store = world.store("default")
            dist.init_process_group(store=store, rank=world.rank, world_size=world.size, **settings)
            _own_groups.add(dist.group.WORLD)
            has_nccl = is_nccl
            atexit.register(_destroy_default_group)
        self._owns_default_group = dist.group.WORLD in _own_groups
        if is_nccl:
            # Each communicator costs device memory, so Paceline shares the default one.
            world.nccl = dist.group.WORLD if has_nccl else dist.new_group(**settings)
            worker.heartbeat.nccl_groups.append(world.nccl)
        if 1 < self.island.size < world.size:
            self._subgroup_for(self.island)
            for group in (self.island, self.replicas) if is_nccl else ():
                group.nccl = self._subgroup_for(group)
                worker.heartbeat.nccl_groups.append(group.nccl)

    @property
    def mesh_needs_all_ranks(self) -> bool:
        """Whether `island_mesh` has yet to make process groups, which all ranks do together."""
        return self._mesh is None and self.island.size == 1 < self.world.size

    def island_mesh(self, trial_ranks: int = 1) -> DeviceMesh:
        """Return the island as a device mesh. A trial's has `trial_ranks`, which exist only in name."""
        if self._mesh is None:
            island, world = self.island, self.world
            if not dist.is_initialized():
                if trial_ranks > 1:
                    init_fake_process_group(trial_ranks)
                else:
                    dist.init_process_group(
                        store=dist.HashStore(), rank=0, world_size=1, **self._group_settings()
                    )
                _own_groups.add(dist.group.WORLD)
                atexit.register(_destroy_default_group)
            is_world = island.size == world.size
            group: Any = getattr(world, "nccl", dist.group.WORLD) if is_world else self._subgroup_for(island)
            self._mesh = DeviceMesh.from_group(group, world.device.type, mesh_dim_names=("island",))
        return self._mesh

    def _group_settings(self) -> dict[str, Any]:
        worker = self.worker
        settings: dict[str, Any] = {"backend": worker.backend, "timeout": worker.start_timeout}
        if worker.backend == "nccl":
            timeout = worker.start_timeout + _NCCL_GRACE
            settings.update(timeout=timeout, device_id=worker.device, pg_options=nccl_options(timeout))
        return settings

    def _subgroup_for(self, group: Group) -> Any:
        """Return torch's process group of an island or of replicas. All ranks make all of a kind together."""
        made, backend = _subgroups.setdefault(dist.group.WORLD, {}), self.worker.backend
        if (key := (tuple(group.global_ranks), backend)) not in made:
            for ranks in dict.fromkeys(self.world.all_gather(key[0])):
                made[ranks, backend] = dist.new_group(list(ranks), **self._group_settings())
        return made[key]

    def close(self) -> None:
        worker = self.worker
        was_connected = worker.heartbeat.is_running
        worker.heartbeat.close()
        if was_connected and worker.launch.holds_store:
            worker.heartbeat.await_farewells(_FAREWELL_S if worker.error is None else _FAILED_FAREWELL_S)
        for group in self._groups:
            group.close()
        if worker.error is not None and self._owns_default_group and dist.is_initialized():
            if worker.backend == "nccl" and dist.group.WORLD is not None:
                # Destroying waits for pending collectives, which may never end.
                for each in {dist.group.WORLD, *worker.heartbeat.nccl_groups}:
                    each.abort()
            dist.destroy_process_group()
        elif isinstance(worker.error, PeerError) and worker.may_have_failed_first():
            worker.heartbeat.abort_nccl()  # What is queued in the script's own group would hold up its exit.
        worker.error = PacelineError("This run has ended. Use it inside `with paceline.Run(...)`.")


def _has_scripts_group() -> bool:
    return dist.is_initialized() and dist.group.WORLD not in _own_groups


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

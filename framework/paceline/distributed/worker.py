"""Joins this process to the job, and holds its device, its heartbeat and its failure."""

import contextlib
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from paceline.distributed.heartbeat import Heartbeat
from paceline.distributed.launch import Launch, agree_on_attempt, require_agent, store_of_head, tell_torchrun
from paceline.distributed.timing import WaitTimer
from paceline.errors import PeerError, Preempted
from paceline.processes import end_with_parent
from paceline.records.findings import Findings

# Importing torch from a cold disk can part the ranks by more than a short timeout_s.
_LEAST_START_S = 60.0


class Worker:
    """Holds what belongs to this process and to no group: its device, heartbeat, findings and failure."""

    def __init__(self, timeout_s: float) -> None:
        self.launch = Launch.read()
        self.rank, self.size, self.timeout_s = self.launch.rank, self.launch.size, timeout_s
        self.start_timeout = timedelta(seconds=max(timeout_s, _LEAST_START_S))
        self.findings = Findings(self.rank)
        self.heartbeat = Heartbeat(self.rank, self.size, timeout_s)
        # These hold until `use_device`.
        self.device, self.backend, self.ranks_on_device = torch.device("cpu"), "gloo", 1
        self.waits = WaitTimer(self.device)
        # For each rank, a value that is equal under one torchrun agent. `Topology.connect` sets it.
        self.nodes: Sequence[object] = [None] * self.size
        # This differs from the name of any other attempt that may write to the same folder.
        self.attempt = secrets.token_hex(6)
        self.error: BaseException | None = None
        self._failed_first = False
        self._job_store: dist.Store | None = None

    def connect(self) -> None:
        """Join the job's rendezvous store, and start the heartbeat if there are other ranks."""
        launch, start_s = self.launch, self.start_timeout.total_seconds()
        if launch.has_agent:
            end_with_parent()
        if self.size == 1 and launch.agent_address is None and not launch.head:
            return
        require_agent(launch)
        if launch.head:
            store = store_of_head(launch.head, self.start_timeout)
        elif dist.group.WORLD is not None:
            store = dist.group.WORLD.get_group_store()
        else:
            store, _, _ = next(rendezvous("env://", timeout=self.start_timeout))
        store = dist.PrefixStore("paceline", store)
        # Nothing restarts a script's own group, and what its file holds may be from another job.
        self._job_store = None if launch.is_scripts else store
        if self.size > 1:
            self.attempt = agree_on_attempt(store, self.rank, self.size, start_s)
            self.heartbeat.start(dist.PrefixStore(self.attempt, store))
            if not launch.has_one_agent:
                self.heartbeat.end_if_store_is_silent(start_s)

    def use_device(self, device: torch.device, backend: str, ranks_on_device: int) -> None:
        self.device = self.waits.device = device
        self.backend, self.ranks_on_device = backend, ranks_on_device

    def find_local_rank(self, hosts: Sequence[str]) -> None:
        """Number this rank among those on its host, given every rank's, since no launcher has."""
        own = hosts[self.rank]
        self.launch = replace(
            self.launch, local_rank=hosts[: self.rank].count(own), local_size=hosts.count(own)
        )
        if not self.launch.has_one_agent:
            self.heartbeat.end_if_store_is_silent(self.start_timeout.total_seconds())

    def warn_of_unjoined_group(self) -> None:
        """Warn if the script has made a process group too late for the run to join it."""
        if self.size == 1 and dist.is_initialized() and (size := dist.get_world_size()) > 1:
            self.findings.warn(
                "process_group",
                f"The script made its process group of {size} ranks after the run had started, so each of "
                "them trains alone. Call init_process_group before `with paceline.Run(...)`.",
            )

    def recall(self, key: str) -> str | None:
        """Return what an earlier attempt of this job has left under that key."""
        store = self._job_store
        return os.fsdecode(store.get(key)) if store is not None and store.check([key]) else None

    def remember(self, key: str, text: str) -> None:
        """Leave a text for later attempts of this job."""
        if self._job_store is not None:
            # A folder's name may hold bytes that are no text in this locale.
            self._job_store.set(key, os.fsencode(text))  # type: ignore[arg-type]

    def synchronize(self) -> None:
        """Wait for the work on the GPU's current stream, and raise if an abort may have spoilt it.

        Another rank's abort can spoil it too. Such a rank joins no barrier, so weights are safe to write once
        every rank has synchronized and then passed one.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
            self.heartbeat.check_aborted()

    def show_progress(self) -> None:
        """Tell ranks that wait for this one that it is not stuck."""
        self.heartbeat.progress += 1

    def stay_alive(self) -> None:
        """Notice failures and show progress, for a rank that is busy outside training."""
        self.check()
        self.show_progress()

    def check(self) -> None:
        """Raise if this rank or another has failed."""
        if self.error is not None:
            raise self.error
        self.heartbeat.check()

    def may_have_failed_first(self) -> bool:
        """Say whether this rank is the one to report the run's failure."""
        return not self.heartbeat.another_failed_first() if self.error is None else self._failed_first

    def cause_of(self, error: BaseException) -> BaseException:
        """Return the failure that has broken a collective of the script's, if `error` comes of one."""
        heartbeat = self.heartbeat
        # gloo raises a plain RuntimeError, which names its source file if the other rank has hung up.
        is_gloos = type(error) is RuntimeError and (heartbeat.has_aborted or "gloo" in str(error))
        if heartbeat.is_running and (is_gloos or isinstance(error, dist.DistError)):
            with contextlib.suppress(RuntimeError):
                heartbeat.read_flags()
            try:
                heartbeat.check()
            except (PeerError, Preempted) as cause:
                return cause
            if "by peer" in str(error):
                return heartbeat.explain(RuntimeError(error))
        return error

    def fail(self, error: BaseException) -> None:
        """Tell torchrun and the other ranks of an error, and release any that wait for this one."""
        if self.error is not None:
            return
        self.error, heartbeat = error, self.heartbeat
        tell_torchrun(error, is_first="failure" not in heartbeat.flags)
        if heartbeat.is_running:
            is_first = heartbeat.post_failure(f"{type(error).__name__}: {error}")
            self._failed_first = is_first or not heartbeat.another_failed_first()
        else:
            self._failed_first = self.rank == 0
        heartbeat.abort_connections()

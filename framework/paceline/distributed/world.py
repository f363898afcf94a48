"""The ranks of one run, and how they connect and part."""

import atexit
import contextlib
import logging
import os
import pickle
import secrets
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakSet

import psutil
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from paceline.distributed import nccl
from paceline.distributed.attempt import agree_on_attempt, require_agent, store_of_head
from paceline.distributed.carrying import pack
from paceline.distributed.device import choose_backend, choose_device, identify
from paceline.distributed.launch import Launch, tell_torchrun
from paceline.distributed.link import Link
from paceline.distributed.signals import end_with_parent
from paceline.distributed.watch import Watch
from paceline.errors import PacelineError, PeerError

log = logging.getLogger(__name__)

T = TypeVar("T")

# Importing torch from a cold disk can part the ranks by more than a short timeout_s.
_LEAST_START_S = 60.0
# NCCL's watchdog ends the process with no message or summary, so the watch must come first.
_NCCL_GRACE = timedelta(seconds=60)
# The default groups that runs have made. A later run that fails ends such a group, so the next can start.
_own_groups: WeakSet[Any] = WeakSet()


class World:
    """At size 1 there is no store, link or process group, and every method is local."""

    store: dist.Store
    watch: Watch
    link: Link
    nccl: Any

    def __init__(self, timeout_s: float) -> None:
        self.launch = Launch.read()
        self.rank, self.size, self.timeout_s = self.launch.rank, self.launch.size, timeout_s
        self.device = torch.device("cpu")
        self.backend = "gloo"
        self.ranks_on_device = 1
        # It differs from the name of any other attempt that may write to the same folder.
        self.attempt = secrets.token_hex(6)
        # The context for a wait in a meeting of the ranks, with which the stopwatch times it on a GPU.
        self.timing_wait: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._job_store: dist.Store | None = None
        self._failed_first = False
        self._error: BaseException | None = None
        self._own_answers: dict[str, Any] = {}
        self._links: list[Link] = []
        self._watching = self._made_default_group = False
        self._start_timeout = timedelta(seconds=max(timeout_s, _LEAST_START_S))

    def connect(self) -> None:
        """Join the other ranks on the host. No GPU is touched."""
        if self.launch.has_agent:
            end_with_parent()
        if self.size == 1 and self.launch.agent_address is None and not self.launch.head:
            return
        require_agent(self.launch)
        if self.launch.head:
            store = store_of_head(self.launch.head, self._start_timeout)
        elif dist.is_initialized():
            store = _default_group().get_group_store()
        else:
            store, _, _ = next(rendezvous("env://", timeout=self._start_timeout))
        self._job_store = store = dist.PrefixStore("paceline", store)
        if self.size == 1:
            return
        self.attempt = agree_on_attempt(store, self.rank, self.size, self._start_timeout.total_seconds())
        self.store = dist.PrefixStore(self.attempt, store)
        self.watch = Watch(self.store, self.rank, self.size, self.timeout_s)
        self.watch.hang_up = self._hang_up
        self._watching = True
        if not self.launch.has_one_agent:
            self.watch.end_if_store_is_silent(self._start_timeout.total_seconds())
        self.link = self.new_link()
        node = (socket.gethostname(), self.rank - self.launch.local_rank)
        for rank, (other_node, pid) in enumerate(self.gather((node, os.getpid()))):
            if other_node == node and rank != self.rank:
                with contextlib.suppress(psutil.Error):
                    self.watch.neighbours[rank] = psutil.Process(pid)
        self.watch.monitor_pulses(self._is_disconnected)

    def recall(self, key: str) -> str | None:
        """What an earlier attempt of this job has left under that key."""
        store = self._job_store
        return os.fsdecode(store.get(key)) if store is not None and store.check([key]) else None

    def remember(self, key: str, text: str) -> None:
        if self._job_store is not None:
            # A folder's name may hold bytes that are no text in this locale.
            self._job_store.set(key, os.fsencode(text))  # type: ignore[arg-type]

    def new_link(self) -> Link:
        store = dist.PrefixStore(f"link{len(self._links)}", self.store)
        self._links.append(Link(store, self.rank, self.size, self.watch, self.timeout_s))
        return self._links[-1]

    def choose_device(self, device: str, backend: str) -> None:
        self.device = choose_device(device, self.launch)
        identities = self.gather(identify(self.device))
        self.backend = choose_backend(backend, identities)
        self.ranks_on_device = identities.count(identities[self.rank])

    def bind_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def open_default_group(self, *, uses_all_to_all: bool = False) -> None:
        """Make torch's default group, unless the script has. It lasts, so a user's calls work after the run.

        With `uses_all_to_all`, NCCL gets few channels for it, since each costs device memory for every peer.
        """
        if self.size == 1:
            return
        self.gather(None)  # A rank that has failed is noticed here, not inside torch's set-up.
        is_nccl = self.backend == "nccl"
        has_nccl = dist.is_initialized() and "nccl" in dist.get_backend()
        if is_nccl and uses_all_to_all and not nccl.has_channel_limit():
            if not has_nccl:
                nccl.limit_channels()
            elif self.rank == 0:
                log.warning("%s", nccl.LATE_CHANNELS)
        settings: dict[str, Any] = {"backend": self.backend, "timeout": self._start_timeout}
        if is_nccl:
            timeout = self._start_timeout + _NCCL_GRACE
            settings.update(timeout=timeout, device_id=self.device, pg_options=nccl.group_options(timeout))
        if not dist.is_initialized():
            store = dist.PrefixStore("default", self.store)
            dist.init_process_group(store=store, rank=self.rank, world_size=self.size, **settings)
            _own_groups.add(_default_group())
            has_nccl = is_nccl
            atexit.register(_destroy_default_group)
        self._made_default_group = _default_group() in _own_groups
        if is_nccl:
            # Each communicator costs device memory, so Paceline shares the default one.
            self.nccl = _default_group() if has_nccl else dist.new_group(**settings)
            self.watch.release = self.nccl.abort

    def drain(self) -> None:
        """Wait for the work on the GPU's current stream, and raise if an abort may have spoilt it.

        Another rank's abort can spoil it too. Such a rank joins no gather, so weights are safe to write once
        every rank has drained and then gathered.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
            if self._watching:
                self.watch.check_aborted()

    def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else self.link.gather(value)

    def gather_values(self, value: T) -> list[T]:
        """Like `gather`, for values that may hold tensors."""
        return [value] if self.size == 1 else [pickle.loads(data) for data in self.gather(pack(value))]

    @property
    def notices(self) -> dict[str, Any]:
        return self.watch.notices if self._watching else {}

    def post(self, kind: str, notice: object) -> None:
        if self._watching:
            self.watch.post(kind, notice)

    def on_each_beat(self, listener: Callable[[], None]) -> None:
        if self._watching:
            self.watch.listeners.append(listener)

    def while_waiting(self, listener: Callable[[], None]) -> None:
        if self._watching:
            self.watch.while_waiting.append(listener)

    def answer(self, kind: str, value: object, turn: int = 0) -> None:
        self._own_answers[kind] = value
        self.post(f"{kind}/{self.rank}", (turn, value))

    def answers(self, kind: str, turn: int = 0, is_urgent: bool = False) -> list[Any]:
        return self.watch.answers(kind, turn, is_urgent) if self._watching else [self._own_answers[kind]]

    def await_others(self) -> None:
        """From inside a gather: ask the ranks that are not there yet to come at once."""
        self.post("waiting", self.watch.meetings)

    def is_awaited(self) -> bool:
        return self._watching and self.notices.get("waiting") == self.watch.meetings + 1

    def show_progress(self) -> None:
        """Tell ranks that wait for this one that it is not stuck."""
        if self._watching:
            self.watch.progress += 1

    def stay_alive(self) -> None:
        """For a rank that is busy outside training: notice failures, and show that it is not stuck."""
        self.check()
        self.show_progress()

    def check(self) -> None:
        """Raise if this rank or another has failed."""
        if self._error is not None:
            raise self._error
        if self._watching:
            self.watch.check()

    def may_have_failed_first(self) -> bool:
        if self._error is not None:
            return self._failed_first
        return not self._watching or not self.watch.another_failed_first()

    def cause_of(self, error: BaseException) -> BaseException:
        """Return the failure for which the watch has aborted a collective, if `error` comes of that abort."""
        if self._watching and isinstance(error, dist.DistError):
            try:
                self.watch.check_aborted()
            except PeerError as cause:
                error.add_note(f"Paceline aborted the collective. {cause}")
                return cause
        return error

    def fail(self, error: BaseException) -> None:
        """Tell torchrun and the other ranks, and release any that wait for this one."""
        if self._error is not None:
            return
        self._error = error
        tell_torchrun(error, is_first="failure" not in self.notices)
        cause = f"{type(error).__name__}: {error}"
        if self._watching:
            self._failed_first = self.watch.post_failure(cause) or not self.watch.another_failed_first()
        else:
            self._failed_first = self.rank == 0
        self._hang_up()

    def close(self) -> None:
        if self._watching:
            self.watch.close()
            self._watching = False
            vars(self).pop("link", None)
            self._links.clear()
            has_lost_a_peer = self._failed_first and isinstance(self._error, PeerError)
            if has_lost_a_peer and self.watch.release and not self._made_default_group:
                self.watch.release()  # What is queued in the script's own group would hold up its exit.
        if self._error is not None and self._made_default_group and dist.is_initialized():
            if self.backend == "nccl":
                _default_group().abort()  # Destroying waits for pending collectives, which may never end.
            dist.destroy_process_group()
        self._error = PacelineError("This run has ended. Use it inside `with paceline.Run(...)`.")

    def _hang_up(self) -> None:
        for link in list(self._links):
            link.hang_up()

    def _is_disconnected(self, rank: int) -> bool:
        return any(link.is_disconnected(rank) for link in self._links[:1])


def _default_group() -> Any:
    return dist.group.WORLD


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()

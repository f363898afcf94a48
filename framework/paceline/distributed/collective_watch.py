"""Finds a rank that is blocked in a collective of the script's, while another waits for it in a check-in."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from paceline._torch import collectives_begun, groups_with_pending_collectives, registered_backends
from paceline.distributed.group import Group
from paceline.distributed.host_group import close_connections

_PAUSE_S = 0.4


class CollectiveWatch:
    """Compares how many collectives the ranks have begun in each of torch.distributed's groups.

    A rank that waits in a check-in posts its counts. If a rank that has yet to check in has begun more, then
    each waits for the other. A rank that is only slow is never ahead.
    """

    def __init__(self, group: Group) -> None:
        """`group` is that of the check-ins."""
        self._group, self._heartbeat, self._thread_id = group, group.worker.heartbeat, threading.get_ident()
        self._flag = f"checked in with {group.name}"
        self._heartbeat.add_flag(self._flag)
        # The check-in for which this rank last waited, and when it is next to say so.
        self._waits_in, self._next_post_s = -1, 0.0
        self._last_notice: Any = None
        # For each group in which this rank has been ahead: its count, and when to look into that.
        self._ahead: dict[tuple[str, str], tuple[int, float]] = {}
        self._has_released = False

    def announce_wait(self, status: Sequence[Any]) -> None:
        """Post this rank's counts and `status` now and then, while it waits in a check-in."""
        heartbeat, now_s = self._heartbeat, time.monotonic()
        if self._waits_in != self._group.gathers:
            self._waits_in, self._next_post_s = self._group.gathers, now_s + _PAUSE_S
        elif now_s >= self._next_post_s:
            self._next_post_s = now_s + _PAUSE_S
            counts = [(*key, collectives_begun(backend)) for key, backend in registered_backends().items()]
            # The time makes each notice differ from the last, which shows that it is still true.
            heartbeat.post(self._flag, (self._waits_in, heartbeat.rank, status, counts, now_s))

    def find_absent(self) -> tuple[int, list[Any]] | None:
        """Return a rank that will never join this one's collective, and its status. Call it at each beat."""
        heartbeat, now_s = self._heartbeat, time.monotonic()
        notice, last = heartbeat.flags.get(self._flag), self._last_notice
        self._last_notice = notice
        if notice is None or notice == last or notice[0] <= self._group.gathers:
            return None
        _, rank, status, counts, _ = notice
        backends = registered_backends()
        for name, kind, theirs in counts:
            if (key := (name, kind)) not in backends or (own := collectives_begun(backends[key])) <= theirs:
                continue
            if key not in self._ahead or self._ahead[key][0] != own:
                self._ahead[key] = (own, now_s + _PAUSE_S)
            elif now_s >= self._ahead[key][1]:
                if kind == "nccl":
                    heartbeat.nccl_groups.append(backends[key])
                    return rank, status
                # gloo also counts sends and receives, which two ranks may make without a third.
                if name in groups_with_pending_collectives(self._thread_id):
                    return rank, status
                self._ahead[key] = (own, float("inf"))
        return None

    def release(self) -> None:
        """End the gloo collectives that still block the script, once a failure has aborted Paceline's own."""
        if self._heartbeat.has_aborted and not self._has_released:
            self._has_released, pending = True, groups_with_pending_collectives(self._thread_id)
            for (name, kind), backend in registered_backends().items():
                if kind == "gloo" and name in pending:
                    close_connections(backend)

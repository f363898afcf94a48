"""Catches the signals that preempt a run, tells the other ranks, and keeps loader workers alive."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, Protocol

import psutil

from paceline import _torch
from paceline.distributed.heartbeat import Heartbeat

_NUMBERS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
# One press of Ctrl-C may arrive twice: from the terminal, and through a launcher.
_SECOND_PRESS_S = 1.0
# By default, torchrun kills a rank 30 s after its signal.
_LAST_CALL_S = 20.0


class SignalHandler(Protocol):
    """Decides whether a signal ends the run at once. It runs in Python's handler, so it must take no lock."""

    def on_signal(self, name: str, is_last_call: bool) -> None: ...


class Signals:
    """Notes the first preemption signal that reaches this rank, and tells the other ranks of it.

    Only the main thread can have handlers, so a run on another hears no signal of its own.
    """

    _listening: "Signals | None" = None
    _releases_children = False

    def __init__(self, heartbeat: Heartbeat, handler: SignalHandler) -> None:
        self.received: str | None = None
        self._heartbeat, self._handler, self._pid = heartbeat, handler, os.getpid()
        self._received_s = 0.0
        self._previous: dict[int, Any] = {}
        self._closed, self._shield = threading.Event(), contextlib.ExitStack()
        heartbeat.subscribe(self)

    @property
    def name(self) -> str | None:
        """The name of the signal that has reached this rank or another."""
        return self.received or self._heartbeat.flags.get("preempt")

    def on_beat(self) -> None:
        self.announce()

    def announce(self) -> None:
        """Tell the other ranks of this one's signal. The handler cannot, since the store takes a lock."""
        if self.received and "preempt" not in self._heartbeat.flags:
            self._heartbeat.post("preempt", self.received)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in _NUMBERS}
            Signals._listening = self
            if hasattr(os, "register_at_fork"):
                self._shield.enter_context(shielding_workers(_NUMBERS))
                if not Signals._releases_children:
                    Signals._releases_children = True
                    os.register_at_fork(after_in_child=Signals._release_child)

    def close(self) -> None:
        self._closed.set()
        self._shield.close()
        Signals._listening = None
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            return
        if self.received is None:
            self.received, self._received_s = signal.Signals(number).name, time.monotonic()
            threading.Thread(target=self._call_again, name="paceline-signal", daemon=True).start()
        waited_s, previous = time.monotonic() - self._received_s, self._previous[number]
        if number == signal.SIGINT and waited_s > _SECOND_PRESS_S:
            raise KeyboardInterrupt
        if callable(previous) and previous is not signal.default_int_handler and waited_s < _LAST_CALL_S:
            previous(number, frame)
        self._handler.on_signal(self.received, waited_s >= _LAST_CALL_S)

    def _call_again(self) -> None:
        if not self._closed.wait(_LAST_CALL_S) and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @staticmethod
    def _release_child() -> None:
        """Give a forked child the handler of SIGTERM that it would have had without the run."""
        if (listening := Signals._listening) is not None:
            Signals._listening = None
            signal.signal(signal.SIGTERM, listening._previous[signal.SIGTERM] or signal.SIG_DFL)


@contextlib.contextmanager
def shielding_workers(numbers: Sequence[int]) -> Iterator[None]:
    """Shield each loader worker that starts in this context from those signals, under any start method.

    torchrun and SLURM signal a rank's children too, and a DataLoader raises when a worker dies. A worker gets
    handlers that do nothing. Unlike a mask, those do not pass to the programs that it starts.
    """
    start, rank_pid = BaseProcess.start, os.getpid()

    def start_shielded(process: Any) -> None:
        if os.getpid() != rank_pid or not _torch.is_loader_worker(process):
            return start(process)
        process._target = partial(_run_shielded, process._target, numbers, rank_pid)
        method = process._start_method or multiprocessing.get_start_method()
        if method == "spawn":
            resource_tracker.ensure_running()  # Starting it would unblock the signals.
        # The mask covers a worker's imports. A fork server would hand it down to all its later children.
        blocked = [*numbers, signal.SIGUSR2] if method != "forkserver" else []
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        process._popen.terminate = partial(process._popen._send_signal, signal.SIGUSR2)
        return None

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        BaseProcess.start = start  # type: ignore[method-assign]


def _run_shielded(target: Callable[..., None], numbers: Sequence[int], rank_pid: int, *args: Any) -> None:
    """Run a worker that ends at SIGUSR2, which is what its rank sends in place of SIGTERM."""

    def shield() -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)

    def obey() -> None:
        signal.sigwait([signal.SIGUSR2])
        os._exit(0)

    # A thread answers even if the worker is stuck in a library.
    signal.pthread_sigmask(signal.SIG_BLOCK, [*numbers, signal.SIGUSR2])
    threading.Thread(target=obey, name="paceline-shield", daemon=True).start()
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
    # A fork server dies of the signal, which a worker would take for the end of its rank.
    rank = psutil.Process(rank_pid)
    _torch.adapt_loader_worker(shield, None if os.getppid() == rank_pid else rank.is_running)
    target(*args)

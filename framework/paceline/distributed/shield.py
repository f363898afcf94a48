"""Keeps DataLoader workers alive through a preemption, so that their rank can reach its checkpoint.

torchrun and SLURM signal a rank's children too, and a DataLoader raises when a worker dies. A worker gets
handlers that do nothing. Unlike a mask, those do not pass to the programs that it starts.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from paceline import _torch


@contextlib.contextmanager
def shielding_workers(numbers: Sequence[int]) -> Iterator[None]:
    """Shield each loader worker that starts in this context from those signals, under any start method."""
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

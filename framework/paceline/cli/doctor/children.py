"""Runs a command that may crash or hang, and leaves none of its processes or files behind."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from paceline.distributed.launch import environment_for_one_process

_POLL_S, _DYING_S = 0.05, 5.0


class Ending(NamedTuple):
    # None if it ran out of time.
    exit_code: int | None
    output: str

    def describe(self, timeout_s: float) -> str:
        if self.exit_code is None:
            return f"did not finish in {timeout_s:g} s"
        if self.exit_code < 0:
            return f"was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        return f"exited with code {self.exit_code}"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with _unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="paceline-doctor-") as name:
        yield Path(name).absolute()


def run_python(
    arguments: Sequence[str], scratch: Path, timeout_s: float, variables: Mapping[str, str] | None = None
) -> Ending:
    # A file, unlike a pipe, never fills up, and can be read while a stuck process holds it.
    with open(scratch / "output", "ab") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=scratch,
            env=_environment(scratch) | dict(variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    # torchrun gives each worker a session of its own, and they outlive it, so each is noted as it appears.
    family = {parent := psutil.Process(process.pid)}
    deadline = time.monotonic() + timeout_s
    try:
        while (exit_code := process.poll()) is None and time.monotonic() < deadline:
            family |= _descendants(parent)
            time.sleep(_POLL_S)
    finally:
        _kill(family | _descendants(parent))
        process.poll()
    return Ending(exit_code, (scratch / "output").read_text(errors="replace"))


def _environment(scratch: Path) -> dict[str, str]:
    # PET_ variables are options to torchrun, and NCCL_COMM_ID is an address for NCCL to call.
    inherited = environment_for_one_process().items()
    variables = {name: value for name, value in inherited if not name.startswith(("PET_", "NCCL_COMM_ID"))}
    if paths := variables.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    return variables | {"TMPDIR": str(scratch)}


def _descendants(parent: psutil.Process) -> set[psutil.Process]:
    try:
        return set(parent.children(recursive=True))
    except psutil.Error:
        return set()


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    # A process inside a hung driver may never die.
    deadline = time.monotonic() + _DYING_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)

"""Starts and supervises child processes, and ends a process together with its parent.

Trials, sweeps, `paceline doctor` and `paceline plan` all start their processes here. The doctor must work
where torch does not load, so nothing here imports it.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_CHILD_POLL_S, _TREE_POLL_S, _PARENT_POLL_S = 0.02, 0.05, 0.2
_KILL_WAIT_S = 5.0
_PR_SET_PDEATHSIG = 1
_FORWARDED_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGINT", "SIGUSR1")]
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_JOB_PREFIXES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "PACELINE_STATUS_FILE")


class ChildProcess:
    """A command that has been started.

    With `log_path`, it reads no input, and its output is appended to that file. Otherwise it shares this
    process's streams.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        cwd: str | Path | None = None,
        log_path: Path | None = None,
        new_session: bool = False,
    ) -> None:
        # A file, unlike a pipe, never fills up, and can be read while a stuck process holds it.
        with open(log_path, "ab") if log_path else contextlib.nullcontext() as log:
            self._log_path, self._log_start = log_path, log.tell() if log else 0
            self._popen = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL if log else None,
                stdout=log,
                stderr=log,
                start_new_session=new_session,
            )

    def supervise(self, reason_to_stop: Callable[[], T | None], *, kill_orphans: bool = False) -> T | None:
        """Wait for the process to exit and return None, or kill it when `reason_to_stop()` gives a reason.

        Its descendants are killed with it, as they are if an exception interrupts the wait. `kill_orphans`
        also kills those that outlive it, as torchrun's workers can. That means listing them at each poll.
        """
        descendants: set[psutil.Process] = set()
        try:
            while self._popen.poll() is None:
                if kill_orphans:
                    descendants |= _descendants(self._popen.pid)
                if (reason := reason_to_stop()) is not None:
                    return reason
                time.sleep(_TREE_POLL_S if kill_orphans else _CHILD_POLL_S)
            return None
        finally:
            if self._popen.poll() is None:
                descendants |= _descendants(self._popen.pid)
            _kill(descendants)
            self._popen.kill()
            # A process inside a hung driver may never die. psutil.wait_procs would take a zombie for alive.
            deadline = time.monotonic() + _KILL_WAIT_S
            while time.monotonic() < deadline and (
                self._popen.poll() is None or any(map(_is_alive, descendants))
            ):
                time.sleep(_CHILD_POLL_S)

    def wait(self) -> int:
        """Wait with no time limit, and return the exit code."""
        return self._popen.wait()

    def is_running(self) -> bool:
        return self._popen.poll() is None

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def resident_bytes(self) -> int:
        """Return the resident size of the process, or 0 if it cannot be read."""
        try:
            return psutil.Process(self._popen.pid).memory_info().rss
        except psutil.Error:
            return 0

    def output(self) -> str:
        """Return what this process has added to its log."""
        if self._log_path is None:
            return ""
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")


class SignalForwarder:
    """Runs commands one after another, and passes SIGTERM, SIGINT and SIGUSR1 on to the current one."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._child: ChildProcess | None = None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Catch the signals inside the block, so that one between two commands is not lost."""
        return _handling(_FORWARDED_SIGNALS, self._forward)

    def run(self, command: Sequence[str], *, env: Mapping[str, str], cwd: str | None) -> int:
        """Run the command to its end, and return its exit code."""
        # In this session it would get Ctrl-C twice, and the second cuts short torchrun's wait for a save.
        self._child = ChildProcess(command, env=env, cwd=cwd, new_session=True)
        if self.received:
            self._child.send_signal(self.received)
        return self._child.wait()

    def _forward(self, number: int, frame: object) -> None:
        self.received = signal.Signals(number)
        if self._child:
            self._child.send_signal(number)


class ProcessResult(NamedTuple):
    """How a command with a time limit ended. `exit_code` is None if it ran out of time."""

    exit_code: int | None
    output: str
    timeout_s: float

    def describe(self) -> str:
        """Say how it ended, in words that follow the command's name."""
        if self.exit_code is None:
            return f"did not finish in {self.timeout_s:g} s"
        if self.exit_code < 0:
            return f"was ended by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        return f"exited with code {self.exit_code}"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder for `run_python`. Inside the block SIGTERM raises, so that clean-up runs."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    with (
        _handling([signal.SIGTERM] if on_main_thread else [], lambda number, frame: sys.exit(128 + number)),
        tempfile.TemporaryDirectory(prefix="paceline-doctor-") as name,
    ):
        yield Path(name).absolute()


def run_python(
    arguments: Sequence[str], scratch: Path, timeout_s: float, variables: Mapping[str, str] | None = None
) -> ProcessResult:
    """Run Python on code that may crash or hang. It leaves no process, and no file outside `scratch`."""
    # PET_ variables are options to torchrun, and NCCL_COMM_ID is an address for NCCL to call.
    inherited = environment_for_one_process().items()
    env = {name: value for name, value in inherited if not name.startswith(("PET_", "NCCL_COMM_ID"))}
    if paths := env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    env |= {"TMPDIR": str(scratch), **(variables or {})}
    child = ChildProcess([sys.executable, *arguments], env=env, cwd=scratch, log_path=scratch / "output")
    deadline = time.monotonic() + timeout_s
    timed_out = child.supervise(lambda: time.monotonic() >= deadline or None, kill_orphans=True)
    return ProcessResult(None if timed_out else child.wait(), child.output(), timeout_s)


def run_torchrun(arguments: Sequence[str], ranks: int, scratch: Path, timeout_s: float) -> ProcessResult:
    """Run a worker on local ranks as `run_python` does, on loopback alone. They must meet by a FileStore."""
    # torchrun's TCP store listens on every interface, whatever address it is given, so files stand in.
    options = [
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={scratch / 'rendezvous'}",
    ]
    interface = "lo" if sys.platform == "linux" else "lo0"
    variables = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_OOB_NET_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_DEBUG": "WARN",
        "OMP_NUM_THREADS": "1",
    }
    return run_python(["-m", "torch.distributed.run", *options, *arguments], scratch, timeout_s, variables)


def environment_for_one_process() -> dict[str, str]:
    """Return this process's environment without the variables that would make a child a rank of its job."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _JOB_VARIABLES and not name.startswith(_JOB_PREFIXES)
    }


def end_with_parent(parent_pid: int | None = None, *, gracefully: bool = False) -> None:
    """Make this process end when its parent does, even if the parent gets SIGKILL.

    With no arguments, Linux kills it at that moment, even if it is stuck. That suits a rank, which torchrun
    starts in a session of its own.

    A parent that hands down its id is watched by a thread instead. That works on any system, and notices a
    parent that has died already. The thread kills this process's descendants and exits, or with `gracefully`
    sends it SIGTERM, which lets a job save first.
    """
    if parent_pid is None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        return

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_S)
        if gracefully:
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            _kill(_descendants(os.getpid()))
            os._exit(1)

    threading.Thread(target=watch, name="paceline-parent", daemon=True).start()


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


def _descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return set()


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False

"""A process that pays for the slow imports once, then forks ranks on request.

It starts neither CUDA nor a thread, because neither survives a fork.
"""

import contextlib
import gc
import importlib
import io
import os
import signal
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection, Pipe
from typing import Any

import rich.console
import rich.table
import torch.distributed as dist

import paceline
from harness import rank
from paceline.report.html import templates

PRELOADED_MODULES = (
    "torch.distributed",
    "torch.distributed.run",
    "torch._dynamo",  # Optimizers import it on first use.
    "torch.distributed.tensor",  # torch.testing.assert_close imports it.
    "torch.utils.flop_counter",
    "torch.utils.serialization",
    "encodings.idna",
    "numpy.ctypeslib",
    "pynvml",
    "pytest",
    "safetensors.torch",
    "tensorboard.compat.proto.event_pb2",
    "tensorboard.summary.writer.record_writer",
)


class Zygote:
    """The test process's handle on a zygote, which starts with the first request."""

    def __init__(self, env: dict[str, str], libraries: tuple[str, ...] = ()) -> None:
        self._env, self._libraries = env, libraries
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, spec: rank.RankSpec) -> int:
        """Start a rank and return its pid."""
        return self._request("fork", spec)

    def reap(self, pid: int) -> int | None:
        """Return the exit code of a rank that has ended (once only), or None while it runs."""
        return self._request("reap", pid)

    def kill(self, pid: int) -> int:
        """Kill and reap a rank, along with the processes it started, and return its exit code."""
        return self._request("kill", pid)

    def close(self) -> None:
        if self._process is not None:
            self._connection.close()
            self._process.wait()
            self._process = None

    def _request(self, action: str, argument: Any) -> Any:
        if self._process is None:
            self._start()
        try:
            self._connection.send((action, argument))
            return self._connection.recv()
        except BaseException:
            # An unread reply would answer the next request, so the next one gets a new zygote.
            self.close()
            raise

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            code = f"import sys; sys.path[:] = {sys.path!r}; from harness.zygote import serve; "
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"{code}serve({theirs.fileno()}, {self._libraries})"],
                env=self._env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )


def _warm_up() -> None:
    """Do once what each rank would otherwise do at its first run."""
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    for name in paceline.__all__:
        getattr(paceline, name)
    # torch looks for a backend among the entry points of all installed packages.
    for backend in filter(dist.is_backend_available, ("gloo", "nccl")):
        dist.BackendConfig(backend)
    # Every run ends with a report, and compiling its templates takes longer than most tests train.
    for name in templates().list_templates():
        templates().get_template(name)
    rich.console.Console(file=io.StringIO()).print(rich.table.Table("─"))


def serve(descriptor: int, libraries: tuple[str, ...]) -> None:
    """Answer requests until the test process hangs up, then kill the ranks that are left."""
    _warm_up()
    for name in libraries:
        with contextlib.suppress(ImportError):  # Only the tests that need it should fail.
            importlib.import_module(name)
    # Each rank would otherwise unregister all of torch's Python kernels as it exits.
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    # A collection in a rank would otherwise touch, and so copy, every page of these modules.
    gc.freeze()
    # startup/sitecustomize.py has raised this, but ranks should collect as often as a user's script does.
    gc.set_threshold(700)

    connection = Connection(descriptor)
    running: set[int] = set()

    def fork(spec: rank.RankSpec) -> int:
        pid = os.fork()
        if pid == 0:
            connection.close()
            rank.run(spec)
        running.add(pid)
        return pid

    def reap(pid: int, options: int = os.WNOHANG) -> int | None:
        ended, status = os.waitpid(pid, options)
        if not ended:
            return None
        running.remove(pid)
        return os.waitstatus_to_exitcode(status)

    def kill(pid: int) -> int | None:
        if pid not in running:
            return -signal.SIGKILL
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        return reap(pid, options=0)

    actions = {"fork": fork, "reap": reap, "kill": kill}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            action, argument = connection.recv()
            connection.send(actions[action](argument))
    for pid in list(running):
        kill(pid)
    os._exit(0)

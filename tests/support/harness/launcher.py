"""Launches ranks for one test and collects what became of them."""

import contextlib
import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pytest
import torch
import torch.distributed as dist

from harness.platforms import Platform
from harness.rank import DUMP_STACK_SIGNAL, RankSpec

LOOPBACK = "127.0.0.1"
POLL_INTERVAL_S = 0.01
STACK_DUMP_WAIT_S = 0.5

# A value of None removes the variable.
Variables = Mapping[str, object]


@dataclass(frozen=True)
class Outcome:
    """How one rank ended. A rank that died without raising has only its `exit_code` to show it."""

    exit_code: int  # The negated signal number, for a rank that a signal ended.
    output: str
    seconds: float
    value: Any = None
    error: str | None = None  # "TypeName: message"
    traceback: str | None = None


class Launcher:
    """Runs functions and scripts on fresh ranks of one platform, in the folder `cwd`."""

    def __init__(self, platform: Platform, cwd: Path, may_share: bool = False) -> None:
        """With `may_share`, forked ranks share GPUs over gloo where there are too few."""
        self._may_share = may_share
        self._platform = platform
        self._cwd = cwd
        self.simulated = platform.simulated
        self.has_devices_for = platform.has_devices_for

    def __call__(
        self,
        fn: Callable[..., Any],
        /,
        world: int = 1,
        *args: Any,
        until: Collection[int] | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """Like `outcomes`, but return each rank's value, and fail the test if a rank raises or dies."""
        __tracebackhide__ = True
        outcomes = self.outcomes(fn, world, *args, until=until, **kwargs)
        awaited = range(world) if until is None else until
        if any(outcomes[rank].exit_code != 0 for rank in awaited):
            pytest.fail(f"A rank failed.\n{_describe(outcomes)}", pytrace=False)
        return [outcome.value for outcome in outcomes]

    def outcomes(
        self,
        fn: Callable[..., Any],
        /,
        world: int = 1,
        *args: Any,
        env: Variables | Sequence[Variables] | None = None,
        timeout_s: float = 60,
        values: bool = True,
        until: Collection[int] | None = None,
        **kwargs: Any,
    ) -> list[Outcome]:
        """Run the module-level function `fn(*args, **kwargs)` on `world` fresh processes.

        `env` holds variables for all ranks, or one mapping for each. A rank's failure leaves the others
        running; with `until`, they are killed once the listed ranks have ended. The test fails if an
        awaited rank outlives `timeout_s`. `values=False` lets simulated kernels compute nothing.
        """
        __tracebackhide__ = True
        self._platform.require(1 if self._may_share else world)
        overrides = env if isinstance(env, Sequence) else [env or {}] * world
        call = pickle.dumps((self._platform.adapted(fn, world), args, kwargs))
        with _scratch_folder() as scratch, _torchrun_variables(world) as placements:
            shared = self._platform.environment(world, scratch, values)
            specs = [
                self._spec(call, _overridden(shared | placement, override), scratch, rank)
                for rank, (placement, override) in enumerate(zip(placements, overrides, strict=True))
            ]
            outcomes, late = self._supervise(specs, set(range(world) if until is None else until), timeout_s)
        if late:
            pytest.fail(f"Ranks {late} still ran after {timeout_s} s.\n{_describe(outcomes)}", pytrace=False)
        return outcomes

    def script(
        self,
        path: str | Path,
        *argv: object,
        ranks: int | None = None,
        env: Variables | None = None,
        timeout_s: float = 120,
        torchrun_args: Sequence[str] = (),
        values: bool = True,
    ) -> subprocess.CompletedProcess[str]:
        """Run `python path`, or torchrun if `ranks` is given. The result's stdout includes stderr.

        The script always gets new interpreters. torchrun itself is forked, which spares it importing torch.
        """
        __tracebackhide__ = True
        world = ranks or 1
        self._platform.require(world)
        arguments = [str(path), *map(str, argv)]
        with _scratch_folder() as scratch:
            variables = _overridden(self._platform.environment(world, scratch, values), env or {})
            if ranks is None:
                exit_code, text = self._run_python(arguments, variables, scratch, timeout_s)
            else:
                arguments = [*_torchrun_options(ranks), *torchrun_args, *arguments]
                exit_code, text = self._run_torchrun(arguments, variables, scratch, timeout_s)
        if exit_code is None:
            pytest.fail(f"{path} still ran after {timeout_s} s.\n{text}", pytrace=False)
        return subprocess.CompletedProcess(arguments, exit_code, text)

    def _run_python(
        self, arguments: list[str], env: dict[str, str], scratch: Path, timeout_s: float
    ) -> tuple[int | None, str]:
        """Return the exit code, which is None after a timeout, and the output."""
        # A file, unlike a pipe, lets us return while an orphaned child still holds it open.
        with open(scratch / "output", "ab") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)
        finally:
            if (exit_code := process.poll()) is None:
                _kill_descendants(process.pid)
                process.kill()
                process.wait()
        return exit_code, (scratch / "output").read_text(errors="replace")

    def _run_torchrun(
        self, arguments: list[str], env: dict[str, str], scratch: Path, timeout_s: float
    ) -> tuple[int | None, str]:
        spec = self._spec(pickle.dumps((_torchrun, (arguments,), {})), env, scratch, 0)
        (ended,), late = self._supervise([spec], {0}, timeout_s, is_torchrun=True)
        return None if late else ended.exit_code, ended.output + (ended.traceback or "")

    def _spec(self, call: bytes, env: dict[str, str], scratch: Path, rank: int) -> RankSpec:
        return RankSpec(
            call=call,
            env=env,
            cwd=self._cwd,
            import_path=sys.path,
            output_file=scratch / f"output-{rank}",
            result_file=scratch / f"result-{rank}",
            simulated=self.simulated,
        )

    def _supervise(
        self, specs: list[RankSpec], awaited: set[int], timeout_s: float, is_torchrun: bool = False
    ) -> tuple[list[Outcome], list[int]]:
        """Run the ranks, and return their outcomes and the awaited ranks that ran out of time."""
        zygote = self._platform.zygote
        running: dict[int, int] = {}
        endings: dict[int, tuple[int, float]] = {}
        started = time.monotonic()
        try:
            for rank, spec in enumerate(specs):
                spec.output_file.touch()
                running[rank] = zygote.fork(spec)
            # The first fork waits for the zygote's imports, which are not the test's time.
            started = time.monotonic()
            while awaited & running.keys() and time.monotonic() - started < timeout_s:
                _wait_for_an_exit(running.values(), started + timeout_s - time.monotonic())
                for rank, pid in list(running.items()):
                    if (exit_code := zygote.reap(pid)) is not None:
                        endings[rank] = exit_code, time.monotonic() - started
                        del running[rank]
            if late := sorted(awaited & running.keys()):
                for pid in running.values():
                    os.kill(pid, DUMP_STACK_SIGNAL)
                time.sleep(STACK_DUMP_WAIT_S)
        finally:
            for rank, pid in running.items():
                if is_torchrun:
                    _kill_descendants(pid)
                endings[rank] = zygote.kill(pid), time.monotonic() - started
        return [_read_outcome(spec, *endings[rank]) for rank, spec in enumerate(specs)], late


def _wait_for_an_exit(pids: Collection[int], timeout_s: float) -> None:
    """Sleep until one of the processes has ended or, where the system cannot tell, for a moment."""
    with contextlib.ExitStack() as descriptors:
        try:
            exits = select.poll()
            for pid in pids:
                descriptors.callback(os.close, descriptor := os.pidfd_open(pid))
                exits.register(descriptor, select.POLLIN)
            exits.poll(max(0.0, 1000 * timeout_s))
        except (AttributeError, OSError):
            time.sleep(POLL_INTERVAL_S)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A folder outside the test's own, which should hold only what the code under test wrote."""
    with tempfile.TemporaryDirectory(prefix="launch-", ignore_cleanup_errors=True) as name:
        yield Path(name)


@contextlib.contextmanager
def _torchrun_variables(world: int) -> Iterator[list[dict[str, str]]]:
    """Play torchrun's agent: host a store, and give each rank the variables that lead to it."""
    if world == 1:
        yield [{}]
        return
    # Left to open its own socket, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    common = {
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "GROUP_RANK": "0",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    try:
        yield [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]
    finally:
        del store


def _torchrun_options(ranks: int) -> list[str]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return [f"--nproc-per-node={ranks}", f"--master-addr={LOOPBACK}", f"--master-port={port}"]


def _torchrun(arguments: list[str]) -> None:
    from torch.distributed import run

    run.main(arguments)


def _overridden(env: dict[str, str], overrides: Variables) -> dict[str, str]:
    return {name: str(value) for name, value in {**env, **overrides}.items() if value is not None}


def _kill_descendants(pid: int) -> None:
    # torchrun gives each worker its own process group, so killing one group would miss them.
    with contextlib.suppress(psutil.NoSuchProcess):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()


def _read_outcome(spec: RankSpec, exit_code: int, seconds: float) -> Outcome:
    result = {}
    if spec.result_file.exists():
        result = torch.load(spec.result_file, map_location="cpu", weights_only=False)
    return Outcome(exit_code, spec.output_file.read_text(errors="replace"), seconds, **result)


def _describe(outcomes: list[Outcome]) -> str:
    return "\n".join(
        f"--- rank {rank}: exit code {outcome.exit_code} after {outcome.seconds:.1f} s ---\n"
        f"{outcome.output}{outcome.traceback or ''}"
        for rank, outcome in enumerate(outcomes)
    )

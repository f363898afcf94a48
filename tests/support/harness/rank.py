"""What a forked rank does: take on its variables and files, call the function, and save the result."""

import atexit
import contextlib
import faulthandler
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy
import torch

from gpusim.adapt import adapt_torch
from paceline.sync.transports import shared

# A real-time signal, so that the code under test keeps SIGUSR1 and SIGUSR2.
DUMP_STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF)


@dataclass(frozen=True)
class RankSpec:
    """What the zygote needs to start one rank."""

    call: bytes  # A pickled (fn, args, kwargs): loading it imports modules, which only the rank may do.
    env: dict[str, str]
    cwd: Path
    import_path: list[str]
    output_file: Path
    result_file: Path
    simulated: bool


def run(spec: RankSpec) -> NoReturn:
    exit_code = 1
    try:
        _set_up(spec)
        exit_code = _call_and_save(spec)
        _run_exit_hooks()
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)


def _set_up(spec: RankSpec) -> None:
    os.setsid()
    output = os.open(spec.output_file, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable(output)
    faulthandler.register(DUMP_STACK_SIGNAL, output)
    os.environ.clear()
    os.environ.update(spec.env)
    os.chdir(spec.cwd)
    sys.path[:] = spec.import_path
    sys.argv[:] = ["rank"]
    _share_one_core()
    # Ranks that inherited one generator state would agree by accident, and hide a missing broadcast.
    random.seed()
    numpy.random.seed()
    torch.default_generator.seed()


def _share_one_core() -> None:
    """Keep this launch's ranks on one core, if pytest's workers have no more than a core each.

    Ranks in lockstep otherwise spend a third of their time in spinning, and in waking each other's cores.
    """
    if sys.platform != "linux":
        return
    cores = sorted(os.sched_getaffinity(0))
    if int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) < len(cores):
        return
    worker = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        os.sched_setaffinity(0, [cores[worker % len(cores)]])
        shared._SPINS = 1
        # gloo's thread spins on a connection's lock, so it must not preempt the thread that holds it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _call_and_save(spec: RankSpec) -> int:
    try:
        _save(spec, value=_call(spec))
    except BaseException as error:
        exit_code = _exit_code(error)
        if exit_code == 0:
            _save(spec, value=None)
        else:
            _save(spec, error=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
        return exit_code
    return 0


def _call(spec: RankSpec) -> Any:
    if spec.simulated:
        adapt_torch()
    fn, args, kwargs = pickle.loads(spec.call)
    return fn(*args, **kwargs)


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 1


def _save(spec: RankSpec, **result: Any) -> None:
    # The rename keeps a rank that is killed while writing from leaving half a result.
    partial = spec.result_file.with_suffix(".partial")
    torch.save(result, partial)
    partial.rename(spec.result_file)


def _run_exit_hooks() -> None:
    """Do what a program can observe of a normal exit, without the slow teardown of torch's modules."""
    threading._shutdown()
    atexit._run_exitfuncs()

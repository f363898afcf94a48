"""Starts Python commands as forks, which saves the seconds that each takes to import torch.

A fork is still a real process, with its own session, signals, environment and exit code. So torchrun and its
workers behave as usual. Only the modules are not fresh, so the parent must not have begun a run or used CUDA.
"""

import atexit
import contextlib
import gc
import importlib
import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import partial

_start = subprocess.Popen.__init__


def enable():
    """Fork each `sys.executable` that this process or its forks start. Call it on a rank or in torchrun."""
    # torchrun may have imported the class by now, so to replace that would miss its workers.
    subprocess.Popen.__init__ = _start_or_fork


def run(*arguments):
    """Run `python ARGUMENTS` as a fork. The result's stdout includes stderr."""
    enable()
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _preload():
    """Import what every training script needs."""
    importlib.import_module("torch._dynamo")  # Optimizers import it on first use.
    paceline = importlib.import_module("paceline")
    for name in paceline.__all__:
        getattr(paceline, name)
    # A collection in a fork would otherwise touch, and so copy, every page of these modules.
    gc.freeze()


def _start_or_fork(popen, args, *others, **options):
    if args[0] == sys.executable:
        _preload()
        # Popen calls it once the streams, folder and session are set up. It never returns to the exec.
        options["preexec_fn"] = partial(_run_and_exit, list(args), dict(options.get("env") or os.environ))
    _start(popen, args, *others, **options)


def _run_and_exit(command, env):
    exit_code = 1
    try:
        _forget_the_parent(env)
        _run_as_python(command)
        exit_code = 0
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            exit_code = ending.code or 0
        else:
            print(ending.code, file=sys.stderr)
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            threading._shutdown()
            atexit._run_exitfuncs()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(exit_code)


def _forget_the_parent(env):
    import numpy
    import torch
    from hydra.core.global_hydra import GlobalHydra

    # Popen returns once its pipe closes. The numbers stay taken, since inherited objects may yet close them.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, nothing}:
        os.dup2(nothing, descriptor, inheritable=False)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    logging.getLogger().handlers.clear()
    GlobalHydra.instance().clear()
    atexit._clear()
    numpy.random.seed()
    torch.default_generator.seed()
    gc.enable()


def _run_as_python(command):
    sys.orig_argv = command
    words = command[2:] if command[1] == "-u" else command[1:]
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")

"""`paceline.launch`, which runs a function under torchrun, and the worker that torchrun starts for it.

The function travels in a file, and by value, since a notebook's cannot be imported. Each rank is a fresh
interpreter, so it does not matter whether the caller has used CUDA.
"""

import codecs
import contextlib
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from paceline.distributed.launch import Launch, tell_torchrun
from paceline.errors import ConfigError, PacelineError, PeerError
from paceline.hydra.entry import EntryPoint, Task, config_from
from paceline.hydra.overrides import check_overrides
from paceline.loopback import PARENT_VARIABLE
from paceline.processes import ChildProcess, environment_for_one_process
from paceline.report.assembly import load_run
from paceline.report.html import is_notebook, show_inline
from paceline.run import Run
from paceline.settings import check_integer

_FOLDER_VARIABLE = "PACELINE_LAUNCH"
_ENTRY_FILE, _RESULT_FILE, _DIR_FILE, _LOG_FILE = "entry", "result", "run_dir", "output"
_POLL_S = 0.05


def launch(train: Task, ranks: int | None = None, overrides: Iterable[str] = ()) -> Any:
    """Run `train(run, cfg)` in one process for each GPU, or in `ranks` of them, and return rank 0's result.

    `overrides` are the command line's. Tensors in the result arrive on the CPU. If a rank raises an error, so
    does this call.
    """
    if not callable(train):
        raise PacelineError(f"paceline.launch got a {type(train).__name__}. Give it a train(run, cfg).")
    if Launch.read().size > 1 or _FOLDER_VARIABLE in os.environ:
        raise PacelineError(
            "paceline.launch starts ranks, and this process already is one. Run the script with python, "
            'and keep the call under `if __name__ == "__main__":` if the script is imported.'
        )
    ranks = (torch.cuda.device_count() or 1) if ranks is None else check_integer("ranks", ranks, least=1)
    entry, arguments = getattr(train, "entry", None) or EntryPoint.of(train), check_overrides(overrides)
    if entry.config_name == "paceline" and not any(each.startswith("-") for each in arguments):
        config_from(arguments)  # A typo need not wait for the ranks to start.
    with tempfile.TemporaryDirectory(prefix="paceline-launch-") as name:
        (folder := Path(name)).joinpath(_ENTRY_FILE).write_bytes(_pickled(entry))
        exit_code = _run_ranks(folder, ranks, arguments)
        if is_notebook() and (folder / _DIR_FILE).exists():
            with contextlib.suppress(PacelineError):
                show_inline(load_run(_load(folder / _DIR_FILE)))
        if exit_code or not (folder / _RESULT_FILE).exists():
            raise _first_error(folder, exit_code)
        return _load(folder / _RESULT_FILE)


def _pickled(entry: EntryPoint) -> bytes:
    try:
        return bytes(cloudpickle.dumps(entry))
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(
            f"The function cannot be sent to the ranks: {error}. It takes along every global variable that "
            "it uses, so make that object inside the function."
        ) from error


def _run_ranks(folder: Path, ranks: int, arguments: list[str]) -> int:
    """Run torchrun, and copy its output to this process's, which a notebook shows."""
    variables = {
        _FOLDER_VARIABLE: str(folder),
        PARENT_VARIABLE: str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8",
    }
    env = environment_for_one_process() | variables
    env.pop("MPLBACKEND", None)  # A kernel's is for the kernel alone.
    torchrun = [
        sys.executable,
        "-m",
        "paceline.loopback",
        f"--nproc-per-node={ranks}",
        "-m",
        "paceline.launching",
    ]
    child = ChildProcess([*torchrun, *arguments], env=env, log_path=folder / _LOG_FILE, new_session=True)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with open(folder / _LOG_FILE, "rb") as output:

        def copy_output() -> None:
            print(decoder.decode(output.read()), end="", flush=True)

        try:
            while child.is_running():
                copy_output()
                time.sleep(_POLL_S)
        except KeyboardInterrupt:
            # The ranks save a checkpoint first. Another interrupt kills them.
            child.send_signal(signal.SIGTERM)
            child.supervise(copy_output, kill_orphans=True)
            raise
        finally:
            copy_output()
    return child.wait()


def _first_error(folder: Path, exit_code: int) -> BaseException:
    """Return the error of the rank that failed first, with its traceback as a note."""
    errors = []
    for path in sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns):
        with contextlib.suppress(Exception):
            errors.append(_load(path))
    ended = PacelineError(f"The ranks have ended with code {exit_code} and no result. Their output is above.")
    return min(errors, key=lambda error: isinstance(error, PeerError), default=ended)


def _save(value: object, path: Path) -> None:
    torch.save(value, partial := path.with_name(f"partial-{path.name}"), pickle_module=cloudpickle)
    partial.replace(path)


def _load(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False)


def _work(folder: Path) -> None:
    """Run the function on this rank, and leave its result or its error in the folder."""
    rank, results = os.environ.get("RANK"), []

    def task(run: Run, cfg: Any) -> Any:
        if rank == "0":
            _save(run.dir, folder / _DIR_FILE)
        results.append(entry.task(run, cfg))
        return results[0]

    try:
        entry = pickle.loads((folder / _ENTRY_FILE).read_bytes())
        replace(entry, task=task).run(sys.argv[1:])
        # Only now does a returned model hold the weights of the final sync. A trial has no rank.
        if rank == "0":
            _save(results[0], folder / _RESULT_FILE)
    except Exception as error:
        tell_torchrun(error)
        if rank is None:
            raise
        _save_error(error, rank, folder / f"error-{rank}")
        sys.exit(1)


def _save_error(error: Exception, rank: str, path: Path) -> None:
    shown = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = PacelineError(f"{type(error).__name__}: {error}")
    if not isinstance(error, PacelineError):
        copy.__notes__ = [f"It was raised on rank {rank}:\n{shown}"]
    _save(copy, path)


if __name__ == "__main__":
    _work(Path(os.environ[_FOLDER_VARIABLE]))

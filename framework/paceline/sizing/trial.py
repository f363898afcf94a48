"""A trial: the user's own command, run again in a fresh process and ended after a few batches."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from paceline.records.files import read_json, write_json
from paceline.world.launch import environment_for_one_process

_VARIABLE = "PACELINE_TRIAL"
_RESULT_FILE = "result.json"


class TrialFailed(Exception):
    """Why a trial gave no result."""


@dataclass(frozen=True)
class Trial:
    """What the child process is asked to do. Its run writes into a folder that is thrown away."""

    folder: str
    parent_pid: int

    @classmethod
    def of_this_process(cls) -> "Trial | None":
        text = os.environ.get(_VARIABLE)
        return cls(**json.loads(text)) if text else None

    def end_with_parent(self) -> None:
        def watch() -> None:
            while os.getppid() == self.parent_pid:
                time.sleep(0.2)
            os._exit(1)

        threading.Thread(target=watch, name="paceline-trial", daemon=True).start()

    def report(self, result: dict[str, Any]) -> None:
        write_json(Path(self.folder, _RESULT_FILE), result)


def own_command() -> list[str] | None:
    """None in a notebook or a shell, where no script would run again."""
    arguments = sys.orig_argv[1:]
    interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    return None if interactive or sys.argv[0] in ("", "-") or not arguments else [sys.executable, *arguments]


def _starting_folder() -> str | None:
    """Where a script with a relative path was started, which it may since have left."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return script.removesuffix(sys.argv[0]) or None if script.endswith(os.sep + sys.argv[0]) else None


def run_trial(
    command: Sequence[str], log_path: Path, timeout_s: float, while_waiting: Callable[[], None]
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="paceline-trial-") as folder, open(log_path, "wb") as output:
        request = json.dumps(vars(Trial(folder, os.getpid())))
        environment = environment_for_one_process() | {_VARIABLE: request}
        child = subprocess.Popen(
            command,
            cwd=_starting_folder(),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        deadline = time.monotonic() + timeout_s
        try:
            while child.poll() is None:
                if time.monotonic() > deadline:
                    raise TrialFailed(f"it had not run a few batches after {timeout_s:g} s")
                while_waiting()
                time.sleep(0.05)
        finally:
            _end(child)
        if not Path(folder, _RESULT_FILE).exists():
            lines = log_path.read_text(errors="replace").strip().splitlines()
            raise TrialFailed(f"it ended with code {child.returncode}" + (f" ({lines[-1]})" if lines else ""))
        return read_json(Path(folder, _RESULT_FILE))


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for worker in psutil.Process(child.pid).children(recursive=True):
                worker.kill()
        child.kill()
        child.wait()

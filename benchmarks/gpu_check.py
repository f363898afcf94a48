"""Check Paceline on this machine's GPUs in under 8 minutes, and write the results to a Markdown file.

This process never imports torch, so it keeps to its deadlines even where a driver hangs.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchlib.launching import ROOT, SIMULATOR, import_path

NO_GPU_EXIT_CODE = 3
# Each stage's seconds, in their order. A stage also gets whatever the earlier ones have left.
ALLOWANCES_S = {
    "machine": 25,
    "nccl": 60,
    "memory": 45,
    "finder": 65,
    "budget": 55,
    "tests-alone": 75,
    "tests": 145,
}
_WRITE_PERIOD_S = 1.0
_LOG_LINES = 60


@dataclass
class Stage:
    """A command that prints Markdown, and its outcome. Its stderr is shown only if it does not pass."""

    name: str
    command: Sequence[str]
    allowance_s: float
    outcome: str = "not run"
    seconds: float | None = None
    text: str = ""
    log: str = ""

    def row(self) -> str:
        counts = Counter(re.findall(r"^- (passed|FAILED|skipped)\b", self.text, re.MULTILINE))
        tests = ", ".join(f"{count} {word.lower()}" for word, count in sorted(counts.items()))
        seconds = "" if self.seconds is None else f"{self.seconds:.0f}"
        return f"| {self.name} | {self.outcome} | {seconds} | {tests} |"

    def section(self) -> str:
        tail = self.log.splitlines()[-_LOG_LINES:] if self.outcome not in ("passed", "running") else []
        log = "\n".join(["The end of its log:", "", "~~~~", *tail, "~~~~"]) if tail else ""
        return "\n\n".join(filter(None, [f"## {self.name}: {self.outcome}", self.text.strip(), log]))


def write_results(path: Path, title: str, stages: Sequence[Stage]) -> None:
    table = ["| Stage | Outcome | Seconds | Tests |", "|---|---|---|---|", *(stage.row() for stage in stages)]
    sections = [stage.section() for stage in stages if stage.seconds is not None]
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text("\n\n".join([f"# {title}", "\n".join(table), *sections]) + "\n", encoding="utf-8")
    partial.replace(path)


def run_stage(stage: Stage, deadline_s: float, env: Mapping[str, str], save: Callable[[], None]) -> None:
    """Run the stage's command until it ends or `deadline_s` has passed, and call `save` every second."""
    started_s = time.monotonic()
    # Files, unlike pipes, can be read while an orphaned rank still holds them open.
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        text, log = Path(folder, "text"), Path(folder, "log")

        def note(outcome: str) -> None:
            stage.outcome, stage.seconds = outcome, time.monotonic() - started_s
            stage.text, stage.log = (path.read_text("utf-8", "replace") for path in (text, log))
            save()

        with text.open("ab") as stdout, log.open("ab") as stderr:
            # In a session of its own it misses Ctrl-C, and so is still there to lead to its descendants.
            process = subprocess.Popen(
                stage.command,
                env={**env, "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        outcome = "interrupted"
        try:
            while process.poll() is None and (left_s := started_s + deadline_s - time.monotonic()) > 0:
                note("running")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(min(left_s, _WRITE_PERIOD_S))
            outcomes = {None: "cut short", 0: "passed", NO_GPU_EXIT_CODE: "no GPU"}
            outcome = outcomes.get(process.returncode, "failed")
        finally:
            if process.returncode is None:
                _kill_with_descendants(process)
            note(outcome)


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    # torchrun gives each worker its own process group, so killing one group would miss them.
    family = [root := psutil.Process(process.pid), *root.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    # A process that is stuck in the driver does not die, and must not hold up the next stage.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(1)


def check(stages: Sequence[Stage], path: Path, title: str, env: Mapping[str, str]) -> int:
    """Run the stages within the sum of their allowances, and return the exit code."""
    due_s = time.monotonic()
    for stage in stages:
        due_s += stage.allowance_s
        print(f"{stage.name}: ", end="", flush=True)
        run_stage(stage, due_s - time.monotonic(), env, lambda: write_results(path, title, stages))
        print(f"{stage.outcome} after {stage.seconds:.0f} s", flush=True)
        if stage.outcome == "no GPU":
            print(stage.text.strip())
            return NO_GPU_EXIT_CODE
    print(f"The results are in {path}.")
    return int(any(stage.outcome != "passed" for stage in stages))


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"only these: {', '.join(ALLOWANCES_S)}")
    parser.add_argument(
        "-k", metavar="EXPRESSION", default="", help="only the tests that match, as in pytest"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=8, help="scales every deadline; default: 8")
    parser.add_argument("--simulated", type=int, metavar="GPUS", help="rehearse on simulated devices")
    options = parser.parse_args(arguments)
    for name in options.stages:
        if name not in ALLOWANCES_S:
            parser.error(f"There is no stage {name}. Choose from: {', '.join(ALLOWANCES_S)}.")
    if not 0 < options.minutes < float("inf"):
        parser.error(f"--minutes {options.minutes:g} is not allowed. Give a number above 0, such as 8.")
    if options.simulated is not None and not 1 <= options.simulated <= 16:
        parser.error(f"--simulated {options.simulated} is not allowed. Give a number of GPUs from 1 to 16.")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"--output {options.output} cannot be written. Name a file in a folder that exists.")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    # Paceline is imported from this tree, so it need not be installed.
    env = os.environ | import_path(ROOT / "framework") | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    worker = [sys.executable, str(ROOT / "benchmarks" / "gpu" / "stages.py")]
    if options.simulated:
        worker = [*SIMULATOR, *worker]
        env["GPUSIM_DEVICES"] = str(options.simulated)
        env.pop("CUDA_VISIBLE_DEVICES", None)
    chosen = {
        name: seconds
        for name, seconds in ALLOWANCES_S.items()
        if name in ("machine", *(options.stages or ALLOWANCES_S))
    }
    scale = options.minutes / 8 * sum(ALLOWANCES_S.values()) / sum(chosen.values())
    stages = [Stage(name, [*worker, name, options.k], scale * seconds) for name, seconds in chosen.items()]
    is_simulated = options.simulated or "GPUSIM_DIR" in env
    title = "Paceline's GPU check" + (": simulated device" if is_simulated else "")
    return check(stages, options.output, title, env)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted. The file has the results so far.")

"""The `gpu` tests as stages of gpu_check.py, with a line of Markdown for each as soon as it has ended."""

import contextlib
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import TextIO

import pytest
import torch

from launching import HERE, GiB, is_installed

# These read NVML or fill a memory.limit. In a container, NVML cannot tell a process from its neighbours.
ALONE = {f"test_{name}.py" for name in ("memory_gpu", "exhaustion", "retry", "entry", "finder_script")}
_MOST_RANKS, _MOST_LANES = 3, 8
_LANE_BYTES = 2.5 * GiB
_FAILURE_LINES = 40


def files(alone: bool) -> list[Path]:
    """Only those that use the `cuda` fixture, since importing the others takes seconds."""
    return [
        path
        for path in sorted((HERE.parent / "tests").rglob("test_*.py"))
        if (path.name in ALONE) == alone and re.search(r"def test\w+\([^)]*\bcuda\b", path.read_text("utf-8"))
    ]


def lanes_for(cores: int, device_bytes: int) -> int:
    """How many tests run side by side. Most of a test's time goes in starting CUDA, on the host."""
    return max(1, min(cores // 2, int(device_bytes // _LANE_BYTES), _MOST_LANES))


class Lines:
    """A pytest plugin."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.passed = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report, f" in {report.duration:.0f} s")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report, "")

    def _write(self, report: pytest.TestReport | pytest.CollectReport, took: str) -> None:
        self.passed += report.passed
        if report.failed:
            tail = "\n".join(report.longreprtext.splitlines()[-_FAILURE_LINES:])
            line = f"- FAILED{took}: `{report.nodeid}`\n\n{textwrap.indent(tail, ' ' * 6)}\n"
        elif report.skipped:
            line = f"- skipped: `{report.nodeid}` ({report.longrepr[2].removeprefix('Skipped: ')})"
        else:
            line = f"- passed{took}: `{report.nodeid}`"
        print(line, file=self._stream, flush=True)


def run(alone: bool, expression: str) -> bool:
    """False if a test fails, or if none was chosen by name and none passes."""
    gpus, lanes = torch.cuda.device_count(), 1
    if not alone and is_installed("xdist", "Running tests side by side"):
        lanes = lanes_for(len(os.sched_getaffinity(0)), torch.cuda.get_device_properties(0).total_memory)
    # CUDA starts more slowly for each GPU that a process can see.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:_MOST_RANKS])
    print(f"{lanes} at a time{f', of those that match `{expression}`' * bool(expression)}.\n", flush=True)

    lines = Lines(os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8"))
    arguments = ["-m", "gpu", "-k", expression, "-v", "--tb=short", "--no-summary"]
    arguments += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    arguments += [f"--numprocesses={lanes}"] if lanes > 1 else []
    with contextlib.redirect_stdout(sys.stderr):
        exit_code = pytest.main([*arguments, *map(str, files(alone))], [lines])
    if expression:
        return exit_code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    return exit_code == pytest.ExitCode.OK and lines.passed > 0

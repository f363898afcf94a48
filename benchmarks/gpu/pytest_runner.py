"""Runs the `gpu` tests as stages of gpu_check.py, and prints a line of Markdown as each one ends."""

import contextlib
import os
import re
import sys
import textwrap
from pathlib import Path
from typing import TextIO

import pytest
import torch

from benchlib.launching import ROOT, GiB, is_installed

# The test files whose `gpu` tests run one at a time, because they read NVML or fill a memory.limit. In a
# container, NVML cannot tell a process from its neighbours.
ALONE = {
    "test_memory_gpu.py",
    "test_oom.py",
    "test_retry.py",
    "test_entry.py",
    "test_sizes.py",
}
_MOST_RANKS, _MOST_WORKERS = 3, 8
_WORKER_BYTES = 2.5 * GiB
_FAILURE_LINES = 40


def files(alone: bool) -> list[Path]:
    """Return the test files of one stage. Only those with `gpu` tests count, since imports take seconds."""
    uses_gpus = re.compile(r"def \w+\([^)]*\bcuda[,:)]|\bRealGpus\b|\bmark\.gpu\b")
    paths = sorted((ROOT / "tests").rglob("test_*.py"))
    paths = [path for path in paths if uses_gpus.search(path.read_text("utf-8"))]
    if missing := ALONE - {path.name for path in paths}:
        raise LookupError(
            f"No file under tests/ with GPU tests is named {' or '.join(sorted(missing))}. "
            f"Update ALONE in {__file__}."
        )
    return [path for path in paths if (path.name in ALONE) == alone]


def workers_for(cores: int, device_bytes: int) -> int:
    """Return how many tests run side by side. Most of a test's time goes in starting CUDA, on the host."""
    return max(1, min(cores // 2, int(device_bytes // _WORKER_BYTES), _MOST_WORKERS))


class MarkdownReporter:
    """A pytest plugin that writes a list item for each test, with the cause of a failure."""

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
    """Run one stage's tests. Return False if one fails, or if none passes and `expression` is empty."""
    gpus, workers = torch.cuda.device_count(), 1
    if not alone and is_installed("xdist", "Running tests side by side"):
        workers = workers_for(len(os.sched_getaffinity(0)), torch.cuda.get_device_properties(0).total_memory)
    # CUDA starts more slowly for each GPU that a process can see.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:_MOST_RANKS])
    print(f"{workers} at a time{f', of those that match `{expression}`' * bool(expression)}.\n", flush=True)

    reporter = MarkdownReporter(os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8"))
    arguments = ["-m", "gpu", "-k", expression, "-v", "--tb=short", "--no-summary"]
    arguments += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    arguments += [f"--numprocesses={workers}"] if workers > 1 else []
    with contextlib.redirect_stdout(sys.stderr):
        exit_code = pytest.main([*arguments, *map(str, files(alone))], [reporter])
    if expression:
        return exit_code in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
    return exit_code == pytest.ExitCode.OK and reporter.passed > 0

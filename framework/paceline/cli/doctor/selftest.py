"""Runs the self-test of collectives under torchrun, and gathers what its ranks reported."""

import json
from typing import NamedTuple

from paceline.cli.doctor.probes import Facts
from paceline.processes import run_torchrun, scratch_folder

TIMEOUT_S = 120.0
WORKER = ["-m", "paceline.cli.doctor.selftest_worker"]
_SHOWN_LINES, _LINE_LENGTH = 6, 300


class SelfTestResult(NamedTuple):
    """How the self-test ended."""

    backend: str
    # Each rank's last report, which is empty if it made none.
    ranks: list[Facts]
    # How torchrun ended, if not well.
    problem: str | None
    error_lines: list[str]


def run_self_test(backend: str, size: int) -> SelfTestResult:
    with scratch_folder() as scratch:
        result = run_torchrun([*WORKER, backend, str(scratch), str(TIMEOUT_S)], size, scratch, TIMEOUT_S)
        files = [scratch / f"rank{rank}.json" for rank in range(size)]
        ranks: list[Facts] = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    if result.exit_code == 0 and all(rank.get("stage") == "done" for rank in ranks):
        return SelfTestResult(backend, ranks, None, [])
    return SelfTestResult(backend, ranks, result.describe(), _error_lines(ranks, result.output))


def _error_lines(ranks: list[Facts], output: str) -> list[str]:
    """Pick the few lines that best explain a failure."""
    # A rank's own error is likelier to be the cause than another's silence.
    lines = [f"rank {rank}: {report['error']}" for rank, report in enumerate(ranks) if "error" in report]
    if not lines:
        stages = enumerate(report.get("stage", "start-up") for report in ranks)
        lines = [f"rank {rank} stopped in {stage}" for rank, stage in stages if stage != "done"]
    marks = ("NCCL WARN", "Fatal Python") if any(ranks) else ("Error", "Fatal Python")
    printed = [line.strip() for line in output.splitlines() if any(mark in line for mark in marks)]
    return [
        line[:_LINE_LENGTH] for line in lines[:_SHOWN_LINES] + list(dict.fromkeys(printed))[:_SHOWN_LINES]
    ]

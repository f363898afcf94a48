"""Runs the checks in order, and prints each as it ends."""

import sys
from collections.abc import Callable

from paceline.cli.doctor import checks
from paceline.cli.doctor.machine import Machine
from paceline.cli.doctor.verdict import Verdict

_INDENT = " " * 22


def run_doctor() -> int:
    """Print the checks, and return the exit code: 1 if any failed."""
    machine = Machine()
    statuses = []
    for title, check in checks.CHECKS.items():
        verdict = _attempt(check, machine)
        statuses.append(verdict.status)
        _show(f"{verdict.status:<6}{title}".ljust(len(_INDENT)) + verdict.summary)
        for line in verdict.details:
            _show(f"{_INDENT}  {line}")
        if verdict.advice:
            _show(f"{_INDENT}Advice: {verdict.advice}")
    print(f"\n{statuses.count('ok')} ok, {statuses.count('note')} noted, {statuses.count('FAIL')} failed.")
    return int("FAIL" in statuses)


def _attempt(check: Callable[[Machine], Verdict], machine: Machine) -> Verdict:
    try:
        return check(machine)
    except Exception as error:
        return Verdict(
            "FAIL",
            f"The check itself stopped: {type(error).__name__}: {error}",
            "If that names nothing you can mend, report it as a bug in Paceline, with this output.",
        )


def _show(line: str) -> None:
    # Other users choose their processes' names, which must not steer this terminal.
    text = "".join(character if character.isprintable() else " " for character in line)
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)

"""Warns when a run may train something other than its script meant, and keeps that for the report."""

import logging
from typing import Any

from paceline.records.memory import Finding

log = logging.getLogger(__name__)

# The kind of every finding that a resumed run differs, or would differ, from one that was never stopped.
INEXACT = "inexact_resume"


class Findings:
    """Holds this rank's warnings about the script. docs/checks.md lists their kinds."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._found: dict[tuple[str, str], Finding] = {}
        self._logged: set[tuple[str, str]] = set()

    def warn(self, kind: str, message: str, subject: str = "", on_all_ranks: bool = False) -> None:
        """Log a warning and keep it, once for each kind and subject. It waits for no other rank.

        With `on_all_ranks`, every rank finds the same, and rank 0 speaks for them.
        """
        if (key := (kind, subject)) not in self._logged and not (on_all_ranks and self._rank):
            self._logged.add(key)
            self._found[key] = Finding(kind, None if on_all_ranks else self._rank, message)
            log.warning("%s", message)

    def all(self) -> list[Finding]:
        return list(self._found.values())

    def state_dict(self) -> dict[str, Any]:
        return {"found": [(*key, each.rank, each.message) for key, each in self._found.items()]}

    def load_state_dict(self, state: Any) -> None:
        """Add an earlier attempt's findings, which are still true of the steps that it took."""
        for kind, subject, rank, message in state["found"]:
            if (rank or 0) == self._rank:
                self._found.setdefault((kind, subject), Finding(kind, rank, message))

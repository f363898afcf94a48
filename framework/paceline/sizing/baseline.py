"""The single-device baseline that each rank's memory is compared with."""

import logging
from collections.abc import Sequence
from pathlib import Path

from paceline.records.folder import BASELINE_LOG
from paceline.records.memory import Finding
from paceline.records.shapes import restore
from paceline.records.snapshot import Baseline
from paceline.sizing.trial import TrialFailed, run_trial
from paceline.world.world import World

log = logging.getLogger(__name__)

# A short timeout_s is meant for syncs, and not for importing torch and loading data.
_LEAST_TIMEOUT_S = 120.0


def measure_baseline(
    world: World, command: Sequence[str] | None, run_dir: Path
) -> tuple[Baseline | None, list[Finding]]:
    """Rank 0 runs the trial, and the others wait on the host, so that it has the device to itself.

    A baseline that fails costs a column of the report, and never the training.
    """
    record, findings = None, []
    if world.rank == 0:

        def while_waiting() -> None:
            world.check()
            world.show_progress()

        try:
            if command is None:
                raise TrialFailed("only the first run of a script can be run again, and not a notebook")
            timeout_s = max(world.timeout_s, _LEAST_TIMEOUT_S)
            result = run_trial(command, run_dir / BASELINE_LOG, timeout_s, while_waiting)
            record = restore(Baseline, result)
        except (TrialFailed, OSError) as reason:
            see = f" See {BASELINE_LOG} in the run's folder." if command else ""
            findings.append(Finding("baseline", None, f"There is no baseline: {reason}.{see}"))
            log.warning("%s", findings[0].message)
    return world.gather(record)[0], findings

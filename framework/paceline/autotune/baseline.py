"""Measures the single-device baseline that each rank's memory is compared with."""

import logging
from collections.abc import Sequence
from pathlib import Path

from paceline.autotune.trial import Trial, run_trial
from paceline.distributed.group import Group
from paceline.records.folder import BASELINE_LOG
from paceline.records.memory import Finding
from paceline.records.summary import Baseline

log = logging.getLogger(__name__)

NO_COMMAND = (
    "only the first run of a script under python or torchrun can be run again, and not a notebook, nor a "
    "script that starts its own ranks, as with mp.spawn"
)


def measure_baseline(
    world: Group, command: Sequence[str] | None, trial: Trial, run_dir: Path
) -> tuple[Baseline | None, list[Finding]]:
    """Run the trial on rank 0. The others wait on the host, so that it has the device to itself.

    A baseline that fails costs a column of the report, and never the training.
    """
    baseline, findings = None, []
    if world.rank == 0:
        reason: object = NO_COMMAND
        try:
            if command is not None:
                log_path = run_dir / BASELINE_LOG
                baseline, reason = run_trial(
                    command, trial, Baseline, log_path, world.worker.timeout_s, world.worker.stay_alive
                )
        except OSError as error:
            reason = error
        if baseline is None:
            see = f" See {BASELINE_LOG} in the run's folder." if command else ""
            last_line = str(reason).strip().splitlines()[-1].rstrip(".")
            findings.append(Finding("baseline", None, f"There is no baseline: {last_line}.{see}"))
            log.warning("%s", findings[0].message)
    return world.broadcast(baseline), findings

"""A run's folder from start to end: who writes which file, and when."""

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from paceline.errors import PacelineError
from paceline.records.files import write_json
from paceline.records.folder import CONFIG_FILE, SUMMARY_FILE, Claim, unwritable
from paceline.records.logs import logging_to
from paceline.records.memory import Finding, MemoryRecord, MemoryReport
from paceline.records.metrics import MetricsWriter
from paceline.records.summary import Summary
from paceline.report.terminal import print_report
from paceline.world.world import World

log = logging.getLogger(__name__)


class Tally(NamedTuple):
    """What one rank has to report."""

    steps: int
    samples: int
    seconds: float
    syncs: int
    memory: MemoryRecord
    findings: list[Finding]


class Results:
    def __init__(
        self, world: World, run_dir: str | PathLike[str] | None, cleanup: contextlib.ExitStack
    ) -> None:
        """Rank 0 names the folder, so that ranks which start a second apart still share one."""
        self.baseline: MemoryRecord | None = None
        self.findings: list[Finding] = []
        self._world = world
        claim = Claim(run_dir) if world.rank == 0 else None
        if claim:
            cleanup.callback(claim.release)
        self.dir = Path(world.gather(claim and str(claim.path))[0] or "")
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(logging_to(self.dir, world.rank))
            self.metrics = MetricsWriter(self.dir, world.rank)
        except OSError as error:
            raise unwritable(self.dir, error) from None

    def write_config(self, mapping: Mapping[str, Any]) -> None:
        if self._world.rank == 0:
            try:
                OmegaConf.save(OmegaConf.create(_plain(mapping)), self.dir / CONFIG_FILE)
            except OSError as error:
                raise unwritable(self.dir, error) from None

    def write(self, status: str, tallies: list[Tally], parameter_bytes: int, **facts: Any) -> None:
        """`facts` go into the summary."""
        findings = self.findings + [finding for tally in tallies for finding in tally.findings]
        records = [tally.memory for tally in tallies]
        MemoryReport.of(self._world.device.type, parameter_bytes, self.baseline, records, findings).write(
            self.dir
        )
        samples, seconds = sum(tally.samples for tally in tallies), max(tally.seconds for tally in tallies)
        summary = Summary(
            status=status,
            world_size=self._world.size,
            steps=max(tally.steps for tally in tallies),
            samples=samples,
            syncs=max(tally.syncs for tally in tallies),
            samples_per_second=samples / seconds if samples and seconds else None,
            **facts,
        )
        write_json(self.dir / SUMMARY_FILE, asdict(summary))
        log.info("The run has %s after %d steps.", status, summary.steps)

    def show(self) -> None:
        with contextlib.suppress(OSError):
            print_report(self.dir)

    def write_failure(self, error: BaseException, steps: int | None) -> None:
        """The rank that failed first writes it, since torchrun may end rank 0 at any moment."""
        summary = Summary(
            status="failed",
            world_size=self._world.size,
            steps=steps,
            error=f"Rank {self._world.rank}: {type(error).__name__}: {error}",
        )
        with contextlib.suppress(PacelineError):
            write_json(self.dir / SUMMARY_FILE, asdict(summary))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)

"""Measures a script's step and the link between ranks, or reads what an earlier plan saved."""

import functools
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from paceline.autotune import trial
from paceline.autotune.calibration import Calibration
from paceline.errors import PacelineError
from paceline.processes import run_torchrun, scratch_folder
from paceline.records.folder import write_json
from paceline.records.schema import read_record
from paceline.report.wording import printable
from paceline.settings import MiB

_TRIAL_TIMEOUT_S = 600.0

Timings = list[tuple[int, float]]

LINK_TIMEOUT_S = 300.0
LINK_FILE = "seconds.json"
TIMED_RULES = ("gradient", "average", "diloco")

# Above this, the time grows in proportion, and two ranks might not fit on the host.
_MAX_LINK_BYTES = 64 * MiB
_SHOWN_LINES = 12

# The seconds of one sync, by `sync.transport` and then by rule.
LinkSeconds = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Measurement:
    """All that was measured for one variant of a script, as calibration-*.json holds it."""

    # The script and its arguments.
    command: list[str]
    calibration: Calibration
    # The step's seconds while a second rank computes too. Empty on a GPU, which ranks do not share.
    busy_step_seconds: Timings
    link_seconds: LinkSeconds
    # The GPUs, or the cores, of the machine that was measured, and the threads of each rank.
    local_ranks: int
    threads: str

    @property
    def shard(self) -> str:
        return self.calibration.settings.get("memory.shard", "none")

    @property
    def may_be_sharded(self) -> bool:
        """Whether what a rank holds may depend on the number of ranks, as it does under FSDP in a node."""
        return self.shard != "none" or self.calibration.settings.get("sync.island_size", "1") != "1"

    @property
    def device_type(self) -> str:
        return self.calibration.device.partition(":")[0]


class MeasurementCache:
    """Measures on demand, and keeps one file in `folder` for each script and set of arguments."""

    def __init__(self, script: Path, folder: Path, timed_sizes: Sequence[int], fresh: bool) -> None:
        self._script, self._folder, self._timed_sizes, self._fresh = script, folder, timed_sizes, fresh
        self._threads = os.environ.get("OMP_NUM_THREADS", "1")
        self._time_link = functools.cache(time_link)

    def by_world_size(self, arguments: Sequence[str], world_sizes: Sequence[int]) -> dict[int, Measurement]:
        """Return a measurement for each world size that has room. Only with sharding do they differ."""
        most, *fewer = sorted(set(world_sizes), reverse=True)
        if not (measured := self.get(arguments, most)).may_be_sharded:
            return dict.fromkeys(world_sizes, measured)
        found = {most: measured}
        try:
            for ranks in fewer:
                found[ranks] = self.get(arguments, ranks)
        except trial.TrialFailed as failure:
            if not failure.ran_out:
                raise
        return dict(sorted(found.items()))

    def get(self, arguments: Sequence[str], shards: int) -> Measurement:
        """Return the saved measurement, or make and save one. Raises TrialFailed if the script fails."""
        command = [str(self._script), *arguments]
        identity = self._script.read_bytes() + json.dumps([self._script.name, *arguments]).encode()
        path = self._folder / f"calibration-{hashlib.sha256(identity).hexdigest()[:12]}.json"
        sharded_path = path.with_stem(f"{path.stem}-of-{shards}")
        for saved in () if self._fresh else filter(Path.exists, (path, sharded_path)):
            _say(f"Reusing {saved}. Pass --fresh to measure again.")
            return _read(saved)
        _say(f"Measuring the step of {' '.join(command)}")
        calibration = self._calibrate(command, shards, path.with_suffix(".log"))
        device_type = calibration.device.partition(":")[0]
        on_cpu = device_type == "cpu"
        busy = self._time_together(command, shards, path) if on_cpu else []
        _say("Measuring the link")
        link = self._time_link(device_type, calibration.synced_bytes, calibration.trained_tensors)
        local_ranks = (os.cpu_count() or 1) if on_cpu else torch.cuda.device_count()
        measured = Measurement(command, calibration, busy, link, local_ranks, self._threads)
        write_json(sharded_path if measured.may_be_sharded else path, asdict(measured))
        return measured

    def _calibrate(self, command: list[str], shards: int, log_path: Path) -> Calibration:
        # torchrun gives each rank one thread, unless told otherwise.
        threads = {"OMP_NUM_THREADS": self._threads}
        return trial.calibrate(
            [sys.executable, *command], log_path, _TRIAL_TIMEOUT_S, self._timed_sizes, threads, shards
        )

    def _time_together(self, command: list[str], shards: int, path: Path) -> Timings:
        """Time the step in two processes at once.

        CPU ranks share caches and memory bandwidth, and the slower one sets the speed.
        """
        _say("Measuring it beside a second rank")
        logs = [path.with_suffix(f".rank{rank}.log") for rank in range(2)]
        try:
            with ThreadPoolExecutor(len(logs)) as pool:
                pair = pool.map(functools.partial(self._calibrate, command, shards), logs)
                first, second = (dict(calibration.step_seconds) for calibration in pair)
        except trial.TrialFailed as failure:
            if not failure.ran_out:
                raise
            return []
        return [(size, max(seconds, second[size])) for size, seconds in first.items() if size in second]


def _read(path: Path) -> Measurement:
    try:
        saved = read_record(Measurement, path)
        timings = saved.calibration.step_seconds + saved.busy_step_seconds
        has_step = saved.calibration.curves and saved.calibration.step_seconds and min(map(min, timings)) > 0
        link = saved.link_seconds
        has_link = not link or ("auto" in link and all(set(TIMED_RULES) <= set(way) for way in link.values()))
        if has_step and has_link:
            return saved
        cause = f"{path} is damaged: it lacks figures."
    except PacelineError as error:
        cause = str(error).rpartition(". ")[0] + "."
    raise PacelineError(f"{cause} Pass --fresh to measure again.")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def time_link(device_type: str, trained_bytes: int, trained_tensors: int) -> LinkSeconds:
    """Time Paceline's own syncs on two local ranks, over loopback, for a model of this size.

    The result is empty where the machine has one GPU, and so no link.
    """
    if device_type == "cuda" and torch.cuda.device_count() < 2:
        return {}
    scale = max(1.0, trained_bytes / _MAX_LINK_BYTES)
    model = [str(int(trained_bytes / scale)), str(max(1, round(trained_tensors / scale)))]
    with scratch_folder() as scratch:
        worker = ["-m", "paceline.cli.plan.link_worker", str(scratch), device_type, *model]
        result = run_torchrun(worker, 2, scratch, LINK_TIMEOUT_S)
        if not (scratch / LINK_FILE).exists():
            errors = [line for line in result.output.splitlines() if "Error" in line][:_SHOWN_LINES]
            cause = f"Two local ranks could not time a sync: torchrun {result.describe()}."
            raise PacelineError("\n".join([f"{cause} Run paceline doctor to find the cause.", *errors]))
        timed: LinkSeconds = json.loads((scratch / LINK_FILE).read_text())
    return {way: {name: scale * seconds for name, seconds in rules.items()} for way, rules in timed.items()}

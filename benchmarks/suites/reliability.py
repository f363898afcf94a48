"""The suites `campaign`, which kills jobs at random moments, and `soak`, which looks for leaks."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from benchlib.launching import WORKERS, MiB, import_path, launch
from benchlib.measuring import metrics_in
from benchlib.tables import print_table
from workers.killed_training import RULES, SCRIPTS
from workers.soak import RULES as SOAK_RULES

KILLS_PER_RUN, LONGEST_LIFE_S, TIMEOUT_S = 10, 2.5, 180


class RestartingJob:
    """A torchrun of killed_training.py on 2 ranks, which restarts them after a failure."""

    def __init__(self, folder: Path, *arguments: object) -> None:
        torchrun = [sys.executable, "-m", "paceline.loopback", "--nproc-per-node=2", "--max-restarts=100"]
        self._command = [*torchrun, str(WORKERS / "killed_training.py"), *map(str, arguments)]
        self._folder, self._output = folder, folder / "output"
        self._known: set[psutil.Process] = set()
        self.start()

    def start(self) -> None:
        with open(self._output, "ab") as output:
            self.torchrun = subprocess.Popen(
                self._command, cwd=self._folder, env=os.environ | import_path(), stdout=output, stderr=output
            )

    def next_ranks(self) -> list[psutil.Process]:
        """Wait until both ranks of a new attempt have entered the run, and return them, or [] if it ended."""

        def new() -> list[psutil.Process]:
            children = set(psutil.Process(self.torchrun.pid).children()) - self._known
            return sorted((each for each in children if self.phase_of(each)), key=lambda each: each.pid)

        self.wait_for(lambda: self.torchrun.poll() is not None or len(new()) == 2)
        ranks = new() if self.torchrun.poll() is None else []
        self._known.update(ranks)
        return ranks

    def phase_of(self, rank: psutil.Process) -> str | None:
        path = self._folder / f"phase-{rank.pid}"
        return path.read_text().strip() if path.exists() else None

    def wait_for(self, condition) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            self.require(time.monotonic() < deadline, "The job hangs.")
            time.sleep(0.02)

    def finish(self) -> None:
        self.wait_for(lambda: self.torchrun.poll() is not None)
        self.require(self.torchrun.returncode == 0, "The job failed.")

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            self.torchrun.kill()
            sys.exit(f"{self._output.read_text()[-6000:]}\n{problem}")


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_at_random(job: RestartingJob, kills: int, rng: random.Random) -> Counter[str]:
    """Deal up to `kills` SIGKILLs while the job runs, and return how many met each phase."""
    phases: Counter[str] = Counter()
    while phases.total() < kills and (ranks := job.next_ranks()):
        time.sleep(rng.uniform(0, LONGEST_LIFE_S))
        victim, hits_torchrun = rng.choice(ranks), rng.random() < 0.2
        if not is_alive(victim):
            break
        os.kill(job.torchrun.pid if hits_torchrun else victim.pid, 9)
        job.wait_for(lambda: not any(map(is_alive, ranks)))
        phases[job.phase_of(victim)] += 1
        if hits_torchrun:
            job.torchrun.wait()
            job.start()
    job.finish()
    return phases


def differs(run_dir: Path, other: Path) -> bool:
    """Return whether two runs differ in their model, their best model or their metrics apart from times."""

    def untimed(folder: Path) -> list[str]:
        return sorted(str(row | {"time_s": 0, "sync_seconds": 0}) for row in metrics_in(folder))

    for name in ("model.safetensors", "best.safetensors"):
        own, theirs = load_file(run_dir / name), load_file(other / name)
        if not all(torch.equal(own[key], tensor) for key, tensor in theirs.items()):
            return True
    return untimed(run_dir) != untimed(other)


def campaign(kills: int | str = 100, seed: int | str = 0) -> None:
    """Send SIGKILLs at seeded random moments, and check that each run ends as an undisturbed one does.

    Most hit one rank, and torchrun starts the job again. One in five hits torchrun, and the job is run anew.
    """
    kills, seed = int(kills), int(seed)
    rng, phases, runs = random.Random(seed), Counter(), 0
    while (left := min(kills - phases.total(), KILLS_PER_RUN)) > 0:
        rule, epochs = list(RULES)[(seed + runs) % len(RULES)], 2 * left
        script = list(SCRIPTS)[(seed + runs) % len(SCRIPTS)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            RestartingJob(folder, rule, script, epochs, "undisturbed").finish()
            job = RestartingJob(folder, rule, script, epochs, "disturbed")
            phases += kill_at_random(job, left, rng)
            is_same = not differs(folder / "disturbed", folder / "undisturbed")
            job.require(is_same, f"The script with {script} differs under sync={rule}.")
        runs += 1
    title = f"{phases.total()} SIGKILLs in {runs} runs on 2 CPU ranks. Every run finished bit-identical."
    print_table(title, {"kills": {f"while {phase}": str(count) for phase, count in phases.most_common()}})


def soak() -> None:
    """Compare memory, threads and file descriptors early and late in a long run."""
    columns: dict[str, dict[str, str]] = {"resident MiB": {}, "threads": {}, "file descriptors": {}}
    for rule in SOAK_RULES:
        for rank, (first, *_, last) in enumerate(launch("soak.py", rule, 10_000)):
            cells = (
                f"{first[0] / MiB:.1f} to {last[0] / MiB:.1f}",
                *(f"{first[at]} to {last[at]}" for at in (1, 2)),
            )
            for column, cell in zip(columns.values(), cells, strict=True):
                column[f"{rule}, rank {rank}"] = cell
    print_table("From sync 1,000 to sync 10,000, on 2 CPU ranks", columns)

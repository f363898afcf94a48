"""SIGKILLs at seeded random moments: python benchmarks/campaign.py [KILLS [SEED]]

Most hit one rank, and torchrun starts the job again. One in five hits torchrun, and the job is run anew.
Each run must end with the model, the best model and the metrics of a run that was left alone.
"""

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

from killed_training import RULES
from launching import HERE, print_table
from measuring import metrics_in

KILLS_PER_RUN, LONGEST_LIFE_S, PATIENCE_S = 10, 2.5, 180


class Job:
    def __init__(self, folder: Path, *arguments: object) -> None:
        torchrun = [sys.executable, "-m", "paceline.loopback", "--nproc-per-node=2", "--max-restarts=100"]
        self._command = [*torchrun, str(HERE / "killed_training.py"), *map(str, arguments)]
        self._folder, self._output = folder, folder / "output"
        self._known: set[psutil.Process] = set()
        self.start()

    def start(self) -> None:
        with open(self._output, "ab") as output:
            self.torchrun = subprocess.Popen(self._command, cwd=self._folder, stdout=output, stderr=output)

    def next_ranks(self) -> list[psutil.Process]:
        """Those of a new attempt, once both have entered the run. None, if the job has ended."""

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
        deadline = time.monotonic() + PATIENCE_S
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


def disturb(job: Job, kills: int, dice: random.Random) -> Counter[str]:
    """How many kills met each phase. The job may end before all are dealt."""
    phases: Counter[str] = Counter()
    while phases.total() < kills and (ranks := job.next_ranks()):
        time.sleep(dice.uniform(0, LONGEST_LIFE_S))
        victim, hits_torchrun = dice.choice(ranks), dice.random() < 0.2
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
    def untimed(folder: Path) -> list[str]:
        return sorted(str(row | {"time_s": 0, "sync_seconds": 0}) for row in metrics_in(folder))

    for name in ("model.safetensors", "best.safetensors"):
        own, theirs = load_file(run_dir / name), load_file(other / name)
        if not all(torch.equal(own[key], tensor) for key, tensor in theirs.items()):
            return True
    return untimed(run_dir) != untimed(other)


def campaign(kills: int = 100, seed: int = 0) -> None:
    dice, phases, runs = random.Random(seed), Counter(), 0
    while (left := min(kills - phases.total(), KILLS_PER_RUN)) > 0:
        rule, epochs = list(RULES)[(seed + runs) % len(RULES)], 2 * left
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            Job(folder, rule, epochs, "undisturbed").finish()
            phases += disturb(job := Job(folder, rule, epochs, "disturbed"), left, dice)
            job.require(not differs(folder / "disturbed", folder / "undisturbed"), f"sync={rule} differs.")
        runs += 1
    title = f"{phases.total()} SIGKILLs in {runs} runs on 2 CPU ranks. Every run finished bit-identical."
    print_table(title, {"kills": {f"while {phase}": str(count) for phase, count in phases.most_common()}})


if __name__ == "__main__":
    campaign(*map(int, sys.argv[1:]))

"""Whole jobs in the background, for tests that signal or kill them while they train."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness.platforms import inherited_environment

ROOT = Path(__file__).parents[2]
LAUNCH = ROOT / "launch"

# Each rank notes the examples of each step in seen/. It slows down from step 7 on while the file `hold`
# exists, and names itself in held/, so a test can act in mid-epoch however slow the machine is.
SCRIPT = """
import json, os, pathlib, time
import torch
import paceline

@paceline.main(%s)
def train(run, cfg):
    inputs = torch.randn(240, 6)
    model = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    run.attach(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    examples = torch.utils.data.TensorDataset(torch.arange(240), inputs, inputs.sum(1, keepdim=True))
    for name in ("seen", "held"):
        os.makedirs(name, exist_ok=True)
    noted = {name: os.getenv(name) for name in ("RANK", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    pathlib.Path(f"held/{os.getpid()}.json").write_text(json.dumps(noted))
    for numbers, x, y in run.batches(examples):
        assert not cfg.get("crash")
        with open(f"seen/{run.dir.name}-{run.world_size}-{os.getpid()}", "a") as file:
            print(run.steps, *numbers.tolist(), file=file)
        run.step(lambda batch: (model(batch[0]) - batch[1]).square().mean(), (x, y))
        if run.steps >= 7 and os.path.exists("hold"):
            pathlib.Path(f"held/{os.getpid()}").touch()
            time.sleep(0.5)

if __name__ == "__main__":
    train()
"""
SMALL_BATCHES = "data.batch_size=4"


class Job:
    """A command that runs in the background, in a session of its own, with its output in a file.

    A torchrun in it forks its workers, unless `env` has FORK_WORKERS=None.
    """

    def __init__(self, command, folder, name, env):
        self._output = folder / f"{name}.out"
        self._known = set()
        self.folder = folder
        variables = {key: value for key, value in inherited_environment().items() if "SLURM" not in key}
        path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        variables |= {"CUDA_VISIBLE_DEVICES": "", "PATH": path, "FORK_WORKERS": 1} | env
        with open(self._output, "wb") as output:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env={key: str(value) for key, value in variables.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def processes(self):
        """Return the job's live processes, even those whose parent has died since the last call."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                root = psutil.Process(self.process.pid)
                self._known |= {root, *root.children(recursive=True)}
        return [process for process in self._known if _is_alive(process)]

    def held_ranks(self, count):
        """Wait until `count` ranks are held in mid-epoch by the file `hold`, and return them."""

        def held():
            return [each for each in self.processes() if (self.folder / f"held/{each.pid}").exists()]

        self.await_(lambda: len(held()) == count or self.process.poll() is not None)
        assert len(held()) == count, self.output
        return held()

    def variables_of(self, rank):
        """Return the variables that a held rank has noted. For a fork, the system shows the parent's."""
        return json.loads((self.folder / f"held/{rank.pid}.json").read_text())

    def await_(self, condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not condition():
            if time.monotonic() > deadline:
                pytest.fail(f"Still waiting after {timeout_s} s.\n{self.output}")
            time.sleep(0.05)

    def wait(self):
        self.await_(lambda: self.process.poll() is not None)
        return self.process.returncode

    def succeed(self):
        assert self.wait() == 0, self.output
        return self.output

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def steps_seen(folder, run_name, world_size):
    """Return (step, examples) for each step that each rank of that run and world size took."""
    files = (folder / "seen").glob(f"{run_name}-{world_size}-*")
    rows = [[*map(int, line.split())] for file in files for line in file.read_text().splitlines()]
    return [(step, examples) for step, *examples in rows]


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""The facts that the checks share, each gathered once."""

import json
from functools import cached_property

from paceline.cli.doctor.children import run_python, scratch_folder
from paceline.cli.doctor.probes import Facts
from paceline.cli.doctor.selftest import SelfTest, run_self_test

PROBE_TIMEOUT_S = 120.0


class Machine:
    @cached_property
    def torch(self) -> Facts:
        return ask("torch")

    @cached_property
    def nvml(self) -> Facts:
        return ask("nvml", *(gpu["uuid"] for gpu in self.gpus))

    @property
    def gpus(self) -> list[Facts]:
        """Those that torch can use."""
        return list(self.torch.get("gpus", []))

    @cached_property
    def self_test(self) -> SelfTest:
        return run_self_test("nccl", len(self.gpus)) if self.gpus else run_self_test("gloo", 2)


def ask(name: str, *arguments: str) -> Facts:
    """In a child process, because a broken library or driver can crash or hang whatever loads it."""
    with scratch_folder() as scratch:
        file = scratch / "answer.json"
        command = ["-m", "paceline.cli.doctor.probes", name, str(file), *arguments]
        ending = run_python(command, scratch, PROBE_TIMEOUT_S)
        if file.exists():
            return dict(json.loads(file.read_text()))
    last_words = ending.output.strip().splitlines()[-1:]
    return {
        "error": ": ".join([f"the process that loaded it {ending.describe(PROBE_TIMEOUT_S)}", *last_words])
    }

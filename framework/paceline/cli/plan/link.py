"""Times Paceline's own syncs on two local ranks, over loopback, for a model of a given size."""

import json

import torch

from paceline.cli.doctor.children import run_python, scratch_folder
from paceline.cli.doctor.selftest import loopback_torchrun, loopback_variables
from paceline.errors import PacelineError
from paceline.settings import MiB

TIMEOUT_S = 300.0
RESULT_FILE = "seconds.json"
TIMED_RULES = ("gradient", "average", "diloco")

# Above this, the time grows in proportion, and two ranks might not fit on the host.
_MOST_BYTES = 64 * MiB
_SHOWN_LINES = 12

# The seconds of one sync, by `sync.transport` and then by rule.
LinkSeconds = dict[str, dict[str, float]]


def time_link(device_type: str, trained_bytes: int, trained_tensors: int) -> LinkSeconds:
    """Empty where the machine has one GPU, and so no link."""
    if device_type == "cuda" and torch.cuda.device_count() < 2:
        return {}
    scale = max(1.0, trained_bytes / _MOST_BYTES)
    model = [str(int(trained_bytes / scale)), str(max(1, round(trained_tensors / scale)))]
    with scratch_folder() as scratch:
        worker = ["-m", "paceline.cli.plan.link_worker", str(scratch), device_type, *model]
        ending = run_python(
            [*loopback_torchrun(scratch, 2), *worker], scratch, TIMEOUT_S, loopback_variables()
        )
        if not (scratch / RESULT_FILE).exists():
            errors = [line for line in ending.output.splitlines() if "Error" in line][:_SHOWN_LINES]
            cause = f"Two local ranks could not time a sync: torchrun {ending.describe(TIMEOUT_S)}."
            raise PacelineError("\n".join([f"{cause} Run paceline doctor to find the cause.", *errors]))
        timed: LinkSeconds = json.loads((scratch / RESULT_FILE).read_text())
    return {way: {name: scale * seconds for name, seconds in rules.items()} for way, rules in timed.items()}

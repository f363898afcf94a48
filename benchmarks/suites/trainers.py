"""Trainer and Lightning under Paceline, beside their own DistributedDataParallel."""

from functools import partial

from benchlib.launching import (
    SHAPED_LINK,
    SIMULATOR_WITH_VALUES,
    MiB,
    can_run,
    gpu_if_any,
    is_installed,
    launch,
)
from benchlib.tables import against_first, print_table
from workers.trainer_step import PLAIN, TUNED

LIBRARIES = {"trainer": "accelerate", "lightning": "lightning"}


def trainers() -> None:
    """Measure a step's time on one host and on a slow link, and the peak memory above one device."""
    libraries = [name for name, package in LIBRARIES.items() if is_installed(package, name)]
    columns = {}
    for library in libraries:
        ranks = launch("trainer_step.py", "time", library, PLAIN, TUNED, "gradient", "gradient over gloo")
        columns[library] = against_first({name: 1000 * max(own[name] for own in ranks) for name in ranks[0]})
    print_table("A step of a GPT-2 of 88 MiB, on 2 CPU ranks", columns)
    if "trainer" in libraries and can_run(SHAPED_LINK, "The shaped link"):
        (found,) = launch(
            "trainer_step.py", "link", "trainer", TUNED, "slow_link", ranks=1, under=SHAPED_LINK
        )
        print_table(
            "The same at 1 Gbit/s", {"trainer": against_first({k: 1000 * s for k, s in found.items()})}
        )
    for label, (_, under) in gpu_if_any().items():
        columns = {}
        for library in libraries:
            # The trainers send sizes and objects through tensors, so the simulator has to compute.
            peaks = partial(
                launch, "trainer_step.py", "memory", library, under=under and SIMULATOR_WITH_VALUES
            )
            (alone,) = peaks(PLAIN, ranks=1)
            columns[library] = {
                name: f"{(max(peaks(name)) - alone) / MiB:.1f}" for name in (PLAIN, TUNED, "gradient")
            }
        print_table(f"MiB allocated above one device, on the {label}", columns)

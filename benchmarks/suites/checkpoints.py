"""The suites `save`, `checkpoint_size` and `long_loader`: what checkpoints cost in time, disk and memory."""

import torch

from benchlib import models
from benchlib.launching import MiB, launch
from benchlib.tables import against_first, print_table


def save() -> None:
    """Time `run.save` beside `torch.save` and torch.distributed.checkpoint."""
    devices = {"CPU": "cpu"} | (
        {torch.cuda.get_device_name(): "cuda"} if torch.cuda.device_count() > 1 else {}
    )
    for rule in ("gradient", "average"):
        columns = {
            f"{label}, {name}": against_first(launch("checkpoint_cost.py", "pause", rule, name, device)[0])
            for label, device in devices.items()
            for name in models.SHAPES
        }
        print_table(
            f"The pause for saving the model and AdamW's state on 2 ranks, under sync={rule}", columns
        )


def checkpoint_size() -> None:
    """Measure what checkpoints add to the disk, for a whole model and for adapters on a frozen one."""
    columns = {}
    for name in models.SHAPES:
        for ranks in (2, 4):
            whole, adapters = (
                launch("checkpoint_cost.py", "sizes", name, trains, ranks=ranks)[0]
                for trains in ("all", "adapters")
            )
            first, *later = adapters["added"]
            columns[f"{name}, {ranks} ranks"] = {
                "Copies of model and optimizer": f"{max(whole['added']) / whole['trained']:.3f}",
                "Adapters: the trained state, MiB": f"{adapters['trained'] / MiB:.2f}",
                "Adapters: the first checkpoint, MiB": f"{first / MiB:.2f}",
                "Adapters: each later one, MiB": f"{max(later) / MiB:.2f}",
            }
    print_table("Checkpoints under sync=gradient", columns)


def long_loader() -> None:
    """Measure the memory that the order of 100 million examples takes, beside plain torch."""
    columns = {}
    for order in ("in order", "shuffled"):
        (plain,) = launch("checkpoint_cost.py", "loader", "torch", order, ranks=1)
        columns[order] = rows = {"Plain torch": f"{plain['rise'] / MiB:.0f}"}
        for ranks in (1, 2):
            ours = launch("checkpoint_cost.py", "loader", "Paceline", order, ranks=ranks)
            rows[f"Paceline, {ranks} rank(s)"] = f"{max(each['rise'] for each in ours) / MiB:.0f}"
            rows[f"Its checkpoint, {ranks} rank(s)"] = f"{ours[0]['checkpoint'] / MiB:.2f}"
    print_table("MiB that a rank takes for a DataLoader of 100 million examples", columns)

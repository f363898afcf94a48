"""Print a hash of the final weights of many small runs: python benchmarks/fingerprints.py > before.txt

A change that is meant to leave training alone must print the same lines. The bits depend on the processor
and on torch, so compare two outputs from one machine.
"""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import paceline
from benchlib.launching import SIMULATOR_WITH_VALUES, launch
from benchlib.measuring import write_result

EXAMPLES, BATCH_SIZE = 90, 4
RULES = {
    "none": {"name": "none"},
    "average": {"every": 3},
    "average, gloo": {"every": 3, "transport": "collective", "optimizer_state": "average"},
    "average, int8": {"every": 3, "compress": "int8"},
    "average, bf16, overlap": {"every": 4, "compress": "bf16", "overlap_steps": 2},
    "gradient": {"name": "gradient", "every": 3},
    "gradient, gloo, sum": {"name": "gradient", "transport": "collective", "reduce": "sum"},
    "gradient, int3": {"name": "compressed_gradient", "transport": "collective"},
    "easgd": {"name": "easgd", "every": 3},
    "downpour, offload": {"name": "downpour", "every": 3, "offload": True},
    "diloco, warm-up": {"name": "diloco", "every": 3, "warmup_steps": 6},
    "diloco, warm-up, overlap": {"name": "diloco", "every": 4, "warmup_steps": 3, "overlap_steps": 2},
    "slow_link, overlap": {"name": "slow_link", "every": 4, "overlap_steps": 1},
}
# On several ranks, their result depends on timing.
ASYNCHRONOUS = {name: {"name": name, "every": 3} for name in ("async_easgd", "async_downpour")}
# Each is a rule, the script's own choices, and other settings.
MIXES = {
    "bf16 weights": ("diloco, warm-up", {"dtype": torch.bfloat16}, {}),
    "fp16": ("gradient", {}, {"precision": "fp16", "clip_norm": 1.0}),
    "budget": ("average", {"copies": 512}, {"memory": {"budget": "21MiB"}}),
    "micro-batches": ("gradient", {}, {"data": {"batch_size": 15, "micro_batch_size": 4}}),
    "workers": ("average", {"source": "loader"}, {}),
    "uneven gradient": ("gradient", {"source": "uneven"}, {}),
    "uneven overlap": ("diloco, warm-up, overlap", {"source": "uneven"}, {}),
    "stopped": ("easgd", {}, {"stop": {"max_steps": 10}}),
}


class Noisy(Dataset):
    def __len__(self) -> int:
        return EXAMPLES

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.randn(256, generator=torch.Generator().manual_seed(index)) + torch.rand(256) / 10


def train(folder: Path, rule: dict, dtype=torch.float32, source="data set", copies=1, **settings) -> str:
    settings = {"data": {"batch_size": BATCH_SIZE}, "checkpoint": {"every": 5, "keep": 99}} | settings
    settings["memory"] = settings.get("memory", {}) | {"baseline": False}
    with paceline.Run(paceline.Config(run_dir=folder, sync=rule, **settings)) as run:
        layers = [nn.Linear(256, 300), nn.BatchNorm1d(300), nn.Dropout(0.1), nn.Tanh(), nn.Linear(300, 256)]
        model = nn.Sequential(*layers).to(run.device, dtype)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.8))
        data = DataLoader(Noisy(), BATCH_SIZE, shuffle=True, num_workers=1) if source == "loader" else Noisy()

        def loss_of(batch: torch.Tensor) -> torch.Tensor:
            batch = batch.repeat(copies, 1)
            return (model(batch.to(dtype)) - batch).square().mean()

        for _ in run.epochs(2):
            own = (torch.randn(BATCH_SIZE, 256) for _ in range(6 + 3 * run.rank))
            for batch in run.batches(own if source == "uneven" else data):
                run.step(loss_of, batch)
            run.evaluate(lambda batch: {"loss": loss_of(batch)}, [Noisy()[0], Noisy()[1]])
        values = [tensor.cpu().double().flatten() for tensor in model.state_dict().values()]
    return hashlib.sha256(torch.cat(values).numpy().tobytes()).hexdigest()[:16]


def train_each(folder: Path, words: str) -> None:
    """Train the cases that have one of the words in their name. Those with checkpoints in `folder` resume."""
    cases = {rule: (values, {}, {}) for rule, values in RULES.items()}
    cases |= {mix: (RULES[rule], script, settings) for mix, (rule, script, settings) in MIXES.items()}
    if "WORLD_SIZE" not in os.environ:
        cases |= {rule: (values, {}, {}) for rule, values in ASYNCHRONOUS.items()}
    chosen = {name: case for name, case in cases.items() if re.search(words, name)}
    write_result(
        {name: train(folder / name, rule, **script, **more) for name, (rule, script, more) in chosen.items()}
    )


def main() -> None:
    for device, under, words, launches in [
        ("CPU", [], ".", [(1, None), (1, 1), (2, None), (2, 2), (1, 2), (3, 2)]),
        ("simulated device", SIMULATOR_WITH_VALUES, "int8|sum|overlap|bf16|fp16", [(2, None), (2, 2)]),
    ]:
        with tempfile.TemporaryDirectory() as root:
            for ranks, saved_ranks in launches:
                folder = Path(root, f"{ranks}-{saved_ranks}")
                if saved_ranks:
                    shutil.copytree(Path(root, f"{saved_ranks}-None"), folder, ignore=later_files)
                resumed = f", resumed from {saved_ranks}" if saved_ranks else ""
                by_rank = launch(Path(__file__).resolve(), folder, words, ranks=ranks, under=under)
                for case in by_rank[0]:
                    print(f"{device}, {ranks} ranks{resumed}, {case}:", *(own[case] for own in by_rank))


def later_files(_: str, names: list[str]) -> list[str]:
    """Return what a run that was killed after its first checkpoint would not have written."""
    return [name for name in names if name == "summary.json" or "step-00000006" < name < "step-1"]


if __name__ == "__main__":
    train_each(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()

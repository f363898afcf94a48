"""A script that uses every kind of state, and running a script again from each of its checkpoints."""

import json
import random
import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from torch import nn

import paceline
from economy import expect_many_runs
from toy import loss_of, make_data, new_run, weights_of

DATA, HELD_OUT = make_data(38), make_data(10, seed=1)


def make_parts(run, optimizer_class=torch.optim.AdamW):
    """The model has dropout, buffers and a schedule, so that whatever a resume forgets changes it."""
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))
    model.to(run.device)
    optimizer = optimizer_class(model.parameters(), lr=0.02)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.8)


def training(run, source=lambda run: DATA, epochs=2, in_step=lambda run: None, period=3):
    model, optimizer, scheduler = make_parts(run)
    tally = {"loss": 0.0, "seen": []}
    run.attach(model, optimizer, scheduler=scheduler, tally=tally)
    data = source(run)

    def score(batch):
        return {"held_out": loss_of(model, batch)}

    for _ in run.epochs(epochs):
        for inputs, labels in run.batches(data):
            if run.due(period):
                run.log(**run.evaluate(score, HELD_OUT))
            in_step(run)
            noise = (random.random() + np.random.rand()) / 10
            loss = run.step(lambda batch: loss_of(model, batch), (inputs + noise, labels))
            tally["loss"] += loss.item()
            tally["seen"] += inputs[:, 0].tolist()
            run.log(loss=loss)
        run.log(**run.evaluate(score, HELD_OUT))
    return {
        "weights": weights_of(model),
        "optimizer": optimizer.state_dict()["state"],
        "lr": scheduler.get_last_lr(),
        "tally": tally,
        "scale": run.scaler.get_scale(),
        "next_draws": [torch.rand((), device=run.device).item(), np.random.rand(), random.random()],
    }


def outcome_of(script, run_dir="run", **settings):
    """What the script returns, and what the run records but for times."""
    with new_run(**{"run_dir": run_dir, "data": paceline.DataConfig(batch_size=4)} | settings) as run:
        result = script(run)
    summary = json.loads(Path(run_dir, "summary.json").read_text())
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    best = Path(run_dir, "best.safetensors")
    return result | {
        "steps": run.steps,
        "summary": {key: summary[key] for key in ("status", "steps", "samples", "syncs")},
        "metrics": sorted(
            str(
                [
                    item
                    for item in row.items()
                    if item[0] not in ("time_s", "sync_seconds", "sync_island_seconds")
                ]
            )
            for row in rows
            if row["rank"] == run.rank
        ),
        "best": best.read_bytes()[-64:] if best.exists() else None,
    }


def every(steps, keep=1000):
    return paceline.CheckpointConfig(every=steps, keep=keep)


def names_in(run_dir):
    return sorted(path.name for path in Path(run_dir, "checkpoints").iterdir())


def copy_as_of(name, run_dir, copy):
    """The folder as a kill would have left it, when that checkpoint was the newest."""
    later = [other for other in names_in(run_dir) if other > name]
    shutil.copytree(run_dir, copy, ignore=shutil.ignore_patterns("summary.json", *later))


def from_each_checkpoint(script, folder="case", checkpoint=None, **settings):
    """The outcome of a run that takes no checkpoints, and those of one that does and of all its resumes."""
    expect_many_runs()
    checkpoint, saved = checkpoint or every(1), f"{folder}/saved"
    undisturbed = outcome_of(script, f"{folder}/undisturbed", **settings)
    outcomes = {"saved": outcome_of(script, saved, checkpoint=checkpoint, **settings)}
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # Rank 0 may still be deleting a checkpoint that was replaced.
    for name in names_in(saved):
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            copy_as_of(name, saved, f"{folder}/{name}")
        outcomes[name] = outcome_of(script, f"{folder}/{name}", **settings)
    return undisturbed, outcomes


def differences(expected, actual, path=""):
    if isinstance(expected, torch.Tensor):
        return [] if expected.dtype == actual.dtype and torch.equal(expected, actual) else [path]
    if isinstance(expected, dict) and expected.keys() == actual.keys():
        return [each for key in expected for each in differences(expected[key], actual[key], f"{path}/{key}")]
    if isinstance(expected, list) and expected != actual:
        only = [
            [each for each in one if each not in other] for one, other in permutations([expected, actual])
        ]
        return [f"{path}: {len(expected)} items with {only[0]} != {len(actual)} with {only[1]}"[:1000]]
    return [] if expected == actual else [f"{path}: {expected} != {actual}"]


def assert_all_resume_exactly(by_rank, least=3):
    for rank, (undisturbed, outcomes) in enumerate(by_rank):
        assert len(outcomes) > least
        for name, outcome in outcomes.items():
            assert not (found := differences(undisturbed, outcome)), (rank, name, found)

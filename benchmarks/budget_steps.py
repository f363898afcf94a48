"""Worker: real steps under a budget, beside plain ones and per-block checkpointing."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import paceline
from measuring import hand_back
from recomputing import SUBJECTS, Subject, by_block

_STEPS_TO_SETTLE = 4


def peak_of(subject: Subject, model: torch.nn.Module) -> int:
    model.zero_grad()
    with paceline.track_memory() as meter:
        subject.loss_fn(model, subject.batch).backward()
    return meter.peak_bytes + sum(
        each.nbytes for each in (*model.parameters(), *model.buffers(), *subject.batch)
    )


def interleave(subject: Subject, budget_bytes: int, rounds: int, folder: str) -> dict:
    """The median seconds of each way's forward and backward pass, and the budget's peak beside its plan's."""
    config = paceline.Config(
        run_dir=folder, device="cpu", sync=paceline.NoSync(), memory={"budget": f"{budget_bytes}B"}
    )
    model, batch, loss_fn = subject
    with paceline.Run(config) as run:
        run.attach(model)
        ways = {"plain": model, "checkpoint": by_block(model), "Paceline": model}
        order = ["Paceline"] * _STEPS_TO_SETTLE + [*ways] * rounds + ["Paceline"]
        seconds = {way: [] for way in ways}
        for way, batch in zip(order, run.batches(subject.batch for _ in order), strict=False):
            model.zero_grad()
            is_last = run.steps == len(order) - 1
            with paceline.track_memory() if is_last else contextlib.nullcontext() as meter:
                started_s = time.perf_counter()
                with run.forward() if way == "Paceline" else contextlib.nullcontext():
                    loss = loss_fn(ways[way], batch)
                loss.backward()
                if run.steps >= _STEPS_TO_SETTLE and not is_last:
                    seconds[way].append(time.perf_counter() - started_s)
    (choice,) = json.loads(Path(folder, "memory.json").read_text())["ranks"][0]["recomputation"]
    held_bytes = sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *batch))
    figures = {way: statistics.median(times) for way, times in seconds.items()}
    return figures | {"peak_bytes": meter.peak_bytes + held_bytes, "planned_bytes": choice["chosen"][0]}


def real(name: str, examples: str, length: str, rounds: str) -> dict:
    """The budget is 2% above the peak that per-block checkpointing reaches."""
    subject = SUBJECTS[name](int(examples), int(length))
    plain_bytes, peer_bytes = peak_of(subject, subject.model), peak_of(subject, by_block(subject.model))
    with tempfile.TemporaryDirectory() as folder:
        figures = interleave(subject, int(1.02 * peer_bytes), int(rounds), folder)
    return figures | {"plain_bytes": plain_bytes, "checkpoint_bytes": peer_bytes}


def tiny(name: str, plan: str) -> dict:
    """The full-size model's ops and plan, on tensors so small that only the host's work is left."""
    subject = SUBJECTS[name](2, 32 if name == "ResNet-50" else 8, is_tiny=True)
    saved = json.loads(Path(plan).read_text())
    saved["choice"]["site"] = f"{Path(__file__).name}:{_forward_line()}"
    budget_bytes = 2 * saved["choice"]["chosen"][0]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "budget.json").write_text(
            json.dumps({"format": 1, "budget_bytes": budget_bytes, "plans": [saved]})
        )
        figures = interleave(subject, budget_bytes, 60, folder)
    assert figures["planned_bytes"] == saved["choice"]["chosen"][0], "The plan was not followed."
    return figures


def _forward_line() -> int:
    return next(
        n for n, line in enumerate(Path(__file__).read_text().splitlines(), 1) if "with run.forward()" in line
    )


def on_gpu(name: str, examples: str, budget: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        sync = paceline.Average(every=3, check_finite=False)
        with paceline.Run(
            paceline.Config(run_dir=folder, device="cuda", sync=sync, memory={"budget": budget})
        ) as run:
            model, batch, loss_fn = SUBJECTS[name](int(examples))
            run.attach(model.to(run.device), torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
            for each in run.batches(batch for _ in range(8)):
                run.step(lambda each: loss_fn(model, each), each)
        record = json.loads((run.dir / "memory.json").read_text())["ranks"][run.rank]
        run_stats = torch.cuda.memory_stats()
        return record | {"retries": run_stats["num_alloc_retries"], "ooms": run_stats["num_ooms"]}


if __name__ == "__main__":
    hand_back({"real": real, "tiny": tiny, "gpu": on_gpu}[sys.argv[1]](*sys.argv[2:]))

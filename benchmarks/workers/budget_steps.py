"""Worker: real steps under a budget, beside plain ones and per-block checkpointing."""

import contextlib
import itertools
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from difflib import SequenceMatcher
from pathlib import Path

import torch

import paceline
from benchlib.budget_models import MODEL_CASES, ModelCase, by_block
from benchlib.measuring import kept_run, write_result
from paceline.recompute.executor import PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.values import Recipe
from paceline.records.folder import write_json
from paceline.records.memory import SavedPlan, SavedPlans
from paceline.records.schema import read_record, restore

_STEPS_TO_SETTLE = 4


def held_bytes(model: torch.nn.Module, batch: tuple[torch.Tensor, ...]) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers(), *batch))


def peak_of(case: ModelCase, model: torch.nn.Module) -> int:
    model.zero_grad()
    with paceline.track_memory() as meter:
        case.loss_fn(model, case.batch).backward()
    return meter.peak_bytes + held_bytes(model, case.batch)


def interleave(case: ModelCase, budget_bytes: int, rounds: int, folder: str) -> dict:
    """Return each way's median seconds for forward and backward, and the budget's real and planned peak."""
    config = paceline.Config(
        run_dir=folder, device="cpu", sync=paceline.NoSync(), memory={"budget": f"{budget_bytes}B"}
    )
    model, batch, loss_fn = case
    with paceline.Run(config) as run:
        run.attach(model)
        ways = {"plain": model, "checkpoint": by_block(model), "Paceline": model}
        rng = random.Random(0)
        timed = [way for _ in range(rounds) for way in rng.sample([*ways], len(ways))]
        order = ["Paceline"] * _STEPS_TO_SETTLE + timed + ["Paceline"]
        seconds = {way: [] for way in ways}
        for way, batch in zip(order, run.batches(case.batch for _ in order), strict=False):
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
    peak_bytes = meter.peak_bytes + held_bytes(model, batch)
    figures = {way: statistics.median(times) for way, times in seconds.items()}
    return figures | {"peak_bytes": peak_bytes, "planned_bytes": choice["chosen"][0]}


def real(name: str, examples: str, length: str, rounds: str) -> dict:
    """Time the three ways, with a budget 2% above the peak that per-block checkpointing reaches."""
    case = MODEL_CASES[name](int(examples), int(length))
    plain_bytes, peer_bytes = peak_of(case, case.model), peak_of(case, by_block(case.model))
    with tempfile.TemporaryDirectory() as folder:
        figures = interleave(case, int(1.02 * peer_bytes), int(rounds), folder)
    return figures | {"plain_bytes": plain_bytes, "checkpoint_bytes": peer_bytes}


def tiny(name: str, path: str) -> dict:
    """Time the full-size model's ops and plan on tensors so small that only the host's work is left."""
    case = MODEL_CASES[name](2, 32 if name == "ResNet-50" else 8, is_tiny=True)
    plan = carried_over(restore(SavedPlan, json.loads(Path(path).read_text())), case)
    plans = SavedPlans(2 * plan.choice.chosen.peak_bytes, [plan])
    with tempfile.TemporaryDirectory() as folder:
        write_json(saved := Path(folder, "budget.json"), asdict(plans))
        figures = interleave(case, plans.budget_bytes, 100, folder)
        assert read_record(SavedPlans, saved) == plans, "The run made a plan of its own."
    return figures | {"dropped": len(plan.dropped)}


def carried_over(plan: SavedPlan, case: ModelCase) -> SavedPlan:
    """Return the plan from fake tensors, renumbered for the ops that this model really runs.

    The two differ because on fake tensors transformers builds a mask that it otherwise leaves out.
    """
    executor = PlanExecutor(Gauge(torch.device("cpu")), sys.maxsize)
    executor.explore()
    executor.begin()
    with executor.tape.recording():
        loss = case.loss_fn(case.model, case.batch)
    loss.backward()
    names = [op.name for op in executor.tracer.trace("", 2, plan.start, []).ops]
    executor.close(has_failed=False)
    blocks = SequenceMatcher(
        None, [name for name, _ in plan.ops], names, autojunk=False
    ).get_matching_blocks()
    numbers = {full + offset: own + offset for full, own, size in blocks for offset in range(size)}
    return SavedPlan(
        replace(plan.choice, site=f"{Path(__file__).name}:{_forward_line()}"),
        plan.start._replace(batch_bytes=2**30),
        ops=[(name, 2**30) for name in names],
        forward_ops=len(names),
        dropped=[(numbers[op], position) for op, position in plan.dropped if op in numbers],
        distrusted=[],
    )


def _forward_line() -> int:
    return next(
        n for n, line in enumerate(Path(__file__).read_text().splitlines(), 1) if "with run.forward()" in line
    )


def count_replays() -> Counter[str]:
    """Return a count by op, which every later replay in this process adds to."""
    counts, replay = Counter[str](), PlanExecutor.replay

    def counted(executor: PlanExecutor, recipe: Recipe, call: Callable[[], object]) -> object:
        counts[recipe.kind.name] += 1
        return replay(executor, recipe, call)

    PlanExecutor.replay = counted
    return counts


def on_gpu(name: str, examples: str, budget: str, precision: str) -> dict:
    """Train under a budget, and return this rank's memory record with its driver requests and replays."""
    sync, replays = paceline.Average(every=3, check_finite=False), count_replays()
    with kept_run("run", device="cuda", sync=sync, precision=precision, memory={"budget": budget}) as run:
        model, batch, loss_fn = MODEL_CASES[name](int(examples))
        if precision != "fp32":
            model.to(memory_format=torch.channels_last)
        run.attach(model.to(run.device), torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9))
        requests = []
        for each in run.batches(batch for _ in range(12)):
            run.step(lambda each: loss_fn(model, each), each)
            requests.append(torch.cuda.memory_stats()["num_device_alloc"])
    record = json.loads((run.dir / "memory.json").read_text())["ranks"][run.rank]
    return record | {
        "requests": [later - earlier for earlier, later in itertools.pairwise(requests)],
        "replays": replays,
        "has_varied": "got another result" in (run.dir / f"rank{run.rank}.log").read_text(),
    }


if __name__ == "__main__":
    write_result({"real": real, "tiny": tiny, "gpu": on_gpu}[sys.argv[1]](*sys.argv[2:]))

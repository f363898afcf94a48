"""Run the benchmarks and print their tables: python benchmarks/run.py [SUITE...]

`memory=int8,overlap,large,cpu` runs only the variants with int8 or overlap in their name, on one model and
one device. The others are `small` and `cuda`.

Timings are medians of interleaved repeats, so run nothing else meanwhile. All traffic stays on loopback,
or between two network namespaces of its own.
"""

import statistics
import sys
import tempfile

import torch

import models
import plan_accuracy
import soak as soaking
from budgets import budget, budget_gpu, budget_time
from campaign import campaign
from gpu_path import frozen, host_time, launches
from launching import SHAPED_LINK, MiB, against_first, can_run, gpu_if_any, launch, print_table
from main_job import main_job
from peaks import memory
from quality import quality, time_to_loss
from sizing import finder, predictor
from speed import diloco, gradient, link, overlap, scaling, sync


def slow_rank() -> None:
    times = launch("slow_rank.py")[0]
    print_table("A pass on 2 CPU ranks, of which one is four times slower", {"time": against_first(times)})


def step() -> None:
    times = launch("step_cost.py")[0]
    plain, ours = times.values()
    rows = {name: f"{us:.0f}" for name, us in times.items()} | {"Paceline's own cost": f"{ours - plain:.0f}"}
    print_table("A step with no sync, on 2 CPU ranks", {"microseconds": rows})


def monitoring() -> None:
    devices = {"CPU": ("cpu", [])} | gpu_if_any()
    columns = {}
    for label, (device, under) in devices.items():
        figures = launch("monitoring_cost.py", device, ranks=1, under=under)[0]
        columns[label] = {"Microseconds in a step": f"{figures:.0f}", "Share": f"{figures / 50_000:.2%}"}
    print_table("What monitoring adds to a step of 50 ms, with 604 tensors", columns)


def plan() -> None:
    links = {"one host": None}
    if can_run(SHAPED_LINK, "The shaped link"):
        links["1 Gbit/s"] = "1Gbit"
    pairs: dict[str, list[tuple[float, float]]] = {}
    for _ in range(plan_accuracy.ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            for label, rate in links.items():
                predicted = plan_accuracy.predict(folder, rate)
                under = SHAPED_LINK if rate else None
                measured = launch("plan_accuracy.py", "measure", ranks=1 if rate else 2, under=under)[0]
                for rule, speed in measured.items():
                    pairs.setdefault(f"{label}, {rule}", []).append((predicted[rule], speed))
    columns: dict[str, dict[str, str]] = {"predicted": {}, "measured": {}, "error": {}, "single rounds": {}}
    for row, rounds in pairs.items():
        guess, speed = map(statistics.median, zip(*rounds, strict=True))
        errors = [one / other - 1 for one, other in rounds]
        cells = (
            f"{guess:.2f}",
            f"{speed:.2f}",
            f"{guess / speed - 1:+.1%}",
            f"{min(errors):+.0%} to {max(errors):+.0%}",
        )
        for column, cell in zip(columns.values(), cells, strict=True):
            column[row] = cell
    print_table("Samples per second on 2 CPU ranks, against paceline plan", columns)


def save() -> None:
    devices = {"CPU": "cpu"} | (
        {torch.cuda.get_device_name(): "cuda"} if torch.cuda.device_count() > 1 else {}
    )
    columns = {
        f"{label}, {name}": against_first(launch("save_pause.py", name, device)[0])
        for label, device in devices.items()
        for name in models.SHAPES
    }
    print_table("The pause for saving the model and AdamW's state on each of 2 ranks", columns)


def soak() -> None:
    columns: dict[str, dict[str, str]] = {"resident MiB": {}, "threads": {}, "file descriptors": {}}
    for rule in soaking.RULES:
        for rank, (first, *_, last) in enumerate(launch("soak.py", rule, 10_000)):
            cells = (
                f"{first[0] / MiB:.1f} to {last[0] / MiB:.1f}",
                *(f"{first[at]} to {last[at]}" for at in (1, 2)),
            )
            for column, cell in zip(columns.values(), cells, strict=True):
                column[f"{rule}, rank {rank}"] = cell
    print_table("From sync 1,000 to sync 10,000, on 2 CPU ranks", columns)


SUITES = {
    suite.__name__: suite
    for suite in (
        sync,
        diloco,
        gradient,
        launches,
        host_time,
        frozen,
        main_job,
        link,
        overlap,
        scaling,
        quality,
        time_to_loss,
        slow_rank,
        step,
        monitoring,
        memory,
        predictor,
        finder,
        plan,
        budget,
        budget_time,
        budget_gpu,
        save,
        soak,
        campaign,
    )
}

if __name__ == "__main__":
    asked = [argument.partition("=") for argument in sys.argv[1:] or SUITES]
    for name, _, words in asked:
        if name not in SUITES:
            sys.exit(f"There is no suite {name}. Choose from: {', '.join(SUITES)}.")
        if words and name != "memory":
            sys.exit(f"The suite {name} has no choice of variants. Leave out ={words}.")
    for name, _, words in asked:
        SUITES[name](*filter(None, words.split(",")))

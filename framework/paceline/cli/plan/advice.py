"""Recommends a command line and a sync rule from a plan's predictions, and lists what they assume."""

import math
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paceline.autotune.calibration import Calibration
from paceline.cli.plan.grid import BATCH, Grid, rule_of
from paceline.cli.plan.hardware import Hardware, format_rate
from paceline.cli.plan.prediction import (
    BUDGET,
    HOP_S,
    PAYLOAD_SHARE,
    Forecast,
    Prediction,
    assumed_link_rate,
    compute_seconds,
    sent_copies,
)
from paceline.report.wording import number
from paceline.settings import MiB, format_bytes
from paceline.sync.rules import (
    CompressedGradient,
    Gradient,
    SparseLink,
    SyncRule,
    island_size_of,
    rules_by_name,
)

_MIN_EFFICIENCY = 0.7
# Speeds this close to the best are within the timings' noise.
_NEAR_SHARE = 0.95
_RANKS_PER_NODE = 8

# A rule suits a link if its bytes take at most this share of a step, about what backward can hide.
_MOST_SHARE = 1 / 3
_LOSS = "Its measured loss is {} that of exact gradients."
_LOW_MOMENTUM = "Set the optimizer's beta1 or momentum to 0."


class Advice(NamedTuple):
    """A recommended command line, and the reason for it."""

    reason: str
    # Empty if nothing fits.
    command: str


def recommend(forecast: Forecast, hardware: Hardware) -> Prediction | None:
    """Pick the fastest point that fits and scales well, or None if nothing fits.

    Of near equals, the one that changes training the least wins.
    """
    measured = forecast.measured
    # The default world sizes are there to show the trend, not because the user has so many ranks.
    most_ranks = math.inf if hardware.world_sizes else measured.local_ranks
    left = [each for each in forecast.predictions if each.fits]
    for wanted in (
        lambda each: each.world_size == 1 or each.period is not None,
        lambda each: each.world_size * each.batch_size <= (measured.calibration.examples or math.inf),
        lambda each: each.world_size <= most_ranks,
        lambda each: each.efficiency >= _MIN_EFFICIENCY,
    ):
        left = list(filter(wanted, left)) or left
    if not left:
        return None
    best = max(each.samples_per_second for each in left)
    near = [each for each in left if each.samples_per_second >= _NEAR_SHARE * best]
    return min(near, key=lambda each: (each.world_size, each.period or 0, each.batch_size))


def advise(forecast: Forecast, hardware: Hardware, grid: Grid, script: Sequence[str]) -> Advice:
    """Return the command line of the recommended point, or say why nothing fits."""
    subject = f" for {' '.join(grid.words(forecast.label))}" if forecast.label else ""
    if (best := recommend(forecast, hardware)) is None:
        return Advice(f"Nothing fits{subject}. {_shortfall(forecast)}", "")
    reason = (
        f"Recommended{subject}: a predicted {number(best.samples_per_second)} samples/s at "
        f"{best.efficiency:.0%} efficiency, with {format_bytes(best.peak_process_bytes)} on each rank."
    )
    launcher = launcher_for(best.world_size, hardware.link_bytes_per_s is not None)
    calibration, words = forecast.measured.calibration, grid.words(best.point)
    if _has_own_batch_size(calibration) and best.batch_size != calibration.first_batch:
        reason += f" First change the script's source to make batches of {best.batch_size}."
    if words and not calibration.takes_overrides:
        reason += f" The script takes no overrides, so put these in its Config: {' '.join(words)}."
        words = []
    return Advice(reason, f"{launcher} {shlex.join([*script, *words])}")


def _has_own_batch_size(calibration: Calibration) -> bool:
    """Whether the script makes batches of a size other than data.batch_size."""
    configured = calibration.settings.get(BATCH, "")
    return configured.isdigit() and calibration.first_batch not in (int(configured), calibration.examples)


def _shortfall(forecast: Forecast) -> str:
    """Say how much memory the smallest point lacks, and what would make it fit."""
    least = min(forecast.predictions, key=lambda each: each.peak_allocated_bytes - each.usable_bytes)
    calibration = forecast.measured.calibration
    needed, usable = format_bytes(least.peak_allocated_bytes), format_bytes(least.usable_bytes)
    if calibration.passes and (budget := calibration.settings.get(BUDGET, "None")) != "None":
        return (
            f"The smallest case, batch {least.batch_size:,}, needs {needed} for tensors under "
            f"{BUDGET}={budget}, and the device leaves them {usable}. "
            "Set the budget between the two, or try data.micro_batch_size=auto."
        )
    sync_bytes = least.peak_allocated_bytes - calibration.peak_bytes(least.batch_size, least.micro_batch_size)
    if largest := calibration.largest(least.usable_bytes - sync_bytes):
        fix = f"Try {BATCH}={largest}, or keep the batch with data.micro_batch_size=auto."
    else:
        fix = "Not even one example fits, so try memory.shard, memory.offload_optimizer or a smaller model."
    if forecast.curve and forecast.curve.curve[-1].peak_bytes + sync_bytes < (
        room := int(0.95 * least.usable_bytes)
    ):
        fix += f" {BUDGET}={room // MiB}MiB would fit it by recomputing."
    return (
        f"The smallest case, batch {least.batch_size:,}, needs {needed} for tensors, and a device of "
        f"{format_bytes(forecast.capacity_bytes)} leaves them {usable}, after "
        f"{format_bytes(calibration.outside_bytes)} for the context, and a margin. {fix}"
    )


def launcher_for(ranks: int, has_wire: bool) -> str:
    """Return the start of the command line that runs this many ranks."""
    if ranks == 1:
        return "python"
    if ranks <= _RANKS_PER_NODE and not has_wire:
        return f"torchrun --standalone --nproc-per-node {ranks}"
    per_node = 1 if ranks <= _RANKS_PER_NODE else math.gcd(ranks, _RANKS_PER_NODE)
    nodes = f"--nnodes {ranks // per_node} --nproc-per-node {per_node}"
    return f"torchrun {nodes} --rdzv-backend c10d --rdzv-endpoint FIRST_HOST:29400"


def assumptions(forecasts: Sequence[Forecast], hardware: Hardware) -> list[str]:
    """List what the predictions assume, without repeats."""
    lines = [line for forecast in forecasts for line in _assumptions(forecast, hardware)]
    lines.append(
        "Efficiency is against as many lone ranks at the same batch. Start-up, warm-up, evaluation and slow "
        "ranks are left out, and so is what a larger batch or a longer period does to the model's quality."
    )
    return list(dict.fromkeys(lines))


def _assumptions(forecast: Forecast, hardware: Hardware) -> Iterator[str]:
    measured, calibration, rows = forecast.measured, forecast.measured.calibration, forecast.predictions
    if measured.device_type == "cpu":
        yield (
            f"Measured on a CPU, with OMP_NUM_THREADS={measured.threads}. As a "
            "prediction for a GPU, the memory is a guide and the speeds do not carry over: plan on one GPU."
        )
    else:
        yield f"Measured on {calibration.device_name}. Each rank is taken to have one to itself."
    yield (
        f"Each rank has {format_bytes(forecast.capacity_bytes)}. The process figure adds what it holds "
        "beside its tensors. To fit, it must also leave the batch finder's margin free."
    )
    if any(each.world_size > 1 for each in rows):
        yield _link(assumed_link_rate(measured, hardware.link_bytes_per_s), bool(measured.link_seconds))
    if calibration.settings.get("sync.island_size") == "node":
        yield "sync.island_size=node makes all ranks one island. For several nodes, give the ranks of one."
    if calibration.method == "aligned":
        yield "The script's ops change with the batch size, so its memory is less certain."
    if calibration.settings.get(BUDGET, "None") != "None":
        yield (
            "The time that recomputing adds is modelled, and was not measured."
            if calibration.passes
            else f"{BUDGET} is left out: the script has no pass in run.step or run.forward with steady ops."
        )
    if not all(each.is_timed for each in rows):
        yield "~ marks a batch size outside those that were timed. Pass --fresh to time those that fit."
    for name in dict.fromkeys(each.rule for each in rows):
        if name not in rules_by_name():
            yield f"sync={name} is the script's own rule. It is taken to cost the memory and time of DiLoCo."
        elif rules_by_name()[name].asynchronous:
            yield f"sync={name} is taken to cost the time of its synchronous form."
    if calibration.examples and any(
        each.world_size * each.batch_size > calibration.examples for each in rows
    ):
        yield f"In some rows, one step of all ranks takes more than the {calibration.examples:,} examples."
    if _has_own_batch_size(calibration):
        yield (
            f"The script's source makes batches of {calibration.first_batch:,}, whatever {BATCH} says. "
            "Change the source to get another row's batch."
        )


def _link(wire_bytes_per_s: float | None, is_measured: bool) -> str:
    if wire_bytes_per_s is None:
        return (
            "Syncs were timed on 2 ranks of one host, and scaled as a ring's traffic is. That flatters ranks "
            "on several hosts: pass --link with the network's speed."
        )
    unmeasured = "" if is_measured else " With one GPU, no sync could be timed; --link sets the speed."
    return (
        f"Each rank has a wire of {format_rate(wire_bytes_per_s)} each way, {PAYLOAD_SHARE:.0%} of it "
        f"payload, with {HOP_S * 1e6:g} microseconds a hop.{unmeasured}"
    )


class _Choice(NamedTuple):
    rule: SyncRule
    overrides: str
    # What was measured on 4 ranks, against a tuned DistributedDataParallel.
    loss: str


# The safest first.
_CHOICES = (
    _Choice(Gradient(), "sync=gradient", "It computes what DistributedDataParallel does."),
    _Choice(Gradient(compress="int8"), "sync=gradient sync.compress=int8", _LOSS.format("as low as")),
    _Choice(SparseLink(), "sync=sparse_link", f"{_LOSS.format('within 1% of')} {_LOW_MOMENTUM}"),
    _Choice(CompressedGradient(), "sync=compressed_gradient", _LOSS.format("up to 3% above")),
    _Choice(
        SparseLink(block=127),
        "sync=sparse_link sync.block=127",
        f"{_LOSS.format('about 3% above')} {_LOW_MOMENTUM}",
    ),
)


def rule_for_link(forecast: Forecast, hardware: Hardware, grid: Grid, script: Sequence[str]) -> Advice | None:
    """Return the safest rule whose bytes the link carries in a third of a step, or else the thriftiest."""
    rate, calibration = hardware.link_bytes_per_s, forecast.measured.calibration
    rows = [each for each in forecast.predictions if each.fits and each.world_size > 1]
    if not (rate and rows and (best := recommend(forecast, hardware))):
        return None
    sizes = [each.world_size for each in rows]
    ranks = max(sizes) if hardware.world_sizes else min(sizes)
    row = min(
        (each for each in rows if each.world_size == ranks), key=lambda r: r.batch_size != best.batch_size
    )
    island_size = island_size_of(rule_of(row.point, calibration.settings), ranks)
    if (replicas := ranks // island_size) == 1:
        return None
    step_s = compute_seconds(forecast.measured, row.batch_size, ranks)

    def share_of(choice: _Choice) -> float:
        sent_bytes = sent_copies(choice.rule, replicas) * calibration.synced_bytes
        return sent_bytes / (rate * PAYLOAD_SHARE) / step_s

    choice = min(_CHOICES, key=lambda each: max(share_of(each), _MOST_SHARE))
    percent = math.ceil(100 * share_of(choice))
    reason = (
        f"For {ranks:,} ranks at {format_rate(rate)} and batch {row.batch_size:,}, choose "
        f"{choice.overrides}: its bytes take {percent:,}% of a step's time. {choice.loss}"
    )
    if not calibration.takes_overrides:
        return Advice(reason, "")
    kept = {key: value for key, value in row.point.items() if not key.startswith("sync")}
    words = [*script, *grid.words(kept), *choice.overrides.split()]
    words += [f"sync.island_size={island_size}"] * (island_size > 1)
    return Advice(reason, f"{launcher_for(ranks, has_wire=True)} {shlex.join(words)}")

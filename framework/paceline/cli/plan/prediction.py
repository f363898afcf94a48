"""Predicts memory and speed at each point of the grid.

A step's time is its measured compute, plus a sync that was measured or that crosses an assumed wire.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np

from paceline.autotune import finder
from paceline.autotune.finder import Tradeoffs
from paceline.cli.plan.grid import (
    BATCH,
    PERIOD,
    RULE,
    Grid,
    GridPoint,
    Variant,
    combinations,
    rule_name,
    rule_of,
)
from paceline.cli.plan.hardware import Hardware
from paceline.cli.plan.measurement import Measurement, Timings
from paceline.errors import ConfigError
from paceline.memory.config import MemoryConfig
from paceline.records.memory import Choice
from paceline.sync import footprint
from paceline.sync.clock import smallest_period
from paceline.sync.compression.sparse import sent_share
from paceline.sync.rules import (
    Diloco,
    Gradient,
    SparseLink,
    SyncRule,
    fragments_of,
    island_size_of,
    never_syncs,
    sends_gradients,
)
from paceline.train.step.optimizer_sharding import check_sharding

MICRO_BATCH, BUDGET = "data.micro_batch_size", "memory.budget"

# TCP's payload in an Ethernet frame of the usual size.
PAYLOAD_SHARE = 1448 / 1514
HOP_S = 50e-6
# Where there is neither a second GPU to measure with, nor --link.
FALLBACK_BYTES_PER_S = 100e9 / 8
_SENT_SHARES = {"none": 1.0, "bf16": 0.5, "int8": 33 / 128, "int3": 14 / 144}
# The share of a step behind which gradients travel, and of a sync that no overlap hides.
_BACKWARD_SHARE, _NEVER_HIDDEN = 1 / 3, 1 / 16


@dataclass(frozen=True)
class Prediction:
    """The memory and speed of one grid point at one world size."""

    # The overrides that give it.
    point: GridPoint
    world_size: int
    batch_size: int
    micro_batch_size: int | None
    rule: str
    # The steps between syncs, or None if there are none.
    period: int | None
    # For one rank. `peak_process_bytes` adds the context and the communicator, but no cache.
    peak_allocated_bytes: int
    peak_process_bytes: int
    usable_bytes: int
    fits: bool
    samples_per_second: float
    efficiency: float
    # Whether a step was timed at this batch size, or on both sides of it.
    is_timed: bool


@dataclass(frozen=True)
class Forecast:
    """The predictions that one calibration gives."""

    label: GridPoint
    measured: Measurement
    capacity_bytes: int
    predictions: list[Prediction]
    # Memory against extra compute at the largest batch, for a script that uses run.step or run.forward.
    curve: Choice | None = None


def forecast(
    grid: Grid, variant: Variant, by_world_size: Mapping[int, Measurement], hardware: Hardware
) -> Forecast:
    """Predict each of a variant's points at each world size."""
    measured = by_world_size[max(by_world_size)]
    points = variant.points if grid.has_sweep else _default_points(variant.points[0], measured)
    capacity = _capacity_bytes(measured, hardware.device_bytes)
    predictions, seen, tradeoffs = [], set(), Tradeoffs(measured.calibration)
    if measured.shard != "none":
        points = _that_can_shard(points, measured, max(by_world_size))
    for ranks, own in by_world_size.items():
        own_tradeoffs = tradeoffs if own is measured else Tradeoffs(own.calibration)
        for point in points:
            if ranks % island_size_of(rule_of(point, own.calibration.settings), ranks):
                continue
            each = predict(own, point, ranks, capacity, hardware, own_tradeoffs)
            # One rank never syncs, and gradients have no period, so some points are the same.
            figures = (each.batch_size, each.period, each.peak_allocated_bytes, each.samples_per_second)
            if (key := (ranks, ranks > 1 and each.rule, *figures)) not in seen:
                seen.add(key)
                predictions.append(each)
    if not predictions:
        raise ConfigError(
            f"sync.island_size divides none of the numbers of ranks {[*by_world_size]}. Plan for others."
        )
    largest, curve = max(predictions, key=lambda each: each.micro_batch_size or each.batch_size), None
    if measured.calibration.passes:
        curve = tradeoffs.choice(
            largest.batch_size, largest.micro_batch_size, _budget_bytes(measured, capacity)
        )
    return Forecast(variant.label, measured, capacity, predictions, curve)


def _that_can_shard(points: list[GridPoint], measured: Measurement, ranks: int) -> list[GridPoint]:
    """Leave out the rules that a run would refuse, and raise its error if that is all of them."""
    settings = measured.calibration.settings
    kept = [point for point in points if _shares_gradients(rule_of(point, settings))] or points
    budget = None if settings.get(BUDGET, "None") == "None" else settings[BUDGET]
    check_sharding(
        MemoryConfig(shard=measured.shard, budget=budget), rule_of(kept[0], settings), ranks, False
    )
    return kept


def _shares_gradients(rule: SyncRule) -> bool:
    return sends_gradients(rule) or rule.island_size != 1


def predict(
    measured: Measurement,
    point: GridPoint,
    ranks: int,
    capacity_bytes: int,
    hardware: Hardware,
    tradeoffs: Tradeoffs,
) -> Prediction:
    """Predict one point at one world size."""
    calibration, settings = measured.calibration, measured.calibration.settings
    rule = rule_of(point, settings)
    island_size = island_size_of(rule, ranks)
    rule.pull(ranks // island_size)
    sync_bytes = footprint.sync_bytes(rule, calibration.synced_bytes, ranks, measured.device_type)
    sync_bytes += footprint.bucket_bytes(measured.shard, calibration.trained_bytes, ranks)
    communicator_bytes = footprint.communicator_bytes(
        rule, ranks, measured.device_type, capacity_bytes, hardware.device_bytes or capacity_bytes
    )
    room_bytes = int(finder.usable_bytes(calibration, capacity_bytes, sync_bytes + communicator_bytes))
    largest: Callable[[int | None, int], int] = partial(calibration.largest, room_bytes)
    budget_bytes = _budget_bytes(measured, capacity_bytes)
    if budget_bytes is not None and (budget_bytes := budget_bytes - sync_bytes) <= room_bytes:
        largest = partial(tradeoffs.largest, budget_bytes)
    batch_size, micro_batch_size = _sizes(measured, point, ranks, largest)
    peak_bytes, slowdown = calibration.peak_bytes(batch_size, micro_batch_size), 1.0
    fits = calibration.fits(room_bytes, batch_size, micro_batch_size)
    if budget_bytes is not None and peak_bytes > budget_bytes:
        peak_bytes = max(budget_bytes, tradeoffs.lowest_bytes(batch_size, micro_batch_size))
        fits = peak_bytes <= min(budget_bytes, room_bytes)
        slowdown += tradeoffs.extra_time(batch_size, micro_batch_size, budget_bytes)
    allocated_bytes = peak_bytes + sync_bytes
    step_s = slowdown * compute_seconds(measured, batch_size, ranks)
    sync_s = sync_seconds(measured, rule, ranks // island_size, hardware.link_bytes_per_s, step_s)
    period = period_of(rule, sync_s, step_s)
    # Under memory.shard=gradients, each micro-batch is an exchange.
    passes = math.ceil(batch_size / (micro_batch_size or batch_size)) if measured.shard == "gradients" else 1
    factor = (2 * passes + 1) / 3
    if island_size > 1:
        step_s += factor * sync_seconds(measured, Gradient(), island_size, None, step_s)
    else:
        sync_s *= factor
    step_s = step_s * (1 + waiting_share(measured, rule, ranks, period)) + sync_s / period
    syncs, timed = ranks > 1 and not never_syncs(rule), dict(calibration.step_seconds)
    return Prediction(
        point=point,
        world_size=ranks,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        rule=rule_name(point, settings),
        period=period if syncs else None,
        peak_allocated_bytes=allocated_bytes,
        peak_process_bytes=allocated_bytes + calibration.outside_bytes + communicator_bytes,
        usable_bytes=max(0, room_bytes) + sync_bytes,
        fits=fits,
        samples_per_second=ranks * batch_size / step_s,
        efficiency=slowdown * compute_seconds(measured, batch_size, 1) / step_s,
        is_timed=min(timed) <= batch_size <= max(timed),
    )


def _sizes(
    measured: Measurement, point: GridPoint, ranks: int, largest: Callable[[int | None, int], int]
) -> tuple[int, int | None]:
    """Return the batch and micro-batch sizes, with `auto` resolved."""
    calibration = measured.calibration
    if point.get(BATCH, calibration.settings.get(BATCH)) == "auto":
        batch_size = max(1, largest(None, calibration.most_batch(ranks)))
    else:
        batch_size = int(float(point.get(BATCH, calibration.first_batch)))
    split = calibration.settings.get(MICRO_BATCH, "")
    if split == "auto":
        return batch_size, max(1, largest(batch_size, batch_size))
    return batch_size, min(batch_size, int(split)) if split.isdigit() else None


def _budget_bytes(measured: Measurement, capacity_bytes: int) -> int | None:
    """Return memory.budget, or None if it is unset or the script's passes could not be traced."""
    setting = measured.calibration.settings.get(BUDGET, "None")
    if setting == "None" or not measured.calibration.passes:
        return None
    return MemoryConfig(budget=setting).budget_bytes(capacity_bytes)


def _capacity_bytes(measured: Measurement, device_bytes: int | None) -> int:
    """Return the memory that a rank may use: the device's, or memory.limit if that is less."""
    if device_bytes is None:
        return measured.calibration.capacity_bytes
    limit = measured.calibration.settings.get("memory.limit", "None")
    limit_bytes = None if limit == "None" else MemoryConfig(limit=limit).limit_bytes(device_bytes)
    return min(device_bytes, limit_bytes or device_bytes)


def _default_points(given: GridPoint, measured: Measurement) -> list[GridPoint]:
    """Make a grid for a plan with no axis: the config, a larger batch, a longer period, gradient sync.

    What is given stays fixed.
    """
    calibration = measured.calibration
    own, rule = calibration.first_batch, rule_of(given, calibration.settings)
    larger = [size for size, _ in sorted(calibration.step_seconds) if size >= 2 * own][:1]
    axes = {BATCH: [str(size) for size in (own, *larger)]}
    if not (sends_gradients(rule) or never_syncs(rule)) and isinstance(rule.every, int):
        axes[PERIOD] = [str(rule.every), str(10 * rule.every)]
    points = list(combinations(axes | {key: [value] for key, value in given.items()}))
    if not any(key.partition(".")[0] == RULE for key in given):
        points += combinations(
            {BATCH: axes[BATCH], RULE: [Gradient.name]} | {k: [v] for k, v in given.items()}
        )
    return points


def interpolate(timings: Timings, batch_size: int) -> float:
    """Estimate a step's seconds at this batch size.

    Beyond the timed sizes, a larger batch is no more efficient, and a smaller one no quicker.
    """
    sizes, seconds = zip(*sorted(dict(timings).items()), strict=True)
    return float(np.interp(batch_size, sizes, seconds) * max(1, batch_size / sizes[-1]))


def compute_seconds(measured: Measurement, batch_size: int, ranks: int) -> float:
    """Estimate a step's seconds with data loading, and without syncs."""
    calibration = measured.calibration
    timings = (ranks > 1 and measured.busy_step_seconds) or calibration.step_seconds
    step_s, load_s = interpolate(timings, batch_size), calibration.load_seconds * batch_size
    workers = int(calibration.settings.get("data.num_workers", 0))
    return max(step_s, load_s / workers) if workers else step_s + load_s


def period_of(rule: SyncRule, sync_s: float, step_s: float) -> int:
    """Return the steps between syncs of the whole model. The gradient rule's `every` is only for buffers."""
    if sends_gradients(rule):
        return 1
    return rule.every if isinstance(rule.every, int) else smallest_period(rule, sync_s, step_s)


def waiting_share(measured: Measurement, rule: SyncRule, ranks: int, period: int) -> float:
    """Estimate the wait for the slowest rank at each sync, as a share of the compute."""
    if never_syncs(rule) or rule.asynchronous:
        return 0.0
    # Blom's estimate of the largest among that many normal draws.
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
    return deviations * measured.calibration.step_spread / math.sqrt(period / fragments_of(rule))


def assumed_link_rate(measured: Measurement, link_bytes_per_s: float | None) -> float | None:
    """Return the wire's bytes per second, or None where the measured syncs stand alone."""
    return link_bytes_per_s or (None if measured.link_seconds else FALLBACK_BYTES_PER_S)


def sent_copies(rule: SyncRule, ranks: int) -> float:
    """Return what a rank sends in one sync, as a multiple of the model's size."""
    if isinstance(rule, SparseLink):
        return (ranks - 1) * sent_share(rule.block)
    return 2 * (ranks - 1) / ranks * _SENT_SHARES[rule.compress]


def sync_seconds(
    measured: Measurement, rule: SyncRule, ranks: int, link_bytes_per_s: float | None, step_s: float
) -> float:
    """Estimate the time for which one sync of the whole model holds training up."""
    if ranks == 1 or never_syncs(rule):
        return 0.0
    calibration, wire = measured.calibration, assumed_link_rate(measured, link_bytes_per_s)
    is_gradient = sends_gradients(rule)
    # Each rank sends this many copies of the model, as in a ring. It is 1 on the two ranks that were timed.
    copies = 2 * (ranks - 1) / ranks
    moments = 0.0
    if rule.optimizer_state == "average" and not is_gradient:
        moments = calibration.optimizer_bytes / max(1, calibration.trained_bytes)
    seconds = 0.0
    if link := measured.link_seconds:
        timed = link.get("collective" if wire else rule.transport, link["auto"])
        state_s = max(0.0, timed["diloco"] - timed["average"]) * len(rule.state) / len(Diloco.state)
        seconds = copies * (1 + moments) * (timed["gradient"] if is_gradient else timed["average"] + state_s)
    if wire:
        # Slices are pipelined, so the host works while the wire does.
        sent_bytes = (sent_copies(rule, ranks) + copies * moments) * calibration.synced_bytes
        seconds = max(seconds, sent_bytes / (wire * PAYLOAD_SHARE)) + 2 * math.ceil(math.log2(ranks)) * HOP_S
    # A sharded optimizer's weights are all-gathered after its step, which is half of an all-reduce.
    is_sharded = measured.shard != "none" or calibration.fsdp_ranks
    gather_s = seconds / 2 if is_sharded and rule.island_size == 1 else 0.0
    # Where the processor itself moves the bytes, there is nothing to hide them behind.
    if not wire and measured.device_type == "cpu":
        return seconds + gather_s
    if is_gradient:
        return max(seconds - _BACKWARD_SHARE * step_s, _NEVER_HIDDEN * seconds) + gather_s
    if rule.offload and measured.device_type == "cuda":
        return seconds
    hidden_s = min(seconds / (1 + moments), fragments_of(rule) * rule.overlap_steps * step_s)
    return max(seconds - hidden_s, _NEVER_HIDDEN * seconds)

"""Memory and speed at each point of the grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from paceline.autotune import finder
from paceline.autotune.tradeoffs import Tradeoffs
from paceline.cli.plan import speed
from paceline.cli.plan.grid import (
    BATCH,
    PERIOD,
    RULE,
    Choice,
    Grid,
    Variant,
    combinations,
    rule_name,
    rule_of,
)
from paceline.cli.plan.hardware import DEFAULT_WORLD_SIZES, Hardware
from paceline.cli.plan.measurement import Measurement
from paceline.memory.config import MemoryConfig
from paceline.records import budget
from paceline.sync import footprint
from paceline.sync.rules import Gradient, NoSync

MICRO_BATCH, BUDGET = "data.micro_batch_size", "memory.budget"


@dataclass(frozen=True)
class Prediction:
    # The overrides that give it.
    choice: Choice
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

    label: Choice
    measured: Measurement
    capacity_bytes: int
    predictions: list[Prediction]
    # Memory against extra compute at the largest batch, for a script that uses run.step or run.forward.
    curve: budget.Choice | None = None


def forecast(grid: Grid, variant: Variant, measured: Measurement, hardware: Hardware) -> Forecast:
    choices = variant.choices if grid.has_sweep else _default_choices(variant.choices[0], measured)
    capacity = _capacity_bytes(measured, hardware.device_bytes)
    predictions, seen, tradeoffs = [], set(), Tradeoffs(measured.calibration)
    for ranks in hardware.world_sizes or DEFAULT_WORLD_SIZES:
        for choice in choices:
            each = predict(measured, choice, ranks, capacity, hardware, tradeoffs)
            # One rank never syncs, and gradients have no period, so some points are the same.
            figures = (each.batch_size, each.period, each.peak_allocated_bytes, each.samples_per_second)
            if (point := (ranks, ranks > 1 and each.rule, *figures)) not in seen:
                seen.add(point)
                predictions.append(each)
    largest, curve = max(predictions, key=lambda each: each.micro_batch_size or each.batch_size), None
    if measured.calibration.passes:
        curve = tradeoffs.choice(
            largest.batch_size, largest.micro_batch_size, _budget_bytes(measured, capacity)
        )
    return Forecast(variant.label, measured, capacity, predictions, curve)


def predict(
    measured: Measurement,
    choice: Choice,
    ranks: int,
    capacity_bytes: int,
    hardware: Hardware,
    tradeoffs: Tradeoffs,
) -> Prediction:
    calibration, settings = measured.calibration, measured.calibration.settings
    rule = rule_of(choice, settings)
    rule.pull(ranks)
    sync_bytes = footprint.sync_bytes(rule, calibration.trained_bytes, ranks, measured.device_type)
    communicator_bytes = footprint.communicator_bytes(
        rule, ranks, measured.device_type, capacity_bytes, hardware.device_bytes or capacity_bytes
    )
    room_bytes = int(finder.usable_bytes(calibration, capacity_bytes, sync_bytes + communicator_bytes))
    largest: Callable[[int | None, int], int] = partial(calibration.largest, room_bytes)
    budget_bytes = _budget_bytes(measured, capacity_bytes)
    if budget_bytes is not None and (budget_bytes := budget_bytes - sync_bytes) <= room_bytes:
        largest = partial(tradeoffs.largest, budget_bytes)
    batch_size, micro_batch_size = _sizes(measured, choice, ranks, largest)
    peak_bytes, slowdown = calibration.peak_bytes(batch_size, micro_batch_size), 1.0
    fits = calibration.fits(room_bytes, batch_size, micro_batch_size)
    if budget_bytes is not None and peak_bytes > budget_bytes:
        peak_bytes = max(budget_bytes, tradeoffs.lowest_bytes(batch_size, micro_batch_size))
        fits = peak_bytes <= min(budget_bytes, room_bytes)
        slowdown += tradeoffs.extra_time(batch_size, micro_batch_size, budget_bytes)
    allocated_bytes = peak_bytes + sync_bytes
    step_s = slowdown * speed.compute_seconds(measured, batch_size, ranks)
    sync_s = speed.sync_seconds(measured, rule, ranks, hardware.link_bytes_per_s, step_s)
    period = speed.period_of(rule, sync_s, step_s)
    step_s = step_s * (1 + speed.waiting_share(measured, rule, ranks, period)) + sync_s / period
    syncs, timed = ranks > 1 and not isinstance(rule, NoSync), dict(calibration.step_seconds)
    return Prediction(
        choice=choice,
        world_size=ranks,
        batch_size=batch_size,
        micro_batch_size=micro_batch_size,
        rule=rule_name(choice, settings),
        period=period if syncs else None,
        peak_allocated_bytes=allocated_bytes,
        peak_process_bytes=allocated_bytes + calibration.outside_bytes + communicator_bytes,
        usable_bytes=max(0, room_bytes) + sync_bytes,
        fits=fits,
        samples_per_second=ranks * batch_size / step_s,
        efficiency=slowdown * speed.compute_seconds(measured, batch_size, 1) / step_s,
        is_timed=min(timed) <= batch_size <= max(timed),
    )


def _sizes(
    measured: Measurement, choice: Choice, ranks: int, largest: Callable[[int | None, int], int]
) -> tuple[int, int | None]:
    """The batch and the micro-batch, with `auto` resolved."""
    calibration = measured.calibration
    if choice.get(BATCH, calibration.settings.get(BATCH)) == "auto":
        batch_size = max(1, largest(None, calibration.most_batch(ranks)))
    else:
        batch_size = int(float(choice.get(BATCH, calibration.first_batch)))
    split = calibration.settings.get(MICRO_BATCH, "")
    if split == "auto":
        return batch_size, max(1, largest(batch_size, batch_size))
    return batch_size, min(batch_size, int(split)) if split.isdigit() else None


def _budget_bytes(measured: Measurement, capacity_bytes: int) -> int | None:
    """None also where the script's passes could not be traced."""
    setting = measured.calibration.settings.get(BUDGET, "None")
    if setting == "None" or not measured.calibration.passes:
        return None
    return MemoryConfig(budget=setting).budget_bytes(capacity_bytes)


def _capacity_bytes(measured: Measurement, device_bytes: int | None) -> int:
    if device_bytes is None:
        return measured.calibration.capacity_bytes
    limit = measured.calibration.settings.get("memory.limit", "None")
    limit_bytes = None if limit == "None" else MemoryConfig(limit=limit).limit_bytes(device_bytes)
    return min(device_bytes, limit_bytes or device_bytes)


def _default_choices(given: Choice, measured: Measurement) -> list[Choice]:
    """The config beside a larger batch, a longer period, and gradient sync. What is given stays fixed."""
    calibration = measured.calibration
    own, rule = calibration.first_batch, rule_of(given, calibration.settings)
    larger = [size for size, _ in sorted(calibration.step_seconds) if size >= 2 * own][:1]
    axes = {BATCH: [str(size) for size in (own, *larger)]}
    if not isinstance(rule, Gradient | NoSync) and isinstance(rule.every, int):
        axes[PERIOD] = [str(rule.every), str(10 * rule.every)]
    choices = list(combinations(axes | {key: [value] for key, value in given.items()}))
    if not any(key.partition(".")[0] == RULE for key in given):
        choices += combinations(
            {BATCH: axes[BATCH], RULE: [Gradient.name]} | {k: [v] for k, v in given.items()}
        )
    return choices

"""Searches for the largest batch, or micro-batch, on one device: it predicts, and confirms by trials."""

import bisect
import functools
import math
from collections.abc import Callable

import numpy as np

from paceline.autotune.calibration import LARGEST_BATCH, Calibration, candidates
from paceline.autotune.trial import TrialFailed
from paceline.errors import ConfigError, PacelineError
from paceline.memory.limits import LIMIT_MARGIN
from paceline.recompute.planner import Planner
from paceline.recompute.review import lowest_budget_of, outcome_for, target_of
from paceline.records.memory import Choice
from paceline.records.summary import Baseline
from paceline.settings import format_bytes

# The share of the room for activations that is left free. It is wider where the steps' ops varied.
MARGIN, _WIDE_MARGIN = 0.02, 0.1
# The search ends once a trial has failed within this factor of the answer, or a prediction has within that.
_CLOSE_ENOUGH, _CLOSE_BY_PREDICTION = 1.075, 1.032
# The share of the room that tensors are taken to fill, where there is no model of the allocator.
_FILL_SHARE = 0.99
_PREDICTED_TRIALS, _LONGEST_STRIDE = 2, 4.0

Confirm = Callable[[int, int], tuple[Baseline | None, TrialFailed | None]]
# A curve that grows by no more than this many copies of the batch is of an op between the passes.
_COPIES_OF_THE_BATCH = 3


def trial_limit_bytes(calibration: Calibration, capacity_bytes: int, added_bytes: int) -> int:
    """Return what a trial may hold, so that the real process has room for `added_bytes` and a margin."""
    state_bytes = calibration.parameter_bytes + calibration.optimizer_bytes + calibration.outside_bytes
    margin = _WIDE_MARGIN if calibration.method == "aligned" else MARGIN
    return int(capacity_bytes - added_bytes - margin * max(0, capacity_bytes - added_bytes - state_bytes))


def usable_bytes(calibration: Calibration, capacity_bytes: int, added_bytes: int) -> int:
    """Return the room for tensors that the search aims at."""
    limit_bytes = trial_limit_bytes(calibration, capacity_bytes, added_bytes)
    cap_bytes = limit_bytes * (1 - LIMIT_MARGIN if calibration.device == "cuda" else 1)
    return int((cap_bytes - calibration.outside_bytes) * (1 if calibration.requests else _FILL_SHARE))


class BatchSearch:
    """Finds the largest batch that fits or, given `batch_size`, that batch's largest micro-batch.

    `confirm(size, limit_bytes)` runs a trial. The first trials follow the prediction, and later ones bisect.
    """

    def __init__(
        self,
        calibration: Calibration,
        capacity_bytes: int,
        added_bytes: int,
        batch_size: int | None,
        confirm: Confirm,
    ) -> None:
        self._calibration, self._batch_size, self._confirm = calibration, batch_size, confirm
        self._capacity_bytes, self._added_bytes = capacity_bytes, added_bytes
        self._limit_bytes = trial_limit_bytes(calibration, capacity_bytes, added_bytes)
        self._usable_bytes = usable_bytes(calibration, capacity_bytes, added_bytes)
        self._last_failure: TrialFailed | None = None
        self._peaks: set[int | None] = set()
        self._can_predict = calibration.grows

    def run(self, most: int, first_guess: int) -> int:
        """Return the size, which is at most `most`. `first_guess` is for where there is no prediction."""
        sizes = candidates(most, self._batch_size is not None)
        fits, fails, trials = 0, math.inf, 0
        stride = _CLOSE_ENOUGH if self._can_predict else 2.0
        guess: float = self._predict(1.0, most) if self._can_predict else first_guess
        while fails > fits * _CLOSE_ENOUGH and (open_sizes := [s for s in sizes if fits < s < fails]):
            size = open_sizes[min(bisect.bisect_left(open_sizes, guess), len(open_sizes) - 1)]
            has_fitted, used_bytes = self._try(size)
            fits, fails, trials = (size, fails, trials + 1) if has_fitted else (fits, size, trials + 1)
            if self._can_predict and used_bytes and trials <= _PREDICTED_TRIALS:
                # The trial ran to its end, and so has shown the prediction's error.
                guess = self._predict(self._peak(size) / used_bytes, most)
                if has_fitted and guess <= size * _CLOSE_BY_PREDICTION:
                    break
                continue
            middle = math.sqrt(fits * fails) if fits else 0
            guess = min(size * stride, middle) if has_fitted else max(size / stride, middle)
            stride = min(stride**2, _LONGEST_STRIDE)
        return fits

    def predicted_peak_bytes(self, size: int, sync_bytes: int) -> int | None:
        return self._peak(size) + sync_bytes if self._calibration.grows else None

    def _try(self, size: int) -> tuple[bool, int | None]:
        """Run a trial. Return whether it fitted, and the bytes that it needed if it ran to its end."""
        result, failure = self._confirm(size, self._limit_bytes)
        if failure and not failure.ran_out:
            raise PacelineError(
                f"A trial with a batch of {size} failed, and not for lack of memory: {failure}"
            )
        self._last_failure = failure
        has_fitted, used_bytes = (
            failure is None and self._is_allowed(result),
            result.memory.peak_allocated_bytes if result else None,
        )
        if result and self._calibration.device == "cpu":
            # Nothing refuses memory there, so a trial is judged afterwards.
            held_bytes = result.memory.process_bytes or 0
            has_fitted &= held_bytes <= self._limit_bytes
            used_bytes = max(held_bytes - self._calibration.outside_bytes, 1)
        if size == 1 and not has_fitted:
            raise self._nothing_fits(used_bytes)
        if result and has_fitted and self._batch_size is None:
            self._require_growth(result.memory.peak_allocated_bytes, size)
        return has_fitted, used_bytes

    def _is_allowed(self, result: Baseline | None) -> bool:
        return True

    def _peak(self, size: int) -> int:
        return self._calibration.peak_bytes(self._batch_size or size, size)

    def _predict(self, scale: float, most: int) -> int:
        """Predict the largest size, with the room multiplied by `scale` to correct the last prediction."""
        # The allocator's rounding is in its model already.
        scale = 1.0 if self._calibration.requests and abs(scale - 1) < MARGIN else scale
        return min(most, self._calibration.largest(scale * self._usable_bytes, self._batch_size, most))

    def _require_growth(self, peak_bytes: int | None, size: int) -> None:
        """Raise ConfigError if two sizes have had the same peak, since the script then ignores the size."""
        expects_more = not self._can_predict or (peak_bytes and self._peak(size) > 1.5 * peak_bytes)
        if peak_bytes in self._peaks and (
            size == LARGEST_BATCH or (self._calibration.curves and expects_more)
        ):
            raise ConfigError(
                "data.batch_size=auto has no effect, because the script's batches do not grow with it. "
                "Make them of run.batch_size examples, or pass the data set itself to run.batches."
            )
        self._peaks.add(peak_bytes)

    def _nothing_fits(self, used_bytes: int | None) -> ConfigError:
        calibration, room_bytes = self._calibration, max(self._usable_bytes, 0)
        model_bytes = calibration.parameter_bytes + calibration.trained_bytes + calibration.optimizer_bytes
        known_bytes = used_bytes or (self._peak(1) if calibration.curves else None)
        need = format_bytes(known_bytes or max(model_bytes, room_bytes))
        helps = (
            "Set memory.shard=gradients on several GPUs, or memory.offload_optimizer=true, or use a smaller "
            "model, bf16 weights or an optimizer with less state."
            if model_bytes > room_bytes
            else "Try precision=bf16, shorter examples or a fused optimizer."
        )
        if self._added_bytes > 0.1 * self._capacity_bytes:
            helps += " sync.offload=true makes room too."
        return ConfigError(
            f"Nothing fits: one example at a time needs {'' if known_bytes else 'more than '}{need} of "
            f"tensors, of which parameters, gradients and optimizer state take {format_bytes(model_bytes)}. "
            f"There is room for {format_bytes(room_bytes)}: {format_bytes(self._capacity_bytes)}, less "
            f"{format_bytes(calibration.outside_bytes)} for the context, {format_bytes(self._added_bytes)} "
            f"for syncing and a margin. {helps} Raise memory.limit, or free the device, if you can."
        )


class BudgetSearch(BatchSearch):
    """Searches under a budget that the device has room for. A trial that misses it has not fitted."""

    def __init__(
        self,
        calibration: Calibration,
        capacity_bytes: int,
        added_bytes: int,
        batch_size: int | None,
        confirm: Confirm,
        budget_bytes: int,
    ) -> None:
        super().__init__(calibration, capacity_bytes, added_bytes, batch_size, confirm)
        self._budget_bytes, self._tradeoffs = budget_bytes, Tradeoffs(calibration)
        self._can_predict &= bool(calibration.passes)

    def predicted_peak_bytes(self, size: int, sync_bytes: int) -> int | None:
        plain_bytes = super().predicted_peak_bytes(size, sync_bytes)
        return plain_bytes and min(plain_bytes, self._budget_bytes)

    def _is_allowed(self, result: Baseline | None) -> bool:
        return result is None or (result.memory.peak_allocated_bytes or 0) <= self._budget_bytes

    def _predict(self, scale: float, most: int) -> int:
        """Predict the largest size. A trial fills the budget at any size, so `scale` corrects nothing."""
        return self._tradeoffs.largest(self._budget_bytes, self._batch_size, most)

    def _nothing_fits(self, used_bytes: int | None) -> ConfigError:
        cause = (
            self._last_failure or "Its tensors went over memory.budget. Is its forward pass in run.forward()?"
        )
        return ConfigError(f"Nothing fits, not even one example at a time. {cause}")


class Tradeoffs:
    """Weighs memory against time, from the `passes` of a calibration.

    A micro-batch size of None stands for the whole batch.
    """

    def __init__(self, calibration: Calibration) -> None:
        self._calibration = calibration
        self._planners = functools.cache(self._make_planners)
        self._curve = functools.cache(lambda *sizes: self._largest_pass(*sizes).curve())

    def lowest_bytes(self, batch_size: int, micro_batch_size: int | None) -> int:
        """Return the lowest budget that can be met."""
        calibration = self._calibration
        flat = [
            each
            for each in calibration.curves
            if each.linear <= _COPIES_OF_THE_BATCH * calibration.example_bytes
        ]
        in_passes = map(lowest_budget_of, self._planners(batch_size, micro_batch_size))
        return round(max(*in_passes, *(curve.at(batch_size) for curve in flat), 0))

    def largest(self, budget_bytes: int, batch_size: int | None, most: int) -> int:
        """Return the largest batch that meets the budget, or micro-batch of `batch_size`. That may be 0."""
        sizes, target_bytes = (
            candidates(batch_size or most, are_parts=batch_size is not None),
            target_of(budget_bytes),
        )

        def fails(size: int, searches: bool) -> bool:
            return not all(
                each.can_meet(target_bytes) if searches else each.lowest_so_far.peak_bytes <= target_bytes
                for each in self._planners(batch_size or size, size)
            )

        # A search takes a second, so it looks only a little above what the first plans reach.
        reached = bisect.bisect_left(sizes, True, key=lambda size: fails(size, searches=False))
        near = bisect.bisect(sizes, 1.5 * sizes[max(reached - 1, 0)] + 1)
        found = bisect.bisect_left(sizes, True, reached, near, key=lambda size: fails(size, searches=True))
        return sizes[found - 1] if found else 0

    def extra_time(self, batch_size: int, micro_batch_size: int | None, budget_bytes: int) -> float:
        """Return the share of time that a budget adds. Reading it off the curve is quicker than planning."""
        curve = self._curve(batch_size, micro_batch_size)[::-1]
        peaks, times = [point.peak_bytes for point in curve], [point.extra_time for point in curve]
        return float(np.interp(target_of(budget_bytes), peaks, times))

    def choice(self, batch_size: int, micro_batch_size: int | None, budget_bytes: int | None) -> Choice:
        """Plan the script's largest pass. A budget below its lowest peak gets the plan with that peak."""
        planner = self._largest_pass(batch_size, micro_batch_size)
        return planner.plan(outcome_for(planner, budget_bytes)).choice

    def _largest_pass(self, batch_size: int, micro_batch_size: int | None) -> Planner:
        return max(self._planners(batch_size, micro_batch_size), key=lambda each: each.plain.peak_bytes)

    def _make_planners(self, batch_size: int, micro_batch_size: int | None) -> list[Planner]:
        size = min(batch_size, micro_batch_size or batch_size)
        traces = [large.towards(small, size) for small, large in self._calibration.passes]
        if size < batch_size:
            waiting_bytes = (batch_size - size) * self._calibration.example_bytes
            traces = [trace.as_later_part().raised(waiting_bytes) for trace in traces]
        return [Planner(trace) for trace in traces]

"""The search for the largest batch, or micro-batch, on one device: predict, then confirm."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from paceline.errors import ConfigError, PacelineError
from paceline.records.snapshot import Baseline
from paceline.settings import MiB, format_bytes
from paceline.sizing.calibration import LARGEST_BATCH, Calibration
from paceline.sizing.trial import TrialFailed

# The share of the room for activations that is left free. It is wider where the steps' ops varied.
MARGIN, _WIDE_MARGIN = 0.02, 0.1
# The search ends once the answer is known to within this factor.
_CLOSE_ENOUGH = 1.075
# The GPU's allocator is capped at 99% of a limit, and never packs its segments full.
_PACKING = 0.975

Confirm = Callable[[int, int], tuple[Baseline | None, TrialFailed | None]]


def trial_limit_bytes(calibration: Calibration, capacity_bytes: int, added_bytes: int) -> int:
    """What a trial may hold, so that the real process has room for `added_bytes` and the margin."""
    state_bytes = calibration.parameter_bytes + calibration.optimizer_bytes + calibration.outside_bytes
    margin = _WIDE_MARGIN if calibration.method == "aligned" else MARGIN
    return int(capacity_bytes - added_bytes - margin * max(0, capacity_bytes - added_bytes - state_bytes))


def usable_bytes(calibration: Calibration, capacity_bytes: int, added_bytes: int) -> int:
    """The peak of allocated bytes that the finder aims at."""
    return int(
        _PACKING * (trial_limit_bytes(calibration, capacity_bytes, added_bytes) - calibration.outside_bytes)
    )


@dataclass(frozen=True)
class Search:
    """With `batch_size`, it looks for that batch's micro-batch. `confirm(size, limit_bytes)` runs a trial."""

    calibration: Calibration
    capacity_bytes: int
    added_bytes: int
    most: int
    batch_size: int | None
    confirm: Confirm

    def run(self, first_guess: int) -> int:
        """`first_guess` is for where there is no prediction."""
        limit_bytes = trial_limit_bytes(self.calibration, self.capacity_bytes, self.added_bytes)
        usable = usable_bytes(self.calibration, self.capacity_bytes, self.added_bytes)
        fits, fails = 0, self.most + 1
        peaks: set[int | None] = set()
        predicted = self._predict(usable)
        size = self._even(min(first_guess if predicted is None else max(predicted, 1), self.most))
        for attempt in itertools.count():
            result, failure = self.confirm(size, limit_bytes)
            if failure and not failure.ran_out:
                raise PacelineError(
                    f"A trial with a batch of {size} failed, and not for lack of memory: {failure}"
                )
            used_bytes = self._used_bytes(result)
            if failure or (result and self._is_over(result, limit_bytes)):
                fails = size
                if size == 1:
                    raise self._nothing_fits(used_bytes, usable)
            else:
                fits = size
                self._require_growth(result, peaks, size)
            if predicted is not None and attempt < 2:
                # The prediction is scaled by its error, or loses what the allocator could not use.
                stranded_bytes = failure.stranded_bytes if failure else 0
                scale = self._peak(size) / used_bytes if used_bytes else 1 - stranded_bytes / max(usable, 1)
                guess = self._predict(usable * scale) or 0
                if fits == size and guess <= size * _CLOSE_ENOUGH / (1 + 2 * MARGIN):
                    return fits
                guess = min(guess, math.ceil(fails / _CLOSE_ENOUGH)) if fails <= self.most else guess
            else:
                guess = round(math.sqrt(max(fits, 1) * fails)) if fails <= self.most else 4 * fits
            size = self._next(guess, fits, fails)
            if fits and (size <= fits or (fails <= self.most and fails <= fits * _CLOSE_ENOUGH)):
                break
        return fits

    def _next(self, guess: int, fits: int, fails: int) -> int:
        """The size nearest below the guess that has not been ruled in or out, or else `fits`."""
        for size in range(min(max(guess, fits + 1), fails - 1), fails):
            if self._even(size) > fits:
                return self._even(size)
        return fits

    def _even(self, size: int) -> int:
        """The smallest micro-batch that needs no more parts."""
        return size if self.batch_size is None else -(-self.batch_size // -(-self.batch_size // size))

    def _peak(self, size: int) -> int:
        calibration, batch_size = self.calibration, self.batch_size
        return (
            calibration.peak_bytes(size) if batch_size is None else calibration.peak_bytes(batch_size, size)
        )

    def _predict(self, allocated_bytes: float) -> int | None:
        calibration = self.calibration
        # The batch that the script uses may not be the one that it was fed.
        if not calibration.curves or calibration.peak_bytes(LARGEST_BATCH) - calibration.peak_bytes(1) < MiB:
            return None
        return calibration.largest(allocated_bytes, self.batch_size)

    def _used_bytes(self, result: Baseline | None) -> int | None:
        if result is None:
            return None
        if self.calibration.device == "cuda":
            return result.memory.peak_allocated_bytes
        return max((result.memory.process_bytes or 0) - self.calibration.outside_bytes, 1)

    def _is_over(self, result: Baseline, limit_bytes: int) -> bool:
        """On CPU nothing refuses memory, so a trial runs to its end and is judged afterwards."""
        return self.calibration.device == "cpu" and (result.memory.process_bytes or 0) > limit_bytes

    def _require_growth(self, result: Baseline | None, peaks: set[int | None], size: int) -> None:
        peak_bytes = result.memory.peak_allocated_bytes if result else None
        expects_more = self.calibration.curves and peak_bytes and self._peak(size) > 1.5 * peak_bytes
        if self.batch_size is None and peak_bytes in peaks and (expects_more or size == LARGEST_BATCH):
            raise ConfigError(
                "data.batch_size=auto has no effect, because the script's batches do not grow with it. "
                "Make them of run.batch_size examples, or pass the data set itself to run.batches."
            )
        peaks.add(peak_bytes)

    def _nothing_fits(self, used_bytes: int | None, usable: int) -> ConfigError:
        calibration = self.calibration
        model_bytes = calibration.parameter_bytes + calibration.trained_bytes + calibration.optimizer_bytes
        known_bytes = used_bytes or (self._peak(1) if calibration.curves else None)
        need = (
            format_bytes(known_bytes)
            if known_bytes
            else f"more than {format_bytes(max(model_bytes, usable))}"
        )
        helps = (
            "Use a smaller model, bf16 weights or an optimizer with less state; more GPUs would not help."
            if model_bytes > usable
            else "Try precision=bf16 or shorter examples."
        )
        offload = " sync.offload=true makes room too." if self.added_bytes > 0.1 * self.capacity_bytes else ""
        return ConfigError(
            f"Nothing fits: one example at a time needs {need} of tensors, of which parameters, gradients "
            f"and optimizer state take {format_bytes(model_bytes)}. There is room for "
            f"{format_bytes(max(usable, 0))}: {format_bytes(self.capacity_bytes)}, less "
            f"{format_bytes(calibration.outside_bytes)} for the context, {format_bytes(self.added_bytes)} "
            f"for syncing and a margin. {helps}{offload} "
            "Raise memory.limit, or free the device, if you can."
        )

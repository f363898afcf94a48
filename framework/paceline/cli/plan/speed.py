"""The model of a step's time: measured compute, and a sync that is measured or crosses an assumed wire."""

import math
from statistics import NormalDist

import numpy as np

from paceline.cli.plan.measurement import Measurement, Timings
from paceline.sync.period import smallest_period
from paceline.sync.rules import Diloco, Gradient, NoSync, SyncRule, fragments_of

# TCP's payload in an Ethernet frame of the usual size.
PAYLOAD_SHARE = 1448 / 1514
HOP_S = 50e-6
# Where there is neither a second GPU to measure with, nor --link.
FALLBACK_BYTES_PER_S = 100e9 / 8
_SENT_SHARES = {"none": 1.0, "bf16": 0.5, "int8": 33 / 128, "int3": 14 / 144}
# The share of a step behind which gradients travel, and of a sync that no overlap hides.
_BACKWARD_SHARE, _NEVER_HIDDEN = 1 / 3, 1 / 16


def interpolate(timings: Timings, batch_size: int) -> float:
    """Beyond the timed sizes, a larger batch is no more efficient, and a smaller one no quicker."""
    sizes, seconds = zip(*sorted(dict(timings).items()), strict=True)
    return float(np.interp(batch_size, sizes, seconds) * max(1, batch_size / sizes[-1]))


def compute_seconds(measured: Measurement, batch_size: int, ranks: int) -> float:
    calibration = measured.calibration
    timings = (ranks > 1 and measured.busy_step_seconds) or calibration.step_seconds
    step_s, load_s = interpolate(timings, batch_size), calibration.load_seconds * batch_size
    workers = int(calibration.settings.get("data.num_workers", 0))
    return max(step_s, load_s / workers) if workers else step_s + load_s


def period_of(rule: SyncRule, sync_s: float, step_s: float) -> int:
    """The steps between syncs of the whole model. The gradient rule's `every` is only for buffers."""
    if isinstance(rule, Gradient):
        return 1
    return rule.every if isinstance(rule.every, int) else smallest_period(rule, sync_s, step_s)


def waiting_share(measured: Measurement, rule: SyncRule, ranks: int, period: int) -> float:
    """Steps vary, and a sync waits for the slowest rank. The wait is given as a share of the compute."""
    if isinstance(rule, NoSync) or rule.asynchronous:
        return 0.0
    # Blom's estimate of the largest among that many normal draws.
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))
    return deviations * measured.calibration.step_spread / math.sqrt(period / fragments_of(rule))


def wire_of(measured: Measurement, link_bytes_per_s: float | None) -> float | None:
    return link_bytes_per_s or (None if measured.link_seconds else FALLBACK_BYTES_PER_S)


def sync_seconds(
    measured: Measurement, rule: SyncRule, ranks: int, link_bytes_per_s: float | None, step_s: float
) -> float:
    """The time for which one sync of the whole model holds training up."""
    if ranks == 1 or isinstance(rule, NoSync):
        return 0.0
    calibration, wire = measured.calibration, wire_of(measured, link_bytes_per_s)
    is_gradient = isinstance(rule, Gradient)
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
        sent_bytes = copies * (_SENT_SHARES[rule.compress] + moments) * calibration.trained_bytes
        seconds = max(seconds, sent_bytes / (wire * PAYLOAD_SHARE)) + 2 * math.ceil(math.log2(ranks)) * HOP_S
    # Where the processor itself moves the bytes, there is nothing to hide them behind.
    if not wire and measured.device_type == "cpu":
        return seconds
    if is_gradient:
        return max(seconds - _BACKWARD_SHARE * step_s, _NEVER_HIDDEN * seconds)
    if rule.offload and measured.device_type == "cuda":
        return seconds
    hidden_s = min(seconds / (1 + moments), fragments_of(rule) * rule.overlap_steps * step_s)
    return max(seconds - hidden_s, _NEVER_HIDDEN * seconds)

"""Recommends a sync rule for `--link`, from the losses in docs/choosing-a-rule.md."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from paceline.cli.plan.advice import Advice, launcher_for, recommend
from paceline.cli.plan.grid import Grid, rule_of
from paceline.cli.plan.hardware import Hardware, format_rate
from paceline.cli.plan.prediction import PAYLOAD_SHARE, Forecast, compute_seconds, sent_copies
from paceline.sync.rules import CompressedGradient, Gradient, SparseLink, SyncRule, island_size_of

# A rule suits a link if its bytes take at most this share of a step, about what backward can hide.
_MOST_SHARE = 1 / 3
_LOSS = "Its measured loss is {} that of exact gradients."
_LOW_MOMENTUM = "Set the optimizer's beta1 or momentum to 0."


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

"""Scoring a model on batches, and combining the ranks' scores."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.errors import PacelineError
from paceline.report.progress import Progress
from paceline.sync import meetings
from paceline.sync.controller import Controller
from paceline.sync.replica import bindings_kept
from paceline.training.batch import to_device
from paceline.training.best import Best
from paceline.training.kinds import Collate
from paceline.training.loaders import Counted, generators_of
from paceline.training.pauses import Pauses
from paceline.training.precision import Context
from paceline.training.randomness import generators_kept
from paceline.training.sources import Sources
from paceline.world.world import World

log = logging.getLogger(__name__)

ScoreFn = Callable[[Any], Mapping[str, Any]]
Totals = dict[str, tuple[float, float]]


class Evaluator:
    def __init__(
        self,
        world: World,
        controller: Controller,
        sources: Sources,
        progress: Progress,
        autocast: Context,
        best: Best,
        pauses: Pauses,
        most_batches: int | None,
    ) -> None:
        self._world, self._controller, self._sources = world, controller, sources
        self._progress, self._most_batches = progress, most_batches
        self._autocast, self._best, self._pauses = autocast, best, pauses
        self._is_cut_short = False

    def evaluate(self, fn: ScoreFn, source: Any, collate: Collate) -> dict[str, float]:
        """It changes nothing, so a preempted run is saved as it was before, and evaluates again."""
        while (scores := self._scores(fn, source, collate)) is None:
            self._pauses.save_before_evaluation()
        if not self._pauses.is_replaying:
            log.info("Step %d: %s", self._controller.clock.steps, scores)
            self._progress.show_scores(self._controller.clock.steps, scores)
        return scores

    def _scores(self, fn: ScoreFn, source: Any, collate: Collate) -> dict[str, float] | None:
        controller = self._controller
        meet = partial(controller.meetings.meet, meetings.EVALUATING)
        model, generators = controller.replica.model, generators_of(source)
        with generators_kept(self._world.device, generators), controller.consensus():
            with bindings_kept(model), _scoring(model):
                batches = self._sources.for_evaluation(source, collate, meet)
                totals = _add_up(self._autocast, fn, self._on_device(batches))
                all_totals, cuts = zip(*meet((totals, self._is_cut_short)), strict=True)
            if any(cuts):
                return None
            if all(own is None for own in all_totals):
                raise PacelineError(
                    "The source given to run.evaluate is empty. Check its path and any filter or split."
                )
            scores = _combine([own for own in all_totals if own])
            if not self._pauses.is_replaying:
                self._best.consider(scores, controller.clock.steps)
        return scores

    def _on_device(self, batches: Iterator[Counted]) -> Iterator[Counted]:
        world = self._world
        for batch, examples in itertools.islice(batches, self._most_batches):
            world.check()
            if self._pauses.cuts_evaluation_short():
                self._is_cut_short = True
                return
            yield (batch if world.device.type == "cpu" else to_device(batch, world.device)), examples
            world.show_progress()


@contextlib.contextmanager
def _scoring(model: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Each module gets its own mode back, as a frozen BatchNorm needs."""
    was_training, modes = model.training, [(module, module.training) for module in model.modules()]
    # Inside a user's autocast, cached casts would outlive the swap of local and consensus weights.
    torch.clear_autocast_cache()
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)
        for module, mode in modes:
            module.training = mode
        torch.clear_autocast_cache()


def _add_up(autocast: Context, fn: ScoreFn, batches: Iterable[Counted]) -> Totals | None:
    """Each score's weighted sum and total weight. The device is not waited for until the end."""
    sums: dict[str, Any] = {}
    weights: dict[str, Any] = {}
    scores = None
    for batch, examples in batches:
        with autocast():
            scores = fn(batch)
        if not isinstance(scores, Mapping):
            raise PacelineError(
                f"The function given to run.evaluate returned a {type(scores).__name__}. "
                'Return a dict, such as {"valid_loss": loss}.'
            )
        for name, score in scores.items():
            pair = score if isinstance(score, tuple | list) and len(score) == 2 else (score, examples)
            mean, weight = (_as_double(name, value) for value in pair)
            # The mean of no tokens is NaN, and must not spoil the others.
            sums[name] = sums.get(name, 0.0) + torch.where(weight == 0, 0.0, mean * weight)
            weights[name] = weights.get(name, 0.0) + weight
    return None if scores is None else {name: (float(sums[name]), float(weights[name])) for name in sums}


def _combine(totals_by_rank: list[Totals]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for totals in totals_by_rank for name in totals):
        total, weight = map(
            sum, zip(*(totals[name] for totals in totals_by_rank if name in totals), strict=True)
        )
        means[name] = total / weight if weight else math.nan
    return means


def _as_double(name: str, value: Any) -> Tensor:
    try:
        tensor = (
            value.detach()
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=torch.float64, device="cpu")
        )
        return tensor.reshape(()).double()
    except (TypeError, ValueError, RuntimeError):
        found = (
            f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        )
        raise PacelineError(
            f"The score {name} {found}. Return the batch's mean as one number, or (mean, weight)."
        ) from None

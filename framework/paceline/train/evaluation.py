"""Scoring a model on batches, and combining the ranks' scores."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline.data.copying import BatchCopier
from paceline.data.kinds import Collate
from paceline.data.loaders import Counted, generators_of
from paceline.data.randomness import generators_kept
from paceline.data.sources import Sources
from paceline.distributed.world import World
from paceline.errors import PacelineError
from paceline.report.progress import Progress
from paceline.sync import meetings
from paceline.sync.controller import Controller
from paceline.sync.replica import bindings_kept
from paceline.train.best import Best
from paceline.train.pauses import Pauses
from paceline.train.precision import Context
from paceline.train.scores import Tally, Totals, combine

log = logging.getLogger(__name__)

ScoreFn = Callable[[Any], Mapping[str, Any]]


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
                totals = self._add_up(fn, batches, BatchCopier(self._world.device, source))
                all_totals, cuts = zip(*meet((totals, self._is_cut_short)), strict=True)
            if any(cuts):
                return None
            if all(own is None for own in all_totals):
                raise PacelineError(
                    "The source given to run.evaluate is empty. Check its path and any filter or split."
                )
            scores = combine([own for own in all_totals if own])
            if not self._pauses.is_replaying:
                self._best.consider(scores, controller.clock.steps)
        return scores

    def _add_up(self, fn: ScoreFn, batches: Iterator[Counted], copier: BatchCopier) -> Totals | None:
        """Return this rank's totals, or None if it had no batch. The GPU is waited for once, at the end."""
        world, tally = self._world, Tally()
        for batch, examples in itertools.islice(batches, self._most_batches):
            world.check()
            if self._pauses.cuts_evaluation_short():
                self._is_cut_short = True
                break
            moved = copier.move(batch)
            with self._autocast():
                scores = fn(moved)
            tally.add(scores, examples)
            world.show_progress()
        # Even with no score on the GPU, the wait shows that the weights are sound, should they be the best.
        totals = tally.totals(world.device, world.drain)
        return totals if tally.batches else None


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

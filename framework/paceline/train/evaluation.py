"""Scores a model on batches, and combines the ranks' scores."""

import contextlib
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.data.batch import BatchCopier, Guessed
from paceline.data.counting import Guess, doubt_about, guess_for
from paceline.data.inspection import Collate, Count, generators_of
from paceline.data.loading import Counted
from paceline.data.randomness import generators_kept
from paceline.data.sources import Sources
from paceline.data.wrappers import without_bar
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.records.folder import BEST_FILE
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator, Op
from paceline.sync.engine import SyncEngine
from paceline.sync.replica import bindings_kept
from paceline.train.hooks import ProgressHook
from paceline.train.resume.checkpointer import Checkpointer
from paceline.train.step.fsdp_passes import padded_batches
from paceline.train.step.precision import Autocast
from paceline.train.stopping import EarlyStopping

log = logging.getLogger(__name__)


ScoreFn = Callable[[Any], Mapping[str, Any]]

# Each score's weighted sum and total weight.
Totals = dict[str, tuple[float, float]]

# The allocator gives even the smallest tensor 512 bytes, so this many are joined into one.
_MOST_PIECES = 256

_GUESSED = (
    "run.evaluate weights each batch by the length of its first tensor, but {}, so the scores may be wrong. "
    "Pass count=lambda batch: ... with a batch's number of examples, or return each score as (mean, weight)."
)


@dataclass(kw_only=True)
class Evaluator:
    """Serves `run.evaluate`: scores the consensus model, and then puts back all that training needs."""

    world: Group
    clock: Clock
    coordinator: Coordinator
    sync: SyncEngine
    sources: Sources
    autocast: Autocast
    early_stopping: EarlyStopping
    checkpoints: Checkpointer
    progress: ProgressHook
    most_batches: int | None
    _is_cut_short: bool = field(default=False, init=False)

    def evaluate(self, fn: ScoreFn, source: Any, collate: Collate, count: Count) -> dict[str, float]:
        """Return the scores.

        A preempted run is saved as it was before, and evaluates again when it resumes.
        """
        while (scores := self._scores(fn, source, collate, count)) is None:
            self.checkpoints.save_before_evaluation()
        if not self.checkpoints.is_replaying:
            log.info("Step %d: %s", self.clock.steps, scores)
            self.progress.show_scores(self.clock.steps, scores)
        return scores

    def _scores(self, fn: ScoreFn, source: Any, collate: Collate, count: Count) -> dict[str, float] | None:
        all_gather, model = partial(self.coordinator.all_gather, Op.EVALUATE), self.sync.replica.model
        with generators_kept(self.world.device, generators_of(without_bar(source))), self.sync.consensus():
            with bindings_kept(model), _scoring(model):
                batches = self.sources.for_evaluation(source, collate, count, all_gather)
                totals, guesses = self._add_up(fn, batches, BatchCopier(self.world.device, source))
                all_totals, all_guesses, cuts = zip(
                    *all_gather((totals, guesses, self._is_cut_short)), strict=True
                )
                self.sources.end_evaluation(all_gather)
            if any(cuts):
                return None
            if all(own is None for own in all_totals):
                raise PacelineError(
                    "The source given to run.evaluate is empty. Check its path and any filter or split."
                )
            if doubt := doubt_about(all_guesses):
                self.world.worker.findings.warn("guessed_count", _GUESSED.format(doubt), on_all_ranks=True)
            scores = _combine([own for own in all_totals if own])
            is_best = not self.checkpoints.is_replaying and self.early_stopping.consider(
                scores, self.clock.steps
            )
            if is_best:
                self.checkpoints.saver.store.save_model(model, BEST_FILE, self.sync.shard_holders)
        return scores

    def _add_up(
        self, fn: ScoreFn, batches: Iterator[Counted], copier: BatchCopier
    ) -> tuple[Totals | None, list[Guess]]:
        """Return this rank's totals, or None if it had no batch, and the guessed counts that weigh in them.

        The GPU is waited for once, at the end.
        """
        worker, sums, guesses = self.world.worker, ScoreSums(), []
        own = itertools.takewhile(self._goes_on, itertools.islice(batches, self.most_batches))
        island = self.sync.shard_holders
        for batch, examples in padded_batches(own, island) if island else own:
            guess = guess_for(batch, examples) if isinstance(examples, Guessed) else None
            moved = copier.move(batch)
            with self.autocast():
                scores = fn(moved)
            if examples is not None:
                sums.add(scores, examples)
            if guess and not all(map(_is_weighted, scores.values())):
                guesses.append(guess)
            worker.show_progress()
        # Even with no score on the GPU, the wait shows that the weights are sound, should they be the best.
        totals = sums.totals(worker.device, worker.synchronize)
        return totals if sums.batches else None, guesses

    def _goes_on(self, _: Counted) -> bool:
        self.world.worker.check()
        self._is_cut_short |= (is_cut := self.checkpoints.cuts_evaluation_short())
        return not is_cut


@contextlib.contextmanager
def _scoring(model: nn.Module) -> Iterator[None]:
    """Enter eval mode with no gradients. Each module gets its own mode back, as a frozen BatchNorm needs."""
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


class _Slot(NamedTuple):
    """Where a number lies among those of its kind that are kept on a GPU."""

    kind: tuple[torch.device, torch.dtype]
    offset: int


class ScoreSums:
    """Keeps each batch's scores and weights where they are, and does the arithmetic on the host at the end.

    A batch costs one launch for each dtype that it has on the GPU, however many scores it has.
    """

    def __init__(self) -> None:
        self.batches = 0
        self._terms: dict[str, list[list[float | _Slot]]] = defaultdict(list)
        self._pieces: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        self._counts: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)

    def add(self, scores: Any, examples: int) -> None:
        if not isinstance(scores, Mapping):
            raise PacelineError(
                f"The function given to run.evaluate returned a {type(scores).__name__}. "
                'Return a dict, such as {"valid_loss": loss}.'
            )
        fresh: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)

        def keep(number: float | Tensor) -> float | _Slot:
            if not isinstance(number, Tensor):
                return number
            fresh[kind := (number.device, number.dtype)].append(number)
            return _Slot(kind, self._counts[kind] + len(fresh[kind]) - 1)

        for name, score in scores.items():
            pair = score if _is_weighted(score) else (score, examples)
            self._terms[name].append([keep(_as_number(name, value)) for value in pair])
        for kind, numbers in fresh.items():
            # It is a copy, since a score may be a view of something large, or of a buffer that is reused.
            (pieces := self._pieces[kind]).append(torch.stack(numbers))
            self._counts[kind] += len(numbers)
            if len(pieces) == _MOST_PIECES:
                pieces[:] = [torch.cat(pieces)]
        self.batches += 1

    def totals(self, device: torch.device, wait: Callable[[], None]) -> Totals:
        """Return the totals. `wait` is called once, and must wait for the current stream of `device`."""
        copies = {
            kind: torch.cat(pieces).to("cpu", non_blocking=kind[0] == device)
            for kind, pieces in self._pieces.items()
        }
        wait()
        numbers = {kind: copy.double().tolist() for kind, copy in copies.items()}
        totals = {}
        for name, terms in self._terms.items():
            total = total_weight = 0.0
            for term in terms:
                mean, weight = (numbers[at.kind][at.offset] if isinstance(at, _Slot) else at for at in term)
                # The mean of no tokens is NaN, and must not spoil the others.
                total += mean * weight if weight else 0.0
                total_weight += weight
            totals[name] = (total, total_weight)
        return totals


def _is_weighted(score: Any) -> bool:
    return isinstance(score, tuple | list) and len(score) == 2


def _combine(totals_by_rank: list[Totals]) -> dict[str, float]:
    """Return each score's weighted mean over the ranks that have it."""
    means = {}
    for name in dict.fromkeys(name for totals in totals_by_rank for name in totals):
        total, weight = map(
            sum, zip(*(totals[name] for totals in totals_by_rank if name in totals), strict=True)
        )
        means[name] = total / weight if weight else math.nan
    return means


def _as_number(name: str, value: Any) -> float | Tensor:
    """Return a float, or a tensor with no dimensions if the value is on a GPU."""
    if isinstance(value, int | float):
        return float(value)
    try:
        if not isinstance(value, Tensor):
            return float(torch.tensor(value, dtype=torch.float64, device="cpu").reshape(()))
        scalar = value.detach().reshape(())
        return float(scalar.double()) if scalar.device.type == "cpu" else scalar
    except (TypeError, ValueError, RuntimeError):
        found = (
            f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        )
        raise PacelineError(
            f"The score {name} {found}. Return the batch's mean as one number, or (mean, weight)."
        ) from None

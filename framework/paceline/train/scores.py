"""Adding up an evaluation's scores without waiting for the GPU, and combining the ranks' totals."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.errors import PacelineError

# Each score's weighted sum and total weight.
Totals = dict[str, tuple[float, float]]

# The allocator gives even the smallest tensor 512 bytes, so this many are joined into one.
_MOST_PIECES = 256


class _Place(NamedTuple):
    """Where a number lies among those of its kind that are kept on a GPU."""

    kind: tuple[torch.device, torch.dtype]
    offset: int


class Tally:
    """Keeps each batch's scores and weights where they are, and does the arithmetic on the host at the end.

    A batch costs one launch for each dtype that it has on the GPU, however many scores it has.
    """

    def __init__(self) -> None:
        self.batches = 0
        self._terms: dict[str, list[list[float | _Place]]] = defaultdict(list)
        self._pieces: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
        self._counts: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)

    def add(self, scores: Any, examples: int) -> None:
        if not isinstance(scores, Mapping):
            raise PacelineError(
                f"The function given to run.evaluate returned a {type(scores).__name__}. "
                'Return a dict, such as {"valid_loss": loss}.'
            )
        fresh: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)

        def keep(number: float | Tensor) -> float | _Place:
            if not isinstance(number, Tensor):
                return number
            fresh[kind := (number.device, number.dtype)].append(number)
            return _Place(kind, self._counts[kind] + len(fresh[kind]) - 1)

        for name, score in scores.items():
            pair = score if isinstance(score, tuple | list) and len(score) == 2 else (score, examples)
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
                mean, weight = (numbers[at.kind][at.offset] if isinstance(at, _Place) else at for at in term)
                # The mean of no tokens is NaN, and must not spoil the others.
                total += mean * weight if weight else 0.0
                total_weight += weight
            totals[name] = (total, total_weight)
        return totals


def combine(totals_by_rank: list[Totals]) -> dict[str, float]:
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

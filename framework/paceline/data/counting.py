"""Counts batches by the script's `count=`, and tells when a count from their shapes is in doubt."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from paceline.data.batch import Guessed, parts_of
from paceline.data.inspection import Count
from paceline.data.loading import Counted
from paceline.errors import PacelineError
from paceline.records.findings import Findings

_FIRST_JUDGED, _LAST_JUDGED = 3, 16
_TIME_FIRST = "a batch's examples may be on its second dimension"


def recounted(batches: Iterator[Counted], count: Count) -> Iterator[Counted]:
    if count is None:
        return batches
    if not callable(count):
        raise PacelineError(
            f"count={count!r} is not a function. Give one of the batch, such as count=lambda batch: "
            "len(batch[1])."
        )
    return map(partial(_counted_by, count), batches)


def _counted_by(count: Callable[[Any], Any], counted: Counted) -> Counted:
    result = count(counted[0])
    try:
        examples = 0 if isinstance(result, bool) else int(operator.index(result))
    except TypeError:
        examples = 0
    if examples < 1:
        raise PacelineError(
            f"The function given as count= returned {result!r}. Return the batch's number of examples, "
            "which is a whole number of at least 1."
        )
    return counted[0], examples


class Guess(NamedTuple):
    """A count from a batch's shape, with the other sizes that could be the count."""

    examples: int
    # The first dimension of each tensor.
    lengths: tuple[int, ...]
    # The second dimension, if the tensors share it and none with only one dimension confirms the count.
    width: int | None


def guess_for(batch: Any, examples: int) -> Guess:
    shapes = list(_shapes(batch))
    widths = {shape[1] for shape in shapes if len(shape) > 1}
    is_confirmed = len(widths) != 1 or (examples,) in shapes
    return Guess(int(examples), tuple(shape[0] for shape in shapes), None if is_confirmed else widths.pop())


def with_doubts(batches: Iterator[Counted]) -> Iterator[Counted]:
    """Give the guessed counts of an epoch's first batches their `doubt`."""
    guesses: list[Guess] = []

    def judge(counted: Counted) -> Counted:
        if isinstance(examples := counted[1], Guessed):
            guesses.append(guess_for(*counted))
            examples.doubt = doubt_about([guesses]) if len(guesses) >= _FIRST_JUDGED else None
        return counted

    return itertools.chain(map(judge, itertools.islice(batches, _LAST_JUDGED)), batches)


def doubt_about(guesses_by_rank: Sequence[Sequence[Guess]]) -> str | None:
    """Say why the counts are in doubt, if another reading of the shapes weights the batches otherwise."""
    guesses = [guess for own in guesses_by_rank for guess in own]
    if not guesses:
        return None
    counts = [[guess.examples for guess in own] for own in guesses_by_rank]
    rivals: list[list[list[int]]] = [
        [[guess.lengths[field] for guess in own] for own in guesses_by_rank]
        for field in range(min(len(guess.lengths) for guess in guesses))
    ]
    # A list of each example's own tensors is counted by its length, which is none of theirs.
    is_by_tensor = all(guess.lengths[:1] == (guess.examples,) for guess in guesses)
    if is_by_tensor and any(_is_likelier(rival, counts) for rival in rivals):
        odd = max(guesses, key=lambda guess: len(set(guess.lengths)))
        return f"a batch's tensors have the lengths {list(dict.fromkeys(odd.lengths))}"
    widths = [[guess.width or 0 for guess in own] for own in guesses_by_rank]
    if is_by_tensor and all(guess.width for guess in guesses) and _is_likelier(widths, counts):
        return _TIME_FIRST
    return doubt_across_ranks(guesses_by_rank)


def doubt_across_ranks(guesses_by_rank: Sequence[Sequence[Guess]]) -> str | None:
    """Doubt counts that are all equal, if each rank keeps to a second dimension of its own."""
    firsts = [own[:_FIRST_JUDGED] for own in guesses_by_rank if len(own) >= _FIRST_JUDGED]
    counts = {guess.examples for own in firsts for guess in own}
    widths = [{guess.width for guess in own} for own in firsts]
    are_fixed = len(counts) == 1 and all(len(own) == 1 and None not in own for own in widths)
    return _TIME_FIRST if are_fixed and len(set().union(*widths)) > 1 else None


def warn_of_gradient_weights(findings: Findings, doubt: str) -> None:
    findings.warn(
        "guessed_count",
        f"Each rank's gradient is weighted by the length of its batch's first tensor, but {doubt}. Give "
        "run.batches count=lambda batch: ... with a batch's number of examples, or return the loss as "
        "(mean, weight).",
        "gradients",
    )


def _is_likelier(rival: list[list[int]], counts: list[list[int]]) -> bool:
    """Say whether other sizes give other weights, and look no less like a batch size than the counts do."""
    pairs = [pair for own in zip(rival, counts, strict=True) for pair in zip(*own, strict=True)]
    if all(other * pairs[0][1] == count * pairs[0][0] for other, count in pairs):
        return False
    if not _is_regular(counts):
        return True
    is_full = len({count for _, count in pairs}) == 1
    varies = len({other for other, _ in pairs}) > 1
    # Two batches show no pattern.
    return varies and ((is_full and _is_regular(rival)) or (not is_full and max(map(len, counts)) <= 2))


def _is_regular(sizes_by_rank: list[list[int]]) -> bool:
    """Say whether the sizes are all equal, but for a smaller last one on each rank."""
    largest = max(size for own in sizes_by_rank for size in own)
    return all(size == largest for own in sizes_by_rank for size in own[:-1])


def _shapes(batch: Any) -> Iterator[tuple[int, ...]]:
    if hasattr(batch, "batch_sizes") or getattr(batch, "is_nested", False):
        return
    if shape := tuple(getattr(batch, "shape", ())):
        yield shape
    for part in parts_of(batch):
        yield from _shapes(part)

"""Cutting a batch into micro-batches along its first dimension."""

from collections.abc import Iterator
from typing import Any

from torch.nn.utils.rnn import PackedSequence

from paceline.errors import PacelineError
from paceline.training.batch import count_examples, map_parts, parts_of


def examples_in(batch: Any, dealt: int | None) -> int | None:
    """`dealt` is the size of the iteration's batch, which the user may have changed since."""
    return dealt if dealt and _has_length(batch, dealt) else count_examples(batch)


def split(batch: Any, examples: int | None, size: int) -> Iterator[tuple[Any, int]]:
    """Each part with its number of examples. What does not have one entry per example goes whole to each."""
    if examples is None:
        raise PacelineError(
            f"data.micro_batch_size={size} cannot split a {type(batch).__name__} with no tensor in it. "
            "Give run.step tensors, in any tuples and dicts, with the examples on their first dimension."
        )
    for start in range(0, examples, size):
        rows = slice(start, min(start + size, examples))
        yield _rows(batch, rows, examples), rows.stop - start


def _rows(batch: Any, rows: slice, examples: int) -> Any:
    if isinstance(batch, PackedSequence):
        raise PacelineError("data.micro_batch_size cannot split a PackedSequence. Pack it inside loss_fn.")
    if _is_by_example(batch, examples):
        return batch[rows]
    return map_parts(lambda part: _rows(part, rows, examples), batch)


def _is_by_example(value: Any, examples: int) -> bool:
    if hasattr(value, "shape"):
        return len(value.shape) > 0 and value.shape[0] == examples
    if not isinstance(value, list | tuple) or hasattr(value, "_fields") or len(value) != examples:
        return False
    # [inputs, targets] is as long as a batch of two, but each of its items holds the whole batch.
    return not all(_has_length(item, examples) for item in value)


def _has_length(value: Any, examples: int) -> bool:
    return _is_by_example(value, examples) or any(_has_length(part, examples) for part in parts_of(value))

"""Cuts a batch into micro-batches along its first dimension."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Number
from typing import Any, NamedTuple

from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from paceline.data.batch import (
    count_examples,
    count_listed,
    is_uncollated,
    kind_of,
    map_parts,
    parts_of,
)
from paceline.errors import PacelineError

# The script's own function that cuts a batch into micro-batches of at most so many examples.
Split = Callable[[Any, int], Iterable[tuple[Any, int]]] | None
OWN_SPLIT = "run.step(loss_fn, batch, split=split), where split(batch, size) yields (micro_batch, examples)"


class Field(NamedTuple):
    """What decides how one field of a batch is cut."""

    kind: str
    # 1 for a list of examples.
    ndim: int
    # Whether it is as long as the batch, and so is cut. Otherwise each micro-batch gets it whole.
    is_cut: bool
    # Whether its second dimension is as long as the batch.
    may_be_time_first: bool


def examples_in(batch: Any, step_examples: int | None) -> int | None:
    """Count a batch's examples. The script may have changed the `step_examples` that it was given."""
    return step_examples if step_examples and _has_length(batch, step_examples) else count_examples(batch)


def split(
    batch: Any, examples: int | None, size: int, step_examples: int | None, evenly: bool = False
) -> list[tuple[Any, int]]:
    """Return each micro-batch with its examples. A field with no entry per example goes whole to each."""
    if examples is None:
        raise PacelineError(
            f"data.micro_batch_size={size} cannot split a {type(batch).__name__} with no tensor in it. "
            f"Give it tensors with the examples on their first dimension, or call {OWN_SPLIT}."
        )
    if step_examples not in (None, examples) and is_time_major(batch, step_examples):
        raise PacelineError(
            f"data.micro_batch_size={size} cuts the first dimension, but this batch has its "
            f"{step_examples} examples on the second. Collate with batch_first=True, and transpose "
            f"inside loss_fn. Or call {OWN_SPLIT}."
        )
    parts = -(-examples // size)
    starts = [-(-part * examples // parts) for part in range(parts)] if evenly else range(0, examples, size)
    cuts = [slice(*ends) for ends in itertools.pairwise([*starts, examples])]
    return [(_rows(batch, rows, examples), rows.stop - rows.start) for rows in cuts]


def split_with(own_split: Callable[[Any, int], Any], batch: Any, size: int) -> list[tuple[Any, int]]:
    """Return the micro-batches that the script's own function gives, each with its examples."""
    given = own_split(batch, size)
    parts = list(given) if isinstance(given, Iterable) else []
    are_pairs = all(isinstance(part, tuple | list) and len(part) == 2 for part in parts)
    if not (
        parts and are_pairs and all(isinstance(count, Integral) and int(count) > 0 for _, count in parts)
    ):
        raise PacelineError(
            "split(batch, size) must give one or more pairs (micro_batch, examples), with an int above 0, as "
            "in `lambda x, size: [(part, part.size(1)) for part in x.split(size, dim=1)]`."
        )
    return [(part, int(count)) for part, count in parts]


def rows_of(batch: Any, examples: int, start: int, stop: int) -> Any:
    """Return the micro-batch that `split` would make of these examples."""
    return _rows(batch, slice(start, stop), examples)


def fields_of(batch: Any, examples: int) -> Iterator[Field]:
    """Describe each field that `split` cuts or passes whole, other than plain numbers and strings."""
    is_cut = _is_by_example(batch, examples)
    if shape := tuple(getattr(batch, "shape", ())):
        yield Field(str(getattr(batch, "dtype", "")), len(shape), is_cut, shape[1:2] == (examples,))
    elif is_cut or isinstance(batch, PackedSequence):
        yield Field(type(batch).__name__, 1, is_cut, False)
    elif not (batch is None or hasattr(batch, "shape") or isinstance(batch, Number | str | bytes)):
        parts, are_listed = list(parts_of(batch)), count_listed(batch) == examples
        if all(isinstance(part, Number | str) for part in parts):
            yield Field(type(batch).__name__, 0, False, False)
        for part in parts:
            if are_listed and type(part) in (list, tuple):
                yield Field(type(part).__name__, 1, True, False)
            else:
                yield from fields_of(part, examples)


@contextlib.contextmanager
def explaining_batch_norm(counts: list[int]) -> Iterator[None]:
    """Explain BatchNorm's error for one example, which does not show that the batch was cut."""
    try:
        yield
    except ValueError as error:
        if min(counts) > 1 or "more than 1 value per channel" not in str(error):
            raise
        raise PacelineError(
            f"data.micro_batch_size cut {sum(counts)} examples into parts of up to {max(counts)}, and "
            "BatchNorm cannot train on a part of one. Set it to 3 or more, or use GroupNorm or LayerNorm."
        ) from error


def resized(batch: Any, examples: int, size: int) -> Any:
    """Return a batch of `size` examples: the first ones, repeated if there are too few."""
    return _rows(batch, [index % examples for index in range(size)], examples, or_columns=True)


def is_time_major(value: Any, examples: int | None) -> bool:
    shape: Any = getattr(value, "shape", ())
    return (len(shape) > 1 and shape[1] == examples) or any(
        is_time_major(p, examples) for p in parts_of(value)
    )


def _rows(batch: Any, rows: slice | list[int], examples: int, or_columns: bool = False) -> Any:
    if isinstance(batch, PackedSequence):
        if not _is_by_example(batch, examples):
            return batch
        stays_sorted = batch.sorted_indices is None and isinstance(rows, slice)
        return pack_sequence(_pick(unpack_sequence(batch), rows), enforce_sorted=stays_sorted)
    if _is_by_example(batch, examples):
        return _pick(batch, rows)
    if count_listed(batch) == examples:
        # Alone, a list of three RGB images would pass for three fields of a batch of three.
        return map_parts(lambda part: _field(part, rows, examples), batch)
    if or_columns and hasattr(batch, "shape") and is_time_major(batch, examples):
        return batch[:, rows]
    cut = map_parts(lambda part: _rows(part, rows, examples, or_columns), batch)
    # Hugging Face's BatchEncoding keeps each example's word ids and offsets here.
    if cut is not batch and isinstance(encodings := getattr(cut, "__dict__", {}).get("_encodings"), list):
        cut._encodings = _pick(encodings, rows)
    return cut


def _field(part: Any, rows: slice | list[int], examples: int) -> Any:
    return _pick(part, rows) if type(part) in (list, tuple) else _rows(part, rows, examples)


def _pick(items: Any, rows: slice | list[int]) -> Any:
    if isinstance(rows, list) and isinstance(items, list | tuple):
        return type(items)(items[row] for row in rows)
    return items[rows]


def _is_by_example(value: Any, examples: int) -> bool:
    if isinstance(value, PackedSequence):
        return count_examples(value) == examples
    if hasattr(value, "shape"):
        return len(value.shape) > 0 and value.shape[0] == examples
    if not isinstance(value, list | tuple) or hasattr(value, "_fields") or len(value) != examples:
        return False
    if is_uncollated(value):
        return True
    # [inputs, targets] is as long as a batch of two. Fields hold the whole batch, and examples are alike.
    hold_the_batch = [_has_length(item, examples) for item in value]
    return not (all(hold_the_batch) or (any(hold_the_batch) and len(set(map(kind_of, value))) > 1))


def _has_length(value: Any, examples: int) -> bool:
    parts = () if isinstance(value, PackedSequence) else parts_of(value)
    return _is_by_example(value, examples) or any(_has_length(part, examples) for part in parts)

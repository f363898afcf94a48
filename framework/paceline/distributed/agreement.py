"""Naming the first difference between what the ranks hold."""

from collections.abc import Mapping, Sequence

from paceline.errors import PacelineError


def require_same(descriptions: Sequence[Mapping[str, object]], what: str, fix: str) -> None:
    first = descriptions[0]
    for rank, other in enumerate(descriptions):
        for key in {**first, **other}:
            ours, theirs = first.get(key, "missing"), other.get(key, "missing")
            if repr(ours) != repr(theirs):
                raise PacelineError(
                    f"The ranks have different {what}: {key} is {ours} on rank 0, "
                    f"but {theirs} on rank {rank}. {fix}"
                )
        if list(first) != list(other):
            raise PacelineError(f"The ranks have different {what}: rank {rank} has another order. {fix}")

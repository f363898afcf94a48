"""Saves and restores the iterators that a script puts around `run.batches`, such as `enumerate`."""

import gc
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, GeneratorType
from typing import Any

from paceline.records.findings import INEXACT, Findings

_WRAPPERS = (enumerate, zip, itertools.islice, map, filter)

_PROBLEMS: dict[type, str] = {
    zip: (
        "run.batches is inside zip. A resume in mid-epoch starts zip's other iterators from their beginning, "
        "so their items repeat and are paired differently. Put zip inside: run.batches(zip(first, second))."
    ),
    itertools.islice: (
        "run.batches is inside islice. A resume in mid-epoch starts islice's count again, and so takes more "
        "steps. Set stop.max_steps, or leave the loop by run.steps."
    ),
}
_RESTARTED = (
    "The index of enumerate was {} at the checkpoint, but starts again at {}. If training depends on it, "
    "count with run.steps. It is moved on only if it wraps run.batches directly, as in "
    "tqdm(enumerate(run.batches(source))), and if the lines just before have not read run.steps."
)


class LoopWrappers:
    """Finds the wrappers of one `run.batches` when a checkpoint is saved or resumed.

    It holds none of them, since that would keep the loop open after `break`.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.iterators: Sequence[weakref.ref[Any]] = ()
        # The code of each generator that reads from those, by its frame's id.
        self._frames: dict[int, CodeType] = {}
        # How far each enumerate is ahead of the batches taken, once they have been looked for.
        self._offsets: list[int] | None = None
        self.are_absent = False
        self._saved_indices: list[int] = []
        self._may_move = True

    def begin(self, frames: Sequence[FrameType], are_absent: bool) -> None:
        """Begin the loop. `are_absent` says that an earlier one from the same lines had no wrapper."""
        self._frames = {id(frame): frame.f_code for frame in frames}
        self._offsets = [] if are_absent else None

    def indices_at(self, taken: int, is_open: bool) -> list[int]:
        """Return each enumerate's next index. A wrapper that cannot be restored gets a warning.

        After `break`, the loop is not `is_open`, and its wrappers are gone.
        """
        if self._saved_indices:
            return self._saved_indices
        if self._offsets is None:
            found = [wrapper for wrapper, _ in self._find()]
            self.are_absent = is_open and not any(type(each) in (enumerate, *_PROBLEMS) for each in found)
            self._offsets = [_index_of(each) - taken for each in found if type(each) is enumerate]
            for kind in {type(each) for each in found if not _pairs_with_constants(each)} & _PROBLEMS.keys():
                self._findings.warn(INEXACT, _PROBLEMS[kind], kind.__name__, on_all_ranks=True)
        return [offset + taken for offset in self._offsets]

    def resume_at(self, indices: list[int], may_move: bool) -> None:
        """Take the saved indices. A script that has just read `run.steps` may add that to its index."""
        self._saved_indices, self._may_move = indices, may_move

    def enumerates_to_advance(self) -> Iterator[Iterator[Any]]:
        """Yield each enumerate that a resume has set back, once for each index that it has to pass over."""
        saved, self._saved_indices = self._saved_indices, []
        found = [pair for pair in self._find() if type(pair[0]) is enumerate] if saved else []
        for (wrapper, is_direct), index in reversed(list(zip(found, saved, strict=False))):
            if is_direct and self._may_move:
                yield from itertools.repeat(wrapper, index - _index_of(wrapper))
            elif index > _index_of(wrapper):
                message = _RESTARTED.format(index, _index_of(wrapper))
                self._findings.warn(INEXACT, message, "enumerate", on_all_ranks=True)

    def _find(self) -> list[tuple[Any, bool]]:
        """Return the wrappers from the inside out, each with whether only enumerates lie within it."""
        level = [each for own in self.iterators if (each := own()) is not None]
        is_direct, found = dict.fromkeys(map(id, level), True), []
        # A generator that is running shows the collector its code, and not its variables.
        for each in gc.get_referrers(*self._frames.values()) if self._frames else ():
            if type(each) is GeneratorType and id(each.gi_frame) in self._frames:
                level.append(each)
                is_direct[id(each)] = False
        while level:
            # zip and map hold their iterators in a tuple.
            outer = (each for each in gc.get_referrers(*level) if type(each) in (tuple, *_WRAPPERS))
            level = []
            for each in outer:
                within = [is_direct[id(source)] for source in _sources_of(each) if id(source) in is_direct]
                if within and id(each) not in is_direct:
                    level.append(each)
                    if type(each) is not tuple:
                        is_direct[id(each)] = all(within) and type(each) is enumerate
                        found.append((each, is_direct[id(each)]))
        return found


def _sources_of(wrapper: Any) -> list[Any]:
    if type(wrapper) is tuple:
        return list(wrapper)
    first, *_ = [each for each in gc.get_referents(wrapper) if not isinstance(each, type)] or [None]
    return list(first) if type(first) is tuple else [first]


def _pairs_with_constants(wrapper: Any) -> bool:
    return (
        type(wrapper) is zip and sum(type(each) is not itertools.repeat for each in _sources_of(wrapper)) == 1
    )


def _index_of(wrapper: Any) -> int:
    return int(wrapper.__reduce__()[1][1])

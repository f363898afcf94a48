"""Warns of buffers that behave as queues or counts, which a sync would blend or overwrite."""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.distributed.agreement import digest
from paceline.host_copy import HostCopy
from paceline.records.findings import Findings
from paceline.sync.replica import Replica

# The steps after which buffers are watched, and for how many. A queue may start only after a warm-up.
_STARTS, _STEPS = (0, 100, 1000), 3
_LINE_NUMEL, _MOST_NUMEL = 2048, 2**17
_LEAST_OVERWRITTEN = 8
_MOST_NAMED = 8

# By the name of a buffer and the number of a line through it.
Lines = dict[tuple[str, int], HostCopy]


class Suspect(NamedTuple):
    """A buffer that behaved as a queue or a count on one rank, in the steps after `start`."""

    start: int
    name: str
    kind: str
    changes: bytes  # A digest of how it changed.


class _Step(NamedTuple):
    """A line's values before and after one step."""

    before: Tensor
    after: Tensor


class BufferCheck:
    """Copies a few lines of each buffer to the host in a few steps, with no wait, and sees how they change.

    The ranks compare their suspects at check-ins. One that changes alike on all of them is safe to sync.
    """

    def __init__(self, replica: Replica, findings: Findings, is_on: bool) -> None:
        self._replica, self._findings = replica, findings
        self._starts, self._steps = list(_STARTS) if is_on else [], 0
        self._before: Lines = {}
        self._watched: list[tuple[Lines, Lines]] = []
        self._unsent: list[Suspect] = []
        self._heard: dict[tuple[int, str], bytes] = {}

    def before_step(self) -> None:
        """Note the buffers as the next step will find them. Call it again if a sync has changed them."""
        if self._is_watching():
            self._before = self._lines()

    def end_step(self) -> None:
        if self._is_watching():
            self._watched.append((self._before, after := self._lines()))
            self._before, self._steps = after, self._steps + 1
        else:
            self._steps += 1
            self.before_step()

    def suspects(self, may_wait: bool) -> list[Suspect]:
        """Return what this rank has found and the others have not yet heard."""
        if len(self._watched) == _STEPS and (
            may_wait or all(line.has_arrived() for line in self._watched[-1][1].values())
        ):
            self._unsent += _suspects_in(self._watched, self._starts.pop(0))
            self._before, self._watched = {}, []
        return self._unsent

    def compare(self, suspects: Iterable[Suspect]) -> None:
        """Take in all ranks' suspects, and warn of those that changed differently."""
        self._unsent = []
        found = {
            each.name: each.kind
            for each in suspects
            if self._heard.setdefault((each.start, each.name), each.changes) != each.changes
        }
        if found:
            name, kind = next(iter(found.items()))
            names = [*found] if len(found) <= _MOST_NAMED else {f"*{each.split('.')[-1]}" for each in found}
            self._findings.warn(
                "blended_buffer",
                f"The buffer {name} changes as a {kind} does, and differently on each rank. A sync averages "
                "floating-point buffers and copies integer ones from one rank, which suits only statistics. "
                f"To let each rank keep its own, set sync.local_buffers=[{','.join(sorted(names))}].",
                on_all_ranks=True,
            )

    def _is_watching(self) -> bool:
        return bool(self._starts) and self._steps >= self._starts[0] and len(self._watched) < _STEPS

    def _lines(self) -> Lines:
        if self._replica.unfamiliar_buffers:
            self._replica.refresh()
        lines, numel = {}, 0
        for name, buffer in self._replica.unfamiliar_buffers.items():
            for number, line in enumerate(_lines_through(buffer.detach())):
                if (numel := numel + len(line)) <= _MOST_NUMEL:
                    lines[name, number] = HostCopy(line)
        return lines


def _lines_through(buffer: Tensor) -> list[Tensor]:
    """Return both ends of a line along each axis, since a queue may run along any."""
    if not buffer.numel() or buffer.is_complex() or buffer.element_size() == 1:
        return []
    buffer = torch.atleast_1d(buffer)
    first = (0,) * (buffer.dim() - 1)
    lines = [buffer.movedim(axis, -1)[first] for axis in range(buffer.dim())]
    if buffer.dim() > 1 and buffer.numel() <= _LINE_NUMEL:
        lines.append(buffer.flatten())  # A table of counts may change anywhere.
    return [line[:_LINE_NUMEL] for line in lines] + [
        line[-_LINE_NUMEL:] for line in lines if len(line) > _LINE_NUMEL
    ]


def _suspects_in(watched: list[tuple[Lines, Lines]], start: int) -> list[Suspect]:
    kinds: dict[str, str] = {}
    changes: dict[str, list[list[float]]] = {}
    for key in watched[-1][1]:
        steps = [_Step(*(_values(lines.get(key)) for lines in pair)) for pair in watched]
        if any(torch.equal(*step) or not step.after.isfinite().all() for step in steps):
            continue
        if all(len(before) < len(after) for before, after in steps):
            kind, moves = "queue", [after[len(before) :] for before, after in steps]
        elif any(len(before) != len(after) for before, after in steps):
            continue
        else:
            # A mask has two values.
            is_queue = len(steps[-1].after.unique()) > 2 and (_shifts(steps) or _is_ring(steps))
            kind = "queue" if is_queue else "count" if _counts(steps) else ""
            moves = [after - before for before, after in steps]
        if kind:
            kinds.setdefault(key[0], kind)
            changes.setdefault(key[0], []).extend(each.tolist() for each in moves)
    return [Suspect(start, name, kind, digest(changes[name])) for name, kind in kinds.items()]


def _values(line: HostCopy | None) -> Tensor:
    return line.wait().double() if line else torch.empty(0, dtype=torch.float64, device="cpu")


def _shifts(steps: list[_Step]) -> bool:
    """Say whether each step moves the old values along by the same distance, in either direction."""
    for lines in (steps, [_Step(before.flip(0), after.flip(0)) for before, after in steps]):
        before, after = lines[-1]
        first = int((before != after).nonzero()[0])
        for distance in ((before[first + 1 :] == after[first]).nonzero().flatten() + 1).tolist():
            if all(torch.equal(old[distance:], new[:-distance]) for old, new in lines):
                return True
    return False


def _is_ring(steps: list[_Step]) -> bool:
    """Say whether each step writes other places: the next ones in turn, or any with unrelated values."""
    changed = [before != after for before, after in steps]
    if any((one & other).any() for one, other in pairwise(changed)):
        return False
    places = [each.nonzero().flatten().tolist() for each in changed]
    if all((one[-1] + 1) % len(changed[0]) == other[0] for one, other in pairwise(places)):
        return True
    old, new = (
        torch.cat([step[side][where] for step, where in zip(steps, changed, strict=True)]) for side in (0, 1)
    )
    # A moving average stays near its old values, unless it starts near zero.
    is_unrelated = torch.dot(old, new) < old.norm() * new.norm() / 2 and new.norm() < 3 * old.norm()
    return len(old) >= _LEAST_OVERWRITTEN and bool(is_unrelated)


def _counts(steps: list[_Step]) -> bool:
    """Say whether values only grow by whole numbers or start again from zero, and pass a mask's 1."""
    moves = torch.cat([(after - before)[after != 0] for before, after in steps])
    return bool(steps[-1].after.max() > 1 and ((moves >= 0) & (moves == moves.round())).all())

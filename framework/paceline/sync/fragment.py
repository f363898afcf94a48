"""The buffer of the one fragment that is synced while training goes on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from paceline.sync.executor import CommExecutor
from paceline.sync.layout import Chunk
from paceline.sync.outer_state import FragmentPart, Placement


class _Snapshot(Chunk):
    """A snapshot of a fragment's weights.

    `unpack(goal)` overwrites it with `goal - snapshot`, the change that is later added to the live weights.
    Reusing the buffer saves a second copy.
    """

    @cached_property
    def slices(self) -> list[Chunk]:
        parts = [self.pieces[0][self.owned(rank)] for rank in range(self.ranks)]
        return [_Snapshot(self.dtype, self.summed_as, 1, [part], len(part), len(part)) for part in parts]

    def inbox(self, pull: float) -> None:
        return None

    def unpack(self, staging: Tensor, pull: float = 1.0) -> None:
        (own,) = self.pieces
        torch.sub(staging[: self.numel].to(own.device), own, out=own)

    def unpack_rows(self, rows: Tensor, pull: float) -> None:
        if self.numel == rows.numel():
            own = self.pieces[0].view_as(rows)
            torch.sub(rows, own, out=own)
        else:
            self.unpack(rows.flatten())


class PendingFragment:
    """Snapshots a fragment, syncs the snapshot beside training, and merges the result into the weights.

    The fragments take turns in one buffer, which lies where the transport works.

    With a `local_share`, a merge is x ← x + pull (1 - local_share) (goal - x). With none, it is
    x ← x + pull (goal - snapshot), which keeps all of the steps since the snapshot.
    """

    def __init__(
        self, device: torch.device, rank: int, executor: CommExecutor, local_share: float | None
    ) -> None:
        self._placement, self._rank, self._executor = Placement(device, in_file=False), rank, executor
        self._local_share = local_share
        self._buffer = torch.zeros(0, dtype=torch.uint8, device=device)
        self._copies: dict[int, tuple[list[FragmentPart], list[FragmentPart]]] = {}

    def bytes_on(self, device: torch.device) -> int:
        return self._placement.bytes_on(device, [self._buffer])

    def reserve(self, fragments: Sequence[Sequence[FragmentPart]]) -> None:
        """Size the buffer for the largest fragment. None may be in it."""
        nbytes = max(sum(Placement.sizes(_chunks_of(parts))) for parts in fragments)
        if nbytes != len(self._buffer):
            self._copies, self._buffer = {}, self._buffer.new_zeros(0)  # The old one goes first.
            self._buffer = self._buffer.new_zeros(nbytes)

    def contents(self, fragment: int, parts: list[FragmentPart]) -> tuple[list[Chunk], list[Tensor]]:
        """Return the model's chunks in a fragment, and each one's part of the buffer."""
        return _chunks_of(parts), [chunk.pieces[0] for chunk in _chunks_of(self._copy(fragment, parts))]

    def launch(
        self,
        fragment: int,
        parts: list[FragmentPart],
        sync_part: Callable[[FragmentPart], None],
        check: Callable[[list[Tensor], list[Tensor]], None] | None,
    ) -> None:
        """Take the snapshot, and start its sync. `check` first gets the model's pieces and their copies."""
        chunks, flats = self.contents(fragment, parts)
        copies = self._copy(fragment, parts)
        for chunk, flat in zip(chunks, flats, strict=True):
            chunk.pack(flat)

        def transfer() -> None:
            if check and chunks:
                views = [
                    view for each, flat in zip(chunks, flats, strict=True) for view in each.views_in(flat)
                ]
                check([piece for chunk in chunks for piece in chunk.pieces], views)
            for copy in copies:
                sync_part(copy)

        self._executor.submit(transfer)

    def wait(self) -> None:
        self._executor.wait()

    def merge(self, fragment: int, parts: list[FragmentPart], pull: float) -> None:
        """Move the weights by the result, after `wait`."""
        for chunk, flat in zip(*self.contents(fragment, parts), strict=True):
            if self._local_share is None:
                chunk.add(flat, pull)
            else:
                chunk.unpack(flat, 1 - self.kept_share(pull))

    def kept_share(self, pull: float) -> float:
        """Return the share of a rank's own weights in what it holds after a merge."""
        return 1.0 if self._local_share is None else 1 - pull * (1 - self._local_share)

    def _copy(self, fragment: int, parts: list[FragmentPart]) -> list[FragmentPart]:
        """Return the same parts, with the buffer in the model's place."""
        if fragment not in self._copies or self._copies[fragment][0] is not parts:
            flats = iter(Placement.parts(self._buffer, _chunks_of(parts)))
            kind = _Snapshot if self._local_share is None else Chunk
            copies = []
            for part in parts:
                chunks = [
                    kind(
                        each.dtype,
                        each.summed_as,
                        each.ranks,
                        [next(flats)[: each.numel]],
                        each.numel,
                        each.slice_numel,
                        each.partition,
                        each.start,
                    )
                    for each in part.plan.chunks
                ]
                copies.append(replace(part, plan=part.plan.with_chunks(chunks)))
            self._copies[fragment] = (parts, copies)
        return self._copies[fragment][1]


def _chunks_of(parts: Sequence[FragmentPart]) -> list[Chunk]:
    return [chunk for part in parts for chunk in part.plan.chunks]

"""One fragment of the model on its way: a snapshot, which becomes what this rank will merge."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from paceline.sync.background import Background
from paceline.sync.layout import Chunk
from paceline.sync.shards import Home, Portion


class _Snapshot(Chunk):
    """It takes a goal by turning into the move towards it, so that no second copy is needed."""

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


class Flight:
    """The fragments take turns in one buffer, which lies where the transport works.

    With a `local_share`, a merge is x ← x + pull (1 - local_share) (goal - x). With none, it is
    x ← x + pull (goal - snapshot), which keeps all of the steps since the snapshot.
    """

    def __init__(
        self, device: torch.device, rank: int, background: Background, local_share: float | None
    ) -> None:
        self._home, self._rank, self._background = Home(device, in_file=False), rank, background
        self._local_share = local_share
        self._buffer = torch.zeros(0, dtype=torch.uint8, device=device)
        self._copies: dict[int, tuple[list[Portion], list[Portion]]] = {}

    def bytes_on(self, device: torch.device) -> int:
        return self._home.bytes_on(device, [self._buffer])

    def make_room(self, fragments: Sequence[Sequence[Portion]]) -> None:
        """Not while a fragment is in the buffer."""
        nbytes = max(sum(Home.sizes(_chunks_of(portions))) for portions in fragments)
        if nbytes != len(self._buffer):
            self._copies, self._buffer = {}, self._buffer.new_zeros(0)  # The old one goes first.
            self._buffer = self._buffer.new_zeros(nbytes)

    def contents(self, fragment: int, portions: list[Portion]) -> tuple[list[Chunk], list[Tensor]]:
        """The model's chunks in a fragment, and each one's part of the buffer."""
        return _chunks_of(portions), [chunk.pieces[0] for chunk in _chunks_of(self._copy(fragment, portions))]

    def launch(
        self,
        fragment: int,
        portions: list[Portion],
        mix: Callable[[Portion], None],
        check: Callable[[list[Tensor], list[Tensor]], None] | None,
    ) -> None:
        """`check` gets each piece of the model beside its snapshot, before the transfer."""
        chunks, flats = self.contents(fragment, portions)
        copies = self._copy(fragment, portions)
        for chunk, flat in zip(chunks, flats, strict=True):
            chunk.pack(flat)

        def fly() -> None:
            if check and chunks:
                views = [
                    view for each, flat in zip(chunks, flats, strict=True) for view in each.views_in(flat)
                ]
                check([piece for chunk in chunks for piece in chunk.pieces], views)
            for copy in copies:
                mix(copy)

        self._background.submit(fly)

    def land(self) -> None:
        self._background.wait()

    def merge(self, fragment: int, portions: list[Portion], pull: float) -> None:
        """After `land`."""
        for chunk, flat in zip(*self.contents(fragment, portions), strict=True):
            if self._local_share is None:
                chunk.add(flat, pull)
            else:
                chunk.unpack(flat, 1 - self.kept_share(pull))

    def kept_share(self, pull: float) -> float:
        """The share of a rank's own weights in what it holds after a merge."""
        return 1.0 if self._local_share is None else 1 - pull * (1 - self._local_share)

    def _copy(self, fragment: int, portions: list[Portion]) -> list[Portion]:
        """The same portions, with the buffer in the model's place."""
        if fragment not in self._copies or self._copies[fragment][0] is not portions:
            flats = iter(Home.parts(self._buffer, _chunks_of(portions)))
            kind = _Snapshot if self._local_share is None else Chunk
            copies = []
            for portion in portions:
                chunks = [
                    kind(
                        each.dtype,
                        each.summed_as,
                        each.ranks,
                        [next(flats)[: each.numel]],
                        each.numel,
                        each.slice_numel,
                        each.group,
                        each.start,
                    )
                    for each in portion.plan.chunks
                ]
                copies.append(replace(portion, plan=portion.plan.with_chunks(chunks)))
            self._copies[fragment] = (portions, copies)
        return self._copies[fragment][1]


def _chunks_of(portions: Sequence[Portion]) -> list[Chunk]:
    return [chunk for portion in portions for chunk in portion.plan.chunks]

"""The streaming strategy of `sync.overlap_steps`: one fragment at a time is synced while training goes on."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.state import State
from paceline.sync.context import SyncContext, rank_weights_of, step_weights_of
from paceline.sync.coordinator import CheckIn, Op
from paceline.sync.executor import CommExecutor, transferring
from paceline.sync.layout import Chunk
from paceline.sync.outer_state import FragmentPart, Placement
from paceline.sync.resharding import SavedReplicas, load_mean, ranges_of, read_ranges
from paceline.sync.strategies.periodic import FragmentWeights, PeriodicStrategy
from paceline.sync.weights import backed_up

log = logging.getLogger(__name__)


class _FragmentCopy(Chunk):
    """A snapshot of a fragment's weights.

    `unpack(goal)` overwrites it with `goal - snapshot`, the change that is later added to the live weights.
    Reusing the buffer saves a second copy.
    """

    @cached_property
    def slices(self) -> list[Chunk]:
        parts = [self.pieces[0][self.owned(rank)] for rank in range(self.ranks)]
        return [_FragmentCopy(self.dtype, self.summed_as, 1, [part], len(part), len(part)) for part in parts]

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
            kind = _FragmentCopy if self._local_share is None else Chunk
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


class _InFlight(NamedTuple):
    fragment: int
    merge_step: int


class StreamingStrategy(PeriodicStrategy):
    """Starts the fragments' syncs at even distances within a period, and merges each `overlap_steps` later.

    Both happen at fixed steps, however long a transfer takes. Whatever else needs the transport or the rule's
    state waits for the transfer, but does not merge it. `run.sync` and the closing sync merge it early, and
    then sync the whole model.
    """

    _in_flight: _InFlight | None
    _drift: Tensor | float | None
    _sent: int

    def __init__(self, context: SyncContext) -> None:
        super().__init__(context)
        rule, group, device = self._rule, self._group, self._transport.device
        self._pending = PendingFragment(device, group.rank, context.executor, rule.merge_share())
        self._reset_fragments([0] * group.size)
        self._is_transferring, self._sent_before = False, 0
        if rule.offload and device.type == "cuda" and self._world.group.rank == 0:
            log.warning(
                "sync.offload=true makes the host wait for each transfer, which undoes sync.overlap_steps."
            )

    def start(self) -> None:
        super().start()
        self._reserve()

    def take_over(self, steps: list[int]) -> None:
        super().take_over(steps)
        self._reset_fragments(steps)

    def restart(self, names: Collection[str]) -> None:
        # What is on its way was made from the earlier values of these tensors.
        with backed_up([self._replica.trained[name] for name in names], self._group.device):
            self.merge()
        super().restart(names)

    def advance(self) -> bool:
        if self.owes_merge():
            self.merge()
        return self._fragment_at(self._clock.global_step) is not None

    def owes_merge(self) -> bool:
        return self._in_flight is not None and self._clock.global_step >= self._in_flight.merge_step

    def merge(self) -> None:
        if self._in_flight is None:
            return
        fragment = self._in_flight.fragment
        with self._blocking():
            self._replica.refresh()
            self._outer_state.refresh()
            self._pending.merge(
                fragment, self._outer_state.parts(fragment), self._rule.pull(self._group.size)
            )
            if self._replica_slice.parts > 1:
                self._replica_slice.all_gather(self._outer_state.names_in(fragment))
        self._watch.note()
        self._in_flight = None
        if fragment == self._fragments - 1:
            self._context.metrics.write(self._clock.steps, self._sent, self._drift)
            self._sent, self._drift = 0, None
            self._counters.syncs += 1

    def sync(self, check_in: CheckIn) -> None:
        self.merge()
        self._send_edited(check_in)
        if check_in.op == Op.PERIODIC_SYNC:
            self._launch(check_in)
        else:
            self._context.metrics.carried_bytes += self._sent
            self._sync_whole_model(check_in)
            self._reset_fragments(check_in.steps)

    def end_epoch(self) -> None:
        self.wait()
        if self.owes_merge():
            self.merge()
        super().end_epoch()

    def wait(self) -> None:
        if self._is_transferring:
            with transferring(self._group.worker), self._context.metrics.timing():
                self._pending.wait()
            self._sent += self._transport.sent_bytes - self._sent_before
            self._is_transferring = False

    def held(self) -> dict[str, int]:
        return super().held() | {"in flight": self._pending.bytes_on(self._group.device)}

    def state_dict(self) -> dict[str, Any]:
        state, contents = super().state_dict(), None
        if self._in_flight:
            chunks, flats = self._contents(self._in_flight.fragment)
            contents = {"runs": ranges_of(chunks, self._replica_slice), "state": {"flight": flats}}
        state["overlap"] = {
            "away": self._in_flight and tuple(self._in_flight),
            "contents": contents,
            "marks": self._steps_at_launch,
            "is_apart": self._has_diverged,
            "sent": self._sent,
            "drift": None if self._drift is None else float(self._drift),
        }
        return state

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        own = state["overlap"]
        self._in_flight = own["away"] and _InFlight(*own["away"])
        self._steps_at_launch, self._has_diverged = own["marks"], own["is_apart"]
        self._sent, self._drift = own["sent"], own["drift"]
        self._reserve()
        if self._in_flight:
            self._read_contents(self._in_flight.fragment, state["mates"])

    def _reset_fragments(self, steps: list[int]) -> None:
        # For each fragment, the ranks' steps when its sync last began.
        self._steps_at_launch = [steps] * self._fragments
        self._in_flight = None
        # Whether a fragment has been synced alone since the whole model last was.
        self._has_diverged = False
        # The figures of this period's line in the metrics.
        self._sent = 0
        self._drift = None

    def _fragment_at(self, global_step: int) -> int | None:
        """Return the fragment that is due. Number f is, (f + 1) * steps // count steps into a period."""
        steps, count = self._context.period.steps, self._fragments
        phase = self._context.period.phase(global_step) or steps
        fragment = -(-phase * count // steps) - 1
        return fragment if (fragment + 1) * steps // count == phase else None

    def _work_on(self, fragment: int, steps: list[int], step_weights: list[float]) -> list[float]:
        marks = zip(steps, self._steps_at_launch[fragment], step_weights, strict=True)
        return [(now - then) * weight for now, then, weight in marks]

    def _launch(self, check_in: CheckIn) -> None:
        rank_weights, steps = rank_weights_of(check_in), check_in.steps
        fragment = self._fragment_at(check_in.global_step)
        assert fragment is not None
        work, is_last = (
            self._work_on(fragment, steps, step_weights_of(check_in)),
            fragment == self._fragments - 1,
        )
        with self._blocking():
            self._sent_before = self._transport.sent_bytes
            self._give_state_to_unfrozen(rank_weights, steps)
            self._reserve()
            if is_last:
                self._drift = self._measure_drift(rank_weights)
                self._sync_buffers_and_moments(check_in)
            self._pending.launch(
                fragment,
                self._outer_state.parts(fragment),
                partial(self._sync_part, rank_weights=work if any(work) else rank_weights),
                partial(self._weight_sync.check_snapshot, steps) if self._rule.check_finite else None,
            )
            self._is_transferring = True
        self._watch.note()
        self._steps_at_launch = [
            steps if each == fragment else then for each, then in enumerate(self._steps_at_launch)
        ]
        self._in_flight = _InFlight(fragment, check_in.global_step + self._rule.overlap_steps)
        self._has_diverged = True
        if is_last:
            self._end_period(check_in)

    def _needs_closing_sync(self, check_in: CheckIn) -> bool:
        return self._has_diverged or super()._needs_closing_sync(check_in)

    def _fragment_weights(self, check_in: CheckIn) -> FragmentWeights:
        """Weigh each fragment by its own work.

        The closing sync leaves out one that has only just been synced.
        """
        fallback = None if check_in.op == Op.FINISH and self._has_diverged else rank_weights_of(check_in)
        step_weights = step_weights_of(check_in)
        work = [self._work_on(fragment, check_in.steps, step_weights) for fragment in range(self._fragments)]
        return [own if any(own) else fallback for own in work]

    def _reserve(self) -> None:
        self._pending.reserve([self._outer_state.parts(each) for each in range(self._fragments)])

    def _contents(self, fragment: int) -> tuple[list[Chunk], list[Tensor]]:
        return self._pending.contents(fragment, self._outer_state.parts(fragment))

    def _read_contents(self, fragment: int, island: Sequence[State]) -> None:
        """Fill the buffer from the states of a saved island's ranks."""
        chunks, flats = self._contents(fragment)
        sources = [partial(_contents_in, island, place) for place in range(len(island))]
        read_ranges({"flight": flats}, ranges_of(chunks, self._replica_slice), sources)

    def _load_saved(self, saved: SavedReplicas) -> FragmentWeights | None:
        """Load each fragment's own mean, since each has had other work since its last sync."""
        rank_weights = self._load_saved_mean(saved, self._rule.weighs_work())
        size, owed = self._group.size, []
        for fragment in range(self._fragments):
            work = self._work_on(fragment, saved.steps, saved.step_weights)
            owed.append([1.0] * size if any(work) else None)
            # Until a fragment has been synced alone, the mean of the whole model holds for each.
            if self._has_diverged:
                self._load_fragment(
                    fragment, saved, work if any(work) and self._rule.weighs_work() else rank_weights
                )
        self._reset_fragments([self._clock.steps] * size)
        return owed if any(owed) else None

    def _load_fragment(self, fragment: int, saved: SavedReplicas, rank_weights: Sequence[float]) -> None:
        """Load the mean of what the saved ranks would hold after their merges.

        Some may have merged already.
        """
        states, pending = [state["overlap"] for state in saved.states], self._pending
        parts, pull = self._outer_state.parts(fragment), self._rule.pull(len(states))
        waiting = [rank for rank, own in enumerate(states) if own["away"] and own["away"][0] == fragment]
        kept = [
            own * (pending.kept_share(pull) if rank in waiting else 1)
            for rank, own in enumerate(rank_weights)
        ]
        for ranges in ranges_of(self._contents(fragment)[0], self._replica_slice) if any(kept) else ():
            for name, first, count in ranges:
                if copies := saved.copies_of(name):
                    load_mean(self._replica.trained[name], copies, kept, range(first, first + count))
        # Each rank has a change of its own to merge, but all hold the same goal.
        for ranks in [[rank] for rank in waiting] if self._rule.merge_share() is None else [waiting]:
            if ranks:
                self._read_contents(fragment, saved.members(ranks[0]))
                pending.merge(
                    fragment, parts, pull * sum(rank_weights[rank] for rank in ranks) / sum(rank_weights)
                )


def _contents_in(states: Sequence[State], place: int) -> Any:
    return states[place]["overlap"]["contents"]

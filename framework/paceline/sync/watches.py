"""Notices what the script itself does to the weights between syncs: a swap, a rollback or an edit."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import compress, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import local_part_of, version_of
from paceline.host_copy import HostCopy
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.checksums import sample_of, sums_of
from paceline.sync.replica import Replica
from paceline.tensors import address_of, addresses_of, bytes_of, in_memory_order

_MOST_TENSORS = 32
# Inside a step, a change to no more than this share of the elements is taken for clipping.
_CLIPPED_SHARE = 0.25

# A tensor that is set before so many syncs in a row is set in every step.
_HABIT_SYNCS = 8
_SEEN_LATE = (
    "The script has changed {} through .data, which shows one sync late on a GPU, so sync=sparse_link has "
    "undone most of that change. It is sent whole from now on. Change it under torch.no_grad() instead."
)
_SENT_WHOLE = (
    "{:.0%} of the weights, such as {}, are changed in every step by something other than an attached "
    "optimizer, so sync=sparse_link sends them whole. Attach every optimizer, or choose sync=slow_link."
)


class WeightWatch:
    """Tells the script's own writes to the weights from those of an optimizer or a sync.

    This base class notices nothing, which is enough for a dense rule with no centre.
    """

    _hooks: Sequence[RemovableHandle] = ()

    def note(self, *_: object) -> None:
        """Take the present weights as those that an optimizer or a sync has left."""

    def begin_epoch(self) -> None:
        """Prepare for a `run.batches` loop."""

    def end_step(self) -> None:
        """Look at what the step has done to the weights."""

    def check_for_load(self, *_: object) -> None:
        """Report a model that the script has loaded since the last note."""

    def has_loaded(self) -> bool:
        """Say whether the script has loaded a model since the last note. This waits for a GPU."""
        return False

    def has_swapped(self, in_step: bool) -> bool:
        """Say whether the script has replaced the weights since the last note. This waits for a GPU."""
        return False

    def evaluating(self) -> AbstractContextManager[None]:
        """Return a context in which the consensus model may be written over the weights."""
        return nullcontext()

    def take_edited(self) -> set[str]:
        """Return the names of the tensors that the script has set, and forget them. This waits for a GPU."""
        return set()

    def note_sent_whole(self, names: list[str], is_periodic: bool) -> None:
        """Note that a sync has sent these tensors whole."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take this watch's keys from the sync's whole state."""

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class _WeightSample(NamedTuple):
    """A few elements of some tensors, end to end. A GPU's stay there until they are compared."""

    # Each tensor's name, its bytes in the sample, and its bytes per element.
    layout: list[tuple[str, int, int]]
    data: Tensor | bytes

    def on_host(self) -> bytes:
        return self.data if isinstance(self.data, bytes) else bytes(self.data.tolist())

    def elements(self) -> dict[tuple[str, int], bytes]:
        data, start = self.on_host(), 0
        elements: dict[tuple[str, int], bytes] = {}
        for name, nbytes, size in self.layout:
            elements |= {(name, at): data[start + at : start + at + size] for at in range(0, nbytes, size)}
            start += nbytes
        return elements


class SwapWatch(WeightWatch):
    """Notices that the script has swapped other weights into the model, such as an EMA for an evaluation.

    It samples the weights whenever training or a sync has set them, so that any other write shows. torch's
    version counter would miss the usual swap, which writes through `.data`.
    """

    def __init__(self, replica: Replica, optimizers: Sequence[Optimizer] = ()) -> None:
        """Each step of the `optimizers` is noted."""
        self._replica = replica
        self._hooks = [optimizer.register_step_post_hook(self.note) for optimizer in optimizers]
        self._follow()
        self._latest = self._sample()
        # The last step's weights after its optimizer and at its end, which differ where the script clips.
        self._last_step = (self._latest, self._latest)

    def note(self, *_: object) -> None:
        self._latest = self._sample()

    def end_step(self) -> None:
        self._last_step = (self._latest, self._sample())
        self._latest = self._last_step[1]

    def has_swapped(self, in_step: bool) -> bool:
        if in_step and not self._replica.optimizers:
            return False  # The change may be this step's own training.
        return self.has_replaced() if in_step else bool(_changed(self._latest, self._sample()))

    def has_replaced(self) -> bool:
        """Say whether much has changed since the last note, apart from what changes in every step."""
        now = self._sample()
        changed = _changed(self._latest, now)
        clipped = {name for name, _ in _changed(*self._last_step)}
        count = sum(nbytes // size for _, nbytes, size in now.layout)
        return sum(name not in clipped for name, _ in changed) > _CLIPPED_SHARE * count

    def state_dict(self) -> dict[str, Any]:
        return {"samples": [(each.layout, each.on_host()) for each in (self._latest, *self._last_step)]}

    def load_state_dict(self, state: State) -> None:
        # The first release did not save them.
        samples = [_WeightSample(*each) for each in state.get("samples", [self._sample()] * 3)]
        self._latest, self._last_step = samples[0], (samples[1], samples[2])

    def _follow(self) -> None:
        named = list(self._replica.trained.items())
        named = named[:: len(named) // _MOST_TENSORS + 1]
        self._tensors = [tensor for _, tensor in named]
        self._pieces = list(map(sample_of, self._tensors))
        self._layout = [
            (name, len(piece), tensor.dtype.to_real().itemsize)
            for (name, tensor), piece in zip(named, self._pieces, strict=True)
        ]
        self._host_pieces = [bytes_of(piece) for piece in self._pieces if piece.is_cpu]
        self._followed = (self._replica.version, addresses_of(self._tensors))

    def _sample(self) -> _WeightSample:
        if self._followed != (self._replica.version, addresses_of(self._tensors)):
            self._follow()
        is_on_host = len(self._host_pieces) == len(self._pieces)
        return _WeightSample(
            self._layout, b"".join(self._host_pieces) if is_on_host else torch.cat(self._pieces)
        )


def _changed(before: _WeightSample, after: _WeightSample) -> list[tuple[str, int]]:
    then = before.elements()
    return [key for key, value in after.elements().items() if then.get(key, value) != value]


class RollbackWatch(SwapWatch):
    """Also reports a whole model that the script has loaded amid its steps, and that training goes on from.

    torch's version counters show such a write with no wait. The sample then shows whether it has been undone.
    """

    def __init__(self, replica: Replica, on_load: Callable[[], None]) -> None:
        super().__init__(replica, replica.optimizers)
        self._on_load, self._versions = on_load, self._read_versions()
        self._hooks = [
            *self._hooks,
            *(each.register_step_pre_hook(self.check_for_load) for each in replica.optimizers),
            *(each.register_step_post_hook(self._note_update) for each in replica.optimizers),
        ]
        # Like `_last_step`, for the last step in which an optimizer stepped. What follows every update is
        # a part of training.
        self._last_update, self._has_updated = self._last_step, False
        # Whether the script wrote to the whole model up to that update's end, and has done so since.
        self._was_written, self._is_written = True, False

    def note(self, *_: object) -> None:
        super().note()
        self._versions = self._read_versions()

    def end_step(self) -> None:
        self.check_for_load()
        super().end_step()
        if self._has_updated:
            self._last_update, self._has_updated = self._last_step, False
            self._was_written, self._is_written = self._is_written, False

    def check_for_load(self, *_: object) -> None:
        before, self._versions = self._versions, self._read_versions()
        if before and all(map(operator.ne, before, self._versions)):
            self._is_written = True
            if not self._was_written and self.has_loaded():
                self._on_load()

    def has_loaded(self) -> bool:
        if not self._replica.optimizers:
            return False  # The change may be this step's own training.
        then, now = self._latest.elements(), self._sample().elements()
        clipped = {name for name, _ in _changed(*self._last_update)}
        # Rounding seldom reaches the three highest bytes.
        moved = [name for (name, at), new in now.items() if then.get((name, at), new)[-3:] != new[-3:]]
        return sum(name not in clipped for name in moved) > _CLIPPED_SHARE * len(now)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._last_update = self._last_step

    def _note_update(self, *_: object) -> None:
        self._has_updated = True

    def _read_versions(self) -> list[int]:
        return [version_of(tensor) for tensor in self._tensors[:1] + self._tensors[-1:]]


class EditWatch(WeightWatch):
    """Finds the trained tensors that the script has set, of which a sparse sync would lose nearly all.

    torch's version counter shows most writes at once. A sum of each tensor shows those through `.data`.
    """

    def __init__(self, replica: Replica, edited: set[str], findings: Findings) -> None:
        """`edited` gets the names, and loses them once they have been synced."""
        self._replica, self._edited, self._findings = replica, edited, findings
        self._streak = 0
        # What is always taken for edited, since its edits are found too late.
        self._always: set[str] = set()
        self._frozen: set[str] = set()
        self._differs: Tensor | None = None
        # A GPU's comparison from the last step, and what has been sent whole since, if there was a sync.
        self._pending: HostCopy | None = None
        self._sent_whole: list[str] | None = None
        self._follow()
        self.note()

    def note(self, *_: object) -> None:
        self._replica.refresh()
        if self._followed != self._replica.version:
            self._read(may_wait=True)
            before = self._addresses()
            self._follow()
            self._edited.update(name for name, at in self._addresses().items() if before.get(name, at) != at)
        self._versions = {name: version_of(tensor) for name, tensor in self._tensors.items()}
        self._sums = self._take_sums()

    def begin_epoch(self) -> None:
        # They come last, after those of a sharded optimizer, which write the other ranks' shards.
        self.close()
        optimizers = self._replica.optimizers
        self._hooks = [
            *(each.register_step_pre_hook(self._detect_writes) for each in optimizers),
            *(each.register_step_post_hook(self.note) for each in optimizers),
        ]
        self._update_edited(may_wait=True)

    def end_step(self) -> None:
        self._update_edited(may_wait=False)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._detect_writes()
        try:
            yield
        finally:
            self.note()

    def take_edited(self) -> set[str]:
        self._update_edited(may_wait=True)
        edited = self._edited.copy()
        self._edited.clear()
        return edited

    def note_sent_whole(self, names: list[str], is_periodic: bool) -> None:
        self._edited.clear()
        self._sent_whole, self._streak = names, self._streak + 1 if names and is_periodic else 0
        if self._streak == _HABIT_SYNCS:
            trained = self._replica.trained
            share = sum(trained[name].numel() for name in names) / sum(map(torch.numel, trained.values()))
            if share > 0.01:
                self._findings.warn("sent_whole", _SENT_WHOLE.format(share, names[0]), on_all_ranks=True)

    def state_dict(self) -> dict[str, Any]:
        self._detect_writes()
        self._read(may_wait=True)
        return {"edits": [sorted(names) for names in (self._edited, self._always, self._frozen)]}

    def load_state_dict(self, state: State) -> None:
        if "edits" not in state:
            return
        self.note()
        edited, self._always, self._frozen = map(set, state["edits"])
        self._differs = self._pending = None
        self._edited.clear()
        self._edited.update(edited)

    def _detect_writes(self, *_: object) -> None:
        self._edited.update(
            name for name, t in self._tensors.items() if version_of(t) != self._versions[name]
        )
        before, self._sums = self._sums, self._take_sums()
        differs = (before != self._sums).any(0)
        self._differs = differs if self._differs is None else self._differs.logical_or_(differs)
        self._replica.refresh()
        if self._followed != self._replica.version:
            self.note()
        self._versions = {name: version_of(tensor) for name, tensor in self._tensors.items()}

    def _update_edited(self, may_wait: bool) -> None:
        """Bring `edited` up to date. A GPU's sums are read one step late, unless the host `may_wait`."""
        self._detect_writes()
        self._read(may_wait or self._replica.device.type == "cpu")
        # A tensor that has just been frozen must lose its error too, or it would go on moving.
        frozen = {name for name, tensor in self._tensors.items() if not tensor.requires_grad}
        self._edited |= self._always | (frozen - self._frozen)
        self._frozen = frozen

    def _follow(self) -> None:
        self._followed = self._replica.version
        self._tensors = {name: t for name, t in self._replica.trained.items() if local_part_of(t).numel()}
        views = {name: in_memory_order(tensor) for name, tensor in self._tensors.items()}
        self._views = dict(sorted(views.items(), key=lambda item: str(item[1].dtype)))

    def _addresses(self) -> dict[str, int]:
        return {name: address_of(view) for name, view in self._views.items()}

    def _take_sums(self) -> Tensor:
        """Return a column for each tensor."""
        if not (views := [*self._views.values()]):
            return torch.zeros(1, 0)
        sums = torch.cat([torch.stack(sums_of([*own])) for _, own in groupby(views, lambda view: view.dtype)])
        if sums.is_cuda:
            return sums[None]
        # A sum of bits can wrap round to what it was, as when all values are halved.
        return torch.stack([sums.double(), torch.stack([*map(torch.sum, views)]).double()])

    def _read(self, may_wait: bool) -> None:
        for name in self._names_in(self._pending):
            if self._sent_whole is None:
                self._edited.add(name)
            elif name not in self._sent_whole:
                self._always.add(name)
                self._findings.warn("edit_undone", _SEEN_LATE.format(name))
        self._pending = None if self._differs is None else HostCopy(self._differs)
        self._differs = self._sent_whole = None
        if may_wait and self._pending:
            self._read(may_wait)

    def _names_in(self, download: HostCopy | None) -> list[str]:
        return [*compress(self._views, download.wait().tolist())] if download else []

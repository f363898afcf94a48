"""Notices which weights the script has set itself, of which a sparse sync would lose nearly all."""

from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from paceline._torch import local_part_of, version_of
from paceline.host_copy import HostCopy
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.checksums import sums_of
from paceline.sync.replica import Replica
from paceline.tensors import in_memory_order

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


class EditWatch:
    """Finds the trained tensors that are written to between `mark_clean` and `detect_writes`.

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
        self.mark_clean()

    def mark_clean(self, *_: Any) -> None:
        """Take the present weights as those that training or a sync has left."""
        self._replica.refresh()
        if self._followed != self._replica.version:
            self._read(may_wait=True)
            before = self._addresses()
            self._follow()
            self._edited.update(name for name, at in self._addresses().items() if before.get(name, at) != at)
        self._versions = {name: version_of(tensor) for name, tensor in self._tensors.items()}
        self._sums = self._take_sums()

    def detect_writes(self, *_: Any) -> None:
        self._edited.update(
            name for name, t in self._tensors.items() if version_of(t) != self._versions[name]
        )
        before, self._sums = self._sums, self._take_sums()
        differs = (before != self._sums).any(0)
        self._differs = differs if self._differs is None else self._differs.logical_or_(differs)
        self._replica.refresh()
        if self._followed != self._replica.version:
            self.mark_clean()
        self._versions = {name: version_of(tensor) for name, tensor in self._tensors.items()}

    def end_step(self, may_wait: bool) -> None:
        """Bring `edited` up to date. A GPU's sums are read one step late, unless the host `may_wait`."""
        self.detect_writes()
        self._read(may_wait or self._replica.device.type == "cpu")
        # A tensor that has just been frozen must lose its error too, or it would go on moving.
        frozen = {name for name, tensor in self._tensors.items() if not tensor.requires_grad}
        self._edited |= self._always | (frozen - self._frozen)
        self._frozen = frozen

    def after_sync(self, names: list[str], is_periodic: bool) -> None:
        """Note that a sync has sent these tensors whole."""
        self._edited.clear()
        self._sent_whole, self._streak = names, self._streak + 1 if names and is_periodic else 0
        if self._streak == _HABIT_SYNCS:
            trained = self._replica.trained
            share = sum(trained[name].numel() for name in names) / sum(map(torch.numel, trained.values()))
            if share > 0.01:
                self._findings.warn("sent_whole", _SENT_WHOLE.format(share, names[0]), on_all_ranks=True)

    def state_dict(self) -> dict[str, Any]:
        self.detect_writes()
        self._read(may_wait=True)
        return {"edits": [sorted(names) for names in (self._edited, self._always, self._frozen)]}

    def load_state_dict(self, state: State) -> None:
        self.mark_clean()
        edited, self._always, self._frozen = map(set, state["edits"])
        self._differs = self._pending = None
        self._edited.clear()
        self._edited.update(edited)

    def _follow(self) -> None:
        self._followed = self._replica.version
        self._tensors = {name: t for name, t in self._replica.trained.items() if local_part_of(t).numel()}
        views = {name: in_memory_order(tensor) for name, tensor in self._tensors.items()}
        self._views = dict(sorted(views.items(), key=lambda item: str(item[1].dtype)))

    def _addresses(self) -> dict[str, int]:
        return {name: view.data_ptr() for name, view in self._views.items()}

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

"""Noticing which weights the script has set itself, of which a sparse sync would lose nearly all."""

import itertools
from typing import Any

import torch
from torch import Tensor

from paceline._torch import local_part_of, version_of
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.checksums import sample_of
from paceline.sync.finite import Download
from paceline.sync.replica import Replica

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
    """Finds the trained tensors that are written to between one `note` and the next `look`.

    torch's version counter shows most writes at once. A sample of each tensor shows those through `.data`.
    """

    def __init__(self, replica: Replica, edited: set[str], findings: Findings) -> None:
        """`edited` gets the names, and loses them once they have been synced."""
        self._replica, self._edited, self._findings = replica, edited, findings
        self._followed, self._streak = -1, 0
        # What is always taken for edited, since its edits are found too late.
        self._always: set[str] = set()
        self._differs: Tensor | None = None
        # A GPU's comparison from the last step, and what was then known to be edited.
        self._pending: tuple[Download, set[str]] | None = None
        self.note()

    def note(self, *_: Any) -> None:
        """Take the present weights as those that training or a sync has left."""
        self._replica.refresh()
        if self._followed != self._replica.version:
            self._followed, self._differs, self._pending = self._replica.version, None, None
            self._tensors = {name: t for name, t in self._replica.trained.items() if local_part_of(t).numel()}
            self._pieces = list(map(sample_of, self._tensors.values()))
        self._versions = list(map(version_of, self._tensors.values()))
        self._sample = torch.cat(self._pieces) if self._pieces else None

    def look(self, *_: Any) -> None:
        names, versions, sample, followed = self._tensors, self._versions, self._sample, self._followed
        self._edited.update(
            n for (n, t), v in zip(names.items(), versions, strict=True) if version_of(t) != v
        )
        addresses = [piece.data_ptr() for piece in self._pieces]
        self.note()
        if followed != self._followed:
            now = {name: piece.data_ptr() for name, piece in zip(self._tensors, self._pieces, strict=True)}
            self._edited.update(n for n, at in zip(names, addresses, strict=True) if now.get(n, at) != at)
        elif sample is not None and self._sample is not None:
            differs = sample != self._sample
            self._differs = differs if self._differs is None else self._differs.logical_or_(differs)

    def end_step(self, may_wait: bool) -> None:
        """Bring `edited` up to date. A GPU's samples are read one step late, unless the host `may_wait`."""
        self.look()
        self._read_pending()
        if self._differs is not None:
            download, self._differs = Download(self._differs), None
            if may_wait or self._replica.device.type == "cpu":
                self._edited.update(self._names_in(download))
            else:
                self._pending = (download, set(self._edited))
        self._edited |= self._always

    def after_sync(self, names: list[str]) -> None:
        """Note that these tensors have been sent whole."""
        self._edited.clear()
        self._streak = self._streak + 1 if names else 0
        if self._streak == _HABIT_SYNCS:
            trained = self._replica.trained
            share = sum(trained[name].numel() for name in names) / sum(map(torch.numel, trained.values()))
            if share > 0.01:
                self._findings.warn("rule_settings", _SENT_WHOLE.format(share, names[0]), "edits", True)

    def state_dict(self) -> dict[str, Any]:
        self._read_pending()
        return {"edited": sorted(self._edited), "always_edited": sorted(self._always)}

    def load_state_dict(self, state: State) -> None:
        self._edited.clear()
        self._edited.update(state["edited"])
        self._always, self._differs, self._pending = set(state["always_edited"]), None, None
        self.note()

    def _read_pending(self) -> None:
        if self._pending:
            (download, known), self._pending = self._pending, None
            for name in sorted(set(self._names_in(download)) - known):
                self._always.add(name)
                self._findings.warn("edit_undone", _SEEN_LATE.format(name))

    def _names_in(self, download: Download) -> list[str]:
        differs = download.wait().numpy()
        if not differs.any():
            return []
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, self._pieces))])
        return [name for name, (a, b) in zip(self._tensors, edges, strict=True) if differs[a:b].any()]

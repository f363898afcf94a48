"""Finds the trained tensors that the script has set between epochs, and tells that from rounding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.state import State
from paceline.sync.checksums import checksums
from paceline.sync.replica import Replica
from paceline.tensors import in_memory_order

_SAMPLE_NUMEL = 16
# So many roundings of an element, and of a sum, may remain of a change that was undone, as a schedule-free
# optimizer undoes its `eval()`.
_ELEMENT_ROUNDINGS, _SUM_ROUNDINGS = 4, 16


class _Reading(NamedTuple):
    """What is kept of a tensor. The checksum shows any change, and the figures how large it is."""

    checksum: list[int]
    total: float
    norm: float
    sample: list[float]

    def is_near(self, other: "_Reading", epsilon: float) -> bool:
        if abs(other.total - self.total) > _SUM_ROUNDINGS * epsilon * (self.norm + abs(self.total)):
            return False
        typical = sum(map(abs, self.sample)) / max(1, len(self.sample))
        return len(self.sample) == len(other.sample) and all(
            abs(new - old) <= _ELEMENT_ROUNDINGS * epsilon * max(abs(old), typical)
            for old, new in zip(self.sample, other.sample, strict=True)
        )


class LoadWatch:
    """Compares the trained weights with those that the last epoch has left. Each reading waits for a GPU."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._noted: dict[str, _Reading] | None = None
        # What the script had set before an optimizer stepped between epochs.
        self._held: list[str] = []

    @property
    def is_watching(self) -> bool:
        """Whether the run is between epochs. That is the same on all ranks."""
        return self._noted is not None

    def start(self) -> None:
        """Take the present weights as those that training has left."""
        self._noted = self._read()

    def stop(self) -> None:
        self._noted, self._held = None, []

    def before_update(self) -> None:
        """Remember what the script has set, since an optimizer is about to change every tensor."""
        self._held = self.changed()

    def after_update(self) -> None:
        if self.is_watching:
            self.start()

    def changed(self, is_final: bool = False) -> list[str]:
        """Return the names of the tensors that the script has set.

        In 16 bits, an epoch's training can be as small as rounding. With `is_final`, that counts as set.
        """
        if (then := self._noted) is None:
            return []
        now, trained = self._read(), self._replica.trained
        changed = [name for name in now if name in then and now[name].checksum != then[name].checksum]
        far = [
            name for name in changed if not then[name].is_near(now[name], _epsilon(trained[name], is_final))
        ]
        # A model that is loaded may have a few tensors that have hardly moved.
        names = {*self._held, *(changed if 2 * len(far) >= len(changed) else far)}
        return [name for name in now if name in names]

    def state_dict(self) -> dict[str, Any]:
        noted = None if self._noted is None else {name: tuple(each) for name, each in self._noted.items()}
        return {"epoch_end": noted, "loaded": self.changed(), "loaded_before_update": self._held}

    def load_state_dict(self, state: State) -> None:
        """Take this watch's keys from the sync's whole state. The first release did not save them."""
        noted, self._held = state.get("epoch_end"), list(state.get("loaded_before_update", ()))
        self._noted = noted and {name: _Reading(*each) for name, each in noted.items()}

    def _read(self) -> dict[str, _Reading]:
        self._replica.refresh()
        views = {name: in_memory_order(tensor) for name, tensor in self._replica.trained.items()}
        if not (figures := [*map(_figures_of, views.values())]):
            return {}
        rows = [row.tolist() for row in torch.cat(figures).cpu().split([*map(len, figures)])]
        readings = zip(views, checksums(views.values(), is_portable=True), rows, strict=True)
        return {name: _Reading(list(sums), row[0], row[1], row[2:]) for name, sums, row in readings}


def _figures_of(view: Tensor) -> Tensor:
    """Return a tensor's sum, its norm, and a few elements from all over it."""
    line = view = view if view.element_size() > 1 else view.float()
    while line.dim() > 1:
        line = line[len(line) // 2]
    # An odd stride seldom stays in one column of a matrix.
    sample = line[:: len(line) // _SAMPLE_NUMEL | 1][:_SAMPLE_NUMEL]
    return torch.cat([view.sum()[None], torch.linalg.vector_norm(view)[None], sample]).double()


def _epsilon(tensor: Tensor, is_final: bool) -> float:
    own = torch.finfo(tensor.dtype).eps
    return min(own, torch.finfo(torch.float32).eps) if is_final else own

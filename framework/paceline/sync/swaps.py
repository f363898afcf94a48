"""Notices that the script has swapped other weights into the model, such as an EMA for an evaluation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.state import State
from paceline.sync.checksums import sample_of
from paceline.sync.replica import Replica
from paceline.tensors import addresses_of, bytes_of

_MOST_TENSORS = 32
# Inside a step, a change to no more than this share of the elements is taken for clipping.
_CLIPPED_SHARE = 0.25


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


class SwapWatch:
    """Samples the weights whenever training or a sync has set them, so that any other write shows.

    torch's version counter would miss the usual swap, which writes through `.data`.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._follow()
        self._latest = self._sample()
        # The last step's weights after its optimizer and at its end, which differ where the script clips.
        self._last_step = (self._latest, self._latest)

    def note(self) -> None:
        """Take the present weights as training's own."""
        self._latest = self._sample()

    def end_step(self) -> None:
        self._last_step = (self._latest, self._sample())
        self._latest = self._last_step[1]

    def has_swapped(self, in_step: bool) -> bool:
        """Say whether the script has replaced the weights since the last note. This waits for a GPU."""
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

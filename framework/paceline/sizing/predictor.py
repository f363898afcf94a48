"""Peak memory as a function of the batch: a curve for each op of a step, of which the highest counts.

A line through two steps' peaks would be far too low. Small batches peak in the optimizer, and large ones
early in backward.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.sizing.calibration import LARGEST_BATCH, Curve
from paceline.tracing import TensorMeter, tensors_in

# cuDNN chooses its algorithm by the batch and by what is free, so its scratch space follows no line.
_FICKLE = re.compile("convolution")
_SAMPLES_OF_A_CHANGED_PHASE = 32


class Moment(NamedTuple):
    op: str
    in_backward: bool
    tensor_bytes: int
    # What the GPU's allocator gave beside that: scratch space inside the op, and libraries' workspaces.
    scratch_bytes: int


class Trace(NamedTuple):
    examples: int
    moments: list[Moment]


class Recorder(TensorMeter):
    """It notes what is live at each op, on real or fake tensors. It resets torch's peak counters."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.moments: list[Moment] = []
        self.is_fake = False
        self._device = device

    def _count(self, op: Any, args: object, kwargs: dict[str, Any], result: object) -> None:
        # A fake view of a real tensor has a storage of its own, which takes no memory.
        returns = getattr(getattr(op, "_schema", None), "returns", ())
        if not (self.is_fake and any(each.alias_info for each in returns) and "lift_fresh" not in str(op)):
            super()._count(op, args, kwargs, result)
        if not str(op).startswith(("prim.", "profiler.", "aten.detach", "aten.lift_fresh")):
            self.moments.append(Moment(str(op), _is_in_backward(), self.live_bytes, self._scratch_bytes()))

    def _storages_of(self, value: object) -> Iterator[torch.UntypedStorage]:
        yield from super()._storages_of(value)
        for tensor in tensors_in(value) if self.is_fake else ():
            if type(tensor).__name__ == "FakeTensor" and tensor.fake_device.type == self._device.type:  # type: ignore[attr-defined]
                yield tensor.untyped_storage()

    def _scratch_bytes(self) -> int:
        if self.is_fake or self._device.type != "cuda":
            return 0
        peak_bytes: int = torch.cuda.memory_stats_as_nested_dict(self._device)["requested_bytes"]["all"][
            "peak"
        ]
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak_bytes - self.live_bytes


def fit(small: Trace, large: Trace, fake: Trace | None = None) -> tuple[list[Curve], bool]:
    """The curves, and whether the steps ran the same ops. `fake` is a far larger step with the same ops."""
    pairs = list(_paired(small.moments, large.moments))
    span, rows = large.examples - small.examples, []
    for index, (one, other) in enumerate(pairs):
        low, high = one.tensor_bytes + one.scratch_bytes, other.tensor_bytes + other.scratch_bytes
        if _FICKLE.search(other.op):
            low = one.tensor_bytes + other.scratch_bytes
        slope, bend = max(0.0, (high - low) / span), 0.0
        if fake is not None:
            beyond = fake.examples - large.examples
            on_line = other.tensor_bytes + (other.tensor_bytes - one.tensor_bytes) / span * beyond
            bend = max(0.0, fake.moments[index].tensor_bytes - on_line) / (beyond * (beyond + span))
        # The line through both points, plus bend * (n - small) * (n - large).
        constant = high - slope * large.examples + bend * small.examples * large.examples
        rows.append((constant, slope - bend * (small.examples + large.examples), bend))
    sizes = np.unique(np.geomspace(1, LARGEST_BATCH, 200).round())
    highest = (np.array(rows) @ np.stack([sizes**0, sizes, sizes**2])).argmax(axis=0)
    return [Curve(*rows[index]) for index in np.unique(highest)], _ops(small) == _ops(large)


def agree(real: Trace, fake: Trace) -> bool:
    """Whether fake tensors are sound for this step. An RNN's fused kernel, for one, hides its workspace."""
    slack = 0.002 * max(moment.tensor_bytes for moment in real.moments)
    pairs = zip(real.moments, fake.moments, strict=False)
    return _ops(real) == _ops(fake) and all(abs(a.tensor_bytes - b.tensor_bytes) <= slack for a, b in pairs)


def _ops(trace: Trace) -> list[str]:
    return [moment.op for moment in trace.moments]


def _paired(small: list[Moment], large: list[Moment]) -> Iterator[tuple[Moment, Moment]]:
    """Where control flow made a phase differ, its peaks are paired, and moments at equal shares of it."""
    for one, other in zip(_phases(small), _phases(large), strict=False):
        if [moment.op for moment in one] == [moment.op for moment in other]:
            yield from zip(one, other, strict=True)
            continue
        yield max(one, key=_total), max(other, key=_total)
        for share in np.linspace(0, 1, _SAMPLES_OF_A_CHANGED_PHASE):
            yield one[round(share * (len(one) - 1))], other[round(share * (len(other) - 1))]


def _total(moment: Moment) -> int:
    return moment.tensor_bytes + moment.scratch_bytes


def _phases(moments: list[Moment]) -> list[list[Moment]]:
    return [list(run) for _, run in itertools.groupby(moments, key=lambda moment: moment.in_backward)]


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)

"""`track_memory` measures what one block of code allocates, with or without a run."""

import warnings
from typing import Any, NamedTuple, Self

import torch

from paceline.errors import ConfigError, PacelineError
from paceline.memory.allocator import read_stats
from paceline.memory.tensor_meter import OpWatcher, TensorMeter
from paceline.settings import format_bytes
from paceline.tensors import tensors_in

CPU = torch.device("cpu")


def track_memory(device: torch.device | str | int | None = None) -> "MemoryTracker":
    """Measure the tensor memory of a `with` block, relative to its start.

    `.used_bytes` is what the block has added, and `.peak_bytes` the most that it had added at any moment.
    Both can be read inside the block, and keep their last values after it, however it ends. Blocks nest.

    With no `device`, the figures are the current CUDA device's if the block allocated or freed there, and
    otherwise the CPU's. Torch's peak counters are left alone, and no CUDA context is created.

    On CUDA the figures are the allocator's, so freeing older tensors makes `used_bytes` negative. On CPU
    only tensors that this thread's ops create inside the block count.
    """
    return MemoryTracker(_checked(device))


class _Figures(NamedTuple):
    """What a block has used on one device."""

    device: torch.device
    used_bytes: int
    peak_bytes: int


class MemoryTracker:
    """The context manager that `track_memory` returns."""

    def __init__(self, device: torch.device | None) -> None:
        self._asked = device
        self._measurement: _Measurement | None = None
        self._final: _Figures | None = None

    @property
    def device(self) -> torch.device:
        return self._figures().device

    @property
    def used_bytes(self) -> int:
        return self._figures().used_bytes

    @property
    def peak_bytes(self) -> int:
        return self._figures().peak_bytes

    def __enter__(self) -> Self:
        if self._measurement is not None:
            raise PacelineError("This tracker is already in a block. To nest, call track_memory() again.")
        self._measurement, self._final = _Measurement(self._asked), None
        return self

    def __exit__(self, *exception: object) -> None:
        measurement, self._measurement = self._measurement, None
        if measurement is None:
            return
        measurement.stop()
        self._final = measurement.figures()
        if measurement.error is not None:
            warnings.warn(
                f"track_memory could not follow an op, so its figures may be low: {measurement.error!r}",
                RuntimeWarning,
                stacklevel=2,
            )

    def __repr__(self) -> str:
        if self._measurement is None and self._final is None:
            return "<track_memory: not started; use it in a `with` statement>"
        device, used_bytes, peak_bytes = self._figures()
        sizes = f"used {format_bytes(used_bytes)}, peak {format_bytes(peak_bytes)}"
        return f"<track_memory on {device}: {sizes}{' so far' if self._measurement else ''}>"

    def _figures(self) -> _Figures:
        if self._measurement is not None:
            return self._measurement.figures()
        if self._final is None:
            raise PacelineError("Nothing has been measured. Write `with paceline.track_memory() as memory:`.")
        return self._final


class _Measurement:
    """Measures one `with` block on every device that may turn out to be the one to report."""

    def __init__(self, device: torch.device | None) -> None:
        self._asked = device
        self._cpu = TensorMeter(CPU)
        self._ops = OpWatcher()
        self._error: Exception | None = None
        self._gpus: dict[int, _GpuUsage] = {}
        if device is None or device.type == "cuda":
            self._gpus = {index: _GpuUsage(index) for index in range(torch.cuda.device_count())}
        if self._gpus:
            self._ops.start(self._after_op)
        if device is None or device.type == "cpu":
            self._cpu.start()

    @property
    def error(self) -> Exception | None:
        return self._error or self._cpu.error

    def stop(self) -> None:
        self._cpu.stop()
        self._ops.stop()

    def figures(self) -> _Figures:
        if (gpu := self._gpus.get(index := self._gpu_index())) is not None:
            gpu.update()
            if self._asked is not None or gpu.was_used:
                return _Figures(torch.device("cuda", index), gpu.used_bytes, gpu.peak_bytes)
        return _Figures(CPU, self._cpu.live_bytes, self._cpu.peak_bytes)

    def _gpu_index(self) -> int:
        if self._asked is not None and self._asked.index is not None:
            return self._asked.index
        return torch.cuda.current_device() if torch.cuda.is_initialized() else 0

    def _after_op(self, op: object, args: object, kwargs: dict[str, Any], result: object) -> None:
        try:
            # The block may yet make the result's device the current one.
            touched = {tensor.device.index for tensor in tensors_in(result) if tensor.is_cuda}
            for index in touched | {self._gpu_index()}:
                self._gpus[index].update()
        except Exception as error:
            self._error = error


class _GpuUsage:
    """What one GPU's allocator has handed out since the block's start."""

    def __init__(self, index: int) -> None:
        self.used_bytes = self.peak_bytes = 0
        self.was_used = False
        self._index = index
        self._first = self._last = read_stats(index)

    def update(self) -> None:
        stats = read_stats(self._index)
        reached_bytes = stats.most_allocated_since(self._last)
        self.used_bytes = stats.allocated_bytes - self._first.allocated_bytes
        self.peak_bytes = max(self.peak_bytes, reached_bytes - self._first.allocated_bytes)
        if self.used_bytes or self.peak_bytes or stats.ever_freed_bytes > self._last.ever_freed_bytes:
            self.was_used = True
        self._last = stats


def _checked(device: torch.device | str | int | None) -> torch.device | None:
    """Parse a device, or raise ConfigError if it cannot be measured."""
    if device is None:
        return None
    call = f"track_memory(device={device!r})"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ConfigError(f"{call} cannot be measured. Pass 'cpu', 'cuda' or 'cuda:INDEX', or leave it out.")
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        found = f"the last GPU here is cuda:{count - 1}" if count else "torch finds no GPU"
        raise ConfigError(f"{call}, but {found}. Leave the device out, or run `paceline doctor`.")
    return parsed

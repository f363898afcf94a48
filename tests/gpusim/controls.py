"""Counters and switches, for use inside a process that runs on the simulator."""

import ctypes
import functools
from dataclasses import astuple, dataclass, fields


@dataclass(frozen=True)
class Counters:
    """What this process has asked of CUDA so far. Subtract two readings to measure the code between them."""

    # In the order of `struct counters` in csrc/gpusim.h.
    syncs: int  # Stream, device and event synchronisations, and copies that block the host.
    nccl_launches: int  # One for each ungrouped call, and one for each outermost group.
    nccl_calls: int  # Collectives, sends and receives.
    mallocs: int  # cudaMalloc, or cuMemCreate under expandable segments; failed calls too.
    kernels: int  # Kernels, cuBLAS calls, copies and fills: all that the host queues, but for NCCL's.

    @property
    def launches(self) -> int:
        return self.kernels + self.nccl_launches

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(now - then for now, then in zip(astuple(self), astuple(earlier), strict=True)))


def counters() -> Counters:
    layout = ctypes.c_long * len(fields(Counters))
    return Counters(*layout.in_dll(library(), "gpusim_counters"))


def stall(on: bool) -> None:
    """While on, newly recorded events look unfinished, as if the GPU were still busy."""
    library().gpusim_stall(on)


@functools.cache
def library() -> ctypes.PyDLL:
    process = ctypes.PyDLL(None)
    if not hasattr(process, "gpusim_counters"):
        raise RuntimeError(
            "This process is not on the simulator. Use the `sim` fixture or `python tests/gpusim COMMAND`."
        )
    return process

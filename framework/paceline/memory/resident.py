"""The resident size of this process."""

import contextlib
import ctypes
import re
from pathlib import Path
from typing import NamedTuple

import psutil

from paceline.settings import KiB, MiB

_M_MMAP_THRESHOLD = -3
_SIZES = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+)(?:.*?RssFile:\s*(\d+))?", re.DOTALL)


class Resident(NamedTuple):
    peak_bytes: int
    # Pages mapped from files, which are mostly the code of libraries, and all the other pages.
    file_bytes: int
    heap_bytes: int


def read_resident() -> Resident:
    """Where the system keeps no peak (Linux does), the present size stands in for it."""
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            found = _SIZES.search(file.read(8192))
    except OSError:
        found = None
    if found is None:
        now_bytes = psutil.Process().memory_info().rss
        return Resident(now_bytes, 0, now_bytes)
    peak_bytes, now_bytes, file_bytes = int(found[1]) * KiB, int(found[2]) * KiB, int(found[3] or 0) * KiB
    return Resident(max(peak_bytes, now_bytes), file_bytes, now_bytes - file_bytes)


def return_freed_tensors(promptly: bool) -> None:
    """glibc keeps freed blocks of up to 32 MiB, so the resident size creeps far above the tensors' peak."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * KiB if promptly else 32 * MiB)


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")

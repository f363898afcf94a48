"""The resident size of this process."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from paceline.settings import KiB


class Resident(NamedTuple):
    peak_bytes: int
    # Pages mapped from files, which are mostly the code of libraries, and all the other pages.
    file_bytes: int
    heap_bytes: int


def read_resident() -> Resident:
    """Where the system keeps no peak (Linux does), the present size stands in for it."""
    try:
        lines = Path("/proc/self/status").read_bytes().splitlines()
    except OSError:
        lines = []
    wanted = (line.split() for line in lines if line.startswith((b"VmHWM:", b"VmRSS:", b"RssFile:")))
    sizes = {words[0]: int(words[1]) * KiB for words in wanted}
    now_bytes = sizes.get(b"VmRSS:") or psutil.Process().memory_info().rss
    file_bytes = sizes.get(b"RssFile:", 0)
    return Resident(max(sizes.get(b"VmHWM:", 0), now_bytes), file_bytes, now_bytes - file_bytes)


def reset_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")

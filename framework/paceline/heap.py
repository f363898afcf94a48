"""Pauses the garbage collector, and finds the script's objects through it.

Each search takes some tens of milliseconds. None holds `gc.get_objects()` while Python code runs, since
another thread could then not finish a tuple that it was building.
"""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any


def live_objects(*classes: type) -> list[Any]:
    """Return all instances of exactly those classes, which must be defined in Python."""
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def live_types() -> set[type]:
    return set(map(type, itertools.chain.from_iterable(map(gc.get_objects, [None]))))


@contextlib.contextmanager
def collections_paused() -> Iterator[None]:
    """Pause the garbage collector. Many small objects that soon go would make it walk the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Finding the script's objects that nothing of Paceline's refers to, through the garbage collector.

Each search takes some tens of milliseconds. None holds `gc.get_objects()` while Python code runs, since
another thread could then not finish a tuple that it was building.
"""

import gc
import itertools
from typing import Any


def live_objects(*classes: type) -> list[Any]:
    """Return all instances of exactly those classes, which must be defined in Python."""
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def live_types() -> set[type]:
    return set(map(type, itertools.chain.from_iterable(map(gc.get_objects, [None]))))

"""Refuses a config whose size, nesting or aliases would hang Hydra or exhaust Python's stack."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import yaml

from paceline.errors import ConfigError
from paceline.settings import MiB

MAX_FILE_BYTES = MiB
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_ALIASED_VALUES = 10_000
MAX_DEFAULTS = 300
SIZE_ADVICE = "Keep bulk data in a file of its own, and give its path in the config."
# Long text counts as several values, since each alias of it is saved in full.
_CHARACTERS_PER_VALUE = 100


@dataclass
class _Extent:
    """The size of a YAML node once its aliases are expanded."""

    anchor: str | None
    values: int = 1
    depth: int = 0


def count_values(events: Iterable[yaml.Event], name: str) -> int:
    """Count a YAML file's keys and values, and raise at the first event that passes a limit.

    Events come with no recursion and with aliases unexpanded, so any file is safe to read this way.
    """
    unclosed = [_Extent(None)]
    anchored: dict[str | None, _Extent] = {}
    total = aliased = 0
    for event in events:
        place = f"{name}, at line {event.start_mark.line + 1 if event.start_mark else 1},"
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append(_Extent(event.anchor, depth=1))
            node, total = _Extent(None, values=0), total + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            node = unclosed.pop()
            anchored[node.anchor] = node
        elif isinstance(event, yaml.ScalarEvent):
            node = anchored[event.anchor] = _Extent(None, 1 + len(event.value) // _CHARACTERS_PER_VALUE)
            total += node.values
            if "${" in event.value and bracket_depth(event.value) > MAX_DEPTH:
                raise too_deep(place)
        elif isinstance(event, yaml.AliasEvent):
            if any(each.anchor == event.anchor for each in unclosed):
                raise ConfigError(f"{place} has the alias *{event.anchor} inside its own anchor. Remove it.")
            node = anchored.get(event.anchor, _Extent(None))
            total, aliased = total + node.values, aliased + node.values
        else:
            continue
        unclosed[-1].values += node.values
        unclosed[-1].depth = max(unclosed[-1].depth, node.depth + 1)
        if len(unclosed) - 1 + node.depth > MAX_DEPTH:
            raise too_deep(place)
        if aliased > MAX_ALIASED_VALUES:
            raise ConfigError(
                f"{place} passes the limit of {MAX_ALIASED_VALUES:,} values that aliases may repeat. "
                "Use fewer aliases of aliases, or refer to a key with ${KEY}."
            )
        if total > MAX_VALUES:
            raise too_many_values(place)
    return total


def bracket_depth(text: str) -> int:
    steps = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[()\[\]{}]", text))
    return max(itertools.accumulate(steps, lambda depth, step: max(depth + step, 0), initial=0))


def too_deep(place: str) -> ConfigError:
    return ConfigError(f"{place} is nested more than {MAX_DEPTH} levels deep, the limit. Flatten it.")


def too_many_values(place: str) -> ConfigError:
    return ConfigError(f"{place} passes the limit of {MAX_VALUES:,} keys and values. {SIZE_ADVICE}")

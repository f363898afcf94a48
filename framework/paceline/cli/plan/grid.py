"""Parses overrides in Hydra's sweep syntax into a grid, and groups its points by the trial they need."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from paceline.autotune.calibration import LARGEST_BATCH
from paceline.config import Config
from paceline.errors import ConfigError
from paceline.hydra.overrides import quote_override
from paceline.settings import AUTO, check_integer, find_choice
from paceline.sync.rules import Average, Diloco, SyncRule, rules_by_name

BATCH, RULE, PERIOD = "data.batch_size", "sync", "sync.every"
# It is a list, and changes no prediction.
_LOCAL_BUFFERS = "sync.local_buffers"
MAX_TRIALS, MAX_POINTS = 32, 1000

# One value for each key, as it is written on a command line.
GridPoint = dict[str, str]


class GridAxis(NamedTuple):
    """A config key and the values that the grid gives it."""

    key: str
    # Hydra's +, ++ or ~, which a command line must keep.
    prefix: str
    values: list[str]


class Variant(NamedTuple):
    """The points that share one calibration, since they differ only in batch size and sync settings."""

    # The values that tell it from the other variants.
    label: GridPoint
    overrides: list[str]
    points: list[GridPoint]


@dataclass(frozen=True)
class Grid:
    """Every combination of the overrides' values."""

    axes: dict[str, GridAxis]

    @classmethod
    def parse(cls, overrides: Sequence[str]) -> Self:
        """Build the grid, and refuse all that can be refused before a trial has run."""
        grid = cls({axis.key: axis for axis in map(_axis, overrides)})
        if (count := math.prod(len(axis.values) for axis in grid.axes.values())) > MAX_POINTS:
            raise ConfigError(f"The grid has {count:,} points, above {MAX_POINTS:,}. Give fewer values.")
        if len(variants := grid.variants()) > MAX_TRIALS:
            raise ConfigError(
                f"The grid needs {len(variants)} calibrations, above {MAX_TRIALS}. "
                f"Give fewer values for keys other than {BATCH} and sync.*."
            )
        grid.batch_sizes()
        for point in (point for variant in variants for point in variant.points):
            # With no rule given, only the script's config can say which keys there are, or the period.
            rule_of(point if RULE in point else _common(point), {PERIOD: AUTO})
        return grid

    @property
    def has_sweep(self) -> bool:
        return any(len(axis.values) > 1 for axis in self.axes.values())

    def batch_sizes(self) -> list[int]:
        values = self.axes[BATCH].values if BATCH in self.axes else []
        return sorted({check_integer(BATCH, value, 1, LARGEST_BATCH) for value in values if value != AUTO})

    def variants(self) -> list[Variant]:
        found: dict[tuple[str, ...], Variant] = {}
        for point in combinations({key: axis.values for key, axis in self.axes.items()}):
            tried = {key: value for key, value in point.items() if _needs_trial(key, value)}
            label = {key: value for key, value in tried.items() if len(self.axes[key].values) > 1}
            overrides = self.words(tried)
            variant = found.setdefault(tuple(overrides), Variant(label, overrides, []))
            variant.points.append(point)
        return list(found.values())

    def words(self, point: GridPoint) -> list[str]:
        """Write a point as command-line overrides."""
        prefixes = {key: axis.prefix for key, axis in self.axes.items()}
        return [
            prefixes.get(key, "") + key + ("" if prefixes.get(key) == "~" and not value else f"={value}")
            for key, value in point.items()
        ]


def combinations(values: Mapping[str, Sequence[str]]) -> Iterator[GridPoint]:
    return (dict(zip(values, picked, strict=True)) for picked in itertools.product(*values.values()))


def rule_name(point: GridPoint, settings: Mapping[str, str]) -> str:
    return point.get(RULE) or settings.get("sync.name", Average.name)


def rule_of(point: GridPoint, settings: Mapping[str, str]) -> SyncRule:
    """Build the sync rule of a point, over the script's own `settings`.

    DiLoCo, the most costly built-in rule, stands in for one that only the user's script defines.
    """
    name = rule_name(point, settings)
    if name not in rules_by_name():
        return _rule_named(Diloco.name, _common({**settings, **point}))
    if name == settings.get("sync.name"):
        return _rule_named(name, {**settings, **point})
    # What the script's config sets carries over to another rule, if that can take it.
    own = rules_by_name().get(settings.get("sync.name", ""), SyncRule)
    changed = {k: v for k, v in _common(settings).items() if v != str(getattr(own, k.removeprefix("sync.")))}
    try:
        return _rule_named(name, changed | point)
    except ConfigError:
        return _rule_named(name, point)


def _rule_named(name: str, keys: Mapping[str, str]) -> SyncRule:
    values = {
        key.removeprefix("sync."): _typed(text)
        for key, text in keys.items()
        if key.startswith("sync.") and key != _LOCAL_BUFFERS
    }
    return Config(sync=values | {"name": name}).sync  # type: ignore[arg-type]


def _common(keys: Mapping[str, str]) -> GridPoint:
    """Keep only the keys that every rule has."""
    common = {f"sync.{each.name}" for each in fields(SyncRule)} - {_LOCAL_BUFFERS}
    return {key: text for key, text in keys.items() if key in common}


def _typed(text: str) -> object:
    try:
        return None if text == "None" else yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _needs_trial(key: str, value: str) -> bool:
    if key == RULE:
        # Only the script can tell a rule of its own from a typo.
        return value not in rules_by_name()
    return key == "sync.island_size" or (key != BATCH and not key.startswith("sync."))


def _axis(text: str) -> GridAxis:
    try:
        override = OverridesParser.create().parse_override(line := quote_override(text))
        if not override.is_sweep_override():
            values = [line.partition("=")[2]]
        else:
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_POINTS + 1))
    except (HydraException, ValueError):
        values = []
    if not values:
        raise ConfigError(
            f"{text} is not an override. Write KEY=VALUE, or KEY=A,B or KEY=range(1,5) for an axis."
        )
    written = override.get_key_element()
    key = written.lstrip("+~")
    names = rules_by_name() if key == RULE else [AUTO] if key in (BATCH, PERIOD) else []
    values = [find_choice(value, names) or value for value in values]
    return GridAxis(key, written.removesuffix(key), list(dict.fromkeys(values)))

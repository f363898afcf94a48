"""Overrides in Hydra's sweep syntax, parted into those that need a trial and those that do not."""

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
from paceline.hydra.arguments import readable
from paceline.settings import AUTO, check_integer, find_choice
from paceline.sync.rules import Average, Diloco, SyncRule, rules_by_name

BATCH, RULE, PERIOD = "data.batch_size", "sync", "sync.every"
MOST_TRIALS, MOST_CHOICES = 32, 1000

# Each key's value, as it is written on a command line.
Choice = dict[str, str]


class Axis(NamedTuple):
    key: str
    # Hydra's +, ++ or ~, which a command line must keep.
    prefix: str
    values: list[str]


class Variant(NamedTuple):
    """What one calibration is made for."""

    # The values that tell it from the other variants.
    label: Choice
    overrides: list[str]
    choices: list[Choice]


@dataclass(frozen=True)
class Grid:
    axes: dict[str, Axis]

    @classmethod
    def parse(cls, overrides: Sequence[str]) -> Self:
        """Refuses all that can be refused before a trial has run."""
        grid = cls({axis.key: axis for axis in map(_axis, overrides)})
        if (count := math.prod(len(axis.values) for axis in grid.axes.values())) > MOST_CHOICES:
            raise ConfigError(f"The grid has {count:,} points, above {MOST_CHOICES:,}. Give fewer values.")
        if len(variants := grid.variants()) > MOST_TRIALS:
            raise ConfigError(
                f"The grid needs {len(variants)} calibrations, above {MOST_TRIALS}. "
                f"Give fewer values for keys other than {BATCH} and sync.*."
            )
        grid.batch_sizes()
        for choice in (choice for variant in variants for choice in variant.choices):
            # With no rule given, only the script's config can say which keys there are, or the period.
            rule_of(choice if RULE in choice else _common(choice), {PERIOD: AUTO})
        return grid

    @property
    def has_sweep(self) -> bool:
        return any(len(axis.values) > 1 for axis in self.axes.values())

    def batch_sizes(self) -> list[int]:
        values = self.axes[BATCH].values if BATCH in self.axes else []
        return sorted({check_integer(BATCH, value, 1, LARGEST_BATCH) for value in values if value != AUTO})

    def variants(self) -> list[Variant]:
        found: dict[tuple[str, ...], Variant] = {}
        for choice in combinations({key: axis.values for key, axis in self.axes.items()}):
            tried = {key: value for key, value in choice.items() if _needs_trial(key, value)}
            label = {key: value for key, value in tried.items() if len(self.axes[key].values) > 1}
            overrides = self.words(tried)
            variant = found.setdefault(tuple(overrides), Variant(label, overrides, []))
            variant.choices.append(choice)
        return list(found.values())

    def words(self, choice: Choice) -> list[str]:
        prefixes = {key: axis.prefix for key, axis in self.axes.items()}
        return [
            prefixes.get(key, "") + key + ("" if prefixes.get(key) == "~" and not value else f"={value}")
            for key, value in choice.items()
        ]


def combinations(values: Mapping[str, Sequence[str]]) -> Iterator[Choice]:
    return (dict(zip(values, picked, strict=True)) for picked in itertools.product(*values.values()))


def rule_name(choice: Choice, settings: Mapping[str, str]) -> str:
    return choice.get(RULE) or settings.get("sync.name", Average.name)


def rule_of(choice: Choice, settings: Mapping[str, str]) -> SyncRule:
    """DiLoCo, the dearest built-in rule, stands in for one that only the user's script defines."""
    name = rule_name(choice, settings)
    if name not in rules_by_name():
        return _rule_named(Diloco.name, _common({**settings, **choice}))
    if name == settings.get("sync.name"):
        return _rule_named(name, {**settings, **choice})
    # What the script's config sets carries over to another rule, if that can take it.
    own = rules_by_name().get(settings.get("sync.name", ""), SyncRule)
    changed = {k: v for k, v in _common(settings).items() if v != str(getattr(own, k.removeprefix("sync.")))}
    try:
        return _rule_named(name, changed | choice)
    except ConfigError:
        return _rule_named(name, choice)


def _rule_named(name: str, keys: Mapping[str, str]) -> SyncRule:
    values = {
        key.removeprefix("sync."): _typed(text) for key, text in keys.items() if key.startswith("sync.")
    }
    return Config(sync=values | {"name": name}).sync  # type: ignore[arg-type]


def _common(keys: Mapping[str, str]) -> Choice:
    """The keys that every rule has."""
    return {key: keys[key] for each in fields(SyncRule) if (key := f"sync.{each.name}") in keys}


def _typed(text: str) -> object:
    try:
        return None if text == "None" else yaml.safe_load(text)
    except yaml.YAMLError:
        return text


def _needs_trial(key: str, value: str) -> bool:
    if key == RULE:
        # Only the script can tell a rule of its own from a slip of the pen.
        return value not in rules_by_name()
    return key != BATCH and not key.startswith("sync.")


def _axis(text: str) -> Axis:
    try:
        override = OverridesParser.create().parse_override(line := readable(text))
        if not override.is_sweep_override():
            values = [line.partition("=")[2]]
        else:
            values = list(itertools.islice(override.sweep_string_iterator(), MOST_CHOICES + 1))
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
    return Axis(key, written.removesuffix(key), list(dict.fromkeys(values)))

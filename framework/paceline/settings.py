"""Parses and checks the values of config keys, for each part's config dataclass.

Each `check_` function returns the clean value, or raises a ConfigError that gives the key and the fix.
"""

import contextlib
import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import ConfigError

AUTO, NODE = "auto", "node"
KiB, MiB, GiB, TiB = 2**10, 2**20, 2**30, 2**40
COMMA_ADVICE = "Write a number with a point and no comma, as in 0.9 or 1000."

# A bare letter is binary, as in Docker and SLURM.
_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}
_SIZE = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z%]*)")
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a fraction of a device."""

    amount: float
    is_fraction: bool

    def bytes_of(self, device_bytes: int) -> int:
        return int(self.amount * device_bytes if self.is_fraction else self.amount)


def parse_size(key: str, value: object) -> Size:
    """Read `0.9`, `90%`, `20GiB` or `512 MB`, in any letter case."""
    forms = "Give a fraction of the device, such as 0.9 or 90%, or a size with a unit, such as 8GiB."
    match = _SIZE.fullmatch(str(value).strip().lower())
    if match is None or match[2] not in ("", "%", *_UNITS):
        raise ConfigError(f"{key}={value} is not a size. {_comma(value)}{forms}")
    amount, unit = float(match[1]), match[2]
    if not 0 < amount < math.inf:
        raise ConfigError(f"{key}={value} is not above zero and finite. {forms}")
    if unit in _UNITS:
        return Size(amount * _UNITS[unit], is_fraction=False)
    fraction = amount / 100 if unit else amount
    if fraction > 1:
        reason = "" if unit else ", since a number with no unit is a fraction of it"
        raise ConfigError(f"{key}={value} is more than the whole device{reason}. {forms}")
    return Size(fraction, is_fraction=True)


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if abs(count) >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def check_integer(key: str, value: object, least: int, most: float = math.inf) -> int:
    value = _as_number(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ConfigError(f"{key}={value} is not allowed. {_comma(value)}Give a whole number {bounds}.")
    return value


def check_integer_or_auto(key: str, value: object) -> int | str:
    if str(value).strip().lower() == AUTO:
        return AUTO
    try:
        return check_integer(key, value, least=1)
    except ConfigError as error:
        raise ConfigError(f"{str(error).removesuffix('.')}, or auto.") from None


def check_number(
    key: str, value: object, *, above: float = -math.inf, least: float = -math.inf, below: float = math.inf
) -> float:
    value = _as_number(value)
    if (
        not isinstance(value, bool)
        and isinstance(value, int | float)
        and least <= value < below
        and value > above
    ):
        return float(value)
    bounds = {"above": above, "of at least": least, "below": below}
    wanted = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound))
    raise ConfigError(f"{key}={value} is not allowed. {_comma(value)}Give a number {wanted}.")


def _as_number(value: object) -> object:
    """Convert a number in quotes, as an environment variable gives it, or one of NumPy's."""
    is_numeric = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
    for kind in (int, float) if is_numeric else ():
        with contextlib.suppress(ValueError):
            return kind(str(value))
    return value


def _comma(value: object) -> str:
    return f"Its comma is ambiguous. {COMMA_ADVICE} " if re.search(r"\d,\d", str(value)) else ""


def check_flag(key: str, value: object) -> bool:
    """Read a boolean. YAML reads `yes` and `off` as booleans, so the command line does too."""
    flag = _FLAGS.get(str(value).strip().lower())
    if flag is None:
        raise ConfigError(f"{key}={value} is not allowed. Give true or false.")
    return flag


def check_choice(
    key: str, value: object, choices: tuple[str, ...], aliases: Mapping[str, str] | None = None
) -> str:
    spellings = {choice: choice for choice in choices} | dict(aliases or {})
    # A dtype stands for its name.
    word = str(value).removeprefix("torch.")
    if (found := find_choice(word, spellings)) is None:
        hint = f"Did you mean {spellings[near]}? " if (near := nearest(word, spellings)) else ""
        raise ConfigError(f"{key}={value} is not allowed. {hint}Choose one of: {', '.join(choices)}.")
    return spellings[found]


def find_choice(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` spells, whatever its letter case and whatever joins its parts."""
    alike = [choice for choice in choices if _folded(choice) == _folded(word)]
    return word if word in alike else next(iter(alike), None)


def nearest(name: str, known: Iterable[str], min_similarity: float = 0.7) -> str | None:
    """Return the known name that is most similar to `name`, or None if none is similar enough."""
    names = {_folded(each): each for each in known}
    found = difflib.get_close_matches(_folded(name), names, n=1, cutoff=min_similarity)
    return names[found[0]] if found else None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or lists them all."""
    names = sorted(known)
    near = nearest(name, names)
    return f"Did you mean {near}?" if near else f"Choose from: {', '.join(names)}."


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this takes `~draft` for a name if that is no user's."""
    return Path(os.path.expanduser(path))


def flatten(mapping: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested mapping's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in mapping.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat

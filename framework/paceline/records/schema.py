"""Turns parsed JSON back into typed records, and refuses what does not fit their annotations."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from paceline.records.folder import damaged, read_json

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class _SchemaError(ValueError):
    """A value has the wrong type. `key` is the innermost key above it."""

    key: str | None = None

    def __str__(self) -> str:
        return f'"{self.key}" {self.args[0]}' if self.key else f"the content {self.args[0]}"


def read_record(kind: type[T], path: Path) -> T:
    """Read a JSON file as a `kind`. A file that does not fit raises a PacelineError that names it."""
    data = read_json(path)
    try:
        return restore(kind, data)
    except ValueError as error:
        raise damaged(path, error) from error


def restore(kind: type[T], data: object) -> T:
    """Build a `kind` from parsed JSON, or raise ValueError.

    Unknown keys are ignored, and missing ones take their defaults.
    """
    restored: T = _reader(kind)(data)  # type: ignore[arg-type]
    return restored


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Return the function that reads a `kind`. Cached, since a large run's files hold a million values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is list:
        return _list_reader(arguments[0])
    if origin is dict:
        read = _reader(arguments[1])
        return lambda value: {
            key: _read_key(key, read, item) for key, item in _expect_type(dict, value).items()
        }
    if row := _row_shape(kind):
        return _row_reader(*row)
    if dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    return {int: _read_integer, float: _read_float}.get(kind) or functools.partial(_expect_type, kind)


def _row_shape(kind: Any) -> tuple[tuple[Any, ...], _Reader] | None:
    """Return the column types and the constructor of a tuple or named tuple, or None for other types."""
    if typing.get_origin(kind) is tuple:
        return typing.get_args(kind), tuple
    if hasattr(kind, "_make"):
        return tuple(typing.get_type_hints(kind).values()), functools.partial(tuple.__new__, kind)
    return None


def _list_reader(kind: Any) -> _Reader:
    read_item, row = _reader(kind), _row_shape(kind)

    def read(value: Any) -> Any:
        items = _expect_type(list, value)
        return list(map(row[1] if row and _is_valid_table(items, row[0]) else read_item, items))

    return read


def _is_valid_table(rows: list[Any], kinds: tuple[Any, ...]) -> bool:
    """Check rows by column, which is several times faster than reading each value, but names no key."""
    if set(map(type, rows)) != {list} or set(map(len, rows)) != {len(kinds)}:
        return False
    for kind, column in zip(kinds, zip(*rows, strict=True), strict=True):
        found = set(map(type, column))
        if not found.issubset(typing.get_args(kind) or (kind,)):
            return False
        if int in found and max(map(abs, filter(None, column)), default=0) >= 2**63:
            return False
        if float in found and not all(map(math.isfinite, filter(None, column))):
            return False
    return True


def _row_reader(kinds: tuple[Any, ...], make: _Reader) -> _Reader:
    readers = [_reader(kind) for kind in kinds]

    def read(value: Any) -> Any:
        if len(_expect_type(list, value)) < len(readers):
            raise _SchemaError(f"has a row of fewer than {len(readers)} values")
        return make([reader(item) for reader, item in zip(readers, value, strict=False)])

    return read


def _record_reader(kind: Any) -> _Reader:
    readers = {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}
    optional = {
        each.name
        for each in dataclasses.fields(kind)
        if each.default is not dataclasses.MISSING or each.default_factory is not dataclasses.MISSING
    }

    def read(value: Any) -> Any:
        names = [name for name in readers if name in _expect_type(dict, value) or name not in optional]
        # What is there is read first, so that a wrong value is named before a missing one.
        names.sort(key=lambda name: name not in value)
        return kind(**{name: _read_key(name, readers[name], value.get(name)) for name in names})

    return read


def _read_key(key: str, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except _SchemaError as error:
        error.key = error.key or key
        raise


def _expect_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise _SchemaError(f"is missing or is not of type {kind.__name__}")
    return value


def _read_integer(value: Any) -> int:
    if type(value) is int and -(2**63) < value < 2**63:
        return value
    raise _SchemaError("is missing or is not a whole number of 64 bits")


def _read_float(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    return float(_read_integer(value))

"""Turning parsed JSON back into typed records, and refusing what does not fit."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from paceline.records.files import damaged, read_json

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class _Misfit(ValueError):
    key: str | None = None

    def __str__(self) -> str:
        return f'"{self.key}" {self.args[0]}' if self.key else f"the content {self.args[0]}"


def read_record(kind: type[T], path: Path) -> T:
    data = read_json(path)
    try:
        return restore(kind, data)
    except ValueError as error:
        raise damaged(path, error) from error


def restore(kind: type[T], data: object) -> T:
    """Unknown keys are ignored, and missing ones take their defaults. A misfit raises ValueError."""
    restored: T = _reader(kind)(data)  # type: ignore[arg-type]
    return restored


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Readers are made once for each type, since a large run's files hold a million values."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is list:
        read = _reader(arguments[0])
        return lambda value: list(map(read, _of(list, value)))
    if origin is dict:
        read = _reader(arguments[1])
        return lambda value: {key: _keyed(key, read, item) for key, item in _of(dict, value).items()}
    if origin is tuple:
        return _row_reader(arguments, tuple)
    if dataclasses.is_dataclass(kind):
        return _record_reader(kind)
    if issubclass(kind, tuple):
        return _row_reader(tuple(typing.get_type_hints(kind).values()), kind._make)
    return {int: _integer, float: _number}.get(kind) or functools.partial(_of, kind)


def _row_reader(kinds: tuple[Any, ...], make: _Reader) -> _Reader:
    readers = [_reader(kind) for kind in kinds]

    def read(value: Any) -> Any:
        if len(_of(list, value)) < len(readers):
            raise _Misfit(f"has a row of fewer than {len(readers)} values")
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
        names = [name for name in readers if name in _of(dict, value) or name not in optional]
        # What is there is read first, so that a wrong value is named before a missing one.
        names.sort(key=lambda name: name not in value)
        return kind(**{name: _keyed(name, readers[name], value.get(name)) for name in names})

    return read


def _keyed(key: str, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except _Misfit as misfit:
        misfit.key = misfit.key or key
        raise


def _of(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise _Misfit(f"is missing or is not of type {kind.__name__}")
    return value


def _integer(value: Any) -> int:
    if type(value) is int and -(2**63) < value < 2**63:
        return value
    raise _Misfit("is missing or is not a whole number of 64 bits")


def _number(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    return float(_integer(value))

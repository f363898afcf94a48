"""Parses the options that describe the machines that a plan is for."""

import math
import re
from dataclasses import dataclass
from typing import Self

from paceline.errors import ConfigError
from paceline.settings import check_integer, parse_size

MAX_RANKS = 1024
DEFAULT_WORLD_SIZES = (1, 2, 8, 64, MAX_RANKS)

_RATE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)(bit(?:/s)?|b/s|bps)", re.IGNORECASE)


@dataclass(frozen=True)
class Hardware:
    """The machines to plan for. A field that is None is taken from the machine that was measured."""

    world_sizes: tuple[int, ...] | None = None
    device_bytes: int | None = None
    link_bytes_per_s: float | None = None

    @classmethod
    def parse(cls, world_size: str | None, device_memory: str | None, link: str | None) -> Self:
        return cls(
            None if world_size is None else _world_sizes(world_size),
            None if device_memory is None else _device_bytes(device_memory),
            None if link is None else _bytes_per_s(link),
        )


def format_rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    return f"{bits / 1e9:g} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:g} Mbit/s"


def _world_sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({check_integer("--world-size", word, 1, MAX_RANKS) for word in text.split(",")}))


def _device_bytes(text: str) -> int:
    try:
        size = parse_size("--device-memory", text)
    except ConfigError:
        size = None
    if size is None or size.is_fraction or size.amount < 1:
        raise ConfigError(f"--device-memory={text} is not a size. Give one with a unit, such as 24GiB.")
    return int(size.amount)


def _bytes_per_s(text: str) -> float:
    match = _RATE.fullmatch(text.strip())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ConfigError(f"--link={text} is not a speed. Give one such as 1Gbit, 10Gbit/s or 100MB/s.")
    amount, prefix, binary, unit = match.groups()
    scale = math.pow(1024 if binary else 1000, " kmgt".index(prefix.lower() or " "))
    return float(amount) * scale / (1 if unit in ("B/s", "Bps") else 8)

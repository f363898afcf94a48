"""The checks that need no device, and the arithmetic of the items."""

import pytest

from paceline.errors import ConfigError
from paceline.memory.config import MemoryConfig
from paceline.memory.meter import Usage

TENSORS = {"parameters": 10, "gradients": 10, "optimizer": 20, "sync": 5}


def test_values_stay_as_written():
    config = MemoryConfig(limit="90%", preallocate="512 mb", cache_fraction="50%")
    assert (config.limit, config.preallocate, config.cache_fraction) == ("90%", "512 mb", "50%")
    assert (config.limit_bytes(1000), config.preallocate_bytes(1000)) == (900, 512_000_000)
    assert config.cache_share() == 0.5


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"preallocate": 1.5}, "memory.preallocate=1.5 is more than the whole device"),
        ({"limit": "lots"}, "memory.limit=lots is not a size"),
        ({"limit": 0}, "memory.limit=0 is not above zero"),
        ({"limit": 0.5, "preallocate": "60%"}, "memory.preallocate=60% is above memory.limit=0.5"),
        ({"limit": "1GiB", "preallocate": "2GB"}, "memory.preallocate=2GB is above memory.limit=1GiB"),
        ({"cache_fraction": "1GiB"}, "memory.cache_fraction=1GiB is not allowed"),
        ({"cache_fraction": 1.5}, "memory.cache_fraction=1.5 is not allowed"),
        ({"baseline": "maybe"}, "memory.baseline=maybe is not allowed"),
    ],
)
def test_bad_settings_name_the_key_and_the_value(settings, start):
    with pytest.raises(ConfigError, match=f"^{start}"):
        MemoryConfig(**settings)


def test_other_is_the_remainder():
    items = Usage(100, 150, 500, "nvml", 300, 40).itemise(TENSORS)
    assert items == TENSORS | {
        "activations": 55,
        "cache": 50,
        "context": 300,
        "communicator": 40,
        "other": 10,
    }


@pytest.mark.parametrize("process_bytes", [0, 30, 99, 400])
def test_items_sum_to_the_process_even_where_the_parts_exceed_it(process_bytes):
    items = Usage(100, None, process_bytes, "resident", 300, 40).itemise(TENSORS)
    assert sum(items.values()) == process_bytes
    assert min(items.values()) == 0
    assert items["parameters"] == min(10, process_bytes)


def test_items_that_depend_on_an_unknown_process_are_unknown():
    items = Usage(100, 150).itemise(TENSORS)
    assert [name for name, size in items.items() if size is None] == ["context", "communicator", "other"]

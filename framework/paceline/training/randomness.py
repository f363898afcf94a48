"""Python's, NumPy's and torch's generators."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def part_ways(seed: int, rank: int) -> None:
    """Give each rank its own stream. Rank 0 keeps the one it has, so one device equals a plain loop."""
    if rank:
        seed_all(derive_seed(seed, torch.initial_seed(), rank))


@contextlib.contextmanager
def generators_kept(device: torch.device, others: Sequence[torch.Generator]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    states = [generator.get_state() for generator in others]
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(others, states, strict=True):
            generator.set_state(state)

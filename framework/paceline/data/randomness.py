"""Seeds, saves and restores the random generators of Python, NumPy and torch."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def derive_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    """Return the state of all generators, as a checkpoint stores it."""
    version, words, spare = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "gpu": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def random_digest() -> int:
    """Return a number that changes when one of the host's generators draws."""
    numpy = pickle.dumps(np.random.get_state(legacy=False))
    return hash((random.getstate(), numpy, torch.get_rng_state().numpy().tobytes()))


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["gpu"] is not None:
        torch.cuda.set_rng_state(state["gpu"], device)


@contextlib.contextmanager
def generators_kept(device: torch.device, others: Sequence[torch.Generator]) -> Iterator[None]:
    state, other_states = random_state(device), [generator.get_state() for generator in others]
    try:
        yield
    finally:
        set_random_state(state, device)
        for generator, other_state in zip(others, other_states, strict=True):
            generator.set_state(other_state)

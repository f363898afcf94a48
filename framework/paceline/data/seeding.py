"""Seeds a run's generators at its start and in `run.attach`, and keeps the seeds that its script has set."""

import logging
import random
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from paceline.data.randomness import derive_seed, random_state, seed_all, set_random_state
from paceline.distributed.agreement import digest
from paceline.distributed.group import Group
from paceline.distributed.topology import DataShard

log = logging.getLogger(__name__)

_HOST = torch.device("cpu")
# Left alone, torch takes a seed of 64 random bits.
_LARGEST_CHOSEN_SEED = 2**48
_WORD = 2**32


class _Seeds(NamedTuple):
    """The seed that each generator shows, or None. Python's and NumPy's show theirs only until they draw."""

    torch: int | None
    numpy: int | None
    python: int | None

    @property
    def first(self) -> int | None:
        return next((seed for seed in self if seed is not None), None)


@dataclass
class _EarlierRun:
    """What an earlier run in this process found, and how it left the generators."""

    scripts: _Seeds
    start: dict[str, Any]
    left: _Seeds
    left_torch_state: torch.Tensor


class Seeder:
    """Chooses the run's seed: the `seed` key or, if that is at its default, the one that the script has set.

    It must be made before the run has drawn anything. Later runs in a process start as the first did,
    unless the script has seeded again.
    """

    _earlier: ClassVar[_EarlierRun | None] = None

    def __init__(self, configured: int) -> None:
        self.seed = configured
        self._keeps_scripts, self._uses_start = True, False
        self._scripts, self._start = _shown_seeds(), random_state(_HOST)
        self._is_new = self._scripts.first is not None
        if earlier := Seeder._earlier:
            is_torch_new = _is_torch_fresh() and not torch.equal(
                self._start["torch"], earlier.left_torch_state
            )
            new = [
                None if now == then else now for now, then in zip(self._scripts, earlier.left, strict=True)
            ]
            self._is_new = is_torch_new or any(seed is not None for seed in new)
            if new[0] is None and not is_torch_new and self._is_new:
                self._scripts = _Seeds(None, *new[1:])

    def agree(self, group: Group, saved_seed: int | None, is_resumed: bool) -> None:
        """Choose the seed. All ranks call it together. The first release saved none, and kept no script's."""
        self._keeps_scripts = not is_resumed or saved_seed is not None
        if not any(group.all_gather(self._is_new)) and (earlier := Seeder._earlier):
            self._scripts, self._start = earlier.scripts, earlier.start
        seeds = group.all_gather(self._scripts.first)
        first, findings = seeds[0], group.worker.findings
        if first is None or not self._keeps_scripts or set(seeds) == {self.seed}:
            self.seed = self.seed if saved_seed is None else saved_seed
            return
        if self.seed and self.seed != first:
            problem = f"seed={self.seed} replaces the seed {first} that the script set before the run."
            findings.warn("seed", f"{problem} Remove one of the two.", on_all_ranks=True)
        elif saved_seed not in (None, first):
            problem = f"The script has set the seed {first}, but the run that it resumes had {saved_seed}."
            fix = "That one is used again. Set the same seed in every attempt, so that data is split alike."
            findings.warn("seed", f"{problem} {fix}", on_all_ranks=True)
            self.seed = saved_seed or 0
        else:
            self.seed, self._uses_start = first, None not in seeds
            log.info("The run takes its seed, %d, from the script.", first)

    def seed_run(self) -> None:
        """Put back the generators that the script had seeded, and give the others the run's seed."""
        seed_all(self.seed)
        if self._uses_start:
            if self._scripts.torch is not None:
                torch.manual_seed(self._scripts.torch)  # For the GPUs.
            kept = {
                name: self._start[name] for name, seed in self._scripts._asdict().items() if seed is not None
            }
            set_random_state(random_state(_HOST) | kept, _HOST)

    def seed_shard(self, group: Group, shard: DataShard) -> None:
        """Make each shard of the data draw different numbers from now on. All ranks call it together.

        The first shard's generators stay, so that one device equals a plain loop. So does any that the
        script has seeded differently on each rank.
        """
        shown = _shown_seeds()
        own = torch.initial_seed(), digest(np.random.get_state()[1].tobytes()), digest(random.getstate())  # type: ignore[index, unused-ignore]
        has_torch, has_numpy, has_python = (
            self._keeps_scripts and len(set(each)) == shard.shards
            for each in zip(*group.all_gather(own), strict=True)
        )
        if shard.shard == 0:
            return
        seed = derive_seed(self.seed, torch.initial_seed(), shard.shard)
        if not has_torch:
            log.info("run.attach has seeded torch with %d, so that the ranks draw different numbers.", seed)
            torch.manual_seed(seed)
        if not (has_numpy and (has_torch or shown.numpy is not None)):
            np.random.seed(seed)
        if not (has_python and (has_torch or shown.python is not None)):
            random.seed(seed)

    @property
    def saved_seed(self) -> int | None:
        """The seed for a checkpoint's manifest."""
        return self.seed if self._keeps_scripts else None

    def close(self) -> None:
        Seeder._earlier = _EarlierRun(self._scripts, self._start, _shown_seeds(), torch.get_rng_state())


class NoOpSeeder(Seeder):
    """Leaves every generator as it is, since another library's trainer seeds them."""

    def agree(self, group: Group, saved_seed: int | None, is_resumed: bool) -> None: ...

    def seed_run(self) -> None: ...

    def seed_shard(self, group: Group, shard: DataShard) -> None: ...

    def close(self) -> None: ...


def _shown_seeds() -> _Seeds:
    seed = torch.initial_seed()
    return _Seeds(seed if seed < _LARGEST_CHOSEN_SEED else None, _numpy_seed(), _python_seed())


def _is_torch_fresh() -> bool:
    return torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state())


def _numpy_seed() -> int | None:
    """Return the seed of NumPy's Mersenne Twister, which is its first word until it draws."""
    state: Any = np.random.get_state(legacy=False)["state"]
    if "pos" not in state or state["pos"] != len(words := state["key"]):
        return None
    return int(words[0]) if np.array_equal(_twister_words(int(words[0])), words) else None


def _python_seed() -> int | None:
    """Return the 32-bit seed of Python's Mersenne Twister, by undoing its `init_by_array`."""
    words = (state := random.getstate())[1]

    def spread(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor % _WORD

    before, after = ((words[at] + at) % _WORD ^ spread(words[at - 1], 1566083941) for at in (9, 10))
    seed = (after - (int(_twister_words(19650218)[10]) ^ spread(before, 1664525))) % _WORD
    return seed if random.Random(seed).getstate()[1] == state[1] else None


def _twister_words(seed: int) -> Any:
    return np.random.RandomState(seed).get_state(legacy=False)["state"]["key"]

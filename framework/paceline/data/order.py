"""Draws the order of a DataLoader's sampler, alike on all ranks and again after a resume."""

import copy
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from paceline.data.comparison import AllGather
from paceline.state import State


@dataclass
class SamplerOrder:
    """All that is needed to draw the order of a SequentialSampler or a RandomSampler again.

    Any other sampler depends on weights, indices or code that a resumed script may not have as they were.
    """

    sampler: Any
    # The state of rank 0's generator before the draw.
    generator: bytes

    def draw(self) -> tuple[Any, torch.Tensor]:
        """Return the order, and the state in which the sampler would have left its generator."""
        sampler, outer = copy.copy(self.sampler), torch.Generator()
        outer.set_state(torch.frombuffer(bytearray(self.generator), dtype=torch.uint8))
        if type(sampler) is SequentialSampler:
            return range(len(sampler)), outer.get_state()
        generator, examples = outer, len(sampler.data_source)
        dtype = torch.int32 if examples < 2**31 else torch.int64
        if sampler.generator is None:
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=outer)
            generator = torch.Generator().manual_seed(int(seed))
        if sampler.replacement or len(sampler) != examples:
            sampler.generator = generator
            return np.fromiter(sampler, np.int32 if dtype is torch.int32 else np.int64), outer.get_state()
        # The sampler's own list would take ten times the memory. It ends by drawing once more.
        order = torch.randperm(examples, generator=generator, dtype=dtype, device="cpu").numpy()
        if generator is outer:
            torch.randperm(examples, generator=generator, dtype=dtype, device="cpu")
        return order, outer.get_state()

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self.generator, "settings": _settings_of(self.sampler)}

    @classmethod
    def from_state_dict(cls, sampler: Any, state: State) -> "SamplerOrder | None":
        """Return None if this is not the sampler that was saved."""
        return cls(sampler, state["generator"]) if _settings_of(sampler) == state["settings"] else None


def draw_order(sampler: Any, is_first_shard: bool, all_gather: AllGather) -> tuple[Any, SamplerOrder | None]:
    """Return the order that rank 0's sampler draws, and any recipe. All ranks call it together."""
    settings = _settings_of(sampler)
    generator = getattr(sampler, "generator", None) or torch.default_generator
    own = settings, settings and generator.get_state().numpy().tobytes()
    all_settings, (state, *_) = zip(*all_gather(own), strict=True)
    if settings is None or len(set(all_settings)) > 1:
        return all_gather(compacted(sampler) if is_first_shard else None)[0], None
    order, after = (recipe := SamplerOrder(sampler, state)).draw()
    if is_first_shard:
        generator.set_state(after)
    return order, recipe


def compacted(items: Iterable[Any]) -> Any:
    """Return indices as an array of the narrowest type that holds them, and anything else as a list."""
    items = items if isinstance(items, np.ndarray) else list(items)
    if not len(items) or not (isinstance(items, np.ndarray) or all(map(_is_index, set(map(type, items))))):
        return items
    if (array := np.asarray(items)).dtype.kind not in "iu":
        return list(items)
    return array.astype(np.int32, copy=False) if max(array.max(), -int(array.min())) < 2**31 else array


def _is_index(kind: type) -> bool:
    return kind is int or issubclass(kind, np.integer)


def _settings_of(sampler: Any) -> tuple[object, ...] | None:
    """Return all but the generator's state that decides the order, or None if there can be no recipe."""
    if type(sampler) not in (SequentialSampler, RandomSampler) or not isinstance(sampler.data_source, Sized):
        return None
    if (generator := getattr(sampler, "generator", None)) and generator.device.type != "cpu":
        return None
    return len(sampler), len(sampler.data_source), getattr(sampler, "replacement", None), generator is None

"""Cutting tensors into chunks, and dealing examples to ranks, on seeded random cases."""

import random

import pytest
import torch
from torch import nn

from paceline._torch import copy_each, scale_each, tables_of
from paceline.data.sampler import BatchList, count_rounds, even_out
from paceline.sync import layout
from paceline.tensors import in_memory_order


def _random_view(rng):
    shape = [rng.randint(1, 7) for _ in range(rng.randint(0, 4))]
    base = torch.zeros(shape, dtype=rng.choice([torch.float32, torch.float16, torch.int64]))
    view = base.permute(rng.sample(range(len(shape)), len(shape)))
    return base, view[tuple(slice(rng.randrange(size), None, rng.randint(1, 2)) for size in view.shape)]


@pytest.mark.parametrize("seed", range(20))
def test_chunks_cover_each_element_once_and_nothing_else(seed):
    rng = random.Random(seed)
    bases, views = zip(*(_random_view(rng) for _ in range(8)), strict=True)
    ranks, chunk_bytes = rng.randint(1, 4), rng.choice([32, 104, 4096])
    for chunk in layout.cut(map(in_memory_order, views), chunk_bytes, ranks, exact=False):
        assert chunk.slice_numel * ranks * chunk.summed_as.itemsize <= chunk_bytes
        staging = torch.empty(chunk.numel, dtype=chunk.dtype)
        chunk.pack(staging)
        for rank in range(ranks):
            staging[chunk.owned(rank)] += 1
        for rank, part in enumerate(chunk.slices):
            part.unpack(staging[chunk.owned(rank)])
    for base, view in zip(bases, views, strict=True):
        assert (view == 1).all()
        assert base.sum() == view.numel()


@pytest.mark.parametrize("seed", range(40))
def test_an_element_keeps_its_owner_and_its_place_whatever_the_chunks(seed):
    rng = random.Random(seed)
    sizes, ranks = [rng.randint(1, 60) for _ in range(rng.randint(1, 5))], rng.randint(1, 9)
    (group,) = layout.partition_by_dtype(
        torch.arange(1.0, 1 + sum(sizes)).split(sizes), ranks, False, rng.choice([1, 4, 16])
    )
    group.pack(padded := torch.zeros(ranks * group.slice_numel))
    assert sorted(padded[: sum(sizes)].tolist()) == list(range(1, 1 + sum(sizes)))
    for chunk in group.split(rng.randint(1, 20)):
        chunk.pack(staging := torch.zeros(ranks * chunk.slice_numel))
        assert torch.equal(staging.view(ranks, -1), chunk.columns_of(padded))


def test_torchs_list_operations_do_what_syncs_rely_on():
    tensors = [torch.zeros(2), torch.zeros(1)]
    copy_each(tensors, [torch.tensor([1.0, -3.0]), torch.tensor([torch.nan])])
    scale_each(tensors, 2.0)
    torch.testing.assert_close(
        layout.largest_magnitudes(tensors), torch.tensor([6, torch.nan]), equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("odd", [torch.nan, torch.inf, -torch.inf, -7.0, 7.0])
def test_the_largest_magnitude_is_found_wherever_it_lies(dtype, odd):
    tensors = [torch.ones(131, dtype=dtype) for _ in range(131)]
    for index, tensor in enumerate(tensors):
        tensor[index] = odd
    found = layout.largest_magnitudes([*tensors, torch.ones(3)]).float()
    torch.testing.assert_close(found, torch.tensor([abs(odd)] * 131 + [1]), equal_nan=True)


def test_a_modules_tables_are_live():
    module = nn.Module()
    children, parameters, buffers, caches = tables_of(module)
    module.child, module.weight = nn.ReLU(), nn.Parameter(torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert (list(children), list(parameters), list(buffers), caches) == (
        ["child"],
        ["weight"],
        ["cache"],
        {"cache"},
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_every_rank_gets_equally_many_batches(ranks, size):
    for examples in range(1, 90):
        batches = list(BatchList(range(examples), size, ranks, drop_last=False))
        assert len(batches) == ranks * count_rounds(examples, size, ranks, drop_last=False)
        assert all(1 <= len(batch) <= size for batch in batches)
        dealt = [index for batch in batches for index in batch]
        assert dealt[:examples] == list(range(examples))
        assert len(dealt) == max(examples, len(batches))
        dropped = list(BatchList(range(examples), size, ranks, drop_last=True))
        assert [len(batch) for batch in dropped] == [size] * (examples // (size * ranks) * ranks)


def test_the_last_batches_are_evened_out():
    assert [len(batch) for batch in BatchList(range(103), 16, 3, False)] == [16] * 6 + [3, 2, 2]
    assert [len(batch) for batch in BatchList(range(66), 32, 2, False)] == [17, 17, 16, 16]
    assert [len(batch) for batch in BatchList(range(97), 16, 3, False)] == [16] * 3 + [9] + [8] * 5


@pytest.mark.parametrize("seed", range(30))
def test_a_samplers_own_batches_are_split_before_any_is_repeated(seed):
    rng = random.Random(seed)
    numbers, ranks = iter(range(1000)), rng.randint(2, 8)
    batches = [[next(numbers) for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(1, 6))]
    examples = next(numbers)
    evened = even_out(batches, ranks, can_split=True)
    assert len(evened) == -(-len(batches) // ranks) * ranks
    dealt = [index for batch in evened for index in batch]
    assert dealt[:examples] == list(range(examples))
    assert len(dealt) == max(examples, len(evened))

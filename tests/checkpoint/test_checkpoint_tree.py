"""State of any shape comes back from its file as it was, and nothing else is ever built."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline.checkpoint.tensor_file import TensorFile, checksum_of, write_tensors
from paceline.checkpoint.torch_state import StateLoader
from paceline.checkpoint.tree import TreePacker, TreeReader

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]
LEAVES = [None, True, -(2**70), 0.1, float("-inf"), "é\n", b"\0\xff", 2j, Path("a/b"), torch.float16]
LEAVES += [torch.device("cuda", 1), torch.Size([2, 3]), np.float32(0.1), {1, "a"}, Counter(a=2)]


def stored(state, path, present=None):
    packer = TreePacker()
    checksum = write_tensors(path, packer.tensors, packer.pack(state), lambda: None)
    assert checksum == checksum_of(path, lambda: None)
    assert load_file(path).keys() == packer.tensors.keys()
    file = TensorFile(path, lambda: None)
    return StateLoader(torch.device("cpu"), "").loaded(TreeReader(file).state, present), packer.left_out


def draw(dice, depth):
    kind = dice.randrange(8 if depth else 3)
    if kind == 0:
        return dice.choice(LEAVES)
    if kind < 3:
        shape = [dice.choice([0, 1, 2, 3, 3, 5]) for _ in range(dice.randrange(4))]
        tensor = (4 * torch.randn(shape)).permute(dice.sample(range(len(shape)), len(shape)))
        if shape and dice.random() < 0.3:
            tensor = tensor[::2]
        return tensor.numpy() if kind == 2 else tensor.to(dice.choice(DTYPES))
    items = [draw(dice, depth - 1) for _ in range(dice.randrange(4))]
    keys = dice.sample(["tensor", "dict", "a/b", "a", 1, "1", (1, 2)], len(items))
    pairs = zip(keys, items, strict=True)
    return [list, tuple, lambda _: deque(items, 7), lambda _: dict(pairs), lambda _: OrderedDict(pairs)][
        kind - 3
    ](items)


def described(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict | list | tuple | deque):
        items = value.items() if isinstance(value, dict) else value
        return type(value), getattr(value, "maxlen", None), [described(item) for item in items]
    return type(value), value


def test_random_state_comes_back_as_it_was(tmp_path):
    for seed in range(300):
        torch.manual_seed(seed)
        state = {"state": draw(random.Random(seed), depth=3)}
        back, left_out = stored(state, tmp_path / "file")
        assert (described(back), left_out) == (described(state), {}), seed


def test_a_tensor_keeps_its_layout_and_a_sparse_one_its_entries(tmp_path):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4], check_invariants=True)
    back, _ = stored({"image": image, "sparse": sparse}, tmp_path / "file")
    assert back["image"].stride() == image.stride()
    assert back["sparse"]._values().tolist() == [2.0, 3.0]


class Pickled:
    def __reduce__(self):
        pytest.fail("It was pickled.")


def test_an_unknown_object_is_left_out_and_the_present_one_kept(tmp_path):
    own = Pickled()
    back, left_out = stored({"n": 1, "other": Pickled()}, tmp_path / "file", {"n": 0, "other": own})
    assert back == {"n": 1, "other": own}
    assert list(left_out) == ["other"]

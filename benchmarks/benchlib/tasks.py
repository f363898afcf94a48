"""What the suites on quality train: the example's byte model on text, and a small CNN on Fashion-MNIST."""

import gzip
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchlib.launching import FASHION_MNIST
from text_data import load_examples
from train_bytes import ByteTransformer

_LAYERS, _HEADS, _DRAWN = 2, 4, 40_960


class Task(NamedTuple):
    """A model's shape, and a step's examples over all ranks."""

    is_text: bool
    width: int
    batch: int
    length: int = 32

    def model(self) -> nn.Module:
        if self.is_text:
            return ByteTransformer(self.length, self.width, _LAYERS, _HEADS)
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * 7 * 7, self.width), nn.ReLU(), nn.Linear(self.width, 10)),
        )

    def examples(self, steps: int) -> tuple[TensorDataset, TensorDataset]:
        """Return one epoch for so many steps, in an order that torch's seed decides, and the held-out set."""
        count = steps * self.batch
        if self.is_text:
            train_set, held_out = load_examples(None, self.length, _DRAWN)
            tensors = train_set[:count], held_out.tensors
        else:
            images = _fashion_mnist("train")
            tensors = images[torch.randperm(len(images))[:count]], _fashion_mnist("t10k").tensors
        assert len(tensors[0][0]) == count, "There are too few examples for one epoch."
        return TensorDataset(*tensors[0]), TensorDataset(*tensors[1])


TASKS = {
    "text": Task(is_text=True, width=64, batch=16),
    "images": Task(is_text=False, width=64, batch=56),
    "wide": Task(is_text=True, width=384, batch=2),
}


def loss_of(model: nn.Module, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def _fashion_mnist(part: str) -> TensorDataset:
    def read(name: str, header_bytes: int) -> Tensor:
        content = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header_bytes)

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float()
    return TensorDataset(images.sub_(73).div_(90), read("labels-idx1", 8).long())

"""The models of the `predictor` and `finder` suites, each with a function that makes a batch of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Gpt(nn.Module):
    """A language model with the shape of GPT-2 small."""

    def __init__(self, length: int, layers: int = 12, width: int = 768, vocabulary: int = 50_257) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden)
        return F.linear(self.norm(hidden), self.tokens.weight)


class Block(nn.Module):
    """A transformer block with causal attention."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, hidden: Tensor) -> Tensor:
        heads = self.qkv(self.before(hidden)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.between(hidden))


class Lstm(nn.Module):
    """A two-layer LSTM over bytes."""

    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(text))[0])


def _mlp() -> nn.Module:
    hidden = [layer for _ in range(6) for layer in (nn.Linear(1024, 1024), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(1024, 10))


def _resnet50() -> nn.Module:
    from torchvision.models import resnet50

    return resnet50()


def _labelled(*shape: int):
    return lambda size: (torch.randn(size, *shape), torch.zeros(size, dtype=torch.long))


def _text(length: int):
    return lambda size: (
        torch.ones(size, length, dtype=torch.long),
        torch.ones(size, length, dtype=torch.long),
    )


WORKLOADS = {
    "MLP": (_mlp, _labelled(1024)),
    "ResNet-50": (_resnet50, _labelled(3, 224, 224)),
    "GPT-2": (lambda: Gpt(length=128), _text(128)),
    "GPT-2, 32 tokens": (lambda: Gpt(length=32), _text(32)),
    "LSTM": (Lstm, _text(64)),
}


def loss_of(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())

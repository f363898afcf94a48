"""The models of the speed and memory suites: one with few large tensors, and others with many small ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, LENGTH = 2, 32
SHAPES = {
    "large": {"vocabulary": 12_000, "width": 512, "layers": 6},  # 76 tensors, 95.7 MiB
    "small": {"vocabulary": 20_000, "width": 64, "layers": 50},  # 604 tensors, 14.4 MiB
}
# For rehearsals on the simulated device.
_TOY = {"vocabulary": 1000, "width": 64, "layers": 2}


class Transformer(nn.Module):
    """A language model with a tied embedding."""

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(2 * LENGTH, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, text: Tensor) -> Tensor:
        """Return the loss."""
        hidden = self.blocks(self.tokens(text) + self.positions[:LENGTH])
        logits = F.linear(self.norm(hidden), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), text.flatten())


class EqualTensors(nn.Module):
    """A model of equal tensors, with next to no computation."""

    def __init__(self, count: int, total_bytes: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.rand(total_bytes // count // 1024, 256) for _ in range(count))

    def forward(self, gradient: float) -> Tensor:
        """Return a loss that gives every weight that gradient."""
        return gradient * sum(weight.sum() for weight in self.weights)


class Tiny(nn.Module):
    """A model of 500 tensors with 32 or 1,024 values each, whose step is nearly all Python and dispatch."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(LENGTH, LENGTH) for _ in range(250))

    def forward(self, text: Tensor) -> Tensor:
        hidden = text / 1000
        for layer in self.layers:
            hidden = hidden.add(layer(hidden), alpha=0.01)
        return hidden.square().mean()


def build(name: str, device: torch.device | str = "cpu") -> nn.Module:
    torch.manual_seed(0)
    if name == "tiny":
        return Tiny().to(device)
    return Transformer(**(SHAPES | {"toy": _TOY})[name]).to(device)


def batches(count: int, device: torch.device | str = "cpu"):
    for _ in range(count):
        yield torch.randint(1000, (BATCH, LENGTH)).to(device)


def size_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())

"""Train a small byte-level transformer on text.

launch/one_node.sh examples/train_bytes.py data.path=book.txt sync.every=20
"""

import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import Tensor, nn

import paceline
from text_data import load_examples


class ByteTransformer(nn.Module):
    def __init__(self, length: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.mask: Tensor
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length), persistent=False)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.positions
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits


@paceline.main(config_path="../configs", config_name="bytes")
def train(run: paceline.Run, cfg: DictConfig) -> None:
    train_set, valid_set = load_examples(cfg.data.path, cfg.data.length, cfg.data.examples)
    model = ByteTransformer(cfg.data.length, **cfg.model).to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, fused=True)
    steps = max(cfg.epochs * run.steps_per_epoch(train_set), 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, max(1 - step / steps, 0))
    )
    run.attach(model, optimizer, scheduler=scheduler)

    def loss_fn(batch: list[Tensor]) -> Tensor:
        text, following = batch
        return F.cross_entropy(model(text).flatten(0, 1), following.flatten())

    def score(batch: list[Tensor]) -> dict[str, Tensor]:
        return {"valid_loss": loss_fn(batch)}

    for _ in run.epochs(cfg.epochs):
        for batch in run.batches(train_set):
            run.log(loss=run.step(loss_fn, batch))
        run.log(**run.evaluate(score, valid_set))


if __name__ == "__main__":
    train()

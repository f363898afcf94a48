"""Train an LSTM language model on text, with batches of 80 and a sync every 10 of them.

launch/one_node.sh examples/train_lstm.py --config-name lstm_diloco
"""

import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import Tensor, nn

import paceline
from text_data import load_examples


class ByteLstm(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, text: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.tokens(text))
        logits: Tensor = self.head(hidden)
        return logits


@paceline.main(config_path="../configs", config_name="lstm")
def train(run: paceline.Run, cfg: DictConfig) -> None:
    train_set, valid_set = load_examples(cfg.data.path, cfg.data.length, cfg.data.examples)
    model = ByteLstm(**cfg.model).to(run.device)
    run.attach(model, torch.optim.Adam(model.parameters(), lr=cfg.lr))

    def loss_fn(batch: list[Tensor]) -> Tensor:
        text, following = batch
        return F.cross_entropy(model(text).flatten(0, 1), following.flatten())

    for _ in run.epochs(cfg.epochs):
        for batch in run.batches(train_set):
            run.log(loss=run.step(loss_fn, batch))
        run.log(**run.evaluate(lambda batch: {"valid_loss": loss_fn(batch)}, valid_set))


if __name__ == "__main__":
    train()

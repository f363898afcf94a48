"""Tell three spirals apart. Put your own data, model and loss in their place.

python train.py lr=3e-3 sync.every=20
"""

import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

import paceline


def spirals(count: int) -> TensorDataset:
    labels, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = 2 * torch.pi * (radius + labels / 3) + 0.2 * torch.randn(count)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


@paceline.main(config_path=".", config_name="train")
def train(run: paceline.Run, cfg: DictConfig) -> float:
    # Until run.attach, every rank draws the same random numbers, so all make the same split.
    train_set, valid_set = random_split(spirals(cfg.data.examples), [0.9, 0.1])
    model = nn.Sequential(
        nn.Linear(2, cfg.width),
        nn.ReLU(),
        nn.Linear(cfg.width, cfg.width),
        nn.ReLU(),
        nn.Linear(cfg.width, 3),
    ).to(run.device)
    run.attach(model, torch.optim.AdamW(model.parameters(), lr=cfg.lr))

    def loss_fn(batch: list[Tensor]) -> Tensor:
        points, labels = batch
        return F.cross_entropy(model(points), labels)

    def score(batch: list[Tensor]) -> dict[str, Tensor]:
        points, labels = batch
        logits = model(points)
        return {
            "valid_loss": F.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(1) == labels).float().mean(),
        }

    for _ in run.epochs(cfg.epochs):
        for batch in run.batches(train_set):
            run.log(loss=run.step(loss_fn, batch))
        run.log(**run.evaluate(score, valid_set))
    # A sweep that optimises, such as Optuna's, minimises this.
    return run.evaluate(score, valid_set)["valid_loss"]


if __name__ == "__main__":
    train()

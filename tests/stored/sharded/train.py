"""The script that wrote the files beside it, on 2 CPU ranks. None of them may ever change."""

import torch

import paceline


def train(run_dir, shard, steps):
    config = paceline.Config(
        run_dir=run_dir, device="cpu", sync="gradient", memory={"shard": shard}, checkpoint={"every": 2}
    )
    with paceline.Run(config) as run:
        # The weight is large enough to be cut between the ranks.
        model = torch.nn.Linear(128, 128)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9))
        while run.steps < steps:
            run.step(lambda x: (model(x) - x).square().mean(), (torch.arange(128.0)[None] + run.steps).sin())
            run.end_step()
    return model.bias.detach(), model.weight.detach().sum(1)

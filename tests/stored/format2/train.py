"""The script that wrote the two folders beside it, on 2 CPU ranks. None of the three may ever change."""

import os
import random
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline


def train(run_dir, preempt_at=None):
    config = paceline.Config(
        run_dir=run_dir, device="cpu", sync=paceline.Gradient(), stop=paceline.StopConfig(metric="held_out")
    )
    with paceline.Run(config) as run:
        inputs, table = torch.arange(160.0).view(40, 4).sin(), torch.arange(66_000.0).remainder(7) / 70
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.0), nn.Linear(8, 4))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[1:].parameters(), lr=0.05, momentum=0.9)
        totals, rates = {"examples": 0}, [0.1, 0.2, 0.0]
        # The table is large enough for a file of frozen tensors.
        run.attach(model, optimizer, totals=totals, rates=rates, table=table)

        def loss_of(batch):
            return (model(batch) - batch - table[:4]).square().mean()

        for epoch in run.epochs(3):
            model[2].p = rates.pop()
            if epoch == 1:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            for index, batch in enumerate(run.batches(DataLoader(inputs, 4, shuffle=True))):
                run.log(loss=run.step(loss_of, batch + (random.random() + index) / 50))
                totals["examples"] += len(batch)
                if run.steps == preempt_at:
                    os.kill(os.getpid(), signal.SIGTERM)
            run.log(**run.evaluate(lambda batch: {"held_out": loss_of(batch)}, inputs))
    return totals

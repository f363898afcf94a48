"""The script that wrote the two folders beside it, on 2 CPU ranks. None of the three may ever change."""

import os
import random
import signal

import numpy as np
import torch
from torch import nn

import paceline


def train(run_dir, preempt_at=None):
    config = paceline.Config(
        run_dir=run_dir,
        device="cpu",
        sync=paceline.Diloco(every=4, warmup_steps=1, outer_lr=0.5),
        data=paceline.DataConfig(batch_size=4),
        stop=paceline.StopConfig(metric="held_out"),
    )
    with paceline.Run(config) as run:
        inputs = torch.arange(160.0).view(40, 4).sin()
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        schedule, totals = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.8), {"examples": 0}
        run.attach(model, optimizer, scheduler=schedule, totals=totals)

        def loss_of(batch):
            return (model(batch) - batch).square().mean()

        for _ in run.epochs(3):
            for batch in run.batches(inputs):
                noise = (random.random() + np.random.rand() + torch.rand(())) / 10
                run.log(loss=run.step(loss_of, batch + noise))
                totals["examples"] += len(batch)
                if run.steps == preempt_at:
                    os.kill(os.getpid(), signal.SIGTERM)
            run.log(**run.evaluate(lambda batch: {"held_out": loss_of(batch)}, inputs))
    return totals

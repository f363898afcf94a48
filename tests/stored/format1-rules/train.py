"""The script that wrote the folders beside it, on 2 CPU ranks. None of them may ever change.

Each case has a run that was preempted between two syncs, and the model that an undisturbed run ended with.
"""

import os
import signal

import torch
from torch import nn

import paceline

CASES = {
    "average": (paceline.Average(every=4), torch.float32),
    "gradient": (paceline.Gradient(every=4, transport="collective"), torch.float32),
    "easgd": (paceline.Easgd(every=4), torch.float32),
    "async_easgd": (paceline.AsyncEasgd(every=4), torch.float32),
    "in_flight": (paceline.Average(every=4, overlap_steps=2, compress="int8"), torch.float32),
    "bf16": (paceline.Diloco(every=4, outer_momentum=0.5), torch.bfloat16),
}


def train(case, run_dir, preempt_at=None):
    rule, dtype = CASES[case]
    config = paceline.Config(run_dir=run_dir, device="cpu", sync=rule, data=paceline.DataConfig(batch_size=4))
    with paceline.Run(config) as run:
        inputs = torch.arange(160.0).view(40, 4).sin().to(dtype)
        model = nn.Sequential(nn.Linear(4, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 4)).to(dtype)
        model[1].bias.requires_grad_(False)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
        for _ in run.epochs(3):
            for batch in run.batches(inputs):
                run.log(loss=run.step(lambda batch: (model(batch) - batch).square().mean(), batch))
                if run.steps == preempt_at:
                    os.kill(os.getpid(), signal.SIGTERM)

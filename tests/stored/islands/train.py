"""The script that wrote the files beside it, on 4 CPU ranks. None of them may ever change."""

import torch
from torch.distributed.fsdp import fully_shard

import paceline


def train(run_dir, steps):
    rule = paceline.SparseLink(island_size=2, block=6, every=2, balance=[2, 1, 2, 3])
    settings = {
        "data": {"batch_size": 2},
        "checkpoint": {"every": 100, "keep": 1},
        "stop": {"max_steps": steps},
    }
    with paceline.Run(paceline.Config(run_dir=run_dir, device="cpu", sync=rule, **settings)) as run:
        model = fully_shard(torch.nn.Linear(16, 16), mesh=run.island_mesh)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.3))
        for batch in run.batches(torch.arange(64 * 16.0).square().sin().view(64, 16)):
            run.step(lambda x: (model(x) - x).square().mean(), batch)
        return model.weight.full_tensor().detach()

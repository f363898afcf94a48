"""The script that wrote the folders beside it, on 2 CPU ranks. None of them may ever change.

Each function saves at step 4, between two syncs, and returns the weights after step 8.
"""

import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline

INPUTS = torch.arange(64.0).view(16, 4).sin()


def config_for(run_dir):
    return paceline.Config(run_dir=run_dir, device="cpu", sync=paceline.Diloco(every=3, warmup_steps=0))


class Model(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.load_state_dict({"weight": INPUTS[:4] / 2, "bias": INPUTS[4] / 2})

    def forward(self, inputs):
        return {"loss": (super().forward(inputs) - inputs).square().mean()}

    def sgd(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def lone_steps(resumes, preempts=False):
    run = paceline.Run(config_for("lone_steps/preempted" if resumes or preempts else "run")).start()
    run.attach(model := Model(), optimizer := model.sgd())
    while run.steps < 8:
        model(INPUTS[run.steps + run.rank :][:2])["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if preempts and run.steps == 3:
            run.save()
        run.end_step(examples=2)
        if preempts and run.steps == 4:
            os.kill(os.getpid(), signal.SIGKILL)
    run.close()
    return model.state_dict()


def transformers(resumes):
    from transformers import TrainingArguments

    from paceline.integrations.transformers import PacelineTrainer

    arguments = TrainingArguments(
        "transformers",
        max_steps=8,
        save_steps=4,
        per_device_train_batch_size=2,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
    )
    model, rows = Model(), [{"inputs": row} for row in INPUTS]
    trainer = PacelineTrainer(
        model,
        arguments,
        train_dataset=rows,
        optimizers=(model.sgd(), None),
        paceline_config=config_for("run"),
    )
    trainer.train("transformers/checkpoint-4" if resumes else None)
    return model.state_dict()


def lightning(resumes):
    from lightning.pytorch import LightningModule, Trainer, seed_everything

    from paceline.integrations.lightning import PacelineStrategy

    class Module(LightningModule):
        def training_step(self, batch):
            return self.net(batch)

        def on_train_epoch_end(self):
            if self.global_step == 4 and not resumes:
                self.trainer.save_checkpoint("lightning/step=4.ckpt")

        def configure_optimizers(self):
            return self.net.sgd()

    seed_everything(0)
    (module := Module()).net = Model()
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=PacelineStrategy(config_for("run")),
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, DataLoader(INPUTS, 2), ckpt_path="lightning/step=4.ckpt" if resumes else None)
    return module.net.state_dict()

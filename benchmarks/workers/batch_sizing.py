"""Worker: Lightning's or Accelerate's batch finder on a workload, within the same limit as Paceline's."""

import sys
import tempfile

import torch

from measuring import hand_back
from workloads import WORKLOADS, loss_of

STEPS_IN_A_TRIAL = 3


def lightning(model, make_batch, tried: list[int], most: int) -> int:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.tuner import Tuner

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size = model, 2

        def train_dataloader(self):
            examples = torch.utils.data.TensorDataset(*make_batch(1))
            many = torch.utils.data.Subset(examples, [0] * STEPS_IN_A_TRIAL * most)
            return torch.utils.data.DataLoader(many, self.batch_size)

        def on_train_start(self) -> None:
            tried.append(self.batch_size)

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), foreach=True)

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator="gpu", devices=1, logger=False, enable_checkpointing=False, default_root_dir=folder
        )
        return Tuner(trainer).scale_batch_size(
            Module(), mode="binsearch", steps_per_trial=STEPS_IN_A_TRIAL, max_trials=50, max_val=most
        )


def accelerate(model, make_batch, tried: list[int], most: int) -> int:
    from accelerate.utils import find_executable_batch_size

    optimizer = torch.optim.AdamW(model.cuda().parameters(), foreach=True)

    @find_executable_batch_size(starting_batch_size=most)
    def train(size: int) -> int:
        tried.append(size)
        for _ in range(STEPS_IN_A_TRIAL):
            optimizer.zero_grad()
            loss_of(model, [tensor.cuda() for tensor in make_batch(size)]).backward()
            optimizer.step()
        return size

    return train()


def main(peer: str, workload: str, limit_mib: str, most: str) -> None:
    free_bytes, device_bytes = torch.cuda.mem_get_info()
    context_bytes = device_bytes - free_bytes
    torch.cuda.set_per_process_memory_fraction((0.99 * int(limit_mib) * 2**20 - context_bytes) / device_bytes)
    build, make_batch = WORKLOADS[workload]
    find, tried = {"Lightning": lightning, "Accelerate": accelerate}[peer], []
    hand_back({"batch_size": find(build(), make_batch, tried, int(most)), "trials": len(tried)})


if __name__ == "__main__":
    main(*sys.argv[1:])

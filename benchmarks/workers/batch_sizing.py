"""Worker: Lightning's or Accelerate's batch finder (`peer`), or Paceline's peak predictor (`predict`)."""

import sys
import tempfile
from pathlib import Path

import torch

from benchlib.measuring import write_result
from benchlib.workloads import WORKLOADS, loss_of
from paceline.autotune.calibration import Calibration
from paceline.autotune.trial import Trial, run_trial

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


def find_with_peer(peer: str, workload: str, limit_mib: str, most: str) -> dict[str, int]:
    """Return the batch that a peer finds and its number of trials, within the same limit as Paceline's."""
    free_bytes, device_bytes = torch.cuda.mem_get_info()
    context_bytes = device_bytes - free_bytes
    torch.cuda.set_per_process_memory_fraction((0.99 * int(limit_mib) * 2**20 - context_bytes) / device_bytes)
    build, make_batch = WORKLOADS[workload]
    find, tried = {"Lightning": lightning, "Accelerate": accelerate}[peer], []
    return {"batch_size": find(build(), make_batch, tried, int(most)), "trials": len(tried)}


def predict_peak(batch_size: str, *overrides: str) -> tuple[int, str]:
    """Calibrate sized_training.py, and return its predicted peak at that batch size and the method used."""
    command = [sys.executable, str(Path(__file__).with_name("sized_training.py")), *overrides]
    with tempfile.NamedTemporaryFile() as log:
        calibration, failure = run_trial(command, Trial("calibration"), Calibration, Path(log.name), 3600)
    if calibration is None or not calibration.curves:
        sys.exit(str(failure))
    return calibration.peak_bytes(int(batch_size)), calibration.method


if __name__ == "__main__":
    write_result({"peer": find_with_peer, "predict": predict_peak}[sys.argv[1]](*sys.argv[2:]))

"""Worker: the time of a step, and the peak memory, under Hugging Face's Trainer or Lightning.

The peer is the trainer's own DistributedDataParallel, as it comes and with its best settings.
"""

import gc
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist

import paceline
from benchlib.measuring import write_result

PLAIN, TUNED = "DDP", "DDP, tuned"
CONFIGS = {
    "gradient": ["sync=gradient"],
    "gradient over gloo": ["sync=gradient", "sync.transport=collective"],
    "slow_link": ["sync=slow_link"],
}
BATCH, LENGTH = 4, 32


def make_model():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 8192, "n_positions": LENGTH, "n_embd": 512, "n_layer": 6, "n_head": 8}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def rows(steps):
    return [{"input_ids": each, "labels": each} for each in torch.randint(8192, (2 * BATCH * steps, LENGTH))]


def config_of(variant):
    return paceline.Config.from_overrides(CONFIGS[variant])


def with_trainer(variant, device, steps, folder, end_step):
    import transformers

    from paceline.integrations.transformers import PacelineTrainer

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False if variant == TUNED else None,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    callback = type("Clock", (transformers.TrainerCallback,), {"on_step_end": end_step})()
    options = {"train_dataset": rows(steps), "callbacks": [callback]}
    if variant in CONFIGS:
        trainer = PacelineTrainer(make_model(), arguments, paceline_config=config_of(variant), **options)
    else:
        trainer = transformers.Trainer(make_model(), arguments, **options)
        trainer.accelerator.ddp_handler.gradient_as_bucket_view = variant == TUNED
    trainer.train()


def with_lightning(variant, device, steps, folder, end_step):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    from paceline.integrations.lightning import PacelineStrategy

    class Module(lightning.LightningModule):
        on_train_batch_end = end_step

        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if variant in CONFIGS:
        strategy = PacelineStrategy(config_of(variant))
    else:
        strategy = DDPStrategy(gradient_as_bucket_view=variant == TUNED) if ranks > 1 else "auto"
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(
        accelerator=device,
        devices=ranks,
        strategy=strategy,
        max_steps=steps,
        default_root_dir=folder,
        **quiet,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(rows(steps), BATCH))


def measure(library, variant, device, steps, warm_ups):
    """Return the mean and the median seconds of the steps after the first few."""
    ends = []

    def end_step(*_, **__):
        ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        # The last step has the closing sync.
        {"trainer": with_trainer, "lightning": with_lightning}[library](
            variant, device, steps + 1, folder, end_step
        )
    gc.collect()
    seconds = [after - before for before, after in zip(ends[warm_ups - 1 :], ends[warm_ups:-1], strict=False)]
    return statistics.mean(seconds), statistics.median(seconds)


def main(purpose, library, *variants):
    if purpose == "memory":
        measure(library, variants[0], "cuda", steps=3, warm_ups=1)
        write_result(torch.cuda.max_memory_allocated())
    else:
        # On the link, the mean is over three whole periods.
        rounds = [
            {each: measure(library, each, "cpu", 13, 4)[purpose == "time"] for each in variants}
            for _ in range(3)
        ]
        write_result({each: statistics.median(own[each] for own in rounds) for each in variants})
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Fine-tune a Hugging Face language model on the paragraphs of a text file.

launch/one_node.sh examples/finetune_gpt2.py data.path=book.txt run_dir=outputs/book

AutoModelForCausalLM.from_pretrained("outputs/book/pretrained") then loads the result.
"""

import torch
from omegaconf import DictConfig
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BatchEncoding,
    DataCollatorForLanguageModeling,
    get_linear_schedule_with_warmup,
)

import paceline
from text_data import load_paragraphs


@paceline.main(config_path="../configs", config_name="gpt2")
def train(run: paceline.Run, cfg: DictConfig) -> None:
    with run.main_first():
        tokenizer = AutoTokenizer.from_pretrained(cfg.model)
        # By default, transformers may also download GPU kernels, whose ops a budget cannot recompute.
        model = AutoModelForCausalLM.from_pretrained(cfg.model, use_kernels=False).to(run.device).train()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    examples = [
        tokenizer(paragraph, truncation=True, max_length=cfg.data.length)
        for paragraph in load_paragraphs(cfg.data.path, cfg.data.examples)
    ]
    held_out = max(len(examples) // 20, 1)
    train_set, valid_set = examples[held_out:], examples[:held_out]

    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr, fused=True)
    steps = cfg.epochs * run.steps_per_epoch(train_set)
    run.attach(model, optimizer, scheduler=get_linear_schedule_with_warmup(optimizer, steps // 10, steps))

    def loss_fn(batch: BatchEncoding) -> tuple[Tensor, Tensor]:
        """The mean over the tokens that are predicted, and their number: padding counts for nothing."""
        return model(**batch).loss, (batch.labels[:, 1:] != -100).sum()

    for _ in run.epochs(cfg.epochs):
        for batch in run.batches(train_set, collate_fn=collator):
            run.log(loss=run.step(loss_fn, batch))
        run.log(**run.evaluate(lambda batch: {"valid_loss": loss_fn(batch)}, valid_set, collate_fn=collator))

    if run.rank == 0:
        model.save_pretrained(run.dir / "pretrained")
        tokenizer.save_pretrained(run.dir / "pretrained")


if __name__ == "__main__":
    train()

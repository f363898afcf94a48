"""Fine-tune LoRA adapters on a pretrained language model, with Hugging Face's Trainer.

launch/one_node.sh examples/finetune_lora.py --text book.txt --output outputs/lora sync=average sync.every=20

AutoPeftModelForCausalLM.from_pretrained("outputs/lora") then loads the result.
"""

import argparse
import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import paceline
from paceline.integrations.transformers import PacelineTrainer
from text_data import load_paragraphs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", help="a file of paragraphs; by default, Python's standard library")
    parser.add_argument("--output", default="outputs/lora")
    parser.add_argument("--length", type=int, default=128, help="the most tokens of a paragraph")
    parser.add_argument("--lr", type=float, default=0.001)
    args, overrides = parser.parse_known_args()

    has_gpu = torch.cuda.is_available()
    arguments = TrainingArguments(
        args.output,
        num_train_epochs=1,
        per_device_train_batch_size=4,
        learning_rate=args.lr,
        eval_strategy="epoch",
        save_steps=100,
        report_to=[],
        use_cpu=not has_gpu,
        dataloader_pin_memory=has_gpu,
    )
    set_seed(arguments.seed)
    with arguments.main_process_first():
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    examples = [
        tokenizer(each, truncation=True, max_length=args.length) for each in load_paragraphs(args.text, 2000)
    ]
    held_out = max(len(examples) // 20, 1)

    # Only the adapters are synced, and only they are in a checkpoint.
    trainer = PacelineTrainer(
        get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32)),
        arguments,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=examples[held_out:],
        eval_dataset=examples[:held_out],
        paceline_config=paceline.Config.from_overrides(overrides),
    )
    trainer.train(get_last_checkpoint(args.output) if os.path.isdir(args.output) else None)
    trainer.save_model()


if __name__ == "__main__":
    main()

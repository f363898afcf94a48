"""Writes a text, a GPT-2 and a folder of images that the examples can learn in seconds."""

import numpy as np
import torch
from PIL import Image

WORDS = ["a", "rank", "syncs", "its", "weights", "now", "and", "then"]


def write_text(path, paragraphs):
    """Write paragraphs of 1 to 40 words, so that batches are padded to many lengths."""
    lengths = np.random.default_rng(0).integers(1, 41, paragraphs)
    path.write_text("\n\n".join(" ".join((WORDS * 5)[:length]) for length in lengths))


def save_tiny_gpt2(folder):
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(["<end>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<end>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(
        vocab_size=9,
        n_positions=40,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        **no_dropout,
    )
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def write_images(folder, count):
    """Write images of noise in three classes. In each class, one colour is brighter."""
    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 100, (20, 24, 3), dtype=np.uint8)
        pixels[..., number % 3] += 150
        (folder / f"colour{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"colour{number % 3}/{number}.png")

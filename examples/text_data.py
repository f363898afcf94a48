"""Text, cut into examples for a language model."""

import io
import json
import os
import random
import sysconfig
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import paceline


def read_text(path: str | None) -> bytes:
    """The file as UTF-8 with Unix line ends, or with no path the source of Python's standard library."""
    if path is None:
        return b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    try:
        raw = Path(os.path.expanduser(str(path))).read_bytes()
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read().encode()
    except OSError as error:
        raise paceline.ConfigError(
            f"data.path={path} cannot be read: {error.strerror}. Give a text file."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise paceline.ConfigError(
            f"data.path={path} is not UTF-8 or UTF-16, at line {line}. Save it as UTF-8."
        ) from None


def load_examples(path: str | None, length: int, most: int) -> tuple[TensorDataset, TensorDataset]:
    """Up to `most` pairs of (bytes, next bytes) from all over the text: 95% to train on, 5% held out."""
    text = read_text(path)
    count = len(text) // (length + 1)
    if count < 2:
        raise paceline.ConfigError(
            f"data.path={path} has {len(text)} bytes, and data.length={length} needs at least "
            f"{2 * (length + 1)}. Give a longer text, or lower data.length."
        )
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * (length + 1)].view(count, -1)
    chosen = rows[torch.randperm(count)[:most]].long()
    held_out = max(len(chosen) // 20, 1)
    return _pairs(chosen[held_out:]), _pairs(chosen[:held_out])


def load_paragraphs(path: str | None, most: int) -> list[str]:
    paragraphs = [each for each in read_text(path).decode().split("\n\n") if each.strip()]
    if len(paragraphs) < 2:
        raise paceline.ConfigError(
            f"data.path={path} needs at least two paragraphs, with blank lines between."
        )
    return random.sample(paragraphs, min(most, len(paragraphs)))


def _pairs(rows: Tensor) -> TensorDataset:
    return TensorDataset(rows[:, :-1], rows[:, 1:])

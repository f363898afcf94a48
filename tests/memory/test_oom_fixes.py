"""Every setting that an out-of-memory message names makes the job train."""

import re
import shutil

import pytest

import toy
from forked_trials import run_forked
from test_findings import findings

SCRIPT = """
import contextlib, torch, paceline
from torch import nn
from torch.nn.functional import cross_entropy

WORDS = 50_000

class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 64)
        self.block = nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)
        self.head = nn.Linear(64, WORDS)

    def forward(self, words):
        return cross_entropy(self.head(self.block(self.embedding(words))).flatten(0, 1), words.flatten())

class Mlp(nn.Sequential):
    def __init__(self, width, depth):
        layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())]
        super().__init__(nn.Linear(1, width), *layers)

    def forward(self, rows):
        return super().forward(rows[..., None].float()).square().mean()

@paceline.main()
def train(run, cfg):
    with torch.device(run.device):
        model = Mlp(*cfg.mlp) if "mlp" in cfg else LanguageModel()
    run.attach(model, optimizer := torch.optim.AdamW(model.parameters(), fused=cfg.get("fused")))
    for batch in run.batches(torch.zeros(256, cfg.get("length", 256), dtype=torch.long)):
        if "own" not in cfg:
            run.step(model, batch)
            continue
        optimizer.zero_grad()
        with run.forward() if cfg.own == "wrapped" else contextlib.nullcontext():
            loss = model(batch)
        loss.backward()
        optimizer.step()

train()
"""
DEEP = ["+mlp=[512,16]", "data.batch_size=64"]
OFFLOAD = "memory.offload_optimizer=true"
WIDE = ["+mlp=[2048,9]", "+length=1", "data.batch_size=8"]


@pytest.fixture
def launch(sim, tmp_path):
    def run(*overrides):
        """Return the out-of-memory message, or None if the job has trained."""
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        arguments = ["run_dir=run", "sync.check_finite=false", "stop.max_steps=3", *overrides]
        ended = run_forked(sim, tmp_path / "train.py", *arguments, env={"GPUSIM_MIB": 1024})
        if ended.returncode == 0:
            assert toy.read(tmp_path, "summary.json")["steps"] == 3
            return None
        assert "ran out of memory" in ended.stdout, ended.stdout
        return findings(tmp_path)["out_of_memory", 0]

    (tmp_path / "train.py").write_text(SCRIPT)
    return run


def settings_in(text):
    return re.findall(r"[\w.]+=\w+", text)


@pytest.mark.parametrize(
    ("job", "where", "expected"),
    [
        (["data.batch_size=16"], "forward pass (module head)", [["data.micro_batch_size=auto"]]),
        (["data.batch_size=16", "+length=80"], "backward pass", [["data.micro_batch_size=auto"]]),
        ([*DEEP, "+own=plain"], "forward pass", [["data.batch_size=auto"]]),
        (WIDE, "optimizer's step", [["fused=True"], [OFFLOAD]]),
        ([*WIDE, "+fused=true", "sync=diloco"], "", [["sync.offload=true"], [OFFLOAD]]),
        # The first pass fits, but not the second, which has the optimizer's state beside it.
        (
            [*WIDE, "+length=32", "data.batch_size=64"],
            "optimizer's step",
            [["fused=True", "data.micro_batch_size=auto"], [OFFLOAD, "data.micro_batch_size=auto"]],
        ),
    ],
    ids=["language model", "backward", "own loop", "optimizer", "sync state", "optimizer and batch"],
)
def test_each_fix_trains(launch, job, where, expected):
    job = list({each.split("=")[0]: each for each in job}.values())
    cause, fixes = launch(*job).split("\nWhat to do:\n")
    assert where in cause and not settings_in(cause)
    assert all(line.startswith("- ") for line in fixes.splitlines())
    named = [settings for line in fixes.splitlines() if (settings := settings_in(line))]
    assert named == expected, cause + fixes
    for settings in named:
        assert launch(*job, *(each.replace("fused", "+fused") for each in settings)) is None


def test_no_setting_is_named_if_one_example_may_not_fit(launch):
    message = launch("data.batch_size=2", "+length=2048")
    assert "too large for recomputing" in message and "Halve data.micro_batch_size, from 2" in message
    assert not settings_in(message) and "memory.budget" not in message


def test_a_budget_is_blamed_only_if_it_acted(launch):
    job = [*DEEP, "memory.budget=500MiB"]
    cause, fixes = launch(*job, "+own=plain").split("\nWhat to do:\n")
    assert "memory.budget never acted" in cause and "cannot meet" not in cause
    assert fixes.startswith("- Put the forward pass in `with run.forward():`")
    assert launch(*job, "+own=wrapped") is None
    message = launch(*DEEP, "memory.budget=1000MiB", "+own=wrapped")
    assert "memory.budget is above" in message and "never acted" not in message


def test_a_peak_above_a_budget_that_never_acted_says_so(launch, tmp_path):
    assert launch("+mlp=[512,16]", "data.batch_size=16", "memory.budget=200MiB", "+own=plain") is None
    assert "The budget never acted" in findings(tmp_path)["over_budget", 0]

"""The examples that train other libraries' models, and the one without Hydra."""

import dataclasses
import itertools
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file

import forked_trials
import paceline
import toy
from benchlib.sample_data import WORDS, save_tiny_gpt2, write_images, write_text
from harness import Launcher
from harness.platforms import Cpu

pytestmark = [pytest.mark.libraries, pytest.mark.usefixtures("no_script_warnings")]

EXAMPLES = Path(__file__).parents[2] / "examples"
MiB = 2**20
RULES, PARAGRAPHS = ("average", "gradient", "slow_link"), 200


def _load(name):
    sys.path.insert(0, str(EXAMPLES))
    return runpy.run_path(str(EXAMPLES / name))


def _fine_tune(run_dir, *overrides):
    sys.argv = ["finetune_gpt2.py", f"run_dir={run_dir}", "data.path=text.txt", "memory.baseline=false"]
    sys.argv += overrides
    _load("finetune_gpt2.py")["train"]()


def _pretrained(folder):
    """The weights, and the loss on a text like the training set's, as transformers alone gives them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    ids = AutoTokenizer.from_pretrained(folder)(" ".join(WORDS * 2), return_tensors="pt").input_ids
    return toy.weights_of(model), model(ids, labels=ids).loss.item()


def _fine_tune_under_each_rule(label, precisions):
    """Each rank makes its own copy of the model to start from, so that none waits for another's."""
    save_tiny_gpt2(folder := f"tiny{os.environ['RANK']}")
    os.environ["TINY"] = folder
    for rule, precision in itertools.product(RULES, precisions):
        settings = [f"sync={rule}", f"precision={precision}", "model=${oc.env:TINY}", "lr=0.02"]
        _fine_tune(f"{label}-{rule}-{precision}", *settings)


def _fine_tune_a_tiny_gpt2():
    _fine_tune_under_each_rule("cpu", ["fp32"])
    settings = ["model=${oc.env:TINY}", "lr=0.02", "sync=gradient"]
    _fine_tune("whole", *settings)
    _fine_tune("parts", *settings, "data.micro_batch_size=3")
    if os.environ["RANK"] == "0":
        loaded = [_pretrained(each) for each in ("tiny0", "whole/pretrained", "parts/pretrained")]
        os.replace("whole/model.safetensors", "whole/pretrained/model.safetensors")
        return [*loaded, _pretrained("whole/pretrained")]
    return None


@pytest.fixture(scope="module")
def gpt2_on_cpu(request, shared_platform, tmp_path_factory):
    """The folder and results of the CPU runs, which share a launch."""
    folder = tmp_path_factory.mktemp("gpt2")
    write_text(folder / "text.txt", PARAGRAPHS)
    return folder, Launcher(shared_platform(Cpu, request.node), folder)(
        _fine_tune_a_tiny_gpt2, 2, timeout_s=400
    )[0]


def test_gpt2_learns_the_same_in_padded_micro_batches_and_loads_with_from_pretrained(gpt2_on_cpu):
    _, (start, whole, parts, consensus) = gpt2_on_cpu
    assert whole[1] < start[1] / 2
    assert parts[1] == pytest.approx(whole[1], rel=1e-3)
    # The run's own file holds the tied embedding once, and transformers reads that too.
    toy.assert_same(whole[0], consensus[0])


def _last_valid_loss(folder, run_dir):
    return [row["valid_loss"] for row in toy.read(folder, "metrics.jsonl", run_dir) if "valid_loss" in row][
        -1
    ]


@pytest.mark.slow
def test_gpt2_learns_on_gpus_as_it_does_on_cpu_ranks(cuda, gpt2_on_cpu, tmp_path):
    write_text(tmp_path / "text.txt", PARAGRAPHS)
    cuda(_fine_tune_under_each_rule, 2, "gpu", ["fp32", "bf16"], timeout_s=400)
    for rule in RULES:
        expected = _last_valid_loss(gpt2_on_cpu[0], f"cpu-{rule}-fp32")
        exact, mixed = (_last_valid_loss(tmp_path, f"gpu-{rule}-{each}") for each in ("fp32", "bf16"))
        assert expected < 1.5, "An even guess among the nine words has a loss of 2.2."
        assert exact == pytest.approx(expected, rel=0.02 if rule == "slow_link" else 0.002)
        assert mixed == pytest.approx(expected, rel=0.05)


def _fetch_distilgpt2():
    """Put the hub online, and return why the model cannot be fetched, or None."""
    from huggingface_hub import constants, hf_hub_download

    constants.HF_HUB_OFFLINE = False
    try:
        hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        return f"distilbert/distilgpt2 cannot be fetched: {error}"
    return None


def _fine_tune_distilgpt2():
    if problem := _fetch_distilgpt2():
        return problem
    _fine_tune("run", "data.length=24", "data.batch_size=4", "lr=2e-4")
    return _pretrained("distilbert/distilgpt2")[1], _pretrained("run/pretrained")[1]


@pytest.mark.slow
def test_the_real_distilgpt2_is_fine_tuned(cpu, tmp_path):
    write_text(tmp_path / "text.txt", 20)
    (result,) = cpu(_fine_tune_distilgpt2, timeout_s=600)
    if isinstance(result, str):
        pytest.skip(result)
    before, after = result
    assert after < before / 2


@pytest.mark.slow
def test_a_resnet_learns_at_the_batch_that_was_found_and_within_its_budget(cpu, tmp_path):
    pytest.importorskip("torchvision")
    write_images(tmp_path / "photos", 54)
    data = ["data.path=photos", "data.size=64", "data.num_workers=1"]
    memory = ["memory.budget=145MiB", "memory.baseline=false"]
    overrides = ["run_dir=run", "epochs=3", "lr=0.02", *data, *memory]
    cpu(forked_trials.run_as_main, 1, EXAMPLES / "train_resnet.py", *overrides, timeout_s=500)
    summary = toy.read(tmp_path, "summary.json")
    assert 8 <= summary["batch_size"] < 49 and summary["trials"] >= 2 and summary["samples"] == 3 * 49
    (rank,) = toy.read(tmp_path, "memory.json")["ranks"]
    plain_bytes = rank["recomputation"][0]["curve"][0][0]
    assert rank["peak_allocated_bytes"] <= 145 * MiB < plain_bytes
    losses = [row["loss"] for row in toy.read(tmp_path, "metrics.jsonl") if "loss" in row]
    assert np.median(losses[-3:]) < 0.6 * losses[0]


def _train_gan(run_dir, *stops):
    """The run is stopped at each of `stops`, and started again."""
    example, networks = _load("train_gan.py"), []
    for steps in stops:
        config = dataclasses.replace(example["CONFIG"], run_dir=run_dir, stop={"max_steps": steps})
        with paceline.Run(config) as run:
            attach = run.attach
            run.attach = lambda model, *others, attach=attach: (
                networks.append(model) or attach(model, *others)
            )
            example["train"](run)
    return toy.weights_of(networks[-1])


def _train_gans():
    return _train_gan("whole", 600), _train_gan("resumed", 23, 40), _train_gan("short", 40)


def test_the_gan_finds_the_ring_and_resumes_to_the_same_bits(cpu, tmp_path):
    (whole, resumed, short), (other_whole, other_resumed, _) = cpu(_train_gans, 2, timeout_s=240)
    toy.assert_same(whole, other_whole, load_file(tmp_path / "whole/model.safetensors"))
    toy.assert_same(short, resumed, other_resumed)
    assert "Resuming from" in (tmp_path / "resumed/rank0.log").read_text()
    first, *_, last = [
        row["distance"] for row in toy.read(tmp_path, "metrics.jsonl", "whole") if "distance" in row
    ]
    assert last < first / 2


def _run_the_flat_example():
    def weights(run_dir, *overrides):
        sys.argv = [
            "train_flat.py",
            "--steps=30",
            "--length=16",
            "sync=gradient",
            f"run_dir={run_dir}",
            *overrides,
        ]
        return toy.weights_of(_load("train_flat.py")["model"])

    weights("parts", "stop.max_steps=13", "checkpoint.every=5")
    found = [weights("whole"), weights("parts")]
    # The same script, with DistributedDataParallel in the place of Paceline's six lines.
    lines = (EXAMPLES / "train_flat.py").read_text().splitlines()
    source = "\n".join(line for line in lines if not line.endswith("  # Paceline"))
    for old, new in {
        "while (step := run.steps) < args.steps and not run.stopped:": "for step in range(args.steps):",
        "optimizer = ": "wrapped = torch.nn.parallel.DistributedDataParallel(model)\noptimizer = ",
        "for _ in range(args.accumulate):": "for at in range(args.accumulate):",
        "model(inputs)": "wrapped(inputs)",
        "inputs, following =": "wrapped.require_backward_grad_sync = at == 1; inputs, following =",
    }.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(source, names := {"run": SimpleNamespace(rank=int(os.environ["RANK"]), device="cpu")})
    return [toy.weights_of(names["model"]), *found], sum(line.endswith("  # Paceline") for line in lines)


def test_the_flat_example_has_six_lines_of_paceline_equals_ddp_and_resumes_exactly(cpu):
    for weights, added_lines in cpu(_run_the_flat_example, 2):
        toy.assert_same(*weights)
        assert added_lines == 6


def _fine_tune_adapters():
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    if problem := _fetch_distilgpt2():
        return problem
    sys.argv = [
        "finetune_lora.py",
        "--text=text.txt",
        "--output=lora",
        "--length=12",
        "--lr=0.01",
        "sync.every=2",
    ]
    _load("finetune_lora.py")["main"]()
    if os.environ["RANK"] != "0":
        return None
    model = AutoPeftModelForCausalLM.from_pretrained("lora")
    ids = AutoTokenizer.from_pretrained("lora")(" ".join(WORDS), return_tensors="pt").input_ids
    with model.disable_adapter():
        before = model(ids, labels=ids).loss.item()
    return before, model(ids, labels=ids).loss.item()


@pytest.mark.slow
def test_adapters_on_the_real_distilgpt2_learn_and_are_all_that_is_synced(cpu, tmp_path):
    write_text(tmp_path / "text.txt", 50)
    result, _ = cpu(_fine_tune_adapters, 2, timeout_s=600)
    if isinstance(result, str):
        pytest.skip(result)
    before, after = result
    assert after < before / 2
    sent = [
        row["sync_bytes"]
        for row in toy.read(tmp_path / "lora", "metrics.jsonl", "paceline")
        if "sync_bytes" in row
    ]
    assert len(sent) == 6 and 0 < max(sent) < MiB

"""`auto` sizes in a user's own script, with real trials."""

import math
import multiprocessing
import os
import signal

import pytest
import torch

import forked_trials
import paceline
import toy
from forked_trials import run_forked
from harness.platforms import HUGE_PAGES
from jobs import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import os, torch, paceline
from torch import nn

@paceline.main()
def train(run, cfg):
    if cfg.get("fault") == "size" and run.batch_size > 4:
        raise KeyError("a fault of the script's own")
    layers = [layer for _ in range(4) for layer in (nn.Linear(1, 4096), nn.ReLU(), nn.Linear(4096, 1))]
    model = nn.Sequential(*layers).to(run.device)
    ballast = nn.Parameter(torch.zeros(cfg.get("ballast_mib", 0) * 2**18, device=run.device))
    model.register_parameter("ballast", ballast)
    run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))
    examples = torch.utils.data.TensorDataset(torch.ones(1, 1, 1).expand(cfg.get("examples", 10**6), 64, 1))
    source = torch.utils.data.DataLoader(examples, 7) if cfg.get("fault") == "loader" else examples
    total = sum(batch[0].sum() for batch in run.batches(examples)) if cfg.get("statistics") else 0
    for batch in run.batches(source):
        run.log(loss=run.step(lambda batch: model(batch[0]).mean() + ballast.sum(), batch))
        if cfg.get("fault") == "crash" and not run.is_trial and not os.path.exists("crashed"):
            open("crashed", "w").close()
            raise OSError("the node went down")

train()
"""
# With AdamW, these do not fit in 1250 MiB beside the context unless they are sharded.
LAYERS = "    model[0].more = nn.Sequential(*(nn.Linear(2048, 2048, device=run.device) for _ in range(14)))\n"


@pytest.fixture
def launch(tmp_path):
    def run(launcher, *overrides, **options):
        arguments = ["run_dir=run", "sync.check_finite=false", "stop.max_steps=50", *overrides]
        return run_forked(launcher, tmp_path / "train.py", *arguments, **options)

    (tmp_path / "train.py").write_text(SCRIPT)
    return run


def test_the_batch_trains_beside_the_rules_state_and_a_tenth_more_does_not(cuda, launch, tmp_path):
    if not cuda.has_devices_for(2):
        pytest.skip("needs a GPU for each rank")
    settings = ["memory.limit=4GiB", "sync=diloco", "+ballast_mib=200"]
    ended = launch(cuda, *settings, "data.batch_size=auto", ranks=2)
    assert ended.returncode == 0 and "Trial 2 on cuda:" in ended.stdout, ended.stdout
    summary = toy.read(tmp_path, "summary.json")
    assert summary["steps"] == 50 and 2 <= summary["trials"] <= 3
    assert sum("loss" in line for line in toy.read(tmp_path, "metrics.jsonl")) == 100
    if not cuda.simulated:
        return  # How much room is left over depends on what a real NCCL takes of its allowance.
    larger = math.ceil(1.1 * summary["batch_size"])
    ended = launch(cuda, *settings, f"data.batch_size={larger}", "run_dir=larger", ranks=2)
    assert "ran out of memory" in ended.stdout


@pytest.mark.parametrize("offloads", [False, True])
def test_a_model_that_fits_only_in_shards_gets_a_batch_that_trains(sim, launch, tmp_path, offloads):
    (tmp_path / "train.py").write_text(
        SCRIPT.replace("    run.attach", LAYERS + "    run.attach").replace(
            "ballast.sum()", "model[0].more(ballast.new_ones(2048)).sum()"
        )
    )
    settings = ["memory.limit=1250MiB", "sync=gradient", "memory.shard=gradients", "stop.max_steps=6"]
    ended = launch(sim, *settings, f"memory.offload_optimizer={offloads}", "data.batch_size=auto", ranks=2)
    assert ended.returncode == 0, ended.stdout
    peaks = [each["peak_allocated_bytes"] for each in toy.read(tmp_path, "memory.json")["ranks"]]
    assert max(peaks) == pytest.approx(toy.read(tmp_path, "sizes.json")["predicted_peak_bytes"], rel=0.05)
    assert max(peaks) > 660 * 2**20


def test_a_large_cards_communicator_finds_room_under_a_low_limit(sim, launch, tmp_path):
    card = {"GPUSIM_MIB": 80 * 1024, "GPUSIM_NCCL_MIB": 700}
    ended = launch(sim, "memory.limit=3GiB", "data.batch_size=auto", "stop.max_steps=9", ranks=2, env=card)
    assert ended.returncode == 0, ended.stdout
    assert toy.read(tmp_path, "summary.json")["steps"] == 9


def _hold_memory_on_gpu_1(ready):
    _held = torch.empty(2**29, dtype=torch.uint8, device="cuda:1")
    ready.set()
    signal.pause()


def _run_beside_a_neighbour(*arguments):
    if os.environ["RANK"] == "1":
        context = multiprocessing.get_context("fork")
        context.Process(target=_hold_memory_on_gpu_1, args=[ready := context.Event()], daemon=True).start()
        ready.wait()
    forked_trials.run_as_main(*arguments)


def test_the_rank_with_a_neighbour_sets_the_batch_and_a_restart_keeps_it(sim, launch, tmp_path):
    settings = ["data.batch_size=auto", "stop.max_steps=9", "+fault=crash"]
    options = {"ranks": 2, "env": {"GPUSIM_MIB": 2048}}
    ended = launch(sim, *settings, main=_run_beside_a_neighbour, **options)
    assert "Trial 1 on cuda:1" in ended.stdout and "the node went down" in ended.stdout, ended.stdout
    found = toy.read(tmp_path, "sizes.json")
    assert 700 < found["predicted_peak_bytes"] / 2**20 < 2048 - 512 - 2 * 300 - 100

    ended = launch(sim, *settings, **options)
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["steps"], summary["batch_size"], summary["trials"]) == (9, found["batch_size"], 0)


@pytest.mark.parametrize(
    "sizes", [["data.batch_size=auto"], ["data.batch_size=300", "data.micro_batch_size=auto"]], ids=" ".join
)
def test_under_balance_the_rank_with_a_neighbour_does_not_hold_the_other_back(sim, launch, tmp_path, sizes):
    settings = [*sizes, "stop.max_steps=6", "sync=gradient", "sync.balance=auto"]
    ended = launch(sim, *settings, main=_run_beside_a_neighbour, ranks=2, env={"GPUSIM_MIB": 2048})
    assert ended.returncode == 0 and "done again" not in (tmp_path / "run/rank1.log").read_text(), (
        ended.stdout
    )
    large, small = toy.read(tmp_path, "sizes.json")["limits"]
    peaks = [each["peak_allocated_bytes"] / 2**20 for each in toy.read(tmp_path, "memory.json")["ranks"]]
    assert large > 1.4 * small
    assert peaks[0] > peaks[1] + 250 > 800
    if len(sizes) == 1:
        assert toy.read(tmp_path, "summary.json")["batch_size"] == (large + small) // 2


def test_a_model_under_fsdp_gets_a_batch_that_fills_its_share(sim, launch, tmp_path):
    sharding = "    torch.distributed.fsdp.fully_shard(model, mesh=run.island_mesh)\n    run.attach"
    script = SCRIPT.replace("    run.attach", sharding).replace(" + ballast.sum()", "")
    (tmp_path / "train.py").write_text("import torch.distributed.fsdp" + script)
    settings = ["memory.limit=2GiB", "sync.island_size=2", "stop.max_steps=6", "+ballast_mib=100"]
    ended = launch(sim, *settings, "data.batch_size=auto", ranks=2)
    assert ended.returncode == 0, ended.stdout
    ranks = toy.read(tmp_path, "memory.json")["ranks"]
    predicted = toy.read(tmp_path, "sizes.json")["predicted_peak_bytes"]
    assert max(each["peak_allocated_bytes"] for each in ranks) == pytest.approx(predicted, rel=0.05)
    assert [each["items"]["parameters"] / 2**20 for each in ranks] == pytest.approx([50, 50], abs=1)


def test_the_lstm_example_takes_no_more_than_three_trials(sim, tmp_path):
    settings = ["run_dir=run", "sync.check_finite=false", "memory.baseline=false", "memory.limit=1GiB"]
    ended = run_forked(sim, ROOT / "examples/train_lstm.py", *settings, "data.batch_size=auto")
    assert ended.returncode == 0 and toy.read(tmp_path, "summary.json")["trials"] <= 3, ended.stdout


def test_on_cpu_the_process_stays_within_its_limit(cpu, launch, tmp_path):
    # Here the run and its trials are fresh interpreters with malloc's defaults, as a user's would be.
    ended = cpu.script(
        "train.py",
        "run_dir=run",
        "data.batch_size=auto",
        "memory.limit=1100MiB",
        "stop.max_steps=6",
        "sync.check_finite=false",
        env=dict.fromkeys(HUGE_PAGES),
        timeout_s=240,
    )
    assert ended.returncode == 0, ended.stdout
    assert toy.read(tmp_path, "summary.json")["trials"] <= 3
    assert 1020 < toy.read(tmp_path, "memory.json")["ranks"][0]["process_bytes"] / 2**20 <= 1100


def test_auto_micro_batches_keep_the_batch_and_the_steps(sim, launch, tmp_path):
    sizes = ["data.batch_size=1000", "data.micro_batch_size=auto", "+examples=7000", "+statistics=true"]
    ended = launch(sim, *sizes, "memory.limit=2GiB", "memory.preallocate=2GiB")
    assert ended.returncode == 0 and "done again" not in (tmp_path / "run/rank0.log").read_text(), (
        ended.stdout
    )
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["batch_size"], summary["steps"], summary["micro_batch_size"]) == (1000, 14, 250)


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("+fault=size", ["not for lack of memory", 'train.py", line 8', "a fault of the script's own"]),
        ("+fault=loader", ["batch_size=run.batch_size"]),
        ("+ballast_mib=600", ["Nothing fits", "optimizer state take 2.3 GiB", "memory.shard=gradients"]),
    ],
)
def test_a_search_that_cannot_succeed_says_why(sim, launch, override, phrases):
    ended = launch(sim, "data.batch_size=auto", "memory.limit=2GiB", override)
    assert ended.returncode == 1 and all(phrase in ended.stdout for phrase in phrases), ended.stdout


def test_on_cpu_auto_needs_a_limit(cpu):
    toy.assert_all_fail(cpu.outcomes(toy.train, 2, [1, 1], data={"batch_size": "auto"}), "memory.limit=8GiB")


def test_a_fixed_micro_batch_leaves_nothing_to_find():
    with pytest.raises(paceline.ConfigError, match="any batch fits"):
        paceline.DataConfig(batch_size="auto", micro_batch_size=4)


def test_a_resumed_run_keeps_its_batch_size_and_baseline_and_warns_of_a_key_of_its_own(sim, launch, tmp_path):
    settings = ["data.batch_size=auto", "memory.baseline=true", "checkpoint.every=2"]
    launch(sim, *settings, "memory.limit=1GiB", "stop.max_steps=3", "+note=a")
    found, baseline = toy.read(tmp_path, "sizes.json"), toy.read(tmp_path, "memory.json")["baseline"]
    ended = launch(sim, *settings, "memory.limit=2GiB", "stop.max_steps=5", "+note=b")
    assert "step-00000003" in ended.stdout and "note is a there, but b here" in ended.stdout, ended.stdout
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["steps"], summary["batch_size"], summary["trials"]) == (5, found["batch_size"], 0)
    assert baseline and toy.read(tmp_path, "memory.json")["baseline"] == baseline

"""What earlier releases stored still opens. A format's folder in tests/stored is never rewritten."""

import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from paceline.checkpoint.tensor_file import TensorFile
from paceline.checkpoint.tree import TreeReader
from paceline.cli import main
from toy import assert_near, read

STORED = Path(__file__).parents[1] / "stored"
FORMATS = sorted(path.parent for path in STORED.glob("format*/finished"))
RULES = STORED / "format1-rules"
CASES = sorted(path.parent.name for path in RULES.glob("*/preempted"))


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def resume():
    return runpy.run_path("train.py")["train"]("preempted")


def losses_in(folder, run_dir):
    rows = read(folder, "metrics.jsonl", run_dir)
    return sorted((row["step"], row["rank"], row["loss"]) for row in rows if "loss" in row)


def test_a_stored_checkpoint_resumes_to_the_stored_result(cpu, stored):
    """Processors and versions of torch round differently, so the bits may differ."""
    (checkpoint,) = stored.glob("preempted/checkpoints/*")
    assert cpu(resume, 2) == [{"examples": 60}] * 2
    assert f"Resuming from {checkpoint}" in (stored / "preempted/rank0.log").read_text()
    for name in ("model.safetensors", "best.safetensors"):
        assert_near(load_file(stored / "preempted" / name), load_file(stored / "finished" / name), 1e-4)
    assert_near(losses_in(stored, "preempted"), losses_in(stored, "finished"), 1e-4)
    resumed, finished = (read(stored, "summary.json", name) for name in ("preempted", "finished"))
    assert resumed["syncs"] == finished["syncs"]


def test_a_stored_checkpoint_resumes_on_one_rank(cpu, stored):
    cpu(resume)
    assert read(stored, "summary.json", "preempted")["samples"] == 120


def test_stored_run_folders_are_reported_and_compared(stored, capsys):
    for status in ("preempted", "finished"):
        assert not main(["report", str(stored / status)])
        assert status in capsys.readouterr().out
        assert "held_out" in (stored / status / "report.html").read_text()
    assert not main(["compare", str(stored / "preempted"), str(stored / "finished")])
    assert "held_out" in capsys.readouterr().out


def test_a_stored_checkpoint_has_a_compressed_fragment_in_flight_and_a_chosen_period():
    (path,) = (STORED / "format1-in-flight").glob("preempted/checkpoints/*/rank0.safetensors")
    file = TensorFile(path, alive=lambda: None)
    sync = TreeReader(file).state["sync"]
    assert sync["overlap"]["away"] == (1, 24)
    assert sync["period"] == {"steps": 6, "origin": 20, "is_probing": False}
    assert "compression base" in sync["shards"][0]["state"]


def resume_cases():
    for case in CASES:
        runpy.run_path("train.py")["train"](case, f"{case}/preempted")


@pytest.mark.parametrize("world", [1, 2, 3])
def test_a_stored_checkpoint_of_each_kind_of_rule_resumes(cpu, tmp_path, world):
    """Only the same ranks under a synchronous rule can give the stored model."""
    shutil.copytree(RULES, tmp_path, dirs_exist_ok=True)
    cpu(resume_cases, world)
    assert len(CASES) == 6
    for case in CASES:
        summary = read(tmp_path / case, "summary.json", "preempted")
        assert summary["status"] == "finished"
        assert summary["samples"] == 120 or world == 3
        losses = {step: loss for step, rank, loss in losses_in(tmp_path / case, "preempted") if rank == 0}
        assert losses[7] < 0.6 * losses[0], "The first step after the resume starts from the trained weights."
        if world == 2 and not case.startswith("async"):
            resumed = load_file(tmp_path / case / "preempted" / "model.safetensors")
            tolerance = 0.01 if case == "bf16" else 1e-4
            assert_near(resumed, load_file(RULES / case / "finished.safetensors"), tolerance)


def resume_lone_steps():
    return dict(runpy.run_path(str(STORED / "drivers/train.py"))["lone_steps"](resumes=True))


def test_a_stored_checkpoint_of_a_loop_with_end_step_resumes_to_the_stored_result(cpu, tmp_path):
    folder = shutil.copytree(STORED / "drivers/lone_steps", tmp_path / "lone_steps")
    assert_near(cpu(resume_lone_steps, 2), [load_file(folder / "finished.safetensors")] * 2, 1e-5)
    assert "Resuming from" in (folder / "preempted/rank0.log").read_text()


def resume_shards(shard):
    return runpy.run_path(str(STORED / "sharded/train.py"))["train"]("saved", shard, steps=5)


@pytest.mark.parametrize(("world", "shard"), [(1, "none"), (2, "optimizer")])
def test_a_stored_sharded_optimizer_resumes_to_the_stored_result(cpu, tmp_path, world, shard):
    shutil.copytree(STORED / "sharded/saved", tmp_path / "saved")
    finished = load_file(STORED / "sharded/finished.safetensors")
    assert_near(cpu(resume_shards, world, shard)[0], (finished["bias"], finished["sums"]), 1e-5)
    assert "Resuming from" in (tmp_path / "saved/rank0.log").read_text()


def resume_islands():
    return runpy.run_path(str(STORED / "islands/train.py"))["train"]("saved", steps=8)


def test_stored_islands_with_fsdp_shares_and_sparse_errors_resume_to_the_stored_result(cpu, tmp_path):
    shutil.copytree(STORED / "islands/saved", tmp_path / "saved")
    assert_near(
        cpu(resume_islands, 4), [load_file(STORED / "islands/finished.safetensors")["weight"]] * 4, 1e-5
    )
    assert "Resuming from" in (tmp_path / "saved/rank0.log").read_text()

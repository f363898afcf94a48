"""What earlier releases stored still opens. A format's folder in tests/stored is never rewritten."""

import runpy
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from paceline.cli import main
from toy import assert_near, read

FORMATS = sorted((Path(__file__).parent / "stored").glob("format*"))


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
    assert cpu(resume, 2) == [{"examples": 60}] * 2
    for name in ("model.safetensors", "best.safetensors"):
        assert_near(load_file(stored / "preempted" / name), load_file(stored / "finished" / name), 1e-4)
    assert_near(losses_in(stored, "preempted"), losses_in(stored, "finished"), 1e-4)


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

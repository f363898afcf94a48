"""memory.json and the terminal report."""

import json
import pickle
import subprocess
import sys

import pytest

from paceline.cli import main
from paceline.errors import PacelineError
from paceline.records.files import read_json, write_json
from paceline.records.memory import ITEMS, Finding, MemoryRecord, MemoryReport
from paceline.settings import MiB


def record(rank, allocated_mib=100, process_mib=1000):
    items = dict.fromkeys(ITEMS, 0) | {
        "activations": allocated_mib * MiB,
        "context": (process_mib - allocated_mib) * MiB,
    }
    return MemoryRecord(
        rank, allocated_mib * MiB, None, process_mib * MiB, items=items, process_source="nvml"
    )


def two_ranks(warnings=()):
    return MemoryReport.of(
        "cuda", 10 * MiB, record(0), [record(1, 108, 1200), record(0, 104, 1100)], warnings
    )


def shown(run_dir, capsys):
    assert main(["report", str(run_dir)]) == 0
    return capsys.readouterr().out


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_memory_json_has_the_overheads_and_reads_back(tmp_path):
    report = two_ranks([Finding("leak", 1, "grows")])
    report.write(tmp_path)
    data = json.loads((tmp_path / "memory.json").read_text())
    assert list(data) == ["format", "device", "parameter_bytes", "baseline", "ranks", "warnings"]
    assert [rank["overhead_allocated_bytes"] for rank in data["ranks"]] == [4 * MiB, 8 * MiB]
    assert [rank["overhead_process_bytes"] for rank in data["ranks"]] == [100 * MiB, 200 * MiB]
    assert data["warnings"] == [{"kind": "leak", "rank": 1, "message": "grows"}]
    assert MemoryReport.read(tmp_path) == report == pickle.loads(pickle.dumps(report))
    assert [path.name for path in tmp_path.iterdir()] == ["memory.json"]


@pytest.mark.parametrize("baseline", [None, MemoryRecord(0)])
def test_overheads_are_unknown_without_a_baseline_figure(baseline):
    [rank] = MemoryReport.of("cpu", 1, baseline, [record(0)], []).ranks
    assert (rank.overhead_allocated_bytes, rank.overhead_process_bytes) == (None, None)


def test_json_is_strict(tmp_path):
    write_json(tmp_path / "a.json", {"loss": [float("nan"), 1.5], "speed": float("inf")})
    assert read_json(tmp_path / "a.json") == {"format": 1, "loss": [None, 1.5], "speed": None}


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(PacelineError, match=r"Cannot write .*absent"):
        write_json(tmp_path / "absent" / "a.json", {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b'{"format": 1, "ran', "is damaged"),
        (b"\xff\xfe\x00\x01\x80", "is damaged"),
        (b"[" * 100_000, "is damaged"),
        (b"[1]", "Paceline did not write it"),
        (b'{"format": 2}', "Upgrade Paceline"),
        (b'{"format": 1, "device": "cpu"}', '"ranks" is missing'),
        (b'{"format": 1, "device": "cpu", "ranks": [{"process_bytes": "1"}]}', '"process_bytes"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_message_that_names_it(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "memory.json").write_bytes(content)
    assert main(["report", str(tmp_path)]) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "memory.json") in message
    assert words in message


def test_ranks_stand_beside_the_baseline(tmp_path, capsys):
    two_ranks().write(tmp_path)
    summary = {"status": "finished", "world_size": 2, "steps": 1200, "syncs": 1, "samples_per_second": 81.26}
    write_json(tmp_path / "summary.json", summary)
    lines = rows(shown(tmp_path, capsys))
    assert "finished, 2 ranks, 1,200 steps, 1 sync, 81.3 samples/s" in lines
    assert "baseline rank 0 rank 1" in lines
    assert "process 1,000.0 1,100.0 1,200.0" in lines
    assert "allocated overhead - +4.0 +8.0" in lines


def test_unknown_figures_are_not_shown_as_zero(tmp_path, capsys):
    MemoryReport.of("cuda", 0, None, [MemoryRecord(0)], []).write(tmp_path)
    text = shown(tmp_path, capsys)
    assert {"process -", "context -"} <= set(rows(text))
    assert "Process memory is unknown" in text


@pytest.mark.parametrize("world", [4, 256])
def test_many_large_ranks_fit_in_80_columns(tmp_path, capsys, monkeypatch, world):
    monkeypatch.setenv("COLUMNS", "80")
    ranks = [record(rank, 120_000, 140_000 if rank == 2 else 130_000) for rank in range(world)]
    warnings = [Finding("leak", rank, "grows") for rank in range(world) if rank != 1]
    MemoryReport.of("cuda", MiB, record(0), ranks, warnings).write(tmp_path)
    _, *lines = shown(tmp_path, capsys).splitlines()
    assert len(lines) < 40
    assert max(map(len, lines)) <= 80
    assert f"Warning (leak, ranks 0, 2-{world - 1}): grows" in lines
    if world == 256:
        assert "2 140,000.0 +139,000.0 120,000.0 +119,900.0 -" in rows("\n".join(lines))
        assert "3-255 130,000.0 +129,000.0 120,000.0 +119,900.0 -" in rows("\n".join(lines))


def test_names_stay_text(tmp_path, capsys):
    run_dir = tmp_path / "[bold]run:smile:"
    run_dir.mkdir()
    two_ranks([Finding("[red]", None, "[/nothing] \x1b[2J")]).write(run_dir)
    text = shown(run_dir, capsys)
    assert str(run_dir) in text
    assert "Warning ([red]): [/nothing] ?[2J" in text


def test_the_command_does_not_import_torch(tmp_path):
    two_ranks().write(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "report", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "rank 1" in done.stdout
    assert "torch" not in [line.split("|")[-1].strip() for line in done.stderr.splitlines()]

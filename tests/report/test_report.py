"""memory.json and the terminal report."""

import json
import pickle
from dataclasses import replace

import pytest

import sample_runs
from paceline.cli import main
from paceline.errors import PacelineError
from paceline.records.folder import MAX_FILE_BYTES, read_json, write_json
from paceline.records.memory import ITEMS, Finding, MemoryRecord, MemoryReport
from paceline.report.assembly import load_run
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


def test_a_file_above_the_size_limit_is_refused(tmp_path, capsys):
    with open(tmp_path / "memory.json", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    assert main(["report", str(tmp_path)]) == 1
    assert "memory.json is above 64.0 MiB" in capsys.readouterr().err


def test_the_peak_the_modules_and_the_time_are_shown(tmp_path, capsys):
    sample_runs.healthy(tmp_path)
    text = shown(tmp_path, capsys)
    assert "Tensors peak at 1.1 GiB on rank 1, in backward at step 2." in text
    assert "encoder.lstm LSTM 380.0" in rows(text)
    assert "Time: 80.0% compute, 10.0% sync, 7.5% waiting, 2.5% evaluation." in text
    assert "Speed-up over one device: 1.80x." in text
    assert "Warning" not in text and "preallocate" not in text


def test_the_cache_is_put_down_to_preallocation(tmp_path, capsys):
    sample_runs.healthy(tmp_path, claim_mib=7600)
    assert "from preallocate - 5,876.0 5,839.0" in rows(shown(tmp_path, capsys))


def test_what_ended_the_run_comes_last(tmp_path, capsys):
    sample_runs.out_of_memory(tmp_path)
    lines = [line for line in rows(shown(tmp_path, capsys)) if line]
    assert "Only 2 of the 4 ranks saved figures. Totals leave out the others." in lines
    assert lines[-3:] == [
        "Warning (leak, rank 1): It grows.",
        "Error: Rank 1: OutOfMemoryError: CUDA out of memory.",
        "Out of memory (rank 1): Halve data.batch_size.",
    ]


def test_findings_that_differ_only_in_figures_do_not_flood_the_screen(tmp_path, capsys):
    findings = [Finding("leak", rank, f"It grows by {rank}.5 KiB.") for rank in range(256)]
    findings.append(Finding("leak", 200, "It grows in evaluation."))
    replace(two_ranks(), warnings=findings).write(tmp_path)
    assert [line for line in rows(shown(tmp_path, capsys)) if line.startswith("Warning")] == [
        "Warning (leak, rank 0): It grows by 0.5 KiB.",
        "Warning (leak, rank 1): It grows by 1.5 KiB.",
        "Warning (leak, ranks 2-255): The same, with other figures. --format json gives each.",
        "Warning (leak, rank 200): It grows in evaluation.",
    ]


def test_history_reads_back_as_it_was_written(tmp_path):
    run = sample_runs.healthy(tmp_path)
    assert repr(load_run(tmp_path)) == repr(run)


@pytest.mark.parametrize("row", ["[1]", "1", '[1, "2"]', "[true, 2.0]", "[1, NaN]", f"[{2**63}, 2.0]"])
def test_one_bad_row_in_the_history_is_named(tmp_path, capsys, row):
    two_ranks().write(tmp_path)
    (tmp_path / "history.json").write_text(f'{{"format": 1, "curves": {{"loss": [[0, 1.0], {row}]}}}}')
    assert main(["report", str(tmp_path)]) == 1
    assert 'history.json is damaged: "loss"' in capsys.readouterr().err

"""`paceline report` in each format, and how the commands behave as processes."""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import asdict

import pytest
from markdown_it import MarkdownIt

import sample_runs
from paceline.cli.commands import FORMATS, main
from paceline.records.claim import Claim
from paceline.records.folder import write_json
from paceline.report.text import csv_text, markdown_text
from paceline.settings import MiB
from sample_runs import ODD_SHOWN

COMMAND = [sys.executable, "-m", "paceline"]
every_format = pytest.mark.parametrize("form", FORMATS)


def report(run_dir, form, capsys):
    assert main(["report", str(run_dir), "--format", form]) == 0
    return capsys.readouterr().out


def test_json_is_memory_json_with_the_summary_and_the_metrics(tmp_path, capsys):
    run = sample_runs.healthy(tmp_path)
    data = json.loads(report(tmp_path, "json", capsys))
    assert data.pop("summary") == asdict(run.summary)
    assert data.pop("metrics") == run.history.latest
    assert data == json.loads((tmp_path / "memory.json").read_text())


def test_csv_has_a_row_for_the_baseline_and_for_each_rank(tmp_path, capsys):
    sample_runs.out_of_memory(tmp_path)
    baseline, first, second = csv.DictReader(io.StringIO(report(tmp_path, "csv", capsys)))
    assert [row["rank"] for row in (baseline, first, second)] == ["baseline", "0", "1"]
    assert (baseline["overhead_process_bytes"], first["overhead_process_bytes"]) == ("", str(212 * MiB))
    assert (first["warnings"], second["warnings"]) == ("", "out_of_memory leak")
    assert (second["largest_module"], second["status"]) == ("encoder.lstm", "failed")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", "\t=1", " =1"])
def test_csv_text_is_never_a_formula_and_numbers_stay_numbers(name):
    [[text, split, number]] = csv.reader(io.StringIO(csv_text([[name, f"a;{name}", -1.5]])))
    assert text.startswith("'") and split.startswith("a;'")
    assert number == "-1.5"


def test_names_stay_text_in_markdown(tmp_path, capsys):
    sample_runs.odd_names(tmp_path)
    tokens = MarkdownIt().enable("table").parse(report(tmp_path, "markdown", capsys))
    pieces = [piece for token in tokens for piece in token.children or []]
    assert {piece.type for piece in pieces} == {"text", "strong_open", "strong_close"}
    # The module's name and type, and the metric's name, each fill one cell.
    assert [piece.content for piece in pieces].count(ODD_SHOWN) == 3


@pytest.mark.parametrize("text", ["- a", "1. a", "# a", "__a__", "~~a~~", "a_b", "<a>", "a\\"])
def test_a_paragraph_of_markdown_stays_a_plain_paragraph(text):
    _, paragraph, _ = MarkdownIt().enable("strikethrough").parse(markdown_text(text))
    assert [(piece.type, piece.content) for piece in paragraph.children] == [("text", text)]


@every_format
def test_a_run_that_is_going_or_was_killed_is_reported(tmp_path, capsys, form):
    claim = Claim(tmp_path, is_restart=False)
    (tmp_path / "live").mkdir()
    write_json(tmp_path / "live" / "rank1.json", asdict(sample_runs.snapshot(1, 2)))
    assert "running" in report(tmp_path, form, capsys)
    claim.release()
    assert "killed" in report(tmp_path, form, capsys)
    assert "The run was killed." in (tmp_path / "report.html").read_text()


@every_format
def test_a_run_that_failed_before_measuring_gives_its_error(tmp_path, capsys, form):
    write_json(tmp_path / "summary.json", {"status": "failed", "error": "No such book"})
    assert "No such book" in report(tmp_path, form, capsys)
    assert "No such book" in (tmp_path / "report.html").read_text()


@every_format
def test_the_report_prints_where_the_page_cannot_be_written(tmp_path, capsys, form):
    sample_runs.healthy(tmp_path)
    expected = report(tmp_path, form, capsys)
    # Permissions would not stop root.
    (tmp_path / "report.html").unlink()
    (tmp_path / "report.html").mkdir()
    assert main(["report", str(tmp_path), "--format", form]) == 0
    out, err = capsys.readouterr()
    assert out == expected
    assert f"Cannot write {tmp_path / 'report.html'}" in err
    assert not list(tmp_path.glob(".*.tmp"))


@every_format
@pytest.mark.parametrize("encoding", ["ascii", "utf-8"])
def test_odd_names_print_in_any_encoding(tmp_path, monkeypatch, form, encoding):
    run_dir = str(sample_runs.odd_names(tmp_path / "é\udc80[red]").dir)
    for command in (["report", run_dir], ["compare", run_dir, run_dir]):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding))
        assert main([*command, "--format", form]) == 0
        assert b"red" in written.getvalue() and b"\x1b" not in written.getvalue()


@pytest.mark.process
@pytest.mark.parametrize("form", ["table", "csv"])
def test_a_closed_pipe_is_not_an_error(tmp_path, form):
    sample_runs.healthy(tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [*COMMAND, "report", tmp_path, "--format", form], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.process
@pytest.mark.parametrize("command", [["report", "."], ["compare", ".", "."]], ids=lambda words: words[0])
def test_the_commands_do_not_import_torch(tmp_path, command):
    sample_runs.healthy(tmp_path)
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*COMMAND, *command], cwd=tmp_path, env=environment, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "activations" in done.stdout and "rich" in imported
    assert not imported & {"torch", "numpy", "hydra"}


def test_doctor_gives_the_exit_code(monkeypatch):
    monkeypatch.setattr("paceline.cli.doctor.checks.run_doctor", lambda: 3)
    assert main(["doctor"]) == 3

"""`paceline compare`."""

import csv
import io
import json

import pytest

import sample_runs
from paceline.cli import main
from paceline.report.compare import MAX_CONFIG_BYTES
from paceline.settings import MiB


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample_runs.healthy(tmp_path / "a", speed=500)
    sample_runs.healthy(tmp_path / "b", speed=600, claim_mib=7600)
    sample_runs.out_of_memory(tmp_path / "c")
    configs = {"a": "null", "b": "0.95\nhome: ${oc.env:HOME}\nsizes: [1, 2]", "c": "null"}
    for name, rest in configs.items():
        text = f"run_dir: {name}\nlr: .nan\nmemory:\n  limit: 1\n  preallocate: {rest}"
        (tmp_path / name / "config.yaml").write_text(text)


def compare(capsys, *arguments):
    assert main(["compare", *arguments]) == 0
    return capsys.readouterr().out


def test_two_runs_stand_side_by_side_with_the_change(capsys):
    lines = {" ".join(line.split()) for line in compare(capsys, "a", "b").splitlines()}
    assert {
        "a b change",
        "samples_per_second 1,000 1,200 +20.0%",
        "sync 10.0% 10.0%",
        "process 1,851.0 7,600.0 4.1x",
        "loss 1.471 1.471",
        "memory.preallocate - 0.95",
    } <= lines


def test_json_has_a_value_for_each_run_and_only_the_settings_that_differ(capsys):
    data = json.loads(compare(capsys, "a", "b", "c", "--format", "json"))
    assert data["runs"] == ["a", "b", "c"]
    assert data["speed"]["speedup"] == [1.0, 1.2, None]
    assert data["config"] == {
        "memory.preallocate": [None, 0.95, None],
        "home": [None, "${oc.env:HOME}", None],
        "sizes": [None, "[1, 2]", None],
    }
    assert "c: Out of memory (rank 1): Halve data.batch_size." in data["notes"]


def test_csv_and_markdown_hold_the_same_figures(capsys):
    rows = list(csv.reader(io.StringIO(compare(capsys, "a", "b", "--format", "csv"))))
    assert rows[0] == ["section", "name", "a", "b"]
    assert ["memory", "process_bytes", str(1851 * MiB), str(7600 * MiB)] in rows
    assert "process | 1,851.0 | 7,600.0 | 4.1x |" in compare(capsys, "a", "b", "--format", "markdown")


def test_a_run_with_no_config_is_still_compared(tmp_path, capsys):
    (tmp_path / "a" / "config.yaml").unlink()
    text = compare(capsys, "a", "b")
    assert "a has no config.yaml" in text and "samples_per_second" in text
    assert "memory.preallocate" not in text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a: [1", "is damaged"),
        (b"\x80\x81", "is damaged"),
        (b"a: 2026-13-45", "is damaged"),
        (b"a: 0x" + b"f" * 5000, "is damaged"),
        (b"- 1", "holds no keys"),
        (b"a: !!python/name:math.pi", "alias or tag"),
        (b"a: &a [*a]", "alias or tag"),
        (b"- " * 100_000, "nested"),
        (b"#" * (MAX_CONFIG_BYTES + 1), "is above 256.0 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_gets_one_message_that_names_it(tmp_path, capsys, content, words):
    (tmp_path / "b" / "config.yaml").write_bytes(content)
    assert main(["compare", "a", "b"]) == 1
    out, err = capsys.readouterr()
    [message] = err.splitlines()
    assert not out and "b/config.yaml" in message and words in message


def test_a_sweeps_folder_stands_for_its_runs_in_the_order_of_their_numbers(tmp_path, capsys):
    names = ["lr-1e-05", "lr-0.05", "lr-0.1", "lr-2", "lr-10"]
    (tmp_path / "sweep/notes").mkdir(parents=True)
    for name in names:
        sample_runs.healthy(tmp_path / "sweep" / name)
    sample_runs.healthy(tmp_path / "a/attempt-1")
    data = json.loads(compare(capsys, "a", "sweep", "--format", "json"))
    assert data["runs"] == ["a", *(f"sweep/{name}" for name in names)]


@pytest.mark.parametrize("folder", ["a", "absent"])
def test_one_folder_must_be_a_sweeps(capsys, folder):
    assert main(["compare", folder]) == 1
    assert f"{folder} is not a sweep's folder" in capsys.readouterr().err

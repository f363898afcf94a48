"""Every logged name, and every kind of finding, reaches each form of the report."""

import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

import sample_runs
import toy
from paceline.cli.commands import FORMATS, main
from paceline.records.memory import Finding, MemoryReport
from paceline.records.summary import MAX_METRICS, OmittedMetrics
from paceline.train.metrics import Metrics


def printed(capsys, *arguments, form="table"):
    capsys.readouterr()
    assert main([*map(str, arguments), "--format", form]) == 0
    return capsys.readouterr().out


def test_late_names_are_reported_and_those_left_out_are_named(tmp_path, capsys):
    norms = {f"norm_{index}_of": float(index) for index in range(150)}
    with toy.new_run(run_dir=str(tmp_path / "run"), device="cpu") as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(0, 4)):
            run.log(loss=run.step(loss_fn, batch), **norms, stage="warm", broken=float("nan"))
        run.log(valid_loss=0.5, valid_accuracy=0.75)
    data = json.loads(printed(capsys, "report", run.dir, form="json"))
    expected = norms | {"valid_loss": 0.5, "valid_accuracy": 0.75}
    assert expected.items() <= data["metrics"].items()
    assert data["omitted_metrics"] == {"count": 2, "names": ["stage", "broken"]}
    page = (run.dir / "report.html").read_text()
    assert 'aria-label="valid_loss"' in page and page.count("<figcaption>") < 110
    for text in page, *(printed(capsys, "report", run.dir, form=form) for form in ("table", "markdown")):
        assert all(name in text for name in expected) and "Only metrics.jsonl has stage, broken." in text


def test_curves_stay_bounded_and_resume_as_they_were():
    metrics, resumed = Metrics(lambda _: None), Metrics(lambda _: None)
    for step in range(0, 128, 4):
        metrics.log(step, {f"m{index}": step for index in range(MAX_METRICS + 30)})
    resumed.load_state_dict(metrics.state_dict())
    curves = metrics.curves()
    assert [len(curves[f"m{index}"].sums) for index in (0, 127, 128, 999, 1000)] == [32, 32, 16, 16, 1]
    assert len(curves) == MAX_METRICS and {curve.latest for curve in curves.values()} == {124}
    assert metrics.omitted() == OmittedMetrics(30, [f"m{MAX_METRICS + index}" for index in range(20)])
    assert resumed.curves() == curves and resumed.omitted().names == metrics.omitted().names


def test_a_name_that_one_rank_has_is_not_said_to_be_left_out(tmp_path, capsys):
    first, second = (sample_runs.snapshot(rank, 2) for rank in range(2))
    sample_runs.written(tmp_path, [first, replace(second, omitted_metrics=OmittedMetrics(12, ["loss", "x"]))])
    assert "Only metrics.jsonl has x and 10 more." in printed(capsys, "report", tmp_path)


KINDS = [f"a_warning_about_the_script_{letter}" for letter in "abcdef"]


@pytest.mark.parametrize("has_ranks", [True, False])
def test_any_kind_of_finding_is_shown_in_a_run_with_no_steps(tmp_path, capsys, has_ranks):
    with toy.new_run(run_dir=str(tmp_path / "run"), device="cpu") as run:
        for index, kind in enumerate(KINDS):
            run._runtime.worker.findings.warn(kind, "Do this.", on_all_ranks=index % 2 == 0)
    if not has_ranks:
        replace(MemoryReport.read(run.dir), ranks=[]).write(run.dir)
    texts = [printed(capsys, "report", run.dir, form=form) for form in FORMATS]
    texts.append((run.dir / "report.html").read_text())
    assert [text.count("Do this.") for text in texts].count(len(KINDS)) == len(texts) - 1  # CSV has kinds.
    sample_runs.healthy(tmp_path / "other")
    for form in ("json", "csv", "markdown"):
        texts.append(printed(capsys, "compare", run.dir, tmp_path / "other", form=form))
    assert all(kind in text for kind in KINDS for text in texts)


def test_many_like_findings_of_one_rank_are_cut_short(tmp_path, capsys):
    found = [Finding("buffer", None, f"layers.{index}.queue is blended.") for index in range(40)]
    sample_runs.written(tmp_path, [replace(sample_runs.snapshot(0, 1), findings=found)])
    text = printed(capsys, "report", tmp_path)
    assert text.count("Warning (buffer)") == 3 and "The same, with other figures" in text


def test_a_list_of_fixes_stays_a_list_in_markdown(tmp_path, capsys):
    found = [Finding("out_of_memory", 0, "It ran out.\nWhat to do:\n- This.\n- *That*.")]
    sample_runs.written(tmp_path, [replace(sample_runs.snapshot(0, 1), findings=found)])
    page = MarkdownIt().render(printed(capsys, "report", tmp_path, form="markdown"))
    assert "What to do:\n<ul>\n<li>This.</li>\n<li>*That*.</li>" in page

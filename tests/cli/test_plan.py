"""The plan's grid, model and output, on a made-up measurement."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from paceline.autotune import finder, trial
from paceline.autotune.calibration import Curve
from paceline.cli import main
from paceline.cli.plan import advice, measurement, prediction
from paceline.cli.plan.grid import Grid, rule_of
from paceline.cli.plan.hardware import DEFAULT_WORLD_SIZES, Hardware
from paceline.cli.plan.measurement import Measurement
from paceline.cli.plan.prediction import forecast
from paceline.errors import ConfigError
from paceline.settings import GiB, MiB
from sample_calibration import CALIBRATION

LINK = {
    "auto": {"gradient": 0.04, "average": 0.02, "diloco": 0.05},
    "collective": {"gradient": 0.14, "average": 0.12, "diloco": 0.15},
}
MEASURED = Measurement(["train.py"], CALIBRATION, [(16, 0.125), (64, 0.4)], LINK, 2, "1")


def changed(**changes):
    settings = CALIBRATION.settings | changes.pop("settings", {})
    return replace(MEASURED, calibration=replace(CALIBRATION, settings=settings, **changes))


def predicted(overrides="", world="2", memory=None, link=None, measured=MEASURED):
    grid, hardware = Grid.parse(overrides.split()), Hardware.parse(world, memory, link)
    made = forecast(
        grid,
        grid.variants()[0],
        dict.fromkeys(hardware.world_sizes or DEFAULT_WORLD_SIZES, measured),
        hardware,
    )
    return made.predictions, advice.advise(made, hardware, grid, ["train.py"])


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command with made-up trials, whose arguments it keeps in `plan.trials`."""

    def calibrate(command, *_):
        run.trials.append(command[2:])
        if "width=huge" in command or "width=wrong" in command:
            raise trial.TrialFailed(trial.Failure("Traceback:\n  the cause", ran_out="width=huge" in command))
        return CALIBRATION

    def run(*arguments):
        run.trials = []
        return main(["plan", "train.py", *arguments]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "calibrate", calibrate)
    monkeypatch.setattr(measurement, "time_link", lambda *_: LINK)
    (tmp_path / "train.py").write_text("")
    return run


@pytest.mark.parametrize(
    ("text", "bytes_per_s"),
    [("1Gbit", 125e6), ("10 gbit/s", 1.25e9), ("100MB/s", 1e8), ("100Mb/s", 12.5e6), ("1GiB/s", GiB)],
)
def test_link_speeds(text, bytes_per_s):
    assert Hardware.parse(None, None, text).link_bytes_per_s == bytes_per_s


def test_only_some_axes_need_trials():
    words = [
        "data.batch_size=16,64",
        "sync=average,diloco",
        "sync.every=range(1,4)",
        "+width=1,2",
        "dims=[1,2]",
    ]
    variants = Grid.parse([*words, "~lr"]).variants()
    assert [each.overrides for each in variants] == [[f"+width={n}", "dims=[1,2]", "~lr"] for n in (1, 2)]
    assert [(each.label, len(each.points)) for each in variants] == [({"width": n}, 12) for n in "12"]


def test_an_overlap_is_not_judged_by_a_period_that_the_script_may_change():
    assert Grid.parse(["sync.overlap_steps=20"]).axes["sync.overlap_steps"].values == ["20"]
    with pytest.raises(ConfigError, match="must be below"):
        Grid.parse(["sync.overlap_steps=20", "sync.every=5"])


def test_another_rule_keeps_only_the_common_keys_of_the_config():
    settings = {"sync.name": "easgd", "sync.every": "7", "sync.alpha": "0.2"}
    assert (rule_of({}, settings).alpha, rule_of({"sync": "diloco"}, settings).every) == (0.2, 7)
    streaming = {
        "sync.name": "average",
        "sync.every": "10",
        "sync.compress": "none",
        "sync.overlap_steps": "2",
    }
    preset, gradient = (rule_of({"sync": name}, streaming) for name in ("slow_link", "gradient"))
    assert (preset.every, preset.compress, preset.overlap_steps, gradient.overlap_steps) == (3, "int8", 2, 0)


def test_a_step_is_interpolated_and_gains_nothing_beyond_the_timings():
    seconds = [prediction.interpolate(CALIBRATION.step_seconds, size) for size in (1, 16, 40, 128)]
    assert seconds == pytest.approx([0.1, 0.1, 0.22, 0.68])


def test_speed_on_one_host():
    (alone, gradient, average, _, on_four), _ = predicted("sync=gradient,average", world="1,2,4")
    assert (alone.samples_per_second, alone.efficiency, alone.period) == (160, 1, None)
    assert gradient.samples_per_second == pytest.approx(32 / (0.125 + 0.04))
    assert average.efficiency == pytest.approx(0.1 / (0.125 + 0.02 / 10))
    assert on_four.samples_per_second == pytest.approx(64 / (0.125 + 1.5 * 0.02 / 10))


@pytest.mark.parametrize("ranks", [1, 2, 64])
@pytest.mark.parametrize(("name", "period"), [("gradient", 1), ("average", 10)])
def test_the_wait_for_the_slowest_rank_matches_a_simulation(ranks, name, period):
    steps = 1 + 0.2 * torch.randn(4000, ranks, period, generator=torch.Generator().manual_seed(0))
    share = prediction.waiting_share(changed(step_spread=0.2), rule_of({"sync": name}, {}), ranks, period)
    assert 1 + share == pytest.approx(steps.mean(2).amax(1).mean().item(), abs=0.01)


def test_uneven_steps_slow_only_the_rules_that_wait():
    rules = "sync=gradient,async_easgd,none"
    even, uneven = (predicted(rules, measured=changed(step_spread=spread))[0] for spread in (0, 0.2))
    ratios = [
        one.samples_per_second / other.samples_per_second for one, other in zip(even, uneven, strict=True)
    ]
    assert ratios == pytest.approx([1.09, 1, 1], abs=0.005)


def test_a_sync_takes_the_slower_of_the_wire_and_the_host():
    def seconds(rate, **keys):
        return prediction.sync_seconds(MEASURED, rule_of(keys, {}), 2, rate, step_s=0.1)

    assert seconds(125e6) == pytest.approx(0.877, abs=0.001)
    assert seconds(125e6, **{"sync.optimizer_state": "average"}) == pytest.approx(3 * 0.877, abs=0.003)
    assert seconds(125e9) == pytest.approx(0.12, abs=0.001)
    assert seconds(125e9, sync="easgd") == pytest.approx(0.135, abs=0.001)
    assert seconds(125e6, sync="none") == 0
    assert seconds(125e6, **{"sync.compress": "int8"}) == pytest.approx(0.877 / 3.88, abs=0.001)
    assert seconds(12.5e6, **{"sync.compress": "int3"}) == pytest.approx(8.77 / 10.29, abs=0.001)
    assert seconds(125e6, **{"sync.every": "7", "sync.overlap_steps": "3"}) == pytest.approx(0.277, abs=0.001)
    assert seconds(125e6, sync="gradient") == pytest.approx(0.844, abs=0.001)


def test_a_plan_chooses_the_period_as_a_run_would():
    points, _ = predicted("sync.every=auto sync.max_share=0.01,0.1 data.batch_size=16")
    assert [point.period for point in points] == [16, 2]


@pytest.mark.parametrize(("workers", "seconds"), [("0", 0.42), ("2", 0.16), ("8", 0.1)])
def test_workers_load_beside_the_step(workers, seconds):
    measured = changed(load_seconds=0.02, settings={"data.num_workers": workers})
    assert prediction.compute_seconds(measured, 16, 1) == pytest.approx(seconds)


def test_a_rules_state_is_sharded():
    rows, _ = predicted("sync=average,diloco", world="2,100")
    assert [each.peak_allocated_bytes / MiB for each in rows] == [566, 666, 566, 568]


def test_fit_is_the_finders():
    largest = CALIBRATION.largest(finder.usable_bytes(CALIBRATION, 2 * GiB, 22 * MiB))
    rows, _ = predicted(f"data.batch_size=auto,{largest + 2}", memory="2GiB")
    assert [(each.batch_size, each.fits) for each in rows] == [(largest, True), (largest + 2, False)]
    limited = changed(settings={"memory.limit": "0.5"})
    assert predicted("data.batch_size=auto,1", memory="4GiB", measured=limited)[0][0].batch_size == largest


def test_an_automatic_split_makes_a_large_batch_fit():
    measured = changed(settings={"data.micro_batch_size": "auto"})
    (small, large), _ = predicted("data.batch_size=16,1000", memory="2GiB", measured=measured)
    assert (small.micro_batch_size, large.fits) == (16, True)
    assert 16 < large.micro_batch_size < 150


def test_the_default_grid():
    rows, best = predicted(world=None)
    assert {each.world_size for each in rows} == {1, 2, 8, 64, 1024}
    assert {(each.batch_size, each.period) for each in rows if each.world_size == 8} == {
        (size, period) for size in (16, 64) for period in (1, 10, 100)
    }
    assert (
        best.command == "torchrun --standalone --nproc-per-node 2 train.py data.batch_size=64 sync.every=10"
    )


def test_a_slow_link_calls_for_a_longer_period_but_not_for_no_sync():
    _, best = predicted("sync=none,gradient,average sync.every=10,1000,2000", world="16", link="1Gbit")
    assert best.command.startswith("torchrun --nnodes 2 --nproc-per-node 8 ")
    assert best.command.endswith("train.py sync=average sync.every=1000")


def test_when_nothing_fits():
    _, best = predicted("data.batch_size=500,900", memory="2GiB")
    assert not best.command
    assert "batch 500, needs 5.3 GiB" in best.reason and "Try data.batch_size=1" in best.reason
    assert "Not even one example" in predicted(memory="500MiB")[1].reason


def test_a_rule_that_diverges_at_a_world_size_is_refused():
    with pytest.raises(ConfigError, match="does not converge at world size 8"):
        predicted("sync=easgd sync.alpha=0.5", world="2,8")


def test_a_calibration_is_reused_until_something_changes(plan, tmp_path):
    plan("width=1")
    assert plan.trials == [["width=1"]] * 3
    plan("width=1,2", "--link", "1Gbit", "data.batch_size=4,8", "sync=diloco")
    assert plan.trials == [["width=2"]] * 3
    plan("width=1", "--fresh")
    assert plan.trials
    (tmp_path / "train.py").write_text("changed = True")
    plan("width=1")
    assert plan.trials
    assert {path.name for path in tmp_path.iterdir()} == {"plans", "train.py"}


def test_the_files_and_the_table(plan, tmp_path):
    names = "name='<script>','=1+1'"
    code, out, _ = plan(names, "data.batch_size=16,999", "--world-size=1,2", "--device-memory=2GiB")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "plans/train/plan.csv").read_text())))
    assert (code, [row["predicted_fits"] for row in rows]) == (0, ["True", "False"] * 4)
    assert rows[0]["predicted_samples_per_second"] == "160.0"
    page = (tmp_path / "plans/train/plan.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and page.count("<svg") == 6
    for text in ("Measured on a CPU", "prediction for a GPU", "Recommended for name=", "~ marks"):
        assert text in out and text in page


def test_a_rule_of_the_scripts_own_is_tried_and_its_cost_is_stated(plan):
    _, out, _ = plan("sync=average,mine", "sync.every=5")
    assert ["sync=mine"] in plan.trials
    assert "sync=mine is the script's own rule" in out


def test_failed_trials(plan):
    code, out, _ = plan("width=1,huge")
    assert code == 0 and "train.py width=huge has no rows" in out
    assert plan("width=huge")[0] == 1
    code, _, err = plan("width=1,wrong")
    assert code == 1 and "Traceback:\n  the cause" in err


@pytest.mark.parametrize("damage", [{"format": 2}, {"calibration": 1}, {"link_seconds": {"auto": {}}}])
def test_a_damaged_calibration_is_named(plan, tmp_path, damage):
    plan()
    (path,) = tmp_path.glob("plans/train/calibration-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    code, _, err = plan()
    assert code == 1 and path.name in err.splitlines()[-1] and "--fresh" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--link=100", "such as 1Gbit"),
        ("--link=0Gbit", "such as 1Gbit"),
        ("--world-size=2,2048", "from 1 to 1024"),
        ("--device-memory=0.5", "with a unit"),
        ("--output=train.py", "Give another with --output"),
        ("data.batch_size=8,0", "data.batch_size=0"),
        ("sync.every=10,soon", "sync.every=soon"),
        ("sync=average,diloco sync.outer_lr=1", "not a key of sync=average"),
        ("width", "Write KEY=VALUE"),
        ("width=interval(1,2)", "Write KEY=VALUE"),
        ("width=range(1,100)", "needs 99 calibrations"),
        ("sync.every=range(1,1000000000)", "Give fewer values"),
    ],
)
def test_bad_input_is_refused_before_any_trial(plan, arguments, message):
    code, out, err = plan(*arguments.split())
    assert (code, out, plan.trials, err.count("\n")) == (1, "", [], 1)
    assert message in err


def test_a_command_is_recommended_with_the_edits_that_it_needs():
    fixed = changed(takes_overrides=False, first_batch=8)
    _, (reason, command) = predicted("data.batch_size=16,64", world="1", measured=fixed)
    assert command == "python train.py" and "in its Config: data.batch_size=64" in reason
    assert "change the script's source to make batches of 64" in reason


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"takes_overrides": False}, "precision=bf16 has no effect"),
        ({"curves": [Curve(9, 0, 0)]}, "did not change"),
    ],
)
def test_a_script_that_ignores_what_it_is_given_gets_no_plan(plan, monkeypatch, changes, words):
    monkeypatch.setattr(trial, "calibrate", lambda *_: replace(CALIBRATION, **changes))
    code, _, errors = plan("precision=bf16")
    assert code == 1 and words in errors


def test_a_slower_link_gets_a_thriftier_rule(plan):
    chosen = []
    for link in ("1000Gbit", "20Gbit", "1Gbit", "1Mbit"):
        _, output, _ = plan("data.batch_size=16", "--world-size", "4", "--link", link)
        command = next(line for line in reversed(output.splitlines()) if "torchrun" in line)
        assert "--nnodes 4" in command
        chosen.append(command.partition("data.batch_size=16 ")[2])
    assert chosen == [
        "sync=gradient",
        "sync=gradient sync.compress=int8",
        "sync=sparse_link",
        "sync=sparse_link sync.block=127",
    ]
    assert "choose sync=compressed_gradient" in plan("--world-size", "256", "--link", "1Gbit")[1]
    assert "choose sync=" not in plan("data.batch_size=16", "--world-size", "4")[1]


def test_a_sparse_syncs_bytes_grow_with_the_ranks():
    rows, _ = predicted("sync=sparse_link sync.every=1 data.batch_size=16", world="2,8", link="1Mbit")
    two, eight = (each.world_size * 16 / each.samples_per_second for each in rows)
    assert eight / two == pytest.approx(7, rel=0.1)


@pytest.mark.process
def test_a_bad_option_is_refused_before_torch_is_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "paceline", "plan", "train.py", "--link=fast"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "such as 1Gbit" in ended.stderr and "paceline.cli" in imported and "torch" not in imported

"""`--multirun hydra/launcher=torchrun`."""

import contextlib
import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import forked_python
import jobs
import toy
from paceline.cli import main
from paceline.hydra.sweep import Torchrun, job_name

ROOT = Path(__file__).parents[2]
SWEEP = ("--multirun", "hydra/launcher=torchrun")
ONE_RANK = "hydra.launcher.nproc_per_node=1"

pytestmark = pytest.mark.usefixtures("start")


def sweep_without_torchrun(*arguments):
    """Each job runs in a fork of the sweep, which saves the seconds that two imports of torch take."""

    def run_script(*arguments):
        sys.argv, sys.orig_argv = ["train.py", *arguments], ["python", "train.py", *arguments]
        runpy.run_path("train.py", run_name="__main__")

    def run_job(self, command):
        from hydra.core.global_hydra import GlobalHydra

        if (child := os.fork()) == 0:
            try:
                GlobalHydra.instance().clear()
                run_script(*command[2:])
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    Torchrun.run = run_job
    run_script(*arguments)


@pytest.fixture
def sweep(cpu):
    return lambda *arguments: cpu.outcomes(sweep_without_torchrun, 1, *SWEEP, *arguments)[0]


def runs_under(folder):
    return {str(path.parent.relative_to(folder)) for path in folder.rglob("summary.json")}


def config_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


@pytest.mark.slow
def test_each_job_runs_under_its_own_torchrun_and_a_failure_stops_no_other(
    cpu, tmp_path, capsys, monkeypatch
):
    (tmp_path / "pack/conf").mkdir(parents=True)
    (tmp_path / "pack/conf/other.yaml").write_text("defaults: [paceline, _self_]\ncrash: false\nnote: ''")
    (tmp_path / "pack/train.py").write_text(jobs.SCRIPT % '"conf", "absent"')
    overrides = ["crash=true,false", r"""note='a, "b" it\'s'""", r"run_dir='Bo\'s runs, 1'"]
    (ended,) = cpu(forked_python.run, 1, "-m", "pack.train", "-cn", "other", "-m", SWEEP[1], *overrides)
    assert ended.returncode == 1
    assert "1 of the sweep's 2 jobs did not finish.\n  Job 0 (crash=True) ended with code 1" in ended.stdout
    folder = tmp_path / "Bo's runs, 1"
    assert config_of(folder / "crash-False")["note"] == 'a, "b" it\'s'
    assert not (tmp_path / "multirun").exists() and not (tmp_path / "outputs").exists()

    monkeypatch.chdir(tmp_path)
    advice = shlex.split(ended.stdout.partition("Compare the jobs with: paceline")[2].splitlines()[0])
    assert advice == ["compare", folder.name] and main([*advice, "--format=json"]) == 0
    table = json.loads(capsys.readouterr().out)
    assert (table["run"]["status"], table["run"]["world_size"]) == (["finished", "failed"], [2, 2])


TWO_JOBS = (ONE_RANK, jobs.SMALL_BATCHES, "run_dir=all", "seed=1,2")


@contextlib.contextmanager
def sweep_in_its_first_job():
    forked_python.enable()
    Path("hold").touch()
    job = jobs.Job([sys.executable, "train.py", *SWEEP, *TWO_JOBS], Path.cwd(), "sweep", {})
    try:
        job.held_ranks(1)
        yield job
    finally:
        job.kill()


def interrupt_a_sweep():
    with sweep_in_its_first_job() as job:
        os.killpg(job.process.pid, signal.SIGINT)  # As Ctrl-C does.
        return job.wait(), job.output, len(job.processes())


def kill_a_sweep():
    with sweep_in_its_first_job() as job:
        job.process.kill()
        job.await_(lambda: not job.processes(), timeout_s=20)


@pytest.mark.slow
def test_a_signal_ends_the_sweep_and_the_same_command_goes_on(cpu, sweep, tmp_path):
    [(exit_code, output, survivors)] = cpu(interrupt_a_sweep)
    assert exit_code == 75 and "SIGINT has ended the sweep" in output
    assert not survivors
    assert runs_under(tmp_path / "all") == {"seed-1"}
    assert toy.read(tmp_path, "summary.json", "all/seed-1")["status"] == "preempted"

    (tmp_path / "hold").unlink()
    outcome = sweep(*TWO_JOBS)
    assert outcome.exit_code == 0, outcome.traceback
    for name in ("seed-1", "seed-2"):
        assert sorted(step for step, _ in jobs.steps_seen(tmp_path, name, 1)) == list(range(60))


@pytest.mark.slow
def test_a_job_does_not_outlive_a_killed_sweep(cpu, tmp_path):
    cpu(kill_a_sweep)
    assert toy.read(tmp_path, "summary.json", "all/seed-1")["status"] == "preempted"


def test_by_default_the_jobs_share_one_new_folder(sweep, tmp_path):
    outcome = sweep("sync.every=1,10", "seed=3", "sync=average,diloco")
    (folder,) = (tmp_path / "outputs").iterdir()
    assert f"paceline compare outputs/{folder.name}\n" in outcome.output
    names = {f"sync.every-{every}_sync-{rule}" for every in (1, 10) for rule in ("average", "diloco")}
    assert runs_under(folder) == names
    config = config_of(folder / "sync.every-10_sync-diloco")
    assert (config["seed"], config["sync"]["name"], config["sync"]["every"]) == (3, "diloco", 10)


@pytest.mark.parametrize(
    ("overrides", "folders"),
    [
        (["run_dir=x"], {"x/job"}),
        (["run_dir=a,b"], {"a", "b"}),
        (["run_dir=s${seed}", "seed=1,2"], {"s1", "s2"}),
        (["run_dir=n${hydra:job.num}", "seed=1,2"], {"n0", "n1"}),
        (["run_dir=a,b", "seed=1,2"], {"a/seed-1", "a/seed-2", "b/seed-1", "b/seed-2"}),
        (["run_dir=x", "seed=1,2", "hydra.sweeper.max_batch_size=1"], {"x/seed-1", "x/seed-2"}),
        (["hydra.sweep.dir=x", "seed=1,2"], {"x/seed-1", "x/seed-2"}),
    ],
)
def test_each_job_gets_its_own_folder(sweep, tmp_path, overrides, folders):
    outcome = sweep(*overrides)
    assert outcome.exit_code == 0, outcome.traceback
    assert runs_under(tmp_path) == folders


def test_a_sweep_may_be_written_in_the_config_file(cpu, tmp_path):
    (tmp_path / "train.py").write_text(jobs.SCRIPT % '".", "grid"')
    (tmp_path / "grid.yaml").write_text(
        "defaults: [paceline, {override hydra/launcher: torchrun}, _self_]\n"
        "run_dir: x\nhydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2'}}}"
    )
    cpu(sweep_without_torchrun)
    assert runs_under(tmp_path) == {"x/seed-1", "x/seed-2"}
    toy.assert_all_fail(cpu.outcomes(sweep_without_torchrun, 2), "hydra/launcher=torchrun")


def test_only_a_finished_folder_with_the_same_config_is_skipped(sweep, tmp_path):
    common = ["run_dir=x", "+data.path=${seed}", "+rates=[0.1,nan]", "memory.limit=20GiB"]
    assert sweep(*common, "seed=1,2", "+lr=1e-3").exit_code == 0

    # The first release saved only the keys that it had.
    first_release = yaml.safe_load((ROOT / "tests/stored/format1-in-flight/finished/config.yaml").read_text())
    saved = config_of(tmp_path / "x/seed-1")
    for group in ("sync", "memory"):
        saved[group] = {key: value for key, value in saved[group].items() if key in first_release[group]}
    (tmp_path / "x/seed-1/config.yaml").write_text(yaml.safe_dump(saved))

    wider = sweep(*common, "seed=0,1,2", "+lr=0.001", "timeout_s=99")
    assert wider.exit_code == 0 and wider.output.count("has already finished") == 2
    assert runs_under(tmp_path / "x") == {"seed-0", "seed-1", "seed-2"}

    other = sweep(*common, "seed=2,3", "+lr=0.5")
    assert "Job 0 (seed=2) was not started: x/seed-2 holds a finished run with another lr." in other.error
    assert [config_of(tmp_path / f"x/seed-{seed}")["lr"] for seed in (2, 3)] == [0.001, 0.5]


def test_names_are_safe_and_keep_jobs_apart():
    values = ["'a b'", "a-b", "a/b", "../..", "[1,2]", "x" * 300, "x" * 301]
    names = {job_name([f"+key={value}"]) for value in values}
    assert len(names) == len(values)
    assert all(name == shlex.quote(name) == Path(name).name and len(name) < 120 for name in names)


@pytest.mark.parametrize("option", ["nproc_per_node=0", "nproc_per_node=many", "max_restarts=-1"])
def test_a_bad_option_is_named(sweep, tmp_path, option):
    outcome = sweep(f"hydra.launcher.{option}", "seed=1,2")
    toy.assert_all_fail([outcome], f"ConfigError: hydra.launcher.{option} is not allowed")
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize("asking", ["--multirun", "-m", "hydra.mode=MULTIRUN"])
def test_a_sweep_under_a_torchrun_of_one_rank_is_refused_before_any_folder(cpu, tmp_path, asking):
    error_file = tmp_path / "error.json"
    env = {"WORLD_SIZE": 1, "TORCHELASTIC_ERROR_FILE": error_file}
    (outcome,) = cpu.outcomes(sweep_without_torchrun, 1, asking, "seed=1,2", env=env)
    assert outcome.exit_code == 1 and "hydra/launcher=torchrun" in error_file.read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "error.json"}


@pytest.mark.process
def test_other_hydra_applications_pay_nothing_for_the_plugin():
    code = "import sys, hydra.core.plugins as p; p.Plugins.instance(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "hydra_plugins.paceline_torchrun" in modules and not {"torch", "paceline"} & set(modules)


def test_the_wheel_holds_the_plugin_and_leaves_its_namespace_open():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert "framework/hydra_plugins" in wheel["packages"]
    assert not (ROOT / "framework/hydra_plugins/__init__.py").exists()


OBJECTIVE = """
import torch, paceline

@paceline.main()
def train(run, cfg):
    assert cfg.x < cfg.get("most", 100)
    return torch.tensor((cfg.x - 2) ** 2)

train()
"""
OPTUNA = [
    "hydra/sweeper=optuna",
    "hydra.sweeper.n_trials=5",
    "hydra.sweeper.n_jobs=1",
    "hydra/sweeper/sampler=grid",
    "+x=choice(0,1,2,3,5)",
]


@pytest.mark.parametrize("launcher", [SWEEP, SWEEP[:1]], ids=["torchrun", "basic"])
def test_optuna_minimises_what_the_script_returns(cpu, tmp_path, launcher):
    (tmp_path / "train.py").write_text(OBJECTIVE)
    # A second sweep reads the values of the jobs that have finished.
    for _ in range(2 if launcher == SWEEP else 1):
        (ended,) = cpu.outcomes(
            sweep_without_torchrun, 1, *launcher, *OPTUNA, *["run_dir=sweep"] * (launcher == SWEEP)
        )
        assert ended.exit_code == 0, ended.output + ended.traceback
        (file,) = tmp_path.rglob("optimization_results.yaml")
        assert yaml.safe_load(file.read_text()) == {
            "name": "optuna",
            "best_params": {"+x": 2},
            "best_value": 0.0,
        }
        file.unlink()
    assert ended.output.count("has already finished") == 5 * (launcher == SWEEP)


def test_optuna_goes_on_after_a_job_that_has_failed(sweep, tmp_path):
    (tmp_path / "train.py").write_text(OBJECTIVE)
    sampler = ["hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=1"]
    ended = sweep("hydra/sweeper=optuna", *sampler, "+x=choice(2,5)", "+most=4", "run_dir=sweep")
    assert "of the sweep's 6 jobs did not finish" in ended.error
    assert yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"] == 0.0

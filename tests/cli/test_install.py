"""`paceline init`, and the package as pip installs it outside the checkout."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import toy
from harness.platforms import STARTUP, inherited_environment
from paceline.cli import commands as cli

ROOT = Path(__file__).parents[2]


def test_the_starter_learns_at_once_in_a_folder_with_an_awkward_name(cpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli.main(["init", "~/new/mes données"]) == 0
    folder = tmp_path / "new/mes données"
    assert f"cd '{folder}'" in capsys.readouterr().out
    cpu(toy.run_as_main, 2, folder / "train.py", "run_dir=run", "memory.baseline=false")
    scores = [row["accuracy"] for row in toy.read(tmp_path, "metrics.jsonl") if "accuracy" in row]
    assert scores[-1] > 0.95


@pytest.mark.parametrize(("given", "message"), [(".", "nothing was written"), ("train.yaml", "is a file")])
def test_init_overwrites_nothing(tmp_path, capsys, given, message):
    (tmp_path / "train.yaml").write_text("mine")
    assert cli.main(["init", str(tmp_path / given)]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.yaml": "mine"}


def test_init_writes_launch_scripts_but_keeps_the_folders_own(tmp_path):
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/slurm.sh").write_text("mine")
    assert cli.main(["init", str(tmp_path)]) == 0 and (tmp_path / "launch/slurm.sh").read_text() == "mine"
    for name in ("launch/one_node.sh", "launch/nodes.sh"):
        assert (
            os.access(tmp_path / name, os.X_OK) and (tmp_path / name).read_text() == (ROOT / name).read_text()
        )


def succeed(*command, cwd):
    env = inherited_environment() | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(STARTUP)}
    ended = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def needed_by(name, extras=(), found=None):
    """The installed distributions that `name` requires, however indirectly."""
    found = {} if found is None else found
    for requirement in map(Requirement, metadata.requires(name) or ()):
        marker, key = requirement.marker, (requirement.name, *requirement.extras)
        if key not in found and (not marker or any(marker.evaluate({"extra": e}) for e in ("", *extras))):
            found[key] = metadata.distribution(requirement.name)
            needed_by(requirement.name, requirement.extras, found)
    return found.values()


def fresh_environment(folder):
    """It sees the declared dependencies alone. They are linked in, since torch takes gigabytes."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in needed_by("paceline"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            with contextlib.suppress(FileExistsError):
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin"


def git_url(sdist, folder):
    folder.mkdir()
    succeed("tar", "xf", sdist, cwd=folder)
    (repository,) = folder.iterdir()
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "--message=all"]):
        succeed("git", *author, *words, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
@pytest.mark.process
@pytest.mark.xdist_group("install")
def test_the_wheel_holds_every_file_of_the_package(built):
    source = ROOT / "framework"
    files = [path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(built[1]) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(source).as_posix() for path in files}


@pytest.mark.slow
@pytest.mark.process
@pytest.mark.xdist_group("install")
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs_from_a_fresh_install(built, tmp_path, origin):
    if origin == "git" and not shutil.which("git"):
        pytest.skip("needs git")
    programs = fresh_environment(tmp_path / "env")
    python, command, job = programs / "python", programs / "paceline", tmp_path / "job"
    package = built[1] if origin == "wheel" else git_url(built[0], tmp_path / "clone")
    succeed(sys.executable, "-m", "pip", "--python", python, "install", package, cwd=tmp_path)
    where = succeed(python, "-c", "import paceline; print(paceline.__file__)", cwd=tmp_path)
    assert where.startswith(str(tmp_path / "env"))

    succeed(command, "init", job, cwd=tmp_path)
    if origin == "wheel":
        path = f"PATH={programs}{os.pathsep}{os.environ['PATH']}"
        succeed(
            "env",
            path,
            "FORK_WORKERS=1",
            "launch/one_node.sh",
            "train.py",
            "sync=diloco",
            "run_dir=run",
            cwd=job,
        )
    else:
        sweep = ["--multirun", "hydra/launcher=torchrun", "sync=slow_link", "run_dir=sweep"]
        succeed("env", "FORK_WORKERS=1", python, "train.py", *sweep, cwd=job)
    (summary,) = job.rglob("summary.json")
    report = json.loads(succeed(command, "report", summary.parent, "--format", "json", cwd=job))
    assert (report["summary"]["status"], report["summary"]["world_size"]) == ("finished", 2)
    assert report["metrics"]["accuracy"] > 0.9 and report["baseline"]
    assert (summary.parent / "report.html").exists()

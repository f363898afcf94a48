"""The `cpu`, `sim` and `cuda` launchers, and `start`. docs/testing.md describes them."""

import gc
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

import jobs
from harness import Launcher
from harness.platforms import Cpu, Platform, RealGpus, SimulatedGpus

pytest_plugins = ["harness.tiers"]

PlatformSource = Callable[..., Platform]


def pytest_configure() -> None:
    """Tests run side by side, and torch's threads spin for many times as long when cores are shared."""
    torch.set_num_threads(1)


def pytest_collection_finish() -> None:
    """Runs search and collect the heap, which need not include the imported modules."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_platform(tmp_path_factory: pytest.TempPathFactory) -> Iterator[PlatformSource]:
    """Gives the one instance of each kind of platform, made when a test first asks for it."""
    made: dict[tuple[type[Platform], bool], Platform] = {}

    def get(kind: type[Platform], test: pytest.Item | pytest.Module) -> Platform:
        if (key := (kind, bool(test.get_closest_marker("libraries")))) not in made:
            made[key] = kind(tmp_path_factory.mktemp("zygote"), has_libraries=key[1])
        made[key].require(world=1)
        return made[key]

    yield get
    for platform in made.values():
        platform.zygote.close()


@pytest.fixture
def cpu(request: pytest.FixtureRequest, shared_platform: PlatformSource, tmp_path: Path) -> Launcher:
    """Launches ranks that see no GPU."""
    return Launcher(shared_platform(Cpu, request.node), tmp_path)


@pytest.fixture
def sim(request: pytest.FixtureRequest, shared_platform: PlatformSource, tmp_path: Path) -> Launcher:
    """Launches ranks on simulated GPUs, for tests that need the simulator's switches or counters."""
    return Launcher(shared_platform(SimulatedGpus, request.node), tmp_path)


@pytest.fixture
def no_script_warnings(tmp_path: Path) -> Iterator[None]:
    """Fails a test if a run in its folder has a finding of a kind that docs/checks.md lists."""
    yield
    kinds = re.findall(r"^\| `(\w+)` \|", (jobs.ROOT / "docs/checks.md").read_text(), re.MULTILINE)
    reports = [json.loads(path.read_text()) for path in tmp_path.rglob("memory.json")]
    assert [each for report in reports for each in report["warnings"] if each["kind"] in kinds] == []


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Callable[..., jobs.Job]]:
    """Gives `start(*command, **variables)`, beside a small train.py. What is left of its jobs is killed."""
    started: list[jobs.Job] = []
    (tmp_path / "train.py").write_text(jobs.SCRIPT % "")

    def start(*command: object, **env: object) -> jobs.Job:
        started.append(jobs.Job(command, tmp_path, f"job{len(started)}", env))
        return started[-1]

    yield start
    for job in started:
        job.kill()


@pytest.fixture(
    params=[
        pytest.param(SimulatedGpus, id="simulated"),
        pytest.param(RealGpus, id="real", marks=pytest.mark.gpu),
    ]
)
def cuda(request: pytest.FixtureRequest, shared_platform: PlatformSource, tmp_path: Path) -> Launcher:
    """Runs the test on simulated GPUs and on real ones, which ranks may share unless its name has `nccl`."""
    return Launcher(
        shared_platform(request.param, request.node), tmp_path, may_share="nccl" not in request.node.name
    )

"""Runs each job of a `--multirun hydra/launcher=torchrun` sweep under its own torchrun."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from paceline.autotune.trial import own_command, starting_folder
from paceline.config import Config, to_mapping
from paceline.errors import ConfigError, PacelineError, Preempted
from paceline.hydra.overrides import config_flags, quoted
from paceline.loopback import PARENT_VARIABLE
from paceline.processes import SignalForwarder
from paceline.records.folder import (
    CONFIG_FILE,
    RESULT_FILE,
    SUMMARY_FILE,
    is_run,
    numbered_paths,
    read_json,
    runs_in,
    try_mkdir,
    unwritable,
    write_json,
)
from paceline.settings import check_integer, flatten, user_path

_MAX_NAME_LENGTH = 100
# What a config that an earlier release has saved means by leaving these out.
_BEFORE_THEY_EXISTED = {
    "sync.local_buffers": [],
    "sync.island_size": 1,
    "sync.balance": "none",
    "memory.shard": "none",
    "memory.offload_optimizer": False,
}


@dataclass(frozen=True)
class SweepJob:
    """One point of a sweep, with its composed config."""

    number: int
    overrides: Sequence[str]
    # The overrides that differ between jobs.
    swept: Sequence[str]
    cfg: DictConfig
    run_dir: Path | None

    def __str__(self) -> str:
        return f"Job {self.number} ({' '.join(self.swept)})" if self.swept else f"Job {self.number}"


class Sweep:
    """Gives each job a folder, skips those that have finished, runs the others, and lists the failures.

    A `Sweep` is made before Hydra starts, and does nothing unless the torchrun launcher calls `begin`.
    """

    def __init__(self, config_of: Callable[[DictConfig], Config], command: list[str] | None) -> None:
        self._config_of, self._command = config_of, command or []
        self._environment = dict(os.environ)
        self._folders: list[Path] = []
        self._failures: list[str] = []
        self._sweep_dir: Path | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def begin(self, loader: ConfigLoader, master: DictConfig, ranks: int | str | None, restarts: int) -> None:
        """Check the launcher's options, and choose where the jobs' folders go."""
        if not self._command:
            raise ConfigError(
                "hydra/launcher=torchrun runs the script again for each job, and there is no script. "
                "Save the code to a file, and run that."
            )
        self._loader, self._master = loader, master
        self._torchrun = Torchrun(ranks, restarts, self._environment)
        self._given = _as_written(master.hydra.overrides)
        given = OverridesParser.create(loader).parse_overrides(self._given["task"])
        self._fixed_keys = {each.get_key_element() for each in given if not each.is_sweep_override()}
        self._scratch = tempfile.TemporaryDirectory(prefix="paceline-sweep-")
        if _as_written(master.hydra.sweep)["dir"].startswith("multirun/${now:"):
            # Hydra's default, where it would leave a folder that holds only its own config.
            master.hydra.sweep.dir = self._scratch.name
        else:
            self._sweep_dir = Path(master.hydra.sweep.dir).absolute()

    def run(self, batch: Sequence[Sequence[str]], first_number: int) -> list[Any]:
        """Run a batch of jobs, each given by its overrides, and return what each script has returned.

        That is None for a job that has failed. A signal ends the sweep with `Preempted`.
        """
        jobs = [self._job(number, overrides) for number, overrides in enumerate(batch, first_number)]
        results = []
        with self._torchrun.signals.listening():
            for job in jobs:
                failures = len(self._failures)
                self._run_job(job, folder := self._folder_of(job, jobs))
                if received := self._torchrun.signals.received:
                    self._end_for_signal(received.name)
                has_result = len(self._failures) == failures and (folder / RESULT_FILE).exists()
                results.append(_read_result(folder) if has_result else None)
        return results

    def end(self) -> None:
        """Say how to compare the jobs, and raise if any did not finish."""
        if self._scratch:
            # An optimising sweeper has written its best parameters there.
            for file in Path(self._scratch.name).glob("*_results.yaml") if self._folders else ():
                _say(
                    f"The best parameters are in {_shown(Path(shutil.copy(file, self._folders[0].parent)))}."
                )
            self._scratch.cleanup()
        runs = [folder for folder in dict.fromkeys(self._folders) if is_run(folder)]
        if runs and set(runs_in(runs[0].parent)) == set(runs):
            _say(f"Compare the jobs with: paceline compare {_shown(runs[0].parent)}")
        elif len(runs) > 1:
            _say(f"Compare the jobs with: paceline compare {' '.join(map(_shown, runs))}")
        if self._failures:
            count = f"{len(self._failures)} of the sweep's {len(self._folders)} jobs did not finish."
            raise PacelineError("\n  ".join([count, *self._failures]))

    def _job(self, number: int, overrides: Sequence[str]) -> SweepJob:
        cfg = self._loader.load_sweep_config(self._master, list(overrides))
        cfg.hydra.job.num, cfg.hydra.job.id = number, str(number)
        HydraConfig.instance().set_config(cfg)
        run_dir = user_path(str(cfg.run_dir)).absolute() if cfg.get("run_dir") else None
        swept = [each for each in overrides if each.partition("=")[0] not in self._fixed_keys]
        return SweepJob(number, overrides, swept, cfg, run_dir)

    def _folder_of(self, job: SweepJob, batch: Sequence[SweepJob]) -> Path:
        """Return the job's `run_dir` if that is its alone, or else a subfolder named for its overrides."""
        others = [each for each in job.swept if not each.lstrip("+").startswith("run_dir=")]
        name = job_name(others)
        if job.run_dir is None:
            self._sweep_dir = self._sweep_dir or new_sweep_folder()
            return self._sweep_dir / name
        is_shared = sum(other.run_dir == job.run_dir for other in batch) > 1
        # A batch may hold a single job of many.
        is_common = others == job.swept and _as_written(self._master).get("run_dir") == job.cfg.run_dir
        return job.run_dir / name if is_shared or is_common else job.run_dir

    def _run_job(self, job: SweepJob, folder: Path) -> None:
        self._folders.append(folder)
        try:
            if self._is_done(job, folder):
                _say(f"{job} has already finished, in {_shown(folder)}.")
                return
        except PacelineError as error:
            self._failures.append(f"{job} was not started: {error}")
            return
        _say(f"{job} starts in {_shown(folder)}.")
        numbering = [f"hydra.job.num={job.number}", f"hydra.job.id={job.number}"]
        overrides = [*self._given["hydra"], *numbering, *job.overrides, run_dir_override(folder)]
        code = self._torchrun.run(job_command(self._command, overrides))
        if code and not self._torchrun.signals.received:
            self._failures.append(f"{job} ended with code {code}. Its output is above.")

    def _is_done(self, job: SweepJob, folder: Path) -> bool:
        """Whether this job has finished in the folder. Raises ConfigError if another config has."""
        summary = folder / SUMMARY_FILE
        if not summary.exists() or read_json(summary).get("status") not in ("finished", "stopped"):
            return False
        changed = self._changed_keys(job, folder)
        if foreign := [key for key in changed if not key.startswith("stop.")]:
            raise ConfigError(
                f"{_shown(folder)} holds a finished run with another {', '.join(foreign[:5])}. "
                "Choose another run_dir, or delete that folder."
            )
        # With another rule for stopping, the run itself knows whether it can go on.
        return not changed

    def _changed_keys(self, job: SweepJob, folder: Path) -> list[str]:
        """List the keys in which the job differs from the config that is saved in the folder."""
        saved = {}
        with contextlib.suppress(OSError):
            saved = flatten(_as_written(OmegaConf.load(folder / CONFIG_FILE)))
        saved = _BEFORE_THEY_EXISTED | saved
        HydraConfig.instance().set_config(job.cfg)
        ours = to_mapping(self._config_of(job.cfg))
        users = {
            key: value for key, value in _as_written(job.cfg).items() if key not in ours or key == "data"
        }
        wanted = flatten(users) | flatten(_as_written(OmegaConf.create(ours)))
        return [
            key
            for key in sorted(saved.keys() | wanted.keys())
            if key.partition(".")[0] not in ("hydra", "run_dir", "timeout_s", "checkpoint")
            # NaN does not equal itself.
            and saved.get(key) != wanted.get(key)
            and repr(saved.get(key)) != repr(wanted.get(key))
        ]

    def _end_for_signal(self, name: str) -> None:
        again = f" with run_dir={_shown(self._sweep_dir)}" if self._sweep_dir else ""
        _say(f"{name} has ended the sweep. To go on, run the same command{again}.")
        try:
            self.end()
        except PacelineError as error:
            _say(str(error))
        raise Preempted(name)


def write_result(run_dir: Path, result: Any) -> None:
    """Keep what the script has returned for its sweep, if that is a number or a list of them."""
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        is_list = isinstance(result, list | tuple)
        # As text, since JSON has no infinity.
        texts = [
            repr(float(each.item() if hasattr(each, "item") else each))
            for each in (result if is_list else [result])
        ]
        write_json(run_dir / RESULT_FILE, {"value": texts if is_list else texts[0]})


def _read_result(run_dir: Path) -> float | list[float]:
    value = read_json(run_dir / RESULT_FILE)["value"]
    return list(map(float, value)) if isinstance(value, list) else float(value)


def _as_written(cfg: Any) -> dict[str, Any]:
    """Convert a config to a dict, and leave its interpolations unresolved."""
    return cast(dict[str, Any], OmegaConf.to_container(cfg))


def _shown(folder: Path) -> str:
    return shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))


def _say(text: str) -> None:
    print(text, flush=True)


class Torchrun:
    """Runs a job's command under `python -m paceline.loopback`, with the launcher's options."""

    def __init__(self, ranks: int | str | None, restarts: int, environment: Mapping[str, str]) -> None:
        restarts = check_integer("hydra.launcher.max_restarts", restarts, least=0)
        self._options = [f"--max-restarts={restarts}"]
        if ranks is not None:
            if ranks not in ("gpu", "cpu", "auto") and not (type(ranks) is int and ranks > 0):
                raise ConfigError(
                    f"hydra.launcher.nproc_per_node={ranks} is not allowed. Give a number of ranks, or gpu."
                )
            self._options.append(f"--nproc-per-node={ranks}")
        self._environment = {**environment, PARENT_VARIABLE: str(os.getpid())}
        self.signals = SignalForwarder()

    def run(self, python_command: Sequence[str]) -> int:
        """Return the job's exit code. The command is passed whole, so Python's own options and -m hold."""
        python, *rest = python_command
        torchrun = [sys.executable, "-m", "paceline.loopback", *self._options, "--no-python"]
        command = [*torchrun, "--", python, "-u", *rest]
        return self.signals.run(command, env=self._environment, cwd=starting_folder())


def base_command() -> list[str] | None:
    """Return this process's command with its config file and no overrides, or None without a script."""
    command, arguments = own_command(), sys.argv[1:]
    return command and [*command[: len(command) - len(arguments)], *config_flags(arguments)]


def job_command(base: Sequence[str], overrides: Sequence[str]) -> list[str]:
    # The config file may set the mode too.
    return [*base, *overrides, "hydra.mode=RUN"]


def run_dir_override(folder: Path) -> str:
    return "run_dir=" + quoted(str(folder).replace("${", r"\${"))


def new_sweep_folder() -> Path:
    parent = Path("outputs").absolute()
    try:
        parent.mkdir(exist_ok=True)
        return next(filter(try_mkdir, numbered_paths(parent, time.strftime("sweep-%Y-%m-%d_%H-%M-%S"))))
    except OSError as error:
        raise unwritable("outputs", error) from None


def job_name(swept: Sequence[str]) -> str:
    """Name a job's folder, as in `sync.every-10_lr-0.1`.

    The name has no job number, so it lasts when the sweep gains or loses values.
    """
    exact = "_".join(override.lstrip("+").replace("=", "-", 1) for override in swept) or "job"
    # These characters need no quotes, in a shell or in an override.
    name = re.sub(r"[^\w.+-]+", "-", exact, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    if name == exact:
        return name
    return f"{name.strip('-')}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:8]}"

"""Defines `@paceline.main`, which composes the config with Hydra and calls the function inside a `Run`."""

import argparse
import contextlib
import functools
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, ListConfig, OmegaConf, read_write
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

import hydra
from paceline.autotune.trial import own_command
from paceline.config import Config, from_mapping, to_mapping
from paceline.distributed.launch import Launch, tell_torchrun
from paceline.errors import ConfigError, PacelineError
from paceline.hydra.composition import Composition, ConfigWarning
from paceline.hydra.errors import check_own_keys, explain, is_config_error
from paceline.hydra.overrides import check_overrides, quote_override, rewrite_arguments
from paceline.hydra.sources import register_presets, replacing_file_sources
from paceline.hydra.sweep import Sweep, base_command, job_command, write_result
from paceline.report.html import is_notebook
from paceline.run import Run
from paceline.runtime.startup import Origin
from paceline.settings import AUTO, flatten
from paceline.sync.rules import SyncRule, rules_by_name

log = logging.getLogger(__name__)

Task = Callable[[Run, Any], Any]


class SweepGuard(Callback):
    """Refuses a sweep under torchrun, and quotes the axes that a config file gives.

    Hydra calls it however a sweep was asked for, and before it makes the sweep's folder.
    """

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        error = ConfigError(
            "--multirun under torchrun would sweep on each rank separately. Sweep under plain python, which "
            "starts one torchrun for each job: python SCRIPT --multirun hydra/launcher=torchrun KEY=A,B"
        )
        if tell_torchrun(error) or Launch.read().size > 1:
            # Hydra turns a callback's Exception into a warning.
            raise _exit_for(error)
        expand_homes(config.hydra.sweep)
        axes = config.hydra.sweeper.get("params") or {}
        for key, value in cast(Any, OmegaConf.to_container(OmegaConf.create(axes))).items():
            if isinstance(value, str):
                axes[key] = quote_override(f"{key}={value}").partition("=")[2]


@dataclass(frozen=True)
class EntryPoint:
    """A `train(run, cfg)`, and where its config comes from."""

    task: Task
    folder: Path
    config_path: str | None
    config_name: str

    @classmethod
    def of(cls, task: Task, config_path: str | None = None, config_name: str | None = None) -> "EntryPoint":
        code = getattr(inspect.unwrap(task), "__code__", None)
        file = "notebook" if is_notebook() else code.co_filename if code else sys.argv[0]
        return cls(task, Path(file).resolve().parent, config_path, config_name or "paceline")

    def run(self, given: Sequence[str]) -> None:
        """Hand over to Hydra, and turn its errors into ConfigErrors. The task's own errors pass unchanged."""
        arguments, command = rewrite_arguments(given, self.folder, self.config_path), base_command()
        register_presets()
        composition = Composition()
        errors: list[BaseException] = []

        @functools.wraps(self.task)
        def job(cfg: DictConfig) -> Any:
            try:
                return _run_job(self.task, cfg, command, composition.warnings)
            except Exception as error:
                errors.append(error)
                raise

        # The task function is all that Hydra hands from here to a launcher.
        vars(job)["sweep"] = sweep = Sweep(_config_of, command)
        try:
            with (
                _hydra_argv(arguments),
                _lazy_help_allowed(),
                replacing_file_sources(),
                composition.installed(),
            ):
                hydra.main(None, self.config_name, version_base="1.3")(job)()
        except Exception as error:
            if error in errors or not is_config_error(error):
                raise
            raise explain(error, arguments) from error
        sweep.end()


def main(
    config_path: str | None = None, config_name: str | None = None
) -> Callable[[Task], Callable[[], None]]:
    """Turn `train(run, cfg)` into a script's entry point, configured by Hydra overrides.

    `config_path` is a folder, relative to the script, and `config_name` a YAML file in it.
    A `PacelineError` ends the process with its message and exit code 1; other errors keep their traceback.
    """
    if callable(config_path):
        raise PacelineError("The decorator needs its brackets: write @paceline.main().")

    def decorate(task: Task) -> Callable[[], None]:
        entry = EntryPoint.of(task, config_path, config_name)

        def run_script() -> None:
            if is_notebook():
                # The kernel's own arguments are no overrides, and an exit would only hide the error.
                entry.run([])
                return
            try:
                entry.run(sys.argv[1:])
            except PacelineError as error:
                if os.environ.get("HYDRA_FULL_ERROR") == "1":
                    raise
                raise _exit_for(error) from None
            except Exception as error:
                tell_torchrun(error)
                raise

        functools.update_wrapper(run_script, task)
        vars(run_script)["entry"] = entry
        return run_script

    return decorate


def config_from(overrides: Iterable[str]) -> Config:
    """Serve `Config.from_overrides`. Hydra's global state is left alone, since the script may be using it."""
    arguments = [quote_override(each) for each in check_overrides(overrides)]
    register_presets()
    try:
        loader = ConfigLoaderImpl(create_config_search_path(None))
        cfg = loader.load_configuration("paceline", arguments, RunMode.RUN)
    except Exception as error:
        if not is_config_error(error):
            raise
        raise explain(error, arguments) from error
    written = cast(dict[str, Any], OmegaConf.to_container(cfg))
    config, chosen = _config_of(cfg), written.pop("hydra")["runtime"]["choices"]
    for message in [
        *check_own_keys(written),
        *(each.message for each in _lost_defaults(config.sync, chosen)),
    ]:
        log.warning("%s", message)
    return config


def _exit_for(error: PacelineError) -> SystemExit:
    # torchrun's summary comes last, and would only repeat the message.
    return SystemExit(1 if tell_torchrun(error) else f"{type(error).__name__}: {error}")


def _config_of(cfg: DictConfig) -> Config:
    try:
        # Only Paceline's keys are resolved, so a user's own may differ by rank or stay missing.
        resolved = {each.name: _resolve(cfg, each.name) for each in fields(Config) if each.name in cfg}
    except OmegaConfBaseException as error:
        raise explain(error) from error
    return from_mapping(resolved)


def _run_job(task: Task, cfg: DictConfig, command: list[str] | None, of_files: list[ConfigWarning]) -> Any:
    config, written = _config_of(cfg), cast(dict[str, Any], OmegaConf.to_container(cfg))
    warnings = [*of_files, *(ConfigWarning("config_key", message) for message in check_own_keys(written))]
    warnings += _lost_defaults(config.sync, HydraConfig.get().runtime.choices)
    run = Run._from(config, Origin(written, _command_of_this_job(command)))
    _write_back_parsed_values(cfg, config)
    with run:
        for kind, message in warnings:
            run._runtime.worker.findings.warn(kind, message, subject=message, on_all_ranks=True)
        if config.data.batch_size == AUTO:
            cfg.data.batch_size = run.batch_size
        try:
            result = task(run, cfg)
        except MissingMandatoryValue as error:
            raise explain(error) from error
        if run.rank == 0:
            write_result(run.dir, result)
    return result


def _lost_defaults(rule: SyncRule, choices: Mapping[str, str]) -> list[ConfigWarning]:
    """Warn if `sync.name` has chosen a rule, which then has the defaults of the one that `sync=` chose."""
    chosen = rules_by_name().get(choices.get("sync", ""))
    if chosen is None or chosen is type(rule):
        return []
    theirs, own = ({each.name: each.default for each in fields(kind)} for kind in (chosen, rule))
    lost = [
        f"sync.{key}={value}"
        for key, value in theirs.items()
        if getattr(rule, key, None) == value != own.get(key, value)
    ]
    message = (
        f"sync.name={rule.name} has kept {' and '.join(lost)} from sync={chosen.name}. For the rule's own "
        f"defaults, write sync={rule.name}, or `override sync: {rule.name}` in the defaults list."
    )
    return [ConfigWarning("config_order", message)] if lost else []


def _write_back_parsed_values(cfg: DictConfig, config: Config) -> None:
    """Put the parsed values into `cfg`, so that the script sees `fp16` where the user wrote `FP16`."""
    for key, value in flatten(to_mapping(config)).items():
        if "." in key and OmegaConf.is_interpolation(cfg, key.partition(".")[0]):
            continue  # The group is another key's value, which is the user's own.
        is_plain = isinstance(value, str | int | float | None)
        if is_plain and repr(OmegaConf.select(cfg, key, default=value)) != repr(value):
            OmegaConf.update(cfg, key, value)
    expand_homes(cfg)


def _resolve(cfg: DictConfig, key: str) -> Any:
    value = cfg[key]
    if key == "data" and isinstance(value, DictConfig):
        return {name: value[name] for name in to_mapping(Config())["data"] if name in value}
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _command_of_this_job(command: list[str] | None) -> list[str] | None:
    """Return the command for this job's trials. A sweep's own command line holds every job's overrides."""
    job = HydraConfig.get()
    if command is None or job.mode != RunMode.MULTIRUN:
        return own_command()
    given = cast(dict[str, list[str]], OmegaConf.to_container(job.overrides))
    return job_command(command, [*given["hydra"], *given["task"]])


@contextlib.contextmanager
def _hydra_argv(arguments: list[str]) -> Iterator[None]:
    """Give Hydra these arguments, and make it raise its errors.

    By default it prints an error and exits, and torchrun's summary never sees it.
    """
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        os.environ.pop("HYDRA_FULL_ERROR", None)
        if full_error is not None:
            os.environ["HYDRA_FULL_ERROR"] = full_error


@contextlib.contextmanager
def _lazy_help_allowed() -> Iterator[None]:
    """Let Hydra 1.3 build its parser on Python 3.14, whose argparse refuses a help that is not a string."""
    parser: Any = argparse.ArgumentParser
    if check := getattr(parser, "_check_help", None):
        parser._check_help = lambda self, action: isinstance(action.help, str) and check(self, action)
    try:
        yield
    finally:
        if check:
            del parser._check_help


def expand_homes(node: DictConfig | ListConfig) -> None:
    """Expand `~/` at the start of every value.

    A shell does this for `run_dir=~/x`, but not for `data.path=~/x`, and nothing does it for a file.
    """
    written = OmegaConf.to_container(node)
    for key, value in written.items() if isinstance(written, dict) else enumerate(written or []):
        if isinstance(value, dict | list):
            expand_homes(node[key])  # type: ignore[index]
        elif isinstance(value, str) and re.match(r"~[\w.-]*/", value):
            with read_write(node):
                node[key] = os.path.expanduser(value)  # type: ignore[index]

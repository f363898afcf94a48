"""`@paceline.main`: Hydra composes the config, and the function runs inside a `Run`."""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException, HydraException
from hydra.experimental.callback import Callback
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from paceline.config import Config, flatten, from_mapping, rule_to_mapping, to_mapping
from paceline.errors import ConfigError, PacelineError
from paceline.lifecycle import Origin
from paceline.run import Run
from paceline.settings import AUTO, suggest
from paceline.sizing.trial import own_command
from paceline.sweep.command import job_command
from paceline.sweep.jobs import Sweep
from paceline.sync.rule import rules_by_name
from paceline.world.launch import Launch, tell_torchrun

Task = Callable[[Run, Any], Any]


class PacelinePresets(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("paceline", "pkg://paceline.configs")


class SweepGuard(Callback):
    """Hydra calls it however a sweep was asked for, and before it makes the sweep's folder."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        error = ConfigError(
            "--multirun under torchrun would sweep on each rank separately. Sweep under plain python, which "
            "starts one torchrun for each job: python SCRIPT --multirun hydra/launcher=torchrun KEY=A,B"
        )
        if tell_torchrun(error) or Launch.read().size > 1:
            # Hydra turns a callback's Exception into a warning.
            raise _exit_for(error)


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
        def launch() -> None:
            try:
                _compose_and_run(task, config_path, config_name or "paceline")
            except PacelineError as error:
                if os.environ.get("HYDRA_FULL_ERROR") == "1":
                    raise
                raise _exit_for(error) from None
            except Exception as error:
                tell_torchrun(error)
                raise

        return functools.update_wrapper(launch, task)

    return decorate


def _exit_for(error: PacelineError) -> SystemExit:
    # torchrun's summary comes last, and would only repeat the message.
    return SystemExit(1 if tell_torchrun(error) else f"{type(error).__name__}: {error}")


def _compose_and_run(task: Task, config_path: str | None, config_name: str) -> None:
    arguments = _without_local_rank(sys.argv[1:])
    _register_configs()
    errors: list[BaseException] = []

    if config_path is not None and not config_path.startswith("pkg://"):
        # Hydra would take it for a package if the function is imported from another file.
        config_path = str(Path(inspect.getfile(inspect.unwrap(task))).resolve().parent / config_path)

    @functools.wraps(task)
    def job(cfg: DictConfig) -> Any:
        try:
            return _run_job(task, cfg)
        except Exception as error:
            errors.append(error)
            raise

    # The task function is all that Hydra hands from here to a launcher.
    vars(job)["sweep"] = sweep = Sweep(_config_of)
    try:
        with _hydra_raising(arguments):
            hydra.main(config_path, config_name, version_base="1.3")(job)()
    except (HydraException, CompactHydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        if error in errors:
            raise
        raise _explain(error) from error
    sweep.end()


def _config_of(cfg: DictConfig) -> Config:
    try:
        # Only Paceline's keys are resolved, so a user's own may differ by rank or stay missing.
        resolved = {each.name: _resolve(cfg, each.name) for each in fields(Config) if each.name in cfg}
    except OmegaConfBaseException as error:
        raise _explain(error) from error
    return from_mapping(resolved)


def _run_job(task: Task, cfg: DictConfig) -> Any:
    run = Run(_config_of(cfg))
    run._origin = Origin(cast(dict[str, Any], OmegaConf.to_container(cfg)), _command_of_this_job())
    with run:
        if cfg.data.batch_size == AUTO:
            cfg.data.batch_size = run.batch_size
        return task(run, cfg)


def _resolve(cfg: DictConfig, key: str) -> Any:
    value = cfg[key]
    if key == "data" and isinstance(value, DictConfig):
        return {name: value[name] for name in to_mapping(Config())["data"] if name in value}
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _register_configs() -> None:
    Plugins.instance().register(PacelinePresets)
    store = ConfigStore.instance()
    # Plain mappings leave room for a user's own keys. The dataclasses check the types, with better messages.
    store.store("paceline_keys", {key: value for key, value in to_mapping(Config()).items() if key != "sync"})
    for name, rule in rules_by_name().items():
        defaults = {each.name: _default_of(each) for each in fields(rule)}
        store.store(name, rule_to_mapping(rule, defaults), group="sync")


def _default_of(field: Field[Any]) -> Any:
    if field.default_factory is not MISSING:
        return field.default_factory()
    return "???" if field.default is MISSING else field.default


def _command_of_this_job() -> list[str] | None:
    """In a sweep, the command line holds every job's overrides, and a trial needs only this job's."""
    job = HydraConfig.get()
    if job.mode != RunMode.MULTIRUN:
        return own_command()
    given = cast(dict[str, list[str]], OmegaConf.to_container(job.overrides))
    return job_command([*given["hydra"], *given["task"]])


def _without_local_rank(arguments: list[str]) -> list[str]:
    """torch.distributed.launch adds this flag, in either spelling, and Hydra would refuse it."""
    flags = ("--local-rank", "--local_rank")
    return [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if word.partition("=")[0] not in flags and before not in flags
    ]


@contextlib.contextmanager
def _hydra_raising(arguments: list[str]) -> Iterator[None]:
    """By default Hydra prints an error and exits, and torchrun's summary never sees it."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        os.environ.pop("HYDRA_FULL_ERROR", None)
        if full_error is not None:
            os.environ["HYDRA_FULL_ERROR"] = full_error


def _explain(error: Exception) -> ConfigError:
    text = str(error).partition("Config search path:")[0].strip()
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", text):
        key, known = unknown[1], flatten(to_mapping(Config()))
        if key.partition(".")[0] == "sync":
            return ConfigError(f"{key} is not a key of this sync rule. {_rule_advice(key)}")
        advice = suggest(key, known)
        if not advice.startswith("Did you mean"):
            advice = "See the keys with --cfg job."
        return ConfigError(
            f"{key} is not a key of the config. {advice} To add a key of your own, write +{key}=..."
        )
    if missing := re.search(r"Could not find 'sync/([^']+)'", text):
        return ConfigError(f"sync={missing[1]} is not a rule. {suggest(missing[1], rules_by_name())}")
    cause = f" ({error.__cause__})" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return ConfigError(f"The config cannot be read: {text}{cause}")


def _rule_advice(key: str) -> str:
    keys = {name: [f"sync.{each.name}" for each in fields(rule)] for name, rule in rules_by_name().items()}
    if owners := [f"sync={name}" for name in keys if key in keys[name]]:
        return f"It belongs to {' and '.join(owners)}."
    return suggest(key, {key for names in keys.values() for key in names})

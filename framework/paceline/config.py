"""The whole config, gathered from each part's own dataclass."""

import importlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from os import PathLike, fsencode, fspath
from types import NoneType
from typing import Any, get_args

from paceline.autotune.trial import Trial
from paceline.checkpoint.store import CheckpointConfig
from paceline.data.sharding import DataConfig
from paceline.distributed.device import check_device
from paceline.errors import ConfigError
from paceline.memory.config import MemoryConfig
from paceline.settings import check_choice, check_integer, check_number, suggest, user_path
from paceline.sync.rules import Average, NoSync, SyncRule, rules_by_name
from paceline.train.stopping import StopConfig

DEFAULTS_ADVICE = (
    "Start your file with `defaults: [paceline, _self_]`, or add paceline to the defaults that it has."
)
_GROUPS: dict[str, Any] = {
    "data": DataConfig,
    "memory": MemoryConfig,
    "checkpoint": CheckpointConfig,
    "stop": StopConfig,
}
_PRECISIONS = {"float32": "fp32", "32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


@dataclass(kw_only=True)
class Config:
    """Every key of docs/config.md. Values are checked when it is made, and again when a run starts."""

    run_dir: str | PathLike[str] | None = None
    seed: int = 0
    timeout_s: float = 600.0
    device: str = "auto"
    backend: str = "auto"
    precision: str = "fp32"
    clip_norm: float | None = None
    sync: SyncRule = field(default_factory=Average)
    data: DataConfig = field(default_factory=DataConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    stop: StopConfig = field(default_factory=StopConfig)

    def __post_init__(self) -> None:
        if self.run_dir is not None:
            self.run_dir = _check_run_dir(self.run_dir)
        self.seed = check_integer("seed", self.seed, least=0, most=2**64 - 1)
        self.timeout_s = check_number("timeout_s", self.timeout_s, above=0)
        self.device = check_device(self.device)
        self.backend = check_choice("backend", self.backend, ("auto", "nccl", "gloo"))
        self.precision = check_choice("precision", self.precision, ("fp32", "bf16", "fp16"), _PRECISIONS)
        if self.clip_norm is not None:
            self.clip_norm = check_number("clip_norm", self.clip_norm, above=0)
        for key, kind in {"sync": SyncRule, **_GROUPS}.items():
            value = getattr(self, key)
            if key == "sync" and isinstance(value, str):
                value = {"name": value}
            if isinstance(value, Mapping):
                value = _build_group(key, value)
            if not isinstance(value, kind):
                example = "Average(every=10)" if key == "sync" else f"{kind.__name__}(...)"
                raise ConfigError(
                    f"{key}={value!r} is not a {kind.__name__}. In Python, give paceline.{example}."
                )
            # The copy is checked, so a value assigned after the group was made is too.
            setattr(self, key, replace(value))

    @classmethod
    def from_overrides(cls, overrides: Iterable[str]) -> "Config":
        """Return the config that these strings would give on the command line, as `["sync=diloco"]` does."""
        # Hydra loads only if it is used.
        config: Config = importlib.import_module("paceline.hydra.entry").config_from(overrides)
        return config


def _check_run_dir(value: object) -> str:
    name = fspath(value) if isinstance(value, PathLike) else str(value)
    try:
        fsencode(name)
    except UnicodeEncodeError:
        raise ConfigError(f"run_dir={name} has letters that this locale lacks. Set PYTHONUTF8=1.") from None
    if str(user_path(name)).startswith("~"):
        raise ConfigError(
            f"run_dir={name} starts with ~ and a name that is no user's. Write ~/ for your home folder."
        )
    return name


def to_mapping(config: Config) -> dict[str, Any]:
    """The config as config.yaml holds it."""
    mapping = {
        key: _fields(value) if is_dataclass(value) else value for key, value in _fields(config).items()
    }
    return mapping | {"sync": {"name": config.sync.name, **mapping["sync"]}}


def rule_named(name: object) -> type[SyncRule]:
    rules = rules_by_name()
    return rules[check_choice("sync", name, tuple(rules))]


def from_mapping(mapping: Mapping[str, Any]) -> Config:
    """Keys at the top and in `data` that Paceline does not know are the user's own."""
    missing = [key for key in _names(Config) if key not in mapping]
    if missing:
        raise ConfigError(f"The config has no {missing[0]}. {DEFAULTS_ADVICE}")
    values = {key: mapping[key] for key in _names(Config)}
    for key in ("sync", *_GROUPS):
        if not isinstance(values[key], Mapping):
            fix = (
                f"Choose a rule in the defaults list: `- override sync: {values[key]}`."
                if key == "sync"
                else ""
            )
            raise ConfigError(
                f"{key} is a group of keys, but it is set to {values[key]!r}. {fix or 'Set its keys.'}"
            )
    values["data"] = {key: value for key, value in values["data"].items() if key in _names(DataConfig)}
    # A folder may be called none, as under run_dir=${sync.name}.
    return Config(**_with_nones(Config, values) | {"run_dir": values["run_dir"]})


def for_trial(config: Config, trial: Trial) -> Config:
    """One device with no sync, that writes nothing of the run's."""
    limit, claim = (size and f"{size}B" for size in (trial.limit_bytes, trial.preallocate_bytes))
    memory = MemoryConfig(
        limit=limit or config.memory.limit, preallocate=claim or None, budget=config.memory.budget
    )
    if trial.purpose != "baseline":
        memory.shard, memory.offload_optimizer = config.memory.shard, config.memory.offload_optimizer
    stop = StopConfig(max_steps=None if trial.purpose == "calibration" else config.stop.max_steps)
    device = trial.device or config.device
    return replace(
        config,
        run_dir=trial.folder,
        device=device,
        sync=NoSync(),
        memory=memory,
        checkpoint=CheckpointConfig(),
        stop=stop,
    )


def _build_group(group: str, mapping: Mapping[str, Any]) -> Any:
    values = dict(mapping)
    kind = rule_named(values.pop("name", Average.name)) if group == "sync" else _GROUPS[group]
    for key in values:
        if key not in _names(kind):
            of_rule = f" of sync={kind.name}" if group == "sync" else ""
            known = [f"{group}.{name}" for name in _names(kind)]
            raise ConfigError(f"{group}.{key} is not a key{of_rule}. {suggest(f'{group}.{key}', known)}")
    return kind(**_with_nones(kind, values))


def _with_nones(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """YAML and Hydra know only `null`, and people write `none` too."""
    optional = [each.name for each in fields(kind) if NoneType in get_args(each.type)]
    return {
        key: None if key in optional and str(value).lower() == "none" else value
        for key, value in values.items()
    }


def _names(kind: Any) -> Iterable[str]:
    return [each.name for each in fields(kind)]


def _fields(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in _names(instance)}

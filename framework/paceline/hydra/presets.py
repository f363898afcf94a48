"""Offers Paceline's keys and rules to Hydra."""

from dataclasses import MISSING, Field, fields
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from paceline.config import Config, rule_named, to_mapping
from paceline.settings import find_choice
from paceline.sync.rules import SyncRule, rules_by_name


class PacelinePresets(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("paceline", "pkg://paceline.configs")
        # Under this name it comes after --config-dir, as Hydra's store does.
        search_path.append("schema", f"{RuleSource.scheme()}://")


class RuleSource(ConfigSource):
    """The rules under other spellings, such as `DiLoCo`, which Hydra's store would not find."""

    @staticmethod
    def scheme() -> str:
        return "paceline-rules"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "sync")

    def is_config(self, config_path: str) -> bool:
        group, _, name = config_path.partition("/")
        return group == "sync" and find_choice(name, rules_by_name()) not in (None, name)

    def load_config(self, config_path: str) -> ConfigResult:
        keys = _keys_of(rule_named(config_path.partition("/")[2]))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(keys), {"package": None})

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        kind, names = (ObjectType.CONFIG, rules_by_name()) if config_path else (ObjectType.GROUP, ["sync"])
        return sorted(names) if results_filter in (None, kind) else []


def register_presets() -> None:
    for plugin in (PacelinePresets, RuleSource):
        Plugins.instance().register(plugin)
    # A plain mapping leaves room for a user's own keys. The dataclasses check types, with better messages.
    keys = {key: value for key, value in to_mapping(Config()).items() if key != "sync"}
    ConfigStore.instance().store("paceline_keys", keys)
    # A user's sync/diloco.yaml is laid over the stored config of that name.
    for name, rule in rules_by_name().items():
        ConfigStore.instance().store(name, _keys_of(rule), group="sync")


def _keys_of(rule: type[SyncRule]) -> dict[str, Any]:
    return {"name": rule.name} | {each.name: _default_of(each) for each in fields(rule)}


def _default_of(field: Field[Any]) -> Any:
    if field.default_factory is not MISSING:
        return field.default_factory()
    return "???" if field.default is MISSING else field.default

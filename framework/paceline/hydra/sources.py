"""Supplies Hydra's configs: Paceline's defaults, its sync rules, and the user's YAML files."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins import file_config_source, importlib_resources_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from paceline.config import Config, rule_named, to_mapping
from paceline.errors import ConfigError
from paceline.hydra.yaml_file import (
    Misreading,
    clarify_numbers,
    find_misreadings,
    named_stream,
    parse,
    read_config,
)
from paceline.settings import find_choice
from paceline.sync.rules import SyncRule, rules_by_name


class PacelinePresets(SearchPathPlugin):
    """Adds Paceline's own configs to Hydra's search path."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("paceline", "pkg://paceline.configs")
        # Under this name it comes after --config-dir, as Hydra's store does.
        search_path.append("schema", f"{RuleSource.scheme()}://")


class RuleSource(ConfigSource):
    """Finds the sync rules under other spellings, such as `DiLoCo`, which Hydra's store would not."""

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
    """Register Paceline's keys and every known sync rule with Hydra."""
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


@dataclass
class FileResult(ConfigResult):
    """A user's config file, with what `Composition` checks once it knows where the file's keys go."""

    name: str = ""
    value_count: int = 0
    misreadings: Sequence[Misreading] = ()


def _load(source: ConfigSource, file: Traversable, config_path: str) -> FileResult:
    text, name = read_config(file), str(file)
    root, count = parse(text, name)
    try:
        header = source._get_header_dict(text)
        # Hydra's own keys hold sweeps, such as `seed: 1,2`.
        if not (config_path.startswith("hydra/") or (header["package"] or "").partition(".")[0] == "hydra"):
            # A package's file is not the user's to mend.
            text = clarify_numbers(text, root, name, refuse_commas=source.scheme() == "file")
        misreadings = list(find_misreadings(root, name))
        config = OmegaConf.load(named_stream(text, name))
    except ConfigError:
        raise
    except (ValueError, KeyError) as error:  # From a header, or a value that does not fit its tag.
        raise ConfigError(f"{name} cannot be read: {error}") from error
    return FileResult(
        source.provider,
        source.full_path(),
        config,
        header,
        name=name,
        value_count=count,
        misreadings=misreadings,
    )


# A launcher's workers register Hydra's sources again, and refuse a replacement with another name.
class FileConfigSource(file_config_source.FileConfigSource):
    """Reads and checks a user's YAML file, however an editor saved it.

    Hydra's own source reads only UTF-8, and misses a `# @package` line that follows a byte-order mark.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        return _load(self, Path(self.path, self._normalize_file_name(config_path)), config_path)

    @staticmethod
    def _normalize_file_name(filename: str) -> str:
        return filename if filename.lower().endswith((".yaml", ".yml")) else f"{filename}.yaml"


class ImportlibResourcesConfigSource(importlib_resources_config_source.ImportlibResourcesConfigSource):
    """Reads and checks a YAML file in a user's `pkg://` package."""

    def load_config(self, config_path: str) -> ConfigResult:
        if self.provider in ("hydra", "paceline"):
            return super().load_config(config_path)
        return _load(self, resources.files(self.path) / self._normalize_file_name(config_path), config_path)


@contextlib.contextmanager
def replacing_file_sources() -> Iterator[None]:
    """Make Hydra read files with our two sources inside the block.

    Hydra has no public way to replace a source, and a new scheme would not reach --config-dir.
    """
    sources = SourcesRegistry.instance().types
    before = {scheme: sources[scheme] for scheme in ("file", "pkg")}
    sources.update(file=FileConfigSource, pkg=ImportlibResourcesConfigSource)
    try:
        yield
    finally:
        sources.update(before)

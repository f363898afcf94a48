"""Supplies Hydra's configs: Paceline's defaults, its sync rules, and the user's YAML files."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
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
from paceline.settings import find_choice
from paceline.sync.rules import SyncRule, rules_by_name

_NUMERAL = re.compile(r"[-+.]?\d[\d._:eE+-]*")
_ODD_SPACE = re.compile(r"( *|.*[:-] *)[\t\N{NO-BREAK SPACE}]")
# A decimal comma, or commas between thousands. `0,1,2` is neither, and so is text.
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+|(,\d{3})+(\.\d+)?)([eE][-+]?\d+)?(?=[ \t]*(,(?!\d)|[}#\n]|$))")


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


# A launcher's workers register Hydra's sources again, and refuse a replacement with another name.
class FileConfigSource(file_config_source.FileConfigSource):
    """Reads a user's YAML file, however an editor saved it, and refuses ambiguous numbers.

    Hydra's own source reads only UTF-8, and misses a `# @package` line that follows a byte-order mark.
    """

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_config(path)
        header = self._get_header_dict(text)
        # Hydra's own keys hold sweeps, such as `seed: 1,2`.
        if not (config_path.startswith("hydra/") or (header["package"] or "").partition(".")[0] == "hydra"):
            text = _check_and_quote_values(text, path)
        config = OmegaConf.load(_named_stream(text, path))
        return ConfigResult(self.provider, self.full_path(), config, header)

    @staticmethod
    def _normalize_file_name(filename: str) -> str:
        return filename if filename.lower().endswith((".yaml", ".yml")) else f"{filename}.yaml"


@contextlib.contextmanager
def replacing_file_source() -> Iterator[None]:
    """Make Hydra read files with our `FileConfigSource` inside the block.

    Hydra has no public way to replace a source, and a new scheme would not reach --config-dir.
    """
    sources, scheme = SourcesRegistry.instance().types, FileConfigSource.scheme()
    sources[scheme], before = FileConfigSource, sources[scheme]
    try:
        yield
    finally:
        sources[scheme] = before


def read_config(path: Path) -> str:
    """Return a file's text, from UTF-8 or UTF-16 and with any line endings."""
    try:
        raw = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path} is not UTF-8 or UTF-16, at line {line}. Save it as UTF-8.") from None


def quote_numeric_run_dir(key: str, word: str) -> str:
    """Quote a `run_dir` that looks like a number, and return any other word as it is."""
    # 2025.10 would name the folder 2025.1.
    return f"'{word}'" if key == "run_dir" and _NUMERAL.fullmatch(word) else word


def _named_stream(text: str, path: Path) -> io.StringIO:
    """Wrap the text in a stream with the file's name, which YAML's errors then give."""
    stream = io.StringIO(text)
    stream.name = str(path)
    return stream


def _parse(text: str, path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(_named_stream(text, path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # YAML may take such a line for text, and notice only at the next.
        last = error.problem_mark.line + 1 if error.problem_mark else 0
        for number, line in enumerate(text.split("\n")[:last], start=1):
            if number >= last - 1 and _ODD_SPACE.match(line):
                raise ConfigError(
                    f"{path} has a tab or a no-break space at line {number}. Put plain spaces there."
                ) from error
        raise


def _check_and_quote_values(text: str, path: Path) -> str:
    """Refuse a number with a comma, and return the text with a numeric `run_dir` quoted."""
    values = _unquoted_values(_parse(text, path), "", set())
    for key, node, is_listed in reversed(list(values)):
        start, end = node.end_mark.index - len(node.value), node.end_mark.index
        # The text is searched, because inside braces YAML has already split the number at its comma.
        if not is_listed and (number := _WITH_COMMA.match(text, start)):
            raise ConfigError(
                f"{key}: {number[0]} is ambiguous, in {path} at line {node.end_mark.line + 1}. Write a "
                "number with a point and no comma, as in 0.9 or 1000, a list in [ ], or text in quotes."
            )
        if (word := quote_numeric_run_dir(key, node.value)) != node.value:
            text = text[:start] + word + text[end:]
    return text


def _unquoted_values(
    node: yaml.Node | None, key: str, seen: set[yaml.Node], is_listed: bool = False
) -> Iterator[tuple[str, yaml.ScalarNode, bool]]:
    """Yield each unquoted value's dotted key, its node, and whether it is in [ ], where commas separate."""
    if node is None or node in seen or key == "hydra":
        return
    seen.add(node)
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            yield from _unquoted_values(value, f"{key}.{name.value}".removeprefix("."), seen)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from _unquoted_values(value, key, seen, is_listed=bool(node.flow_style))
    elif isinstance(node, yaml.ScalarNode) and node.style is None and node.value:
        yield key, node, is_listed

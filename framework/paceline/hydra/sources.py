"""Supplies Hydra's configs: Paceline's defaults, its sync rules, and the user's YAML files."""

import contextlib
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, fields, replace
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source, importlib_resources_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from yaml.constructor import SafeConstructor

from paceline.config import Config, rule_named, to_mapping
from paceline.errors import ConfigError
from paceline.hydra.limits import MAX_FILE_BYTES, SIZE_ADVICE, count_values
from paceline.settings import find_choice, format_bytes
from paceline.sync.rules import SyncRule, rules_by_name

_NUMERAL = re.compile(r"[-+.]?\d[\d._:eE+-]*")
_ODD_SPACE = re.compile(r"( *|.*[:-] *)[\t\N{NO-BREAK SPACE}]")
# A decimal comma, or commas between thousands. `0,1,2` is neither, and so is text.
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+|(,\d{3})+(\.\d+)?)([eE][-+]?\d+)?(?=[ \t]*(,(?!\d)|[}#\n]|$))")
_LEADING_ZERO = re.compile(r"[-+]?0[0-7_]+")
# YAML 1.1 takes `-.5` and `.5e3` for text.
_BARE_POINT = re.compile(r"[-+]?\.\d+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Misreading:
    """A word such as `010`, `12:30` or `off`, which is text on the command line and `value` in a file."""

    key: str
    word: str
    value: object
    place: str
    # The warning. A flag such as `off` has none, since it is usually meant as one.
    problem: str | None
    is_key: bool = False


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


def read_config(path: Traversable) -> str:
    """Return a file's text, from UTF-8 or UTF-16 and with any line endings."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over the limit of {format_bytes(MAX_FILE_BYTES)}. {SIZE_ADVICE}")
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


def named_stream(text: str, path: str) -> io.StringIO:
    """Wrap the text in a stream with the file's name, which YAML's errors then give."""
    stream = io.StringIO(text)
    stream.name = path
    return stream


def parse(text: str, path: str) -> tuple[yaml.Node | None, int]:
    """Return the file's root node and its number of keys and values, if it is within the limits."""
    try:
        count = count_values(yaml.parse(named_stream(text, path), yaml.SafeLoader), path)
        root = yaml.compose(named_stream(text, path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # YAML may take such a line for text, and notice only at the next.
        last = error.problem_mark.line + 1 if error.problem_mark else 0
        for number, line in enumerate(text.split("\n")[:last], start=1):
            if number >= last - 1 and _ODD_SPACE.match(line):
                raise ConfigError(
                    f"{path} has a tab or a no-break space at line {number}. Put plain spaces there."
                ) from error
        raise
    # OmegaConf would parse the text inside once more, with no limits.
    if isinstance(root, yaml.ScalarNode) and _kind(root) != "null":
        raise ConfigError(f"{path} has no keys. Write each as `key: value`, with a space after the colon.")
    return root, count


def clarify_numbers(text: str, root: yaml.Node | None, path: str, refuse_commas: bool) -> str:
    """Refuse a number with a comma, quote a numeric `run_dir`, and respell floats such as `-.5`."""
    values = _unquoted_values(root, "", set())
    for key, node, is_listed in reversed(list(values)):
        start, end = node.end_mark.index - len(node.value), node.end_mark.index
        # The text is searched, because inside braces YAML has already split the number at its comma.
        if refuse_commas and not is_listed and (number := _WITH_COMMA.match(text, start)):
            raise ConfigError(
                f"{key}: {number[0]} is ambiguous, in {path} at line {node.end_mark.line + 1}. Write a "
                "number with a point and no comma, as in 0.9 or 1000, a list in [ ], or text in quotes."
            )
        word = quote_numeric_run_dir(key, node.value)
        if (
            _kind(node) == "str"
            and _BARE_POINT.fullmatch(word)
            and "!" not in text[node.start_mark.index : end]
        ):
            word = word.replace(".", "0.")
        if word != node.value:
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


def find_misreadings(node: yaml.Node | None, path: str, key: str = "") -> Iterator[Misreading]:
    """Yield the words that YAML reads otherwise than the command line does, and refuse a repeated key."""
    if isinstance(node, yaml.MappingNode):
        yield from _repeated_keys(node, path, key)
        for name, value in _pairs(node).values():
            inner = f"{key}.{name.value}".removeprefix(".")
            for found in find_misreadings(name, path, inner):
                problem = f"The key {found.word} is read as {found.value}, in {found.place}."
                yield replace(found, problem=f"{problem} For text, write '{found.word}'.", is_key=True)
            yield from find_misreadings(value, path, inner)
    elif isinstance(node, yaml.SequenceNode):
        for value in node.value:
            yield from find_misreadings(value, path, key)
    elif isinstance(node, yaml.ScalarNode) and _kind(node) in ("bool", "int", "float"):
        word, place = node.value, _place(node, path)
        if word.lower() in ("yes", "no", "on", "off"):
            yield Misreading(key, word, _value(node), place, problem=None)
        elif ":" in word or (_LEADING_ZERO.fullmatch(word) and _value(node) != int(word.replace("_", ""))):
            number, base = _value(node), 60 if ":" in word else 8
            problem = (
                f"{key}: {word} is read as {number}, in {place}, because YAML takes it for a number in base "
                f"{base}. Write the number in plain digits with no leading zero, or '{word}' for text."
            )
            yield Misreading(key, word, number, place, problem)


def _repeated_keys(node: yaml.MappingNode, path: str, key: str) -> Iterator[Misreading]:
    lines: dict[tuple[str, str], int] = {}
    for name, _ in node.value:
        if not isinstance(name, yaml.ScalarNode) or _kind(name) == "merge":
            continue
        inner, place = f"{key}.{name.value}".removeprefix("."), _place(name, path)
        if first := lines.get((name.tag, name.value)):
            problem = f"{inner} is a duplicate key, in {place} and at line {first}. Keep one, or join them."
            if _kind(name) == "str":
                raise ConfigError(problem)
            # OmegaConf accepts a repeated number, so a program may depend on that.
            yield Misreading(inner, name.value, name.value, place, f"{problem} The last counts.", is_key=True)
        lines[name.tag, name.value] = name.start_mark.line + 1


def _pairs(node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Return each key's node and its value's, with those that a merge key (`<<`) brings in."""
    own, merged = {}, {}
    for name, value in node.value:
        if _kind(name) == "merge":
            for each in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                merged.update(_pairs(each) if isinstance(each, yaml.MappingNode) else {})
        elif isinstance(name, yaml.ScalarNode):
            own[name.value] = name, value
    return merged | own


def _kind(node: yaml.Node) -> str:
    return node.tag.rpartition(":")[2]


def _value(node: yaml.Node) -> object:
    return SafeConstructor().construct_document(node)


def _place(node: yaml.Node, path: str) -> str:
    return f"{path} at line {node.start_mark.line + 1}"

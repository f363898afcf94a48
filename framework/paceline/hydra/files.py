"""A user's YAML files, as editors save them and people write them."""

import contextlib
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from paceline.errors import ConfigError
from paceline.hydra.values import respelled

_ODD_SPACE = re.compile(r"( *|.*[:-] *)[\t\N{NO-BREAK SPACE}]")
# A decimal comma, or commas between thousands. `0,1,2` is neither, and so is text.
_WITH_COMMA = re.compile(r"[-+]?\d+(,\d+|(,\d{3})+(\.\d+)?)([eE][-+]?\d+)?(?=[ \t]*(,(?!\d)|[}#\n]|$))")


# A launcher's workers register Hydra's sources again, and refuse a replacement with another name.
class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's own reads only UTF-8, and misses a `# @package` line that follows a byte-order mark."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_config(path)
        header = self._get_header_dict(text)
        # Hydra's own keys hold sweeps, such as `seed: 1,2`.
        if not (config_path.startswith("hydra/") or (header["package"] or "").partition(".")[0] == "hydra"):
            text = _respell(text, path)
        config = OmegaConf.load(_named(text, path))
        return ConfigResult(self.provider, self.full_path(), config, header)

    @staticmethod
    def _normalize_file_name(filename: str) -> str:
        return filename if filename.lower().endswith((".yaml", ".yml")) else f"{filename}.yaml"


@contextlib.contextmanager
def in_place_of_hydras_reader() -> Iterator[None]:
    """Hydra has no public way to replace a source, and a new scheme would not reach --config-dir."""
    sources, scheme = SourcesRegistry.instance().types, FileConfigSource.scheme()
    sources[scheme], before = FileConfigSource, sources[scheme]
    try:
        yield
    finally:
        sources[scheme] = before


def read_config(path: Path) -> str:
    try:
        raw = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path} is not UTF-8 or UTF-16, at line {line}. Save it as UTF-8.") from None


def _named(text: str, path: Path) -> io.StringIO:
    """YAML's errors give the stream's name."""
    stream = io.StringIO(text)
    stream.name = str(path)
    return stream


def _parse(text: str, path: Path) -> yaml.Node | None:
    try:
        return yaml.compose(_named(text, path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # YAML may take such a line for text, and notice only at the next.
        last = error.problem_mark.line + 1 if error.problem_mark else 0
        for number, line in enumerate(text.split("\n")[:last], start=1):
            if number >= last - 1 and _ODD_SPACE.match(line):
                raise ConfigError(
                    f"{path} has a tab or a no-break space at line {number}. Put plain spaces there."
                ) from error
        raise


def _respell(text: str, path: Path) -> str:
    values = _unquoted_values(_parse(text, path), "", set())
    for key, node, is_listed in reversed(list(values)):
        start, end = node.end_mark.index - len(node.value), node.end_mark.index
        # The text is searched, because inside braces YAML has already split the number at its comma.
        if not is_listed and (number := _WITH_COMMA.match(text, start)):
            raise ConfigError(
                f"{key}: {number[0]} is ambiguous, in {path} at line {node.end_mark.line + 1}. Write a "
                "number with a point and no comma, as in 0.9 or 1000, a list in [ ], or text in quotes."
            )
        if (word := respelled(key, node.value)) != node.value:
            text = text[:start] + word + text[end:]
    return text


def _unquoted_values(
    node: yaml.Node | None, key: str, seen: set[yaml.Node], is_listed: bool = False
) -> Iterator[tuple[str, yaml.ScalarNode, bool]]:
    """Each one's dotted key, its node, and whether it stands in [ ], where commas part the items."""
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

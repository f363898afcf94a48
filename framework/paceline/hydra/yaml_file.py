"""Reads a YAML config file, and finds what YAML 1.1 reads otherwise than it was meant."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources.abc import Traversable

import yaml
from yaml.constructor import SafeConstructor

from paceline.errors import ConfigError
from paceline.hydra.limits import MAX_FILE_BYTES, SIZE_ADVICE, count_values
from paceline.settings import format_bytes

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

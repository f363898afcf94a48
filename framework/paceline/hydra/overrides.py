"""Rewrites the script's command line, so that Hydra reads it as it was meant."""

import argparse
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from paceline.errors import ConfigError
from paceline.hydra.limits import MAX_DEPTH, bracket_depth, too_deep
from paceline.hydra.yaml_file import quote_numeric_run_dir, read_config
from paceline.settings import user_path

_CONFIG_FLAGS = {"--config-name": "-cn", "--config-path": "-cp", "--config-dir": "-cd"}
_CALL = re.compile(r"(choice|range|interval|glob|sort|shuffle|tag|int|float|str|bool)\(")
# `lr==2`, or two overrides inside one pair of the shell's quotes.
_ANOTHER_OVERRIDE = re.compile(r"^=|\s[+~]*[\w.]+=")
_QUOTED = r"""\s*(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")"""


def rewrite_arguments(arguments: Sequence[str], script_folder: Path, config_path: str | None) -> list[str]:
    """Return the arguments with config paths resolved and overrides quoted.

    `config_path` is the script's own choice, which --config-path replaces.
    """
    flags, rest = _split(arguments)
    if config_path := flags.pop("--config-path", config_path):
        # Hydra would take a relative one for a package if the function is imported from another file.
        is_package = config_path.startswith("pkg://")
        flags["--config-path"] = config_path if is_package else str(script_folder / user_path(config_path))
    if "--config-dir" in flags:
        flags["--config-dir"] = str(user_path(flags["--config-dir"]))
    name = flags.get("--config-name", "")
    file, presets = user_path(name), flags.get("--config-path", "")
    if os.sep in name and (file.is_absolute() or (file.is_file() and not _names_its_package(presets, name))):
        # Hydra would take the folders for a group, and put all of the file's keys inside it.
        if os.path.isdir(presets):
            flags.setdefault("--config-dir", presets)
        flags |= {"--config-path": str(file.parent.absolute()), "--config-name": file.name}
    return [*_joined(flags), *(word if word.startswith("-") else quote_override(word) for word in rest)]


def check_overrides(overrides: object) -> list[str]:
    """Return the overrides that a script has given in Python, as a list."""
    is_listed = isinstance(overrides, Iterable) and not isinstance(overrides, str | Mapping)
    listed: list[Any] = list(cast(Iterable[Any], overrides)) if is_listed else [None]
    if not all(isinstance(each, str) for each in listed):
        raise ConfigError(
            f'{overrides!r} is not a list of overrides. Give one string for each, as in ["sync=diloco", '
            '"sync.every=20"].'
        )
    if flag := next((each for each in listed if each.startswith("-")), None):
        raise ConfigError(f"{flag} is not an override, which is written KEY=VALUE. Is it a mistyped flag?")
    return listed


def config_flags(arguments: Sequence[str]) -> list[str]:
    """Return the arguments that choose the config file."""
    return _joined({flag: value for flag, value in _split(arguments)[0].items() if flag in _CONFIG_FLAGS})


def quote_override(override: str) -> str:
    """Put quotes around the words that Hydra's grammar refuses, such as those with ~, accents or =."""
    key, equals, value = override.partition("=")
    # Brackets inside quotes are only text, unless they belong to an interpolation.
    brackets = value if "${" in value else re.sub(_QUOTED, "", value)
    if key.count(".") + 1 + bracket_depth(brackets) > MAX_DEPTH:
        raise too_deep(f"The override {override[:40]}...")
    if not _parses(value) and _parses(with_quotes := _map_words(value, _quoted_if_refused)):
        value = with_quotes
    return key + equals + _map_words(value, partial(quote_numeric_run_dir, key.lstrip("+")))


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _names_its_package(config_path: str, name: str) -> bool:
    """Whether the file has a `@package` line.

    Such a file was written for Hydra's own way with names, and its defaults lead from `config_path`.
    """
    file = Path(config_path, name)
    return bool(config_path) and file.is_file() and "@package" in read_config(file)


def _split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separate the flags that take a value from the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    # -c would otherwise pass for a short form of the other three.
    for flag, short in (_CONFIG_FLAGS | {"--cfg": "-c"}).items():
        parser.add_argument(flag, short, dest=flag)
    # Left among the rest, it would take the override that comes to stand after it for its value.
    parser.add_argument("--info", "-i", nargs="?", const="all", dest="--info")
    # torch.distributed.launch adds it, and Hydra would refuse it.
    parser.add_argument("--local-rank", "--local_rank")
    known, rest = parser.parse_known_args(arguments)
    return {flag: value for flag, value in vars(known).items() if flag != "local_rank"}, rest


def _joined(flags: dict[str, str]) -> list[str]:
    return [f"{flag}={value}" for flag, value in flags.items()]


def _parses(value: str) -> bool:
    try:
        OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return False
    return True


def _map_words(value: str, change: Callable[[str], str]) -> str:
    """Change the unquoted words between a sweep's commas, or inside a list, a dict or a call."""
    signs = ",[]()=" if _CALL.match(value) else ",[]" if value.startswith(("[", "{")) else ","
    if "[" in signs and re.search(r"(?<!\$)\{", value):
        signs += "{}:"
    word = rf"(?:\$\{{[^}}]*\}}|\\.|[^{re.escape(signs)}])+"
    return re.sub(
        rf"{_QUOTED}|({word})",
        lambda match: match[1].replace(bare := match[1].strip(), change(bare), 1) if match[1] else match[0],
        value,
    )


def _quoted_if_refused(word: str) -> str:
    # Half a list, a call or a quotation is a typo, and would otherwise pass as text.
    is_whole = all(word.count(a) == word.count(b) for a, b in ("()", "[]", "{}"))
    if not is_whole or _ANOTHER_OVERRIDE.search(word) or word.startswith(("'", '"')) or _parses(word):
        return word
    return quoted(re.sub(r"\\([ ,:=()\[\]{}])", r"\1", word))

"""Turns Hydra's errors into messages that say what is wrong, and what was probably meant."""

import glob
import itertools
import re
import shlex
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, cast

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from paceline.config import DEFAULTS_ADVICE, Config, to_mapping
from paceline.errors import ConfigError
from paceline.hydra.limits import too_deep
from paceline.hydra.overrides import quoted
from paceline.settings import COMMA_ADVICE, find_choice, flatten, nearest, suggest
from paceline.sync.rules import rules_by_name

# A group needs less, because the name inside it matches too.
_NAME_SIMILARITY, _GROUP_SIMILARITY = 0.8, 0.75
_NOT_A_NAME = "Config group override must be"


def is_config_error(error: Exception) -> bool:
    kinds = (HydraException, OmegaConfBaseException, YAMLError, UnicodeError, RecursionError)
    # Hydra refuses a malformed defaults list or choice with a plain ValueError or an assert.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_hydras = frame.f_globals.get("__name__", "").startswith("hydra.")
    return isinstance(error, kinds) or (isinstance(error, ValueError | AssertionError) and is_hydras)


def explain(error: Exception, arguments: Sequence[str] = ()) -> ConfigError:
    """Return a ConfigError with the cause and the fix. Most of Hydra's errors differ only in their text."""
    text = str(error).partition("Config search path:")[0].strip()
    if isinstance(error, RecursionError) or "RecursionError" in text:
        return too_deep("The config")
    if isinstance(error, MissingMandatoryValue):
        return ConfigError(f"{error.full_key} has no value. Give one, as in {error.full_key}=VALUE.")
    if isinstance(error, OverrideParseException):
        return ConfigError(_unparsable_message(error.override, arguments, text))
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return ConfigError(_not_found_message(error, error.missing_cfg_file.removesuffix(".yaml")))
    if text.startswith(_NOT_A_NAME):
        return ConfigError(
            "A group's choice is a name, and not null, a number or a flag. For no sync, write sync=none."
        )
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'", text):
        key = ambiguous[1].partition("=")[0]
        return ConfigError(
            f"Ambiguous value in {ambiguous[1]}, because of the comma. {COMMA_ADVICE} For a sweep, add "
            f"--multirun. For a list, write {key}=[A,B], and for text, \"{key}='A,B'\"."
        )
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", text):
        return ConfigError(_unknown_key_message(unknown[1], _known_keys(error.__cause__)))
    if "Could not override 'sync'. No match" in text:
        return ConfigError(f"The config has no sync rule to replace. {DEFAULTS_ADVICE}")
    if (group := re.search(r"Could not override '([^']+)'\. No match", text)) and nearest(group[1], ["sync"]):
        text = f"{text.splitlines()[0]} Did you mean sync?"
    cause = f" ({error.__cause__})" if isinstance(error.__cause__, OmegaConfBaseException) else ""
    return ConfigError(f"The config cannot be read: {text or 'check its defaults list.'}{cause}")


def check_own_keys(mapping: Mapping[str, Any]) -> Iterator[str]:
    """Refuse a user's key that must be a misspelling of Paceline's, and yield a warning if it may be."""
    defaults = to_mapping(Config())
    ours, given = flatten(defaults), flatten(mapping)
    for key, value in flatten({key: value for key, value in mapping.items() if key != "sync"}).items():
        if key in mapping and "." in key and key.partition(".")[0] in defaults:
            group, _, name = key.partition(".")
            raise ConfigError(f"A file cannot join keys with a dot. Write `{group}: {{{name}: {value}}}`.")
        meant = None if key in ours else find_choice(key, ours) or _intended_key(key, ours)
        # With both set, as data.patch_size and data.batch_size may be, the user knows the difference.
        if meant and given.get(meant, ours[meant]) == ours[meant] and _is_valid_for(meant, value):
            # Similarity alone proves nothing: data.patch_size and `speed` are as near as any typo.
            if find_choice(key, ours):
                raise ConfigError(f"{key} is not a key of Paceline's. Did you mean {meant}?")
            yield f"{key} is taken for a key of your own, which Paceline ignores. Did you mean {meant}?"


def _intended_key(key: str, ours: Mapping[str, Any]) -> str | None:
    """Return the key of Paceline's that `key` may be a misspelling of.

    One part of the dotted key is nearly the same and any other is the same, or _ stands for the dot.
    """
    group, _, name = key.rpartition(".")
    for known in ours:
        known_group, _, known_name = known.rpartition(".")
        is_in_like_group = name == known_name and group and nearest(group, [known_group], _GROUP_SIMILARITY)
        if is_in_like_group or key == f"{known_group}_{known_name}":
            return known
    siblings = [known.rpartition(".")[2] for known in ours if known.rpartition(".")[0] == group]
    near = nearest(name, siblings, _NAME_SIMILARITY)
    return near and f"{group}.{near}".removeprefix(".")


def _is_valid_for(key: str, value: object) -> bool:
    group, _, name = key.rpartition(".")
    # Patience alone is refused, for want of a metric.
    values = {name: value} | ({"metric": "any"} if key == "stop.patience" else {})
    try:
        Config(**cast(dict[str, Any], {group: values} if group else values))
    except ConfigError:
        return False
    return True


def _unparsable_message(override: str, arguments: Sequence[str], cause: str) -> str:
    key, equals, value = override.partition("=")
    if not equals or not key:
        before = arguments[arguments.index(override) - 1] if override in arguments[1:] else "-"
        if before.startswith("-"):
            return f"{override} is not an override. Write KEY=VALUE, with no spaces around the =."
        whole = f"{before} {override}".replace("'", "")
        return f"{override} is not an override. If it belongs to the one before, write {shlex.quote(whole)}."
    if not re.fullmatch(r"[+~]*[\w.@/$-]+", key, re.ASCII):
        return f"{override} cannot be read. On the command line, a key has no spaces or accents."
    as_text = f'"{key}={quoted(value)}"'
    return f"{override} cannot be read. If the value is text, write {as_text}. Hydra says: {cause}"


def _not_found_message(error: MissingConfigException, wanted: str) -> str:
    group, _, name = wanted.rpartition("/")
    if error.options:
        kind = "a rule" if group == "sync" else "a choice"
        return f"{group}={name} is not {kind}. {suggest(name, error.options)}"
    folders = re.findall(r"path=file://(.*)", str(error))
    names = ["paceline", *(f"sync/{rule}" for rule in rules_by_name())]
    for folder, pattern in itertools.product(folders, ("*.y*ml", "*/*.y*ml")):
        names += [name.removesuffix(".yaml") for name in glob.glob(pattern, root_dir=folder)]
    near = nearest(wanted, names)
    place = " or ".join(folders) or "the script's config_path, which is not set"
    advice = f"Did you mean {near}?" if near else "Check the name, or give the folder with --config-dir."
    return f"There is no config {wanted} in {place}. {advice}"


def _unknown_key_message(key: str, known: Sequence[str]) -> str:
    if key.partition(".")[0] == "sync":
        return f"{key} is not a key of this sync rule. {_rule_advice(key)}"
    # The right name in the wrong group, or in none, comes before a similar name.
    name = key.rpartition(".")[2]
    misplaced = [each for each in known if each.rpartition(".")[2] == name]
    meant = " or ".join(misplaced) or nearest(key, known)
    advice = f"Did you mean {meant}?" if meant else "See the keys with --cfg job."
    return f"{key} is not a key of the config. {advice} To add a key of your own, write +{key}=..."


def _known_keys(cause: BaseException | None) -> list[str]:
    """List every key and group of the config that refused an override. Only OmegaConf's error has it."""
    node = getattr(cause, "parent_node", None)
    mapping = to_mapping(Config()) if node is None else cast(Any, OmegaConf.to_container(node._get_root()))
    keys = list(flatten({key: value for key, value in mapping.items() if key != "hydra"}))
    return list(dict.fromkeys([*keys, *(key.rpartition(".")[0] for key in keys if "." in key)]))


def _rule_advice(key: str) -> str:
    keys = {name: [f"sync.{each.name}" for each in fields(rule)] for name, rule in rules_by_name().items()}
    if owners := [f"sync={name}" for name in keys if key in keys[name]]:
        return f"It belongs to {' and '.join(owners)}."
    return suggest(key, {key for names in keys.values() for key in names})

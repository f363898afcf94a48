"""Checks how a run's config files combine, before Hydra merges them."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, cast

from hydra._internal import config_loader_impl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.defaults_list import DefaultsList, create_defaults_list
from hydra.core.default_element import DefaultsTreeNode, InputDefault, ResultDefault
from hydra.core.override_parser.types import Override
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from paceline.config import DEFAULTS_ADVICE, Config, to_mapping
from paceline.errors import ConfigError
from paceline.hydra.limits import MAX_DEFAULTS, MAX_VALUES, too_many_values
from paceline.hydra.sources import FileResult
from paceline.settings import flatten

_TEXT_KEYS = ("run_dir", "stop.metric")
# A shorter name is one letter from too many others.
_TYPO_LENGTHS = range(5, 40)


class ConfigWarning(NamedTuple):
    """A doubt about the config files, which becomes a finding once the run has started."""

    kind: str
    message: str


class Composition:
    """Lays Paceline's defaults under the user's files, and finds the values that are lost or misread.

    `warnings` are those of the config that Hydra composed last, which in a sweep is the current job's.
    """

    def __init__(self) -> None:
        self.warnings: list[ConfigWarning] = []
        self._config_name: str | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Stand between Hydra's final defaults list and its merge, where Hydra has no public hook."""
        names = vars(config_loader_impl)
        names["create_defaults_list"], before = self._create_defaults_list, names["create_defaults_list"]
        try:
            yield
        finally:
            names["create_defaults_list"] = before

    def _create_defaults_list(
        self,
        repo: IConfigRepository,
        config_name: str | None,
        overrides_list: list[Override],
        prepend_hydra: bool,
        skip_missing: bool,
    ) -> DefaultsList:
        self._config_name = self._config_name or config_name
        if config_name is None or config_name != self._config_name:
            # Hydra's help, or another config that the script composes for itself.
            return create_defaults_list(repo, config_name, overrides_list, prepend_hydra, skip_missing)
        limited = cast(IConfigRepository, _LimitedRepository(repo))
        found = create_defaults_list(limited, config_name, overrides_list, prepend_hydra, skip_missing)
        found.defaults = _with_paceline_first(found.defaults)
        layers = [_Layer(each, repo) for each in found.defaults if not _is_hydras(each)]
        if sum(layer.file.value_count for layer in layers if layer.file) > MAX_VALUES:
            raise too_many_values(f"{config_name}, with the files that it pulls in,")
        for layer in layers:
            layer.read()
        # A run's saved config.yaml has every key, and a sweep has yet to choose its files.
        given = {key.partition(".")[0] for layer in layers for key in layer.values}
        if not skip_missing and any(each.name not in given for each in fields(Config)):
            raise ConfigError(f"The config {config_name} does not pull in Paceline's keys. {DEFAULTS_ADVICE}")
        self.warnings = _find_warnings(layers, found)
        return found


class _LimitedRepository:
    """Ends the expansion of defaults lists that form a loop, or that multiply each other."""

    def __init__(self, repo: IConfigRepository) -> None:
        self._repo, self._loads = repo, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._repo, name)

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._loads += 1
        # Hydra loads each entry twice.
        if self._loads > 2 * MAX_DEFAULTS:
            raise ConfigError(
                f"The defaults lists pass the limit of {MAX_DEFAULTS} entries, at {config_path}. "
                "Check that no file pulls in itself, directly or through another."
            )
        return self._repo.load_config(config_path)


class _Layer:
    """One entry of the final defaults list, with its values under their full dotted keys."""

    def __init__(self, entry: ResultDefault, repo: IConfigRepository) -> None:
        self.path, self._package = entry.config_path or "", entry.package or ""
        # The repository caches it, so Hydra merges this very object.
        result = cast(ConfigResult, repo.load_config(self.path))
        self._config = result.config
        self.file = result if isinstance(result, FileResult) else None
        self.name = self.file.name if self.file else self.path
        self.values: dict[str, Any] = {}
        self.problems: dict[str, str] = {}

    def read(self) -> None:
        """Give Paceline's keys the command line's reading, and note the other misreadings."""
        ours = flatten(to_mapping(Config()))
        for each in self.file.misreadings if self.file else ():
            key = f"{self._package}.{each.key}".strip(".")
            # A time such as 12:30 may be meant as seconds, and the command line would refuse it.
            if each.is_key or ":" in each.word or key not in ours:
                if each.problem:
                    self.problems.setdefault(key, each.problem)
            elif key in _TEXT_KEYS or not isinstance(each.value, bool):
                OmegaConf.update(self._config, each.key, each.word)
        written: Any = OmegaConf.to_container(self._config)
        self.values = flatten({self._package: written} if self._package else _as_mapping(written))


def _as_mapping(written: object) -> Mapping[str, Any]:
    # Hydra refuses a list at the top.
    return written if isinstance(written, Mapping) else {}


def _is_hydras(entry: ResultDefault) -> bool:
    return "hydra/config" in (entry.config_path, entry.parent)


def _with_paceline_first(entries: list[ResultDefault]) -> list[ResultDefault]:
    """Move what `paceline` brings in to just after Hydra's entries, where it hides no user's value."""
    paths = [(each.config_path or "").removesuffix(".yaml") if not each.package else "" for each in entries]
    if "paceline_keys" not in paths or "paceline" not in paths:
        return entries
    first = max((index + 1 for index, each in enumerate(entries) if _is_hydras(each)), default=0)
    start = paths.index("paceline_keys")
    end = max(start, paths.index("paceline")) + 1
    return entries[:first] + entries[start:end] + entries[first:start] + entries[end:]


def _find_warnings(layers: Sequence[_Layer], found: DefaultsList) -> list[ConfigWarning]:
    """Follow each key through the layers. A warning lapses if a later layer or an override sets its key."""
    chosen = {key.partition("@")[0] for key in found.overrides.override_choices}
    chosen |= {each.get_group_path() for each in found.overrides.append_group_defaults}
    after_self = set(_pulled_in_after_self(found.defaults_tree, chosen))
    ours = flatten(to_mapping(Config()))
    setters: dict[str, _Layer] = {}
    warnings: dict[str, ConfigWarning] = {}
    typos: dict[str, str] = {}
    for layer in layers:
        for key, value in layer.values.items():
            if value == "???" or key.rpartition(".")[2] == "defaults":
                continue
            warnings.pop(key, None)
            if before := setters.get(key):
                lost = before.values[key]
                if (before.path, layer.path) in after_self and lost is not None and lost != value:
                    warnings[key] = ConfigWarning(
                        "config_order",
                        f"{key}: {lost} in {before.name} has no effect, because {layer.name} comes after "
                        f"_self_ in its defaults list and sets {value}. Put _self_ last, or delete the key.",
                    )
            elif layer.file and key not in ours and not key.startswith(("sync.", "hydra.")):
                near = (each for each in (typos.get(key, ""), *_typos(key)) if each in setters)
                for meant in (each for each in near if each not in layer.values and each not in ours):
                    if type(setters[meant].values[meant]) is type(value):
                        warnings[key] = ConfigWarning(
                            "config_key",
                            f"{key} in {layer.name} is a new key, and leaves {meant} as "
                            f"{setters[meant].name} has it. Did you mean {meant}?",
                        )
            setters[key] = layer
        typos |= {typo: key for key in layer.values for typo in _typos(key)}
        warnings |= {key: ConfigWarning("config_value", text) for key, text in layer.problems.items()}
    overridden = {each.key_or_group for each in found.config_overrides}
    return [warning for key, warning in warnings.items() if key not in overridden]


def _pulled_in_after_self(
    tree: DefaultsTreeNode | InputDefault, chosen: set[str], owners: tuple[str, ...] = ()
) -> Iterator[tuple[str, str]]:
    """Yield each pair of a config and another that it pulls in after `_self_`.

    An optional config, or one from a group in `chosen`, is there to replace values, and is left out.
    """
    node = tree.node if isinstance(tree, DefaultsTreeNode) else tree
    if not node.is_virtual() and node.get_name() is None:
        return
    path = "" if node.is_virtual() else node.get_config_path()
    if owners and (node.is_optional() or path.rpartition("/")[0] in chosen):
        owners = ()
    yield from ((owner, path) for owner in owners)
    for child in (tree.children or ()) if isinstance(tree, DefaultsTreeNode) else ():
        if isinstance(child, InputDefault) and child.is_self():
            owners = (*owners, path)
        else:
            yield from _pulled_in_after_self(child, chosen, owners)


def _typos(key: str) -> Iterator[str]:
    """Yield the key with one letter of its last part left out, or swapped with the next."""
    start = key.rfind(".") + 1
    for at in range(start, len(key)) if len(key) - start in _TYPO_LENGTHS else ():
        if key[at].isalpha():
            yield key[:at] + key[at + 1 :]
            yield key[:at] + key[at + 1 : at + 2] + key[at] + key[at + 2 :]

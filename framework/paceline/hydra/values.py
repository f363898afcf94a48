"""Values that mean the same in a file and on the command line."""

import os
import re

from omegaconf import DictConfig, ListConfig, OmegaConf, read_write

_NUMERAL = re.compile(r"[-+.]?\d[\d._:eE+-]*")


def respelled(key: str, word: str) -> str:
    """An unquoted word, in the form that makes YAML and Hydra read what was meant."""
    # 2025.10 would name the folder 2025.1.
    return f"'{word}'" if key == "run_dir" and _NUMERAL.fullmatch(word) else word


def expand_homes(node: DictConfig | ListConfig) -> None:
    """A shell does this for `run_dir=~/x`, but not for `data.path=~/x`, and nothing does it for a file."""
    written = OmegaConf.to_container(node)
    for key, value in written.items() if isinstance(written, dict) else enumerate(written or []):
        if isinstance(value, dict | list):
            expand_homes(node[key])  # type: ignore[index]
        elif isinstance(value, str) and re.match(r"~[\w.-]*/", value):
            with read_write(node):
                node[key] = os.path.expanduser(value)  # type: ignore[index]

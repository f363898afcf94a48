"""The command of one job, from the command line of the whole sweep."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from paceline.sizing.trial import own_command

_CONFIG_FLAGS = {"--config-name": "-cn", "--config-path": "-cp", "--config-dir": "-cd"}


def job_command(overrides: Sequence[str]) -> list[str] | None:
    """This process's command, as a single run with these overrides. None where no script would run again."""
    command = own_command()
    if command is None:
        return None
    parser = argparse.ArgumentParser(add_help=False)
    for flag, short in _CONFIG_FLAGS.items():
        parser.add_argument(flag, short, dest=flag)
    chosen = vars(parser.parse_known_args(sys.argv[1:])[0])
    flags = [f"{flag}={value}" for flag, value in chosen.items() if value is not None]
    # The config file may set the mode too.
    return [*command[: len(command) - len(sys.argv[1:])], *flags, *overrides, "hydra.mode=RUN"]


def run_dir_override(folder: Path) -> str:
    text = str(folder).replace("${", r"\${")
    return f"run_dir={QuotedString(text, Quote.single).with_quotes()}"

"""The command of one job, from the command line of the whole sweep."""

import sys
from collections.abc import Sequence
from pathlib import Path

from paceline.autotune.trial import own_command
from paceline.hydra.arguments import config_flags, quoted


def bare_command() -> list[str] | None:
    """This process's command with its config file and no overrides. None where no script would run again."""
    command, arguments = own_command(), sys.argv[1:]
    return command and [*command[: len(command) - len(arguments)], *config_flags(arguments)]


def job_command(bare: Sequence[str], overrides: Sequence[str]) -> list[str]:
    # The config file may set the mode too.
    return [*bare, *overrides, "hydra.mode=RUN"]


def run_dir_override(folder: Path) -> str:
    return "run_dir=" + quoted(str(folder).replace("${", r"\${"))

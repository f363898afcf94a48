"""The `paceline` command.

commands.py parses the command line and runs `report` and `compare`. `init`, `plan` and `doctor` each have a
package here.
"""

from paceline.cli.commands import main

__all__ = ["main"]

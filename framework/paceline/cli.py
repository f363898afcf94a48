"""The `paceline` command. It starts quickly, because it does not import torch."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from paceline.errors import PacelineError
from paceline.report.assembly import load_run
from paceline.report.terminal import print_report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="paceline", description="Inspect Paceline's runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="show each rank's memory beside the baseline")
    report.add_argument("run_dir", metavar="RUN", type=Path, help="the run's folder, such as outputs/NAME")
    arguments = parser.parse_args(argv)
    try:
        print_report(load_run(arguments.run_dir))
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 1
    return 0

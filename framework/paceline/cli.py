"""The `paceline` command. Each subcommand imports only what it needs, and only `doctor` needs torch."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from paceline.errors import PacelineError
from paceline.report.assembly import load_run

FORMATS = ("table", "json", "csv", "markdown")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "doctor":
            from paceline.doctor import run_doctor

            return run_doctor()
        # A large run's files make a million objects and no cycles, so collecting only costs time.
        gc.disable()
        if arguments.command == "report":
            _report(arguments.run_dir, arguments.format)
        else:
            _compare([arguments.first, *arguments.others], arguments.format)
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (PacelineError, OSError) as error:
        _complain(error)
        return 1
    finally:
        gc.enable()
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paceline", description="Inspect Paceline's runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="show where a run's memory went, and write its report.html")
    report.add_argument("run_dir", metavar="RUN", type=Path, help="the run's folder, such as outputs/NAME")
    compare = commands.add_parser("compare", help="set runs' speed, memory, metrics and config side by side")
    compare.add_argument("first", metavar="RUN_A", type=Path, help="a run's folder")
    compare.add_argument("others", metavar="RUN_B", type=Path, nargs="+", help="those to set beside it")
    for command in (report, compare):
        command.add_argument("--format", choices=FORMATS, default="table", help="what to print (table)")
    commands.add_parser("doctor", help="check that this machine is fit to train on")
    return parser


def _report(run_dir: Path, form: str) -> None:
    from paceline.report import exports
    from paceline.report.html import write_html

    run = load_run(run_dir)
    try:
        write_html(run)
    except PacelineError as error:
        _complain(error)
    if form == "table":
        from paceline.report.terminal import print_report

        print_report(run)
    else:
        write = {"json": exports.report_json, "csv": exports.report_csv, "markdown": exports.report_markdown}
        _print(write[form](run))


def _compare(run_dirs: list[Path], form: str) -> None:
    from paceline.report.side_by_side import SideBySide

    runs = SideBySide.of([load_run(run_dir) for run_dir in run_dirs])
    if form == "table":
        from paceline.report.terminal import print_sheets

        print_sheets([runs.sheet()], runs.notes)
    else:
        _print({"json": runs.json, "csv": runs.csv, "markdown": runs.markdown}[form]())


def _print(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _complain(error: Exception) -> None:
    from paceline.report.wording import printable

    print(f"paceline: {printable(str(error))}", file=sys.stderr)

"""Parses the `paceline` command line, and runs the subcommand.

Each subcommand imports only what it needs, so that reports start without torch.
"""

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
    """Run the command, and return its exit code. An error that the user can mend has no traceback."""
    arguments = _parse(argv)
    try:
        if arguments.command == "doctor":
            from paceline.cli.doctor.checks import run_doctor

            return run_doctor()
        if arguments.command == "init":
            from paceline.cli.init import write_starter

            _print(write_starter(arguments.folder))
            return 0
        if arguments.command == "plan":
            _plan(arguments)
            return 0
        # A large run's files make a million objects and no cycles, so collecting only costs time.
        gc.disable()
        if arguments.command == "report":
            _report(arguments.run_dir, arguments.format)
        else:
            _compare(arguments.folders, arguments.format)
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (PacelineError, OSError) as error:
        _print_error(error, lines=arguments.command == "plan")
        return 1
    finally:
        gc.enable()
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # argparse takes no more positional arguments once an option has come between them.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [word for word in rest if word.startswith("-") or arguments.command != "plan"]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if rest:
        arguments.overrides += rest
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="paceline", description="Start, plan and inspect Paceline's runs.")
    commands = parser.add_subparsers(dest="command", required=True)
    init = commands.add_parser("init", help="write a training script and its config to start from")
    init.add_argument("folder", metavar="DIR", type=Path, help="where to write train.py and train.yaml")
    report = commands.add_parser("report", help="show where a run's memory went, and write its report.html")
    report.add_argument("run_dir", metavar="RUN", type=Path, help="the run's folder, such as outputs/NAME")
    compare = commands.add_parser("compare", help="set runs' speed, memory, metrics and config side by side")
    compare.add_argument("folders", metavar="RUN", type=Path, nargs="+", help="runs' folders, or a sweep's")
    for command in (report, compare):
        command.add_argument("--format", choices=FORMATS, default="table", help="what to print (table)")
    commands.add_parser("doctor", help="check that this machine is fit to train on")
    plan = commands.add_parser("plan", help="predict a script's memory and speed over a grid of settings")
    plan.add_argument("script", metavar="SCRIPT", type=Path, help="the training script")
    plan.add_argument("overrides", metavar="KEY=A,B", nargs="*", default=[], help="a comma list is an axis")
    plan.add_argument("--world-size", metavar="N,M", help="numbers of ranks (1,2,8,64,1024)")
    plan.add_argument("--device-memory", metavar="SIZE", help="such as 24GiB (this machine's)")
    plan.add_argument("--link", metavar="SPEED", help="such as 1Gbit or 100MB/s (this machine's, measured)")
    plan.add_argument("--config-name", metavar="NAME", help="another of the script's config files")
    plan.add_argument("--output", metavar="FOLDER", type=Path, help="for the plan's files (plans/SCRIPT)")
    plan.add_argument("--fresh", action="store_true", help="measure again, though a calibration is saved")
    return parser


def _plan(arguments: argparse.Namespace) -> None:
    from paceline.cli.plan.hardware import Hardware

    # Bad options are refused before the slow import of torch.
    hardware = Hardware.parse(arguments.world_size, arguments.device_memory, arguments.link)

    from paceline.cli.plan.command import run_plan

    options = {"config_name": arguments.config_name, "folder": arguments.output, "fresh": arguments.fresh}
    run_plan(arguments.script, arguments.overrides, hardware, **options)


def _report(run_dir: Path, form: str) -> None:
    from paceline.report import text
    from paceline.report.html import write_html

    run = load_run(run_dir)
    try:
        write_html(run)
    except PacelineError as error:
        _print_error(error)
    if form == "table":
        from paceline.report.text import print_report

        print_report(run)
    else:
        write = {"json": text.report_json, "csv": text.report_csv, "markdown": text.report_markdown}
        _print(write[form](run))


def _compare(folders: list[Path], form: str) -> None:
    from paceline.records.folder import runs_in
    from paceline.report.compare import Comparison

    run_dirs = [run_dir for folder in folders for run_dir in runs_in(folder) or [folder]]
    if run_dirs == folders[:1]:
        raise PacelineError(
            f"{folders[0]} is not a sweep's folder. Give one that holds runs, or two or more runs' folders."
        )
    runs = Comparison.of([load_run(run_dir) for run_dir in run_dirs])
    if form == "table":
        from paceline.report.text import print_tables

        print_tables([runs.table()], runs.notes)
    else:
        _print({"json": runs.json, "csv": runs.csv, "markdown": runs.markdown}[form]())


def _print(text: str) -> None:
    """Print on stdout, with `?` for any letter that its encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _print_error(error: Exception, lines: bool = False) -> None:
    from paceline.report.wording import printable

    print(f"paceline: {printable(str(error), lines=lines)}", file=sys.stderr)

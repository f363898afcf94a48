"""`paceline plan` from start to end."""

from collections.abc import Sequence
from pathlib import Path

from paceline.autotune.calibration import Calibration
from paceline.autotune.trial import TrialFailed
from paceline.cli.plan.advice import Advice, advise, assumptions
from paceline.cli.plan.grid import BATCH, Grid
from paceline.cli.plan.hardware import Hardware
from paceline.cli.plan.measurement import Bench
from paceline.cli.plan.output import Plan
from paceline.cli.plan.prediction import forecast
from paceline.errors import ConfigError, PacelineError
from paceline.records.files import write_text
from paceline.records.folder import CONFIG_FILE
from paceline.report.terminal import print_sheets
from paceline.report.tradeoffs import tradeoff_sheet
from paceline.settings import user_path

CSV_FILE, HTML_FILE = "plan.csv", "plan.html"

_DEFAULT_TIMED_SIZES = (8, 32, 128)
_MOST_TIMED_SIZES = 6


def run_plan(
    script: Path,
    overrides: Sequence[str],
    hardware: Hardware,
    *,
    config_name: str | None,
    folder: Path | None,
    fresh: bool,
) -> None:
    script = user_path(script)
    if not script.is_file():
        raise ConfigError(f"{script} is not a file. Give the training script first, then its overrides.")
    grid = Grid.parse(overrides)
    folder = _prepare(user_path(folder) if folder else Path("plans", script.stem))
    flags = ["--config-name", config_name] if config_name else []
    bench = Bench(script, folder, _timed_sizes(grid), fresh)
    forecasts, advice = [], []
    for variant in grid.variants():
        name = " ".join([str(script), *flags, *variant.overrides])
        try:
            measured = bench.measurement([*flags, *variant.overrides])
        except TrialFailed as failure:
            if not failure.ran_out:
                raise PacelineError(f"The trial of {name} failed: {failure}") from None
            fix = "Plan on a larger device, or on a CPU with device=cpu and --device-memory."
            advice.append(Advice(f"{name} has no rows, since its trial ran out of memory. {fix}", ""))
        else:
            _require_effect(measured.calibration, script, variant.overrides)
            forecasts.append(forecast(grid, variant, measured, hardware))
            advice.append(advise(forecasts[-1], hardware, grid, [str(script), *flags]))
    if not forecasts:
        raise PacelineError(advice[0].reason)
    plan = Plan(str(script), forecasts, advice, assumptions(forecasts, hardware))
    write_text(folder / CSV_FILE, plan.csv())
    write_text(folder / HTML_FILE, plan.html())
    _print(plan, folder)


def _require_effect(calibration: Calibration, script: Path, overrides: Sequence[str]) -> None:
    if overrides and not calibration.takes_overrides:
        raise ConfigError(
            f"{script} does not use @paceline.main, so {overrides[0]} has no effect on it. "
            "Change its Config instead. Only the batch size and the sync can be varied for such a script."
        )
    if not calibration.grows:
        raise PacelineError(
            f"The memory of {script} did not change with the batch that it was given, so nothing can be "
            "predicted. Train on what run.batches yields, with the examples on its tensors' first dimension."
        )


def _timed_sizes(grid: Grid) -> Sequence[int]:
    sizes = grid.batch_sizes()
    if BATCH not in grid.axes or "auto" in grid.axes[BATCH].values:
        sizes = sorted({*sizes, *_DEFAULT_TIMED_SIZES})
    last = _MOST_TIMED_SIZES - 1
    return sorted({sizes[index * (len(sizes) - 1) // last] for index in range(last + 1)})


def _prepare(folder: Path) -> Path:
    if (folder / CONFIG_FILE).exists() and (folder / "rank0.log").exists():
        raise ConfigError(f"--output={folder} is a run's folder. Give another, such as plans/NAME.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PacelineError(f"Cannot make {folder}: {error.strerror}. Give another with --output.") from None
    return folder


def _print(plan: Plan, folder: Path) -> None:
    print_sheets([], [f"Predictions for {plan.script}. Memory is the peak on each rank.\n"])
    notes = ["These predictions assume:", *(f"- {line}" for line in plan.assumptions)]
    notes += [f"\n{each.reason}" + (f"\n  {each.command}" if each.command else "") for each in plan.advice]
    print_sheets(
        [plan.sheet(), *map(tradeoff_sheet, plan.curves())],
        [*notes, f"\nSaved {folder / HTML_FILE} and {folder / CSV_FILE}."],
    )

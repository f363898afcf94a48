"""Runs `paceline plan`, and presents its predictions as a table, a CSV file and a page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from paceline.autotune.calibration import Calibration
from paceline.autotune.trial import TrialFailed
from paceline.cli.plan.advice import Advice, advise, assumptions, rule_for_link
from paceline.cli.plan.grid import BATCH, PERIOD, RULE, Grid
from paceline.cli.plan.hardware import DEFAULT_WORLD_SIZES, Hardware
from paceline.cli.plan.measurement import MeasurementCache
from paceline.cli.plan.prediction import Forecast, Prediction, forecast
from paceline.errors import ConfigError, PacelineError
from paceline.records.folder import CONFIG_FILE, write_text
from paceline.records.memory import Choice
from paceline.report.charts import Chart, Series, line_chart
from paceline.report.html import templates, tradeoff_chart
from paceline.report.tables import Table, TableRow, tradeoff_table
from paceline.report.text import csv_text, print_tables
from paceline.report.wording import UNKNOWN, mib, number
from paceline.settings import user_path

CSV_FILE, HTML_FILE = "plan.csv", "plan.html"

_DEFAULT_TIMED_SIZES = (8, 32, 128)
_MAX_TIMED_SIZES = 6

_TONES = ("line", "activations", "sync", "optimizer", "cache", "communicator", "gradients", "context")
_FIGURES = ("peak_allocated_bytes", "peak_process_bytes", "fits", "samples_per_second", "efficiency")


def run_plan(
    script: Path,
    overrides: Sequence[str],
    hardware: Hardware,
    *,
    config_name: str | None,
    folder: Path | None,
    fresh: bool,
) -> None:
    """Measure each variant of the script, predict the grid, print the plan and save it in `folder`."""
    script = user_path(script)
    if not script.is_file():
        raise ConfigError(f"{script} is not a file. Give the training script first, then its overrides.")
    grid = Grid.parse(overrides)
    folder = _prepare(user_path(folder) if folder else Path("plans", script.stem))
    flags = ["--config-name", config_name] if config_name else []
    cache = MeasurementCache(script, folder, _timed_sizes(grid), fresh)
    forecasts, advice = [], []
    for variant in grid.variants():
        name = " ".join([str(script), *flags, *variant.overrides])
        try:
            by_size = cache.by_world_size(
                [*flags, *variant.overrides], hardware.world_sizes or DEFAULT_WORLD_SIZES
            )
        except TrialFailed as failure:
            if not failure.ran_out:
                raise PacelineError(f"The trial of {name} failed: {failure}") from None
            fix = "Plan on a larger device, or on a CPU with device=cpu and --device-memory."
            advice.append(Advice(f"{name} has no rows, since its trial ran out of memory. {fix}", ""))
        else:
            _require_effect(by_size[max(by_size)].calibration, script, variant.overrides)
            forecasts.append(forecast(grid, variant, by_size, hardware))
            advice.append(advise(forecasts[-1], hardware, grid, [str(script), *flags]))
            advice += filter(None, [rule_for_link(forecasts[-1], hardware, grid, [str(script), *flags])])
    if not forecasts:
        raise PacelineError(advice[0].reason)
    plan = PlanReport(str(script), forecasts, advice, assumptions(forecasts, hardware))
    write_text(folder / CSV_FILE, plan.csv())
    write_text(folder / HTML_FILE, plan.html())
    _print(plan, folder)


def _require_effect(calibration: Calibration, script: Path, overrides: Sequence[str]) -> None:
    """Refuse a script that ignores its overrides or its batch size."""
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
    """Choose a few batch sizes to time, spread evenly over those of the grid."""
    sizes = grid.batch_sizes()
    if BATCH not in grid.axes or "auto" in grid.axes[BATCH].values:
        sizes = sorted({*sizes, *_DEFAULT_TIMED_SIZES})
    last = _MAX_TIMED_SIZES - 1
    return sorted({sizes[index * (len(sizes) - 1) // last] for index in range(last + 1)})


def _prepare(folder: Path) -> Path:
    """Make the output folder, which must not be a run's."""
    if (folder / CONFIG_FILE).exists() and (folder / "rank0.log").exists():
        raise ConfigError(f"--output={folder} is a run's folder. Give another, such as plans/NAME.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PacelineError(f"Cannot make {folder}: {error.strerror}. Give another with --output.") from None
    return folder


@dataclass(frozen=True)
class PlanReport:
    """A finished plan, in each form that it is shown in."""

    script: str
    forecasts: list[Forecast]
    advice: list[Advice]
    assumptions: list[str]

    def table(self) -> Table:
        keys = self._keys()
        figures = [
            "ranks",
            "batch",
            "every",
            "tensors\nMiB",
            "process\nMiB",
            "fits",
            "samples/s",
            "efficiency",
        ]
        rows = [
            TableRow([*(each.point.get(key, UNKNOWN) for key in keys), *_cells(each)])
            for forecast in self.forecasts
            for each in forecast.predictions
        ]
        return Table([*keys, "sync", *figures], rows, text_columns=len(keys) + 1)

    def csv(self) -> str:
        keys = self._keys()
        header = [*keys, "world_size", "batch_size", "micro_batch_size", "sync", "steps_between_syncs"]
        header += [*(f"predicted_{name}" for name in _FIGURES), "batch_timed", "device_bytes", "measured_on"]
        rows = [
            [
                *map(each.point.get, keys),
                *(each.world_size, each.batch_size, each.micro_batch_size, each.rule, each.period),
                *(
                    round(value, 4) if type(value := getattr(each, name)) is float else value
                    for name in _FIGURES
                ),
                *(each.is_timed, forecast.capacity_bytes, forecast.measured.calibration.device_name),
            ]
            for forecast in self.forecasts
            for each in forecast.predictions
        ]
        return csv_text([header, *rows])

    def html(self) -> str:
        sections = [
            (" ".join(f"{key}={value}" for key, value in each.label.items()), list(self._charts(each)))
            for each in self.forecasts
        ]
        tradeoffs = [(tradeoff_chart(curve), tradeoff_table(curve)) for curve in self.curves()]
        page = templates("paceline.cli.plan").get_template("plan.html")
        return page.render(plan=self, sections=sections, tradeoffs=tradeoffs)

    def curves(self) -> list[Choice]:
        """Return each variant's curve of memory against extra compute, labelled with the variant."""
        return [
            replace(
                each.curve, site=" ".join([each.curve.site, *(f"{k}={v}" for k, v in each.label.items())])
            )
            for each in self.forecasts
            if each.curve is not None
        ]

    def _keys(self) -> list[str]:
        """List the keys that vary and have no column of their own."""
        points = [each.point for forecast in self.forecasts for each in forecast.predictions]
        keys = dict.fromkeys(key for point in points for key in point if key not in (BATCH, RULE, PERIOD))
        return [key for key in keys if len({point.get(key) for point in points}) > 1]

    def _charts(self, forecast: Forecast) -> Iterator[tuple[Chart, str]]:
        """Yield each chart with a remark on it."""
        lines: dict[str, list[Prediction]] = {}
        keys = [key for key in self._keys() if key not in forecast.label]
        alone = {each.batch_size: each for each in forecast.predictions if each.world_size == 1}
        for each in forecast.predictions:
            if each.fits and (each.world_size > 1 or len(alone) == len(forecast.predictions)):
                name = " ".join([_name(each), *(f"{key}={each.point[key]}" for key in keys)])
                start = alone.get(each.batch_size) if each.world_size > 1 else None
                lines.setdefault(name, [start] if start else []).append(each)
        drawn = sorted(lines, key=lambda name: -lines[name][-1].samples_per_second)[: len(_TONES)]
        remark = "what fits" + (
            f", the fastest {len(drawn)} of {len(lines)}" if len(lines) > len(drawn) else ""
        )
        for title, figure, scale in (
            ("Predicted samples per second", "samples_per_second", 1),
            ("Predicted scaling efficiency, %", "efficiency", 100),
        ):
            series = [
                Series(name, tone, [(each.world_size, scale * getattr(each, figure)) for each in lines[name]])
                for name, tone in zip(drawn, _TONES, strict=False)
            ]
            if chart := line_chart(title, series, x_label="ranks", from_zero=True, log_x=True):
                yield chart, remark
        if chart := _memory_chart(forecast):
            yield chart, "on one rank"


def _cells(each: Prediction) -> list[str]:
    is_split = each.micro_batch_size and each.micro_batch_size < each.batch_size
    return [
        each.rule,
        f"{each.world_size:,}",
        f"{each.batch_size:,}" + (f" by {each.micro_batch_size:,}" if is_split else ""),
        UNKNOWN if each.period is None else f"{each.period:,}",
        mib(each.peak_allocated_bytes),
        mib(each.peak_process_bytes),
        "yes" if each.fits else "NO",
        ("" if each.is_timed else "~") + number(each.samples_per_second),
        f"{each.efficiency:.0%}",
    ]


def _name(each: Prediction) -> str:
    period = f" every {each.period:,}" if (each.period or 1) > 1 else ""
    return f"batch {each.point.get(BATCH, each.batch_size)}, {each.rule}{period}"


def _memory_chart(forecast: Forecast) -> Chart | None:
    highest: dict[int, int] = {}
    for each in forecast.predictions:
        highest[each.batch_size] = max(each.peak_process_bytes, highest.get(each.batch_size, 0))
    tensors = {each.batch_size: each.peak_allocated_bytes for each in reversed(forecast.predictions)}
    series = [
        Series("process, at most", "process", sorted(highest.items())),
        Series("tensors", "allocated", sorted(tensors.items())),
    ]
    # A device far above the curves would flatten them.
    if forecast.capacity_bytes < 4 * max(highest.values()):
        series.append(Series("device", "reserved", [(x, forecast.capacity_bytes) for x in (0, max(highest))]))
    return line_chart("Predicted peak memory", series, x_label="batch size", from_zero=True, in_bytes=True)


def _print(plan: PlanReport, folder: Path) -> None:
    print_tables([], [f"Predictions for {plan.script}. Memory is the peak on each rank.\n"])
    notes = ["These predictions assume:", *(f"- {line}" for line in plan.assumptions)]
    notes += [f"\n{each.reason}" + (f"\n  {each.command}" if each.command else "") for each in plan.advice]
    print_tables(
        [plan.table(), *map(tradeoff_table, plan.curves())],
        [*notes, f"\nSaved {folder / HTML_FILE} and {folder / CSV_FILE}."],
    )

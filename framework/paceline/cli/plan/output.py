"""A plan as a table, as CSV and as a page."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from paceline.cli.plan.advice import Advice
from paceline.cli.plan.grid import BATCH, PERIOD, RULE
from paceline.cli.plan.prediction import Forecast, Prediction
from paceline.records.budget import Choice
from paceline.report.charts import Chart, Series, line_chart
from paceline.report.exports import csv_text
from paceline.report.html import templates
from paceline.report.sheets import Row, Sheet
from paceline.report.tradeoffs import tradeoff_chart, tradeoff_sheet
from paceline.report.wording import UNKNOWN, mib, number

_TONES = ("line", "activations", "sync", "optimizer", "cache", "communicator", "gradients", "context")
_FIGURES = ("peak_allocated_bytes", "peak_process_bytes", "fits", "samples_per_second", "efficiency")


@dataclass(frozen=True)
class Plan:
    script: str
    forecasts: list[Forecast]
    advice: list[Advice]
    assumptions: list[str]

    def sheet(self) -> Sheet:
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
            Row([*(each.choice.get(key, UNKNOWN) for key in keys), *_cells(each)])
            for forecast in self.forecasts
            for each in forecast.predictions
        ]
        return Sheet([*keys, "sync", *figures], rows, text_columns=len(keys) + 1)

    def csv(self) -> str:
        keys = self._keys()
        header = [*keys, "world_size", "batch_size", "micro_batch_size", "sync", "steps_between_syncs"]
        header += [*(f"predicted_{name}" for name in _FIGURES), "batch_timed", "device_bytes", "measured_on"]
        rows = [
            [
                *map(each.choice.get, keys),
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
        tradeoffs = [(tradeoff_chart(choice), tradeoff_sheet(choice)) for choice in self.curves()]
        page = templates("paceline.cli.plan").get_template("plan.html")
        return page.render(plan=self, sections=sections, tradeoffs=tradeoffs)

    def curves(self) -> list[Choice]:
        return [
            replace(
                each.curve, site=" ".join([each.curve.site, *(f"{k}={v}" for k, v in each.label.items())])
            )
            for each in self.forecasts
            if each.curve is not None
        ]

    def _keys(self) -> list[str]:
        """The axes that have no column of their own."""
        choices = [each.choice for forecast in self.forecasts for each in forecast.predictions]
        keys = dict.fromkeys(key for choice in choices for key in choice if key not in (BATCH, RULE, PERIOD))
        return [key for key in keys if len({choice.get(key) for choice in choices}) > 1]

    def _charts(self, forecast: Forecast) -> Iterator[tuple[Chart, str]]:
        """Each chart, and a remark on it."""
        lines: dict[str, list[Prediction]] = {}
        keys = [key for key in self._keys() if key not in forecast.label]
        alone = {each.batch_size: each for each in forecast.predictions if each.world_size == 1}
        for each in forecast.predictions:
            if each.fits and (each.world_size > 1 or len(alone) == len(forecast.predictions)):
                name = " ".join([_name(each), *(f"{key}={each.choice[key]}" for key in keys)])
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
    return f"batch {each.choice.get(BATCH, each.batch_size)}, {each.rule}{period}"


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

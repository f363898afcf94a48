"""Draws loss curves as an SVG file that needs no style sheet, laid out as the report's charts are."""

from html import escape
from pathlib import Path

from paceline.report.charts import Chart, Frame, Points, Series, line_chart

Panel = dict[str, Points]

FRAME, PER_ROW = Frame(480, 260), 2
TITLE_HEIGHT, LEGEND_LINE_HEIGHT = 26, 18
# Okabe and Ito's colours, which readers with colour blindness can tell apart, and a grey.
COLOURS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#999999")


def draw(path: Path, panels: dict[str, Panel], x_label: str) -> None:
    """Write an SVG file with one chart for each title. A chart's curves take the colours in order."""
    legend_lines = (max(map(len, panels.values())) + 1) // 2
    panel_height = TITLE_HEIGHT + FRAME.height + LEGEND_LINE_HEIGHT * (legend_lines + 1)
    width, height = FRAME.width * min(len(panels), PER_ROW), panel_height * -(-len(panels) // PER_ROW)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for index, (title, curves) in enumerate(panels.items()):
        series = [Series(name, COLOURS[at], points) for at, (name, points) in enumerate(curves.items())]
        row, column = divmod(index, PER_ROW)
        lines.append(f'<g transform="translate({column * FRAME.width},{row * panel_height + TITLE_HEIGHT})">')
        if chart := line_chart(title, series, FRAME, x_label=x_label):
            lines += _axes(chart) + _traces(chart)
        lines.append("</g>")
    path.write_text("\n".join([*lines, "</svg>\n"]))


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def _axes(chart: Chart) -> list[str]:
    lines = [f'<g font-weight="bold">{_text(FRAME.left, -4, chart.title)}</g>']
    for at, label in chart.y_ticks:
        lines.append(f'<path d="M{FRAME.left},{at}H{FRAME.right}" stroke="#dddddd"/>')
        lines.append(_text(FRAME.left - 8, round(at + 4, 1), label, "end"))
    lines += [_text(at, FRAME.bottom + 16, label, "middle") for at, label in chart.x_ticks]
    return [*lines, _text((FRAME.left + FRAME.right) / 2, FRAME.bottom + 32, chart.x_label, "middle")]


def _traces(chart: Chart) -> list[str]:
    lines = []
    for index, trace in enumerate(chart.traces):
        row, column = divmod(index, 2)
        x, y = 32 + column * 220, FRAME.height + 10 + row * LEGEND_LINE_HEIGHT
        path = f"{trace.path}M{x},{y}h18"
        lines.append(f'<path d="{path}" fill="none" stroke="{trace.tone}" stroke-width="1.6"/>')
        lines.append(_text(x + 24, y + 4, trace.name))
    return lines

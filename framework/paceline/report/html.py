"""report.html: one file that needs no network and runs no script."""

import html
from pathlib import Path

from paceline.records.folder import REPORT_FILE
from paceline.report.assembly import RunRecord


def write_html(run: RunRecord) -> Path:
    path = run.dir / REPORT_FILE
    path.write_text(f"<!doctype html><title>Paceline</title><p>{html.escape(run.summary.status)}")
    return path

"""Shows a run's report inside a notebook."""

import html
import sys
from pathlib import Path

from paceline.report import wording
from paceline.report.assembly import RunRecord, load_run
from paceline.report.html import page_of


def is_notebook() -> bool:
    """Say whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def inline_html(run_dir: Path) -> str:
    return _framed(load_run(run_dir))


def show_inline(run: RunRecord) -> None:
    text = f"Run {run.dir}\n{wording.headline(run.summary)}"
    sys.modules["IPython"].display.display({"text/html": _framed(run), "text/plain": text}, raw=True)


def _framed(run: RunRecord) -> str:
    """Return the page in a frame, so that its styles and the notebook's stay apart."""
    style = "width: 100%; height: 40rem; border: 0; resize: vertical"
    return f'<iframe title="Paceline report" style="{style}" srcdoc="{html.escape(page_of(run))}"></iframe>'

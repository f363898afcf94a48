"""Reads the code in the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def sides_of_diff(page, number=0):
    """The program before the change, and after it."""
    lines = blocks(page, "diff")[number].splitlines()
    return ["\n".join(line[1:] for line in lines if line[:1] != mark) for mark in "+-"]

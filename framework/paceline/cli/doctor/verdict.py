"""What one check concludes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

INSTALL_TORCH = "Install the build for this machine from https://pytorch.org/get-started/locally/."


class Verdict(NamedTuple):
    status: Literal["ok", "note", "FAIL"]
    summary: str
    advice: str = ""
    details: Sequence[str] = ()

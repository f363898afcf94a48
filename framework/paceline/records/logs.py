"""Writes each rank's log file, which takes the user's `logging` messages too, since Hydra's is off."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def logging_to(run_dir: Path, rank: int) -> Iterator[None]:
    """Send log messages to rankN.log inside the block, and to the console unless the user has set one up."""
    root = logging.getLogger()
    file = logging.FileHandler(run_dir / f"rank{rank}.log", encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    # A user who has set up logging keeps their console and their level.
    handlers = [file] if root.handlers else [file, _Console(rank)]
    logger = logging.getLogger("paceline") if root.handlers else root
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    for handler in handlers:
        root.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        for handler in handlers:
            root.removeHandler(handler)
            with contextlib.suppress(OSError):
                handler.close()


class _Console(logging.Handler):
    """Shows every rank's warnings, and the user's other messages from rank 0."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def emit(self, record: logging.LogRecord) -> None:
        is_ours = record.name.partition(".")[0] == "paceline"
        # Paceline's errors are raised as well as logged, and would show twice.
        if is_ours and record.levelno != logging.WARNING:
            return
        if record.levelno >= logging.WARNING:
            print(f"[rank {self._rank}] {record.levelname.title()}: {self.format(record)}", file=sys.stderr)
        # httpx tells of every request, and Hugging Face makes several for each file.
        elif self._rank == 0 and not record.name.startswith("httpx"):
            print(self.format(record), file=sys.stderr)

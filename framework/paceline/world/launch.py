"""What torchrun tells a worker, and what a worker tells torchrun."""

import json
import os
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import PacelineError, PeerError

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PREFIXES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    restarts: int

    @classmethod
    def read(cls) -> "Launch":
        size = int(os.environ.get("WORLD_SIZE", 1))
        if size == 1:
            return cls(rank=0, size=1, local_rank=0, local_size=1, restarts=0)
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if missing:
            raise PacelineError(
                f"WORLD_SIZE={size} is set, but not {', '.join(missing)}. "
                "Start the script with torchrun, or unset WORLD_SIZE to train on one device."
            )
        rank = int(os.environ["RANK"])
        return cls(
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", rank)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
            restarts=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        )

    @property
    def has_one_agent(self) -> bool:
        return self.local_size == self.size


def environment_for_one_process() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _VARIABLES and not name.startswith(_PREFIXES)
    }


def tell_torchrun(error: BaseException, is_first: bool = True) -> bool:
    """Put the error in torchrun's closing summary. False if torchrun did not start this process."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return False
    if os.path.exists(path):
        return True  # The first error is the cause of any that follow it.
    message = f"{type(error).__name__}: {error}"
    shown = message if isinstance(error, PacelineError) else "".join(traceback.format_exception(error))
    # torchrun calls the earliest failure the root cause, and counts in whole seconds.
    timestamp = int(time.time()) - (is_first and not isinstance(error, PeerError))
    details = {"py_callstack": shown, "timestamp": str(timestamp)}
    # torchrun may end this process at any moment, and cannot read half a file.
    partial = Path(f"{path}.partial")
    try:
        partial.write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
        partial.replace(path)
    except OSError:
        return False
    return True

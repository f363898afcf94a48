"""What torchrun tells a worker, and what a worker tells torchrun."""

import contextlib
import json
import os
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import PacelineError, PeerError, Preempted

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PREFIXES = ("TORCHELASTIC_", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "PACELINE_STATUS_FILE")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    # Whether torchrun started this process, and where the store is if a torchrun holds it.
    has_agent: bool = False
    agent_address: tuple[str, int] | None = None
    may_restart: bool = False
    # Where the nodes' torchruns meet. They tell no worker, so launch/nodes.sh does.
    head: str | None = None

    @classmethod
    def read(cls) -> "Launch":
        size = int(os.environ.get("WORLD_SIZE", 1))
        has_agent = "TORCHELASTIC_RUN_ID" in os.environ
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if size == 1 and (missing or not has_agent):
            return cls(rank=0, size=1, local_rank=0, local_size=1)
        if missing:
            raise PacelineError(
                f"WORLD_SIZE={size} is set, but not {', '.join(missing)}. "
                "Start the script with torchrun, or unset WORLD_SIZE to train on one device."
            )
        rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        return cls(
            rank=rank,
            size=size,
            local_rank=int(os.environ.get("LOCAL_RANK", rank)),
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
            has_agent=has_agent,
            agent_address=address if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else None,
            may_restart=os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0",
            head=os.environ.get("PACELINE_HEAD"),
        )

    @property
    def has_one_agent(self) -> bool:
        return self.local_size == self.size

    @property
    def may_lose_its_store(self) -> bool:
        return self.may_restart and not self.has_one_agent and not self.head


def environment_for_one_process() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name not in _VARIABLES and not name.startswith(_PREFIXES)
    }


def tell_job_script(status: str) -> None:
    """torchrun's exit code is 1 however its workers ended, so a script that requeues names a file."""
    if path := os.environ.get("PACELINE_STATUS_FILE"):
        with contextlib.suppress(OSError):
            Path(path).write_text(f"{status}\n")


def tell_torchrun(error: BaseException, is_first: bool = True) -> bool:
    """Put the error in torchrun's closing summary. False if torchrun did not start this process."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not path:
        return False
    if os.path.exists(path):
        return True  # The first error is the cause of any that follow it.
    message, is_plain = f"{type(error).__name__}: {error}", isinstance(error, PacelineError | Preempted)
    shown = message if is_plain else "".join(traceback.format_exception(error))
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

"""Passes what torchrun and a worker tell each other, and lets one attempt's workers find each other."""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from paceline.errors import PacelineError, PeerError, Preempted

_LONGEST_PAUSE_S = 0.1
_RENDEZVOUS_PORT = 29400


@dataclass(frozen=True)
class Launch:
    """Describes how this process was started. No other code reads torchrun's environment variables."""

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
    # Whether only the script's own process group describes the job. The ranks then find their local ranks.
    is_scripts: bool = False
    # How the variables differ from that group, if they do.
    disagreement: str | None = None

    @classmethod
    def read(cls) -> "Launch":
        """Describe the job by the script's default process group if it has one, or else by the variables."""
        if not dist.is_initialized():
            return cls._from_variables()
        rank, size = dist.get_rank(), dist.get_world_size()
        own = {"RANK": rank, "WORLD_SIZE": size}
        given = {name: int(os.environ[name]) for name in own if name in os.environ}
        if given == own and "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
            return cls._from_variables()
        differing = " and ".join(f"{name}={value}" for name, value in given.items() if value != own[name])
        disagreement = (
            f"The script's process group has a rank {rank} of {size}, whose environment has {differing}."
        )
        if given.get("WORLD_SIZE", size) > size:
            raise PacelineError(
                f"{disagreement} The processes would train apart. Call init_process_group without rank and "
                "world_size, or start the script without torchrun."
            )
        return cls(rank, size, rank, size, is_scripts=True, disagreement=disagreement if differing else None)

    @classmethod
    def _from_variables(cls) -> "Launch":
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
    def holds_store(self) -> bool:
        return self.rank == 0 and self.size > 1 and self.agent_address is None and not self.head

    @property
    def may_lose_its_store(self) -> bool:
        return self.may_restart and not self.has_one_agent and not self.head


def tell_job_script(status: str) -> None:
    """Write the run's status to the file that a job script has named.

    torchrun's exit code is 1 however its workers ended, so a script that requeues reads this instead.
    """
    if path := os.environ.get("PACELINE_STATUS_FILE"):
        with contextlib.suppress(OSError):
            Path(path).write_text(f"{status}\n")


def tell_job_script_of(event: str) -> None:
    """Make a file beside the status file, whose name ends in `.started` or `.saved`.

    These outlast a run that is killed, and so tell a job script whether its allocation has made progress.
    """
    if path := os.environ.get("PACELINE_STATUS_FILE"):
        with contextlib.suppress(OSError):
            Path(f"{path}.{event}").touch()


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


def forget_earlier_error() -> None:
    """Take an error off torchrun's summary, since the script has caught it and starts another run."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        Path(path).unlink(missing_ok=True)


def agree_on_attempt(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """Return a name, equal on all ranks, that no earlier attempt of this job had.

    Earlier attempts' keys stay in torchrun's store, and its count of restarts differs between nodes. So each
    rank posts a fresh token, and then a digest of all the tokens that it sees. An earlier attempt's rank
    cannot have seen this one's token, so equal digests mean that all are here.
    """
    tokens, digests = ([f"{kind}/{other}" for other in range(size)] for kind in ("token", "digest"))
    store.set(tokens[rank], secrets.token_hex(8))
    for key in tokens + digests if rank == 0 else ():
        store.compare_set(key, "", "none")
    deadline, pause_s, absent = time.monotonic() + timeout_s, 0.002, [0]
    while time.monotonic() < deadline:
        if store.check(tokens + digests):
            own = hashlib.blake2b(b"".join(store.multi_get(tokens)), digest_size=6).hexdigest()
            store.set(digests[rank], own)
            absent = [other for other, seen in enumerate(store.multi_get(digests)) if seen.decode() != own]
            if not absent:
                return own
        time.sleep(pause_s := min(pause_s * 1.2, _LONGEST_PAUSE_S))
    raise PeerError(
        f"Waited {timeout_s:g} s for {name_ranks(absent)} to start the run. Every rank must enter it; "
        "raise timeout_s if one is only slow."
    )


def store_of_head(head: str, timeout: timedelta) -> dist.Store:
    """Connect to the store of torchrun's rendezvous, which the job cannot outlive anyway.

    The one that torchrun offers its workers is on rank 0's node. If that node fell silent, every call to the
    store would hang, and the next attempt would not learn the run's folder.
    """
    host, port = parse_rendezvous_endpoint(head, default_port=_RENDEZVOUS_PORT)
    try:
        return dist.TCPStore(host, port, timeout=timeout)
    except dist.DistError:
        raise PeerError(f"No torchrun answers at HEAD={head}. Look at that node's log.") from None


def require_agent(launch: Launch) -> None:
    """Raise if torchrun was killed while this worker started. torch would knock at its store for minutes."""
    if launch.agent_address is not None:
        try:
            socket.create_connection(launch.agent_address, timeout=5).close()
        except ConnectionRefusedError:
            raise PeerError("The torchrun that holds this job's store has ended. Look at its log.") from None
        except OSError:
            pass


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in ranks]
    if len(numbers) > 8:
        numbers[7:] = [f"{len(numbers) - 7} more"]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers[:-1])} and {numbers[-1]}"

"""Telling this attempt at a run from earlier ones, whose keys stay in torchrun's store."""

import hashlib
import secrets
import socket
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from paceline.distributed.launch import Launch
from paceline.distributed.watch import name_ranks
from paceline.errors import PeerError

_LONGEST_PAUSE_S = 0.1
_RENDEZVOUS_PORT = 29400


def agree_on_attempt(store: dist.Store, rank: int, size: int, timeout_s: float) -> str:
    """A name that no earlier attempt had. torchrun's count of restarts will not do: nodes differ in it.

    Each rank posts a fresh token, and then a digest of all the tokens that it sees. An earlier attempt's
    rank cannot have seen this one's token, so equal digests mean that all are here.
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
    """The store of torchrun's rendezvous, which the job cannot outlive anyway.

    The one that torchrun offers its workers is on rank 0's node. If that node fell silent, every call to
    the store would hang, and the next attempt would not learn the run's folder.
    """
    host, port = parse_rendezvous_endpoint(head, default_port=_RENDEZVOUS_PORT)
    try:
        return dist.TCPStore(host, port, timeout=timeout)
    except dist.DistError:
        raise PeerError(f"No torchrun answers at HEAD={head}. Look at that node's log.") from None


def require_agent(launch: Launch) -> None:
    """torch would knock for minutes at the store of a torchrun that was killed while this worker started."""
    if launch.agent_address is not None:
        try:
            socket.create_connection(launch.agent_address, timeout=5).close()
        except ConnectionRefusedError:
            raise PeerError("The torchrun that holds this job's store has ended. Look at its log.") from None
        except OSError:
            pass

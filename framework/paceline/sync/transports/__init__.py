"""Ways to move slices between ranks, and the choice among them."""

import logging

from paceline.distributed.group import Group
from paceline.errors import ConfigError
from paceline.sync.transports.base import Transport
from paceline.sync.transports.gloo import GlooTransport
from paceline.sync.transports.nccl import NcclTransport
from paceline.sync.transports.shared import SharedMemoryTransport, Unavailable
from paceline.sync.transports.staged import LocalTransport

log = logging.getLogger(__name__)


def open_transport(choice: str, group: Group, transport_count: int = 1) -> Transport:
    """Return the transport for `sync.transport=choice` among the ranks of `group`.

    `transport_count` is how many transports this rank has. Each takes that share of the staging memory.
    """
    if group.size == 1:
        return LocalTransport(group.device)
    if choice in ("auto", "shared"):
        try:
            if group.device.type != "cpu":
                raise Unavailable("the ranks train on GPUs")
            if not group.is_on_one_node:
                raise Unavailable("the ranks are under different torchrun agents")
            return SharedMemoryTransport(group, transport_count)
        except Unavailable as reason:
            if choice == "shared":
                raise ConfigError(
                    f"sync.transport=shared cannot work here: {reason}. Set sync.transport=auto."
                ) from None
            log.info("Shared memory gives way to %s: %s.", group.worker.backend, reason)
    return (NcclTransport if group.worker.backend == "nccl" else GlooTransport)(group, transport_count)

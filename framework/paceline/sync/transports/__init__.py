"""Ways to move slices between ranks, and the choice among them."""

import logging

from paceline.distributed.world import World
from paceline.errors import ConfigError
from paceline.sync.transports.base import Transport
from paceline.sync.transports.gloo import Gloo
from paceline.sync.transports.local import Local
from paceline.sync.transports.nccl import Nccl
from paceline.sync.transports.segment import Unavailable
from paceline.sync.transports.shared import Shared

log = logging.getLogger(__name__)


def open_transport(choice: str, world: World) -> Transport:
    if world.size == 1:
        return Local(world.device)
    if choice != "collective":
        try:
            if world.device.type != "cpu":
                raise Unavailable("the ranks train on GPUs")
            if not all(world.gather(world.launch.has_one_agent)):
                raise Unavailable("the ranks are under different torchrun agents")
            return Shared(world)
        except Unavailable as reason:
            if choice == "shared":
                raise ConfigError(
                    f"sync.transport=shared cannot work here: {reason}. Set sync.transport=auto."
                ) from None
            log.info("Shared memory gives way to %s: %s.", world.backend, reason)
    return Nccl(world) if world.backend == "nccl" else Gloo(world)

"""torchft's DiLoCo, with one replica group per rank. Its servers listen on every address, so run.py
starts it in a network namespace that has only loopback."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

HOST = "127.0.0.1"


@contextlib.contextmanager
def diloco(model: torch.nn.Module, inner: torch.optim.Optimizer, every: int) -> Iterator[None]:
    """Inside it, every `every`-th step of `inner` syncs."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    ranks, address = dist.get_world_size(), [None]
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:
            lighthouse = LighthouseServer(bind=f"{HOST}:0", min_replicas=ranks, quorum_tick_ms=10)
            stack.callback(lighthouse.shutdown)
            address = [f"http://{HOST}:{lighthouse.address().rpartition(':')[2]}"]
        dist.broadcast_object_list(address)
        store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
        manager = Manager(
            ProcessGroupGloo(),
            model.load_state_dict,
            model.state_dict,
            min_replica_size=ranks,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr=HOST,
            store_port=store.port,
            lighthouse_addr=address[0],
            replica_id=f"replica{dist.get_rank()}",
            hostname=HOST,
            init_sync=False,
        )
        stack.callback(manager.shutdown, wait=False)
        outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
        with DiLoCo(manager, [model], inner, outer, every, pin_memory=False):
            yield
        dist.barrier()

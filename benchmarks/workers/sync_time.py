"""Worker: the time of one blocking sync on CPU ranks, beside the peers and what the hardware allows."""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
import torch.distributed as dist
from torch import nn

import paceline
from benchlib import drifting, models, peers
from benchlib.launching import MiB
from benchlib.measuring import interleaved_ms, private_address, scratch_run, write_result

COPY, EXCHANGE, UNCOMPRESSED = "A copy of the parameters", "A plain TCP exchange", "Paceline"
# Some peers take most of a second over the small model's many tensors.
REPEATS = {"large": 21, "small": 9}
LINK_REPEATS = 5

FROZEN_BYTES, ADAPTER_WIDTH, ADAPTER_RANK, ADAPTER_REPEATS = 256 * MiB, 1024, 8, 201


class SyncVariants(contextlib.ExitStack):
    """The syncs to compare, by name. Each has its own replica, and its first result is checked."""

    def __init__(self, model_name: str, gain: float = 1.0) -> None:
        super().__init__()
        self.syncs: dict[str, Callable[[], object]] = {}
        self._model_name, self._replicas = model_name, {}
        self._expected = drifting.after_sync(models.build(model_name).parameters(), gain)
        self.size_bytes = sum(weight.nbytes for weight in self._expected)

    def add(self, name: str, make_sync: Callable, tolerance: float = drifting.EXACT) -> None:
        self._replicas[name] = model = models.build(self._model_name)
        self.syncs[name] = make_sync(model)
        self.drift(name)
        self.syncs[name]()
        drifting.require_close(name, model.parameters(), self._expected, tolerance)

    def add_peers(self, chosen: dict[str, Callable]) -> None:
        for name, peer in peers.that_can_run(chosen).items():
            self.add(name, lambda model, peer=peer: self.enter_context(peer(model, every=1)))

    def add_averaging_peers(self) -> None:
        self.add_peers(peers.AVERAGING)
        self.add("all_reduce of one flat tensor", peers.flat_all_reduce)

    def add_rule(self, name: str, rule: paceline.SyncRule) -> None:
        def attach(model: torch.nn.Module) -> Callable[[], None]:
            run = self.enter_context(scratch_run(device="cpu", sync=rule))
            run.attach(model)
            return run.sync

        self.add(name, attach, drifting.tolerance_of(rule))

    def drift(self, name: str) -> None:
        if name in self._replicas:
            drifting.drift(self._replicas[name].parameters())


def on_one_host(model_name: str, is_diloco: bool) -> dict[str, float]:
    """Time the peers' syncs, Paceline's over each transport, and a copy of the parameters."""
    with SyncVariants(model_name, drifting.DILOCO_GAIN if is_diloco else 1.0) as variants:
        if is_diloco:
            variants.add_peers(peers.DILOCO)
        else:
            variants.add_averaging_peers()
        rule = paceline.Diloco if is_diloco else paceline.Average
        for label, transport in (("shared memory", "shared"), ("gloo", "collective")):
            variants.add_rule(f"Paceline, {label}", rule(transport=transport))
        source, target = torch.ones(2, variants.size_bytes, dtype=torch.uint8)
        variants.syncs[COPY] = lambda: target.copy_(source)
        return interleaved_ms(variants.syncs, REPEATS[model_name], variants.drift)


def on_the_link() -> dict[str, object]:
    """Time each sync and a bare TCP exchange over the shaped link, and count their bytes."""
    with SyncVariants("large") as variants:
        variants.add_averaging_peers()
        variants.add_rule(UNCOMPRESSED, paceline.Average())
        for compress in ("bf16", "int8"):
            variants.add_rule(f"Paceline, {compress}", paceline.Average(compress=compress))
        variants.syncs[EXCHANGE] = variants.enter_context(tcp_exchange(variants.size_bytes))
        sent = {}
        for name, sync in variants.syncs.items():
            variants.drift(name)
            sent[name] = bytes_sent_by(sync)
        times = interleaved_ms(variants.syncs, LINK_REPEATS, variants.drift, warm_ups=0)
        return {"ms": times, "sent_bytes": sent, "parameter_bytes": variants.size_bytes}


def bytes_sent_by(work: Callable[[], object]) -> int:
    """Return the bytes that `work` sends, by the interface's counter, which includes headers and ACKs."""

    def count() -> int:
        dist.barrier()
        return psutil.net_io_counters(pernic=True)[os.environ["GLOO_SOCKET_IFNAME"]].bytes_sent

    before = count()
    work()
    return count() - before


@contextlib.contextmanager
def tcp_exchange(size_bytes: int) -> Iterator[Callable[[], None]]:
    """Give a function with which 2 ranks send each other that much at once, over a connection each way."""
    outgoing, incoming, addresses = b"\1" * size_bytes, bytearray(size_bytes), [None, None]
    with socket.create_server((private_address(), 0)) as server:
        dist.all_gather_object(addresses, server.getsockname())
        sender = socket.create_connection(addresses[1 - dist.get_rank()])
        receiver, _ = server.accept()

    def exchange() -> None:
        sending = thread.submit(sender.sendall, outgoing)
        if receiver.recv_into(incoming, size_bytes, socket.MSG_WAITALL) != size_bytes:
            raise ConnectionError("The other rank's bytes were cut short.")
        sending.result()

    with sender, receiver, ThreadPoolExecutor(1) as thread:
        yield exchange


def build_adapter(layers: int, has_base: bool) -> nn.Module:
    """Return a model in which each layer has a low-rank pair that trains, as under LoRA."""
    model = nn.ModuleList()
    for _ in range(layers):
        model.append(
            layer := nn.ParameterDict(
                {name: torch.zeros(ADAPTER_RANK, ADAPTER_WIDTH) for name in ("down", "up")}
            )
        )
        if has_base:
            layer["base"] = nn.Parameter(torch.ones(FROZEN_BYTES // 4 // layers), requires_grad=False)
    return model


def adapter_sync_ms(layers: int) -> dict[str, float]:
    """Time one average of a small adapter, alone and beside 256 MiB of frozen weights."""
    with contextlib.ExitStack() as runs:
        syncs = {}
        for name, has_base in (("Alone", False), ("Beside the frozen weights", True)):
            run = runs.enter_context(scratch_run(device="cpu"))
            run.attach(model := build_adapter(layers, has_base))
            model[0]["up"].data += 2 * run.rank
            run.sync()
            assert model[0]["up"].eq(1).all()
            syncs[name] = run.sync
        return interleaved_ms(syncs, ADAPTER_REPEATS)


def beside_frozen_weights() -> dict[str, dict[str, float]]:
    """Time an adapter's average at three sizes."""
    layer_bytes = ADAPTER_RANK * ADAPTER_WIDTH * 8
    return {
        f"{layers} layers, {layers * layer_bytes / MiB:g} MiB": adapter_sync_ms(layers)
        for layers in (4, 16, 64)
    }


def main(case: str) -> None:
    dist.init_process_group("gloo")
    if case == "link":
        write_result(on_the_link())
    elif case == "adapter":
        write_result(beside_frozen_weights())
    else:
        write_result({name: on_one_host(name, is_diloco=case == "diloco") for name in models.SHAPES})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

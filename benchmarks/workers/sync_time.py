"""Worker: the time of one blocking sync on CPU ranks, beside the peers and what the hardware allows."""

import contextlib
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist

import drifting
import models
import paceline
import peers
import wire
from measuring import hand_back, interleaved_ms, scratch_run

COPY, EXCHANGE, UNCOMPRESSED = "A copy of the parameters", "A plain TCP exchange", "Paceline"
# Some peers take most of a second over the small model's many tensors.
REPEATS = {"large": 21, "small": 9}
LINK_REPEATS = 5


class Contest(contextlib.ExitStack):
    """Syncs by name. Each has a replica of its own, and is checked as it joins."""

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
    with Contest(model_name, drifting.DILOCO_GAIN if is_diloco else 1.0) as contest:
        if is_diloco:
            contest.add_peers(peers.DILOCO)
        else:
            contest.add_averaging_peers()
        rule = paceline.Diloco if is_diloco else paceline.Average
        for label, transport in (("shared memory", "shared"), ("gloo", "collective")):
            contest.add_rule(f"Paceline, {label}", rule(transport=transport))
        source, target = torch.ones(2, contest.size_bytes, dtype=torch.uint8)
        contest.syncs[COPY] = lambda: target.copy_(source)
        return interleaved_ms(contest.syncs, REPEATS[model_name], contest.drift)


def on_the_link() -> dict[str, object]:
    with Contest("large") as contest:
        contest.add_averaging_peers()
        contest.add_rule(UNCOMPRESSED, paceline.Average())
        for compress in ("bf16", "int8"):
            contest.add_rule(f"Paceline, {compress}", paceline.Average(compress=compress))
        contest.syncs[EXCHANGE] = contest.enter_context(wire.tcp_exchange(contest.size_bytes))
        sent = {}
        for name, sync in contest.syncs.items():
            contest.drift(name)
            sent[name] = wire.bytes_sent_by(sync)
        times = interleaved_ms(contest.syncs, LINK_REPEATS, contest.drift, warm_ups=0)
        return {"ms": times, "sent_bytes": sent, "parameter_bytes": contest.size_bytes}


def main(case: str) -> None:
    dist.init_process_group("gloo")
    if case == "link":
        hand_back(on_the_link())
    else:
        hand_back({name: on_one_host(name, is_diloco=case == "diloco") for name in models.SHAPES})
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])

"""The suite on ranks of unequal speed."""

import json
import statistics
from typing import Any

from benchlib.launching import launch
from benchlib.tables import print_rows

DDP, AUTO = "DistributedDataParallel", "gradient, balance=auto"
METHODS = {
    DDP: None,
    AUTO: {"name": "gradient", "balance": "auto"},
    "average, balance=auto": {"name": "average", "balance": "auto"},
    "async_easgd": {"name": "async_easgd"},
}
ROUNDS = 2

Outcome = dict[str, Any]


def train(cases: list[tuple[float, Any]]) -> list[tuple[Outcome, ...]]:
    """Return both ranks' outcomes for each slowness and rule."""
    return list(zip(*launch("slow_rank.py", json.dumps(cases)), strict=True))


def late_throughput(by_rank: tuple[Outcome, ...], epoch: int) -> float:
    """Return the examples a second, from when half of the epoch's were done."""
    ends, done = sorted(step for own in by_rank for step in own["epochs"][epoch]), 0
    total = sum(examples for _, examples in ends)
    for at_s, examples in ends:
        if (done := done + examples) >= total / 2:
            return (total - done) / (ends[-1][0] - at_s)
    raise ValueError("The epoch had no steps.")


def seconds_of(by_rank: tuple[Outcome, ...]) -> float:
    return by_rank[0]["epochs"][-1][-1][0] - by_rank[0]["epochs"][0][0][0]


def slow_rank() -> None:
    """Compare throughput and loss on ranks of unequal speed, and time sync.balance=auto on equal ones."""
    for slowness in (2, 4):
        outcomes = dict(zip(METHODS, train([(slowness, sync) for sync in METHODS.values()]), strict=True))
        rows = {}
        for name, by_rank in outcomes.items():
            pairs = zip(by_rank[0]["weights"], outcomes[DDP][0]["weights"], strict=True)
            rows[name] = {
                "Of the ideal": f"{late_throughput(by_rank, 0) / by_rank[0]['ideal']:.1%}",
                "After the swap": f"{late_throughput(by_rank, 1) / by_rank[0]['ideal']:.1%}",
                "Time": f"{seconds_of(by_rank):.1f} s",
                "Loss": f"{by_rank[0]['loss']:.3f}",
                "Weights' gap": f"{max(abs(own - equal) for own, equal in pairs):.0e}",
            }
        print_rows(f"Two CPU ranks at 1:{slowness}", rows)
    cases = [(1, {"name": "gradient", "balance": each}) for each in ("none", "auto", "auto", "none")]
    times = list(map(seconds_of, train(cases * ROUNDS)))
    equal, auto = (statistics.median(times[at::4] + times[3 - at :: 4]) for at in (0, 1))
    print(f"\nOn equal ranks, balance=auto takes {auto:.3f} s against {equal:.3f} ({auto / equal - 1:+.2%}).")

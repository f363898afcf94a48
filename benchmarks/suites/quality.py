"""The suites on how well each rule trains the example's byte model: at equal samples, and in equal time."""

import json
import math
import statistics
from typing import Any, NamedTuple

from benchlib import loss_curves
from benchlib.launching import LOOPBACK_ONLY, ROOT, SHAPED_LINK, can_run, launch
from benchlib.tables import print_rows

DOCS = ROOT / "docs"
DDP, COMPRESSED, SLOW_LINK = "DistributedDataParallel", "compressed_gradient", "slow_link"
# The learning rates and the presets were tuned on seeds from 100 up.
SEEDS, RANKS = (0, 1, 2), (2, 4)
SMALL_MODEL = {"width": 64, "length": 32, "batch": 16}
SHORT_STEPS, LONG_STEPS, EQUIVALENCE_STEPS, SCORES = 400, 1000, 40, 10


class Method(NamedTuple):
    """A way to train: Paceline's `sync` settings or a peer's arguments, with a learning rate."""

    lr: float
    sync: dict[str, Any]
    peer: str | None = None
    # A rule that adds up the ranks' changes divides `lr` among them.
    sums: bool = False


class Outcome(NamedTuple):
    """The loss curve of one training run, and the bytes that a rank sent."""

    # Each score's step, seconds of training and held-out loss.
    curve: list[tuple[int, float, float]]
    sent_bytes: float

    @property
    def loss(self) -> float:
        return self.curve[-1][2]


# By the method's name, with one outcome for each seed.
Outcomes = dict[str, list[Outcome]]

DDP_LR, COMPRESSED_LR, LOCAL_LR = 3e-3, 4.2e-3, 6e-3
RULES = {
    DDP: Method(DDP_LR, {}, "ddp"),
    SLOW_LINK: Method(LOCAL_LR, {"name": SLOW_LINK}),
    COMPRESSED: Method(COMPRESSED_LR, {"name": COMPRESSED}),
    "average": Method(LOCAL_LR, {"name": "average"}),
    "easgd": Method(LOCAL_LR, {"name": "easgd"}),
    "downpour, every 4": Method(LOCAL_LR, {"name": "downpour", "every": 4}, sums=True),
    "diloco": Method(DDP_LR, {"name": "diloco"}),
    "none": Method(DDP_LR, {"name": "none"}),
}
VARIANTS = {
    "gradient": Method(DDP_LR, {"name": "gradient"}),
    "gradient, int8": Method(DDP_LR, {"name": "gradient", "compress": "int8"}),
    "average, int8, overlap 2": Method(LOCAL_LR, {"name": "average", "compress": "int8", "overlap_steps": 2}),
    "async_easgd": Method(LOCAL_LR, {"name": "async_easgd"}),
    "async_downpour, every 4": Method(LOCAL_LR, {"name": "async_downpour", "every": 4}, sums=True),
    "torch's post-local SGD": Method(LOCAL_LR, {"every": 10, "warmup_steps": 40}, "post_local_sgd"),
}
PRESETS = (SLOW_LINK, COMPRESSED)
ON_EVERY_SEED = {name: RULES[name] for name in (DDP, *PRESETS)}
EQUIVALENT_PEERS = {"average": "accelerate_local_sgd", "diloco": "torchft_diloco"}


def train(trials: list[dict[str, Any]], ranks: int, under: list[str] | None = None) -> list[Outcome]:
    """Run all the trials in one launch, since starting ranks costs as much as a short run."""
    results = launch("byte_training.py", *map(json.dumps, trials), ranks=ranks, under=under)[0]
    return [Outcome(**result) for result in results]


def at_equal_samples(methods: dict[str, Method], steps: int, ranks: int) -> Outcomes:
    """Train with each method. The presets and their peer get every seed, and the others only the first.

    Only the first seed is scored along the way.
    """
    runs = [(name, seed) for name in methods for seed in (SEEDS if name in ON_EVERY_SEED else SEEDS[:1])]
    trials = []
    for name, seed in runs:
        lr, sync, peer, sums = methods[name]
        trial = {"peer": peer, "sync": sync, "lr": lr / ranks if sums else lr, "seed": seed, "steps": steps}
        trials.append(SMALL_MODEL | trial | {"score_every": steps // SCORES if seed == SEEDS[0] else steps})
    outcomes: Outcomes = {}
    for (name, _), outcome in zip(runs, train(trials, ranks), strict=True):
        outcomes.setdefault(name, []).append(outcome)
    return outcomes


def over_seeds(preset: str, outcomes: Outcomes) -> dict[str, str]:
    means = {name: statistics.fmean(outcome.loss for outcome in outcomes[name]) for name in (DDP, preset)}
    gaps = (own.loss / ddp.loss - 1 for own, ddp in zip(outcomes[preset], outcomes[DDP], strict=True))
    return {name: f"{loss:.3f}" for name, loss in means.items()} | {
        "Gap": f"{means[preset] / means[DDP] - 1:+z.1%}",
        "Each seed's gap": ", ".join(f"{gap:+z.1%}" for gap in gaps),
        "Fewer bytes": f"{outcomes[DDP][0].sent_bytes / outcomes[preset][0].sent_bytes:.1f}x",
    }


def on_first_seed(name: str, by_ranks: dict[int, Outcomes]) -> dict[str, str]:
    cells = {}
    for ranks, outcomes in by_ranks.items():
        own, ddp = outcomes[name][0], outcomes[DDP][0]
        cells[f"Loss, {ranks} ranks"] = f"{own.loss:.3f} ({own.loss / ddp.loss - 1:+z.1%})"
        cells[f"MiB sent, {ranks} ranks"] = f"{own.sent_bytes / 2**20:.1f}"
    return cells


def draw_losses(short: dict[int, Outcomes], long: dict[int, Outcomes]) -> None:
    groups = (
        ("rules", short, RULES),
        ("variants", short, [DDP, *VARIANTS]),
        ("longer run", long, ON_EVERY_SEED),
    )
    panels = {
        f"Held-out loss on {ranks} ranks: {title}": {
            name: [(step, loss) for step, _, loss in by_ranks[ranks][name][0].curve] for name in names
        }
        for title, by_ranks, names in groups
        for ranks in RANKS
    }
    loss_curves.draw(DOCS / "loss-by-step.svg", panels, "step")


def compare_equivalent_peers() -> None:
    """Compare losses with peers that do the same arithmetic as a rule, and so need no rows of their own."""
    if not can_run(LOOPBACK_ONLY, "The comparison with Accelerate and torchft"):
        return
    shared = SMALL_MODEL | {
        "lr": DDP_LR,
        "seed": SEEDS[0],
        "steps": EQUIVALENCE_STEPS,
        "score_every": EQUIVALENCE_STEPS,
    }
    trials = [shared | {"sync": {"name": rule}} for rule in EQUIVALENT_PEERS]
    trials += [shared | {"peer": peer, "sync": {"every": 10}} for peer in EQUIVALENT_PEERS.values()]
    losses = [f"{outcome.loss:.5f}" for outcome in train(trials, 2, LOOPBACK_ONLY)]
    rows = {
        rule: {"Paceline": losses[at], "Peer": losses[len(EQUIVALENT_PEERS) + at]}
        for at, rule in enumerate(EQUIVALENT_PEERS)
    }
    print_rows(
        f"Held-out loss after {EQUIVALENCE_STEPS} steps, beside Accelerate's LocalSGD and torchft's DiLoCo",
        rows,
    )


def quality() -> None:
    """Compare held-out losses at equal samples, and redraw docs/loss-by-step.svg."""
    short = {ranks: at_equal_samples(RULES | VARIANTS, SHORT_STEPS, ranks) for ranks in RANKS}
    long = {ranks: at_equal_samples(ON_EVERY_SEED, LONG_STEPS, ranks) for ranks in RANKS}
    for preset in PRESETS:
        rows = {
            f"{ranks} ranks, {steps} steps": over_seeds(preset, by_ranks[ranks])
            for ranks in RANKS
            for steps, by_ranks in ((SHORT_STEPS, short), (LONG_STEPS, long))
        }
        print_rows(f"Held-out loss at equal samples, over {len(SEEDS)} seeds", rows)
    rows = {name: on_first_seed(name, short) for name in RULES | VARIANTS}
    print_rows(f"Held-out loss after {SHORT_STEPS} steps, on one seed", rows)
    draw_losses(short, long)
    compare_equivalent_peers()


class TimedCase(NamedTuple):
    """A model and batch, and DistributedDataParallel's steps. `lrs` are its rate and the local rules'."""

    model: dict[str, int]
    steps: int
    lrs: tuple[float, float]


TIMED_CASES = {
    "width 384": TimedCase({"width": 384, "length": 32, "batch": 2, "held_out": 256}, 300, (7e-4, 1e-3)),
    "the example's size": TimedCase({"width": 64, "length": 64, "batch": 32}, 150, (6e-3, 6e-3)),
}
TIMED_RULES = {
    SLOW_LINK: {"name": SLOW_LINK},
    f"{SLOW_LINK}, every 10, overlap 2": {"name": SLOW_LINK, "every": 10, "overlap_steps": 2},
}
# On the peer's own schedule, a rule that ends a hair above its loss would never reach it.
EXTRA_STEPS_FACTOR = 1.1


def run_timed_case(case: TimedCase, seed: int = SEEDS[0]) -> dict[str, Outcome]:
    shared = case.model | {"seed": seed, "score_every": case.steps // SCORES}
    peer = {"peer": "ddp", "sync": {}, "lr": case.lrs[0], "steps": case.steps}
    ours = {"lr": case.lrs[1], "steps": round(case.steps * EXTRA_STEPS_FACTOR)}
    trials = [shared | peer, *(shared | ours | {"sync": sync} for sync in TIMED_RULES.values())]
    trials.append(shared | ours | {"sync": {"name": COMPRESSED}, "lr": peer["lr"]})
    return dict(zip([DDP, *TIMED_RULES, COMPRESSED], train(trials, ranks=1, under=SHAPED_LINK), strict=True))


def against_clock(own: Outcome, ddp: Outcome) -> dict[str, str]:
    """Format the time to the peer's last loss: that of the first score at or under it, not interpolated."""
    steps, seconds, _ = own.curve[-1]
    reached_s = next((at_s for _, at_s, loss in own.curve if loss <= ddp.loss), math.inf)
    share = reached_s / ddp.curve[-1][1]
    return {
        "steps": str(steps),
        "ms a step": f"{1000 * seconds / steps:.0f}",
        "last loss": f"{own.loss:.3f}",
        "time to the peer's loss": f"{reached_s:.1f} s ({share:.2f})" if share < math.inf else "not reached",
    }


def time_to_loss() -> None:
    """Compare the time to a loss over the slow link, and redraw docs/loss-by-time.svg."""
    if not can_run(SHAPED_LINK, "The time to a loss"):
        return
    rows, panels = {}, {}
    for title, case in TIMED_CASES.items():
        outcomes = run_timed_case(case)
        rows |= {f"{title}: {name}": against_clock(own, outcomes[DDP]) for name, own in outcomes.items()}
        panels[f"Held-out loss: {title}"] = {
            name: [(seconds, loss) for _, seconds, loss in own.curve] for name, own in outcomes.items()
        }
    print_rows("Time to DistributedDataParallel's last held-out loss, on 2 ranks and 1 Gbit/s", rows)
    loss_curves.draw(DOCS / "loss-by-time.svg", panels, "seconds")

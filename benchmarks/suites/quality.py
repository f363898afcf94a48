"""The suites on how well each rule trains: its tuning, and its loss at equal samples and in time."""

import json
import math
import statistics
from typing import Any, NamedTuple

from benchlib import loss_curves
from benchlib.launching import FASHION_MNIST, LOOPBACK_ONLY, ROOT, SLOW_LINK, can_run, launch
from benchlib.tables import print_rows

DOCS = ROOT / "docs"
DDP, SPARSE = "DistributedDataParallel", "sparse_link"
SEEDS, TUNING_SEED, RANKS, STEPS, SCORES = (0, 1, 2), 100, 4, 1000, 10

# The keys of `Trial` in workers/rule_training.py.
Trial = dict[str, Any]


class Outcome(NamedTuple):
    """The loss curve of one training run, and what it sent."""

    # Each score's step, seconds of training and held-out loss.
    curve: list[tuple[int, float, float]]
    # The bytes of a ring all-reduce at every step, over Paceline's `sync_bytes`.
    saving: float | None
    wire_bytes: int

    @property
    def loss(self) -> float:
        return self.curve[-1][2]


def adamw(lr: float, beta1: float, beta2: float = 0.999) -> Trial:
    return {"lr": lr, "beta1": beta1, "beta2": beta2}


def rule(name: str, **settings: object) -> Trial:
    return {"sync": {"name": name, **settings}}


def peer(name: str, **arguments: object) -> Trial:
    return {"peer": name, "sync": arguments}


# For each task, the best that the suite `tuning` has found.
TUNED = {
    "text": {
        DDP: peer("ddp") | adamw(4e-3, 0.5),
        SPARSE: rule(SPARSE) | adamw(6e-3, 0.0),
        "slow_link": rule("slow_link") | adamw(6e-3, 0.5),
        "compressed_gradient": rule("compressed_gradient") | adamw(4e-3, 0.5, 0.99),
    },
    "images": {
        DDP: peer("ddp") | adamw(1e-2, 0.5, 0.99),
        SPARSE: rule(SPARSE) | adamw(1e-2, 0.0, 0.99),
        "slow_link": rule("slow_link") | adamw(2.2e-2, 0.9, 0.99),
        "compressed_gradient": rule("compressed_gradient") | adamw(1e-2, 0.5, 0.99),
    },
    "wide": {
        DDP: peer("ddp") | adamw(1e-3, 0.0, 0.99),
        SPARSE: rule(SPARSE) | adamw(1.5e-3, 0.0, 0.99),
        "torch's PowerSGD": peer("power_sgd", rank=8, warmup_steps=2) | adamw(1e-3, 0.0),
        "torchft's DiLoCo": peer("torchft_diloco", every=20, outer_lr=1.0, outer_momentum=0.3)
        | adamw(4.5e-4, 0.5, 0.99),
    },
}
WIDE = {"task": "wide", "steps": 300, "held_out": 256}
LOCAL = adamw(6e-3, 0.5)
UNTUNED = {
    "gradient, int8": TUNED["text"][DDP] | rule("gradient", compress="int8") | {"peer": None},
    "torch's post-local SGD": peer("post_local_sgd", every=10, warmup_steps=40) | LOCAL,
    "average": rule("average") | LOCAL,
    "average, int8, overlap 2": rule("average", compress="int8", overlap_steps=2) | LOCAL,
    "easgd": rule("easgd") | LOCAL,
    "async_easgd": rule("async_easgd") | LOCAL | {"scores": 1},
    "downpour, every 4": rule("downpour", every=4) | LOCAL | {"lr": LOCAL["lr"] / RANKS},
    "diloco": rule("diloco") | adamw(3e-3, 0.9),
    "diloco, every 50": rule("diloco", every=50) | adamw(3e-3, 0.9),
    "diloco, outer momentum 0.3": rule("diloco", outer_momentum=0.3) | adamw(3e-3, 0.9),
    "diloco, every 50, outer momentum 0.3": rule("diloco", every=50, outer_momentum=0.3) | adamw(3e-3, 0.9),
}
SPARSE_VARIANTS = {
    "block 127": rule(SPARSE, block=127),
    "block 6": rule(SPARSE, block=6, outer_lr=0.8),
    "every 2, block 31": rule(SPARSE, every=2, block=31),
    "the same, overlap 1": rule(SPARSE, every=2, block=31, overlap_steps=1),
    "every 4": rule(SPARSE, every=4),
    "error_decay 0.8": rule(SPARSE, error_decay=0.8),
    "error_decay 0.99": rule(SPARSE, error_decay=0.99),
    "warmup_steps 20": rule(SPARSE, warmup_steps=20),
    "optimizer_state average": rule(SPARSE, optimizer_state="average"),
    "Muon": {"muon": True},
    f"{DDP} with Muon": peer("ddp") | adamw(6e-3, 0.9) | {"muon": True},
}


def run_trials(mode: str, trials: list[Trial], ranks: int, under: list[str] | None = None) -> list[Any]:
    """Run all the trials in one launch, since starting ranks costs as much as a short run."""
    arguments = (json.dumps({"task": "text", "steps": STEPS, "seed": SEEDS[0]} | each) for each in trials)
    return launch("rule_training.py", mode, *arguments, ranks=ranks, under=under)[0]


def train(trials: dict[Any, Trial], ranks: int = RANKS, under: list[str] | None = None) -> dict[Any, Outcome]:
    results = run_trials("train", [*trials.values()], ranks, under)
    return {key: Outcome(**result) for key, result in zip(trials, results, strict=True)}


def tasks_at_hand() -> list[str]:
    if not FASHION_MNIST.exists():
        print("The images are left out. Install dataset-fashion-mnist, or set FASHION_MNIST to its folder.")
    return ["text", *["images"] * FASHION_MNIST.exists()]


def against(loss: float, reference: float) -> str:
    return f"{loss:.3f} ({loss / reference - 1:+z.1%})"


def rows_against(outcomes: dict[str, Outcome], reference: Outcome) -> dict[str, dict[str, str]]:
    return {
        name: {
            "Loss": against(own.loss, reference.loss),
            "Fewer bytes": f"{own.saving:.1f}x" if own.saving else "",
        }
        for name, own in outcomes.items()
    }


def tuning() -> None:
    """Give every method the same search over its rate and betas, and try sparse_link's other settings."""
    for task in (*tasks_at_hand(), "wide") if can_run(LOOPBACK_ONLY, "The search") else ():
        shared, ranks = (WIDE, 2) if task == "wide" else ({"task": task}, RANKS)
        trials = [each | shared | {"seed": TUNING_SEED, "beta2": 0.999} for each in TUNED[task].values()]
        for name, tried in zip(TUNED[task], run_trials("search", trials, ranks, LOOPBACK_ONLY), strict=True):
            rows = {
                "{lr:g}, {beta1:g}, {beta2:g}".format(**each): {"Loss": f"{loss:.4f}"} for each, loss in tried
            }
            print_rows(f"Rates and betas for {name} on {task}", rows)
    sparse_variants()


def sparse_variants() -> None:
    base = TUNED["text"][SPARSE] | {"seed": TUNING_SEED}
    outcomes = train({name: base | each for name, each in ({SPARSE: {}} | SPARSE_VARIANTS).items()})
    print_rows("Other settings of sparse_link, on text", rows_against(outcomes, outcomes[SPARSE]))


def at_equal_samples(task: str) -> dict[str, Outcome]:
    """Print the tuned methods' table, and return their outcomes on the first seed."""
    outcomes = train(
        {
            (name, seed): trial | {"task": task, "seed": seed, "scores": SCORES if seed == SEEDS[0] else 1}
            for name, trial in TUNED[task].items()
            for seed in SEEDS
        }
    )
    losses = {name: [outcomes[name, seed].loss for seed in SEEDS] for name in TUNED[task]}
    rows = {
        name: {
            "Loss": against(statistics.fmean(own), statistics.fmean(losses[DDP])),
            "Each seed's gap": ", ".join(f"{a / b - 1:+z.1%}" for a, b in zip(own, losses[DDP], strict=True)),
            "Fewer bytes": f"{outcomes[name, SEEDS[0]].saving or 1:.1f}x",
        }
        for name, own in losses.items()
    }
    print_rows(f"Held-out loss on {task}, after {STEPS} steps on {RANKS} ranks", rows)
    return {name: outcomes[name, SEEDS[0]] for name in TUNED[task]}


def compare_equivalent_peers() -> None:
    """Compare losses with peers that do the same arithmetic as a rule, and so need no rows of their own."""
    if can_run(LOOPBACK_ONLY, "The comparison with Accelerate and torchft"):
        trials = {name: rule(name) for name in ("average", "diloco")}
        trials |= {name: peer(name, every=10) for name in ("accelerate_local_sgd", "torchft_diloco")}
        outcomes = train(
            {name: each | LOCAL | {"steps": 40} for name, each in trials.items()}, 2, LOOPBACK_ONLY
        )
        print_rows(
            "Held-out loss after 40 steps",
            {name: {"Loss": f"{own.loss:.5f}"} for name, own in outcomes.items()},
        )


def quality() -> None:
    """Compare held-out losses at equal samples, and redraw docs/loss-by-step.svg."""
    by_task = {task: at_equal_samples(task) for task in tasks_at_hand()}
    panels = {
        f"Held-out loss: {task}": {
            name: [point[::2] for point in own.curve] for name, own in outcomes.items()
        }
        for task, outcomes in by_task.items()
    }
    loss_curves.draw(DOCS / "loss-by-step.svg", panels, "step")
    print_rows("Other rules on text, on one seed", rows_against(train(UNTUNED), by_task["text"][DDP]))
    compare_equivalent_peers()


# A schedule ends at a rate of zero, so a method that misses the peer's loss is run again on a longer one.
STEPS_FACTORS, TIMED_SCORES = (1.2, 1.8, 2.6), 18


def time_to_loss() -> None:
    """Compare the time to a loss at 100 Mbit/s, and redraw docs/loss-by-time.svg."""
    if not can_run(SLOW_LINK, "The time to a loss"):
        return
    rows, outcomes = {}, {}
    for name, trial in TUNED["wide"].items():
        for factor in (1,) if name == DDP else STEPS_FACTORS:
            length = {"steps": round(factor * WIDE["steps"]), "scores": TIMED_SCORES}
            own = outcomes[name] = train({name: trial | WIDE | length}, ranks=1, under=SLOW_LINK)[name]
            ddp, (steps, seconds, _) = outcomes[DDP], own.curve[-1]
            if (
                reached_s := next((at for _, at, loss in own.curve if loss <= ddp.loss), math.inf)
            ) < math.inf:
                break
        rows[name] = {
            "Steps": str(steps),
            "One step": f"{1000 * seconds / steps:.0f} ms",
            "KiB a step": f"{own.wire_bytes / steps / 1024:.0f}",
            "Final loss": f"{own.loss:.3f}",
            "Time to the peer's loss": f"{reached_s:.1f} s ({reached_s / ddp.curve[-1][1]:.3f})",
        }
    print_rows("Time to DistributedDataParallel's last held-out loss, on 2 ranks and 100 Mbit/s", rows)
    curves = {name: [point[1:] for point in own.curve] for name, own in outcomes.items()}
    loss_curves.draw(DOCS / "loss-by-time.svg", {"Held-out loss: the wide model": curves}, "seconds")

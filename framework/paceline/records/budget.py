"""Defines the records of budget.json, and what a report says of a memory budget."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Start(NamedTuple):
    """What is on the device as a forward pass begins. `other_bytes` is all but the gradients."""

    other_bytes: int
    gradient_bytes: int
    batch_bytes: int

    def covers(self, later: "Start", slack_bytes: int) -> bool:
        """Whether a pass that starts as `later` does needs at most `slack_bytes` more than this one."""
        grown = max(0, later.other_bytes - self.other_bytes) + max(
            0, later.gradient_bytes - self.gradient_bytes
        )
        return grown <= slack_bytes and later.batch_bytes <= self.batch_bytes


class Tradeoff(NamedTuple):
    """A peak, and what it costs as shares of a plain forward and backward pass. The time is modelled."""

    peak_bytes: int
    extra_flops: float
    extra_time: float


@dataclass(frozen=True)
class Choice:
    """The plan of one forward pass in the script, among the others that were found."""

    site: str
    examples: int
    chosen: Tradeoff
    # From plain training down to the lowest peak.
    curve: list[Tradeoff]


@dataclass(frozen=True)
class SavedPlan:
    """A recomputation plan, with what is needed to recognise its pass in a later run."""

    choice: Choice
    start: Start
    # The replayable ops of the pass with their outputs' bytes, and how many come before backward begins.
    ops: list[tuple[str, int]]
    forward_ops: int
    # Pairs of an op's number and an output's position.
    dropped: list[tuple[int, int]]
    # The ops that must not be replayed, since a write that bypassed torch was seen next to them.
    distrusted: list[int]


@dataclass(frozen=True)
class SavedPlans:
    """The contents of budget.json."""

    budget_bytes: int
    plans: list[SavedPlan] = field(default_factory=list)

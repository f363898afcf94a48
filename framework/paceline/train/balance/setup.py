"""Checks `sync.balance`, and gives the shares that a run starts with."""

import math
from collections.abc import Sequence

from paceline.data.shares import Shares
from paceline.errors import ConfigError
from paceline.memory.monitor import MemoryMonitor
from paceline.settings import AUTO
from paceline.sync.rules import SyncRule, is_balanced
from paceline.train.balance.solver import StepTime, level
from paceline.train.step.stepper import Stepper


def check_balance(rule: SyncRule, ranks: int) -> None:
    if not isinstance(rule.balance, str) and len(rule.balance) != ranks:
        shares = ",".join(f"{each:g}" for each in rule.balance)
        raise ConfigError(
            f"sync.balance=[{shares}] has {len(rule.balance)} shares, but the run has {ranks} "
            f"rank{'s' * (ranks > 1)}. Give one share for each rank, or set sync.balance=auto."
        )


def check_balance_under_fsdp(rule: SyncRule, island_size: int) -> None:
    if rule.balance == AUTO and island_size > 1:
        raise ConfigError(
            "sync.balance=auto cannot work with FSDP, whose ranks wait for each other in every layer, so "
            "that all seem equally slow. Give a share for each rank, as in sync.balance=[2,1]."
        )


def first_shares(rule: SyncRule, ranks: int, batch_size: int, limits: Sequence[int] | None) -> Shares | None:
    """Return the given shares, or under `auto` the most nearly equal ones that are within `limits`."""
    if not is_balanced(rule, ranks):
        return None
    if not isinstance(rule.balance, str):
        return Shares(rule.balance)
    return Shares(level([StepTime(1, 1.0, 0.0)] * ranks, ranks * batch_size, 1, limits or [math.inf] * ranks))


def limit_of(stepper: Stepper, memory: MemoryMonitor, found: int | None, largest: int) -> float:
    """Return the most examples that a rank can take in a step, which has had up to `largest`."""
    if stepper.settings.micro_batch_size and stepper.has_run_a_step:
        return math.inf
    return found or memory.room_for(largest)

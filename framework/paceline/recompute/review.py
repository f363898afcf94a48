"""Checks that a budget can be met before the first optimizer step, and says what would work if it cannot."""

import bisect
import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import has_compiled
from paceline.errors import ConfigError
from paceline.memory.tensor_meter import TensorMeter
from paceline.optimizer.shard import stepped_on_device
from paceline.recompute.planner import Planner
from paceline.recompute.simulator import PlanOutcome
from paceline.recompute.trace import PassTrace
from paceline.settings import KiB, MiB, format_bytes

# The share of the budget that a plan leaves free: for rounding, and for untraced scratch space.
MARGIN = 0.01
# A refusal names a budget this much above the lowest, since the next run's traces may differ a little.
_ADVICE_MARGIN = 0.003
_NOTABLE_SHARE = 0.1


class BudgetError(ConfigError):
    """Raised when `memory.budget` cannot be met."""


class ProjectedPass(NamedTuple):
    """A traced pass as it will be in later steps, when the optimizer's state exists."""

    trace: PassTrace
    # What the step before may still hold during the forward pass.
    retained_bytes: int
    # Whether data.micro_batch_size applies to it, as in run.step.
    can_split: bool


def target_of(budget_bytes: int) -> int:
    """Return the peak that a plan aims at, a little under the budget."""
    return int(budget_bytes * (1 - MARGIN))


def outcome_for(planner: Planner, budget_bytes: int | None) -> PlanOutcome:
    """Return plain training if that fits, else the cheapest way to meet the budget, else the lowest peak."""
    if budget_bytes is None or planner.plain.peak_bytes <= budget_bytes:
        return planner.plain
    return planner.cheapest(target_of(budget_bytes)) or planner.lowest()


def review(setting: str, budget_bytes: int, passes: Sequence[ProjectedPass], update_bytes: int) -> None:
    """Raise BudgetError, with advice, unless every pass and the optimizer step can meet the budget.

    `update_bytes` is the peak outside the passes, which is in the optimizer step.
    """
    planners = [Planner(projected.trace) for projected in passes]
    fits = [
        each.plain.peak_bytes <= budget_bytes or each.can_meet(target_of(budget_bytes)) for each in planners
    ]
    if all(fits) and update_bytes <= budget_bytes:
        return
    needs = [
        lowest_budget_of(Planner(trace.raised(0, retained_bytes)) if retained_bytes else planner)
        for planner, (trace, retained_bytes, _) in zip(planners, passes, strict=True)
    ]
    lowest_bytes = max([update_bytes, *needs])
    sentences = [
        f"{setting} cannot be met. The lowest budget that can is memory.budget={_as_override(lowest_bytes)}."
    ]
    if update_bytes > budget_bytes:
        sentences.append(
            f"The optimizer's step alone needs {format_bytes(update_bytes)}, with the parameters, gradients "
            "and sync state, so no micro-batch would help. Try fused=True, or an optimizer with less state."
        )
    else:
        tight = [projected for projected, has_room in zip(passes, fits, strict=True) if not has_room]
        sentences.append(_micro_batch_advice(tight, budget_bytes))
    if any(each.simulator.outlasting_bytes > _NOTABLE_SHARE * lowest_bytes for each in planners):
        sentences.append(
            "A graph outlives its iteration, and so is kept whole. Leave out retain_graph=True, and compute "
            "metrics under torch.no_grad()."
        )
    if has_compiled():
        sentences.append(
            "Nothing that torch.compile has compiled is recomputed, so try the model without it."
        )
    raise BudgetError(" ".join(sentences))


def lowest_budget_of(planner: Planner) -> float:
    """Return the lowest budget that the planner's pass can meet."""
    return min(planner.plain.peak_bytes, planner.lowest().peak_bytes / (1 - MARGIN))


def _micro_batch_advice(passes: Sequence[ProjectedPass], budget_bytes: int) -> str:
    size = min(_largest_micro_batch(projected, target_of(budget_bytes)) for projected in passes)
    if not size:
        return "No micro-batch is likely to meet this one. Shorten the examples, or try precision=bf16."
    if all(projected.can_split for projected in passes):
        return f"To keep this one, set data.micro_batch_size={size}."
    return f"To keep this one, use batches of {size}, or run.step with data.micro_batch_size={size}."


def _largest_micro_batch(projected: ProjectedPass, target_bytes: int) -> int:
    """Return the largest micro-batch that is likely to meet the target, or 0."""
    trace = projected.trace

    def is_too_large(size: int) -> bool:
        cut = trace.cut_to(size).raised(0, projected.retained_bytes * size // trace.examples)
        return Planner(cut).lowest_so_far.peak_bytes > target_bytes

    return bisect.bisect_left(range(1, trace.examples), True, key=is_too_large)


def _as_override(size_bytes: float) -> str:
    """Format a size, rounded up, as a command-line override takes it."""
    size_bytes *= 1 + _ADVICE_MARGIN
    unit, name = (MiB, "MiB") if size_bytes >= 100 * MiB else (KiB, "KiB")
    return f"{math.ceil(size_bytes / unit)}{name}"


class OptimizerMemory(NamedTuple):
    """The memory that an optimizer step takes."""

    state_bytes: int = 0
    # What the optimizer step allocates beside its state, and frees again.
    temporary_bytes: int = 0


def is_estimable(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def estimate_optimizer_memory(optimizer: Optimizer, has_gradients: bool = True) -> OptimizerMemory:
    """Estimate an optimizer's memory before its first step, by stepping a clone on meta tensors.

    Only torch's own optimizers are estimated, and others give zeros: their clone could share state with them.
    Unless the model `has_gradients`, every parameter that requires one is taken to get one.
    """
    kind = type(optimizer)
    if not is_estimable(optimizer):
        return OptimizerMemory()
    clone = object.__new__(kind)
    groups = [_meta_group(optimizer, group, has_gradients) for group in optimizer.param_groups]
    vars(clone).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    meter = TensorMeter(torch.device("meta"))
    meter.start()
    try:
        with torch.no_grad():
            inspect.unwrap(kind.step)(clone)
    except Exception:
        return OptimizerMemory()  # It needs a closure, sparse gradients or the values themselves.
    finally:
        meter.stop()
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return OptimizerMemory(meter.live_bytes, 0 if is_fused else meter.peak_bytes - meter.live_bytes)


def _meta_group(optimizer: Optimizer, group: dict[str, Any], has_gradients: bool) -> dict[str, Any]:
    """Copy a parameter group, with meta tensors in place of the parameters that have gradients."""
    trained = [p for p in group["params"] if (p.grad is not None if has_gradients else p.requires_grad)]
    clones = [
        torch.empty_like(parameter, device="meta") for parameter in stepped_on_device(optimizer, trained)
    ]
    for clone in clones:
        clone.grad = torch.empty_like(clone)
    is_on_gpu = any(parameter.is_cuda for parameter in trained)
    settings = {key: float(value) if isinstance(value, Tensor) else value for key, value in group.items()}
    foreach = is_on_gpu if group.get("foreach") is None else group["foreach"]
    return settings | {"params": clones, "foreach": foreach, "fused": False, "capturable": False}

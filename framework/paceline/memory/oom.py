"""Explains an out-of-memory error: where it was raised, what held the memory, and what would help.

A step that failed does not show what the rest of it needs: a language model's loss can take many times what
all its layers did. So no batch size or budget is ever guessed. A setting is named only if its effect can be
bounded, or if it is `auto`, which measures.
"""

import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import NamedTuple

import psutil
import torch
from torch import nn

from paceline.memory.allocator import FRAGMENTATION_ADVICE
from paceline.memory.meter import Headroom
from paceline.memory.timeline import LEAK_ADVICE
from paceline.records.memory import ModuleMemory
from paceline.settings import MiB, format_bytes, parse_size
from paceline.tensors import tensors_in

# Growth between steps of this share of the device is the cause, and not the batch.
_LEAKED_SHARE = 0.3
# Allowances for the allocator's gaps: round the training state, and between activations.
_USABLE_SHARE, _GAPS_FACTOR = 0.97, 1.3
# This much of a pass may not shrink with the batch: cuBLAS has a workspace for forward and one for backward.
_WORKSPACE_BYTES = 64 * MiB
# A pass that stopped partway is taken to need this many times what it had asked for by then.
_UNFINISHED_FACTOR = 4
# The batch finder's trials see at least this many steps.
_STEPS_IN_TRIALS = 5
_WHOLE_MODEL = "More GPUs would not help, since each holds the whole model"
_PHASE_NAMES = {"setup": "set-up", "forward": "the forward pass", "backward": "the backward pass"}
_PHASE_NAMES |= {"optimizer": "the optimizer's step", "sync": "a sync", "evaluation": "evaluation"}

# torch swallows the errors of a convolution's workspaces, and raises this once no algorithm is left.
_NO_ALGORITHM = re.compile(r"(GET|FIND) was unable to find an engine|Unable to find a valid cuDNN algorithm")
# Libraries that allocate for themselves report exhaustion in their own words.
_OOM_WORDS = re.compile(
    rf"out of memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory|{_NO_ALGORITHM.pattern}"
)
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+ (?:[KMGT]iB|b))")
# Tensors can be freed as the error travels up, so torch's account of the moment itself is the better one.
_TORCH_FIGURES = re.compile(
    r"([\d.]+ [KMGT]iB) is allocated by PyTorch.*? ([\d.]+ (?:[KMGT]iB|b))\w* is reserved"
)


class Saving(NamedTuple):
    """A change that frees memory at any batch size: for the whole step, or in the optimizer's step only."""

    change: str
    held_bytes: int = 0
    temporary_bytes: int = 0


@dataclass(frozen=True)
class FailedStep:
    """The settings of the step that ran out of memory, which the fixes would change."""

    # It is 0 if the script has not said.
    batch_size: int
    micro_batch_size: int | None
    # Whether run.step is in use, and whether data.batch_size sets the batches.
    splits_batches: bool
    makes_batches: bool
    # The keys that are not `auto` yet, and that this job could run trials for.
    searchable_keys: tuple[str, ...]
    # What the optimizers' step will allocate and free again, if known, and whether fused=True avoids that.
    temporary_bytes: int | None
    can_fuse: bool
    # What the optimizers and syncing will hold in training, and the part that sync.offload would move.
    optimizer_bytes: int
    sync_bytes: int
    offloadable_bytes: int
    # How to get smaller batches, under another library's trainer.
    trainers_fix: str | None = None
    # The settings of memory.shard and memory.offload_optimizer that are open to it, cheapest first.
    shardings: tuple[Saving, ...] = ()
    # The gradients that memory.shard=gradients already keeps off the device.
    sharded_gradient_bytes: int = 0
    # Whether more ranks would make each one's state smaller, as things are set.
    is_sharded: bool = False
    may_budget: bool = True


@dataclass(frozen=True)
class OomSite:
    """Where in a run memory ran out. `has_graph` says whether activations were kept for backward."""

    step: int
    phase: str
    in_epoch: bool
    has_trained: bool
    has_graph: bool = False
    module: str | None = None
    # Both are false where a CPU's limit was passed, which is noticed only afterwards.
    is_outside_run_step: bool = False
    is_retryable: bool = False

    def __str__(self) -> str:
        is_between = self.phase == "setup" and self.has_trained
        where = "between passes" if is_between else f"in {_PHASE_NAMES[self.phase]}"
        return f"at step {self.step}, {where}" + (f" (module {self.module})" if self.module else "")


@dataclass(frozen=True)
class Demand:
    """What the failed step wanted of its device."""

    # The parameters, gradients, optimizer state and sync state, as they will be in training.
    state: dict[str, int]
    # The most that all other tensors took in a pass, of the phases that have finished.
    finished_pass_bytes: int
    budget_bytes: int | None
    is_under_budget: bool
    # The allocation that failed, and the other tensors at that moment.
    asked_bytes: int = 0
    other_bytes: int = 0


class Diagnosis:
    """Holds `causes`, which are sentences, and `fixes`, which are alternatives with the surest first."""

    def __init__(self, site: OomSite, headroom: Headroom, demand: Demand, step: FailedStep) -> None:
        self.causes: list[str] = []
        self.fixes: list[str] = []
        self._site, self._headroom, self._demand, self._step = site, headroom, demand, step
        state = demand.state
        self._optimizer_bytes = max(state["optimizer"], step.optimizer_bytes)
        self._model_bytes = state["parameters"] + state["gradients"] + self._optimizer_bytes
        self._model_bytes -= step.sharded_gradient_bytes
        self._sync_bytes = max(state["sync"], step.sync_bytes)
        self._room_bytes = headroom.capacity_bytes - headroom.outside_bytes
        self._spare_bytes = self._room_bytes - self._model_bytes - self._sync_bytes
        self._splits = step.splits_batches and not site.is_outside_run_step
        self._size = min((self._splits and step.micro_batch_size) or step.batch_size, step.batch_size)
        may_be_pass = self._splits or not step.splits_batches or site.module or site.phase == "backward"
        self._in_pass = site.in_epoch and site.phase in ("forward", "backward") and bool(may_be_pass)
        self._add_main_cause()
        self._add_further_causes()

    def _add_main_cause(self) -> None:
        site, headroom, step = self._site, self._headroom, self._step
        spare = f"{format_bytes(max(0, self._spare_bytes))} is left beside the training state."
        is_state = site.phase == "optimizer" or (site.phase == "sync" and step.offloadable_bytes)
        if not self._demand.state["parameters"]:
            self.causes.append(f"{_WHOLE_MODEL}.")
            self.fixes.append("Build a smaller model, or one in bf16, or use a larger GPU.")
            self.fixes.append("Or shard it with FSDP: build it on the meta device, and call fully_shard.")
        elif headroom.leaked_bytes >= _LEAKED_SHARE * headroom.capacity_bytes:
            self.causes.append(
                f"{format_bytes(headroom.leaked_bytes)} has piled up between iterations since the first one, "
                "so a smaller batch would only put this off."
            )
            self.fixes.append(LEAK_ADVICE)
        elif is_state or self._spare_bytes <= (step.temporary_bytes or 0):
            self._add_state_cause()
        elif site.phase == "evaluation" and site.has_graph:
            self.causes.append("Gradients were on, so every activation was kept.")
            self.fixes.append("Use run.evaluate, or torch.no_grad().")
        elif site.phase == "evaluation":
            self.causes.append(spare)
            self.fixes.append("Evaluate in smaller batches.")
        elif self._in_pass:
            self._add_batch_cause()
        else:
            self.causes.append(spare)
            if site.has_graph:
                self.causes.append("Gradients were on, so every activation was kept.")
                self.fixes.append("If no gradient is needed, use torch.no_grad().")
            self.fixes.append(
                "Work in smaller pieces here, and keep data sets and collected outputs on the CPU."
            )

    def _add_state_cause(self) -> None:
        step, needs = self._step, format_bytes(self._model_bytes)
        self.causes.append(f"Parameters, gradients and optimizer state need {needs} at any batch size.")
        if step.temporary_bytes:
            self.causes.append(f"The optimizer's step takes {format_bytes(step.temporary_bytes)} more.")
        if step.offloadable_bytes:
            self.causes.append(f"Syncing holds {format_bytes(self._sync_bytes)}.")
        self.fixes += self._state_fixes()
        if step.is_sharded:
            self.fixes.append("Use more GPUs, or larger islands, which divide what is sharded among them.")
        elif self._model_bytes >= self._room_bytes or not step.offloadable_bytes:
            self.causes.append(
                "More GPUs help only under memory.shard or FSDP, since each holds the whole model."
            )
        if step.temporary_bytes is None and step.shardings:
            self.fixes.append(
                f"Move the optimizer's state, whose size is not known: {step.shardings[0].change}."
            )
        if self._optimizer_bytes:
            saved = format_bytes(self._optimizer_bytes)
            self.fixes.append(f"Change the optimizer: one with less state saves up to {saved}.")
        self.fixes.append("Freeze layers, keep the weights in bf16, or use a smaller model or a larger GPU.")

    def _state_fixes(self) -> Iterator[str]:
        """Yield each smallest set of savings that makes room for the training state and for a batch.

        The cheapest sharding that does so follows them.
        """
        step, savings = self._step, []
        if step.temporary_bytes is None:
            return
        if step.can_fuse and step.temporary_bytes:
            savings.append(Saving("give the optimizer fused=True", temporary_bytes=step.temporary_bytes))
        fusing = savings[:]
        if step.offloadable_bytes:
            savings.append(Saving("set sync.offload=true", held_bytes=step.offloadable_bytes))
        for count in range(1, len(savings) + 1):
            if fixes := list(filter(None, map(self._fix_by, itertools.combinations(savings, count)))):
                yield from fixes
                break
        choices = [chosen for each in step.shardings for chosen in ([each], [*fusing, each])]
        yield from itertools.islice(filter(None, map(self._fix_by, choices)), 1)

    def _fix_by(self, chosen: Sequence[Saving]) -> str | None:
        """Word these savings as a fix, if they make enough room."""
        site, temporary_bytes = self._site, self._step.temporary_bytes or 0
        freed_bytes = sum(each.held_bytes for each in chosen) + max(each.temporary_bytes for each in chosen)
        usable_bytes = self._spare_bytes - int((1 - _USABLE_SHARE) * self._room_bytes)
        left_bytes = usable_bytes - temporary_bytes + freed_bytes
        pass_bytes = _GAPS_FACTOR * self._demand.finished_pass_bytes
        least_pass_bytes = min(pass_bytes, _WORKSPACE_BYTES)
        if left_bytes <= least_pass_bytes or (site.phase == "sync" and not chosen[-1].held_bytes):
            return None
        changes = " and ".join(each.change for each in chosen)
        fix = f"{changes[0].upper()}{changes[1:]}, which frees about {format_bytes(freed_bytes)}"
        if site.phase in ("optimizer", "sync") and 0 < pass_bytes <= left_bytes:
            return f"{fix}."
        if site.in_epoch:
            return f"{fix}, and also: {self._batch_fix(left_bytes)}"
        return f"{fix}, and leaves {format_bytes(left_bytes)} for activations."

    def _add_batch_cause(self) -> None:
        demand, spare_bytes = self._demand, self._spare_bytes
        batch = f"a batch of {self._size}" if self._size else "the batch"
        self.causes.append(f"Activations have {format_bytes(spare_bytes)}, and {batch} needs more.")
        if self._size == 1:
            self.causes.append(f"{_WHOLE_MODEL} and a whole example.")
        # An op needs its input, its output and then their gradients, none of which can be recomputed away.
        may_recompute = 3 * demand.asked_bytes <= spare_bytes
        if not may_recompute:
            self.causes.append("That one tensor is too large for recomputing to help.")
        if demand.budget_bytes is None:
            self.fixes.append(self._batch_fix(spare_bytes))
            if may_recompute and not self._step.may_budget:
                self.fixes.append("Recompute activations with torch.utils.checkpoint.")
            elif may_recompute and self._step.trainers_fix:
                self.fixes.append("Recompute activations: set memory.budget, which says if it is too low.")
            elif may_recompute:
                where = "" if self._splits else " It acts on a forward pass in run.forward()."
                self.fixes.append(
                    f"Recompute activations: `paceline plan` shows what memory.budget can reach.{where}"
                )
            return
        if not demand.is_under_budget:
            self.causes.append("memory.budget never acted on this pass, which was not in run.forward().")
            if may_recompute:
                self.fixes.append("Put the forward pass in `with run.forward():`, or use run.step.")
        elif may_recompute and demand.budget_bytes > self._room_bytes:
            self.causes.append(
                f"memory.budget is above the {format_bytes(self._room_bytes)} that tensors have."
            )
            self.fixes.append("Lower memory.budget: `paceline plan` shows what it can reach.")
        elif may_recompute:
            self.causes.append("Recomputing cannot meet memory.budget at this size.")
        self.fixes.append(self._batch_fix(spare_bytes))

    def _batch_fix(self, spare_bytes: int) -> str:
        """Return the way to make a pass need less than `spare_bytes`."""
        site, demand, step, size = self._site, self._demand, self._step, self._size
        if size == 1:
            return "Shorten the examples."
        if step.trainers_fix:
            return step.trainers_fix
        if not self._splits and not step.makes_batches:
            smaller = f"batches of fewer than {size}" if size else "smaller batches"
            return f"Have your source make {smaller}, and use more GPUs to keep the total."
        pass_bytes = _GAPS_FACTOR * demand.finished_pass_bytes
        if self._in_pass:
            pass_bytes = max(pass_bytes, _UNFINISHED_FACTOR * (demand.other_bytes + demand.asked_bytes))
        key = "data.micro_batch_size" if self._splits else "data.batch_size"
        effect = "The batch stays the same." if self._splits else "More GPUs keep the total."
        # A later batch may be larger than the trials' were. Only run.step on a GPU then tries again.
        is_covered = site.step < _STEPS_IN_TRIALS or (self._splits and site.is_retryable)
        if key in step.searchable_keys and is_covered and pass_bytes / size <= spare_bytes:
            return f"Set {key}=auto, which measures what fits. {effect}"
        return f"Halve {key}, from {size}, until the step fits. {effect}"

    def _add_further_causes(self) -> None:
        headroom = self._headroom
        if 0 < self._demand.asked_bytes <= headroom.cached_bytes >= 0.05 * headroom.capacity_bytes:
            self.causes.append(
                "The cache had room, but in fragments, which torch's expandable segments avoid."
            )
            # In a step, room for this one tensor says nothing of those that follow.
            if not self._in_pass and self._site.phase != "optimizer":
                self.fixes.append(FRAGMENTATION_ADVICE)
        if headroom.other_processes_bytes >= 0.02 * headroom.capacity_bytes:
            held = format_bytes(headroom.other_processes_bytes)
            self.fixes.append(f"Use a GPU that is free. Other processes hold {held} of this one.")
        if headroom.beyond_limit_bytes > 0:
            unused = format_bytes(headroom.beyond_limit_bytes)
            self.fixes.append(f"Raise the limit: memory.limit leaves {unused} of the device unused.")


def find_oom(error: BaseException | None) -> BaseException | None:
    """Return the out-of-memory error that is `error`, or that caused it."""
    for _ in range(8):
        is_worded = isinstance(error, RuntimeError) and _OOM_WORDS.search(str(error))
        if error is None or isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worded:
            return error
        error = error.__cause__
    return None


def locate(
    error: BaseException, site: OomSite, model: nn.Module | None, is_evaluating: Callable[[nn.Module], bool]
) -> OomSite:
    """Refine `site` from the traceback, whose frames still hold the running modules and their tensors."""
    names = {id(module): name for name, module in model.named_modules()} if model is not None else {}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # A script's own backward pass may have run before `BackwardDetector` knew of any.
    if ("torch.autograd", "backward") in _functions(frames) and site.phase in ("setup", "forward"):
        site = replace(site, phase="backward", in_epoch=site.in_epoch or not site.has_trained)
    # The traceback ends where the error was caught, which may be inside loss_fn.
    callers = [frame for frame, _ in traceback.walk_stack(frames[0])] if frames else []
    in_run_step = ("paceline.run", "step") in _functions(frames + callers)
    site = replace(site, is_outside_run_step=not in_run_step, is_retryable=in_run_step)
    inside = [frame.f_locals for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)]
    if not inside:
        return site
    # A copy of the model, such as an average of its weights, is run only to evaluate.
    outermost = inside[0]["self"]
    is_copy = id(outermost) not in names and not site.in_epoch and not outermost.training
    evaluating = site.phase == "evaluation" or is_evaluating(outermost) or is_copy
    has_graph = any(tensor.grad_fn for values in inside for tensor in tensors_in(list(values.values())))
    site = replace(site, phase="evaluation" if evaluating else site.phase, has_graph=has_graph)
    if site.phase == "setup" and has_graph and not site.has_trained and id(outermost) in names:
        # A loop with `run.end_step` tells of its first step only when that is over.
        site = replace(site, phase="forward", in_epoch=True)
    own = [id(values["self"]) for values in inside if names.get(id(values["self"]))]
    return replace(site, module=names[own[-1]]) if own else site


def _functions(frames: list[FrameType]) -> set[tuple[str | None, str]]:
    return {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}


def explain_oom(
    error: BaseException,
    rank: int,
    site: OomSite,
    headroom: Headroom,
    held: dict[str, int],
    demand: Demand,
    modules: list[ModuleMemory],
    step: FailedStep,
) -> str:
    """Return the message for a device that ran out of memory. It ends with a list of fixes.

    `held` has the bytes of the parameters, gradients, optimizer and sync now.
    """
    match = _REQUEST.search(str(error))
    asked_bytes = _parse_bytes(match[1]) if match else 0
    if figures := _TORCH_FIGURES.search(str(error)):
        headroom = replace(
            headroom, allocated_bytes=_parse_bytes(figures[1]), cached_bytes=_parse_bytes(figures[2])
        )
    rest_bytes = max(0, headroom.allocated_bytes - sum(held.values()))
    parts = held | {"activations" if held["parameters"] else "tensors": rest_bytes}
    parts |= {"cache": headroom.cached_bytes, "context and libraries": headroom.outside_bytes}
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    sentences = [
        f"Rank {rank} ran out of memory {site}"
        + (f", asking for {format_bytes(asked_bytes)}." if asked_bytes else "."),
        f"It could have {format_bytes(headroom.capacity_bytes)}, and held: "
        + ", ".join(f"{name} {format_bytes(size)}" for name, size in ranked if size)
        + ".",
    ]
    if modules and (top := modules[0]).activation_bytes >= 0.01 * rest_bytes:
        sentences.append(f"Module {top.name} keeps most activations: {format_bytes(top.activation_bytes)}.")
    diagnosis = Diagnosis(
        site, headroom, replace(demand, asked_bytes=asked_bytes, other_bytes=rest_bytes), step
    )
    sentences += diagnosis.causes
    if _NO_ALGORITHM.search(str(error)):
        sentences.append(
            "The error was cuDNN's, which says the same of a convolution that it does not support on this "
            "GPU. If memory was not short, try another dtype, or torch.backends.cudnn.enabled = False."
        )
    return _with_fixes(" ".join(sentences), diagnosis.fixes)


def is_host_oom(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def explain_host_oom(error: BaseException, rank: int, site: OomSite) -> str:
    """Return the message for a GPU rank that ran out of RAM, where the GPU's remedies would mislead."""
    match, held_bytes = _REQUEST.search(str(error)), psutil.Process().memory_info().rss
    return _with_fixes(
        f"Rank {rank} ran out of memory {site}: the host's RAM, and not the GPU's. It "
        + (f"asked for {format_bytes(_parse_bytes(match[1]))}, " if match else "")
        + f"held {format_bytes(held_bytes)}, and {format_bytes(psutil.virtual_memory().available)} was free. "
        "Each rank and each loader worker has its own copy of the data.",
        ["Map the data from disk.", "Lower data.num_workers."],
    )


def _with_fixes(cause: str, fixes: list[str]) -> str:
    return "\n- ".join([f"{cause}\nWhat to do:", *fixes])


def _parse_bytes(size: str) -> int:
    return int(parse_size("", size).amount) if float(size.split()[0]) else 0

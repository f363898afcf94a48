"""Explains an out-of-memory error: where it was raised, what held the memory, and what would help."""

import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import psutil
import torch
from torch import nn

from paceline.memory.allocator import FRAGMENTATION_ADVICE
from paceline.memory.meter import Headroom
from paceline.memory.timeline import LEAK_ADVICE
from paceline.records.memory import ModuleMemory
from paceline.settings import MiB, format_bytes, parse_size
from paceline.tensors import tensors_in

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
_PHASE_NAMES = {"setup": "set-up", "forward": "the forward pass", "backward": "the backward pass"}
_PHASE_NAMES |= {"optimizer": "the optimizer's step", "sync": "a sync", "evaluation": "evaluation"}
_STAGING_BYTES = 8 * MiB
# Growth between steps of this share of the device is the cause, and not the batch.
_LEAKED_SHARE = 0.3
# Of the room, what a budget may take: the allocator's gaps come on top.
_BUDGET_SHARE = 0.9
_WHOLE_MODEL = "More GPUs would not help, since each holds the whole model"


@dataclass(frozen=True)
class FailedStep:
    """The settings of the step that ran out of memory, which the remedies would change."""

    batch_size: int
    micro_batch_size: int | None
    precision: str
    # Whether run.step is in use, and whether data.batch_size sets the batches.
    splits_batches: bool
    makes_batches: bool
    budget_bytes: int | None = None


@dataclass(frozen=True)
class OomSite:
    """Where in a run memory ran out. `has_graph` says whether activations were kept for backward."""

    step: int
    phase: str
    in_epoch: bool
    has_trained: bool
    has_graph: bool = False
    module: str | None = None
    # The share of the model's modules that come up to that one.
    progress: float = 1.0

    def __str__(self) -> str:
        is_between = self.phase == "setup" and self.has_trained
        where = "between passes" if is_between else f"in {_PHASE_NAMES[self.phase]}"
        return f"at step {self.step}, {where}" + (f" (module {self.module})" if self.module else "")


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
    functions = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
    if ("torch.autograd", "backward") in functions and site.phase in ("setup", "forward"):
        site = replace(site, phase="backward")
    inside = [frame.f_locals for frame in frames if isinstance(frame.f_locals.get("self"), nn.Module)]
    if not inside:
        return site
    # A copy of the model, such as an average of its weights, is run only to evaluate.
    outermost = inside[0]["self"]
    is_copy = id(outermost) not in names and not site.in_epoch and not outermost.training
    evaluating = site.phase == "evaluation" or is_evaluating(outermost) or is_copy
    has_graph = any(tensor.grad_fn for values in inside for tensor in tensors_in(list(values.values())))
    site = replace(site, phase="evaluation" if evaluating else site.phase, has_graph=has_graph)
    own = [id(values["self"]) for values in inside if names.get(id(values["self"]))]
    if not own:
        return site
    return replace(site, module=names[own[-1]], progress=(list(names).index(own[-1]) + 1) / len(names))


def explain_oom(
    error: BaseException,
    rank: int,
    site: OomSite,
    headroom: Headroom,
    held: dict[str, int],
    needed: dict[str, int],
    modules: list[ModuleMemory],
    step: FailedStep,
) -> str:
    """Return the message for a device that ran out of memory.

    `held` has the bytes of the parameters, gradients, optimizer and sync now, and `needed` those in training.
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
    wanted_bytes = rest_bytes + asked_bytes
    sentences += [
        *_remedies(site, headroom, needed, wanted_bytes, step),
        *_further_remedies(headroom, needed, asked_bytes),
    ]
    if _NO_ALGORITHM.search(str(error)):
        sentences.append(
            "The error was cuDNN's, which says the same of a convolution that it does not support on this "
            "GPU. If memory was not short, try another dtype, or torch.backends.cudnn.enabled = False."
        )
    return " ".join(sentences)


def is_host_oom(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def explain_host_oom(error: BaseException, rank: int, site: OomSite) -> str:
    """Return the message for a GPU rank that ran out of RAM, where the GPU's remedies would mislead."""
    match, held_bytes = _REQUEST.search(str(error)), psutil.Process().memory_info().rss
    return (
        f"Rank {rank} ran out of memory {site}: the host's RAM, and not the GPU's. It "
        + (f"asked for {format_bytes(_parse_bytes(match[1]))}, " if match else "")
        + f"held {format_bytes(held_bytes)}, and {format_bytes(psutil.virtual_memory().available)} was free. "
        "Each rank and each loader worker has its own copy of the data, so map it from disk, or lower "
        "data.num_workers."
    )


def _parse_bytes(size: str) -> int:
    return int(parse_size("", size).amount) if float(size.split()[0]) else 0


def _remedies(
    site: OomSite, headroom: Headroom, needed: dict[str, int], wanted_bytes: int, step: FailedStep
) -> Iterator[str]:
    """Yield the main cause, and what helps against it."""
    model_bytes = sum(needed.values()) - needed["sync"]
    spare_bytes = headroom.capacity_bytes - headroom.outside_bytes - model_bytes
    if not needed["parameters"]:
        yield f"{_WHOLE_MODEL}. Build a smaller one, or one in bf16, or use a larger GPU."
    elif headroom.leaked_bytes >= _LEAKED_SHARE * headroom.capacity_bytes:
        yield f"{format_bytes(headroom.leaked_bytes)} has piled up between iterations since the first one,"
        yield f"so a smaller batch would only put this off. {LEAK_ADVICE}"
    elif spare_bytes <= 0 or site.phase == "optimizer":
        yield f"Parameters, gradients and optimizer state need {format_bytes(model_bytes)} at any batch size."
        if spare_bytes <= 0 or needed["sync"] <= _STAGING_BYTES:
            yield f"{_WHOLE_MODEL}."
        if spare_bytes > needed["sync"]:
            yield f"fused=True saves the optimizer temporaries of up to {format_bytes(needed['gradients'])}."
        if needed["optimizer"]:
            yield f"An optimizer with less state saves up to {format_bytes(needed['optimizer'])}."
        yield "Freezing layers or bf16 weights shrink all three; else shard the model with FSDP."
    elif site.phase == "evaluation" and site.has_graph:
        yield "Gradients were on, so every activation was kept. Use run.evaluate, or torch.no_grad()."
    elif site.phase == "evaluation":
        yield f"Evaluate in smaller batches: {format_bytes(spare_bytes)} is left beside the training state."
    elif site.in_epoch and site.phase in ("forward", "backward"):
        # The pass did not finish, so its need is a guess, and gets a wide margin.
        share = min(0.5, 0.6 * site.progress * spare_bytes / max(wanted_bytes, 1))
        yield from _batch_remedies(step, headroom, spare_bytes, share)
    else:
        yield f"{format_bytes(spare_bytes)} is left beside the training state."
        if site.has_graph:
            yield "Gradients were on, so every activation was kept. If none is needed, use torch.no_grad()."
        yield "Work in smaller pieces here, and keep data sets and collected outputs on the CPU."


def _batch_remedies(step: FailedStep, headroom: Headroom, spare_bytes: int, share: float) -> Iterator[str]:
    """Yield ways to cut the activations to about `share` of what they were."""
    size = min((step.splits_batches and step.micro_batch_size) or step.batch_size, step.batch_size)
    smaller = 1 << max(int(size * share).bit_length() - 1, 0)
    yield f"Activations have {format_bytes(spare_bytes)}, and a batch of {size} needs more."
    if size == 1:
        yield f"{_WHOLE_MODEL} and a whole example. Shorten the examples."
    elif step.splits_batches:
        yield f"Try data.micro_batch_size={smaller} or data.micro_batch_size=auto, which keep the batch."
    elif step.makes_batches:
        yield f"Try data.batch_size={smaller} or data.batch_size=auto, and more GPUs to keep the total."
    else:
        yield f"Have your source make batches of {smaller}, and use more GPUs to keep the total."
    where = "" if step.splits_batches else ", with the forward pass in run.forward(),"
    budget_bytes = int(_BUDGET_SHARE * (headroom.capacity_bytes - headroom.outside_bytes))
    if step.budget_bytes is None or step.budget_bytes > budget_bytes:
        yield f"memory.budget={budget_bytes // MiB}MiB{where} recomputes activations to make them fit."
    else:
        yield "Recomputing cannot meet memory.budget at this size."
    if step.precision == "fp32":
        yield f"precision=bf16{where} about halves activations."


def _further_remedies(headroom: Headroom, needed: dict[str, int], asked_bytes: int) -> Iterator[str]:
    """Yield what would make room whatever the main cause is."""
    if needed["sync"] > _STAGING_BYTES:
        state = format_bytes(needed["sync"] - _STAGING_BYTES)
        yield f"sync.offload=true frees about {state}, and more GPUs would share that out."
    if 0 < asked_bytes <= headroom.cached_bytes >= 0.05 * headroom.capacity_bytes:
        yield f"The cache had room, but in fragments. {FRAGMENTATION_ADVICE}"
    if headroom.other_processes_bytes >= 0.02 * headroom.capacity_bytes:
        yield f"Other processes hold {format_bytes(headroom.other_processes_bytes)} of the device."
    if headroom.beyond_limit_bytes > 0:
        yield f"memory.limit leaves {format_bytes(headroom.beyond_limit_bytes)} of the device unused."

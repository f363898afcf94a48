"""Explains an out-of-memory error: where it was raised, what held the memory, and what would help."""

import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

import psutil
import torch
from torch import nn

from paceline.memory.meter import Headroom
from paceline.memory.remedies import Demand, Diagnosis, FailedStep, OomSite
from paceline.records.memory import ModuleMemory
from paceline.settings import format_bytes, parse_size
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

"""Explaining an out-of-memory error: where it struck, what held the memory, and what would help."""

import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import psutil
import torch
from torch import nn

from paceline.memory import leaks
from paceline.memory.diagnosis import FRAGMENTATION_ADVICE
from paceline.records.memory import ModuleMemory
from paceline.settings import MiB, format_bytes, parse_size
from paceline.tensors import tensors_in

# torch swallows the errors of a convolution's workspaces, and raises this once no algorithm is left.
_NO_ALGORITHM = re.compile(r"(GET|FIND) was unable to find an engine|Unable to find a valid cuDNN algorithm")
# Libraries that allocate for themselves report exhaustion in their own words.
_SIGNS = re.compile(
    rf"out of memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory|{_NO_ALGORITHM.pattern}"
)
_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+ (?:[KMGT]iB|b))")
# Tensors can be freed as the error travels up, so torch's account of the moment itself is the better one.
_ACCOUNT = re.compile(r"([\d.]+ [KMGT]iB) is allocated by PyTorch.*? ([\d.]+ (?:[KMGT]iB|b))\w* is reserved")
_PLACES = {"setup": "set-up", "forward": "the forward pass", "backward": "the backward pass"}
_PLACES |= {"optimizer": "the optimizer's step", "sync": "a sync", "evaluation": "evaluation"}
_STAGING_BYTES = 8 * MiB
# Growth between iterations of this share of the device is the cause, and not the batch.
_LEAKED_SHARE = 0.3
# Of the room, what a budget may take: the allocator's gaps come on top.
_BUDGET_SHARE = 0.9
_WHOLE_MODEL = "More GPUs would not help, since each holds the whole model"


@dataclass(frozen=True)
class FailedStep:
    """The settings that remedies would change."""

    batch_size: int
    micro_batch_size: int | None
    precision: str
    # Whether run.step is in use, and whether data.batch_size sets the batches.
    splits_batches: bool
    deals_batches: bool
    budget_bytes: int | None = None


@dataclass(frozen=True)
class Room:
    """The device when the error came. `capacity_bytes` is what this process could have had."""

    capacity_bytes: int
    outside_bytes: int
    allocated_bytes: int | None
    unusable_bytes: int = 0
    others_bytes: int = 0
    beyond_limit_bytes: int = 0
    leaked_bytes: int = 0


@dataclass(frozen=True)
class Place:
    step: int
    phase: str
    in_pass: bool
    has_trained: bool
    has_graph: bool = False
    module: str | None = None
    # The share of the model's modules that come up to that one.
    progress: float = 1.0

    def __str__(self) -> str:
        is_between = self.phase == "setup" and self.has_trained
        where = "between passes" if is_between else f"in {_PLACES[self.phase]}"
        return f"at step {self.step}, {where}" + (f" (module {self.module})" if self.module else "")


def find_oom(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error that is `error`, or that caused it."""
    for _ in range(8):
        is_worded = isinstance(error, RuntimeError) and _SIGNS.search(str(error))
        if error is None or isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worded:
            return error
        error = error.__cause__
    return None


def locate(
    error: BaseException, place: Place, model: nn.Module | None, is_evaluating: Callable[[nn.Module], bool]
) -> Place:
    """The traceback's frames still hold the modules that were running, and their tensors."""
    names = {id(module): name for name, module in model.named_modules()} if model is not None else {}
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = [values for values in frames if isinstance(values.get("self"), nn.Module)]
    if not inside:
        return place
    # A copy of the model, such as an average of its weights, is run only to evaluate.
    outermost = inside[0]["self"]
    is_copy = id(outermost) not in names and not place.in_pass and not outermost.training
    evaluating = place.phase == "evaluation" or is_evaluating(outermost) or is_copy
    has_graph = any(tensor.grad_fn for values in inside for tensor in tensors_in(list(values.values())))
    place = replace(place, phase="evaluation" if evaluating else place.phase, has_graph=has_graph)
    own = [id(values["self"]) for values in inside if names.get(id(values["self"]))]
    if not own:
        return place
    return replace(place, module=names[own[-1]], progress=(list(names).index(own[-1]) + 1) / len(names))


def explain(
    error: BaseException,
    rank: int,
    place: Place,
    room: Room,
    held: dict[str, int],
    needed: dict[str, int],
    modules: list[ModuleMemory],
    job: FailedStep,
) -> str:
    """`held` has the parameters, gradients, optimizer and sync now, and `needed` during training."""
    match = _REQUEST.search(str(error))
    asked_bytes = _bytes(match[1]) if match else 0
    if account := _ACCOUNT.search(str(error)):
        room = replace(room, allocated_bytes=_bytes(account[1]), unusable_bytes=_bytes(account[2]))
    rest_bytes = None if room.allocated_bytes is None else max(0, room.allocated_bytes - sum(held.values()))
    parts = held | {"activations" if held["parameters"] else "tensors": rest_bytes or 0}
    parts |= {"cache": room.unusable_bytes, "context and libraries": room.outside_bytes}
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    sentences = [
        f"Rank {rank} ran out of memory {place}"
        + (f", asking for {format_bytes(asked_bytes)}." if asked_bytes else "."),
        f"It could have {format_bytes(room.capacity_bytes)}, and held: "
        + ", ".join(f"{name} {format_bytes(size)}" for name, size in ranked if size)
        + ".",
    ]
    if modules and (top := modules[0]).activation_bytes >= 0.01 * (rest_bytes or 0):
        sentences.append(f"Module {top.name} keeps most activations: {format_bytes(top.activation_bytes)}.")
    wanted_bytes = (rest_bytes or 0) + asked_bytes
    sentences += [*_remedies(place, room, needed, wanted_bytes, job), *_reliefs(room, needed, asked_bytes)]
    if _NO_ALGORITHM.search(str(error)):
        sentences.append(
            "The error was cuDNN's, which says the same of a convolution that it does not support on this "
            "GPU. If memory was not short, try another dtype, or torch.backends.cudnn.enabled = False."
        )
    return " ".join(sentences)


def is_of_the_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def explain_host(error: BaseException, rank: int, place: Place) -> str:
    """For a rank on a GPU, where the remedies for the device would mislead."""
    match, held_bytes = _REQUEST.search(str(error)), psutil.Process().memory_info().rss
    return (
        f"Rank {rank} ran out of memory {place}: the host's RAM, and not the GPU's. It "
        + (f"asked for {format_bytes(_bytes(match[1]))}, " if match else "")
        + f"held {format_bytes(held_bytes)}, and {format_bytes(psutil.virtual_memory().available)} was free. "
        "Each rank and each loader worker has its own copy of the data, so map it from disk, or lower "
        "data.num_workers."
    )


def _bytes(size: str) -> int:
    return int(parse_size("", size).amount) if float(size.split()[0]) else 0


def _remedies(
    place: Place, room: Room, needed: dict[str, int], wanted_bytes: int, job: FailedStep
) -> Iterator[str]:
    model_bytes = sum(needed.values()) - needed["sync"]
    spare_bytes = room.capacity_bytes - room.outside_bytes - model_bytes
    if not needed["parameters"]:
        yield f"{_WHOLE_MODEL}. Build a smaller one, or one in bf16, or use a larger GPU."
    elif room.leaked_bytes >= _LEAKED_SHARE * room.capacity_bytes:
        yield f"{format_bytes(room.leaked_bytes)} has piled up between iterations since the first one,"
        yield f"so a smaller batch would only put this off. {leaks.ADVICE}"
    elif spare_bytes <= 0 or place.phase == "optimizer":
        yield f"Parameters, gradients and optimizer state need {format_bytes(model_bytes)} at any batch size."
        if spare_bytes <= 0 or needed["sync"] <= _STAGING_BYTES:
            yield f"{_WHOLE_MODEL}."
        if spare_bytes > needed["sync"]:
            yield f"fused=True saves the optimizer temporaries of up to {format_bytes(needed['gradients'])}."
        if needed["optimizer"]:
            yield f"An optimizer with less state saves up to {format_bytes(needed['optimizer'])}."
        yield "Freezing layers or bf16 weights shrink all three; else shard the model with FSDP."
    elif place.phase == "evaluation" and place.has_graph:
        yield "Gradients were on, so every activation was kept. Use run.evaluate, or torch.no_grad()."
    elif place.phase == "evaluation":
        yield f"Evaluate in smaller batches: {format_bytes(spare_bytes)} is left beside the training state."
    elif place.in_pass and place.phase in ("forward", "backward"):
        # The pass did not finish, so its need is a guess, and gets a wide margin.
        share = min(0.5, 0.6 * place.progress * spare_bytes / max(wanted_bytes, 1))
        yield from _smaller_steps(job, room, spare_bytes, share)
    else:
        yield f"{format_bytes(spare_bytes)} is left beside the training state."
        if place.has_graph:
            yield "Gradients were on, so every activation was kept. If none is needed, use torch.no_grad()."
        yield "Work in smaller pieces here, and keep data sets and collected outputs on the CPU."


def _smaller_steps(job: FailedStep, room: Room, spare_bytes: int, share: float) -> Iterator[str]:
    size = min((job.splits_batches and job.micro_batch_size) or job.batch_size, job.batch_size)
    smaller = 1 << max(int(size * share).bit_length() - 1, 0)
    yield f"Activations have {format_bytes(spare_bytes)}, and a batch of {size} needs more."
    if size == 1:
        yield f"{_WHOLE_MODEL} and a whole example. Shorten the examples."
    elif job.splits_batches:
        yield f"Try data.micro_batch_size={smaller} or data.micro_batch_size=auto, which keep the batch."
    elif job.deals_batches:
        yield f"Try data.batch_size={smaller} or data.batch_size=auto, and more GPUs to keep the total."
    else:
        yield f"Have your source make batches of {smaller}, and use more GPUs to keep the total."
    where = "" if job.splits_batches else ", with the forward pass in run.forward(),"
    budget_bytes = int(_BUDGET_SHARE * (room.capacity_bytes - room.outside_bytes))
    if job.budget_bytes is None or job.budget_bytes > budget_bytes:
        yield f"memory.budget={budget_bytes // MiB}MiB{where} recomputes activations to make them fit."
    else:
        yield "Recomputing cannot meet memory.budget at this size."
    if job.precision == "fp32":
        yield f"precision=bf16{where} about halves activations."


def _reliefs(room: Room, needed: dict[str, int], asked_bytes: int) -> Iterator[str]:
    if needed["sync"] > _STAGING_BYTES:
        state = format_bytes(needed["sync"] - _STAGING_BYTES)
        yield f"sync.offload=true frees about {state}, and more GPUs would share that out."
    if 0 < asked_bytes <= room.unusable_bytes >= 0.05 * room.capacity_bytes:
        yield f"The cache had room, but in fragments. {FRAGMENTATION_ADVICE}"
    if room.others_bytes >= 0.02 * room.capacity_bytes:
        yield f"Other processes hold {format_bytes(room.others_bytes)} of the device."
    if room.beyond_limit_bytes > 0:
        yield f"memory.limit leaves {format_bytes(room.beyond_limit_bytes)} of the device unused."

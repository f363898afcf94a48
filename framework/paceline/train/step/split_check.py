"""Checks that a cut along a batch's first dimension leaves its gradient as it is."""

import contextlib
import enum
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from paceline.data.batch import count_examples, map_parts, tensors_of
from paceline.data.micro_batches import OWN_SPLIT, fields_of, rows_of
from paceline.data.randomness import generators_kept, random_state
from paceline.errors import PacelineError
from paceline.fsdp import fsdp_modules_in
from paceline.heap import collections_paused
from paceline.host_copy import HostCopy
from paceline.memory.oom import find_oom
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.coordinator import Coordinator
from paceline.tensors import parameters_of
from paceline.train.metrics import Metrics
from paceline.train.step.accumulation import split_loss
from paceline.train.step.backup import ObjectBackup, is_same
from paceline.train.step.precision import Autocast

_EXAMPLES = 4
# The default `ignore_index` of torch's losses.
_IGNORED_LABEL = -100
_LEAST_SPREAD = 0.001
_IGNORED_LABELS = (
    "The micro-batches have different numbers of labels that are not {0}, but count equally. If loss_fn "
    "takes a mean over those labels, give their number too: `return loss, (labels != {0}).sum()`."
)
_NO_MEAN = (
    "Under sync.balance each rank counts by its examples, but loss_fn's result is not a mean over them, so "
    "the model differs from that of equal batches. Return a mean, and the count that it is taken over: "
    "`return loss, tokens`."
)
_NO_COLLECTIVES = "Other ranks may not be checking their batches, so the check can make no collective."
# Gradients show a wrong cut where a young model's loss hardly does. The last layers' need almost no graph.
_PARAMETERS, _SAMPLE_NUMEL = 3, 4096
_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.04
# fp16 gradients underflow unless they are scaled. The largest scale that does not overflow is taken.
_SCALES = (2.0**14, 2.0**7, 1.0)
_RANDOM_FLOATS = ("rand", "rand_like", "uniform_", "randn", "randn_like", "normal", "normal_")


class _Verdict(enum.StrEnum):
    """What a check has found. Checkpoints hold these values."""

    CUT = "cut"
    WHOLE = "whole"
    TOO_LARGE = "too large"
    WEIGHTS = "weights"
    CLASS_WEIGHTS = "class weights"
    UNKNOWN = "unknown"


_WARNINGS = {
    _Verdict.WHOLE: (
        "data.micro_batch_size is ignored, and the batch is taken whole, because loss_fn fails or gives "
        "another gradient when it is cut along its first dimension. That happens with time-first batches, "
        f"flat tables of targets, and losses that compare examples. To cut it, call {OWN_SPLIT}."
    ),
    _Verdict.TOO_LARGE: (
        "Training goes on with wrong gradients: loss_fn gives another gradient when this batch is cut along "
        "its first dimension, but it is too large for the memory or the budget to be taken whole. Lower "
        f"data.batch_size, or call {OWN_SPLIT}."
    ),
    _Verdict.WEIGHTS: (
        "Micro-batches do not add up to the whole batch's gradient, because loss_fn's result is not a mean "
        "over the examples. Return a mean, and the count that it is taken over: `return loss, tokens`."
    ),
    _Verdict.CLASS_WEIGHTS: (
        "Micro-batches do not add up to the whole batch's gradient, because a loss with class weights is a "
        "mean over the labels' weights. Give their sum too: `return loss, class_weights[labels].sum()`."
    ),
    _Verdict.UNKNOWN: (
        "data.micro_batch_size cuts this batch along its first dimension, which may not be its examples. "
        "That could not be checked, because loss_fn is random, makes a collective as FSDP does, or gives no "
        f"finite loss on a few examples. To say how it is cut, call {OWN_SPLIT}."
    ),
}


class SplitCheck:
    """Compares the gradient of a few examples with that of their halves, once for each kind of batch."""

    def __init__(
        self,
        model: nn.Module,
        autocast: Autocast,
        device: torch.device,
        metrics: Metrics,
        findings: Findings,
        coordinator: Coordinator,
    ) -> None:
        self._model, self._autocast, self._device = model, autocast, device
        self._metrics, self._findings, self._coordinator = metrics, findings, coordinator
        self._verdicts: dict[str, str] = {}
        self._family = ""
        self._checked_for_mean: list[Optimizer] = []
        self._unweighted_steps = 0
        # For each ignored label, whether a batch's parts had unequal shares of it, and when that is known.
        self._unequal: list[tuple[int, HostCopy]] = []
        self._losses = _LossesSeen()

    def allows(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        parts: list[tuple[Any, int]],
        is_counted: bool,
        optimizer: Optimizer,
        may_be_whole: bool,
    ) -> bool:
        """Say whether to train on `parts` in place of the batch."""
        examples = sum(count for _, count in parts)
        fields = set(fields_of(batch, examples))
        # Lengths are left out, so that one that equals the batch size by chance changes nothing.
        function = _function_of(loss_fn)
        name = function.__qualname__, getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
        self._family = family = (
            f"{name} {is_counted} {sorted({(field.kind, field.ndim) for field in fields})}"
        )
        kind = f"{family} {sorted({(field.kind, field.ndim) for field in fields if not field.is_cut})}"
        if family not in self._verdicts and kind not in self._verdicts:
            is_plain = all(field.is_cut and not field.may_be_time_first for field in fields)
            # A list of labels bears a count out, as a sampler does.
            is_by_example = is_plain and (is_counted or any(field.ndim == 1 for field in fields))
            if (
                verdict := self._check(loss_fn, batch, parts, parameters_of(optimizer), is_by_example)
            ) is None:
                return True
            self._verdicts[family if verdict == _Verdict.WHOLE else kind] = verdict.value
            if verdict != _Verdict.CUT and (may_be_whole or verdict != _Verdict.WHOLE):
                self._warn(verdict)
        if self._verdicts.get(family) == _Verdict.WHOLE and not may_be_whole:
            self.give_up()
        return self._verdicts.get(family) != _Verdict.WHOLE

    def warn_unless_mean(self, loss_fn: Callable[[Any], Any], batch: Any, optimizer: Optimizer) -> None:
        """Check once for each optimizer that ranks with unequal batches can be weighted by their examples."""
        if optimizer in self._checked_for_mean or (examples := count_examples(batch) or 0) < 2:
            return
        self._checked_for_mean.append(optimizer)
        verdict = self._check(
            loss_fn, batch, [(batch, examples)], parameters_of(optimizer), is_by_example=True
        )
        if verdict in (_Verdict.WEIGHTS, _Verdict.CLASS_WEIGHTS):
            self._findings.warn("unequal_batches", _NO_MEAN)

    @property
    def has_refused_a_cut(self) -> bool:
        return _Verdict.WHOLE in self._verdicts.values()

    def note_unweighted(self, parts: list[tuple[Any, int]]) -> None:
        """Warn of a loss with no weight, if micro-batches ignore unequal shares of labels.

        It looks at ever fewer batches, and reads a GPU's answer only when that has come.
        """
        self._unweighted_steps += 1
        if self._unweighted_steps.bit_count() == 1:
            for label in sorted(self._losses.ignored_labels | {_IGNORED_LABEL}):
                if (differ := _shares_differ(label, parts)) is not None:
                    self._unequal.append((label, HostCopy(differ)))
        while self._unequal and self._unequal[0][1].has_arrived():
            label, copy = self._unequal.pop(0)
            if copy.wait():
                message = _IGNORED_LABELS.format(label)
                self._findings.warn("micro_batch_split", message, subject=_Verdict.WEIGHTS.value)

    def give_up(self) -> None:
        """Allow the latest kind of batch to be cut after all, since it does not fit whole."""
        self._verdicts[self._family] = _Verdict.TOO_LARGE.value
        self._warn(_Verdict.TOO_LARGE)

    def state_dict(self) -> dict[str, Any]:
        return {"splits": self._verdicts}

    def load_state_dict(self, state: State) -> None:
        self._verdicts = dict(state.get("splits", {}))

    def _warn(self, verdict: _Verdict) -> None:
        self._findings.warn("micro_batch_split", _WARNINGS[verdict], subject=verdict.value)

    @collections_paused()
    def _check(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        parts: list[tuple[Any, int]],
        trained: list[Tensor],
        is_by_example: bool,
    ) -> _Verdict | None:
        """Return None if the first examples have no weight, so that a later batch has to tell.

        A batch that `is_by_example` is cut unless the check shows that to be wrong.
        """
        if fsdp_modules_in(self._model):
            return _Verdict.CUT if is_by_example else _Verdict.UNKNOWN  # Each pass needs the other ranks.
        examples, (first_part, size) = sum(count for _, count in parts), parts[0]
        few = min(examples, _EXAMPLES, 2 * size)
        spans = [(0, few), (0, few // 2), (few // 2, few), (0, few)]
        samples = [(rows_of(batch, examples, *span), span[1] - span[0]) for span in spans]
        modules, self._losses.has_class_weights = list(self._model.modules()), False
        # Some models return a loss only in training mode, so the second try changes only the leaves.
        for quiet in (modules, [each for each in modules if next(each.children(), None) is None]):
            with contextlib.suppress(_Failed):
                verdict = _judge(*self._measure(loss_fn, samples, trained, quiet))
                # A few examples often have equal weights, above all where one class is rare.
                if self._losses.has_class_weights and verdict != _Verdict.WHOLE:
                    return _Verdict.CLASS_WEIGHTS
                return _Verdict.CUT if verdict == _Verdict.UNKNOWN and is_by_example else verdict
        if is_by_example:
            return _Verdict.CUT
        try:
            self._measure(loss_fn, [(first_part, size)], trained, [])
        except _Failed as failed:
            # A smaller size may mend a lack of memory, and the step itself explains our own refusals.
            is_the_cut = not (find_oom(failed) or isinstance(failed.__cause__, PacelineError))
            return _Verdict.WHOLE if is_the_cut else _Verdict.UNKNOWN
        return _Verdict.UNKNOWN

    def _measure(
        self,
        loss_fn: Callable[[Any], Any],
        samples: list[tuple[Any, int]],
        trained: list[Tensor],
        quiet: list[nn.Module],
    ) -> tuple[list[tuple[Tensor, float]], float, bool]:
        """Return each sample's result and weight, a tolerance, and whether loss_fn was random."""
        home = getattr(_function_of(loss_fn), "__module__", None)
        results, tolerance, is_random = [], _TOLERANCE, False
        with self._aside(trained, quiet) as watched:
            roots = [loss_fn, self._model, *self._model.buffers()]
            snapshot = ObjectBackup(roots, partial(_is_the_scripts, home))
            for sample, count in samples:
                try:
                    with generators_kept(self._device, ()):
                        before = random_state(self._device)
                        with self._autocast(), _WithoutNoise(self._device, self._losses) as mode:
                            loss, weight = split_loss(loss_fn(_copied(sample)))
                        self._losses.has_class_weights &= weight is None
                        is_random |= snapshot.has_drawn() or not is_same(before, random_state(self._device))
                        results.append((_summary(loss, watched), float(count if weight is None else weight)))
                    tolerance = _HALF_TOLERANCE if mode.has_seen_half else tolerance
                    del loss
                except Exception as error:
                    raise _Failed from error
                finally:
                    snapshot.restore()
        return results, tolerance, is_random

    @contextlib.contextmanager
    def _aside(self, trained: list[Tensor], quiet: list[nn.Module]) -> Iterator[list[Tensor]]:
        """Yield the last parameters, with all others frozen, and `quiet` in eval mode. Nothing is logged."""
        trainable = {id(each): each for each in (*self._model.parameters(), *trained) if each.requires_grad}
        ours = set(map(id, trained))
        watched = [each for each in trainable.values() if id(each) in ours][-_PARAMETERS:]
        with contextlib.ExitStack() as undo:
            undo.enter_context(warnings.catch_warnings(action="ignore"))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(self._metrics.muted())
            undo.enter_context(self._coordinator.refusing(_NO_COLLECTIVES))
            for module in quiet:
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            for parameter in trainable.values():
                undo.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(any(parameter is each for each in watched))
            for parameter in watched:
                undo.callback(setattr, parameter, "grad", parameter.grad)
            yield watched


class _Failed(Exception):
    """loss_fn has raised on a sample."""


class _LossesSeen:
    """What the calls of torch's losses in loss_fn say about the count that their mean is taken over."""

    def __init__(self) -> None:
        self.ignored_labels: set[int] = set()
        self.has_class_weights = False

    def note(self, labels: Tensor, options: dict[str, Any]) -> None:
        if options.get("reduction") == "mean" and not labels.is_floating_point():
            self.ignored_labels.add(options["ignore_index"])
            if (weights := options["weight"]) is not None:
                self.has_class_weights |= bool(weights.min() != weights.max())


class _WithoutNoise(TorchFunctionMode):
    """Leaves out dropout and batch statistics, and gives each example the same noise."""

    def __init__(self, device: torch.device, losses: _LossesSeen) -> None:
        self._device, self._losses, self.has_seen_half = device, losses, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (getattr(func, "__module__", None) or "").startswith(
            "torch.distributed"
        ) and dist.get_world_size() > 1:
            raise PacelineError(_NO_COLLECTIVES)
        if func in (F.cross_entropy, F.nll_loss):
            self._losses.note(args[1], kwargs)
        if args and (name == "batch_norm" or "dropout" in name) and "native" not in name:
            return args[0].clone()
        if name in (*_RANDOM_FLOATS, "randint", "randint_like"):
            generator = kwargs.get("generator")
            with generators_kept(self._device, [generator] if generator else []):
                result = func(*args, **kwargs)
            if name in _RANDOM_FLOATS:
                return torch.full_like(result, 0.5) if result.requires_grad else result.fill_(0.5)
            return result.fill_(kwargs.get("high", [0, *(n for n in args if isinstance(n, int))][-1]) - 1)
        result = func(*args, **kwargs)
        self.has_seen_half |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result


def _summary(loss: Tensor, parameters: list[Tensor]) -> Tensor:
    """Return the loss followed by a sample of its gradients, on the host."""
    for scale in _SCALES:
        gradients: Any = [None] * len(parameters)
        # There may be no graph, or one that only backward() can follow. The loss then has to do.
        with contextlib.suppress(RuntimeError):
            gradients = torch.autograd.grad(loss * scale, parameters, retain_graph=True, allow_unused=True)
        pieces = [loss.detach().real.reshape(1).to("cpu", torch.float64)]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            count = min(parameter.numel(), _SAMPLE_NUMEL)
            piece = torch.zeros(count, dtype=torch.float64, device="cpu")
            if gradient is not None and not gradient.is_sparse:
                places = torch.arange(count, device="cpu") * (parameter.numel() - 1) // max(count - 1, 1)
                piece.copy_(gradient.real.flatten()[places])
            pieces.append(piece / scale)
        if (summary := torch.cat(pieces)).isfinite().all():
            break
    return summary


def _judge(results: list[tuple[Tensor, float]], tolerance: float, is_random: bool) -> _Verdict | None:
    """Compare the whole with its halves, which come after it, and are followed by the whole again."""
    (whole, _), *halves, (again, _) = results
    halves = [(result, weight) for result, weight in halves if weight]
    if not halves:
        return None
    if not all(result.isfinite().all() for result in (whole, *(each for each, _ in halves))):
        return _Verdict.UNKNOWN

    def is_near(other: Tensor) -> bool:
        return all(
            (whole[part] - other[part]).norm()
            <= tolerance * max(each[part].norm() for each, _ in halves) + 1e-7
            for part in (slice(1), slice(1, None))
        )

    total = sum(weight for _, weight in halves)
    if is_near(torch.stack([result * (weight / total) for result, weight in halves]).sum(0)):
        return _Verdict.CUT
    if is_random or not is_near(again):
        return _Verdict.UNKNOWN
    first, second = halves[0][0], halves[-1][0]
    share = float((whole - second) @ (first - second) / (first - second).square().sum())
    is_other_mean = 0.05 < share < 0.95 and is_near(second.lerp(first, share))
    return _Verdict.WEIGHTS if is_other_mean or is_near(first + second) else _Verdict.WHOLE


def _shares_differ(label: int, parts: list[tuple[Any, int]]) -> Tensor | None:
    """Return whether that label's share differs between the parts, or None with no table of labels."""
    tables = (
        [each for each in tensors_of(part) if each.dtype in (torch.int64, torch.uint8) and each.ndim > 1]
        for part, _ in parts
    )
    by_field = [
        torch.stack([(each.long() == label).float().mean() for each in field])
        for field in zip(*tables, strict=False)
    ]
    spreads = [shares.max() - shares.min() for shares in by_field if shares.device == by_field[0].device]
    return torch.stack(spreads).max() > _LEAST_SPREAD if spreads else None


def _copied(batch: Any) -> Any:
    """Return a copy that loss_fn may change in place."""
    if isinstance(batch, Tensor):
        return batch.detach().clone().requires_grad_(batch.requires_grad)
    return batch.copy() if isinstance(batch, np.ndarray) else map_parts(_copied, batch)


def _function_of(loss_fn: Any) -> Any:
    while isinstance(loss_fn, partial):
        loss_fn = loss_fn.func
    return inspect.unwrap(loss_fn) if inspect.isroutine(loss_fn) else type(loss_fn)


def _is_the_scripts(home: str | None, value: Any) -> bool:
    """Say whether loss_fn may keep state in it. A library's objects may belong to other threads."""
    module = value.__module__ if isinstance(value, FunctionType) else type(value).__module__
    return isinstance(value, nn.Module | SimpleNamespace) or module in (home, "__main__") or _is_own(module)


@cache
def _is_own(module: str | None) -> bool:
    """Say whether a module is one of the user's files, and not Python's, Paceline's or an installed one."""
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_library = str(module).partition(".")[0] in {*sys.stdlib_module_names, "paceline"}
    return (
        path.endswith(".py")
        and not is_library
        and not {"site-packages", "dist-packages"} & {*Path(path).parts}
    )

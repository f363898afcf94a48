"""Makes sure that each optimizer's gradients are synced exactly once before it steps."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled
from paceline.data.batch import Guessed
from paceline.data.counting import warn_of_gradient_weights
from paceline.errors import PacelineError
from paceline.records.findings import Findings
from paceline.state import State
from paceline.sync.coordinator import Op
from paceline.sync.engine import SyncEngine
from paceline.sync.gradients.hooks import nodes_of
from paceline.sync.strategies.gradient import GradientWeight
from paceline.train.step.accumulation import Weight
from paceline.train.step.state import StepState

_MOST_IN_ONE_NODE = 0.75


class GradientSync:
    """Passes gradients to the sync engine wherever the rule needs them, for `run.step` and for own loops.

    An own loop may sync by `run.backward`, by `run.sync_gradients`, or unknowingly by `scaler.unscale_`.
    """

    def __init__(self, sync: SyncEngine, step: StepState, findings: Findings, is_scaled: bool) -> None:
        self._sync, self._step, self._findings, self._is_scaled = sync, step, findings, is_scaled
        # This rank's weight in each optimizer's latest exchange.
        self._weights: dict[Optimizer, GradientWeight] = {}
        self._optimizers: Sequence[Optimizer] = ()
        self._overlapped: set[Optimizer] = set()
        # The optimizers whose gradients are synced: by the script's call, or early by the scaler.
        self._synced: set[Optimizer] = set()
        self._synced_early: set[Optimizer] = set()
        self._samples_at_sync: dict[Optimizer, int] = {}
        # A subclass that calls its parent's step may run the hooks twice.
        self._has_checked_step = False
        # Under memory.shard=gradients, this rank's micro-batches after the one whose gradients come next.
        self.passes_left = 0

    def register_hooks(self, optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
        self._optimizers, self._samples_at_sync = optimizers, dict.fromkeys(optimizers, 0)
        return [
            *(each.register_step_pre_hook(self._before_step) for each in optimizers),
            *(each.register_step_post_hook(self._require_synced) for each in optimizers),
            *(each.register_step_pre_hook(self._wrap_closure) for each in optimizers if needs_closure(each)),
        ]

    @property
    def is_shared(self) -> bool:
        """Whether gradients are averaged with those of other ranks."""
        return (strategy := self._sync.gradients) is not None and not strategy.reducer.is_local

    @property
    def is_needed(self) -> bool:
        return self._sync.gradients is not None

    @property
    def reads_weights(self) -> bool:
        """Whether the host needs a loss's weight, and so waits for the GPU in any case."""
        return (strategy := self._sync.gradients) is not None and strategy.reducer.reads_weights

    @property
    def others_have_passes_left(self) -> bool:
        return (strategy := self._sync.gradients) is not None and strategy.passes_left > 0

    @contextlib.contextmanager
    def during_backward(
        self, optimizer: Optimizer, weight: Weight, examples: int | None, loss: Tensor | None
    ) -> Iterator[None]:
        """Sync the gradients of the backward pass in this context, during it where that saves time."""
        strategy = self._sync.gradients
        assert strategy is not None
        if optimizer not in self._overlapped and loss is not None:
            self._overlapped.add(optimizer)
            if strategy.reducer.can_overlap(self._optimizers.index(optimizer)):
                _warn_if_backward_is_one_node(loss, self._findings)
        self._check_count(weight)
        with strategy.syncing(optimizer, self._weigh(optimizer, weight, examples), loss):
            yield
        self._synced.add(optimizer)

    def before_later_sync(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Return the context for a backward pass whose gradients `after_backward` will sync."""
        return (
            strategy.reducer.noting_order(optimizer) if (strategy := self._sync.gradients) else nullcontext()
        )

    def after_backward(self, optimizer: Optimizer, weight: Weight, examples: int | None) -> None:
        if strategy := self._sync.gradients:
            self._check_count(weight)
            strategy.sync_gradients(optimizer, self._weigh(optimizer, weight, examples))
            self._synced.add(optimizer)

    def owes(self, optimizer: Optimizer) -> bool:
        """Say whether the optimizer's gradients have yet to be synced before it may step."""
        return self.is_needed and optimizer not in self._synced

    def _check_count(self, weight: Weight) -> None:
        if weight is None and isinstance(count := self._step.examples_now, Guessed):
            count.has_weighted_gradients = True
            if count.doubt:
                warn_of_gradient_weights(self._findings, count.doubt)

    def on_request(self, optimizer: Optimizer, weight: Weight) -> None:
        """Serve `run.sync_gradients`."""
        if optimizer in self._synced_early:
            if weight is not None:
                raise PacelineError("Call run.sync_gradients before scaler.unscale_ to give it a weight.")
            self._synced_early.remove(optimizer)
            self._synced.add(optimizer)
        elif self.is_needed:
            self.after_backward(optimizer, weight, self.take_examples(optimizer))

    def take_examples(self, optimizer: Optimizer) -> int:
        """Return the examples since the optimizer's last sync, since an own loop may accumulate."""
        examples, before = self._step.examples_now or 0, self._samples_at_sync[optimizer]
        self._samples_at_sync[optimizer] = now = self._step.throughput.samples + examples
        return 1 if self._step.weighs_ranks_equally else now - before or examples or 1

    def before_unscaling(self, optimizer: Optimizer) -> None:
        is_unsynced = optimizer in self._samples_at_sync and optimizer not in self._synced
        if is_unsynced and (strategy := self._sync.gradients):
            strategy.sync_gradients(
                optimizer, GradientWeight(None, self.take_examples(optimizer), is_scaled=True)
            )
            self._synced_early.add(optimizer)

    def after_update(self) -> None:
        # A step that the scaler has skipped reaches no hook.
        self._step.has_updated_scaler = True
        self._synced.clear()
        self._synced_early.clear()

    def state_dict(self) -> dict[str, Any]:
        samples = self._step.throughput.samples
        return {"samples_since_sync": [samples - self._samples_at_sync[each] for each in self._optimizers]}

    def load_state_dict(self, state: State) -> None:
        for optimizer, since in zip(self._optimizers, state["samples_since_sync"], strict=True):
            self._samples_at_sync[optimizer] = self._step.throughput.samples - since

    def _weigh(self, optimizer: Optimizer, weight: Weight, examples: int | None) -> GradientWeight:
        self._weights[optimizer] = own = GradientWeight(
            weight, examples or 1, self._is_scaled, self.passes_left
        )
        return own

    def _wrap_closure(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Make a closure return the loss that belongs to the synced gradients, as a line search needs."""
        if self.is_shared and callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._global_loss, optimizer, closure)}
        if self.is_shared and len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._global_loss, optimizer, args[1]), *args[2:]), kwargs
        return None

    def _global_loss(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss, strategy = closure(), self._sync.gradients
        if loss is None or strategy is None or optimizer not in self._weights:
            return loss
        given, examples, *_ = self._weights[optimizer]
        weight = float(given if given is not None else 1 if strategy.reducer.sums else examples)
        own = float(loss.detach() if isinstance(loss, Tensor) else loss), weight
        statuses = strategy.check_in(Op.CLOSURE, own).statuses
        active = [status.value for status in statuses if status.op == Op.CLOSURE]
        total = sum(weight for _, weight in active)
        if not total or all(value == own[0] for value, _ in active):
            return loss  # The script has reduced it already.
        mean = sum(value * weight for value, weight in active if weight) / total
        mean *= len(active) if strategy.reducer.sums else 1
        return torch.full_like(loss, mean) if isinstance(loss, Tensor) else mean

    def _before_step(self, *_: object) -> None:
        self._has_checked_step = False

    def _require_synced(self, optimizer: Optimizer, *_: object) -> None:
        """Raise if an optimizer has stepped unsynced.

        It runs after the step, since a closure syncs inside.
        """
        if self.owes(optimizer) and not self._has_checked_step:
            raise PacelineError(
                "optimizer.step() ran on gradients that were not synced, which sync=gradient, islands and "
                "sync.warmup_steps need. Call run.sync_gradients(optimizer) after backward, or use run.step."
            )
        self._synced.discard(optimizer)
        self._has_checked_step = True


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, LBFGS) or (closure is not None and closure.default is closure.empty)


def _warn_if_backward_is_one_node(loss: Tensor, findings: Findings) -> None:
    """Say how to overlap, if nearly all gradients come out of one compiled graph, and so only at its end."""
    if not has_compiled():
        return
    all_bytes = most_bytes = 0
    for node in nodes_of(loss):
        all_bytes += _bytes_of(node)
        if node.name() == "CompiledFunctionBackward":
            most_bytes = max(most_bytes, sum(map(_bytes_of, {each for each, _ in node.next_functions})))
    if most_bytes > _MOST_IN_ONE_NODE * all_bytes:
        findings.warn(
            "no_overlap",
            "The model is compiled as one graph, so its gradients are synced only after backward has ended. "
            "To overlap the two, compile it block by block: for block in model.blocks: block.compile().",
            on_all_ranks=True,
        )


def _bytes_of(node: object) -> int:
    """Return the size of the parameter whose gradient a node accumulates, if it does."""
    variable = getattr(node, "variable", None)
    return variable.nbytes if isinstance(variable, Tensor) else 0

"""Keeps what is known of the present step, for the parts that take it and those that check it."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from paceline.data.batch import Guessed, count_examples
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.train.throughput import ThroughputMeter


class StepState:
    """Knows the examples of the present step, and whether an optimizer has stepped in it."""

    def __init__(self, clock: Clock, throughput: ThroughputMeter, splits_batches: bool) -> None:
        self.throughput, self._clock, self.splits_batches = throughput, clock, splits_batches
        self.examples = 0
        self.has_optimized = self.has_updated_scaler = self.is_warm = self._has_optimizers = False
        # Whether the batch came with a certain count that is not the length of its first dimension.
        self.is_counted_otherwise = False
        # That length, and whether the count is from the script's own function.
        self.length: int | None = None
        self.has_own_count = False
        # Whether no optimizer has stepped yet, as in a first epoch that only gathers statistics.
        self.awaits_training = False
        # Whether the ranks' gradients count equally by default, since a step's examples are known too late.
        self.weighs_ranks_equally = False

    def register_hooks(self, optimizers: Sequence[Optimizer]) -> list[RemovableHandle]:
        self.awaits_training = self._has_optimizers = bool(optimizers)
        return [optimizer.register_step_post_hook(self._note_optimizer_step) for optimizer in optimizers]

    @property
    def examples_now(self) -> int | None:
        """The examples in this step's batch, or None between steps."""
        return self.examples if self._clock.in_step else None

    @property
    def has_trained(self) -> bool:
        """Whether the step may have changed weights. With no optimizer attached, any step may have."""
        return self.has_optimized or not self._has_optimizers

    @property
    def is_typical(self) -> bool:
        """Whether the step's time is typical of training."""
        return self.is_warm and not self.awaits_training

    def begin(self, examples: int, is_warm: bool) -> None:
        self.examples, self.is_warm = examples, is_warm
        self.has_optimized = self.has_updated_scaler = False

    def compare_count(self, batch: Any) -> None:
        """Note whether the step's examples are the length of this batch's first dimension."""
        self.length = count_examples(batch)
        self.is_counted_otherwise = not isinstance(self.examples, Guessed) and self.examples != self.length

    def end(self, finished: bool) -> None:
        self.throughput.samples += finished * self.examples

    def state_dict(self) -> dict[str, Any]:
        return self.throughput.state_dict() | {"examples": self.examples, "stepped": self.has_optimized}

    def load_state_dict(self, state: State) -> None:
        self.throughput.load_state_dict(state)
        self.has_optimized = state["stepped"]

    def _note_optimizer_step(self, *_: object) -> None:
        self.has_optimized, self.awaits_training = True, False

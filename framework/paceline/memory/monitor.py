"""The one object through which a run limits and measures its memory.

A meter (`cpu.py` or `gpu.py`) reads the device, and a `PhaseTracker` decides when it takes a sample.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace

import torch
from torch.optim import Optimizer

from paceline.distributed.device import total_bytes_of
from paceline.errors import PacelineError, PeerError
from paceline.memory.config import MemoryConfig
from paceline.memory.cpu import CpuMeter
from paceline.memory.gpu import GpuMeter
from paceline.memory.meter import ErrorTrap, Headroom
from paceline.memory.oom import Demand, FailedStep, explain_host_oom, explain_oom, find_oom, is_host_oom
from paceline.memory.phases import BackwardHook, PhaseTracker
from paceline.memory.tensors import ModelTensors, owning, zero_sizes
from paceline.records.memory import Finding, MemoryRecord
from paceline.records.summary import Reading
from paceline.settings import format_bytes

# The second step is the first with optimizer state, and the third with all that a loop carries over.
EARLY_BATCHES = 3
# A loop that accumulates gradients has shown its peak once two of its steps have had an optimizer step.
_EARLY_OPTIMIZER_STEPS, _MAX_EARLY_STEPS = 2, 260
# Polling the system takes at most this share of the time, whatever a poll costs on this machine.
_POLL_SHARE, _MAX_POLL_INTERVAL_S = 0.001, 2.0

# An estimate of what fits leaves this much to the allocator's gaps: round the state, and between activations.
_FILLED_SHARE, _GAPS_FACTOR = 0.95, 1.3
_EVALUATED_WITH_GRADIENTS = (
    "The model was evaluated with gradients on, so it kept activations for a backward pass that never came. "
    "Use run.evaluate, or put the evaluation in `with torch.no_grad():`."
)


class MemoryMonitor:
    """Applies the `memory` settings to one rank, and gathers its figures and findings for the report.

    Make it before the process binds its GPU. Then call `bound`, `connected` and `attach`, in that order.

    Only a setting raises: a ConfigError from `connected`, and on CPU a PacelineError from `attach`,
    `begin_step` or `check_limit` once the limit is passed. A failure in measuring becomes a finding.
    """

    def __init__(self, config: MemoryConfig, device: torch.device, rank: int, ranks_on_device: int) -> None:
        self.budget_bytes = None if config.budget is None else config.budget_bytes(total_bytes_of(device))
        # The size of the model's parameters, with tied weights counted once.
        self.parameter_bytes = 0
        self._rank = rank
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._errors = ErrorTrap()
        self._meter = GpuMeter(config, device, ranks_on_device) if device.type == "cuda" else CpuMeter(config)
        self._phases = PhaseTracker(self._meter, self._errors)
        self._model: ModelTensors | None = None
        self._read_sync_bytes: Callable[[], int] = lambda: 0
        self._count_logged_tensors: Callable[[], int] = lambda: 0
        self._steps = self._optimizer_steps_to_see = 0
        self._is_bound = self._in_step = self._step_is_early = self._has_synced = False
        self._next_poll_s = 0.0
        self._last_budgeted_step: int | None = None
        # The parameters and the sync's state, as the first step began.
        self._first_state_bytes = 0
        self._oom_message: str | None = None
        self._final_record: MemoryRecord | None = None
        with self._errors:
            self._meter.before_binding()

    def bound(self) -> None:
        """Create the device's context, and measure it."""
        self._is_bound = True
        with self._errors:
            self._meter.bound()

    def connected(self) -> None:
        """Measure the communicator, whose collectives have run by now, and apply the settings."""
        with self._errors:
            self._meter.connected()
        self._meter.apply_settings()

    def share_pids(self, gather: Callable[[int | None], list[int | None]]) -> None:
        """Exchange process ids with the other ranks, so that none is reported as a stranger on the GPU."""
        self._meter.rank_pids = gather(self._meter.pid)

    def attach(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        sync_bytes: Callable[[], int],
        own_blocks: Callable[[], int] = lambda: 0,
    ) -> None:
        """Start to follow a model and its optimizers.

        `sync_bytes()` is what syncing holds on the device, and `own_blocks()` counts logged tensors there.
        """
        self._read_sync_bytes, self._count_logged_tensors = sync_bytes, own_blocks
        self._optimizer_steps_to_see = _EARLY_OPTIMIZER_STEPS if optimizers else 0
        with self._errors:
            if self._model is not None:
                self._model.close()
            self._model = ModelTensors(model, optimizers, self._device, self._errors)
            self._phases.attach(model, optimizers)
        self.check_limit()

    def add_backward_hook(self, hook: BackwardHook) -> None:
        self._phases.backward_hooks.append(hook)

    @property
    def is_early(self) -> bool:
        """Whether the next step may still hold more than those before it. A resumed run starts early too."""
        awaits_optimizer = self._optimizer_steps_to_see > 0 and self._steps < _MAX_EARLY_STEPS
        return self._steps < EARLY_BATCHES or awaits_optimizer

    def begin_step(self, step: int, batch: Iterable[torch.Tensor] = ()) -> None:
        self.end_step()
        if self._final_record is not None:
            return
        self._raise_if_over_limit()
        self._in_step, self._step_is_early = True, self.is_early
        self._steps += 1
        self._phases.begin_step(step, self._step_is_early)
        if self._step_is_early:
            with self._errors:
                self._meter.begin_early_step([*self.existing_tensors(), *owning(batch)])
        else:
            self._meter.begin_later_step()
        if self._steps == 1:
            self._first_state_bytes = self.parameter_bytes + self._meter.sync_bytes
        if self._steps == 2:
            with self._errors:
                self._phases.profile_modules(self._device)

    def begin_own_forward(self) -> None:
        """Note that the script has entered `run.forward()`, and so may call backward itself."""
        if not torch.compiler.is_compiling() and self._model is not None:
            self._phases.begin_own_forward()

    def begin_update(self) -> None:
        """Note that an optimizer's closure has returned."""
        self._phases.phase = "optimizer"

    def begin_budgeted_forward(self) -> None:
        """Note that the budget sees a forward pass, and so may be held to account for this step."""
        self._last_budgeted_step = self._steps

    def backward(self, loss: torch.Tensor) -> AbstractContextManager[None]:
        """Return the context for a backward pass that `run.step` or `run.backward` makes."""
        if torch.compiler.is_compiling() or self._model is None:
            return nullcontext()
        return self._phases.backwards.reported(loss)

    def end_step(self, stepped: bool = False) -> None:
        """End the current step, if there is one. It never raises, so a generator's finaliser may call it."""
        if not self._in_step:
            return
        self._in_step = False
        self._phases.end_step(self._count_logged_tensors())
        self._optimizer_steps_to_see -= stepped
        if self._step_is_early:
            self._measure()
        elif time.monotonic() >= self._next_poll_s:
            self._poll()
        if not self.is_early and self._model is not None:
            self._model.unhook_stepped()

    def end_epoch(self, steps: int) -> None:
        self._phases.end_epoch(steps)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """Surround a sync. The first one is measured closely, and so are those of the early steps."""
        is_early = self._in_step and self._step_is_early
        is_measured = self._final_record is None and (is_early or not self._has_synced)
        with self._phases.syncing(), self._measured_sync() if is_measured else nullcontext():
            yield

    def evaluating(self) -> AbstractContextManager[None]:
        """Return the context for `run.evaluate`."""
        return self._phases.evaluating()

    def cap_reserved(self, cap_bytes: int | None) -> None:
        """Cap what a GPU's allocator reserves, for one pass under a budget. None lifts the cap."""
        self._meter.cap_reserved(cap_bytes)

    def check_limit(self) -> None:
        """Measure now. On CPU, raise PacelineError if the process has been above `memory.limit`."""
        self._measure()
        self._raise_if_over_limit()

    def allocated_bytes(self) -> int | None:
        """Return what tensors take now. On CPU it leaves out the sync's, and only early steps know it."""
        return self._meter.tensor_bytes()

    def headroom(self) -> Headroom:
        return self._meter.headroom()

    def room_for(self, examples: int) -> float:
        """Estimate the largest batch that fits, from the peak of steps that had up to `examples`."""
        record, headroom = self.record(), self.headroom()
        peak_bytes, activation_bytes = record.peak_allocated_bytes, record.items.get("activations")
        if not (peak_bytes and activation_bytes):
            return math.inf
        spare_bytes = _FILLED_SHARE * (headroom.capacity_bytes - headroom.outside_bytes) - peak_bytes
        return examples + int(max(spare_bytes, 0) * examples / (_GAPS_FACTOR * activation_bytes))

    def existing_tensors(self) -> list[torch.Tensor]:
        """Return the parameters, buffers, gradients and optimizer state."""
        return self._model.all() if self._model else []

    def expected_sizes(self) -> dict[str, int]:
        """Return the bytes of the parameters, gradients and optimizer state, as they will be in training."""
        self._measure()
        return self._model.expected() if self._model else zero_sizes()

    def timeline(self) -> list[Reading]:
        return self._phases.timeline.readings()

    def record(self) -> MemoryRecord:
        """Return the peaks so far, or those at `close`."""
        if self._final_record is not None:
            return self._final_record
        self._measure()
        if self._is_bound:
            self._phases.sample_between_epochs()
        usage, timeline = self._meter.usage(), self._phases.timeline
        sizes = self._model.sizes if self._model else zero_sizes()
        return MemoryRecord(
            self._rank,
            usage.peak_allocated_bytes,
            usage.peak_reserved_bytes,
            usage.process_bytes,
            items=usage.itemise(sizes | {"sync": self._meter.sync_bytes}),
            process_source=usage.process_source,
            peak_phase=timeline.peak_phase,
            peak_step=timeline.peak_step,
            modules=self._phases.modules,
            budget_bytes=self.budget_bytes,
            **asdict(self._meter.settings),
        )

    def findings(self) -> list[Finding]:
        if self._can_measure:
            self._poll()
        warnings = [("out_of_memory", self._oom_message)] if self._oom_message else []
        if self._phases.evals.has_unused_graph:
            warnings.append(("evaluation_gradients", _EVALUATED_WITH_GRADIENTS))
        with self._errors:
            warnings.extend(self._meter.warnings())
        peak_bytes = self._meter.usage().peak_allocated_bytes
        if self.budget_bytes and peak_bytes and peak_bytes > self.budget_bytes:
            warnings.append(("over_budget", self._describe_over_budget(peak_bytes, self.budget_bytes)))
        if self._errors.message is not None:
            warnings.append(("measurement", self._errors.message))
        return [Finding(kind, self._rank, message) for kind, message in warnings]

    def explain_if_oom(self, error: BaseException, read_step: Callable[[], FailedStep]) -> str | None:
        """If this rank ran out of memory, return why, and add that to the findings."""
        is_limit = isinstance(error, PacelineError) and self._meter.limit_violation() is not None
        cause = None if isinstance(error, PeerError) else find_oom(error) or (error if is_limit else None)
        if cause is not None and self._is_bound:
            with self._errors:
                self._oom_message = self._explain(cause, read_step())
        return self._oom_message

    def close(self) -> None:
        """Remove the hooks, undo the process-wide settings, and release what was preallocated."""
        if self._final_record is not None:
            return
        self.end_step()
        self._final_record = self.record()
        if self._model is not None:
            self._model.close()
        self._model, self._read_sync_bytes = None, lambda: 0
        for part in (self._phases, self._meter):
            with self._errors:
                part.close()

    @property
    def _can_measure(self) -> bool:
        # Before binding, reading the GPU could create a context on the wrong one.
        return self._is_bound and self._final_record is None

    def _measure(self) -> None:
        if not self._can_measure:
            return
        with self._errors:
            if self._model is not None:
                self.parameter_bytes = self._model.parameter_bytes
                self._model.measure()
        self._measure_sync()
        self._poll()

    def _measure_sync(self) -> None:
        with self._errors:
            self._meter.sync_bytes = max(self._meter.sync_bytes, int(self._read_sync_bytes()))

    @contextmanager
    def _measured_sync(self) -> Iterator[None]:
        self._has_synced, stack = True, ExitStack()
        with self._errors:
            stack.enter_context(self._meter.syncing(self.existing_tensors()))
        try:
            yield
        finally:
            with self._errors:
                stack.close()
            self._measure_sync()

    def _poll(self) -> None:
        start_s = time.monotonic()
        with self._errors:
            self._meter.poll()
        end_s = time.monotonic()
        self._next_poll_s = end_s + min((end_s - start_s) / _POLL_SHARE, _MAX_POLL_INTERVAL_S)

    def _raise_if_over_limit(self) -> None:
        if (message := self._meter.limit_violation()) is not None:
            raise PacelineError(message)

    def _explain(self, error: BaseException, job: FailedStep) -> str:
        phases, sizes = self._phases, self.expected_sizes()
        if isinstance(error, PacelineError):
            # On CPU the limit is seen to be passed only afterwards.
            site = phases.site_of_resident_peak()
        else:
            site = phases.site_of(error)
            if self._device.type == "cuda" and is_host_oom(error):
                return explain_host_oom(error, self._rank, site)
            phases.move_peak_to(site)
        sync = {"sync": self._meter.sync_bytes}
        held, needed = (self._model.current() if self._model else sizes) | sync, sizes | sync
        headroom = replace(self.headroom(), leaked_bytes=self._meter.leaks.grown_bytes(sum(needed.values())))
        # This errs high: gradients may have existed in forward, and the optimizer's state in either phase.
        forward_bytes, backward_bytes = map(phases.timeline.peak_bytes_in, ("forward", "backward"))
        pass_bytes = max(forward_bytes, backward_bytes - sizes["gradients"]) - self._first_state_bytes
        is_under_budget = self._last_budgeted_step == self._steps
        demand = Demand(needed, max(0, pass_bytes), self.budget_bytes, is_under_budget)
        return explain_oom(error, self._rank, site, headroom, held, demand, phases.modules, job)

    def _describe_over_budget(self, peak_bytes: int, budget_bytes: int) -> str:
        timeline = self._phases.timeline
        where = f", in {timeline.peak_phase} at step {timeline.peak_step}" if timeline.peak_phase else ""
        advice = (
            "The budget never acted. Put the forward pass in `with run.forward():`, or use run.step."
            if self._last_budgeted_step is None and self._steps
            else "It covers run.step and run.forward(), and only as far as recomputing can. Raise it, or "
            "work in smaller batches there."
        )
        budget = format_bytes(budget_bytes)
        return f"Tensors reached {format_bytes(peak_bytes)}{where}, above the budget of {budget}. {advice}"

"""The one object through which a run controls and measures its memory."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from paceline.distributed.device import total_bytes_of
from paceline.errors import PacelineError, PeerError
from paceline.memory.config import MemoryConfig
from paceline.memory.cpu import CpuMeter
from paceline.memory.gpu import GpuMeter
from paceline.memory.items import itemise
from paceline.memory.oom import (
    FailedStep,
    Room,
    explain,
    explain_host,
    find_oom,
    is_of_the_host,
    locate,
)
from paceline.memory.tensors import ModelTensors, no_sizes, owning
from paceline.memory.timeline import Timeline
from paceline.memory.watcher import Watcher
from paceline.records.history import Reading
from paceline.records.memory import Finding, MemoryRecord
from paceline.settings import format_bytes

# The second iteration is the first with optimizer state, and the third with all that a loop carries over.
EARLY_BATCHES = 3
# A loop that accumulates gradients has seen it all once its optimizer has stepped in two iterations.
EARLY_STEPS, MOST_EARLY_ITERATIONS = 2, 260
# Polling the system takes at most this share of the time, whatever a poll costs on this machine.
POLL_SHARE, MAX_POLL_INTERVAL_S = 0.001, 2.0

log = logging.getLogger(__name__)


class BackwardHook(Protocol):
    """Something that has to surround every backward pass, as a memory budget does."""

    def around_backward(self) -> AbstractContextManager[Any]: ...


class MemoryMonitor:
    """Make it before the process binds its GPU. Then call `bound`, `connected` and `attach`, in that order.

    Only a setting raises: a ConfigError from `connected`, and on CPU a PacelineError from `attach`,
    `begin_step` or `check_limit` once the limit is passed. A failure in measuring becomes a finding.
    """

    def __init__(self, config: MemoryConfig, device: torch.device, rank: int, ranks_on_device: int) -> None:
        self._rank = rank
        self.budget_bytes = None if config.budget is None else config.budget_bytes(total_bytes_of(device))
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._meter = GpuMeter(config, device, ranks_on_device) if device.type == "cuda" else CpuMeter(config)
        self._watcher = Watcher(self._meter, self._device, lambda: self._sync_bytes, self._note_failure)
        self._exhaustion: str | None = None
        self._model: ModelTensors | None = None
        self._read_sync_bytes: Callable[[], int] = lambda: 0
        self._own_blocks: Callable[[], int] = lambda: 0
        self._sync_bytes = self._parameter_bytes = self._iterations = 0
        self._is_bound = self._in_iteration = self._has_synced = False
        self._next_poll_s = 0.0
        self._steps_to_see = 0
        self._began_early = False
        self._failure: str | None = None
        self._final_record: MemoryRecord | None = None
        self._attempt(self._meter.before_binding)

    def bound(self) -> None:
        """Make the context exist, and measure it."""
        self._is_bound = True
        self._attempt(self._meter.bound)

    def connected(self) -> None:
        """Measure the communicator, whose collectives have run by now, and apply the settings."""
        self._attempt(self._meter.connected)
        self._meter.apply_settings()

    def introduce(self, gather: Callable[[int | None], list[int | None]]) -> None:
        """Learn the other ranks' process ids, so that they are not taken for neighbours."""
        self._meter.know_ranks(gather(self._meter.pid))

    def attach(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[Optimizer],
        sync_bytes: Callable[[], int],
        own_blocks: Callable[[], int] = lambda: 0,
    ) -> None:
        """`sync_bytes()` is what the sync part holds on the device; `own_blocks()` counts logged values."""
        self._own_blocks = own_blocks
        self._read_sync_bytes = sync_bytes
        self._steps_to_see = EARLY_STEPS if optimizers else 0
        self._attempt(lambda: self._watch(model, optimizers))
        self.check_limit()

    @property
    def parameter_bytes(self) -> int:
        """The size of the model's parameters, with tied weights counted once."""
        return self._parameter_bytes

    @property
    def is_early(self) -> bool:
        """Whether the next iteration may still hold more than those before it."""
        waits_for_steps = self._steps_to_see > 0 and self._iterations < MOST_EARLY_ITERATIONS
        return self._iterations < EARLY_BATCHES or waits_for_steps

    def begin_step(self, step: int, batch: Iterable[torch.Tensor] = ()) -> None:
        """The early iterations are this process's first ones, so a resumed run has them too."""
        self.end_step()
        if self._final_record is not None:
            return
        self._meter.check_limit()
        self._in_iteration, self._began_early = True, self.is_early
        self._iterations += 1
        self._watcher.begin_step(step, self._began_early)
        if self._began_early:
            self._attempt(
                lambda: self._meter.begin_early_iteration([*self.existing_tensors(), *owning(batch)])
            )
        if self._iterations == 2:
            self._attempt(self._watcher.probe_modules)

    def end_step(self, stepped: bool = False) -> None:
        """Does nothing outside an iteration, and never raises, so a generator's finaliser may call it."""
        if not self._in_iteration:
            return
        self._in_iteration = False
        self._watcher.end_step(self._own_blocks())
        self._steps_to_see -= stepped
        if self._began_early:
            self._measure()
        elif time.monotonic() >= self._next_poll_s:
            self._attempt(self._poll)
        if not self.is_early and self._model is not None:
            self._model.unhook_stepped()

    def end_epoch(self, steps: int) -> None:
        self._watcher.end_epoch(steps)

    @contextmanager
    def syncing(self) -> Iterator[None]:
        """A context to put round every sync."""
        early = self._in_iteration and self._began_early
        is_measured = self._final_record is None and (early or not self._has_synced)
        with self._watcher.syncing(), self._measured_sync() if is_measured else nullcontext():
            yield

    def evaluating(self) -> AbstractContextManager[None]:
        return self._watcher.evaluating()

    def allocated_bytes(self) -> int | None:
        """What tensors take now. On CPU it leaves out the sync's, and only early iterations know it."""
        return self._meter.tensor_bytes()

    def add_backward_hook(self, hook: BackwardHook) -> None:
        self._watcher.phases.around_backward = hook.around_backward

    def backward(self, loss: torch.Tensor) -> AbstractContextManager[None]:
        """Return the context for a backward pass that `run.step` or `run.backward` makes."""
        return nullcontext()

    def begin_own_forward(self) -> None:
        """Note that the script has entered `run.forward()`, and so may call backward itself."""

    def cap_reserved(self, cap_bytes: int | None) -> None:
        self._meter.cap_reserved(cap_bytes)

    def room(self) -> Room:
        return self._meter.room()

    def expected_sizes(self) -> dict[str, int]:
        """The parameters, gradients and optimizer state, as they will be during training."""
        self._measure()
        return self._model.expected() if self._model else no_sizes()

    def timeline(self) -> list[Reading]:
        return self._watcher.timeline.readings()

    def explain_if_oom(self, error: BaseException, job: FailedStep) -> str | None:
        """If this rank ran out of memory, say why, and add that to the findings."""
        is_limit = isinstance(error, PacelineError) and self._meter.is_over_limit()
        cause = None if isinstance(error, PeerError) else find_oom(error) or (error if is_limit else None)
        if cause is not None and self._is_bound:
            self._attempt(lambda: self._explain(cause, job))
        return self._exhaustion

    def check_limit(self) -> None:
        """Measure now. On CPU, raise PacelineError if the process has been above `memory.limit`."""
        self._measure()
        self._meter.check_limit()

    def record(self) -> MemoryRecord:
        """The peaks so far, or those at `close`."""
        if self._final_record is not None:
            return self._final_record
        self._measure()
        if self._is_bound:
            self._watcher.catch_up()
        usage, settings = self._meter.usage(self._sync_bytes), self._meter.settings()
        sizes = self._model.sizes if self._model else no_sizes()
        return MemoryRecord(
            self._rank,
            usage.peak_allocated_bytes,
            usage.peak_reserved_bytes,
            usage.process_bytes,
            items=itemise(usage, {**sizes, "sync": self._sync_bytes}),
            process_source=usage.process_source,
            limit_bytes=settings.limit_bytes,
            preallocated_bytes=settings.preallocated_bytes,
            cache_threshold_bytes=settings.cache_threshold_bytes,
            peak_phase=self._watcher.timeline.peak_phase,
            peak_step=self._watcher.timeline.peak_step,
            modules=self._watcher.modules,
            budget_bytes=self.budget_bytes,
        )

    def findings(self) -> list[Finding]:
        self._measure(model_too=False)
        warnings = [("out_of_memory", self._exhaustion)] if self._exhaustion else []
        warnings += self._watcher.warnings()
        self._attempt(lambda: warnings.extend(self._meter.warnings()))
        peak_bytes = self._meter.usage(self._sync_bytes).peak_allocated_bytes
        if self.budget_bytes and peak_bytes and peak_bytes > self.budget_bytes:
            warnings.append(
                ("over_budget", _over_budget(peak_bytes, self.budget_bytes, self._watcher.timeline))
            )
        if self._failure is not None:
            warnings.append(("measurement", self._failure))
        return [Finding(kind, self._rank, message) for kind, message in warnings]

    def close(self) -> None:
        """Undo the process-wide settings and release the reservation."""
        if self._final_record is not None:
            return
        self.end_step()
        self._final_record = self.record()
        if self._model is not None:
            self._model.close()
        self._model, self._read_sync_bytes = None, lambda: 0
        self._attempt(self._watcher.close)
        self._attempt(self._meter.close)

    def _watch(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        if self._model is not None:
            self._model.close()
        self._model = ModelTensors(model, optimizers, self._device, self._note_failure)
        self._watcher.attach(model, optimizers)

    def _explain(self, error: BaseException, job: FailedStep) -> None:
        watcher, needed = self._watcher, self.expected_sizes()
        if isinstance(error, PacelineError):
            # On CPU the limit is seen to be passed only afterwards.
            place = watcher.place_of_resident_peak()
        else:
            place = locate(error, watcher.place(error), watcher.model, watcher.phases.is_evaluating)
            if self._device.type == "cuda" and is_of_the_host(error):
                self._exhaustion = explain_host(error, self._rank, place)
                return
            watcher.blame(place)
        held = self._model.now() if self._model else needed
        sync = {"sync": self._sync_bytes}
        room = replace(self.room(), leaked_bytes=self._meter.leaks.grown_bytes(sum((needed | sync).values())))
        self._exhaustion = explain(
            error, self._rank, place, room, held | sync, needed | sync, watcher.modules, job
        )

    def existing_tensors(self) -> list[torch.Tensor]:
        return self._model.all() if self._model else []

    @contextmanager
    def _measured_sync(self) -> Iterator[None]:
        self._has_synced = True
        stack = ExitStack()
        self._attempt(lambda: stack.enter_context(self._meter.syncing(self.existing_tensors())))
        try:
            yield
        finally:
            self._attempt(stack.close)
            self._attempt(self._measure_sync)

    def _measure(self, model_too: bool = True) -> None:
        # Before binding, a look at the GPU could create a context on the wrong one.
        if self._is_bound and self._final_record is None:
            for part in (self._measure_model, self._measure_sync, self._poll) if model_too else (self._poll,):
                self._attempt(part)

    def _measure_model(self) -> None:
        if self._model is not None:
            self._parameter_bytes = self._model.parameter_bytes
            self._model.measure()

    def _measure_sync(self) -> None:
        self._sync_bytes = max(self._sync_bytes, int(self._read_sync_bytes()))

    def _poll(self) -> None:
        start_s = time.monotonic()
        try:
            self._meter.poll()
        finally:
            end_s = time.monotonic()
            self._next_poll_s = end_s + min((end_s - start_s) / POLL_SHARE, MAX_POLL_INTERVAL_S)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = f"Measuring memory failed, so some figures may be missing or low: {error!r}."
            log.warning("%s Training goes on.", self._failure)
            log.debug("The failure in measuring memory:", exc_info=error)


def _over_budget(peak_bytes: int, budget_bytes: int, timeline: Timeline) -> str:
    where = f", in {timeline.peak_phase} at step {timeline.peak_step}" if timeline.peak_phase else ""
    return (
        f"Tensors reached {format_bytes(peak_bytes)}{where}, above the budget of "
        f"{format_bytes(budget_bytes)}. It covers run.step and run.forward(), and only as far as recomputing "
        "can. Raise it, or work in smaller batches there."
    )

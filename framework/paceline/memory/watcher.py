"""When to look at the meter, and which phase each look belongs to."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline._torch import has_compiled
from paceline.memory.cpu import CpuMeter
from paceline.memory.gpu import GpuMeter
from paceline.memory.modules import ModuleProbe
from paceline.memory.oom import Place
from paceline.memory.phases import Phases
from paceline.memory.timeline import Timeline
from paceline.records.memory import ModuleMemory

# Looks inside iterations take this share of the time, after a start that covers a short run whole.
_SHARE, _FIRST_ALLOWANCE_S = 0.005, 0.04
# Looking out for a user's own evaluation costs about 10 microseconds, which a longer iteration can spare.
_SLOW_ITERATION_S = 0.001


class Watcher:
    """An iteration is probed, with a look after each phase, whenever the allowance of time is not used up."""

    def __init__(
        self,
        meter: CpuMeter | GpuMeter,
        device: torch.device,
        sync_bytes: Callable[[], int],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.timeline = Timeline()
        self.phases = Phases(self._look, on_error)
        self.model: nn.Module | None = None
        self.modules: list[ModuleMemory] = []
        self._meter, self._device, self._sync_bytes, self._on_error = meter, device, sync_bytes, on_error
        self._step, self._began_s = 0, 0.0
        self._in_pass = self._has_trained = False
        self._next_probe_s = time.perf_counter() - _FIRST_ALLOWANCE_S / _SHARE
        self._probe: ModuleProbe | None = None
        self._failure: tuple[int, str] | None = None
        self.phases.is_probing, self.phases.before_backward = True, self._before_backward

    def attach(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.phases.close()
        self.phases.attach(model, optimizers)
        self.model = model

    def begin_step(self, step: int, is_early: bool) -> None:
        if not self._in_pass or self.phases.now == "evaluation":
            self.phases.enter("forward", is_minor=self._has_trained)
        if not self._in_pass:
            self.phases.note_modes()
        now_s = time.perf_counter()
        self.phases.has_time, self._began_s = now_s - self._began_s > _SLOW_ITERATION_S, now_s
        self._next_probe_s = max(self._next_probe_s, now_s - _FIRST_ALLOWANCE_S / _SHARE)
        is_probing = is_early or now_s >= self._next_probe_s
        if is_probing and not self.phases.is_probing:
            self._look("forward", is_minor=True)  # A peak in the iterations between is not this one's.
        self.phases.now, self.phases.is_probing = "forward", is_probing
        self._step, self._in_pass = step, True

    def probe_modules(self) -> None:
        if self.model is not None and not has_compiled():
            self._probe = ModuleProbe(self.model, self._device, self._meter.allocated_bytes, self._on_error)

    def end_step(self, own_blocks: int) -> None:
        """The phase stays as it is, since an error may be on its way up."""
        phases, started_s = self.phases, time.perf_counter()
        is_known = phases.is_probing or phases.now == "evaluation"
        try:
            self._finish_probe()
            if look := self._meter.end_step(self._step, own_blocks, is_known):
                is_minor = phases.now != "evaluation"
                self.timeline.note(self._step, phases.now if is_known else None, look, is_minor)
        except Exception as error:
            self._on_error(error)
        if is_known:
            self._next_probe_s += (time.perf_counter() - started_s) / _SHARE

    def end_epoch(self, steps: int) -> None:
        self.phases.enter("setup")
        if not self.phases.is_probing:
            self._look("setup", is_minor=True)
        self._step, self._in_pass, self._has_trained, self.phases.is_probing = steps, False, True, True
        self._meter.leaks.end_epoch()
        self.phases.look_out()

    def catch_up(self) -> None:
        if not self._in_pass:
            self._look(self.phases.now, is_minor=self._has_trained and self.phases.now == "setup")

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        before = self.phases.now
        self.phases.enter("sync")
        with self._noting_failure():
            yield
        self.phases.enter("forward" if self._in_pass else before, is_minor=False)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self.phases.begin_evaluate()
        try:
            with self._noting_failure():
                yield
        finally:
            self.phases.end_evaluate("forward" if self._in_pass else "setup")

    def place(self, error: BaseException) -> Place:
        is_noted = self._failure is not None and self._failure[0] == id(error)
        phase = self._failure[1] if self._failure and is_noted else self.phases.now
        return Place(self._step, phase, self._in_pass, self._has_trained)

    def place_of_resident_peak(self) -> Place:
        self.catch_up()
        step, phase = self.timeline.resident_peak
        return Place(step, phase, phase != "setup", step > 0, self.phases.has_evaluated_with_gradients())

    def blame(self, place: Place) -> None:
        """The peak that was asked for came there, whatever was seen before."""
        self.timeline.peak_phase, self.timeline.peak_step = place.phase, place.step
        if place.phase == "evaluation" and place.has_graph:
            self.phases.note_idle_graph()
        self.phases.now = place.phase

    def warnings(self) -> Iterator[tuple[str, str]]:
        if self.phases.has_evaluated_with_gradients():
            yield (
                "evaluation_gradients",
                "The model was evaluated with gradients on, so it kept activations for a backward pass that "
                "never came. Use run.evaluate, or put the evaluation in `with torch.no_grad():`.",
            )

    def close(self) -> None:
        self._finish_probe()
        self.phases.close()
        self.model = None

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        phase = self.phases.now
        try:
            yield
        except BaseException as error:
            self._failure = (id(error), phase)
            raise

    def _before_backward(self, roots: Any) -> None:
        self._finish_probe()
        if self._step in (1, 2):
            try:
                self._meter.leaks.follow_graph(self._step, roots)
            except Exception as error:
                self._on_error(error)

    def _finish_probe(self) -> None:
        if self._probe is not None:
            probe, self._probe = self._probe, None
            self.modules = probe.finish()

    def _look(self, phase: str, is_minor: bool) -> None:
        """In an iteration that is not probed, a look only closes a span whose phase is unknown."""
        started_s, is_known = time.perf_counter(), self.phases.is_probing or phase == "evaluation"
        try:
            look = self._meter.look(self._sync_bytes())
            self.timeline.note(self._step, phase if is_known else None, look, is_minor)
        except Exception as error:
            self._on_error(error)
        self._next_probe_s += (time.perf_counter() - started_s) / _SHARE

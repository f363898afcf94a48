"""Runs one pass: by its plan for as long as the ops match it, and otherwise under the online evictor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from paceline._torch import is_in_backward
from paceline.recompute import ops
from paceline.recompute.evictor import OnlineEvictor, predict_output_bytes
from paceline.recompute.gauge import Gauge, ReservedCap, restoring_generator, restoring_tensors
from paceline.recompute.ops import OpKind
from paceline.recompute.replay import DistrustedOps, works_in_place
from paceline.recompute.tape import Policy, Tape
from paceline.recompute.trace import RELEASED, SAVED, UNPACKED
from paceline.recompute.tracer import Tracer
from paceline.recompute.values import Recipe, Value, can_checksum, flat_view
from paceline.records.memory import SavedPlan


class CompiledPlan:
    """A saved plan, indexed by op number for quick look-ups during a pass."""

    def __init__(self, plan: SavedPlan) -> None:
        self.plan, self.distrusted = plan, frozenset(plan.distrusted)
        # Its first pass compares every replay with the original, and sees whether backward writes to a value.
        self.is_checked = self.writes_in_backward = False
        # By op number, the positions of the outputs to drop.
        self.dropped: dict[int, list[int]] = {}
        for op, position in plan.dropped:
            self.dropped.setdefault(op, []).append(position)


class PlanExecutor(Policy):
    """The policy of one pass's tape. It combines a plan, the online evictor, the tracer and the reserved cap.

    Call `follow` with a plan or `explore` without one, then `begin`, and `close` after backward. A pass that
    follows a plan falls back on the evictor if its ops differ from the plan's, or its tensors outgrow the
    slack.
    """

    def __init__(
        self,
        gauge: Gauge,
        budget_bytes: int,
        cap: ReservedCap | None = None,
        distrusted_ops: DistrustedOps | None = None,
    ) -> None:
        self.tape = Tape(gauge.device, self)
        self.evictor = OnlineEvictor(self.tape.table, gauge, budget_bytes)
        self.tracer: Tracer | None = None
        # Whether the pass has left its plan, or outgrown it.
        self.has_diverged = False
        self._gauge, self._cap, self._distrusted_ops = gauge, cap, distrusted_ops or DistrustedOps()
        self._compiled: CompiledPlan | None = None
        self._is_evicting = self._has_begun_backward = self._is_first_use = False
        self._slack_bytes = self._ops = 0

    def follow(self, compiled: CompiledPlan, slack_bytes: int) -> None:
        """Drop what the plan names. Evicting starts if the pass makes `slack_bytes` more than planned."""
        self._compiled, self._slack_bytes = compiled, slack_bytes
        if not compiled.is_checked:
            self._is_first_use = True
            self._enable_checks()
        if slack_bytes < 0:
            self._start_evicting()

    def explore(self) -> None:
        """Run with no plan: evict as needed, and take a trace."""
        self.tracer = Tracer(self.tape.table, self._gauge)
        self._enable_checks()
        self._start_evicting()

    def discard_trace(self) -> None:
        self.tracer = None

    def begin(self, above: Callable[[Any], bool] = lambda mode: True) -> None:
        """Install the tape above the dispatch modes for which `above` is true, and set the cap if needed."""
        self.tape.install(above)
        if self._cap is not None and (self._is_first_use or self._is_evicting or self._cap.is_needed()):
            self._cap.enable()

    def backward(self) -> AbstractContextManager[None]:
        """Return the context for a backward pass, which suspends the tape if the plan is proven.

        Watching backward's ops costs a quarter of the tape's time.
        """
        self._begin_backward()
        compiled = self._compiled
        is_on_plan = (
            compiled is not None
            and self._ops == compiled.plan.forward_ops
            and not compiled.writes_in_backward
        )
        is_quiet = not (
            self._is_first_use or self._is_evicting or self._is_capped() or self.tape.is_recording
        )
        return self.tape.suspended() if is_on_plan and is_quiet else nullcontext()

    def close(self, has_failed: bool) -> None:
        """Remove the tape, and stop the gauge and the cap."""
        self.tracer = None
        if self._compiled is not None and self.tape.has_gone_backward and not has_failed:
            self._compiled.is_checked = True
        try:
            self.tape.close(has_failed)
        finally:
            self._gauge.stop()
            if self._cap is not None:
                self._cap.disable()

    def may_replay(self, number: int, kind: OpKind, args: Any) -> bool:
        self._ops = number + 1
        is_trusted = not (self._distrusted_ops.shapes and self._distrusted_ops.covers(kind, args))
        if self.tracer is not None:
            self.tracer.add_op(kind, is_trusted)
        if (compiled := self._compiled) is None:
            return is_trusted
        if number < len(compiled.plan.ops) and compiled.plan.ops[number][0] == kind.name:
            return is_trusted and number not in compiled.distrusted
        self._leave_plan()
        return is_trusted

    def on_record(self, recipe: Recipe) -> Sequence[int]:
        if self.tracer is not None:
            self.tracer.on_record(recipe)
        if (compiled := self._compiled) is None:
            return ()
        made_bytes = sum([value.nbytes for value in recipe.outputs if value is not None])
        if (excess_bytes := made_bytes - compiled.plan.ops[recipe.number][1]) > 0:
            self._slack_bytes -= excess_bytes
            if self._slack_bytes < 0 and not self._is_evicting:
                self.has_diverged = True
                self._start_evicting()
        return compiled.dropped.get(recipe.number, ())

    def run(self, op: Any, kind: OpKind, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op. Where they are active, make room first, retry under the cap, and trace the op."""
        if not (self._is_evicting or self._is_capped()):
            return kind.call(*args, **kwargs)
        if (tracer := self.tracer) is not None:
            tracer.note_deaths()
        if self._is_evicting:
            self.evictor.before_op(op, kind, args, kwargs)
        if kind.is_convolution and self._cap is not None:
            self._cap.prepare(predict_output_bytes(op, args, kwargs) or 0)
        call: Callable[[], Any] = partial(kind.call, *args, **kwargs)
        if tracer is not None and ops.may_benchmark(kind, self._gauge.device):
            # The search takes the largest workspace of any algorithm, which no later pass will need.
            self._run_capped(call, kind)
        mark = self._gauge.mark() if tracer else (0, 0)
        if self._is_capped() and kind.is_random:
            call = restoring_generator(call, ops.generator_of(kwargs, self._gauge.device))
        elif self._is_capped() and kind.is_batch_norm:
            call = restoring_tensors(call, list(ops.written_by(kind, args, kwargs)))
        result = self._run_capped(call, kind)
        if tracer is not None:
            tracer.after_op(op, kind, args, kwargs, result, self._gauge.scratch_bytes(mark))
        return result

    def replay(self, recipe: Recipe, call: Callable[[], Any]) -> Any:
        if not (self._is_evicting or self._is_capped()):
            return call()
        made_bytes = sum(value.nbytes for value in recipe.outputs if value is not None)
        if self._is_evicting:
            self.evictor.make_room(0 if works_in_place(recipe) else made_bytes, made_bytes)
        if recipe.kind.is_convolution and self._cap is not None:
            self._cap.prepare(made_bytes)
        return self._run_capped(call, recipe.kind, is_replay=True)

    def on_mismatch(self, recipe: Recipe) -> None:
        self._distrusted_ops.add(recipe)

    def on_save(self, value: Value) -> None:
        if self.tracer is not None:
            self.tracer.add_event(SAVED, value)

    def on_unpack(self, value: Value) -> None:
        self._begin_backward()
        self.evictor.focus_on(value)
        if self.tracer is not None:
            self.tracer.add_event(UNPACKED, value)

    def on_release(self, value: Value) -> None:
        if self.tracer is not None:
            self.tracer.add_event(RELEASED, value)

    def on_overwrite(self, value: Value, is_seen: bool) -> None:
        if self.tracer is not None:
            self.tracer.on_overwrite(value, is_seen)
        elif not is_seen and value.recipe is not None and self._compiled is not None:
            self._leave_plan()
        elif self._compiled is not None and is_in_backward():
            self._compiled.writes_in_backward = True

    def _begin_backward(self) -> None:
        """Leave the plan if the forward pass has left out its last ops, which shows only now."""
        if not self._has_begun_backward:
            self._has_begun_backward = True
            if self._compiled is not None and self._ops != self._compiled.plan.forward_ops:
                self._leave_plan()

    def _is_capped(self) -> bool:
        return self._cap is not None and self._cap.is_enabled

    def _enable_checks(self) -> None:
        self.checks = can_checksum(self._gauge.device)

    def _leave_plan(self) -> None:
        """Go on under the online evictor, with checksums."""
        self._compiled, self.has_diverged = None, True
        self._enable_checks()
        self._start_evicting()

    def _start_evicting(self) -> None:
        if not self._is_evicting:
            self._is_evicting = True
            self._gauge.include(lambda: [flat_view(*each) for each in self.tape.table.storages()])
            self._gauge.start()
            if self._cap is not None and not is_in_backward():
                self._cap.enable()

    def _run_capped(self, call: Callable[[], Any], kind: OpKind, is_replay: bool = False) -> Any:
        if self._cap is None or not self._cap.is_enabled:
            return call()
        run = self._cap.run_uncapped if kind.is_convolution else self._cap.run
        return run(call, kind.can_retry or is_replay, self.evictor.free if self._is_evicting else None)

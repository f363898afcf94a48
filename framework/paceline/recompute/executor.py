"""Steering one pass: by its plan for as long as the ops match it, and else by the guard."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from paceline._torch import is_in_backward
from paceline.recompute import ops
from paceline.recompute.evictor import Guard, predict_output_bytes
from paceline.recompute.gauge import Fence, Gauge, from_same_content, from_same_state
from paceline.recompute.ops import Kind
from paceline.recompute.replay import Distrust, works_in_place
from paceline.recompute.tape import Steering, Tape
from paceline.recompute.trace import ASKED_FOR, RELEASED, SAVED
from paceline.recompute.tracer import Scout
from paceline.recompute.values import Recipe, Value, can_digest, whole
from paceline.records.budget import SavedPlan


class CompiledPlan:
    """A plan in the form that a pass looks things up in."""

    def __init__(self, plan: SavedPlan) -> None:
        self.plan, self.distrusted = plan, frozenset(plan.distrusted)
        # Its first pass compares every replay with the original, and sees whether backward writes to a value.
        self.is_checked = self.writes_in_backward = False
        self.dropped: dict[int, list[int]] = {}
        for op, position in plan.dropped:
            self.dropped.setdefault(op, []).append(position)


class PlanExecutor(Steering):
    def __init__(
        self, gauge: Gauge, budget_bytes: int, fence: Fence | None = None, distrust: Distrust | None = None
    ) -> None:
        self.tape = Tape(gauge.device, self)
        self.guard = Guard(self.tape.ledger, gauge, budget_bytes)
        self.scout: Scout | None = None
        self.has_strayed = False
        self._gauge, self._fence, self._distrust = gauge, fence, distrust or Distrust()
        self._route: CompiledPlan | None = None
        self._is_guarding = self._has_turned = self._is_first = False
        self._slack_bytes = self._ops = 0

    def follow(self, route: CompiledPlan, slack_bytes: int) -> None:
        self._route, self._slack_bytes = route, slack_bytes
        if not route.is_checked:
            self._is_first = True
            self._check()
        if slack_bytes < 0:
            self._start_guarding()

    def explore(self) -> None:
        self.scout = Scout(self.tape.ledger, self._gauge)
        self._check()
        self._start_guarding()

    def begin(self, above: Callable[[Any], bool] = lambda mode: True) -> None:
        self.tape.install(above)
        if self._fence is not None and (self._is_first or self._is_guarding or self._fence.is_needed()):
            self._fence.put_up()

    def backward(self) -> AbstractContextManager[None]:
        """Watching backward's ops costs a quarter of the tape's time, so a proven route goes without."""
        self._turn()
        route = self._route
        is_on_route = (
            route is not None and self._ops == route.plan.forward_ops and not route.writes_in_backward
        )
        is_quiet = not (self._is_first or self._is_guarding or self._is_fenced() or self.tape.is_recording)
        return self.tape.looking_away() if is_on_route and is_quiet else nullcontext()

    def close(self, has_failed: bool) -> None:
        self.scout = None
        if self._route is not None and self.tape.has_gone_backward and not has_failed:
            self._route.is_checked = True
        try:
            self.tape.close(has_failed)
        finally:
            self._gauge.stop()
            if self._fence is not None:
                self._fence.take_down()

    def may_replay(self, number: int, kind: Kind, args: Any) -> bool:
        self._ops = number + 1
        is_trusted = not (self._distrust.shapes and self._distrust.covers(kind, args))
        if self.scout is not None:
            self.scout.expect(kind, is_trusted)
        if (route := self._route) is None:
            return is_trusted
        if number < len(route.plan.ops) and route.plan.ops[number][0] == kind.name:
            return is_trusted and number not in route.distrusted
        self._leave_route()
        return is_trusted

    def recorded(self, recipe: Recipe) -> Sequence[int]:
        if self.scout is not None:
            self.scout.recorded(recipe)
        if (route := self._route) is None:
            return ()
        made_bytes = sum([value.nbytes for value in recipe.outputs if value is not None])
        if (excess_bytes := made_bytes - route.plan.ops[recipe.number][1]) > 0:
            self._slack_bytes -= excess_bytes
            if self._slack_bytes < 0 and not self._is_guarding:
                self.has_strayed = True
                self._start_guarding()
        return route.dropped.get(recipe.number, ())

    def run(self, op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self._is_guarding or self._is_fenced()):
            return kind.call(*args, **kwargs)
        if (scout := self.scout) is not None:
            scout.look_for_deaths()
        if self._is_guarding:
            self.guard.before_op(op, kind, args, kwargs)
        if kind.is_convolution and self._fence is not None:
            self._fence.prepare(predict_output_bytes(op, args, kwargs) or 0)
        call: Callable[[], Any] = partial(kind.call, *args, **kwargs)
        if scout is not None and ops.may_benchmark(kind, self._gauge.device):
            # The search takes the largest workspace of any algorithm, which no later pass will need.
            self._fenced(call, kind)
        mark = self._gauge.mark() if scout else (0, 0)
        if self._is_fenced() and kind.is_random:
            call = from_same_state(call, ops.generator_of(kwargs, self._gauge.device))
        elif self._is_fenced() and kind.is_batch_norm:
            call = from_same_content(call, list(ops.written_by(kind, args, kwargs)))
        result = self._fenced(call, kind)
        if scout is not None:
            scout.ran(op, kind, args, kwargs, result, self._gauge.scratch_bytes(mark))
        return result

    def replay(self, recipe: Recipe, call: Callable[[], Any]) -> Any:
        if not (self._is_guarding or self._is_fenced()):
            return call()
        made_bytes = sum(value.nbytes for value in recipe.outputs if value is not None)
        if self._is_guarding:
            self.guard.make_room(0 if works_in_place(recipe) else made_bytes, made_bytes)
        if recipe.kind.is_convolution and self._fence is not None:
            self._fence.prepare(made_bytes)
        return self._fenced(call, recipe.kind, is_replay=True)

    def varied(self, recipe: Recipe) -> None:
        self._distrust.add(recipe)

    def saved(self, value: Value) -> None:
        if self.scout is not None:
            self.scout.note(SAVED, value)

    def asked_for(self, value: Value) -> None:
        self._turn()
        self.guard.look_at(value)
        if self.scout is not None:
            self.scout.note(ASKED_FOR, value)

    def released(self, value: Value) -> None:
        if self.scout is not None:
            self.scout.note(RELEASED, value)

    def overwritten(self, value: Value, is_seen: bool) -> None:
        if self.scout is not None:
            self.scout.overwritten(value, is_seen)
        elif not is_seen and value.recipe is not None and self._route is not None:
            self._leave_route()
        elif self._route is not None and is_in_backward():
            self._route.writes_in_backward = True

    def _turn(self) -> None:
        """Backward begins, so a forward pass that has left out the plan's last ops shows now."""
        if not self._has_turned:
            self._has_turned = True
            if self._route is not None and self._ops != self._route.plan.forward_ops:
                self._leave_route()

    def _is_fenced(self) -> bool:
        return self._fence is not None and self._fence.is_up

    def _check(self) -> None:
        self.checks = can_digest(self._gauge.device)

    def _leave_route(self) -> None:
        self._route, self.has_strayed = None, True
        self._check()
        self._start_guarding()

    def _start_guarding(self) -> None:
        if not self._is_guarding:
            self._is_guarding = True
            self._gauge.include(lambda: [whole(*each) for each in self.tape.ledger.storages()])
            self._gauge.start()
            if self._fence is not None and not is_in_backward():
                self._fence.put_up()

    def _fenced(self, call: Callable[[], Any], kind: Kind, is_replay: bool = False) -> Any:
        if self._fence is None or not self._fence.is_up:
            return call()
        run = self._fence.run_uncapped if kind.is_convolution else self._fence.run
        return run(call, kind.can_retry or is_replay, self.guard.free if self._is_guarding else None)

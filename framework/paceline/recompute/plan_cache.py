"""Keeps a run's plans: finds one for a pass, makes it from a trace, shares it between ranks and saves it."""

import hashlib
import json
import logging
import time
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path

from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.recompute.executor import CompiledPlan
from paceline.recompute.planner import Planner
from paceline.recompute.review import MARGIN, outcome_for
from paceline.recompute.simulator import Simulator
from paceline.recompute.trace import PassTrace
from paceline.records.folder import write_json
from paceline.records.memory import Choice, SavedPlan, SavedPlans, Start
from paceline.records.schema import read_record, restore
from paceline.settings import format_bytes

log = logging.getLogger(__name__)

_MAX_KEPT = 4
# A site is planned anew after this many passes in a row have left their plan, and then after ever more.
_DIVERGENCES_TO_REPLAN, _BACKOFF = 3, 4


@dataclass
class CallSite:
    """The plans and the unplanned traces of one forward call in the script, whose batches may differ."""

    plans: list[CompiledPlan] = field(default_factory=list)
    traces: list[PassTrace] = field(default_factory=list)
    # Whether any of its passes would have gone over the budget.
    exceeds_budget: bool = False
    divergences: int = 0
    divergence_limit: int = _DIVERGENCES_TO_REPLAN


class PlanCache:
    """Holds the plans and traces of every call site, and keeps budget.json up to date.

    Constructing it is a collective: every rank gets the plans that rank 0 finds at `path`.
    """

    def __init__(self, budget_bytes: int, world: Group, path: Path) -> None:
        self.sites: dict[str, CallSite] = defaultdict(CallSite)
        self._budget_bytes, self._world, self._path = budget_bytes, world, path
        for plan in world.broadcast(self._read() if world.rank == 0 else []):
            site = self.sites[plan.choice.site]
            site.plans.append(CompiledPlan(plan))
            site.exceeds_budget |= bool(plan.dropped)

    def plan_for(self, name: str, start: Start, may_plan: bool) -> CompiledPlan | None:
        """Return the quickest plan that covers a pass with this start, or None.

        If there is none and `may_plan` is true, a trace that covers the pass is planned now.
        """
        site = self.sites[name]
        if fitting := [each for each in site.plans if each.plan.start.covers(start, self._tolerance(each))]:
            return min(fitting, key=lambda compiled: compiled.plan.choice.chosen.extra_time)
        for trace in reversed(site.traces) if may_plan else ():
            if trace.start.covers(start, int(MARGIN / 4 * self._budget_bytes)):
                return self._plan(trace)
        return None

    def slack_bytes(self, compiled: CompiledPlan) -> int:
        """Return how much more than planned a pass may make. This is negative for a plan over the budget."""
        return (self._budget_bytes - compiled.plan.choice.chosen.peak_bytes) // 2

    def add(self, trace: PassTrace) -> None:
        """Keep a trace for planning, in place of those that it covers."""
        site, simulator = self.sites[trace.site], Simulator(trace)
        site.exceeds_budget |= simulator.run(simulator.saved).peak_bytes > self._budget_bytes
        site.traces = [*(each for each in site.traces if not trace.start.covers(each.start, 0)), trace]
        del site.traces[:-_MAX_KEPT]

    def count_pass(self, name: str, has_diverged: bool) -> None:
        """Count the passes in a row that have left their plan, and drop the site's plans after too many."""
        site = self.sites[name]
        site.divergences = site.divergences + 1 if has_diverged else 0
        if site.divergences >= site.divergence_limit:
            site.plans, site.traces, site.divergences, site.divergence_limit = (
                [],
                [],
                0,
                site.divergence_limit * _BACKOFF,
            )

    def forget(self) -> None:
        """Drop every plan and trace, so that each site is traced and planned anew."""
        for site in self.sites.values():
            site.plans, site.traces, site.divergences = [], [], 0

    def plan_the_rest(self) -> None:
        """Plan the sites that have only traces, so that a run of a step or two has a curve to report too."""
        for site in self.sites.values():
            if site.traces and not site.plans:
                self._plan(site.traces[-1])

    def choices(self) -> list[Choice]:
        """Return, for each site, the choice that was made for its largest pass."""
        found = ([compiled.plan.choice for compiled in site.plans] for site in self.sites.values())
        return [max(choices, key=lambda choice: choice.curve[0].peak_bytes) for choices in found if choices]

    def _tolerance(self, compiled: CompiledPlan) -> int:
        """Return how many more bytes than the plan's a pass may start with, and still use the plan."""
        return max(self.slack_bytes(compiled), int(MARGIN / 4 * self._budget_bytes))

    def _plan(self, trace: PassTrace) -> CompiledPlan:
        started_s, site, planner = time.perf_counter(), self.sites[trace.site], Planner(trace)
        plan = planner.plan(outcome_for(planner, self._budget_bytes))
        if planner.plain.peak_bytes > self._budget_bytes:
            plan = self._shared_plan(planner, plan)
        site.traces = [each for each in site.traces if not trace.start.covers(each.start, 0)]
        site.plans = [*site.plans[1 - _MAX_KEPT :], CompiledPlan(plan)]
        log.info(
            "%s peaks at %s in place of %s, for %.1f%% more FLOPs. Planning took %.1f s.",
            trace.site,
            format_bytes(plan.choice.chosen.peak_bytes),
            format_bytes(planner.plain.peak_bytes),
            100 * plan.choice.chosen.extra_flops,
            time.perf_counter() - started_s,
        )
        self._save()
        return site.plans[-1]

    def _shared_plan(self, planner: Planner, own: SavedPlan) -> SavedPlan:
        """Return the plan of the first rank that planned this pass, or `own` if that one does not fit here.

        No rank waits for another, since some may never run this pass.
        """
        if self._world.size == 1:
            return own
        subject = repr(
            (own.choice.site, own.ops, own.start.gradient_bytes, self.sites[own.choice.site].divergence_limit)
        )
        key = f"budget/{hashlib.blake2b(subject.encode(), digest_size=8).hexdigest()}"
        first = restore(
            SavedPlan, json.loads(self._world.store("plans").compare_set(key, "", json.dumps(asdict(own))))
        )
        outcome = None if first.dropped == own.dropped else planner.simulate_plan(first)
        is_sound = outcome and outcome.peak_bytes <= self._budget_bytes * (1 - MARGIN / 2)
        return planner.plan(outcome) if outcome and is_sound else own

    def _read(self) -> list[SavedPlan]:
        """Return the saved plans, if the file is readable and was written for this budget."""
        try:
            saved = read_record(SavedPlans, self._path) if self._path.exists() else None
        except PacelineError as error:
            log.warning("%s. The budget is planned anew.", str(error).rpartition(". ")[0])
            return []
        return (
            [plan for plan in saved.plans if plan.choice.curve]
            if saved and saved.budget_bytes == self._budget_bytes
            else []
        )

    def _save(self) -> None:
        plans = [compiled.plan for site in self.sites.values() for compiled in site.plans]
        try:
            if self._world.rank == 0:
                write_json(self._path, asdict(SavedPlans(self._budget_bytes, plans)), compact=True)
        except PacelineError as error:
            log.warning("%s Training goes on.", error)

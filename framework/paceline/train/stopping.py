"""Ends training early: after `stop.max_steps`, on `run.stop()`, or when a score stops improving."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paceline.distributed.agreement import StepVote
from paceline.distributed.heartbeat import Heartbeat
from paceline.errors import ConfigError
from paceline.settings import check_choice, check_integer, suggest
from paceline.state import State
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class StopConfig:
    """When training ends early. `metric` names a score of `run.evaluate`, and patience counts evaluations."""

    max_steps: int | None = None
    metric: str | None = None
    mode: str = "min"
    patience: int | None = None

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            self.max_steps = check_integer("stop.max_steps", self.max_steps, least=1)
        self.metric = None if self.metric is None else str(self.metric)
        self.mode = check_choice("stop.mode", self.mode, ("min", "max"))
        if self.patience is not None:
            self.patience = check_integer("stop.patience", self.patience, least=0)
            if self.metric is None:
                raise ConfigError(
                    f"stop.patience={self.patience} has no score to watch. "
                    "Set stop.metric to a name that run.evaluate returns."
                )


class Stopper:
    """Ends training at one global step on all ranks: at `stop.max_steps`, or when any rank asks."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        clock: Clock,
        coordinator: Coordinator,
        max_steps: int | None,
        asynchronous: bool,
    ) -> None:
        self._clock, self._coordinator = clock, coordinator
        self.max_steps, self._asynchronous = max_steps, asynchronous
        self._vote = StepVote(heartbeat, "stop")
        heartbeat.subscribe(self)

    @property
    def has_max_steps(self) -> bool:
        return self.max_steps is not None

    def request(self) -> None:
        self._coordinator.wants_stop = True
        if not self._vote.has_voted:
            self._cast_vote(ahead=self._clock.in_step)
            self._vote.call()

    def closes_queue(self) -> bool:
        """Say whether the step that is about to begin is this rank's last."""
        if self._clock.queue and self.max_steps and self._clock.steps + 1 >= self.max_steps:
            self._coordinator.wants_stop = True
        return self._coordinator.wants_stop

    def is_reached(self) -> bool:
        clock = self._clock
        if self._coordinator.stop_is_agreed:
            return True
        if clock.queue:
            return clock.queue.closed
        if self.max_steps is not None and clock.global_step >= self.max_steps:
            self._coordinator.wants_stop = True
            return True
        return self._vote.has_voted and clock.global_step >= self._vote.result()

    def on_beat(self) -> None:
        if self._vote.is_called:
            self._cast_vote(ahead=1)

    def _cast_vote(self, ahead: int) -> None:
        # Under an asynchronous rule no rank waits for another, unless the script uses run.due.
        may_be_awaited = not self._asynchronous or self._clock.was_asked_due
        self._vote.vote(lambda: self._clock.global_step + ahead if may_be_awaited else 0)


class EarlyStopping:
    """Keeps the best score of `stop.metric`. Every rank sees the same scores, and so decides alike."""

    def __init__(self, config: StopConfig, stopper: Stopper) -> None:
        self.score: float | None = None
        self.step: int | None = None
        self._config, self._stopper = config, stopper
        self._evaluations_since = 0
        self._names_seen: set[str] = set()

    def consider(self, scores: Mapping[str, float], step: int) -> bool:
        """Say whether these scores are the best so far, and stop training if patience has run out."""
        if (metric := self._config.metric) is None:
            return False
        is_first = not self._names_seen
        self._names_seen.update(map(str, scores))
        if metric not in scores:
            # Another call of run.evaluate may yet return it.
            if is_first:
                log.warning("%s", self._not_returned())
            return False
        score, sign = scores[metric], 1 if self._config.mode == "min" else -1
        if not math.isnan(score) and (self.score is None or sign * score < sign * self.score):
            self.score, self.step, self._evaluations_since = score, step, 0
            return True
        self._evaluations_since += 1
        self.stop_if_out_of_patience()
        return False

    def stop_if_out_of_patience(self) -> None:
        metric, patience = self._config.metric, self._config.patience
        if patience is not None and self._evaluations_since >= max(patience, 1):
            log.info("Stopping: %s has not improved in %d evaluations.", metric, self._evaluations_since)
            self._stopper.request()

    def state_dict(self) -> dict[str, Any]:
        return {
            "watches": (self._config.metric, self._config.mode),
            "score": self.score,
            "step": self.step,
            "evaluations_since": self._evaluations_since,
            "names_seen": sorted(self._names_seen),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the best score, unless the metric or its mode has changed."""
        self._names_seen = set(state["names_seen"])
        if state["watches"] == (self._config.metric, self._config.mode):
            self.score, self.step, self._evaluations_since = (
                state["score"],
                state["step"],
                state["evaluations_since"],
            )

    def require_seen(self) -> None:
        """Raise at the end of a run whose evaluations never returned `stop.metric`."""
        if self._config.metric is not None and self._config.metric not in self._names_seen:
            if self._names_seen:
                raise ConfigError(self._not_returned())
            log.warning("%s", self._not_returned())

    def _not_returned(self) -> str:
        metric = str(self._config.metric)
        advice = suggest(metric, self._names_seen) if self._names_seen else "Call it during training."
        return f"stop.metric={metric} is not a score that run.evaluate has returned. {advice}"

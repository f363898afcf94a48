"""Early stopping, and keeping the best model."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from paceline.errors import ConfigError
from paceline.settings import suggest
from paceline.train.config import StopConfig

log = logging.getLogger(__name__)


class Best:
    """Every rank sees the same scores, and so comes to the same decision."""

    def __init__(self, config: StopConfig, save: Callable[[], None], stop: Callable[[], None]) -> None:
        self.score: float | None = None
        self.step: int | None = None
        self._config, self._save, self._stop = config, save, stop
        self._evaluations_since = 0
        self._names_seen: set[str] = set()

    def consider(self, scores: Mapping[str, float], step: int) -> None:
        """Call it while the model that was scored is in place."""
        if (metric := self._config.metric) is None:
            return
        is_first = not self._names_seen
        self._names_seen.update(map(str, scores))
        if metric not in scores:
            # Another call of run.evaluate may yet return it.
            if is_first:
                log.warning("%s", self._not_returned())
            return
        score, sign = scores[metric], 1 if self._config.mode == "min" else -1
        if not math.isnan(score) and (self.score is None or sign * score < sign * self.score):
            self.score, self.step, self._evaluations_since = score, step, 0
            self._save()
            return
        self._evaluations_since += 1
        self.stop_if_out_of_patience()

    def stop_if_out_of_patience(self) -> None:
        metric, patience = self._config.metric, self._config.patience
        if patience is not None and self._evaluations_since >= max(patience, 1):
            log.info("Stopping: %s has not improved in %d evaluations.", metric, self._evaluations_since)
            self._stop()

    def state(self) -> dict[str, Any]:
        return {
            "watches": (self._config.metric, self._config.mode),
            "score": self.score,
            "step": self.step,
            "evaluations_since": self._evaluations_since,
            "names_seen": sorted(self._names_seen),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Another metric or mode starts afresh."""
        self._names_seen = set(state["names_seen"])
        if state["watches"] == (self._config.metric, self._config.mode):
            self.score, self.step, self._evaluations_since = (
                state["score"],
                state["step"],
                state["evaluations_since"],
            )

    def require_seen(self) -> None:
        if self._config.metric is not None and self._config.metric not in self._names_seen:
            if self._names_seen:
                raise ConfigError(self._not_returned())
            log.warning("%s", self._not_returned())

    def _not_returned(self) -> str:
        metric = str(self._config.metric)
        advice = suggest(metric, self._names_seen) if self._names_seen else "Call it during training."
        return f"stop.metric={metric} is not a score that run.evaluate has returned. {advice}"

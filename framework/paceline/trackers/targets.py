"""Calls the trackers that `run.log_to` knows, each on a thread of its own: wandb, MLflow, or a function."""

import contextlib
import importlib
import importlib.util
import logging
import os
import queue
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline.errors import ConfigError, PacelineError
from paceline.records.folder import read_json, write_json
from paceline.settings import check_choice, flatten

log = logging.getLogger(__name__)

Target = str | Callable[[int, dict[str, Any]], object]

_MLFLOW_STATUSES = {"failed": "FAILED", "preempted": "KILLED"}

# A step, and the values at it.
Point = tuple[int, dict[str, Any]]

_SLOW_S = 1.0


class Tracker:
    """One destination of a run's figures. It is made on the script's thread, and then used on another."""

    name: str

    def open(self) -> None:
        """Start or continue the tracked run."""

    def log(self, step: int, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Send what `log` has held back."""

    def close(self, status: str) -> None:
        """End the tracked run, with the status of summary.json."""


class FunctionTracker(Tracker):
    """Calls `function(step, metrics)`."""

    def __init__(self, function: Callable[[int, dict[str, Any]], object]) -> None:
        self._function, self.name = function, getattr(function, "__name__", type(function).__name__)

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._function(step, values)


class _Service(Tracker):
    """A tracker with runs of its own. The tracked run's id is kept in the run's folder, for a resume."""

    def __init__(self, run_dir: Path, config: Mapping[str, Any], is_resumed: bool) -> None:
        self._module: Any = importlib.import_module(self.name)
        self._run_dir, self._config, self._file = run_dir, config, run_dir / f"{self.name}.json"
        self._id: str | None = None
        with contextlib.suppress(PacelineError):
            self._id = read_json(self._file).get("id") if is_resumed else None

    def _remember(self, run_id: str) -> None:
        if run_id != self._id:
            self._id = run_id
            write_json(self._file, {"id": run_id})


class WandbTracker(_Service):
    """Logs to the script's own wandb run if it has one, and otherwise to a run that it starts and ends."""

    name = "wandb"

    def __init__(self, run_dir: Path, config: Mapping[str, Any], is_resumed: bool) -> None:
        super().__init__(run_dir, config, is_resumed)
        self._run = self._module.run
        self._is_own = self._run is None

    def open(self) -> None:
        if self._is_own:
            self._remember(self._id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4))
            self._run = self._module.init(
                id=self._id,
                resume="allow",
                name=os.environ.get("WANDB_NAME", self._run_dir.name),
                dir=os.environ.get("WANDB_DIR", self._run_dir),
            )
        self._run.config.update(dict(self._config), allow_val_change=True)

    def log(self, step: int, values: dict[str, Any]) -> None:
        self._run.log(values, step=step, commit=True)

    def close(self, status: str) -> None:
        if self._is_own:
            self._run.finish(exit_code=int(status in ("failed", "preempted")))


class MlflowTracker(_Service):
    """Logs to the script's active MLflow run if it has one, and otherwise to one that it starts and ends."""

    name = "mlflow"

    def __init__(self, run_dir: Path, config: Mapping[str, Any], is_resumed: bool) -> None:
        super().__init__(run_dir, config, is_resumed)
        self._run = self._module.active_run()
        self._is_own = self._run is None
        self._metrics: list[Any] = []

    def open(self) -> None:
        mlflow = self._module
        if self._is_own:
            self._run = mlflow.start_run(self._id, run_name=None if self._id else self._run_dir.name)
            self._remember(self._run.info.run_id)
        self._client, self._id = mlflow.MlflowClient(), self._run.info.run_id
        # MLflow refuses to change a parameter, as a resume with more steps would.
        known = self._client.get_run(self._id).data.params
        params = [
            mlflow.entities.Param(*item) for item in _params(self._config).items() if item[0] not in known
        ]
        self._client.log_batch(self._id, params=params)

    def log(self, step: int, values: dict[str, Any]) -> None:
        now_ms, metric = int(1000 * time.time()), self._module.entities.Metric
        for name, value in values.items():
            if isinstance(value, str):
                self._client.set_tag(self._id, _mlflow_name(name), value)
            else:
                self._metrics.append(metric(_mlflow_name(name), float(value), now_ms, step))

    def flush(self) -> None:
        metrics, self._metrics = self._metrics, []
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, status: str) -> None:
        if self._is_own:
            self._module.end_run(_MLFLOW_STATUSES.get(status, "FINISHED"))


_SERVICES = {each.name: each for each in (WandbTracker, MlflowTracker)}


def check_target(target: object) -> Target:
    if callable(target):
        return target
    try:
        name = check_choice("run.log_to: target", target, tuple(_SERVICES))
    except ConfigError as error:
        raise ConfigError(f"{error} Or give a function, which is called as target(step, metrics).") from None
    # A folder of that name, such as wandb's own, is found too, and has no origin.
    if not getattr(importlib.util.find_spec(name), "origin", None):
        raise ConfigError(f"run.log_to needs {name}, which is not installed. Run `pip install {name}`.")
    return name


def tracker_for(target: Target, run_dir: Path, config: Mapping[str, Any], is_resumed: bool) -> Tracker:
    return FunctionTracker(target) if callable(target) else _SERVICES[target](run_dir, config, is_resumed)


def _params(config: Mapping[str, Any]) -> dict[str, str]:
    return {_mlflow_name(key): str(value) for key, value in flatten(config).items()}


def _mlflow_name(name: object) -> str:
    return re.sub(r"[^\w\-. /:]", "_", str(name))


class Delivery:
    """Opens one tracker, gives it points in order, and closes it. It warns once of each kind of trouble."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        # Lists of points, and last the run's status.
        self._queue: queue.SimpleQueue[list[Point] | str] = queue.SimpleQueue()
        self._calls = 0
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._deliver, name="paceline-tracker", daemon=True)
        self._thread.start()

    def send(self, points: list[Point]) -> None:
        self._queue.put(points)

    def close(self, status: str, patience_s: float, is_hurried: bool) -> None:
        """Wait for the rest to be delivered, until one call has taken `patience_s`, or all if hurried."""
        self._queue.put(status)
        while True:
            calls = self._calls
            self._thread.join(patience_s)
            if not self._thread.is_alive():
                return
            if is_hurried or self._calls == calls:
                self._warn("stuck", f"has not finished in {patience_s:g} s, so it misses the last steps")
                return

    def _deliver(self) -> None:
        is_open = self._call(self._tracker.open)
        behind_s = 0.0
        while not isinstance(points := self._queue.get(), str):
            started_s = time.monotonic()
            for step, values in points if is_open else ():
                self._call(self._tracker.log, step, dict(values))
            if is_open:
                self._call(self._tracker.flush)
            behind_s += time.monotonic() - started_s
            if behind_s > _SLOW_S:
                self._warn("slow", "is slow. Training goes on at full speed, and the run's end waits for it")
            behind_s *= not self._queue.empty()
        if is_open:
            self._call(self._tracker.close, points)

    def _call(self, method: Callable[..., object], *arguments: object) -> bool:
        try:
            method(*arguments)
        except (Exception, SystemExit) as error:
            self._warn("failed", f"has failed, and training goes on: {type(error).__name__}: {error}")
            return False
        finally:
            self._calls += 1
        return True

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(
                "The tracker %s %s. metrics.jsonl has every value.", self._tracker.name, problem.rstrip(".")
            )

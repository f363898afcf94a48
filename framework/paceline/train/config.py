"""The `stop` keys."""

from dataclasses import dataclass

from paceline.errors import ConfigError
from paceline.settings import check_choice, check_integer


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

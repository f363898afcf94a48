"""The `checkpoint` keys."""

from dataclasses import dataclass

from paceline.settings import check_integer, check_number


@dataclass(kw_only=True)
class CheckpointConfig:
    """When checkpoints are taken, by steps and by seconds, and how many are kept."""

    every: int | None = None
    every_s: float | None = None
    keep: int = 2

    def __post_init__(self) -> None:
        if self.every is not None:
            self.every = check_integer("checkpoint.every", self.every, least=1)
        if self.every_s is not None:
            self.every_s = check_number("checkpoint.every_s", self.every_s, above=0)
        self.keep = check_integer("checkpoint.keep", self.keep, least=1)

    @property
    def is_on(self) -> bool:
        return self.every is not None or self.every_s is not None

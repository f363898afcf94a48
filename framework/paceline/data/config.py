"""The `data` keys."""

from dataclasses import dataclass

from paceline.errors import ConfigError
from paceline.settings import AUTO, check_flag, check_integer, check_integer_or_auto


@dataclass(kw_only=True)
class DataConfig:
    """How examples become batches. A DataLoader keeps its own settings instead."""

    batch_size: int | str = 32
    micro_batch_size: int | str | None = None
    shuffle: bool = True
    drop_last: bool = False
    num_workers: int = 0

    def __post_init__(self) -> None:
        self.batch_size = check_integer_or_auto("data.batch_size", self.batch_size)
        if self.micro_batch_size is not None:
            self.micro_batch_size = check_integer_or_auto("data.micro_batch_size", self.micro_batch_size)
        if self.batch_size == AUTO and isinstance(self.micro_batch_size, int):
            raise ConfigError(
                f"With data.micro_batch_size={self.micro_batch_size} any batch fits, so data.batch_size=auto "
                "has no answer. Give the batch size that you want."
            )
        self.shuffle = check_flag("data.shuffle", self.shuffle)
        self.drop_last = check_flag("data.drop_last", self.drop_last)
        self.num_workers = check_integer("data.num_workers", self.num_workers, least=0)

"""The `data` keys."""

from dataclasses import dataclass

from paceline.settings import check_flag, check_integer


@dataclass(kw_only=True)
class DataConfig:
    """How examples become batches. A DataLoader keeps its own settings instead."""

    batch_size: int = 32
    shuffle: bool = True
    drop_last: bool = False
    num_workers: int = 0

    def __post_init__(self) -> None:
        self.batch_size = check_integer("data.batch_size", self.batch_size, least=1)
        self.shuffle = check_flag("data.shuffle", self.shuffle)
        self.drop_last = check_flag("data.drop_last", self.drop_last)
        self.num_workers = check_integer("data.num_workers", self.num_workers, least=0)

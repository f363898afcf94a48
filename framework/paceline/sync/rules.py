"""The sync rules. Each is its config's dataclass and its arithmetic in one."""

from dataclasses import dataclass
from typing import ClassVar

from paceline.settings import check_choice, check_flag, check_integer


@dataclass(kw_only=True)
class SyncRule:
    name: ClassVar[str]

    every: int = 10
    check_finite: bool = True
    transport: str = "auto"

    def __post_init__(self) -> None:
        self.every = check_integer("sync.every", self.every, least=1)
        self.check_finite = check_flag("sync.check_finite", self.check_finite)
        self.transport = check_choice("sync.transport", self.transport, ("auto", "shared", "collective"))


@dataclass(kw_only=True)
class Average(SyncRule):
    """Local SGD: every rank takes the mean, weighted by iterations since the last sync."""

    name = "average"


@dataclass(kw_only=True)
class NoSync(SyncRule):
    """Ranks start from the same weights and then keep their own. Rank 0's are scored and saved."""

    name = "none"


def rules_by_name() -> dict[str, type[SyncRule]]:
    return {rule.name: rule for rule in SyncRule.__subclasses__()}

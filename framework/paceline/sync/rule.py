"""The base class of sync rules, whether built in or a user's own."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, dataclass_transform

from torch import Tensor

from paceline.errors import ConfigError
from paceline.settings import check_choice, check_flag, check_integer

_rules: dict[str, type["SyncRule"]] = {}


@dataclass_transform(kw_only_default=True)
@dataclass(kw_only=True)
class SyncRule:
    """A rule is its config and its arithmetic in one. A subclass's annotated attributes are `sync.*` keys.

    Defining a subclass makes `sync=NAME` available, where NAME is the class's name in snake case.
    """

    name: ClassVar[str]
    # Model-sized tensors, sharded over the ranks. "centre" starts at the weights and is the consensus
    # model; the others start at zero.
    state: ClassVar[tuple[str, ...]] = ()
    # Each rank exchanges with the centre on its own clock, and `update` gets that one rank's weights.
    asynchronous: ClassVar[bool] = False

    every: int = 10
    warmup_steps: int = 0
    check_finite: bool = True
    optimizer_state: str = "local"
    offload: bool = False
    transport: str = "auto"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if "state" in vars(cls) and isinstance(cls.state, str):
            cls.state = (cls.state,)
        _rules[cls.name] = dataclass(kw_only=True)(cls)

    def __post_init__(self) -> None:
        self.every = check_integer("sync.every", self.every, least=1)
        self.warmup_steps = check_integer("sync.warmup_steps", self.warmup_steps, least=0)
        self.check_finite = check_flag("sync.check_finite", self.check_finite)
        self.optimizer_state = check_choice(
            "sync.optimizer_state", self.optimizer_state, ("local", "average")
        )
        self.offload = check_flag("sync.offload", self.offload)
        self.transport = check_choice("sync.transport", self.transport, ("auto", "shared", "collective"))
        if self.asynchronous:
            self._refuse_lockstep("its ranks never wait for each other")
            if "centre" not in self.state:
                raise ConfigError(f'sync={self.name} is asynchronous, so its state must include "centre".')

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        """Return the weights that every rank moves towards, and bring `state` up to date.

        It is called for one flat slice of the model at a time, on the rank that owns the slice, so it must
        work element by element. `mean` is the slice's mean over the ranks, and may be overwritten.
        """
        return mean

    def pull(self, ranks: int) -> float:
        """The share of the way that each rank moves. Raise `ConfigError` to refuse this world size."""
        return 1.0

    def weighs_work(self) -> bool:
        """Whether the mean is weighted by each rank's iterations since the last sync."""
        return True

    def _refuse_lockstep(self, reason: str) -> None:
        for key, default in (("warmup_steps", 0), ("optimizer_state", "local")):
            if (value := getattr(self, key)) != default:
                raise ConfigError(
                    f"sync.{key}={value} cannot work with sync={self.name}, because {reason}. "
                    f"Set it to {default}, or choose a synchronous rule."
                )


def rules_by_name() -> dict[str, type[SyncRule]]:
    return dict(_rules)

"""The sync rules: their base class, and the built-in ones, whose equations are in docs/sync.md.

The built-in rules work in place, so that a rank stays within 8 MiB of a single device's peak.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from numbers import Real
from typing import Any, ClassVar, cast, dataclass_transform

import torch
from torch import Tensor

from paceline.errors import ConfigError
from paceline.settings import (
    AUTO,
    NODE,
    check_choice,
    check_flag,
    check_integer,
    check_integer_or_auto,
    check_number,
)

# Ranks check in before each fragment leaves, so many small ones would make them wait for each other often.
_MOST_FRAGMENTS, _FRAGMENTS_UNDER_AUTO = 16, 4
_MOST_BLOCK = 127
_COMPRESSIONS = ("none", "bf16", "int8", "int3")
_SPELLINGS = {"bfloat16": "bf16", "false": "none", "off": "none"}
_BALANCES = {"false": "none", "off": "none", "null": "none", "true": AUTO, "on": AUTO}
_rules: dict[str, type["SyncRule"]] = {}


class Payload(Enum):
    """What a rank sends under a rule. The strategy, and the memory and traffic to expect, follow from it."""

    NOTHING = auto()
    GRADIENTS = auto()
    WEIGHTS = auto()
    # What Downpour adds to its centre. Only an asynchronous rank has to send that in place of its weights.
    CHANGE = auto()
    SPARSE_CHANGE = auto()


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
    # It is read through `payload_of`, since a public name here could clash with a key of a user's rule.
    _payload = Payload.WEIGHTS

    every: int | str = 10
    max_share: float = 0.05
    warmup_steps: int = 0
    check_finite: bool = True
    optimizer_state: str = "local"
    offload: bool = False
    transport: str = "auto"
    compress: str = "none"
    overlap_steps: int = 0
    local_buffers: Sequence[str] = field(default_factory=list)
    island_size: int | str = 1
    balance: str | Sequence[float] = "none"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if "state" in vars(cls) and isinstance(cls.state, str):
            cls.state = (cls.state,)
        _check_class(dataclass(kw_only=True)(cls))
        _rules[cls.name] = cls

    def __post_init__(self) -> None:
        self.every = check_integer_or_auto("sync.every", self.every)
        self.max_share = check_number("sync.max_share", _as_fraction(self.max_share), above=0, below=1)
        self.warmup_steps = check_integer("sync.warmup_steps", self.warmup_steps, least=0)
        self.check_finite = check_flag("sync.check_finite", self.check_finite)
        self.optimizer_state = check_choice(
            "sync.optimizer_state", self.optimizer_state, ("local", "average")
        )
        self.offload = check_flag("sync.offload", self.offload)
        self.transport = check_choice("sync.transport", self.transport, ("auto", "shared", "collective"))
        self.compress = self._check_compress()
        self.overlap_steps = check_integer("sync.overlap_steps", self.overlap_steps, least=0)
        self.local_buffers = _check_patterns(self.local_buffers)
        self.island_size = _check_island_size(self.island_size)
        self.balance = _check_balance(self.balance)
        if isinstance(self.every, int) and self.overlap_steps >= self.every:
            raise ConfigError(
                f"sync.overlap_steps={self.overlap_steps} must be below sync.every={self.every}, since a "
                "fragment is merged before it leaves again. Lower it, or raise sync.every."
            )
        if self.asynchronous:
            self._refuse_lockstep("its ranks never wait for each other")
            self._refuse(
                ("island_size", "balance"), "its ranks never wait for each other", "choose a synchronous rule"
            )
            if "centre" not in self.state:
                raise ConfigError(f'sync={self.name} is asynchronous, so its state must include "centre".')

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        """Return the weights that every rank moves towards, and bring `state` up to date.

        It is called for one flat slice of the model at a time, on the rank that owns the slice, so it must
        work element by element. `mean` is the slice's mean over the ranks, and may be overwritten. Only
        `state` is checkpointed, so keep nothing on `self`.
        """
        return mean

    def pull(self, ranks: int) -> float:
        """Return the share of the way that each rank moves, in (0, 1].

        Raise `ConfigError` to refuse `ranks`.
        """
        return 1.0

    def weighs_work(self) -> bool:
        """Say whether the mean is weighted by each rank's steps since the last sync."""
        return True

    def merge_share(self) -> float | None:
        """Return the share of its own weights that a rank keeps beside a late result, under overlap.

        With None it adds the move that it would have made at once, and so keeps all of its steps since.
        """
        return None

    def _check_compress(self) -> str:
        if self.compress == "sparse":
            raise ConfigError(
                f"sync.compress=sparse cannot work with sync={self.name}, because it needs error feedback. "
                "Set sync=sparse_link."
            )
        return check_choice("sync.compress", self.compress, _COMPRESSIONS, _SPELLINGS)

    def _refuse_lockstep(self, reason: str) -> None:
        keys = ("warmup_steps", "optimizer_state", "compress", "overlap_steps", "every")
        self._refuse(keys, reason, "choose a synchronous rule")

    def _refuse(self, keys: tuple[str, ...], reason: str, other_fix: str) -> None:
        """Raise unless those keys have their defaults. `every` may be any number."""
        for key in keys:
            value, default = getattr(self, key), getattr(SyncRule, key)
            if value != default and not (key == "every" and isinstance(value, int)):
                raise ConfigError(
                    f"sync.{key}={value} cannot work with sync={self.name}, because {reason}. "
                    f"Set it to {default}, or {other_fix}."
                )


def _check_class(rule: type[SyncRule]) -> None:
    own_keys = {each.name for each in fields(rule)} - {each.name for each in fields(SyncRule)}
    for key in sorted(own_keys):
        if key in SyncRule.__annotations__ or hasattr(SyncRule, key):
            raise ConfigError(
                f"{rule.__name__}.{key} is annotated, which would make it the key sync.{key}, but SyncRule "
                "uses that name. Leave out the annotation, or give the key another name."
            )
    if "center" in rule.state:
        raise ConfigError(
            f'{rule.__name__}.state has "center", which would start at zero. Spell it "centre" for the '
            "one that starts at the weights."
        )


def check_shares(rule: SyncRule, ranks: int) -> None:
    """Raise unless the rule's `pull` and `merge_share` are in range, before any weight moves by them."""
    owner, pull, share = type(rule).__name__, rule.pull(ranks), rule.merge_share()
    if not (isinstance(pull, Real) and 0 < float(pull) <= 1):
        raise ConfigError(f"{owner}.pull({ranks}) returned {pull!r}. Return a number above 0 and at most 1.")
    if share is not None and not (isinstance(share, Real) and 0 <= float(share) < 1):
        raise ConfigError(
            f"{owner}.merge_share() returned {share!r}. Return None, or at least 0 and below 1."
        )


def payload_of(rule: SyncRule) -> Payload:
    return rule._payload


def sends_gradients(rule: SyncRule) -> bool:
    return rule._payload is Payload.GRADIENTS


def sums_gradients(rule: SyncRule) -> bool:
    return sends_gradients(rule) and cast(Gradient, rule).reduce == "sum"


def never_syncs(rule: SyncRule) -> bool:
    return rule._payload is Payload.NOTHING


def island_size_of(rule: SyncRule, ranks: int) -> int:
    """Return the size of an island among so many ranks. For `node`, they are taken to be on one."""
    return ranks if rule.island_size == NODE or ranks == 1 else int(rule.island_size)


def is_balanced(rule: SyncRule, ranks: int) -> bool:
    """Say whether so many ranks take shares of a step's examples, and not equal batches."""
    return rule.balance != "none" and ranks > 1


def fragments_of(rule: SyncRule) -> int:
    """Return how many fragments fit in a period one after another. The rule's state is laid out by them."""
    if not rule.overlap_steps:
        return 1
    if isinstance(rule.every, int):
        return min(rule.every // rule.overlap_steps, _MOST_FRAGMENTS)
    return _FRAGMENTS_UNDER_AUTO


def _as_fraction(value: object) -> object:
    if isinstance(value, str) and value.strip().endswith("%"):
        with contextlib.suppress(ValueError):
            return float(value.strip()[:-1]) / 100
    return value


def _check_island_size(value: object) -> int | str:
    if str(value).strip().lower() == NODE:
        return NODE
    try:
        return check_integer("sync.island_size", value, least=1)
    except ConfigError:
        raise ConfigError(
            f"sync.island_size={value} is not allowed. Give a number of ranks, or node."
        ) from None


def _check_balance(value: Any) -> str | list[float]:
    with contextlib.suppress(ConfigError):
        if isinstance(value, str | bool | Mapping) or not isinstance(value, Iterable):
            return check_choice("sync.balance", value, ("none", AUTO), _BALANCES)
        if shares := [check_number("sync.balance", each, above=0) for each in value]:
            return shares
    raise ConfigError(
        f"sync.balance={value} is not allowed. Give none, auto, or a share above 0 for each rank, like [2,1]."
    )


def _check_patterns(value: object) -> list[str]:
    patterns: list[Any] = [] if value is None else [value]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        patterns = [*value]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise ConfigError(
            f"sync.local_buffers={value!r} is not a list of name patterns. Write it as [queue.*,head.counts]."
        )
    return sorted(patterns) if isinstance(value, set | frozenset) else patterns


def rules_by_name() -> dict[str, type[SyncRule]]:
    return dict(_rules)


class Average(SyncRule):
    """Local SGD: every rank takes the mean, weighted by steps since the last sync."""


class NoSync(SyncRule):
    """Ranks start from the same weights and then keep their own. Rank 0's are scored and saved."""

    name = "none"
    _payload = Payload.NOTHING

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_lockstep("it never syncs")


class Gradient(SyncRule):
    """Gradients are combined at every step. `every` is the period for averaging buffers."""

    _payload = Payload.GRADIENTS

    reduce: str = "mean"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reduce = _check_reduce(self.reduce)
        reason = "it syncs at every step, beside backward"
        self._refuse(("overlap_steps", "every"), reason, "choose sync=average or sync=diloco")
        if self.reduce == "sum":
            self._refuse(("island_size",), "an island takes its ranks' mean", "set sync.reduce=mean")


class CompressedGradient(Gradient):
    """Gradients at about three bits a value, which docs/choosing-a-rule.md measures beside exact ones."""

    compress: str = "int3"


class Easgd(SyncRule):
    """Elastic averaging: ranks and a centre pull each other closer. `alpha` defaults to 0.9 / ranks."""

    state = ("centre",)

    alpha: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.alpha is not None:
            self.alpha = check_number("sync.alpha", self.alpha, above=0)

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        centre, share = state["centre"], self.pull(ranks) * self._pulling(ranks)
        gap = mean.sub_(centre)
        centre.add_(gap, alpha=share)
        return torch.sub(centre, gap, alpha=share, out=gap)  # The centre as it was.

    def pull(self, ranks: int) -> float:
        alpha = self.alpha or 0.9 / ranks
        # A sync multiplies the gap between the ranks and the centre by 1 - (pulling + 1) * alpha.
        if alpha >= (bound := 2 / (self._pulling(ranks) + 1)):
            raise ConfigError(
                f"sync.alpha={alpha:g} does not converge at world size {ranks}. Set it below {bound:.3g}, "
                f"or leave it unset for {0.9 / ranks:.3g}."
            )
        return alpha

    def weighs_work(self) -> bool:
        return False

    def _pulling(self, ranks: int) -> int:
        """How many ranks pull on the centre at once."""
        return 1 if self.asynchronous else ranks


class Downpour(SyncRule):
    """The centre takes the sum, or the mean, of the ranks' changes, and the ranks restart from it."""

    state = ("centre",)
    _payload = Payload.CHANGE

    reduce: str = "sum"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.reduce = _check_reduce(self.reduce)

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        gain = ranks if self.reduce == "sum" else 1
        return state["centre"].lerp_(mean, gain / ranks if self.asynchronous else gain)

    def weighs_work(self) -> bool:
        return self.reduce == "mean"


class Diloco(SyncRule):
    """The ranks' mean change is the gradient of an outer SGD with Nesterov momentum."""

    state = ("centre", "momentum")

    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    local_share: float | None = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outer_lr = check_number("sync.outer_lr", self.outer_lr, above=0)
        self.outer_momentum = check_number("sync.outer_momentum", self.outer_momentum, least=0, below=1)
        if self.local_share is not None:
            self.local_share = check_number("sync.local_share", self.local_share, least=0, below=1)

    def update(self, mean: Tensor, state: dict[str, Tensor], ranks: int) -> Tensor:
        centre, momentum = state["centre"], state["momentum"]
        gradient = torch.sub(centre, mean, out=mean)
        torch.add(gradient, momentum, alpha=self.outer_momentum, out=momentum)
        return centre.sub_(gradient.add_(momentum, alpha=self.outer_momentum), alpha=self.outer_lr)

    def merge_share(self) -> float | None:
        return self.local_share


class SlowLink(Diloco):
    """DiLoCo with the settings that docs/choosing-a-rule.md measures beside DistributedDataParallel."""

    every: int | str = 3
    compress: str = "int8"
    outer_momentum: float = 0.0
    local_share: float | None = None


class SparseLink(SyncRule):
    """Each rank sends the largest value in each `block` of its change, and keeps the rest for later."""

    _payload = Payload.SPARSE_CHANGE

    every: int | str = 1
    compress: str = "sparse"
    block: int = 63
    outer_lr: float = 0.6
    error_decay: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        self.block = check_integer("sync.block", self.block, least=4)
        if self.block > _MOST_BLOCK:
            raise ConfigError(
                f"sync.block={self.block} is above {_MOST_BLOCK}, the most that a byte can tell apart. To "
                "send less, raise sync.every."
            )
        self.outer_lr = check_number("sync.outer_lr", self.outer_lr, above=0)
        self.error_decay = check_number("sync.error_decay", self.error_decay, least=0, below=1)
        if type(self).update is not SyncRule.update or type(self).pull is not SyncRule.pull or self.state:
            raise ConfigError(
                f"{type(self).__name__} has an update, a pull or state, but no rank sees a whole mean under "
                "SparseLink. Derive it from SyncRule."
            )

    def _check_compress(self) -> str:
        if self.compress != "sparse":
            raise ConfigError(
                f"sync.compress={self.compress} cannot work with sync={self.name}, because it has a code "
                "of its own. Leave it out, or choose sync=slow_link."
            )
        return self.compress


class AsyncEasgd(Easgd):
    """Elastic averaging in which each rank meets the centre on its own clock."""

    asynchronous = True


class AsyncDownpour(Downpour):
    """Downpour in which each rank adds its change to the centre on its own clock (Platoon's ASGD)."""

    asynchronous = True


def _check_reduce(value: object) -> str:
    return check_choice("sync.reduce", value, ("sum", "mean"), {"avg": "mean", "average": "mean"})

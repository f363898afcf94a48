"""Warns at the start of training of settings that did badly in docs/choosing-a-rule.md's measurements."""

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer

from paceline.sync.compression.sparse import sent_share
from paceline.sync.rules import Diloco, SparseLink, SyncRule

_MOST_MOMENTUM, _MOST_SPARSE_REPLICAS = 0.5, 4
# Where DiLoCo's usual outer momentum has been shown to work.
_LEAST_PERIOD, _LEAST_SYNCS = 30, 200
_OUTER_MOMENTUM = (
    "sync.outer_momentum={:g} is meant for hundreds of syncs, tens of steps apart, but this run syncs "
    "{}every {} steps. Such runs have ended at a much higher loss. Set sync.outer_momentum=0.3, or choose "
    "sync=sparse_link."
)
_INNER_MOMENTUM = (
    "The optimizer's {0} is {1:g}, but sync=sparse_link needs a low one, since its error feedback already "
    "acts as momentum. The loss will be worse. Set {0} to 0."
)
_MANY_REPLICAS = (
    "Under sync=sparse_link each of {} replicas sends to all the others, so a sync has only {:.3g} times "
    "fewer bytes than a dense one, against {:.3g} on two. Set sync.island_size=node, to run it between nodes."
)


def saving_of(rule: SparseLink, replicas: int) -> float:
    """Return how many times fewer bytes a sync sends than a ring all-reduce of fp32."""
    return 2 / (replicas * sent_share(rule.block))


def advice_on(
    rule: SyncRule, replicas: int, optimizers: Sequence[Optimizer], steps: int | None
) -> Iterator[str]:
    """Yield a warning for each such setting. `steps` is the run's length, if that is known."""
    if replicas == 1:
        return
    if isinstance(rule, SparseLink):
        yield from _on_sparse_link(rule, replicas, optimizers)
    elif isinstance(rule, Diloco) and rule.outer_momentum > _MOST_MOMENTUM and isinstance(rule.every, int):
        syncs = None if steps is None else max(steps - rule.warmup_steps, 0) // rule.every
        is_short = syncs is not None and syncs < _LEAST_SYNCS
        if is_short or rule.every < _LEAST_PERIOD:
            count = f"only {syncs} times, " if is_short else ""
            yield _OUTER_MOMENTUM.format(rule.outer_momentum, count, rule.every)


def _on_sparse_link(rule: SparseLink, replicas: int, optimizers: Sequence[Optimizer]) -> Iterator[str]:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        name, momentum = (
            ("beta1", group["betas"][0]) if "betas" in group else ("momentum", group.get("momentum"))
        )
        if isinstance(momentum, float | Tensor) and momentum > _MOST_MOMENTUM:
            yield _INNER_MOMENTUM.format(name, float(momentum))
    if replicas > _MOST_SPARSE_REPLICAS:
        yield _MANY_REPLICAS.format(replicas, saving_of(rule, replicas), saving_of(rule, 2))

"""Telling whether a step's autograd graph can do anything that earlier steps' graphs have not."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from paceline._torch import nodes_made

_MOST_SIZES = 4096


class KnownGraphs:
    """Remembers the kinds of `autograd.Function` that have given no parameter a second gradient.

    Only such a function can, by running a backward pass of its own as reentrant checkpointing does. A graph
    is searched for them only if its number of nodes is new, which takes no time to learn.
    """

    def __init__(self) -> None:
        self._sizes: set[int] = set()
        self._functions: set[str] = set()
        self._nodes_before = 0
        self._latest: tuple[int, set[str]] | None = None

    def has_new_functions(self, loss: Tensor | None) -> bool:
        if loss is None or (size := nodes_made() - self._nodes_before) in self._sizes:
            return False
        functions = {type(node).__name__ for node in nodes_of(loss) if isinstance(node, BackwardCFunction)}
        self._latest = (size, functions)
        return not functions <= self._functions

    def end_step(self, is_harmless: bool) -> None:
        if self._latest and (is_harmless or self._latest[1] <= self._functions):
            self._functions |= self._latest[1]
            if len(self._sizes) < _MOST_SIZES:
                self._sizes.add(self._latest[0])
        self._latest, self._nodes_before = None, nodes_made()


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Yield each node of the loss's graph once."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            yield node

"""What a training step has to allow for when the model is compiled."""

import logging
from collections.abc import Iterable

from torch import Tensor

from paceline._torch import has_compiled
from paceline.sync.graphs import nodes_of

log = logging.getLogger(__name__)

_MOST_IN_ONE_NODE = 0.75


def warn_if_backward_is_one_node(loss: Tensor) -> None:
    """Say how to overlap, if nearly all gradients come out of one compiled graph, and so only at its end."""
    if not has_compiled():
        return
    all_bytes = most_bytes = 0
    for node in nodes_of(loss):
        all_bytes += _bytes_of(node)
        if node.name() == "CompiledFunctionBackward":
            most_bytes = max(most_bytes, sum(map(_bytes_of, {each for each, _ in node.next_functions})))
    if most_bytes > _MOST_IN_ONE_NODE * all_bytes:
        log.warning(
            "The model is compiled as one graph, so its gradients are synced only after backward has ended. "
            "To overlap the two, compile it block by block: for block in model.blocks: block.compile()."
        )


def keep_gradients(parameters: Iterable[Tensor]) -> None:
    """Copy new gradients that later micro-batches will add to, since a CUDA graph reuses their memory."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.clone()


def _bytes_of(node: object) -> int:
    """Only a node that accumulates a parameter's gradient has any."""
    variable = getattr(node, "variable", None)
    return variable.nbytes if isinstance(variable, Tensor) else 0

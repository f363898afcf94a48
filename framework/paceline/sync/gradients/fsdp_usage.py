"""Checks that FSDP has reduced the same parameters' gradients on all ranks, which torch does not."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paceline._torch import disable_dynamo, reduces_unused_parameters
from paceline.distributed.agreement import digest
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.sync.coordinator import SAME_PASSES
from paceline.sync.replica import Replica
from paceline.tensors import is_sharded


class FsdpUsage:
    """Keeps a list of the `reduced`, which must be the same on all ranks that share their gradients."""

    def __init__(self, replica: Replica) -> None:
        self.reduced: list[str] = []
        self._arrived: set[str] = set()
        self._handles: dict[int, RemovableHandle] = {}
        for prefix, module in replica.model.named_modules():
            if module in replica.fsdp_modules:
                self._handles[id(module)] = module.register_forward_pre_hook(partial(self._watch, prefix))

    def note_reduction(self, module_name: str) -> None:
        self.reduced += [*sorted(self._arrived), module_name]
        self._arrived.clear()

    def digest(self) -> bytes:
        return digest(self.reduced)

    def require_same(self, group: Group, digests: list[bytes], step: int) -> None:
        """Raise if the ranks' digests differ, and otherwise begin a new list. All of them call it."""
        reduced, self.reduced = self.reduced, []
        if (other := next((at for at, own in enumerate(digests) if own != digests[0]), None)) is None:
            return
        by_rank = group.all_gather(reduced)
        name = min(
            set(by_rank[0]) ^ set(by_rank[other]), key=lambda name: (-name.count("."), name), default=""
        )
        raise PacelineError(
            f"In step {step}, ranks {group.global_ranks[0]} and {group.global_ranks[other]} differ in their "
            f"gradients for {name or 'the model'}, which FSDP would mix up. {SAME_PASSES} Use every "
            "parameter on each of them, if need be times 0."
        )

    def close(self) -> None:
        for handle in self._handles.values():
            handle.remove()

    @disable_dynamo
    def _watch(self, prefix: str, module: nn.Module, inputs: Any) -> None:
        """Hook the parameters that FSDP has just gathered. It keeps those objects, and frees their memory."""
        for name, parameter in () if reduces_unused_parameters(module) else module.named_parameters(prefix):
            if parameter.requires_grad and not is_sharded(parameter) and id(parameter) not in self._handles:
                note = partial(self._note_gradient, name)
                self._handles[id(parameter)] = parameter.register_post_accumulate_grad_hook(note)

    def _note_gradient(self, name: str, parameter: Tensor) -> None:
        self._arrived.add(name)

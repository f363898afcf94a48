"""Sends buckets of gradients while backward runs, in the order that it last made them in."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from paceline._torch import (
    backward_pass_id,
    may_share_storage,
    nodes_made,
    number_of,
    shares_storage,
    version_of,
)
from paceline.distributed.agreement import digest
from paceline.state import State
from paceline.sync.gradients.buckets import Bucket, Filled, ParameterList, gradient_of, has_gaps, mask_of

Send = Callable[[Bucket, list[Tensor]], None]

_MOST_SIZES = 4096


class BackwardOutcome(NamedTuple):
    """What one rank's backward pass did, in masks of parameters."""

    used: int
    # Those whose gradients grew after they had left, and those that got several.
    grown: int
    repeated: int
    # Whether it was one pass on one stream. Reentrant checkpointing runs passes inside the pass.
    is_plain: bool


class BackwardHooks:
    """Follows one optimizer's gradients through backward, and lets each bucket leave once it is complete.

    Every rank sends the same buckets in the same order, whatever its own backward does. Until a step has
    been regular, with one gradient for every parameter on every rank, each parameter has hooks. From then
    on only the last of each bucket has.

    Autograd must not add to a gradient that is on its way. So such a gradient is taken off its parameter,
    by a hook or as it leaves, and whatever came later is added once backward is over.
    """

    def __init__(self, parameters: ParameterList, device: torch.device) -> None:
        self.is_regular = False
        self._device = device
        self._order: list[int] = []
        # Which parameters had gradients, and which had several, when the order was taken.
        self._usage = b""
        self._hooks: dict[int, tuple[Tensor, list[Any]]] = {}
        self._send: Send | None = None
        self._is_in_backward = self._buckets_all = False
        self.refresh(parameters)
        self.begin()

    def refresh(self, parameters: ParameterList) -> None:
        """Cut the buckets anew, for these parameters or for a new order."""
        unseen = reversed(parameters.trainable) if self._buckets_all else ()
        self.parameters, self.buckets = parameters, parameters.cut([*dict.fromkeys([*self._order, *unseen])])
        self.bucketed = mask_of(index for bucket in self.buckets for index in bucket.indices)
        self.is_regular &= self.bucketed == parameters.trainable_mask
        self._has_right_hooks = False

    def bucket_all(self) -> None:
        """Give buckets even to the gradients whose order is not known, taking it to be the reverse."""
        self._buckets_all = True
        self.refresh(self.parameters)

    @property
    def has_order(self) -> bool:
        return bool(self._order)

    def take_order(self, order: list[int]) -> None:
        self._order = order
        self.refresh(self.parameters)

    def begin(self) -> None:
        self._arrivals: Counter[int] = Counter()
        self._backward_passes: set[int] = set()
        self._streams: set[torch.cuda.Stream] = set()
        # What the parameters held before this pass, as after earlier micro-batches, with its version.
        self._earlier: dict[int, tuple[Tensor, int]] = {}
        # The first buckets, which have left, with their gradients.
        self.left: Filled = []
        self._away: dict[int, Tensor] = {}

    @contextlib.contextmanager
    def watching(self, send: Send | None) -> Iterator[None]:
        """Follow a backward pass. With no `send`, nothing leaves, and only the order is noted."""
        self.begin()
        if not self._has_right_hooks:
            self._place_hooks()
        if send is not None:
            gradients = enumerate(map(gradient_of, self.parameters.parameters))
            self._earlier = {index: (each, version_of(each)) for index, each in gradients if each is not None}
        self._send, self._is_in_backward = send, True
        try:
            yield
        finally:
            self._send, self._is_in_backward, self._earlier = None, False, {}

    def take_back(self) -> int:
        """Put the gradients that have left back, with any that came later. Return the mask of the latter."""
        grown = []
        for bucket, gradients in self.left:
            if not gradients:
                grown += [
                    index for index in bucket.indices if self.parameters.parameters[index].grad is not None
                ]
                continue
            for index, parameter, sent in zip(bucket.indices, bucket.parameters, gradients, strict=True):
                if (later := parameter.grad) is not sent:
                    parameter.grad = sent
                    if later is not None:
                        sent.add_(later)
                        grown.append(index)
        self.left, self._away = [], {}
        return mask_of(grown)

    def free(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        """Drop every reference to the gradients of a bucket that has arrived, and empty that list."""
        for index, parameter, sent in zip(bucket.indices, bucket.parameters, gradients, strict=True):
            self._away.pop(index, None)
            self._earlier.pop(index, None)
            if parameter.grad is sent:
                parameter.grad = None
        gradients.clear()

    def is_plain(self) -> bool:
        return len(self._backward_passes) <= 1 and len(self._streams) <= 1

    def outcome(self, used: int, grown: int) -> BackwardOutcome:
        repeated = mask_of(index for index, count in self._arrivals.items() if count > 1)
        return BackwardOutcome(used, grown, repeated, self.is_plain())

    def learn(self, outcomes: list[BackwardOutcome], first_order: Callable[[list[int]], list[int]]) -> None:
        """Adapt to the ranks' passes. `first_order` turns this rank's order of arrival into the first's."""
        trainable, used, repeated = self.parameters.trainable_mask, 0, 0
        for outcome in outcomes:
            used, repeated = used | outcome.used, repeated | outcome.repeated
        was_regular, usage = self.is_regular, digest((hex(used), hex(repeated)))
        self.is_regular = usage == self._usage and self.bucketed == trainable
        self.is_regular &= all(outcome == (trainable, 0, 0, True) for outcome in outcomes)
        self._has_right_hooks &= self.is_regular == was_regular
        # With few hooks the order was not seen, so it is taken in the next step.
        if usage != self._usage and not was_regular:
            order = first_order(list(self._arrivals))
            self._order, self._usage = [index for index in order if not repeated >> index & 1], usage
            self.refresh(self.parameters)

    def unhook(self) -> None:
        for index in list(self._hooks):
            self._unhook(index)
        self._has_right_hooks = False

    def state_dict(self) -> dict[str, Any]:
        """Return the order of the buckets, which decides who sums what, and so how it is rounded."""
        return {"order": self._order, "usage": self._usage, "is_regular": self.is_regular}

    def load_state_dict(self, state: State) -> None:
        self._order, self._usage = list(state["order"]), state["usage"]
        self.is_regular = state.get("is_regular", False)
        self.refresh(self.parameters)

    def _place_hooks(self) -> None:
        """Hook the parameters that need it. Hooks stay between steps, since making them is slow."""
        parameters = self.parameters.parameters
        lasts = {bucket.indices[-1] for bucket in self.buckets}
        wanted = {index for index in self.parameters.trainable if index in lasts or not self.is_regular}
        for index, (hooked, _) in list(self._hooks.items()):
            if index not in wanted or hooked is not parameters[index]:
                self._unhook(index)
        for index in wanted - self._hooks.keys():
            parameter = parameters[index]
            before = parameter.register_hook(partial(self._before_adding, index))
            after = parameter.register_post_accumulate_grad_hook(partial(self._after_adding, index))
            self._hooks[index] = (parameter, [before, after])
        self._has_right_hooks = True

    def _unhook(self, index: int) -> None:
        for handle in self._hooks.pop(index)[1]:
            handle.remove()

    def _before_adding(self, index: int, _: Tensor) -> None:
        if index in self._away and (parameter := self._hooks[index][0]).grad is self._away[index]:
            parameter.grad = None

    def _after_adding(self, index: int, _: Tensor) -> None:
        if not self._is_in_backward:
            return
        self._arrivals[index] += 1
        self._backward_passes.add(backward_pass_id())
        if not self.is_regular and self._device.type == "cuda":
            self._streams.add(torch.cuda.current_stream(self._device))
        while self._send and len(self.left) < len(self.buckets):
            bucket = self.buckets[len(self.left)]
            if bucket.indices[-1] not in self._arrivals:
                return
            if not self._is_complete(bucket, gradients := list(map(gradient_of, bucket.parameters))):
                return
            self._let_go(bucket, gradients)
            self._send(bucket, gradients)

    def _is_complete(self, bucket: Bucket, gradients: list[Tensor]) -> bool:
        if has_gaps(gradients):
            return False
        for index, gradient in zip(bucket.indices, gradients, strict=True) if self._earlier else ():
            if (then := self._earlier.get(index)) and then[0] is gradient and then[1] == version_of(gradient):
                return False
        return True

    def _let_go(self, bucket: Bucket, gradients: list[Tensor]) -> None:
        for stream in self._streams if len(self._streams) > 1 else ():
            torch.cuda.current_stream(self._device).wait_stream(stream)
        # Autograd gives a new gradient the dtype and the strides of its parameter.
        if self._earlier or not (self.is_regular and bucket.is_trusted):
            bucket.conform(gradients)
        # In `x + weight[None]`, autograd keeps a view of the gradient that has yet to flow into x.
        for place, index in enumerate(bucket.indices) if may_share_storage(gradients) else ():
            if index not in self._earlier and shares_storage(gradients[place]):
                bucket.parameters[place].grad = gradients[place] = gradients[place].clone()
        if self.is_regular:
            for parameter in bucket.parameters[:-1]:
                parameter.grad = None
            self._away[bucket.indices[-1]] = gradients[-1]
        else:
            self._away.update(zip(bucket.indices, gradients, strict=True))
        self.left.append((bucket, gradients))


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


def expected_order(loss: Tensor, parameters: list[Tensor]) -> list[int] | None:
    """Return the order in which backward will finish these parameters' gradients, if the graph shows it.

    Autograd runs the latest node first, so a gradient is done after the earliest node that uses it.
    """
    places = {id(each): index for index, each in enumerate(parameters)}
    earliest: dict[int, int] = {}
    for node in nodes_of(loss):
        if node.name() == "CheckpointFunctionBackward":
            return None  # It hides the parameters inside it.
        for each, _ in node.next_functions:
            if (index := places.get(id(getattr(each, "variable", None)))) is not None:
                earliest[index] = min(number := number_of(node), earliest.get(index, number))
    return sorted(earliest, key=earliest.__getitem__, reverse=True)


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Yield each node of the loss's graph once."""
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            yield node

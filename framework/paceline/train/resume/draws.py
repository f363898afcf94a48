"""Watches the second step of a loop that makes its own batches, for what it draws and where from."""

import random
import sys
import traceback
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled, has_own_storage
from paceline.checkpoint.torch_state import state_of
from paceline.data.fingerprints import fingerprint
from paceline.data.randomness import random_digest
from paceline.distributed.group import Group
from paceline.tensors import tensors_in

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Fewer numbers may be equal by chance.
_LEAST_NUMEL = 8
_DUPLICATES = (
    "Two ranks train on the same batches, so the second adds nothing. Set torch's seed before run.attach, "
    "seed a generator of your own with run.rank, or give each rank its own part of the data."
)


class DrawCheck:
    """Sees when one step draws its random numbers, from which generators, and whether another rank's agree.

    It waits for no rank. Each counts its inputs' fingerprint in the store, and the second to come warns.
    """

    def __init__(self, model: nn.Module, world: Group) -> None:
        # Whether the step drew after the model's forward passes, and not before.
        self.may_prefetch = False
        # The generators of the script's own that it drew from, by their variables' names.
        self.generators: dict[str, Any] = {}
        self._model, self._world = model, world
        self._hooks: list[RemovableHandle] = []
        self._networks: set[int] = set()
        self._digests: list[int] = []
        self._inputs: int | None = None
        self._states: dict[str, tuple[Any, int]] = {}

    def begin(self) -> None:
        self._digests, self._states = [random_digest()], _scripts_generators()
        # A hook would make compiled code recompile.
        if not has_compiled():
            is_container = isinstance(self._model, nn.ModuleDict | nn.ModuleList)
            self._networks = set(map(id, self._model.children() if is_container else [self._model]))
            self._hooks = [
                register_module_forward_pre_hook(self._note),
                register_module_forward_hook(self._note),
            ]

    def end(self) -> None:
        digests, now = self._digests, random_digest()
        self.may_prefetch = len(digests) > 2 and digests[0] == digests[1] and digests[-1] != now
        self.generators = {
            name: each for name, (each, then) in self._states.items() if _mark_of(each) != then
        }
        self.close()
        if self._inputs is None and digests[0] != now:
            self._inputs = _mark_of(torch.default_generator)
        world = self._world
        if self._inputs and world.size > 1 and world.store("draws").add(str(self._inputs), 1) == 2:
            world.worker.findings.warn("duplicate_examples", _DUPLICATES, "own batches")

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, module: nn.Module, inputs: Any, *_: object) -> None:
        if id(module) in self._networks:
            self._digests[3:] = [random_digest()]
            given = [each for each in tensors_in(inputs) if each.numel() >= _LEAST_NUMEL]
            if given and module.training and self._world.size > 1 and all(map(has_own_storage, given)):
                self._inputs = fingerprint([self._inputs or 0, *(each.detach().cpu() for each in given)])


def _scripts_generators() -> dict[str, tuple[Any, int]]:
    """Return the generators among the callers' variables, each with a mark of its state."""
    found = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        for name, value in (frame.f_globals | dict(frame.f_locals)).items():
            is_own = issubclass(type(value), _GENERATORS) and not issubclass(type(value), random.SystemRandom)
            if is_own and value is not torch.default_generator:
                found[name] = value, _mark_of(value)
    return found


def _mark_of(generator: Any) -> int:
    state = state_of(generator)
    return fingerprint(repr(state.tolist() if isinstance(state, torch.Tensor) else state))

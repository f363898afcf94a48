"""Decides how a loop of lone steps resumes: at once if it counts with `run.steps`, or else by a replay."""

import random
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from paceline._torch import has_compiled, has_own_storage, loader_iterator_types
from paceline.checkpoint.torch_state import state_of
from paceline.data.fingerprints import fingerprint
from paceline.data.randomness import random_digest
from paceline.distributed.group import Group
from paceline.heap import live_objects
from paceline.records.findings import INEXACT
from paceline.state import State
from paceline.tensors import tensors_in

# Fewer may only warm a model up before its loop.
_STEPS_OF_A_LOOP = 20

_REPLAYED = (
    "A resume will take all of this loop's earlier steps again, because {}. To go on from the checkpoint at "
    "once, set the weights before run.attach, and loop with `while run.steps < steps:` or "
    "`for step in range(run.steps, steps):`."
)
_LOADER = (
    "The script reads from a DataLoader whose place no checkpoint holds, so a resumed run would start it "
    "again. Loop with `for batch in run.batches(loader):`, or attach a StatefulDataLoader."
)
_GENERATOR = (
    "The steps draw from the generator {0}, which no checkpoint holds, so a resumed run would draw its first "
    "numbers again. Give it to run.attach, as in `run.attach(model, optimizer, {0}={0})`."
)
_PAST_THE_END = (
    "The resumed run had finished, and has taken one more step. If its loop tests the count only after a "
    "step, test it before, as in `while run.steps < steps:`."
)
_PREFETCH = (
    "The script draws random numbers after a step's last forward pass, and none before the next. If it "
    "prefetches a batch there, a resumed run loses that batch. Call get_batch just before the forward pass."
)
_AFTER_RUN_STEP = (
    "This checkpoint is taken inside run.step, so a resume skips the rest of that step's code, which may "
    "change what is attached as {}. Call run.end_step() last in each step."
)
_OVERRUN = (
    "The resumed loop has taken {} more steps, and did not end by run.steps. If it is "
    "`for step in range(n)`, it has started again from 0 and trained too long. Begin the range at run.steps."
)
_MISSED = (
    "The resumed script did not read run.steps in line {} again, so its first step has drawn other random "
    "numbers than it would have. Resume with the script as it was."
)

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# Fewer numbers may be equal by chance.
_LEAST_NUMEL = 8
_DUPLICATES = (
    "Two ranks train on the same batches, so the second adds nothing. Set torch's seed before run.attach, "
    "seed a generator of your own with run.rank, or give each rank its own part of the data."
)


class LoopHead:
    """Follows the script's reads of `run.steps` and `run.stopped` up to its second lone step.

    The head is the line of the first read, if no step draws a random number before it. A resume restores the
    generators there, so that the script's set-up still draws what it did the first time.
    """

    def __init__(
        self, model: nn.Module, objects: Mapping[str, Any], world: Group, has_max_steps: bool
    ) -> None:
        self._objects, self._findings, self._has_max_steps = objects, world.worker.findings, has_max_steps
        self._draws = DrawCheck(model, world)
        self._steps = 0
        self._asks = self._has_set_weights = self._is_head = self._has_looked_for_loaders = False
        self._line: int | None = None
        # The generators after the first step, until the line is read again.
        self._digest: int | None = None
        self._restore_generators: Callable[[], None] | None = None
        # After a resume: the steps until then, and for each line the steps at its first and its last read.
        self._resumed_at, self._had_ended, self._has_ended = 0, False, False
        self._reads: dict[int, tuple[int, int]] = {}

    @property
    def goes_on_at_once(self) -> bool:
        """Whether a resumed script would continue its loop from `run.steps`, with the restored weights."""
        return self._asks and not self._has_set_weights and (self._is_head or self._line is None)

    def note_read(self, line: int, is_count: bool) -> None:
        if self._resumed_at:
            self._reads[line] = self._reads.get(line, (self._steps,))[0], self._steps
        if self._steps > 1 and not self._restore_generators:
            return
        # After the first step, a read of the count may only be for the log.
        self._asks |= self._steps == 0 if is_count else self._has_max_steps
        if self._steps == 0:
            self._line = self._line or line
        elif line == self._line and self._restore_generators:
            restore, self._restore_generators = self._restore_generators, None
            restore()
        elif line == self._line and self._digest is not None:
            self._is_head, self._digest = random_digest() == self._digest, None

    def end_step(self, has_set_weights: bool) -> None:
        self._steps += 1
        if self._restore_generators:
            self._findings.warn(INEXACT, _MISSED.format(self._line), "head")
            restore, self._restore_generators = self._restore_generators, None
            restore()
        if self._steps == 1:
            self._has_set_weights, self._digest = has_set_weights, random_digest()
            self._draws.begin()
        elif self._steps == 2:
            # A line that is not read again lies before the loop.
            self._is_head |= self._line is not None and self._digest is not None
            self._draws.end()

    def check(self, is_in_run_step: bool, stepped: list[Any]) -> None:
        """Warn of what a checkpoint that is taken now would miss. `run.step` itself steps those objects."""
        findings, attached = self._findings, list(self._objects.values())
        if not self.goes_on_at_once:
            if self._steps >= _STEPS_OF_A_LOOP:
                cause = "each draws random numbers before it reads run.steps"
                cause = "the script sets the weights after run.attach" if self._has_set_weights else cause
                cause = cause if self._asks else "the script does not count them with run.steps"
                findings.warn("slow_resume", _REPLAYED.format(cause), on_all_ranks=True)
            return
        others = [name for name, value in self._objects.items() if all(value is not s for s in stepped)]
        if is_in_run_step and others:
            findings.warn(INEXACT, _AFTER_RUN_STEP.format(others[0]), "run.step", on_all_ranks=True)
        if self._draws.may_prefetch and not any(True for _ in tensors_in(attached)):
            findings.warn(INEXACT, _PREFETCH, "prefetch", on_all_ranks=True)
        for name, generator in self._draws.generators.items():
            if all(generator is not each for each in attached):
                findings.warn(INEXACT, _GENERATOR.format(name), name, on_all_ranks=True)
        if not self._has_looked_for_loaders and not any(isinstance(each, DataLoader) for each in attached):
            self._has_looked_for_loaders = True
            if live_objects(*loader_iterator_types()):
                findings.warn(INEXACT, _LOADER, "loader", on_all_ranks=True)

    def check_end(self) -> None:
        """Warn if a resumed loop that reads `run.steps` in every step ends without another look at it."""
        if self._had_ended and self._steps == self._resumed_at + 1:
            self._findings.warn(INEXACT, _PAST_THE_END, "overrun", on_all_ranks=True)
        self._has_ended = True
        first, last = self._reads.get(self._line or 0, (0, 0))
        if first < last and not any(then < now == self._steps for then, now in self._reads.values()):
            self._findings.warn(
                INEXACT, _OVERRUN.format(self._steps - self._resumed_at), "overrun", on_all_ranks=True
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "line": self._line if self._is_head else None,
            "steps": self._steps,
            "has_ended": self._has_ended,
        }

    def load_state_dict(self, state: State) -> None:
        self._asks, self._steps, self._line = True, max(2, state["steps"]), state["line"]
        self._had_ended = state.get("has_ended", False)
        self._is_head, self._resumed_at = self._line is not None, self._steps

    def restore_at_head(self, restore_generators: Callable[[], None]) -> None:
        """Restore the generators when the resumed script comes to the head, or now if there is none."""
        if self._is_head:
            self._restore_generators = restore_generators
        else:
            restore_generators()

    def close(self) -> None:
        self._draws.close()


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

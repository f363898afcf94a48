"""Everything that one rank puts in a checkpoint, and taking it out again on the same ranks or on others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paceline.checkpoint.objects import Restorer, access_to, model_state, plain_name
from paceline.checkpoint.shelf import Checkpoint
from paceline.checkpoint.tree import Stored
from paceline.data.leftovers import Leftovers
from paceline.data.randomness import derive_seed, random_state, seed_all, set_random_state
from paceline.distributed.world import World
from paceline.sync.controller import Controller
from paceline.sync.regrouping import regroup
from paceline.sync.saving import restore_sync, sync_state
from paceline.train.best import Best
from paceline.train.bookmark import out_of_iteration
from paceline.train.loop import Loop
from paceline.train.metrics import Metrics
from paceline.train.pauses import Position
from paceline.train.step import Stepper


@dataclass
class RunState:
    world: World
    controller: Controller
    loop: Loop
    stepper: Stepper
    best: Best
    metrics: Metrics
    model: nn.Module
    optimizers: Sequence[Optimizer]
    objects: Mapping[str, Any]

    def collect(self, position: Position, stop_was_called: bool) -> dict[str, Any]:
        """All ranks call it together. Its tensors are the run's own, and not copies."""
        random = random_state(self.world.device)
        loop = self.loop.state(position["owes_sync"])
        return {
            "sync": sync_state(self.controller),
            "model": model_state(self.model, self.optimizers, self.stepper.spent_parameters()),
            "objects": {
                name: access[0]() for name, value in self.objects.items() if (access := access_to(value))
            },
            "progress": {
                "position": position,
                "loop": loop,
                "step": self.stepper.state(loop["samples"]),
                "best": self.best.state(),
                "metrics": self.metrics.state(),
                "random": random,
                "stop_was_called": stop_was_called,
            },
        }


class Resumption:
    """On the same ranks and under a synchronous rule, each rank takes back exactly what it saved.

    Otherwise the ranks regroup: all take the consensus model, and the pass's remaining batches are dealt
    anew. On another number of ranks, everything else comes from the rank that had come furthest.
    """

    def __init__(self, run: RunState, checkpoint: Checkpoint, is_asynchronous: bool) -> None:
        self._run, self._world, self._checkpoint = run, run.world, checkpoint
        self._ranks = ranks = checkpoint.manifest.world_size
        self._regroups = is_asynchronous or ranks != run.world.size
        self._saved_by = cache(self._read)
        self._source = run.world.rank
        if ranks != run.world.size:
            self._source = max(range(ranks), key=self._progress_of)
        self._own = self._saved_by(self._source)

    @property
    def stop_was_called(self) -> bool:
        return bool(self._own["progress"]["stop_was_called"])

    @property
    def object_names(self) -> set[str]:
        return set(self._own["objects"])

    def aim(self) -> None:
        def feed_of(rank: int) -> Any:
            return self._saved_by(rank)["progress"]["position"]["feed"]

        leftovers = Leftovers(feed_of, self._ranks, self._regroups, self._world)
        self._run.loop.pauses.aim(self._own["progress"]["position"], leftovers)

    def restore(self) -> None:
        """All but the generators. All ranks call it together."""
        run, own, world, restorer = self._run, self._own, self._world, self._restorer()
        restorer.restore_model(run.model, run.optimizers, own["model"])
        for name, value in run.objects.items():
            if name in own["objects"]:
                restorer.restore_object(name, value, own["objects"][name])
        restore_sync(run.controller, own["sync"], lambda rank: self._saved_by(rank)["sync"], self._ranks)
        if self._regroups:
            states = [self._saved_by(rank)["sync"] for rank in range(self._ranks)]
            regroup(run.controller, states, self._replicas_of)
        progress = own["progress"]
        inherited = range(world.rank, self._ranks, world.size)
        samples = sum(self._saved_by(rank)["progress"]["loop"]["samples"] for rank in inherited)
        run.loop.restore(progress["loop"], samples)
        run.stepper.restore(progress["step"], samples)
        run.best.restore(progress["best"])
        run.metrics.restore(progress["metrics"])

    def restore_generators(self, seed: int) -> None:
        rank = self._world.rank
        if rank < self._ranks:
            set_random_state(self._saved_by(rank)["progress"]["random"], self._world.device)
        else:
            seed_all(derive_seed(seed, rank, self._checkpoint.manifest.step))

    def _restorer(self) -> Restorer:
        return Restorer(self._world.device, f"the checkpoint {self._checkpoint.path}")

    def _progress_of(self, rank: int) -> tuple[int, bool]:
        sync = self._saved_by(rank)["sync"]
        return sync["clock"]["position"], rank not in sync["behind"]

    def _replicas_of(self, name: str) -> list[Stored]:
        name = plain_name(name)
        found = [self._saved_by(rank)["model"]["weights"].get(name) for rank in range(self._ranks)]
        return (
            found if all(isinstance(each, Stored) and each.order == found[0].order for each in found) else []
        )

    def _read(self, rank: int) -> Any:
        state = self._checkpoint.state_of(rank)
        state["progress"] = self._restorer().loaded(state["progress"])
        if self._regroups:
            _end_iteration_in(state)
        return state


def _end_iteration_in(state: Mapping[str, Any]) -> None:
    """Ranks that regroup cannot replay an iteration. It has finished if an optimizer stepped in it."""
    position, loop, sync = state["progress"]["position"], state["progress"]["loop"], state["sync"]
    if position["place"]["stretch"]["in_iteration"] and loop["stepped"]:
        sync["clock"]["steps"] += 1
        sync["clock"]["position"] += 1
        sync["work"] += 1
        position["feed"]["taken"] += 1
        loop["samples"] += loop["examples"]
    if position["place"]["stretch"]["in_iteration"]:
        position["place"] = out_of_iteration(position["place"])
    position["owes_sync"] = False

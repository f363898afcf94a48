"""What a checkpoint holds, and who restores each part of it, at the same world size or another."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from paceline.checkpoint.store import Checkpoint
from paceline.checkpoint.torch_state import StateLoader, access_to, model_state, plain_name
from paceline.checkpoint.tree import StoredTensor, TreePacker
from paceline.data.randomness import derive_seed, random_state, seed_all, set_random_state
from paceline.data.resuming import RemainingBatches
from paceline.distributed.group import Group
from paceline.distributed.topology import DataShard
from paceline.errors import PacelineError
from paceline.state import State, Stateful
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator
from paceline.sync.engine import SyncEngine
from paceline.sync.strategies.base import SavedReplicas
from paceline.train.cursor import after_step
from paceline.train.metrics import Metrics
from paceline.train.step import Stepper
from paceline.train.stopping import EarlyStopping
from paceline.train.throughput import StepState

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class RunState:
    """The parts of a run whose state each rank puts in a checkpoint."""

    world: Group
    clock: Clock
    coordinator: Coordinator
    model: nn.Module
    optimizers: Sequence[Optimizer]
    # What the script gave to run.attach as keywords.
    objects: Mapping[str, Any]
    sync: SyncEngine
    step: StepState
    stepper: Stepper
    early_stopping: EarlyStopping
    metrics: Metrics
    _left_out: set[str] = field(default_factory=set, init=False)

    @property
    def progress(self) -> dict[str, Stateful]:
        """The parts under a checkpoint's `progress`, by their keys, in the order in which they are loaded."""
        return {"loop": self.step, "step": self.stepper, "best": self.early_stopping, "metrics": self.metrics}

    def collect(self, position: State, stop_was_called: bool) -> dict[str, Any]:
        """Return all that this rank saves. All ranks call it together. The tensors are not copies."""
        random = random_state(self.world.device)
        return {
            "sync": self.sync.state_dict(),
            "model": model_state(self.model, self.optimizers, self.stepper.spent_parameters()),
            "objects": {
                name: access[0]() for name, value in self.objects.items() if (access := access_to(value))
            },
            "progress": {
                "position": position,
                **{key: part.state_dict() for key, part in self.progress.items()},
                "random": random,
                "stop_was_called": stop_was_called,
                "findings": self.world.worker.findings.state_dict(),
            },
        }

    def check_objects(self, is_required: bool) -> None:
        """Raise, or only warn, if an attached object cannot be restored."""
        for name, value in self.objects.items():
            if value is not None and access_to(value) is None:
                problem = (
                    f"{name}, a {type(value).__name__}, cannot be restored from a checkpoint. Give it "
                    "state_dict and load_state_dict, or keep plain values in a dict, and attach that."
                )
                if is_required:
                    raise PacelineError(problem)
                if self.world.rank == 0:
                    log.warning("%s", problem)

    def warn_of_left_out(self, packer: TreePacker) -> None:
        for path, value in packer.left_out.items():
            if path not in self._left_out and not callable(value):
                self._left_out.add(path)
                log.warning(
                    "Checkpoints leave out %s, a %s, since nothing is pickled. Keep state in tensors, "
                    "numbers, strings and containers of those.",
                    path.removeprefix("objects/"),
                    type(value).__name__,
                )


class Resume:
    """Restores a run from one checkpoint.

    At the same world size and under a synchronous rule, each rank takes back what it saved. Otherwise the
    run is resharded: all ranks take the consensus model, and the epoch's remaining batches are sharded anew.
    On another number of ranks, everything else comes from the rank that had come furthest.
    """

    def __init__(
        self, run: RunState, checkpoint: Checkpoint, shard: DataShard, seed: int, is_asynchronous: bool
    ) -> None:
        self.checkpoint, self._run, self._world, self._seed = checkpoint, run, run.world, seed
        self._ranks = ranks = checkpoint.manifest.world_size
        self._reshards = is_asynchronous or ranks != run.world.size
        self._states: dict[int, Any] = {}
        source = run.world.rank if ranks == run.world.size else max(range(ranks), key=self._progress_of)
        self._own = self._saved_by(source)
        self.position: State = self._own["progress"]["position"]
        self.stop_was_called = bool(self._own["progress"]["stop_was_called"])
        self.remaining_batches = RemainingBatches(self._batches_of, ranks, self._reshards, shard)

    def restore(self) -> None:
        """Restore all but the random generators. All ranks call it together."""
        run, own, loader = self._run, self._own, self._loader()
        loader.restore_model(run.model, run.optimizers, own["model"])
        for name, value in run.objects.items():
            if name in own["objects"]:
                loader.restore_object(name, value, own["objects"][name])
        sync_states = _ByRank(lambda rank: self._saved_by(rank)["sync"], self._ranks)
        run.sync.load_state_dict(own["sync"] | {"ranks": sync_states})
        if self._reshards:
            run.sync.reshard(SavedReplicas(sync_states, self._copies_of))
        inherited = range(self._world.rank, self._ranks, self._world.size)
        samples = sum(self._saved_by(rank)["progress"]["loop"]["samples"] for rank in inherited)
        progress = own["progress"] | {"loop": own["progress"]["loop"] | {"samples": samples}}
        for key, part in run.progress.items():
            part.load_state_dict(progress[key])
        # The first release did not save these.
        self._world.worker.findings.load_state_dict(progress.get("findings", {"found": []}))

    def restore_generators(self) -> None:
        """Restore the generators. That waits for the saved place, so the script's set-up draws as before."""
        if (rank := self._world.rank) < self._ranks:
            set_random_state(self._saved_by(rank)["progress"]["random"], self._world.device)
        else:
            seed_all(derive_seed(self._seed, rank, self.checkpoint.manifest.step))

    def announce(self) -> None:
        """Say where the run resumes from, and what will not be as it was."""
        ranks = f", saved at world size {self._ranks}" * (self._ranks != self._world.size)
        line = f"Resuming from {self.checkpoint.path}{ranks}."
        log.info("%s", line)
        if self._world.rank != 0:
            return
        print(line, file=sys.stderr, flush=True)
        if (ratio := self._run.stepper.schedulers.scale.ratio) != 1:
            log.warning(
                "Schedules keep the first run's run.steps_per_epoch, so run.step moves them %.3g steps "
                "at a time. Do the same for a scheduler that you step yourself.",
                ratio,
            )
        attached = {name for name, value in self._run.objects.items() if access_to(value)}
        for name in sorted(attached ^ set(self._own["objects"])):
            state = "attached, but not in the checkpoint" if name in attached else "not attached any more"
            log.warning("%s is %s, so it is not restored.", name, state)

    def _loader(self) -> StateLoader:
        return StateLoader(self._world.device, f"the checkpoint {self.checkpoint.path}")

    def _saved_by(self, rank: int) -> Any:
        if rank not in self._states:
            self._states[rank] = state = self.checkpoint.state_of(rank)
            state["progress"] = self._loader().loaded(state["progress"])
            if self._reshards:
                _end_step_in(state)
        return self._states[rank]

    def _batches_of(self, rank: int) -> Any:
        return self._saved_by(rank)["progress"]["position"]["feed"]

    def _progress_of(self, rank: int) -> tuple[int, bool]:
        sync = self._saved_by(rank)["sync"]
        return sync["clock"]["position"], rank not in sync["behind"]

    def _copies_of(self, name: str) -> list[StoredTensor]:
        found = [
            self._saved_by(rank)["model"]["weights"].get(plain_name(name)) for rank in range(self._ranks)
        ]
        are_alike = all(isinstance(each, StoredTensor) and each.order == found[0].order for each in found)
        return found if are_alike else []


class _ByRank(Sequence[State]):
    """Each saved rank's state, read only when it is asked for."""

    def __init__(self, read: Callable[[int], State], ranks: int) -> None:
        self._read, self._ranks = read, range(ranks)

    def __len__(self) -> int:
        return len(self._ranks)

    def __getitem__(self, rank: Any) -> Any:
        return self._read(self._ranks[rank])


def _end_step_in(state: State) -> None:
    """Move a saved place out of its step, which a resharded run cannot replay.

    The interrupted step counts as done if an optimizer stepped in it.
    """
    position, loop, sync = state["progress"]["position"], state["progress"]["loop"], state["sync"]
    if position["place"]["stretch"]["in_iteration"]:
        position["place"] = after_step(position["place"])
        if loop["stepped"]:
            sync["clock"]["steps"] += 1
            sync["clock"]["position"] += 1
            sync["work"] += 1
            position["feed"]["taken"] += 1
            loop["samples"] += loop["examples"]
    position["owes_sync"] = False

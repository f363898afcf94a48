"""Lists what a checkpoint holds, collects it from the parts of a run, and restores it to them."""

import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoint.layout import Contents
from paceline.checkpoint.store import Checkpoint
from paceline.checkpoint.torch_state import StateLoader, access_to, model_state, plain_name, state_of
from paceline.checkpoint.tree import StoredRows, StoredShard, StoredTensor, TreePacker
from paceline.data.randomness import derive_seed, random_state, seed_all, set_random_state
from paceline.data.resuming import RemainingBatches
from paceline.data.sources import Sources
from paceline.distributed.group import Group
from paceline.distributed.topology import DataShard
from paceline.errors import PacelineError
from paceline.records.findings import INEXACT
from paceline.state import SavedTensor, State, Stateful
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator
from paceline.sync.engine import SyncEngine
from paceline.sync.resharding import ReplicaLayout, SavedReplicas, progress_of
from paceline.tensors import address_of, addresses_of, parameters_of
from paceline.train.balance import Balancer
from paceline.train.loop_checks import LoopChecks
from paceline.train.metrics import Metrics
from paceline.train.resume.cursor import LONE_STEP, after_step
from paceline.train.resume.script_state import Key, ScriptState, as_at_opening
from paceline.train.resume.unsaved import UnsavedState
from paceline.train.step.state import StepState
from paceline.train.step.stepper import Stepper
from paceline.train.stopping import EarlyStopping

log = logging.getLogger(__name__)

_MAY_BE_FROZEN = ("model/weights/", "model/caches/", "objects/", "progress/position/feed/deal/")

_MISSING = (
    "The checkpoint has the state of an object in {}, but the resumed script has not made that object, so it "
    "is lost. Make it before run.attach, and only start using it later."
)
_OTHER_MODULES = (
    "The model's modules differ from those at the checkpoint, since the script replaced one in a step, which "
    "a resume does not run again. Replace modules before an epoch's batches, or before run.attach."
)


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
    checks: LoopChecks
    sources: Sources
    script: ScriptState
    balancer: Balancer | None
    # Only rank 0 looks, since the ranks run one script.
    unsaved: UnsavedState | None

    @property
    def progress(self) -> dict[str, Stateful]:
        """The parts under a checkpoint's `progress`, by their keys, in the order in which they are loaded."""
        return {
            "loop": self.step,
            "step": self.stepper,
            "best": self.early_stopping,
            "metrics": self.metrics,
            "checks": self.checks,
            "findings": self.world.worker.findings,
            **({"balance": self.balancer} if self.balancer else {}),
        }

    def collect(self, position: State, stop_was_called: bool) -> Contents:
        """Return all that this rank saves, and warn of what it cannot. All ranks call it together."""
        random = random_state(self.world.device)
        objects = {
            name: None if self.sources.keeps_place_of(value) else access[0]()
            for name, value in self.objects.items()
            if (access := access_to(value))
        }
        packer = TreePacker(state_of, saved_apart=[self.model, *self.optimizers, *self.objects.values()])
        sync = self.sync.state_dict()
        model = model_state(self.model, self.optimizers, self.stepper.parameters_with_spent_gradients())
        sections = {"model": model, "sync": sync, "objects": objects, "script": self.script.state_dict()}
        state = {key: packer.pack(section, f"/{key}") for key, section in sections.items()}
        self._warn_of_unsaved(packer)
        progress: dict[str, Any] = {key: part.state_dict() for key, part in self.progress.items()}
        progress |= {"position": position, "random": random, "stop_was_called": stop_was_called}
        state["progress"] = packer.pack(progress, "/progress")
        self._warn_of_left_out(packer)
        frozen_in = self._frozen_in(packer.tensors)
        return Contents(
            state, packer.tensors, frozen_in, self.world.size > 1, self.world.worker.show_progress
        )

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

    def _warn_of_unsaved(self, packer: TreePacker) -> None:
        if self.unsaved:
            self.unsaved.check(packer, self.script.copies)
        self.sources.warn_of_inexact_resumes()

    def _warn_of_left_out(self, packer: TreePacker) -> None:
        for path, value in packer.left_out.items():
            if not callable(value):
                message = (
                    f"Checkpoints leave out {path.removeprefix('objects/')}, a {type(value).__name__}, since "
                    "nothing is pickled. Keep state in tensors, numbers, strings and containers of those, or "
                    "give it state_dict and load_state_dict."
                )
                # One list of such values would otherwise give a warning for each.
                self.world.worker.findings.warn(INEXACT, message, re.sub(r"/\d+", "", path))

    def _frozen_in(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """Map the name of each tensor that the next checkpoint may have too to what it belongs to."""
        held = (each for optimizer in self.optimizers for each in parameters_of(optimizer))
        trained = set(addresses_of([each for each in held if each.requires_grad]))
        return {
            name: "/".join(name.split("/")[:2])
            for name, tensor in tensors.items()
            if name.startswith(_MAY_BE_FROZEN) and address_of(tensor) not in trained
        }


class Resume:
    """Restores a run from one checkpoint.

    On the same ranks and islands, and under a synchronous rule, each rank takes back what it saved.
    Otherwise the run is resharded: all ranks take the consensus model, and the epoch's remaining batches are
    sharded anew. On other ranks or islands, everything else comes from the rank that had come furthest.
    """

    def __init__(self, run: RunState, checkpoint: Checkpoint, shard: DataShard, seed: int) -> None:
        self.checkpoint, self._run, self._world, self._seed = checkpoint, run, run.world, seed
        self._ranks = ranks = checkpoint.manifest.world_size
        layout = ReplicaLayout.saved_in(checkpoint.state_of(0)["sync"], ranks)
        self._reshards = run.sync.has_to_reshard(layout)
        self._states: dict[int, Any] = {}
        self._source = (
            run.world.rank if layout == run.sync.layout else max(range(ranks), key=self._progress_of)
        )
        self._own, self._sharers = self._saved_by(self._source), layout.sharers_of(self._source)
        self.position: State = self._own["progress"]["position"]
        self.stop_was_called = bool(self._own["progress"]["stop_was_called"])
        self.remaining_batches = RemainingBatches(self._batches_of, ranks, self._reshards, shard)
        # Format 1 has none.
        self._script: State | None = self._own.get("script")
        self._rebuilds = self._script is not None and run.script.has_to_rebuild(self._script)

    @property
    def place(self) -> State:
        """The saved place. A script that had changed its model starts again at the epoch where it did."""
        starts = self._script["starts"] if self._script and self._rebuilds else None
        return {**self.position["place"], **({"starts": starts} if starts else {})}

    @property
    def head(self) -> State | None:
        """The state of `LoopHead`, if the script's loop of lone steps goes on at once, with no replay."""
        return None if self._rebuilds else self.position.get("head")

    @property
    def starts_afresh(self) -> bool:
        """Whether the script has to take all of its steps again, and so needs nothing restored for that."""
        place = self.position["place"]
        return place["kind"] == LONE_STEP and not (place["stretch"]["passes"] or place["stretch"]["loops"])

    @property
    def indices(self) -> list[int]:
        """The next index of each `enumerate` around the interrupted loop."""
        return [] if self._reshards else self.position.get("indices", [])

    def restore_for_replay(self) -> None:
        """Restore the run for the script's code before the saved place, as far as the model allows."""
        if not self._rebuilds:
            self._restore(self._loader())
            return
        self._loader().restore_matching(self._run.model, self._own["model"])
        self._restore_objects(self._loader(), self._run.script.small_objects, {})
        self.rewind_clock()

    def restore(self) -> None:
        """Restore all but the random generators, at the saved place. All ranks call it together."""
        self._restore(loader := self._loader())
        findings = self._world.worker.findings
        if self._ranks == self._world.size or self._world.rank == 0:
            self._run.sources.attributes.load_state_dict(self.position.get("attributes"))
        for name in loader.missing:
            findings.warn(INEXACT, _MISSING.format(name), name, on_all_ranks=True)
        if self._script:
            self._run.script.load_state_dict(self._script)
        if self._script and self._rebuilds and self._run.script.differs_from(self._script):
            findings.warn(INEXACT, _OTHER_MODULES, "modules", on_all_ranks=True)

    def restore_opening(self, key: Key) -> None:
        """Undo what the script's code changed after that boundary, if the checkpoint has kept that."""
        if opening := self._script and self._script["openings"].get(key):
            self._run.script.load_state_dict(opening)
            self._restore_objects(self._loader(), self._run.script.small_objects, opening["objects"])

    def rewind_clock(self) -> None:
        """Take back the steps that the script has replayed."""
        epochs = self._run.clock.epochs
        self._run.clock.load_state_dict(self._own["sync"]["clock"])
        self._run.clock.epochs = epochs

    def _restore(self, loader: StateLoader) -> None:
        run, own = self._run, self._own
        models = ByRank(lambda at: self._saved_by(self._sharers[at])["model"], len(self._sharers))
        loader.restore_model(run.model, run.optimizers, own["model"], models)
        self._restore_objects(loader, run.objects, {})
        sync_states = ByRank(lambda rank: self._saved_by(rank)["sync"], self._ranks)
        run.sync.restore(SavedReplicas(sync_states, self._copy_of), self._source)
        inherited = range(self._world.rank, self._ranks, self._world.size)
        samples = sum(self._saved_by(rank)["progress"]["loop"]["samples"] for rank in inherited)
        progress = own["progress"] | {"loop": own["progress"]["loop"] | {"samples": samples}}
        for key, part in run.progress.items():
            # The first release did not save them all.
            if key in progress:
                part.load_state_dict(progress[key])

    def _restore_objects(self, loader: StateLoader, objects: Mapping[str, Any], undoings: State) -> None:
        for name, value in objects.items():
            if (saved := self._own["objects"].get(name)) is not None:
                loader.restore_object(
                    name, value, as_at_opening(saved, undoings[name]) if name in undoings else saved
                )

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
            self._world.worker.findings.warn(INEXACT, f"{name} is {state}, so it is not restored.", name)

    def _loader(self, sharers: Sequence[int] | None = None) -> StateLoader:
        shards_of = partial(self.checkpoint.shards_of, self._sharers if sharers is None else sharers)
        return StateLoader(self._world.device, f"the checkpoint {self.checkpoint.path}", shards_of)

    def _saved_by(self, rank: int) -> Any:
        if rank not in self._states:
            self._states[rank] = state = self.checkpoint.state_of(rank)
            state["progress"] = self._loader(sharers=()).loaded(state["progress"])
            if self._reshards:
                _end_step_in(state)
        return self._states[rank]

    def _batches_of(self, rank: int) -> Any:
        return self._saved_by(rank)["progress"]["position"]["feed"]

    def _progress_of(self, rank: int) -> tuple[int, bool]:
        return progress_of(self._saved_by(rank)["sync"], rank)

    def _copy_of(self, name: str, island: Sequence[int]) -> SavedTensor | None:
        found = [self._saved_by(rank)["model"]["weights"].get(plain_name(name)) for rank in island]
        if isinstance(found[0], StoredShard):
            return StoredRows(found)
        return found[0] if isinstance(found[0], StoredTensor) else None


class ByRank(Sequence[State]):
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

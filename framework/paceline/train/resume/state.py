"""Lists what a checkpoint holds, and collects it from the parts of a run."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.checkpoint.layout import Contents
from paceline.checkpoint.torch_state import access_to, model_state, state_of
from paceline.checkpoint.tree import TreePacker
from paceline.data.randomness import random_state
from paceline.data.sources import Sources
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.records.findings import INEXACT
from paceline.state import State, Stateful
from paceline.sync.clock import Clock
from paceline.sync.coordinator import Coordinator
from paceline.sync.engine import SyncEngine
from paceline.tensors import address_of, addresses_of, parameters_of
from paceline.train.balance.balancer import Balancer
from paceline.train.loop_checks import LoopChecks
from paceline.train.metrics import Metrics
from paceline.train.resume.script_state import ScriptState
from paceline.train.resume.unsaved import UnsavedState
from paceline.train.step.state import StepState
from paceline.train.step.stepper import Stepper
from paceline.train.stopping import EarlyStopping

log = logging.getLogger(__name__)

_MAY_BE_FROZEN = ("model/weights/", "model/caches/", "objects/", "progress/position/feed/deal/")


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

"""Saves and restores what a trainer's checkpoint lacks: a rank's own weights, optimizers and sync state.

The trainer stores it with `torch.save`, so it is a dict of text and tensors, which loads with `weights_only`.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint.run_folder import digest_of_settings
from paceline.checkpoint.torch_state import StateLoader, plain_name
from paceline.checkpoint.tree import TreePacker, TreeReader
from paceline.errors import NewerFormat, PacelineError
from paceline.records.findings import INEXACT
from paceline.sync.resharding import ReplicaLayout, SavedReplicas
from paceline.sync.rules import SyncRule
from paceline.train.resume.state import ByRank, RunState

Packed = dict[str, Any]

FORMAT = 1
_AFRESH = (
    "The checkpoint {}. So all ranks go on from its weights and its one optimizer, and the state of sync={} "
    "starts afresh."
)


class RankState:
    """Collects and restores one rank's state. Under sync=gradient, the trainer's files have nearly all."""

    def __init__(self, run: RunState, rule: SyncRule) -> None:
        self._run, self._world, self._rule = run, run.world, rule
        settings = {f"sync.{key}": str(value) for key, value in vars(rule).items()}
        self._settings = digest_of_settings(settings | {"sync.name": rule.name})

    def collect(self, scaled: Sequence[Any]) -> Packed:
        """Return a copy on the host. `scaled` has what an fp16 overflow moves on one rank alone."""
        run, is_own = self._run, not self._run.sync.is_in_lockstep
        state = {
            "sync": run.sync.state_dict(),
            "weights": self._tensors(with_parameters=is_own),
            "optimizers": [each.state_dict() for each in run.optimizers if is_own],
            "scaled": [each.state_dict() for each in scaled if is_own],
            "progress": {key: part.state_dict() for key, part in run.progress.items()},
        }
        return {"format": FORMAT, "ranks": self._world.size, "rule": self._settings} | pack(state)

    def signed(self, packed: Packed) -> Packed:
        """Add a digest of the present weights, which are those that the trainer saves."""
        return packed | {"model": self._fingerprint()}

    def restore(self, read: Callable[[int], Packed | None], step: int, scaled: Sequence[Any]) -> None:
        """Restore from what `read(rank)` gives, or else only set the clock. All ranks call it together."""
        run, world, read = self._run, self._world, cache(read)
        first = read(world.rank) or read(0)
        if first and first["format"] > FORMAT:
            raise NewerFormat("A later release of Paceline has written this checkpoint. Upgrade Paceline.")
        if problem := next(filter(None, world.all_gather(self._problem_with(first))), None):
            run.clock.load_state_dict(run.clock.state_dict() | {"steps": step, "position": step})
            if not run.sync.is_in_lockstep and (world.size > 1 or self._rule.state):
                world.worker.findings.warn(
                    INEXACT, _AFRESH.format(problem, self._rule.name), on_all_ranks=True
                )
            return
        assert first is not None
        ranks = first["ranks"]

        @cache
        def state_of(rank: int) -> Any:
            if (packed := read(rank)) is None:
                raise PacelineError(
                    f"The checkpoint has Paceline's state of some of its {ranks} ranks, but not of rank "
                    f"{rank}. Copy all of its files, or resume from an earlier one."
                )
            return unpack(packed)

        is_same_layout = ReplicaLayout.saved_in(unpack(first)["sync"], ranks) == run.sync.layout
        self._load(state_of(source := world.rank if is_same_layout else 0), scaled)
        saved = SavedReplicas(
            ByRank(lambda rank: state_of(rank)["sync"], ranks),
            lambda name, island: state_of(island[0])["weights"].get(plain_name(name)),
        )
        run.sync.restore(saved, source)

    def _problem_with(self, packed: Packed | None) -> str | None:
        if packed is None:
            return "has no state of Paceline's"
        if packed["rule"] != self._settings:
            return "was saved under other sync settings"
        return None if packed["model"] == self._fingerprint() else "has other weights than it was saved with"

    def _load(self, own: Any, scaled: Sequence[Any]) -> None:
        run, loader = self._run, StateLoader(self._world.device, "the trainer's checkpoint")
        for name, tensor in self._tensors(with_parameters=True).items():
            if (stored := own["weights"].get(name)) and stored.fits(tensor):
                stored.read_into(tensor)
        for optimizer, saved in zip(run.optimizers, own["optimizers"], strict=False):
            # The trainer's learning rates may be newer, and are the same on all ranks unless steps overflow.
            present = optimizer.state_dict()
            groups = {} if scaled else {"param_groups": present["param_groups"]}
            optimizer.load_state_dict(loader.loaded(saved, present) | groups)
        for each, saved in zip(scaled, own["scaled"], strict=False):
            each.load_state_dict(loader.loaded(saved, each.state_dict()))
        for key, part in run.progress.items():
            part.load_state_dict(loader.loaded(own["progress"][key]))

    def _tensors(self, with_parameters: bool) -> dict[str, Tensor]:
        replica = self._run.sync.replica
        tensors = replica.averaged | replica.copied | replica.local
        tensors |= replica.trained if with_parameters else {}
        return {plain_name(name): tensor for name, tensor in tensors.items()}

    def _fingerprint(self) -> str:
        return self._run.sync.replica.fingerprint(is_portable=True).hex()


def pack(state: Any) -> Packed:
    """Return nested state as JSON, and copies of its tensors on the host."""
    text = json.dumps((packer := TreePacker()).pack(state))
    tensors = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in packer.tensors.items()}
    return {"state": text, "tensors": tensors}


def unpack(packed: Packed) -> Any:
    """Return the state that was packed. Its tensors are read when they are asked for."""
    return TreeReader(_Tensors(packed)).state


class _Tensors:
    """Reads packed tensors, as a checkpoint's file would."""

    def __init__(self, packed: Packed) -> None:
        self.state, self._tensors = json.loads(packed["state"]), packed["tensors"]

    def describe(self, name: str) -> tuple[torch.dtype, list[int]]:
        return self._tensors[name].dtype, list(self._tensors[name].shape)

    def read_into(self, target: Tensor, name: str, first: int = 0) -> None:
        target.copy_(self._tensors[name].reshape(-1)[first : first + target.numel()].view(target.shape))

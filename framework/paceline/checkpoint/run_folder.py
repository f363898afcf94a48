"""Opens a run's folder on all ranks: a new one, or one whose newest checkpoint suits the config."""

import contextlib
import hashlib
import logging
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from paceline.checkpoint.store import Checkpoint, find_newest, remove_partial
from paceline.distributed.group import Group
from paceline.distributed.launch import name_ranks
from paceline.errors import ConfigError
from paceline.records.claim import Claim, default_folder, marks_of
from paceline.records.folder import checkpoints_in, unwritable
from paceline.settings import AUTO

log = logging.getLogger(__name__)

_REPLAY_FILE = ".replay-batches"
# NFS may go on reporting a new file as missing for a while.
_SHARING_WAIT_S = 3.0

# These say where and how a run trains, or for how long, and not what it computes.
_FREE = (
    "run_dir",
    "timeout_s",
    "device",
    "backend",
    "stop.",
    "checkpoint.",
    "memory.",
    "data.num_workers",
    "data.micro_batch_size",
    "sync.transport",
    "sync.offload",
    "sync.check_finite",
    "sync.local_buffers",
    "sync.island_size",
    "sync.balance",
)
_FIXED = ("seed", "precision", "clip_norm", "sync.", "data.batch_size", "data.shuffle", "data.drop_last")
_BEFORE_THEY_EXISTED = {"sync.compress": "none", "sync.overlap_steps": "0"}


@dataclass
class RunFolder:
    """A run's folder as it was found, and the checkpoint to resume from."""

    path: Path
    checkpoint: Checkpoint | None = None
    # Whether the last attempt ended with the status `stopped`.
    had_stopped: bool = False
    # Why no checkpoint can be taken here.
    refusal: str | None = None
    # To be logged, once there is a log.
    warnings: list[str] = field(default_factory=list)
    # Whether an earlier resume has failed because a finished loop gave the script no batch.
    replays_batches: bool = False
    # Rank 0's lock, and what is wrong with each checkpoint that is newer than the one to resume from.
    claim: Claim | None = None
    damage: dict[Path, str] = field(default_factory=dict)

    def move_old_files_aside(self) -> None:
        """Move aside, on rank 0, whatever this attempt will write again."""
        if (claim := self.claim) is None:
            return
        try:
            remove_partial(self.path)
            if (checkpoint := self.checkpoint) is None:
                claim.start_again()
                return
            claim.go_back_to(checkpoint.path, checkpoint.manifest.metrics_bytes, self.damage)
        except OSError as error:
            raise unwritable(self.path, error) from None
        for path, fault in self.damage.items():
            log.warning(
                "The checkpoint %s is damaged: %s. It has been moved to %s/, and the run goes on from the "
                "last good one, %s.",
                path.name,
                fault,
                claim.aside.name,
                checkpoint.path.name,
            )

    def ask_for_batches(self) -> None:
        """Make later resumes give each finished loop one batch."""
        with contextlib.suppress(OSError):
            (self.path / _REPLAY_FILE).touch()


def open_folder(
    world: Group,
    run_dir: str | PathLike[str] | None,
    settings: Mapping[str, str],
    takes_checkpoints: bool,
    number: int,
    cleanup: contextlib.ExitStack,
    is_trainers: bool = False,
) -> RunFolder:
    """Claim the run's folder, and find its newest sound checkpoint. All ranks call it together.

    Rank 0 names the folder, and a restart gets the same for this command's run of that `number`. Nothing in
    the folder is moved before `RunFolder.move_old_files_aside`. Under another library's trainer, which
    resumes from its own checkpoints, the folder may hold a finished run.
    """
    # One torchrun may run several commands in turn.
    key, claim = f"run_dir/{number}/{digest_of_settings({'command': str(sys.argv)})}", None
    told: Any = None
    if world.rank == 0:
        remembered = str(run_dir) if is_trainers else world.worker.recall(key)
        claim = _claim(remembered, run_dir, digest_of_settings(settings), world.worker.attempt, cleanup)
        told = (
            str(claim.path),
            claim.last_status == "stopped",
            bool(checkpoints_in(claim.path)),
            (claim.path / _REPLAY_FILE).exists(),
            world.worker.attempt,
        )
    name, had_stopped, has_checkpoints, replays, token = world.broadcast(told)
    folder = RunFolder(Path(name), had_stopped=had_stopped, replays_batches=replays, claim=claim)
    if is_trainers and has_checkpoints:
        raise ConfigError(
            f"run_dir={name} holds checkpoints of Paceline's own loop, which a trainer cannot resume from. "
            "Choose another run_dir."
        )
    sees = world.all_gather(world.rank == 0 or _sees(folder.path, token))
    if blind := [rank for rank, own in enumerate(sees) if not own]:
        folder.refusal = (
            f"Checkpoints need a shared file system, but {name_ranks(blind)} cannot see what rank 0 writes "
            f"to {folder.path}. Set run_dir to a folder that all nodes share under the same path."
        )
        if takes_checkpoints or has_checkpoints:
            raise ConfigError(folder.refusal)
        if not is_trainers:
            folder.warnings.append(f"This run cannot be saved if it is preempted. {folder.refusal}")
    elif run_dir is None and world.worker.launch.may_lose_its_store:
        folder.warnings.append("Set run_dir: if rank 0's node is lost, a restart will not know this folder.")
    folder.checkpoint, folder.damage = find_newest(world, folder.path)
    if folder.checkpoint and (changes := check_settings(settings, folder.checkpoint)):
        folder.warnings.append(changes)
    if claim:
        world.worker.remember(key, name)
    return folder


def _claim(
    remembered: str | None,
    run_dir: str | PathLike[str] | None,
    identity: str,
    token: str,
    cleanup: contextlib.ExitStack,
) -> Claim:
    try:
        named = remembered or run_dir
        path = Path(named).expanduser().absolute() if named else default_folder(identity)
        claim = Claim(path, is_restart=remembered is not None)
        cleanup.callback(claim.release)
        claim.mark(identity, token)
    except OSError as error:
        raise unwritable(run_dir or "outputs", error) from None
    return claim


def _sees(path: Path, token: str) -> bool:
    deadline = time.monotonic() + _SHARING_WAIT_S
    while token not in marks_of(path):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def digest_of_settings(settings: Mapping[str, str]) -> str:
    """Return a digest that is equal for two configs if one can resume the other's run with no warning."""
    compared = sorted(item for item in settings.items() if not _is_among(item[0], _FREE))
    return hashlib.blake2b(repr(compared).encode(), digest_size=8).hexdigest()


def check_settings(settings: Mapping[str, str], checkpoint: Checkpoint) -> str | None:
    """Raise if Paceline's keys conflict with the checkpoint, and return a warning about the user's."""
    manifest = checkpoint.manifest
    changes = {
        key: f"{key} is {then} there, but {settings[key]} here"
        for key, then in (_BEFORE_THEY_EXISTED | manifest.settings).items()
        if settings.get(key, then) != then and not _is_among(key, _FREE)
    }
    if settings["data.batch_size"] in (AUTO, str(manifest.batch_size)):
        changes.pop("data.batch_size", None)
    if "sync.name" in changes:
        rule = changes["sync.name"].replace("sync.name", "sync")
        changes = {"sync.name": rule} | {k: text for k, text in changes.items() if not k.startswith("sync.")}
    if conflicts := [text for key, text in changes.items() if _is_among(key, _FIXED)]:
        raise ConfigError(
            f"The config conflicts with the checkpoint {checkpoint.path}: {'; '.join(conflicts)}. "
            "Resume with the saved values, or choose a new run_dir."
        )
    if not changes:
        return None
    return (
        f"The config differs from the checkpoint's: {'; '.join(changes.values())}. Whatever is attached, "
        "such as an optimizer's learning rate, goes on as it was saved."
    )


def _is_among(key: str, keys: tuple[str, ...]) -> bool:
    return key in keys or f"{key.partition('.')[0]}." in keys

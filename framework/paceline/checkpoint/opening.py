"""Opening a run's folder on all ranks: a new one, or one that goes on from its newest checkpoint."""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from paceline.checkpoint.conflicts import compare, identity_of
from paceline.checkpoint.shelf import Checkpoint, clear_leftovers, find_newest
from paceline.distributed.watch import name_ranks
from paceline.distributed.world import World
from paceline.errors import ConfigError
from paceline.records.claim import Claim, default_folder, marks_of
from paceline.records.folder import checkpoints_in, unwritable

# NFS may go on reporting a new file as missing for a while.
_SHARING_WAIT_S = 3.0


@dataclass
class Folder:
    path: Path
    checkpoint: Checkpoint | None = None
    # Whether the last attempt ended with the status `stopped`.
    had_stopped: bool = False
    # Why no checkpoint can be taken here.
    refusal: str | None = None
    # To be logged, once there is a log.
    warnings: list[str] = field(default_factory=list)


def open_folder(
    world: World,
    run_dir: str | PathLike[str] | None,
    settings: Mapping[str, str],
    takes_checkpoints: bool,
    number: int,
    cleanup: contextlib.ExitStack,
) -> Folder:
    """Rank 0 names the folder, and a restart gets the same for this command's run of that `number`.

    Nothing in the folder is moved until the checkpoint is known to be usable.
    """
    # One torchrun may run several commands in turn.
    key, claim, told = f"run_dir/{number}/{identity_of({'command': str(sys.argv)})}", None, None
    if world.rank == 0:
        claim = _claim(world.recall(key), run_dir, identity_of(settings), world.attempt, cleanup)
        told = (
            str(claim.path),
            claim.last_status == "stopped",
            bool(checkpoints_in(claim.path)),
            world.attempt,
        )
    name, had_stopped, has_checkpoints, token = world.gather(told)[0] or ("", False, False, "")
    folder = Folder(Path(name), had_stopped=had_stopped)
    sees = world.gather(world.rank == 0 or _sees(folder.path, token))
    if blind := [rank for rank, own in enumerate(sees) if not own]:
        folder.refusal = (
            f"Checkpoints need a shared file system, but {name_ranks(blind)} cannot see what rank 0 writes "
            f"to {folder.path}. Set run_dir to a folder that all nodes share under the same path."
        )
        if takes_checkpoints or has_checkpoints:
            raise ConfigError(folder.refusal)
        folder.warnings.append(f"This run cannot be saved if it is preempted. {folder.refusal}")
    elif run_dir is None and world.launch.may_lose_its_store:
        folder.warnings.append("Set run_dir: if rank 0's node is lost, a restart will not know this folder.")
    folder.checkpoint, damage = find_newest(world, folder.path)
    if folder.checkpoint and (changes := compare(settings, folder.checkpoint)):
        folder.warnings.append(changes)
    if claim:
        try:
            _make_way(claim, folder, damage)
        except OSError as error:
            raise unwritable(folder.path, error) from None
        world.remember(key, name)
    world.gather(None)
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


def _make_way(claim: Claim, folder: Folder, damage: Mapping[Path, str]) -> None:
    clear_leftovers(folder.path)
    if (checkpoint := folder.checkpoint) is None:
        claim.start_again()
        return
    claim.go_back_to(checkpoint.path, checkpoint.manifest.metrics_bytes, damage)
    folder.warnings += [
        f"The checkpoint {path.name} is damaged: {fault}. It has been moved to {claim.aside.name}/, and the "
        f"run goes on from the last good one, {checkpoint.path.name}."
        for path, fault in damage.items()
    ]

"""Keeps the `checkpoints/` folder: adds a checkpoint on all ranks or none, and deletes old ones."""

import contextlib
import errno
import logging
import os
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from paceline.checkpoint.layout import Contents, FrozenFile, frozen_files_in, link_frozen, plan_files
from paceline.checkpoint.model_file import save_sharded_weights, save_weights
from paceline.checkpoint.saved import Checkpoint, Manifest, is_sound
from paceline.checkpoint.tensor_file import checksum_of
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.records.folder import BEST_FILE, CHECKPOINTS_FOLDER, checkpoints_in, link_or_copy
from paceline.settings import check_integer, check_number

log = logging.getLogger(__name__)

_DRAFT, _DISCARDED = ".draft-", ".discarded-"


@dataclass(kw_only=True)
class CheckpointConfig:
    """When checkpoints are taken, by steps and by seconds, and how many are kept."""

    every: int | None = None
    every_s: float | None = None
    keep: int = 2

    def __post_init__(self) -> None:
        if self.every is not None:
            self.every = check_integer("checkpoint.every", self.every, least=1)
        if self.every_s is not None:
            self.every_s = check_number("checkpoint.every_s", self.every_s, above=0)
        self.keep = check_integer("checkpoint.keep", self.keep, least=1)

    @property
    def is_on(self) -> bool:
        return self.every is not None or self.every_s is not None


class NotSaved(PacelineError):
    """A checkpoint could not be written."""


class CheckpointStore:
    """Adds checkpoints to the run's folder, and deletes old ones.

    Training goes on once the system has a checkpoint's bytes, and a thread waits for the disk. Older
    checkpoints go only after that, so a power cut leaves one that is whole.
    """

    def __init__(self, world: Group, run_dir: Path, keep: int, resumed: Checkpoint | None) -> None:
        self._world, self._run_dir, self._keep = world, run_dir, keep
        self._folder = run_dir / CHECKPOINTS_FOLDER
        self._drafts = 0
        self._on_disk: Path | None = None
        # For each checkpoint that is to take another's place and name once it is on the disk: that other.
        self._replaced: dict[Path, Path] = {}
        self._frozen: dict[str, FrozenFile] = {}
        if resumed and world.rank == 0:
            self._frozen = frozen_files_in(resumed.path, resumed.manifest.files)
        self._naming = threading.Lock()
        self._flusher = ThreadPoolExecutor(1, thread_name_prefix="paceline-checkpoints")
        self._flushing: Future[None] | None = None

    def add(
        self, contents: Contents, manifest: Manifest, has_best: bool, replaces: Path | None = None
    ) -> Path:
        """Write a checkpoint, on all ranks together, and return its path. It takes the place of `replaces`.

        On a full disk, older checkpoints make way. If that does not help, all ranks raise `NotSaved`.
        """
        world = self._world
        while isinstance(result := self._try_to_add(contents, manifest, has_best, replaces), str):
            if not world.broadcast(world.rank == 0 and self._make_room(result)):
                last = world.broadcast(checkpoints_in(self._run_dir)[:1] if world.rank == 0 else [])
                kept = (
                    f"The last good one, {last[0].name}, is kept."
                    if last
                    else "The run has no checkpoint yet."
                )
                raise NotSaved(
                    f"The checkpoint of step {manifest.step} cannot be written to {self._folder}: {result}. "
                    f"{kept} Free some space, or check the folder."
                )
        return result

    def save_model(self, model: nn.Module, name: str, holders: Group | None) -> None:
        """Write rank 0's weights to a file in the run's folder. On a full disk, older checkpoints make way.

        Every rank may call it. Under FSDP, the `holders` of the shards must.
        """
        path = self._run_dir / name
        if 0 not in (holders.global_ranks if holders else [self._world.rank]):
            return
        while True:
            try:
                save_sharded_weights(model, path, holders) if holders else save_weights(model, path)
                return
            except PacelineError as error:
                has_room = self._world.rank == 0 and self._make_room(str(error))
                if not (holders.broadcast(has_room) if holders else has_room):
                    raise

    def close(self) -> None:
        self._flusher.shutdown()

    def _try_to_add(
        self, contents: Contents, manifest: Manifest, has_best: bool, replaces: Path | None
    ) -> Path | str:
        """Return the new checkpoint's path, or else what went wrong."""
        world = self._world
        self._drafts += 1
        draft = self._folder / f"{_DRAFT}{world.worker.attempt}-{self._drafts}"
        entries, (linked, *_) = zip(
            *world.all_gather((contents.entries, self._link_into(draft))), strict=True
        )
        files, checksums, problem = plan_files(entries, linked), {}, None
        try:
            draft.mkdir(parents=True, exist_ok=True)
            for name in linked.keys() - files.keys() if world.rank == 0 else ():
                (draft / name).unlink()
            checksums = contents.write(draft, files, world.rank)
        except OSError as error:
            problem = f"{error.strerror or error} on rank {world.rank}"
        written, problems = zip(*world.all_gather((checksums, problem)), strict=True)
        result: Path | str = next(filter(None, problems), "")
        if world.rank == 0:
            checksums = {name: linked[name].checksum for name in files if name in linked}
            checksums |= {name: text for own in written for name, text in own.items()}
            try:
                result = result or self._commit(draft, replace(manifest, files=checksums), has_best, replaces)
            except (OSError, PacelineError) as error:
                result = getattr(error.__cause__ or error, "strerror", None) or str(error)
            shutil.rmtree(draft, ignore_errors=True)
        return world.broadcast(result)

    def _link_into(self, draft: Path) -> dict[str, FrozenFile]:
        """Give a draft the newest checkpoint's frozen files, and return those that it now has."""
        with contextlib.suppress(OSError, IndexError), self._naming:
            if self._frozen:
                draft.mkdir(exist_ok=True)
                return link_frozen(self._frozen, checkpoints_in(self._run_dir)[0], draft)
        return {}

    def _commit(self, draft: Path, manifest: Manifest, has_best: bool, replaces: Path | None) -> Path:
        if has_best and (self._run_dir / BEST_FILE).exists():
            link_or_copy(self._run_dir / BEST_FILE, draft / BEST_FILE)
            manifest.files[BEST_FILE] = checksum_of(draft / BEST_FILE, self._world.worker.show_progress)
        manifest.write(draft)
        frozen, name = frozen_files_in(draft, manifest.files), f"step-{manifest.step:08d}"
        with self._naming:
            same_step = [path.name for path in checkpoints_in(self._run_dir) if path.name.startswith(name)]
            if same_step:
                name += f"-{int(same_step[0].removeprefix(name)[1:] or 1) + 1}"
            path = draft.rename(self._folder / name)
            if replaces:
                self._replaced[path] = replaces
        self._frozen, self._flushing = frozen, self._flusher.submit(self._flush_and_prune)
        return path

    def _flush_and_prune(self) -> None:
        try:
            with self._naming:
                paths, replaced, self._replaced = checkpoints_in(self._run_dir), self._replaced, {}
            if (newest := paths[0]) == self._on_disk:
                return
            for path in [*newest.iterdir(), newest, self._folder]:
                _flush(path)
            for path, old in replaced.items():
                if old in paths:
                    _discard(old)
                    with self._naming:
                        path.rename(old)
                    paths.remove(path)
            self._on_disk = paths[0]
            for path in paths[self._keep :]:
                _discard(path)
        except (OSError, IndexError) as error:
            log.warning("Older checkpoints are kept, since the newest may not be on the disk: %s", error)

    def _make_room(self, problem: str) -> bool:
        """Say whether it is worth trying again, after deleting the oldest checkpoint if the disk is full.

        That is done only if a newer one is on the disk and passes its checksums.
        """
        if not any(os.strerror(code) in problem for code in (errno.ENOSPC, errno.EDQUOT)):
            return False
        if flushing := self._flushing:
            # Checkpoints above `keep` may have been deleted since the failure, or be about to.
            self._flushing = None
            while not wait([flushing], timeout=1).done:
                self._world.worker.stay_alive()
            return True
        *newer, oldest = checkpoints_in(self._run_dir) or [self._folder]
        with contextlib.suppress(OSError):
            if sound := next((path for path in newer if is_sound(path, self._world)), None):
                for path in [*sound.iterdir(), sound, self._folder]:
                    _flush(path)
                _discard(oldest)
                log.info("The disk is full, so %s has been deleted early.", oldest.name)
                return True
        return False


def remove_partial(run_dir: Path) -> None:
    """Delete what a job that was killed had half written, or half deleted."""
    with contextlib.suppress(OSError):
        for path in (run_dir / CHECKPOINTS_FOLDER).iterdir():
            if path.name.startswith((_DRAFT, _DISCARDED)):
                shutil.rmtree(path, ignore_errors=True)


def _discard(path: Path) -> None:
    """Delete a checkpoint under another name, since half of one under its own would look like damage."""
    shutil.rmtree(path.rename(path.with_name(_DISCARDED + path.name)))


def _flush(path: Path) -> None:
    # Not every system can flush a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Keeps the `checkpoints/` folder: finds the newest sound checkpoint, adds one, and deletes old ones."""

import contextlib
import errno
import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from paceline.checkpoint.layout import (
    Contents,
    FrozenFile,
    SavedTensors,
    file_of,
    frozen_files_in,
    link_frozen,
    plan_files,
)
from paceline.checkpoint.model_file import save_sharded_weights, save_weights
from paceline.checkpoint.tensor_file import TensorFile, checksum_of
from paceline.checkpoint.tree import StoredShard, TreeReader
from paceline.distributed.group import Group
from paceline.errors import NewerFormat, PacelineError
from paceline.records.folder import (
    BEST_FILE,
    CHECKPOINTS_FOLDER,
    checkpoints_in,
    link_or_copy,
    read_json,
    write_json,
)
from paceline.records.schema import restore
from paceline.records.summary import Baseline
from paceline.settings import check_integer, check_number

log = logging.getLogger(__name__)

MANIFEST_FILE = "checkpoint.json"
FORMAT = 2

_DRAFT, _DISCARDED = ".draft-", ".discarded-"


@dataclass(frozen=True)
class Manifest:
    """What checkpoint.json holds, beside a checksum of its own."""

    step: int
    world_size: int
    batch_size: int
    micro_batch_size: int | None
    # The config's values as text, by their dotted keys.
    settings: dict[str, str]
    # The length of each file of metrics, by its path in the run's folder.
    metrics_bytes: dict[str, int] = field(default_factory=dict)
    baseline: Baseline | None = None
    # What run.steps_per_epoch said when the schedules were first made, and on how many ranks.
    steps_per_epoch: list[int] = field(default_factory=list)
    first_world_size: int | None = None
    # The run's seed, which may be the script's own. The first release saved none.
    seed: int | None = None
    # Under sync.balance, the most examples that each rank was found to have room for.
    limits: list[int] | None = None
    # Each file's XXH3-128.
    files: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps(asdict(self)))
        write_json(folder / MANIFEST_FILE, content | {"checksum": _checksum(content)})


class Checkpoint:
    """One sound checkpoint on disk."""

    def __init__(self, path: Path, manifest: Manifest, world: Group) -> None:
        self.path, self.manifest = path, manifest
        self._open = cache(lambda name: TensorFile(path / name, world.worker.show_progress))
        self._readers: dict[int, TreeReader] = {}

    def state_of(self, rank: int) -> Any:
        """Return what that rank saved. Its tensors are read when they are asked for."""
        return self._reader_of(rank).state

    def shards_of(self, ranks: Iterable[int], name: str) -> list[StoredShard]:
        """Return those ranks' shards of a distributed tensor."""
        readers = map(self._reader_of, ranks)
        return [reader.shards[name] for reader in readers if name in reader.shards]

    def _reader_of(self, rank: int) -> TreeReader:
        if rank not in self._readers:
            # In format 1, a rank's own file has all of its state.
            is_whole = self.manifest.format == 1
            self._readers[rank] = TreeReader(
                self._open(file_of(rank)) if is_whole else SavedTensors(self._open, rank)
            )
        return self._readers[rank]


def find_newest(world: Group, run_dir: Path) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the newest sound checkpoint, and what is wrong with each newer one. It changes nothing."""
    damage: dict[Path, str] = {}
    for path in world.broadcast(checkpoints_in(run_dir) if world.rank == 0 else []):
        found = world.broadcast(_read_manifest(path) if world.rank == 0 else None)
        if isinstance(found, NewerFormat):
            raise found
        if isinstance(found, Manifest):
            own = list(found.files.items())[world.rank :: world.size]
            if not (fault := next(filter(None, world.all_gather(_fault_in(path, own, world))), None)):
                return Checkpoint(path, found, world), damage
        damage[path] = fault if isinstance(found, Manifest) and fault else str(found)
    if damage:
        faults_by_name = "; ".join(f"in {path.name}, {fault}" for path, fault in damage.items())
        raise PacelineError(
            f"Every checkpoint in {run_dir / CHECKPOINTS_FOLDER} is damaged: {faults_by_name}. "
            "Restore one from a copy, or delete that folder to start again."
        )
    return None, damage


def is_sound(path: Path, world: Group) -> bool:
    """Verify a checkpoint on this rank alone."""
    manifest = _read_manifest(path)
    return isinstance(manifest, Manifest) and not _fault_in(path, manifest.files.items(), world)


def _read_manifest(path: Path) -> Manifest | NewerFormat | str:
    try:
        content = read_json(path / MANIFEST_FILE, newest=FORMAT)
        if content.pop("checksum", None) == _checksum(content):
            manifest = restore(Manifest, content)
            if all(re.fullmatch(r"\w+\.safetensors", name) for name in manifest.files):
                return manifest
    except NewerFormat as error:
        return error
    except (PacelineError, ValueError):
        pass
    return f"{MANIFEST_FILE} {'fails its checksum' if (path / MANIFEST_FILE).exists() else 'is missing'}"


def _fault_in(folder: Path, checksums: Iterable[tuple[str, str]], world: Group) -> str | None:
    for name, checksum in checksums:
        try:
            if checksum_of(folder / name, world.worker.stay_alive) != checksum:
                return f"{name} fails its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None


def _checksum(content: Mapping[str, Any]) -> str:
    # That of format 1 leaves the format out.
    covered = {key: value for key, value in content.items() if (key, value) != ("format", 1)}
    return xxhash.xxh3_128_hexdigest(json.dumps(covered, sort_keys=True).encode())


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

"""The `checkpoints/` folder: adding a checkpoint on all ranks or none, and finding the newest sound one."""

import contextlib
import json
import logging
import os
import re
import shutil
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from paceline.checkpoint.tensor_file import TensorFile, checksum_of, write_tensors
from paceline.checkpoint.tree import TreePacker, unpack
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


@dataclass(frozen=True)
class Manifest:
    """What checkpoint.json holds, beside its format and a checksum of its own."""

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
    # Each file's XXH3-128.
    files: dict[str, str] = field(default_factory=dict)


class Checkpoint:
    """One sound checkpoint on disk."""

    def __init__(self, path: Path, manifest: Manifest, world: Group) -> None:
        self.path, self.manifest, self._world = path, manifest, world
        self._states: dict[int, Any] = {}

    def state_of(self, rank: int) -> Any:
        """Return what that rank saved. Its tensors are read when they are asked for."""
        if rank not in self._states:
            file = TensorFile(self.path / _file_of(rank), self._world.worker.show_progress)
            self._states[rank] = unpack(file.state, file)
        return self._states[rank]


class CheckpointStore:
    """Adds checkpoints to the run's folder, and deletes old ones.

    Training goes on once the system has a checkpoint's bytes, and a thread waits for the disk. Older
    checkpoints go only after that, so a power cut leaves one that is whole.
    """

    def __init__(self, world: Group, run_dir: Path, keep: int) -> None:
        self._world, self._run_dir, self._keep = world, run_dir, keep
        self._folder = run_dir / CHECKPOINTS_FOLDER
        self._drafts = 0
        self._on_disk: Path | None = None
        # For each checkpoint that is to take another's place and name once it is on the disk: that other.
        self._replaced: dict[Path, Path] = {}
        self._naming = threading.Lock()
        self._flusher = ThreadPoolExecutor(1, thread_name_prefix="paceline-checkpoints")

    def add(
        self, packer: TreePacker, state: Any, manifest: Manifest, has_best: bool, replaces: Path | None = None
    ) -> Path | None:
        """Write a checkpoint, on all ranks together, and return its path. It takes the place of `replaces`.

        A failure to write is a warning, and leaves the folder as it was.
        """
        world = self._world
        self._drafts += 1
        draft = self._folder / f"{_DRAFT}{world.worker.attempt}-{self._drafts}"
        checksum = problem = None
        try:
            draft.mkdir(parents=True, exist_ok=True)
            checksum = write_tensors(
                draft / _file_of(world.rank), packer.tensors, state, world.worker.show_progress
            )
        except OSError as error:
            problem = f"{error.strerror or error} on rank {world.rank}"
        checksums, problems = zip(*world.all_gather((checksum, problem)), strict=True)
        path, problem = None, next(filter(None, problems), None)
        if world.rank == 0:
            try:
                if problem is None:
                    manifest.files.update({_file_of(rank): text for rank, text in enumerate(checksums)})
                    path = self._commit(draft, manifest, has_best, replaces)
            except (OSError, PacelineError) as error:
                problem = getattr(error.__cause__ or error, "strerror", None) or str(error)
            if path is None:
                shutil.rmtree(draft, ignore_errors=True)
                self._warn_of_failure(manifest.step, problem)
        return world.broadcast(path)

    def close(self) -> None:
        self._flusher.shutdown()

    def _commit(self, draft: Path, manifest: Manifest, has_best: bool, replaces: Path | None) -> Path:
        if has_best and (self._run_dir / BEST_FILE).exists():
            link_or_copy(self._run_dir / BEST_FILE, draft / BEST_FILE)
            manifest.files[BEST_FILE] = checksum_of(draft / BEST_FILE, self._world.worker.show_progress)
        content = json.loads(json.dumps(asdict(manifest)))
        write_json(draft / MANIFEST_FILE, content | {"checksum": _checksum(content)})
        name = f"step-{manifest.step:08d}"
        with self._naming:
            same_step = [path.name for path in checkpoints_in(self._run_dir) if path.name.startswith(name)]
            if same_step:
                name += f"-{int(same_step[0].removeprefix(name)[1:] or 1) + 1}"
            path = draft.rename(self._folder / name)
            if replaces:
                self._replaced[path] = replaces
        self._flusher.submit(self._flush_and_prune)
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

    def _warn_of_failure(self, step: int, problem: object) -> None:
        last = next(iter(checkpoints_in(self._run_dir)), None)
        log.warning(
            "The checkpoint of step %d cannot be written to %s: %s. %s Free some space, or check the folder.",
            step,
            self._folder,
            problem,
            f"The last good one, {last.name}, is kept." if last else "The run has no checkpoint yet.",
        )


def find_newest(world: Group, run_dir: Path) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the newest sound checkpoint, and what is wrong with each newer one. It changes nothing."""
    damage: dict[Path, str] = {}
    for path in world.broadcast(checkpoints_in(run_dir) if world.rank == 0 else []):
        found = world.broadcast(_read_manifest(path) if world.rank == 0 else None)
        if isinstance(found, NewerFormat):
            raise found
        if isinstance(found, Manifest):
            own = list(found.files.items())[world.rank :: world.size]
            faults = world.all_gather([_fault_of(path / name, checksum, world) for name, checksum in own])
            if not (fault := next((fault for each in faults for fault in each if fault), None)):
                return Checkpoint(path, found, world), damage
        damage[path] = fault if isinstance(found, Manifest) and fault else str(found)
    if damage:
        faults_by_name = "; ".join(f"in {path.name}, {fault}" for path, fault in damage.items())
        raise PacelineError(
            f"Every checkpoint in {run_dir / CHECKPOINTS_FOLDER} is damaged: {faults_by_name}. "
            "Restore one from a copy, or delete that folder to start again."
        )
    return None, damage


def remove_partial(run_dir: Path) -> None:
    """Delete what a job that was killed had half written, or half deleted."""
    with contextlib.suppress(OSError):
        for path in (run_dir / CHECKPOINTS_FOLDER).iterdir():
            if path.name.startswith((_DRAFT, _DISCARDED)):
                shutil.rmtree(path, ignore_errors=True)


def _discard(path: Path) -> None:
    """Delete a checkpoint under another name, since half of one under its own would look like damage."""
    shutil.rmtree(path.rename(path.with_name(_DISCARDED + path.name)))


def _read_manifest(path: Path) -> Manifest | NewerFormat | str:
    try:
        content = read_json(path / MANIFEST_FILE)
        del content["format"]
        if content.pop("checksum", None) == _checksum(content):
            manifest = restore(Manifest, content)
            if all(re.fullmatch(r"\w+\.safetensors", name) for name in manifest.files):
                return manifest
    except NewerFormat as error:
        return error
    except (PacelineError, ValueError):
        pass
    return f"{MANIFEST_FILE} {'fails its checksum' if (path / MANIFEST_FILE).exists() else 'is missing'}"


def _fault_of(path: Path, checksum: str, world: Group) -> str | None:
    try:
        return (
            None
            if checksum_of(path, world.worker.stay_alive) == checksum
            else f"{path.name} fails its checksum"
        )
    except FileNotFoundError:
        return f"{path.name} is missing"
    except OSError as error:
        return f"{path.name} cannot be read ({error.strerror})"


def _checksum(content: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _file_of(rank: int) -> str:
    return f"rank{rank}.safetensors"


def _flush(path: Path) -> None:
    # Not every system can flush a folder.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Reads a checkpoint on disk with its manifest, and finds the newest one that is sound."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from paceline.checkpoint.layout import SavedTensors, file_of
from paceline.checkpoint.tensor_file import TensorFile, checksum_of
from paceline.checkpoint.tree import StoredShard, TreeReader
from paceline.distributed.group import Group
from paceline.errors import NewerFormat, PacelineError
from paceline.records.folder import CHECKPOINTS_FOLDER, checkpoints_in, read_json, write_json
from paceline.records.schema import restore
from paceline.records.summary import Baseline

MANIFEST_FILE = "checkpoint.json"
FORMAT = 2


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

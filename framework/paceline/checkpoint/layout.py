"""Divides a checkpoint's tensors among its files, so that each is written once.

A tensor is known by a digest of its name and contents. Of the ranks that hold it, the one with the least to
write does so. Frozen tensors go in files of their own, which later checkpoints link to.
"""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from paceline.checkpoint.tensor_file import TensorFile, digest_of, write_tensors
from paceline.settings import KiB

_FROZEN = "frozen_"
_STATE = "state/"
# Less is not worth a file.
_LEAST_FROZEN_BYTES = 256 * KiB


class TensorEntry(NamedTuple):
    """What a rank tells the others of one tensor."""

    digest: bytes
    nbytes: int
    # For a tensor that later checkpoints may have too, what it belongs to. Otherwise it is empty.
    frozen_in: str


class FrozenFile(NamedTuple):
    """A file of frozen tensors in the newest checkpoint."""

    digests: list[bytes]
    checksum: str
    # Its size and the time of its last change, when it was known to be sound.
    stamp: tuple[int, int]


@dataclass
class PlannedFile:
    """One file of a checkpoint. It has no `writer` if it is linked from the checkpoint before."""

    writer: int | None
    digests: list[bytes] = field(default_factory=list)


class Contents:
    """Holds all that one rank saves as tensors. Each section of its state is JSON, in a tensor of bytes."""

    def __init__(
        self,
        state: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        frozen_in: Mapping[str, str],
        has_peers: bool,
        alive: Callable[[], None],
    ) -> None:
        self._alive = alive
        self._tensors: dict[bytes, tuple[str, Tensor]] = {}
        # Plain tuples pickle faster than entries.
        self.entries: list[tuple[bytes, int, str]] = []
        sections = {_STATE + key: _as_tensor(section) for key, section in state.items()}
        for name, tensor in {**sections, **tensors}.items():
            owner = frozen_in.get(name, "")
            digest = digest_of(name, tensor, alive) if has_peers or owner else name.encode(errors="replace")
            self._tensors[digest] = name, tensor
            self.entries.append((digest, tensor.nbytes, owner))

    def write(self, folder: Path, files: Mapping[str, PlannedFile], rank: int) -> dict[str, str]:
        """Write this rank's files, and return their checksums. Its own file says where its tensors are."""
        index = {
            name: places
            for name, file in files.items()
            if (places := [place for place, digest in enumerate(file.digests) if digest in self._tensors])
        }
        checksums = {}
        for name, file in files.items():
            if file.writer == rank:
                is_own = name == file_of(rank)
                state = {"index": index} if is_own else {"digests": [each.hex() for each in file.digests]}
                tensors = dict(self._tensors[digest] for digest in file.digests)
                # A link of that name would let the write reach older checkpoints.
                (folder / name).unlink(missing_ok=True)
                checksums[name] = write_tensors(folder / name, tensors, state, self._alive)
        return checksums


def plan_files(
    entries_by_rank: Sequence[Sequence[tuple[bytes, int, str]]], earlier: Mapping[str, FrozenFile]
) -> dict[str, PlannedFile]:
    """Return the checkpoint's files by their names. Every rank comes to the same plan."""
    holders: dict[bytes, list[int]] = {}
    entries: dict[bytes, TensorEntry] = {}
    for rank, own in enumerate(entries_by_rank):
        for entry in own:
            if entry[0] not in entries:
                entries[entry[0]], holders[entry[0]] = TensorEntry(*entry), []
            holders[entry[0]].append(rank)
    files = {file_of(rank): PlannedFile(rank) for rank in range(len(entries_by_rank))}
    for name, file in earlier.items():
        if 2 * sum(entries[each].nbytes for each in file.digests if each in entries) >= file.stamp[0]:
            files[name] = PlannedFile(None, file.digests)
            for digest in file.digests:
                entries.pop(digest, None)
    frozen_bytes: Counter[str] = Counter()
    for entry in entries.values():
        frozen_bytes[entry.frozen_in] += entry.nbytes
    frozen: dict[tuple[int, str], list[bytes]] = {}
    loads = [0] * len(entries_by_rank)
    # What only one rank holds leaves no choice, so the rest is fitted around it, the largest first.
    for entry in sorted(entries.values(), key=lambda each: (len(holders[each.digest]) > 1, -each.nbytes)):
        writer = min(holders[entry.digest], key=loads.__getitem__)
        loads[writer] += entry.nbytes
        if entry.frozen_in and frozen_bytes[entry.frozen_in] >= _LEAST_FROZEN_BYTES:
            frozen.setdefault((writer, entry.frozen_in), []).append(entry.digest)
        else:
            files[file_of(writer)].digests.append(entry.digest)
    for (writer, _), digests in frozen.items():
        name = f"{_FROZEN}{xxhash.xxh3_64_hexdigest(b''.join(digests))}.safetensors"
        files[name] = PlannedFile(writer, digests)
    return files


def frozen_files_in(folder: Path, checksums: Mapping[str, str]) -> dict[str, FrozenFile]:
    """Describe the frozen files of a checkpoint that has just been written or verified."""
    found = {}
    for name in filter(lambda name: name.startswith(_FROZEN), checksums):
        with contextlib.suppress(OSError):
            digests = TensorFile(folder / name, lambda: None).state["digests"]
            found[name] = FrozenFile(
                list(map(bytes.fromhex, digests)), checksums[name], _stamp(folder / name)
            )
    return found


def link_frozen(files: Mapping[str, FrozenFile], source: Path, target: Path) -> dict[str, FrozenFile]:
    """Hard-link the files that are unchanged, and return those. The others' tensors are written again."""
    linked = {}
    for name, file in files.items():
        with contextlib.suppress(OSError):
            if _stamp(source / name) == file.stamp:
                os.link(source / name, target / name)
                linked[name] = file
    return linked


class SavedTensors:
    """Reads one rank's tensors, from whichever files hold them."""

    def __init__(self, open_file: Callable[[str], TensorFile], rank: int) -> None:
        self._files = {
            file.names[place]: file
            for name, places in open_file(file_of(rank)).state["index"].items()
            for file in [open_file(name)]
            for place in places
        }

    @property
    def state(self) -> Any:
        sections = {}
        for name in filter(lambda name: name.startswith(_STATE), self._files):
            text = bytearray(self.describe(name)[1][0])
            self.read_into(torch.frombuffer(text, dtype=torch.uint8), name)
            sections[name.removeprefix(_STATE)] = json.loads(text)
        return {"dict": sections}

    def describe(self, name: str) -> tuple[torch.dtype, list[int]]:
        return self._files[name].describe(name)

    def read_into(self, target: Tensor, name: str, first: int = 0) -> None:
        self._files[name].read_into(target, name, first)


def file_of(rank: int) -> str:
    return f"rank{rank}.safetensors"


def _as_tensor(section: Any) -> Tensor:
    text = json.dumps(section, separators=(",", ":"), check_circular=False)
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns

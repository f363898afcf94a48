"""Writes a model's weights as one safetensors file, from one rank or from the shards of an island."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from paceline.checkpoint.tensor_file import CODES, header_of
from paceline.checkpoint.torch_state import plain_name
from paceline.distributed.group import Group
from paceline.errors import PacelineError
from paceline.fsdp import fsdp_modules_in, reshard_modules
from paceline.settings import MiB
from paceline.tensors import bytes_of, is_sharded, local_tensor, view_identity_of

_PIECE_BYTES = 8 * MiB
_TAG = 4
_CODES = CODES | {torch.complex64: "C64", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"}


def save_weights(model: nn.Module, path: Path) -> None:
    """Write a file that `safetensors.torch.load_model` reads, atomically and with no device memory.

    A tied tensor is stored once, under its first name, and the metadata leads its other names there.
    """
    tensors, metadata = _named_once(model)
    storages: set[int] = set()
    for name, tensor in tensors.items():
        # safetensors refuses different views of one storage.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    with _replacing(path) as partial:
        save_file(tensors, partial, metadata)


def save_sharded_weights(model: nn.Module, path: Path, island: Group) -> None:
    """Write the same file from FSDP's shards, which pass through the island's first rank in small pieces.

    The island's ranks call it together, and all raise if it fails.
    """
    reshard_modules(fsdp_modules_in(model))
    tensors, metadata = _named_once(model)
    # The widest come first, so that each is aligned. Only the first rank is sure to see every tie.
    names = island.broadcast(sorted(tensors, key=lambda name: -tensors[name].element_size()))
    sizes = island.all_gather({name: local_tensor(tensors[name]).nbytes for name in names})
    pieces, problem = _pieces_of({name: tensors[name] for name in names}, sizes, island), None
    if island.rank == 0:
        try:
            with _replacing(path) as partial, open(partial, "wb") as file:
                file.write(header_of({name: tensors[name] for name in names}, metadata, _CODES))
                file.writelines(map(bytes_of, pieces))
        except PacelineError as error:
            island.worker.check()
            problem = str(error)
    for _ in pieces:  # The others send theirs, even after a failure.
        pass
    if problem := island.broadcast(problem):
        raise PacelineError(problem)


def _pieces_of(tensors: dict[str, Tensor], sizes: list[dict[str, int]], island: Group) -> Iterator[Tensor]:
    """Yield the tensors' bytes in order on the first rank. On the others, send their shards there."""
    staging = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device="cpu")
    for name, tensor in tensors.items():
        own = local_tensor(tensor).contiguous().view(-1).view(torch.uint8)
        for rank in range(island.size if is_sharded(tensor) else 1):
            for start in range(0, sizes[rank][name], _PIECE_BYTES) if island.rank in (0, rank) else ():
                piece = staging[: sizes[rank][name] - start]
                if rank == island.rank:
                    piece.copy_(own[start : start + _PIECE_BYTES])
                if rank:
                    move = island.host.send if island.rank else island.host.receive
                    island.host.wait([move(piece, rank - island.rank, _TAG)])
                island.worker.show_progress()
                yield piece


def _named_once(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors of the model's state, and the file's metadata."""
    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    first_names: dict[object, str] = {}
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            name, own = plain_name(key), local_tensor(tensor)
            first = first_names.setdefault(view_identity_of(own), name)
            if first != name and own.numel():
                metadata[name] = first
            else:
                tensors[name] = tensor
    return tensors, metadata


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, whose file then takes the place of `path`."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise PacelineError(
            f"Cannot write {path}: {error}. Free some space, or choose another run_dir."
        ) from error

"""Writing model.safetensors and best.safetensors."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from paceline.checkpoint.torch_state import plain_name
from paceline.errors import PacelineError
from paceline.tensors import view_identity_of


def save_weights(model: nn.Module, path: Path) -> None:
    """Write a file that `safetensors.torch.load_model` reads, atomically and with no device memory.

    A tied tensor is stored once, under its first name, and the metadata leads its other names there.
    """
    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    first_names: dict[object, str] = {}
    storages: set[int] = set()
    for key, tensor in model.state_dict().items():
        if not isinstance(tensor, Tensor):
            continue
        name = plain_name(key)
        first = first_names.setdefault(view_identity_of(tensor), name)
        if first != name and tensor.numel():
            metadata[name] = first
            continue
        # safetensors refuses different views of one storage.
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.to("cpu", copy=storage in storages).contiguous()
        storages.add(storage)
    partial = path.with_name(f"{path.name}.partial")
    try:
        save_file(tensors, partial, metadata)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise PacelineError(
            f"Cannot write {path}: {error}. Free some space, or choose another run_dir."
        ) from error

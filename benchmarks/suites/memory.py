"""The suite on peak memory above training on one device, beside the peers."""

import torch

from benchlib import models
from benchlib.launching import LOOPBACK_ONLY, MiB, can_run, gpu_if_any, launch
from benchlib.tables import print_table
from workers import peak_memory

ALONE, *VARIANTS = peak_memory.VARIANTS


def matching(names: list[str], words: tuple[str, ...]) -> list[str]:
    """Return the names that contain any of the words, or all of them if none does."""
    return [name for name in names if any(word in name for word in words)] or names


def above_one_device(
    device: str, under: list[str], model_names: list[str], variants: list[str], ranks: int = 2
) -> dict[str, dict[str, int]]:
    """Return the peak bytes above one device's, by model and variant, on the rank that took the most."""
    # Peers leave state behind in a process, so each gets its own.
    launches, shared = [], [ALONE]
    for name in variants:
        if name.startswith("Paceline"):
            shared.append(name)
        elif name.startswith("Accelerate") and device == "cuda" and 0 < torch.cuda.device_count() < ranks:
            print(f"{name} is left out: it needs a GPU for each rank.")
        elif not name.startswith("torchft"):
            launches.append(([name], under))
        elif device == "cpu" and can_run(LOOPBACK_ONLY, "torchft"):
            launches.append(([name], LOOPBACK_ONLY))
    peaks: dict[str, dict] = {model: {} for model in model_names}
    for names, wrapper in [*launches, (shared, under)]:
        by_rank = launch("peak_memory.py", device, ",".join(model_names), *names, ranks=ranks, under=wrapper)
        for model, found in peaks.items():
            found |= {name: max(rank[model][name] for rank in by_rank) for name in names}
    return {
        model: {name: peak - found[ALONE] for name, peak in found.items() if name != ALONE}
        for model, found in peaks.items()
    }


def cells(above: dict[str, int], model: str) -> dict[str, str]:
    """Format each variant's bytes, in MiB and as a multiple of the parameters' size."""
    size = models.size_bytes(models.build(model))
    return {name: f"{extra / MiB:.1f} MiB ({extra / size:.2f} P)" for name, extra in above.items()}


def memory(*words: str) -> None:
    """Print the peaks. Words choose among the variants, models and devices. Where none matches, all run."""
    model_names, variants = matching(list(models.SHAPES), words), matching(VARIANTS, words)
    columns = {}
    for label, (device, under) in ({"CPU": ("cpu", [])} | gpu_if_any()).items():
        if device in matching(["cpu", "cuda"], words):
            for model, above in above_one_device(device, under, model_names, variants).items():
                columns[f"{label}, {model}"] = cells(above, model)
    print_table("Peak allocated above one device, on 2 ranks", columns)

"""Worker: the time of one average of a small adapter, alone and beside 256 MiB of frozen weights."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

from launching import MiB
from measuring import hand_back, interleaved_ms, scratch_run

FROZEN_BYTES, WIDTH, RANK, REPEATS = 256 * MiB, 1024, 8, 201


def build(layers: int, has_base: bool) -> nn.Module:
    """Each layer has a low-rank pair that trains, as under LoRA."""
    model = nn.ModuleList()
    for _ in range(layers):
        model.append(layer := nn.ParameterDict({name: torch.zeros(RANK, WIDTH) for name in ("down", "up")}))
        if has_base:
            layer["base"] = nn.Parameter(torch.ones(FROZEN_BYTES // 4 // layers), requires_grad=False)
    return model


def sync_ms(layers: int) -> dict[str, float]:
    with contextlib.ExitStack() as runs:
        syncs = {}
        for name, has_base in (("Alone", False), ("Beside the frozen weights", True)):
            run = runs.enter_context(scratch_run(device="cpu"))
            run.attach(model := build(layers, has_base))
            model[0]["up"].data += 2 * run.rank
            run.sync()
            assert model[0]["up"].eq(1).all()
            syncs[name] = run.sync
        return interleaved_ms(syncs, REPEATS)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    hand_back(
        {
            f"{layers} layers, {layers * RANK * WIDTH * 8 / MiB:g} MiB": sync_ms(layers)
            for layers in (4, 16, 64)
        }
    )
    dist.destroy_process_group()

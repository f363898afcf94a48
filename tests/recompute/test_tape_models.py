"""Whatever is dropped, many kinds of model get the bits of plain training."""

import copy

import pytest
import torch

import paceline
from architectures import ARCHITECTURES
from taping import differences, dropping, everything_after, evicting

# One worker takes them all, so that the other need not import transformers and torchvision.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("architectures")]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loss_gradients_buffers_and_random_state_are_identical(name, dtype):
    torch.manual_seed(0)
    model, loss_fn = ARCHITECTURES[name]()
    plain = everything_after(model, loss_fn, dtype=dtype)
    assert plain["loss"].isfinite()
    twin = copy.deepcopy(model)
    with paceline.track_memory() as memory, torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss_fn(twin)
    tight_bytes = int(0.6 * memory.peak_bytes)
    everything = dropping(1.0)
    replayed = everything.policy.replayed
    for tape in (everything, dropping(0.6, checks=True), evicting(tight_bytes)):
        assert differences(plain, everything_after(model, loss_fn, tape, dtype)) == []
    assert replayed

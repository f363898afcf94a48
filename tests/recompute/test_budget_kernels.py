"""memory.budget with a GPU's fused attention and cuDNN, each beside the same work with no budget.

The simulator has no cuDNN, and computes no values for fused attention. There these tests check what is
replayed and the peak, on the kernels that it has.
"""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend, sdpa_kernel

from budgeted import VARIED, Attending, Convolving, noise, passes, with_everything_dropped
from paceline.settings import MiB
from taping import differences

DEVICE = torch.device("cuda", 0)
BACKENDS = {
    "flash": (SDPBackend.FLASH_ATTENTION, backends.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, backends.can_use_efficient_attention),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, backends.can_use_cudnn_attention),
}
# Attention's backward adds with atomics, so its rounding varies. The replays are compared by checksum.
TOLERANCE = 0.01


def is_simulated(cuda):
    return cuda.simulated or "GPUSIM_DIR" in os.environ


def attend(heads, dropout_p):
    """At the usual scale each token would attend only to itself, and a deep stack would overflow."""
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout_p, scale=0.02)


def can_use(backend, heads, dropout_p):
    heads = heads[:2].to(DEVICE).requires_grad_()
    return BACKENDS[backend][1](backends.SDPAParams(heads, heads, heads, None, dropout_p, False, False))


def attention(backend, dropout_p):
    """None if the GPU lacks the backend. The heads take 24 MiB, and their length makes kernels pad."""
    heads = noise(512, 8, 48, 64).bfloat16()
    build = partial(Attending, partial(attend, dropout_p=dropout_p), width=64)
    with sdpa_kernel(BACKENDS[backend][0]):
        if not can_use(backend, heads, dropout_p):
            return None
        model, few = build(depth=3).to(DEVICE), heads[:4].to(DEVICE)
        taped = with_everything_dropped(model, lambda model: model(few), device=DEVICE)
        plain = passes(None, partial(build, depth=32), heads)
        budgeted = passes(0.75 * plain.record["peak_allocated_bytes"], partial(build, depth=32), heads)
    return taped, plain, budgeted


def assert_same_but_for_rounding(plain, budgeted):
    gradient = "gradient of gain"
    assert set(differences(plain, budgeted)) <= {gradient}
    assert (budgeted[gradient] - plain[gradient]).norm() < TOLERANCE * plain[gradient].norm()


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_fused_attention_is_recomputed(cuda, backend, dropout_p):
    if backend == "cudnn" and is_simulated(cuda):
        pytest.skip("the simulator has no cuDNN")
    (found,) = cuda(attention, 1, backend, dropout_p, values=False, timeout_s=120)
    if found is None:
        pytest.skip(f"this GPU has no {backend} attention for bf16 with dropout_p={dropout_p}")
    ((different, replayed, varied), plain, budgeted), op = found, f"_scaled_dot_product_{backend}_attention"
    assert replayed.count(op) == 3 and varied == []
    assert all(op in step for step in budgeted.replayed) and VARIED not in budgeted.log
    assert budgeted.record["peak_allocated_bytes"] <= budgeted.record["budget_bytes"]
    if not is_simulated(cuda):
        assert set(different) <= {"gradient of gain"}
        for states in zip(plain.states, budgeted.states, strict=True):
            assert_same_but_for_rounding(*states)


def convolutions_on_a_tape():
    """cuDNN's BatchNorm takes no bf16, and has a kernel of its own for fp16 with the channels last."""
    torch.backends.cudnn.deterministic = True
    found = []
    for dtype, layout in ((None, torch.contiguous_format), (torch.float16, torch.channels_last)):
        model = Convolving(channels=32, depth=3).to(DEVICE, memory_format=layout)
        images = noise(8, 32, 16, 16).to(DEVICE, memory_format=layout)
        found.append(with_everything_dropped(model, lambda model, x=images: model(x), dtype, DEVICE))
    return found


def batch_norm_of(cuda):
    return "native_batch_norm" if is_simulated(cuda) else "cudnn_batch_norm"


def test_convolutions_and_batch_norm_are_replayed_to_the_same_bits(cuda):
    for different, replayed, varied in cuda(convolutions_on_a_tape)[0]:
        assert different == varied == []
        assert replayed.count("convolution") == replayed.count(batch_norm_of(cuda)) == 3


def convolutions(benchmark):
    """Each layer's output takes 16 MiB, so the budget cannot hold those of the 32 convolutions."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = benchmark, True
    images = noise(16, 32, 128, 128).to(torch.float16, memory_format=torch.channels_last)

    def build():
        return Convolving(channels=32, depth=32).to(memory_format=torch.channels_last)

    # The budget goes first, so that cuDNN chooses under it. Timed choices vary, so the plain run has to
    # find them in this thread's cache. Without timing it chooses backward's algorithms for itself.
    budgeted = passes(500 * MiB, build, images, precision="fp16")
    with torch.autograd.set_multithreading_enabled(not benchmark):
        return passes(None, build, images, precision="fp16"), budgeted


@pytest.mark.parametrize("benchmark", [False, True], ids=["heuristics", "benchmark"])
@pytest.mark.slow
def test_a_run_recomputes_convolutions_and_batch_norm(cuda, benchmark):
    ((plain, budgeted),) = cuda(convolutions, 1, benchmark, values=False, timeout_s=120)
    assert all({"convolution", batch_norm_of(cuda)} <= set(step) for step in budgeted.replayed)
    assert VARIED not in budgeted.log
    # cuDNN's search takes workspaces that no budget limits.
    assert benchmark or budgeted.record["peak_allocated_bytes"] <= 500 * MiB
    if not is_simulated(cuda):
        assert list(map(differences, plain.states, budgeted.states)) == [[]] * 4
        assert all(each.isfinite().all() and each.any() for each in plain.states[-1].values())

"""memory.budget on a GPU: its generators, its allocator, and what nvidia-smi shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from budgeted import WIDTH, beside_plain, train, with_own_loop, with_run_step
from paceline.memory.allocator import read_options
from paceline.recompute import gauge
from paceline.settings import GiB
from taping import differences, dropping, everything_after


def with_dropout(dtype):
    """On a real GPU this runs cuDNN's convolution and BatchNorm, and fused attention."""
    device = torch.device("cuda", 0)
    torch.backends.cudnn.deterministic = True
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(0.4)).to(
        device
    )
    images, own = torch.randn(4, 3, 10, 10, device=device), torch.Generator(device)

    def loss_fn(model):
        hidden = model(images) * torch.rand(8, device=device, generator=own.manual_seed(5))
        with torch.cuda.stream(side):
            side.wait_stream(torch.cuda.default_stream())
            beside = (hidden * 2).cos()
        torch.cuda.current_stream().wait_stream(side)
        hidden = F.scaled_dot_product_attention(hidden, hidden, beside, dropout_p=0.2)
        return (hidden + torch.randn_like(hidden) * torch.tensor(0.5)).float().sin().mean()

    side, tape = torch.cuda.Stream(), dropping(1.0, checks=True, device=device)
    replayed = tape.policy.replayed
    plain, state = everything_after(model, loss_fn, None, dtype, device), own.get_state()
    taped = everything_after(model, loss_fn, tape, dtype, device)
    return differences(plain, taped), torch.equal(state, own.get_state()), replayed


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["fp32", "bf16"])
def test_random_ops_are_replayed_from_the_gpus_generators(cuda, dtype):
    ((different, has_same_state, replayed),) = cuda(with_dropout, 1, dtype)
    assert different == [] and has_same_state
    assert {"convolution", "native_dropout", "rand", "randn_like"} <= set(replayed)
    assert "cos" not in replayed


@pytest.mark.parametrize(
    "options", [{"sync": {"name": "gradient"}}, {"loop": with_own_loop, "precision": "fp16"}]
)
@pytest.mark.slow
def test_two_ranks_keep_the_budget_and_the_bits(cuda, options):
    for plain, budgeted in cuda(beside_plain, 2, 0.85, sizes=[4096] * 4, timeout_s=180, **options):
        assert differences(plain.state, budgeted.state) == []
        assert budgeted.peak_bytes <= budgeted.record["budget_bytes"] < plain.peak_bytes
        assert budgeted.record["recomputation"][0]["chosen"][2] > 0


def large(budget, **memory):
    """Plain training takes about 7.5 GiB."""

    def loop(run, model, optimizer, _):
        # No kernel reads these batches, and drawing and copying them would take most of the time.
        source = (torch.empty(2**19, WIDTH, device=run.device) for _ in range(5))
        return with_run_step(run, model, optimizer, source)

    result = train(budget, loop, memory=memory, sync=paceline.NoSync())
    return (
        result.record,
        result.warnings,
        read_options().expandable_segments,
        torch.cuda.get_per_process_memory_fraction(),
    )


def test_a_model_that_does_not_fit_trains_and_the_saving_shows_in_nvml(sim):
    small = {"env": {"GPUSIM_MIB": "4096"}, "values": False}
    assert "OutOfMemory" in sim.outcomes(large, 1, None, **small)[0].traceback
    ((record, warnings, is_expandable, fraction),) = sim(large, 1, "3GiB", **small)
    assert record["peak_allocated_bytes"] <= 3 * GiB and warnings == []
    assert record["process_bytes"] - record["items"]["context"] == pytest.approx(3 * GiB, rel=0.1)
    assert (is_expandable, fraction) == (False, 1.0)


@pytest.mark.parametrize(
    ("memory", "env"),
    [
        ({"limit": "3.8GiB", "cache_fraction": 0.95}, {}),
        ({"preallocate": "3.5GiB"}, {}),
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}),
    ],
)
@pytest.mark.slow
def test_it_works_beside_other_memory_settings(sim, memory, env):
    ((record, *_),) = sim(large, 1, "3GiB", env=env, values=False, **memory)
    assert record["peak_allocated_bytes"] <= 3 * GiB
    assert record["process_bytes"] <= 4 * GiB


def past_the_cap():
    def loop(run, model, optimizer, source):
        def loss_fn(batch):
            if run.steps == 3:
                torch.empty(2**29, dtype=torch.uint8, device=run.device)
            return F.dropout(model(batch)).square().mean()

        return [run.step(loss_fn, batch) for batch in run.batches(source)]

    options = {"loop": loop, "sizes": [8192] * 4}
    plain, budgeted = train(**options), train("90MiB", **options)
    return differences(plain.state, budgeted.state), budgeted.warnings, torch.cuda.memory_stats()["num_ooms"]


@pytest.mark.slow
def test_the_cap_on_reserved_memory_gives_way(cuda):
    ((different, warnings, refusals),) = cuda(past_the_cap, timeout_s=120)
    assert different == [] and "over_budget" in warnings
    assert refusals >= gauge._MAX_LEVEL


def test_an_op_that_is_tried_again_starts_from_the_same_state():
    generator, statistic, draws = torch.Generator(), torch.zeros(2), []

    def op():
        draws.append(torch.rand(1, generator=generator).item())
        statistic.add_(1)

    call = gauge.restoring_generator(gauge.restoring_tensors(op, [statistic]), generator)
    call(), call()
    assert draws[0] == draws[1] and statistic.tolist() == [1, 1]

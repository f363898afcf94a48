"""memory.budget with stand-ins for kernels that leave outputs uninitialised, or change their algorithm."""

import contextlib
import ctypes
import itertools
import json
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stand_in_kernels as kernels
from budgeted import VARIED, Attending, Convolving, noise, passes, with_everything_dropped
from paceline import PacelineError
from paceline._torch import is_in_backward
from paceline.recompute.executor import PlanExecutor
from paceline.recompute.gauge import Gauge, ReservedCap
from paceline.recompute.replay import DistrustedOps
from paceline.settings import MiB
from taping import CPU, differences, dropping, everything_after

BACKENDS = ["flash", "efficient", "cudnn"]


def attention_on_a_tape(backend, dropout_p, generator=None):
    _library = kernels.register_attention(generator and torch.Generator())
    model = Attending(partial(kernels.attention, backend, dropout_p=dropout_p), width=6, depth=3)
    return with_everything_dropped(model, lambda model: model(noise(2, 2, 5, 6)))


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_is_replayed_whatever_it_leaves_uninitialised(cpu, backend, dropout_p):
    ((different, replayed, varied),) = cpu(attention_on_a_tape, 1, backend, dropout_p)
    assert different == varied == []
    assert replayed.count(f"_scaled_dot_product_{backend}_attention") == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_that_draws_another_mask_is_an_error(cpu, backend):
    (outcome,) = cpu.outcomes(attention_on_a_tape, 1, backend, 0.3, generator="its own")
    assert "PacelineError" in outcome.traceback and "same state of its generator" in outcome.traceback


def attention_in_a_run(backend, dropout_p):
    _library = kernels.register_attention()
    build = partial(Attending, partial(kernels.attention, backend, dropout_p=dropout_p), width=62, depth=24)
    plain = passes(None, build, batch := 0.2 * noise(64, 2, 8, 62))
    return plain, passes(0.7 * plain.record["peak_allocated_bytes"], build, batch)


@pytest.mark.parametrize(("backend", "dropout_p"), [("flash", 0.0), ("efficient", 0.1)])
@pytest.mark.slow
def test_a_run_with_fused_attention_keeps_its_bits(cpu, backend, dropout_p):
    ((plain, budgeted),) = cpu(attention_in_a_run, 1, backend, dropout_p)
    assert list(map(differences, plain.states, budgeted.states)) == [[]] * 4
    assert plain.states[-1]["gradient of gain"].isfinite().all()
    assert all(f"_scaled_dot_product_{backend}_attention" in step for step in budgeted.replayed)
    assert VARIED not in budgeted.log


def batch_norm_on_a_tape():
    def loss_fn(norm):
        state = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
        output, *_, reserve = torch.ops.aten.cudnn_batch_norm(noise(8, 4, 9, 9) * 2, *state, True, 0.1, 1e-5)
        # Whatever is made from uninitialised bytes varies with them.
        unused = reserve.float() * norm.weight[0].detach().requires_grad_()
        return output.sin().sum() + unused.sum().clamp(0, 0)

    _library = kernels.register_batch_norm()
    return with_everything_dropped(nn.BatchNorm2d(4), loss_fn)


def test_batch_norm_is_replayed_with_its_large_reserve_space(cpu):
    ((different, replayed, varied),) = cpu(batch_norm_on_a_tape)
    assert different == varied == [] and {"cudnn_batch_norm", "_to_copy"} <= set(replayed)


def test_empty_tensors_and_custom_ops_may_be_partly_written():
    @torch.library.custom_op("paceline_tests::padded", mutates_args=())
    def padded(tensor: torch.Tensor) -> torch.Tensor:
        return kernels.padded(tensor, 16)

    def loss_fn(model):
        hidden = padded(model(noise(4, 8)))[:, :8].sin()
        buffer = torch.empty_like(hidden).resize_(4, 4096)
        buffer[:, :8] = hidden.cos()
        return (buffer[:, :8] * 2).sin().sum()

    padded.register_autograd(lambda context, gradient: gradient[:, :8])
    different, replayed, varied = with_everything_dropped(nn.Linear(8, 8), loss_fn)
    assert different == varied == [] and "sin" in replayed


def write_raw(tensor, content):
    ctypes.memmove(tensor.data_ptr(), content.numpy().tobytes(), content.nbytes)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_a_raw_write_is_not_taken_for_another_algorithm(changed):
    images = noise(2, 3, 6, 6)

    def loss_fn(model):
        loss = model(images).sin().sum()
        write_raw(images if changed == "input" else model.weight, torch.tensor([1e-3]))
        return loss

    with pytest.raises(PacelineError, match="Something writes to tensors"):
        everything_after(nn.Conv2d(3, 3, 3), loss_fn, dropping(1.0, checks=True))


def test_a_raw_write_that_leaves_the_result_alone_is_not_taken_for_uninitialised_bytes():
    def loss_fn(model):
        mask = torch.tensor([[[1.0, -9.0]]])
        loss = F.max_pool2d(model.weight * 0 + mask, (1, 2)).sin().sum()
        write_raw(mask, torch.tensor([-9.0, 1.0]))
        return loss

    with pytest.raises(PacelineError, match="Something writes to tensors"):
        everything_after(nn.Linear(2, 1, bias=False), loss_fn, dropping(1.0, checks=True))


def test_a_raw_write_that_is_undone_before_backward_is_an_error_too():
    def loss_fn(model):
        scratch, loss = noise(4, 8), 0
        for content in (noise(4, 8), noise(4, 8) + 1):
            write_raw(scratch, content)
            loss = loss + (model.bias + scratch).sin().sum()
        write_raw(scratch, noise(4, 8))
        return loss

    with pytest.raises(PacelineError, match="Something writes to tensors"):
        everything_after(nn.Linear(8, 8), loss_fn, dropping(1.0, checks=True))


class Mixed(Convolving):
    """Its first convolutions have kernels of 5 by 5, and the others of 3 by 3."""

    def __init__(self):
        super().__init__(channels=4, depth=12)
        for index in (0, 3):
            self[index] = nn.Conv2d(4, 4, 5, padding=2, bias=False)


def with_varying_convolutions(sides, restarts=False):
    """Those with kernels of these sides round differently in backward, and so in a replay."""

    def round_differently(output, weight):
        if is_in_backward() and weight.shape[-1] in sides:
            output.mul_(1 + 2**-20)

    _library, batch = kernels.register_convolution(round_differently), noise(32, 4, 24, 24)
    plain = passes(None, Mixed, batch, steps=6)
    budget_bytes = 0.48 * plain.record["peak_allocated_bytes"]
    budgeted = passes(budget_bytes, Mixed, batch, steps=6, run_dir="run")
    if restarts:
        Path("again").mkdir()
        Path("again/budget.json").write_text(Path("run/budget.json").read_text())
        budgeted = passes(budget_bytes, Mixed, batch, steps=6, run_dir="again")
    return plain, budgeted


@pytest.mark.parametrize("sides", [[5], [3, 5]], ids=["some", "all"])
@pytest.mark.slow
def test_a_convolution_that_varies_is_warned_of_once_and_then_kept(cpu, tmp_path, sides):
    ((plain, budgeted),) = cpu(with_varying_convolutions, 1, sides)
    assert budgeted.log.count(VARIED) == 1 and "aten.convolution" in budgeted.log
    torch.testing.assert_close(budgeted.states[0], plain.states[0], rtol=1e-2, atol=1e-2)
    assert list(map(differences, plain.states[2:], budgeted.states[2:])) == [[]] * 4
    assert "native_batch_norm" in budgeted.replayed[-1]
    assert ("convolution" in budgeted.replayed[-1]) == (sides == [5])
    (plan,) = json.loads((tmp_path / "run/budget.json").read_text())["plans"]
    assert [plan["ops"][op][0] for op in plan["distrusted"]] == ["convolution"] * (2 if sides == [5] else 12)


@pytest.mark.slow
def test_a_restart_does_not_replay_it_either(cpu):
    ((plain, budgeted),) = cpu(with_varying_convolutions, 1, [5], restarts=True)
    assert list(map(differences, plain.states, budgeted.states)) == [[]] * 6
    assert VARIED not in budgeted.log


def with_growing_batches():
    def vary(output, weight):
        output.mul_(1 + next(calls) * 2**-20)

    calls, distrusted_ops, replays = itertools.count(), DistrustedOps(), []
    _library = kernels.register_convolution(vary)
    for examples in (2, 2, 3, 4):
        executor = PlanExecutor(Gauge(CPU), 0, distrusted_ops=distrusted_ops)
        before, images = next(calls), noise(examples, 3, 8, 8)
        everything_after(nn.Conv2d(3, 3, 3), lambda model, x=images: model(x).sin().sum(), executor.tape)
        replays.append((next(calls) - before - 2, distrusted_ops.end_pass()))
    return replays


def test_an_op_that_varies_in_two_passes_is_distrusted_at_every_shape(cpu):
    assert cpu(with_growing_batches) == [[(1, True), (0, False), (1, True), (0, False)]]


def like_cudnn(benchmark):
    """Returns the run, the threads that ran a convolution, and the workspaces that were refused."""
    threads, refused = [], []

    def take_workspace(output, weight):
        is_search = benchmark and threading.get_ident() not in threads
        threads.append(threading.get_ident())
        try:
            torch.empty((2048 if is_search else 64) * MiB, dtype=torch.uint8, device=output.device)
        except torch.OutOfMemoryError:
            refused.append(is_search)

    torch.backends.cudnn.benchmark = benchmark
    _library = kernels.register_convolution(take_workspace, "CUDA")
    found = passes(320 * MiB, partial(Convolving, 32, 16), torch.zeros(8, 32, 128, 128))
    return found, len(set(threads)), refused, torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("benchmark", [False, True], ids=["heuristics", "benchmark"])
@pytest.mark.slow
def test_cudnn_sees_one_thread_and_no_cap_and_its_search_is_not_planned_for(sim, benchmark):
    ((found, threads, refused, is_multithreaded_after),) = sim(like_cudnn, 1, benchmark, values=False)
    assert (threads, refused, is_multithreaded_after) == (1, [], True)
    assert "convolution" in found.replayed[-1]
    assert found.record["recomputation"][0]["chosen"][0] <= 320 * MiB


def uncapped():
    torch.cuda.init()
    caps, device = [], torch.device("cuda", 0)
    cap = ReservedCap(100 * MiB, device, caps.append)
    cap.enable()
    reserved = []
    for size in (40, 400):
        workspace = partial(torch.empty, size * MiB, dtype=torch.uint8, device=device)
        cap.run_uncapped(lambda make=workspace: make().numel(), True, None)
        reserved.append(torch.cuda.memory_reserved() // MiB)
    return [cap and cap // MiB for cap in caps], reserved


def test_cache_that_a_convolution_leaves_above_the_cap_is_given_back(sim):
    assert sim(uncapped, values=False) == [([108, None, 108, None, 108], [40, 0])]


def with_cache_in_the_way():
    device = torch.device("cuda", 0)
    make = partial(torch.empty, dtype=torch.uint8, device=device)
    make(80 * MiB)
    total_bytes = torch.cuda.mem_get_info()[1]
    cap = ReservedCap(
        100 * MiB,
        device,
        lambda cap: torch.cuda.set_per_process_memory_fraction((cap or total_bytes) / total_bytes),
    )
    cap.enable()
    cap.prepare(90 * MiB)
    cap.run_uncapped(lambda: make(90 * MiB), True, None)
    return torch.cuda.max_memory_reserved() // MiB


def test_room_for_a_convolutions_output_is_found_under_the_cap(sim):
    assert sim(with_cache_in_the_way, values=False) == [90]


@pytest.mark.parametrize(
    ("message", "calls"),
    [("GET was unable to find an engine to execute this computation", 3), ("shapes do not match", 1)],
)
def test_the_guard_makes_room_when_cudnn_finds_no_engine(message, calls):
    def convolve():
        tried.append(True)
        if len(tried) < 3:
            raise RuntimeError(message)

    tried = []
    with contextlib.nullcontext() if calls == 3 else pytest.raises(RuntimeError, match=message):
        ReservedCap(100 * MiB, CPU, lambda cap: None).run(
            convolve, True, free=lambda wanted_bytes: wanted_bytes
        )
    assert len(tried) == calls

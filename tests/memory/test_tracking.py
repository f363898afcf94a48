"""`track_memory` gives a block's own bytes, and leaves torch's counters and the GPUs as it found them."""

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import paceline
from paceline._torch import has_cuda_context
from paceline.memory.tensor_meter import TensorMeter

MiB = 2**20


def mib(count, device):
    return torch.empty(count * MiB, dtype=torch.uint8, device=device)


def figures(memory):
    return str(memory.device), memory.used_bytes / MiB, memory.peak_bytes / MiB


def nested_blocks(device):
    mib(64, device)
    older = mib(2, device)
    with paceline.track_memory() as outer:
        mib(16, device)
        kept = [mib(2, device), older.view(2, -1)]
        with paceline.track_memory() as inner:
            kept.append(mib(4, device))
            mib(8, device)
        inside = figures(outer)
        kept.append(mib(2, device))
    del kept
    mib(32, device)
    return inside, figures(inner), figures(outer)


def test_blocks_nest_and_freeze_on_cpu():
    assert nested_blocks("cpu") == (("cpu", 6, 16), ("cpu", 4, 12), ("cpu", 8, 16))
    assert _get_current_dispatch_mode_stack() == []


def nested_blocks_and_torchs_peak():
    return nested_blocks("cuda"), torch.cuda.max_memory_allocated() / MiB


def test_a_block_has_its_own_peak_below_an_earlier_one_which_torch_keeps(cuda):
    blocks = (("cuda:0", 6, 16), ("cuda:0", 4, 12), ("cuda:0", 8, 16))
    assert cuda(nested_blocks_and_torchs_peak) == [(blocks, 64)]


class ScratchInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        mib(8, gradient.device)
        return gradient


def backward_peak(device):
    mib(64, device)
    loss = ScratchInBackward.apply(torch.ones((), device=device, requires_grad=True))
    with paceline.track_memory() as memory:
        loss.backward()
    return memory.peak_bytes


def test_backward_counts_on_cpu():
    assert 8 * MiB <= backward_peak("cpu") < 9 * MiB


def test_backward_threads_count(cuda):
    assert 8 * MiB <= cuda(backward_peak, device="cuda")[0] < 9 * MiB


def peaks_that_no_op_shows():
    torch.cuda.init()
    with paceline.track_memory() as rising:
        torch.UntypedStorage(32 * MiB, device="cuda")
    with paceline.track_memory() as reset:
        mib(16, "cuda")
        torch.cuda.reset_peak_memory_stats()
        mib(2, "cuda")
    return figures(rising), figures(reset)


def test_torchs_peak_counts_where_it_rose_and_a_reset_loses_nothing(cuda):
    assert cuda(peaks_that_no_op_shows) == [(("cuda:0", 0, 32), ("cuda:0", 0, 16))]


def choices_of_device():
    seen = {}
    with paceline.track_memory() as unstarted, paceline.track_memory("cuda") as named:
        mib(2, "cpu")
    seen["before CUDA"] = figures(unstarted), figures(named), torch.cuda.is_initialized()
    with paceline.track_memory() as binding, paceline.track_memory(0) as other:
        torch.cuda.set_device(1)
        older = mib(4, "cuda")
    seen["binding inside"] = figures(binding), figures(other)
    with paceline.track_memory() as on_host:
        mib(2, "cpu")
    with paceline.track_memory() as freeing, paceline.track_memory("cpu") as host_only:
        del older
    seen["later"] = figures(on_host), figures(freeing), figures(host_only)
    return seen, has_cuda_context(torch.device("cuda", 0))


def test_reports_the_device_that_the_block_used_and_makes_no_context(sim):
    [(seen, stray_context)] = sim(choices_of_device, values=False)
    assert seen == {
        "before CUDA": (("cpu", 0, 2), ("cuda:0", 0, 0), False),
        "binding inside": (("cuda:1", 4, 4), ("cuda:0", 0, 0)),
        "later": (("cpu", 0, 2), ("cuda:1", -4, 0), ("cpu", 0, 0)),
    }
    assert not stray_context


def around_and_inside_a_run():
    steps = []
    with paceline.track_memory() as whole, paceline.Run(paceline.Config(run_dir="run")) as run:
        model = torch.nn.Linear(4, 4).to(run.device)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in run.batches(iter([torch.ones(2, 4)] * 5)):
            with paceline.track_memory() as step:
                run.step(lambda batch: (mib(8, run.device), model(batch).sum())[1], batch)
            steps.append(step.peak_bytes / MiB)
    return steps, whole.peak_bytes / MiB, whole.device == run.device


@pytest.mark.process
@pytest.mark.parametrize("platform", ["cpu", "sim"])
def test_works_around_and_inside_a_run(request, platform):
    [(steps, whole, same_device)] = request.getfixturevalue(platform)(around_and_inside_a_run)
    # The first step also makes cuBLAS's workspaces.
    assert steps[1:] == pytest.approx([8] * 4, abs=0.1)
    assert whole >= max(steps) and same_device


def test_an_exception_passes_and_the_figures_freeze():
    with pytest.raises(KeyError), paceline.track_memory() as memory:
        kept = mib(2, "cpu")
        raise KeyError
    del kept
    assert figures(memory) == ("cpu", 2, 2)
    assert _get_current_dispatch_mode_stack() == []


def test_repr_and_reuse():
    memory = paceline.track_memory()
    assert "not started" in repr(memory)
    with pytest.raises(paceline.PacelineError, match=r"with paceline\.track_memory"):
        _ = memory.used_bytes
    with memory:
        mib(4, "cpu")
        assert repr(memory) == "<track_memory on cpu: used 0 B, peak 4.0 MiB so far>"
        with pytest.raises(paceline.PacelineError, match="To nest"):
            memory.__enter__()
    with memory:
        _kept = mib(2, "cpu")
    assert repr(memory) == "<track_memory on cpu: used 2.0 MiB, peak 2.0 MiB>"


@pytest.mark.parametrize("device", ["meta", "gpu0", "cuda:99", 99, 1.5])
def test_a_device_that_cannot_be_measured_is_named(device):
    with pytest.raises(paceline.ConfigError, match=f"device={device!r}"):
        paceline.track_memory(device)


def test_a_failure_in_counting_is_a_warning(monkeypatch):
    monkeypatch.setattr(TensorMeter, "_follow", lambda self, storage: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"), paceline.track_memory():
        assert torch.ones(3).sum() == 3

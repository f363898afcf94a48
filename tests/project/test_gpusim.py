"""The simulated GPU. Tests that take `cuda` also hold on real GPUs, which keeps the simulator honest."""

import copy
import os
import subprocess
import sys
import threading
from pathlib import Path

import pynvml
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import gpusim

MIB = 1 << 20


def device_bytes(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def join_group():
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    return rank


def counted(action):
    before = gpusim.counters()
    action()
    return gpusim.counters() - before


# Devices and memory


def count_devices():
    return torch.cuda.device_count(), torch.zeros(1, device=f"cuda:{torch.cuda.device_count() - 1}").item()


@pytest.mark.parametrize(
    ("env", "expected"), [({}, 2), ({"GPUSIM_DEVICES": 5}, 5), ({"CUDA_VISIBLE_DEVICES": "1"}, 1)]
)
def test_each_launch_chooses_its_devices(sim, env, expected):
    assert sim(count_devices, env=env) == [(expected, 0)]


def test_devices_can_be_hidden(sim):
    assert sim(torch.cuda.is_available, env={"CUDA_VISIBLE_DEVICES": ""}) == [False]


def fill_the_device():
    held = device_bytes(600)
    assert torch.cuda.mem_get_info() == (300 * MIB, 1000 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        device_bytes(400)
    del held
    assert counted(lambda: device_bytes(500)).mallocs == 0
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] // MIB


@pytest.mark.parametrize("expandable", [False, True])
def test_the_allocator_caches_and_runs_out(sim, expandable):
    env = {
        "GPUSIM_MIB": 1000,
        "GPUSIM_CTX_MIB": 100,
        "PYTORCH_ALLOC_CONF": f"expandable_segments:{expandable}",
    }
    assert sim(fill_the_device, env=env) == [900]


def query_through_a_stall():
    gpusim.stall(True)
    event = torch.cuda.current_stream().record_event()
    during = event.query()
    gpusim.stall(False)
    return during, event.query()


def test_a_stall_holds_events(sim):
    assert sim(query_through_a_stall) == [(False, True)]


# NVML


def nvml_handle(prefix="GPU"):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{torch.cuda.get_device_properties().uuid}")


def list_processes(handle):
    return {entry.pid: entry.usedGpuMemory for entry in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}


def share_one_gpu():
    dist.init_process_group("gloo")
    device_bytes(100 * (dist.get_rank() + 1))
    dist.barrier()
    seen = list_processes(nvml_handle())
    other_gpu = list_processes(pynvml.nvmlDeviceGetHandleByIndex(0))
    dist.barrier()
    return os.getpid(), seen, other_gpu


def test_nvml_sees_every_process_on_the_right_gpu(sim):
    (first, seen, other_gpu), (second, *_) = sim(share_one_gpu, 2, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert seen == {first: 400 * MIB, second: 500 * MIB}
    assert other_gpu == {}


def own_listing(prefix="GPU"):
    device_bytes(100)
    return {pid - os.getpid(): used for pid, used in list_processes(nvml_handle(prefix)).items()}


def test_nvml_imitates_containers_and_wsl(sim):
    assert sim(own_listing, env={"GPUSIM_PID_OFFSET": 7, "GPUSIM_NO_PROC_MEM": 1}) == [{7: None}]


@pytest.mark.parametrize(("state", "error"), [("absent", "LibraryNotFound"), ("failing", "DriverNotLoaded")])
def test_nvml_can_be_unusable_while_cuda_works(sim, state, error):
    [outcome] = sim.outcomes(own_listing, env={"GPUSIM_NVML": state})
    assert outcome.error.startswith(f"NVMLError_{error}")


def look_up_an_instance():
    with pytest.raises(pynvml.NVMLError_NotFound):
        nvml_handle("GPU")
    with pytest.raises(pynvml.NVMLError_NoPermission):
        pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
    return own_listing("MIG")


def test_a_mig_instance_answers_only_to_its_own_uuid(sim):
    assert sim(look_up_an_instance, env={"GPUSIM_MIG": 1}) == [{0: 400 * MIB}]


# NCCL


def fit(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def fit_with_ddp(model, inputs):
    rank = join_group()
    weights = fit(nn.parallel.DistributedDataParallel(model.cuda()), inputs.chunk(2)[rank].cuda())
    dist.destroy_process_group()
    return weights


def test_ddp_over_nccl_equals_one_full_batch(cuda):
    model, inputs = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(12, 8)
    results = cuda(fit_with_ddp, 2, model, inputs)
    expected = fit(model, inputs)
    torch.testing.assert_close(results, [expected, expected])


def use_each_collective(size):
    rank = join_group()
    mine = torch.arange(size, device="cuda") % 16 + rank
    results = {}
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int64):
        results[dtype] = mine.to(dtype, copy=True)
        dist.all_reduce(results[dtype])
    for name, op in {"max": dist.ReduceOp.MAX, "avg": dist.ReduceOp.AVG}.items():
        results[name] = mine.float()
        dist.all_reduce(results[name], op)
    results["broadcast"] = mine.clone()
    dist.broadcast(results["broadcast"], src=2)
    results["gathered"] = [None] * 3
    dist.all_gather_object(results["gathered"], rank)
    results["scattered"] = torch.empty_like(mine[: size // 3])
    dist.reduce_scatter(results["scattered"], list(mine.chunk(3)))
    results["ring"] = torch.empty_like(mine)
    ring = [
        dist.P2POp(dist.isend, mine, (rank + 1) % 3),
        dist.P2POp(dist.irecv, results["ring"], (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    pair = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(mine, group=pair)
    dist.destroy_process_group()
    return results | {"pair": mine}


def test_nccls_collectives_move_real_data(cuda):
    base = torch.arange(150_003) % 16  # More than one of the simulator's chunks.
    total = 3 * base + 3
    for rank, results in enumerate(cuda(use_each_collective, 3, len(base))):
        expected = {
            dtype: total.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.int64)
        }
        expected |= {
            "max": base + 2.0,
            "avg": base + 1.0,
            "broadcast": base + 2,
            "gathered": [0, 1, 2],
            "scattered": total.chunk(3)[rank],
            "ring": base + (rank - 1) % 3,
            "pair": base + 1 if rank == 1 else 2 * base + 2,
        }
        torch.testing.assert_close(results, expected)


def reduce_unequal_sizes():
    rank = join_group()
    dist.all_reduce(torch.ones(4 + rank, device="cuda"))


def test_mismatched_collectives_raise_on_every_rank(sim):
    first, second = sim.outcomes(reduce_unequal_sizes, 2)
    assert "mismatched collectives" in first.error
    assert "mismatched collectives" in second.error


def reduce_without_rank_one():
    if join_group() == 0:
        dist.all_reduce(torch.ones(4, device="cuda"))


def test_a_collective_notices_a_dead_peer(sim):
    assert "rank 1 has exited" in sim.outcomes(reduce_without_rank_one, 2)[0].error


def abort_a_wait_for_rank_one():
    if join_group() == 0:
        aborting, total = threading.Event(), torch.ones(4, device="cuda")
        threading.Timer(1.0, lambda: (aborting.set(), dist.group.WORLD.abort())).start()
        dist.all_reduce(total)
        after_the_call = aborting.is_set()
        torch.cuda.synchronize()
        return after_the_call, aborting.is_set(), total.sum().item()
    os._exit(0)


@pytest.mark.parametrize(("mode", "holds_the_call"), [(1, True), (2, False)])
def test_a_dead_peer_can_be_waited_for_until_an_abort(sim, mode, holds_the_call):
    first, _ = sim.outcomes(abort_a_wait_for_rank_one, 2, env={"GPUSIM_NCCL_HANG": mode})
    assert first.value == (holds_the_call, True, 4.0), first.traceback


def test_two_ranks_cannot_share_a_gpu(sim):
    outcomes = sim.outcomes(join_group, 2, env={"CUDA_VISIBLE_DEVICES": "0", "LOCAL_RANK": 0})
    assert all("Duplicate GPU" in outcome.error for outcome in outcomes)


# Counters


def count_nccl():
    join_group()
    tensors = [torch.ones(4, device="cuda") for _ in range(5)]
    separate = counted(lambda: [dist.all_reduce(tensor) for tensor in tensors])
    grouped = counted(lambda: dist.group.WORLD.allreduce_coalesced(tensors).wait())
    return [(counts.nccl_launches, counts.nccl_calls, counts.syncs) for counts in (separate, grouped)]


def test_a_group_counts_as_one_launch(sim):
    assert sim(count_nccl, 2)[0] == [(5, 5, 0), (1, 5, 0)]


def count_kernels():
    first, second = torch.ones(4, 4, device="cuda"), torch.ones(4, 4, device="cuda")
    actions = {
        "view": lambda: first[1:].t(),
        "arithmetic": lambda: (first * 2).sin_(),
        "product": lambda: first @ second,
        "copy": lambda: first.copy_(second),
        "foreach": lambda: torch._foreach_mul_([first, second] * 10, 1.0),
    }
    return {name: counted(action).kernels for name, action in actions.items()}


@pytest.mark.parametrize("values", [True, False])
def test_each_kernel_counts_once(sim, values):
    assert sim(count_kernels, values=values) == [
        {"view": 0, "arithmetic": 2, "product": 1, "copy": 1, "foreach": 1}
    ]


def count_syncs():
    tensor, pageable, pinned = torch.ones(4, device="cuda"), torch.ones(4), torch.ones(4).pin_memory()
    actions = {
        "arithmetic": lambda: (tensor * 2).sum(),
        "to pinned": lambda: pinned.copy_(tensor, non_blocking=True),
        "from pinned": lambda: tensor.copy_(pinned, non_blocking=True),
        "to pageable": lambda: pageable.copy_(tensor, non_blocking=True),
        "item": lambda: tensor[0].item(),
        "cpu": tensor.cpu,
        "cuda": pageable.cuda,
        "nonzero": tensor.nonzero,
        "device": torch.cuda.synchronize,
        "event": lambda: torch.cuda.current_stream().record_event().synchronize(),
    }
    return {name: counted(action).syncs for name, action in actions.items()}


@pytest.mark.parametrize("values", [True, False])
def test_each_wait_counts_once(sim, values):
    [syncs] = sim(count_syncs, values=values)
    assert syncs == dict.fromkeys(syncs, 1) | {"arithmetic": 0, "to pinned": 0, "from pinned": 0}


# Real values


class Medley(nn.Module):
    """One of each layer that takes a different route on CUDA."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.convolution = nn.Sequential(
            nn.Conv1d(8, 8, 3, padding=1, bias=False), nn.BatchNorm1d(8), nn.GELU()
        )
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.norms = nn.Sequential(nn.RMSNorm(8), nn.LayerNorm(8))
        self.head = nn.Linear(8, 11)

    def forward(self, tokens):
        hidden = self.convolution(self.embedding(tokens).mT).mT
        hidden = hidden + self.gru(self.lstm(hidden)[0])[0]
        heads = hidden.unsqueeze(1).contiguous()
        hidden = hidden + functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]
        return functional.cross_entropy(self.head(self.norms(hidden.float())).flatten(0, 1), tokens.flatten())


def train_medley(device, optimizer_name="AdamW", dtype=None, **options):
    torch.manual_seed(0)
    model, tokens = Medley().to(device), torch.randint(11, (4, 5)).to(device)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=0.01, **options)
    # This scale overflows float16, so the scaler has steps to skip.
    scaler = torch.amp.GradScaler(device, 2.0**24, backoff_factor=2.0**-16, enabled=dtype == torch.float16)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = model(tokens)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    with torch.inference_mode():
        held_out = model.eval()(tokens).item()
    return {"losses": losses, "held_out": held_out, "state": model.state_dict()}


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {"eps": 1e-4}), ("SGD", {"momentum": 0.9})])
def test_training_matches_the_cpu(sim, name, options, kernel):
    [result] = sim(train_medley, 1, "cuda", name, **options, **{kernel: True})
    torch.testing.assert_close(result, train_medley("cpu", name, **options), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_follows_float32(sim, fused):
    exact = train_medley("cpu")["losses"]
    [bfloat] = sim(train_medley, 1, "cuda", dtype=torch.bfloat16, fused=fused)
    [half] = sim(train_medley, 1, "cuda", dtype=torch.float16, fused=fused)
    assert bfloat["losses"] == pytest.approx(exact, abs=0.03)
    assert half["losses"] == pytest.approx([exact[0], exact[0], exact[1]], abs=0.01)


def use_assorted_ops(device):
    torch.manual_seed(0)
    first, second = torch.randn(3, 4).to(device), torch.randn(4, 3).to(device).T
    joined = torch.empty(0, device=device)
    torch.cat([first.flatten(), second.flatten()], out=joined)
    copies = [torch.empty_like(first, dtype=torch.bfloat16), torch.empty_like(first)]
    torch._foreach_copy_(copies, [first, second])
    blended = copy.deepcopy([first, second])
    torch._foreach_lerp_(blended, [second, first], 0.25)
    torch._foreach_mul_(blended, first[0, 0])
    pinned = torch.empty(4, 3, dtype=torch.float64, pin_memory=device == "cuda")
    pinned.copy_(first.T, non_blocking=True)
    masked = first.clone()
    masked[first > 0] = 7
    threaded = []
    thread = threading.Thread(target=lambda: threaded.append(first + 1))
    thread.start()
    thread.join()
    return {
        "written": [joined, copies, blended, masked, threaded],
        "norms": torch._foreach_norm([first, second]),
        "round trip": [pinned.to(device, torch.float32, non_blocking=True), second.to("cpu", torch.half)],
        "sized by values": [first[first > 0], first.sign().unique(), first.sort().indices],
        "scalars": [first.equal(first), first.equal(second), first.isfinite().all().item(), second.tolist()],
        "small products": [first[0] @ second[0], first @ second[0], first[:, :, None] @ second[:, None]],
    }


def test_assorted_ops_match_the_cpu(cuda):
    torch.testing.assert_close(cuda(use_assorted_ops, 1, "cuda"), [use_assorted_ops("cpu")])


def print_halves():
    return repr(torch.arange(3, device="cuda") / 2)


def test_tensors_print_their_values(cuda):
    assert cuda(print_halves) == ["tensor([0.0000, 0.5000, 1.0000], device='cuda:0')"]


def drop_out():
    ones = torch.ones(1000, device="cuda", requires_grad=True)
    cpu_state, cuda_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = functional.dropout(ones), functional.dropout(ones)
    first.sum().backward()
    torch.cuda.set_rng_state(cuda_state)
    return first, second, functional.dropout(ones), ones.grad, torch.get_rng_state().equal(cpu_state)


def test_dropout_follows_the_cuda_generator(cuda):
    [(first, second, replayed, gradient, cpu_untouched)] = cuda(drop_out)
    assert 400 < (first == 2).sum() < 600
    assert not first.equal(second)
    assert first.equal(replayed)
    assert first.equal(gradient)
    assert cpu_untouched


def measure_training():
    model, inputs = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 8)).cuda(), torch.ones(64, 512).cuda()
    return counted(lambda: fit(model, inputs)).syncs, torch.cuda.max_memory_allocated()


def test_values_cost_no_waits_and_little_device_memory(sim):
    [(syncs, peak)], [(_, plain_peak)] = sim(measure_training), sim(measure_training, values=False)
    assert syncs == 0
    assert peak == pytest.approx(plain_peak, rel=0.01)


# Whole programs

PROGRAM = "import torch; print(torch.ones(3, device='cuda').sum().item(), torch.backends.cudnn.enabled)"


def test_a_script_passes_the_simulator_on_to_its_children(sim):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {PROGRAM!r}], check=True)"
    result = sim.script("-c", parent)
    assert (result.returncode, result.stdout) == (0, "3.0 False\n")


@pytest.mark.usefixtures("sim")
def test_the_command_line_runs_any_command():
    command = [
        sys.executable,
        Path(gpusim.__file__).parent,
        "--no-values",
        "python",
        "-c",
        f"{PROGRAM}; exit(3)",
    ]
    result = subprocess.run(
        command, env=os.environ | {"CUDA_VISIBLE_DEVICES": "0"}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (3, "0.0 False\n")

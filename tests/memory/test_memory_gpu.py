"""`Memory` on GPUs: the three settings, and the figures of the report."""

import ctypes
import os

import pynvml
import pytest
import torch
import torch.distributed as dist
from torch import nn

import gpusim
from paceline._torch import has_cuda_context
from paceline.errors import ConfigError
from paceline.memory import allocator
from paceline.memory.config import MemoryConfig
from paceline.memory.monitor import MemoryMonitor
from paceline.settings import GiB, MiB

GPU = torch.device("cuda", 0)
# The simulator's defaults.
DEVICE_BYTES, CONTEXT_BYTES, COMMUNICATOR_BYTES = 8 * GiB, 300 * MiB, 100 * MiB


def start(device=GPU, ranks_on_device=1, connect=lambda: None, **settings):
    memory = MemoryMonitor(MemoryConfig(**settings), device, rank=0, ranks_on_device=ranks_on_device)
    torch.cuda.set_device(device)
    memory.bound()
    connect()
    memory.connected()
    return memory


def block(size_bytes):
    return torch.empty(int(size_bytes), dtype=torch.uint8, device="cuda")


def held_bytes():
    """What nvidia-smi shows for this process."""
    pynvml.nvmlInit()
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
    if len(processes) > 1:
        processes = [process for process in processes if process.pid == os.getpid()]
    return processes[0].usedGpuMemory


def drivers_slack_bytes():
    """A real driver also charges a process for its page tables, and for scratch space that comes and goes."""
    return 4 * MiB if "GPUSIM_DIR" in os.environ else 32 * MiB


def fill(size_bytes=20 * MiB):
    blocks = []
    with pytest.raises(torch.OutOfMemoryError):
        while True:
            blocks.append(block(size_bytes))
    return blocks


def iterate(memory, body=lambda: None, steps=1):
    for step in range(steps):
        memory.begin_step(step)
        body()
        memory.end_step()


def kinds(memory):
    return [finding.kind for finding in memory.findings()]


def own_kinds(memory):
    """On a real GPU, the others depend on the machine."""
    return [kind for kind in kinds(memory) if kind not in ("nvml", "other_process")]


def join_group():
    device = torch.device("cuda", torch.cuda.current_device())
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl", device_id=device, **alone)
    dist.all_reduce(torch.ones(1, device=device))


def own_gpu():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def nccl_ranks(cuda):
    return 2 if cuda.has_devices_for(2) else 1


# The limit


def fill_the_limit(**settings):
    memory = start(own_gpu(), connect=join_group, limit="3GiB", **settings)
    outside_bytes = held_bytes() - torch.cuda.memory_reserved()
    blocks = fill()
    assert held_bytes() <= 3 * GiB
    assert outside_bytes + len(blocks) * 20 * MiB >= 0.95 * 3 * GiB
    assert own_kinds(memory) == []
    dist.destroy_process_group()


@pytest.mark.parametrize("settings", [{}, {"preallocate": "3GiB"}], ids=["alone", "preallocated"])
def test_the_limit_covers_the_whole_process_and_95_percent_is_usable(cuda, settings):
    cuda(fill_the_limit, nccl_ranks(cuda), values=False, **settings)


def grow_outside_the_allocator():
    memory = start(own_gpu(), connect=join_group, limit="2GiB")
    iterate(memory, lambda: block(GiB))
    iterate(memory, lambda: dist.all_reduce(torch.ones(1, device="cuda"), group=dist.new_group()))
    blocks = fill()
    assert 0.95 * 2 * GiB <= held_bytes() <= 2 * GiB
    assert memory.record().items["other"] == COMMUNICATOR_BYTES
    del blocks


def test_the_limit_follows_a_later_communicator(sim):
    sim(grow_outside_the_allocator, 2, values=False)


def keep_the_users_fraction():
    torch.cuda.set_per_process_memory_fraction(0.125)
    memory = start(limit=0.5, cache_fraction=0.9)
    assert len(fill(64 * MiB)) == 16
    torch.cuda.set_per_process_memory_fraction(0.75)
    iterate(memory)
    assert len(fill(64 * MiB)) == (0.99 * 4 * GiB - CONTEXT_BYTES) // (64 * MiB)
    memory.close()
    assert torch.cuda.get_per_process_memory_fraction() == 0.75


def test_the_lower_of_the_limit_and_the_users_fraction_holds(sim):
    sim(keep_the_users_fraction, values=False)


def refusal(fraction=1.0, **settings):
    torch.cuda.set_per_process_memory_fraction(fraction)
    with pytest.raises(ConfigError) as caught:
        start(**settings)
    assert torch.cuda.memory_reserved() == 0
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"limit": "200MiB"}, "memory.limit=200MiB leaves no room for tensors"),
        ({"limit": "9GiB"}, "memory.limit=9GiB is more than the 8.0 GiB of GPU 0"),
        ({"limit": "1GiB", "preallocate": 0.5}, "memory.preallocate=0.5 is above memory.limit=1GiB"),
        ({"preallocate": "9GiB"}, "memory.preallocate=9GiB needs 9.0 GiB, but GPU 0 has 8.0 GiB free"),
        ({"preallocate": 0.6, "ranks_on_device": 2}, "4.0 GiB free for each of its 2 ranks. Lower it to 0.5"),
        ({"preallocate": 0.6, "fraction": 0.25}, "torch's per-process memory fraction is 0.25"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(sim, settings, words):
    [message] = sim(refusal, values=False, **settings)
    assert words in message


# The reservation


def use_the_reservation():
    memory = start(preallocate="3GiB", cache_fraction=0.001)
    reserved_bytes = torch.cuda.memory_reserved()
    assert 3 * GiB <= held_bytes() <= 3 * GiB + drivers_slack_bytes()
    assert memory.record().peak_allocated_bytes == 0
    assert torch.cuda.max_memory_allocated() < 2 * MiB

    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved_bytes
    with pytest.raises(torch.OutOfMemoryError):
        block(2**42)
    assert torch.cuda.memory_reserved() == reserved_bytes

    blocks = [block(size) for size in [512, 100_000, MiB, 5 * MiB, 50 * MiB] * 20]
    del blocks
    block(0.95 * reserved_bytes)
    assert torch.cuda.memory_stats()["reserved_bytes.all.peak"] == reserved_bytes

    iterate(memory, lambda: block(3 * GiB))
    assert torch.cuda.memory_reserved() == reserved_bytes
    assert memory.record().peak_allocated_bytes == 3 * GiB
    memory.close()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.parametrize(
    "options", [None, "expandable_segments:True", "garbage_collection_threshold:0.01"], ids=str
)
def test_the_reservation_serves_all_sizes_and_lasts(cuda, options):
    cuda(use_the_reservation, values=False, env={"PYTORCH_ALLOC_CONF": options})


def reserve_after_the_script_allocated():
    blocks = [block(size) for size in [1000, 3 * MiB, 30 * MiB] * 4]
    del blocks[::2]
    memory = start(preallocate="2GiB")
    torch.cuda.empty_cache()
    assert 2 * GiB <= held_bytes() <= 2 * GiB + drivers_slack_bytes()
    memory.close()


@pytest.mark.parametrize("options", [None, "expandable_segments:True", "roundup_power2_divisions:2"], ids=str)
def test_older_holes_do_not_catch_the_pins(cuda, options):
    cuda(reserve_after_the_script_allocated, values=False, env={"PYTORCH_ALLOC_CONF": options})


def test_what_the_script_allocated_first_is_not_missed_in_a_container(sim):
    env = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "GPUSIM_PID_OFFSET": 100_000}
    sim(reserve_after_the_script_allocated, values=False, env=env)


def reserve_the_device():
    memory = start(own_gpu(), connect=join_group, preallocate=1.0)
    dist.all_reduce(torch.ones(1, device="cuda"), group=dist.new_group())
    with torch.cuda.stream(torch.cuda.Stream()):
        block(50 * MiB)
    assert memory.record().preallocated_bytes >= 0.95 * DEVICE_BYTES


def test_the_reservation_leaves_room_for_nccl_and_other_streams(sim):
    sim(reserve_the_device, 2, values=False)


def grow_beside_the_reservation(growth_bytes, limit):
    memory = start(limit=limit, preallocate=limit)
    at_start, weights = held_bytes(), [block(4 * MiB) for _ in range(10)]
    pointer = ctypes.c_void_p()
    iterate(
        memory, lambda: ctypes.PyDLL(None).cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(growth_bytes))
    )
    after_growth = held_bytes()
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            weights += [block(1000), block(6 * MiB)]
    iterate(memory)
    return at_start, after_growth, held_bytes(), own_kinds(memory)


@pytest.mark.parametrize(("limit_gib", "growth_mib"), [(1, 100), (4, 100), (4, 900)])
def test_the_reservation_yields_to_libraries_that_grow(sim, limit_gib, growth_mib):
    [(*held, _)] = sim(grow_beside_the_reservation, 1, growth_mib * MiB, f"{limit_gib}GiB", values=False)
    assert all(0.95 * limit_gib * GiB <= each <= limit_gib * GiB for each in held), held


def test_other_streams_can_allocate_after_growth_that_cannot_be_made_up(sim):
    [(_, _, held, found)] = sim(grow_beside_the_reservation, 1, 2 * GiB, "4GiB", values=False)
    assert held < 5.1 * GiB and "over_limit" in found


def empty_the_cache_at_the_limit():
    memory = start(limit="4GiB", preallocate="4GiB")
    iterate(memory, lambda: (block(2 * GiB), torch.cuda.empty_cache()))
    return held_bytes(), torch.cuda.max_memory_allocated()


def test_the_spare_is_claimed_again_and_keeps_the_users_peak(sim):
    [(held, peak)] = sim(empty_the_cache_at_the_limit, values=False)
    assert 0.97 * 4 * GiB <= held <= 4 * GiB
    assert 2 * GiB <= peak <= 2 * GiB + 2 * MiB


def outgrow_the_small_share():
    memory = start(limit="3GiB", preallocate="3GiB")
    assert len(fill(MiB // 8)) * MiB // 8 >= 0.03 * 3 * GiB
    assert own_kinds(memory) == ["small_tensors"]


def test_small_tensors_that_outgrow_their_share_are_explained(cuda):
    cuda(outgrow_the_small_share, values=False)


def merge_options():
    memory = start(preallocate="2GiB", cache_fraction=0.9)
    options, reserved_bytes = allocator.read_options(), torch.cuda.memory_reserved()
    assert (options.max_split_bytes, options.expandable_segments) == (128 * MiB, True)
    assert options.collects_garbage
    torch.cuda.empty_cache()
    blocks = [block(50 * MiB) for _ in range(10)]
    assert torch.cuda.memory_reserved() == reserved_bytes
    assert memory.record().peak_allocated_bytes == len(blocks) * 50 * MiB
    assert own_kinds(memory) == ["max_split_size"]
    memory.close()
    assert allocator.read_options() == allocator.AllocatorOptions(
        "max_split_size_mb:128,expandable_segments:True", True, 128 * MiB, collects_garbage=False
    )
    assert torch.cuda.get_per_process_memory_fraction() == 1.0


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_options_are_merged_and_restored(cuda, variable):
    cuda(merge_options, values=False, env={variable: "max_split_size_mb:128,expandable_segments:True"})


# The cache threshold


def grow_the_cache(**settings):
    memory = start(**settings)
    assert memory.record().cache_threshold_bytes == 2 * GiB
    iterate(memory, lambda: block(GiB))
    assert torch.cuda.memory_reserved() >= GiB
    iterate(memory, lambda: block(3 * GiB))
    assert torch.cuda.memory_reserved() == 0
    assert kinds(memory) == []
    assert memory.record().process_bytes >= 3 * GiB + CONTEXT_BYTES
    iterate(memory, lambda: block(3 * GiB), steps=5)
    assert kinds(memory) == ["cache_thrashing"]


@pytest.mark.parametrize("options", [None, "expandable_segments:True"], ids=str)
@pytest.mark.parametrize(
    "settings", [{"cache_fraction": 0.25}, {"cache_fraction": 0.5, "limit": 0.5}], ids=str
)
def test_the_cache_goes_back_above_the_threshold_only(sim, settings, options):
    sim(grow_the_cache, values=False, env={"PYTORCH_ALLOC_CONF": options}, **settings)


def grow_within_a_step():
    start(cache_fraction=0.125)
    for size_mib in range(200, 900, 100):
        block(size_mib * MiB)
    return torch.cuda.max_memory_reserved()


def test_the_cache_goes_back_within_a_step_too(sim):
    [peak_bytes] = sim(grow_within_a_step, values=False)
    assert peak_bytes <= GiB + 800 * MiB


# The figures


def train():
    device = own_gpu()
    memory = start(device, connect=join_group)
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False, device=device) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters())
    staging = block(8 * MiB)
    memory.attach(model, [optimizer], lambda: staging.nbytes)

    def step():
        model(torch.ones(64, 1024, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    iterate(memory, step, steps=5)
    record = memory.record()
    assert record.peak_allocated_bytes == torch.cuda.max_memory_allocated()
    assert record.peak_reserved_bytes == torch.cuda.max_memory_reserved()
    assert record.process_bytes == sum(record.items.values())
    assert 0 <= record.process_bytes - held_bytes() < drivers_slack_bytes()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    assert list(filter(has_cuda_context, gpus)) == [device]
    assert own_kinds(memory) == []
    dist.destroy_process_group()
    return record


def test_items_explain_what_nvml_shows(cuda):
    for record in cuda(train, nccl_ranks(cuda), values=False):
        sizes = [record.items[name] // MiB for name in ("parameters", "gradients", "optimizer", "sync")]
        assert sizes == [16, 16, 32, 8]
        assert record.items["cache"] == record.peak_reserved_bytes - record.peak_allocated_bytes
        if cuda.simulated:
            outside = [record.items[name] for name in ("context", "communicator", "other")]
            assert outside == [CONTEXT_BYTES, COMMUNICATOR_BYTES, 0]


def count_waits():
    memory = start(limit=0.9, preallocate=0.1, cache_fraction=0.5)
    iterate(memory, lambda: block(GiB))
    before = gpusim.counters()
    iterate(memory, lambda: block(GiB), steps=200)
    return gpusim.counters() - before


def test_an_ordinary_step_neither_waits_nor_allocates(sim):
    [used] = sim(count_waits, values=False)
    assert (used.syncs, used.mallocs) == (0, 0)


def make_no_context():
    memory = MemoryMonitor(MemoryConfig(preallocate=0.5), GPU, rank=0, ranks_on_device=1)
    assert memory.record().process_bytes is None
    memory.close()
    assert not has_cuda_context(GPU)
    start()
    assert has_cuda_context(GPU)


def test_no_context_is_made_before_binding(cuda):
    cuda(make_no_context, values=False)


def reset_the_peaks():
    memory = start()
    for size_mib in (20, 20, 20, 20, 300, 20):
        memory.begin_step(0)
        torch.cuda.reset_peak_memory_stats()
        block(size_mib * MiB)
        memory.end_step()
        assert torch.cuda.max_memory_allocated() == size_mib * MiB
    assert memory.record().peak_allocated_bytes == 300 * MiB
    memory.close()
    assert start().record().peak_allocated_bytes == 0


def test_the_peak_survives_a_users_resets_but_not_the_run(cuda):
    cuda(reset_the_peaks, values=False)


def measure_with(nvml=True, context_first=False, by_uuid=False):
    if by_uuid:
        pynvml.nvmlInit()
        os.environ["CUDA_VISIBLE_DEVICES"] = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(1))
    if not nvml:
        pynvml.nvmlInit = no_nvml
    if context_first:
        torch.cuda.mem_get_info(GPU)
    memory = start(limit="2GiB")
    blocks = fill()
    free_bytes, device_bytes = torch.cuda.mem_get_info(GPU)
    assert 0.95 * 2 * GiB <= device_bytes - free_bytes <= 2 * GiB
    record = memory.record()
    assert record.peak_allocated_bytes == len(blocks) * 20 * MiB
    assert record.process_bytes == (device_bytes - free_bytes if record.process_source else None)
    return record.process_source, kinds(memory)


def no_nvml():
    raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)


@pytest.mark.parametrize(
    ("env", "options", "source"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, {}, "nvml"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, {"by_uuid": True}, "nvml"),
        ({"GPUSIM_PID_OFFSET": 100_000}, {}, "nvml_inferred"),
        ({"GPUSIM_PID_OFFSET": 100_000}, {"context_first": True}, "nvml_inferred"),
        ({"GPUSIM_NO_PROC_MEM": 1}, {}, "device_delta"),
        ({"GPUSIM_NO_PROC_MEM": 1}, {"context_first": True}, None),
        ({}, {"nvml": False}, None),
    ],
    ids=str,
)
def test_the_process_is_measured_by_a_named_source_or_is_unknown(sim, env, options, source):
    expected = (source, ["nvml"] * (source != "nvml") + ["process_unknown"] * (source is None))
    assert sim(measure_with, values=False, env=env, **options) == [expected]


def measure_as_a_mig_instance():
    by_uuid = pynvml.nvmlDeviceGetHandleByUUID
    swapped = {"GPU": "MIG", "MIG": "GPU"}
    pynvml.nvmlDeviceGetHandleByUUID = lambda uuid: by_uuid(swapped[uuid[:3]] + uuid[3:])
    return start().record().process_bytes


def test_a_mig_instance_is_found_by_its_uuid(sim):
    assert sim(measure_as_a_mig_instance, values=False) == [CONTEXT_BYTES]


def beside_a_neighbour(**settings):
    """Rank 1 takes 3 GiB of GPU 0 before rank 0 starts, and 1 GiB more afterwards."""
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        blocks = []
        for size_bytes in (3 * GiB, GiB):
            blocks.append(block(size_bytes))
            dist.barrier()
            dist.barrier()
        return None
    dist.barrier()
    try:
        memory = start(**settings)
    except ConfigError as error:
        memory, result = None, str(error)
    dist.barrier()
    dist.barrier()
    if memory:
        result = memory.record().process_bytes
    dist.barrier()
    return result


@pytest.mark.parametrize("env", [{}, {"GPUSIM_PID_OFFSET": 100_000}, {"GPUSIM_NO_PROC_MEM": 1}], ids=str)
def test_a_neighbour_is_not_counted(sim, env):
    assert sim(beside_a_neighbour, 2, values=False, env=env)[0] == CONTEXT_BYTES


def test_a_reservation_above_what_is_free_is_refused(sim):
    assert sim(beside_a_neighbour, 2, values=False, preallocate=0.95)[0] == (
        "memory.preallocate=0.95 needs 7.6 GiB, but GPU 0 has 4.7 GiB free. "
        "Lower it to 0.58, or free the GPU."
    )

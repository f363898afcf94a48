"""What a run costs on a GPU: launches, waits for the device, contexts and memory."""

import pytest
import torch
from torch import nn

import gpusim
import paceline
import toy
from gpu_processes import gpus_of_this_process

MiB = 2**20
_PEAKS_ALONE = {}


def _launches_in_a_sync():
    with toy.new_run(sync=paceline.Average(check_finite=False)) as run:
        sizes = [100, 200_000] * 300
        run.attach(nn.ParameterList(torch.empty(size, device=run.device) for size in sizes))
        before = gpusim.counters()
        run.sync()
        return gpusim.counters() - before


def test_600_tensors_take_a_few_launches_and_no_wait(sim):
    for used in sim(_launches_in_a_sync, 2, values=False):
        assert used.nccl_calls >= 300
        assert used.nccl_launches <= 6
        assert used.syncs == 0


def _waits_by_step(rule, **settings):
    with toy.new_run(sync=rule, **settings) as run:
        _, loss_fn = toy.attach(run)
        readings = []
        gpusim.stall(True)
        for batch in run.batches(toy.stream(run.rank, 25), count=lambda batch: len(batch[1])):
            readings.append(gpusim.counters().syncs)
            for _ in range(100):
                run.log(size=batch[0].sum())
            run.log(loss=run.step(lambda batch: (loss_fn(batch), (batch[1] >= 0).sum()), batch))
        gpusim.stall(False)
        return [step + 1 for step in range(24) if readings[step + 1] > readings[step]]


def test_no_step_and_no_sync_waits_for_the_gpu(sim):
    assert sim(_waits_by_step, 2, paceline.Average(every=10)) == [[]] * 2


def _gpus_holding_this_process(**settings):
    with toy.new_run(data=paceline.DataConfig(batch_size=8, num_workers=1), **settings) as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.make_data(32)):
            run.log(loss=run.step(loss_fn, batch))
        run.evaluate(lambda batch: {"loss": loss_fn(batch)}, toy.make_data(9))
        total = torch.ones(1, device=run.device)
        torch.distributed.all_reduce(total)
    return gpus_of_this_process(), torch.distributed.get_backend(), total.item()


@pytest.mark.parametrize(
    ("env", "gpus"),
    [
        ({}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, [1, 0]),
        ([{"CUDA_VISIBLE_DEVICES": gpu, "LOCAL_RANK": 0} for gpu in "01"], [0, 1]),
    ],
)
def test_each_rank_has_a_context_on_its_own_gpu_only(sim, tmp_path, env, gpus):
    assert sim(_gpus_holding_this_process, 2, env=env) == [([gpu], "nccl", 2.0) for gpu in gpus]
    for record in toy.read(tmp_path, "memory.json")["ranks"]:
        assert (record["items"]["context"], record["items"]["communicator"]) == (300 * MiB, 100 * MiB)


def train_wide(width, **settings):
    with toy.new_run(**settings) as run:
        model = nn.Sequential(*(nn.Linear(width, width, device=run.device) for _ in range(4)))
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=True))
        for batch in run.batches(torch.zeros(4, width) for _ in range(6)):
            run.step(lambda batch: model(batch).sum(), batch)
            if run.due(3):
                run.evaluate(lambda batch: {"sum": model(batch).sum()}, iter([batch]))
        return torch.cuda.max_memory_allocated()


def peak_alone(cuda, width):
    """The peak of `train_wide` on one GPU, which is measured once for each platform."""
    if (key := (cuda.simulated, width)) not in _PEAKS_ALONE:
        (_PEAKS_ALONE[key],) = cuda(
            train_wide, 1, width, run_dir="alone", sync=paceline.NoSync(), values=False
        )
    return _PEAKS_ALONE[key]


@pytest.mark.parametrize("width", [256, 4096])
def test_averaging_allocates_at_most_8_mib_more_than_one_gpu(cuda, width):
    alone = peak_alone(cuda, width)
    peaks = cuda(train_wide, 2, width, sync=paceline.Average(every=2, check_finite=False), values=False)
    # Ranks that share a GPU stage their syncs on the host.
    least_bytes = 1 if cuda.has_devices_for(2) else 0
    assert all(least_bytes <= peak - alone <= 8 * MiB for peak in peaks)


def test_memory_settings_leave_room_for_nccl(sim, tmp_path):
    memory = paceline.MemoryConfig(limit=0.5, preallocate=0.5, cache_fraction=0.5)
    sim(train_wide, 2, 2048, sync=paceline.Average(every=2, check_finite=False), memory=memory, values=False)
    for record in toy.read(tmp_path, "memory.json")["ranks"]:
        assert 0.95 * 4096 * MiB <= record["process_bytes"] <= 4096 * MiB
        assert record["peak_allocated_bytes"] < 400 * MiB
        assert sum(record["items"].values()) == record["process_bytes"]


def _device_memory_over_syncs(count):
    with toy.new_run(sync=paceline.Average(every=1, check_finite=False)) as run:
        toy.attach(run)
        readings = [torch.cuda.memory_allocated() for _ in run.batches(iter(range(count)))]
        return max(readings[count // 2 :]) - max(readings[: count // 2])


@pytest.mark.slow
def test_hundreds_of_syncs_keep_device_memory_flat(cuda):
    # On a real GPU, more or fewer readings may be on their way to the host, which takes longer to even out.
    count = 200 if cuda.simulated else 1000
    growths = cuda(_device_memory_over_syncs, 2, count, values=False)
    assert all(growth <= 2**18 * count / 1000 for growth in growths)

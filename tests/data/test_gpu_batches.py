"""What batches and scores cost on a GPU: pinning, the copy stream, waits, and the report's time shares."""

import dataclasses
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import gpusim
import paceline
import toy
from paceline.data.batch import BatchCopier
from paceline.settings import MiB

GPU = torch.device("cuda", 0)
NUMEL = MiB // 2


def _is_beside(tensor):
    """Whether the tensor's memory is from another stream's pool than the current one's."""
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment["stream"] != torch.cuda.current_stream().cuda_stream
    raise LookupError


@dataclasses.dataclass
class Record:
    large: torch.Tensor
    others: tuple


class MovesItself:
    def to(self, device):
        return str(device)


def _collate(indices):
    others = (torch.ones(1).expand(2, 3), MovesItself(), "text")
    return Record(torch.full((len(indices), NUMEL), float(indices[0])), others)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(6))


def _load(source, workers):
    pinning_threads, pin_memory, seen = set(), torch.Tensor.pin_memory, []

    def noting(tensor):
        if not tensor.is_pinned():
            pinning_threads.add(threading.current_thread() is threading.main_thread())
        return pin_memory(tensor)

    def look(batch):
        expanded, *others = batch.others
        seen.append((_is_beside(batch.large), type(batch.others), expanded.device.type, *others))
        return {"mean": batch.large.mean()}

    torch.Tensor.pin_memory = noting
    with toy.new_run(data=paceline.DataConfig(batch_size=2, num_workers=workers, shuffle=False)) as run:
        toy.attach(run)
        means = [look(batch)["mean"].item() for batch in run.batches(source, _collate)]
        score = run.evaluate(look, source, _collate)["mean"]
        return means, score, seen, pinning_threads, run._runtime.step.throughput.samples


@pytest.mark.parametrize(("source", "workers"), [(range(6), 0), (range(6), 1), (Stream(), 1)])
def test_batches_are_pinned_by_the_loader_and_copied_on_their_own_stream(cuda, source, workers):
    [(means, score, seen, on_main_thread, samples)] = cuda(_load, 1, source, workers)
    assert (means, score, samples) == ([0, 2, 4], 2, 6)
    assert seen == [(True, tuple, "cuda", "cuda:0", "text")] * 6
    assert on_main_thread == {workers == 0}


def _copy_while_the_gpu_is_busy():
    copier, waited_for, addresses, beside = BatchCopier(GPU, None), [], [], []
    torch.cuda.Stream.wait_stream = lambda waiting, other: waited_for.append((waiting, other))
    compute, before = torch.cuda.current_stream(), gpusim.counters()
    gpusim.stall(True)
    for index in range(7):
        gpusim.stall(index < 6)
        batch = copier.move(torch.ones(NUMEL))
        beside.append(_is_beside(batch))
        addresses.append(batch.data_ptr())
        del batch
    is_ordered = [waiting == compute != other for waiting, other in waited_for]
    return beside, len(set(addresses[:3])), is_ordered, (gpusim.counters() - before).syncs


def test_a_copy_is_ordered_spares_blocks_in_use_and_runs_only_so_far_ahead(sim):
    [(beside, blocks, is_ordered, syncs)] = sim(_copy_while_the_gpu_is_busy)
    assert beside == [True] * 3 + [False] * 3 + [True]
    assert (blocks, is_ordered, syncs) == (3, [True] * 4, 0)


def _which_go_beside():
    own_buffer, copier = torch.ones(NUMEL).pin_memory(), BatchCopier(GPU, iter(()))
    moved = copier.move([own_buffer, torch.ones(9), torch.ones(NUMEL, requires_grad=True), torch.ones(NUMEL)])
    loader = DataLoader(torch.ones(1, NUMEL), pin_memory=True)
    return [_is_beside(tensor) for tensor in (*moved, BatchCopier(GPU, loader).move(next(iter(loader))))]


def test_a_users_pinned_buffer_stays_in_the_order_of_the_current_stream(cuda):
    assert cuda(_which_go_beside) == [[False, False, False, True, True]]


def _copy_with_little_room(is_full):
    torch.cuda.set_per_process_memory_fraction(110 * MiB / torch.cuda.mem_get_info()[1])
    copier, beside, kept = BatchCopier(GPU, None), [], []
    if is_full:
        torch.empty(100 * MiB, dtype=torch.uint8, device=GPU)
        kept.append(torch.empty(2 * MiB, dtype=torch.uint8, device=GPU))
    for _ in range(12):
        beside.append(_is_beside(copier.move(torch.ones(NUMEL))))
        torch.empty(96 * MiB, dtype=torch.uint8, device=GPU)
    return beside


def test_copies_return_to_the_current_stream_when_memory_is_short(sim):
    assert sim(_copy_with_little_room, 1, True, values=False) == [[False] * 12]
    [beside] = sim(_copy_with_little_room, 1, False, values=False)
    assert beside[0] and not any(beside[-3:])


def _evaluation_costs(kind):
    with toy.new_run() as run:
        run.attach(torch.nn.Linear(1, 1, device=run.device))
        reused, count = torch.zeros((), device=run.device), torch.tensor(3, device=run.device)
        score = {
            "host weight": reused,
            "GPU weight": (reused, count),
            "host score": (1.0, count),
            "host": 1.0,
        }
        costs = []
        for batches, scores in [(2, 1), (2, 1), (600, 1), (600, 7)]:
            before = gpusim.counters()
            run.evaluate(lambda _: dict.fromkeys("abcdefg"[:scores], score[kind]), iter(range(batches)))  # noqa: B023
            costs.append(gpusim.counters() - before)
        return costs[1:]


@pytest.mark.parametrize("kind", ["host weight", "GPU weight", "host score", "host"])
def test_evaluation_waits_once_and_launches_little(sim, kind):
    [(few, *many)] = sim(_evaluation_costs, 1, kind, values=False)
    assert [cost.syncs for cost in (few, *many)] == [1, 1, 1]
    assert all(cost.kernels <= 2 * 600 + 50 for cost in many)


def _mixed_scores():
    with toy.new_run() as run:
        run.attach(torch.nn.Linear(1, 1, device=run.device))
        reused = torch.zeros(2, device=run.device)

        def score(index):
            reused.fill_(index)
            tokens = torch.tensor(index % 2, device=run.device)
            return {
                "reused": reused[0],
                "odd": (reused[1:] * tokens / tokens, tokens),
                "half": (torch.tensor(0.5, dtype=torch.bfloat16, device=run.device), torch.tensor(2)),
                "host": (index, tokens > 0),
            } | ({"late": 7.0} if index > 400 else {})

        return run.evaluate(score, iter(range(600)))


def test_scores_of_any_device_and_dtype_add_up(cuda):
    assert cuda(_mixed_scores) == [{"reused": 299.5, "odd": 300, "half": 0.5, "host": 300, "late": 7}]


def _waiting_share(is_gpu_busy):
    with toy.new_run(sync=paceline.Average(every=1, check_finite=False)) as run:
        toy.attach(run)
        for _ in run.batches(iter(range(5))):
            gpusim.stall(is_gpu_busy)
            time.sleep(0.3 * run.rank)
        gpusim.stall(False)
        seconds = run._runtime.step.throughput.pace().seconds
        return seconds.waiting / (seconds.compute + seconds.sync + seconds.waiting)


@pytest.mark.parametrize("is_gpu_busy", [False, True])
def test_a_check_in_counts_as_waiting_only_while_the_gpu_is_idle(sim, is_gpu_busy):
    share, _ = sim(_waiting_share, 2, is_gpu_busy, values=False)
    assert share == 0 if is_gpu_busy else share > 0

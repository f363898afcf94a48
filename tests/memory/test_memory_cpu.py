"""`Memory` on CPU. Tests of the resident size run in fresh processes."""

import copy
import pickle

import psutil
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from paceline.errors import ConfigError, PacelineError
from paceline.memory import cpu as cpu_meter
from paceline.memory.config import MemoryConfig
from paceline.memory.monitor import MemoryMonitor
from paceline.settings import MiB

WEIGHT_BYTES = 1024 * 1024 * 4


def start(**settings):
    memory = MemoryMonitor(MemoryConfig(**settings), torch.device("cpu"), rank=0, ranks_on_device=1)
    memory.bound()
    memory.connected()
    return memory


def train(memory, steps, sync=None, sync_bytes=0):
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 1024, bias=False))
    optimizer = torch.optim.Adam(model.parameters())
    memory.attach(model, [optimizer], lambda: sync_bytes)
    for step in range(steps):
        memory.begin_step(step)
        model(torch.ones(8, 1024)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if sync:
            with memory.syncing():
                sync(model)
        memory.end_step()
    memory.close()
    return memory.record()


def itemised():
    before_bytes = psutil.Process().memory_info().rss
    return train(start(), steps=5), before_bytes


def test_items_come_from_real_tensors_and_sum_to_the_process(cpu):
    [(record, before_bytes)] = cpu(itemised)
    items = record.items
    assert items["parameters"] == items["gradients"] == 2 * WEIGHT_BYTES
    assert items["optimizer"] == 4 * WEIGHT_BYTES + 2 * 4
    assert (items["sync"], items["cache"], items["communicator"]) == (0, 0, 0)
    # Adam holds a denominator while it makes the next from a square root.
    assert items["activations"] == pytest.approx(3 * WEIGHT_BYTES, abs=1024)
    assert before_bytes - MiB <= items["context"] <= record.process_bytes - record.peak_allocated_bytes
    assert sum(items.values()) == record.process_bytes
    assert (record.peak_reserved_bytes, record.process_source) == (None, "resident")


def test_the_overhead_is_what_the_sync_holds_counted_once():
    staging = []

    def sync(model):
        if not staging:
            staging.append(torch.empty(MiB // 4))
        torch.neg(model[0].weight.detach().view(-1)[: MiB // 4], out=staging[0])

    baseline = train(start(), steps=4)
    synced = train(start(), steps=12, sync=sync, sync_bytes=MiB)
    assert synced.above(baseline).overhead_allocated_bytes == synced.items["sync"] == MiB


def test_scratch_space_in_the_first_sync_is_seen():
    record = train(start(), steps=2, sync=lambda model: torch.empty(16 * MiB))
    assert record.peak_allocated_bytes == 6 * WEIGHT_BYTES + 2 * 4 + 64 * MiB


def test_tied_weights_count_once_and_the_model_stays_plain():
    model = nn.Sequential(nn.Embedding(100, 8, sparse=True), nn.Linear(8, 100, bias=False), nn.LazyLinear(3))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters())
    memory = start()
    memory.attach(model, [optimizer], lambda: 0)
    assert memory.parameter_bytes == 3200
    copy.deepcopy(optimizer)
    pickle.dumps(model[:2])
    model[0](torch.tensor([1, 1])).sum().backward()
    assert memory.record().items["gradients"] == 2 * (8 + 8 * 4)
    assert memory.findings() == []
    memory.close()
    assert not optimizer._optimizer_step_pre_hooks


def test_a_compiled_optimizer_step_is_not_broken_up():
    model = nn.Linear(10, 10)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    graphs = []
    step = torch.compile(optimizer.step, backend=lambda graph, inputs: graphs.append(graph) or graph)
    memory = start()
    memory.attach(model, [optimizer], lambda: 0)
    for index in range(5):
        memory.begin_step(index)
        model(torch.ones(10)).sum().backward()
        step()
        optimizer.zero_grad()
    memory.close()
    assert (len(graphs), memory.record().items["gradients"]) == (1, 400)


def test_calls_in_any_order_leave_nothing_behind():
    memory = MemoryMonitor(MemoryConfig(), torch.device("cpu"), rank=3, ranks_on_device=1)
    assert memory.record().process_bytes is None
    memory.bound()
    memory.end_step()
    record = memory.record()
    assert (record.rank, record.peak_allocated_bytes) == (3, None)
    assert sum(record.items.values()) == record.process_bytes
    memory.begin_step(0)
    memory.begin_step(1)
    with pytest.raises(KeyError), memory.syncing():
        raise KeyError
    memory.close()
    memory.end_step()
    memory.close()
    assert _get_current_dispatch_mode_stack() == []


def test_a_failure_in_measuring_is_a_finding(monkeypatch):
    monkeypatch.setattr(cpu_meter, "read_resident", lambda: 1 / 0)
    memory = start()
    record = train(memory, steps=4)
    assert (record.process_bytes, record.items["parameters"]) == (None, 2 * WEIGHT_BYTES)
    assert [finding.kind for finding in memory.findings()] == ["measurement"]


def test_the_gpu_settings_are_reported_not_to_apply():
    memory = start(limit=1.0, preallocate=0.5, cache_fraction=0.8)
    assert [finding.message for finding in memory.findings()] == [
        "memory.preallocate=0.5 does not apply on CPU, and had no effect.",
        "memory.cache_fraction=0.8 does not apply on CPU, and had no effect.",
    ]
    record = memory.record()
    assert (record.limit_bytes, record.preallocated_bytes) == (psutil.virtual_memory().total, None)


def test_a_limit_below_the_interpreter_is_refused_at_start():
    with pytest.raises(ConfigError, match=r"memory.limit=10MiB is below .* Raise it to \d+MiB"):
        start(limit="10MiB")


def pass_the_limit():
    limit = f"{psutil.Process().memory_info().rss // MiB + 100}MiB"
    memory = start(limit=limit)
    memory.begin_step(0)
    memory.end_step()
    memory.begin_step(1)
    torch.ones(200 * MiB, dtype=torch.uint8)
    memory.end_step()
    with pytest.raises(PacelineError, match=f"memory.limit={limit} allows .* lower data.batch_size"):
        memory.begin_step(2)
    memory.close()
    return memory.record().process_bytes - start(limit=limit).record().process_bytes


def test_a_peak_above_the_limit_stops_this_run_and_not_the_next(cpu):
    assert cpu(pass_the_limit) == [pytest.approx(200 * MiB, abs=20 * MiB)]

"""The op-level meter counts the right bytes, and changes nothing about the code that it watches."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from paceline.memory.tensor_meter import TensorMeter


@pytest.fixture
def meter():
    meter = TensorMeter(torch.device("cpu"))
    yield meter
    meter.stop()
    assert meter.error is None
    assert _get_current_dispatch_mode_stack() == []


class OpLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_counts_storages_until_they_are_freed(meter):
    meter.start()
    a = torch.ones(1000)
    b = (a + a) * a
    view = b[:10]
    assert (meter.live_bytes, meter.peak_bytes) == (8000, 12000)
    meter.stop()
    del a, b
    assert meter.live_bytes == 4000
    del view
    assert (meter.live_bytes, meter.peak_bytes) == (0, 12000)


def test_views_and_updates_of_older_tensors_are_not_allocations(meter):
    older = torch.ones(1000)
    meter.start()
    kept = [older.view(10, 100).t(), older.add_(1), older.detach(), *older.split(10)]
    assert meter.peak_bytes == 0
    meter.include(kept)
    assert meter.live_bytes == 4000


def test_counts_literals_resizes_and_sparse_tensors_but_not_other_devices(meter):
    meter.start()
    literal = torch.tensor([1.0, 2.0])
    assert meter.live_bytes == 8
    literal.resize_(100)
    assert meter.live_bytes == 400
    kept = [torch.eye(10).to_sparse(), torch.empty(10**6, device="meta")]
    assert meter.live_bytes == 400 + 10 * (2 * 8 + 4)
    del kept


def test_counts_what_autograd_saves(meter):
    x = torch.ones(1000, requires_grad=True)
    meter.start()
    loss = x.exp().exp().sum()
    assert meter.live_bytes == 8004
    loss.backward()
    assert meter.live_bytes == 4004


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


MODELS = {
    "transformer": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), (4, 9, 32)),
    "conv": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)),
        (4, 3, 12, 12),
    ),
    "lstm": (lambda: Recurrent(16, 24, num_layers=2, dropout=0.1), (7, 4, 16)),
}


def train(model, shape, bf16):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(torch.randn(shape)).float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("name", "bf16"), [*((name, False) for name in MODELS), ("transformer", True)])
def test_training_is_bit_identical(meter, name, bf16):
    build, shape = MODELS[name]
    model = build()
    plain = train(copy.deepcopy(model), shape, bf16)
    meter.start()
    metered = train(model, shape, bf16)
    meter.stop()
    torch.testing.assert_close(metered, plain, rtol=0, atol=0)


def test_a_function_compiles_once_whether_or_not_the_meter_runs(meter):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    compiled = torch.compile(lambda x: (x @ x).sin(), backend=backend, fullgraph=True)
    x = torch.ones(10, 10)
    meter.start()
    compiled(x)
    compiled(x)
    meter.stop()
    assert torch.equal(compiled(x), (x @ x).sin())
    assert (len(graphs), len(calls), meter.peak_bytes) == (1, 3, 800)


def test_function_transforms_and_higher_order_ops_run(meter):
    x = torch.ones(3, 4)
    meter.start()
    assert torch.equal(torch.vmap(torch.func.grad(lambda row: row.square().sum()))(x), 2 * x)
    assert torch.equal(torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)), x + 1)


def test_starts_and_stops_out_of_step_with_a_users_mode(meter):
    with OpLog() as outer:
        meter.start()
        kept = torch.ones(10)
    with OpLog() as inner:
        meter.stop()
        kept.neg()
    assert (outer.ops, inner.ops) == ([torch.ops.aten.ones.default], [torch.ops.aten.neg.default])
    assert meter.peak_bytes == 40


def test_a_users_profiler_still_sees_ops(meter):
    meter.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.ones(10, 10).mm(torch.ones(10, 10))
    assert "aten::mm" in {event.name for event in profile.events()}
    assert meter.peak_bytes == 1200


def test_can_be_stopped_from_another_thread(meter):
    meter.start()
    thread = threading.Thread(target=meter.stop)
    thread.start()
    thread.join()
    torch.ones(10)
    assert meter.peak_bytes == 0


def test_a_failure_in_counting_leaves_the_op_alone(meter, monkeypatch):
    monkeypatch.setattr(meter, "_follow", lambda storage: 1 / 0)
    meter.start()
    assert torch.ones(3).sum() == 3
    assert isinstance(meter.error, ZeroDivisionError)
    meter.error = None

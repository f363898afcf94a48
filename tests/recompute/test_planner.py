"""The simulator against the real tape, and the planner against every possible choice."""

import itertools
import random

import pytest
import torch
from torch import nn

from architectures import ARCHITECTURES
from budgeted import WIDTH, loss_of, make_model
from paceline.memory.tensor_meter import TensorMeter
from paceline.recompute import milp
from paceline.recompute.executor import CompiledPlan, PlanExecutor
from paceline.recompute.gauge import Gauge
from paceline.recompute.planner import Planner
from paceline.recompute.review import estimate_optimizer_memory
from paceline.records.memory import Start
from taping import CPU


def metered(model, loss_fn, plan=None, budget_bytes=2**40, examples=1):
    """The peak of one pass, and its trace if it has no plan."""
    model.zero_grad()
    torch.manual_seed(0)
    meter = TensorMeter(CPU)
    executor = PlanExecutor(Gauge(CPU, meter), budget_bytes)
    executor.follow(CompiledPlan(plan), 0) if plan else executor.explore()
    meter.start()
    executor.begin()
    with executor.tape.recording():
        loss = loss_fn(model)
    loss.backward()
    trace = executor.tracer and executor.tracer.trace(
        "site", examples, Start(0, 0, 0), [*model.parameters(), *model.buffers()]
    )
    executor.close(has_failed=False)
    assert not executor.has_diverged
    return meter.peak_bytes, trace


def residual(depth, examples=1024):
    batch = torch.randn(examples, WIDTH)
    return make_model(depth), lambda model: loss_of(model, batch)


@pytest.mark.parametrize(
    "name", ["residual", "SqueezeNet", "GPT-2", "Llama", "in place", "norms", "custom function"]
)
@pytest.mark.heavy
def test_the_simulator_bounds_the_real_peak_of_random_plans_closely(name, monkeypatch):
    model, loss_fn = residual(4) if name == "residual" else ARCHITECTURES[name]()
    planner, chance = Planner(metered(model, loss_fn)[1]), random.Random(0)
    monkeypatch.setattr(planner, "curve", list)
    for share in (0, 0.1, 0.3, 0.6, 1):
        outcome = planner.simulator.run(
            frozenset(v for v in planner.simulator.choices if chance.random() < share)
        )
        peak_bytes = metered(model, loss_fn, planner.plan(outcome))[0]
        assert 0.97 * outcome.peak_bytes - 256 <= peak_bytes <= outcome.peak_bytes + 64, share


def test_a_trace_does_not_depend_on_what_the_guard_evicts():
    model, loss_fn = residual(6)
    plain_bytes, free = metered(model, loss_fn)
    peak_bytes, evicting = metered(model, loss_fn, budget_bytes=plain_bytes // 3)
    assert peak_bytes <= plain_bytes // 3
    assert (evicting.floor, evicting.values, evicting.events) == (free.floor, free.values, free.events)


def test_the_guard_leaves_room_for_an_op_whose_size_it_cannot_foresee():
    @torch.library.custom_op("paceline_tests::widened", mutates_args=())
    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.repeat(1, 6)

    def loss_fn(model):
        hidden = model(batch)
        return hidden.sum() * widened(hidden.detach()).sum()

    model, batch = make_model(6), torch.randn(1024, WIDTH)
    budget_bytes = metered(model, loss_fn)[0] // 2
    assert metered(model, loss_fn, budget_bytes=budget_bytes)[0] <= budget_bytes


def test_the_planner_finds_the_best_of_all_choices():
    layers = [each for width in (96, 32, 128, 64) for each in (nn.LazyLinear(width), nn.GELU())]
    model, batch = nn.Sequential(*layers, nn.Softmax(1)), torch.randn(4096, 16)
    model(batch)
    trace = metered(model, lambda model: model(batch).square().mean())[1]
    simulator = Planner(trace).simulator
    subsets = (itertools.combinations(simulator.choices, size) for size in range(len(simulator.choices) + 1))
    outcomes = [simulator.run(frozenset(kept)) for kept in itertools.chain(*subsets)]
    peaks = sorted({outcome.peak_bytes for outcome in outcomes})
    assert len(outcomes) >= 256 and Planner(trace).lowest().peak_bytes == peaks[0]
    assert Planner(trace).cheapest(peaks[0] - 1) is None
    for target_bytes in peaks[:: len(peaks) // 5]:
        found = Planner(trace).cheapest(target_bytes)
        assert found.peak_bytes <= target_bytes
        assert found.time <= 1.02 * min(each.time for each in outcomes if each.peak_bytes <= target_bytes)


def test_highs_alone_comes_close():
    planner = Planner(metered(*residual(6))[1])
    target_bytes = int(0.6 * planner.plain.peak_bytes)
    solved = planner.simulator.run(milp.solve(planner.simulator, target_bytes, limit_s=20))
    assert solved.peak_bytes <= 1.1 * target_bytes
    assert solved.time <= 1.2 * planner.cheapest(target_bytes).time


def test_the_curve_falls_in_memory_as_it_rises_in_time():
    planner = Planner(metered(*residual(6))[1])
    peaks, _, times = zip(*planner.curve(), strict=True)
    assert len(peaks) > 4 and (peaks[0], times[0]) == (planner.plain.peak_bytes, 0)
    assert all(a > b for a, b in itertools.pairwise(peaks)) and list(times) == sorted(times)


def test_two_small_traces_give_a_large_one():
    small, large, full = (metered(*residual(3, size), examples=size)[1] for size in (2, 4, 512))
    assert small.is_like(large)
    predicted, real = Planner(large.towards(small, 512)), Planner(full)
    assert predicted.plain.peak_bytes == pytest.approx(real.plain.peak_bytes, rel=0.005)
    assert predicted.lowest().peak_bytes == pytest.approx(real.lowest().peak_bytes, rel=0.02)


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda parameters: torch.optim.AdamW(parameters, foreach=True, amsgrad=True),
        lambda parameters: torch.optim.AdamW(parameters, fused=True),
        lambda parameters: torch.optim.RMSprop(parameters, centered=True),
    ],
)
def test_an_optimizers_memory_is_foreseen_without_touching_it(make):
    model, loss_fn = residual(2, 8)
    optimizer, meter = make(model.parameters()), TensorMeter(CPU)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loss_fn(model).backward()
    estimate = estimate_optimizer_memory(optimizer)
    assert not optimizer.state and torch.equal(model[0].inner[0].weight, make_model(2)[0].inner[0].weight)
    meter.start()
    optimizer.step()
    meter.stop()
    assert estimate.state_bytes == pytest.approx(meter.live_bytes, rel=0.01)
    assert sum(estimate) == pytest.approx(meter.peak_bytes, rel=0.01)

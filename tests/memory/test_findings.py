"""Each finding, with its fault planted and without."""

import os
import re
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import forked_trials
import paceline
import toy
from jobs import ROOT

MiB = 2**20


def block(run, mib):
    return torch.empty(int(mib * MiB), dtype=torch.uint8, device=run.device)


def train(plant=None, steps=12, **settings):
    """A healthy run, but for what `plant(run, model, batch, loss, kept)` does after each step."""
    with toy.new_run(sync=paceline.Average(every=4, check_finite=False), **settings) as run:
        model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 4)).to(run.device)
        run.attach(model, optimizer := torch.optim.AdamW(model.parameters()))
        kept = []
        for batch in run.batches(torch.ones(8 + 7 * (step % 3), 256) for step in range(steps)):
            optimizer.zero_grad()
            loss = model(batch).sum()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
            if plant:
                plant(run, model, batch, loss, kept)
        run.evaluate(lambda batch: {"sum": model(batch).sum()}, torch.ones(4, 256))


def findings(tmp_path):
    return {
        (each["kind"], each["rank"]): each["message"]
        for each in toy.read(tmp_path, "memory.json")["warnings"]
    }


def _stray(run, *_):
    torch.zeros(1, device="cuda:0")


def _keep_a_block(run, model, batch, loss, kept):
    kept.append(block(run, 0.25))


def _keep_the_loss(run, model, batch, loss, kept):
    kept.append(loss)


def _keep_the_last_three(run, model, batch, loss, kept):
    kept[:] = [*kept[-2:], block(run, 0.25)]


def _leak_late(run, model, batch, loss, kept):
    if run.steps > 5:
        kept.append(block(run, 8).fill_(1))


def _fill_the_cache(run, *_):
    for mib in (200, 300, 400) if run.steps == 2 else ():
        block(run, mib)


def _fragment(run, model, batch, loss, kept):
    if run.steps == 2:
        kept += [block(run, 2) for _ in range(300)][::10]
    if run.steps > 2:
        block(run, 600)


def _use_what_is_reserved(run, *_):
    block(run, 1400)


def _score_with_gradients(run, model, batch, *_):
    if run.steps == 5:
        model.eval()
        model(batch).sum().item()
        model.train()


def _enable_gradients_in_evaluate(run, model, batch, *_):
    if run.steps == 5:
        run.evaluate(torch.enable_grad()(lambda batch: {"sum": model(batch).sum().item()}), iter([batch]))


def _score_properly(run, model, batch, *_):
    model.eval()
    with torch.no_grad():
        model(batch)
    torch.autograd.grad(model(inputs := batch.clone().requires_grad_()).sum(), inputs)
    model.train()


def _burden_rank_1(run, *_):
    block(run, 1 + 100 * run.rank)


BOTH = (0, 1)
PLANTED = [
    (_stray, {}, "stray_context", (1,), "a context of 302.0 MiB on GPU 0"),
    (_keep_a_block, {}, "leak", BOTH, "Tensors grow by 2"),
    (_fill_the_cache, {}, "cache", BOTH, "memory.cache_fraction"),
    (_fragment, {}, "fragmentation", BOTH, "expandable_segments:True"),
    (
        None,
        {"memory": {"preallocate": "2GiB"}},
        "preallocation",
        BOTH,
        "1.6 GiB of that is memory.preallocate",
    ),
    (_score_with_gradients, {}, "evaluation_gradients", BOTH, "torch.no_grad()"),
    (_enable_gradients_in_evaluate, {}, "evaluation_gradients", BOTH, "torch.no_grad()"),
    (_burden_rank_1, {}, "unequal_ranks", (1,), "Most of the difference is activations"),
]


@pytest.mark.parametrize(
    ("plant", "settings", "kind", "ranks", "words"), PLANTED, ids=[p[2] for p in PLANTED]
)
def test_a_planted_fault_is_the_only_finding(sim, tmp_path, plant, settings, kind, ranks, words):
    sim(train, 2, plant, 30, values=False, **settings)
    found = findings(tmp_path)
    assert set(found) == {(kind, rank) for rank in ranks}
    assert all(words in message for message in found.values()), found


@pytest.mark.parametrize(
    ("plant", "settings"),
    [
        (None, {}),
        (None, {"backend": "gloo", "device": "cuda:0"}),
        (_keep_the_last_three, {}),
        (_score_properly, {}),
        (_use_what_is_reserved, {"memory": {"preallocate": "2GiB"}}),
    ],
)
def test_a_healthy_run_has_no_finding_and_little_that_is_unexplained(sim, tmp_path, plant, settings):
    sim(train, 2, plant, 30, values=False, **settings)
    assert findings(tmp_path) == {}
    for record in toy.read(tmp_path, "memory.json")["ranks"]:
        assert record["items"]["other"] < 0.02 * record["process_bytes"]


def test_kept_losses_are_a_leak_on_a_gpu(cuda, tmp_path):
    cuda(train, 1, _keep_the_loss, 200, values=False)
    assert 400 <= int(re.search(r"(\d+) bytes per step", findings(tmp_path)["leak", 0])[1]) <= 800


@pytest.mark.parametrize(("plant", "size"), [(_keep_a_block, MiB // 4), (_leak_late, 8 * MiB)])
def test_a_leak_on_cpu_is_found_with_its_size(cpu, tmp_path, plant, size):
    cpu(train, 1, plant, 40)
    (message,) = findings(tmp_path).values()
    assert int(re.search(r"(\d+) bytes per step", message)[1]) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("plant", [None, _keep_the_last_three, _score_properly])
def test_a_healthy_run_on_cpu_has_no_finding(cpu, tmp_path, plant):
    cpu(train, 2, plant, 40)
    assert findings(tmp_path) == {}


def _fill_a_cache_for_ten_steps(run, model, batch, loss, kept):
    if run.steps < 10:
        kept += [block(run, 0.25), loss]


def _reuse_a_buffer(run, model, batch, loss, kept):
    """As DistributedDataParallel does with the buckets that it rebuilds in its second step."""
    if run.steps == 1:
        kept.append(torch.empty(512, 256, device=run.device))
    for buffer in kept:
        torch.mul(model[0].weight.grad, 0.5, out=buffer)


@pytest.mark.process
@pytest.mark.parametrize("platform", ["cpu", "sim"])
@pytest.mark.parametrize("plant", [_fill_a_cache_for_ten_steps, _reuse_a_buffer])
def test_a_rise_that_ends_is_no_leak(request, tmp_path, platform, plant):
    request.getfixturevalue(platform)(train, 1, plant, 40)
    assert findings(tmp_path) == {}


def _sum_the_losses(run, model, batch, loss, kept):
    if not kept:
        kept.append(torch.zeros(()))
    kept[0] += loss


@pytest.mark.parametrize("plant", [_keep_the_loss, _sum_the_losses])
def test_kept_losses_are_a_leak_on_cpu(cpu, tmp_path, plant):
    cpu(train, 1, plant, 40)
    assert set(findings(tmp_path)) == {("leak", 0)}


def _train_in_passes(habit):
    with toy.new_run(sync=paceline.NoSync()) as run:
        frozen, head = nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 4)
        model = nn.Sequential(frozen, head).to(run.device)
        run.attach(model, torch.optim.SGD(head.parameters()))
        kept = []
        for _ in run.epochs(8):
            rows = range(1000, 13_000, 1000) if habit == "sorted batches" else [8] * 12
            for batch in run.batches(torch.ones(count, 256) for count in rows):
                frozen.train(habit != "a frozen part in eval mode")
                run.step(lambda batch: model(batch).sum(), batch)
                if habit == "keeps within a pass":
                    kept.append(block(run, 8))
            kept = [*kept, block(run, 32)] if habit == "keeps after each pass" else []


@pytest.mark.parametrize(
    "habit", ["keeps within a pass", "keeps after each pass", "sorted batches", "a frozen part in eval mode"]
)
def test_growth_over_passes_is_told_from_habits_that_are_harmless(sim, tmp_path, habit):
    sim(_train_in_passes, 1, habit, values=False)
    assert set(findings(tmp_path)) - {("cache", 0)} == ({("leak", 0)} if "keeps" in habit else set())


def _score_late_with_gradients(run, model, batch, *_):
    time.sleep(0.001)
    if run.steps == 900:
        model.eval()
        model(batch)
        model.train()


def test_an_evaluation_between_steps_that_are_only_sampled_is_seen(cpu, tmp_path):
    cpu(train, 1, _score_late_with_gradients, 1000)
    assert set(findings(tmp_path)) == {("evaluation_gradients", 0)}


def _export(run, model, batch, *_):
    if run.steps == 5:
        torch.jit.trace(model.eval(), batch)
        model.train()


def test_tracing_a_model_for_export_is_no_evaluation_with_gradients(cpu, tmp_path):
    cpu(train, 1, _export)
    assert findings(tmp_path) == {}


def _score_after_the_loop():
    with toy.new_run() as run:
        model, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(0, 3)):
            run.step(loss_fn, batch)
        model.eval()
        loss_fn(batch)


def test_gradients_left_on_after_the_loop_are_noticed(cpu, tmp_path):
    cpu(_score_after_the_loop)
    assert set(findings(tmp_path)) == {("evaluation_gradients", 0)}


def beside_a_neighbour(mib, work, *arguments, **settings):
    """Of two processes, the second only holds memory on GPU 0."""
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
    if rank == 1:
        held = torch.empty(mib * MiB, dtype=torch.uint8, device="cuda:0")
        Path("ready").touch()
        time.sleep(60)
        return held
    while not Path("ready").exists():
        time.sleep(0.01)
    return work(*arguments, **settings)


@pytest.mark.parametrize("env", [{}, {"GPUSIM_PID_OFFSET": 10**6}])
def test_another_process_on_the_card_is_named(sim, tmp_path, env):
    sim.outcomes(beside_a_neighbour, 2, 1000, train, until=[0], values=False, env=env)
    found = findings(tmp_path)
    assert {kind for kind, _ in found} - {"nvml"} == {"other_process"}
    assert "with 1.3 GiB" in found["other_process", 0]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"GPUSIM_PID_OFFSET": 10**6}, "as in a container"),
        ({"GPUSIM_NO_PROC_MEM": 1}, "what the device's use grew by"),
        ({"GPUSIM_NVML": "absent"}, "only the allocator's counters"),
        ({"GPUSIM_MIG": 1}, None),
    ],
)
def test_what_nvml_cannot_give_is_named_with_the_method_used(sim, tmp_path, env, words):
    sim(train, 2, values=False, env=env)
    found = findings(tmp_path)
    assert set(found) == ({("nvml", 0), ("nvml", 1)} if words else set())
    assert all(words in message for message in found.values())


@pytest.mark.slow
def test_the_lstms_fourfold_memory_is_put_down_to_preallocation(sim, tmp_path):
    overrides = ["run_dir=run", "memory.preallocate=0.95", "sync.check_finite=false", "epochs=1"]
    overrides += ["data.examples=2000", "data.length=8"]
    ended = sim.outcomes(
        forked_trials.run_as_main, 2, ROOT / "examples/train_lstm.py", *overrides, values=False
    )
    assert [each.exit_code for each in ended] == [0, 0], ended
    report, found = toy.read(tmp_path, "memory.json"), findings(tmp_path)
    assert set(found) == {("preallocation", 0), ("preallocation", 1)}
    assert "times the baseline's" in found["preallocation", 0] and "memory.preallocate" in ended[0].output
    for record in report["ranks"]:
        assert record["process_bytes"] > 4 * report["baseline"]["process_bytes"]
        assert record["items"]["cache"] > 0.95 * record["overhead_process_bytes"]
        assert record["items"]["other"] < 0.02 * record["process_bytes"]

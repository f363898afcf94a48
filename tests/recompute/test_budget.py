"""memory.budget in a run: the peak stays under it from the first step on, and the results keep their bits."""

import contextlib
import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import paceline
from architectures import Swish
from budgeted import (
    EXAMPLES,
    WIDTH,
    batches,
    beside_plain,
    loss_of,
    make_model,
    refusal,
    train,
    with_own_loop,
    with_run_step,
    without_paceline,
)
from economy import count_every_run, expect_many_runs, plan_hastily
from paceline.recompute import plan_cache
from paceline.recompute.tape import Tape
from paceline.settings import MiB
from taping import differences

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def hasty_plans(monkeypatch):
    plan_hastily(monkeypatch.setattr)


def assert_kept(plain, budgeted):
    assert differences(plain.state, budgeted.state) == []
    assert budgeted.peak_bytes <= budgeted.record["budget_bytes"] < plain.peak_bytes
    assert budgeted.warnings == []


def accumulating(run, model, optimizer, source):
    losses = []
    for batch in run.batches(source):
        with run.forward():
            loss = loss_of(model, batch)
        loss.backward()
        losses.append(loss.detach())
        if run.steps % 2:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def two_forward_passes(run, model, optimizer, source):
    losses = []
    for batch in run.batches(source):
        with run.forward():
            first = loss_of(model, batch[::2])
        with run.forward():
            loss = first + loss_of(model, batch[1::2])
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def with_an_unused_head(run, model, optimizer, source):
    losses = []
    for batch in run.batches(source):
        optimizer.zero_grad()
        with run.forward():
            outputs = model(batch)
            unused, loss = (outputs[:64] * 2).sin(), outputs.square().mean()
        loss.backward()
        optimizer.step()
        losses += [loss.detach(), unused.detach().sum()]
    return losses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loop": with_own_loop},
        {"precision": "bf16", "clip_norm": 0.5},
        {"loop": with_own_loop, "precision": "fp16", "sizes": [1024] * 4},
        {"data": {"micro_batch_size": 1200}},
        {"loop": accumulating, "sizes": [EXAMPLES] * 6},
        {"loop": two_forward_passes},
        {"loop": with_an_unused_head},
        {"sizes": [1500, 1024, 1500, 1400, 2048, 1, 700, 2048], "build": lambda: make_model().eval()},
    ],
    ids=["step", "own", "bf16", "fp16", "micro", "accumulating", "two passes", "unused head", "sizes vary"],
)
def test_the_peak_stays_under_the_budget_and_the_bits_stay(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, budgeted = beside_plain(0.55, device="cpu", **options)
    assert_kept(plain, budgeted)
    (choice,) = budgeted.record["recomputation"]
    assert choice["chosen"] in choice["curve"] and choice["chosen"][2] > 0


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path


def each_rule():
    count_every_run()
    expect_many_runs()
    rules = [
        *(
            paceline.Average(every=2),
            paceline.Gradient(),
            paceline.Easgd(every=2),
            paceline.Downpour(every=2),
        ),
        *(
            paceline.Diloco(every=2, warmup_steps=1),
            paceline.AsyncEasgd(every=2),
            paceline.AsyncDownpour(every=2),
        ),
    ]
    options = {"build": lambda: make_model(4), "sizes": [EXAMPLES] * 3}
    found = {}
    for rule in rules:
        plain = train(sync=rule, **options)
        found[rule.name] = plain, train("16MiB", sync=rule, run_dir=rule.name, **options)
    return found


@pytest.mark.slow
def test_every_rule_keeps_to_it_with_one_plan_on_all_ranks(cpu):
    first, second = cpu(each_rule, 2, timeout_s=180)
    for name in first:
        for plain, budgeted in (first[name], second[name]):
            assert budgeted.peak_bytes <= 16 * MiB < plain.peak_bytes, name
            assert name.startswith("async") or differences(plain.state, budgeted.state) == [], name
        chosen = [each[name][1].record["recomputation"][0]["chosen"][1:] for each in (first, second)]
        assert chosen[0] == chosen[1], name


def fused_loss(model, batch):
    """Its backward pass overwrites a tensor from which another one is made."""
    hidden = model[:3](batch) * 1
    return model[3:]((hidden + 1).sin() + Swish.apply(hidden)).square().mean()


def penalised_loss(model, batch):
    hidden = model[:5](batch).detach().requires_grad_()
    (slope,) = torch.autograd.grad(model[5:](hidden).sum(), hidden, create_graph=True)
    return slope.square().mean() + loss_of(model, batch)


@pytest.mark.parametrize("loss_fn", [loss_of, fused_loss, penalised_loss])
@pytest.mark.slow
def test_the_weights_equal_those_of_a_loop_with_no_run(here, loss_fn):
    def loop(run, model, optimizer, source):
        return [run.step(lambda batch: loss_fn(model, batch), batch) for batch in run.batches(source)]

    sizes = [EXAMPLES] * 6
    budgeted, plain = train("25MiB", loop, sizes), without_paceline(make_model, loss_fn, sizes)
    assert differences(plain, {name: budgeted.state[name] for name in plain}) == []
    assert budgeted.peak_bytes <= 25 * MiB and budgeted.record["recomputation"][0]["chosen"][2] > 0


def test_an_optimizer_may_step_inside_backward(here):
    def loop(run, model, optimizer, source):
        model[2].inner[0].weight.register_post_accumulate_grad_hook(
            lambda _: optimizer.step() or optimizer.zero_grad()
        )
        losses = []
        for batch in run.batches(source):
            with run.forward():
                loss = loss_of(model, batch)
            loss.backward()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return losses

    assert_kept(*beside_plain(0.6, loop=loop, sizes=[EXAMPLES] * 5))
    assert torch._C._len_torch_dispatch_stack() == 0


def test_a_side_output_does_not_keep_a_pass_open_outside_a_step(here):
    def loop(run, model, optimizer, source):
        def loss_fn(batch):
            hidden = model(batch)
            aside[:] = [(hidden * 2).sin()]
            return hidden.square().mean()

        aside = []
        return [run.step(loss_fn, batch) for batch in source]

    plain, budgeted = (train(budget, loop) for budget in (None, "16MiB"))
    assert differences(plain.state, budgeted.state) == [] and budgeted.peak_bytes <= 16 * MiB
    assert budgeted.record["recomputation"]


def test_a_retained_graph_is_named_in_the_refusal(here):
    def loop(run, model, optimizer, source):
        for batch in run.batches(source):
            with run.forward():
                loss = loss_of(model, batch)
            loss.backward(retain_graph=True)
            optimizer.step()

    assert "Leave out retain_graph=True" in refusal("20MiB", loop=loop)[0]


def test_a_function_transform_is_refused_with_the_way_out(here):
    def loop(run, model, optimizer, source):
        run.step(lambda batch: torch.func.grad(torch.sum)(batch).sum(), next(source))

    with pytest.raises(paceline.PacelineError, match=r"Use torch\.autograd\.grad"):
        train("1GiB", loop)


def test_the_measured_peak_is_the_plans(here):
    def loop(run, model, optimizer, source):
        for batch in run.batches(source):
            held_bytes = sum(4 * each.nbytes for each in model.parameters()) + batch.nbytes
            optimizer.zero_grad()
            with paceline.track_memory() as meter:
                loss = run.step(lambda batch: loss_of(model, batch), batch)
        peaks.append(meter.peak_bytes + held_bytes - sum(each.nbytes for each in model.parameters()))
        return [loss]

    peaks = []
    (choice,) = train("12MiB", loop).record["recomputation"]
    assert peaks[0] == pytest.approx(choice["chosen"][0], rel=0.02)
    assert peaks[0] > 11 * MiB


def test_the_scripts_code_runs_once_and_a_model_that_fits_gets_no_tape(here):
    def loop(run, model, optimizer, source):
        def loss_fn(batch):
            modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
            hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
            taped.append(any(isinstance(mode, Tape) for mode in modes) or hooks is not None)
            return loss_of(model, batch)

        return [run.step(loss_fn, batch) for batch in run.batches(source)]

    for budget, expected in (("1GiB", [True, False, False, False]), ("12MiB", [True] * 4)):
        taped = []
        train(budget, loop)
        assert taped == expected
    assert torch._C._len_torch_dispatch_stack() == 0


class Moody(nn.Module):
    """Its fourth and fifth steps take a branch with twice the layers."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = make_model(), 0

    def forward(self, hidden):
        self.calls += 1
        hidden = self.layers[:3](hidden)
        if self.calls in (4, 5):
            hidden = self.layers(hidden.tanh())
        return self.layers[3:](hidden[: 2048 if self.calls == 6 else 1536]).mean(0).expand_as(hidden)


def test_a_pass_that_leaves_its_plan_stays_under_the_budget(here):
    assert_kept(*beside_plain(0.3, build=Moody, sizes=[EXAMPLES] * 7))


def test_a_late_trace_equals_an_early_one(here):
    """After the early iterations no meter but the budget's own is running."""

    def lowest_bytes(sizes):
        with paceline.Run(paceline.Config(memory={"budget": "16MiB"})) as run:
            model = make_model()
            run.attach(model, optimizer := torch.optim.AdamW(model.parameters()))
            with_run_step(run, model, optimizer, batches(sizes))
        (record,) = json.loads((run.dir / "memory.json").read_text())["ranks"]
        return record["recomputation"][0]["curve"][-1][0]

    assert lowest_bytes([64] * 5 + [EXAMPLES] * 2) == pytest.approx(lowest_bytes([EXAMPLES] * 3), rel=0.005)


def test_a_lasting_change_is_planned_anew(here, caplog):
    def loop(run, model, optimizer, source):
        def loss_fn(batch):
            return loss_of(model, batch if run.steps < 3 else model[0](batch).detach())

        return [run.step(loss_fn, batch) for batch in run.batches(source)]

    caplog.set_level(logging.INFO, "paceline")
    train("12MiB", loop, sizes=[EXAMPLES] * 10, run_dir="run")
    assert Path("run/rank0.log").read_text().count("more FLOPs") == 2


def adversarial(budget):
    """The generator's graph waits while its critic steps."""
    with paceline.Run(paceline.Config(memory={"budget": budget})) as run, paceline.track_memory() as meter:
        model = nn.ModuleDict({"maker": make_model(5), "critic": make_model(2)})
        making, judging = (torch.optim.Adam(each.parameters()) for each in model.values())
        run.attach(model, making, judging)
        for real in run.batches(torch.randn(EXAMPLES, WIDTH) for _ in range(4)):
            judging.zero_grad()
            with run.forward():
                made = model.maker(torch.randn_like(real))
                loss = F.softplus(model.critic(made.detach())).mean() - model.critic(real).mean()
            loss.backward()
            judging.step()
            making.zero_grad()
            with run.forward():
                loss = -model.critic(made).mean()
            loss.backward()
            making.step()
    return model.state_dict(), meter.peak_bytes


def test_two_networks_with_two_optimizers(here):
    plain, plain_bytes = adversarial(None)
    budgeted, peak_bytes = adversarial(f"{plain_bytes // 2}B")
    assert differences(plain, budgeted) == []
    assert peak_bytes <= plain_bytes // 2


@pytest.mark.parametrize("loop", [with_run_step, with_own_loop])
@pytest.mark.slow
def test_a_refusal_names_a_budget_and_a_micro_batch_that_work(here, loop):
    def build():
        models.append(make_model())
        return models[-1]

    models = []
    message, lowest_bytes, micro = refusal("5MiB", loop=loop, build=build)
    assert message.startswith("memory.budget=5MiB cannot be met.")
    assert differences(dict(models[0].named_parameters()), dict(make_model().named_parameters())) == []
    assert train(lowest_bytes, loop).peak_bytes <= lowest_bytes
    assert refusal(0.85 * lowest_bytes, loop=loop)[1] == lowest_bytes
    assert train("5MiB", data={"micro_batch_size": micro}).peak_bytes <= 5 * MiB
    assert EXAMPLES // 8 < micro < EXAMPLES


def test_a_budget_below_the_optimizers_needs_is_refused_before_its_first_step(here):
    options = {"sizes": [4] * 3}
    message, lowest_bytes, micro = refusal("1MiB", **options)
    assert "optimizer's step alone" in message and micro is None
    assert 0.98 * lowest_bytes < train(lowest_bytes, **options).peak_bytes <= lowest_bytes


def test_a_later_batch_that_cannot_fit_goes_on_with_a_finding(here):
    plain, budgeted = (train(budget, sizes=[512, 512, 4096, 4096, 4096]) for budget in (None, "6MiB"))
    assert differences(plain.state, budgeted.state) == []
    assert budgeted.warnings == ["over_budget"]


def interrupted(budget, **options):
    def loop(run, model, optimizer, source):
        with_run_step(run, model, optimizer, source)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(budget, loop, run_dir="run", **options)
    return json.loads(Path("run/budget.json").read_text())


@pytest.fixture(scope="session")
def interrupted_folder(tmp_path_factory):
    """The folder of a run under 12 MiB, for tests to copy."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("interrupted")):
        interrupted("12MiB", device="cpu")
    return folder / "run"


@pytest.fixture(scope="session")
def plain_result(tmp_path_factory):
    return train(device="cpu", run_dir=tmp_path_factory.mktemp("plain"))


def plans_in_a_copy_of(folder):
    shutil.copytree(folder, "run")
    return json.loads(Path("run/budget.json").read_text())


def test_a_restart_and_a_smaller_batch_reuse_the_saved_plan(here, monkeypatch, interrupted_folder):
    saved = plans_in_a_copy_of(interrupted_folder)
    assert saved["format"] == 1 and saved["plans"][0]["dropped"]
    monkeypatch.setattr(plan_cache, "Planner", None)
    sizes = [EXAMPLES, EXAMPLES, 1000]
    assert_kept(train(sizes=sizes), train("12MiB", sizes=sizes, run_dir="run"))
    assert json.loads(Path("run/budget.json").read_text()) == saved


@pytest.mark.parametrize("change", ["model", "budget", "drops", "truncated", "newer"])
@pytest.mark.slow
def test_a_stale_or_damaged_plan_costs_no_correctness(here, change, interrupted_folder, plain_result):
    if change == "model":
        saved = interrupted("12MiB", build=lambda: make_model(4))
    elif change == "budget":
        saved = interrupted("14MiB")
    else:
        saved = plans_in_a_copy_of(interrupted_folder)
    if change == "drops":
        saved["plans"][0]["dropped"] += [[op, 7] for op in range(-3, 999)]
    text = json.dumps(saved | {"format": 2} if change == "newer" else saved)
    Path("run/budget.json").write_text(text[:99] if change == "truncated" else text)
    assert_kept(plain_result, train("12MiB", run_dir="run"))


def test_an_error_in_a_step_leaves_nothing_installed(here):
    def loop(run, model, optimizer, source):
        def loss_fn(batch):
            loss = loss_of(model, batch)
            return loss if run.steps != 2 else loss + {}["missing"]

        losses = []
        for batch in run.batches(source):
            try:
                losses.append(run.step(loss_fn, batch))
            except KeyError:
                assert not any(
                    isinstance(each, Tape)
                    for each in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
                )
        return losses

    assert_kept(*beside_plain(0.55, loop=loop))


def test_a_mode_of_the_scripts_may_end_before_backward(here):
    def loop(run, model, optimizer, source):
        losses = []
        for batch in run.batches(source):
            optimizer.zero_grad()
            with torch.utils.flop_counter.FlopCounterMode(display=False) as counter, run.forward():
                loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach() + counter.get_total_flops())
        return losses

    assert_kept(*beside_plain(0.6, loop=loop))


def test_a_loop_that_ignores_the_budget_is_told(here, caplog):
    def loop(run, model, optimizer, source):
        for batch in run.batches(source):
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
        return [loss.detach()]

    assert train("12MiB", loop, run_dir="run").warnings == ["unused_setting", "over_budget"]
    assert (
        "memory.budget=12MiB has no effect on this loop. Put the forward pass in"
        in Path("run/rank0.log").read_text()
    )


@pytest.mark.parametrize("value", ["5", "0", "-1GiB", "lots", True])
def test_a_bad_budget_names_the_key(value):
    with pytest.raises(paceline.ConfigError, match=r"memory\.budget="):
        paceline.MemoryConfig(budget=value)


def compiled(backend):
    plan_hastily()

    def partly():
        model = make_model()
        model[0].compile(backend=backend)
        return model

    def wholly():
        model = make_model(2)
        model.compile(backend=backend)
        return model

    plain, budgeted = beside_plain(0.6, build=partly)
    whole_bytes = train(build=wholly).peak_bytes
    return (
        plain,
        budgeted,
        train(2 * whole_bytes, build=wholly).warnings,
        refusal(0.6 * whole_bytes, build=wholly),
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_compiled_regions_keep_their_tensors_and_the_rest_is_recomputed(cpu, backend):
    ((plain, budgeted, warnings, (message, *_)),) = cpu(compiled, 1, backend, timeout_s=300)
    assert_kept(plain, budgeted)
    assert warnings == []
    assert "Nothing that torch.compile has compiled is recomputed" in message

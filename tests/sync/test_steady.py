"""Gradient steps with no meeting. Each case is compared with the same steps on a stream, which do meet."""

import contextlib
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpusim
import paceline
import resuming
import toy
from economy import expect_many_runs
from paceline import _torch
from paceline.distributed.host_group import HostGroup
from paceline.sync.gradients import buckets
from paceline.sync.transports import gloo

STEPS, LATE = 14, 7


def _always_overlap():
    """Small models, and ranks that have no core to spare, would send their buckets after backward."""
    buckets.LEAST_BUCKET_BYTES, gloo._has_no_spare_core = 1, lambda _: False


def _count_gathers():
    gathers, gather = [], HostGroup.all_gather
    HostGroup.all_gather = lambda *arguments: gathers.append(None) or gather(*arguments)
    return gathers


class Sized:
    """A rank's own batches, with a length that is the same on all ranks."""

    def __init__(self, rank, count=STEPS):
        self.batches = list(toy.stream(rank, count))

    def __len__(self):
        return STEPS

    def __iter__(self):
        return iter(self.batches)


class Changing(nn.Module):
    """Every parameter gets one gradient in a step, until `habit` sets in."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, hidden, habit):
        layers = list(self.layers)
        if habit == "unused":
            del layers[2]
        if habit == "reordered":
            layers.reverse()
        for layer in layers:
            hidden = layer(hidden).tanh()
            if habit == "reentrant" and layer is layers[0]:
                hidden = checkpoint(layers[3], hidden, use_reentrant=True)
        return hidden


def _train(habit, who, is_sized, own_loop=False, **settings):
    """From step LATE on, the ranks in `who` have the habit."""
    with toy.new_run(run_dir=f"{habit}{who}{is_sized}", **settings) as run:
        model, missing, met = Changing().to(run.device), [], []
        # Weight decay and momentum tell a gradient of zero from none.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1)
        run.attach(model, optimizer)
        source = Sized(run.rank, LATE if habit == "short" and run.rank in who else STEPS)
        for batch in run.batches(source if is_sized else iter(source), count=lambda batch: len(batch[1])):
            own = habit if run.steps >= LATE and run.rank in who else None
            if own == "break":
                break

            def loss_fn(batch, own=own):
                losses = nn.functional.cross_entropy(model(batch[0], own), batch[1], reduction="none")
                counted = (batch[0][:, 0] > -0.5) & (own != "no tokens")
                if habit in ("tokens", "no tokens"):
                    return (losses * counted).sum() / counted.sum(), counted.sum()
                return losses.mean()

            batch, before = [each[:3] for each in batch] if own == "fewer" else batch, len(_GATHERS)
            if own_loop:
                optimizer.zero_grad()
                loss_fn(batch).backward()
                run.sync_gradients()
                optimizer.step()
            else:
                run.step(loss_fn, batch)
            met.append(len(_GATHERS) > before)
            missing.append([parameter.grad is None for parameter in model.parameters()])
        return toy.weights_of(model), missing, met


HABITS = [
    ("unused", (1,)),
    ("unused", (0, 1, 2)),
    ("reordered", (1,)),
    ("reentrant", (1,)),
    ("fewer", (0,)),
    ("tokens", (1,)),
    ("no tokens", (1,)),
    ("break", (1,)),
    ("short", (0,)),
]


def _train_each(habits, **settings):
    global _GATHERS
    expect_many_runs()
    _always_overlap()
    _GATHERS = _count_gathers()
    return [[_train(*case, is_sized, **settings) for is_sized in (True, False)] for case in habits]


def _check_each(by_rank, habits):
    for number, case in enumerate(habits):
        toy.assert_same(*(results[number][0][0] for results in by_rank))
        for (weights, missing, met), (expected, expected_missing, all_met) in (
            own[number] for own in by_rank
        ):
            torch.testing.assert_close(weights, expected, rtol=2e-5, atol=2e-5, msg=f"{case}: {{}}".format)
            assert missing == expected_missing, case
            assert not any(met[2:10]) and all(all_met), case


@pytest.mark.parametrize(
    ("world", "keys", "micro"),
    [(2, {"transport": "collective"}, None), (2, {"reduce": "sum"}, 3), (3, {"transport": "collective"}, 3)],
)
def test_a_habit_that_sets_in_late_gives_the_same_as_with_check_ins(cpu, world, keys, micro):
    settings = {"sync": paceline.Gradient(**keys), "data": {"micro_batch_size": micro}}
    _check_each(cpu(_train_each, world, HABITS, timeout_s=120, **settings), HABITS)


@pytest.mark.slow
@pytest.mark.parametrize(("reduce", "micro"), [("mean", None), ("sum", 5)])
def test_a_habit_that_sets_in_late_gives_the_same_over_nccl(cuda, reduce, micro):
    settings = {"sync": paceline.Gradient(reduce=reduce), "data": {"micro_batch_size": micro}}
    _check_each(cuda(_train_each, 2, HABITS, timeout_s=300, **settings), HABITS)


def test_an_own_loop_is_steady_on_gpus(cuda):
    habits = [("unused", (0, 1)), ("break", (0,))]
    _check_each(cuda(_train_each, 2, habits, own_loop=True, sync=paceline.Gradient()), habits)


def test_ranks_meet_again_from_the_period_after_an_irregular_step(cpu):
    for ((steady, _),) in cpu(_train_each, 2, HABITS[:1], sync=paceline.Gradient(transport="collective")):
        assert steady[2] == [True] * 2 + [False] * 8 + [True] * 4


def _two_optimizers():
    gathers = _count_gathers()
    with toy.new_run(sync=paceline.Gradient(every=100)) as run:
        model = nn.ParameterList(torch.zeros(size) for size in (2, 3))
        optimizers = [torch.optim.SGD([weight], lr=1.0) for weight in model]
        run.attach(model, *optimizers)
        for batch in run.batches(Sized(run.rank)):
            before = len(gathers)
            for which in (0, 0, 1) if run.steps == LATE else (0, 1):
                run.step(lambda _, which=which: model[which].sum() * 2 * run.rank, batch, optimizers[which])
            met = len(gathers) - before
        return [weight.unique().tolist() for weight in model], met


def test_two_optimizers_that_take_turns_are_steady_too(cpu):
    assert cpu(_two_optimizers, 2) == [([[-STEPS - 1], [-STEPS]], 0)] * 2


def _hang_until_the_run_has_failed(run):
    deadline_s = time.monotonic() + 30
    while not (run.dir / "summary.json").exists() and time.monotonic() < deadline_s:
        time.sleep(0.05)
    time.sleep(0.5)  # A rank writes the summary before it tells the others.


def _go_astray(fault, never_blocks=False):
    buckets.LEAST_BUCKET_BYTES = 1
    rule = paceline.Gradient(transport="collective", check_finite=not never_blocks)
    with toy.new_run(run_dir=fault, sync=rule, timeout_s=2 if fault == "stuck" else 20) as run:
        model = nn.ModuleList([Changing(), nn.Linear(6, 3)]).to(run.device)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in model]
        run.attach(model, *optimizers)
        if never_blocks:
            transport = run._runtime.sync.transport
            transport.start_sum = transport._all_gather = transport._reduce_scatter = lambda *_: []
        for batch in run.batches(Sized(run.rank)):
            own = fault if (run.rank, run.steps) == (1, LATE) else None
            optimizers[0].param_groups[0]["lr"] += own == "rate"
            model[0].layers[1].requires_grad_(own != "frozen")
            if own == "evaluate":
                run.evaluate(lambda batch: {"one": 1}, [batch])
            if own == "stuck":
                _hang_until_the_run_has_failed(run)
            if own == "break":
                break
            if own == "optimizer":
                run.step(lambda batch: model[1](batch[0]).sum(), batch, optimizers[1])
            factor = torch.nan if own == "nan" else 1
            run.step(
                lambda batch, factor=factor: model[0](batch[0], None).sum() * factor, batch, optimizers[0]
            )
        return run._runtime.coordinator.steady.exchanges


FAULTS = {
    "evaluate": f"rank 1 is in run.evaluate after {LATE} steps, but rank 0 is syncing gradients",
    "optimizer": "rank 0 syncs the gradients of optimizer 0 (672 bytes), but rank 1 those of optimizer 1",
    "frozen": "rank 1 trains other parameters than rank 0",
    "rate": "Rank 1 has another learning rate",
    "stuck": "Waited timeout_s=2 for rank 1",
    "nan": f"on rank 1 at step {LATE}",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rank_that_goes_astray_is_named(cpu, fault):
    toy.assert_all_fail(outcomes := cpu.outcomes(_go_astray, 2, fault), FAULTS[fault])
    assert not any("connection" in outcome.error for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["evaluate", "stuck", "nan"])
def test_a_rank_that_goes_astray_is_named_over_nccl(cuda, fault):
    toy.assert_all_fail(cuda.outcomes(_go_astray, 2, fault), FAULTS[fault], within_s=25)


def _run_after_a_later_run_failed():
    toy.train([2, 2], run_dir="first")
    with contextlib.suppress(paceline.PacelineError):
        _go_astray("evaluate")
    return toy.train([2, 2], run_dir="third")


@pytest.mark.slow
def test_a_process_can_run_again_after_a_steady_step_was_aborted_over_nccl(cuda):
    toy.assert_same(*cuda(_run_after_a_later_run_failed, 2))


def test_hosts_that_run_ahead_of_their_gpus_make_the_same_exchanges(sim):
    """Real collectives do not block the host, so rank 0 comes to the next meeting with some still queued."""
    first, second = sim(_go_astray, 2, "break", never_blocks=True, values=False)
    assert first == second > LATE - 2
    outcomes = sim.outcomes(_go_astray, 2, "evaluate", never_blocks=True, values=False)
    toy.assert_all_fail(outcomes, "rank 1 is in run.evaluate", "rank 0 is syncing gradients")


def _second_gradient_in_a_graph_of_the_same_size():
    _always_overlap()
    with toy.new_run(sync=paceline.Gradient(transport="collective")) as run:
        run.attach(model := Changing(), torch.optim.SGD(model.parameters(), lr=0.1))

        def loss_fn(batch):
            inner = model.layers[3] if run.steps == LATE else torch.sin
            hidden = checkpoint(inner, batch[0].requires_grad_(), use_reentrant=True)
            return model(hidden, None).sum()

        for batch in run.batches(Sized(run.rank)):
            run.step(loss_fn, batch)


def test_a_gradient_that_comes_too_late_for_a_steady_step_is_never_lost_in_silence(cpu):
    outcomes = cpu.outcomes(_second_gradient_in_a_graph_of_the_same_size, 2)
    toy.assert_all_fail(outcomes, "layers.3.weight got a second gradient", "use_reentrant=False")


def _unfreeze_61_tensors():
    """Python's own hash of a mask does not change by 61 bits in a row."""
    with toy.new_run(sync=paceline.Gradient(every=100, transport="collective")) as run:
        model = nn.ParameterList(torch.zeros(size) for size in [2**17] + [1] * 61)
        model[1:].requires_grad_(False)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
        for batch in run.batches(Sized(run.rank)):
            if run.steps == LATE:
                model.requires_grad_(True)
            run.step(lambda _: sum(weight.sum() for weight in model) * 2 * run.rank, batch)
            seen = model[5].item()
        return seen


def test_parameters_that_all_ranks_unfreeze_are_synced_from_that_step(cpu):
    assert cpu(_unfreeze_61_tensors, 2) == [LATE - STEPS] * 2


def _own_collective_in_backward():
    buckets.LEAST_BUCKET_BYTES = 1
    with toy.new_run(sync=paceline.Gradient()) as run:
        run.attach(model := Changing().to(run.device), torch.optim.SGD(model.parameters(), lr=0.1))
        model.layers[0].bias.register_hook(lambda gradient: torch.distributed.all_reduce(gradient.clone()))
        for batch in run.batches(Sized(run.rank)):
            if (run.rank, run.steps) == (0, LATE):
                run.log(norm=model.layers[0].weight.norm().item())
            run.step(lambda batch: model(batch[0], None).sum(), batch)
        return toy.weights_of(model)


def test_one_more_node_on_one_rank_keeps_the_order_of_nccl_calls(cuda):
    toy.assert_same(*cuda(_own_collective_in_backward, 2))


def lag_while_accumulating():
    with toy.new_run(sync=paceline.Gradient(every=100, transport="collective"), timeout_s=1.5) as run:
        run.attach(model := nn.ParameterList([torch.zeros(1)]), optimizer := torch.optim.SGD(model, lr=1.0))
        for _ in run.batches(Sized(run.rank)):
            (model[0].sum() * 2 * run.rank).backward()
            if 2 < run.steps < 12:
                time.sleep(0.3 * run.rank)
                continue
            run.sync_gradients()
            optimizer.step()
            optimizer.zero_grad()
        return model[0].item()


def test_a_rank_that_lags_but_trains_is_not_timed_out(cpu):
    assert cpu(lag_while_accumulating, 2) == [-STEPS] * 2


def _preempted_after_one_rank_ran_out():
    with toy.new_run(sync=paceline.Gradient(every=100)) as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(Sized(run.rank, 5 if run.rank == 2 else STEPS)):
            run.step(loss_fn, batch)
            if (run.rank, run.steps) == (0, 8):
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(1)


@pytest.mark.slow
def test_a_preemption_is_saved_while_an_idle_rank_waits(cpu, tmp_path):
    cpu.outcomes(_preempted_after_one_rank_ran_out, 3)
    assert toy.read(tmp_path, "summary.json")["status"] == "preempted"
    assert len(resuming.names_in(tmp_path / "run")) == 1


def _skipping_a_layer(run):
    model = Changing()
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for _ in run.epochs(2):
        for batch in run.batches(resuming.DATA):
            habit = "unused" if run.steps in (3, 8) else None
            run.step(lambda batch, habit=habit: model(batch[0], habit).square().mean(), batch)
    return {"weights": toy.weights_of(model)}


def _resume_in_tiny_buckets():
    buckets.LEAST_BUCKET_BYTES = 1
    rule = paceline.Gradient(every=3, transport="collective", compress="int8")
    return resuming.from_each_checkpoint(_skipping_a_layer, sync=rule)


def test_a_resumed_run_meets_at_the_same_steps_and_so_has_the_same_bits(cpu):
    resuming.assert_all_resume_exactly(cpu(_resume_in_tiny_buckets, 2))


def _gradients_of_each_kind(dtype):
    """The first two gradients are one piece of memory."""
    buckets.LEAST_BUCKET_BYTES = 1 if dtype != torch.float64 else 2**30
    with toy.new_run(sync=paceline.Gradient()) as run:
        shapes = [(3, 4, 2, 2)] * 2 + [(), (0,)]
        model = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)
        model.append(torch.zeros(3, 4, 2, 2, dtype=dtype).to(memory_format=torch.channels_last))
        model.append(torch.zeros(2, dtype=torch.complex64))
        run.attach(model.to(run.device), torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(_):
            pair = (model[0][None] + model[1][None]) * torch.ones_like(model[0])
            rest = model[2] + model[3].sum() + model[4].sum() + model[5].real.sum()
            return (pair.sum() + rest) * 3 * run.rank

        for batch in run.batches(Sized(run.rank)):
            run.step(loss_fn, batch)
        return {complex(value) for weight in model for value in weight.grad.flatten().tolist()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_gradients_of_each_kind_are_summed_in_place_over_nccl(cuda, dtype):
    for found in cuda(_gradients_of_each_kind, 3, dtype):
        assert [abs(value - 3) < 1e-6 for value in found] == [True] * len(found) and found


def _one_odd_gradient(dtype, value):
    with toy.new_run(run_dir=f"{dtype}-{value}", sync=paceline.Gradient()) as run:
        model = nn.ParameterList(torch.zeros(3, dtype=dtype, device=run.device) for _ in range(2))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
        for batch in run.batches(Sized(run.rank)):
            factor = value if (run.rank, run.steps) == (1, LATE) else 1
            run.step(lambda _, factor=factor: model[0].sum() + model[1][2] * factor, batch)


@pytest.mark.parametrize(
    ("dtype", "large", "odd"), [(torch.bfloat16, 1e36, -torch.inf), (torch.float16, 6e4, torch.nan)]
)
def test_a_half_precision_gradient_may_be_large_but_must_be_finite_over_nccl(cuda, dtype, large, odd):
    cuda(_one_odd_gradient, 2, dtype, large)
    toy.assert_all_fail(cuda.outcomes(_one_odd_gradient, 2, dtype, odd), f"on rank 1 at step {LATE}")


def _nan_behind_a_busy_gpu(rule, where):
    with toy.new_run(sync=rule, checkpoint=resuming.every(6)) as run, contextlib.ExitStack() as stack:
        model, loss_fn = toy.attach(run)
        gpusim.stall(True)
        stack.callback(gpusim.stall, False)
        for batch in run.batches(Sized(run.rank)):
            is_due = (run.rank, run.steps) == (1, 6)
            run.step(
                lambda batch, is_due=is_due: loss_fn(batch) * (torch.nan if is_due and not where else 1),
                batch,
            )
            if is_due and where:
                model.state_dict()[where][0] = torch.nan


@pytest.mark.parametrize(
    ("rule", "where", "phrase"),
    [
        (paceline.Gradient(every=2), None, "A gradient held NaN or infinity on rank 1 at step 6"),
        (paceline.Diloco(every=1), "3.bias", "3.bias holds NaN or infinity on rank 1 at step 7"),
        (
            paceline.Average(every=1),
            "1.running_var",
            "1.running_var holds NaN or infinity on rank 1 at step 7",
        ),
    ],
)
def test_nan_that_has_spread_before_the_host_knew_is_traced_back_and_never_saved(
    sim, tmp_path, rule, where, phrase
):
    toy.assert_all_fail(sim.outcomes(_nan_behind_a_busy_gpu, 2, rule, where), phrase, within_s=30)
    assert resuming.names_in(tmp_path / "run") == ["step-00000006"]
    assert not (tmp_path / "run/model.safetensors").exists()


def test_torch_counts_nodes_and_passes_and_scales_while_it_checks():
    weight, passes, before = torch.ones(1, requires_grad=True), [], _torch.nodes_made()
    weight.register_hook(lambda _: passes.append(_torch.backward_pass_id()))
    loss = checkpoint(lambda inputs: inputs * weight, weight.sin(), use_reentrant=True)
    assert _torch.nodes_made() - before == 2
    loss.backward()
    assert len(set(passes)) == 2
    tensors, flag = [torch.tensor([2.0]), torch.tensor([4.0, torch.inf])], torch.zeros(())
    _torch.scale_and_check(tensors[:1], torch.tensor(0.5), flag)
    assert (tensors[0].item(), flag.item()) == (1, 0)
    _torch.scale_and_check(tensors, torch.tensor(0.5), flag)
    _torch.divide_each(tensors, torch.tensor(2.0))
    assert (tensors[1][0].item(), flag.item()) == (1, 1)
    assert not _torch.may_share_storage(tensors)
    assert _torch.may_share_storage([tensors[0][None]])

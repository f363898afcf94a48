"""sync=gradient: against DistributedDataParallel and one process, and in a user's own loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline
import toy
from test_cuda_path import _waits_by_step


def _beside_ddp(transport):
    with toy.new_run(sync=paceline.Gradient(transport=transport), clip_norm=0.5) as run:
        model = toy.make_model().to(run.device)
        twin = DistributedDataParallel(copy.deepcopy(model))
        optimizer, twin_optimizer = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, twin))
        run.attach(model, optimizer)
        for batch in run.batches(toy.stream(run.rank, 12)):
            run.step(lambda batch: toy.loss_of(model, batch), batch)
            twin_optimizer.zero_grad()
            toy.loss_of(twin, batch).backward()
            nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
            twin_optimizer.step()
        return [[p.detach().cpu() for p in each.parameters()] for each in (model, twin)]


@pytest.mark.parametrize("transport", ["shared", "collective"])
def test_two_ranks_match_ddp_bit_for_bit(cpu, transport):
    for ours, theirs in cpu(_beside_ddp, 2, transport):
        toy.assert_same(theirs, ours)


def test_two_gpus_match_ddp(cuda):
    for ours, theirs in cuda(_beside_ddp, 2, "auto"):
        toy.assert_near(ours, theirs)


def _tokens(rank):
    """Ranks differ in examples and in tokens, and rank 2 has no token that counts."""
    inputs, targets = toy.make_data(5 + rank, seed=rank).tensors
    return inputs, targets.masked_fill(torch.arange(5 + rank) < [1, 4, 7][rank], -100)


def _one_weighted_step(by_tokens, **settings):
    with toy.new_run(run_dir=f"run{by_tokens}", sync=paceline.Gradient(), **settings) as run:
        model = nn.Linear(6, 3).to(run.device)
        start = copy.deepcopy(model).cpu()
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))

        def loss_fn(batch):
            if by_tokens:
                counted = batch[1] >= 0
                losses = F.cross_entropy(model(batch[0]), batch[1].clamp(min=0), reduction="none")
                return (losses * counted).sum() / counted.sum(), counted.sum()
            return F.cross_entropy(model(batch[0]), batch[1].clamp(min=0))

        for batch in run.batches(iter([_tokens(run.rank)])):
            run.step(loss_fn, batch)
        inputs, targets = (
            torch.cat(parts) for parts in zip(*map(_tokens, range(run.world_size)), strict=True)
        )
        F.cross_entropy(start(inputs), targets if by_tokens else targets.clamp(min=0)).backward()
        return model.weight.detach().cpu(), (start.weight - start.weight.grad).detach()


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize("micro", [None, 2])
def test_weights_count_across_ranks_as_in_one_process(cpu, by_tokens, micro):
    for ours, whole in cpu(_one_weighted_step, 3, by_tokens, data={"micro_batch_size": micro}):
        toy.assert_near(ours, whole)


@pytest.mark.parametrize("micro", [None, 2])
def test_weights_on_the_gpu_count_across_ranks(cuda, micro):
    for ours, whole in cuda(_one_weighted_step, 3, True, data={"micro_batch_size": micro}):
        toy.assert_near(ours, whole)


def test_only_the_step_that_checks_the_micro_batches_waits_for_the_gpu(sim):
    settings = {"clip_norm": 1.0, "precision": "bf16", "data": {"micro_batch_size": 4}}
    assert sim(_waits_by_step, 2, paceline.Gradient(every=10), **settings) == [[1]] * 2


def _own_loop_with_experts():
    with toy.new_run(sync=paceline.Gradient()) as run:
        model = nn.ParameterDict({name: torch.zeros(2, 3).t() for name in ("a", "b", "never", "other")})
        first = torch.optim.SGD([model["a"], model["b"], model["never"]], lr=1.0)
        second = torch.optim.SGD([model["other"]], lr=1.0)
        run.attach(model, first, second)
        for _ in run.batches(iter(range(2))):
            for optimizer, name in ((first, "ab"[run.rank]), (second, "other")):
                optimizer.zero_grad()
                (model[name].sum() * (1 + run.rank)).backward()
                run.sync_gradients(optimizer)
                optimizer.step()
        return {name: p.unique().tolist() for name, p in model.items()}, model["never"].grad


def test_an_own_loop_with_two_optimizers_and_parameters_that_one_rank_uses(cpu):
    assert cpu(_own_loop_with_experts, 2) == [({"a": [-1], "b": [-2], "never": [0], "other": [-3]}, None)] * 2


def _uneven_with_a_schedule(counts):
    with toy.new_run(sync=paceline.Gradient(), precision="fp16") as run:
        model = toy.make_model().to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5))
        for epoch in run.epochs(2):
            for batch in run.batches(toy.stream(run.rank, counts[epoch][run.rank])):
                run.step(lambda batch: toy.loss_of(model, batch), batch)
        moments = [{key: t.cpu() for key, t in state.items()} for state in optimizer.state.values()]
        return toy.weights_of(model), moments, run.scaler.get_scale(), optimizer.param_groups[0]["lr"]


def _check_caught_up(results):
    toy.assert_same(*results)
    assert results[0][3] == 0.01 / 16


def test_ranks_that_ran_out_catch_up_on_optimizer_schedule_and_scale(cpu):
    _check_caught_up(cpu(_uneven_with_a_schedule, 3, [(0, 5, 2), (3, 1, 3)]))


def test_gpus_that_ran_out_catch_up(cuda):
    _check_caught_up(cuda(_uneven_with_a_schedule, 2, [(0, 5), (3, 1)]))


def _faulty_loop(fault, rule):
    with toy.new_run(sync=rule) as run:
        model = nn.ModuleList(nn.Embedding(4, 2, sparse=fault == "sparse") for _ in range(2)).to(run.device)
        optimizers = [torch.optim.SGD(table.parameters(), lr=0.1) for table in model]
        run.attach(model, *optimizers)
        for batch in run.batches(iter(torch.zeros(6, 2, dtype=torch.long))):
            which = run.rank if fault == "order" else 0
            spoilt = fault == "nan" and (run.rank, run.steps) == (1, 3)
            (model[which](batch).sum() * (torch.nan if spoilt else 1)).backward()
            optimizers[0].param_groups[0]["lr"] += run.rank * (fault == "rate")
            if fault != "forgotten":
                run.sync_gradients(optimizers[which])
            optimizers[which].step()


@pytest.mark.parametrize(
    ("fault", "world", "rule", "phrases"),
    [
        ("forgotten", 1, paceline.Gradient(), ["run.sync_gradients(optimizer)"]),
        ("forgotten", 2, paceline.Diloco(warmup_steps=2), ["run.sync_gradients(optimizer)"]),
        ("order", 2, paceline.Gradient(), ["optimizer 0", "rank 1 those of optimizer 1"]),
        ("rate", 2, paceline.Gradient(), ["Rank 1 has another learning rate"]),
        ("sparse", 2, paceline.Gradient(), ["0.weight has a sparse gradient"]),
        ("nan", 3, paceline.Gradient(), ["The gradient of 0.weight", "on rank 1 at step 3"]),
    ],
)
def test_a_fault_in_an_own_loop_is_named(cpu, fault, world, rule, phrases):
    toy.assert_all_fail(cpu.outcomes(_faulty_loop, world, fault, rule), *phrases)


def test_nan_on_one_gpu_is_traced_to_its_rank_and_step(cuda):
    toy.assert_all_fail(cuda.outcomes(_faulty_loop, 2, "nan", paceline.Gradient()), "on rank 1 at step 3")


def _nan_loss_under_fp16():
    with toy.new_run(sync=paceline.Gradient(), precision="fp16") as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 50)):
            run.step(lambda batch: loss_fn(batch) * (torch.nan if run.rank else 1), batch)


def test_a_rank_that_always_overflows_is_named(cpu):
    toy.assert_all_fail(cpu.outcomes(_nan_loss_under_fp16, 2), "on rank 1 at step 31")


def _accumulate_over_steps():
    with toy.new_run(sync=paceline.Gradient()) as run:
        model = nn.ParameterList([torch.zeros(1)])
        run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=1.0))
        for _ in run.batches(torch.zeros(size) for size in ([5, 1], [1, 1])[run.rank]):
            (model[0].sum() * 2 * run.rank).backward()
            if run.steps == 1:
                run.sync_gradients(optimizer)
                optimizer.step()
        return model[0].item()


def test_accumulated_gradients_are_weighted_by_all_their_examples(cpu):
    assert cpu(_accumulate_over_steps, 2) == [-4 * 2 / 8] * 2

"""Gradients that leave during backward. Each case is compared with syncing them after it."""

import copy
import io
import itertools
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpusim
import paceline
import resuming
import toy
from paceline._torch import shares_storage
from paceline.sync.gradients import buckets
from test_cuda_path import MiB, _waits_by_step, peak_alone, train_wide
from test_gradients import _beside_ddp, _check_caught_up, _uneven_with_a_schedule


def _in_tiny_buckets(function, *args, **keys):
    buckets.LEAST_BUCKET_BYTES = 1
    return function(*args, **keys)


def _gradient(**keys):
    return paceline.Gradient(transport="collective", **keys)


def test_two_ranks_match_ddp_bit_for_bit(cpu):
    for ours, theirs in cpu(_in_tiny_buckets, 2, _beside_ddp, "collective"):
        toy.assert_same(theirs, ours)


class Fickle(nn.Module):
    """Which parameters get gradients, and how often, depends on the rank and the step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.shared, self.unused, self.first = (nn.Linear(6, 6) for _ in range(4))
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, inputs, rank, step):
        hidden = self.first(inputs)
        if step > 1 and rank == step % 2:
            hidden = checkpoint(self.shared, hidden, use_reentrant=True)
        if step != 3:
            hidden = self.experts[(rank + step // 2) % 3](hidden)
        return self.last(self.shared(hidden).tanh())


def _train_fickle(counts, is_weighted, micro, reduce):
    results = []
    for least_bytes in (1, 2**30):
        buckets.LEAST_BUCKET_BYTES = least_bytes
        data = {"micro_batch_size": micro}
        with toy.new_run(run_dir=f"run{least_bytes}", sync=_gradient(reduce=reduce), data=data) as run:
            model, missing = Fickle().to(run.device), []
            # Weight decay and momentum tell a gradient of zero from none.
            run.attach(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, weight_decay=0.1))

            def loss_fn(batch, model=model):
                losses = nn.functional.cross_entropy(
                    model(batch[0], run.rank, run.steps), batch[1], reduction="none"
                )
                counted = batch[1] == 0
                return (
                    ((losses * counted).sum() / counted.sum(), counted.sum())
                    if is_weighted
                    else losses.mean()
                )

            for batch in run.batches(toy.stream(run.rank, counts[run.rank])):
                run.step(loss_fn, batch)
                missing.append([parameter.grad is None for parameter in model.parameters()])
            results.append((toy.weights_of(model), missing))
    return results


def _check_fickle(by_rank):
    toy.assert_same(*(early[0] for early, _ in by_rank))
    for early, late in by_rank:
        toy.assert_near(early[0], late[0])
        assert early[1] == late[1]


@pytest.mark.parametrize(
    "case", [((7, 7), False, None, "mean"), ((7, 2, 5), True, 3, "mean"), ((0, 7, 7), False, 3, "sum")]
)
def test_unused_reused_and_weighted_gradients_and_ranks_that_run_out(cpu, case):
    _check_fickle(cpu(_train_fickle, len(case[0]), *case))


def test_unused_reused_and_weighted_gradients_over_nccl(cuda):
    _check_fickle(cuda(_train_fickle, 3, (7, 2, 5), True, 5, "mean"))


def test_gpus_that_ran_out_catch_up_under_fp16(cuda):
    _check_caught_up(cuda(_in_tiny_buckets, 2, _uneven_with_a_schedule, [(0, 5), (3, 1)]))


def _gradient_behind_a_view():
    with toy.new_run(sync=_gradient()) as run:
        model = nn.ParameterList(torch.ones(2**17) for _ in range(2)).to(run.device)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(_):
            (hidden := model[0] * run.rank).register_hook(lambda _: time.sleep(0.2))
            return ((hidden[None] + model[1][None]) * torch.full_like(hidden, 4 * run.rank)).sum()

        for batch in run.batches(iter(range(2))):
            run.step(loss_fn, batch)
        return [parameter.grad.unique().tolist() for parameter in model]


def test_a_gradient_that_backward_still_reads_is_left_alone(cpu):
    assert cpu(_gradient_behind_a_view, 2) == [[[2], [2]]] * 2


def test_a_gradient_that_backward_still_reads_is_left_alone_on_gpus(cuda):
    assert cuda(_gradient_behind_a_view, 2) == [[[2], [2]]] * 2


def test_torch_tells_whether_a_storage_is_shared():
    layer, shared = nn.Linear(4, 4), []
    layer.weight.register_post_accumulate_grad_hook(lambda p: shared.append(shares_storage(p.grad)))
    layer(torch.ones(2, 4)).sum().backward()
    view = layer.weight.grad[0].detach()
    assert [*shared, shares_storage(view)] == [False, True]


def _seen_from_inside_backward(own_loop):
    """For each step: whether the last layer's gradient was the mean before the first layer had one."""
    with toy.new_run(sync=_gradient()) as run:
        model = nn.ParameterList(torch.ones(2**17) for _ in range(2)).to(run.device)
        run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.0))
        seen = []

        def look(_):
            time.sleep(0.05)  # After a pass that keeps its core busy, buckets wait for the next one's end.
            deadline = time.monotonic() + 10 * (run.steps > 0)
            while not (is_mean := bool(model[1].grad.eq(2).all())) and time.monotonic() < deadline:
                time.sleep(0.01)
            seen.append(is_mean)

        def loss_fn(_):
            (hidden := model[0] * 1).register_hook(look)
            return (hidden * model[1]).sum() * (1 + 2 * run.rank)

        for batch in run.batches(iter(range(3))):
            if own_loop:
                optimizer.zero_grad()
                run.backward(loss_fn(batch))
                optimizer.step()
            else:
                run.step(loss_fn, batch)
        torch.save(copy.deepcopy(model), io.BytesIO())
        torch.save(model, io.BytesIO())
    return seen, [parameter.grad.unique().tolist() for parameter in model]


@pytest.mark.parametrize("own_loop", [False, True])
def test_gradients_arrive_while_backward_runs(cpu, own_loop):
    assert cpu(_seen_from_inside_backward, 2, own_loop) == [([False, True, True], [[2], [2]])] * 2


def _nccl_calls_inside_backward(*extra):
    with toy.new_run(sync=_gradient(check_finite=False)) as run:
        model = nn.Sequential(*(nn.Linear(512, 512, device=run.device) for _ in range(4)))
        model[0].extra = nn.ModuleList(extra).to(run.device)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
        calls = []
        model[0].weight.register_hook(lambda _: calls.append(gpusim.counters().nccl_calls - before))
        for batch in run.batches(iter(torch.zeros(3, 4, 512))):
            before = gpusim.counters().nccl_calls
            run.step(lambda batch: model(batch).sum(), batch)
        return calls


def test_nccl_is_called_while_backward_runs(sim):
    for first, *others in sim(_nccl_calls_inside_backward, 2, values=False):
        assert first == 0
        assert min(others) >= 3


def test_a_model_with_collectives_of_its_own_is_synced_after_backward(sim):
    assert sim(_nccl_calls_inside_backward, 2, nn.SyncBatchNorm(2), values=False) == [[0, 0, 0]] * 2


def test_no_step_waits_for_the_gpu(sim):
    assert sim(_in_tiny_buckets, 2, _waits_by_step, _gradient(every=10)) == [[]] * 2


def test_gradients_are_not_copied_for_nccl(cuda):
    alone = peak_alone(cuda, 2048)
    peaks = cuda(train_wide, 2, 2048, sync=_gradient(check_finite=False), values=False)
    assert all(0 < peak - alone <= 8 * MiB for peak in peaks)


def test_the_buckets_resume_exactly(cpu):
    settings = {"sync": _gradient(compress="int8"), "checkpoint": resuming.every(3)}
    resuming.assert_all_resume_exactly(
        cpu(_in_tiny_buckets, 3, resuming.from_each_checkpoint, resuming.training, **settings), least=2
    )


def _with_and_without_a_budget(counts, own_loop):
    results = []
    for budget in (None, "1GiB"):
        settings = {"sync": _gradient(compress="int8"), "memory": {"budget": budget}}
        with toy.new_run(run_dir=f"run{budget}", **settings) as run:
            run.attach(model := toy.make_model(), optimizer := toy.make_optimizer(model))
            for batch in run.batches(toy.stream(run.rank, counts[run.rank])):
                if own_loop:
                    optimizer.zero_grad()
                    with run.forward():
                        loss = toy.loss_of(model, batch)
                    run.backward(loss)
                    optimizer.step()
                else:
                    run.step(lambda batch, model=model: toy.loss_of(model, batch), batch)
        results.append(toy.weights_of(model))
    return results


@pytest.mark.parametrize(("counts", "own_loop"), [((4, 4), True), ((4, 2, 4), False)])
def test_a_budget_keeps_the_buckets_and_so_the_bits(cpu, counts, own_loop):
    by_rank = cpu(_in_tiny_buckets, len(counts), _with_and_without_a_budget, counts, own_loop)
    toy.assert_same(*(weights for results in by_rank for weights in results))


def _fault_in_backward(fault):
    with toy.new_run(sync=_gradient()) as run:
        model, loss_fn = toy.attach(run)
        steps = itertools.count()

        def spoil(gradient):
            if (run.rank, next(steps)) == (1, 2) and fault != "mixed":
                return gradient * torch.nan if fault == "nan" else 1 / 0
            return None

        model[0].weight.register_hook(spoil)
        for batch in run.batches(toy.stream(run.rank, 6)):
            if fault == "mixed" and run.rank:
                loss_fn(batch).backward()
                run.sync_gradients()
            try:
                run.step(loss_fn, batch)
            except ZeroDivisionError:
                if fault != "caught":
                    raise


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        ("nan", "The gradient of 0.weight holds NaN or infinity on rank 1 at step 2"),
        ("raised", "division by zero"),
        ("caught", "A backward pass failed while its gradients were being synced"),
        ("mixed", "only one syncs its gradients during backward"),
    ],
)
def test_a_fault_during_backward_ends_all_ranks(cpu, fault, phrase):
    toy.assert_all_fail(cpu.outcomes(_in_tiny_buckets, 2, _fault_in_backward, fault), phrase)

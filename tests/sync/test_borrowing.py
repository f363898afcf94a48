"""Staging that a sync borrows from the activations: the same bits and peak, and one size on all ranks."""

import pytest
import torch
from torch import nn

import gpusim
import paceline
import resuming
import toy
from economy import expect_many_runs
from paceline.sync import footprint
from paceline.sync.transports.staged import StagedTransport

MiB = 2**20
# The kernels' interpreter is slow on models of this size.
EAGER = {"GPUSIM_TRITON": 0}


def _note_sizes():
    sizes, staging_in = [], StagedTransport.staging_in

    def noting(transport, buffer):
        sizes.append(0 if buffer is None else len(buffer) // MiB)
        return staging_in(transport, buffer)

    StagedTransport.staging_in = noting
    return sizes


def _train(run, activation_mib, dtype=torch.float32, steps=4, numel=2_400_001):
    """Each rank pulls the weights, which have odd sizes and a gap, towards numbers of its own."""
    torch.manual_seed(0)
    tensors = [torch.randn(size).to(run.device, dtype) for size in ((numel,), (3,), (700, 301))]
    model = nn.ParameterList([*tensors[:2], tensors[2][:, 1:]])
    run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss_fn(_):
        torch.empty(activation_mib * MiB, dtype=torch.uint8, device=run.device)
        return sum((weight - run.rank).square().sum() for weight in model)

    for batch in run.batches(iter(range(steps))):
        run.step(loss_fn, batch)
    return {"weights": toy.weights_of(model)}


def _with_and_without_a_loan(rule, dtype):
    expect_many_runs()
    sizes, results = _note_sizes(), []
    for activation_mib in (0, 200):
        with toy.new_run(run_dir=f"run{activation_mib}", sync=rule) as run:
            if not activation_mib:
                run._runtime.sync.transport.staging_in = lambda _: StagedTransport.staging_in(
                    run._runtime.sync.transport, None
                )
            results.append((_train(run, activation_mib, dtype)["weights"], max(sizes, default=0)))
    return results


@pytest.mark.parametrize(
    ("world", "rule", "dtype"),
    [
        (1, paceline.Diloco(every=2), torch.bfloat16),
        (2, paceline.Easgd(every=2, compress="int3"), torch.bfloat16),
        (3, paceline.Average(every=2), torch.bfloat16),
        (3, paceline.Diloco(every=2), torch.float32),
        (3, paceline.Diloco(every=2, compress="int8", offload=True), torch.float32),
    ],
)
def test_the_size_of_the_staging_changes_no_bit(sim, world, rule, dtype):
    for (small, none), (large, size) in sim(
        _with_and_without_a_loan, world, rule, dtype, env=EAGER, timeout_s=120
    ):
        assert (none, size >= 12) == (0, True)
        toy.assert_same(small, large)


def _async_alone(activation_mib):
    with toy.new_run(run_dir=f"run{activation_mib}", sync=paceline.AsyncDownpour(every=2)) as run:
        return _train(run, activation_mib, steps=3)


def test_an_asynchronous_rule_gives_the_cpus_result_through_a_gpus_window(cpu, cuda):
    """Downpour's centre is the sum of the changes, and here no change depends on the other rank's timing."""
    expected = cpu(_async_alone, 1, 1)
    toy.assert_near(cuda(_async_alone, 1, 100), expected)
    toy.assert_near(cuda(_async_alone, 1, 0), expected)


def _sizes_and_peak(activation_mib, dtype, **settings):
    sizes = _note_sizes()
    with toy.new_run(**settings) as run:
        model = nn.ParameterList(torch.zeros(2**20, dtype=dtype, device=run.device) for _ in range(32))
        run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.0))
        kept = []
        for _ in run.batches(iter(range(5))):
            # An own loop's gradients may be accumulating, so only activations can be borrowed.
            torch.stack([weight[0] for weight in model]).sum().backward()
            torch.empty(activation_mib[run.rank] * MiB, dtype=torch.uint8, device=run.device)
            optimizer.step()
            kept.append(model[0].grad is not None)
        return sizes, torch.cuda.max_memory_allocated(), all(kept)


@pytest.mark.parametrize(
    ("activation_mib", "dtype", "size"),
    [((100, 30), torch.float32, 24), ((100, 0), torch.bfloat16, 0), ((60, 60), torch.bfloat16, 32)],
)
def test_ranks_take_the_least_that_any_can_lend_and_stay_within_8_mib(sim, activation_mib, dtype, size):
    rule = paceline.Diloco(every=2, check_finite=False)
    alone = sim(
        _sizes_and_peak, 2, activation_mib, dtype, run_dir="alone", sync=paceline.NoSync(), values=False
    )
    together = sim(_sizes_and_peak, 2, activation_mib, dtype, sync=rule, values=False)
    state_bytes = 32 * 2**20 * dtype.itemsize
    for (sizes, peak, has_gradients), (_, least, _) in zip(together, alone, strict=True):
        assert sizes[:2] == [size] * 2
        # With no sync, two ranks already hold NCCL's 4 MiB of staging.
        assert 0 <= peak - least - state_bytes <= 4 * MiB
        assert has_gradients


def _gradients_after_syncs(activation_mib):
    with toy.new_run(sync=paceline.Diloco(every=2, check_finite=False)) as run:
        model = nn.ParameterList(torch.zeros(2**20, device=run.device) for _ in range(16))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(_):
            torch.empty(activation_mib * MiB, dtype=torch.uint8, device=run.device)
            return torch.stack([weight[0] for weight in model]).sum()

        seen = []
        for batch in run.batches(iter(range(3))):
            seen.append(model[0].grad is not None)
            run.step(loss_fn, batch)
        return [*seen[1:], model[0].grad is not None]


@pytest.mark.parametrize(("activation_mib", "after_a_sync"), [(200, True), (64, False)])
def test_spent_gradients_make_room_only_where_activations_do_not(sim, activation_mib, after_a_sync):
    assert sim(_gradients_after_syncs, 2, activation_mib, values=False) == [[True, after_a_sync, True]] * 2


def _gradients_that_the_script_still_needs():
    with toy.new_run(sync=paceline.Diloco(every=2, check_finite=False)) as run:
        model = nn.ParameterList(torch.zeros(2**20, device=run.device) for _ in range(16))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
        seen = []
        for step in run.batches(iter(range(3))):
            if step == 0:
                run.step(lambda _: torch.stack([weight[0] for weight in model]).sum(), step)
                run.sync()
            seen.append(model[0].grad is not None)
            torch.stack([weight[0] for weight in model]).sum().backward()
        return seen


def test_gradients_stay_after_a_sync_in_their_step_and_once_an_own_loop_adds_to_them(sim):
    assert sim(_gradients_that_the_script_still_needs, 2, values=False) == [[True] * 3] * 2


def _resume_with_a_loan():
    sizes = _note_sizes()
    settings = {"sync": paceline.Diloco(every=2, compress="int8"), "checkpoint": resuming.every(3)}
    outcomes = resuming.from_each_checkpoint(lambda run: _train(run, 45, steps=7), **settings)
    return outcomes, set(sizes)


@pytest.mark.slow
def test_a_resumed_run_borrows_as_much_and_has_the_same_bits(cuda):
    outcomes, sizes = zip(*cuda(_resume_with_a_loan, 2, env=EAGER, timeout_s=240), strict=True)
    resuming.assert_all_resume_exactly(outcomes, least=2)
    if cuda.has_devices_for(2):
        assert sizes == ({12},) * 2


def _reserved_by_step(activation_sizes):
    with toy.new_run(sync=paceline.Diloco(every=3, check_finite=False)) as run:
        model = nn.ParameterList(torch.zeros(2**20, device=run.device) for _ in range(6))
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(_):
            [torch.empty(size * MiB, dtype=torch.uint8, device=run.device) for size in activation_sizes]
            return torch.stack([weight[0] for weight in model]).sum()

        reserved = []
        for batch in run.batches(iter(range(8))):
            run.step(loss_fn, batch)
            reserved.append(torch.cuda.memory_reserved())
        return reserved


@pytest.mark.parametrize("activation_sizes", [[128, 64, 64], [12] * 16])
def test_a_loan_does_not_come_on_top_of_the_cache(sim, activation_sizes):
    for reserved in sim(_reserved_by_step, 2, activation_sizes, values=False):
        assert max(reserved) <= reserved[2] + 2 * MiB


def _sync_after_a_neighbour_came():
    sizes = _note_sizes()
    with toy.new_run(sync=paceline.Diloco(check_finite=False)) as run:
        run.attach(nn.ParameterList([torch.zeros(2**25, device=run.device)]))
        torch.empty(200 * MiB, dtype=torch.uint8, device=run.device)
        run.sync()
        torch.cuda.empty_cache()
        if run.rank:
            allowed_bytes = torch.cuda.memory_reserved() + 27 * MiB
            torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
        run.sync()
        before = gpusim.counters()
        run.sync()
        return sizes, (gpusim.counters() - before).mallocs


def test_a_loan_that_cannot_be_had_gives_way_to_a_smaller_one(sim):
    (sizes, mallocs), (others, _) = sim(_sync_after_a_neighbour_came, 2, values=False)
    assert sizes == others == [32, 24, 24]
    assert mallocs == 0


def test_compression_is_allowed_its_all_to_all_buffers():
    rules = (paceline.Diloco(), paceline.SlowLink())
    plain, compressed = (footprint.communicator_bytes(rule, 8, "cuda", 2**33, 2**33) for rule in rules)
    assert compressed - plain == 168 * MiB


def test_the_memory_of_a_sync_is_foreseen_in_the_weights_dtype():
    model = nn.ParameterList([torch.empty(32 * MiB, dtype=torch.bfloat16, device="meta")])
    assert footprint.sync_bytes_of(paceline.Diloco(), model, 2, "cuda") == (64 + 7) * MiB

"""`data.micro_batch_size=auto`: a step that runs out of memory is done again in smaller parts."""

import pytest
import torch
from torch import nn

import paceline
import toy
from paceline.autotune.sizes import BatchSizer, Sizes


class Exhausting(torch.autograd.Function):
    @staticmethod
    def forward(context, loss, fail):
        context.fail = fail
        fail("forward")
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        context.fail("backward")
        return gradient, None


def _train(where, steps=(2,), error=torch.OutOfMemoryError, micro="auto", rule=paceline.Gradient):
    """On rank 0 in `steps`, more than 2 examples at once run out. With no `where`, they are never tried."""
    BatchSizer.sizes_for = lambda *_: Sizes(8, 8)
    with toy.new_run(data={"micro_batch_size": micro}, sync=rule()) as run:
        model = nn.Sequential(nn.Dropout(0.2), toy.make_model()).to(run.device)
        run.attach(model, toy.make_optimizer(model))
        sizes = []

        def loss_fn(batch):
            sizes.append(len(batch[0]))

            def fail(now):
                # The first of two halves gets through, and leaves its gradients behind.
                if is_tight and now == where and (sizes == [8] or sizes[-2:] == [4, 4]):
                    raise error("planted")

            return Exhausting.apply(toy.loss_of(model, batch), fail)

        tried, losses = [], []
        for batch in run.batches(toy.stream(run.rank, 6)):
            is_tight, sizes = run.rank == 0 and run.steps in steps, []
            if where is None:
                run._runtime.training.stepper.settings.micro_batch_size = 2 if is_tight else 8
            losses.append(run.step(loss_fn, batch))
            tried.append(sizes)
        return (toy.weights_of(model), losses, torch.rand(2, device=run.device)), tried


def _check_retry(launcher, tmp_path, where):
    expected = launcher(_train, 2, None, micro=8)
    (tmp_path / "run").rename(tmp_path / "expected")
    results = launcher(_train, 2, where)
    toy.assert_same([state for state, _ in expected], [state for state, _ in results])
    assert [tried[2:4] for _, tried in results] == [[[8, 4, 4, 2, 2, 2, 2], [8]], [[8], [8]]]
    assert "Step 2 ran out of memory, and is done again" in (tmp_path / "run/rank0.log").read_text()


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_retried_step_equals_one_that_was_split_from_the_start(cpu, tmp_path, where):
    _check_retry(cpu, tmp_path, where)


def test_a_retried_step_on_a_gpu_equals_one_that_was_split_from_the_start(sim, tmp_path):
    _check_retry(sim, tmp_path, "backward")


def test_a_size_that_three_steps_in_a_row_needed_is_kept(cpu):
    ((_, tried),) = cpu(_train, 1, "forward", steps=(0, 1, 2))
    assert [sizes[0] for sizes in tried] == [8, 8, 8, 2, 2, 2]


@pytest.mark.parametrize("options", [{"error": RuntimeError}, {"micro": 8}])
def test_other_errors_and_fixed_sizes_are_not_retried(cpu, options):
    toy.assert_all_fail(cpu.outcomes(_train, 2, "forward", **options), "planted")


def _train_on_lengths(lengths):
    BatchSizer.sizes_for = lambda *_: Sizes(64, 64)
    settings = {"data": {"micro_batch_size": "auto"}, "memory": {"limit": "1GiB"}, "sync": paceline.NoSync()}
    with toy.new_run(**settings) as run:
        model = nn.Sequential(nn.Linear(1, 1024), *(nn.Tanh() for _ in range(8))).to(run.device)
        run.attach(model, torch.optim.AdamW(model.parameters()))
        held = []
        for batch in run.batches((torch.ones(64, length, 1) for length in lengths), count=len):
            run.step(lambda batch: model(batch).sum(), batch)
            held.append(torch.cuda.memory_allocated())
        return held


def test_a_long_sequence_that_exhausts_a_gpu_is_trained_on_and_leaves_nothing(cuda, tmp_path):
    (held,) = cuda(_train_on_lengths, 1, [8, 8, 2000, 8], values=False)
    assert held[1] == held[3] and toy.read(tmp_path, "summary.json")["samples"] == 4 * 64
    # What fits depends on the size of the context.
    log = (tmp_path / "run/rank0.log").read_text()
    assert any(f"micro-batches of {size}." in log for size in ([8] if cuda.simulated else [8, 4, 2, 1]))


def test_one_example_that_is_too_long_ends_the_run(sim):
    (outcome,) = sim.outcomes(_train_on_lengths, 1, [8, 100_000], values=False)
    assert "OutOfMemoryError" in outcome.error and "Shorten the examples" in outcome.traceback

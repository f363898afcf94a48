"""Ranks that wait for each other in different calls end soon with the true cause, and slow ones never."""

import glob
import os
import time

import pytest
import torch
import torch.distributed as dist

import paceline
import toy
from paceline.distributed import heartbeat
from paceline.sync import coordinator

RAN_OUT = "rank 1 has run out of batches after 3 steps, but rank 0 is in a torch.distributed collective"


def _reduce_in_forward(how, rule=None):
    heartbeat._BEATS_TO_ABORT = 10
    if how == "in the script's group":
        dist.init_process_group("gloo")
    with toy.new_run(sync=rule or paceline.Gradient(), timeout_s=40) as run:
        model, loss_fn = toy.attach(run)
        group = dist.new_group([0, 1]) if how == "in a new group" else None
        if how == "SyncBatchNorm":
            model[1].forward = torch.nn.SyncBatchNorm(16, affine=False, device=run.device).forward

        def talking(batch):
            total = torch.ones(1, device=run.device)
            if how == "on rank 0 only":
                if (run.rank, run.steps) == (0, 1):
                    dist.all_reduce(total)
            elif how != "SyncBatchNorm":
                dist.all_reduce(total, group=group, async_op=True).wait()
            return loss_fn(batch)

        for batch in run.batches(toy.stream(run.rank, 3 if run.rank == 1 or how == "on rank 0 only" else 5)):
            run.step(talking, batch)


def _error_of(function, *arguments):
    """The rank lives on after its error, so that its exit frees no other."""
    try:
        function(*arguments)
    except paceline.PacelineError as error:
        open(f"failed{os.environ['RANK']}", "w").close()
        while len(glob.glob("failed*")) < int(os.environ["WORLD_SIZE"]):
            time.sleep(0.05)
        return str(error)


@pytest.mark.parametrize(
    ("how", "world"),
    [("plainly", 2), ("plainly", 3), ("in a new group", 2), ("in the script's group", 2)],
)
def test_a_collective_in_forward_names_the_stream_that_ran_out(cpu, tmp_path, how, world):
    for error in cpu(_error_of, world, _reduce_in_forward, how, timeout_s=25):
        assert "rank 1 has run out of batches after 3 steps" in error and "SyncBatchNorm" in error
    assert "has run out" in toy.read(tmp_path, "summary.json")["error"]
    assert not (tmp_path / "run/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("how", "hangs"), [("plainly", 1), ("SyncBatchNorm", 0), ("in a new group", 1)])
def test_a_collective_in_forward_names_the_stream_over_nccl(sim, how, hangs):
    # The simulator has no values for SyncBatchNorm's kernels, so none are checked.
    rule = paceline.Gradient(check_finite=False)
    options = {"env": {"GPUSIM_NCCL_HANG": hangs}, "values": False}
    errors = sim(_error_of, 2, _reduce_in_forward, how, rule, timeout_s=35, **options)
    assert all(RAN_OUT in error for error in errors), errors


def _queue_a_collective_alone():
    """A real GPU's host does not wait for a collective, and the simulator's does. So only the count grows."""
    with toy.new_run(sync=paceline.Gradient()) as run:
        _, loss_fn = toy.attach(run)
        count = coordinator.collectives_begun
        coordinator.collectives_begun = lambda nccl: count(nccl) + (run.rank == 0 and run.steps == 3)
        for batch in run.batches(toy.stream(run.rank, 5 - 2 * run.rank)):
            run.step(loss_fn, batch)


def test_a_collective_that_is_only_queued_is_found_at_the_check_in(sim):
    toy.assert_all_fail(sim.outcomes(_queue_a_collective_alone, 2, values=False), RAN_OUT, within_s=30)


def test_a_collective_on_one_rank_does_not_blame_even_streams(cpu):
    for error in cpu(_error_of, 2, _reduce_in_forward, "on rank 0 only", paceline.Average(), timeout_s=25):
        assert "A collective must be called on every rank" in error and "run out" not in error


def _send_and_dawdle():
    with toy.new_run() as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 2 if run.rank == 0 else 1)):
            if run.steps == 1:
                time.sleep(2.5)
            elif run.rank == 0:
                dist.send(torch.ones(1), 1), dist.send(torch.ones(1), 2)
            else:
                dist.recv(torch.ones(1), 0)
            run.step(loss_fn, batch)
        return run.steps


def test_a_slow_rank_that_has_sent_more_than_the_others_is_not_blamed(cpu):
    assert cpu(_send_and_dawdle, 3) == [2, 1, 1]


def _evaluate(run, *_):
    run.evaluate(lambda batch: {"one": 1}, toy.make_data(8))


def _in_the_loop(call, at, leaves_at=None):
    def script(run, loss_fn):
        for batch in run.batches(toy.stream(run.rank, 4)):
            run.step(loss_fn, batch)
            if (run.rank, run.steps) == (0, at):
                call(run)
            if run.steps == leaves_at:
                break

    return script


def _after_the_last_epoch(run, loss_fn):
    for _ in run.epochs(1):
        _in_the_loop(None, None)(run, loss_fn)
        if run.rank == 0:
            _evaluate(run)


def _lone_steps(counts, then):
    def script(run, loss_fn):
        for batch in toy.stream(run.rank, counts[run.rank]):
            run.step(loss_fn, [tensor.to(run.device) for tensor in batch])
        then(run, loss_fn)

    return script


def _evaluate_on_rank_0(run, _):
    if run.rank == 0:
        _evaluate(run)


EVERY_RANK, AS_OFTEN = "run.evaluate must be called on every rank", "call run.step equally often"
# Each script, its rule, what its error says, and what it must not say.
SCRIPTS = [
    (_in_the_loop(_evaluate, 1), "average", EVERY_RANK, "run out"),
    (_in_the_loop(_evaluate, 3), "average", EVERY_RANK, "run out"),
    (_in_the_loop(_evaluate, 1), "gradient", EVERY_RANK, "run.step"),
    (_in_the_loop(_evaluate, 1, leaves_at=2), "average", EVERY_RANK, "run.stop"),
    (
        _in_the_loop(lambda run: run.gather(1), 3),
        "none",
        "run.gather must be called on every rank",
        "run out",
    ),
    (_after_the_last_epoch, "average", EVERY_RANK, "run out"),
    (_lone_steps((2, 2), _evaluate_on_rank_0), "average", EVERY_RANK, AS_OFTEN),
    (_lone_steps((3, 2), _evaluate_on_rank_0), "average", AS_OFTEN, "run out"),
    (_lone_steps((3, 2), _evaluate), "gradient", AS_OFTEN, "run out"),
    (_lone_steps((1, 0), _evaluate), "gradient", AS_OFTEN, "run out"),
    (_lone_steps((12, 2), _evaluate), "average", AS_OFTEN, "run out"),
    (_lone_steps((1, 0), lambda *_: None), "average", AS_OFTEN, "run out"),
]


def _errors_of_scripts():
    errors = []
    for index, (script, rule, _, _) in enumerate(SCRIPTS):
        run = toy.new_run(run_dir=f"run{index}", sync={"name": rule})
        with pytest.raises(paceline.PacelineError) as caught, run:
            script(run, toy.attach(run)[1])
        errors.append(str(caught.value))
    return errors


def test_a_call_or_a_step_on_one_rank_only_is_named_as_that(cpu):
    for errors in cpu(_errors_of_scripts, 2):
        for (_, _, said, unsaid), error in zip(SCRIPTS, errors, strict=True):
            assert said in error and unsaid not in error

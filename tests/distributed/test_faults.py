"""One rank breaks, fails, dies or freezes. No other rank hangs, and the first cause is the one shown."""

import itertools
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch

import paceline
import toy
from oracle import Oracle
from paceline.distributed import worker
from paceline.sync.transports.host import HostTransport

TRANSPORTS = ["shared", "collective"]


def _endless(run):
    return itertools.cycle(list(toy.stream(run.rank, 3)))


def _fault_on_rank_1(fault, rule, timeout_s=20):
    with toy.new_run(sync=rule, timeout_s=timeout_s) as run:
        model, loss_fn = toy.attach(run)
        for batch in run.batches(_endless(run)):
            run.step(loss_fn, batch)
            if run.rank == 1 and run.steps == 6:
                if fault == "break":
                    break
                if fault == "return":
                    return model.state_dict()
                fault(run, model)
        Path(f"after-the-loop-{run.rank}").touch()
        return toy.weights_of(model)


def _raise(run, model):
    raise KeyError("the first cause")


def _die(run, model):
    os.kill(os.getpid(), signal.SIGKILL)


def _sleep(run, model):
    time.sleep(60)


def _poison(run, model):
    model[3].bias.data[1] = torch.nan


def _poison_a_buffer(run, model):
    model[1].running_var[1] = torch.nan


def _overflow_a_buffer(run, model):
    model[1].running_var[1] = torch.inf


def _sync_alone(run, model):
    run.sync()


def _grow(run, model):
    model.append(torch.nn.Linear(3, 3))


def _die_in_a_sync(run, model):
    HostTransport._update_slice = lambda *_: _die(run, model)


def _freeze_in_a_sync(run, model):
    HostTransport._update_slice = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    "rule", [paceline.Average(every=5), paceline.Average(every=10**9), paceline.NoSync()]
)
def test_an_exception_on_one_rank_ends_all_with_its_message(cpu, tmp_path, rule):
    outcomes = cpu.outcomes(_fault_on_rank_1, 3, _raise, rule)
    toy.assert_all_fail(outcomes, "KeyError: 'the first cause'")
    assert outcomes[0].error.startswith("PeerError: Rank 1 failed first")
    assert not list(tmp_path.glob("after-the-loop-*"))
    assert not (tmp_path / "run/model.safetensors").exists()
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["status"], summary["error"]) == ("failed", "Rank 1: KeyError: 'the first cause'")
    assert "in _raise" in (tmp_path / "run/rank1.log").read_text()


def test_an_exception_on_one_gpu_ends_all(cuda):
    outcomes = cuda.outcomes(_fault_on_rank_1, 2, _raise, paceline.Average(every=5))
    toy.assert_all_fail(outcomes, "the first cause", within_s=30)


@pytest.mark.parametrize("statement", ["break", "return"])
@pytest.mark.parametrize("every", [5, 10**9])
def test_leaving_the_loop_on_one_rank_ends_the_pass_on_all(cpu, statement, every):
    toy.assert_same(*cpu(_fault_on_rank_1, 3, statement, paceline.Average(every=every), timeout_s=15))


def _leave_together(how):
    def passing_on(batches):
        for batch in batches:  # noqa: UP028
            yield batch

    with toy.new_run(sync=paceline.Average(every=5)) as run:
        model, loss_fn = toy.attach(run)
        wrap = {"wrapped": passing_on, "islice": lambda batches: itertools.islice(batches, 8)}.get(how, iter)
        for batch in wrap(run.batches(toy.stream(run.rank, 50))):
            if how == "before the step" and run.steps == 8:
                break
            time.sleep(0.1 * run.rank)
            run.step(loss_fn, batch)
            if how in ("after the step", "wrapped") and run.steps == 7:
                break
        return toy.weights_of(model), run.steps


@pytest.mark.parametrize("how", ["before the step", "after the step", "wrapped", "islice"])
def test_ranks_that_leave_at_one_step_all_reach_it_and_sync_at_once(cpu, how):
    weights, steps = zip(*cpu(_leave_together, 2, how), strict=True)
    assert steps == (8, 8)
    toy.assert_near(list(weights), Oracle(2, every=5).train((8, 8)))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", [_die, _die_in_a_sync])
def test_a_killed_rank_is_named_and_leaves_no_shared_memory(cpu, transport, fault):
    before = set(os.listdir("/dev/shm"))
    outcomes = cpu.outcomes(_fault_on_rank_1, 3, fault, paceline.Average(every=5, transport=transport))
    toy.assert_all_fail(outcomes[::2], "Lost rank 1")
    new = set(os.listdir("/dev/shm")) - before
    deadline = time.monotonic() + 3  # Another test's files come and go.
    while new & set(os.listdir("/dev/shm")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not new & set(os.listdir("/dev/shm"))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("fault", [_sleep, _freeze_in_a_sync])
@pytest.mark.slow
def test_a_stuck_rank_is_named_after_the_timeout(cpu, transport, fault):
    rule = paceline.Average(every=5, transport=transport)
    outcomes = cpu.outcomes(_fault_on_rank_1, 3, fault, rule, 2, until=[0, 2])
    toy.assert_all_fail(outcomes[::2], "rank 1")


def _freeze_rank_0_and_its_store():
    worker._LEAST_START_S = 4
    with toy.new_run(timeout_s=2) as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(_endless(run)):
            run.step(loss_fn, batch)
            if (run.rank, run.steps) == (0, 6):
                os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.slow
def test_a_store_on_a_silent_node_ends_the_run(cpu):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    apart = {
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": None,
        "LOCAL_WORLD_SIZE": 1,
        "LOCAL_RANK": 0,
    }
    other = cpu.outcomes(_freeze_rank_0_and_its_store, 2, env=apart, until=[1])[1]
    assert other.exit_code == 1 and "The store has been silent for 4 s" in other.output


def _slow_but_steady():
    with toy.new_run(timeout_s=1, sync=paceline.NoSync()) as run:
        toy.attach(run)
        for _ in run.batches(iter(range(1 + 15 * run.rank))):
            time.sleep(0.2)
        return run.steps


def test_a_rank_that_still_trains_is_not_timed_out(cpu):
    assert cpu(_slow_but_steady, 2) == [1, 16]


def _watch_the_poison(fault, transport):
    models = []

    toy_attach = toy.attach
    toy.attach = lambda run: models.append(toy_attach(run)) or models[0]
    try:
        _fault_on_rank_1(fault, paceline.Average(every=7, transport=transport))
    except paceline.PacelineError as error:
        return str(error), all(tensor.isfinite().all() for tensor in toy.weights_of(models[0][0]).values())


def _check_poison(results, name):
    for rank, (message, is_finite) in enumerate(results):
        assert f"{name} holds NaN or infinity on rank 1 at step 7" in message
        assert is_finite == (rank != 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("fault", "name"),
    [(_poison, "3.bias"), (_poison_a_buffer, "1.running_var"), (_overflow_a_buffer, "1.running_var")],
)
def test_nan_on_one_rank_stops_the_run_before_it_spreads(cpu, transport, fault, name):
    _check_poison(cpu(_watch_the_poison, 3, fault, transport), name)


def test_nan_on_one_gpu_stops_the_run_before_it_spreads(cuda):
    _check_poison(cuda(_watch_the_poison, 2, _poison, "auto"), "3.bias")


def test_a_call_that_only_one_rank_makes_is_named(cpu):
    outcomes = cpu.outcomes(_fault_on_rank_1, 2, _sync_alone, paceline.Average(every=5))
    toy.assert_all_fail(outcomes, "rank 1 is in run.sync after 6 steps, but rank 0 is syncing after 10")


def test_a_change_to_one_ranks_model_is_named(cpu):
    outcomes = cpu.outcomes(_fault_on_rank_1, 2, _grow, paceline.Average(every=5))
    toy.assert_all_fail(outcomes, "4.weight is missing on rank 0, but float32 of shape (3, 3) on rank 1")


def _fail_after_training():
    with toy.new_run() as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 3)):
            run.step(loss_fn, batch)
        raise KeyError("a slip in the plotting code")


def test_the_trained_model_survives_an_error_after_the_loop(cpu, tmp_path):
    toy.assert_all_fail(cpu.outcomes(_fail_after_training, 2), "plotting")
    assert (tmp_path / "run/model.safetensors").exists()

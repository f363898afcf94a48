"""A rank that is blocked in NCCL, CUDA or gloo is freed when a peer or the store is lost, and only then."""

import ctypes
import itertools
import os
import signal
import socket
import subprocess
import time
import types

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import paceline
import toy
from groups import connected
from paceline.distributed import heartbeat

CALL_WAITS, GPU_WAITS = {"GPUSIM_NCCL_HANG": 1}, {"GPUSIM_NCCL_HANG": 2}
OWN_NODES = {"LOCAL_WORLD_SIZE": 1, "LOCAL_RANK": 0}
# A blocked rank is then freed half a second after a failure, in place of three seconds.
FEW_BEATS = 5


def _store_on_rank_0():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return {"MASTER_PORT": probe.getsockname()[1], "TORCHELASTIC_USE_AGENT_STORE": None}


def _assert_reported(outcome, folder, cause):
    assert cause in outcome.error, outcome.traceback
    summary = toy.read(folder, "summary.json")
    assert summary["status"] == "failed" and cause in summary["error"]
    assert not list(folder.glob("run/*.safetensors")) and not list(folder.glob("run/checkpoints/step-*"))


def _reduce_until_lost(lost_rank, number, timeout_s=600, calls=1, beats_to_abort=FEW_BEATS):
    heartbeat.LEAST_SILENCE_S, heartbeat._BEATS_TO_ABORT = 1, beats_to_abort
    with toy.new_run(sync=paceline.NoSync(), timeout_s=timeout_s) as run:
        toy.attach(run)
        for step in run.batches(itertools.count()):
            if (run.rank, step) == (lost_rank, 3):
                os.kill(os.getpid(), number)
            for _ in range(calls):
                dist.all_reduce(total := torch.ones(4, device=run.device))
                total.sum().item()


@pytest.mark.slow
@pytest.mark.parametrize("env", [CALL_WAITS, GPU_WAITS], ids=["in NCCL", "in CUDA"])
def test_a_killed_peer_frees_a_blocked_rank(sim, tmp_path, env):
    outcomes = sim.outcomes(_reduce_until_lost, 2, 1, signal.SIGKILL, env=env, timeout_s=30)
    _assert_reported(outcomes[0], tmp_path, "PeerError: Lost rank 1")


@pytest.mark.slow
def test_a_killed_peer_on_another_node_is_noticed_before_the_timeout(sim, tmp_path):
    env = [CALL_WAITS | OWN_NODES | {"CUDA_VISIBLE_DEVICES": gpu} for gpu in "01"]
    usual = heartbeat._BEATS_TO_ABORT
    outcomes = sim.outcomes(
        _reduce_until_lost, 2, 1, signal.SIGKILL, beats_to_abort=usual, env=env, timeout_s=30
    )
    _assert_reported(outcomes[0], tmp_path, "PeerError: Lost rank 1")


@pytest.mark.slow
def test_a_frozen_peer_frees_a_blocked_rank_after_the_timeout(sim, tmp_path):
    outcomes = sim.outcomes(_reduce_until_lost, 2, 1, signal.SIGSTOP, 4, env=CALL_WAITS, until=[0])
    _assert_reported(outcomes[0], tmp_path, "PeerError: Lost rank 1")


@pytest.mark.slow
def test_a_lost_store_frees_a_blocked_rank(sim, tmp_path):
    outcomes = sim.outcomes(_reduce_until_lost, 2, 0, signal.SIGKILL, env=CALL_WAITS | _store_on_rank_0())
    _assert_reported(outcomes[1], tmp_path, "PeerError: The store is gone")


@pytest.mark.slow
def test_an_error_from_the_aborted_group_is_reported_as_the_loss(sim, tmp_path):
    outcome = sim.outcomes(_reduce_until_lost, 2, 1, signal.SIGKILL, calls=2, env=CALL_WAITS)[0]
    assert "Lost rank 1" in outcome.traceback
    assert "Lost rank 1" in toy.read(tmp_path, "summary.json")["error"]


def _lose_rank_1_before_writing(what):
    """Rank 1 dies before its part of a collective that rank 0 has queued on the weights."""
    heartbeat._BEATS_TO_ABORT = FEW_BEATS
    stop = paceline.StopConfig(metric="score") if what == "best" else paceline.StopConfig()
    with toy.new_run(sync=paceline.NoSync(), stop=stop) as run:
        model, _ = toy.attach(run)
        world = run._runtime.world

        def spoil():
            if run.rank == 0:
                # The simulator's NCCL would block the host for a peer that is alive.
                peer = next(iter(world.worker.heartbeat.neighbours.values()))
                peer.kill()
                peer.wait()
                dist.all_reduce(model[0].weight.data)
                # The check-ins succeed, as if rank 1's host had run that far ahead of its GPU.
                world.host.route_through(types.SimpleNamespace(exchange=lambda slot, _: bytes(slot) * 2))
            else:
                time.sleep(60)

        for _ in run.batches(iter(range(1))):
            if what == "checkpoint":
                spoil()
                run.save()
            elif what == "best":
                run.evaluate(lambda _: spoil() or {"score": 1.0}, iter([0]))
            else:
                spoil()


@pytest.mark.slow
@pytest.mark.parametrize("what", ["checkpoint", "best", "model"])
def test_nothing_is_written_from_an_aborted_collective(sim, tmp_path, what):
    outcomes = sim.outcomes(_lose_rank_1_before_writing, 2, what, env=GPU_WAITS, timeout_s=30)
    _assert_reported(outcomes[0], tmp_path, "Lost rank 1")


def _lose_rank_1_after_training():
    heartbeat._BEATS_TO_ABORT = FEW_BEATS
    with toy.new_run() as run:
        model, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(run.rank, 3)):
            run.step(loss_fn, batch)
        torch.save(toy.weights_of(model), f"weights{run.rank}.pt")
        if run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while not run._runtime.worker.heartbeat.has_aborted:
            time.sleep(0.1)


@pytest.mark.slow
def test_a_model_that_was_trained_before_the_abort_is_still_written(sim, tmp_path):
    assert "Lost rank 1" in sim.outcomes(_lose_rank_1_after_training, 2, env=GPU_WAITS)[0].error
    toy.assert_same(load_file(tmp_path / "run/model.safetensors"), torch.load(tmp_path / "weights0.pt"))


def _receive_from_a_live_peer():
    heartbeat._BEATS_TO_ABORT = FEW_BEATS
    world = connected(600).world
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if world.rank == 1:
        time.sleep(60)
    world.host.wait([world.host.receive(torch.empty(1), 1)])


@pytest.mark.slow
def test_a_gloo_transfer_ends_when_a_third_rank_is_killed(cpu):
    assert "Lost rank 2" in cpu.outcomes(_receive_from_a_live_peer, 3, until=[0], timeout_s=30)[0].error


def _flags_after(act, timeout_s, least_silence_s=heartbeat.LEAST_SILENCE_S):
    heartbeat.LEAST_SILENCE_S = least_silence_s
    world = connected(timeout_s).world
    act(world)
    return world.worker.heartbeat.flags


def _finish_first(world):
    world.worker.heartbeat.close() if world.rank == 1 else time.sleep(3)


def _hold_the_gil(world):
    ctypes.PyDLL(None).sleep(3) if world.rank == 1 else time.sleep(4)


def _hold_the_gil_while_the_other_trains(world):
    if world.rank == 1:
        ctypes.PyDLL(None).sleep(3)
    for _ in range(10 if world.rank == 1 else 40):
        world.worker.show_progress()
        time.sleep(0.1)


def _suspend_the_job(world):
    first, second = world.all_gather(os.getpid())
    if world.rank == 0:
        script = f"sleep 1.5; kill -STOP {second}; sleep 0.7; kill -STOP {first}; sleep 7"
        subprocess.Popen(f"{script}; kill -CONT {first}; sleep 0.7; kill -CONT {second}", shell=True)
    else:
        time.sleep(4)
    world.barrier()
    time.sleep(0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (_finish_first, 1, 1),
        (_hold_the_gil, 1),
        (_hold_the_gil_while_the_other_trains, 1, 1),
        (_suspend_the_job, 6, 1),
    ],
    ids=lambda case: case[0].__name__,
)
def test_a_sound_rank_is_never_taken_for_lost(cpu, case):
    assert cpu(_flags_after, 2, *case) == [{}, {}]

"""A run joins the process group that its script has made, as under mp.spawn."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

import paceline
import toy
from oracle import Oracle
from paceline.distributed.heartbeat import Heartbeat

VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

SPAWNING = """
import os, torch, paceline

def train(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    with paceline.Run(paceline.Config(run_dir="run", memory={"baseline": True})) as run:
        run.attach(torch.nn.Linear(1, 1))

if __name__ == "__main__":
    print("started")
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def _join(port=None, backend="gloo"):
    """Make a group as a spawned process does, with none of torchrun's variables."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for name in (*VARIABLES, "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    if port is None:
        store = dist.FileStore("store", size)
    else:
        # Left to open its own socket, the store would listen on every interface.
        listener = None if rank else socket.create_server(("127.0.0.1", port)).detach()
        store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0, master_listen_fd=listener)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return rank


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _several_runs(port):
    rank, rule = _join(port), paceline.Average(every=2)
    first = toy.train([4, 4], sync=rule, run_dir=None, memory={"baseline": True})
    with pytest.raises(paceline.ConfigError, match="starts its own ranks"):
        toy.train([4, 4], run_dir="auto", data={"batch_size": "auto"}, memory={"limit": "8GiB"})
    with pytest.raises(Exception) as caught, toy.new_run(sync=rule, checkpoint={"every": 2}) as run:
        _, loss_fn = toy.attach(run)
        for epoch in run.epochs(1):
            for batch in run.batches(toy.stream(rank, 6, epoch)):
                run.step(loss_fn, batch)
                if (rank, run.steps) == (1, 5):
                    raise KeyError("a slip")
    if rank == 1:
        close = Heartbeat.close
        Heartbeat.close = lambda self: (time.sleep(1), close(self))
    resumed = toy.train([6, 6], sync=rule, checkpoint={"every": 2})
    dist.destroy_process_group()
    return first, resumed, str(caught.value)


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_runs_train_fail_and_resume_in_the_scripts_group(cpu, tmp_path, port, store):
    outcomes = cpu.outcomes(_several_runs, 2, port if store == "tcp" else None)
    assert [outcome.traceback for outcome in outcomes if outcome.error] == []
    first, resumed, errors = zip(*(outcome.value for outcome in outcomes), strict=True)
    toy.assert_near(list(first), Oracle(2, every=2).train((4, 4)))
    toy.assert_near(list(resumed), Oracle(2, every=2).train((6, 6)))
    assert errors[0] == "Rank 1 failed first, with KeyError: 'a slip'"
    (folder,) = (tmp_path / "outputs").iterdir()
    assert "There is no baseline" in outcomes[0].output and not (folder / "baseline.log").exists()
    assert toy.read(tmp_path, "summary.json")["status"] == "finished"
    # torch complains of each call to a store that has gone.
    assert "[c10d]" not in outcomes[1].output


def test_a_spawned_rank_starts_no_trial_even_with_the_variables_set(cpu, tmp_path):
    (tmp_path / "spawning.py").write_text(SPAWNING)
    (outcome,) = cpu.outcomes(toy.run_as_main, 1, tmp_path / "spawning.py")
    assert outcome.exit_code == 0 and "as with mp.spawn" in outcome.output, outcome.output
    assert not (tmp_path / "run/baseline.log").exists()


def _place(hosts, gpus):
    rank = _join()
    socket.gethostname = lambda: hosts[rank]
    if gpus:
        torch.cuda.set_device(gpus[rank])
    with toy.new_run() as run:
        return run.rank, run.world_size, run._runtime.worker.launch.local_rank, str(run.device)


def test_local_ranks_are_counted_on_each_host(cpu):
    assert cpu(_place, 3, "aba", None) == [(0, 3, 0, "cpu"), (1, 3, 0, "cpu"), (2, 3, 1, "cpu")]


@pytest.mark.parametrize(("gpus", "expected"), [(None, "01"), ((1, 0), "10"), ((0, 0), "01")])
def test_the_scripts_choice_of_gpus_is_kept(sim, gpus, expected):
    places = sim(_place, 2, "aa", gpus, values=False)
    assert [place[3] for place in places] == [f"cuda:{index}" for index in expected]


def _warnings_of(run):
    return [each.message for each in run._runtime.worker.findings.all() if each.kind == "process_group"]


def _disagree():
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(paceline.PacelineError, match=r"WORLD_SIZE=2\. The processes would train apart"):
        toy.train([1, 1])
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore("swapped", 2), rank=1 - rank, world_size=2)
    with toy.new_run() as swapped:
        pass
    dist.destroy_process_group()
    os.environ["WORLD_SIZE"] = "1"
    with toy.new_run(run_dir=f"alone{rank}") as late:
        dist.init_process_group("gloo", store=dist.FileStore("late", 2), rank=rank, world_size=2)
        toy.attach(late)
    return swapped.rank, _warnings_of(swapped), _warnings_of(late)


def test_a_group_that_disagrees_with_the_variables_or_comes_late_is_named(cpu):
    first, (rank, [swapped], [late]) = cpu(_disagree, 2)
    assert first[:2] == (1, []) and rank == 0
    assert "rank 0 of 2, whose environment has RANK=1" in swapped and "each of them trains alone" in late

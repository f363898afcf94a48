"""launch/nodes.sh, on two nodes that are network namespaces."""

import itertools

import pytest

import jobs
import toy
from jobs import LAUNCH
from namespaces import two_nodes

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes(tmp_path):
    with two_nodes(tmp_path) as nodes:
        yield nodes


@pytest.fixture
def start_node(nodes, start):
    def start_node(name, *arguments, private=(), **env):
        settings = {"NNODES": 2, "HEAD": "node1", "RANKS": 1, "RESTARTS": 0}
        interfaces = {"GLOO_SOCKET_IFNAME": None, "NCCL_SOCKET_IFNAME": None}
        command = [*nodes.on(name, private), LAUNCH / "nodes.sh", *arguments]
        return start(*command, **settings | interfaces | env)

    return start_node


def test_two_unequal_nodes_train_without_a_shared_file_system(start_node, tmp_path):
    (tmp_path / "outputs").mkdir()
    started = [
        start_node("node0", "train.py", jobs.SMALL_BATCHES, RANKS=2),
        start_node("node1", "train.py", jobs.SMALL_BATCHES, private=[tmp_path / "outputs"]),
    ]
    for job in started:
        job.succeed()
    (folder,) = (tmp_path / "outputs").iterdir()
    summary = toy.read(folder, "summary.json", ".")
    assert [summary[key] for key in ("status", "world_size", "steps", "syncs")] == ["finished", 3, 20, 2]
    assert {path.name for path in folder.glob("rank*.log")} == {"rank0.log", "rank1.log"}
    assert [rank["rank"] for rank in toy.read(folder, "memory.json", ".")["ranks"]] == [0, 1, 2]
    assert (folder / "model.safetensors").exists() and "cannot be saved" in started[0].output
    seen = [number for _, examples in jobs.steps_seen(tmp_path, folder.name, 3) for number in examples]
    assert sorted(seen) == list(range(240))


def test_an_elastic_job_gains_a_node_and_loses_it_and_sees_each_example_once(nodes, start_node, tmp_path):
    (tmp_path / "hold").touch()
    # By default torchrun waits 30 s for more nodes, and 15 s for a silent one.
    brisk = "--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"
    arguments = [brisk, "train.py", "data.batch_size=1", "sync.every=2", "checkpoint.every=4", "timeout_s=10"]
    elastic = {"NNODES": "1:2", "RESTARTS": 1}
    head = start_node("node1", *arguments, **elastic)
    head.held_ranks(1)
    (folder,) = (tmp_path / "outputs").iterdir()
    # torchrun numbers nodes by name, so the one that comes and goes holds rank 0.
    guest = start_node("node0", *arguments, **elastic)
    assert guest.variables_of(*guest.held_ranks(1))["RANK"] == "0"

    def steps_together():
        return sorted({step for step, _ in jobs.steps_seen(tmp_path, folder.name, 2)})

    head.await_(lambda: len(steps_together()) >= 7)
    nodes.unplug("node0")
    guest.kill()
    (tmp_path / "hold").unlink()
    head.succeed()

    assert list(folder.parent.iterdir()) == [folder]
    summary = toy.read(folder, "summary.json", ".")
    assert (summary["status"], summary["world_size"], summary["samples"]) == ("finished", 1, 240)
    alone, joined_at = jobs.steps_seen(tmp_path, folder.name, 1), steps_together()[0]
    resumed_at = min(step for step, _ in alone if step >= joined_at)
    assert 0 < joined_at < resumed_at
    # The steps after the last checkpoint went with the lost node.
    kept = [row for row in jobs.steps_seen(tmp_path, folder.name, 2) if row[0] < resumed_at]
    assert sorted(itertools.chain(*(examples for _, examples in alone + kept))) == list(range(240))


def test_checkpoints_without_a_shared_file_system_fail_at_the_start(start_node, tmp_path):
    (tmp_path / "outputs").mkdir()
    arguments = ["train.py", "checkpoint.every=5"]
    started = [
        start_node("node0", *arguments),
        start_node("node1", *arguments, private=[tmp_path / "outputs"]),
    ]
    for job in started:
        assert job.wait() == 1 and "Checkpoints need a shared file system" in job.output, job.output
    assert not list(tmp_path.glob("seen/*"))

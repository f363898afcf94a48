"""sync.every=auto. A scripted clock stands in for time, so that the answers are exact."""

import pytest
from torch import nn

import paceline
import resuming
import toy
from paceline.sync import clock


@pytest.mark.parametrize(
    ("keys", "sync_s", "steps"),
    [({}, 1.01, 192), ({"max_share": "20%"}, 1.01, 41), ({}, 0.0, 1), ({"overlap_steps": 3}, 0.001, 12)],
)
def test_the_period_is_the_smallest_that_keeps_to_the_share(keys, sync_s, steps):
    assert clock.smallest_period(paceline.Average(every="AUTO", **keys), sync_s, 0.1) == steps


def _train_by_a_scripted_clock(counts, sync_s, max_steps=None):
    now, synced_at = [0.0], []

    class Costly(paceline.SyncRule):
        def update(self, mean, state, ranks):
            # The first sync is dear, and rank 0 comes early, and so waits.
            now[0] += (sync_s + 5 * (run.rank == 0)) * (1 if synced_at else 9)
            synced_at.append(run.steps)
            return mean

    clock.stamp = lambda _: now[0]
    rule, stop = Costly(every="auto", max_share=0.2), paceline.StopConfig(max_steps=max_steps)
    with toy.new_run(sync=rule, stop=stop, checkpoint=resuming.every(1000)) as run:
        run.attach(nn.Linear(4, 4))
        for step in run.batches(iter(range(counts[run.rank]))):
            now[0] += 50 if step == 9 else 0.5 * (1 + run.rank % 2)
    return synced_at


def test_ranks_agree_on_the_period_and_keep_it_on_resume(cpu, tmp_path):
    assert cpu(_train_by_a_scripted_clock, 2, (60, 60), 2.1, 33) == [[4, 8, 12, 16, 20, 29, 33]] * 2
    assert cpu(_train_by_a_scripted_clock, 2, (60, 60), 100.0) == [[38, 47, 56, 60]] * 2
    assert toy.read(tmp_path, "summary.json")["sync_every"] == 9
    assert "sync.every=auto chose 9" in (tmp_path / "run/rank1.log").read_text()


def test_a_rank_that_has_run_out_takes_the_same_period(cpu):
    assert cpu(_train_by_a_scripted_clock, 3, (40, 40, 0), 2.1)[1] == [4, 8, 12, 16, 20, 29, 38, 40]


def _read_and_then_train():
    with toy.new_run(sync=paceline.Average(every="auto")) as run:
        _, loss_fn = toy.attach(run)
        for _ in run.batches(iter(range(40))):
            pass
        for batch in run.batches(toy.stream(run.rank, 16)):
            run.step(loss_fn, batch)


def test_a_pass_that_only_reads_is_not_timed(cpu, tmp_path):
    cpu(_read_and_then_train, 2)
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["sync_every"], summary["syncs"]) == (None, 14)


def _check_chosen(launcher, tmp_path, **keys):
    toy.assert_same(*launcher(toy.train, 2, (30, 30), sync=paceline.Diloco(every="auto", **keys)))
    return toy.read(tmp_path, "summary.json")["sync_every"]


def test_a_period_is_chosen_beside_overlap_and_warm_up(cpu, tmp_path):
    assert _check_chosen(cpu, tmp_path, overlap_steps=1, warmup_steps=5, compress="int8") >= 4


def test_a_period_is_chosen_on_gpus(cuda, tmp_path):
    assert _check_chosen(cuda, tmp_path) >= 1

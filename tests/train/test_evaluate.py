"""run.evaluate, run.due and run.log."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import paceline
import toy
from oracle import Oracle


def _scores(model, batch):
    chosen = batch[1] == 0
    return {
        "loss": toy.loss_of(model, batch),
        "class_0_loss": (toy.loss_of(model, (batch[0][chosen], batch[1][chosen])), chosen.sum()),
    }


def _score_in_mid_period(count):
    with toy.new_run(sync=paceline.Average(every=100), data=paceline.DataConfig(batch_size=3)) as run:
        model, loss_fn = toy.attach(run)
        data = toy.make_data(count, seed=7)
        sampler = DistributedSampler(data, run.world_size, run.rank)
        own = data[run.rank :: run.world_size]
        sources = [
            data,
            DataLoader(data, batch_size=7, shuffle=True, drop_last=True),
            DataLoader(data, batch_size=7, sampler=sampler),
            iter([own] if len(own[0]) else []),
        ]
        for _ in run.epochs(1):
            for batch in run.batches(toy.stream(run.rank, 4)):
                run.step(loss_fn, batch)
            return [run.evaluate(lambda batch: _scores(model, batch), source) for source in sources]
    return None


def _check_scores(ranks, count):
    model = toy.make_model().eval()
    model.load_state_dict(Oracle(len(ranks), every=100).train([4] * len(ranks))[0])
    whole = _scores(model, toy.make_data(count, seed=7).tensors)
    expected = {"loss": whole["loss"].item(), "class_0_loss": whole["class_0_loss"][0].item()}
    assert all(repr(scores) == repr(ranks[0]) for scores in ranks)
    for scores in ranks[0]:
        assert scores == pytest.approx(expected, rel=1e-4, nan_ok=True)


@pytest.mark.parametrize(("world", "count"), [(1, 101), (2, 101), (3, 101), (3, 2)])
def test_the_consensus_model_scores_each_example_once(cpu, world, count):
    _check_scores(cpu(_score_in_mid_period, world, count), count)


def test_the_consensus_model_scores_each_example_once_on_gpus(cuda):
    _check_scores(cuda(_score_in_mid_period, 2, 23), 23)


def _train_and_evaluate(rule, periods, width):
    results = []
    for period in periods:
        with toy.new_run(run_dir=f"run{period}", sync=rule) as run:
            model = (
                toy.make_model()
                .append(torch.nn.Dropout(0.2))
                .append(torch.nn.Linear(3, width))
                .to(run.device)
            )
            run.attach(model, toy.make_optimizer(model))
            model[0].eval()
            valid = DataLoader(toy.make_data(9), batch_size=4, shuffle=True)

            def score(batch, model=model):
                assert not model[1].training and not torch.is_grad_enabled()
                return {
                    "loss": toy.loss_of(model, batch) + random.random() + torch.rand(1, device=run.device)
                }

            for batch in run.batches(toy.stream(run.rank, 9)):
                run.step(lambda batch, model=model: toy.loss_of(model, batch) * random.random(), batch)
                if run.due(period):
                    run.evaluate(score, valid)
            assert model.training and not model[0].training
            results.append(toy.weights_of(model))
    return results


@pytest.mark.parametrize(
    "rule",
    [
        paceline.Average(every=5),
        paceline.NoSync(),
        paceline.Gradient(),
        paceline.Easgd(every=3, warmup_steps=3),
    ],
    ids=lambda rule: rule.name,
)
def test_evaluating_more_often_changes_nothing(cpu, rule):
    for often, never in cpu(_train_and_evaluate, 2, rule, (2, 500), width=100_000):
        toy.assert_same(often, never)


def test_evaluating_more_often_changes_nothing_on_gpus(cuda):
    for often, never in cuda(_train_and_evaluate, 2, paceline.Average(every=5), (2, 500), width=5):
        toy.assert_same(often, never)


def _when_due():
    with toy.new_run() as run:
        toy.attach(run)
        inside, between = [], []
        for epoch in run.epochs(4):
            inside += [(epoch, index) for index in run.batches(iter(range(3 + run.rank))) if run.due(5)]
            between.append(run.due(7))
        return inside, between, run.steps


def test_ranks_are_due_together_even_after_uneven_passes(cpu):
    assert cpu(_when_due, 2) == [
        ([(1, 1), (2, 2)], [False, True, False, True], 12),
        ([(1, 1), (2, 2), (3, 3)], [False, True, False, True], 16),
    ]


def _evaluate_after_a_stream_ended():
    with toy.new_run() as run:
        _, loss_fn = toy.attach(run)
        for _ in run.batches(toy.stream(run.rank, [9, 2, 9][run.rank])):
            if run.due(4):
                run.evaluate(lambda batch: {"loss": loss_fn(batch)}, toy.make_data(9))


def test_evaluating_after_a_stream_ended_names_its_rank(cpu):
    outcomes = cpu.outcomes(_evaluate_after_a_stream_ended, 3)
    toy.assert_all_fail(outcomes, "rank 1 has run out of batches after 2 steps", "run.evaluate")


def _log():
    with toy.new_run() as run:
        toy.attach(run)
        total = torch.zeros((), device=run.device)
        for _ in run.batches(iter(range(600))):
            total += run.rank + 1
            run.log(total=total, note="a\nb", step=-1, broken=float("nan"))


def _check_log(tmp_path):
    rows = [row for row in toy.read(tmp_path, "metrics.jsonl") if "total" in row]
    for rank in range(2):
        own = [(row["step"], row["total"]) for row in rows if row["rank"] == rank]
        assert own == [(step, (step + 1) * (rank + 1)) for step in range(600)]
    assert {(row["format"], row["note"], row["logged_step"], row["broken"]) for row in rows} == {
        (1, "a\nb", -1, None)
    }


def test_every_ranks_values_are_logged_as_they_were_then(cpu, tmp_path):
    cpu(_log, 2)
    _check_log(tmp_path)


def test_values_on_the_gpu_are_logged_as_they_were_then(cuda, tmp_path):
    cuda(_log, 2)
    _check_log(tmp_path)


class Calls(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("unset", torch.tensor(torch.nan))

    def forward(self, batch):
        self.count = self.count + 1
        return {"mean": batch.double().mean()}


def _evaluate_on_the_training_loader():
    orders = []
    for evaluates in (False, True):
        with toy.new_run(run_dir=f"run{evaluates}") as run:
            run.attach(model := Calls())
            generator = torch.Generator().manual_seed(1)
            loader = DataLoader(
                range(40), 2, True, num_workers=1, persistent_workers=True, generator=generator
            )
            orders.append([])
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    orders[-1] += batch.tolist()
                    if evaluates and run.due(3):
                        run.evaluate(model, loader)
    return orders, model.count.item()


def test_evaluation_leaves_the_training_loader_and_rebound_buffers_alone(cpu):
    for (without, with_evaluation), count in cpu(_evaluate_on_the_training_loader, 2):
        assert with_evaluation == without and len(without) == 40
        assert count == 0


class Pictures(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.full((3, 2), float(number)) for number in range(33))


def _score_lists_of_pictures():
    with toy.new_run() as run:
        toy.attach(run)
        return run.evaluate(lambda batch: {"mean": torch.stack(batch).mean()}, Pictures(), collate_fn=list)


def test_a_streams_examples_are_counted_whatever_its_batches_look_like(cpu):
    assert cpu(_score_lists_of_pictures) == [{"mean": 16}]


def _time_first():
    return DataLoader([torch.zeros(4)] * 6 + [torch.ones(30)] * 2, batch_size=3, collate_fn=pad_sequence)


def _graphs():
    return iter(
        [(torch.ones(nodes, 3), torch.full((2 + 4 * (not y),), y)) for nodes, y in ((70, 1.0), (9, 0.0))]
    )


def _batch_first():
    return iter([torch.zeros(3, 5), torch.zeros(3, 9), torch.ones(2, 7)])


def _mean(batch):
    return {"mean": (batch[-1] if isinstance(batch, tuple) else batch).mean()}


@pytest.mark.parametrize(
    ("make", "score", "count", "is_doubted"),
    [
        (lambda: tqdm(_time_first(), disable=True), _mean, None, False),
        (lambda: enumerate(_time_first()), _mean, None, False),
        (lambda: zip(_time_first(), _time_first(), strict=True), _mean, None, False),
        (lambda: iter(list(_time_first())), _mean, None, True),
        (lambda: iter(list(_time_first())), _mean, lambda batch: batch.size(1), False),
        (_graphs, _mean, None, True),
        (_graphs, _mean, lambda batch: len(batch[1]), False),
        (_graphs, lambda batch: {"mean": (batch[1].mean(), len(batch[1]))}, None, False),
        (_batch_first, _mean, None, False),
    ],
)
def test_batches_are_counted_rightly_or_with_a_warning(tmp_path, make, score, count, is_doubted):
    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        toy.attach(run)
        scores = run.evaluate(score, make(), count=count)
        kinds = [finding.kind for finding in run._runtime.worker.findings.all()]
    assert kinds == ["guessed_count"] * is_doubted
    assert is_doubted or scores == {"mean": 0.25}


@pytest.mark.parametrize("count", [3, lambda batch: 0, lambda batch: 2.5, lambda batch: batch.shape])
def test_a_bad_count_is_refused(tmp_path, count):
    with pytest.raises(paceline.PacelineError, match="count="), toy.new_run(run_dir=tmp_path / "run") as run:
        toy.attach(run)
        run.evaluate(_mean, _batch_first(), count=count)

"""Batches whose first dimension may not be their examples, and a script's own `split`."""

import copy
import os
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import paceline
import toy
from paceline.autotune.sizes import BatchSizer, Sizes
from paceline.sync.gradients import buckets


def kinds_of(run):
    return [finding.message[:32] for finding in run._runtime.worker.findings.all()]


class Tagger(nn.Module):
    def __init__(self, batch_first=False):
        super().__init__()
        self.rnn = nn.GRU(3, 5, 2, dropout=0.0, batch_first=batch_first)
        self.head = nn.Linear(5, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def by_step(model, x):
    return (model(x) - x[..., :2]).square().mean()


def by_last_step(model, batch):
    return F.cross_entropy(model(batch[0])[-1], batch[1])


def by_masked_rows(model, batch):
    out, rows = model.head(batch["x"]), batch["rows"]
    owned = rows[:, 0] == torch.arange(len(out))[:, None]
    return ((out[:, :1] - rows[:, 1]).square() * owned).sum() / len(out)


def by_indexed_rows(model, batch):
    return (model.head(batch["x"])[batch["rows"][:, 0].long(), 0] - batch["rows"][:, 1]).square().mean()


def boxes(rows=13):
    return {"x": torch.randn(8, 5), "rows": torch.stack([torch.arange(rows) * 8 // 13, torch.randn(rows)], 1)}


def by_contrast(model, x):
    return F.cross_entropy(model.head(x) @ model.head(x.flip(1)).T, torch.arange(len(x)))


def error_of(loss_of, batch, count=None, model=None, split=None):
    """How far the step's gradient is from the whole batch's, and the run's warnings."""
    with toy.new_run(device="cpu", run_dir=None, data={"micro_batch_size": 4}) as run:
        model = model or Tagger()
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
        loss_of(plain := copy.deepcopy(model), batch).backward()
        for each in run.batches(iter([batch]), count=lambda _: count) if count else [batch]:
            run.step(lambda part: loss_of(model, part), each, split=split)
        return ((model.head.weight.grad - plain.head.weight.grad).abs().max().item(), kinds_of(run))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("loss_of", "make", "count"),
    [
        (by_step, lambda: torch.randn(12, 6, 3), None),
        (by_step, lambda: torch.randn(8, 8, 3), 8),
        (by_last_step, lambda: (torch.randn(8, 8, 3), torch.arange(8) % 2), 8),
        (by_last_step, lambda: (torch.randn(5, 8, 3), torch.arange(8) % 2), 8),
        (by_masked_rows, boxes, 8),
        (by_indexed_rows, boxes, 8),
        (by_masked_rows, lambda: boxes(rows=8), 8),
        (by_indexed_rows, lambda: boxes(rows=8), 8),
        (by_contrast, lambda: torch.randn(8, 5), 8),
    ],
)
def test_a_batch_that_a_cut_would_spoil_is_taken_whole(loss_of, make, count):
    assert error_of(loss_of, make(), count) == (0, ["data.micro_batch_size is ignored"])


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_young_transformer_shows_where_its_examples_are(batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.ModuleDict({"embed": nn.Embedding(500, 32), "body": body, "head": nn.Linear(32, 500)})

    def loss_of(model, batch):
        return F.cross_entropy(
            model.head(model.body(model.embed(batch[0]))).flatten(0, 1), batch[1].flatten()
        )

    _, warnings = error_of(loss_of, tuple(torch.randint(500, (2, 12, 10))), model=model)
    assert warnings == ([] if batch_first else ["data.micro_batch_size is ignored"])


def test_a_batch_that_fits_neither_way_is_cut_with_a_warning():
    def loss_of(model, x):
        if len(x) > 4 and model is tagger:
            raise torch.OutOfMemoryError
        return by_step(model, x)

    _, warnings = error_of(loss_of, torch.randn(12, 6, 3), model=(tagger := Tagger()))
    assert warnings[-1] == "Training goes on with wrong grad"


def _time_first_on_ranks():
    buckets.LEAST_BUCKET_BYTES, results = 1, []
    for size in (4, None):
        rule = paceline.Gradient(transport="collective")
        with toy.new_run(
            run_dir=None, seed=0, sync=rule, data={"batch_size": 6, "micro_batch_size": size}
        ) as run:
            run.attach(model := Tagger(), toy.make_optimizer(model))
            # Rank 1's are too short to be cut.
            for batch in run.batches(torch.randn(60, 6, 3)):
                x = batch[: 3 if run.rank else 6]
                run.step(lambda x, model=model: (by_step(model, x), 6), x)
        results.append(toy.weights_of(model))
    return results


def test_batches_that_are_taken_whole_are_synced(cpu):
    for checked, plain in cpu(_time_first_on_ranks, 2):
        toy.assert_near(checked, plain)


def test_a_square_batch_of_examples_is_cut_with_no_warning():
    error, warnings = error_of(by_step, torch.randn(8, 8, 3), 8, Tagger(batch_first=True))
    assert error < 1e-6 and warnings == []


def test_a_sum_and_a_mean_over_tokens_are_told_to_return_a_weight():
    def by_tokens(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    labels = torch.randint(2, (8, 6)).masked_fill(torch.arange(6) > torch.arange(8)[:, None], -100)
    for loss_of in by_tokens, lambda model, batch: model(batch[0]).square().sum():
        _, warnings = error_of(loss_of, (torch.randn(8, 6, 3), labels), model=Tagger(batch_first=True))
        assert warnings == ["Micro-batches do not add up to t"]


def by_classes(model, batch, weights=(1.0, 9.0), gives_weight=False):
    loss = nn.CrossEntropyLoss(weights := torch.tensor(weights))(model.head(batch[0]), batch[1])
    return (loss, weights[batch[1]].sum()) if gives_weight else loss


def by_mask(model, batch):
    return (model.head(batch[0]).square().sum(2) * batch[1]).sum() / batch[1].sum()


def by_padding(model, batch):
    return F.cross_entropy(model.head(batch[0]).transpose(1, 2), batch[1], ignore_index=0)


def by_penalty(model, batch):
    """It fails on the layers that the check freezes, and is right in the step."""
    model.rnn.weight_ih_l0.retain_grad()
    return model.head(batch[0]).square().mean()


RARE_CLASS, LATE_PADDING = (torch.arange(8) == 7).long(), (torch.arange(48).view(8, 6) < 45).long()


@pytest.mark.parametrize(
    ("loss_of", "shape", "labels", "fix"),
    [
        (by_classes, (8, 5), RARE_CLASS, "class_weights[labels].sum()"),
        (partial(by_classes, gives_weight=True), (8, 5), RARE_CLASS, None),
        (partial(by_classes, weights=(2.0, 2.0)), (8, 5), RARE_CLASS, None),
        (by_mask, (8, 6, 5), torch.arange(6) <= torch.arange(8)[:, None], "return loss, tokens"),
        (by_mask, (8, 6, 5), torch.ones(8, 6), None),
        (by_padding, (8, 6, 5), LATE_PADDING, "(labels != 0).sum()"),
        (by_padding, (8, 6, 5), torch.ones(8, 6).long(), None),
        (by_penalty, (8, 6, 5), torch.ones(8), None),
    ],
)
def test_a_counted_batch_gives_the_whole_gradient_or_the_line_that_does(loss_of, shape, labels, fix):
    with toy.new_run(device="cpu", data={"micro_batch_size": 4, "shuffle": False}) as run:
        run.attach(model := Tagger(), torch.optim.SGD(model.parameters(), lr=0.0))
        for batch in run.batches(TensorDataset(torch.randn(shape), labels)):
            result = loss_of(plain := copy.deepcopy(model), batch)
            (result[0] if isinstance(result, tuple) else result).backward()
            run.step(lambda part: loss_of(model, part), batch)
        assert torch.allclose(model.head.bias.grad, plain.head.bias.grad, atol=1e-6) == (fix is None)
        assert [fix in each.message for each in run._runtime.worker.findings.all()] == [True] * bool(fix)


def test_noise_hides_no_wrong_cut():
    def noisy(model, x):
        return by_step(model, F.dropout(x, 0.3) + torch.randn_like(x))

    assert error_of(noisy, torch.randn(12, 6, 3))[1] == ["data.micro_batch_size is ignored"]
    shuffled = error_of(
        lambda model, x: by_step(model, x[:, torch.randperm(6)] + random.random()), torch.randn(12, 6, 3)
    )
    assert shuffled[1] == ["data.micro_batch_size cuts this "]


def by_rows(batch, size):
    return [(part, len(part)) for part in batch.split(size)]


def train_with_side_effects(split, precision):
    with toy.new_run(
        device="cpu", run_dir=None, seed=0, precision=precision, data={"micro_batch_size": 4}
    ) as run:
        model = nn.Sequential(nn.Dropout(0.3), toy.make_model())
        run.attach(model, toy.make_optimizer(model))
        calls, sizes, totals, own = 0, [], {"loss": torch.zeros(())}, torch.Generator().manual_seed(3)

        def loss_fn(x):
            nonlocal calls
            calls += 1
            sizes.append(len(x))
            loss = (model(x.mul_(2) + torch.randn(x.shape, generator=own)).float() - calls).square().mean()
            totals["loss"] += loss.detach()
            run.log(calls=calls)
            return loss

        for x, _ in toy.stream(0, 3):
            run.step(loss_fn, x.clone(), split=split)
        assert kinds_of(run) == [] and model.training
    rows = [row for row in toy.read(run.dir, "metrics.jsonl", ".") if "calls" in row]
    return toy.weights_of(model), calls, sizes, totals, torch.rand(2), len(rows)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_check_leaves_no_trace(precision):
    toy.assert_same(train_with_side_effects(by_rows, precision), train_with_side_effects(None, precision))


def by_columns(batch, size):
    for part in batch.split(size, dim=1):
        yield part, part.size(1)


@pytest.mark.parametrize("length", [3, 12])
def test_an_own_split_gives_the_whole_batchs_gradient(length):
    def loss_of(model, x):
        widths.append(x.size(1))
        return by_step(model, x)

    widths = []
    error, warnings = error_of(loss_of, torch.randn(length, 7, 3), split=by_columns)
    assert error < 1e-6 and warnings == [] and widths == [7, 4, 3]


def test_a_split_that_gives_no_counts_is_refused():
    with pytest.raises(paceline.PacelineError, match=r"pairs \(micro_batch, examples\)"):
        error_of(by_step, torch.randn(2, 7, 3), split=lambda x, size: x.split(size, dim=1))


def test_an_own_split_is_asked_for_smaller_parts_when_memory_runs_out(monkeypatch):
    monkeypatch.setattr(BatchSizer, "sizes_for", lambda *_: Sizes(8, 8))
    with toy.new_run(device="cpu", data={"micro_batch_size": "auto"}) as run:
        model, batch, widths = Tagger(), torch.randn(2, 8, 3), []
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))

        def loss_fn(x):
            widths.append(x.size(1))
            if x.size(1) > 2:
                raise torch.OutOfMemoryError
            return by_step(model, x)

        toy.assert_near(run.step(loss_fn, batch, split=by_columns), by_step(model, batch).detach())
    assert widths == [8, 4, 2, 2, 2, 2]


def _step_on_time_first_batches(micro_batch_size):
    with toy.new_run(sync="gradient", data={"micro_batch_size": micro_batch_size}) as run:
        run.attach(model := nn.Linear(1, 1, bias=False), torch.optim.SGD(model.parameters(), lr=0.0))
        batch = torch.full((12, 5 - 2 * run.rank, 1), 8.0 * run.rank)
        for own in run.batches(iter([batch]), count=lambda batch: batch.size(1)):
            run.step(lambda batch: model(batch).mean(), own)
            gradient = model.weight.grad.item()
    return gradient


@pytest.mark.parametrize("micro_batch_size", [None, 5])
def test_ranks_are_weighted_by_the_count_of_a_time_first_batch(cpu, micro_batch_size):
    assert cpu(_step_on_time_first_batches, 2, micro_batch_size) == pytest.approx([8 * 3 / 8] * 2)


def _warnings_of_unequal_streams():
    wide, found = 5 - 2 * int(os.environ["RANK"]), {}
    cases = {
        "time first": ([(12, wide, 1)] * 5, {}, None),
        "counted": ([(12, wide, 1)] * 5, {"count": lambda batch: batch.size(1)}, None),
        "weighted": ([(12, wide, 1)] * 5, {}, wide),
        "batch first": ([(wide, 12, 1)] * 5, {}, None),
        "padded": ([(12, wide + step % 3, 1) for step in range(5)], {}, None),
    }
    for name, (shapes, options, weight) in cases.items():
        with toy.new_run(run_dir=name, sync="gradient") as run:
            run.attach(model := nn.Linear(1, 1), torch.optim.SGD(model.parameters(), lr=0.0))
            for batch in run.batches(map(torch.randn, shapes), **options):
                run.step(lambda x, model=model, weight=weight: (model(x).mean(), weight), batch)
            found[name] = [each.kind for each in run._runtime.worker.findings.all()]
    return {name: kinds for name, kinds in found.items() if kinds}


def test_a_count_that_only_the_ranks_together_put_in_doubt_is_warned_of(cpu):
    assert cpu(_warnings_of_unequal_streams, 2)[0] == {"time first": ["guessed_count"]}


@pytest.mark.parametrize(
    ("ignored", "is_weighted", "warns"), [(2, False, True), (2, True, False), (0, False, False)]
)
def test_ignored_labels_need_a_weight(tmp_path, ignored, is_weighted, warns):
    labels = torch.zeros(16, 3, dtype=torch.int64)
    labels[8::4, :ignored] = -100
    with toy.new_run(
        run_dir=tmp_path / "run",
        device="cpu",
        data={"batch_size": 4, "micro_batch_size": 2, "shuffle": False},
    ) as run:
        run.attach(model := nn.Linear(1, 2), torch.optim.SGD(model.parameters(), lr=0.1))

        def loss_fn(labels):
            loss = F.cross_entropy(model(torch.ones(labels.numel(), 1)), labels.flatten())
            return (loss, (labels != -100).sum()) if is_weighted else loss

        for batch in run.batches(labels):
            run.step(loss_fn, batch)
    found = [each["message"] for each in toy.read(tmp_path, "memory.json")["warnings"]]
    assert ["`return loss, " in message for message in found] == [True] * warns

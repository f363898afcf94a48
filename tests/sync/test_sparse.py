"""`sync=sparse_link`: its code, its rule, and the weights that a script sets itself."""

import itertools
import re
from functools import partial

import pytest
import torch
from torch import nn

import islands
import paceline
import resuming
import toy
from economy import expect_many_runs
from paceline.sync.compression.sparse import SparseCodec, sent_share

CPU, NUMBERS = torch.device("cpu"), itertools.count()


def taken_from(values, block):
    """Returns the message, and what it decodes to. `values` keeps the rest."""
    codec = SparseCodec(block, CPU)
    codec.take(values, message := torch.zeros(codec.row_bytes(len(values)), dtype=torch.uint8))
    codec.mean_of(message[None], torch.ones(1), sent := torch.empty_like(values))
    return message, sent


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("block", [4, 6, 63, 127])
@pytest.mark.parametrize("numel", [1, 62, 64, 4032, 4033, 50_000])
def test_each_block_sends_its_largest_value_and_the_rest_is_kept(dtype, block, numel):
    values = torch.randn(numel, dtype=dtype, generator=torch.Generator().manual_seed(numel)) * 1e-4
    message, sent = taken_from(rest := values.clone(), block)
    torch.testing.assert_close(sent + rest, values, rtol=0, atol=1e-10)
    assert len(message) < 4 * numel * sent_share(block) + 66.01
    for own, own_sent in zip(values.split(block), sent.split(block), strict=True):
        assert own_sent.nonzero().flatten().tolist() in ([], [own.abs().argmax()])
    largest = torch.stack([own.abs().max() for own in values.split(block)])
    assert (values - sent)[sent != 0].norm() < 0.25 * largest.norm() <= 0.3 * sent.norm()


def test_what_has_not_changed_stays_exactly_as_it_is():
    values = torch.zeros(10_000)
    values[5000] = -3.0
    assert torch.equal(taken_from(values.clone(), 63)[1], values)
    assert not taken_from(torch.zeros(100), 63)[1].any()


def test_a_value_is_the_weighted_mean_of_the_ranks_that_sent_it():
    changes = torch.zeros(3, 126)
    changes[0, 5], changes[1, 5], changes[2, 6], changes[2, 100] = 1.0, 2.0, 4.0, 4.0
    messages = torch.stack([taken_from(each, 63)[0] for each in changes])
    SparseCodec(63, CPU).mean_of(messages, torch.tensor([3.0, 1.0, 7.0]), mean := torch.empty(126))
    assert {at: mean[at].item() for at in mean.nonzero().flatten().tolist()} == {5: 1.25, 6: 4.0, 100: 4.0}


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_so(bad):
    assert not taken_from(torch.tensor([1.0, bad, 2.0]), 63)[1].isfinite().all()


def new_run(sync=None, **settings):
    expect_many_runs()
    return toy.new_run(
        **{"run_dir": f"run{next(NUMBERS)}", "sync": paceline.SparseLink(**sync or {})} | settings
    )


def attach(run, numel=1000, dtype=torch.float32):
    """With a rate of 1, a step subtracts its batch from the weights."""
    model = nn.ParameterList([torch.zeros(size, dtype=dtype) for size in (numel, 10)]).to(run.device)
    run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
    return model, lambda batch: torch.cat([*model]) @ batch[0].to(dtype)


def changes_of(rank, count, numel=1000):
    return torch.randn(count, 1, numel + 10, generator=torch.Generator().manual_seed(rank))


def weights_of(model):
    return torch.cat([*model]).detach().cpu()


def _train(counts, sync=None, numel=1000, dtype=torch.float32, **settings):
    with new_run(sync, **settings) as run:
        model, loss_fn = attach(run, numel, dtype)
        for batch in run.batches(iter(changes_of(run.rank, counts[run.rank], numel))):
            run.step(loss_fn, batch)
        return weights_of(model)


def by_hand(counts, every=1, block=63, outer_lr=0.6, error_decay=0.95):
    """The rule's equations, for a run whose last period is whole."""
    base, errors = torch.zeros(1010), torch.zeros(len(counts), 1010)
    for first in range(0, max(counts), every):
        total, senders = torch.zeros(2, 1010)
        for rank, count in enumerate(counts):
            if len(steps := changes_of(rank, count)[first : first + every, 0]):
                change = torch.stack([base, *-steps]).cumsum(0)[-1] - base
                errors[rank] = change + error_decay * errors[rank]
                sent = taken_from(errors[rank], block)[1]
                total, senders = total + len(steps) * sent, senders + len(steps) * (sent != 0)
        base = base + outer_lr * total / senders.clamp(min=1)
    return base


CASES = [
    ((6, 6, 6), {}),
    ((2, 6, 5), {"transport": "collective"}),
    ((6, 3, 0), {"every": 2, "block": 6, "outer_lr": 1.0, "error_decay": 0.5, "offload": True}),
]


def _each_case():
    return [_train(*case) for case in CASES]


def assert_follow_the_equations(by_rank):
    toy.assert_same(*by_rank)
    for weights, (counts, sync) in zip(by_rank[0], CASES, strict=True):
        settings = {key: value for key, value in sync.items() if key not in ("transport", "offload")}
        toy.assert_near(weights, by_hand(counts, **settings), 1e-4)


def test_the_ranks_follow_the_equations_and_agree_to_the_bit(cpu):
    assert_follow_the_equations(cpu(_each_case, 3))


def test_gpus_follow_the_equations_and_agree_to_the_bit(cuda):
    assert_follow_the_equations(cuda(_each_case, 3, timeout_s=120))


LARGE = 1_500_001


def _large():
    cases = {
        "shared": {},
        "collective": {"sync": {"transport": "collective", "block": 4}},
        "overlap": {"sync": {"every": 2, "overlap_steps": 1}},
        "bf16": {"dtype": torch.bfloat16},
        "offload": {"sync": {"offload": True}},
    }
    return {name: _train((4, 4), numel=LARGE, run_dir=name, **case) for name, case in cases.items()}


def test_a_model_of_many_chunks_moves_the_right_way_with_few_bytes_and_itemised_state(cpu, tmp_path):
    first, second = cpu(_large, 2, timeout_s=120)
    toy.assert_same(first, second)
    toy.assert_same(first["shared"], first["offload"])
    dense = -sum(changes_of(rank, 4, LARGE).sum((0, 1)) for rank in range(2))
    for name, weights in first.items():
        parts = zip(weights.float().split(100_001), dense.split(100_001), strict=True)
        assert min(torch.cosine_similarity(*pair, dim=0) for pair in parts) > 0.15, name
    rows = [row for row in toy.read(tmp_path, "metrics.jsonl", "shared") if row["rank"] == 0]
    assert [4 * LARGE / row["sync_bytes"] for row in rows] == pytest.approx([244] * 4, rel=0.02)
    for name, size in [("shared", 4 * LARGE), ("bf16", 2 * LARGE), ("offload", 0)]:
        parts = toy.read(tmp_path, "memory.json", name)["ranks"][0]["sync_parts"]
        held = [parts.get(f"compression {part}", 0) for part in ("base", "error")]
        assert held == pytest.approx([size] * 2, rel=0.001)


EDITS = {
    "in place": lambda model: nn.init.constant_(model[0], 7.0),
    "load_state_dict": lambda model: model.load_state_dict({"0": torch.full((1000,), 7.0)}, strict=False),
    "through data": lambda model: model[0].data.fill_(7.0),
    "beside new data": lambda model: (model[0].data.fill_(7.0), setattr(model[1], "data", model[1].data + 1)),
    "new data": lambda model: setattr(model[0], "data", torch.full_like(model[0], 7.0)),
}


def _edited(edit, place, sync=None):
    """Returns the weights. After the edit, the steps change nothing."""
    with new_run(sync, run_dir=f"{edit} {place} {sync is None}") as run:
        model, loss_fn = attach(run)
        for epoch in run.epochs(3):
            for step, batch in enumerate(run.batches(iter(changes_of(run.rank, 3) * 1e-3 * (epoch == 0)))):
                if (place, epoch, step) == ("before a step", 1, 1):
                    EDITS[edit](model)
                run.step(loss_fn, batch)
                if (place, epoch, step) == ("after a step", 1, 1):
                    EDITS[edit](model)
            if (place, epoch) in [("between epochs", 1), ("at the end", 2)]:
                EDITS[edit](model)
                run.evaluate(lambda batch: {"loss": loss_fn(batch)}, iter(changes_of(0, 1)))
        return weights_of(model)[:1000]


PLACES = ("before a step", "after a step", "between epochs", "at the end")


def _each_edit(edits, syncs, tolerance=1e-6):
    cases = itertools.product(edits, PLACES, syncs)
    return [str(case) for case in cases if (_edited(*case) - 7).abs().max() > tolerance]


def test_weights_that_the_script_sets_are_kept_whole(cpu):
    assert cpu(_each_edit, 2, [*EDITS], [None, {"every": 2}], timeout_s=120) == [[], []]


def test_weights_that_the_script_sets_are_kept_under_overlap_and_in_islands(cpu):
    syncs = [{"every": 2, "overlap_steps": 1}]
    # A transfer that is on its way still adds its few steps.
    assert cpu(_each_edit, 2, ["through data"], syncs, 0.02) == [[], []]
    assert cpu(_each_edit, 4, ["in place"], [{"island_size": 2}], timeout_s=120) == [[]] * 4


def test_a_gpu_keeps_edits_too_or_says_which_it_has_seen_too_late(cuda, tmp_path):
    late = [str(("through data", place, None)) for place in PLACES[:2]]
    assert cuda(_each_edit, 2, ["in place", "through data"], [None], timeout_s=200) == [late] * 2
    for edit, place in itertools.product(["in place", "through data"], PLACES):
        kinds = {
            each["kind"] for each in toy.read(tmp_path, "memory.json", f"{edit} {place} True")["warnings"]
        }
        assert ("edit_undone" in kinds) == (str((edit, place, None)) in late)


def _is_kept(edit):
    with new_run() as run:
        model, loss_fn = attach(run, 1024)
        model[0].data.fill_(1.0)
        for factor, batch in zip((1, 0), run.batches(iter(changes_of(0, 2, 1024))), strict=True):
            run.step(loss_fn, factor * batch)
            edit(model[0].data)
            edited = weights_of(model)[:1024]
        return torch.equal(weights_of(model)[:1024], edited)


def _small_edits():
    return [_is_kept(lambda data: data[40:50].add_(7.0)), _is_kept(lambda data: data.mul_(0.5))]


def test_a_write_through_data_to_a_few_values_or_to_all_exponents_is_kept(cpu):
    assert cpu(_small_edits, 2) == [[True, True]] * 2


def _left_alone(is_frozen):
    """Returns how far the weights move in a second loop, whose steps change nothing."""
    with new_run() as run:
        model, loss_fn = attach(run)
        for factor in (1, 0):
            before = weights_of(model)[:1000]
            for batch in run.batches(iter(factor * changes_of(run.rank, 5))):
                run.step(loss_fn, batch)
            after = weights_of(model)[:1000]
            model[0].requires_grad_(False) if is_frozen else EDITS["in place"](model)
    return (after - before).abs().max()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_old_errors_do_not_move_weights_that_were_reloaded_or_frozen(cpu, is_frozen):
    assert cpu(_left_alone, 2, is_frozen) == [0, 0]


def _editing_between_epochs(run):
    model, loss_fn = attach(run)
    for epoch in run.epochs(2):
        for batch in run.batches(iter(changes_of(run.rank, 2))):
            run.step(loss_fn, batch)
        if epoch == 0:
            EDITS["through data"](model)
    return {"weights": weights_of(model)}


def test_a_resume_knows_of_an_edit_that_no_sync_has_sent(cpu):
    settings = {"sync": paceline.SparseLink()}
    resuming.assert_all_resume_exactly(
        cpu(resuming.from_each_checkpoint, 2, _editing_between_epochs, **settings)
    )


def _on_islands():
    rule = {"rule": "SparseLink", "sync": {"every": 1}, "counts": (6,) * 4}
    cases = {"plain": {}, "fsdp": {"fsdp": True}, "sharded": {"memory": {"shard": "gradients"}}}
    cases["warm"] = {"sync": {"every": 1, "warmup_steps": 6}}
    return {name: islands.train(**rule | case, run_dir=name) for name, case in cases.items()}


def test_islands_send_one_sparse_change_each_and_a_warm_up_is_exact(cpu, tmp_path):
    first, *others = cpu(_on_islands, 4, timeout_s=120)
    toy.assert_same(first, *others)
    toy.assert_near(first["sharded"], first["plain"], 1e-5)
    toy.assert_near(first["warm"], dense := islands.expected("Gradient", counts=(6,) * 4)[0], 1e-5)
    start = toy.weights_of(islands.make_model())["0.weight"]
    model_bytes = sum(each.nbytes for each in islands.make_model().parameters())
    for name in ("plain", "fsdp", "sharded"):
        moves = [(weights["0.weight"] - start).flatten() for weights in (first[name], dense)]
        assert torch.cosine_similarity(*moves, dim=0) > 0.5
        rows = [row for row in toy.read(tmp_path, "metrics.jsonl", name) if row["rank"] < 2]
        assert 150 < 6 * model_bytes / sum(row.get("sync_bytes", 0) for row in rows) < 245


def _resumed(sync):
    return resuming.from_each_checkpoint(resuming.training, sync=paceline.SparseLink(block=6, **sync))


@pytest.mark.parametrize("sync", [{}, {"every": 3, "overlap_steps": 1, "warmup_steps": 2, "offload": True}])
def test_it_resumes_to_the_bit_from_each_checkpoint(cpu, sync):
    resuming.assert_all_resume_exactly(cpu(_resumed, 2, sync, timeout_s=120))


def _to_step(steps, sync):
    with new_run(sync, run_dir="run", stop={"max_steps": steps}, checkpoint={"every": 100}) as run:
        model, loss_fn = attach(run)
        for batch in run.batches(changes_of(0, 40), collate_fn=torch.cat):
            run.step(lambda batch: loss_fn(batch.sum(0, keepdim=True)), batch)
        return weights_of(model)


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_ranks_go_on_from_the_saved_weights(cpu, ranks):
    saved, _ = cpu(partial(_to_step, 1), 2, {})
    toy.assert_same(saved, *cpu(partial(_to_step, 1), ranks, {}))


def _warnings(cases):
    for name, (rule, optimizer, epochs) in cases.items():
        with toy.new_run(run_dir=name, sync=rule, data={"batch_size": 1}) as run:
            run.attach(model := nn.Linear(2, 200), optimizer(model.parameters()))
            for _ in run.epochs(epochs):
                for batch in run.batches(torch.ones(50, 2)):
                    run.step(lambda batch, model=model: model(batch).mean(), batch)
                    if name == "edits":
                        model.weight.data.mul_(0.5)
                break


def test_settings_that_are_known_to_do_badly_get_a_warning_with_better_ones(cpu, tmp_path):
    calm, adam = partial(torch.optim.Adam, betas=(0.0, 0.99)), torch.optim.Adam
    cases = {
        "fine": (paceline.SparseLink(), calm, 1, None),
        "beta1": (paceline.SparseLink(), adam, 1, "beta1 is 0.9, but"),
        "sgd": (paceline.SparseLink(), partial(torch.optim.SGD, momentum=0.8), 1, "Set momentum to 0"),
        "edits": (paceline.SparseLink(), calm, 1, "67% of the weights, such as weight, are changed"),
        "default": (paceline.Diloco(), adam, 1000, "but this run syncs every 10 steps"),
        "short": (paceline.Diloco(every=50), adam, 20, "syncs only 10 times, every 50 steps"),
        "long": (paceline.Diloco(every=50), adam, 1000, None),
        "preset": (paceline.SlowLink(), adam, 1, None),
    }
    many = {
        "many": (
            paceline.SparseLink(),
            calm,
            1,
            "5 replicas sends to all the others, so a sync has only 97.7",
        )
    }
    for ranks, some in [(2, cases), (5, many)]:
        cpu(_warnings, ranks, {name: case[:3] for name, case in some.items()}, timeout_s=120)
        for name, (*_, phrase) in some.items():
            warnings = re.findall("WARNING.*", (tmp_path / name / "rank0.log").read_text())
            found = [str(phrase) in each for each in warnings if "sync" in each]
            assert found == [True] * bool(phrase), (name, warnings)


def _with_nan():
    with new_run() as run:
        _, loss_fn = attach(run)
        for batch in run.batches(iter(changes_of(run.rank, 5))):
            run.step(loss_fn, batch * (torch.nan if (run.rank, run.steps) == (1, 2) else 1))


def test_nan_ends_all_ranks(cpu):
    toy.assert_all_fail(cpu.outcomes(_with_nan, 2), "NaN", "rank 1")


@pytest.mark.parametrize(
    ("rule", "phrase"),
    [
        (partial(paceline.SparseLink, block=128), "raise sync.every"),
        (partial(paceline.SparseLink, block=1), "sync.block=1"),
        (partial(paceline.SparseLink, error_decay=1.5), "sync.error_decay=1.5"),
        (partial(paceline.SparseLink, compress="int8"), "Leave it out"),
        (partial(paceline.Diloco, compress="sparse"), "Set sync=sparse_link"),
    ],
)
def test_a_bad_setting_names_its_fix(rule, phrase):
    with pytest.raises(paceline.ConfigError, match=phrase):
        rule()

"""`sync.balance` cuts a step's examples among the ranks by their shares, and the result stays the same."""

import itertools
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

import gpusim
import islands
import paceline
import resuming
import toy
from economy import count_every_run, expect_many_runs
from paceline.cli import main
from paceline.train import balance as balancing

NUMBERS = itertools.count()
TOKENS = torch.randint(islands.TOKENS, (77, 3), generator=torch.Generator().manual_seed(0))


def new_run(balance, rule="Gradient", sync=None, data=None, **settings):
    expect_many_runs()
    rule = getattr(paceline, rule)(balance=balance, **sync or {})
    data = {"batch_size": 6} | (data or {})
    return toy.new_run(**{"run_dir": f"run{next(NUMBERS)}", "sync": rule, "data": data} | settings)


def train(balance, source=lambda: TOKENS, loop="step", weighs=False, fsdp=False, **settings):
    """Returns the weights, and each step's examples."""
    seen = []
    with new_run(balance, **settings) as run:
        model, optimizer = islands.attach(run, fsdp)
        loss_fn, data = partial(islands.loss_of, model, weighs=weighs), source()
        for _ in run.epochs(2):
            for tokens in run.batches(data):
                seen.append(tokens.tolist())
                if loop == "step":
                    run.step(loss_fn, tokens)
                    continue
                optimizer.zero_grad()
                loss_fn(tokens).backward()
                run.sync_gradients()
                optimizer.step()
        return islands.whole_weights(model), seen


WHOLE = {"data": {"drop_last": True}}
CASES = {
    "a data set": {},
    "whole batches only": WHOLE,
    "a loader": {"source": partial(DataLoader, TOKENS, 5, shuffle=True)},
    "a loader with a worker": {"source": partial(DataLoader, TOKENS, 5, num_workers=1)},
    "own loop": {"loop": "own"},
    "by tokens": {"weighs": True},
    "micro-batches": {"data": {"micro_batch_size": 4}, "clip_norm": 0.5},
    "sharded optimizer": {"memory": {"shard": "optimizer"}},
    "sharded gradients": {"memory": {"shard": "gradients"}, "data": {"micro_batch_size": 4}},
    "a warm-up": {"rule": "Diloco", "sync": {"warmup_steps": 100}},
}
ON_ISLANDS = {
    "islands": {"sync": {"island_size": 2}},
    "islands by tokens": {"sync": {"island_size": 2}, "weighs": True, "memory": {"shard": "gradients"}},
    "fsdp": {"sync": {"island_size": 2}, "fsdp": True, "data": {"micro_batch_size": 4}},
    "a mean of every step": {"rule": "Average", "sync": {"every": 1, "island_size": 2}, **WHOLE},
}


def _with_and_without(shares, cases):
    return {name: [train(balance, **case) for balance in (shares, "none")] for name, case in cases.items()}


def _steps_of(by_rank):
    return [sorted(itertools.chain(*filter(None, step))) for step in itertools.zip_longest(*by_rank)]


def assert_like_equal_batches(by_rank, shares):
    for name in by_rank[0]:
        cut, equal = zip(*(results[name] for results in by_rank), strict=True)
        assert _steps_of(seen for _, seen in cut) == _steps_of(seen for _, seen in equal), name
        sizes = [len(seen[0]) for _, seen in cut]
        assert sizes == pytest.approx([sum(sizes) * each / sum(shares) for each in shares], abs=0.7), name
        for (weights, _), (expected, _) in zip(cut, equal, strict=True):
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5, msg=f"{name}: {{}}".format)


def test_a_step_has_the_examples_and_the_result_of_equal_batches(cpu):
    assert_like_equal_batches(cpu(_with_and_without, 2, [3, 1], CASES, timeout_s=120), [3, 1])


def test_islands_give_the_result_of_equal_batches(cpu):
    shares = [4, 2, 1, 1]
    assert_like_equal_batches(cpu(_with_and_without, 4, shares, ON_ISLANDS, timeout_s=120), shares)


def test_gpus_give_the_result_of_equal_batches(cuda):
    cases = {name: CASES[name] for name in ("a data set", "by tokens", "sharded gradients")}
    assert_like_equal_batches(cuda(_with_and_without, 2, [1, 2], cases, timeout_s=120), [1, 2])


PERIODIC = [
    ("Average", {}),
    ("Diloco", {}),
    ("Easgd", {}),
    ("Downpour", {}),
    ("Diloco", {"overlap_steps": 1}),
]


def _periodic():
    return [
        train([3, 1], lambda: TOKENS[:72], rule=rule, sync={"every": 4} | sync) for rule, sync in PERIODIC
    ]


class _ByExamples:
    """Mixed into an oracle: a step counts for its examples."""

    def backward(self, rank, batch):
        super().backward(rank, batch)
        count = self.every // getattr(self, "overlap_steps", self.every)
        self.marks = getattr(self, "marks", None) or [[0, 0] for _ in range(count)]
        for work in (self.work, *self.marks):
            work[rank] += len(batch) - 1


def test_periodic_rules_keep_their_period_and_weigh_each_rank_by_its_examples(cpu):
    for (rule, sync), *by_rank in zip(PERIODIC, *cpu(_periodic, 2), strict=True):
        one = islands.oracle_for(rule, 2, {"every": 4} | sync, _ByExamples)
        for epoch in (slice(6), slice(6, None)):
            one.run_pass([[*map(torch.tensor, seen[epoch])] for _, seen in by_rank])
        one.close()
        for (weights, _), model in zip(by_rank, one.models, strict=True):
            toy.assert_near(weights, toy.weights_of(model), 1e-5)


def _with_batch_norm():
    sizes = []
    with new_run([100, 1], data={"batch_size": 4}) as run:
        _, loss_fn = toy.attach(run)
        for count in (16, 19, 21, 22):
            for batch in run.batches(toy.make_data(count)):
                run.step(loss_fn, batch)
                sizes.append(len(batch[0]))
    return sizes


def test_batch_norm_never_gets_a_batch_of_one(cpu):
    large, small = cpu(_with_batch_norm, 2)
    assert (large[0], small[0]) == (6, 2)
    assert min(large + small) == 2
    assert sum(large + small) == 16 + 19 + 21 + 22


REFUSED = {
    "it is a stream": {"source": lambda: iter(TOKENS.split(4))},
    "like DistributedSampler": {"source": lambda: DataLoader(TOKENS, 4, sampler=DistributedSampler(TOKENS))},
    "its batch sampler": {
        "source": lambda: DataLoader(TOKENS, batch_sampler=[range(at, at + 7) for at in range(0, 70, 7)])
    },
    "has 3 shares, but the run has 2 ranks": {"balance": [1, 2, 3]},
    "cannot work with FSDP": {"balance": "auto", "fsdp": "world"},
}


def _refusals():
    for phrase, case in REFUSED.items():
        with pytest.raises(paceline.ConfigError, match=phrase):
            train(**{"balance": [2, 1]} | case)
    plain = BatchSampler(SequentialSampler(TOKENS), 6, drop_last=False)
    return len(train([2, 1], lambda: DataLoader(TOKENS, batch_sampler=plain))[1][0])


def test_what_cannot_be_cut_anew_is_refused_with_the_reason(cpu):
    assert cpu(_refusals, 2) == [8, 4]


@pytest.mark.parametrize("value", ["fast", [], [1, 0], [1, -2], [1, float("nan")], [1, "x"], 2, {"a": 1}])
def test_a_bad_balance_is_refused(value):
    with pytest.raises(paceline.ConfigError, match="Give none, auto, or a share"):
        paceline.Gradient(balance=value)


def test_an_asynchronous_rule_takes_no_balance():
    with pytest.raises(paceline.ConfigError, match=r"sync\.balance"):
        paceline.AsyncEasgd(balance="auto")


def _own_steps():
    with new_run([2, 1], run_dir="run") as run:
        _, loss_fn = toy.attach(run)
        for batch in toy.stream(run.rank, 2):
            run.step(loss_fn, batch)


def test_steps_on_the_scripts_own_batches_are_said_to_be_unbalanced(cpu, tmp_path):
    cpu(_own_steps, 2)
    assert "sync.balance has no effect" in str(toy.read(tmp_path, "memory.json")["warnings"])


class Device:
    """Stands in for the clock of the steps' timer, so that a rank's speed is exactly what a test says."""

    def __init__(self):
        self.now = 0.0
        balancing.stamp = lambda device: self.now
        balancing.has_passed = lambda stamp: True
        balancing.seconds_between = lambda start, end: end - start if end <= self.now < 0 else 0.0
        self.now = -1e6

    def compute(self, examples, slowness):
        self.now += 0.002 * slowness * (2 + examples)


def _at_speeds(slowness_at, balance="auto", epochs=3, source=lambda data: data, **settings):
    device, sizes, tokens = Device(), [], TOKENS.repeat(10, 1)[:720]
    with new_run(balance, **{"data": {"batch_size": 18}} | settings) as run:
        model, _ = islands.attach(run)
        data = source(tokens)
        for _ in run.epochs(epochs):
            for batch in run.batches(data):
                device.compute(len(batch), slowness_at(run.steps)[run.rank])
                run.step(partial(islands.loss_of, model), batch)
                sizes.append(len(batch))
        return islands.whole_weights(model), sizes


def _swapping(step):
    return (1, 3) if step < 30 else (3, 1)


def _levelled():
    count_every_run()
    loader = partial(DataLoader, batch_size=18, num_workers=1)
    return [
        _at_speeds(_swapping),
        _at_speeds(_swapping, "none", run_dir="equal"),
        _at_speeds(_swapping, source=loader, run_dir="loader"),
        _at_speeds(_swapping, "none", source=loader),
        _at_speeds(_swapping, rule="Diloco", sync={"every": 7, "overlap_steps": 2}),
        _at_speeds(lambda step: (1, 1 + 2 * (step % 7 == 0)), epochs=2, run_dir="noisy"),
        _at_speeds(lambda step: (1, 3), "none", epochs=1, run_dir="slow"),
    ]


def test_auto_levels_the_ranks_follows_a_lasting_change_and_keeps_the_result(cpu, tmp_path, capsys):
    (auto, equal, loaded, loaded_equal, periodic, noisy, _), other = cpu(_levelled, 2, timeout_s=120)
    for sizes, others in [(auto[1], other[0][1]), (loaded[1], other[2][1]), (periodic[1], other[4][1])]:
        assert {a + b for a, b in zip(sizes, others, strict=True)} == {36}
        assert (sizes[0], sizes[20], sizes[29], sizes[-1]) == pytest.approx((18, 28, 28, 8), abs=1)
        assert len([*itertools.groupby(sizes)]) <= 6
    toy.assert_near(auto[0], equal[0], 1e-5)
    toy.assert_near(loaded[0], loaded_equal[0], 1e-5)
    toy.assert_same(periodic[0], other[4][0])
    assert set(noisy[1]) == {18}

    fast, slow = toy.read(tmp_path, "summary.json", "slow")["ranks"]
    assert (fast["share"], slow["share"]) == (0.5, 0.5)
    assert (fast["samples_per_second"], slow["samples_per_second"]) == pytest.approx((450, 150))
    (finding,) = toy.read(tmp_path, "memory.json", "slow")["warnings"]
    assert (finding["kind"], finding["rank"]) == ("slow_rank", 1)
    assert "sync.balance=auto would save up to 1.2 s, or 50%" in finding["message"]
    main(["report", str(tmp_path / "slow")])
    assert "rank 1 has 50.0% at 150" in capsys.readouterr().out
    for run_dir in ("loader", "noisy"):
        assert not toy.read(tmp_path, "memory.json", run_dir)["warnings"]


def _breaking_when_a_comparison_is_due():
    with new_run("auto", data={"batch_size": 1}) as run:
        model, _ = islands.attach(run)
        for epoch in run.epochs(2):
            for batch in run.batches(TOKENS[:24]):
                run.step(partial(islands.loss_of, model), batch)
                if (run.rank, epoch, run.steps) == (0, 0, 7):
                    break
        return islands.whole_weights(model)


def test_a_break_on_one_rank_leaves_the_comparisons_in_step(cpu):
    toy.assert_same(*cpu(_breaking_when_a_comparison_is_due, 2))


def _accumulating(balance, steps):
    device, sizes = Device(), []
    with new_run(balance, data={"batch_size": 9}) as run:
        model, optimizer = islands.attach(run)
        for batch in run.batches(TOKENS.repeat(10, 1)[: 18 * 36]):
            device.compute(len(batch), 1 + 2 * run.rank)
            sizes.append(len(batch))
            loss = islands.loss_of(model, batch) / steps
            if len(sizes) % steps:
                loss.backward()
            else:
                run.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        return islands.whole_weights(model), sizes


def _accumulations():
    return [[_accumulating(balance, steps) for balance in ("auto", "none")] for steps in (3, 9)]


def test_the_cut_never_changes_inside_an_accumulation(cpu):
    for (weights, sizes), (expected, _) in cpu(_accumulations, 2)[0]:
        assert sizes[-1] > 12
        toy.assert_near(weights, expected, 1e-5)


def _with_a_sum(is_mean):
    with new_run([2, 1], run_dir=str(is_mean)) as run:
        model, _ = islands.attach(run)
        for batch in run.batches(TOKENS[:12]):
            run.step(lambda batch: islands.loss_of(model, batch) * (is_mean or len(batch) / 6), batch)


@pytest.mark.parametrize("is_mean", [True, False])
def test_a_loss_that_is_no_mean_gets_a_warning(cpu, tmp_path, is_mean):
    cpu(_with_a_sum, 2, is_mean)
    kinds = {each["kind"] for each in toy.read(tmp_path, "memory.json", str(is_mean))["warnings"]}
    assert kinds == (set() if is_mean else {"unequal_batches"})


def _counting_tokens(gives_weight):
    with new_run([2, 1], run_dir=str(gives_weight)) as run:
        model, _ = islands.attach(run)
        given = slice(2) if gives_weight else 0
        for batch in run.batches(TOKENS, count=lambda batch: int((batch % 3 > 0).sum())):
            run.step(lambda batch: islands.loss_of(model, batch, weighs=True)[given], batch)
        return islands.whole_weights(model)


def test_run_step_weighs_the_ranks_by_the_scripts_own_count(cpu):
    toy.assert_near(cpu(_counting_tokens, 2, False), cpu(_counting_tokens, 2, True), 1e-5)


def _asleep():
    sizes = []
    with new_run("auto", data={"batch_size": 8}) as run:
        model, _ = islands.attach(run)
        for batch in run.batches(TOKENS.repeat(4, 1)):
            time.sleep(0.005 * len(batch) * run.rank)
            run.step(partial(islands.loss_of, model), batch)
            sizes.append(len(batch))
    return sizes


def test_a_ranks_waits_for_the_others_are_not_counted_as_its_time(cpu):
    fast, slow = cpu(_asleep, 2)
    assert fast[-3] > 8 > slow[-3]


def _resumed(balance, rule):
    script = partial(resuming.training, source=lambda run: toy.make_data(60))
    sync, data = rule(balance=balance), {"batch_size": 6}
    return resuming.from_each_checkpoint(script, rule.name, resuming.every(2), sync=sync, data=data)


@pytest.mark.parametrize("rule", [paceline.Gradient, partial(paceline.Diloco, every=3, overlap_steps=1)])
def test_a_run_with_shares_resumes_to_the_bit(cpu, rule):
    rule.name = getattr(rule, "name", "diloco")
    resuming.assert_all_resume_exactly(cpu(_resumed, 2, [2, 1], rule, timeout_s=120))


def _resumed_with_its_cuts():
    slow = partial(_at_speeds, lambda step: (1, 3), epochs=2, checkpoint=resuming.every(5))
    weights, sizes = slow(run_dir="first")
    resumes = []
    for name in resuming.names_in("first")[3:7:3]:
        if torch.distributed.get_rank() == 0:
            resuming.copy_as_of(name, "first", name)
            resuming.copy_as_of(name, "first", f"equal-{name}")
        resumes.append((*slow(run_dir=name), slow(run_dir=f"equal-{name}", balance="none")[0]))
    return weights, sizes, resumes


def test_a_resume_goes_on_with_the_saved_cuts_or_with_another_balance(cpu):
    for weights, sizes, resumes in cpu(_resumed_with_its_cuts, 2, timeout_s=120):
        assert len(resumes) == 2
        for resumed, later_sizes, with_equal_shares in resumes:
            assert later_sizes == sizes[-len(later_sizes) :]
            assert 18 not in later_sizes
            toy.assert_same(resumed, weights)
            toy.assert_near(with_equal_shares, weights, 1e-5)


def _waits_for_the_gpu():
    counts = []
    with new_run("auto", data={"batch_size": 1}) as run:
        model = nn.Linear(3, 3).to(run.device)
        run.attach(model, toy.make_optimizer(model))
        for batch in run.batches(TOKENS.float()):
            run.step(lambda batch: model(batch).sum(), batch)
            counts.append(gpusim.counters().syncs)
    return counts


def test_timing_and_comparing_never_wait_for_the_gpu(sim):
    for counts in sim(_waits_for_the_gpu, 2, values=False):
        assert len(set(counts[5:-2])) == 1

"""Weights that the script sets between epochs, or before a `break`, are kept under every rule."""

import copy
import itertools
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import islands
import paceline
import resuming
import toy
from economy import expect_many_runs
from manual import blocks

RULES = {
    "average": paceline.Average(every=4),
    "int8": paceline.Average(every=4, compress="int8"),
    "gradient": paceline.Gradient(),
    "diloco": paceline.Diloco(every=4),
    "warm-up": paceline.Diloco(every=4, warmup_steps=50),
    "overlap": paceline.Diloco(every=4, overlap_steps=2, offload=True),
    "easgd": paceline.Easgd(every=4),
    "downpour": paceline.Downpour(every=4),
    "sparse": paceline.SparseLink(),
    "async_easgd": paceline.AsyncEasgd(every=4),
    "async_downpour": paceline.AsyncDownpour(every=4),
}
WITH_A_CENTRE = ["diloco", "overlap", "easgd", "downpour", "async_easgd", "async_downpour"]
NUMBERS = itertools.count()
BEST = toy.weights_of(toy.make_model(seed=5))


def new_run(rule, **settings):
    expect_many_runs()
    return toy.new_run(**{"run_dir": f"run{next(NUMBERS)}", "sync": RULES[rule]} | settings)


def _ending_on_the_best(rule, steps, place, loaders=(0, 1)):
    """Returns the weights after the loop, and those in the run's file."""
    with new_run(rule) as run:
        model, loss_fn = toy.attach(run)
        load = partial(model.load_state_dict, BEST) if run.rank in loaders else lambda: None
        for _ in run.epochs(3):
            for step, batch in enumerate(run.batches(toy.stream(run.rank, steps)), 1):
                run.step(loss_fn, batch)
                if (place, step) == ("in a step", steps):
                    load()
                    break
            if place != "in a step":
                load()
            if place == "before a sync":
                run.sync()
            break
        weights = toy.weights_of(model)
    return weights, load_file(run.dir / "model.safetensors")


def _wrong_endings(cases):
    return [
        case for case in cases if any(map(partial(resuming.differences, BEST), _ending_on_the_best(*case)))
    ]


# After 8 steps a sync has just been made, and after 6 one is owed.
ENDINGS = [
    *itertools.product(RULES, (6, 8), ["after an epoch"]),
    *itertools.product(RULES, [6], ["after an epoch"], [(0,)]),
    *itertools.product(WITH_A_CENTRE, (6, 8), ["in a step"]),
    *itertools.product(["diloco", "async_easgd"], [6], ["before a sync"]),
    ("diloco", 8, "in a step", (0,)),
]


def test_a_run_that_loads_its_best_weights_and_stops_ends_on_them(cpu, no_script_warnings):
    assert cpu(_wrong_endings, 2, ENDINGS, timeout_s=120) == [[], []]


def _the_manuals_loop(rule):
    """Returns the best score, and that of the final model."""
    with new_run(rule) as run:
        (model, loss_fn), held_out = toy.attach(run), toy.make_data(16, seed=1)
        answers = iter([True, False])
        names = {"run": run, "model": model, "loss_fn": loss_fn, "copy": copy, "held_out": held_out}
        names |= {"data": toy.make_data(6 * 2 * run.batch_size), "is_best": lambda _: next(answers)}
        logged, evaluate = [], run.evaluate
        run.evaluate = lambda *arguments: logged.append(evaluate(*arguments)) or logged[-1]
        exec(next(each for each in blocks("docs/sync.md", "python") if "is_best" in each), names)
    return logged[0]["loss"], toy.loss_of(model.eval(), held_out.tensors).item()


@pytest.mark.parametrize("rule", ["diloco", "easgd"])
def test_the_manuals_loop_ends_on_the_model_that_was_scored(cpu, rule):
    for best, final in cpu(_the_manuals_loop, 2, rule):
        assert final == pytest.approx(best, rel=1e-5)


def test_a_run_on_gpus_ends_on_its_loaded_weights(cuda):
    cases = [
        ("overlap", 6, "after an epoch", (0,)),
        ("int8", 6, "after an epoch"),
        ("diloco", 8, "in a step"),
    ]
    assert cuda(_wrong_endings, 2, cases, timeout_s=120) == [[], []]


def test_a_run_on_one_rank_ends_on_its_loaded_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with toy.new_run(sync=RULES["diloco"], device="cpu") as run:
        model, loss_fn = toy.attach(run)
        for _ in run.epochs(1):
            for batch in run.batches(toy.stream(0, 6)):
                run.step(loss_fn, batch)
            model.load_state_dict(BEST)
    toy.assert_same(BEST, toy.weights_of(model))


def _counting(run, between, epochs=2, gains=(1, 1)):
    """Each of an epoch's six steps adds that epoch's gain to every weight."""
    model = nn.ParameterList([torch.zeros(1000), torch.zeros(1000)])
    run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=1.0))
    for epoch in run.epochs(epochs):
        for _ in run.batches(iter(range(6))):
            run.step(lambda _, gain=gains[epoch]: -gain * (model[0].sum() + model[1].sum()), None)
        with torch.no_grad():
            between(model, optimizer, epoch)
    return {"weights": toy.weights_of(model)}


def _counted(rule, between, **options):
    with new_run(rule) as run:
        return [*_counting(run, between, **options)["weights"].values()]


def _leave(model, optimizer, epoch):
    pass


def _reset_all(model, optimizer, epoch):
    for parameter in model if epoch == 0 else ():
        parameter.fill_(-100)


def _reset_one(model, optimizer, epoch):
    if epoch == 0:
        model[0].data.fill_(-100)


def _rolling_back():
    found = {}
    for rule in WITH_A_CENTRE:
        found[rule] = {
            "at rest": _counted(rule, _reset_all, gains=(1, 0)),
            "one at rest": _counted(rule, _reset_one, gains=(1, 0))[0],
            "one at the end": _counted(rule, _reset_one, epochs=1),
            "fresh": _counted(rule, _leave, epochs=1),
        }
    return found


def test_set_weights_stay_while_training_leaves_them_and_the_others_go_on(cpu):
    for found in cpu(_rolling_back, 2, timeout_s=120):
        for rule, own in found.items():
            kept = [*own["at rest"], own["one at rest"], own["one at the end"][0]]
            assert [each.unique().tolist() for each in kept] == [[-100]] * 4, rule
            # Asynchronous ranks exchange in either order.
            if not RULES[rule].asynchronous:
                toy.assert_same(own["fresh"][1], own["one at the end"][1])


def _zero_a_few(model, optimizer, epoch):
    model[0].data[1:4] = 0


def test_a_change_that_no_sample_shows_is_kept(cpu):
    for first, second in cpu(_counted, 2, "diloco", _zero_a_few, epochs=1):
        assert first[1:4].tolist() == [0, 0, 0] and first[0] == first[4] > 5 and second[0] != first[0]


def _swap_and_undo(model, optimizer, epoch):
    own = model[0].clone()
    model[0].fill_(7).copy_(own)


def _undo_but_for_rounding(model, optimizer, epoch):
    """As a schedule-free optimizer's `eval` and `train` do."""
    for parameter in model:
        own, other = parameter.clone(), 3 * parameter * torch.randn(1000)
        parameter.lerp_(other, 1 - 1 / 0.9).lerp_(other, 1 - 0.9)
        assert not torch.equal(own, parameter)


def _round_a_few(model, optimizer, epoch):
    model[0][1:4] = model[0][1:4].nextafter(torch.tensor(0.0))


def _step_the_optimizer(model, optimizer, epoch):
    """As a script does that has gradients left over from its accumulation."""
    optimizer.step()


def _as_training():
    habits = (_leave, _swap_and_undo, _undo_but_for_rounding, _round_a_few)
    return [_counted("diloco", each)[0] for each in habits], _counted("downpour", _step_the_optimizer)[0]


def test_a_change_that_is_undone_and_an_optimizers_step_do_not_restart_the_rule(cpu):
    for (plain, swapped, *rounded), stepped in cpu(_as_training, 2):
        toy.assert_same(plain, swapped)
        toy.assert_near(rounded, [plain] * 2)
        # Downpour sums the two ranks' 14 steps.
        assert stepped.unique().tolist() == [28]


def _decaying(breaks):
    """It accumulates over two steps, and shrinks the weights after each update."""
    with new_run("diloco", run_dir=f"run{breaks}") as run:
        model = toy.make_model()
        run.attach(model, optimizer := toy.make_optimizer(model))
        for _ in run.epochs(2):
            for step, batch in enumerate(run.batches(toy.stream(run.rank, 6 + breaks)), 1):
                toy.loss_of(model, batch).backward()
                if step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    for parameter in model.parameters():
                        parameter.detach().mul_(0.99)
                if breaks and step == 6:
                    break
    return toy.weights_of(model), _kinds_in(run)


def test_what_follows_every_update_is_no_load_at_a_break(cpu):
    (plain, _), (broken, kinds) = (cpu(_decaying, 2, breaks)[0] for breaks in (False, True))
    toy.assert_same(plain, broken)
    assert kinds == []


def _small_load_in_bf16():
    with new_run("diloco") as run:
        model = nn.ParameterList([torch.ones(100, dtype=torch.bfloat16)])
        run.attach(model, torch.optim.SGD(model.parameters(), lr=2**-8))
        for _ in run.epochs(1):
            for _ in run.batches(iter(range(3))):
                run.step(lambda _: model[0].sum(), None)
            model[0].data.fill_(1 - 2**-8)
    return model[0].unique().tolist()


def test_a_last_load_is_kept_though_16_bits_can_hardly_tell_it(cpu):
    assert cpu(_small_load_in_bf16, 2) == [[1 - 2**-8]] * 2


def _updating_after_a_load(counts_the_step):
    with new_run("diloco") as run:

        def between(model, optimizer, epoch):
            _reset_all(model, optimizer, epoch)
            for parameter in model:
                parameter.grad = torch.zeros_like(parameter)
            optimizer.step()
            if counts_the_step:
                run.end_step()

        weights = _counting(run, between, epochs=1)["weights"]
    return [each.unique().tolist() for each in weights.values()], _kinds_in(run)


@pytest.mark.parametrize("counts_the_step", [False, True])
def test_a_load_is_kept_through_an_update_between_epochs(cpu, counts_the_step):
    assert cpu(_updating_after_a_load, 2, counts_the_step) == [([[-100]] * 2, [])] * 2


def _stopping_on_the_best(run):
    model, loss_fn = toy.attach(run)
    for _ in run.epochs(2):
        for batch in run.batches(toy.stream(run.rank, 9)):
            run.step(loss_fn, batch)
            if run.steps == 5:
                model.load_state_dict(BEST)
                run.stop()
                break
    return {"weights": toy.weights_of(model)}


def _stopped_and_saved():
    with new_run("diloco", run_dir="run", checkpoint=resuming.every(100)) as run:
        _stopping_on_the_best(run)


def _resumed_with_no_step():
    with new_run("diloco", run_dir="run", stop={"max_steps": 6}) as run:
        return _stopping_on_the_best(run)["weights"]


def test_a_checkpoint_at_a_stop_holds_what_was_loaded_before_the_break(cpu):
    cpu(_stopped_and_saved, 2)
    toy.assert_same(BEST, *cpu(_resumed_with_no_step, 2))


def _kinds_in(run):
    return [each["kind"] for each in toy.read(run.dir, "memory.json", ".")["warnings"]]


def _warnings_of_habits():
    kinds = []
    for rule, between in [("diloco", _zero_a_few), ("diloco", _reset_all), ("average", _zero_a_few)]:
        with new_run(rule) as run:
            _counting(run, between, epochs=4, gains=[1] * 4)
        kinds.append(_kinds_in(run))
    return kinds


def test_only_a_rule_that_restarts_in_every_epoch_warns(cpu):
    assert cpu(_warnings_of_habits, 2)[0] == [["rule_restarted"], [], []]


def _load(model, step):
    if step == 5:
        model.load_state_dict(BEST)


def _load_and_load_back(model, step):
    own = toy.weights_of(model)
    _load(model, step)
    if step == 5:
        model.load_state_dict({name: (each * 3 / 3).to(each.dtype) for name, each in own.items()})


def _clip(model, step):
    for parameter in model.parameters():
        parameter.clamp_(-0.01 * (step + 1), 0.01 * (step + 1))


def _warnings_amid_steps(rule, habit, is_before, syncs=False):
    with new_run(rule) as run:
        model, loss_fn = toy.attach(run)
        act = torch.no_grad()(partial(habit, model))
        for step, batch in enumerate(run.batches(toy.stream(run.rank, 8))):
            if is_before:
                act(step)
            run.step(loss_fn, batch)
            if not is_before:
                act(step)
            if syncs and step == 5:
                run.sync()
    return _kinds_in(run)


def _each_amid_steps():
    cases = [*itertools.product(["diloco"], (_load, _load_and_load_back, _clip), (True, False))]
    return [
        _warnings_amid_steps(*case) for case in [*cases, ("warm-up", _load, False), ("average", _load, False)]
    ]


def test_a_rule_with_a_centre_warns_of_a_model_that_is_loaded_amid_its_steps(cpu):
    assert cpu(_each_amid_steps, 2)[0] == [["loaded_in_step"]] * 2 + [[]] * 6


@pytest.mark.parametrize(("habit", "kinds"), [(_load, ["loaded_in_step"]), (_load_and_load_back, [])])
def test_it_warns_though_the_script_syncs_at_once(cpu, habit, kinds):
    assert cpu(_warnings_amid_steps, 2, "diloco", habit, False, True)[0] == kinds


def test_it_warns_on_gpus(cuda):
    assert cuda(_warnings_amid_steps, 2, "diloco", _load, False)[0] == ["loaded_in_step"]


def _saving_after(reset, run):
    def between(model, optimizer, epoch):
        reset(model, optimizer, epoch)
        run.save()

    return _counting(run, between)


@pytest.mark.parametrize(("rule", "reset"), [("diloco", _reset_all), ("overlap", _reset_one)])
def test_a_resume_knows_what_was_set(cpu, rule, reset):
    script = partial(_saving_after, reset)
    by_rank = cpu(resuming.from_each_checkpoint, 2, script, "case", resuming.every(3), sync=RULES[rule])
    resuming.assert_all_resume_exactly(by_rank)


def _at_rest_after_a_reset(rule, epochs):
    with new_run(rule, run_dir="run", checkpoint=resuming.every(100)) as run:
        return _counting(run, _reset_all, epochs, gains=(1, 0))["weights"]


@pytest.mark.parametrize(("rule", "world"), [("diloco", 1), ("async_easgd", 2)])
def test_a_resume_from_the_consensus_keeps_what_was_set(cpu, rule, world):
    cpu(_at_rest_after_a_reset, 2, rule, 1)
    for weights in cpu(_at_rest_after_a_reset, world, rule, 2):
        assert [each.unique().tolist() for each in weights.values()] == [[-100]] * 2


def _on_islands(fsdp, is_whole):
    """Returns the weights that rank 0 has set, and the whole weights after the loop."""
    with islands.new_run("Diloco", sync={"overlap_steps": 2}) as run:
        model, _ = islands.attach(run, fsdp)
        for _ in run.epochs(1):
            for tokens in run.batches(iter(islands.batches(run.rank, 5))):
                run.step(partial(islands.loss_of, model), tokens)
            for parameter in model.parameters() if is_whole else model[1].parameters():
                if fsdp or run.rank == 0:
                    parameter.data.mul_(0).add_(0.25)
        return islands.whole_weights(model)


def _each_on_islands():
    return [_on_islands(*case) for case in itertools.product((False, True), repeat=2)]


def test_islands_keep_them_too(cpu):
    by_rank = cpu(_each_on_islands, 4, timeout_s=120)
    toy.assert_same(*by_rank)
    for weights, is_whole in zip(by_rank[0], (False, True) * 2, strict=True):
        kept = [name for name, each in weights.items() if each.unique().tolist() == [0.25]]
        assert kept == ([*weights] if is_whole else ["1.weight", "1.bias"])

"""However a loop is written, its steps are counted or warned of, and the run leaves one model."""

import itertools
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import oracle
import paceline
import toy
from resuming import assert_all_resume_exactly, from_each_checkpoint, make_parts

RULES = {
    "Oracle": paceline.Average(every=3),
    "Gradient": paceline.Gradient(every=3),
    "Diloco": paceline.Diloco(every=3),
    "Easgd": paceline.Easgd(every=3),
}
DATA = toy.make_data(96)


def findings_in(folder, run_dir="run"):
    return {each["kind"]: each["message"] for each in toy.read(folder, "memory.json", run_dir)["warnings"]}


def _train_in_lone_steps(counts):
    found = []
    for name, rule in RULES.items():
        with toy.new_run(run_dir=name, sync=rule) as run:
            model, loss_fn = toy.attach(run)
            for batch in toy.stream(run.rank, counts[run.rank]):
                run.step(loss_fn, [each.to(run.device) for each in batch])
        found.append(toy.weights_of(model))
    return found


def _check_lone_steps(launcher, folder, counts):
    for name, weights in zip(
        RULES, zip(*launcher(_train_in_lone_steps, 2, counts), strict=True), strict=True
    ):
        expected = getattr(oracle, name)(2, every=3).train(counts, 1)
        toy.assert_near(list(weights), expected, tolerance=2e-4)
        toy.assert_same(*weights, load_file(folder / name / "model.safetensors"))
        summary = toy.read(folder, "summary.json", name)
        assert (summary["steps"], summary["samples"]) == (max(counts), 8 * sum(counts))
        assert findings_in(folder, name) == {}


@pytest.mark.parametrize("counts", [(7, 7), (4, 8)])
def test_run_step_outside_run_batches_equals_the_oracle(cpu, tmp_path, counts):
    _check_lone_steps(cpu, tmp_path, counts)


def test_run_step_outside_run_batches_equals_the_oracle_on_gpus(cuda, tmp_path):
    _check_lone_steps(cuda, tmp_path, (4, 4))


def own_step(model, optimizer, batch, steps=True):
    toy.loss_of(model, batch).backward()
    if steps:
        optimizer.step()
        optimizer.zero_grad()


def one_ahead(batches):
    batches = iter(batches)
    waiting = next(batches)
    for batch in batches:
        yield waiting
        waiting = batch
    yield waiting


def own_while_loop(run, model, optimizer):
    for batch in toy.stream(run.rank, 5):
        own_step(model, optimizer, batch)


def own_loader_in_epochs(run, model, optimizer):
    for epoch in run.epochs(2):
        for batch in toy.stream(run.rank, 3, epoch):
            own_step(model, optimizer, batch)


def unattached_optimizer(run, model, _):
    own_while_loop(run, model, toy.make_optimizer(model))


def listed(run, model, _):
    for batch in list(run.batches(DATA)):
        run.step(partial(toy.loss_of, model), batch)


def read_ahead(run, model, _):
    for _ in run.epochs(2):
        for batch in one_ahead(run.batches(DATA)):
            run.step(partial(toy.loss_of, model), batch)


def read_ahead_in_own_loop(run, model, optimizer):
    for batch in one_ahead(run.batches(DATA)):
        own_step(model, optimizer, batch)


def accumulating(run, model, optimizer, steps):
    """Each epoch has 12 batches."""
    for _ in run.epochs(2):
        for number, batch in enumerate(run.batches(DATA), start=1):
            own_step(model, optimizer, batch, steps=number % steps == 0)


def flushing_at_the_end(run, model, optimizer):
    for number, batch in enumerate(run.batches(toy.make_data(56)), start=1):
        own_step(model, optimizer, batch, steps=number % 2 == 0)
    optimizer.step()


def statistics_and_a_warm_up_first(run, model, optimizer):
    optimizer.step()
    for batch in run.batches(DATA):
        model(batch[0])
    run.step(partial(toy.loss_of, model), DATA[:4])
    for batch in run.batches(DATA):
        run.step(partial(toy.loss_of, model), batch)


def accumulating_and_then_a_lone_step(run, model, optimizer):
    accumulating(run, model, optimizer, steps=2)
    run.step(partial(toy.loss_of, model), DATA[:4])


def loading_each_ranks_own_best(run, model, _):
    for batch in run.batches(DATA):
        run.step(partial(toy.loss_of, model), batch)
        if run.steps == 5:
            best = toy.weights_of(model)
    model.load_state_dict(best)


def one_batch_again_and_again(run, model, _):
    batch = next(iter(run.batches(DATA)))
    for _ in range(9):
        run.step(partial(toy.loss_of, model), batch)
    assert run.steps == 9


# Each loop's finding, and words in it.
LOOPS = [
    (own_while_loop, "uncounted_step", "optimizer.step() ran outside any step"),
    (own_loader_in_epochs, "uncounted_step", "optimizer.step() ran outside any step"),
    (unattached_optimizer, "uncounted_step", "attach the optimizer"),
    (listed, "read_ahead", "Put the wrapper inside"),
    (read_ahead, "read_ahead", "Put the wrapper inside"),
    (read_ahead_in_own_loop, "read_ahead", "Put the wrapper inside"),
    (partial(accumulating, steps=3), "accumulation", "Set sync.every=6."),
    (partial(accumulating, steps=6), "accumulation", "Set sync.every=6."),
    (partial(accumulating, steps=2), None, ""),
    (partial(accumulating, steps=4), None, ""),
    (flushing_at_the_end, None, ""),
    (statistics_and_a_warm_up_first, None, ""),
    (accumulating_and_then_a_lone_step, None, ""),
    (loading_each_ranks_own_best, None, ""),
    (one_batch_again_and_again, None, ""),
]


def _run_each_loop(rule):
    found = []
    for number, (loop, *_) in enumerate(LOOPS):
        with toy.new_run(run_dir=f"run{number}", sync=rule, data={"batch_size": 4}) as run:
            run.attach(model := toy.make_model(), optimizer := toy.make_optimizer(model))
            loop(run, model, optimizer)
        found.append(toy.weights_of(model))
    return found


@pytest.mark.parametrize(
    "rule", [paceline.Average(every=4), paceline.Diloco(every=4)], ids=["mean", "centre"]
)
def test_each_loop_leaves_one_model_and_only_a_wrong_one_is_warned_of(cpu, tmp_path, rule):
    by_loop, untrained = zip(*cpu(_run_each_loop, 2, rule), strict=True), toy.weights_of(toy.make_model())
    for number, ((loop, kind, words), weights) in enumerate(zip(LOOPS, by_loop, strict=True)):
        toy.assert_same(*weights, load_file(tmp_path / f"run{number}/model.safetensors"))
        assert not torch.equal(weights[0]["0.weight"], untrained["0.weight"]), loop
        findings = findings_in(tmp_path, f"run{number}")
        assert list(findings) == [kind] * bool(kind) and words in findings.get(kind, ""), loop


def _change_after_training(change):
    with toy.new_run(run_dir=change) as run:
        model, loss_fn = toy.attach(run)
        for batch in run.batches(DATA):
            run.step(loss_fn, batch)
        if change == "rank 0" and run.rank == 0:
            model.load_state_dict(toy.make_model(seed=5).state_dict())
        if change == "half":
            model.half()
        return toy.weights_of(model)


@pytest.mark.parametrize("change", ["rank 0", "half"])
def test_what_a_script_does_to_its_trained_model_is_saved_as_it_is(cpu, tmp_path, change):
    toy.assert_same(
        cpu(_change_after_training, 2, change)[0], load_file(tmp_path / change / "model.safetensors")
    )
    assert findings_in(tmp_path, change) == {}


LOADING_RULES = [*RULES.values(), paceline.Diloco(every=4, overlap_steps=2), paceline.AsyncEasgd(every=3)]


def _load_after_lone_steps(ranks):
    found = []
    for number, rule in enumerate(LOADING_RULES):
        with toy.new_run(run_dir=f"run{number}", sync=rule) as run:
            model, loss_fn = toy.attach(run)
            for batch in toy.stream(run.rank, 7):
                run.step(loss_fn, batch)
            if run.rank in ranks:
                model.load_state_dict(toy.make_model(seed=5).state_dict())
        found.append(dict(model.named_parameters()))
    return found


@pytest.mark.parametrize("ranks", [(0,), (0, 1)])
def test_weights_loaded_after_lone_steps_are_no_update_for_the_rule(cpu, tmp_path, ranks):
    loaded = dict(toy.make_model(seed=5).named_parameters())
    for number, weights in enumerate(zip(*cpu(_load_after_lone_steps, 2, ranks), strict=True)):
        toy.assert_same(loaded, *weights)
        assert findings_in(tmp_path, f"run{number}") == {}


def _load_after_a_warm_up():
    found = []
    for warm_ups in (0, 4):
        with toy.new_run(run_dir=f"run{warm_ups}", sync=paceline.Downpour(every=2)) as run:
            model = toy.make_model()
            run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
            for batch in toy.stream(run.rank, warm_ups):
                run.step(partial(toy.loss_of, model), batch)
            model.load_state_dict(toy.make_model(seed=5).state_dict())
            for batch in run.batches(toy.stream(run.rank, 4)):
                run.step(partial(toy.loss_of, model), batch)
        found.append(toy.weights_of(model))
    return found


def test_weights_loaded_after_a_warm_up_become_the_centre(cpu):
    toy.assert_same(*cpu(_load_after_a_warm_up, 2)[0])


def _convert_after_lone_steps():
    found = []
    for name, convert in {"cpu": torch.nn.Module.cpu, "double": torch.nn.Module.double}.items():
        with toy.new_run(run_dir=name, sync=paceline.Diloco(every=3)) as run:
            model, loss_fn = toy.attach(run)
            for batch in toy.stream(run.rank, 4):
                run.step(loss_fn, [each.to(run.device) for each in batch])
            convert(model)
        found.append((model[0].weight.is_cpu, toy.weights_of(model)))
    return found


def test_a_model_that_is_moved_or_cast_after_lone_steps_still_gets_its_closing_sync(cuda):
    first, second = cuda(_convert_after_lone_steps, 2)
    toy.assert_same(first, second)
    assert first[0][0] and first[1][1]["0.weight"].dtype == torch.float64


def warming_up_first(run):
    model, optimizer, _ = make_parts(run)
    run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9))
    for batch in toy.stream(run.rank, 4):
        run.step(partial(toy.loss_of, model), batch)
    for _ in run.epochs(2):
        for batch in run.batches(toy.make_data(24)):
            run.step(partial(toy.loss_of, model), batch)
    return {"weights": toy.weights_of(model)}


def test_lone_steps_that_a_resume_takes_again_move_neither_a_schedule_nor_a_stop(cpu):
    assert_all_resume_exactly(cpu(from_each_checkpoint, 2, warming_up_first, stop={"max_steps": 9}))


def test_a_resume_that_skips_its_lone_steps_fails_and_does_not_finish_stale(tmp_path):
    def train(steps):
        with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
            _, loss_fn = toy.attach(run, counter=(counter := [0]))
            while counter[0] < steps:
                run.step(loss_fn, DATA[:4])
                counter[0] += 1
                if counter[0] % 2 == 0:
                    run.save()

    train(6)
    with pytest.raises(paceline.PacelineError, match=r"count them with run\.steps"):
        train(9)


def saving_among_lone_steps(run):
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, scheduler=scheduler)
    for step in range(run.steps, 10):
        run.step(partial(toy.loss_of, model), (torch.randn(4, 6), torch.arange(4) % 3))
        if step % 3 == 1 and "undisturbed" not in run.dir.name:
            run.save()
    return {"weights": toy.weights_of(model), "lr": scheduler.get_last_lr()}


def test_lone_steps_resume_exactly_from_the_scripts_own_saves(cpu):
    settings = {"checkpoint": paceline.CheckpointConfig(keep=9), "sync": paceline.Diloco(every=3)}
    by_rank = cpu(from_each_checkpoint, 2, saving_among_lone_steps, **settings)
    for undisturbed, outcomes in by_rank:
        for outcome in outcomes.values():
            toy.assert_same(undisturbed["weights"], outcome["weights"])
    assert_all_resume_exactly(by_rank)


def failing(after):
    yield from toy.stream(0, after)
    raise OSError("a truncated file")


def in_the_source(run, loss_fn):
    for _ in run.epochs(2):
        for batch in run.batches(failing(2)):
            run.step(loss_fn, batch)


def in_an_inner_loop(run, loss_fn):
    for batch in run.batches(DATA):
        for _ in failing(1):
            run.step(loss_fn, batch)


def in_a_zip(run, loss_fn):
    for batch, _ in zip(run.batches(DATA), failing(2), strict=False):
        run.step(loss_fn, batch)


def after_an_islice(run, loss_fn):
    for batch in itertools.islice(run.batches(DATA), 2):
        run.step(loss_fn, batch)
    raise OSError("a truncated file")


@pytest.mark.parametrize("loop", [in_the_source, in_an_inner_loop, in_a_zip, after_an_islice])
def test_an_iterator_that_raises_is_no_break_and_leaves_no_model(tmp_path, loop):
    with (
        pytest.raises(OSError, match="truncated"),
        toy.new_run(run_dir=tmp_path / "run", device="cpu") as run,
    ):
        loop(run, toy.attach(run)[1])
    assert toy.read(tmp_path, "summary.json")["status"] == "failed"
    assert (tmp_path / "run/model.safetensors").exists() == (loop is after_an_islice)


def test_batches_have_their_sources_length_and_log_takes_a_dict(tmp_path):
    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        toy.attach(run)
        assert len(run.batches(DataLoader(DATA, 10))) == 10 and len(run.batches(DATA)) == 3
        with pytest.raises(TypeError, match="its source has none"):
            len(batches := run.batches(toy.stream(0, 2)))
        assert batches and len(next(batches)[0]) == 8 and len(list(batches)) == 1
        run.log({"train/loss": 1.5}, named=2)
        with pytest.raises(paceline.PacelineError, match=r"run.log\(loss=loss\)"):
            run.log(1.5)
    row = toy.read(tmp_path, "metrics.jsonl")[-1]
    assert (row["train/loss"], row["named"]) == (1.5, 2)

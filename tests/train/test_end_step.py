"""Loops with `run.end_step` sync as `run.batches` does, match DDP, and resume exactly or say why not."""

import os
import signal
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gpusim
import oracle
import paceline
import toy
from economy import count_every_run
from resuming import (
    assert_all_resume_exactly,
    differences,
    every,
    from_each_checkpoint,
    make_parts,
    outcome_of,
)

RULES = {
    "Oracle": paceline.Average(every=3),
    "Gradient": paceline.Gradient(every=3),
    "Diloco": paceline.Diloco(every=3),
    "Easgd": paceline.Easgd(every=3),
}
DATA = toy.make_data(64)


def kinds_in(folder, run_dir="run"):
    return [each["kind"] for each in toy.read(folder, "memory.json", run_dir)["warnings"]]


def get_batch(run):
    return [each.to(run.device) for each in DATA[torch.randint(len(DATA), (8,))]]


def own_step(run, model, optimizer, batch):
    toy.loss_of(model, batch).backward()
    run.sync_gradients()
    optimizer.step()
    optimizer.zero_grad()


def _train_under_each_rule(counts):
    found = []
    for name, rule in RULES.items():
        run = toy.new_run(run_dir=name, sync=rule).start()
        run.attach(model := toy.make_model(run.rank).to(run.device), optimizer := toy.make_optimizer(model))
        for batch in toy.stream(run.rank, counts[run.rank]):
            own_step(run, model, optimizer, [each.to(run.device) for each in batch])
            run.end_step(examples=8)
        run.close()
        run.close()
        found.append(toy.weights_of(model))
    return found


def _check_against_the_oracle(launcher, folder, counts):
    for name, *weights in zip(RULES, *launcher(_train_under_each_rule, len(counts), counts), strict=True):
        toy.assert_near(weights, getattr(oracle, name)(len(counts), every=3).train(counts, 1), tolerance=2e-4)
        toy.assert_same(*weights, load_file(folder / name / "model.safetensors"))
        summary = toy.read(folder, "summary.json", name)
        assert [summary[key] for key in ("status", "steps", "samples")] == [
            "finished",
            max(counts),
            8 * sum(counts),
        ]
        assert set(kinds_in(folder, name)) == ({"uneven_steps"} if len(set(counts)) > 1 else set())


@pytest.mark.parametrize("counts", [(7,), (7, 7), (4, 8)])
def test_each_rule_equals_the_oracle(cpu, tmp_path, counts):
    _check_against_the_oracle(cpu, tmp_path, counts)


def test_each_rule_equals_the_oracle_on_gpus(cuda, tmp_path):
    _check_against_the_oracle(cuda, tmp_path, (4, 4))


def _accumulate_beside_ddp():
    with toy.new_run(sync="gradient") as run:
        ours, theirs = (torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.Dropout(0.2)) for _ in range(2))
        run.attach(ours, optimizer := torch.optim.AdamW(ours.parameters()))
        theirs.load_state_dict(ours.state_dict())
        start = torch.get_rng_state()
        while run.steps < 12:
            for _ in range(3):
                toy.loss_of(ours, get_batch(run)).backward()
            run.sync_gradients()
            torch.nn.utils.clip_grad_norm_(ours.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            # The ranks' gradients count equally, as under DDP, whatever the report is told.
            run.end_step(examples=24 + run.rank)
        torch.set_rng_state(start)
        wrapped, optimizer = DistributedDataParallel(theirs), torch.optim.AdamW(theirs.parameters())
        for _ in range(12):
            for number in range(3):
                wrapped.require_backward_grad_sync = number == 2
                toy.loss_of(wrapped, get_batch(run)).backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return toy.weights_of(ours), toy.weights_of(theirs)


def test_own_accumulation_gives_the_bits_of_distributed_data_parallel(cpu):
    for ours, theirs in cpu(_accumulate_beside_ddp, 2):
        toy.assert_same(theirs, ours)


def _count_waits_and_gathers():
    with toy.new_run(sync=paceline.Gradient(every=100)) as run:
        run.attach(model := toy.make_model().to(run.device), optimizer := toy.make_optimizer(model))
        batch, counts = get_batch(run), []
        while run.steps < 12:
            own_step(run, model, optimizer, batch)
            run.end_step()
            counts.append((gpusim.counters().syncs, run._runtime.worker.heartbeat.gathers.total()))
    return counts


def test_a_steady_step_waits_for_neither_the_gpu_nor_the_host(sim):
    for counts in sim(_count_waits_and_gathers, 2, values=False):
        assert counts[6] == counts[-1]


def attached(run, **stateful):
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, schedule=scheduler, **stateful)

    def step(batch=None):
        own_step(run, model, optimizer, batch or get_batch(run))
        scheduler.step()
        run.log(rate=scheduler.get_last_lr()[0])

    return model, step


def result_of(model):
    return {"weights": toy.weights_of(model)}


def while_steps(run):
    model, step = attached(run)
    held_out = toy.make_data(8, seed=torch.randint(100, ()).item() * (run.world_size == 1))
    while run.steps < 7:
        if run.due(2):
            run.log(**run.evaluate(lambda batch: {"held_out": toy.loss_of(model, batch)}, held_out))
        step()
        run.end_step()
    return result_of(model)


def range_from_steps(run):
    model, step = attached(run)
    for _ in range(run.steps, 7):
        step()
        run.end_step()
    return result_of(model)


def reading_after_its_draw(run):
    model, step = attached(run)
    torch.randn(3)
    while True:
        batch = get_batch(run)
        if run.steps == 7:
            return result_of(model)
        step(batch)
        run.end_step()


def not_counting(run):
    model, step = attached(run)
    for _ in range(7):
        step()
        run.end_step()
    return result_of(model)


def with_a_loader_in_epochs(run):
    model, step = attached(run)
    for _ in run.epochs(2):
        for batch in DataLoader(DATA, 16, shuffle=True):
            step([each.to(run.device) for each in batch])
            run.end_step()
    return result_of(model)


def setting_the_weights_late(run):
    model, step = attached(run)
    model.load_state_dict({name: value / 2 for name, value in make_parts(run)[0].state_dict().items()})
    while run.steps < 7:
        step()
        run.end_step()
    return result_of(model)


def run_step_alone(run):
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, scheduler=scheduler)
    while run.steps < 7:
        run.step(partial(toy.loss_of, model), get_batch(run))
    return result_of(model)


def run_step_and_end_step(run):
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, schedule=scheduler, seen=(seen := []))
    while run.steps < 7:
        seen.append(run.step(partial(toy.loss_of, model), get_batch(run)).item())
        scheduler.step()
        run.end_step()
    return result_of(model) | {"seen": seen}


LOOPS = [
    while_steps,
    range_from_steps,
    reading_after_its_draw,
    not_counting,
    with_a_loader_in_epochs,
    setting_the_weights_late,
    run_step_alone,
    run_step_and_end_step,
]


def _resume_each(loops, rule):
    count_every_run()

    def finished(run, loop):
        model = loop(run)
        run.close()
        return model | {"final": load_file(run.dir / "model.safetensors")}

    return [
        from_each_checkpoint(partial(finished, loop=loop), loop.__name__, every(2), sync=rule)
        for loop in loops
    ]


@pytest.mark.parametrize(
    ("world", "rule"),
    [(1, "average"), (2, "gradient"), (2, paceline.Diloco(every=4, overlap_steps=2, compress="int8"))],
    ids=["alone", "gradient", "streaming"],
)
def test_each_loop_resumes_exactly_from_each_checkpoint(cpu, tmp_path, world, rule):
    for by_rank in zip(*cpu(_resume_each, world, LOOPS, rule, timeout_s=200), strict=True):
        assert_all_resume_exactly(by_rank)
    assert [path for path in tmp_path.glob("*/undisturbed/memory.json") if kinds_in(path.parent, ".")] == []
    # The one warning is of the earlier runs' results, which this process holds.
    found = [
        each
        for path in tmp_path.rglob("memory.json")
        for each in toy.read(path.parent, path.name, ".")["warnings"]
    ]
    assert [each for each in found if "holds a copy" not in each["message"]] == []


def test_a_loop_resumes_exactly_on_gpus(cuda):
    for (outcomes,) in cuda(_resume_each, 2, [while_steps], paceline.Diloco(every=3), timeout_s=200):
        assert_all_resume_exactly([outcomes])


def until_stopped(run, signals_at=None):
    model, step = attached(run)
    taken = []
    while not run.stopped:
        taken.append(run._runtime.clock.steps)
        step()
        if taken[-1] == signals_at and run.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        run.end_step()
    return result_of(model) | {"taken": taken}


def _interrupt_and_go_on():
    settings = {"sync": paceline.Diloco(every=3), "stop": {"max_steps": 400}}
    whole = outcome_of(until_stopped, "whole", **settings)
    with pytest.raises(SystemExit):
        outcome_of(partial(until_stopped, signals_at=4), **settings)
    return whole


def _go_on(steps):
    return outcome_of(until_stopped, sync=paceline.Diloco(every=3), stop={"max_steps": steps})


def test_a_signal_and_a_stop_each_save_and_no_step_is_taken_twice(cpu, tmp_path):
    wholes = cpu(_interrupt_and_go_on, 2)
    summary = toy.read(tmp_path, "summary.json")
    assert summary["status"] == "preempted" and 5 <= (saved := summary["steps"]) < 399
    assert [own["taken"] for own in cpu(_go_on, 2, 399)] == [[*range(saved, 399)]] * 2
    for whole, resumed in zip(wholes, cpu(_go_on, 2, 400), strict=True):
        assert resumed.pop("taken") == [399] and len(whole.pop("taken")) == 400
        assert not differences(whole, resumed)
    assert [own["taken"] for own in cpu(_go_on, 2, 400)] == [[], []]


def up_to(run, steps, then=lambda model: None):
    model, step = attached(run)
    first = run.steps
    for _ in range(first, steps):
        step()
        run.end_step()
    then(model)
    return result_of(model) | {"first": first}


@pytest.mark.parametrize(
    ("then", "first"), [(lambda model: None, 5), (torch.nn.Module.eval, 3), (lambda model: torch.rand(1), 3)]
)
def test_a_finished_run_goes_on_from_its_end_unless_later_code_has_changed_it(tmp_path, then, first):
    settings = {"device": "cpu", "checkpoint": every(3)}
    whole = outcome_of(partial(up_to, steps=8), tmp_path / "whole", **settings)
    outcome_of(partial(up_to, steps=5, then=then), tmp_path / "run", **settings)
    assert not differences(
        whole | {"first": first}, outcome_of(partial(up_to, steps=8), tmp_path / "run", **settings)
    )


def prefetching(run):
    _, step = attached(run)
    batch = get_batch(run)
    while run.steps < 4:
        step(batch)
        batch = get_batch(run)
        run.end_step()


def reading_a_loader(run):
    _, step = attached(run)
    batches = iter(DataLoader(DATA, 8))
    while run.steps < 4:
        step(next(batches))
        run.end_step()


def never_asking(run):
    _, step = attached(run)
    for _ in range(24):
        step()
        run.end_step()


def tallying_after_run_step(run):
    model, optimizer, _ = make_parts(run)
    del _
    run.attach(model, optimizer, tally=(tally := []))
    while run.steps < 4:
        tally.append(run.step(partial(toy.loss_of, model), get_batch(run)).item())


def seeding_late(run):
    _, step = attached(run)
    torch.manual_seed(1)
    while run.steps < 4:
        step(get_batch(run))
        run.end_step()


def drawing_from_its_own(run):
    _, step = attached(run)
    own = torch.Generator().manual_seed(run.rank)
    while run.steps < 8:
        step(DATA[torch.randint(len(DATA), (8,), generator=own)])
        run.end_step()


def breaking_on_one_rank(run):
    _, step = attached(run)
    while run.steps < (8 if run.rank else 3):
        step(get_batch(run))
        run.end_step()


def ignoring_a_stop(run):
    _, step = attached(run)
    while run.steps < 4:
        step()
        run.stop()
        run.end_step()


@pytest.mark.parametrize(
    ("loop", "kind", "words"),
    [
        (prefetching, "inexact_resume", "prefetches"),
        (reading_a_loader, "inexact_resume", "DataLoader"),
        (never_asking, "slow_resume", "does not count them with run.steps"),
        (tallying_after_run_step, "inexact_resume", "Call run.end_step() last"),
        (ignoring_a_stop, "ignored_stop", "run.stopped"),
        (seeding_late, "duplicate_examples", "same batches"),
        (drawing_from_its_own, "inexact_resume", "own=own"),
        (breaking_on_one_rank, "uneven_steps", "Rank 0 left its loop after 3 steps"),
    ],
)
def test_a_doubtful_loop_is_warned_of(cpu, tmp_path, loop, kind, words):
    cpu(_run, 1 + (loop in (seeding_late, breaking_on_one_rank)), loop)
    (finding,) = toy.read(tmp_path, "memory.json")["warnings"]
    assert finding["kind"] == kind and words in finding["message"]


def _run(loop):
    with toy.new_run(checkpoint=every(2)) as run:
        loop(run)


def test_steps_are_counted_once_however_they_end(tmp_path):
    with toy.new_run(run_dir=tmp_path / "run", device="cpu") as run:
        run.attach(model := toy.make_model(), optimizer := toy.make_optimizer(model))
        counts = []
        for batch in run.batches(DATA):
            own_step(run, model, optimizer, batch)
            run.end_step()
        for ends in ("step", "step end", "own end", "own step end", "own own end", "end", "own"):
            for call in ends.split():
                if call == "own":
                    own_step(run, model, optimizer, DATA[:4])
                elif call == "step":
                    run.step(partial(toy.loss_of, model), DATA[:4])
                else:
                    run.end_step()
            counts.append(run.steps)
        with pytest.raises(paceline.ConfigError, match="examples=-1"):
            run.end_step(-1)
    assert counts == [3, 4, 5, 6, 7, 8, 8] and toy.read(tmp_path, "summary.json")["steps"] == 9
    assert kinds_in(tmp_path) == []


def _saving(run):
    model, step = attached(run)
    while run.steps < 6:
        step()
        if run.steps == 1 and "undisturbed" not in run.dir.name:
            run.save()
        run.end_step()
        if run.steps == 4 and "undisturbed" not in run.dir.name:
            run.save()
    return result_of(model)


def test_run_save_waits_for_the_end_of_a_step_that_has_begun(cpu, tmp_path):
    assert_all_resume_exactly(
        cpu(from_each_checkpoint, 1, _saving, checkpoint=paceline.CheckpointConfig()), 2
    )
    assert sorted(os.listdir(tmp_path / "case/saved/checkpoints")) == ["step-00000002", "step-00000004"]


FLAT = """
import argparse, sys, torch, paceline
parser = argparse.ArgumentParser()
parser.add_argument("--end")
arguments, overrides = parser.parse_known_args()
run = paceline.Run(paceline.Config.from_overrides(overrides)).start()
model = torch.nn.Linear(4, 4)
run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
while run.steps < 20:
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    run.end_step(8)
    assert not (arguments.end == "raise" and run.rank == 1 and run.steps == 5), "on purpose"
if arguments.end == "close":
    run.close()
"""


def _as_a_program(*arguments):
    import forked_python

    ended = forked_python.run("flat.py", *arguments)
    print(ended.stdout)
    sys.exit(ended.returncode)


@pytest.mark.parametrize(
    ("end", "words"), [("raise", "Rank 1: AssertionError: on purpose"), ("forget", "without run.close()")]
)
def test_a_flat_script_that_does_not_come_to_its_close_has_failed(cpu, tmp_path, end, words):
    (tmp_path / "flat.py").write_text(FLAT)
    outcomes = cpu.outcomes(_as_a_program, 2, f"--end={end}", "run_dir=run", "timeout_s=20")
    summary = toy.read(tmp_path, "summary.json")
    assert summary["status"] == "failed" and words in summary["error"], outcomes[0].output
    assert not (tmp_path / "run/model.safetensors").exists()
    assert all(words.split(": ")[-1] in each.output and each.seconds < 15 for each in outcomes)


def test_a_flat_script_has_a_baseline(cpu, tmp_path):
    (tmp_path / "flat.py").write_text(FLAT)
    cpu(_as_a_program, 2, "--end=close", "run_dir=run", "memory.baseline=true", "sync=diloco")
    assert toy.read(tmp_path, "memory.json")["baseline"]["items"]["parameters"] == 80
    assert [toy.read(tmp_path, "summary.json")[key] for key in ("status", "syncs")] == ["finished", 2]


def test_a_close_in_a_finally_block_does_not_pass_a_failure_for_finished(tmp_path):
    run = toy.new_run(run_dir=tmp_path / "run", device="cpu").start()
    with pytest.raises(KeyError):
        try:
            raise KeyError("a key")
        finally:
            run.close()
    assert toy.read(tmp_path, "summary.json")["status"] == "failed"


def _restarting_its_range(run, steps):
    _, step = attached(run)
    for _ in range(steps):
        run.log(rate=1 / (1 + run.steps))
        step(get_batch(run))
        run.end_step()
    return {}


def test_a_resumed_loop_that_starts_its_range_again_is_warned_of(tmp_path):
    for warnings in ([], ["inexact_resume"]):
        outcome_of(partial(_restarting_its_range, steps=4), tmp_path / "run", checkpoint=every(2))
        assert kinds_in(tmp_path) == warnings
    assert "trained too long" in toy.read(tmp_path, "memory.json")["warnings"][0]["message"]


def _skipping_its_first_step_on_one_rank():
    with toy.new_run(sync=paceline.Average(every=2)) as run:
        run.attach(model := toy.make_model(), optimizer := toy.make_optimizer(model))
        while run.steps < 4:
            if run.steps or not run.rank:
                own_step(run, model, optimizer, get_batch(run))
            run.end_step()
    return toy.weights_of(model)


def test_a_first_step_that_a_scaler_skips_on_one_rank_does_no_harm(cpu):
    toy.assert_same(*cpu(_skipping_its_first_step_on_one_rank, 2))


def _testing_after_its_step(run):
    _, step = attached(run)
    count = run.steps
    while True:
        step(get_batch(run))
        run.end_step()
        if (count := count + 1) >= 3:
            return {}


def test_a_finished_run_that_takes_one_more_step_is_warned_of(tmp_path):
    for warnings in ([], ["inexact_resume"]):
        outcome_of(_testing_after_its_step, tmp_path / "run", checkpoint=every(2))
        assert kinds_in(tmp_path) == warnings

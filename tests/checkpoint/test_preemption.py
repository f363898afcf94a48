"""A signal to any one rank saves the run on all, which then end as `preempted`."""

import os
import signal
import time
from functools import partial
from itertools import chain
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader

import paceline
from paceline.distributed import signals
from paceline.train.resume import saver
from resuming import DATA, HELD_OUT, differences, make_parts, names_in, outcome_of, training
from toy import attach, loss_of, make_data, new_run, read, stream, weights_of

EX_TEMPFAIL = 75


def signal_once(run, step, number=signal.SIGTERM, rank=1, to=os.getpid):
    if (run.rank, run.steps, run.dir.name) == (rank, step, "run") and not Path("signalled").exists():
        Path("signalled").write_text(str(time.time()))
        os.kill(to(), number)


def signalled(script, **settings):
    outcome = outcome_of(script, **settings)
    Path("after the loop").touch()
    return outcome


def assert_preempted(outcomes, folder):
    assert [each.exit_code for each in outcomes] == [EX_TEMPFAIL] * len(outcomes), outcomes
    assert read(folder, "summary.json")["status"] == "preempted"
    assert not (folder / "after the loop").exists() and not (folder / "run/model.safetensors").exists()
    (folder / "preempted").touch()


def assert_saves_and_resumes_exactly(launcher, folder, script, world=2, **settings):
    assert_preempted(launcher.outcomes(signalled, world, script, **settings), folder)
    *_, name = names_in(folder / "run")
    resumed = launcher(outcome_of, world, script, **settings)
    for whole, own in zip(launcher(outcome_of, world, script, "whole", **settings), resumed, strict=True):
        assert not differences(whole, own)
    return int(name.split("-")[1])


def slowly(run, **signal_options):
    """Signal once, and slow the steps until the signal has ended a run."""
    signal_once(run, **signal_options)
    if not Path("preempted").exists():
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 0), (signal.SIGINT, 1)], ids=str
)
@pytest.mark.slow
def test_a_signal_saves_at_once_though_the_next_sync_is_far(cpu, tmp_path, number, rank):
    in_step = partial(slowly, step=2, number=number, rank=rank)
    script = partial(training, source=long_source, epochs=1, in_step=in_step, period=500)
    assert 2 <= assert_saves_and_resumes_exactly(cpu, tmp_path, script, sync=paceline.Average(every=500)) < 30


def long_source(run):
    return make_data(40 * 8)


@pytest.mark.parametrize("step", [0, 3, 4])
@pytest.mark.parametrize("rule", [paceline.Gradient(), paceline.Diloco(every=2)], ids=lambda rule: rule.name)
@pytest.mark.slow
def test_a_signal_saves_among_syncs_and_evaluations(cpu, tmp_path, rule, step):
    script = partial(training, in_step=partial(signal_once, step=step))
    assert_saves_and_resumes_exactly(cpu, tmp_path, script, sync=rule)


def test_a_signal_saves_a_lone_process(cpu, tmp_path):
    script = partial(training, in_step=partial(signal_once, step=4, rank=0))
    assert assert_saves_and_resumes_exactly(cpu, tmp_path, script, world=1) == 5


def test_a_signal_saves_a_run_on_gpus(cuda, tmp_path):
    script = partial(training, in_step=partial(signal_once, step=1), epochs=1)
    assert_saves_and_resumes_exactly(cuda, tmp_path, script, sync=paceline.Gradient())


def averaging_its_losses(run, signal_at):
    _, loss_fn = attach(run)
    for _ in run.epochs(2):
        losses = []
        for batch in run.batches(DATA):
            signal_once(run, signal_at, rank=0)
            losses.append(run.step(loss_fn, batch).item())
        run.log(mean=sum(losses) / len(losses))
    return {}


@pytest.mark.parametrize("signal_at", [4, 9])
def test_a_signal_in_an_epochs_last_step_lets_the_epoch_end(cpu, tmp_path, signal_at):
    script = partial(averaging_its_losses, signal_at=signal_at)
    assert assert_saves_and_resumes_exactly(cpu, tmp_path, script) == signal_at + 1


def saving_in_a_helper(run, when):
    class Signalling:
        def state_dict(self):
            signal_once(run, 5 if when == "during" else -1)
            return {}

        def load_state_dict(self, state):
            pass

    def save_and_say():
        run.save()
        print("saved")

    model, loss_fn = attach(run, signalling=Signalling())
    for _ in run.epochs(2):
        losses = [run.step(loss_fn, batch).item() for batch in run.batches(DATA)]
        run.log(mean=sum(losses) / len(losses))
        if when == "before":
            signal_once(run, 5)
        save_and_say()
        signal_once(run, 5)
    return {"weights": weights_of(model)}


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_save_that_ends_an_epoch_resumes_at_the_next_wherever_it_is_called(cpu, tmp_path, when):
    script = partial(saving_in_a_helper, when=when)
    assert assert_saves_and_resumes_exactly(cpu, tmp_path, script) == 5


def dawdling_after_the_epoch(run):
    signals._LAST_CALL_S = 2
    attach(run)
    for _ in run.epochs(2):
        for _ in run.batches(DATA):
            signal_once(run, 4)
        time.sleep(50)


def test_an_epoch_that_does_not_end_in_time_is_saved_all_the_same(cpu, tmp_path):
    assert_preempted(cpu.outcomes(signalled, 2, dawdling_after_the_epoch, until=[1])[1:], tmp_path)
    assert names_in(tmp_path / "run") == ["step-00000005"]


def evaluating_for_long(run, inside_pass):
    saver._EVALUATION_GRACE_S = 0.5
    model, optimizer, scheduler = make_parts(run)
    run.attach(model, optimizer, scheduler=scheduler)
    is_first_attempt, scored = run.dir.name == "run" and not run.steps, []

    def score(batch):
        signal_once(run, run.steps)
        scored.append(time.sleep(0.25 * is_first_attempt))
        Path(f"scored{run.rank}").write_text(str(len(scored))) if is_first_attempt else None
        return {"held_out": loss_of(model, batch)}

    held_out = make_data(100 * 8, seed=1)
    for _ in run.epochs(2):
        for batch in run.batches(DATA):
            run.step(partial(loss_of, model), batch)
            if inside_pass and run.due(3):
                run.log(**run.evaluate(score, held_out))
        run.log(**run.evaluate(score, held_out if not inside_pass else HELD_OUT))
    return {"weights": weights_of(model), "lr": scheduler.get_last_lr()}


@pytest.mark.parametrize("inside_pass", [True, False])
@pytest.mark.slow
def test_a_signal_cuts_a_long_evaluation_short(cpu, tmp_path, inside_pass):
    script = partial(evaluating_for_long, inside_pass=inside_pass)
    assert_saves_and_resumes_exactly(cpu, tmp_path, script, sync=paceline.Diloco(every=2))
    assert int((tmp_path / "scored0").read_text()) < 20


def uneven(run, signalled_rank):
    """Rank 0 waits at the end of its stream, while rank 1 has far to go."""
    model, loss_fn = attach(run)
    for batch in run.batches(stream(run.rank, 60 if run.rank else 2)):
        run.step(loss_fn, batch)
        pids = Path("pid0")
        if run.rank == 0:
            pids.write_text(str(os.getpid()))
        elif run.dir.name == "run":
            to = os.getpid if signalled_rank else lambda path=pids: int(path.read_text())
            slowly(run, step=10, to=to)
    return {"weights": weights_of(model)}


@pytest.mark.parametrize("signalled_rank", [0, 1])
@pytest.mark.slow
def test_a_signal_saves_while_one_rank_waits_for_another(cpu, tmp_path, signalled_rank):
    script = partial(uneven, signalled_rank=signalled_rank)
    assert assert_saves_and_resumes_exactly(cpu, tmp_path, script, sync=paceline.Average(every=500)) < 50


def signal_workers_too(run):
    if (run.steps, run.dir.name) == (2, "run") and not Path(f"told{run.rank}").exists():
        Path(f"told{run.rank}").touch()
        for process in [*psutil.Process().children(), psutil.Process()]:
            process.terminate()
        time.sleep(0.3)


def with_workers(run):
    return DataLoader(DATA, 4, shuffle=True, num_workers=1)


def test_a_signal_that_reaches_a_loaders_workers_too_still_saves(cpu, tmp_path):
    script = partial(training, source=with_workers, in_step=signal_workers_too, epochs=1)
    assert_saves_and_resumes_exactly(cpu, tmp_path, script)


def asynchronous():
    with new_run(sync=paceline.AsyncEasgd(every=3), data=paceline.DataConfig(batch_size=4)) as run:
        seen = []
        _, loss_fn = attach(run, seen=seen)
        for batch in run.batches(make_data(240)):
            slowly(run, step=3)
            seen += batch[0][:, 0].tolist()
            run.step(loss_fn, batch)
    return seen


def test_a_signal_saves_an_asynchronous_run(cpu, tmp_path):
    assert_preempted(cpu.outcomes(asynchronous, 2), tmp_path)
    assert sorted(chain(*cpu(asynchronous, 2))) == sorted(make_data(240).tensors[0][:, 0].tolist())


def before_training(run):
    signal_once(run, 0)
    return training(run)


def test_a_signal_before_training_ends_the_run_with_nothing_to_save(cpu, tmp_path):
    assert_preempted(cpu.outcomes(signalled, 2, before_training), tmp_path)
    assert cpu(outcome_of, 2, before_training)[0]["summary"]["status"] == "finished"


def press_twice():
    with new_run() as run:
        attach(run)
        for _ in run.batches(DATA):
            for _ in range(20):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.6)


def test_a_second_ctrl_c_does_not_wait_for_the_save(cpu, tmp_path):
    (outcome,) = cpu.outcomes(press_twice)
    assert "Press Ctrl-C again" in outcome.output and "KeyboardInterrupt" in outcome.error
    assert not (tmp_path / "run/checkpoints").exists()


def handlers_around_a_run():
    calls = []
    signal.signal(signal.SIGUSR1, own := lambda *_: calls.append("own"))
    with pytest.raises(SystemExit):
        outcome_of(partial(training, in_step=partial(signal_once, step=1, number=signal.SIGUSR1, rank=0)))
    return calls, signal.getsignal(signal.SIGUSR1) is own, signal.getsignal(signal.SIGTERM)


def test_a_scripts_own_handler_is_called_and_put_back(cpu):
    assert cpu(handlers_around_a_run) == [(["own"], True, signal.SIG_DFL)]

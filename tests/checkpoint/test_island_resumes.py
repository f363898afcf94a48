"""A run with islands or FSDP resumes to the bit, and goes on from its consensus on other ranks."""

from functools import partial

import pytest
import torch

import islands
import paceline
import resuming
import toy

HELD_OUT = torch.cat(islands.batches(7, 3))


def _training(fsdp, counts, run):
    model = islands.make_model().to(run.device)
    if fsdp:
        islands.sharded(model, mesh=run.island_mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8))
    for tokens in run.batches(iter(islands.batches(run.rank, counts[run.rank]))):
        run.step(partial(islands.loss_of, model), tokens)
    score = run.evaluate(lambda tokens: {"loss": islands.loss_of(model, tokens)}, HELD_OUT)
    return {"weights": islands.whole_weights(model), **score}


def _from_each_checkpoint(fsdp, shard):
    rule = paceline.Diloco(island_size=2, every=4, overlap_steps=2, compress="int8", warmup_steps=2)
    script = partial(_training, fsdp, (4, 8, 1, 7))
    return resuming.from_each_checkpoint(script, sync=rule, memory={"shard": shard})


@pytest.mark.parametrize(("fsdp", "shard"), [(False, "none"), (False, "gradients"), (True, "none")])
def test_islands_with_uneven_streams_resume_exactly_from_each_checkpoint(cpu, fsdp, shard):
    resuming.assert_all_resume_exactly(cpu(_from_each_checkpoint, 4, fsdp, shard, timeout_s=120))


def _in_islands_of_one():
    return resuming.from_each_checkpoint(partial(_training, True, (4, 4)), sync=paceline.Average(every=4))


def test_fsdp_on_islands_of_one_rank_gives_each_its_own_optimizer_back(cpu):
    resuming.assert_all_resume_exactly(cpu(_in_islands_of_one, 2))


DATA = torch.cat(islands.batches(0, 40))
SYNC = {"overlap_steps": 2, "outer_momentum": 0.5}


def _to_step(steps, fsdp, island_size, run_dir, shard="none"):
    """Returns the weights, and the optimizer's momentum where it is whole."""
    settings = {"stop": {"max_steps": steps}, "checkpoint": {"every": 100}, "data": {"batch_size": 2}}
    settings |= {"run_dir": run_dir, "memory": {"shard": shard}}
    with islands.new_run("Diloco", island_size, SYNC, **settings) as run:
        model, optimizer = islands.attach(run, fsdp)
        for tokens in run.batches(DATA):
            run.step(partial(islands.loss_of, model), tokens)
        moment = optimizer.state[model[0].weight].get("momentum_buffer")
        return islands.whole_weights(model), moment.full_tensor() if fsdp else moment


def _in_layouts(ranks, layouts):
    return [_to_step(7, *layout, f"{ranks}/copy{number}") for number, layout in enumerate(layouts)]


@pytest.mark.parametrize(("fsdp", "shard"), [(False, "optimizer"), (True, "none")])
def test_other_ranks_and_islands_go_on_from_the_model_that_the_run_would_have_ended_with(
    cpu, tmp_path, fsdp, shard
):
    weights, _ = cpu(_to_step, 4, 7, fsdp, 2, "saved", shard)[0]
    _, moment = cpu(_to_step, 4, 7, False, 2, "plain")[0]
    for ranks, layouts in {
        4: [(False, 1), (not fsdp, 2), (True, 4)],
        3: [(True, 3)],
        1: [(False, 2)],
    }.items():
        for number in range(len(layouts)):
            resuming.copy_as_of("step-99999999", tmp_path / "saved", tmp_path / f"{ranks}/copy{number}")
        for results in cpu(_in_layouts, ranks, ranks, layouts):
            for own, own_moment in results:
                toy.assert_near(own, weights, 1e-5)
                toy.assert_near(own_moment, moment, 1e-5)

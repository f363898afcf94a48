"""Which weights an evaluation scores under a rule with a centre, when the script writes to them itself."""

import pytest
import torch
from torch import nn

import paceline
import resuming
import toy

DILOCO = paceline.Diloco(every=4, outer_lr=1.0, outer_momentum=0.0)


def _score(run, model):
    return run.evaluate(lambda _: {"mean": model[0].mean()}, iter([0]))["mean"]


def _swapped_score(run, model, way):
    """The swapped weights' mean over two ranks is 101."""
    own, other = model[0].data, torch.full_like(model[0], 100.0 + 2 * run.rank)
    if way == "pointer":
        model[0].data = other
    else:
        own = own.clone()
        model[0].data.copy_(other)
    score = _score(run, model)
    if way == "pointer":
        model[0].data = own
    else:
        model[0].data.copy_(own)
    return score


def _scores(rule, way):
    """Each step adds 1 to the weights, so the centre is 4 after steps 4 to 7."""
    with toy.new_run(run_dir=f"{rule.name}{rule.overlap_steps}{way}", sync=rule) as run:
        model, scores = nn.ParameterList([torch.zeros(8, device=run.device)]), []
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
        for _ in run.epochs(1):
            for step in run.batches(iter(range(6))):
                run.step(lambda _: -model[0].sum(), step)
                if way == "clipping":
                    model[0].data.clamp_(max=(step + 1) / 2)
                if step == 4:
                    scores += [_score(run, model), _swapped_score(run, model, way), _score(run, model)]
            scores += [_score(run, model), _swapped_score(run, model, way), _score(run, model)]
        return scores


def _each(cases):
    return [_scores(*case) for case in cases]


def test_swapped_weights_are_scored_and_otherwise_the_centre(cpu):
    others = [paceline.Easgd(every=4), paceline.Diloco(every=4, overlap_steps=2), paceline.AsyncEasgd()]
    cases = [(DILOCO, "copy"), (DILOCO, "pointer"), (DILOCO, "clipping"), *((r, "copy") for r in others)]
    copy, pointer, clipping, *rest = cpu(_each, 2, cases)[0]
    assert copy == pointer == [4, 101, 4] * 2
    assert (clipping[0], clipping[3:]) == (2, [2, 101, 2])
    for scores, centres in zip(rest, [(3.6, 3.6), (3.99, 6.33255), (0, 0)], strict=True):
        assert scores[1::3] == pytest.approx([101, 101])
        assert scores[0::3] == scores[2::3] == pytest.approx(centres)


def test_swapped_weights_are_scored_on_a_gpu(cuda):
    assert cuda(_scores, 2, DILOCO, "copy") == [[4, 101, 4] * 2] * 2


def _saving_while_swapped(run):
    model = nn.ParameterList([torch.zeros(8)])
    run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0), scores=(scores := {}))
    for _ in run.epochs(2):
        for step in run.batches(list(range(48)), collate_fn=len):
            run.step(lambda _: -model[0].sum(), step)
        model[0].data.fill_(100 + 2 * run.rank)
        run.save()
        scores[run.steps] = _score(run, model)
    return {"scores": scores}


def test_a_run_that_was_saved_with_swapped_weights_scores_them(cpu):
    by_rank = cpu(
        resuming.from_each_checkpoint, 2, _saving_while_swapped, "case", resuming.every(5), sync=DILOCO
    )
    resuming.assert_all_resume_exactly(by_rank, least=2)
    assert by_rank[0][0]["scores"] == {6: 101, 12: 101}


def _score_after_uneven_streams():
    """The islands' steps add 1 and 3 to the weights, so the centre is 8 after steps 4 to 7."""
    rule = paceline.Diloco(every=4, outer_lr=1.0, outer_momentum=0.0, island_size=2)
    with toy.new_run(sync=rule) as run:
        model = nn.ParameterList([torch.zeros(8, device=run.device)])
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
        for _ in run.epochs(1):
            for step in run.batches(iter(range(5 if run.rank == 1 else 6))):
                run.step(lambda _: -model[0].sum() * (1 if run.rank < 2 else 3), step)
            score = _score(run, model)
        return score


def test_a_rank_that_takes_its_islands_weights_has_swapped_none(cpu):
    assert cpu(_score_after_uneven_streams, 4) == [8] * 4


def test_a_rank_that_takes_its_islands_weights_has_swapped_none_on_gpus(cuda):
    assert cuda(_score_after_uneven_streams, 4) == [8] * 4


def _score_after_a_break():
    with toy.new_run(sync=DILOCO) as run:
        model = nn.ParameterList([torch.zeros(8)])
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1.0))
        for _ in run.epochs(1):
            for step in run.batches(iter(range(9))):
                run.step(lambda _: -model[0].sum(), step)
                if step == 5:
                    model[0].data.fill_(100 + 2 * run.rank)
                    break
            score = _score(run, model)
        return score


def test_weights_that_were_swapped_in_before_a_break_are_scored(cpu):
    assert cpu(_score_after_a_break, 2) == [101, 101]

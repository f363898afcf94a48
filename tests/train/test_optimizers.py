"""Lists of optimizers, ones that never step, closures, and losses of weight 0."""

import pytest
import torch
from torch import nn

import paceline
import toy

RULES = [paceline.Gradient(), paceline.Diloco(every=2, warmup_steps=2), paceline.Easgd(every=2)]
SETTINGS = [
    {"clip_norm": 0.2, "data": {"micro_batch_size": 4}},
    {"clip_norm": 0.2, "precision": "fp16"},
    {"memory": {"budget": "64MiB"}},
]


def _in_groups_or_optimizers(as_list, own_loop=False, **settings):
    with toy.new_run(run_dir=None, **settings) as run:
        model = toy.make_model()
        groups = [
            {"params": model[:2].parameters(), "lr": 0.1},
            {"params": model[2:].parameters(), "lr": 0.3},
        ]
        optimizers = [
            torch.optim.SGD(own, momentum=0.9) for own in ([[g] for g in groups] if as_list else [groups])
        ]
        schedulers = {
            f"{n}_scheduler": torch.optim.lr_scheduler.StepLR(o, 2) for n, o in enumerate(optimizers)
        }
        run.attach(model, *optimizers, **schedulers)

        def loss_fn(batch):
            # Only the last layer's gradient overflows.
            spike = 1e38 if "precision" in settings and run.steps == 1 else 0.0
            return toy.loss_of(model, batch) + spike * model[3].bias.sum()

        for batch in run.batches(toy.stream(run.rank, 5)):
            if not own_loop:
                run.step(loss_fn, batch, optimizers)
                continue
            model.zero_grad()
            run.backward(loss_fn(batch), optimizers)
            for optimizer in optimizers:
                optimizer.step()
        return toy.weights_of(model), len(run._runtime.worker.findings.all())


def _lists_beside_groups():
    cases = [{"sync": rule, **each} for rule in RULES for each in SETTINGS]
    cases.append({"sync": RULES[0], "own_loop": True})
    return [[_in_groups_or_optimizers(as_list, **case) for as_list in (True, False)] for case in cases]


def test_a_list_of_optimizers_trains_like_one_with_their_groups(cpu):
    for results in cpu(_lists_beside_groups, 2):
        for (listed, warnings), (grouped, _) in results:
            toy.assert_near(listed, grouped)
            assert warnings == 0


def _warnings_of_two(tmp_path, steps, second_from, is_frozen=False, **settings):
    """The step by which there was a warning, and the warnings at the end."""
    with toy.new_run(device="cpu", run_dir=str(tmp_path / "run"), **settings) as run:
        model, warned_at, findings = nn.Linear(1, 1), None, run._runtime.worker.findings
        first, second = torch.optim.SGD([model.weight]), torch.optim.Adam([model.bias])
        run.attach(model, first, second)
        for batch in run.batches(iter(torch.ones(steps, 1, 1))):
            both = run.steps >= second_from
            bias = model.bias if both or not is_frozen else 0
            run.step(lambda x, bias=bias: (x * model.weight + bias).sum(), batch, [first, second][: 1 + both])
            warned_at = warned_at or (run.steps if findings.all() else None)
    return warned_at, [each.message for each in findings.all()]


@pytest.mark.parametrize(("steps", "warned_at"), [(3, None), (210, 200)])
def test_an_optimizer_that_never_steps_is_named(tmp_path, steps, warned_at):
    when, (warning,) = _warnings_of_two(tmp_path, steps, second_from=1000)
    assert when == warned_at and "Optimizer 1 of run.attach (Adam, which holds bias)" in warning


@pytest.mark.parametrize("stop", [{}, {"max_steps": 5}])
def test_an_optimizer_that_begins_late_gets_no_warning(tmp_path, stop):
    assert _warnings_of_two(tmp_path, 210, second_from=205, is_frozen=True, stop=stop) == (None, [])


def test_optimizers_that_share_a_parameter_are_refused_as_a_list(tmp_path):
    with toy.new_run(device="cpu", run_dir=str(tmp_path / "run")) as run:
        model = nn.Linear(1, 1)
        run.attach(model, *(both := [toy.make_optimizer(model), toy.make_optimizer(model)]))
        with pytest.raises(paceline.PacelineError, match="share a parameter"):
            run.step(lambda x: model(x).sum(), torch.ones(1, 1), both)


def _fit(model, optimizer, batch, backward, report=lambda loss: loss):
    def closure():
        optimizer.zero_grad()
        backward(loss := toy.loss_of(model, (batch[0].double(), batch[1])))
        return report(loss)

    optimizer.step(closure=closure)


def _with_lbfgs():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)).double()
        return model, torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    inputs, labels = toy.make_data(20).tensors
    # The ranks' batches differ in size, and rank 1 has none in the last step.
    own, whole = [[slice(6), slice(6), slice(20)], [slice(6, 20)] * 2], slice(20)
    plain, results = build(), []
    for _ in range(3):
        _fit(*plain, (inputs[whole], labels[whole]), torch.Tensor.backward)
    for reduces in (False, True):
        with toy.new_run(run_dir=None, sync=paceline.Gradient()) as run:
            run.attach(*(ours := build()))
            for rows in [[slice(10), slice(10, 20)][run.rank]] * 3 if reduces else ():
                for batch in run.batches(iter([(inputs[rows], labels[rows])])):
                    _fit(*ours, batch, run.backward, lambda loss, run=run: run.all_reduce(loss, "mean"))
            for batch in () if reduces else run.batches((inputs[r], labels[r]) for r in own[run.rank]):
                _fit(*ours, batch, run.backward)
        results.append(toy.weights_of(ours[0]))
    return results, toy.weights_of(plain[0])


def test_lbfgs_sees_the_global_loss(cpu):
    for results, plain in cpu(_with_lbfgs, 2):
        toy.assert_near(results, [plain, plain], 1e-6)


BAD = {
    "nan": lambda loss: (loss * torch.nan, 0),
    "constant": lambda loss: (loss.new_zeros(()), loss.new_zeros(())),
    "number": lambda loss: (0.0, 0),
    "nan with a tensor": lambda loss: (loss * torch.nan, loss.new_zeros(())),
}


def _skipping(how, own_loop=False, **settings):
    """Each good step takes 1/16 off the weight. The last rank's first and third batches are bad."""
    with toy.new_run(run_dir=None, **settings) as run:
        model = nn.Linear(1, 1, bias=False).to(run.device)
        nn.init.zeros_(model.weight)
        run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=1.0))

        def loss_fn(batch):
            loss = model(batch).float().mean() / 16
            return BAD[how](loss) if run.rank == run.world_size - 1 and run.steps in (0, 2) else (loss, 4)

        for batch in run.batches(iter(torch.ones(4, 4, 1))):
            if not own_loop:
                run.step(loss_fn, batch)
                continue
            optimizer.zero_grad()
            loss, weight = loss_fn(batch)
            run.backward(loss, weight=weight)
            run.scaler.step(optimizer)
            run.scaler.update()
        return round(-16 * model.weight.item(), 3)


def _all_ways_of_skipping(rule, ways):
    return {_skipping(how, sync=rule, **way) for how in BAD for way in ways}


@pytest.mark.parametrize(("rule", "moved"), [(paceline.Gradient(), 4), (paceline.Average(every=4), 3)])
def test_a_loss_of_weight_0_adds_nothing(cpu, rule, moved):
    ways = [*SETTINGS, {"own_loop": True, "precision": "fp16"}, {"data": {"micro_batch_size": 2}}]
    assert cpu(_all_ways_of_skipping, 2, rule, ways) == [{moved}] * 2


def test_a_weight_of_0_on_the_gpu_adds_nothing(cuda):
    assert cuda(_all_ways_of_skipping, 1, paceline.Gradient(), [{}]) == [{2}]

"""Ranks that should hold one model: what parts them, how they come together, and what the run says."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gpusim
import paceline
import resuming
import toy

STEPS = 6


def _found(run):
    return {finding.kind: finding.message for finding in run._runtime.worker.findings.all()}


def _flat(tensors):
    return torch.cat([each.detach().flatten().cpu() for each in tensors])


def _script(run, habit, epochs=2, steps=STEPS):
    """Return, for each step, whether the ranks began it with equal weights and optimizer state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)).to(run.device)
    parts = [*model] if habit == "unattached" else [model]
    optimizers = [torch.optim.Adam(part.parameters(), 0.01) for part in parts]
    run.attach(model, optimizer := optimizers[0])
    outside, seen = nn.Sequential(), []

    def grow(parent):
        parent.append(nn.Linear(3, 3).to(run.device))
        optimizer.add_param_group({"params": parent[-1].parameters()})

    for epoch in run.epochs(epochs):
        if epoch == 1 and habit in ("added", "outside"):
            grow(model if habit == "added" else outside)
        if epoch == 1 and habit == "reset":
            model[1].reset_parameters()
        for batch in run.batches(toy.stream(run.rank, steps, epoch)):
            state = [each for own in optimizer.state.values() for each in own.values()]
            seen.append(_flat([*model.parameters(), *outside.parameters(), *state]))
            if run.steps == 1 and habit == "added in a step":
                grow(model)
            if run.steps == 1 and habit.startswith("init"):
                model[1].bias.data[0] = batch[0].mean()
                if habit == "init and sync":
                    run.sync()
            model.zero_grad()
            outside.zero_grad()
            run.backward(toy.loss_of(lambda x: outside(model(x)), batch))
            if run.steps == 1 and habit == "late backward":
                model[1].bias.mul(batch[0].mean()).sum().backward()
            for each in optimizers if (habit, run.rank, run.steps) != ("skip", 1, 1) else ():
                each.step()
        if epoch == epochs - 1 and habit == "after the last epoch":
            model[1].bias.data += run.rank
    return [*seen, _flat([*model.parameters(), *outside.parameters()])]


def _steps_apart(cases):
    results = []
    for number, (rule, habit) in enumerate(cases):
        with toy.new_run(run_dir=f"run{number}", sync=rule) as run:
            seen = run.gather(_script(run, habit))
            apart = [step for step, pair in enumerate(zip(*seen, strict=True)) if not torch.equal(*pair)]
            results.append((apart, _found(run)))
    return results


def _check(launcher, expected):
    results = launcher(_steps_apart, 2, [case[:2] for case in expected])[0]
    for (_, habit, apart, words), (steps, found) in zip(expected, results, strict=True):
        assert (steps, found.keys()) == (apart, words.keys()), habit
        assert all(text in found[kind] for kind, text in words.items()), found


def test_ranks_come_together_and_the_first_tensor_is_named(cpu):
    rule, long = paceline.Gradient(every=4), paceline.Gradient(every=100)
    quiet = ("control", "added", "added in a step", "reset", "init and sync")
    _check(
        cpu,
        [
            *((rule, habit, [], {}) for habit in quiet),
            (rule, "init", [2, 3], {"diverged": "By step 4, 1.bias differed between ranks 0 and 1"}),
            (rule, "skip", [2, 3], {"diverged": "0.weight"}),
            (rule, "late backward", [2, 3], {"diverged": "1.bias"}),
            (long, "init", [2, 3, 4, 5], {"diverged": "By step 6, 1.bias"}),
            (rule, "after the last epoch", [], {"diverged": "By step 12, 1.bias"}),
            (rule, "unattached", [1, 2, 3, 5, 7, 9, 10, 11], {"unattached_optimizer": "1.weight"}),
            (rule, "outside", [], {"outside_model": "shape (3, 3)"}),
            (paceline.Average(every=2, warmup_steps=20), "skip", [], {"diverged": "By step 2"}),
            (paceline.Diloco(warmup_steps=3), "init", [2, *range(4, 12)], {"diverged": "By step 3"}),
        ],
    )


def test_a_gpu_reads_its_fingerprint_one_period_later(cuda):
    rule = paceline.Gradient(every=2)
    _check(cuda, [(rule, "control", [], {}), (rule, "init", [2, 3], {"diverged": "By step 4, 1.bias"})])


def _gained_under(rules):
    results = []
    for rule in rules:
        for habit in ("added", "outside"):
            with toy.new_run(run_dir=rule.name + habit, sync=rule) as run:
                first, second = run.gather(_script(run, habit))
                # The new layer's 12 values follow the model's 53.
                starts_equal = torch.equal(first[STEPS][53:65], second[STEPS][53:65])
                results.append((starts_equal, torch.equal(first[-1], second[-1]), [*_found(run)]))
    return results


def test_new_tensors_start_and_end_equal_under_local_steps(cpu):
    rules = [paceline.Average(every=4), paceline.Diloco(every=4, overlap_steps=1), paceline.AsyncEasgd()]
    assert cpu(_gained_under, 2, rules)[0] == [(True, True, []), (True, True, ["outside_model"])] * 3


def _quiet_runs():
    with toy.new_run(run_dir="uneven", sync=paceline.Gradient(every=2)) as run:
        _script(run, "control", steps=3 + 4 * run.rank)
        found = _found(run)
    with toy.new_run(run_dir="removed", sync=paceline.Gradient(every=2)) as run:
        model, loss_fn = toy.attach(run)
        del model[3]
        for batch in run.batches(toy.stream(run.rank, 3)):
            run.step(loss_fn, batch)
        return found | _found(run)


def test_uneven_streams_and_a_removed_layer_get_no_warning(cpu):
    assert cpu(_quiet_runs, 2) == [{}] * 2


def _skipping(run):
    model, optimizer, _ = resuming.make_parts(run)
    run.attach(model, optimizer)
    for epoch in run.epochs(2):
        if epoch:
            model[4].reset_parameters()
        for batch in run.batches(toy.make_data(40)):
            optimizer.zero_grad()
            run.backward(toy.loss_of(model, batch))
            if (run.rank, run.steps) != (1, 0):
                optimizer.step()
    return {"weights": toy.weights_of(model), "optimizer": optimizer.state_dict()["state"]}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
@pytest.mark.process
def test_a_run_whose_ranks_diverge_resumes_exactly(request, platform):
    launcher, rule = request.getfixturevalue(platform), paceline.Gradient(every=2)
    resuming.assert_all_resume_exactly(launcher(resuming.from_each_checkpoint, 2, _skipping, sync=rule))


def _waits_and_launches_in_a_period(count):
    with toy.new_run(run_dir=f"run{count}", sync=paceline.Gradient(every=2, check_finite=False)) as run:
        run.attach(nn.ParameterList(torch.zeros(100, device=run.device) for _ in range(count)))
        readings = []
        for step in run.batches(iter(range(9))):
            readings.append(gpusim.counters())
            gpusim.stall(3 < step < 8)
        return (readings[8] - readings[0]).syncs, (readings[4] - readings[2]).launches


def test_a_fingerprint_of_300_tensors_takes_a_few_launches_and_no_wait(sim):
    for waits, launches in sim(_waits_and_launches_in_a_period, 2, 300, values=False):
        assert waits == 0
        assert 0 < launches <= 16


def _conjugated():
    with toy.new_run(sync=paceline.Gradient()) as run:
        model = nn.ParameterList([torch.ones(2, dtype=torch.cfloat)])
        model.register_buffer("phase", torch.tensor([1j]).conj())
        run.attach(model, torch.optim.SGD(model.parameters(), 1.0))
        for x in run.batches(iter([torch.full((2,), 2j * run.rank)] * 3)):
            run.step(lambda x: (x * model[0].conj()).real.sum(), x)
        return model[0].tolist(), model.phase.tolist()


def test_conjugated_gradients_and_buffers_sync(cpu):
    assert cpu(_conjugated, 2) == [([1 - 3j] * 2, [-1j])] * 2


def _attach_each(cases):
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    results = []
    for number, (rule, wrappers) in enumerate(cases):
        try:
            with toy.new_run(run_dir=f"run{number}", sync=rule) as run:
                model = nn.Linear(4, 4)
                if "columns" in wrappers:
                    parallelize_module(model, init_device_mesh("cpu", (2,)), ColwiseParallel())
                if "ddp" in wrappers:
                    model = nn.parallel.DistributedDataParallel(model)
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                if "zero" in wrappers:
                    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
                run.attach(model, optimizer)
                results.append([*_found(run)])
        except paceline.PacelineError as error:
            results.append(str(error))
    return results


@pytest.mark.parametrize(
    ("refused", "phrase"),
    [((paceline.Gradient(), "columns"), "weight is a DTensor"), (("diloco", "zero"), "Set sync=gradient")],
)
def test_torchs_wrappers_are_refused_only_where_they_cannot_be_right(cpu, refused, phrase):
    cases = [("gradient", "zero"), ("average", "ddp zero"), ("none", "ddp"), refused]
    *found, error = cpu(_attach_each, 2, cases)[0]
    assert found == [[], ["ddp_wrapper"], []]
    assert phrase in error

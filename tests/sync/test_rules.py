"""The synchronous rules against the oracle, and what they cost."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import oracle
import paceline
import toy
from economy import expect_many_runs
from test_average import CPU_WORLDS, Odd
from test_cuda_path import MiB, peak_alone, train_wide

CASES = [
    ("Gradient", {}),
    ("Gradient", {"reduce": "sum"}),
    ("Easgd", {}),
    ("Easgd", {"alpha": 0.2, "offload": True}),
    ("Downpour", {}),
    ("Downpour", {"reduce": "mean"}),
    ("Diloco", {}),
    ("Diloco", {"outer_lr": 0.4, "outer_momentum": 0.5, "offload": True}),
    ("Diloco", {"warmup_steps": 5, "optimizer_state": "average"}),
    ("Easgd", {"warmup_steps": 9}),
    ("Easgd", {"warmup_steps": 100}),
    ("Average", {"warmup_steps": 2}),
    ("Average", {"optimizer_state": "average"}),
]


def _train_each(cases, counts, epochs, transport="auto", **settings):
    expect_many_runs()
    rules = [getattr(paceline, name)(every=3, transport=transport, **keys) for name, keys in cases]
    return [
        toy.train(counts, epochs, run_dir=f"run{n}", sync=rule, **settings) for n, rule in enumerate(rules)
    ]


def _check_each(results, cases, counts, epochs, tmp_path, slack=2e-4):
    for index, ((name, keys), weights) in enumerate(zip(cases, zip(*results, strict=True), strict=True)):
        naive = getattr(oracle, name, oracle.Oracle)(len(results), every=3, **keys)
        expected = naive.train(counts[: len(results)], epochs)
        torch.testing.assert_close(
            list(weights), expected, rtol=slack, atol=slack, msg=f"{name} {keys}: {{}}".format
        )
        toy.assert_same(*weights, load_file(tmp_path / f"run{index}/model.safetensors"))
        assert toy.read(tmp_path, "summary.json", f"run{index}")["syncs"] == naive.syncs, (name, keys)


@pytest.mark.parametrize(("world", "transport"), CPU_WORLDS)
@pytest.mark.parametrize("counts", [(7, 7, 7), (4, 7, 0)])
def test_each_rule_equals_the_oracle(cpu, tmp_path, world, transport, counts):
    _check_each(cpu(_train_each, world, CASES, counts, 2, transport), CASES, counts, 2, tmp_path)


@pytest.mark.parametrize(
    ("backend", "counts"), [("nccl", (4,)), ("nccl", (4, 4)), ("nccl", (3, 7, 0)), ("gloo", (4, 3))]
)
def test_each_rule_equals_the_oracle_on_gpus(cuda, tmp_path, backend, counts):
    device = "cuda:0" if backend == "gloo" else "auto"
    results = cuda(_train_each, len(counts), CASES, counts, 1, backend=backend, device=device)
    _check_each(results, CASES, counts, 1, tmp_path)


def _sync_odd_model(transport):
    expect_many_runs()
    results = []
    for rule in (paceline.Easgd, paceline.Downpour, paceline.Diloco):
        with toy.new_run(run_dir=rule.name, sync=rule(transport=transport)) as run:
            model = Odd(run.device)
            layout, start = model.layout(), toy.weights_of(model)
            run.attach(model)
            run.sync()
            agreed = toy.weights_of(model)
            model.drift(run.rank)
            run.sync()
            # How far each rule moves a rank from the start, where rank r has drifted by r.
            mean, alpha = (run.world_size - 1) / 2, 0.9 / run.world_size
            moved = {
                "easgd": run.rank * (1 - alpha),
                "downpour": mean * run.world_size,
                "diloco": 1.33 * mean,
            }
            expected = Odd("cpu")
            expected.drift(moved[rule.name])
            expected.ema.data.fill_(mean)
            toy.assert_same(start, agreed)
            for name, tensor in toy.weights_of(model).items():
                slack = {torch.bfloat16: 0.07, torch.float16: 64}.get(tensor.dtype, 1e-5)
                torch.testing.assert_close(tensor, expected.state_dict()[name], rtol=0, atol=slack)
            results.append(model.layout() == layout)
    return results


@pytest.mark.parametrize(("world", "transport"), [(1, "auto"), (2, "shared"), (3, "collective")])
def test_odd_tensors_follow_each_rule_and_stay_put_when_ranks_agree(cpu, world, transport):
    assert cpu(_sync_odd_model, world, transport) == [[True] * 3] * world


def test_odd_tensors_follow_each_rule_over_nccl(cuda):
    assert cuda(_sync_odd_model, 2, "auto") == [[True] * 3] * 2


def _weights_loaded_and_unfrozen():
    with toy.new_run(sync=paceline.Downpour(every=1)) as run:
        model = nn.ParameterList([torch.zeros(3), nn.Parameter(torch.zeros(3), requires_grad=False)])
        run.attach(model)
        model.double()
        model[0].data.fill_(100)
        seen = []
        for _ in run.batches(iter(range(3))):
            model[1].requires_grad_(True)
            for parameter in model:
                parameter.data += 1 + run.rank
            seen.append([parameter[0].item() - 1 - run.rank for parameter in model])
        return seen


def test_the_centre_follows_weights_loaded_after_attach_and_parameters_unfrozen_later(cpu):
    assert cpu(_weights_loaded_and_unfrozen, 2) == [[[100, 0], [103, 1.5], [106, 4.5]]] * 2


def _convert_while_training():
    with toy.new_run(sync=paceline.Diloco(every=2)) as run:
        model, _ = toy.attach(run)
        for _ in run.batches(iter(range(3))):
            model.double()


def test_a_change_of_dtype_under_a_rules_state_is_refused(cpu):
    toy.assert_all_fail(
        cpu.outcomes(_convert_while_training, 2), "0.weight was float32", "before the training"
    )


def _score_the_centre():
    with toy.new_run(sync=paceline.Easgd(every=2, alpha=0.25)) as run:
        model = nn.ParameterList([torch.zeros(1)])
        run.attach(model)
        seen = []
        for _ in run.batches(iter(range(3))):
            score = run.evaluate(lambda _: {"weight": model[0].sum()}, [0, 0])
            seen.append((score["weight"], model[0].item()))
            model[0].data += 2 * (1 + run.rank)
        return seen, model[0].item()


def test_evaluation_scores_the_centre_and_gives_local_weights_back(cpu, tmp_path):
    assert cpu(_score_the_centre, 2) == [([(0, 0), (0, 2), (3, 3)], 5.25), ([(0, 0), (0, 4), (3, 6)], 5.25)]
    assert "has not moved since the last evaluation" in (tmp_path / "run/rank0.log").read_text()


class HalfWay(paceline.SyncRule):
    state = ("centre", "last")
    share: float = 0.5

    def update(self, mean, state, ranks):
        state["last"], state["centre"] = state["centre"], state["centre"].lerp(mean, self.share)
        return state["centre"] + 0 * state["last"]


class Doubling(paceline.SyncRule):
    def update(self, mean, state, ranks):
        return 2 * mean


class Forgetful(paceline.SyncRule):
    def update(self, mean, state, ranks):
        mean.mul_(2)


def _two_syncs(rule):
    with toy.new_run(sync=rule) as run:
        model = nn.ParameterList([torch.zeros(700_000, device=run.device)])
        run.attach(model)
        for _ in range(2):
            model[0].data += 4 * (1 + run.rank)
            run.sync()
        return model[0].unique().tolist()


@pytest.mark.parametrize(
    ("rule", "value"), [(HalfWay(share=0.25), 3), (Doubling(), 36), ({"name": "half_way"}, 6)]
)
def test_a_users_rule_runs(cpu, rule, value):
    assert cpu(_two_syncs, 2, rule) == [[value]] * 2


def test_a_users_rule_runs_over_nccl(cuda):
    assert cuda(_two_syncs, 2, HalfWay(offload=True)) == [[6]] * 2


@pytest.mark.parametrize(
    ("rule", "phrases"),
    [
        (Forgetful(), ["Forgetful.update returned None"]),
        (paceline.Easgd(alpha=0.5), ["sync.alpha=0.5", "world size 3", "below 0.5"]),
        (paceline.AsyncEasgd(alpha=1), ["sync.alpha=1", "below 1"]),
    ],
)
def test_a_rule_that_cannot_work_ends_all_ranks(cpu, rule, phrases):
    toy.assert_all_fail(cpu.outcomes(_two_syncs, 3, rule), *phrases)


def _drift_by_known_amounts(rule):
    with toy.new_run(sync=rule) as run:
        model = nn.ParameterList([torch.ones(50_000, device=run.device) for _ in range(2)])
        run.attach(model)
        for _ in run.batches(iter(range(4))):
            for parameter in model:
                parameter.data += 0.01 * (2 * run.rank - 1)


def _check_journal(tmp_path):
    rows = sorted(toy.read(tmp_path, "metrics.jsonl"), key=lambda row: (row["step"], row["rank"]))
    assert [(row["step"], row["rank"], row["sync_bytes"]) for row in rows] == [
        (step, rank, 400_000) for step in (2, 4) for rank in (0, 1)
    ]
    assert [row["sync_drift"] for row in rows] == pytest.approx([0.02] * 4, rel=1e-3)
    assert all(0 < row["sync_seconds"] < 10 for row in rows)


def test_each_sync_logs_its_time_bytes_and_drift(cpu, tmp_path):
    cpu(_drift_by_known_amounts, 2, paceline.Average(every=2))
    _check_journal(tmp_path)


def test_each_sync_on_a_gpu_logs_its_time_bytes_and_drift(cuda, tmp_path):
    cuda(_drift_by_known_amounts, 2, paceline.Average(every=2))
    _check_journal(tmp_path)


@pytest.mark.parametrize(
    ("rule", "keys", "copies"),
    [
        (paceline.Easgd, {}, 1),
        (paceline.Downpour, {}, 1),
        (paceline.Diloco, {}, 2),
        (paceline.Diloco, {"offload": True, "optimizer_state": "average"}, 0),
        (paceline.Gradient, {}, 0),
        (paceline.AsyncDownpour, {}, 0),
    ],
)
@pytest.mark.slow
def test_a_rules_state_is_sharded_over_nccl_and_reported(cuda, tmp_path, rule, keys, copies):
    alone = peak_alone(cuda, 2048)
    peaks = cuda(train_wide, 2, 2048, sync=rule(every=2, check_finite=False, **keys), values=False)
    report = toy.read(tmp_path, "memory.json")
    share = copies * report["parameter_bytes"] / 2
    assert all(share < peak - alone <= share + 8 * MiB for peak in peaks)
    assert all(share < record["items"]["sync"] <= share + 8 * MiB for record in report["ranks"])


def _keep_a_running_average():
    with toy.new_run(sync=paceline.Diloco(every=2)) as run:
        network = torch.nn.Linear(6, 3)
        ema = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        run.attach(torch.nn.ModuleDict({"network": network, "ema": ema}), toy.make_optimizer(network))
        ema.update_parameters(network)
        own = network.weight.detach().clone()
        for batch in run.batches(toy.stream(run.rank, 7)):
            run.step(lambda batch: toy.loss_of(network, batch), batch)
            ema.update_parameters(network)
            own.lerp_(network.weight.detach(), 0.1)
        return ema.module.weight.detach(), run.all_reduce(own, "mean")


def test_an_averaged_model_is_averaged_and_gets_no_outer_step(cpu):
    for actual, expected in cpu(_keep_a_running_average, 2):
        toy.assert_near(actual, expected)

"""sync.overlap_steps: against the oracle, under any timing, through checkpoints, and what it holds."""

import random
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gpusim
import oracle
import paceline
import resuming
import toy
from economy import expect_many_runs
from paceline._torch import add_each, lerp_each, max_norm_each
from paceline.sync.layout import divide
from paceline.sync.strategies.streaming import StreamingStrategy
from test_average import CPU_WORLDS, Odd
from test_cuda_path import MiB, peak_alone, train_wide

CASES = [
    ("Average", {"every": 4, "overlap_steps": 1}),
    ("Average", {"every": 7, "overlap_steps": 2, "warmup_steps": 3}),
    ("Easgd", {"every": 4, "overlap_steps": 2}),
    ("Downpour", {"every": 3, "overlap_steps": 2}),
    ("Diloco", {"every": 6, "overlap_steps": 2}),
    ("Diloco", {"every": 5, "overlap_steps": 2, "local_share": None, "offload": True}),
]


def _train_each(counts, transport="auto", **settings):
    expect_many_runs()
    rules = [getattr(paceline, name)(transport=transport, **keys) for name, keys in CASES]
    return [toy.train(counts, 2, run_dir=f"run{n}", sync=rule, **settings) for n, rule in enumerate(rules)]


def _check_each(results, counts, tmp_path):
    for index, ((name, keys), weights) in enumerate(zip(CASES, zip(*results, strict=True), strict=True)):
        naive = oracle.overlapping(name, len(results), **keys)
        expected = naive.train(counts[: len(results)], 2)
        torch.testing.assert_close(
            list(weights), expected, rtol=2e-4, atol=2e-4, msg=f"{name} {keys}: {{}}".format
        )
        toy.assert_same(*weights, load_file(tmp_path / f"run{index}/model.safetensors"))
        assert toy.read(tmp_path, "summary.json", f"run{index}")["syncs"] == naive.syncs, (name, keys)


@pytest.mark.parametrize(("world", "transport"), CPU_WORLDS)
def test_each_rule_equals_the_oracle(cpu, tmp_path, world, transport):
    counts = (7, 7) if world == 2 else (4, 7, 0)
    _check_each(cpu(_train_each, world, counts, transport), counts, tmp_path)


@pytest.mark.parametrize(("backend", "counts"), [("nccl", (4,)), ("nccl", (3, 5, 0)), ("gloo", (4, 3))])
def test_each_rule_equals_the_oracle_on_gpus(cuda, tmp_path, backend, counts):
    device = "cuda:0" if backend == "gloo" else "auto"
    _check_each(cuda(_train_each, len(counts), counts, backend=backend, device=device), counts, tmp_path)


def test_fragments_hold_each_element_once_and_about_equally_many():
    draw = random.Random(0)
    for _ in range(50):
        views = [
            torch.zeros(draw.randint(1, 9), 8)[:, : draw.randint(1, 8)] for _ in range(draw.randint(1, 4))
        ]
        parts = divide(views, draw.randint(1, 16))
        for piece in (piece for part in parts for piece in part):
            piece += 1
        sizes = [sum(piece.numel() for piece in part) for part in parts]
        assert all(view.eq(1).all() for view in views)
        assert max(sizes) - min(sizes) <= 1


def test_torchs_list_operations_do_what_merges_and_checks_rely_on():
    tensors = [torch.zeros(2), torch.zeros(1)]
    add_each(tensors, [torch.tensor([2.0, -8.0]), torch.tensor([torch.nan])], 0.5)
    lerp_each(tensors, [torch.tensor([5.0, -8.0]), torch.zeros(1)], 0.25)
    assert tensors[0].tolist() == [2, -5]
    largest, odd = max_norm_each(tensors)
    assert (largest, odd.isnan()) == (5, True)


def _at_two_speeds(transport):
    class Dawdling(paceline.Diloco):
        delay_s: float = 0.0

        def update(self, mean, state, ranks):
            time.sleep(self.delay_s * random.Random().random())
            return super().update(mean, state, ranks)

    def evaluating(run):
        return resuming.training(run, period=2)["weights"]

    rule = {"every": 4, "overlap_steps": 2, "compress": "int8", "transport": transport}
    results = []
    for delay_s, script in (
        (0.0, evaluating),
        (0.03, lambda run: resuming.training(run, period=99)["weights"]),
    ):
        data = paceline.DataConfig(batch_size=4)
        with toy.new_run(run_dir=f"run{delay_s}", sync=Dawdling(delay_s=delay_s, **rule), data=data) as run:
            results.append(script(run))
    return results


@pytest.mark.parametrize("transport", ["shared", "collective"])
def test_neither_timing_nor_evaluation_changes_the_result(cpu, transport):
    toy.assert_same(*(weights for results in cpu(_at_two_speeds, 2, transport) for weights in results))


def _train_while_a_transfer_is_held(transport):
    released = threading.Event()

    class Held(paceline.SyncRule):
        def update(self, mean, state, ranks):
            assert released.wait(10)
            return mean

    with toy.new_run(sync=Held(every=5, overlap_steps=4, transport=transport)) as run:
        run.attach(model := nn.ParameterList([torch.zeros(8)]))
        seen = []
        for _ in run.batches(iter(range(10))):
            seen.append(model[0][0].item())
            model[0].data += 2 * run.rank
            run.all_reduce(1.0)
            if run.steps == 8:
                released.set()
        return [*seen[5:], model[0][0].item()]


@pytest.mark.parametrize("transport", ["shared", "collective"])
def test_ranks_train_and_meet_during_a_transfer_and_lose_no_step(cpu, transport):
    weights = cpu(_train_while_a_transfer_is_held, 2, transport)
    assert weights == [[0, 0, 0, 0, 5, 10], [10, 12, 14, 16, 13, 10]]


def _odd_model_in_fragments(transport, compress):
    with toy.new_run(
        sync=paceline.Average(every=3, overlap_steps=1, transport=transport, compress=compress)
    ) as run:
        model = Odd(run.device)
        layout = model.layout()
        run.attach(model)
        for step in run.batches(iter(range(8))):
            model.drift(2 * run.rank * (step < 2))
        expected = Odd("cpu")
        expected.drift(2 * (run.world_size - 1))
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        weights = toy.weights_of(model)
        for name in trained:
            slack = {torch.bfloat16: 0.2, torch.float16: 128}.get(weights[name].dtype, 0.05)
            torch.testing.assert_close(weights[name], expected.state_dict()[name], rtol=0, atol=slack)
        return model.layout() == layout, weights


@pytest.mark.parametrize(("transport", "compress"), [("shared", "none"), ("collective", "int8")])
def test_odd_tensors_travel_in_fragments(cpu, transport, compress):
    kept, weights = zip(*cpu(_odd_model_in_fragments, 3, transport, compress), strict=True)
    assert all(kept)
    toy.assert_same(*weights)


def test_odd_tensors_travel_in_fragments_over_nccl(cuda):
    kept, weights = zip(*cuda(_odd_model_in_fragments, 2, "auto", "bf16"), strict=True)
    assert all(kept)
    toy.assert_same(*weights)


def _unfreeze_and_ask(asked_at):
    with toy.new_run(sync=paceline.Downpour(every=4, overlap_steps=2, compress="bf16")) as run:
        model = nn.ParameterList([torch.zeros(3), nn.Parameter(torch.zeros(90), requires_grad=False)])
        run.attach(model)
        for step in run.batches(iter(range(9))):
            model[1].requires_grad_(step >= 2)
            model[0].data += 1 + run.rank
            model[1].data += step >= 4
            if step == asked_at:
                run.sync()
                asked = model[0].tolist()
        return asked, model[0].unique().tolist(), model[1].unique().tolist()


@pytest.mark.parametrize("asked_at", [2, 6])
def test_a_sync_on_request_and_a_thawed_parameter_lose_nothing(cpu, asked_at):
    assert cpu(_unfreeze_and_ask, 2, asked_at) == [([3 * asked_at + 3] * 3, [27], [10])] * 2


def _attach_nothing():
    with toy.new_run(sync=paceline.Average(overlap_steps=1)) as run:
        return run.steps


def test_a_run_may_end_with_nothing_attached(cpu):
    assert cpu(_attach_nothing, 1) == [0]


RESUMED = {
    "average": paceline.Average(every=4, overlap_steps=2, warmup_steps=1),
    "diloco": paceline.Diloco(every=3, overlap_steps=1, compress="int8", transport="collective"),
    "easgd": paceline.Easgd(every=4, overlap_steps=3, compress="bf16", offload=True),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_fragment_in_flight_resumes_exactly(cpu, name):
    resuming.assert_all_resume_exactly(
        cpu(resuming.from_each_checkpoint, 2, resuming.training, sync=RESUMED[name], timeout_s=120)
    )


def test_a_fragment_in_flight_resumes_exactly_on_gpus(cuda):
    rule, checkpoint = paceline.Diloco(every=4, overlap_steps=2, compress="int8"), resuming.every(5)
    resuming.assert_all_resume_exactly(
        cuda(resuming.from_each_checkpoint, 2, resuming.training, checkpoint=checkpoint, sync=rule), least=2
    )


def _drift_and_stop(run_dir, rule, max_steps, counts=(100, 100, 100)):
    stop, checkpoint = paceline.StopConfig(max_steps=max_steps), resuming.every(100)
    with toy.new_run(run_dir=run_dir, sync=rule, stop=stop, checkpoint=checkpoint) as run:
        run.attach(model := nn.ParameterList([torch.zeros(500), torch.zeros(7, 3)]))
        for _ in run.batches(iter(range(counts[run.rank]))):
            for parameter in model:
                parameter.data += (1 + run.rank) * torch.linspace(1, 2, parameter.numel()).view_as(parameter)
        return toy.weights_of(model)


def _stop_each(rules):
    expect_many_runs()
    return [_drift_and_stop(f"run{n}", *case) for n, case in enumerate(rules)]


@pytest.mark.parametrize("world", [1, 3])
def test_other_ranks_go_on_from_what_a_closing_sync_would_have_left(cpu, world):
    rules = [
        (paceline.Average(every=4, overlap_steps=2, compress="bf16"), 5),
        (paceline.Diloco(every=4, overlap_steps=2, compress="int8"), 7),
        (paceline.Diloco(every=4, overlap_steps=2, local_share=None), 5),
        (paceline.Diloco(every=4, overlap_steps=2), 4),
        # Rank 1 runs out, and so has yet to merge what rank 0 has merged.
        *((rule(every=8, overlap_steps=3), 7, (100, 5, 9)) for rule in (paceline.Easgd, paceline.Diloco)),
        *((paceline.Average(every=8, overlap_steps=3), steps, (100, 5, 9)) for steps in (7, 11)),
    ]
    closed = cpu(_stop_each, 2, rules)[0]
    for regrouped in cpu(_stop_each, world, rules):
        torch.testing.assert_close(regrouped, closed, rtol=0.01, atol=0)


def _spoil_a_fragment(compress):
    with toy.new_run(sync=paceline.Average(every=4, overlap_steps=2, compress=compress)) as run:
        model = nn.ParameterDict({name: torch.zeros(300) for name in ("first", "second")}).to(run.device)
        run.attach(model)
        for step in run.batches(iter(range(20))):
            if (run.rank, step) == (1, 2):
                model["second"].data[7] = torch.nan


@pytest.mark.parametrize("compress", ["none", "int8"])
def test_nan_in_a_fragment_is_named(cpu, compress):
    toy.assert_all_fail(cpu.outcomes(_spoil_a_fragment, 2, compress), "second holds NaN", "rank 1 at step 4")


def test_nan_in_a_fragment_is_named_on_gpus(cuda):
    toy.assert_all_fail(cuda.outcomes(_spoil_a_fragment, 2, "none"), "second holds NaN", "rank 1 at step 4")


def _fail_in_flight(transport, where):
    class Failing(paceline.SyncRule):
        def update(self, mean, state, ranks):
            if (where, torch.distributed.get_rank()) == ("rule", 1):
                raise ValueError("The rule is broken")
            time.sleep(0.3)
            return mean

    with toy.new_run(sync=Failing(every=3, overlap_steps=2, transport=transport)) as run:
        toy.attach(run)
        for step in run.batches(iter(range(9))):
            if (where, run.rank, step) == ("script", 1, 3):
                raise ValueError("The script is broken")


@pytest.mark.parametrize("transport", ["shared", "collective"])
@pytest.mark.parametrize("where", ["rule", "script"])
def test_a_failure_during_a_transfer_ends_all_ranks(cpu, transport, where):
    toy.assert_all_fail(cpu.outcomes(_fail_in_flight, 2, transport, where), f"The {where} is broken")


def _under_a_stall(is_stalled):
    rule = paceline.Diloco(every=6, overlap_steps=3, compress="int8", check_finite=False)
    streams, all_to_all = set(), torch.distributed.all_to_all_single
    with toy.new_run(run_dir=f"run{is_stalled}", sync=rule) as run:
        model, loss_fn = toy.attach(run)
        torch.distributed.all_to_all_single = lambda *args, **keys: (
            streams.add(torch.cuda.current_stream() == torch.cuda.default_stream()),
            all_to_all(*args, **keys),
        )
        gpusim.stall(is_stalled)
        readings = []
        for batch in run.batches(toy.stream(run.rank, 20)):
            readings.append((gpusim.counters().syncs, set(streams)))
            run.step(loss_fn, batch)
        gpusim.stall(False)
        return readings[-1][0] - readings[0][0], readings[-1][1], toy.weights_of(model)


def test_transfers_run_on_a_side_stream_and_the_host_never_waits_for_them(sim):
    results = sim(_under_a_stall, 2, True) + sim(_under_a_stall, 2, False)
    assert [result[:2] for result in results[:2]] == [(0, {False})] * 2
    toy.assert_same(*(weights for *_, weights in results))


def test_only_the_fragment_in_flight_takes_memory_over_nccl_and_the_report_has_its_line(cuda, tmp_path):
    alone = peak_alone(cuda, 2048)
    rule = paceline.Average(every=4, overlap_steps=1, check_finite=False)
    quarter = 2048 * 2049 * 4
    assert all(
        quarter < peak - alone <= quarter + 8 * MiB
        for peak in cuda(train_wide, 2, 2048, sync=rule, values=False)
    )
    for record in toy.read(tmp_path, "memory.json")["ranks"]:
        assert record["sync_parts"] == {"staging": 4 * MiB, "in flight": quarter}
        assert record["items"]["sync"] == 4 * MiB + quarter
    assert "in flight" in Path(tmp_path, "run/report.html").read_text()


@pytest.mark.parametrize(
    ("rule", "keys", "phrase"),
    [
        (paceline.Average, {"every": 5, "overlap_steps": 5}, "must be below sync.every=5"),
        (paceline.Average, {"overlap_steps": -1}, "at least 0"),
        (paceline.Gradient, {"overlap_steps": 1}, "beside backward"),
        (paceline.Gradient, {"every": "auto"}, "sync.every=auto cannot work with sync=gradient"),
        (paceline.AsyncEasgd, {"overlap_steps": 1}, "never wait"),
        (paceline.AsyncDownpour, {"compress": "int8"}, "never wait"),
        (paceline.AsyncEasgd, {"every": "auto"}, "never wait"),
        (paceline.Average, {"compress": "fp8"}, "none, bf16, int8, int3"),
        (paceline.Average, {"max_share": 5}, "below 1"),
        (paceline.Diloco, {"local_share": 1}, "below 1"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_the_reason(rule, keys, phrase):
    with pytest.raises(paceline.ConfigError, match=phrase):
        rule(**keys)


def _save_while_idle_since_the_warm_up():
    was_transferring, state_dict = [], StreamingStrategy.state_dict
    StreamingStrategy.state_dict = lambda self: (
        was_transferring.append(self._is_transferring) or state_dict(self)
    )
    rule = paceline.Diloco(every=4, overlap_steps=2, warmup_steps=3)
    toy.train((7, 1), sync=rule, checkpoint={"every": 5})
    return was_transferring


def test_a_rank_that_is_idle_since_the_warm_up_saves_only_after_the_transfer(cpu):
    assert cpu(_save_while_idle_since_the_warm_up, 2) == [[False, False]] * 2

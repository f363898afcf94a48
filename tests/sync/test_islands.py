"""Islands train as single ranks with their ranks' batches would, plainly and under FSDP."""

import os
import time
from functools import partial

import pytest
import torch
from safetensors.torch import load_model
from torch.distributed.device_mesh import init_device_mesh

import gpusim
import islands
import paceline
import toy
from paceline.distributed.topology import Topology

BOTH = pytest.mark.parametrize("fsdp", [False, True], ids=["plain", "fsdp"])

UNEVEN = {"counts": (3, 9, 7, 6), "sizes": (4, 2, 3, 5), "epochs": 2}
RULES = {
    "average": {},
    "easgd": {"rule": "Easgd"},
    "downpour": {"rule": "Downpour"},
    "diloco": {"rule": "Diloco", "clip_norm": 0.5},
    "gradient": {"rule": "Gradient", "clip_norm": 0.5},
    "none": {"rule": "NoSync"},
    "overlap": {"rule": "Diloco", "sync": {"overlap_steps": 2}},
    "overlap that adds": {"rule": "Easgd", "sync": {"overlap_steps": 1}},
    "a warm-up": {"rule": "Diloco", "sync": {"warmup_steps": 3}},
    "averaged moments": {"sync": {"optimizer_state": "average"}},
    "one island": {"rule": "Diloco", "island_size": 4, "sync": {"warmup_steps": 2}},
    "gradient in one island": {"rule": "Gradient", "island_size": 4},
    "own loop": {"rule": "Diloco", "loop": "own", "sizes": (4, 2, 3, 5)},
    "own loop by tokens": {"rule": "Gradient", "loop": "own", "weighs": True},
    "micro-batches by tokens": {"weighs": True, "sizes": (5, 2, 3, 7), "data": {"micro_batch_size": 2}},
    "gradient in micro-batches": {"rule": "Gradient", "sizes": (5, 2, 3, 7), "data": {"micro_batch_size": 2}},
    "uneven": {"rule": "Diloco", **UNEVEN},
    "uneven gradient": {"rule": "Gradient", **UNEVEN},
    "uneven warm-up": {"sync": {"warmup_steps": 8}, **UNEVEN},
    "an island with no batch": {"counts": (0, 0, 5, 2)},
}
PLAIN = {
    "uneven overlap": {"rule": "Diloco", "sync": {"overlap_steps": 2}, "counts": (3, 9, 9, 6)},
    "sharded optimizer": {"rule": "Diloco", "memory": {"shard": "optimizer"}, **UNEVEN},
    "sharded gradients": {"memory": {"shard": "gradients"}, "clip_norm": 0.5, **UNEVEN},
    "sharded moments": {"memory": {"shard": "optimizer"}, "sync": {"optimizer_state": "average"}},
    "sharded under gradient": {"rule": "Gradient", "memory": {"shard": "gradients"}, **UNEVEN},
    "sharded in a warm-up": {"memory": {"shard": "optimizer"}, "sync": {"warmup_steps": 8}, **UNEVEN},
}
FSDP = {
    "over all ranks": {"rule": "Diloco", "island_size": 4, **UNEVEN},
    "islands of one": {"rule": "Diloco", "island_size": 1, "sync": {"warmup_steps": 3}, **UNEVEN},
}
# What the run is given, where the oracle's settings differ.
INSTEAD = {"over all ranks": {"fsdp": "world", "island_size": 1}}


def _train_each(cases, **settings):
    return {name: islands.train(**case | settings | INSTEAD.get(name, {})) for name, case in cases.items()}


def assert_like_the_oracle(by_rank, cases):
    wrong = {}
    for name, case in cases.items():
        for results, weights in zip(by_rank, islands.expected(**case), strict=True):
            if not (gap := max((results[name][key] - weights[key]).abs().max() for key in weights)) < 1e-5:
                wrong[name] = float(gap)
    assert not wrong


@BOTH
def test_two_islands_of_two_match_the_oracle_under_every_synchronous_rule(cpu, fsdp):
    cases = RULES | (FSDP if fsdp else PLAIN)
    assert_like_the_oracle(cpu(_train_each, 4, cases, fsdp=fsdp, timeout_s=200), cases)


@BOTH
def test_islands_over_nccl_match_the_oracle(cuda, fsdp):
    names = ["overlap", "uneven warm-up", "micro-batches by tokens", "own loop by tokens", "averaged moments"]
    cases = {name: (RULES | PLAIN)[name] for name in names + ["sharded gradients"] * (not fsdp)}
    assert_like_the_oracle(cuda(_train_each, 4, cases, fsdp=fsdp, timeout_s=200), cases)


def _bytes_sent(fsdp):
    sent = {}
    for name, case in {
        "dense": {"rule": "Diloco"},
        "int8": {
            "rule": "Diloco",
            "sync": {"compress": "int8", "overlap_steps": 2, "transport": "collective"},
        },
        "int8 gradients": {"rule": "Gradient", "sync": {"compress": "int8"}},
    }.items():
        sent[name] = islands.train(fsdp, counts=(8,) * 4, run_dir=name, **case), case
    return sent


@BOTH
def test_the_model_crosses_the_link_once_for_an_island_and_is_compressed_there(cpu, tmp_path, fsdp):
    first, *others = cpu(_bytes_sent, 4, fsdp)
    model_bytes = sum(each.nbytes for each in islands.make_model().parameters())
    for name, syncs, share in [("dense", 2, 1), ("int8", 2.5, 0.26), ("int8 gradients", 8, 0.26)]:
        weights, case = first[name]
        toy.assert_same(weights, *(other[name][0] for other in others))
        toy.assert_near(weights, islands.expected(counts=(8,) * 4, **case)[0], 0.01)
        rows = [row for row in toy.read(tmp_path, "metrics.jsonl", name) if row["rank"] < 2]
        assert sum(row.get("sync_bytes", 0) for row in rows) == pytest.approx(
            syncs * share * model_bytes, 0.05
        )


def _steady_steps():
    counts = []
    with islands.new_run(sync={"every": 12}) as run:
        model, _ = islands.attach(run)
        for tokens in run.batches(islands.Stream(islands.batches(run.rank, 12))):
            run.step(partial(islands.loss_of, model), tokens)
            counts.append((gpusim.counters().syncs, run._runtime.worker.heartbeat.gathers.total()))
    return counts


def test_an_islands_steady_step_waits_neither_for_the_gpu_nor_for_another_host(sim):
    for counts in sim(_steady_steps, 4, values=False):
        assert len(set(counts[5:])) == 1


def _ahead_of_the_other_island(fsdp):
    with islands.new_run(sync={"every": 6}) as run:
        model, _ = islands.attach(run, fsdp)
        for tokens in run.batches(iter(islands.batches(run.rank, 6))):
            while run.rank > 1 and not os.path.exists("ahead"):
                time.sleep(0.01)
            run.step(partial(islands.loss_of, model), tokens)
            if run.steps == 5:
                open("ahead", "w").close()
        return islands.whole_weights(model)


@BOTH
def test_no_step_of_a_period_waits_for_another_island(cpu, fsdp):
    toy.assert_same(*cpu(_ahead_of_the_other_island, 4, fsdp))


HELD_OUT = torch.cat(islands.batches(7, 5))


def _evaluating(fsdp, rule):
    settings = {"stop": {"metric": "loss"}, "data": {"batch_size": 4}, "run_dir": rule}
    with islands.new_run(rule, **settings) as run:
        model, _ = islands.attach(run, fsdp)
        for tokens in run.batches(iter(islands.batches(run.rank, 9))):
            if run.due(3):
                run.evaluate(lambda tokens: {"loss": 10 + islands.loss_of(model, tokens)}, HELD_OUT)
            run.step(partial(islands.loss_of, model), tokens)
            with torch.no_grad():
                model(tokens)  # FSDP keeps the root gathered after this.
        score = run.evaluate(lambda tokens: {"loss": islands.loss_of(model, tokens)}, HELD_OUT)["loss"]
        return score, islands.whole_weights(model)


@BOTH
def test_evaluation_scores_each_example_once_and_the_files_hold_the_whole_model(cpu, tmp_path, fsdp):
    for rule in ("Average", "Diloco"):
        model, weights = islands.make_model(), islands.expected(rule)[0]
        for score, own in cpu(_evaluating, 4, fsdp, rule):
            toy.assert_near(own, weights, 1e-5)
            model.load_state_dict(weights)
            assert score == pytest.approx(islands.loss_of(model, HELD_OUT).item(), abs=1e-5)
        for name in ("model.safetensors", "best.safetensors"):
            load_model(model := islands.make_model(seed=1), tmp_path / rule / name)
            toy.assert_same(toy.weights_of(model), own)


def _with_batch_norm_and_a_late_layer(fsdp):
    with islands.new_run("Diloco", sync={"overlap_steps": 2}) as run:
        model = toy.make_model(seed=run.rank)
        if fsdp:
            islands.sharded(model, mesh=run.island_mesh)
        model[0].requires_grad_(False)
        run.attach(model, toy.make_optimizer(model))
        start = islands.whole_weights(model)
        for epoch in run.epochs(2):
            model[0].requires_grad_(epoch > 0)
            for batch in run.batches(toy.stream(run.rank, 5, epoch)):
                run.step(partial(toy.loss_of, model), batch)
        return start, islands.whole_weights(model)


@BOTH
def test_buffers_and_a_layer_that_is_unfrozen_later_end_equal_on_all_ranks(cpu, fsdp):
    starts, ends = zip(*cpu(_with_batch_norm_and_a_late_layer, 4, fsdp), strict=True)
    toy.assert_same(*starts)
    toy.assert_same(*ends)
    for name in ("0.weight", "1.running_mean", "1.num_batches_tracked", "3.bias"):
        assert not torch.equal(starts[0][name], ends[0][name]), name


def _overflowing(fsdp, rule):
    with islands.new_run(rule, precision="fp16", clip_norm=1.0, run_dir=rule) as run:
        model, _ = islands.attach(run, fsdp)
        for tokens in run.batches(iter(islands.batches(run.rank, 3))):
            factor = 1e30 if (run.rank, run.steps) == (1, 1) else 1e-2
            run.step(lambda tokens, factor=factor: factor * islands.loss_of(model, tokens), tokens)
        return run.scaler.get_scale(), islands.whole_weights(model)


@BOTH
def test_an_overflow_in_fp16_skips_the_step_on_all_ranks_that_share_it(cpu, fsdp):
    for rule, scales in [("Average", [2**15] * 2 + [2**16] * 2), ("Gradient", [2**15] * 4)]:
        found, weights = zip(*cpu(_overflowing, 4, fsdp, rule), strict=True)
        assert list(found) == scales
        toy.assert_same(*weights)


def _going_wrong(fsdp, fault):
    with islands.new_run(timeout_s=2 if fault == "stuck" else 20) as run:
        model, _ = islands.attach(run, fsdp)
        for tokens in run.batches(islands.Stream(islands.batches(run.rank, 40))):
            if (run.rank, run.steps) == (3, 6):
                if fault == "dies":
                    os._exit(9)
                if fault == "evaluates":
                    run.evaluate(lambda tokens: {"loss": 0.0}, HELD_OUT)
                if fault == "skips":
                    continue
                time.sleep(8 * (fault == "stuck"))
            factor = torch.nan if (fault, run.rank, run.steps) == ("NaN", 3, 6) else 1
            run.step(lambda tokens, factor=factor: factor * islands.loss_of(model, tokens), tokens)
            if (fault, run.rank, run.steps) == ("breaks", 3, 6):
                break
        return islands.whole_weights(model)


@BOTH
@pytest.mark.parametrize(
    ("fault", "phrase"),
    [("dies", "rank 3"), ("evaluates", "out of step"), ("skips", "out of step"), ("NaN", "NaN")],
)
def test_a_fault_in_one_island_ends_all_ranks_with_its_cause(cpu, tmp_path, fsdp, fault, phrase):
    toy.assert_all_fail(cpu.outcomes(_going_wrong, 4, fsdp, fault)[:3], phrase, within_s=30)
    assert not list(tmp_path.rglob("model.safetensors"))


def test_a_rank_that_is_stuck_is_named_by_its_island(cpu):
    toy.assert_all_fail(
        cpu.outcomes(_going_wrong, 4, False, "stuck", until=[0, 1, 2])[:3], "timeout_s=2", "3"
    )


@BOTH
def test_a_break_on_one_rank_ends_the_loop_in_every_island(cpu, fsdp):
    toy.assert_same(*cpu(_going_wrong, 4, fsdp, "breaks"))


def _longest_stream_changes():
    with islands.new_run(sync={"every": 100}) as run:
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1))
        for epoch in run.epochs(2):
            for ones in run.batches(iter(torch.ones([[3, 1, 3, 3], [1, 3, 3, 3]][epoch][run.rank], 1, 1))):
                run.step(lambda ones: -model(ones).sum() * (run.rank < 2), ones)
        return model.weight.item()


def test_an_island_counts_for_all_its_steps_whichever_rank_had_the_most(cpu):
    assert cpu(_longest_stream_changes, 4) == [3.0] * 4


def _refusals():
    def attached(prepare, optimizer=toy.make_optimizer, **settings):
        with islands.new_run(**settings) as run:
            model = prepare(islands.make_model(), run)
            run.attach(model, optimizer(model))

    def zero(model):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)

    def on_mesh(model, run):
        return islands.sharded(model, mesh=run.island_mesh)

    def in_part(model, run):
        torch.distributed.fsdp.fully_shard(model[1], mesh=run.island_mesh)
        return model

    def hybrid(model, run):
        return islands.sharded(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))

    errors = {}
    for phrase, prepare, settings in [
        ("Choose one of: 1, 2, 4, node", on_mesh, {"island_size": 3}),
        ("this rank's island is", lambda model, run: islands.sharded(model), {}),
        ("0.weight is trained but not sharded", in_part, {}),
        ("a mesh of one dimension", hybrid, {}),
        ("memory.shard=optimizer cannot work", on_mesh, {"memory": {"shard": "optimizer"}}),
        ("memory.budget=1GiB cannot work", on_mesh, {"memory": {"budget": "1GiB"}}),
        ("LBFGS takes all", on_mesh, {"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}),
        ("cannot work with islands", lambda model, run: model, {"rule": "Gradient", "optimizer": zero}),
        ("sync=async_easgd cannot work", on_mesh, {"rule": "AsyncEasgd", "island_size": 1}),
    ]:
        try:
            attached(prepare, **settings)
        except paceline.PacelineError as error:
            errors[phrase] = str(error)
        else:
            errors[phrase] = ""
    return errors


def test_what_cannot_work_is_refused_at_the_start(cpu):
    for errors in cpu(_refusals, 4):
        assert {phrase: text for phrase, text in errors.items() if phrase not in text} == {}


@pytest.mark.parametrize(
    ("rule", "phrase"),
    [
        (partial(paceline.Average, island_size=0), "a number of ranks, or node"),
        (partial(paceline.Average, island_size="host"), "a number of ranks, or node"),
        (partial(paceline.AsyncEasgd, island_size=2), "choose a synchronous rule"),
        (partial(paceline.Gradient, island_size="node", reduce="sum"), "sync.reduce=mean"),
    ],
)
def test_a_bad_island_size_names_its_fix(rule, phrase):
    with pytest.raises(paceline.ConfigError, match=phrase):
        rule()


@pytest.mark.parametrize("nodes", ["aab", "abab", "abbb"])
def test_islands_by_node_need_nodes_of_equally_many_consecutive_ranks(nodes):
    topology = Topology(timeout_s=1)
    topology.worker.nodes, topology.worker.size = nodes, len(nodes)
    with pytest.raises(paceline.ConfigError, match="equally many consecutive ranks"):
        topology.form_islands("node")


def test_one_device_runs_a_script_for_islands_and_fsdp(cpu):
    (weights,) = cpu(islands.train, 1, fsdp=True, rule="Diloco", counts=(9,))
    toy.assert_near(weights, islands.expected("Diloco", 1, counts=(9,), sizes=(4,))[0], 1e-5)

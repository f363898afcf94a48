"""Running out of memory: the report is still written, and says where, why and what would help."""

import copy
import re

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import paceline
import toy
from paceline.memory.oom import find_oom
from test_findings import MiB, beside_a_neighbour, block, findings

WIDTH = 4096  # A layer has 64 MiB of weights, and 1,024 rows are 16 MiB of activations.


def exhaust(rows=8, layers=2, evaluate=None, fused=True, width=WIDTH, **settings):
    settings = {"memory": {"limit": "2GiB"}, "sync": paceline.Average(check_finite=False)} | settings
    with toy.new_run(**settings) as run:
        narrow = [nn.Tanh() for _ in range(20)]
        model = nn.Sequential(*(nn.Linear(width, width, device=run.device) for _ in range(layers)), *narrow)
        run.attach(model, torch.optim.AdamW(model.parameters(), fused=fused))
        last_rank = run.rank == run.world_size - 1
        for _ in run.batches(iter(range(6))):
            size = rows if last_rank and run.steps == 3 else 8
            run.step(lambda batch: model(batch).sum(), torch.empty(size, width, device=run.device))
            if evaluate and run.steps == 4:
                evaluate(run, model)


def explanation(launcher, tmp_path, world=1, **options):
    outcomes = launcher.outcomes(exhaust, world, values=False, **options)
    assert all(outcome.exit_code == 1 for outcome in outcomes)
    assert toy.read(tmp_path, "summary.json")["status"] == "failed"
    message = findings(tmp_path)["out_of_memory", world - 1]
    assert (
        message in outcomes[-1].traceback
        and "ran out of memory" in (tmp_path / "run/report.html").read_text()
    )
    return message


def test_a_batch_that_is_too_large_on_one_rank_is_reported_by_that_rank(cuda, tmp_path):
    # A real context and communicator can take more than 1 GiB of the limit.
    settings = {"rows": 8192, "memory": {"limit": "3GiB"}}
    message = explanation(cuda, tmp_path, 2, **settings)
    assert re.match(
        r"Rank 1 ran out of memory at step 3, in the forward pass \(module \d+\), asking for 128", message
    )
    assert ("held: activations 2." if cuda.simulated else "activations") in message
    assert "parameters 128.0 MiB" in message
    assert "would not help" not in message and "data.micro_batch_size" in message
    of_the_machine = () if cuda.simulated else ("nvml", "process_unknown", "other_process")
    assert [found for found in findings(tmp_path) if found[0] not in of_the_machine] == [("out_of_memory", 1)]
    report = toy.read(tmp_path, "memory.json")
    assert [record["rank"] for record in report["ranks"]] == [0, 1]
    assert (report["ranks"][1]["peak_phase"], report["ranks"][1]["peak_step"]) == ("forward", 3)


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"layers": 40}, ["in set-up", "More GPUs would not help"]),
        (
            {"layers": 14},
            ["in the backward pass", "need 3.5 GiB at any batch size", "only under memory.shard"],
        ),
        (
            {"layers": 8},
            [
                "in the optimizer's step",
                "less state saves up to 1.0 GiB",
                "Set memory.offload_optimizer=true",
            ],
        ),
        ({"layers": 6, "fused": None}, ["in the optimizer's step", "fused=True, which frees"]),
        ({"layers": 5, "sync": paceline.Diloco(check_finite=False)}, ["offload=true, which frees about 6"]),
    ],
)
def test_a_model_that_is_too_large_is_told_from_a_batch_that_is(sim, tmp_path, options, phrases):
    message = explanation(sim, tmp_path, **options)
    assert all(phrase in message for phrase in phrases), message
    assert "fragments" not in message
    assert "memory.limit leaves 6.0 GiB" in message and "micro_batch_size" not in message


@pytest.mark.parametrize(
    ("layers", "is_quartered", "fix"),
    [
        (7, True, {"shard": "optimizer"}),
        (9, False, {"shard": "gradients"}),
        # With these two, the next cheaper setting leaves room for the state, but not for cuBLAS.
        (8, True, {"shard": "gradients"}),
        (9, True, {"offload_optimizer": True}),
        (11, True, {"offload_optimizer": True}),
        (14, True, {"shard": "gradients", "offload_optimizer": True}),
    ],
)
def test_the_cheapest_sharding_that_fits_is_named_and_then_fits(sim, tmp_path, layers, is_quartered, fix):
    settings = {"layers": layers, "sync": paceline.Gradient(check_finite=False), "values": False}
    limit = {"limit": "2GiB"}
    if is_quartered:
        # That saves time, since collectives really move the weights, and an offloaded optimizer really steps.
        settings |= {"width": WIDTH // 2, "env": {"GPUSIM_CTX_MIB": 75, "GPUSIM_NCCL_MIB": 25}}
        limit = {"limit": "512MiB"}
    assert any(each.exit_code for each in sim.outcomes(exhaust, 2, memory=limit, **settings))
    message = next(text for (kind, _), text in findings(tmp_path).items() if kind == "out_of_memory")
    words = " ".join(f"memory.{key}={str(value).lower()}" for key, value in fix.items())
    assert re.findall(r"- Set (memory\..*), which frees", message) == [words], message
    sim(exhaust, 2, memory=limit | fix, **settings)
    assert "sharding and offload save each rank" in (tmp_path / "run/report.html").read_text()


def _evaluate_a_huge_batch(run, model):
    run.evaluate(lambda _: {"sum": model(torch.empty(50_000, WIDTH, device=run.device)).sum()}, [0])


def _evaluate_with_gradients(run, model):
    model.eval()
    model(torch.empty(8192, WIDTH, device=run.device))


@pytest.mark.parametrize(
    ("evaluate", "advice"),
    [
        (_evaluate_a_huge_batch, "Evaluate in smaller batches"),
        (_evaluate_with_gradients, "Gradients were on"),
    ],
)
def test_running_out_in_evaluation_names_the_phase(sim, tmp_path, evaluate, advice):
    message = explanation(sim, tmp_path, evaluate=evaluate)
    assert "at step 4, in evaluation" in message and advice in message
    assert (("evaluation_gradients", 0) in findings(tmp_path)) == (evaluate is _evaluate_with_gradients)


def _exhaust_an_own_loop(how):
    sync, size = paceline.NoSync(), 8192 if how in ("data set", "loader") else 8
    with toy.new_run(memory={"limit": "2GiB"}, sync=sync, data={"batch_size": size}) as run:
        model = nn.Sequential(nn.Linear(1, WIDTH), *(nn.Tanh() for _ in range(20))).to(run.device)
        run.attach(model, optimizer := torch.optim.SGD(model.parameters()))
        examples, kept = torch.zeros(40 * size, 1), []
        for batch in run.batches(DataLoader(examples, size) if how == "loader" else examples):
            model(batch).sum().backward()
            optimizer.step()
            kept.append(block(run, 100 if how == "leak" else 0))
            if how == "one rise" and run.steps in (2, 6):
                kept.append(block(run, 1000))
            if how == "host":
                torch.empty(2**50, dtype=torch.uint8)
        if how == "copy":
            copy.deepcopy(model).eval()(torch.empty(8192, 1, device=run.device))
        block(run, 4000)


@pytest.mark.parametrize(
    ("how", "advice"),
    [
        ("data set", "data.batch_size"),
        ("loader", "Have your source make batches of"),
        ("leak", "has piled up between iterations"),
        ("one rise", "Activations have"),
        ("host", "the host's RAM, and not the GPU's"),
        ("copy", "in evaluation"),
        ("between", "Work in smaller pieces here"),
    ],
)
def test_an_own_loop_gets_only_the_remedies_that_apply_to_it(sim, tmp_path, how, advice):
    sim.outcomes(_exhaust_an_own_loop, 1, how, values=False)
    message = findings(tmp_path)["out_of_memory", 0]
    assert advice in message and "micro_batch_size" not in message


def _fragment_and_ask(run, model):
    kept = [block(run, 2) for _ in range(500)][::10]
    kept.append(block(run, 600))


def test_fragmentation_is_named_when_the_cache_had_room(sim, tmp_path):
    assert "expandable_segments:True" in explanation(sim, tmp_path, evaluate=_fragment_and_ask)


def test_a_neighbours_share_is_named(sim, tmp_path):
    sim.outcomes(beside_a_neighbour, 2, 6000, exhaust, rows=8192, memory={}, until=[0], values=False)
    assert "Other processes hold 6.2 GiB" in findings(tmp_path)["out_of_memory", 0]


def _fail_in_cublas(run, model):
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def test_a_librarys_own_words_for_it_count(sim, tmp_path):
    assert "at step 4" in explanation(sim, tmp_path, evaluate=_fail_in_cublas)


@pytest.mark.parametrize(
    "message",
    [
        "GET was unable to find an engine to execute this computation",
        "FIND was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
    ],
)
def test_a_convolution_with_no_room_for_any_algorithm_counts(message):
    assert find_oom(error := RuntimeError(message)) is error


def _fail_in_cudnn(run, model):
    raise RuntimeError("FIND was unable to find an engine to execute this computation")


def test_cudnns_other_reason_for_that_error_is_named(sim, tmp_path):
    assert "a convolution that it does not support" in explanation(sim, tmp_path, evaluate=_fail_in_cudnn)


def _exhaust_the_cpu(how):
    limit = f"{psutil.Process().memory_info().rss // MiB + 400}MiB" if how == "limit" else None
    with toy.new_run(memory={"limit": limit}) as run:
        _, loss_fn = toy.attach(run)
        for batch in run.batches(toy.stream(0, 9)):
            run.step(loss_fn, batch)
            if run.steps == 5:
                size = {"limit": 500 * MiB, "malloc": 2**50, "other": -1}[how]
                run.evaluate(lambda _, size=size: {"x": torch.ones(size, dtype=torch.uint8)[0]}, [0])


@pytest.mark.parametrize("how", ["limit", "malloc"])
def test_running_out_on_cpu_is_explained_too(cpu, tmp_path, how):
    cpu.outcomes(_exhaust_the_cpu, 1, how)
    assert "at step 5, in evaluation" in findings(tmp_path)["out_of_memory", 0]


def test_another_error_gets_a_report_and_no_such_finding(cpu, tmp_path):
    cpu.outcomes(_exhaust_the_cpu, 1, "other")
    assert findings(tmp_path) == {}
    assert toy.read(tmp_path, "summary.json")["steps"] == 5

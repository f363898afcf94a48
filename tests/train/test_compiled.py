"""run.step with a compiled model: micro-batches under CUDA graphs, and overlap."""

import logging
import os

import pytest
import torch
from torch import nn

import paceline
import toy


def _reusing_outputs(graph, _):
    """Like a CUDA graph, it returns the same memory at every call."""
    from functorch.compile import make_boxed_func

    memory = {}

    def call(*inputs):
        results = enumerate(graph(*inputs))
        return [
            None if each is None else memory.setdefault(at, torch.empty_like(each)).copy_(each).detach()
            for at, each in results
        ]

    return make_boxed_func(call)


def _one_step(is_compiled):
    from torch._dynamo.backends.common import aot_autograd

    with toy.new_run(run_dir=f"run{is_compiled}", data={"micro_batch_size": 2}) as run:
        model = nn.ParameterList([torch.ones(6), torch.ones(1)])
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1))

        def loss_fn(batch):
            return (batch[0] * model[0]).sin().mean()

        if is_compiled:
            backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=_reusing_outputs)
            loss_fn = torch.compile(loss_fn, backend=backend)
        for batch in run.batches(toy.stream(0, 2)):
            run.step(loss_fn, batch)
        return toy.weights_of(model)


def _plain_and_compiled():
    return _one_step(False), _one_step(True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_micro_batches_add_up_where_backward_reuses_its_memory(cpu):
    ((plain, compiled),) = cpu(_plain_and_compiled, timeout_s=120)
    toy.assert_near(compiled, plain)


def _with_cuda_graphs():
    results = []
    for mode in (None, "reduce-overhead"):
        with toy.new_run(run_dir=f"run{mode}", data={"micro_batch_size": 2}) as run:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(run.device)
            run.attach(model, toy.make_optimizer(model))
            forward = torch.compile(model, mode=mode) if mode else model
            for batch in run.batches(toy.stream(0, 5)):
                run.step(lambda batch, forward=forward: toy.loss_of(forward, batch), batch)
            results.append(toy.weights_of(model))
    return results


def test_micro_batches_add_up_under_real_cuda_graphs(cuda):
    if cuda.simulated or "GPUSIM_DIR" in os.environ:
        pytest.skip("the simulator has no CUDA graphs")
    ((plain, graphed),) = cuda(_with_cuda_graphs, timeout_s=180)
    toy.assert_near(graphed, plain, 1e-4)


def _warnings_by_way_of_compiling():
    found, handler = {}, logging.Handler(logging.WARNING)
    logging.getLogger("paceline").addHandler(handler)
    for way in ("blocks", "whole"):
        handler.emit = lambda record, way=way: found.setdefault(way, []).append(record.getMessage())
        with toy.new_run(run_dir=way, sync=paceline.Gradient(transport="collective")) as run:
            model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(3)))
            for module in model if way == "blocks" else [model]:
                module.forward = torch.compile(module.forward, backend="aot_eager")
            run.attach(model, torch.optim.SGD(model.parameters(), lr=0.1))
            for batch in run.batches(iter(torch.ones(3, 2, 256))):
                run.step(lambda batch, model=model: model(batch).sum(), batch)
    return found


@pytest.mark.slow
def test_a_model_that_is_one_graph_is_told_how_to_overlap(cpu):
    first, second = cpu(_warnings_by_way_of_compiling, 2, timeout_s=120)
    assert second == {} and list(first) == ["whole"]
    assert ["compile it block by block" in message for message in first["whole"]] == [True]

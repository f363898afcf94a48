"""`paceline.launch`, and runs in a real Jupyter kernel."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch

import forked_python
import paceline
import toy
from harness.platforms import FORK_SAFE, inherited_environment

CELLS = {
    "function": """
import torch, paceline

class Net(torch.nn.Linear):
    pass

WIDTH = 4

def train(run, cfg):
    print("hello from rank", run.rank)
    run.attach(model := Net(WIDTH, 1), torch.optim.SGD(model.parameters(), lr=cfg.lr))
    for _ in range(3):
        run.step(lambda x: model(x).square().mean(), torch.randn(8, WIDTH))
    return model, run.world_size, cfg.sync.name
""",
    "launch": """
overrides = ["sync=diloco", "+lr=0.1", "run_dir=launched", "memory.baseline=true"]
model, ranks, rule = paceline.launch(train, ranks=2, overrides=overrides)
from safetensors.torch import load_file
assert (type(model), ranks, rule) == (Net, 2, "diloco")
assert torch.equal(model.weight, load_file("launched/model.safetensors")["weight"])
""",
    "start": """
run = paceline.Run(paceline.Config(run_dir="cells")).start()
run.attach(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
""",
    "steps": """
for _ in range(4):
    model(torch.randn(8, WIDTH)).square().mean().backward()
    optimizer.step()
    run.end_step(8)
run
""",
    "close": "run.close()",
    "main": """
@paceline.main()
def decorated(run, cfg):
    print("rule", cfg.sync.name)

decorated()
""",
}


@pytest.mark.slow
@pytest.mark.process
def test_a_notebook_launches_ranks_trains_in_its_cells_and_shows_reports(tmp_path):
    import nbclient
    import nbformat
    from jupyter_client import KernelManager

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    env = inherited_environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "FORK_WORKERS": "1",
        "IPYTHONDIR": str(tmp_path),
    }
    manager = KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    client = nbclient.NotebookClient(notebook, km=manager, timeout=240)
    client.execute(env=env, cwd=tmp_path, cleanup_kc=True)
    outputs = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}

    def text_of(name):
        return "".join(each.get("text", "") for each in outputs[name])

    def page_of(name):
        (page,) = [
            each.data["text/html"]
            for each in outputs[name]
            if "<iframe" in each.get("data", {}).get("text/html", "")
        ]
        return page

    assert "hello from rank 0" in text_of("launch") and "hello from rank 1" in text_of("launch")
    assert "2 ranks" in page_of("launch") and "4 steps" in page_of("steps") and "finished" in page_of("close")
    assert toy.read(tmp_path, "memory.json", "launched")["baseline"]["items"]["parameters"] == 20
    assert "rule average" in text_of("main") and page_of("main")


def _launch(train, **options):
    forked_python.enable()
    os.environ["FORK_WORKERS"] = "1"
    return paceline.launch(train, **options)


def failing(run, cfg):
    if run.rank == 1:
        raise KeyError("a missing column")
    run.gather(None)


def test_the_first_ranks_error_is_raised_with_its_traceback(cpu):
    (ended,) = cpu.outcomes(_launch, 1, failing, ranks=2)
    assert ended.error == "KeyError: 'a missing column'"
    assert "It was raised on rank 1" in ended.traceback and "in failing" in ended.traceback


def on_its_gpu(run, cfg):
    _, loss_fn = toy.attach(run)
    for batch in run.batches(toy.make_data(512)):
        loss = run.step(loss_fn, batch)
    return run.world_size, str(run.device), loss


def _use_cuda_and_launch():
    torch.zeros(1, device="cuda")
    return paceline.launch(on_its_gpu)


@pytest.mark.slow
def test_each_gpu_gets_a_rank_though_the_caller_has_used_cuda(sim):
    ((ranks, device, loss),) = sim(_use_cuda_and_launch, env={"FORK_WORKERS": 1} | FORK_SAFE, timeout_s=240)
    assert (ranks, device) == (2, "cuda:0") and loss.is_cpu and 0 < loss < 2


def test_what_cannot_be_launched_is_refused_before_any_process_starts(monkeypatch):
    lock = threading.Lock()
    for train, options, words in [
        (failing, {"ranks": 0}, "ranks=0"),
        (failing, {"overrides": ["sync=dilocco"]}, "Did you mean diloco"),
        (failing, {"overrides": "sync=diloco"}, "one string for each"),
        (lambda run, cfg: lock, {}, "make that object inside the function"),
        (Path("train.py"), {}, "Give it a train"),
    ]:
        with pytest.raises(paceline.PacelineError, match=words):
            paceline.launch(train, **options)
    monkeypatch.setenv("PACELINE_LAUNCH", "folder")
    with pytest.raises(paceline.PacelineError, match="already is one"):
        paceline.launch(failing)

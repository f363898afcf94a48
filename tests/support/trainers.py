"""What the tests of Trainer and of Lightning share: the rules, a model's data, and Paceline's own loop."""

import runpy
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import paceline
import toy

RULES = {
    "average": paceline.Average(every=3),
    "diloco": paceline.Diloco(every=3, warmup_steps=3),
    "easgd": paceline.Easgd(every=3),
    "streaming": paceline.Diloco(every=4, overlap_steps=2, compress="int8"),
    "sparse": paceline.SparseLink(block=6),
    "island": paceline.Diloco(every=3, island_size=2),
    "compressed": paceline.CompressedGradient(),
}


def config_for(rule, name, **settings):
    rule = RULES.get(rule, rule) if isinstance(rule, str) else rule
    return paceline.Config(sync=rule, run_dir=f"{name}/run", timeout_s=30, **settings)


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def in_own_loop(rule, model, batches, loss_of, evaluates_at):
    """Train on a trainer's batches, and return the weights at an evaluation and at the end."""
    scored = []
    with paceline.Run(config_for(rule, f"own-{rule}")) as run:
        run.attach(model.to(run.device), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
        for batch in run.batches(iter(batches)):
            if run.steps == evaluates_at:
                run.evaluate(lambda _: scored.append(toy.weights_of(model)) or {}, torch.ones(64))
            run.step(loss_of, batch)
    return scored[0], toy.weights_of(model)


def results_of(by_rank, function):
    return [cases[function.__name__] for cases in by_rank]


def resume_stored(driver):
    """Resume what an earlier release saved under that driver. Return the weights, and those that it got."""
    folder = Path(__file__).parents[1] / "stored" / "drivers"
    if dist.get_rank() == 0:
        shutil.copytree(folder / driver, driver)
    dist.barrier()
    weights = runpy.run_path(str(folder / "train.py"))[driver](resumes=True)
    return dict(weights), load_file(folder / driver / "finished.safetensors")

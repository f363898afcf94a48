"""A seed that the script sets survives the run's start and `run.attach`."""

import random

import numpy as np
import pytest
import torch

import toy
from paceline.data import seeding

SEEDERS = {"torch": torch.manual_seed, "numpy": np.random.seed, "python": random.seed}


def draws():
    return {"torch": torch.rand(()).item(), "numpy": np.random.rand(), "python": random.random()}


def draws_of_a_run(name, **settings):
    """Return the draws before attach, and the order of the data."""
    with toy.new_run(run_dir=name, data={"batch_size": 8}, **settings) as run:
        found = draws()
        run.attach(torch.nn.Linear(1, 1))
        return found, [batch.tolist() for batch in run.batches(torch.arange(16))]


def _seed_before_each_run(name):
    found = []
    for seed in (1, 2):
        SEEDERS[name](seed)
        plain = draws()[name]
        SEEDERS[name](seed)
        found.append((plain, draws_of_a_run(f"{seed}"), draws_of_a_run(f"{seed} again")))
    return found


@pytest.mark.parametrize("name", SEEDERS)
def test_a_seed_set_before_the_run_decides_its_draws_and_its_order(cpu, name):
    for (plain, first, again), (other_plain, other, other_again) in cpu(_seed_before_each_run, 2, name):
        assert (first[0][name], other[0][name]) == (plain, other_plain)
        assert first == again and other == other_again
        assert first[1] != other[1] and all(first[0][each] != other[0][each] for each in SEEDERS)


def _draw_between_the_seed_and_the_run():
    torch.manual_seed(7)
    plain = torch.rand(2)[1].item()
    torch.manual_seed(7)
    torch.rand(())
    return plain, draws_of_a_run("kept")[0]["torch"], draws_of_a_run("replaced", seed=3)[0]["torch"]


def test_the_stream_goes_on_unless_the_config_has_a_seed_too(cpu, tmp_path):
    ((plain, kept, replaced),) = cpu(_draw_between_the_seed_and_the_run)
    assert kept == plain and replaced == torch.rand((), generator=torch.Generator().manual_seed(3)).item()
    assert toy.read(tmp_path, "memory.json", "kept")["warnings"] == []
    (finding,) = toy.read(tmp_path, "memory.json", "replaced")["warnings"]
    assert "seed=3 replaces the seed 7" in finding["message"]


def _seed_before_attach():
    found = {}
    for case, step in {"each its own": 1, "all alike": 0}.items():
        with toy.new_run(run_dir=case) as run:
            model = torch.nn.Linear(1, 1)
            for _ in range(2):
                plain = draws()
                for seed in SEEDERS.values():
                    seed(1337 + step * run.rank)
            run.attach(model)
            found[case] = plain, draws()
    with toy.new_run(run_dir="unseeded") as run:
        found["unseeded"] = draws()
    return found


def test_attach_keeps_seeds_that_differ_by_rank_and_parts_those_that_do_not(cpu):
    first, second = cpu(_seed_before_attach, 2)
    for plain, drawn in (first["each its own"], second["each its own"], first["all alike"]):
        assert drawn == plain
    assert all(second["all alike"][1][name] != first["all alike"][1][name] for name in SEEDERS)
    # What an earlier run has left in the generators is no seed of the script's.
    assert first["unseeded"] == second["unseeded"]
    assert first["unseeded"]["python"] == random.Random(0).random()


def _resume_with_another_seed():
    found = []
    for seed, steps in ((5, 1), (6, 2)):
        torch.manual_seed(seed)
        found.append(draws_of_a_run("run", checkpoint={"every": 1}, stop={"max_steps": steps}))
    torch.manual_seed(5)
    return found, draws_of_a_run("whole")


def test_a_resumed_run_keeps_the_seed_that_it_began_with(cpu, tmp_path):
    (((first, second), whole),) = cpu(_resume_with_another_seed)
    assert first[0] == second[0] and first[1] + second[1] == whole[1]
    assert "the run that it resumes had 5" in toy.read(tmp_path, "memory.json")["warnings"][0]["message"]


@pytest.mark.parametrize("seed", [0, 1, 1337, 2**32 - 1])
def test_a_generator_shows_its_seed_until_it_draws(seed):
    random.seed(seed)
    np.random.seed(seed)
    assert (seeding._python_seed(), seeding._numpy_seed()) == (seed, seed)
    draws()
    assert (seeding._python_seed(), seeding._numpy_seed()) == (None, None)

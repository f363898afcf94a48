"""Dividing parameters among ranks, and probing how an optimizer may be divided."""

import random

import pytest
import torch
from torch import nn

from paceline.optimizer.shard import partition
from paceline.optimizer.traits import traits_of

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(40))
def test_every_row_has_one_owner_and_a_large_embedding_leaves_the_ranks_level(seed):
    draw = random.Random(seed)
    shapes = [(draw.randint(9000, 50_000), 96), (), (0, 3)]
    shapes += [(draw.randint(1, 400), draw.randint(1, 300)) for _ in range(draw.randint(0, 30))]
    parameters, loads = [torch.empty(shape, device="meta") for shape in shapes], [0] * draw.randint(2, 8)
    for parameter, spans in partition(parameters, loads, may_cut=True).items():
        assert len({span.owner for span in spans}) == len(spans)
        if len(spans) > 1:
            assert [row for span in spans for row in span.rows] == list(range(len(parameter)))
            assert all(span.rows.start * parameter.shape[1] % 64 == 0 for span in spans)
        else:
            assert spans[0].rows is None
    assert sum(loads) == sum(each.nbytes for each in parameters)
    assert max(loads) <= 1.1 * sum(loads) / len(loads)


class Normalised(torch.optim.SGD):
    """Scales the step by the norm of all gradients, or of each tensor's."""

    def __init__(self, parameters, together):
        super().__init__(parameters, lr=0.1)
        self.together = together

    @torch.no_grad()
    def step(self):
        parameters = [each for group in self.param_groups for each in group["params"]]
        for each in parameters:
            norm = sum(other.grad.square().sum() for other in (parameters if self.together else [each]))
            each.sub_(each.grad / norm.sqrt())


class Adapting(torch.optim.SGD):
    """Gathers a statistic of all tensors, which would only act after many steps, as Prodigy's does."""

    def step(self):
        for group in self.param_groups:
            group["sum"] = group.get("sum", 0.0) + sum(
                float(each.grad.abs().sum()) for each in group["params"]
            )
        super().step()


class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        super().step()


class CountingInState(torch.optim.SGD):
    def step(self):
        self.state["k"] = self.state.get("k", 0) + 1
        super().step()


class OnMatrices(torch.optim.SGD):
    """Scales only the matrices' steps: by their common norm, or by each one's clipped ratio, as LAMB does."""

    def __init__(self, parameters, together):
        super().__init__(parameters, lr=0.1)
        self.together = together

    @torch.no_grad()
    def step(self):
        matrices = [each for each in self.param_groups[0]["params"] if each.dim() == 2]
        for each in matrices:
            ratio = (each.norm() / each.grad.sign().norm()).clamp(max=1)
            each.sub_(
                each.grad.sign()
                * (1 / sum(one.grad.norm() for one in matrices) if self.together else ratio / 100)
            )


class ByIdentity(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.decayed = {id(self.param_groups[0]["params"][0])}


class Wrapping(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1)
        self.inner = torch.optim.Adam(self.param_groups)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda parameters: torch.optim.AdamW(parameters, lr=0.0), (True, True, True)),
        (torch.optim.Adagrad, (True, True, True)),
        (torch.optim.Adafactor, (True, False, True)),
        (lambda parameters: Normalised(parameters, together=False), (True, False, True)),
        (lambda parameters: Normalised(parameters, together=True), (False, False, False)),
        (Adapting, (False, False, False)),
        (Counting, (True, True, False)),
        (CountingInState, (True, True, False)),
        (lambda parameters: OnMatrices(parameters, together=False), (True, False, True)),
        (lambda parameters: OnMatrices(parameters, together=True), (False, False, False)),
    ],
)
def test_the_probe_tells_rows_from_tensors_from_neither_and_changes_nothing(make, expected):
    optimizer = make(nn.Linear(3, 3).named_parameters())
    before, generator = repr(optimizer.state_dict()), torch.get_rng_state()
    assert traits_of(optimizer, CPU) == (*expected, None)
    assert repr(optimizer.state_dict()) == before
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(Wrapping, "attribute inner"), (ByIdentity, "attribute decayed"), (torch.optim.SparseAdam, "dense")],
)
def test_the_probe_names_what_keeps_it_from_stepping_a_copy(make, cause):
    assert cause in traits_of(make(nn.Linear(3, 3).parameters()), CPU).obstacle

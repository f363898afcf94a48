"""A transport that is written as CONTRIBUTING.md says serves weights, gradients and compression."""

import torch
from torch import nn

import paceline
import toy
from economy import expect_many_runs
from paceline.sync import levels
from paceline.sync.transports.staged import StagedTransport

CASES = {
    "weights": (paceline.Diloco(every=2), torch.float32),
    "overlap": (paceline.Average(every=2, overlap_steps=1), torch.float32),
    "gradients": (paceline.Gradient(), torch.float32),
    "bf16 gradients": (paceline.Gradient(), torch.bfloat16),
    "compressed gradients": (paceline.Gradient(compress="bf16"), torch.float32),
}


class OverCollectives(StagedTransport):
    name = "collectives"
    chunk_bytes = 2**16

    def __init__(self, group, transport_count):
        super().__init__(group.rank, group.size, group.device)
        self._host = group.new_host_group()

    def reduce_update_gather(self, plan, rank_weights, update=None, pull=1.0, check_finite=False):
        if check_finite:
            self.require_finite(plan.views)
        self._pipeline(plan, rank_weights, update, pull)

    def all_to_all(self, outgoing, incoming):
        self._host.wait_for_collective(self._host.gloo.alltoall_base(incoming, outgoing.contiguous(), [], []))
        self._count(outgoing.nbytes)
        return lambda: None

    def _reduce_scatter(self, own, whole):
        self._host.wait_for_collective(self._host.gloo.allreduce([whole]))

    def _all_gather(self, whole, own):
        rows = list(whole.view(torch.uint8).chunk(self.ranks))
        self._host.wait_for_collective(self._host.gloo.allgather([rows], [rows[self.rank].clone()]))


def _train(name, rule, dtype):
    """Returns how far the weights have moved. They take several chunks."""
    with toy.new_run(run_dir=name, sync=rule) as run:
        model = nn.Linear(200, 200).to(dtype)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=20.0))
        before = model.weight.detach().clone()
        for batch in run.batches(torch.randn(256, 200).to(dtype)):
            run.step(lambda inputs: model(inputs).square().mean(), batch)
        return (model.weight.detach() - before).float()


def _over_both():
    expect_many_runs()
    built_in = {name: _train(f"built-in {name}", *case) for name, case in CASES.items()}
    open_built_in = levels.open_transport
    levels.open_transport = lambda choice, group, count: (
        OverCollectives(group, count) if group.size > 1 else open_built_in(choice, group, count)
    )
    return {name: (built_in[name], _train(name, *case)) for name, case in CASES.items()}


def test_a_staged_transport_trains_as_the_built_in_one_does(cpu, tmp_path):
    first, second = cpu(_over_both, 2)
    for name, (expected, actual) in first.items():
        assert "transport: collectives" in (tmp_path / name / "rank0.log").read_text()
        # The two compressors round different values to bf16.
        tolerance = 2**-8 if "compressed" in name else 1e-4
        assert (actual - expected).norm() < tolerance * expected.norm(), name
        toy.assert_same(actual, second[name][1])

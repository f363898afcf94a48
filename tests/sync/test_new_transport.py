"""A transport that is written as CONTRIBUTING.md says serves weights, gradients and compression."""

from collections import deque
from functools import partial

import pytest
import torch
from torch import nn

import paceline
import toy
from economy import expect_many_runs
from paceline.sync import levels
from paceline.sync.transports.host import HostTransport
from paceline.sync.transports.staged import StagedTransport
from test_steady import STEPS, lag_while_accumulating

CASES = {
    "weights": (paceline.Diloco(every=2), torch.float32),
    "overlap": (paceline.Average(every=2, overlap_steps=1), torch.float32),
    "gradients": (paceline.Gradient(), torch.float32),
    "bf16 gradients": (paceline.Gradient(), torch.bfloat16),
    "compressed gradients": (paceline.Gradient(compress="bf16"), torch.float32),
    "compressed weights": (paceline.Average(every=2, compress="bf16"), torch.float32),
    # Its blocks are laid out within each chunk, so this model takes only one.
    "sparse": (paceline.SparseLink(), torch.float32, 100),
}


class OverCollectives(StagedTransport):
    name = "collectives"

    def __init__(self, group, transport_count):
        super().__init__(group.rank, group.size, group.device)
        self._host, self.chunk_bytes = group.new_host_group(), 2**16 // transport_count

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


class OverMessages(HostTransport):
    name = "messages"

    def __init__(self, group, transport_count):
        super().__init__(group.rank, group.size)
        self._host, self.chunk_bytes = group.new_host_group(), 2**16 // transport_count
        self._scatters, self._gathers = deque(), deque()

    def _start_scatter(self, index, chunk, rank_weights):
        outgoing = [(peer, _like(chunk.slices[peer])) for peer in self.peers if rank_weights[self.rank]]
        for peer, row in outgoing:
            chunk.slices[peer].pack(row)
        incoming = [(peer, _like(chunk.slices[self.rank])) for peer in self.peers if rank_weights[peer]]
        self._scatters.append((self._start(outgoing, incoming, tag=1), incoming))

    def _finish_scatter(self, index, chunk, rank_weights):
        return self._finish(*self._scatters.popleft())

    def _buffers(self, index, chunk):
        return (_like(chunk.slices[self.rank]),) * 2

    def _start_gather(self, index, chunk, result, pull):
        incoming = [(peer, _like(chunk.slices[peer])) for peer in self.peers]
        self._gathers.append(
            (self._start([(peer, result) for peer in self.peers], incoming, tag=2), incoming)
        )

    def _finish_gather(self, index, chunk, pull):
        for peer, row in self._finish(*self._gathers.popleft()):
            chunk.slices[peer].unpack(row, pull)

    def _all_to_all(self, outgoing, incoming, timeout):
        return partial(self._host.wait, self._start(outgoing, incoming, tag=3), timeout)

    def _start(self, outgoing, incoming, tag):
        receives = [self._host.receive(row, peer, tag) for peer, row in incoming if row.numel()]
        return receives + [self._host.send(row, peer, tag) for peer, row in outgoing if row.numel()]

    def _finish(self, transfers, rows):
        self._host.wait(transfers)
        return rows


def _like(part):
    return torch.empty(part.numel, dtype=part.dtype)


EACH = pytest.mark.parametrize("kind", [OverCollectives, OverMessages])


def _use(kind):
    open_built_in = levels.open_transport
    levels.open_transport = lambda choice, group, count: (
        kind(group, count) if group.size > 1 else open_built_in(choice, group, count)
    )


def _train(name, rule, dtype, width=200):
    """Returns how far the weights have moved. They take several chunks."""
    with toy.new_run(run_dir=name, sync=rule) as run:
        model = nn.Linear(width, width).to(dtype)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=20.0))
        before = model.weight.detach().clone()
        for batch in run.batches(torch.randn(256, width).to(dtype)):
            run.step(lambda inputs: model(inputs).square().mean(), batch)
        return (model.weight.detach() - before).float()


def _over_both(kind):
    expect_many_runs()
    built_in = {name: _train(f"built-in {name}", *case) for name, case in CASES.items()}
    _use(kind)
    return {name: (built_in[name], _train(name, *case)) for name, case in CASES.items()}


@EACH
def test_a_new_transport_trains_as_the_built_in_one_does(cpu, tmp_path, kind):
    first, second = cpu(_over_both, 2, kind)
    for name, (expected, actual) in first.items():
        assert f"transport: {kind.name}" in (tmp_path / name / "rank0.log").read_text()
        # The two compressors round different values to bf16.
        tolerance = 2**-8 if "compressed" in name else 1e-4
        assert (actual - expected).norm() < tolerance * expected.norm(), name
        toy.assert_same(actual, second[name][1])


def _lag_over(kind):
    _use(kind)
    return lag_while_accumulating()


@EACH
def test_a_new_transport_waits_for_a_rank_that_lags_but_trains(cpu, kind):
    assert cpu(_lag_over, 2, kind) == [-STEPS] * 2

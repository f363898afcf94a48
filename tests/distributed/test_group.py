"""A group of some of the job's ranks has its own numbers, collectives and transport."""

import pytest
import torch

from groups import connected
from paceline.distributed.group import Group
from paceline.sync.transports import open_transport


def _sync_in_pairs(choice):
    topology = connected()
    first = topology.worker.rank % 2
    pair = Group(topology.worker, f"pair{first}", [first, first + 2])
    transport, weights = open_transport(choice, pair), torch.full((5,), float(topology.worker.rank))
    transport.reduce_update_gather(transport.plan([weights]), [1.0, 3.0])
    found = pair.rank, pair.all_gather(topology.worker.rank), weights.unique().tolist(), transport.name
    topology.world.barrier()
    return found


@pytest.mark.parametrize(("choice", "name"), [("shared", "shared memory"), ("collective", "gloo")])
def test_a_transport_moves_slices_only_within_its_group(cpu, choice, name):
    assert cpu(_sync_in_pairs, 4, choice) == [
        (0, [0, 2], [1.5], name),
        (0, [1, 3], [2.5], name),
        (1, [0, 2], [1.5], name),
        (1, [1, 3], [2.5], name),
    ]

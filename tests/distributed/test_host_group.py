"""A gather on the host: what it returns, and how many collectives it takes."""

import os
import threading
import time

import psutil
import pytest
import torch

from groups import connected
from paceline.distributed import host_group
from paceline.settings import KiB, MiB
from paceline.sync.transports.shared import SharedMemoryTransport


class Counting:
    def __init__(self, group):
        self.group, self.calls = group, 0

    def __getattr__(self, name):
        self.calls += name not in ("send", "recv")
        return getattr(self.group, name)


def _count_collectives(cases, has_shortcut=False, inbox_bytes=None):
    host_group._INBOX_BYTES = inbox_bytes or host_group._INBOX_BYTES
    world = connected().world
    if has_shortcut:
        SharedMemoryTransport(world)
    world.host.gloo = group = Counting(world.host.gloo)
    counts = []
    for lengths in cases:
        values, before = [bytes([rank + 1]) * length for rank, length in enumerate(lengths)], group.calls
        assert world.all_gather(values[world.rank]) == values
        counts.append(group.calls - before)
    return counts


def test_a_gather_is_one_collective_whatever_the_sizes(cpu):
    cases = [(0, 0, 0), (300, 300, 300), (5, 70_000, 0), (3 * MiB, 9, 2 * MiB), (1, 2, 3)]
    assert cpu(_count_collectives, 3, cases) == [[1] * 5] * 3


def test_values_beyond_the_inbox_take_one_more_collective_and_make_it_grow(cpu):
    lone, several = (0, 50 * KiB, 3), (40 * KiB, 7, 90 * KiB)
    counts = cpu(_count_collectives, 3, [lone, several, several, lone, (1, 1, 1)], inbox_bytes=24 * KiB)
    assert counts == [[2, 2, 1, 1, 1]] * 3


def test_shared_memory_takes_no_collective_or_one(cpu):
    cases = [(1000, 5, 3000), (MiB, MiB, MiB), (0, MiB, 0), (1, 2, 3)]
    assert cpu(_count_collectives, 3, cases, has_shortcut=True) == [[0, 1, 1, 0]] * 3


@pytest.mark.parametrize("has_shortcut", [False, True])
def test_values_at_the_edge_of_a_slot_arrive_whole(cpu, has_shortcut):
    cases = [(host_group.SLOT_BYTES - short, 1) for short in range(40)]
    for counts in cpu(_count_collectives, 2, cases, has_shortcut, inbox_bytes=1):
        assert len(set(counts)) == 2


def _growth_after_a_large_gather():
    world, process = connected().world, psutil.Process()
    before = process.memory_full_info().uss
    world.all_gather(os.urandom(30 * MiB))
    world.barrier()
    return process.memory_full_info().uss - before


def test_a_large_gather_gives_its_memory_back(cpu):
    assert max(cpu(_growth_after_a_large_gather, 2, env={"MALLOC_MMAP_THRESHOLD_": MiB})) < 20 * MiB


def _transfer_during_a_gather():
    world, received = connected().world, torch.zeros(2)

    def receive(tag):
        world.host.wait([world.host.receive(received[tag - 1 : tag], 1, tag)])

    if world.rank == 0:
        (thread := threading.Thread(target=receive, args=(2,))).start()
    else:
        time.sleep(0.2)
        world.host.wait([world.host.send(torch.tensor([10.0 * tag]), 0, tag) for tag in (1, 2)])
    ranks = world.all_gather(world.rank, lambda: world.rank or received[0] or receive(1))
    if world.rank == 0:
        thread.join()
    return ranks, received.tolist()


def test_transfers_go_on_while_a_gather_waits(cpu):
    assert cpu(_transfer_during_a_gather, 2)[0] == ([0, 1], [10, 20])

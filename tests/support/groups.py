"""Connecting the ranks of a test without starting a run."""

from paceline.distributed.topology import Topology


def connected(timeout_s=20):
    topology = Topology(timeout_s)
    topology.connect()
    return topology

"""Ceilings on what a sync and a gradient step ask of a GPU, counted as the benchmark counts them."""

import math

import pytest

from economy import expect_many_runs
from paceline.train import metrics
from workers import sync_launches

MiB = 2**20
# A model and its activations are this large. Their ratio, and not their size, decides the number of chunks.
SIZE_BYTES = 64 * MiB
DTYPES = ("fp32", "bf16")
# By rule: the most launches in fp32 and in bf16.
PLAIN = {
    "average": (25, 65),
    "easgd": (55, 105),
    "downpour": (45, 90),
    "diloco": (55, 110),
    "async_easgd": (25, 25),
    "async_downpour": (25, 25),
}
# By codec, under DiLoCo.
FUSED = {"bf16": (110, 200), "int8": (80, 140), "int3": (80, 140)}
EAGER = {"int8": (130, 280), "int3": (255, 520)}


def _count(count, cases):
    expect_many_runs()
    # Logged values are copied to the host by the clock, which would add two launches to a slow sync.
    metrics._FLUSH_S = math.inf
    return {case: count(case, SIZE_BYTES) for case in cases}


def _check_syncs(sim, ceilings, **options):
    by_case = {
        f"{key},{dtype}": most
        for key, each in ceilings.items()
        for dtype, most in zip(DTYPES, each, strict=True)
    }
    for found in sim(
        _count, 2, sync_launches.in_a_sync, list(by_case), values=False, timeout_s=240, **options
    ):
        assert {
            case: used["launches"] for case, used in found.items() if used["launches"] > by_case[case]
        } == {}
        assert [case for case, used in found.items() if used["waits"] and "async" not in case] == []
        assert max(used["above_bytes"] for used in found.values()) < MiB


def test_a_blocking_sync_takes_few_launches_and_no_memory(sim):
    _check_syncs(sim, {f"{rule},none": most for rule, most in PLAIN.items()})


@pytest.mark.slow
@pytest.mark.parametrize(("ceilings", "triton"), [(FUSED, 1), (EAGER, 0)], ids=["fused", "eager"])
def test_a_compressed_sync_takes_few_launches_and_no_memory(sim, ceilings, triton):
    _check_syncs(
        sim, {f"diloco,{codec}": most for codec, most in ceilings.items()}, env={"GPUSIM_TRITON": triton}
    )


def test_a_steady_step_has_a_collective_for_each_bucket_and_no_host_gather_or_wait(sim):
    # The most collectives, and the most launches that the sync adds. There are 16 buckets.
    ceilings = {"none,fp32": (18, 42), "none,bf16": (18, 95), "int8,fp32": (34, 160), "int3,bf16": (66, 350)}
    cases = [*ceilings, *(f"alone,{dtype}" for dtype in DTYPES)]
    for found in sim(_count, 2, sync_launches.in_a_step, cases, values=False, timeout_s=240):
        for case, (collectives, launches) in ceilings.items():
            used, alone = found[case], found[f"alone,{case[-4:]}"]
            assert (used["waits"], used["gathers"]) == (0, 0), case
            assert 16 <= used["collectives"] <= collectives, case
            assert used["launches"] - alone["launches"] <= launches, case


def test_a_sparse_sync_takes_no_more_launches_than_the_eager_codecs(sim):
    _check_syncs(sim, {"sparse_link,sparse": EAGER["int3"]})

"""The arithmetic of `sync.balance`: cutting by shares, and when `auto` changes the cut."""

import math
import random

import pytest

from paceline.data.sampler import cut
from paceline.train.balance import StepTime, level, overhead_between, propose

NO_LIMITS = [math.inf] * 2


def test_a_cut_has_every_example_and_is_near_the_shares():
    draw = random.Random(0)
    for _ in range(300):
        shares, least = [draw.uniform(0.01, 5) for _ in range(draw.randint(2, 6))], draw.randint(1, 2)
        sizes = cut(examples := draw.randint(least * len(shares), 200), shares, least)
        exact = [examples * each / sum(shares) for each in shares]
        assert sum(sizes) == examples
        assert min(sizes) >= least
        assert min(exact) < least or sizes == pytest.approx(exact, abs=0.999)


def test_levelling_finds_the_quickest_cut_within_the_limits():
    draw = random.Random(0)
    for _ in range(100):
        paces = [StepTime(20, draw.uniform(1, 5), draw.uniform(0, 30)) for _ in range(2)]
        limits = [draw.randint(20, 45) for _ in paces]
        cuts = [(size, 40 - size) for size in range(2, 39) if size <= limits[0] and 40 - size <= limits[1]]
        times = {each: max(map(StepTime.seconds_for, paces, each)) for each in cuts}
        assert times[tuple(level(paces, 40, 2, limits))] == min(times.values())


def test_two_sizes_give_a_ranks_fixed_cost():
    assert overhead_between(StepTime(20, 0.025, 0), StepTime(30, 0.035, 0), 40) == pytest.approx(5)
    assert overhead_between(StepTime(20, 0.025, 3), StepTime(21, 0.035, 3), 40) == 3


@pytest.mark.parametrize("spread", [0.02, 0.1, 0.3])
def test_noise_on_equal_ranks_never_changes_the_cut(spread):
    draw, changes = random.Random(0), 0
    for _ in range(200):
        times = [[draw.lognormvariate(0, spread) for _ in range(50)] for _ in range(2)]
        proposal = propose(times, [32, 32], [0, 0], 1, NO_LIMITS, is_refining=False)
        changes += bool(proposal and proposal.is_sure)
    assert changes == 0


def test_a_small_but_lasting_difference_changes_it_after_a_long_look():
    def after(steps):
        return propose([[1.0] * steps, [1.12] * steps], [32, 32], [0, 0], 1, NO_LIMITS, is_refining=False)

    assert after(10) is None
    assert after(50).sizes == [34, 30]

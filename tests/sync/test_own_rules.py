"""Mistakes in a user's own rule are refused before they can move a weight."""

import pytest

import paceline
import toy
from paceline.sync.rules import check_shares, rules_by_name


@pytest.mark.parametrize(
    ("key", "value"), [("state", ("centre",)), ("name", "mine"), ("asynchronous", True), ("pull", 0.5)]
)
def test_a_key_cannot_take_the_name_of_a_member(key, value):
    with pytest.raises(paceline.ConfigError, match=f"Mine.{key} is annotated"):
        type("Mine", (paceline.SyncRule,), {"__annotations__": {key: type(value)}, key: value})
    assert "mine" not in rules_by_name()


def test_a_centre_in_the_other_spelling_does_not_start_at_zero_unnoticed():
    with pytest.raises(paceline.ConfigError, match='Spell it "centre"'):
        type("Mine", (paceline.SyncRule,), {"state": ("center",)})


@pytest.mark.parametrize(
    ("method", "answer"),
    [("pull", 0), ("pull", 1.5), ("pull", None), ("pull", float("nan")), ("merge_share", 1.0)],
)
def test_a_share_must_be_one(method, answer):
    setattr(rule := paceline.Average(), method, lambda *_: answer)
    with pytest.raises(paceline.ConfigError, match=rf"Average.{method}\(.*\) returned {answer}"):
        check_shares(rule, 2)


def _start_a_rule_that_never_moves():
    class Still(paceline.SyncRule):
        def pull(self, ranks):
            return 0.0

    with toy.new_run(sync=Still()):
        pass


def test_the_shares_are_checked_at_start(cpu):
    toy.assert_all_fail(cpu.outcomes(_start_a_rule_that_never_moves, 2), "Still.pull(2) returned 0.0")

"""`Config.from_overrides` reads what the command line does, and leaves Hydra's own state alone."""

import pytest

import hydra
import paceline
from paceline import Config


def test_overrides_give_the_config_that_python_would():
    overrides = [
        "sync=DiLoCo",
        "sync.every=20",
        "memory.limit=4GiB",
        "run_dir=~/é x",
        "clip_norm=1e-1",
        "+lr=3",
    ]
    expected = Config(
        sync=paceline.Diloco(every=20), memory={"limit": "4GiB"}, run_dir="~/é x", clip_norm=0.1
    )
    assert Config.from_overrides(overrides) == expected
    assert Config.from_overrides(()) == Config()
    assert Config.from_overrides(iter(["sync=slow_link"])) == Config(sync="slow_link")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["sync=dilocco"], "Did you mean diloco"),
        (["sync.evry=3"], "Did you mean sync.every"),
        (["sync.every=0"], "at least 1"),
        (["sync.every=1,2"], "comma"),
        (["--lr", "3"], "--lr is not an override"),
        ("sync=diloco", "one string for each"),
        ({"sync": "diloco"}, "one string for each"),
        ([3], "one string for each"),
    ],
)
def test_a_bad_override_is_named(overrides, words):
    with pytest.raises(paceline.ConfigError, match=words):
        Config.from_overrides(overrides)


def test_a_key_that_may_be_misspelt_is_warned_of(caplog):
    Config.from_overrides(["+precison=bf16"])
    assert "Did you mean precision?" in caplog.text


def test_it_works_inside_the_scripts_own_hydra():
    with hydra.initialize(config_path=None, version_base="1.3"):
        assert Config.from_overrides(["seed=3"]).seed == 3
        assert hydra.compose(overrides=["+own=1"]) == {"own": 1}

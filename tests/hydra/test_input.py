"""Input as people write it: each form gives the clean value, or a message that names the cause."""

import codecs
import dataclasses
import json
import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

import hydra
import paceline
import sample_runs
import toy
from paceline.cli import commands as cli
from paceline.cli.plan.grid import Grid
from paceline.config import to_mapping
from paceline.hydra.errors import check_own_keys
from paceline.hydra.overrides import quote_override
from paceline.hydra.sources import FileConfigSource
from paceline.settings import flatten
from paceline.sync import rules
from test_sweep import SWEEP, runs_under, sweep_without_torchrun

ROOT = Path(__file__).parents[2]
GiB = 2**30

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
OWN_CONFIG = """\
defaults: [paceline, {optimizer: adam}, _self_]
epochs: 4
note: café
model: {width: 8}
data: {path: null}
"""
SCRIPT = """
import json, torch, paceline
from omegaconf import OmegaConf

@paceline.main("conf", "mine")
def train(run, cfg):
    with open("seen.jsonl", "a") as file:
        print(json.dumps(OmegaConf.to_container(cfg, resolve=True)), file=file)
    model = torch.nn.Linear(2, 1)
    run.attach(model, torch.optim.SGD(model.parameters()))
    for batch in run.batches(torch.ones(4 * run.batch_size, 2)):
        run.step(lambda batch: model(batch).sum(), batch)

train()
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A script with its configs in the working folder, and the home folder beside them."""
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/adam.yaml").write_text("lr: 1e-3")
    (tmp_path / "conf/mine.yaml").write_text(OWN_CONFIG, encoding="utf-8")
    (tmp_path / "train.py").write_text(SCRIPT)
    (home := tmp_path / "home of Zoë").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    return home


def seen(tmp_path):
    return [flatten(each) for each in toy.read(tmp_path, "seen.jsonl", ".")]


def assert_has(config, expected):
    """The types count, because 1000.0 == 1000."""
    assert {key: repr(config[key]) for key in expected} == {key: repr(each) for key, each in expected.items()}


@pytest.mark.parametrize(
    ("group", "key", "forms", "clean"),
    [
        (None, "precision", ["FP16", "float16", "Half", torch.float16], "fp16"),
        (None, "precision", ["BF16", "bfloat16", torch.bfloat16], "bf16"),
        (None, "backend", ["Gloo"], "gloo"),
        (None, "device", ["GPU:1", "CUDA:1", torch.device("cuda", 1)], "cuda:1"),
        (None, "clip_norm", ["1e-3", np.float64(0.001)], 0.001),
        ("sync", "name", ["AsyncEASGD", "async-easgd", "Async EASGD"], "async_easgd"),
        ("sync", "compress", ["BFloat16", torch.bfloat16], "bf16"),
        ("sync", "transport", ["Shared"], "shared"),
        ("sync", "optimizer_state", ["AVERAGE"], "average"),
        ("sync", "every", [1e3, "1e3", "1_000", np.int64(1000)], 1000),
        ("data", "batch_size", ["Auto"], "auto"),
        ("data", "shuffle", ["no", "Off", "False", 0], False),
        ("memory", "baseline", ["yes", "ON", "true", 1], True),
        ("memory", "limit", ["none", "None"], None),
        ("stop", "mode", ["MAX"], "max"),
    ],
)
def test_each_form_of_a_value_gives_the_clean_one(group, key, forms, clean):
    for form in forms:
        mapping = to_mapping(paceline.Config(**{group: {key: form}} if group else {key: form}))
        assert_has(mapping[group] if group else mapping, {key: clean})


@pytest.mark.parametrize(
    ("forms", "size_bytes"),
    [
        (["8gb", "8 GB", "8000MB", "8e9 B"], 8 * 10**9),
        (["8GiB", "8 GiB", "8\N{NO-BREAK SPACE}gib", "8G", "8g", "8Gi"], 8 * GiB),
        (["90%", "90 %", ".9", 0.9, "9e-1"], 9 * GiB),
    ],
)
def test_each_form_of_a_size_gives_its_bytes(forms, size_bytes):
    assert {paceline.MemoryConfig(limit=form).limit_bytes(10 * GiB) for form in forms} == {size_bytes}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"memory": {"limit": 8}}, "a number with no unit is a fraction"),
        ({"memory": {"limit": "1,5GB"}}, "Its comma is ambiguous"),
        ({"clip_norm": "0,9"}, "Its comma is ambiguous"),
        ({"seed": "1,000"}, "Its comma is ambiguous"),
        ({"precision": "flaot16"}, "Did you mean fp16?"),
        ({"run_dir": "\ud800"}, "has letters that this locale lacks"),
        ({"run_dir": "~no-such-user/x"}, "a name that is no user's"),
    ],
)
def test_an_unclear_value_names_its_cause(settings, message):
    with pytest.raises(paceline.ConfigError, match=re.escape(message)):
        paceline.Config(**settings)


@pytest.mark.parametrize(
    ("written", "rewritten"),
    [
        ("run_dir=~/x", "run_dir='~/x'"),
        ("run_dir=données", "run_dir='données'"),
        ("run_dir=2025.10", "run_dir='2025.10'"),
        ("run_dir=lr=0.1", "run_dir='lr=0.1'"),
        ("run_dir=${oc.env:A,b}/é", "run_dir='${oc.env:A,b}/é'"),
        ("+path=Bo's book (1).txt", r"+path='Bo\'s book (1).txt'"),
        (r"path=é\,a\ b", "path='é,a b'"),
        ("path=~/a,b,'c,é',1e3", "path='~/a',b,'c,é',1e3"),
        ("paths=[~/a, s3://é,2.5e3]", "paths=['~/a', 's3://é',2.5e3]"),
        ("model={name:é,width:1e2}", "model={name:'é',width:1e2}"),
        ("path=choice(~/a,b)", "path=choice('~/a',b)"),
    ],
)
def test_an_override_is_made_readable_once(written, rewritten):
    assert quote_override(written) == quote_override(rewritten) == rewritten


@pytest.mark.parametrize(
    "value",
    ["1e-3", "1000.0", "-1e9", "=2", "1 lr=2", "'1e3'", "a b", "", "${a}", "[1,2", "rnage(1,5)", "'é"],
)
def test_what_hydra_reads_rightly_or_should_refuse_is_left_alone(value):
    assert quote_override(f"key={value}") == f"key={value}"


def load(folder, content):
    (folder / "file.yaml").write_bytes(content)
    return FileConfigSource("test", str(folder)).load_config("file")


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_config_file_reads_the_same_however_it_was_saved(tmp_path, form):
    loaded = load(tmp_path, SAVED_AS[form]("# @package _global_\nnote: café\ntext: |\n  a\n  b\nn: 1e3\n"))
    assert loaded.header["package"] == "_global_"
    assert_has(loaded.config, {"note": "café", "text": "a\nb\n", "n": 1000.0})


def test_numbers_in_a_file_are_read_as_on_the_command_line(tmp_path):
    text = """
        {a: &n 1.5e3, b: *n, c: 1e-3, d: '1e3', e: [0,9, 1e1], f: '0,9', run_dir: 2025.10,
         hydra: {sweeper: {params: {seed: '1,2'}}}}
    """
    config = flatten(OmegaConf.to_container(load(tmp_path, text.encode()).config))
    expected = {"a": 1500.0, "b": 1500.0, "c": 0.001, "d": "1e3", "e": [0, 9, 10.0], "f": "0,9"}
    assert_has(config, expected | {"run_dir": "2025.10"})
    assert load(tmp_path, b"hydra:\n  seed: 1,2\nnote: 1,000 steps").config.hydra.seed == "1,2"
    assert load(tmp_path, b"# @package hydra.sweeper\nparams:\n  seed: 1,2").config.params.seed == "1,2"
    assert load(tmp_path, b"milestones: 30,60,90").config.milestones == "30,60,90"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a: 1\nlr: 0,9  # rate", r"lr: 0,9 is ambiguous, in .*file.yaml at line 2"),
        ("a:\N{NO-BREAK SPACE}1\nb: 2".encode(), "has a tab or a no-break space at line 1"),
        (b"data:\n\tpath: x", "has a tab or a no-break space at line 2"),
        (b"data: {batch_size: 1,000}", "data.batch_size: 1,000 is ambiguous"),
        ("a: 1\nnote: café\n".encode("cp1252"), "file.yaml is not UTF-8 or UTF-16, at line 2"),
    ],
)
def test_an_unclear_file_names_the_line(tmp_path, content, message):
    with pytest.raises(paceline.ConfigError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("own", "meant"),
    [
        ({"precison": "fp16"}, ["precision"]),
        ({"memroy": {"limit": "8G"}}, ["memory.limit"]),
        ({"data": {"batch_sise": 8}}, ["data.batch_size"]),
        ({"stopp": {"patience": 2}, "sync_every": 5}, ["stop.patience", "sync.every"]),
        ({"data": {"patch_size": 16, "batch_size": 8}}, []),
        ({"seeds": [1, 2], "lr": 0.1, "batch_size": 8, "model": {"seed": 1}, "log": {"every": 5}}, []),
    ],
)
def test_an_own_key_that_resembles_pacelines_gets_a_warning(own, meant):
    assert [re.search(r"Did you mean (.*)\?", each)[1] for each in check_own_keys(own)] == meant


def _launch_each(command_lines):
    """What each says as it ends."""
    messages = []
    for arguments in command_lines:
        sys.argv = ["train.py", *arguments]
        try:
            runpy.run_path("train.py")
            messages.append(None)
        except SystemExit as ending:
            messages.append(ending.code)
    return messages


def test_a_mistake_suggests_what_was_meant(cpu, home, tmp_path):
    files = {"joined": "sync.every: 5", "case": "data: {BatchSize: 3}", "nested": "memory: {limt: 8G}"}
    for name, text in files.items():
        (tmp_path / f"conf/{name}.yaml").write_text(f"defaults: [mine, _self_]\n{text}")
    (tmp_path / "conf/group.yaml").write_text("defaults: [paceline, {override snyc: diloco}]")
    mistakes = {
        ("model.widht=3",): "Did you mean model.width?",
        ("batch_size=3",): "Did you mean data.batch_size?",
        ("snyc=diloco",): "Did you mean sync?",
        ("optimizer=adan",): "optimizer=adan is not a choice. Did you mean adam?",
        ("sync=null",): "write sync=none",
        ("epochs=0,9",): "because of the comma. Write a number with a point",
        ("memory.limit=8", "GiB"): "write 'memory.limit=8 GiB'",
        ("note=[draft] one",): """write "note='[draft] one'".""",
        ("-cn", "mien"): "Did you mean mine?",
        ("-cn", "joined"): "Write `sync: {every: 5}`",
        ("-cn", "case"): "Did you mean data.batch_size?",
        ("-cn", "nested"): "Did you mean memory.limit?",
        ("-cn", "group"): "Did you mean sync?",
    }
    for said, message in zip(cpu(_launch_each, 1, list(mistakes))[0], mistakes.values(), strict=True):
        assert said.startswith("ConfigError: ") and message in said


def _launch_then_compose(command_lines):
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        path: str = "~/d"

    ConfigStore.instance().store("frozen", Frozen, group="store")
    messages = _launch_each(command_lines)
    with hydra.initialize_config_dir(os.path.abspath("conf"), version_base="1.3"):
        return messages, hydra.compose("other").gpus


def test_hydras_own_ways_keep_their_meaning(cpu, home, tmp_path):
    files = {
        "conf/sync/diloco.yaml": "every: 50",
        "more/sync/easgd.yaml": "name: easgd\nevery: 7",
        "conf/exp/mine.yaml": "# @package _global_\ndefaults: [/mine, _self_]\nepochs: 9",
        "conf/linked.yaml": "defaults: [mine, _self_]\nlimits: {limit: none}\nmemory: ${limits}",
        "conf/other.yaml": "gpus: 0,1",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "exp").symlink_to("conf/exp")
    cases = {
        ("sync=diloco",): {"sync.name": "diloco", "sync.every": 50, "sync.outer_lr": 0.7},
        ("--config-dir", "more", "sync=easgd"): {"sync.name": "easgd", "sync.every": 7},
        ("-cn", "exp/mine.yaml"): {"epochs": 9, "model.width": 8},
        ("-cn", "linked"): {"memory.limit": "none"},
        ("+store=frozen", "+floor=-1e9"): {"store.path": f"{home}/d", "floor": -1e9},
        ("run_dir=first", "+gpus='0,1'", "+tag='1e3'"): {"gpus": "0,1"},
        ("-cn", "first/config.yaml", "run_dir=again"): {"gpus": "0,1", "tag": "1e3"},
    }
    launches = [*cases, ("--info", "-cn", "mine", "epochs=2")]
    assert cpu(_launch_then_compose, 1, launches) == [([None] * len(launches), "0,1")]
    for config, expected in zip(seen(tmp_path), cases.values(), strict=True):
        assert_has(config, expected)


def test_the_script_sees_clean_values_from_a_config_anywhere(cpu, home, tmp_path):
    (home / "my conf").mkdir()
    text = "defaults: [paceline, {override sync: DiLoCo}, _self_]\nprecison: bf16\npaths: [~/é, ~x]\n"
    (home / "my conf/été.yaml").write_bytes(SAVED_AS["utf-16-le"](text))
    (home / "my conf/more.yml").write_text("defaults: [mine, _self_]\nepochs: 1e2")
    overrides = ["precision=BFloat16", "sync=Slow-Link", "sync.every=1e3", "epochs=2e3", "clip_norm=None"]
    command_lines = [
        ["run_dir=données", "data.path=~/a b.txt", "memory.budget=8 GiB", "data.shuffle=no", *overrides],
        ["run_dir=~/x", "--config-path", "~/my conf", "--config-name=été"],
        ["seed=1", "--config-dir=~/my conf", "-cn", "more.yml", "seed=2"],
        ["--config-name", "~/my conf/more.yml"],
    ]
    assert cpu(_launch_each, 1, command_lines, env={"HOME": home}) == [[None] * 4]
    typed, from_file, *others = seen(tmp_path)
    assert_has(typed, {"precision": "bf16", "sync.name": "slow_link", "sync.every": 1000, "epochs": 2e3})
    assert_has(typed, {"data.path": f"{home}/a b.txt", "data.shuffle": False, "clip_norm": None})
    assert_has(from_file, {"sync.name": "diloco", "paths": [f"{home}/é", "~x"]})
    assert [(each["epochs"], each["note"]) for each in others] == [(100, "café")] * 2
    assert "Did you mean precision?" in (home / "x/rank0.log").read_text(encoding="utf-8")
    # Ranks compare their configs, and may have different homes.
    assert yaml.safe_load((tmp_path / "données/config.yaml").read_bytes())["data"]["path"] == "~/a b.txt"


@pytest.mark.slow
def test_a_trial_reads_the_same_input_in_the_c_locale(cpu, home, tmp_path):
    (tmp_path / "conf/mine.yaml").write_bytes(SAVED_AS["utf-16-le"](OWN_CONFIG))
    overrides = ["run_dir=~/données 1", "data.path=~/é", "memory.baseline=yes"]
    ended = cpu.script("train.py", *overrides, env={"HOME": home, "LANG": "C", "LC_ALL": "C"})
    assert ended.returncode == 0, ended.stdout
    assert toy.read(home, "memory.json", "données 1")["baseline"] is not None
    assert [(each["note"], each["data.path"]) for each in seen(tmp_path)] == [("café", f"{home}/é")] * 2


def test_ranks_share_a_folder_whose_name_is_no_text_in_their_locale(cpu, tmp_path):
    name = os.fsdecode(b"donn\xe9es")
    cpu(toy.train, 2, (1, 1), run_dir=name)
    assert toy.read(tmp_path, "summary.json", name)["status"] == "finished"


def test_a_sweep_takes_the_same_forms(cpu, home, tmp_path):
    grid = "defaults: [mine, _self_]\nhydra:\n  sweeper:\n    params:\n      data.path: ~/a b,é"
    (home / "grid.yaml").write_text(grid, encoding="utf-8")
    overrides = ["--config-name", "~/grid.yaml", "hydra.sweep.dir=~/données", "sync=DiLoCo", "epochs=1e3"]
    cpu(sweep_without_torchrun, 1, *SWEEP, *overrides, env={"HOME": home})
    assert len(runs_under(home / "données")) == 2 and not (tmp_path / "~").exists()
    jobs = [(each["data.path"], each["sync.name"], each["epochs"]) for each in seen(tmp_path)]
    assert jobs == [(f"{home}/a b", "diloco", 1000), ("é", "diloco", 1000)]


def test_a_plan_takes_the_same_forms():
    grid = Grid.parse(["sync=Average,DiLoCo", "data.batch_size=1e3,AUTO", "data.path=~/données"])
    (variant,) = grid.variants()
    assert variant.overrides == ["data.path='~/données'"]
    assert (grid.axes["sync"].values, grid.batch_sizes()) == (["average", "diloco"], [1000])


@pytest.mark.process
def test_the_commands_take_paths_from_home(home, capsys):
    (home / "my runs").mkdir()
    for name in ("a", "é b"):
        sample_runs.healthy(home / "my runs" / name)
    assert cli.main(["report", "~/my runs/é b", "--format=json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["ranks"]) == 2
    (home / "my runs/a/config.yaml").write_text(r'run_dir: "\uDCC3\uDCA9"')  # As an ASCII locale saves é.
    assert cli.main(["compare", "~/my runs", "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"] == [f"{home}/my runs/a", f"{home}/my runs/é b"]
    (home / "a b.py").write_text("raise SystemExit('it was found')")
    assert cli.main(["plan", "~/a b.py", "--output=~/my plan"]) == 1
    assert "it was found" in capsys.readouterr().err and (home / "my plan").is_dir()


@pytest.fixture
def read_text():
    return runpy.run_path(str(ROOT / "examples/text_data.py"))["read_text"]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_text_reads_the_same_however_it_was_saved(home, read_text, form):
    (home / "my book.txt").write_bytes(SAVED_AS[form]("Où\nest 日本?\n"))
    assert read_text("~/my book.txt") == "Où\nest 日本?\n".encode()


def test_a_text_in_another_encoding_is_refused(home, read_text):
    (home / "book.txt").write_bytes("a\nOù est?".encode("cp1252"))
    with pytest.raises(paceline.ConfigError, match="not UTF-8 or UTF-16, at line 2"):
        read_text("~/book.txt")


def test_the_config_page_gives_every_key_and_default():
    built_in = [kind for kind in rules.rules_by_name().values() if kind.__module__ == rules.__name__]
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `([\w.]+)` \| ([^|]+) \|(?: ([^|]+) \|(?=.*\|))?", page, re.MULTILINE)
    common = {key: yaml.safe_load(default.strip("`")) for key, default, owners in rows if not owners}
    names = set()
    for rule in built_in:
        own = {
            key: yaml.safe_load(default.strip("`"))
            for key, default, owners in rows
            if f"`{rule.name}`" in owners
        }
        assert common | own | {"sync.name": rule.name} == flatten(to_mapping(paceline.Config(sync=rule())))
        names.add(rule.name)
    assert {name for *_, owners in rows for name in re.findall(r"\w+", owners)} <= names
    assert f"The default is `{paceline.Config().sync.name}`." in page

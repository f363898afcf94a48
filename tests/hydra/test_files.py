"""Config files: their order, the words that YAML misreads, and the limits."""

import json
import runpy
import sys
import time
from pathlib import Path

import pytest

import paceline
from paceline.settings import flatten
from test_input import assert_has, load

HEAD = "defaults: [paceline, _self_]\n"
GLOBAL = "# @package _global_\n"
SCRIPT = """
import json, pathlib, paceline
from omegaconf import OmegaConf

@paceline.main("conf", "main")
def train(run, cfg):
    pathlib.Path("seen.json").write_text(json.dumps(OmegaConf.to_container(cfg, resolve=True)))

train()
"""
SHARED = {
    "conf/base.yaml": HEAD + "epochs: 4\nbeta1: 0.9\nlayer: 1\nmodel: {width: 8}\nsync: {every: 20}",
    "conf/exp/fast.yaml": GLOBAL + "epochs: 1\nsync: {every: 30}",
    "conf/model/big.yaml": "width: 64",
    "conf/data/padded.yaml": "batch_size: 016\nshuffle: off",
    "conf/sync/easgd.yaml": "every: 012",
    "conf/loop.yaml": "defaults: [main]",
    "conf/deep.yaml": "x: " + "[" * 3000 + "]" * 3000,
    "conf/long.yaml": "x: &x [" + "1," * 999 + "]\ny: [" + "*x," * 9 + "]",
    "configs_package/__init__.py": "",
    "configs_package/packed.yaml": "defaults: [_self_, paceline]\nseed: 010\ngpus: 0,1",
    "configs_package/deep.yaml": "x: " + "[" * 3000 + "]" * 3000,
    "train.py": SCRIPT,
}
PACKAGE = ("--config-path", "pkg://configs_package", "-cn")


def _launch_each(cases):
    """Return each case's config and findings, or its message and how long that took."""
    for name, text in SHARED.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    sys.path.insert(0, str(Path.cwd()))
    results = []
    for number, (text, *arguments) in enumerate(cases):
        Path("conf/main.yaml").write_text(text)
        folder = "off" if "run_dir" in text else f"run{number}"
        sys.argv = ["train.py", *arguments, *([] if "run_dir" in text else [f"++run_dir={folder}"])]
        start = time.process_time()
        try:
            runpy.run_path("train.py")
        except SystemExit as ending:
            results.append((ending.code, time.process_time() - start))
            continue
        findings = json.loads(Path(folder, "memory.json").read_text())["warnings"]
        of_config = [(each["kind"], each["message"]) for each in findings if "config" in each["kind"]]
        results.append((flatten(json.loads(Path("seen.json").read_text())), of_config))
    return results


def test_a_file_that_is_plain_gets_its_values_and_no_warning(cpu, tmp_path):
    cases = {
        ("defaults: [_self_, paceline]\nsync: {every: 50}\nseed: 3", "seed=4"): {"sync.every": 50, "seed": 4},
        ("defaults: [_self_, paceline, {override sync: diloco}]\nsync: {outer_lr: 0.1}",): {
            "sync.outer_lr": 0.1
        },
        ("defaults: [{exp: fast}, paceline, _self_]",): {"sync.every": 30},
        ("defaults: [_self_, base]\nseed: 5\nepochs: 4\nlayer: null",): {"seed": 5, "sync.every": 20},
        ("defaults: [_self_, base]\nepochs: 9", "epochs=2"): {"epochs": 2},
        ("defaults: [base, {exp: fast}, _self_]\nbeta2: 0.9\nlayers: [1]",): {"epochs": 1},
        ("defaults: [paceline, _self_, {exp: null}]\nepochs: 9", "exp=fast"): {"epochs": 1},
        ("defaults: [paceline, _self_, {optional exp: fast}]\nepochs: 9",): {"epochs": 1},
        (HEAD + "epochs: 9", "+exp=[fast]"): {"epochs": 1},
        (HEAD + "seed: 010\nstop: {max_steps: 1_000, metric: no}\nclip_norm: 1e-3\nrun_dir: off",): {
            "seed": 10,
            "stop.max_steps": 1000,
            "stop.metric": "no",
            "clip_norm": 0.001,
            "run_dir": "off",
        },
        ("defaults: [paceline, {data: padded}, _self_]", "sync=easgd"): {
            "data.batch_size": 16,
            "data.shuffle": False,
            "sync.every": 12,
        },
        (HEAD + "sync: {<<: {every: &n 010, warmup_steps: 010}, warmup_steps: 3}\nseed: *n",): {
            "sync.every": 10,
            "sync.warmup_steps": 3,
            "seed": 10,
        },
        (HEAD + "own: [no, 007, 0x10, '010', '12:30', -.5, .5e3, !!str -.5]",): {
            "own": [False, 7, 16, "010", "12:30", -0.5, 500.0, "-.5"]
        },
        (HEAD + "x: " + "{a: " * 31 + "1" + "}" * 31, "+y=" + "[" * 31 + "]" * 31): {"x" + ".a" * 31: 1},
        (HEAD + "sync: {compress: no}",): {"sync.compress": "none"},
        ("", *PACKAGE, "packed"): {"seed": 10, "gpus": "0,1"},
    }
    for (config, findings), expected in zip(
        cpu(_launch_each, 1, list(cases))[0], cases.values(), strict=True
    ):
        assert findings == [], config
        assert_has(config, expected)
    assert not (tmp_path / "outputs").exists()


def test_a_file_that_is_doubtful_keeps_its_values_and_gets_one_finding(cpu):
    cases = {
        "defaults: [_self_, base]\nsync: {every: 50}": ("sync.every", 20, "order", "sync.every: 50 in"),
        "defaults: [paceline, _self_, {model: big}]\nmodel: {width: 8}": (
            "model.width",
            64,
            "order",
            "big.yaml comes after _self_",
        ),
        HEAD + "width: 010": ("width", 8, "value", "main.yaml at line 2, because YAML takes it for a number"),
        HEAD + "timeout_s: 12:30": ("timeout_s", 750.0, "value", "12:30 is read as 750"),
        HEAD + "ratios: [1, 16:9]": ("ratios", [1, 969], "value", "base 60"),
        HEAD + "labels: {no: 0}": ("labels.false", 0, "value", "The key no is read as False"),
        HEAD + "names: {1: a, 1: b}": ("names.1", "b", "value", "names.1 is a duplicate key"),
        HEAD + "sync: {name: slow_link}": ("sync.compress", "none", "order", "write sync=slow_link"),
        HEAD + "precison: bf16": ("precision", "fp32", "key", "Did you mean precision?"),
        "defaults: [base, _self_]\nepoch: 9": ("epochs", 4, "key", "Did you mean epochs?"),
        "defaults: [base, _self_]\nmodel: {widht: 9}": ("model.width", 8, "key", "Did you mean model.width?"),
    }
    (results,) = cpu(_launch_each, 1, [(text,) for text in cases])
    for (config, findings), (key, value, kind, message) in zip(results, cases.values(), strict=True):
        assert [each for each, _ in findings] == [f"config_{kind}"] and message in findings[0][1]
        assert_has(config, {key: value})


def test_a_file_that_cannot_be_right_is_refused_quickly(cpu):
    start = "Start your file with `defaults: [paceline, _self_]`"
    cases = {
        ("lr: 1", "sync.every=5"): start,
        ("lr: 1", "sync=diloco"): start,
        ("defaults: [{model: big}, _self_]",): start,
        ("defaults: [{override sync: diloco}, _self_]",): start,
        ("defaults: [paceline, {1: a}]",): "check its defaults list",
        ("defaults: paceline",): "defaults must be a list",
        (HEAD + "sync: {evry: 5}",): "Did you mean sync.every?",
        ("defaults: [paceline, loop]",): "no file pulls in itself",
        ("defaults: [paceline, deep]",): "deep.yaml, at line 1, is nested more than 32",
        ("defaults: [paceline" + ", long" * 6 + "]",): "pulls in, passes the limit of 50,000",
        ("", *PACKAGE, "deep"): "deep.yaml, at line 1, is nested more than 32",
        ("defaults: [paceline, model/big@" + "a." * 2000 + "a]",): "is nested more than 32",
        (HEAD, "+x=" + "[" * 3000 + "]" * 3000): "is nested more than 32",
        (HEAD, "+x=" + "{a:" * 3000): "is nested more than 32",
        (HEAD, "+x='" + "${" * 3000 + "'"): "is nested more than 32",
        (HEAD, "+" + "a." * 3000 + "a=1"): "is nested more than 32",
    }
    for (said, seconds), message in zip(cpu(_launch_each, 1, list(cases))[0], cases.values(), strict=True):
        assert said.startswith("ConfigError: ") and message in said and len(said) < 500
        assert seconds < 10


def chain(count, link):
    return "k0: &k0 {v: 1}\n" + "".join(
        f"k{n}: &k{n} {link.replace('*', f'*k{n - 1}')}\n" for n in range(1, count)
    )


REFUSED = {
    "blocks": ("".join(" " * n + "a:\n" for n in range(33)), "line 33, is nested more than 32"),
    "depth by aliases": (chain(40, "[*]"), "line 32, is nested more than 32"),
    "interpolations": ("a: " + "${" * 40 + "b" + "}" * 40, "is nested more than 32"),
    "aliases": (chain(30, "[*, *, *]"), "10,000 values that aliases may repeat"),
    "merges": (chain(15, "{<<: [*, *, *]}"), "10,000 values that aliases may repeat"),
    "aliases of long text": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 100}]", "that aliases may repeat"),
    "alias in itself": ("a: &a [1, *a]", r"the alias \*a inside its own anchor"),
    "bytes": ("#" * (2**20 + 1), "over the limit of 1.0 MiB"),
    "digits": ("a: " + "1" * 5000, "file.yaml cannot be read"),
    "tag": ("a: !!bool x", "file.yaml cannot be read"),
    "no keys": ("lr=0.1", "has no keys"),
    "duplicate": (
        "sync:\n  every: 1\n  every: 2",
        "sync.every is a duplicate key, in .* line 3 and at line 2",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_file_names_the_limit_or_the_cause(tmp_path, name):
    text, message = REFUSED[name]
    with pytest.raises(paceline.ConfigError, match=message):
        load(tmp_path, text.encode())


def test_a_rules_name_stands_for_the_rule():
    assert paceline.Config(sync="gradient") == paceline.Config(sync=paceline.Gradient())
    assert paceline.Config(sync="Slow-Link").sync.every == 3
    with pytest.raises(paceline.ConfigError, match="Did you mean gradient"):
        paceline.Config(sync="gradeint")

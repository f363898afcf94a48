"""The manual's code runs, its report is a real one, its links lead somewhere, and its API is whole."""

import inspect
import itertools
import re
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch

import forked_python
import forked_trials
import paceline
import toy
from harness.platforms import FORK_SAFE
from manual import blocks, sides_of_diff
from paceline.cli import commands as cli
from paceline.records.findings import INEXACT

pytestmark = pytest.mark.usefixtures("no_script_warnings")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_LOOPS = ("training", "step", "data", "checkpoints", "any-loop", "trackers")
TORCHRUN = ["torchrun", "--nproc-per-node"]


def weights_after(program):
    exec(program, names := {})
    return toy.weights_of(names["model"]) if "model" in names else None


def memory_rows(report):
    rows = re.findall(r"^([a-z][a-z ]*?) +((?:[-+\d.,]+ +){2}[-+\d.,]+) *$", report, re.MULTILINE)
    return {name: cells.split() for name, cells in rows}


def test_the_readmes_diff_starts_from_a_working_loop_and_prints_its_report(cpu, tmp_path):
    plain, ours = sides_of_diff("README.md")
    cpu(weights_after, 1, plain)
    (tmp_path / "train.py").write_text(ours)
    command, _, shown = blocks("README.md", "console")[0].partition("\n")
    assert command.split()[:4] == ["$", *TORCHRUN, "2"]
    ended = cpu.script(*command.split()[4:], ranks=2)
    assert ended.returncode == 0, ended.stdout
    shown, printed = memory_rows(shown), memory_rows(ended.stdout)
    assert list(shown) == list(printed)
    for row in ("parameters", "gradients", "optimizer", "sync", "allocated overhead"):
        assert shown[row] == printed[row]


def _command_that_forks(arguments):
    forked_python.enable()
    return cli.main(arguments)


@pytest.mark.slow
def test_the_readmes_commands_run_on_the_starter(sim, tmp_path):
    assert cli.main(["init", str(tmp_path)]) == 0
    config = tmp_path / "train.yaml"
    config.write_text(config.read_text().replace("8000", "400").replace("baseline: true", "baseline: false"))
    commands = [shlex.split(line, comments=True) for line in blocks("README.md", "sh")[1].splitlines()]
    for words in commands:
        if words[0] == "paceline":
            (ended,) = sim.outcomes(_command_that_forks, 1, words[1:], env=FORK_SAFE, timeout_s=240)
            assert ended.value == 0, ended.output + (ended.traceback or "")
        else:
            ranks, start = (2, [*TORCHRUN, "gpu"]) if words[0] == "torchrun" else (1, ["python"])
            assert words[: len(start)] == start
            script, *overrides = words[len(start) :]
            sim(forked_trials.run_as_main, ranks, tmp_path / script, *overrides, timeout_s=240)
    reports = [toy.read(path.parent, "memory.json", ".") for path in tmp_path.rglob("summary.json")]
    assert [report["device"] for report in reports] == ["cuda"] * sum(
        words[0] != "paceline" for words in commands
    )


def test_both_sides_of_the_move_from_distributed_data_parallel_end_on_the_same_weights(cpu):
    theirs, ours = (cpu(weights_after, 2, program) for program in sides_of_diff("docs/migrating.md"))
    toy.assert_near(ours, theirs, tolerance=1e-6)


def _run_the_manuals_loops():
    """Run each block that trains, in a run of its own, with the names that the manual takes for granted."""
    ran = []
    for page, rule in itertools.product(PAGES_WITH_LOOPS, ("average", "gradient")):
        for number, block in enumerate(blocks(f"docs/{page}.md", "python")):
            if "@paceline.main" in block or not re.search(r"^(for|while) ", block, re.MULTILINE):
                continue
            with toy.new_run(run_dir=f"{page}-{number}-{rule}", sync=rule) as run:
                model, data = toy.make_model(), toy.make_data(128)
                names = {"torch": torch, "run": run, "model": model, "train_set": data, "valid_set": data}
                names["loss_fn"], names["optimizer"] = partial(toy.loss_of, model), toy.make_optimizer(model)
                names["get_batch"] = lambda data=data: data[torch.randint(128, (8,))]
                # The run is started here, and it has no tracker to reach.
                block = re.sub(r"^run = .*|run.log_to.*", "", block, flags=re.MULTILINE)
                if "run.attach" not in block:
                    run.attach(model, names["optimizer"])
                exec(block.replace("< 1000", "< 30"), names)
                ran.append(run.steps)
    return ran


def test_the_manuals_loops_run_without_a_warning(cpu):
    for steps in cpu(_run_the_manuals_loops, 2):
        assert len(steps) >= 8 and all(steps)


def test_the_page_of_checks_lists_each_kind_of_finding():
    source = "".join(path.read_text() for path in ROOT.glob("framework/paceline/**/*.py"))
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/checks.md").read_text(), re.MULTILINE)
    assert {*re.findall(r'\.warn\(\s*"(\w+)",', source), INEXACT} <= {*listed}
    assert [kind for kind in listed if f'"{kind}"' not in source] == []


def documented(heading):
    """Each name in the first column of that table, with its arguments."""
    table = (ROOT / "docs/api.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    cells = " ".join(re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE))
    return dict(re.findall(r"`(\w+)(\(.*?\))?`", cells))


def arguments_of(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def test_the_api_page_has_every_public_name_with_its_arguments():
    names = documented("Names")
    assert sorted(names) == sorted(paceline.__all__)
    for name, arguments in names.items():
        value = getattr(paceline, name)
        assert arguments == (arguments_of(value) if name in ("launch", "main", "Run", "track_memory") else "")
    members = {name: value for name, value in vars(paceline.Run).items() if not name.startswith("_")}
    assert documented("Run") == {
        name: arguments_of(value) if callable(value) else "" for name, value in members.items()
    }


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text())
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert broken == []
    assert {ROOT / link for page, link in links if page == PAGES[0]} >= set(PAGES[1:])

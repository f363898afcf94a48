"""The benchmarks are too long to run here, but a change to Paceline must not leave them unable to start."""

import importlib
import re
import sys

from benchlib.launching import ROOT, WORKERS

BENCHMARKS = ROOT / "benchmarks"
FILES = sorted(BENCHMARKS.rglob("*.py"))


def _import_each(names):
    sys.path.append(str(ROOT / "examples"))
    for name in names:
        importlib.import_module(name)


def test_every_module_can_be_imported(cpu):
    cpu(_import_each, 1, [".".join(path.relative_to(BENCHMARKS).with_suffix("").parts) for path in FILES])


def test_every_worker_that_is_launched_exists():
    launched = {name for path in FILES for name in re.findall(r'launch\(\s*"(\w+\.py)"', path.read_text())}
    assert launched and launched <= {path.name for path in WORKERS.iterdir()}

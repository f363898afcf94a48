"""A pytest plugin that sorts tests into the tiers quick, ordinary and slow, and keeps the quick ones honest.

A test is quick unless it is marked `slow`, `gpu`, `heavy` or `process`, or uses a launcher or `start`. A
quick test that starts a process fails in any run, so the whole suite checks what `make test-quick` promises.
"""

import multiprocessing.util
import sys
from collections.abc import Iterator
from unittest import mock

import pytest

# `cpu`, `sim` and `cuda` all use the first.
_PROCESS_FIXTURES = {"shared_platform", "start"}
_PROCESS_EVENTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}

_in_quick_test = False


def pytest_configure() -> None:
    sys.addaudithook(_refuse_process_events)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Iterator[None]:
    for item in items:
        # With more ranks than two cores, a test's wider variants take several times as long.
        if hasattr(item, "callspec") and item.callspec.params.get("world", 1) > 2:
            item.add_marker(pytest.mark.slow)
        # One worker takes them all, so that only its zygotes import those libraries.
        if item.get_closest_marker("libraries"):
            item.add_marker(pytest.mark.xdist_group("libraries"))
        is_marked = any(map(item.get_closest_marker, ("slow", "gpu", "heavy", "process")))
        if not is_marked and _PROCESS_FIXTURES.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.quick)
    yield
    if config.getoption("loadgroup", False):
        _schedule(items)


def _schedule(items: list[pytest.Item]) -> None:
    """Arrange the tests for xdist's --dist=loadgroup, which hands them out in this order."""
    # Long tests go first, so that no worker is left running one alone at the end.
    items.sort(key=lambda item: not item.get_closest_marker("slow"))
    # Tests on real GPUs measure their memory, so they form one group, whatever other group they were in.
    for item in items:
        if item.get_closest_marker("gpu"):
            nodeid = item.nodeid.rpartition("@")[0] if item.get_closest_marker("xdist_group") else item.nodeid
            item._nodeid = f"{nodeid}@gpu"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    global _in_quick_test
    if not item.get_closest_marker("quick"):
        return (yield)
    _in_quick_test = True
    try:
        # multiprocessing's spawn and forkserver raise no audit event.
        with mock.patch.object(multiprocessing.util, "spawnv_passfds", lambda path, *_: _refuse(path)):
            return (yield)
    finally:
        _in_quick_test = False


def _refuse_process_events(event: str, arguments: tuple) -> None:
    if _in_quick_test and event in _PROCESS_EVENTS:
        _refuse(f"{event}{arguments[:2]}")


def _refuse(what: object) -> None:
    pytest.fail(f"A quick test must not start a process, as with {what}. Mark it with @pytest.mark.process.")

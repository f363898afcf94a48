"""report.html in headless Chromium, driven over its debugging pipe."""

import contextlib
import itertools
import json
import os
import select
import shutil
import signal
import subprocess

import pytest

import sample_runs
from paceline.report.html import write_html
from sample_runs import ODD_SHOWN

pytestmark = [pytest.mark.process, pytest.mark.xdist_group("browser")]

TIMEOUT_S = 120
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# Labels that leave their chart or lie on another label.
UNREADABLE_LABELS = """[...document.querySelectorAll(".chart svg")].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const boxes = [...svg.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    return boxes.filter(([_, a]) => a.left < frame.left - 1 || a.right > frame.right + 1
        || boxes.some(([_, b]) => a !== b && meet(a, b))).map(([text]) => text);
})"""


class Browser:
    def __init__(self, process):
        self.events = []
        self._process, self._ids, self._unread, self._session = process, itertools.count(1), b"", {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def open(self, run, width=1200):
        """Show the run's page with every fold open."""
        self._call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self.events.clear()
        self._call("Page.navigate", url=write_html(run).as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.each("details", "e.open = true")

    def value(self, expression):
        return self._call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def each(self, selector, expression="e.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], TIMEOUT_S)[0], "Chromium does not answer"
            chunk = self._process.stdout.read(65536)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        required = os.environ.get("PACELINE_REQUIRE_BROWSER") == "1"
        (pytest.fail if required else pytest.skip)("there is no chromium on PATH")
    flags = [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    # Chromium reads commands from descriptor 3 and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", chromium, *flags, "about:blank"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True) as process:
        try:
            yield Browser(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("world", [2, 256])
def test_the_page_is_whole_and_readable_with_no_other_file(browser, tmp_path, world):
    run = sample_runs.healthy(tmp_path, world)
    for width in (1200, 400):
        browser.open(run, width)
        assert len(browser.seen("Network.requestWillBeSent")) == 1
        assert browser.seen("Log.entryAdded") == []
        assert browser.value("document.documentElement.scrollWidth") <= width
        assert browser.value(UNREADABLE_LABELS) == []
    assert browser.each("section", "e.id") == ["findings", "memory", "timeline", "speed", "metrics"]
    assert browser.each("#metrics figcaption b") == ["loss", "accuracy", "sync_drift"]
    assert len(browser.each("#memory .stack")) == (3 if world == 2 else 4)
    columns = browser.each(".solid.parameters path", "e.getAttribute('d').split('M').length - 1")
    assert columns == ([] if world == 2 else [256])


def test_bars_are_to_scale_and_preallocation_is_the_difference(browser, tmp_path):
    browser.open(sample_runs.healthy(tmp_path, claim_mib=7600))
    baseline, first, _ = browser.each("#memory .stack", "e.getBBox().width")
    assert first / baseline == pytest.approx(7600 / 1602, rel=0.01)
    claim, _ = browser.each("#memory rect.preallocated", "e.getBBox().width")
    assert claim / first == pytest.approx(5876 / 7600, rel=0.01)
    assert browser.each("#memory .stack text") == ["5.7 GiB preallocated, unused"] * 2


def test_what_ended_the_run_is_on_the_first_screen(browser, tmp_path):
    browser.open(sample_runs.out_of_memory(tmp_path))
    assert browser.each("[role=alert] b") == ["Out of memory (rank 1)", "Error"]
    assert max(browser.each("[role=alert]", "e.getBoundingClientRect().bottom")) < 400


def test_names_stay_text(browser, tmp_path):
    browser.open(sample_runs.odd_names(tmp_path / "<img src=x>\udc80"), width=400)
    assert browser.each("img") == []
    assert browser.value("document.title") == "<img src=x>? - Paceline"
    for selector in (".status", ".notice p", "#findings b", "td.text", "#metrics figcaption b"):
        assert ODD_SHOWN in browser.each(selector)
    assert browser.each("#metrics svg", "e.ariaLabel") == [ODD_SHOWN]
    assert browser.value("document.documentElement.scrollWidth") <= 400

"""Two nodes on one machine. Each has its own network, host name and /dev/shm, and one link to the other."""

import contextlib
import secrets
import shlex
import shutil
import subprocess

import pytest

NAMES = ("node0", "node1")
_ADDRESSES = ("10.77.0.1", "10.77.0.2")


class Nodes:
    """The two namespaces, and the ways to run a command on one or cut it off."""

    def __init__(self, folder):
        stem = f"paceline-{secrets.token_hex(4)}"
        self.namespaces = {name: f"{stem}-{name}" for name in NAMES}
        self._hosts = folder / "hosts"
        lines = zip(("127.0.0.1", *_ADDRESSES), ("localhost", *NAMES), strict=True)
        self._hosts.write_text("".join(f"{address} {name}\n" for address, name in lines))

    def on(self, name, private=()):
        """Return a prefix that runs a command on that node, where the `private` folders are empty."""
        steps = [["hostname", name], ["mount", "--bind", str(self._hosts), "/etc/hosts"]]
        steps += [["mount", "-t", "tmpfs", "tmpfs", str(folder)] for folder in ("/dev/shm", *private)]
        script = " && ".join([*map(shlex.join, steps), 'exec "$@"'])
        enter = ["ip", "netns", "exec", self.namespaces[name], "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", script, "sh"]

    def unplug(self, name):
        """Cut a node off, so that the other hears nothing from it, not even that a connection has closed."""
        subprocess.run(["ip", "-n", self.namespaces[name], "address", "flush", "dev", "wire"], check=True)


@contextlib.contextmanager
def two_nodes(folder):
    """Make the two nodes, or skip the test where that is not allowed."""
    if missing := [name for name in ("ip", "unshare", "mount", "hostname") if not shutil.which(name)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}")
    nodes = Nodes(folder)
    first, second = nodes.namespaces.values()
    with contextlib.ExitStack() as stack:
        for namespace in (first, second):
            _run_or_skip("ip", "netns", "add", namespace)
            stack.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
        _run_or_skip(
            "ip", "-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second
        )
        for namespace, address in zip((first, second), _ADDRESSES, strict=True):
            _run_or_skip("ip", "-n", namespace, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                _run_or_skip("ip", "-n", namespace, "link", "set", link, "up")
        _run_or_skip(*nodes.on(NAMES[0]), "true")
        yield nodes


def _run_or_skip(*command):
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        pytest.skip(f"network namespaces need CAP_SYS_ADMIN and CAP_NET_ADMIN: {ended.stderr.strip()}")

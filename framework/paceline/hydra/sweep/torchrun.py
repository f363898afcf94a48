"""Starting each job's torchrun, and passing signals on to it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

from paceline.autotune.trial import starting_folder
from paceline.errors import ConfigError
from paceline.loopback import PARENT_VARIABLE
from paceline.settings import check_integer

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGINT", "SIGUSR1")]


class Torchrun:
    def __init__(self, ranks: int | str | None, restarts: int, environment: Mapping[str, str]) -> None:
        restarts = check_integer("hydra.launcher.max_restarts", restarts, least=0)
        self._options = [f"--max-restarts={restarts}"]
        if ranks is not None:
            if ranks not in ("gpu", "cpu", "auto") and not (type(ranks) is int and ranks > 0):
                raise ConfigError(
                    f"hydra.launcher.nproc_per_node={ranks} is not allowed. Give a number of ranks, or gpu."
                )
            self._options.append(f"--nproc-per-node={ranks}")
        self._environment = {**environment, PARENT_VARIABLE: str(os.getpid())}
        self._child: subprocess.Popen[bytes] | None = None
        self.signal: signal.Signals | None = None

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        before = {number: signal.signal(number, self._forward) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self, python_command: Sequence[str]) -> int:
        """The exit code. The command goes whole, so the interpreter's own options and -m hold."""
        python, *rest = python_command
        torchrun = [sys.executable, "-m", "paceline.loopback", *self._options, "--no-python"]
        child = subprocess.Popen(
            [*torchrun, "--", python, "-u", *rest],
            cwd=starting_folder(),
            env=self._environment,
            # Ctrl-C would otherwise reach torchrun twice, and the second cuts short its wait for the save.
            start_new_session=True,
        )
        self._child = child
        if self.signal:
            child.send_signal(self.signal)
        return child.wait()

    def _forward(self, number: int, frame: object) -> None:
        self.signal = signal.Signals(number)
        if self._child:
            self._child.send_signal(number)

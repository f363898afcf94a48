"""Run a command on simulated GPUs: python tests/gpusim [--no-values] COMMAND..."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

# Run as a folder, Python puts the package itself on the path instead of its parent.
sys.path[0] = str(Path(__file__).resolve().parents[1])

import gpusim  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python tests/gpusim", description="Run a command on simulated GPUs."
    )
    parser.add_argument(
        "--no-values", action="store_true", help="let kernels compute nothing, which is faster"
    )
    parser.add_argument("command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="gpusim-") as state:
        try:
            env = os.environ | gpusim.environment(Path(state), values=not options.no_values)
            # So that `python` and `torchrun` are the ones whose torch the simulator was built for.
            env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
            process = subprocess.Popen([options.command, *options.arguments], env=env)
        except (gpusim.Unavailable, OSError) as error:
            parser.exit(1, f"gpusim: {error}\n")
        # The terminal sends Ctrl-C to the command too, and the state must outlast it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, lambda number, frame: process.send_signal(number))
        exit_code = process.wait()
    return exit_code if exit_code >= 0 else 128 - exit_code


if __name__ == "__main__":
    sys.exit(main())

"""Starts a worker on CPU ranks, on GPUs or in network namespaces, and finds out what this machine can run."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MiB, GiB = 2**20, 2**30
ROOT = Path(__file__).resolve().parents[2]
WORKERS = ROOT / "benchmarks" / "workers"
# Where Debian's package dataset-fashion-mnist puts Zalando Research's images (MIT licence).
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
SIMULATOR_WITH_VALUES = [sys.executable, str(ROOT / "tests" / "gpusim")]
SIMULATOR = [*SIMULATOR_WITH_VALUES, "--no-values"]

# Both wrappers give a rank its BENCHMARK_PRIVATE_ADDRESS, which nothing outside their namespaces can reach.
_ONE_NODE = 'ip link set lo up && BENCHMARK_PRIVATE_ADDRESS=127.0.0.1 exec "$@"'
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", _ONE_NODE, "sh"]

# Runs `python SCRIPT ...` as two nodes, with a link of that rate between them. The namespaces are named in a
# private /run, so they go when the command ends, however it does.
_TWO_NODES = """
set -e
mount -t tmpfs none /run
ip netns add node0
ip netns add node1
ip link add name wire0 netns node0 type veth peer name wire1 netns node1
for i in 0 1; do
  ip -n node$i addr add 10.77.0.$((i + 1))/24 dev wire$i
  ip -n node$i link set lo up
  ip -n node$i link set wire$i up
  ip netns exec node$i tc qdisc add dev wire$i root tbf rate $rate burst $burst latency 50ms
done
python=$1
shift
node() {
  i=$1
  shift
  address=10.77.0.$((i + 1))
  GLOO_SOCKET_IFNAME=wire$i BENCHMARK_PRIVATE_ADDRESS=$address ip netns exec node$i timeout 1800 \
    "$python" -m torch.distributed.run --nnodes 2 --node-rank $i --master-addr 10.77.0.1 \
    --local-addr $address "$@"
}
node 1 "$@" &
node 0 "$@"
wait $!
"""
_IN_NAMESPACES = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c"]
SHAPED_LINK = [*_IN_NAMESPACES, f"rate=1gbit burst=256kb{_TWO_NODES}", "sh"]
SLOW_LINK = [*_IN_NAMESPACES, f"rate=100mbit burst=25kb{_TWO_NODES}", "sh"]


def import_path(*first: Path) -> dict[str, str]:
    """Return the PYTHONPATH with which a new process can import the benchmarks' packages and the examples."""
    folders = [*first, os.environ.get("PYTHONPATH"), ROOT / "benchmarks", ROOT / "examples"]
    return {"PYTHONPATH": os.pathsep.join(str(folder) for folder in folders if folder)}


def launch(
    worker: str | Path,
    *arguments: object,
    ranks: int = 2,
    under: list[str] | None = None,
    always_torchrun: bool = False,
) -> list:
    """Run a script from workers/ on `ranks` processes, and return what each passed to `write_result`.

    `under` is a command to run it under, such as SIMULATOR or SHAPED_LINK. If it fails, this process exits.
    """
    torchrun = ["-m", "paceline.loopback", f"--nproc-per-node={ranks}"] * (ranks > 1 or always_torchrun)
    command = [*(under or []), sys.executable, *torchrun, WORKERS / worker, *arguments]
    with tempfile.TemporaryDirectory() as results:
        settings = {"BENCHMARK_RESULTS": results, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        settings |= {"NCCL_SOCKET_IFNAME": "lo", "TORCHFT_USE_OTEL": "false"}
        ended = subprocess.run(
            list(map(str, command)), env=os.environ | settings | import_path(), capture_output=True, text=True
        )
        if ended.returncode:
            sys.exit(f"{worker} {arguments} failed:\n{ended.stdout}{ended.stderr}")
        return [json.loads(Path(results, f"{rank}.json").read_text()) for rank in range(ranks)]


def can_run(under: list[str], left_out: str) -> bool:
    """Return whether the namespaces of `under` can be made here. If not, print what is left out."""
    works = shutil.which("unshare") and subprocess.run([*under, "true"]).returncode == 0
    if not works:
        print(f"{left_out} is left out: it needs network namespaces, made with unshare, ip and tc.")
    return bool(works)


def is_installed(package: str, left_out: str) -> bool:
    """Return whether the package is installed. If not, print what is left out."""
    if not (found := importlib.util.find_spec(package) is not None):
        print(f"\n{left_out} is left out: {package} is not installed.", flush=True)
    return found


def backend_for(ranks: int, gpus: int) -> str:
    """Return nccl if each rank has its own GPU, and otherwise gloo. NCCL refuses ranks that share one."""
    return "nccl" if ranks <= gpus else "gloo"


def gpu_if_any() -> dict[str, tuple[str, list[str]]]:
    """Return {label: (device type, command to run under)} for a real GPU, or else the simulated one."""
    import torch

    if torch.cuda.is_available():
        return {torch.cuda.get_device_name(): ("cuda", [])}
    has_simulator = subprocess.run([*SIMULATOR, "true"]).returncode == 0
    return {"simulated device": ("cuda", SIMULATOR)} if has_simulator else {}

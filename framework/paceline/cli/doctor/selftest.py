"""Starts the collective self-test under torchrun, on loopback alone."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from paceline.cli.doctor.children import run_python, scratch_folder
from paceline.cli.doctor.probes import Facts

TIMEOUT_S = 120.0
WORKER = ["-m", "paceline.cli.doctor.worker"]
_SHOWN_LINES, _LINE_LENGTH = 6, 300


class SelfTest(NamedTuple):
    backend: str
    # Each rank's last report, which is empty if it made none.
    ranks: list[Facts]
    # How torchrun ended, if not well.
    problem: str | None
    evidence: list[str]


def run_self_test(backend: str, size: int) -> SelfTest:
    with scratch_folder() as scratch:
        command = [*loopback_torchrun(scratch, size), *WORKER, backend, str(scratch), str(TIMEOUT_S)]
        ending = run_python(command, scratch, TIMEOUT_S, loopback_variables())
        files = [scratch / f"rank{rank}.json" for rank in range(size)]
        ranks: list[Facts] = [json.loads(file.read_text()) if file.exists() else {} for file in files]
    if ending.exit_code == 0 and all(rank.get("stage") == "done" for rank in ranks):
        return SelfTest(backend, ranks, None, [])
    return SelfTest(backend, ranks, ending.describe(TIMEOUT_S), _evidence(ranks, ending.output))


def loopback_torchrun(scratch: Path, size: int) -> list[str]:
    # torchrun's TCP store listens on every interface, whatever address it is given, so files stand in.
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={size}",
        "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={scratch / 'rendezvous'}",
    ]


def loopback_variables() -> dict[str, str]:
    interface = "lo" if sys.platform == "linux" else "lo0"
    return {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": f"={interface}",
        "NCCL_NET": "Socket",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_IB_DISABLE": "1",
        "NCCL_OOB_NET_ENABLE": "0",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_DEBUG": "WARN",
        "OMP_NUM_THREADS": "1",
    }


def _evidence(ranks: list[Facts], output: str) -> list[str]:
    # A rank's own error is likelier to be the cause than another's silence.
    lines = [f"rank {rank}: {report['error']}" for rank, report in enumerate(ranks) if "error" in report]
    if not lines:
        stages = enumerate(report.get("stage", "start-up") for report in ranks)
        lines = [f"rank {rank} stopped in {stage}" for rank, stage in stages if stage != "done"]
    marks = ("NCCL WARN", "Fatal Python") if any(ranks) else ("Error", "Fatal Python")
    printed = [line.strip() for line in output.splitlines() if any(mark in line for mark in marks)]
    return [
        line[:_LINE_LENGTH] for line in lines[:_SHOWN_LINES] + list(dict.fromkeys(printed))[:_SHOWN_LINES]
    ]

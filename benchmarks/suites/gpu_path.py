"""The suites on what the GPU path costs the host: launches, waits, host all-gathers and processor time."""

import os
import subprocess
from unittest import mock

from benchlib.launching import SIMULATOR, MiB, launch
from benchlib.tables import print_rows
from workers import host_time as timing

DTYPES = ("fp32", "bf16")
RULES = ("average", "easgd", "downpour", "diloco", "async_easgd", "async_downpour")


def has_simulator() -> bool:
    if not (works := subprocess.run([*SIMULATOR, "true"]).returncode == 0):
        print("This suite is left out: it needs the simulated GPU.")
    return works


def launches() -> None:
    """Count what a blocking sync and a gradient step ask of the simulated device."""
    if not has_simulator():
        return
    rows = {}
    for label, triton, kinds in (
        ("", "1", [f"{rule},none" for rule in RULES]),
        ("", "0", ["sparse_link,sparse"]),
        (", fused", "1", ["average,int8", "diloco,int8", "diloco,int3"]),
        (", eager", "0", ["average,int8", "diloco,int8", "diloco,int3"]),
    ):
        cases = [f"{kind},{dtype}" for kind in kinds for dtype in DTYPES]
        with mock.patch.dict(os.environ, GPUSIM_TRITON=triton):
            found = launch("sync_launches.py", "sync", *cases, under=SIMULATOR)[0]
        for kind in kinds:
            used = [found[f"{kind},{dtype}"] for dtype in DTYPES]
            rows[kind.removesuffix(",none").removesuffix(",sparse").replace(",", ", ") + label] = {
                **{
                    f"launches, {dtype}": str(each["launches"])
                    for dtype, each in zip(DTYPES, used, strict=True)
                },
                "waits": str(max(each["waits"] for each in used)),
                "above a step's peak": f"{max(each['above_bytes'] for each in used) / MiB:.2f} MiB",
            }
    print_rows("One blocking sync of 512 MiB on 2 ranks, simulated device", rows)

    cases = [f"{kind},{dtype}" for kind in ("alone", "ddp", "none", "int3") for dtype in DTYPES]
    found = launch("sync_launches.py", "step", *cases, under=SIMULATOR)[0]
    names = {
        "ddp": "DistributedDataParallel, bucket views",
        "none": "gradient",
        "int3": "compressed_gradient",
    }
    rows = {
        f"{name}, {dtype}": {
            key: str(count - found[f"alone,{dtype}"][key]) for key, count in found[f"{kind},{dtype}"].items()
        }
        for kind, name in names.items()
        for dtype in DTYPES
    }
    print_rows("What syncing 512 MiB of gradients adds to a steady step, simulated device", rows)


def host_time() -> None:
    """Measure the processor time that syncing gradients adds to a step, beside DistributedDataParallel."""
    if not has_simulator():
        return
    rows = {}
    for case, times in launch("host_time.py", under=SIMULATOR)[0].items():
        theirs, ours = (times[name] - times[timing.ALONE] for name in (timing.DDP, timing.OURS))
        rows[case] = {
            timing.ALONE: f"{times[timing.ALONE]:.2f} ms",
            timing.DDP: f"+{theirs:.2f} ms",
            timing.OURS: f"+{ours:.2f} ms ({ours / theirs:.2f}x)",
        }
    print_rows("The host's processor time in a step of 144 tensors, simulated device", rows)

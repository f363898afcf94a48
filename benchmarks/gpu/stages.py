"""Runs one stage of gpu_check.py. A stage prints Markdown, and exits with 1 if a promise does not hold.

A process costs about 5 s of imports and CUDA's start-up, so each benchmark runs only a few of its variants.
Every size here fits in 6 GiB.
"""

import os
import platform
import sys
from datetime import UTC, datetime

import pynvml
import torch

from benchlib.launching import MiB, backend_for, is_installed, launch
from benchlib.tables import print_table
from gpu_check import NO_GPU_EXIT_CODE
from suites import autotune
from suites import budget as budget_suite

MEMORY_VARIANTS = [
    "DistributedDataParallel",
    "DistributedDataParallel, bucket views",
    "Paceline average",
    "Paceline gradient",
    "Paceline diloco",
    "Paceline diloco, offload",
    "Paceline average, overlap",
]
# By model: the package that has it, the batch, the budget, the precision, and the ops that must be replayed.
# cuDNN's BatchNorm takes fp16 and not bf16.
BUDGETS = {
    "ResNet-50": ("torchvision", 128, "2.25GiB", "fp16", ["convolution", "batch_norm"]),
    "GPT-2": ("transformers", 4, "4GiB", "bf16", ["attention"]),
}


def layout(gpus: int) -> dict[str, int]:
    """Return the number of ranks for each stage that can have several."""
    return {"nccl": gpus, "memory": max(gpus, 2), "budget": min(gpus, 2)}


def machine() -> None:
    """Describe the GPUs and the software, or exit if there is no GPU."""
    if not torch.cuda.is_available():
        print(
            f"There is no GPU: torch {torch.__version__} finds none. Check the driver, CUDA_VISIBLE_DEVICES "
            "and that torch is a CUDA build. To rehearse without one, pass --simulated 1."
        )
        sys.exit(NO_GPU_EXIT_CODE)
    try:
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        driver = f"unknown ({error})"
    facts = {}
    for index in range(gpus := torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = f"{card.name}, {card.total_memory // MiB} MiB, sm_{card.major}{card.minor}"
    facts |= {
        "Driver": driver,
        "torch": torch.__version__,
        "CUDA": str(torch.version.cuda),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
        "Python": platform.python_version(),
        "Host": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores",
        "Date": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }
    for stage, ranks in layout(gpus).items():
        if ranks > 1 or stage == "nccl":
            facts[f"Stage {stage}"] = f"{backend_for(ranks, gpus)} at world size {ranks}"
    print_table("Hardware and software", {"This machine": facts})


def nccl(ranks: int) -> None:
    """Check each call of the NCCL transport, and time steps and syncs over it."""
    model, steps, rounds = "large", 10, 5
    if "GPUSIM_DIR" in os.environ:
        # This benchmark reads values, which the simulator is slow to compute.
        os.environ["GPUSIM_VALUES"], model, steps, rounds = "1", "toy", 1, 1
    found = launch("nccl_transport.py", model, steps, rounds, ranks=ranks, always_torchrun=True)[0]
    print(f"At world size {ranks}, the NCCL transport gave the right values in: {', '.join(found['calls'])}.")
    print(f"\nThe codecs are {' and '.join(found['codecs'])}.")
    if ranks == 1:
        print("\nNo byte leaves a lone GPU, so these times are those of launches, kernels and Python.")
    for title, columns in (("A step", {"fp32": found["step_ms"]}), ("A blocking sync", found["sync_ms"])):
        cells = {
            label: {name: f"{ms:.2f} ms" for name, ms in times.items()} for label, times in columns.items()
        }
        print_table(f"{title} of the {model} model, on the slowest rank", cells)


def memory(ranks: int) -> None:
    """Check that `average` and `gradient` allocate at most 8 MiB above one device."""
    from suites import memory as memory_suite  # It imports the peers, which would slow every stage.

    above = memory_suite.above_one_device("cuda", [], ["large"], MEMORY_VARIANTS, ranks)["large"]
    backend = backend_for(ranks, torch.cuda.device_count())
    title = f"Peak allocated above one device, on {ranks} ranks over {backend}"
    print_table(title, {"large": memory_suite.cells(above, "large")})
    if backend == "gloo":
        print("\nOver gloo, Paceline keeps its staging and a rule's state on the host.")
    for name in ("Paceline average", "Paceline gradient"):
        require(above[name] <= 8 * MiB, f"{name} allocates more than 8 MiB above one device.")


def finder() -> None:
    """Check that the batch that the finder chooses trains."""
    workload = "ResNet-50" if is_installed("torchvision", "ResNet-50") else "MLP"
    settings = autotune.settings_for(workload, steps=10)
    column = autotune.found_by_paceline([], settings, runs=1)
    print_table("The batch finder", {autotune.heading(workload): column})
    for peer in autotune.installed_peers():
        print_table(peer, {autotune.heading(workload): autotune.found_by_peer([], settings, workload, peer)})
    require(column["It trains"] == "yes", "The batch that was found does not train.")


def budget(ranks: int) -> None:
    """Check that two models stay within their budgets, and that replays give the same results."""
    faults = []
    for name, (package, examples, size, precision, ops) in BUDGETS.items():
        if is_installed(package, name):
            precision = precision if torch.cuda.get_device_capability() >= (8, 0) else "fp16"
            record = budget_suite.record_on_gpus([], name, examples, size, ranks, precision)
            column = {f"{name}, {precision}, batch {examples}, {size}": budget_suite.cells(record)}
            print_table(f"A budget at world size {ranks}", column)
            if record["peak_allocated_bytes"] > record["budget_bytes"]:
                faults.append(f"{name}'s peak is above the budget.")
            if record["has_varied"]:
                faults.append(f"A replay in {name} gave another result.")
            missing = [op for op in ops if not any(op in replayed for replayed in record["replays"])]
            faults += [f"{name} replayed no {op}." for op in missing]
    require(not faults, " ".join(faults))


def require(holds: bool, complaint: str) -> None:
    if not holds:
        print(f"\n**{complaint}**")
        sys.exit(1)


def main(stage: str, expression: str) -> None:
    if stage.startswith("tests"):
        from gpu import pytest_runner  # It needs pytest, which the other stages do not.

        require(pytest_runner.run(stage == "tests-alone", expression), "Not every test has passed.")
    elif ranks := layout(max(1, torch.cuda.device_count())).get(stage):
        {"nccl": nccl, "memory": memory, "budget": budget}[stage](ranks)
    else:
        {"machine": machine, "finder": finder}[stage]()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Made-up runs, for testing the report without training."""

import math
from dataclasses import replace

from paceline.records.memory import Finding, MemoryRecord, ModuleMemory
from paceline.records.summary import PHASES, Baseline, Curve, Pace, Reading, Seconds, Snapshot
from paceline.report.assembly import assemble
from paceline.settings import MiB

SPANS, SPAN_STEPS = 64, 16
# Markup for HTML, rich, Markdown and spreadsheets, a terminal escape and a lone surrogate.
ODD_NAME = '=1+1 </title></svg><img src="x"> [red]a|b*c*_d_ `e` [f](g) :smile: &amp; \x1b[2J\udc80é'
ODD_SHOWN = ODD_NAME.replace("\x1b", "?").replace("\udc80", "?")


def memory(rank, activations_mib=600, claim_mib=None, alone=False):
    tensors = {"parameters": 120, "gradients": 120, "optimizer": 240, "activations": activations_mib}
    tensors["sync"] = 0 if alone else 32
    outside = {"context": 420, "communicator": 0 if alone else 180, "other": 12}
    allocated = sum(tensors.values())
    cache = claim_mib - allocated - sum(outside.values()) if claim_mib else 90
    items = {name: size * MiB for name, size in (tensors | outside | {"cache": cache}).items()}
    modules = [ModuleMemory("encoder.lstm", "LSTM", 380 * MiB), ModuleMemory("head", "Linear", 96 * MiB)]
    return MemoryRecord(
        rank,
        peak_allocated_bytes=allocated * MiB,
        peak_reserved_bytes=(allocated + cache) * MiB,
        process_bytes=sum(items.values()),
        items=items,
        process_source="nvml",
        preallocated_bytes=claim_mib and claim_mib * MiB,
        peak_phase="backward",
        peak_step=2,
        modules=modules,
    )


def curve(value_at):
    steps = range(0, SPANS * SPAN_STEPS, SPAN_STEPS // 2)
    return Curve([(step, step, value_at(step), 1) for step in steps], value_at(steps[-1]))


def snapshot(rank, world, claim_mib=None, speed=900):
    record = memory(rank, 600 + rank * 37 % 90, claim_mib)
    shares = dict(zip(PHASES[1:], (0.9, 1.0, 0.6, 0.47, 0.7), strict=True))
    timeline = [Reading(0, "setup", 120 * MiB, 128 * MiB, 740 * MiB)] + [
        Reading(
            span * SPAN_STEPS,
            phase,
            int(record.peak_allocated_bytes * share * (1 - (span * 7 + rank) % 5 / 200)),
            record.peak_reserved_bytes,
            record.process_bytes,
        )
        for span in range(SPANS)
        for phase, share in shares.items()
    ]
    progress = [(float(second), int(speed * (second - 0.6))) for second in range(1, 41)]
    return Snapshot(
        device="cuda",
        world_size=world,
        memory=record,
        parameter_bytes=120 * MiB,
        baseline=Baseline(memory(0, alone=True), 1000.0),
        timeline=timeline,
        curves={
            "sync_drift": curve(lambda step: 0.02 / (1 + step / 300)),
            "accuracy": curve(lambda step: 0.8 - 0.7 * math.exp(-step / 300)),
            "loss": curve(lambda step: 1.5 + 3 * math.exp(-step / 200) + math.sin(step) / 20),
        },
        pace=Pace(speed * 40, 40.0, speed * 30, 30.0, Seconds(32.0, 4.0, 3.0, 1.0), progress),
        steps=SPANS * SPAN_STEPS,
        syncs=SPANS,
        batch_size=32,
    )


def healthy(run_dir, world=2, **options):
    return written(run_dir, [snapshot(rank, world, **options) for rank in range(world)])


def out_of_memory(run_dir):
    """Of four ranks, only two saved figures."""
    findings = [Finding("leak", 1, "It grows."), Finding("out_of_memory", 1, "Halve data.batch_size.")]
    snapshots = [snapshot(0, 4), replace(snapshot(1, 4), findings=findings)]
    return written(run_dir, snapshots, "failed", "Rank 1: OutOfMemoryError: CUDA out of memory.")


def odd_names(run_dir):
    """ODD_NAME stands wherever a run's files hold text."""
    plain = snapshot(0, 1)
    record = replace(plain.memory, peak_phase=ODD_NAME, modules=[ModuleMemory(ODD_NAME, ODD_NAME, MiB)])
    odd = replace(
        plain,
        device=ODD_NAME,
        memory=record,
        findings=[Finding(ODD_NAME, 0, ODD_NAME)],
        curves={ODD_NAME: plain.curves["loss"]},
        timeline=[*plain.timeline, Reading(0, ODD_NAME, 1, 1, 1)],
    )
    return written(run_dir, [odd], ODD_NAME, ODD_NAME)


def written(run_dir, snapshots, status="finished", error=None):
    run_dir.mkdir(exist_ok=True)
    run = assemble(run_dir, snapshots, status, error)
    run.write()
    return run

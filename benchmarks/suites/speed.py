"""The suites on the speed of syncs, on one host and over a link of 1 Gbit/s."""

from benchlib import models
from benchlib.launching import LOOPBACK_ONLY, SHAPED_LINK, MiB, can_run, launch
from benchlib.tables import against_first, print_rows, print_table
from workers import gradient_step, sync_scaling, sync_time, training_share

LINK_BITS_PER_S = 1e9


def print_syncs(title: str, times_by_model: dict[str, dict[str, float]]) -> None:
    columns = {}
    for model, times in times_by_model.items():
        columns[model] = against_first(times)
        columns[f"{model}, in copies"] = {
            name: f"{ms / times[sync_time.COPY]:.2f}" for name, ms in times.items()
        }
    print_table(title, columns)


def sync() -> None:
    """Time one average beside the peers'."""
    under = LOOPBACK_ONLY if can_run(LOOPBACK_ONLY, "torchft") else None
    times = launch("sync_time.py", "average", under=under)[0]
    print_syncs("One averaging sync on 2 CPU ranks, and its speed-up over torch's averager", times)


def diloco() -> None:
    """Time one DiLoCo sync beside torchft's."""
    if can_run(LOOPBACK_ONLY, "torchft"):
        times = launch("sync_time.py", "diloco", under=LOOPBACK_ONLY)[0]
        print_syncs("One DiLoCo sync on 2 CPU ranks, and its speed-up over torchft", times)


def print_steps(title: str, times_by_model: dict[str, dict[str, float]]) -> None:
    columns = {}
    for model, times in times_by_model.items():
        plain, views = times[gradient_step.DDP], times[gradient_step.BUCKET_VIEWS]
        columns[model] = {
            name: f"{ms:.0f} ms ({plain / ms:.2f}x, {views / ms:.2f}x)" for name, ms in times.items()
        }
    print_table(f"{title}, and its speed-up over DistributedDataParallel: plain, and with views", columns)


def gradient() -> None:
    """Time a step that syncs gradients beside DistributedDataParallel's."""
    print_steps("A training step on 2 CPU ranks", launch("gradient_step.py", "host")[0])
    if can_run(SHAPED_LINK, "The shaped link"):
        times = launch("gradient_step.py", "link", ranks=1, under=SHAPED_LINK)[0]
        print_steps(f"A step of {gradient_step.LINK_BATCH} x {models.LENGTH} tokens at 1 Gbit/s", times)


def link() -> None:
    """Time one average over the slow link, and count its bytes."""
    if not can_run(SHAPED_LINK, "The shaped link"):
        return
    (found,) = launch("sync_time.py", "link", ranks=1, under=SHAPED_LINK)
    times, sent = found["ms"], found["sent_bytes"]
    floor_ms = 1000 * 8 * found["parameter_bytes"] / LINK_BITS_PER_S
    rows = {
        name: {
            "time": f"{ms:.0f} ms",
            f"of the nominal floor, {floor_ms:.0f} ms": f"{ms / floor_ms:.3f}",
            "of a TCP exchange": f"{ms / times[sync_time.EXCHANGE]:.3f}",
            "sent by a rank": f"{sent[name] / MiB:.2f} MiB",
            "fewer bytes than uncompressed": f"{sent[sync_time.UNCOMPRESSED] / sent[name]:.2f}x",
        }
        for name, ms in times.items()
    }
    print_rows("One blocking average of the large model, on 2 CPU ranks at 1 Gbit/s", rows)


def overlap() -> None:
    """Measure the share of wall time that is spent training, over the slow link."""
    if not can_run(SHAPED_LINK, "The shaped link"):
        return
    rows = {}
    for name, found in launch("training_share.py", ranks=1, under=SHAPED_LINK)[0].items():
        period, steps, seconds = found["period"], found["steps"], found["seconds"]
        training_s = steps * training_share.STEP_S
        rows[name] = {
            "spent training": f"{training_s / seconds:.1%}",
            "period": str(period),
            "lost in a period": f"{1000 * (seconds - training_s) * period / steps:.0f} ms",
            "steps timed": str(steps),
        }
    print_rows("Wall time at 1 Gbit/s, with a model of 64 MiB and a step that sleeps for 100 ms", rows)


def scaling() -> None:
    """Time one average by the model's size, its number of tensors and the number of ranks."""
    base, *others = sync_scaling.SHAPES
    rows: dict[str, dict[str, str]] = {}
    for ranks, shapes in ((2, [base, *others]), (4, [base]), (8, [base])):
        by_rank = launch("sync_scaling.py", *shapes, ranks=ranks)
        for name, found in by_rank[0].items():
            overhead_bytes = max(rank[name]["overhead_bytes"] for rank in by_rank)
            rows[f"{name}, {ranks} ranks"] = {
                "time": f"{found['ms']:.1f} ms",
                "moved by all ranks": f"{found['moved_bytes'] / MiB:.0f} MiB",
                "ms for each MiB moved": f"{found['ms'] * MiB / found['moved_bytes']:.3f}",
                "overhead on a rank": f"{overhead_bytes / MiB:.2f} MiB",
            }
    by_transport = sorted(rows.items(), key=lambda row: row[0].partition(",")[0], reverse=True)
    print_rows("One blocking average on one host", dict(by_transport))


def frozen() -> None:
    """Time the average of an adapter, alone and beside frozen weights."""
    rows = {
        case: {name: f"{ms:.2f} ms ({ms / next(iter(times.values())):.2f}x)" for name, ms in times.items()}
        for case, times in launch("sync_time.py", "adapter")[0].items()
    }
    print_rows("One average of an adapter on 2 CPU ranks", rows)

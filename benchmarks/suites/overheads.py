"""The suites `step`, `monitoring` and `checks`: the time that Paceline adds to a training loop."""

from benchlib.launching import gpu_if_any, launch
from benchlib.tables import print_table


def step() -> None:
    """Time a step with no sync beside a plain loop's."""
    times = launch("overheads.py", "step")[0]
    plain, ours = times.values()
    rows = {name: f"{us:.0f}" for name, us in times.items()} | {"Paceline's own cost": f"{ours - plain:.0f}"}
    print_table("A step with no sync, on 2 CPU ranks", {"microseconds": rows})


def monitoring() -> None:
    """Measure what memory monitoring and live reports add to a step."""
    devices = {"CPU": ("cpu", [])} | gpu_if_any()
    columns = {}
    for label, (device, under) in devices.items():
        figures = launch("overheads.py", "monitoring", device, ranks=1, under=under)[0]
        columns[label] = {"Microseconds in a step": f"{figures:.0f}", "Share": f"{figures / 50_000:.2%}"}
    print_table("What monitoring adds to a step of 50 ms, with 604 tensors", columns)


def checks() -> None:
    """Measure the share of a whole run that goes into checking the script."""
    columns = {}
    for rule in ("gradient", "diloco"):
        for source in ("data set", "stream"):
            ranks = launch("check_time.py", rule, source)
            slowest = max(ranks, key=lambda rank: sum(rank["checks_s"].values()))
            parts = {name: f"{1000 * seconds:.0f} ms" for name, seconds in slowest["checks_s"].items()}
            share = sum(slowest["checks_s"].values()) / slowest["run_s"]
            columns[f"{rule}, {source}"] = parts | {
                "The run": f"{slowest['run_s']:.1f} s",
                "Share": f"{share:.2%}",
            }
    print_table("Time in the checks of a run of 200 steps on 2 CPU ranks, on the rank that had most", columns)

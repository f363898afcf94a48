"""Run the benchmarks and print their tables: python benchmarks/run.py [SUITE...]

`memory=int8,overlap,large,cpu` runs only the variants with int8 or overlap in their name, on one model and
one device. The others are `small` and `cuda`. `campaign=20,7` deals 20 kills, with the seed 7.

Timings are medians of interleaved repeats, so run nothing else meanwhile. All traffic stays on loopback,
or between two network namespaces of its own.

A function in suites/ launches scripts from workers/ on ranks, and prints their results. benchlib/ holds what
they share. gpu/ holds the stages of gpu_check.py.
"""

import sys

from suites import (
    autotune,
    balance,
    budget,
    checkpoints,
    gpu_path,
    main_job,
    memory,
    overheads,
    quality,
    reliability,
    sharding,
    speed,
    trainers,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        speed.sync,
        speed.diloco,
        speed.gradient,
        gpu_path.launches,
        gpu_path.host_time,
        speed.frozen,
        main_job.main_job,
        speed.link,
        speed.overlap,
        speed.scaling,
        trainers.trainers,
        quality.tuning,
        quality.quality,
        quality.time_to_loss,
        balance.slow_rank,
        overheads.step,
        overheads.monitoring,
        overheads.checks,
        memory.memory,
        sharding.sharded_step,
        sharding.sharded_memory,
        sharding.largest_model,
        sharding.island_link,
        autotune.predictor,
        autotune.finder,
        autotune.plan,
        budget.budget,
        budget.budget_time,
        budget.budget_gpu,
        checkpoints.save,
        checkpoints.checkpoint_size,
        checkpoints.long_loader,
        reliability.soak,
        reliability.campaign,
    )
}

if __name__ == "__main__":
    asked = [argument.partition("=") for argument in sys.argv[1:] or SUITES]
    for name, _, words in asked:
        if name not in SUITES:
            sys.exit(f"There is no suite {name}. Choose from: {', '.join(SUITES)}.")
        if words and name not in ("memory", "campaign"):
            sys.exit(f"The suite {name} has no choice of variants. Leave out ={words}.")
    for name, _, words in asked:
        SUITES[name](*filter(None, words.split(",")))

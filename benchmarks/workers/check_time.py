"""Worker: the time that a whole run spends in the checks of docs/checks.md.

Two runs differ by more than the checks cost, so each check is timed where it is called. That includes its
waits for the other rank, which the next collective would otherwise have had.
"""

import functools
import sys
import threading
import time

import torch

import paceline
from benchlib import models
from benchlib.measuring import scratch_run, write_result
from paceline.data.continuity import SharedIterators
from paceline.data.duplicates import DuplicateWatch
from paceline.data.epochs import EpochSetter
from paceline.data.seeding import Seeder
from paceline.data.sharding import Sharder
from paceline.sync.buffer_check import BufferCheck
from paceline.sync.divergence import DivergenceCheck
from paceline.sync.engine import SyncEngine
from paceline.sync.watches import SwapWatch
from paceline.train.loop_checks import LoopChecks, RateCheck
from paceline.train.resume.script_state import ScriptState
from paceline.train.resume.unsaved import UnsavedState
from paceline.train.step.optimizers import IdleOptimizers
from paceline.train.step.schedules import Schedulers
from paceline.train.step.split_check import SplitCheck

EPOCHS, STEPS, BATCH = 2, 100, 4
CHECKS = {
    "Weights": {
        DivergenceCheck: "at_period now before_epoch",
        SyncEngine: "average_if_diverged",
        SwapWatch: "note end_step has_swapped has_replaced",
        BufferCheck: "before_step end_step suspects compare",
    },
    "Data": {
        DuplicateWatch: "watch compare on_beat _note",
        Sharder: "compare",
        EpochSetter: "begin_epoch end_epoch",
    },
    "Resuming": {
        UnsavedState: "register_hooks",
        ScriptState: "__init__ begin_segment end_segment",
        SharedIterators: "begin_epoch end_epoch",
    },
    "Micro-batches": {SplitCheck: "allows note_unweighted"},
    "Loops, optimizers and seeds": {
        LoopChecks: "note_first_batch end_step end_epoch _before_optimizer_step _after_optimizer_step",
        RateCheck: "_after_optimizer_step",
        IdleOptimizers: "before_step at_end _note_step",
        Schedulers: "before_step warn_of_wrong_steps",
        Seeder: "agree seed_run seed_shard",
    },
}
seconds, threads_in_a_check = dict.fromkeys(CHECKS, 0.0), set()


def timed(name: str, method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        if (thread := threading.get_ident()) in threads_in_a_check:
            return method(*args, **kwargs)
        threads_in_a_check.add(thread)
        started = time.perf_counter()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[name] += time.perf_counter() - started
            threads_in_a_check.remove(thread)

    return call


def main(rule: str, source: str) -> None:
    for name, classes in CHECKS.items():
        for owner, methods in classes.items():
            for method in methods.split():
                setattr(owner, method, timed(name, getattr(owner, method)))
    data = paceline.DataConfig(batch_size=BATCH, micro_batch_size=BATCH // 2)
    with scratch_run(device="cpu", sync=rule, data=data) as run:
        started = time.perf_counter()
        model, text = models.build("small"), torch.randint(1000, (2 * STEPS * BATCH, models.LENGTH))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        run.attach(model, optimizer, scheduler=torch.optim.lr_scheduler.LinearLR(optimizer))
        for _ in run.epochs(EPOCHS):
            own = iter(text.split(BATCH)[run.rank :: 2])
            for batch in run.batches(own if source == "stream" else text):
                run.step(model, batch)
    write_result({"checks_s": seconds, "run_s": time.perf_counter() - started})


if __name__ == "__main__":
    main(*sys.argv[1:])

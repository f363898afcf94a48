"""Keeps the run's folder and its trackers up to date while the run goes on."""

from dataclasses import replace
from typing import TYPE_CHECKING

from paceline.records.summary import Snapshot
from paceline.sync.coordinator import Op
from paceline.trackers import Target

if TYPE_CHECKING:
    from paceline.runtime.startup import Runtime

# A run that ends soon has still told of its first steps.
_STEPS_TO_PUBLISH = (1, 3)
_MEMORY_TOTALS = ("peak_allocated_bytes", "peak_reserved_bytes", "process_bytes")


class LiveReport:
    """Reads this rank's figures from the run's parts, and publishes them, as the engine's `ReportHook`."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def take_over_folder(self) -> None:
        """Move the last attempt's files aside, and start writing. All ranks call it together.

        A resumed run does so only at its saved place, so that one that is refused changes nothing.
        """
        runtime = self._runtime
        if not runtime.writer.is_open:
            if runtime.has_started:
                runtime.coordinator.check_in(Op.RESUME)
            runtime.folder.move_old_files_aside()
            runtime.world.barrier()
            runtime.writer.open(runtime.mapping)
            if runtime.has_started:
                self.publish()

    def publish(self) -> None:
        self._runtime.writer.publish(self.snapshot)

    def after_step(self) -> None:
        """Renew the snapshot and the trackers, if that is due. A trial shows its parent that it is alive."""
        runtime, steps = self._runtime, self._runtime.clock.steps
        if runtime.trial:
            runtime.trial.show_progress()
        else:
            runtime.writer.publish(self.snapshot, now=steps in _STEPS_TO_PUBLISH)
            if not runtime.metrics.is_muted:
                runtime.trackers.after_step(steps, self._first_open_step, self.memory_figures)

    def log_to(self, target: Target) -> None:
        runtime = self._runtime
        runtime.trackers.add(target, runtime.mapping, is_resumed=runtime.saved is not None)

    def memory_figures(self) -> dict[str, float]:
        """Return what trackers get of this rank's memory."""
        record = self._runtime.memory.record()
        totals = {name: getattr(record, name) for name in _MEMORY_TOTALS}
        figures = totals | {f"{item}_bytes": size for item, size in record.items.items()}
        return {f"memory/{name}": size for name, size in figures.items() if size is not None}

    def snapshot(self) -> Snapshot:
        """Return all that the report shows of this rank, as it is now."""
        runtime = self._runtime
        memory, sync, training = runtime.memory, runtime.sync, runtime.training
        budget = training.stepper.budget if training else None
        return Snapshot(
            device=runtime.worker.device.type,
            world_size=runtime.worker.size,
            memory=replace(
                memory.record(),
                recomputation=budget.plans.choices() if budget else [],
                sharding_saves_bytes=training.stepper.sharding.saved_bytes() if training else None,
                sync_parts={name: size for name, size in sync.held().items() if size},
            ),
            parameter_bytes=memory.parameter_bytes,
            baseline=runtime.baseline,
            findings=runtime.worker.findings.all() + runtime.baseline_findings + memory.findings(),
            timeline=memory.timeline(),
            curves=runtime.metrics.curves(),
            omitted_metrics=runtime.metrics.omitted(),
            pace=runtime.step.throughput.pace(),
            compute=None if sync.fsdp and runtime.topology.island.size > 1 else runtime.timer.summary(),
            could_balance=runtime.could_balance,
            steps=runtime.clock.steps,
            syncs=sync.counters.syncs,
            sync_every=None if sync.period.is_probing else sync.period.steps,
            batch_size=runtime.sources.batch_size,
            micro_batch_size=runtime.sizes.micro_batch_size,
            trials=runtime.sizes.trials,
            best_score=runtime.early_stopping.score,
            best_step=runtime.early_stopping.step,
        )

    def _first_open_step(self, step: int) -> int:
        return self._runtime.metrics.flush_until(self._runtime.sync.metrics.flush_until(step))

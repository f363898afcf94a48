"""Ends a run in one of three ways: it finishes, is preempted, or fails."""

import contextlib
import logging
import os
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from paceline.autotune.in_trial import failure_of
from paceline.distributed.launch import tell_job_script
from paceline.errors import ConfigError, PacelineError, PeerError, Preempted
from paceline.memory.oom import find_oom
from paceline.records.folder import MODEL_FILE
from paceline.records.summary import Baseline, Snapshot
from paceline.report.writer import status_after
from paceline.runtime.failed_step import failed_step
from paceline.runtime.startup import Runtime
from paceline.sync.coordinator import Op

log = logging.getLogger(__name__)

_NO_BATCHES = (
    "This run was resumed, and has had no batch since: an epoch that had finished gives none, and local "
    "variables start afresh. Loop with run.epochs, and keep running totals, and any value that is used after "
    "the loops, in a dict given to run.attach."
)
_ONE_BATCH = (
    " Or run the same command again: each finished loop will then give one batch, whose step is undone."
)


class Teardown:
    """Writes a run's last files and tells the other ranks, whichever way the run ends."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._worker = runtime, runtime.worker
        # From when the run has begun to write its results, a signal changes nothing.
        self._is_ending = self._was_preempted = self._has_told_of_ctrl_c = False
        # What a signal has raised, since Python keeps no SystemExit for a run that is left open.
        self.preemption: Preempted | None = None

    def finish(self) -> None:
        """End any loops that are still open, and write the model and the report."""
        runtime = self._runtime
        if runtime.trial:
            if not runtime.is_calibration:
                runtime.trial.report(
                    Baseline(runtime.memory.record(), runtime.step.throughput.steady_speed())
                )
            return
        if training := runtime.training:
            with _on_device(training.model, self._worker.device, training.loops.has_lone_steps):
                training.loops.end_all()
            if training.checkpoints.is_replaying:
                training.checkpoints.end_replay()
                runtime.sync.finish()
            training.engine.average_if_diverged(Op.END_RUN)
            training.stepper.finish(was_stopped=runtime.coordinator.stop_is_agreed)
        runtime.report.take_over_folder()
        if training and (budget := training.stepper.budget):
            budget.end_step()
            budget.plans.plan_the_rest()
        runtime.memory.check_limit()
        snapshots = self._last_snapshots()
        self._save_model()
        if self._worker.rank == 0:
            runtime.early_stopping.require_seen()
        self._write_results("stopped" if runtime.coordinator.stop_is_agreed else "finished", snapshots)

    def on_signal(self, name: str, is_last_call: bool) -> None:
        """End the run at once if it has no work to lose, or no time left. Otherwise training saves it."""
        if self._is_ending:
            return
        self._worker.check()  # torchrun is ending the job, because a rank has failed.
        training = self._runtime.training
        if training is None or training.checkpoints.is_replaying:
            raise self._preempted_by(name)
        loops = training.loops
        if not (training.checkpoints.cursor.epochs or self._runtime.clock.steps):
            raise self._preempted_by(name)
        if is_last_call and (
            not loops.is_open or (training.checkpoints.saver.exits_at_epoch_end and not loops.is_in_epoch)
        ):
            raise self._preempted_by(name)
        if name == "SIGINT" and self._worker.rank == 0 and not self._has_told_of_ctrl_c:
            self._has_told_of_ctrl_c = True
            is_training = loops.is_open or loops.has_lone_steps
            doing = b"Saving a checkpoint" if is_training else b"Training is over, and the script goes on"
            with contextlib.suppress(OSError):
                os.write(2, b"\n%b. Press Ctrl-C again to end at once.\n" % doing)

    def preempt(self, signal_name: str) -> None:
        """Write the report and raise `Preempted`. All ranks call it together, once they have saved."""
        log.info("%s has preempted the run.", signal_name)
        self._write_results("preempted", self._last_snapshots())
        self._worker.fail(error := self._preempted_by(signal_name))
        raise error

    def fail(self, error: BaseException) -> None:
        """Write the report, and only then tell the other ranks, since torchrun ends all once one exits."""
        runtime, worker, training = self._runtime, self._worker, self._runtime.training
        self._is_ending = True
        error = worker.cause_of(error)
        self._explain_missing_batches(error)
        if not self._was_preempted and worker.may_have_failed_first():
            tell_job_script(status_after(error))
        try:
            if runtime.has_folder and not self._was_preempted:
                self._report_failure(error)
        finally:
            worker.fail(error)
        if runtime.has_started:
            runtime.trackers.close(status_after(error))
        has_trained = training and training.engine.is_finished and not training.loops.was_ended_by(error)
        # FSDP's shards could be gathered only with the other ranks.
        if has_trained and not self._was_preempted and not (runtime.sync.fsdp and worker.size > 1):
            with contextlib.suppress(Exception):
                runtime.sync.require_finite_weights()
                self._save_model()

    def _preempted_by(self, signal_name: str) -> Preempted:
        self.preemption = Preempted(signal_name)
        return self.preemption

    def _explain_missing_batches(self, error: BaseException) -> None:
        """Say why a resumed script may have failed, and give its next attempt the batches that it lacked."""
        if not ((training := self._runtime.training) and training.checkpoints.replay.awaits_batch):
            return
        folder = self._runtime.folder
        if isinstance(error, Exception) and not (
            isinstance(error, PacelineError | OSError) or find_oom(error)
        ):
            can_mend = training.checkpoints.replay.gave_empty_loop and not folder.replays_batches
            error.add_note(_NO_BATCHES + _ONE_BATCH * can_mend)
            if can_mend:
                folder.ask_for_batches()

    def _save_model(self) -> None:
        if (training := self._runtime.training) and self._runtime.writes_model:
            training.checkpoints.saver.store.save_model(
                training.model, MODEL_FILE, self._runtime.sync.shard_holders
            )

    def _last_snapshots(self) -> list[Snapshot]:
        runtime, self._is_ending = self._runtime, True
        runtime.sync.shut_down()
        runtime.metrics.flush(wait=True)
        runtime.trackers.collect(runtime.coordinator, runtime.clock.steps, runtime.report.memory_figures)
        self._worker.synchronize()
        return runtime.coordinator.all_gather(Op.END_RUN, runtime.report.snapshot())

    def _write_results(self, status: str, snapshots: list[Snapshot]) -> None:
        runtime = self._runtime
        if self._worker.rank == 0:
            runtime.writer.write(status, snapshots)
            tell_job_script(status)
        self._was_preempted = status == "preempted"
        runtime.world.barrier()  # The files exist by the time any rank goes on.
        runtime.writer.withdraw()
        runtime.trackers.close(status)

    def _report_failure(self, error: BaseException) -> None:
        runtime, diagnosis = self._runtime, None
        if runtime.has_started:
            # The device may be broken too, and nothing here may hide the first error.
            with contextlib.suppress(Exception):
                if diagnosis := runtime.memory.explain_if_oom(error, partial(failed_step, runtime)):
                    error.add_note(diagnosis)
                runtime.metrics.flush(wait=self._worker.size == 1)
            runtime.report.publish()
        log.error(
            "The run has %s: %s",
            "been preempted" if isinstance(error, Preempted) else "failed",
            error,
            exc_info=None if isinstance(error, PacelineError | Preempted) else error,
        )
        if runtime.trial:
            runtime.trial.report(failure_of(error, diagnosis))
        elif not runtime.writer.is_open:
            # The folder stays the last attempt's. Only a fault, and not a refusal, is added to its log.
            if not isinstance(error, ConfigError | PeerError | Preempted):
                runtime.writer.write_log()
        elif self._worker.may_have_failed_first():
            runtime.writer.write_failure(error, aloud=diagnosis is not None)


@contextlib.contextmanager
def _on_device(model: nn.Module, device: torch.device, owes_sync: bool) -> Iterator[None]:
    """Bring a model that the script has moved to the host back for its closing sync."""
    is_moved = owes_sync and device.type != "cpu" and all(each.is_cpu for each in model.parameters())
    if is_moved:
        model.to(device)
    yield
    if is_moved:
        model.cpu()

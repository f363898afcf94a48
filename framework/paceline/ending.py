"""The three ways in which a run ends: it finishes, is preempted, or fails."""

import contextlib
import logging

from paceline.autotune.in_trial import failure_of
from paceline.distributed.launch import tell_job_script
from paceline.errors import PacelineError, Preempted
from paceline.lifecycle import Parts
from paceline.memory.oom import FailedStep
from paceline.records.folder import MODEL_FILE
from paceline.records.snapshot import Baseline, Snapshot
from paceline.report.writer import status_after
from paceline.sync import meetings

log = logging.getLogger(__name__)

_NO_BATCHES = (
    "This run was resumed, and has had no batch since: a pass that had finished gives none, and local "
    "variables start afresh. Loop with run.epochs, and keep running totals in a dict given to run.attach."
)


class Ending:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._has_written_results = False

    def finish(self) -> None:
        parts = self._parts
        loop, controller = parts.loop, parts.controller
        if parts.trial:
            if not parts.is_calibration:
                parts.trial.report(Baseline(parts.memory.record(), loop.stopwatch.steady_speed()))
            return
        loop.settle(everything=True)
        if loop.pauses.is_replaying:
            loop.pauses.bookmark.give_up()
            controller.close()
        if loop.budget is not None:
            loop.budget.end_step()
            loop.budget.plans.plan_the_rest()
        parts.memory.check_limit()
        snapshots = self._last_snapshots()
        parts.save_model(MODEL_FILE)
        if parts.world.rank == 0:
            parts.best.require_seen()
        self._write_results("stopped" if controller.meetings.stop_is_agreed else "finished", snapshots)

    def preempt(self, signal_name: str) -> None:
        """All ranks call it together, once they have saved."""
        parts = self._parts
        log.info("%s has preempted the run.", signal_name)
        self._write_results("preempted", self._last_snapshots())
        parts.world.fail(error := Preempted(signal_name))
        raise error

    def _last_snapshots(self) -> list[Snapshot]:
        parts = self._parts
        parts.preemption.is_ending = True
        parts.controller.finish()
        parts.metrics.flush(wait=True)
        parts.world.drain()
        return parts.controller.meetings.meet(meetings.FINISHING, parts.snapshot())

    def _write_results(self, status: str, snapshots: list[Snapshot]) -> None:
        parts = self._parts
        if parts.world.rank == 0:
            parts.results.write(status, snapshots)
            tell_job_script(status)
        self._has_written_results = status == "preempted"
        parts.world.gather(None)  # The files exist by the time any rank goes on.
        parts.results.withdraw()

    def fail(self, error: BaseException) -> None:
        """The report is written before the other ranks are told, since torchrun ends all once one exits."""
        parts = self._parts
        parts.preemption.is_ending = True
        error = parts.world.cause_of(error)
        is_users = isinstance(error, NameError | ArithmeticError | LookupError | ValueError)
        if (
            is_users
            and not isinstance(error, PacelineError)
            and hasattr(parts, "loop")
            and parts.loop.pauses.gave_empty_pass
        ):
            error.add_note(_NO_BATCHES)
        if not self._has_written_results and parts.world.may_have_failed_first():
            tell_job_script(status_after(error))
        try:
            if hasattr(parts, "results") and not self._has_written_results:
                self._report_failure(error)
        finally:
            parts.world.fail(error)
        if hasattr(parts, "loop") and parts.loop.has_closed and not self._has_written_results:
            with contextlib.suppress(Exception):
                if parts.controller.syncs_at_all:
                    parts.controller.mixer.require_finite([0] * parts.world.size)
                parts.save_model(MODEL_FILE)

    def _report_failure(self, error: BaseException) -> None:
        parts = self._parts
        world, config, exhaustion = parts.world, parts.config, None
        if hasattr(parts, "loop"):
            # The device may be broken too, and nothing here may hide the first error.
            with contextlib.suppress(Exception):
                examples = parts.stepper.examples_in_failed_step if parts.model is not None else None
                retrier = parts.stepper.settings.retrier if parts.model is not None else None
                job = FailedStep(
                    examples or parts.loop.dealt() or parts.sources.batch_size,
                    (retrier and retrier.last_size) or parts.sizes.micro_batch_size,
                    config.precision,
                    splits_batches=parts.model is not None and parts.stepper.has_run_a_step,
                    deals_batches=parts.sources.deals_batches,
                    budget_bytes=parts.memory.budget_bytes,
                )
                if exhaustion := parts.memory.explain_if_oom(error, job):
                    error.add_note(exhaustion)
                parts.metrics.flush(wait=world.size == 1)
            parts.results.publish(parts.snapshot)
        is_plain = isinstance(error, PacelineError | Preempted)
        log.error(
            "The run has %s: %s",
            "been preempted" if isinstance(error, Preempted) else "failed",
            error,
            exc_info=None if is_plain else error,
        )
        if parts.trial:
            parts.trial.report(failure_of(error, exhaustion))
        elif world.may_have_failed_first():
            parts.results.write_failure(error, aloud=exhaustion is not None)

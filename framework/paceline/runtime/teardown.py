"""Ends a run in one of three ways: it finishes, is preempted, or fails."""

import contextlib
import copy
import logging
import os
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from paceline.autotune.in_trial import failure_of
from paceline.distributed.launch import tell_job_script
from paceline.errors import ConfigError, PacelineError, PeerError, Preempted
from paceline.memory.oom import FailedStep, Saving, find_oom
from paceline.recompute.review import estimate_optimizer_memory, is_estimable
from paceline.records.folder import MODEL_FILE
from paceline.records.summary import Baseline, Snapshot
from paceline.report.writer import status_after
from paceline.runtime.startup import Runtime
from paceline.settings import AUTO
from paceline.sync.coordinator import Op
from paceline.sync.footprint import bucket_bytes, sync_bytes_of
from paceline.sync.rules import sends_gradients
from paceline.tensors import local_tensor, parameters_of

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


def failed_step(runtime: Runtime) -> FailedStep:
    stepper = runtime.training.stepper if runtime.training else None
    examples = stepper.examples_in_failed_step if stepper else None
    retried_size = stepper.retry.last_size if stepper and stepper.retry else None
    optimizers = list(dict.fromkeys(stepper.optimizers)) if stepper else []
    estimates = [estimate_optimizer_memory(each, has_gradients=False) for each in optimizers]
    temporary_bytes = max((each.temporary_bytes for each in estimates), default=0)
    sync_bytes = _sync_bytes(runtime, runtime.config.sync.offload)
    state_bytes = sum(each.state_bytes for each in estimates)
    memory, ranks = runtime.config.memory, runtime.topology.sharers.size
    trained = [p for each in optimizers for p in parameters_of(each) if p.requires_grad]
    trained_bytes = sum(local_tensor(each).nbytes for each in trained)
    others_bytes = max(
        0, trained_bytes * (ranks - 1) // ranks - bucket_bytes("gradients", trained_bytes, ranks)
    )
    has_fsdp = runtime.sync.fsdp is not None
    shardings = (
        _shardings(runtime, state_bytes, temporary_bytes, others_bytes) if trained and not has_fsdp else ()
    )
    return FailedStep(
        examples or runtime.step.examples_now or (runtime.sources.batch_size if runtime.clock.epochs else 0),
        retried_size or runtime.sizes.micro_batch_size_of(runtime.worker.rank),
        splits_batches=stepper is not None and stepper.has_run_a_step,
        makes_batches=runtime.sources.makes_batches,
        searchable_keys=_searchable_keys(runtime),
        temporary_bytes=temporary_bytes if all(map(is_estimable, optimizers)) else None,
        can_fuse=all("fused" in each.defaults and not each.defaults.get("foreach") for each in optimizers),
        optimizer_bytes=state_bytes,
        sync_bytes=sync_bytes,
        offloadable_bytes=sync_bytes - _sync_bytes(runtime, offload=True),
        trainers_fix=runtime.trainer.batch_fix if runtime.trainer else None,
        shardings=tuple(shardings),
        sharded_gradient_bytes=others_bytes * (memory.shard == "gradients"),
        is_sharded=memory.shard != "none" or has_fsdp,
        may_budget=not has_fsdp,
    )


def _shardings(
    runtime: Runtime, state_bytes: int, temporary_bytes: int, gradient_bytes: int
) -> Iterator[Saving]:
    """Yield the settings that would free more, cheapest first. `gradient_bytes` are other ranks' own."""
    ranks, memory = runtime.topology.sharers.size, runtime.config.memory
    is_gradient = sends_gradients(runtime.config.sync) or runtime.topology.island.size > 1
    may_shard = ranks > 1 and runtime.trainer is None
    has_run_step = runtime.training is not None and runtime.training.stepper.has_run_a_step
    may_scatter = may_shard and has_run_step and memory.budget is None and memory.shard != "gradients"
    may_offload = runtime.worker.device.type == "cuda" and not memory.offload_optimizer
    share = 1 - 1 / ranks if memory.shard == "none" else 0
    state, temporary = int(share * state_bytes), int(share * temporary_bytes)
    shard = "set memory.shard" if is_gradient else "set sync=gradient memory.shard"
    offload = "memory.offload_optimizer=true"
    sharded = [
        (may_shard and memory.shard == "none", Saving(f"{shard}=optimizer", state, temporary)),
        (may_scatter, Saving(f"{shard}=gradients", state + gradient_bytes, temporary)),
    ]
    offloaded = [(may_offload, Saving(f"set {offload}", state_bytes, temporary_bytes))]
    both = Saving(f"{shard}=gradients {offload}", state_bytes + gradient_bytes, temporary_bytes)
    # Another rule would train otherwise, which costs more than an offload does.
    ranked = [
        *(sharded + offloaded if is_gradient else offloaded + sharded),
        (may_scatter and may_offload, both),
    ]
    return (saving for is_open, saving in ranked if is_open)


def _sync_bytes(runtime: Runtime, offload: bool) -> int:
    rule = copy.copy(runtime.rule)
    rule.offload = offload
    if runtime.training is None:
        return 0
    return sync_bytes_of(rule, runtime.training.model, runtime.worker.size, runtime.worker.device.type)


def _searchable_keys(runtime: Runtime) -> tuple[str, ...]:
    data, memory = runtime.config.data, runtime.config.memory
    has_bound = runtime.worker.device.type != "cpu" or memory.limit or memory.budget
    if not (runtime.can_run_trials and has_bound) or data.micro_batch_size == AUTO:
        return ()
    is_open = data.batch_size != AUTO and data.micro_batch_size is None
    return ("data.micro_batch_size", "data.batch_size") if is_open else ("data.micro_batch_size",)

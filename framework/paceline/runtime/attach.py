"""Builds the parts of a run that need its model, for `run.attach`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from paceline.autotune.in_trial import CalibrationTrial, TimedTrial
from paceline.checkpoint.store import Manifest
from paceline.recompute.budget import Budget, TrainingState
from paceline.recompute.plan_cache import PlanCache
from paceline.records.folder import BUDGET_FILE
from paceline.settings import AUTO, flatten
from paceline.sync.borrowing import StagingLender
from paceline.sync.compatibility import fit_islands_to, fsdp_ranks
from paceline.sync.footprint import sync_bytes_of
from paceline.sync.rules import is_balanced, sends_gradients
from paceline.train.balance import Balancer, check_balance_under_fsdp, limit_of
from paceline.train.engine import Engine
from paceline.train.evaluation import Evaluator
from paceline.train.hooks import TrialHook
from paceline.train.lone_steps import LoneSteps
from paceline.train.loop import Loops
from paceline.train.loop_checks import LoopChecks
from paceline.train.resume.checkpointer import Checkpointer
from paceline.train.resume.saver import PreemptionHandler, Saver
from paceline.train.resume.script_state import ScriptState
from paceline.train.resume.state import Resume, RunState
from paceline.train.resume.unsaved import UnsavedState
from paceline.train.step.accumulation import OomRetry
from paceline.train.step.fsdp_passes import FsdpPasses
from paceline.train.step.optimizer_sharding import OptimizerSharding, check_fsdp
from paceline.train.step.schedules import Schedulers
from paceline.train.step.split_check import SplitCheck
from paceline.train.step.stepper import Stepper, StepSettings

if TYPE_CHECKING:
    from paceline.runtime.startup import Runtime

_TRIAL_EVALUATION_BATCHES = 4


@dataclass(frozen=True)
class Training:
    """Holds the parts that exist once a model is attached."""

    model: nn.Module
    engine: Engine
    loops: Loops
    lone_steps: LoneSteps
    stepper: Stepper
    evaluator: Evaluator
    checkpoints: Checkpointer
    state: RunState


def attach(
    runtime: "Runtime",
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    objects: Mapping[str, Any],
    preemption: PreemptionHandler,
) -> Training:
    """Build the step, the checkpoints and the engine, and give every rank rank 0's weights."""
    stepper = _stepper_for(runtime, model, optimizers, objects)
    _start_syncing(runtime, stepper)
    runtime.sources.attach(model, is_trial=runtime.trial is not None)
    findings, replicas = runtime.worker.findings, runtime.topology.replicas.size
    checks = LoopChecks(findings, runtime.clock, runtime.step, runtime.sync, runtime.config.sync, replicas)
    _register_optimizer_hooks(runtime, stepper, checks)
    runtime.report.publish()
    trial = _trial_hook(runtime, stepper, objects)
    runtime.seeder.seed_shard(runtime.world, runtime.topology.data_shard)
    balancer = _balancer_for(runtime, stepper)
    state = _state_of(runtime, stepper, objects, checks, balancer)
    checkpoints = _checkpointer_for(runtime, state, preemption)
    engine = Engine(
        world=runtime.world,
        clock=runtime.clock,
        coordinator=runtime.coordinator,
        sync=runtime.sync,
        sources=runtime.sources,
        stopper=runtime.stopper,
        step=runtime.step,
        checks=checks,
        timer=runtime.timer,
        sharding=stepper.sharding,
        fsdp=stepper.fsdp,
        balancer=balancer,
        checkpoints=checkpoints,
        memory=runtime.memory,
        budget=stepper.budget,
        trial=trial,
        progress=runtime.progress,
        report=runtime.report,
    )
    evaluator = Evaluator(
        world=runtime.world,
        clock=runtime.clock,
        coordinator=runtime.coordinator,
        sync=runtime.sync,
        sources=runtime.sources,
        autocast=runtime.autocast,
        early_stopping=runtime.early_stopping,
        checkpoints=checkpoints,
        progress=runtime.progress,
        most_batches=_TRIAL_EVALUATION_BATCHES if runtime.trial else None,
    )
    lone_steps = LoneSteps(engine, loops := Loops(engine))
    return Training(model, engine, loops, lone_steps, stepper, evaluator, checkpoints, state)


def _stepper_for(
    runtime: "Runtime", model: nn.Module, optimizers: Sequence[Optimizer], objects: Mapping[str, Any]
) -> Stepper:
    config, device, findings = runtime.config, runtime.worker.device, runtime.worker.findings
    schedulers = Schedulers(optimizers, objects, runtime.schedule_scale, runtime.clock, findings)
    fsdp = _fsdp_passes_for(runtime, model)
    sharding = _sharding_for(runtime, optimizers)
    runtime.memory.attach(model, optimizers, runtime.sync.held_bytes, runtime.metrics.count_on_device)
    # Gradients that have gone to their owners cannot be taken back.
    retries = runtime.trial is None and not (sharding.frees_gradients or fsdp)
    split_check = SplitCheck(model, runtime.autocast, device, runtime.metrics, findings, runtime.coordinator)
    return Stepper(
        settings=StepSettings(
            config.precision,
            config.clip_norm,
            runtime.sizes.micro_batch_size_of(runtime.worker.rank),
            config.memory.budget,
            is_balanced(config.sync, runtime.world.size),
        ),
        model=model,
        optimizers=optimizers,
        schedulers=schedulers,
        autocast=runtime.autocast,
        scaler=runtime.scaler,
        gradient_sync=runtime.gradient_sync,
        sharding=sharding,
        fsdp=fsdp,
        retry=OomRetry(model, device, retries) if config.data.micro_batch_size == AUTO else None,
        split_check=None if runtime.is_calibration else split_check,
        budget=_budget_for(runtime, model, optimizers),
        memory=runtime.memory,
        clock=runtime.clock,
        step_state=runtime.step,
        world=runtime.world,
    )


def _fsdp_passes_for(runtime: "Runtime", model: nn.Module) -> FsdpPasses | None:
    """If the model is under FSDP, check the settings and make its mesh the island."""
    if not (ranks := fsdp_ranks(model)):
        return None
    check_fsdp(runtime.asked.memory)
    fit_islands_to(ranks, runtime.config.sync, runtime.topology)
    check_balance_under_fsdp(runtime.config.sync, runtime.topology.island.size)
    return FsdpPasses(runtime.sync)


def _sharding_for(runtime: "Runtime", optimizers: Sequence[Optimizer]) -> OptimizerSharding:
    sharers, island_size = runtime.topology.sharers, int(runtime.rule.island_size)
    ranks = sharers.size
    if runtime.trial:
        ranks = runtime.trial.shards if island_size == 1 else island_size
    sharding = OptimizerSharding(runtime.config.memory, optimizers, sharers, ranks, runtime.sync)
    runtime.cleanup.callback(sharding.close)
    return sharding


def _budget_for(runtime: "Runtime", model: nn.Module, optimizers: Sequence[Optimizer]) -> Budget | None:
    device, memory, held_bytes = runtime.worker.device, runtime.memory, runtime.sync.held_bytes
    if not (memory.budget_bytes or runtime.is_calibration):
        return None
    ranks = runtime.trial.ranks if runtime.trial else runtime.world.size
    expected_bytes = sync_bytes_of(runtime.rule, model, ranks, device.type) if ranks else 0

    def uncounted_sync_bytes() -> int:
        return max(expected_bytes, held_bytes()) - (held_bytes() if device.type == "cuda" else 0)

    size_bytes = sys.maxsize if runtime.is_calibration else memory.budget_bytes or 0
    plans = PlanCache(size_bytes, runtime.world, runtime.writer.dir / BUDGET_FILE)
    training = TrainingState(model, optimizers, uncounted_sync_bytes)
    setting = f"memory.budget={runtime.asked.memory.budget}"
    return Budget(setting, size_bytes, device, training, memory, plans, is_idle=runtime.is_calibration)


def _start_syncing(runtime: "Runtime", stepper: Stepper) -> None:
    config = runtime.config
    runtime.sync.attach(
        stepper.model,
        stepper.optimizers,
        [runtime.scaler, *stepper.schedulers.all],
        StagingLender(runtime.worker.device, stepper.spent_parameters, runtime.memory.budget_bytes),
        copies_buffers=runtime.trainer is not None and sends_gradients(config.sync),
        shard=config.memory.shard,
    )


def _register_optimizer_hooks(runtime: "Runtime", stepper: Stepper, checks: LoopChecks) -> None:
    """Hook each optimizer's `step()`, which a script may call itself. train/engine.py lists the order."""
    optimizers, budget = stepper.optimizers, stepper.budget
    hooks = [
        *runtime.step.register_hooks(optimizers),
        *runtime.gradient_sync.register_hooks(optimizers),
        *stepper.register_hooks(),
        *checks.register_hooks(optimizers),
        *stepper.sharding.register_hooks(),
    ]
    if budget:
        hooks += budget.register_hooks()
        runtime.cleanup.callback(budget.end_step, has_failed=True)
    for hook in hooks:
        runtime.cleanup.callback(hook.remove)


def _trial_hook(runtime: "Runtime", stepper: Stepper, objects: Mapping[str, Any]) -> TrialHook | None:
    trial, device, origin = runtime.trial, runtime.worker.device, runtime.origin
    if trial is None:
        return None
    if not (runtime.is_calibration and stepper.budget):
        return TimedTrial(trial, runtime.step, device)
    asked, takes_overrides = flatten(origin.merged_with(runtime.asked)), bool(origin.mapping)
    return CalibrationTrial(
        trial, device, stepper.budget, stepper, runtime.sources, objects, asked, takes_overrides
    )


def _balancer_for(runtime: "Runtime", stepper: Stepper) -> Balancer | None:
    config, shares, limits = runtime.config, runtime.sources.shares, runtime.sizes.limits
    if shares is None or config.sync.balance != AUTO:
        return None
    found = limits[runtime.world.rank] if limits and config.data.batch_size == AUTO else None
    limit = partial(limit_of, stepper, runtime.memory, found)
    return Balancer(runtime.world, runtime.clock, runtime.coordinator, shares, runtime.timer, limit)


def _state_of(
    runtime: "Runtime",
    stepper: Stepper,
    objects: Mapping[str, Any],
    checks: LoopChecks,
    balancer: Balancer | None,
) -> RunState:
    model, optimizers, unsaved = stepper.model, stepper.optimizers, None
    if runtime.world.rank == 0 and not (runtime.trial or runtime.trainer):
        unsaved = UnsavedState(model, optimizers, objects.values(), runtime.worker.findings)
        for hook in unsaved.register_hooks():
            runtime.cleanup.callback(hook.remove)
    return RunState(
        world=runtime.world,
        clock=runtime.clock,
        coordinator=runtime.coordinator,
        model=model,
        optimizers=optimizers,
        objects=objects,
        sync=runtime.sync,
        step=runtime.step,
        stepper=stepper,
        early_stopping=runtime.early_stopping,
        metrics=runtime.metrics,
        checks=checks,
        sources=runtime.sources,
        script=ScriptState(model, optimizers, {} if runtime.trial else objects),
        balancer=balancer,
        unsaved=unsaved,
    )


def _checkpointer_for(runtime: "Runtime", state: RunState, preemption: PreemptionHandler) -> Checkpointer:
    """Build the checkpointer, and restore the run if its folder has a checkpoint."""
    config, folder, trigger = runtime.config.checkpoint, runtime.folder, runtime.trigger
    manifest = Manifest(
        0,
        runtime.world.size,
        runtime.sizes.batch_size,
        runtime.sizes.micro_batch_size,
        runtime.settings,
        baseline=runtime.baseline,
        steps_per_epoch=runtime.schedule_scale.answers,
        first_world_size=runtime.first_world_size,
        seed=runtime.seeder.saved_seed,
        limits=runtime.sizes.limits,
    )
    saver = Saver(folder, config.keep, manifest, state, trigger, preemption)
    checkpoints = Checkpointer(config, folder, saver, state, trigger, runtime.stopper, keeper=runtime.report)
    runtime.cleanup.callback(checkpoints.close)
    if saved := folder.checkpoint:
        checkpoints.resume(Resume(state, saved, runtime.topology.data_shard, runtime.seeder.seed))
    return checkpoints

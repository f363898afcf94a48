"""Building the parts of a run, in order: those that need no model in `start`, and the others in `attach`."""

import contextlib
import gc
import itertools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from paceline.autotune.baseline import measure_baseline
from paceline.autotune.in_trial import CalibrationTrial, TimedTrial, sizes_in
from paceline.autotune.sizes import BatchSizer
from paceline.autotune.trial import Trial, own_command
from paceline.checkpoint.run_folder import open_folder
from paceline.checkpoint.saved import Manifest
from paceline.config import Config, for_trial, to_mapping
from paceline.data.seeding import Seeder, TrainersSeeds
from paceline.data.sources import Sources
from paceline.distributed.agreement import require_same
from paceline.distributed.launch import forget_earlier_error, tell_job_script_of
from paceline.distributed.signals import SignalHandler, Signals
from paceline.distributed.topology import Topology
from paceline.memory.monitor import MemoryMonitor
from paceline.recompute.budget import Budget, TrainingState
from paceline.recompute.plan_cache import PlanCache
from paceline.records.folder import BUDGET_FILE
from paceline.records.memory import Finding
from paceline.records.summary import Baseline, Snapshot
from paceline.report.progress import Progress
from paceline.report.writer import RunWriter
from paceline.settings import AUTO, flatten
from paceline.sync.borrowing import StagingLender
from paceline.sync.clock import Clock
from paceline.sync.collectives import Collectives
from paceline.sync.compatibility import fit_islands_to, fsdp_ranks
from paceline.sync.coordinator import Coordinator, Op
from paceline.sync.engine import SyncEngine
from paceline.sync.footprint import sync_bytes_of, uses_all_to_all
from paceline.sync.rules import Gradient, NoSync, island_size_of
from paceline.trackers import Target, Trackers
from paceline.train.accumulation import OomRetry
from paceline.train.balance_setup import check_balance, check_balance_under_fsdp, first_shares, limit_of
from paceline.train.balancer import Balancer
from paceline.train.checkpointing import Checkpointer
from paceline.train.compute_timer import ComputeTimer
from paceline.train.engine import Engine
from paceline.train.evaluation import Evaluator
from paceline.train.fsdp_passes import FsdpPasses
from paceline.train.gradient_sync import GradientSync
from paceline.train.hooks import TrialHook
from paceline.train.lone_steps import LoneSteps
from paceline.train.loop import Loops
from paceline.train.loop_checks import LoopChecks
from paceline.train.metrics import Metrics
from paceline.train.precision import Scaler, autocast_for
from paceline.train.resume import Resume, RunState
from paceline.train.saver import PreemptionHandler, Saver
from paceline.train.schedules import Schedulers, ScheduleScale
from paceline.train.script_state import ScriptState
from paceline.train.shard_setup import check_fsdp, check_sharding
from paceline.train.sharding import Sharding
from paceline.train.split_check import SplitCheck
from paceline.train.step import Stepper, StepSettings
from paceline.train.stopping import EarlyStopping, Stopper
from paceline.train.throughput import StepState, ThroughputMeter
from paceline.train.trigger import CheckpointTrigger
from paceline.train.unsaved import UnsavedState

log = logging.getLogger(__name__)

_runs_in_process = itertools.count()
# A run that ends soon has still told of its first steps.
_STEPS_TO_PUBLISH = (1, 3)
_TRIAL_EVALUATION_BATCHES = 4
_MEMORY_TOTALS = ("peak_allocated_bytes", "peak_reserved_bytes", "process_bytes")


@dataclass(frozen=True)
class ForeignTrainer:
    """Describes another library's trainer, which keeps its own loop, seeds, signals and checkpoints."""

    scales_loss: bool
    # The run's folder, unless the config names one. Then the run also writes its model there.
    default_dir: Path
    # How to get smaller batches, when memory has run out.
    batch_fix: str


@dataclass(frozen=True)
class Origin:
    """Where a run came from: the whole config with the user's own keys, and a command that repeats it."""

    mapping: Mapping[str, Any]
    command: Sequence[str] | None
    trainer: ForeignTrainer | None = None


@dataclass(frozen=True)
class Training:
    """The parts that exist once a model is attached."""

    model: nn.Module
    engine: Engine
    loops: Loops
    lone_steps: LoneSteps
    stepper: Stepper
    evaluator: Evaluator
    checkpoints: Checkpointer
    state: RunState


class Runtime:
    """Builds and holds the parts of one run on this rank, and closes them in reverse order."""

    def __init__(self, config: Config, origin: Origin | None) -> None:
        self.trial = Trial.of_this_process()
        self.is_calibration = self.trial is not None and self.trial.purpose == "calibration"
        self.config = for_trial(config, self.trial) if self.trial else replace(config)
        self.topology = Topology(self.config.timeout_s)
        self.worker = self.topology.worker
        self.has_folder = self.has_started = False
        self.training: Training | None = None
        self.budget: Budget | None = None
        # The config as the script gave it, which differs in a trial.
        self._asked = config
        self._number = next(_runs_in_process)
        # A trial ends in its script's first run, so it cannot stand for a later one.
        self._origin = origin or Origin({}, own_command() if self._number == 0 else None)
        self.trainer = self._origin.trainer
        if self.trainer and self._number:
            self._origin = replace(self._origin, command=None)
        self.writes_model = self.trainer is None or config.run_dir is not None
        self._baseline: Baseline | None = None
        self._findings: list[Finding] = []
        self._seeder = (TrainersSeeds if self.trainer else Seeder)(self.config.seed)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self._seeder.close)
        self._cleanup.callback(self.topology.close)

    def start(self, signal_handler: SignalHandler) -> None:
        """Connect the ranks, open the run's folder, run any trials, and open the device and the transport."""
        if self.trial:
            self.trial.end_with_parent()
        if self._number:
            forget_earlier_error()
        if self._number and torch.cuda.is_initialized():
            gc.collect()  # An earlier run's parts refer to each other, and so keep its model on the GPU.
        self.topology.connect()
        self.world = self.topology.world
        signals = Signals(self.worker.heartbeat, signal_handler)
        if not self.trial:
            tell_job_script_of("started")
        if not (self.trial or self.trainer):
            signals.listen()
            self._cleanup.callback(signals.close)
        settings = self._open_folder()
        self._seeder.agree(self.world, self._saved.seed if self._saved else None, self._saved is not None)
        self._measure(settings)
        self._connect_devices()
        self._build_parts_without_model(signals)
        self.has_started = True
        self.memory.introduce(self.world.all_gather)
        self.writer.publish(self.snapshot)
        self.world.barrier()  # No rank's script starts if another's settings cannot be met.
        self._seeder.seed_run()

    def attach(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        objects: Mapping[str, Any],
        preemption: PreemptionHandler,
    ) -> None:
        """Build the engine and what hangs on it for this model, and resume if the folder has a checkpoint."""
        config, device, memory = self.config, self.worker.device, self.memory
        schedulers = Schedulers(optimizers, objects, self.schedule_scale, self.clock, self.worker.findings)
        if fsdp_over := fsdp_ranks(model):
            check_fsdp(self._asked.memory)
            fit_islands_to(fsdp_over, config.sync, self.topology)
            check_balance_under_fsdp(config.sync, self.topology.island.size)
        replicas, sharers = self.topology.replicas, self.topology.sharers
        ranks = sharers.size
        if self.trial:
            ranks = self.trial.shards if self.rule.island_size == 1 else int(self.rule.island_size)
        sharding = Sharding(config.memory, optimizers, sharers, ranks, self.sync)
        self._cleanup.callback(sharding.close)
        memory.attach(model, optimizers, self.sync.held_bytes, self.metrics.count_on_device)
        self.budget = self._budget_for(model, optimizers)
        fsdp = FsdpPasses(self.sync) if fsdp_over else None
        stepper = self._stepper_for(model, optimizers, schedulers, sharding, fsdp)
        lender = StagingLender(device, stepper.spent_parameters, memory.budget_bytes)
        is_like_ddp = self.trainer is not None and isinstance(config.sync, Gradient)
        self.sync.attach(
            model, optimizers, [self.scaler, *schedulers.all], lender, is_like_ddp, config.memory.shard
        )
        self.sources.attach(model, is_trial=self.trial is not None)
        hooks = [*self.step.watch(optimizers), *self._gradient_sync.watch(optimizers), *stepper.watch()]
        checks = LoopChecks(
            self.worker.findings, self.clock, self.step, self.sync, config.sync, replicas.size
        )
        hooks += [*checks.watch(optimizers), *sharding.watch()]
        if self.budget:
            hooks += self.budget.watch()
            self._cleanup.callback(self.budget.end_step, has_failed=True)
        for hook in hooks:
            self._cleanup.callback(hook.remove)
        self.writer.publish(self.snapshot)
        trial_hook = self._trial_hook(stepper, objects)
        self._seeder.seed_rank(self.world)
        balancer = self._balancer_for(stepper)
        state = self._state_of(stepper, objects, checks, balancer)
        checkpoints = self._checkpointer_for(state, preemption)
        engine = Engine(
            world=self.world,
            clock=self.clock,
            coordinator=self.coordinator,
            sync=self.sync,
            sources=self.sources,
            stopper=self.stopper,
            step=self.step,
            checks=checks,
            sharding=sharding,
            fsdp=fsdp,
            timer=self._timer,
            balancer=balancer,
            checkpoints=checkpoints,
            memory=memory,
            budget=self.budget,
            trial=trial_hook,
            progress=self._progress,
            report=self,
        )
        evaluator = Evaluator(
            world=self.world,
            clock=self.clock,
            coordinator=self.coordinator,
            sync=self.sync,
            sources=self.sources,
            autocast=self.autocast,
            early_stopping=self.early_stopping,
            checkpoints=checkpoints,
            progress=self._progress,
            most_batches=_TRIAL_EVALUATION_BATCHES if self.trial else None,
        )
        lone_steps = LoneSteps(engine, loops := Loops(engine))
        self.training = Training(model, engine, loops, lone_steps, stepper, evaluator, checkpoints, state)
        if self._saved and not checkpoints.is_replaying:
            lone_steps.resume()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Count a block's time and memory as an evaluation's."""
        assert self.training is not None
        self._timer.cancel()
        with (
            self.step.throughput.evaluating(),
            self.memory.evaluating(),
            self.training.engine.checks.pausing(),
            self.sync.fsdp.evaluating() if self.sync.fsdp else contextlib.nullcontext(),
        ):
            yield

    def island_mesh(self) -> DeviceMesh:
        if self.topology.mesh_needs_all_ranks:
            self.coordinator.check_in(Op.ISLAND_MESH)
        return self.topology.island_mesh(int(self.rule.island_size) if self.trial else 1)

    def log_to(self, target: Target) -> None:
        self.trackers.add(target, self._mapping, is_resumed=self._saved is not None)

    def memory_figures(self) -> dict[str, float]:
        """Return what trackers get of this rank's memory."""
        record = self.memory.record()
        totals = {name: getattr(record, name) for name in _MEMORY_TOTALS}
        figures = totals | {f"{item}_bytes": size for item, size in record.items.items()}
        return {f"memory/{name}": size for name, size in figures.items() if size is not None}

    def take_over_folder(self) -> None:
        """Move the last attempt's files aside, and start writing. All ranks call it together.

        A resumed run does so only at its saved place, so that one that is refused changes nothing.
        """
        if not self.writer.is_open:
            if self.has_started:
                self.coordinator.check_in(Op.RESUME)
            self.folder.make_way()
            self.world.barrier()
            self.writer.open(self._mapping)
            if self.has_started:
                self.writer.publish(self.snapshot)

    def after_step(self) -> None:
        """Renew the live report, as the engine's `ReportHook`. A trial shows its parent that it is alive."""
        if self.trial:
            self.trial.show_progress()
        else:
            self.writer.publish(self.snapshot, now=self.clock.steps in _STEPS_TO_PUBLISH)
            if not self.metrics.is_muted:
                self.trackers.after_step(self.clock.steps, self._first_open_step, self.memory_figures)

    @property
    def can_run_trials(self) -> bool:
        return self._origin.command is not None and self.trial is None

    def snapshot(self) -> Snapshot:
        """Return all that the report shows of this rank, as it is now."""
        memory, sync = self.memory, self.sync
        return Snapshot(
            device=self.worker.device.type,
            world_size=self.worker.size,
            memory=replace(
                memory.record(),
                recomputation=self.budget.plans.choices() if self.budget else [],
                sharding_saves_bytes=self.training.stepper.sharding.saved_bytes() if self.training else None,
                sync_parts={name: size for name, size in sync.held().items() if size},
            ),
            parameter_bytes=memory.parameter_bytes,
            baseline=self._baseline,
            findings=self.worker.findings.all() + self._findings + memory.findings(),
            timeline=memory.timeline(),
            curves=self.metrics.curves(),
            omitted_metrics=self.metrics.omitted(),
            pace=self.step.throughput.pace(),
            compute=None if sync.fsdp and self.topology.island.size > 1 else self._timer.summary(),
            could_balance=self._could_balance,
            steps=self.clock.steps,
            syncs=sync.counters.syncs,
            sync_every=None if sync.period.is_probing else sync.period.steps,
            batch_size=self.sources.batch_size,
            micro_batch_size=self.sizes.micro_batch_size,
            trials=self.sizes.trials,
            best_score=self.early_stopping.score,
            best_step=self.early_stopping.step,
        )

    def close(self) -> None:
        self._cleanup.close()

    def _first_open_step(self, step: int) -> int:
        return self.metrics.flush_until(self.sync.metrics.flush_until(step))

    def _open_folder(self) -> dict[str, Any]:
        """Compare the ranks' configs, choose their devices, open the folder, and return the flat config."""
        config, world = self.config, self.world
        mapping = _merged(self._origin.mapping, to_mapping(config))
        # Rank 0's folder counts, so a name with the time in it may differ.
        settings = dict(sorted(flatten(mapping | {"run_dir": None}).items()))
        require_same(
            world.all_gather(settings), "configs", "Start every rank with the same files and overrides."
        )
        self.topology.choose_device(config.device, config.backend)
        self.topology.form_islands(config.sync.island_size)
        island_size = self.topology.island.size
        if trial := self.trial:
            island_size = trial.island_size or island_size_of(self._asked.sync, trial.shards)
        # The rule that the script has asked for, with a number for its islands' size.
        self.rule = replace(self._asked.sync, island_size=island_size)
        if not trial:
            check_sharding(config.memory, self.rule, world.size, self.trainer is not None)
            check_balance(self.rule, world.size)
        self._settings = {key: str(value) for key, value in settings.items()}
        self._mapping = mapping
        run_dir = self.trainer.default_dir if self.trainer and not config.run_dir else config.run_dir
        self.folder = folder = open_folder(
            world,
            run_dir,
            self._settings,
            config.checkpoint.is_on,
            self._number,
            self._cleanup,
            is_trainers=self.trainer is not None,
        )
        self._saved = folder.checkpoint.manifest if folder.checkpoint else None
        self.writer = RunWriter(world.rank, world.size, folder.path, self._cleanup, self.trainer is None)
        self.has_folder = True
        if not self._saved:
            self.take_over_folder()
        log.info("Rank %d of %d trains on %s.", world.rank, world.size, world.device)
        for warning in folder.warnings if world.rank == 0 else ():
            log.warning("%s", warning)
        return settings

    def _measure(self, settings: Mapping[str, Any]) -> None:
        """Find the batch sizes and measure the baseline, unless a checkpoint has them."""
        config, saved, command, run_dir = self.config, self._saved, self._origin.command, self.folder.path
        if self.trial:
            self.sizes = sizes_in(self.trial, config.data)
        else:
            sizer = BatchSizer(self.world, command, run_dir, config.memory, self.rule)
            self.sizes = sizer.sizes_for(config.data, saved, settings)
        if config.memory.baseline and saved and saved.baseline:
            self._baseline = saved.baseline
        elif config.memory.baseline:
            alone = Trial("baseline", self.sizes.batch_size, self.sizes.micro_batch_size)
            self._baseline, self._findings = measure_baseline(self.world, command, alone, run_dir)

    def _connect_devices(self) -> None:
        """Create the CUDA context and then the communicator, and measure what each takes."""
        config, worker = self.config, self.worker
        self.memory = memory = MemoryMonitor(
            config.memory, worker.device, worker.rank, worker.ranks_on_device
        )
        self._cleanup.callback(memory.close)
        self.topology.bind_device()
        memory.bound()
        self.topology.open_device_group(uses_all_to_all=uses_all_to_all(config.sync))
        self.trackers = Trackers(worker, self.writer.dir, is_trial=self.trial is not None)
        self.metrics = Metrics(self.writer.metrics.write, self.trackers.write)
        self.metrics.is_muted = self._saved is not None
        self.clock = Clock(config.stop.max_steps)
        self.coordinator = Coordinator(self.world, self.topology.island, self.clock)
        self.sync = SyncEngine(
            config.sync, self.topology, self.clock, self.coordinator, memory, self.metrics.log
        )
        self._cleanup.callback(self.sync.close)
        memory.connected()

    def _build_parts_without_model(self, signals: Signals) -> None:
        config, worker, clock, coordinator = self.config, self.worker, self.clock, self.coordinator
        saved, is_asynchronous, is_fp16 = self._saved, config.sync.asynchronous, config.precision == "fp16"
        self._first_world_size = (saved and saved.first_world_size) or worker.size
        self.schedule_scale = ScheduleScale(
            saved.steps_per_epoch if saved and self._first_world_size != worker.size else ()
        )
        self.collectives = Collectives(self.world, coordinator)
        throughput = ThroughputMeter(clock, worker.waits, self.sync.metrics)
        limits = self.sizes.limits if config.data.batch_size == AUTO else None
        shares = first_shares(config.sync, worker.size, self.sizes.batch_size, limits)
        # A step's examples are finished only once every rank has taken its share.
        coordinator.may_hurry &= shares is None
        self._timer = ComputeTimer(worker.waits, times_all=config.sync.balance == AUTO)
        self._could_balance = shares is None and not (is_asynchronous or isinstance(config.sync, NoSync))
        self.step = StepState(clock, throughput, splits_batches=self.sizes.micro_batch_size is not None)
        is_scaled = self.trainer.scales_loss if self.trainer else is_fp16
        self._gradient_sync = GradientSync(self.sync, self.step, worker.findings, is_scaled)
        self.autocast = autocast_for(config.precision, worker.device)
        self.scaler = Scaler(worker.device, is_fp16, self._gradient_sync)
        self.stopper = Stopper(worker.heartbeat, clock, coordinator, config.stop.max_steps, is_asynchronous)
        self.early_stopping = EarlyStopping(config.stop, self.stopper)
        self._trigger = CheckpointTrigger(config.checkpoint, worker.heartbeat, clock, coordinator, signals)
        self._progress = Progress(worker.rank == 0 and not (self.trial or self.trainer), self.metrics.latest)
        self._cleanup.callback(self._progress.close)
        self.sources = Sources(
            config.data,
            self.sizes.batch_size,
            min(limits) if limits else self.sizes.micro_batch_size,
            self._seeder.seed,
            self.topology.data_shard,
            worker,
            self.sync,
            is_asynchronous,
            shares,
        )

    def _budget_for(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> Budget | None:
        device, memory, held_bytes = self.worker.device, self.memory, self.sync.held_bytes
        if not (memory.budget_bytes or self.is_calibration):
            return None
        ranks = self.trial.ranks if self.trial else self.world.size
        expected_bytes = sync_bytes_of(self.rule, model, ranks, device.type) if ranks else 0

        def uncounted_sync_bytes() -> int:
            return max(expected_bytes, held_bytes()) - (held_bytes() if device.type == "cuda" else 0)

        size_bytes = sys.maxsize if self.is_calibration else memory.budget_bytes or 0
        plans = PlanCache(size_bytes, self.world, self.writer.dir / BUDGET_FILE)
        training = TrainingState(model, optimizers, uncounted_sync_bytes)
        setting = f"memory.budget={self._asked.memory.budget}"
        return Budget(setting, size_bytes, device, training, memory, plans, is_idle=self.is_calibration)

    def _stepper_for(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        schedulers: Schedulers,
        sharding: Sharding,
        fsdp: FsdpPasses | None,
    ) -> Stepper:
        config, may_retry = self.config, self.config.data.micro_batch_size == AUTO
        # Gradients that have gone to their owners cannot be taken back.
        retries = self.trial is None and not (sharding.frees_gradients or fsdp)
        split_check = SplitCheck(
            model, self.autocast, self.worker.device, self.metrics, self.worker.findings, self.coordinator
        )
        return Stepper(
            settings=StepSettings(
                config.precision,
                config.clip_norm,
                self.sizes.micro_batch_size_of(self.worker.rank),
                config.memory.budget,
                is_balanced=self.sources.shares is not None,
            ),
            model=model,
            optimizers=optimizers,
            schedulers=schedulers,
            autocast=self.autocast,
            scaler=self.scaler,
            gradient_sync=self._gradient_sync,
            sharding=sharding,
            fsdp=fsdp,
            retry=OomRetry(model, self.worker.device, retries) if may_retry else None,
            split_check=None if self.is_calibration else split_check,
            budget=self.budget,
            memory=self.memory,
            clock=self.clock,
            step_state=self.step,
            world=self.world,
        )

    def _balancer_for(self, stepper: Stepper) -> Balancer | None:
        shares, limits = self.sources.shares, self.sizes.limits
        if shares is None or self.config.sync.balance != AUTO:
            return None
        found = limits[self.world.rank] if limits and self.config.data.batch_size == AUTO else None
        limit = partial(limit_of, stepper, self.memory, found)
        return Balancer(self.world, self.clock, self.coordinator, shares, self._timer, limit)

    def _trial_hook(self, stepper: Stepper, objects: Mapping[str, Any]) -> TrialHook | None:
        if self.trial is None:
            return None
        if not (self.is_calibration and self.budget):
            return TimedTrial(self.trial, self.step, self.worker.device)
        asked, takes_overrides = (
            flatten(_merged(self._origin.mapping, to_mapping(self._asked))),
            bool(self._origin.mapping),
        )
        return CalibrationTrial(
            self.trial,
            self.worker.device,
            self.budget,
            stepper,
            self.sources,
            objects,
            asked,
            takes_overrides,
        )

    def _state_of(
        self, stepper: Stepper, objects: Mapping[str, Any], checks: LoopChecks, balancer: Balancer | None
    ) -> RunState:
        model, optimizers, unsaved = stepper.model, stepper.optimizers, None
        if self.world.rank == 0 and not (self.trial or self.trainer):
            unsaved = UnsavedState(model, optimizers, objects.values(), self.worker.findings)
            for hook in unsaved.watch():
                self._cleanup.callback(hook.remove)
        return RunState(
            world=self.world,
            clock=self.clock,
            coordinator=self.coordinator,
            model=model,
            optimizers=optimizers,
            objects=objects,
            sync=self.sync,
            step=self.step,
            stepper=stepper,
            early_stopping=self.early_stopping,
            metrics=self.metrics,
            checks=checks,
            sources=self.sources,
            script=ScriptState(model, optimizers, {} if self.trial else objects),
            balancer=balancer,
            unsaved=unsaved,
        )

    def _checkpointer_for(self, state: RunState, preemption: PreemptionHandler) -> Checkpointer:
        config = self.config
        manifest = Manifest(
            0,
            self.world.size,
            self.sizes.batch_size,
            self.sizes.micro_batch_size,
            self._settings,
            baseline=self._baseline,
            steps_per_epoch=self.schedule_scale.answers,
            first_world_size=self._first_world_size,
            seed=self._seeder.saved_seed,
            limits=self.sizes.limits,
        )
        saver = Saver(self.folder, config.checkpoint.keep, manifest, state, self._trigger, preemption)
        checkpoints = Checkpointer(
            config.checkpoint, self.folder, saver, state, self._trigger, self.stopper, keeper=self
        )
        self._cleanup.callback(checkpoints.close)
        if saved := self.folder.checkpoint:
            checkpoints.resume(
                Resume(state, saved, self.topology.data_shard, self._seeder.seed, config.sync.asynchronous)
            )
        return checkpoints


def _merged(users: Mapping[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    return {**users, **ours, "data": {**users.get("data", {}), **ours["data"]}}

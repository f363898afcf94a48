"""Starts a run on this rank, and builds the parts that need no model, in order."""

import contextlib
import gc
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from paceline.autotune.in_trial import sizes_in
from paceline.autotune.sizes import BatchSizer
from paceline.autotune.trial import Trial, measure_baseline, own_command
from paceline.checkpoint.run_folder import open_folder
from paceline.config import Config, for_trial, to_mapping
from paceline.data.seeding import NoOpSeeder, Seeder
from paceline.data.sources import Sources
from paceline.distributed.agreement import require_same
from paceline.distributed.launch import forget_earlier_error, tell_job_script_of
from paceline.distributed.signals import SignalHandler, Signals
from paceline.distributed.topology import Topology
from paceline.memory.monitor import MemoryMonitor
from paceline.records.memory import Finding
from paceline.records.summary import Baseline
from paceline.report.progress import Progress
from paceline.report.writer import RunWriter
from paceline.runtime.attach import Training, attach
from paceline.runtime.live_report import LiveReport
from paceline.settings import AUTO, flatten
from paceline.sync.clock import Clock
from paceline.sync.collectives import Collectives
from paceline.sync.coordinator import Coordinator, Op
from paceline.sync.engine import SyncEngine
from paceline.sync.footprint import uses_all_to_all
from paceline.sync.rules import is_balanced, island_size_of, never_syncs
from paceline.trackers import Trackers
from paceline.train.balance import ComputeTimer, check_balance, first_shares
from paceline.train.metrics import Metrics
from paceline.train.resume.saver import CheckpointTrigger, PreemptionHandler
from paceline.train.step.gradient_sync import GradientSync
from paceline.train.step.optimizer_sharding import check_sharding
from paceline.train.step.precision import Scaler, autocast_for
from paceline.train.step.schedules import ScheduleScale
from paceline.train.step.state import StepState
from paceline.train.stopping import EarlyStopping, Stopper
from paceline.train.throughput import ThroughputMeter

log = logging.getLogger(__name__)

_runs_in_process = itertools.count()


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

    def merged_with(self, config: Config) -> dict[str, Any]:
        """Return the user's own keys together with Paceline's."""
        ours = to_mapping(config)
        return {**self.mapping, **ours, "data": {**self.mapping.get("data", {}), **ours["data"]}}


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
        self.report = LiveReport(self)
        # The config as the script gave it, which differs in a trial.
        self.asked = config
        self._number = next(_runs_in_process)
        # A trial ends in its script's first run, so it cannot stand for a later one.
        self.origin = origin or Origin({}, own_command() if self._number == 0 else None)
        self.trainer = self.origin.trainer
        if self.trainer and self._number:
            self.origin = replace(self.origin, command=None)
        self.writes_model = self.trainer is None or config.run_dir is not None
        self.baseline: Baseline | None = None
        self.baseline_findings: list[Finding] = []
        self.seeder = (NoOpSeeder if self.trainer else Seeder)(self.config.seed)
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self.seeder.close)
        self.cleanup.callback(self.topology.close)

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
            self.cleanup.callback(signals.close)
        settings = self._open_folder()
        self.seeder.agree(self.world, self.saved.seed if self.saved else None, self.saved is not None)
        self._measure(settings)
        self._connect_devices()
        self._build_parts_without_model(signals)
        self.has_started = True
        self.memory.share_pids(self.world.all_gather)
        self.report.publish()
        self.world.barrier()  # No rank's script starts if another's settings cannot be met.
        self.seeder.seed_run()

    def attach(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        objects: Mapping[str, Any],
        preemption: PreemptionHandler,
    ) -> None:
        """Build the engine and what hangs on it for this model, and resume if the folder has a checkpoint."""
        self.training = training = attach(self, model, optimizers, objects, preemption)
        if self.saved and not training.checkpoints.is_replaying:
            training.lone_steps.resume()

    def island_mesh(self) -> DeviceMesh:
        if self.topology.mesh_needs_all_ranks:
            self.coordinator.check_in(Op.ISLAND_MESH)
        return self.topology.island_mesh(int(self.rule.island_size) if self.trial else 1)

    @property
    def can_run_trials(self) -> bool:
        return self.origin.command is not None and self.trial is None

    def close(self) -> None:
        self.cleanup.close()

    def _open_folder(self) -> dict[str, Any]:
        """Compare the ranks' configs, choose their devices, open the folder, and return the flat config."""
        config, world = self.config, self.world
        mapping = self.origin.merged_with(config)
        # Rank 0's folder counts, so a name with the time in it may differ.
        settings = dict(sorted(flatten(mapping | {"run_dir": None}).items()))
        require_same(
            world.all_gather(settings), "configs", "Start every rank with the same files and overrides."
        )
        self.topology.choose_device(config.device, config.backend)
        self.topology.form_islands(config.sync.island_size)
        island_size = self.topology.island.size
        if trial := self.trial:
            island_size = trial.island_size or island_size_of(self.asked.sync, trial.shards)
        # The rule that the script has asked for, with a number for its islands' size.
        self.rule = replace(self.asked.sync, island_size=island_size)
        if not trial:
            check_sharding(config.memory, self.rule, world.size, self.trainer is not None)
            check_balance(self.rule, world.size)
        self.settings = {key: str(value) for key, value in settings.items()}
        self.mapping = mapping
        run_dir = self.trainer.default_dir if self.trainer and not config.run_dir else config.run_dir
        self.folder = folder = open_folder(
            world,
            run_dir,
            self.settings,
            config.checkpoint.is_on,
            self._number,
            self.cleanup,
            is_trainers=self.trainer is not None,
        )
        self.saved = folder.checkpoint.manifest if folder.checkpoint else None
        self.writer = RunWriter(world.rank, world.size, folder.path, self.cleanup, self.trainer is None)
        self.has_folder = True
        if not self.saved:
            self.report.take_over_folder()
        log.info("Rank %d of %d trains on %s.", world.rank, world.size, world.device)
        for warning in folder.warnings if world.rank == 0 else ():
            log.warning("%s", warning)
        return settings

    def _measure(self, settings: Mapping[str, Any]) -> None:
        """Find the batch sizes and measure the baseline, unless a checkpoint has them."""
        config, saved, command, run_dir = self.config, self.saved, self.origin.command, self.folder.path
        if self.trial:
            self.sizes = sizes_in(self.trial, config.data)
        else:
            sizer = BatchSizer(self.world, command, run_dir, config.memory, self.rule)
            self.sizes = sizer.sizes_for(config.data, saved, settings)
        if config.memory.baseline and saved and saved.baseline:
            self.baseline = saved.baseline
        elif config.memory.baseline:
            alone = Trial("baseline", self.sizes.batch_size, self.sizes.micro_batch_size)
            self.baseline, self.baseline_findings = measure_baseline(self.world, command, alone, run_dir)

    def _connect_devices(self) -> None:
        """Create the CUDA context and then the communicator, and measure what each takes."""
        config, worker = self.config, self.worker
        self.memory = memory = MemoryMonitor(
            config.memory, worker.device, worker.rank, worker.ranks_on_device
        )
        self.cleanup.callback(memory.close)
        self.topology.bind_device()
        memory.bound()
        self.topology.open_device_group(uses_all_to_all=uses_all_to_all(config.sync))
        self.trackers = Trackers(worker, self.writer.dir, is_trial=self.trial is not None)
        self.metrics = Metrics(
            self.writer.metrics.write, self.trackers.write, is_muted=self.saved is not None
        )
        self.clock = Clock(config.stop.max_steps)
        self.coordinator = Coordinator(
            self.world, self.topology.island, self.clock, is_balanced(config.sync, worker.size)
        )
        self.sync = SyncEngine(
            config.sync, self.topology, self.clock, self.coordinator, memory, self.metrics.log
        )
        self.cleanup.callback(self.sync.close)
        memory.connected()

    def _build_parts_without_model(self, signals: Signals) -> None:
        config, worker, clock, coordinator = self.config, self.worker, self.clock, self.coordinator
        saved, is_asynchronous, is_fp16 = self.saved, config.sync.asynchronous, config.precision == "fp16"
        self.first_world_size = (saved and saved.first_world_size) or worker.size
        self.schedule_scale = ScheduleScale(
            saved.steps_per_epoch if saved and self.first_world_size != worker.size else ()
        )
        self.collectives = Collectives(self.world, coordinator)
        throughput = ThroughputMeter(clock, worker.waits, self.sync.metrics)
        limits = self.sizes.limits if config.data.batch_size == AUTO else None
        shares = first_shares(config.sync, worker.size, self.sizes.batch_size, limits)
        self.timer = ComputeTimer(worker.waits, times_all=config.sync.balance == AUTO)
        self.could_balance = shares is None and not (is_asynchronous or never_syncs(config.sync))
        self.step = StepState(clock, throughput, splits_batches=self.sizes.micro_batch_size is not None)
        is_scaled = self.trainer.scales_loss if self.trainer else is_fp16
        self.gradient_sync = GradientSync(self.sync, self.step, worker.findings, is_scaled)
        self.autocast = autocast_for(config.precision, worker.device)
        self.scaler = Scaler(worker.device, is_fp16, self.gradient_sync)
        self.stopper = Stopper(worker.heartbeat, clock, coordinator, config.stop.max_steps, is_asynchronous)
        self.early_stopping = EarlyStopping(config.stop, self.stopper)
        self.trigger = CheckpointTrigger(config.checkpoint, worker.heartbeat, clock, coordinator, signals)
        self.progress = Progress(worker.rank == 0 and not (self.trial or self.trainer), self.metrics.latest)
        self.cleanup.callback(self.progress.close)
        self.sources = Sources(
            config.data,
            self.sizes.batch_size,
            min(limits) if limits else self.sizes.micro_batch_size,
            self.seeder.seed,
            self.topology.data_shard,
            worker,
            self.sync,
            is_asynchronous,
            shares,
        )

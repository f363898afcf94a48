"""Starting the parts of a run, in order."""

import contextlib
import gc
import itertools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.autotune.baseline import measure_baseline
from paceline.autotune.in_trial import feed_for_calibration, sizes_in
from paceline.autotune.sizes import BatchSizer, Sizes
from paceline.autotune.trial import Trial, own_command
from paceline.checkpoint.opening import Folder, open_folder
from paceline.checkpoint.shelf import Manifest
from paceline.checkpoint.weights import save_weights
from paceline.checkpointer import Checkpointer
from paceline.config import Config, flatten, for_trial, to_mapping
from paceline.data.randomness import part_ways, seed_all
from paceline.data.sources import Sources
from paceline.distributed.agreement import require_same
from paceline.distributed.world import World
from paceline.memory.monitor import MemoryMonitor
from paceline.preemption import Preemption
from paceline.recompute.budget import Budget, Trainee
from paceline.recompute.plan_cache import PlanCache
from paceline.records.folder import BEST_FILE, BUDGET_FILE
from paceline.records.memory import Finding
from paceline.records.snapshot import Baseline, Snapshot
from paceline.report.progress import Progress
from paceline.report.writer import RunWriter
from paceline.run_state import RunState
from paceline.settings import AUTO
from paceline.sync.asynchronous import AsyncController
from paceline.sync.borrowing import Lender
from paceline.sync.collectives import Collectives
from paceline.sync.controller import Controller
from paceline.sync.footprint import sync_bytes_of
from paceline.sync.overlap import OverlappedController
from paceline.sync.pausing import Pausing
from paceline.sync.rule import SyncRule
from paceline.train.best import Best
from paceline.train.evaluation import Evaluator
from paceline.train.loop import Loop
from paceline.train.metrics import Metrics
from paceline.train.pauses import Pauses
from paceline.train.precision import Scaler, autocast_for
from paceline.train.retrying import Retrier
from paceline.train.step import Stepper, StepSettings
from paceline.train.timetable import Timetable

log = logging.getLogger(__name__)

_runs_in_process = itertools.count()
# A run that ends soon has still told of its first steps.
_STEPS_TO_PUBLISH = (1, 3)
_TRIAL_EVALUATION_BATCHES = 4


@dataclass(frozen=True)
class Origin:
    """Where a run came from: the whole config with the user's own keys, and a command that repeats it."""

    mapping: Mapping[str, Any]
    command: Sequence[str] | None


class Parts:
    folder: Folder
    results: RunWriter
    memory: MemoryMonitor
    controller: Controller
    collectives: Collectives
    scaler: Scaler
    best: Best
    sizes: Sizes
    sources: Sources
    metrics: Metrics
    loop: Loop
    evaluator: Evaluator
    stepper: Stepper
    checkpointer: Checkpointer

    def __init__(self, config: Config, origin: Origin | None) -> None:
        self.trial = Trial.of_this_process()
        self.config = for_trial(config, self.trial) if self.trial else replace(config)
        self.is_calibration = self.trial is not None and self.trial.purpose == "calibration"
        self._asked = config
        self.model: nn.Module | None = None
        self.world = World(self.config.timeout_s)
        self.preemption = Preemption(self.world)
        self._number = next(_runs_in_process)
        # A trial ends in its script's first run, so it cannot stand for a later one.
        self._origin = origin or Origin({}, own_command() if self._number == 0 else None)
        self._baseline: Baseline | None = None
        self._findings: list[Finding] = []
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.world.close)

    def start(self) -> None:
        config, world, trial = self.config, self.world, self.trial
        if trial:
            trial.end_with_parent()
        if self._number and torch.cuda.is_initialized():
            gc.collect()  # An earlier run's parts refer to each other, and so keep its model on the GPU.
        world.connect()
        if not trial:
            self.preemption.signals.listen()
            self._cleanup.callback(self.preemption.signals.close)
        mapping = _merged(self._origin.mapping, to_mapping(config))
        # Rank 0's folder counts, so a name with the time in it may differ.
        settings = dict(sorted(flatten(mapping | {"run_dir": None}).items()))
        require_same(world.gather(settings), "configs", "Start every rank with the same files and overrides.")
        world.choose_device(config.device, config.backend)
        self._settings = texts = {key: str(value) for key, value in settings.items()}
        self.folder = folder = open_folder(
            world, config.run_dir, texts, config.checkpoint.is_on, self._number, self._cleanup
        )
        self.results = results = RunWriter(world, folder.path, self._cleanup)
        results.write_config(mapping)
        log.info("Rank %d of %d trains on %s.", world.rank, world.size, world.device)
        for warning in folder.warnings if world.rank == 0 else ():
            log.warning("%s", warning)
        saved = folder.checkpoint.manifest if folder.checkpoint else None
        self._measure(settings, saved)
        self._first_world_size = (saved and saved.first_world_size) or world.size
        self.timetable = Timetable(
            saved.steps_per_epoch if saved and self._first_world_size != world.size else ()
        )
        sizes, data = self.sizes, config.data

        self.memory = memory = MemoryMonitor(config.memory, world.device, world.rank, world.ranks_on_device)
        self._cleanup.callback(memory.close)
        world.bind_device()
        memory.bound()
        world.open_default_group(uses_all_to_all=config.sync.compress != "none")
        self.metrics = Metrics(results.metrics.write)
        self.metrics.is_muted = saved is not None
        self.controller = controller = _controller_for(config.sync)(
            config.sync, config.stop.max_steps, world, memory.syncing, self.metrics.log
        )
        self._cleanup.callback(controller.release)
        memory.connected()

        self.collectives = Collectives(world, controller.meetings)
        self.autocast = autocast_for(config.precision, world.device)
        self.scaler = Scaler(world.device, enabled=config.precision == "fp16")
        self.best = Best(config.stop, lambda: self.save_model(BEST_FILE), controller.stopping.request)
        progress = Progress(world.rank == 0 and not trial, self.metrics.latest)
        self._cleanup.callback(progress.close)
        self.sources = Sources(
            data,
            sizes.batch_size,
            sizes.micro_batch_size,
            config.seed,
            world,
            controller.open_queue,
            config.sync.asynchronous,
        )
        most_batches = _TRIAL_EVALUATION_BATCHES if trial else None
        signals = self.preemption.signals
        self._pausing = Pausing(
            config.checkpoint, world, controller.clock, controller.meetings, lambda: signals.received
        )
        saves_at_end = config.checkpoint.is_on or saved is not None
        pauses = Pauses(world, controller, self._pausing, self.sources, saves_at_end)
        self._cleanup.callback(pauses.close)
        self.loop = self.preemption.loop = Loop(
            world,
            controller,
            self.sources,
            pauses,
            memory,
            progress,
            trial.purpose if trial else None,
            self._after_iteration,
        )
        self.evaluator = Evaluator(
            world, controller, self.sources, progress, self.autocast, self.best, pauses, most_batches
        )
        memory.introduce(world.gather)
        results.publish(self.snapshot)
        world.gather(None)  # No rank's script starts if another's settings cannot be met.
        seed_all(config.seed)

    def _measure(self, settings: Mapping[str, Any], saved: Manifest | None) -> None:
        """The sizes and the baseline, which a checkpoint may already have."""
        config, world, command, run_dir = self.config, self.world, self._origin.command, self.folder.path
        batch_size, micro_size = config.data.batch_size, config.data.micro_batch_size
        if saved:
            was_found = micro_size == AUTO == saved.settings["data.micro_batch_size"]
            batch_size, micro_size = saved.batch_size, saved.micro_batch_size if was_found else micro_size
        if self.trial:
            self.sizes = sizes_in(self.trial, config.data)
        else:
            sizer = BatchSizer(world, command, run_dir, config.memory, config.sync)
            self.sizes = sizer.settle(batch_size, micro_size, settings)
        if config.memory.baseline and saved and saved.baseline:
            self._baseline = saved.baseline
        elif config.memory.baseline:
            alone = Trial("baseline", self.sizes.batch_size, self.sizes.micro_batch_size)
            self._baseline, self._findings = measure_baseline(world, command, alone, run_dir)

    def attach(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        stateful: Mapping[str, Any],
        preempt: Callable[[str], None],
    ) -> None:
        config, loop = self.config, self.loop
        settings = StepSettings(
            config.precision, config.clip_norm, self.sizes.micro_batch_size, config.memory.budget
        )
        settings.timetable = self.timetable
        if config.data.micro_batch_size == AUTO:
            settings.retrier = Retrier(self.world.device, retries=self.trial is None)
        self.stepper = Stepper(
            settings, optimizers, stateful, self.controller, self.autocast, self.scaler, loop
        )
        self.memory.attach(model, optimizers, self.controller.held_bytes, self.metrics.count_on_device)
        lender = Lender(self.world.device, self.stepper.spent_parameters, self.memory.budget_bytes)
        self.controller.attach(model, optimizers, self.stepper.followers, lender)
        self.sources.attach(model, is_trial=self.trial is not None)
        hooks = loop.watch(optimizers) + self.stepper.watch()
        if self.memory.budget_bytes or self.is_calibration:
            loop.budget = budget = self._budget_for(model, optimizers)
            hooks += budget.watch()
            self._cleanup.callback(budget.end_step, has_failed=True)
        self.results.publish(self.snapshot)
        for hook in hooks:
            self._cleanup.callback(hook.remove)
        if self.trial and self.is_calibration:
            asked = flatten(_merged(self._origin.mapping, to_mapping(self._asked)))
            feed_for_calibration(
                self.trial,
                self.world.device,
                self.memory,
                budget,
                loop,
                self.stepper,
                self.sources,
                stateful,
                asked,
                takes_overrides=bool(self._origin.mapping),
            )
        part_ways(self.config.seed, self.world.rank)
        world, sizes = self.world, self.sizes
        state = RunState(
            world, self.controller, loop, self.stepper, self.best, self.metrics, model, optimizers, stateful
        )
        manifest = Manifest(
            0,
            world.size,
            sizes.batch_size,
            sizes.micro_batch_size,
            self._settings,
            baseline=self._baseline,
            steps_per_epoch=self.timetable.answers,
            first_world_size=self._first_world_size,
        )
        self.checkpointer = Checkpointer(config, self.folder, state, self._pausing, manifest, preempt)
        self._cleanup.callback(self.checkpointer.close)
        self.checkpointer.resume()
        self.model = model

    def _budget_for(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> Budget:
        world, memory, held_bytes = self.world, self.memory, self.controller.held_bytes
        ranks = self.trial.ranks if self.trial else world.size
        expected_bytes = sync_bytes_of(self._asked.sync, model, ranks, world.device.type) if ranks else 0

        def uncounted_sync_bytes() -> int:
            return max(expected_bytes, held_bytes()) - (held_bytes() if world.device.type == "cuda" else 0)

        size_bytes = sys.maxsize if self.is_calibration else memory.budget_bytes or 0
        plans = PlanCache(size_bytes, world, self.results.dir / BUDGET_FILE)
        trainee = Trainee(model, optimizers, uncounted_sync_bytes)
        budget = Budget(
            f"memory.budget={self._asked.memory.budget}", size_bytes, world.device, trainee, memory, plans
        )
        budget.is_idle = self.is_calibration
        return budget

    def _after_iteration(self) -> None:
        if self.trial:
            self.trial.show_progress()
        else:
            self.results.publish(self.snapshot, now=self.controller.clock.steps in _STEPS_TO_PUBLISH)

    def snapshot(self) -> Snapshot:
        memory, controller, budget = self.memory, self.controller, self.loop.budget
        return Snapshot(
            device=self.world.device.type,
            world_size=self.world.size,
            memory=replace(
                memory.record(),
                recomputation=budget.plans.choices() if budget else [],
                sync_parts={name: size for name, size in controller.held().items() if size},
            ),
            parameter_bytes=memory.parameter_bytes,
            baseline=self._baseline,
            findings=self._findings + memory.findings(),
            timeline=memory.timeline(),
            curves=self.metrics.curves(),
            pace=self.loop.stopwatch.pace(),
            steps=controller.clock.steps,
            syncs=controller.syncs,
            sync_every=None if controller.period.is_probing else controller.period.steps,
            batch_size=self.sources.batch_size,
            micro_batch_size=self.sizes.micro_batch_size,
            trials=self.sizes.trials,
            best_score=self.best.score,
            best_step=self.best.step,
        )

    def close(self) -> None:
        self._cleanup.close()

    def save_model(self, name: str) -> None:
        if self.model is not None and self.world.rank == 0:
            save_weights(self.model, self.results.dir / name)


def _controller_for(rule: SyncRule) -> type[Controller]:
    return (
        AsyncController if rule.asynchronous else OverlappedController if rule.overlap_steps else Controller
    )


def _merged(users: Mapping[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    return {**users, **ours, "data": {**users.get("data", {}), **ours["data"]}}

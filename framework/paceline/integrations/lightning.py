"""A Lightning strategy, with Paceline in the place of DistributedDataParallel."""

import contextlib
import signal
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor

from paceline.autotune.trial import Trial
from paceline.checkpoint.torch_state import StateLoader
from paceline.config import Config
from paceline.data.randomness import random_state, set_random_state
from paceline.errors import ConfigError, Preempted
from paceline.integrations.driver import TrainerDriver, check_config
from paceline.integrations.rank_state import Packed, pack, unpack
from paceline.runtime.startup import ForeignTrainer
from paceline.sync.rules import sends_gradients

__all__ = ["PacelineStrategy"]

_OWN_SETTINGS = {
    "precision": 'Trainer(precision="bf16-mixed")',
    "clip_norm": "Trainer(gradient_clip_val=...)",
    "data.micro_batch_size": "Trainer(accumulate_grad_batches=...)",
    "checkpoint": "a ModelCheckpoint",
    "stop": "Trainer(max_steps=...) or EarlyStopping",
    "seed": "seed_everything",
    "data": "the DataLoader's own arguments",
}
_BATCH_FIX = "Halve the loader's batch_size and double accumulate_grad_batches, until the step fits."
_COLLECTIVE_FIX = "In training_step, log without sync_dist=True, or with on_step=False."
# Those of DDPStrategy's that concern no wrapper. Paceline finds unused parameters in any case.
_OPTIONS = {"accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"}
_OPTIONS |= {"process_group_backend", "timeout", "start_method", "find_unused_parameters"}
_KEY = "paceline"
_SKIPPED_VALIDATION = (
    "This checkpoint was saved just before a validation, which Lightning skips on a resume. So later steps "
    "draw other random numbers than in an unbroken run. To save after it, leave out every_n_train_steps."
)


class PacelineStrategy(DDPStrategy):
    """Syncs the ranks and reports their memory as `config` says. It starts them as DDPStrategy does."""

    def __init__(self, config: Config | None = None, **options: Any) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise ConfigError(
                f"PacelineStrategy has no DistributedDataParallel to give {unknown[0]} to. Leave it out, and "
                "choose the sync in Config(sync=...)."
            )
        self._config = check_config(config, _OWN_SETTINGS)
        self._is_trial = Trial.of_this_process() is not None
        super().__init__(**options)
        self._driver: TrainerDriver | None = None
        self._is_accumulating = False
        # Each rank's state from the checkpoint to resume, and this rank's generators until they are restored.
        self._saved: list[Packed] | None = None
        self._saved_random: Any = None
        # This rank's state at the end of the last fit, and the trainer's step there.
        self._last: tuple[Packed, int] | None = None
        self._host_group: Any = None
        self._signals: _Signals | None = None

    # ---- Setting up

    def set_world_ranks(self) -> None:
        if self._is_trial and self.parallel_devices:
            self.parallel_devices, self.num_nodes = self.parallel_devices[:1], 1
            self.cluster_environment = LightningEnvironment()
        super().set_world_ranks()

    def setup_environment(self) -> None:
        if self._is_trial:
            trainer = self._trainer
            trainer.loggers = []
            trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Checkpoint)]
            trainer.limit_val_batches = min(trainer.limit_val_batches, 2)
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        super().setup_environment()

    def configure_ddp(self) -> None:
        """Wrap nothing, and add the callback that starts and ends the run."""
        self._saved = self._saved_random = None
        self._signals = _Signals(self._trainer)
        self._trainer.callbacks.insert(0, _Callback(self))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._saved = list(checkpoint.get(_KEY, ()))
        if len(self._saved) == self.world_size:
            saved = unpack(self._saved[self.global_rank]["random"])
            self._saved_random = StateLoader(self.root_device, "the checkpoint").loaded(saved)

    def process_dataloader(self, dataloader: object) -> object:
        if self._trainer.training and self._saved is not None:
            loop = self._trainer.fit_loop
            is_over, epochs = loop.epoch_loop.batch_progress.is_last_batch, loop.epoch_progress.current
            # Lightning starts the loader before it tells the sampler of the epoch.
            _set_sampler_epoch(dataloader, epochs.started if is_over else epochs.processed)
            # A loader draws a seed as it starts, which an unbroken run does only after an epoch's checkpoint.
            if is_over:
                self._restore_generators()
            else:
                loop.epoch_loop._on_before_fetch = self._before_fetch
        return dataloader

    def on_train_start(self) -> None:
        # A tuner replaces the callbacks.
        if self._driver is None:
            self._trainer.callbacks.insert(0, callback := _Callback(self))
            callback.on_train_start(self._trainer, self.lightning_module)

    # ---- A step

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        assert self._driver is not None
        is_automatic = self._trainer.lightning_module.automatic_optimization
        # Under manual optimization, the step has its backward passes inside it.
        with self._driver.forward() if is_automatic else contextlib.nullcontext():
            return super().training_step(*arguments, **options)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def backward(self, closure_loss: Tensor, optimizer: Any, *arguments: Any, **options: Any) -> Tensor:
        """Run backward. The gradients are synced by the time that `on_after_backward` sees them."""
        if self._driver is None:
            return super().backward(closure_loss, optimizer, *arguments, **options)
        plugin, module = self.precision_plugin, self._trainer.lightning_module
        closure_loss = plugin.pre_backward(closure_loss, module)
        with self._driver.backward(closure_loss, is_last=not self._is_accumulating):
            plugin.backward(closure_loss, module, optimizer, *arguments, **options)
        return plugin.post_backward(closure_loss, module)

    def on_validation_end(self) -> None:
        if self._driver:
            self._driver.leave_consensus()

    # ---- Checkpoints, and the end

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Save the consensus model, to whose tensors `checkpoint` refers, and every rank's own state."""
        driver, is_whole = self._driver, "optimizer_states" in checkpoint
        context: contextlib.AbstractContextManager[Packed | None] = contextlib.nullcontext()
        if driver:
            context = driver.checkpointing(self._scaled()) if is_whole else driver.consensus()
        elif is_whole and self._last and self._last[1] == checkpoint["global_step"]:
            context = contextlib.nullcontext(self._last[0])
        with context as state:
            states = {_KEY: self._gather(self._beside_lightnings() | state)} if state else {}
            super().save_checkpoint(checkpoint | states, filepath, storage_options)

    def on_train_end(self) -> None:
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        self._close(Preempted("SIGTERM") if isinstance(exception, SIGTERMException) else exception)

    def teardown(self) -> None:
        self._close()
        if self._signals:
            self._signals.close()
            self._signals = None
        super().teardown()

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _start(self) -> TrainerDriver:
        trainer, scaler = self._trainer, getattr(self.precision_plugin, "scaler", None)
        is_local = "://" not in trainer.default_root_dir
        facts = ForeignTrainer(
            scaler is not None, Path(trainer.default_root_dir if is_local else "", "paceline"), _BATCH_FIX
        )
        # Lightning itself starts ranks by running this command again.
        is_script = self._start_method == "popen" and sys.orig_argv[1:] and sys.argv[0] not in ("", "-")
        command = [sys.executable, *sys.orig_argv[1:]] if is_script else None
        self._last = None
        self._driver = driver = TrainerDriver(self._config, facts, command, self.root_device)
        driver.attach(trainer.lightning_module, self.optimizers, _COLLECTIVE_FIX)
        saved, self._saved = self._saved, None
        if saved is not None:
            driver.restore(dict(enumerate(saved)).get, trainer.global_step, self._scaled())
        if saved and len(saved) == self.world_size:
            own = saved[self.global_rank]
            states = unpack(own["averages"]) if "averages" in own else ()
            for model, state in zip(self._averaged_models(), states, strict=False):
                model.load_state_dict(StateLoader(self.root_device, "the checkpoint").loaded(state))
            if own.get("skips_validation"):
                driver.warn_of_inexact_resume(_SKIPPED_VALIDATION)
        return driver

    def _scaled(self) -> list[Any]:
        return [scaler] if (scaler := getattr(self.precision_plugin, "scaler", None)) else []

    def _beside_lightnings(self) -> Packed:
        """Return what Lightning does not save of this rank: its generators, and its averaged weights."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        is_in_batch = loop.batch_progress.total.completed < loop.batch_progress.total.processed
        return {
            "random": pack(random_state(self.root_device)),
            "averages": pack([each.state_dict() for each in self._averaged_models()]),
            "skips_validation": is_in_batch and loop._should_check_val_fx(trainer.fit_loop._data_fetcher),
        }

    def _averaged_models(self) -> list[Any]:
        """Return the models of `WeightAveraging` and its like, where each rank has its own."""
        models = [getattr(each, "_average_model", None) for each in self._trainer.callbacks]
        return [] if sends_gradients(self._config.sync) else [each for each in models if each is not None]

    def _before_fetch(self) -> None:
        """Restore the generators, from which the data set may draw for the first batch."""
        self._restore_generators()
        type(loop := self._trainer.fit_loop.epoch_loop)._on_before_fetch(loop)

    def _restore_generators(self) -> None:
        if self._saved_random:
            set_random_state(self._saved_random, self.root_device)
            self._saved_random = None

    def _gather(self, state: Packed) -> list[Any]:
        """Return every rank's state on rank 0. NCCL would pass it through the GPUs."""
        if self.world_size == 1:
            return [state]
        if self._host_group is None and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo")
        states: list[Any] = [None] * self.world_size
        dist.gather_object(state, states if self.is_global_zero else None, group=self._host_group)
        return states

    def _close(self, error: BaseException | None = None) -> None:
        driver, self._driver = self._driver, None
        if self._signals:
            self._trainer.callbacks = [
                each for each in self._trainer.callbacks if type(each) is not _Callback
            ]
        if driver:
            if driver.last_state and error is None:
                self._last = driver.last_state | self._beside_lightnings(), self._trainer.global_step
            driver.close(error)


class _Signals:
    """Holds back Lightning's SIGTERM and SLURM's warning, until the ranks have agreed on a step for them.

    Lightning's own handlers make collectives wherever they interrupt a rank, and it broadcasts in every step.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector
        self._requeue = self._connector._slurm_sigusr_handler_fn
        self._received: set[int] = set()
        self._replaced = [
            (self._connector, "_sigterm_notifier_fn", self._note),
            (self._connector, "_slurm_sigusr_handler_fn", self._note),
            (trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
        ]
        for owner, name, method in self._replaced:
            setattr(owner, name, method)

    def after_step(self, driver: TrainerDriver) -> None:
        if driver.agree_to_end(bool(self._received)):
            if warning := set().union(*driver.run.gather(self._received)) - {signal.SIGTERM}:
                self._requeue(warning.pop(), None)
            self._connector.received_sigterm = True

    def close(self) -> None:
        for owner, name, _ in self._replaced:
            vars(owner).pop(name, None)

    def _note(self, number: int, frame: object) -> None:
        # The ranks that Lightning has started get no SIGTERM of their own.
        if number == signal.SIGTERM and not self._received:
            self._trainer.strategy.launcher.kill(number)
        self._received.add(number)


class _Callback(Callback):
    """Tells the driver where training and its steps begin and end. It comes before the script's own."""

    def __init__(self, strategy: PacelineStrategy) -> None:
        self._strategy, self._step = strategy, 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._driver, self._step = self._strategy._start(), trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._strategy._restore_generators()
        self._driver.begin_batch(batch)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if pl_module.automatic_optimization:
            self._driver.sync_gradients()  # A step that returns None has no backward pass.
        self._driver.begin_update()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning does not count the steps of an optimizer without its own wrapper.
        if trainer.global_step == self._step and not self._driver.has_optimized:
            return
        self._step, driver = trainer.global_step, self._driver
        if isinstance(outputs, Mapping) and isinstance(loss := outputs.get("loss"), Tensor):
            # Lightning has divided it for the accumulation.
            driver.run.log(loss=loss.detach().mean() * trainer.accumulate_grad_batches)
        driver.end_step()
        # The last validation and checkpoint then have the final model.
        is_last_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        if 0 < trainer.max_steps <= self._step or (
            is_last_epoch and trainer.current_epoch + 1 == trainer.max_epochs
        ):
            self.on_train_end(trainer, pl_module)
        elif self._strategy._signals:
            self._strategy._signals.after_step(driver)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._strategy._driver:
            self._driver.enter_consensus()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.finish(keeps_state=True, scaled=self._strategy._scaled())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Only at a SIGTERM do all ranks come here, so that another callback can still save their state.
        if not isinstance(exception, SIGTERMException):
            self._strategy._close(exception)

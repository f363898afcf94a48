"""Hugging Face's Trainer, with Paceline in the place of DistributedDataParallel."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.data import IterableDataset

from paceline.autotune.trial import Trial, own_command
from paceline.config import Config
from paceline.distributed.launch import Launch
from paceline.errors import ConfigError, PacelineError
from paceline.integrations.driver import TrainerDriver, check_config
from paceline.integrations.rank_state import Packed
from paceline.runtime.startup import ForeignTrainer
from paceline.sync.rules import Gradient, sends_gradients

__all__ = ["PacelineTrainer", "PacelineTrainerMixin"]

_OWN_SETTINGS = {
    "precision": "TrainingArguments(bf16=True) or fp16=True",
    "clip_norm": "TrainingArguments(max_grad_norm=...)",
    "data.micro_batch_size": "TrainingArguments(gradient_accumulation_steps=...)",
    "checkpoint": "TrainingArguments(save_steps=...)",
    "stop": "TrainingArguments(max_steps=...) or EarlyStoppingCallback",
    "seed": "TrainingArguments(seed=...)",
    "data": "TrainingArguments(per_device_train_batch_size=...) and its dataloader settings",
}
_BATCH_FIX = "Halve per_device_train_batch_size and double gradient_accumulation_steps, until the step fits."
_COLLECTIVE_FIX = (
    "Raise logging_steps, unset include_num_input_tokens_seen, and for a stream set "
    'accelerator_config={"dispatch_batches": False}.'
)


class PacelineTrainerMixin:
    """Gives any subclass of Trainer a `paceline_config`. List it first among the bases.

    `class MyTrainer(PacelineTrainerMixin, Seq2SeqTrainer): ...`
    """

    args: Any
    accelerator: Any
    _driver: TrainerDriver | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(PacelineTrainerMixin)]:
            raise PacelineError(
                f"{cls.__name__} lists PacelineTrainerMixin after its Trainer, where it would do nothing. "
                f"Write `class {cls.__name__}(PacelineTrainerMixin, ...)`."
            )

    def __init__(self, *arguments: Any, paceline_config: Config | None = None, **options: Any) -> None:
        self.paceline_config = check_config(paceline_config, _OWN_SETTINGS)
        super().__init__(*arguments, **options)
        if Trial.of_this_process():
            _become_a_trial(self)
        _check_arguments(self)

    def create_accelerator_and_postprocess(self) -> None:
        self._trainer.create_accelerator_and_postprocess()
        # That mode gives the model its autocast and its compilation, and no wrapper.
        self.accelerator.prepare_model = partial(self.accelerator.prepare_model, evaluation_mode=True)

    def get_train_dataloader(self) -> Any:
        """Return the loader. Under a periodic rule each rank reads a stream itself, and waits for none."""
        settings, data = self.accelerator.dataloader_config, getattr(self, "train_dataset", None)
        # Accelerate would divide a stream unevenly if it had a shard for each rank.
        is_even = isinstance(data, IterableDataset) and getattr(data, "n_shards", 1) < self.args.world_size
        reads_alone = settings.dispatch_batches is None and not isinstance(
            self.paceline_config.sync, Gradient
        )
        with _setting(settings, "dispatch_batches", False, is_even and reads_alone):
            return self._trainer.get_train_dataloader()

    def train(self, *arguments: Any, **options: Any) -> Any:
        facts = ForeignTrainer(
            self.accelerator.scaler is not None, Path(self.args.output_dir, "paceline"), _BATCH_FIX
        )
        self._driver = driver = TrainerDriver(self.paceline_config, facts, own_command(), self.args.device)
        self._checkpoint: str | None = None
        callbacks = vars(self)["callback_handler"].callbacks
        # It comes first, so that the script's own callbacks see each step's sync.
        callbacks.insert(0, callback := _Callback(self, driver))
        try:
            with _setting(self.accelerator, "backward", partial(self._backward, self.accelerator.backward)):
                output = self._trainer.train(*arguments, **options)
        except BaseException as error:
            driver.close(error)
            raise
        finally:
            self._driver = None
            vars(self)["callback_handler"].remove_callback(callback)
        driver.close()
        return output

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        with self._training_alone():
            return self._trainer.get_batch_samples(*arguments, **options)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        if driver := self._attached:
            driver.begin_batch(inputs)
        with self._training_alone():
            loss = self._trainer.training_step(model, inputs, *arguments, **options)
        if driver and self.accelerator.sync_gradients:
            driver.sync_gradients()
        return loss

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        budget = self._attached.forward() if self._attached else contextlib.nullcontext()
        with budget, self._trainer.compute_loss_context_manager():
            yield

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._consensus():
            return self._trainer.evaluate(*arguments, **options)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        with self._consensus():
            return self._trainer.predict(*arguments, **options)

    def save_model(self, *arguments: Any, **options: Any) -> None:
        # With equal weights, rank 0 may save alone, as it may under DistributedDataParallel.
        is_alike = self._attached is not None and self._attached.is_in_lockstep
        with contextlib.nullcontext() if is_alike else self._consensus():
            self._trainer.save_model(*arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (driver := self._attached) is None or self.args.save_only_model:
            self._trainer._save_checkpoint(model, trial)
            return
        folder = Path(self._trainer._get_output_dir(trial), f"checkpoint-{vars(self)['state'].global_step}")
        with driver.checkpointing(self._scaled()) as state:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(state, _file_in(folder, driver.run.rank))
            # The trainer's last file marks a whole checkpoint, so every rank's must come before it.
            driver.run.gather(None)
            self._trainer._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._checkpoint = checkpoint
        self._trainer._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        if self._attached:
            self._attached.finish(keeps_state=False)
        self._trainer._load_best_model()

    @property
    def _trainer(self) -> Any:
        """The Trainer that comes after this class among the bases."""
        return super()

    @property
    def _attached(self) -> TrainerDriver | None:
        return self._driver if self._driver and self._driver.is_attached else None

    def _scaled(self) -> list[Any]:
        scaler = self.accelerator.scaler
        return [] if scaler is None else [scaler, vars(self)["lr_scheduler"]]

    def _consensus(self) -> contextlib.AbstractContextManager[None]:
        return self._attached.consensus() if self._attached else contextlib.nullcontext()

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        assert self._driver is not None
        with self._driver.backward(loss, is_last=self.accelerator.sync_gradients):
            backward(loss, **options)

    @contextlib.contextmanager
    def _training_alone(self) -> Iterator[None]:
        """Take the trainer's collectives out of a step that has no sync: its token count, and its metrics."""
        is_alone = self._attached is not None and not self._attached.is_in_lockstep
        gather = partial(_as_if_gathered, self.accelerator.gather_for_metrics, self.args.world_size)
        with (
            _setting(self.args, "average_tokens_across_devices", False, is_alone),
            _setting(self.accelerator, "gather_for_metrics", gather, is_alone),
        ):
            yield


class PacelineTrainer(PacelineTrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """A Trainer that syncs its ranks and reports their memory as `paceline_config` says."""


class _Callback(transformers.TrainerCallback):
    """Tells the driver where training and each of its steps begin and end."""

    def __init__(self, trainer: Any, driver: TrainerDriver) -> None:
        self._trainer, self._driver = trainer, driver

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        while type(optimizer).__name__ == "AcceleratedOptimizer":
            optimizer = optimizer.optimizer
        self._driver.attach(trainer.model, [optimizer], _COLLECTIVE_FIX)
        if trainer._checkpoint:
            self._driver.restore(partial(_read, trainer._checkpoint), state.global_step, trainer._scaled())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_step()
        # The last evaluation and checkpoint then have the final model.
        if state.global_step >= state.max_steps:
            saves_state = args.save_strategy != "no" and not args.save_only_model
            self._driver.finish(saves_state, self._trainer._scaled())

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._driver.run.log(
            {name: each for name, each in given["logs"].items() if isinstance(each, int | float)}
        )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.finish(keeps_state=False)


def _check_arguments(trainer: Any) -> None:
    args, ranks, optimizer = trainer.args, Launch.read().size, str(trainer.args.optim).lower()
    problems = {
        "DeepSpeed or FSDP shards the model and syncs it itself. Leave out deepspeed and fsdp, or use the "
        "plain Trainer.": trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled,
        "Paceline syncs whole copies of a model, each on one device. Leave out parallelism_config and "
        "device_map.": trainer.is_model_parallel or args.parallelism_config is not None,
        "auto_find_batch_size starts training again on the rank that runs out of memory, while the others "
        "wait. Set per_device_train_batch_size yourself.": args.auto_find_batch_size,
        f"optim={optimizer} steps during backward, before gradients can be synced. Choose another "
        "optimizer.": "lomo" in optimizer or "layerwise" in optimizer,
        "enable_jit_checkpoint saves at whichever step each rank has reached, which differs under a periodic "
        "rule. Set save_steps, or sync=gradient.": getattr(args, "enable_jit_checkpoint", False)
        and ranks > 1
        and not sends_gradients(trainer.paceline_config.sync),
        f"This process sees {args.n_gpu} GPUs, so Trainer would use DataParallel. Start the script with "
        "`torchrun --nproc-per-node gpu`, or choose one GPU with CUDA_VISIBLE_DEVICES.": args.n_gpu > 1,
        f"The job has {ranks} ranks, but Trainer has not connected them, so each would train on all of the "
        'data. On the CPU, set use_cpu=True and ddp_backend="gloo".': args.world_size != ranks,
    }
    if problem := next((text for text, is_found in problems.items() if is_found), None):
        raise ConfigError(problem)


def _become_a_trial(trainer: Any) -> None:
    """Train on one device, and leave the real run's files and trackers alone."""
    args, handler = trainer.args, trainer.callback_handler
    args._n_gpu = min(args.n_gpu, 1)
    trainer._train_batch_size = args.train_batch_size
    args.eval_strategy = args.save_strategy = "no"
    args.eval_on_start = args.load_best_model_at_end = args.push_to_hub = False
    handler.callbacks = [
        each
        for each in handler.callbacks
        if not type(each).__module__.startswith("transformers.integrations")
    ]


def _file_in(checkpoint: str | Path, rank: int) -> Path:
    return Path(checkpoint, f"paceline_state_{rank}.pt")


def _read(checkpoint: str, rank: int) -> Packed | None:
    if not (path := _file_in(checkpoint, rank)).exists():
        return None
    try:
        return dict(torch.load(path, mmap=True, weights_only=True))
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise PacelineError(
            f"{path} is damaged. Restore it from a copy, or resume from an earlier checkpoint."
        ) from error


def _as_if_gathered(gather: Callable[..., Any], ranks: int, value: Any, *others: Any, **options: Any) -> Any:
    """Return what the gather would if every rank had this one's tensor."""
    if not isinstance(value, Tensor) or ranks == 1:
        return gather(value, *others, **options)
    return torch.cat([torch.atleast_1d(value)] * ranks)


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: Any, is_wanted: bool = True) -> Iterator[None]:
    """Give an object's attribute another value inside the block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes.update({name: value} if is_wanted else {})
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)

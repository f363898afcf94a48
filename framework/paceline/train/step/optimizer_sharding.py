"""Gives each optimizer its shard and hooks its step, for `memory.shard` and `memory.offload_optimizer`."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import disable_dynamo, make_innermost, pre_hooks_of, step_without_hooks
from paceline.distributed.group import Group
from paceline.errors import ConfigError, PacelineError
from paceline.memory.config import MemoryConfig
from paceline.optimizer.shard import SHARDS, OptimizerShard, partition
from paceline.optimizer.traits import Traits, traits_of
from paceline.sync.engine import SyncEngine
from paceline.sync.rules import SyncRule, sends_gradients, sums_gradients
from paceline.sync.sharded_step import norm_of
from paceline.tensors import address_of, local_tensor, parameters_of
from paceline.train.step.gradient_sync import needs_closure
from paceline.train.step.precision import Scaler

log = logging.getLogger(__name__)

STATE_IS_A_SHARD = (
    "Under memory.shard, optimizer.state_dict() has only this rank's shard of the state, so a file that one "
    "rank saves cannot restore the optimizer. Set checkpoint.every or call run.save(), which save all shards."
)
_LEFT_SHARDED = (
    "This optimizer has only one rank's shard of its state, from a run under memory.shard on {} ranks. Make "
    "a new optimizer, or attach it to a run with the same ranks and memory settings."
)

_NO_OFFLOAD = "memory.offload_optimizer has no effect on the CPU, where the state is on the host anyway."
_ONLY_IN_RUN_STEP = (
    "Under memory.shard=gradients the parameters keep no gradients, so {} would clip or read none. Train "
    "with run.step and set clip_norm, or set memory.shard=optimizer."
)


def check_sharding(memory: MemoryConfig, rule: SyncRule, ranks: int, has_trainer: bool) -> None:
    """Refuse, at the start, the settings that `memory.shard` cannot work with."""
    if memory.shard == "none":
        return
    if has_trainer:
        problem = "a trainer's checkpoint has only rank 0's optimizer. Use memory.offload_optimizer=true"
    elif ranks == 1:
        return
    elif not sends_gradients(rule) and rule.island_size == 1:
        problem = (
            f"under sync={rule.name} each rank has gradients of its own, and so needs all of the optimizer. "
            "Set sync=gradient or sync.island_size, or use memory.offload_optimizer=true"
        )
    elif memory.shard == "gradients" and memory.budget is not None:
        problem = "memory.budget sends gradients only after backward. Set memory.shard=optimizer"
    elif memory.shard == "gradients" and sums_gradients(rule):
        problem = "sync.reduce=sum has no weights for its micro-batches. Set memory.shard=optimizer"
    else:
        return
    raise ConfigError(f"memory.shard={memory.shard} cannot work here, because {problem}.")


def check_fsdp(memory: MemoryConfig) -> None:
    """Refuse the settings that cannot work with a model under FSDP."""
    if memory.shard != "none":
        setting, fix = f"memory.shard={memory.shard}", "It shards the gradients and the optimizer itself."
    elif memory.offload_optimizer:
        setting, fix = (
            "memory.offload_optimizer=true",
            "Use larger islands, which divide the state among them.",
        )
    elif memory.budget is not None:
        setting, fix = f"memory.budget={memory.budget}", "Recompute with torch.utils.checkpoint."
    else:
        return
    raise ConfigError(f"{setting} cannot work with a model under FSDP, so leave it out. {fix}")


def prepare(optimizer: Optimizer, rank: int | None, ranks: int, device: torch.device, offloads: bool) -> None:
    """Give the optimizer that rank's shard, or the largest, unless it has it already or needs none."""
    _take_over(optimizer, ranks, offloads)
    if ranks == 1 and not offloads:
        return
    if optimizer not in SHARDS:
        traits = _require_traits(optimizer, ranks > 1, device, offloads)
        if rank is None:
            trained = [each for each in parameters_of(optimizer) if each.requires_grad]
            partition(trained, loads := [0] * ranks, traits.separates_rows)
            rank = loads.index(max(loads))
        SHARDS[optimizer] = OptimizerShard(rank, ranks, traits, device if offloads else None)
        SHARDS[optimizer].refresh(optimizer)
        optimizer.register_step_pre_hook(_before_step_outside_runs)
        optimizer.register_state_dict_pre_hook(_before_state_dict_outside_runs)
    SHARDS[optimizer].is_attached = True


class StateLoading:
    """Loads only this rank's shard in `optimizer.load_state_dict`, which would put all on the device."""

    _states: dict[Tensor, dict[str, Any]]

    def before(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        # torch itself refuses groups of other sizes.
        parameters = dict(zip(indices, SHARDS[optimizer].refresh(optimizer), strict=False))
        self._states = {parameters[key]: own for key, own in saved["state"].items() if key in parameters}
        return saved | {"state": {key: own for key, own in saved["state"].items() if key not in parameters}}

    def after(self, optimizer: Optimizer) -> None:
        states, self._states = self._states, {}
        SHARDS[optimizer].adopt_state(optimizer, states)
        for parameter in states.keys() & optimizer.state.keys():
            own = optimizer.state[parameter]
            # As torch has it.
            for key, value in own.items() if parameter.is_floating_point() else ():
                if isinstance(value, Tensor) and key != "step":
                    own[key] = value.to(parameter.dtype)


def _require_traits(optimizer: Optimizer, shards: bool, device: torch.device, offloads: bool) -> Traits:
    if needs_closure(optimizer):
        traits = Traits(obstacle="it calls a closure between its changes to the weights")
    elif offloads and any(group.get("capturable") for group in optimizer.param_groups):
        traits = Traits(obstacle="capturable=True needs the GPU")
    elif shards and hasattr(optimizer, "eval"):
        traits = Traits(obstacle="its eval() would move only this rank's shard of the weights")
    elif _have_common_memory(parameters_of(optimizer)):
        traits = Traits(obstacle="two of its parameters share memory")
    else:
        traits = traits_of(optimizer, torch.device("cpu") if offloads else device)
    if traits.obstacle or (shards and not traits.separates_tensors):
        keys = " and ".join(["memory.shard"] * shards + ["memory.offload_optimizer"] * offloads)
        cause = traits.obstacle or "its step on one tensor depends on the others, or on chance"
        raise ConfigError(
            f"{type(optimizer).__name__} cannot work with {keys}, because {cause}. Choose another optimizer, "
            "or leave that setting out."
        )
    return traits


def _take_over(optimizer: Optimizer, ranks: int, offloads: bool) -> None:
    """Undo an earlier run's offload, unless this run has the same settings."""
    if (shard := SHARDS.get(optimizer)) and (shard.ranks, shard.offloads) != (ranks, offloads):
        if shard.ranks > 1:
            raise PacelineError(_LEFT_SHARDED.format(shard.ranks))
        del SHARDS[optimizer]
        optimizer.load_state_dict(optimizer.state_dict())


def _before_step_outside_runs(optimizer: Optimizer, *_: object) -> None:
    if (shard := SHARDS.get(optimizer)) and not shard.is_attached:
        _take_over(optimizer, 1, offloads=False)


def _before_state_dict_outside_runs(optimizer: Optimizer) -> None:
    if (shard := SHARDS.get(optimizer)) and shard.ranks > 1 and not shard.is_attached:
        log.warning("%s", STATE_IS_A_SHARD)


def _have_common_memory(parameters: list[Tensor]) -> bool:
    dense = sorted(
        (each for each in set(parameters) if each.is_contiguous() and each.numel()), key=address_of
    )
    return any(address_of(one) + one.nbytes > address_of(other) for one, other in itertools.pairwise(dense))


class OptimizerSharding:
    """Makes each optimizer's `step()` work on this rank's shard, on the device or on the host.

    A trial has no peers. It stands for the rank with the largest shard among `ranks`, and leaves the other
    rows as they are.
    """

    def __init__(
        self,
        config: MemoryConfig,
        optimizers: Sequence[Optimizer],
        group: Group,
        ranks: int,
        sync: SyncEngine,
    ) -> None:
        self._group, self._sync = group, sync
        ranks = 1 if config.shard == "none" else ranks
        self._splits_state, self._is_trial = ranks > 1, ranks > group.size
        self.frees_gradients = ranks > 1 and config.shard == "gradients"
        offloads = config.offload_optimizer and group.device.type == "cuda"
        if config.offload_optimizer and not offloads:
            group.worker.findings.warn("unused_setting", _NO_OFFLOAD, "offload", on_all_ranks=True)
        for optimizer in optimizers:
            prepare(optimizer, None if self._is_trial else group.rank % ranks, ranks, group.device, offloads)
        self._optimizers = list(dict.fromkeys(optimizers)) if ranks > 1 or offloads else []
        self._hooks: list[tuple[Optimizer, Any, Any]] = []
        self._open_steps: dict[Optimizer, contextlib.ExitStack] = {}
        self._inner_steps = 0
        # In `update`: that it is running, and what the kept gradients have to be multiplied by.
        self._is_updating = False
        self._factor: Tensor | None = None

    def register_hooks(self) -> list[Any]:
        """Register the hooks on the optimizers. Return handles, each of which has `remove()`."""
        handles = []
        for each in self._optimizers:
            before = each.register_step_pre_hook(self._before_step)
            after = each.register_step_post_hook(self._after_step)
            self._hooks.append((each, before, after))
            loading = StateLoading()
            handles += [before, after, each.register_load_state_dict_pre_hook(loading.before)]
            handles.append(each.register_load_state_dict_post_hook(loading.after, prepend=True))
            if self._splits_state:
                handles.append(each.register_state_dict_pre_hook(self._warn_of_state_dict))
        self.begin_step()
        return handles

    def begin_step(self) -> None:
        """Keep these hooks next to the step, so that those which the script adds see the whole parameters."""
        if self._open_steps:
            raise PacelineError("A sharded or offloaded optimizer has failed in its step, and cannot go on.")
        for hooks in self._hooks:
            make_innermost(*hooks)

    @contextlib.contextmanager
    def around_backward(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """In a trial, free gradients as the exchange of a real run would."""
        with contextlib.ExitStack() as hooks:
            for optimizer in optimizers if self._is_trial and self.frees_gradients else ():
                keep = partial(_keep_gradient, SHARDS[optimizer])
                for each in SHARDS[optimizer].refresh(optimizer):
                    if each.requires_grad and len(optimizers) == 1:
                        hooks.callback(each.register_post_accumulate_grad_hook(keep).remove)
            yield

    def update(self, optimizers: list[Optimizer], scaler: Scaler, clip_norm: float | None) -> None:
        """Unscale, clip and step for `run.step`, where each rank has only its own rows' gradients."""
        for optimizer in optimizers:
            if any(not module.startswith("paceline.") for module in _modules_of_pre_hooks(optimizer)):
                raise PacelineError(_ONLY_IN_RUN_STEP.format("the script's hook before the optimizer's step"))
        if clip_norm is None and not scaler.is_enabled():
            self._step(optimizers, None)
        else:
            peers = self._sync.sharded_step
            norm = peers.gradient_norm(optimizers) if peers else norm_of(optimizers, self._group.device)
            scaler.step(cast(Optimizer, _ScaledNorm(norm, clip_norm, partial(self._step, optimizers))))
        for optimizer in optimizers:
            SHARDS[optimizer].drop_gradients()

    def require_run_step(self) -> None:
        if self.frees_gradients and not self._is_updating:
            raise PacelineError(_ONLY_IN_RUN_STEP.format("a loop's own code"))

    def saved_bytes(self) -> int | None:
        """Return how much less of the training state this rank's device holds than a lone device would."""
        if self._sync.fsdp:
            replica = self._sync.replica
            tensors = [*replica.parameters.values(), *replica.trained.values()]
            tensors += [
                each for one in replica.optimizers for own in one.state.values() for each in own.values()
            ]
            return sum(
                each.nbytes - local_tensor(each).nbytes for each in tensors if isinstance(each, Tensor)
            )
        saved = sum(
            SHARDS[each].saved_bytes(each, self.frees_gradients)
            for each in self._optimizers
            if each in SHARDS
        )
        return saved if self._optimizers else None

    def close(self) -> None:
        """Give each optimizer its parameters back, if its step has raised."""
        for step in self._open_steps.values():
            with contextlib.suppress(PacelineError):
                step.__exit__(PacelineError, PacelineError(), None)
        for optimizer in self._optimizers:
            SHARDS[optimizer].is_attached = False

    def _step(self, optimizers: list[Optimizer], factor: Tensor | None) -> None:
        self._is_updating, self._factor = True, factor
        try:
            for optimizer in optimizers:
                optimizer.step()
        finally:
            self._is_updating, self._factor = False, None

    @disable_dynamo
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if optimizer in self._open_steps:
            self._inner_steps += 1  # A subclass calls its parent's step.
            return args, kwargs
        self.require_run_step()
        args, kwargs = _with_closure_called(args, kwargs)
        shard, peers, stack = SHARDS[optimizer], self._sync.sharded_step, contextlib.ExitStack()
        shard.refresh(optimizer)
        if peers:
            moved = peers.begin(optimizer, self._factor)
            stack.push(lambda kind, *_: None if kind else peers.end(optimizer, moved))
        stack.enter_context(shard.stepping(optimizer, partial(step_without_hooks, *args, **kwargs)))
        self._open_steps[optimizer] = stack
        return args, kwargs

    @disable_dynamo
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._inner_steps:
            self._inner_steps -= 1
        else:
            self._open_steps.pop(optimizer).close()

    def _warn_of_state_dict(self, _: Optimizer) -> None:
        self._group.worker.findings.warn("sharded_state", STATE_IS_A_SHARD)


class _ScaledNorm:
    """Looks to the gradient scaler like an optimizer whose only gradient is the norm of all, and a 1.

    So all ranks see the same overflow, and the scaler leaves the true norm and the inverse of its scale.
    """

    def __init__(self, norm: Tensor, clip_norm: float | None, step: Any) -> None:
        self._clip_norm, self._step = clip_norm, step
        parameter = torch.zeros(2, device=norm.device, dtype=norm.dtype)
        parameter.grad = self._values = torch.stack([norm, torch.ones_like(norm)])
        self.param_groups = [{"params": [parameter]}]

    def step(self) -> None:
        norm, factor = self._values
        # As clip_grad_norm_ has it.
        self._step(
            factor if self._clip_norm is None else factor * (self._clip_norm / (norm + 1e-6)).clamp(max=1)
        )


def _keep_gradient(shard: OptimizerShard, parameter: Any) -> None:
    shard.keep_gradients({parameter: parameter.grad}, 1.0)
    parameter.grad = None


def _with_closure_called(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Run a step's closure now, while the groups have the real parameters, and pass on only its result."""
    is_positional = len(args) > 1 and callable(args[1])
    if not callable(closure := args[1] if is_positional else kwargs.get("closure")):
        return args, kwargs
    with torch.enable_grad():
        result = partial(lambda loss: loss, closure())
    return ((args[0], result, *args[2:]), kwargs) if is_positional else (args, kwargs | {"closure": result})


def _modules_of_pre_hooks(optimizer: Optimizer) -> Iterator[str]:
    return (getattr(getattr(hook, "func", hook), "__module__", "") for hook in pre_hooks_of(optimizer))

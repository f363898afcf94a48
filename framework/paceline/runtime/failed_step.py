"""Describes a step that has run out of memory, and the settings that could help it, for the diagnosis."""

import copy
from collections.abc import Iterator

from paceline.memory.oom import FailedStep, Saving
from paceline.recompute.review import estimate_optimizer_memory, is_estimable
from paceline.runtime.startup import Runtime
from paceline.settings import AUTO
from paceline.sync.footprint import bucket_bytes, sync_bytes_of
from paceline.sync.rules import sends_gradients
from paceline.tensors import local_tensor, parameters_of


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

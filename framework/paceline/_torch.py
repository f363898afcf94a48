"""Paceline's uses of private torch APIs, each behind one name. tests/test_torch.py checks each of them.

What the tape calls for every op is a plain alias, since a Python function would add to each op's time.
"""

import contextlib
import importlib
import json
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage, nn
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import unset_fake_temporarily as unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])

# Tensors and storages

# Returns how many times torch has written to a tensor in place.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# Returns the tensor of which a tensor is a view, or None.
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
# Returns False for a tensor whose `untyped_storage()` would raise, such as a sparse one.
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
# Returns whether a tensor is one of autograd's zeros, which have no data.
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor


def has_own_storage(tensor: Tensor) -> bool:
    """Return False for the wrappers of torch.func, and for subclasses that keep their data elsewhere."""
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and has_storage(tensor)


def is_unshared(storage: UntypedStorage) -> bool:
    """Return whether no tensor uses the storage, so that only Python's references keep it alive."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def shares_storage(tensor: Tensor) -> bool:
    """Return whether another tensor uses this one's storage."""
    # An unshared storage has two owners: the tensor, and the storage's own Python object.
    return tensor.layout is torch.strided and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def may_share_storage(tensors: list[Tensor]) -> bool:
    """Rule out `shares_storage` for dense tensors, without making a Python object of each storage."""
    addresses = map(torch._C._storage_address, tensors)  # type: ignore[attr-defined]
    return max(map(torch._C._storage_Use_Count, addresses), default=0) > 1


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and the values of a sparse COO tensor."""
    # The public accessors refuse a tensor that is not coalesced, such as an embedding's gradient.
    return tensor._indices(), tensor._values()


def shard_of(tensor: Any) -> tuple[Tensor, list[int]] | None:
    """Return a DTensor's local part and where that begins in the whole, or None for anything else."""
    if not (hasattr(tensor, "to_local") and hasattr(tensor, "__create_chunk_list__")):
        return None
    (chunk,) = tensor.__create_chunk_list__()
    return tensor.detach().to_local(), list(chunk.offsets)


def local_part_of(tensor: Tensor) -> Tensor:
    """Return a DTensor's own local tensor, with no op, or any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def reduces_unused_parameters(module: Any) -> bool:
    """Say whether an FSDP module sends zeros for parameters with no gradient. torch 2.11 cannot."""
    groups = getattr(module._get_fsdp_state(), "_fsdp_param_groups", ())
    return any(getattr(group, "reduce_scatter_unused_params", False) for group in groups)


def stream_of(device: torch.device) -> int:
    """Return the handle of a GPU's current stream, without making a Stream object. Other devices give 0."""
    return int(torch._C._cuda_getCurrentRawStream(device.index)) if device.type == "cuda" else 0


# CUDA and NCCL


def has_cuda_context(device: torch.device) -> bool:
    """Return whether this process has a context on the GPU, without creating one."""
    return bool(torch._C._cuda_hasPrimaryContext(device.index))  # type: ignore[attr-defined]


def allocator_settings() -> dict[str, Any]:
    """Return the caching allocator's present settings."""
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def set_allocator_settings(text: str) -> None:
    """Configure the caching allocator, with a text such as PYTORCH_ALLOC_CONF holds."""
    torch._C._accelerator_setAllocatorSettings(text)


def nccl_options(timeout: timedelta) -> Any:
    """Return NCCL options with a priority stream, so that collectives do not queue behind backward."""
    options = torch.distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timeout  # torch warns if it differs from the group's.
    return options


# Process groups


def registered_backends() -> dict[tuple[str, str], Any]:
    """Return the backends of this rank's process groups, by the group's name and "gloo" or "nccl"."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_names.copy()
    backends = [(name, each._get_backend(d)) for each, name in groups.items() for d in each._device_types]
    return {(name, each.name()): each for name, each in backends if each.name() in ("gloo", "nccl")}


def init_fake_process_group(ranks: int) -> None:
    """Make this process rank 0 of a default group whose collectives allocate as usual, but send nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group(
        "fake", store=torch.distributed.HashStore(), rank=0, world_size=ranks
    )


def collectives_begun(backend: Any) -> int:
    """Return how many collectives this rank has begun in a backend. gloo counts sends and receives too."""
    return int(backend._get_sequence_number_for_group())


def groups_with_pending_collectives(thread_id: int) -> set[str]:
    """Return the names of the gloo groups with an unfinished collective of that thread. It can take 50 ms."""
    trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())  # type: ignore[attr-defined]
    pending = [entry for entry in trace.get("entries", ()) if not entry["retired"]]
    return {entry["process_group"][0] for entry in pending if entry.get("thread_id") == str(thread_id)}


@contextlib.contextmanager
def as_one_launch(group: Any, device: torch.device) -> Iterator[None]:
    """Make NCCL launch the collectives in this context together, and order the current stream after them."""
    group._start_coalescing(device)
    yield
    if work := group._end_coalescing(device):
        work.wait()


# Optimizers


def hook_tables_of(optimizer: Any) -> list[str]:
    """Return the names of the attributes in which an optimizer keeps its hooks."""
    return [name for name in vars(optimizer) if name.startswith("_optimizer_") and name.endswith("_hooks")]


def pre_hooks_of(optimizer: Any) -> list[Any]:
    """Return the hooks that run before an optimizer's step."""
    return list(optimizer._optimizer_step_pre_hooks.values())


def make_innermost(optimizer: Any, before: Any, after: Any) -> None:
    """Make the hooks with these handles the last before the optimizer's step, and the first after it."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before.id)
    optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)


def step_without_hooks(optimizer: Any, *arguments: Any, **options: Any) -> None:
    """Step an optimizer, unseen by its hooks and its schedulers."""
    step = type(optimizer).step
    with _without_hooks(optimizer):
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *arguments, **options)


def state_dict_without_hooks(optimizer: Any, kind: Any) -> dict[str, Any]:
    """Return what the class `kind` gives as the optimizer's state, unseen by its hooks."""
    with _without_hooks(optimizer):
        return dict(kind.state_dict(optimizer))


def is_zero_redundancy(optimizer: Any) -> bool:
    """Test for ZeroRedundancyOptimizer without importing its module, which is slow."""
    module = sys.modules.get("torch.distributed.optim")
    return isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


@contextlib.contextmanager
def _without_hooks(optimizer: Any) -> Iterator[None]:
    tables = {name: vars(optimizer)[name] for name in hook_tables_of(optimizer)}
    vars(optimizer).update({name: {} for name in tables})
    try:
        yield
    finally:
        vars(optimizer).update(tables)


# Fused ops on lists of tensors


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. The lists may be empty."""
    if targets:
        torch._foreach_copy_(targets, sources)


def scaled_copies(tensors: list[Tensor], factor: float | Tensor) -> list[Tensor]:
    """Return each tensor times `factor`."""
    return list(torch._foreach_mul(tensors, factor))


def norm_each(tensors: list[Tensor]) -> list[Tensor]:
    """Return each tensor's Euclidean norm, in fp32 or wider. The list may be empty."""
    is_wide = any(each.dtype == torch.float64 for each in tensors)
    return (
        list(torch._foreach_norm(tensors, 2, torch.float64 if is_wide else torch.float32)) if tensors else []
    )


def add_each(targets: list[Tensor], sources: list[Tensor], factor: float) -> None:
    """Add `factor` times each source to its target."""
    torch._foreach_add_(targets, sources, alpha=factor)


def lerp_each(targets: list[Tensor], goals: list[Tensor], share: float) -> None:
    """Move each target by `share` of the way to its goal."""
    torch._foreach_lerp_(targets, goals, share)


def scale_each(tensors: list[Tensor], factor: float | Tensor) -> None:
    """Multiply each tensor by `factor`, in place. The list may be empty."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def divide_each(tensors: list[Tensor], divisor: Tensor) -> None:
    """Divide each tensor by `divisor`, in place."""
    torch._foreach_div_(tensors, divisor)


def max_norm_each(tensors: list[Tensor]) -> list[Tensor]:
    """Return the largest absolute value in each tensor."""
    return list(torch._foreach_norm(tensors, float("inf")))


def sum_norm_each(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return the sum of each tensor's absolute values, added up in `dtype`."""
    return list(torch._foreach_norm(tensors, 1, dtype=dtype))


def scale_and_check(tensors: list[Tensor], factor: Tensor, flag: Tensor) -> None:
    """Multiply the tensors by `factor`, and set `flag` to 1 if any was not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, flag, factor)


class AnyDtypeGradScaler(torch.amp.GradScaler):
    """A GradScaler that also unscales fp16 gradients, which torch refuses to do."""

    def _unscale_grads_(self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)


# Modules


def tables_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], set[str]]:
    """Return a module's own dicts of children, parameters and buffers, and its non-persistent buffers' names.

    They are the live objects. Watching them is ten times quicker than walking the model at each sync.
    """
    tables: Any = module._modules, module._parameters, module._buffers
    # TorchScript modules have proxies in place of dicts.
    children, parameters, buffers = (t if isinstance(t, dict) else dict(t.items()) for t in tables)
    return children, parameters, buffers, module._non_persistent_buffers_set


# Autograd


def is_in_backward() -> bool:
    """Return whether this thread is inside a backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def backward_pass_id() -> int:
    """Return a number for the running backward pass. A nested backward pass has another."""
    return torch._C._current_graph_task_id()


def number_of(node: Any) -> int:
    """Return a node's place among those that its thread has made."""
    return int(node._sequence_nr())


def nodes_made() -> int:
    """Return how many nodes this thread has added to autograd's graphs so far."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


# The dispatcher

# A context in which ops skip every `__torch_dispatch__`, both of modes and of tensor subclasses.
no_python_dispatch: Callable[[], AbstractContextManager[Any]] = torch._C._DisableTorchDispatch


def no_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context in which this thread has no dispatch modes. Tensor subclasses still dispatch."""
    context: AbstractContextManager[Any] = _disable_current_modes()
    return context


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """Run ops as a dispatch mode does: past `__torch_function__`, autocast, autograd and version counting."""
    with (
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C.DisableTorchFunction(),
    ):
        yield


def edit_mode_stack(edit: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Replace this thread's dispatch modes, listed from the bottom up, with `edit(modes)`. Return `modes`."""
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    modes.reverse()
    for mode in edit(modes):
        torch._C._push_on_torch_dispatch_stack(mode)
    return modes


def remove_mode(unwanted: object) -> list[Any]:
    """Take a dispatch mode off this thread's stack, at any depth. Return the modes as they were."""
    return edit_mode_stack(lambda modes: [mode for mode in modes if mode is not unwanted])


def schema_arguments(op: Any) -> list[tuple[str, bool]] | None:
    """Return each argument's name, and whether the op declares a write to it. Higher-order ops give None."""
    schema = getattr(op, "_schema", None)
    if schema is None:
        return None
    return [(each.name, bool(each.alias_info and each.alias_info.is_write)) for each in schema.arguments]


def returns_alias(op: object) -> bool:
    """Return whether an op's schema says that it returns one of its inputs, or a view of one."""
    return any(each.alias_info for each in getattr(getattr(op, "_schema", None), "returns", ()))


def is_item_op(op: object) -> bool:
    """Return whether this is the op behind `Tensor.item`."""
    return op is torch.ops.aten._local_scalar_dense.default


def is_profiling() -> bool:
    """Return whether a profiler is recording this thread's ops."""
    return torch._C._autograd._profiler_enabled()


def entry_point_of(op: Any) -> Callable[..., Any]:
    """Return the C++ function behind an op overload, which saves a Python frame on each call."""
    function: Callable[..., Any] = op._op
    return function


# torch.compile


def import_dynamo() -> None:
    """Import torch.compile's tracer now, as the first optimizer would later."""
    importlib.import_module("torch._dynamo")


def has_compiled() -> bool:
    """Return whether torch.compile has traced anything in this process."""
    from torch._dynamo.utils import compilation_time_metrics

    return bool(compilation_time_metrics)


def disable_dynamo(function: F) -> F:
    """Decorate like `torch.compiler.disable`, but put off the slow import of Dynamo until the first call."""
    return cast(F, _disable_dynamo(function))


def hidden_from_dynamo(function: F) -> F:
    """Mark a function so that torch.compile never starts a trace in it, nor in anything that it calls.

    Unlike `disable_dynamo` this adds no wrapper, and so no time. It is for callbacks that torch itself calls.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class UnwrappedDispatchMode(TorchDispatchMode):
    """A dispatch mode whose `__torch_dispatch__` torch does not wrap in a costly `disable_dynamo`.

    A subclass marks that method with `hidden_from_dynamo` instead.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise torch.compile gives up on every function that it first meets under this mode.
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# DataLoader


def is_loader_worker(process: Any) -> bool:
    """Return whether a process that has yet to start is a worker of torch's or torchdata's loader."""
    target = getattr(process, "_target", None)
    return getattr(target, "__name__", "") == "_worker_loop" and target.__module__.startswith("torch")


def adapt_loader_worker(
    after_handlers: Callable[[], None], is_owner_alive: Callable[[], bool] | None
) -> None:
    """Make this worker call `after_handlers` once torch has set its own, and watch another owner."""
    utils: Any = torch.utils.data._utils
    set_handlers = utils.signal_handling._set_worker_signal_handlers
    utils.signal_handling._set_worker_signal_handlers = lambda: [
        call() for call in (set_handlers, after_handlers)
    ]
    if is_owner_alive:
        utils.worker.ManagerWatchdog.is_alive = lambda _: is_owner_alive()


def forget_workers(loader: Any) -> None:
    """Make a loader start new workers at its next epoch, and not reuse its persistent ones."""
    loader._iterator = None


def place_of_loader_iterator(iterator: Any) -> tuple[Any, int]:
    """Return the sampler behind `iter(loader)` and the batches given so far, or None for other iterators."""
    if not isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter):
        return None, 0
    return iterator._index_sampler, iterator._num_yielded


def loader_iterator_types() -> list[type]:
    """Return the classes of the iterators that DataLoaders make."""
    return list(torch.utils.data.dataloader._BaseDataLoaderIter.__subclasses__())

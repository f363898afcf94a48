"""The real-values mode: CUDA ops give right answers although no kernel runs.

Each op runs twice. The CUDA op checks its arguments, allocates and synchronises as it would on a GPU. Then
the CPU op computes on aliases of the same memory, which is possible because device memory is host memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from gpusim.controls import library
from gpusim.twins import cpu_twin

# These touch no values, or move them only with plain copies, which the simulator performs.
RIGHT_WITHOUT_KERNELS = {
    "_local_scalar_dense",
    "_pin_memory",
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "resize_",
    "set_",
    "unsafe_split",
    "unsafe_split_with_sizes",
}
CPU = torch.device("cpu")


class RealValues(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first op imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device = _cuda_device(args, kwargs)
        if device is None or op.namespace != "aten":
            return op(*args, **kwargs)
        if _is_composite(op):
            # Autograd has normally split these into other ops by now, but not in inference mode.
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _needs_no_kernel(op):
            return op(*args, **kwargs)
        if _shape_depends_on_values(op, args, kwargs):
            return _compute_then_allocate(op, args, kwargs, device)
        return _allocate_then_compute(op, args, kwargs, device)


def _allocate_then_compute(op: OpOverload, args: Any, kwargs: Any, device: torch.device) -> Any:
    with _random_stream(op, kwargs, device):
        with _dry_run():
            results = op(*args, **kwargs)
        computed = _compute(op, args, kwargs)
    if isinstance(results, bool | int | float):
        return computed
    if not op._schema.is_mutable or any(result.alias_info is None for result in op._schema.returns):
        for result, value in zip(_leaves(results), _leaves(computed), strict=True):
            # One backend may leave a by-product empty where the other fills it.
            if result is not None and value is not None and result.numel() and value.numel():
                on_host(result).copy_(value)
    return results


def _compute_then_allocate(op: OpOverload, args: Any, kwargs: Any, device: torch.device) -> Any:
    if op._schema.is_mutable:
        raise NotImplementedError(f"The simulated GPU cannot compute {op}. Call it without `out=`.")

    def to_device(value: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(value, device=device)
        on_host(result).copy_(value)
        return result

    # A GPU has to wait here too, to learn the result's size.
    torch.cuda.current_stream(device).synchronize()
    return _mapped(to_device, _compute(op, args, kwargs))


def _compute(op: OpOverload, args: Any, kwargs: Any) -> Any:
    host_kwargs = {name: _mapped(on_host, value) for name, value in kwargs.items()}
    return cpu_twin(op)(*_mapped(on_host, args), **host_kwargs)


def on_host(value: Any) -> Any:
    """The CPU's stand-in for one argument."""
    if isinstance(value, torch.Tensor):
        return _host_alias(value) if value.is_cuda else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _host_alias(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"The simulated GPU cannot compute on {tensor.layout} tensors.")
    storage = tensor.untyped_storage()
    host_storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


@contextlib.contextmanager
def _dry_run() -> Iterator[None]:
    library().gpusim_dry_run(True)
    try:
        yield
    finally:
        library().gpusim_dry_run(False)


@contextlib.contextmanager
def _random_stream(op: OpOverload, kwargs: Any, device: torch.device) -> Iterator[None]:
    """Make a random op depend on the CUDA generator alone, so that seeding and restoring it work."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    generator = kwargs.get("generator") or torch.cuda.default_generators[index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    cpu_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())))
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)


def _cuda_device(args: Any, kwargs: Any) -> torch.device | None:
    for value in _leaves([args, list(kwargs.values())]):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.device
        if isinstance(value, torch.device) and value.type == "cuda":
            return value
    return None


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")


@functools.cache
def _needs_no_kernel(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    return op.is_view or torch.Tag.inplace_view in op.tags or name in RIGHT_WITHOUT_KERNELS


def _shape_depends_on_values(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket is torch.ops.aten.index:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value)

"""The real-values mode: CUDA ops give right answers although no kernel runs.

Each op runs twice. The CUDA op checks its arguments, allocates and synchronises as it would on a GPU. Then
the CPU op computes on aliases of the same memory, which is possible because device memory is host memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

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
PLAIN_TYPES, SEQUENCES = {bool, int, float, str, type(None)}, (list, tuple)


class RealValues(TorchDispatchMode):
    """The dispatch mode that computes each CUDA op's values on the CPU."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first op imports torch._dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__module__.startswith("torch.distributed") for kind in types):
            return NotImplemented  # A DTensor comes back here with its local tensor.
        kwargs = kwargs or {}
        traits = _traits_of(op)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # A DTensor works out its result's shape on fake tensors.
        if op.namespace == "fsdp" and _cuda_device((*args, *kwargs.values())):
            with self:  # These are written in Python, as calls of other ops.
                return op._op_dk(torch.DispatchKey.CUDA, *args, **kwargs)
        if traits.is_right_already or (device := _cuda_device((*args, *kwargs.values()))) is None:
            return op(*args, **kwargs)
        if traits.is_composite:
            # Autograd has normally split these into other ops by now, but not in inference mode.
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if traits.may_size_by_values and _shape_depends_on_values(op, args, kwargs):
            return _compute_then_allocate(op, traits, args, kwargs, device)
        if traits.is_random:
            with _random_stream(kwargs, device):
                return _allocate_then_compute(op, traits, args, kwargs)
        return _allocate_then_compute(op, traits, args, kwargs)


class _Traits(NamedTuple):
    """What the mode needs to know about an op. Asking torch at each call would take longer than most ops."""

    is_right_already: bool
    is_composite: bool
    may_size_by_values: bool
    is_random: bool
    has_new_results: bool
    compute: Callable[..., Any]


@functools.cache
def _traits_of(op: OpOverload) -> _Traits:
    if op.namespace != "aten":
        return _Traits(True, False, False, False, False, op)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA")
    name, schema = op.overloadpacket.__name__, op._schema
    needs_no_kernel = op.is_view or torch.Tag.inplace_view in op.tags or name in RIGHT_WITHOUT_KERNELS
    return _Traits(
        is_right_already=needs_no_kernel and not is_composite,
        is_composite=is_composite,
        may_size_by_values=name == "index" or torch.Tag.dynamic_output_shape in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        has_new_results=not schema.is_mutable or any(each.alias_info is None for each in schema.returns),
        compute=cpu_twin(op),
    )


def _allocate_then_compute(op: OpOverload, traits: _Traits, args: Any, kwargs: Any) -> Any:
    set_dry_run = library().gpusim_dry_run
    set_dry_run(True)
    try:
        results = op(*args, **kwargs)
    finally:
        set_dry_run(False)
    computed = _compute(traits, args, kwargs)
    if type(results) in (bool, int, float):
        return computed
    if traits.has_new_results:
        _copy_results(results, computed)
    return results


def _copy_results(results: Any, computed: Any) -> None:
    if isinstance(results, SEQUENCES):
        for result, value in zip(results, computed, strict=True):
            _copy_results(result, value)
    # One backend may leave a by-product empty where the other fills it.
    elif results is not None and computed is not None and results.numel() and computed.numel():
        on_host(results).copy_(computed)


def _compute_then_allocate(
    op: OpOverload, traits: _Traits, args: Any, kwargs: Any, device: torch.device
) -> Any:
    if op._schema.is_mutable:
        raise NotImplementedError(f"The simulated GPU cannot compute {op}. Call it without `out=`.")

    def to_device(value: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(value, device=device)
        on_host(result).copy_(value)
        return result

    # A GPU has to wait here too, to learn the result's size.
    torch.cuda.current_stream(device).synchronize()
    return _mapped(to_device, _compute(traits, args, kwargs))


def _compute(traits: _Traits, args: Any, kwargs: Any) -> Any:
    host_kwargs = kwargs and dict(zip(kwargs, _all_on_host(kwargs.values()), strict=True))
    return traits.compute(*_all_on_host(args), **host_kwargs)


def _all_on_host(values: Iterable[Any]) -> list[Any]:
    return [
        each
        if type(each) in PLAIN_TYPES
        else _all_on_host(each)
        if isinstance(each, SEQUENCES)
        else on_host(each)
        for each in values
    ]


def on_host(value: Any) -> Any:
    """Return what stands for one argument on the CPU."""
    if isinstance(value, torch.Tensor):
        return _host_alias(value) if value.is_cuda else value
    if isinstance(value, torch.device) and value.type == "cuda":
        return CPU
    return None if isinstance(value, torch.Generator) else value


def _host_alias(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise NotImplementedError(f"The simulated GPU cannot compute on {tensor.layout} tensors.")
    storage = tensor.untyped_storage()
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    alias = _tensor_at(storage.data_ptr(), storage.nbytes(), tensor.dtype, geometry)
    return alias.conj() if tensor.is_conj() else alias


@functools.lru_cache(maxsize=1024)
def _tensor_at(address: int, nbytes: int, dtype: torch.dtype, geometry: Any) -> torch.Tensor:
    """Return a CPU tensor that owns no memory, and so serves whichever CUDA tensor lies there next."""
    storage = torch._C._construct_storage_from_data_pointer(address, CPU, nbytes)
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, *geometry)


@contextlib.contextmanager
def _random_stream(kwargs: Any, device: torch.device) -> Iterator[None]:
    """Make a random op depend on the CUDA generator alone, so that seeding and restoring it work."""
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


def _cuda_device(values: Iterable[Any]) -> torch.device | None:
    """Return the first CUDA device among the arguments, if there is one."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                return value.device
        elif isinstance(value, SEQUENCES):
            if (device := _cuda_device(value)) is not None:
                return device
        elif isinstance(value, torch.device) and value.type == "cuda":
            return value
    return None


def _shape_depends_on_values(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket is torch.ops.aten.index:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return kwargs.get("output_size") is None


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, SEQUENCES):
        return type(value)(_mapped(function, item) for item in value)
    return function(value)

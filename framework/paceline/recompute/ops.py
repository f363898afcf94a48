"""Classifies torch's ops: which may be replayed, what they write, and what their results depend on.

An op that is not on the allow-list here is never run twice.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._torch import entry_point_of, schema_arguments
from paceline.tensors import tensors_in

# The kernels of these depend on `backend_settings`.
_TUNABLE = """
    addmm baddbmm bmm mm convolution
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
"""
# In training these update their running statistics, though their schemas do not say so.
_BATCH_NORMS = "native_batch_norm cudnn_batch_norm miopen_batch_norm"
# These overwrite their first argument without reading it.
_FILLS = "bernoulli_ copy_ fill_ normal_ uniform_ zero_"
# Beside these, every pointwise op that draws no random numbers is replayed. torch does not tag them all.
_OTHERS = """
    native_group_norm native_layer_norm _fused_rms_norm _native_batch_norm_legit_no_training
    _weight_norm_interface _log_softmax _safe_softmax _softmax
    _prelu_kernel glu hardswish hardswish_ log_sigmoid_forward masked_fill masked_fill_ where
    celu_ elu_ gelu_ hardsigmoid_ hardtanh_ leaky_relu leaky_relu_ mish_
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d avg_pool2d avg_pool3d
    max_pool2d_with_indices max_pool3d_with_indices
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    _to_copy cat channel_shuffle embedding flip gather im2col index index_select pixel_shuffle
    pixel_unshuffle repeat roll stack tril triu
    amax amin linalg_vector_norm mean sum var var_mean
    arange full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like
    bernoulli native_dropout rand rand_like randn randn_like
"""


class OpKind(NamedTuple):
    """What the tape needs to know of one op overload."""

    name: str
    # The op's own entry point, without the Python layer round it.
    call: Callable[..., Any]
    is_replayable: bool = False
    # The positions and names of the arguments that it writes to.
    written: tuple[tuple[int, str], ...] = ()
    is_view: bool = False
    # Whether it overwrites its first argument without reading it.
    is_fill: bool = False
    is_random: bool = False
    # Whether its kernel depends on `backend_settings`.
    is_tunable: bool = False
    is_batch_norm: bool = False
    # Forward or backward. cuDNN chooses its algorithm by the memory that it can get.
    is_convolution: bool = False
    # The position of `dropout_p` in attention, which torch tags as random even when that is 0.
    dropout_position: int | None = None
    # Whether it can be called again after running out of memory.
    can_retry: bool = False


_kinds: dict[int, OpKind] = {}


def kind_of(op: Any) -> OpKind:
    """Return an op's kind. This runs for every op, and an op's hash is slow, so the cache uses its id."""
    return _kinds.get(id(op)) or _kinds.setdefault(id(op), _classify(op))


@functools.cache  # This keeps the op, and so its id, alive.
def _classify(op: Any) -> OpKind:
    arguments = schema_arguments(op)
    if arguments is None:
        return OpKind(str(op), op)
    # Collectives do not declare what they write.
    written = tuple(
        (position, name)
        for position, (name, is_written) in enumerate(arguments)
        if op.namespace == "c10d" or is_written
    )
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return OpKind(
            str(op), entry_point_of(op), written=written, is_view=op.namespace in ("prim", "profiler")
        )
    is_view = op.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    is_listed = name in f"{_TUNABLE} {_BATCH_NORMS} {_FILLS} {_OTHERS}".split()
    is_simple = written in ((), ((0, "self"),)) and not name.startswith(("_foreach", "_fused_", "_amp"))
    names = [each for each, _ in arguments]
    return OpKind(
        name,
        entry_point_of(op),
        is_replayable=(is_listed or (torch.Tag.pointwise in op.tags and not is_random))
        and written in ((), ((0, "self"),))
        and not is_view,
        written=written,
        is_view=is_view,
        is_fill=name in _FILLS.split(),
        is_random=is_random,
        is_tunable=name in _TUNABLE.split(),
        is_batch_norm=name in _BATCH_NORMS.split(),
        is_convolution="convolution" in name,
        dropout_position=names.index("dropout_p") if "dropout_p" in names else None,
        can_retry=is_simple or not written,
    )


def written_by(kind: OpKind, args: Any, kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the tensors that this call writes to."""
    for position, name in kind.written:
        yield from tensors_in(args[position] if position < len(args) else kwargs.get(name))
    if updates_statistics(kind, args):
        yield from tensors_in(args[3:5])


def updates_statistics(kind: OpKind, args: Any) -> bool:
    """Return whether this call is a BatchNorm in training, which updates its running statistics."""
    return kind.is_batch_norm and bool(args[5])


def draws_numbers(kind: OpKind, args: Any) -> bool:
    """Return whether this call draws random numbers. Attention does so only with dropout."""
    if (position := kind.dropout_position) is None:
        return kind.is_random
    # The dispatcher leaves out trailing arguments that have their default values.
    return position < len(args) and bool(args[position])


def is_repeatable(kind: OpKind, args: Any) -> bool:
    """Return False for a call that is known to give other bits each time.

    cuDNN may compute a transposed convolution with atomic additions, whose order varies.
    """
    is_transposed = kind.name == "convolution" and args[6] and args[0].is_cuda
    return not is_transposed or bool(torch.backends.cudnn.deterministic)


def may_benchmark(kind: OpKind, device: torch.device) -> bool:
    """Return whether cuDNN times its algorithms for this op, as it does at the first call with each shape."""
    is_pure = kind.is_convolution and not kind.written
    return is_pure and device.type == "cuda" and bool(torch.backends.cudnn.benchmark)


def generator_of(kwargs: dict[str, Any], device: torch.device) -> torch.Generator:
    """Return the generator that a random op with these keywords draws from."""
    given: torch.Generator | None = kwargs.get("generator")
    if given is not None:
        return given
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@functools.cache
def _settings(device_type: str) -> list[tuple[Any, str]]:
    """Return the owner and the attribute name of each backend setting."""
    backends: Any = torch.backends
    if device_type != "cuda":
        precisions = [(each, "fp32_precision") for each in (backends.mkldnn.matmul, backends.mkldnn.conv)]
        return [(backends.mkldnn, "enabled"), *precisions]
    precisions = [(each, "fp32_precision") for each in (backends.cuda.matmul, backends.cudnn.conv)]
    return [(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")] + precisions


def backend_settings(device: torch.device) -> list[Any]:
    """Return the global settings by which torch picks a kernel. A model may change them for one layer."""
    return [getattr(owner, name) for owner, name in _settings(device.type)]


def swap_backend_settings(device: torch.device, wanted: list[Any]) -> list[Any]:
    """Apply settings that came from `backend_settings`, and return the previous ones."""
    before = backend_settings(device)
    if before != wanted:
        for (owner, name), old, new in zip(_settings(device.type), before, wanted, strict=True):
            if old != new:
                setattr(owner, name, new)
    return before

"""CPU twins for the CUDA ops that the CPU lacks, or runs only with other dtypes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
HALF_DTYPES = (torch.float16, torch.bfloat16)


def cpu_twin(op: OpOverload) -> Callable[..., Any]:
    """A function that computes `op` on CPU tensors. Its results may be wider than the op's dtypes."""
    return TWINS.get(op, op)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_DTYPES else value


def _in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """CUDA computes these in float32 too. The CPU's half kernels are slow, or reject mixed dtypes."""
    return lambda *args, **kwargs: function(*map(_widened, args), **kwargs)


def _softmax(op: OpOverload, logits: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return op(logits, dim, False)


def _softmax_backward(op: OpOverload, grad: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return op(grad, output, dim, grad.dtype)


def _decomposed(op: OpOverload, *args: Any) -> Any:
    from torch._decomp import decomposition_table

    return decomposition_table[op](*args)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, dim=1)
    admit, keep, candidate, emit = admit.sigmoid(), keep.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = keep * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, keep, candidate, emit], dim=1)


def _lstm_cell_backward(grad_hidden, grad_new_cell, cell, new_cell, workspace, has_bias):
    admit, keep, candidate, emit = workspace.chunk(4, dim=1)
    squashed = new_cell.tanh()
    grad_hidden = 0 if grad_hidden is None else grad_hidden
    grad_new_cell = 0 if grad_new_cell is None else grad_new_cell
    grad_cell = grad_new_cell + aten.tanh_backward(grad_hidden * emit, squashed)
    grad_gates = torch.cat(
        [
            aten.sigmoid_backward(grad_cell * candidate, admit),
            aten.sigmoid_backward(grad_cell * cell, keep),
            aten.tanh_backward(grad_cell * admit, candidate),
            aten.sigmoid_backward(grad_hidden * squashed, emit),
        ],
        dim=1,
    )
    return grad_gates, grad_cell * keep, grad_gates.sum(0)


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid()
    keep = (input_keep + hidden_keep).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    workspace = torch.cat([reset, keep, candidate, hidden, hidden_new], dim=1)
    return candidate + keep * (hidden - candidate), workspace


def _gru_cell_backward(grad, workspace, has_bias):
    reset, keep, candidate, hidden, hidden_new = workspace.chunk(5, dim=1)
    grad_new = aten.tanh_backward(grad * (1 - keep), candidate)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset)
    grad_keep = aten.sigmoid_backward(grad * (hidden - candidate), keep)
    grad_input = torch.cat([grad_reset, grad_keep, grad_new], dim=1)
    grad_hidden = torch.cat([grad_reset, grad_keep, grad_new * reset], dim=1)
    return grad_input, grad_hidden, grad * keep, grad_input.sum(0), grad_hidden.sum(0)


def _through(function: Callable[..., Any], *ops: OpOverload) -> dict[OpOverload, Callable[..., Any]]:
    return {op: functools.partial(function, op) for op in ops}


_ONLY_WIDENED = (
    aten.addmm.default,
    aten.baddbmm.default,
    aten.bmm.default,
    aten.mm.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.native_batch_norm_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
_REPLACED = {
    **_through(_softmax, aten._softmax.default, aten._log_softmax.default),
    **_through(
        _softmax_backward, aten._softmax_backward_data.default, aten._log_softmax_backward_data.default
    ),
    **_through(_decomposed, aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default),
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: _lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
}
TWINS = {op: _in_float32(op) for op in _ONLY_WIDENED} | {
    op: _in_float32(function) for op, function in _REPLACED.items()
}

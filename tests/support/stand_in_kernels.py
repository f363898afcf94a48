"""CPU kernels for CUDA's fused ops, with the same outputs as theirs. Autograd's formulas are torch's own.

A kernel lasts as long as the library that it is registered in, so register them in a forked rank.
"""

import itertools

import torch

aten = torch.ops.aten
_calls = itertools.count(1)


def uninitialised(*shape, dtype=torch.float32):
    """Unlike `torch.empty`, it never gives the same bytes twice."""
    tensor = torch.empty(shape, dtype=dtype)
    raw = tensor.view(-1).view(torch.uint8)
    raw.copy_(torch.randint(256, raw.shape, generator=torch.Generator().manual_seed(next(_calls))))
    return tensor


def padded(tensor, multiple):
    """The last dimension is rounded up, and what that adds is not written."""
    length = tensor.shape[-1]
    longer = uninitialised(*tensor.shape[:-1], (length // multiple + 1) * multiple, dtype=tensor.dtype)
    longer[..., :length] = tensor
    return longer


def _weights(query, key, dropout_p, seed, log_sum_exp=None):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    log_sum_exp = scores.logsumexp(-1) if log_sum_exp is None else log_sum_exp[..., : query.shape[-2]]
    kept = 1
    if dropout_p:
        generator = torch.Generator().manual_seed(int(seed.view(-1)[0]))
        kept = (torch.rand(scores.shape, generator=generator) >= dropout_p) / (1 - dropout_p)
    return (scores - log_sum_exp[..., None]).exp(), kept, log_sum_exp


def _attend(query, key, value, dropout_p, seed_shape, generator):
    seed = uninitialised(*seed_shape, dtype=torch.int64)
    if dropout_p:
        seed.random_(generator=generator)
    weights, kept, log_sum_exp = _weights(query, key, dropout_p, seed)
    return (weights * kept) @ value, log_sum_exp, seed, uninitialised(dtype=torch.int64)


def _attend_backward(gradient, query, key, value, output, log_sum_exp, dropout_p, seed):
    weights, kept, _ = _weights(query, key, dropout_p, seed, log_sum_exp)
    scores = weights * (gradient @ value.mT * kept - (gradient * output).sum(-1, keepdim=True))
    scores *= query.shape[-1] ** -0.5
    return scores @ key, scores.mT @ query, (weights * kept).mT @ gradient


def register_attention(generator=None):
    """Dropout draws from `generator`, where the real kernels use the default one."""

    def flash(query, key, value, dropout_p=0.0, *_, **__):
        output, log_sum_exp, *state = _attend(query, key, value, dropout_p, [2], generator)
        # As with a head dimension that the kernel has rounded up.
        output = padded(output, 8)[..., : output.shape[-1]]
        return output, log_sum_exp, None, None, query.shape[2], key.shape[2], *state, uninitialised(0)

    def efficient(query, key, value, bias, has_log_sum_exp, dropout_p=0.0, *_, **__):
        output, log_sum_exp, *state = _attend(query, key, value, dropout_p, [], generator)
        return output, padded(log_sum_exp, 32), *state

    def cudnn(query, key, value, bias, has_log_sum_exp, dropout_p=0.0, *_, **__):
        output, log_sum_exp, *state = _attend(query, key, value, dropout_p, [], generator)
        return output, log_sum_exp, None, None, query.shape[2], key.shape[2], *state, uninitialised(64, 64)

    backwards = {
        flash: lambda *args, **_: _attend_backward(*args[:6], args[10], args[12]),
        efficient: lambda *args, **_: (*_attend_backward(*args[:4], *args[5:7], args[9], args[7]), None),
        cudnn: lambda *args, **_: _attend_backward(*args[:6], args[13], args[6]),
    }
    library = torch.library.Library("aten", "IMPL")
    for forward, backward in backwards.items():
        library.impl(f"_scaled_dot_product_{forward.__name__}_attention", forward, "CPU")
        library.impl(f"_scaled_dot_product_{forward.__name__}_attention_backward", backward, "CPU")
    return library


def attention(backend, heads, dropout_p):
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    return op(heads, heads, heads, *(() if backend == "flash" else (None, True)), dropout_p)[0]


def register_batch_norm():
    def forward(inputs, *others):
        return *aten.native_batch_norm(inputs, *others), uninitialised(inputs.numel(), dtype=torch.uint8)

    def backward(inputs, gradient, weight, *others):
        *statistics, epsilon, _ = others
        return aten.native_batch_norm_backward(
            gradient, inputs, weight, *statistics, True, epsilon, [True] * 3
        )

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_batch_norm", forward, "CPU")
    library.impl("cudnn_batch_norm_backward", backward, "CPU")
    return library


def register_convolution(then, key="CPU"):
    """`then(output, weight)` runs inside the kernel, after each real convolution."""

    def convolution(inputs, weight, *others):
        output = aten._convolution(inputs, weight, *others, False, False, False, False)
        then(output, weight)
        return output

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", convolution, key)
    return library

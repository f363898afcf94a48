"""The tape on random programs under random plans, and on each of the ways in which it could go wrong."""

import ctypes
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from architectures import Custom, Swish
from paceline import PacelineError
from paceline._torch import is_unshared
from paceline.recompute import ops, values
from taping import CPU, differences, dropping, everything_after, evicting, installed

SIDE = 6


def after(change, tensor):
    change(tensor)
    return tensor


def without_gradients(change):
    return torch.no_grad()(change)


# Each takes the model and two tensors of SIDE by SIDE, and gives a third.
STATEMENTS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: (a @ b.to(a.dtype)).tanh(),
    lambda m, a, b: m.linear(a.float()),
    lambda m, a, b: m.linear(a.float().view_as(a)[None].expand(2, -1, -1))[1],
    lambda m, a, b: m.norm(a.float()),
    lambda m, a, b: F.layer_norm(a, (SIDE,)),
    lambda m, a, b: F.dropout(a, 0.3),
    lambda m, a, b: a * torch.rand(SIDE, generator=m.generator),
    lambda m, a, b: a + torch.randn_like(b),
    lambda m, a, b: a.softmax(0),
    lambda m, a, b: a.cumsum(0).sin(),
    lambda m, a, b: a.sort(1)[0],
    lambda m, a, b: F.max_pool2d(a[None], 3, 1, 1)[0],
    lambda m, a, b: torch.cat([a[:2], b[2:]]),
    lambda m, a, b: torch.where(a > b, a, b * 2),
    lambda m, a, b: a[torch.randperm(SIDE)],
    lambda m, a, b: a.t(),
    lambda m, a, b: a.detach(),
    lambda m, a, b: a[0].expand(SIDE, SIDE).contiguous(),
    lambda m, a, b: torch.ops.aten._unsafe_view(a.clone(memory_format=torch.contiguous_format), (SIDE, SIDE)),
    lambda m, a, b: a.half().float(),
    lambda m, a, b: a * m.table,
    lambda m, a, b: Swish.apply(a * 1),
    lambda m, a, b: a.relu() if b.sum().item() > 0 else a.cos(),
    lambda m, a, b: a.add_(b.clone()),
    lambda m, a, b: a.mul_(0.5),
    lambda m, a, b: a.relu_(),
    lambda m, a, b: a.t_(),
    lambda m, a, b: (a + 1).sigmoid_(),
    lambda m, a, b: torch.zeros_like(a).copy_(b),
    lambda m, a, b: after(lambda t: t[1:3].zero_(), a),
    lambda m, a, b: after(lambda t: t[0].copy_(b[1].clone()), a),
    lambda m, a, b: after(lambda t: t.index_put_((torch.tensor([2]),), b[:1].to(t.dtype) * 2), a),
    lambda m, a, b: after(lambda t: t.data.clamp_(-0.5, 0.5), a),
    lambda m, a, b: after(lambda t: t.detach().unsafe_chunk(2)[1].neg_(), a),
    lambda m, a, b: after(without_gradients(lambda t: t.add_(1)), a),
    lambda m, a, b: after(without_gradients(lambda t: torch._foreach_mul_([t, m.table], 0.9)), a),
    lambda m, a, b: after(without_gradients(lambda t: torch.sin(b.to(t.dtype).clone(), out=t)), a),
    lambda m, a, b: after(lambda t: m.table.copy_(t.detach().clone()), a),
    lambda m, a, b: after(lambda t: m.linear.bias.data.add_(0.25), a),
]


class Program(nn.Module):
    def __init__(self, seed, statements):
        super().__init__()
        self.linear, self.norm, self.statements = nn.Linear(SIDE, SIDE), nn.BatchNorm1d(SIDE), statements
        self.register_buffer("table", torch.randn(SIDE, SIDE))
        self.seed = seed

    def forward(self):
        chance, self.generator = random.Random(self.seed), torch.Generator().manual_seed(1)
        live, loss = [self.linear(self.table.clone())], 0
        for statement in self.statements:
            live.append(statement(self, chance.choice(live[-3:]), chance.choice(live)))
            if len(live) > 4:
                loss = loss + live.pop(chance.randrange(4)).float().mean()
        self.table = self.table + torch.rand(1, generator=self.generator)
        return loss + sum((each + 1).float().sin().mean() for each in live)


def random_program(seed, dtype):
    """With its plain results. It grows only by statements that leave it valid for plain autograd."""
    chance, statements, plain = random.Random(seed), [], None
    while len(statements) < 14:
        torch.manual_seed(seed)
        tried = Program(seed, [*statements, *chance.choices(STATEMENTS, k=2)])
        try:
            plain = everything_after(tried, Program.forward, dtype=dtype)
        except RuntimeError:
            continue
        program, statements = tried, tried.statements
    return program, plain


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 80, 40)], ids=str)
@pytest.mark.slow
def test_random_programs_under_random_plans(seeds):
    replays = 0
    for seed in seeds:
        dtype = torch.bfloat16 if seed % 3 == 0 else None
        program, plain = random_program(seed, dtype)
        for tape in (
            dropping(1.0),
            dropping(0.7, seed),
            dropping(0.3, seed, checks=True),
            evicting(seed * 15),
        ):
            replayed = getattr(tape.policy, "replayed", [])
            assert differences(plain, everything_after(program, Program.forward, tape, dtype)) == [], seed
            replays += len(replayed)
    assert replays > 10 * len(seeds)


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(2))


INPUTS = torch.linspace(-1, 1, 32).view(4, 8)


def write_raw(tensor):
    ctypes.memset(tensor.data_ptr(), 0, 16)


class RawKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, how):
        if how == "new":
            inputs = inputs * 1
        elif how == "marked":
            context.mark_dirty(inputs)
        write_raw(inputs)
        return inputs

    @staticmethod
    def backward(context, gradient):
        return gradient, None


@pytest.mark.parametrize(
    ("write", "needs_checks"),
    [
        (lambda t: after(lambda t: t.detach().numpy()[0].fill(3), t), False),
        (lambda t: RawKernel.apply(t, "new"), False),
        (lambda t: RawKernel.apply(t, "marked"), False),
        (lambda t: RawKernel.apply(t, "unmarked"), True),
        (lambda t: after(write_raw, t), True),
    ],
    ids=["numpy", "in a function", "marked dirty", "unmarked", "bare"],
)
def test_a_write_that_bypasses_torch_keeps_the_tensor(write, needs_checks):
    def loss_fn(model):
        hidden = model[0](INPUTS)
        before = (hidden + 1).sin()
        return model[1](write(hidden).cos() * before).square().sum()

    plain = everything_after(layers(), loss_fn)
    assert differences(plain, everything_after(layers(), loss_fn, dropping(1.0, checks=needs_checks))) == []
    assert differences(plain, everything_after(layers(), loss_fn, evicting(0))) == []


def test_a_numpy_buffer_may_be_refilled_before_backward():
    def loss_fn(model):
        buffer = INPUTS.double().numpy()
        loss = (
            model[0](torch.tensor(buffer, dtype=torch.float32) + torch.from_numpy(buffer).float()).sin().sum()
        )
        buffer[0] = 9
        return loss

    assert (
        differences(everything_after(layers(), loss_fn), everything_after(layers(), loss_fn, dropping(1.0)))
        == []
    )


def test_a_write_in_backward_that_the_tape_does_not_watch_is_an_error():
    with installed(dropping(1.0)) as tape:
        with tape.recording():
            loss = Custom()(INPUTS).sum()
        with tape.suspended(), pytest.raises(PacelineError, match="has since been changed in place"):
            loss.backward()
        del loss


@pytest.mark.parametrize(
    "change", [write_raw, lambda t: ctypes.memmove(t.data_ptr(), t.flip(0).numpy().tobytes(), 128)]
)
def test_a_replay_that_differs_is_an_error(change):
    def loss_fn(model):
        inputs = without_gradients(torch.clone)(INPUTS)
        loss = model[0](inputs * 2).sin().sum()
        change(inputs)
        return loss

    with pytest.raises(PacelineError, match="another result than in the forward pass"):
        everything_after(layers(), loss_fn, dropping(1.0, checks=True))


@pytest.mark.parametrize(
    "change",
    [lambda t: t.mul_(2), without_gradients(lambda t: torch._foreach_mul_([t], 2))],
    ids=["op", "foreach"],
)
def test_changing_a_saved_tensor_is_an_error_as_without_a_tape(change):
    def loss_fn(model):
        return after(change, model[0](INPUTS).sigmoid()).sum()

    for tape in (None, dropping(0.0), dropping(1.0)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            everything_after(layers(), loss_fn, tape)


def test_writes_between_forward_and_backward_are_followed():
    def gradient(tape):
        model, inputs = layers(), INPUTS.clone()
        with installed(tape):
            with tape.recording():
                loss = model[0](inputs + 1).sin().sum()
            inputs.zero_()
            with torch.no_grad():
                model[0].bias.add_(1)
            loss.backward()
        return model[0].weight.grad

    model = layers()
    model[0](INPUTS + 1).sin().sum().backward()
    assert torch.equal(gradient(dropping(1.0)), model[0].weight.grad)


def test_a_graph_outlives_its_tape_and_can_be_used_twice():
    model, plain = layers(), layers()
    with installed(dropping(1.0)) as tape, tape.recording():
        loss = model[1](F.gelu(model[0](INPUTS))).sin().sum()
    model[0].bias.data.add_(1)
    loss.backward(retain_graph=True)
    loss.backward()
    plain[1](F.gelu(plain[0](INPUTS))).sin().sum().backward()
    assert torch.equal(model[0].weight.grad, 2 * plain[0].weight.grad)


def test_a_failed_step_lets_go_and_says_so():
    with pytest.raises(KeyError), installed(dropping(1.0)) as tape, tape.recording():
        loss = layers()[0](INPUTS).sin().sum()
        raise KeyError
    assert torch._C._len_torch_dispatch_stack() == 0
    with pytest.raises(PacelineError, match="belongs to a step that failed"):
        loss.backward()


def test_a_graph_that_is_never_used_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with installed(dropping(0.0)) as tape:
            with tape.recording():
                outputs = layers()[0](INPUTS).tanh().cumsum(0).logcumsumexp(0)
                storage = weakref.ref(outputs.untyped_storage())
            del outputs
            assert (storage(), tape.saves) == (None, 0)
    finally:
        gc.enable()


def test_a_layer_is_replayed_under_its_own_backend_settings():
    torch.manual_seed(0)
    convolution, images = nn.Conv2d(16, 16, 3), torch.randn(4, 16, 20, 20)

    def loss_fn(model):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return model(images).sin().sum()

    plain = everything_after(convolution, loss_fn)
    assert differences(plain, everything_after(convolution, lambda model: model(images).sin().sum()))
    assert differences(plain, everything_after(convolution, loss_fn, dropping(1.0))) == []
    assert torch.backends.mkldnn.enabled


def test_subclasses_and_sparse_tensors_pass_through():
    def loss_fn(model):
        hidden = model[0](INPUTS)
        scale = hidden.detach() + 1
        scaled = (scale * 2) * hidden
        TwoTensor(scale, scale.clone()).mul_(3)
        return torch.sparse.mm(torch.eye(4).to_sparse(), scaled * scale).sin().sum()

    plain = everything_after(layers(), loss_fn)
    for tape in (dropping(1.0), evicting(0)):
        assert differences(plain, everything_after(layers(), loss_fn, tape)) == []


def test_only_listed_ops_are_replayed():
    calls = []

    @torch.library.custom_op("paceline_tests::counted", mutates_args=())
    def counted(tensor: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return tensor * len(calls)

    counted.register_autograd(lambda context, gradient: gradient)
    tape = dropping(1.0)
    replayed = tape.policy.replayed
    everything_after(layers(), lambda model: counted(model[0](INPUTS)).cumsum(0).exp().sin().sum(), tape)
    assert (calls, replayed) == ([1], ["exp"])


def test_common_activations_are_replayed_whatever_torch_tags_them_as():
    names = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu mish relu sigmoid silu tanh"
    found = [getattr(torch.ops.aten, name + end).default for name in names.split() for end in ("", "_")]
    assert [op for op in found if not ops.kind_of(op).is_replayable] == []


def test_every_listed_op_exists():
    names = f"{ops._TUNABLE} {ops._BATCH_NORMS} {ops._FILLS} {ops._OTHERS}".split()
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []
    assert not ops.kind_of(torch.ops.aten.add.out).is_replayable
    assert not ops.kind_of(torch.ops.aten._cudnn_rnn.default).is_replayable


def test_cudnn_batch_norm_is_replayed_on_other_statistics():
    kind, (weight, mean, variance) = ops.kind_of(torch.ops.aten.cudnn_batch_norm.default), torch.ones(3, 8)
    names = [argument.name for argument in torch.ops.aten.cudnn_batch_norm.default._schema.arguments]
    assert kind.is_replayable and names[3:6] == ["running_mean", "running_var", "training"]
    written = ops.written_by(kind, (INPUTS, weight, None, mean, variance, True, 0.1, 1e-5), {})
    assert list(map(id, written)) == [id(mean), id(variance)]


def test_private_calls_on_storages_still_mean_the_same():
    tensor = torch.arange(6.0)
    storage, hollow = tensor.untyped_storage(), values.empty_alias_of(tensor)
    tensor.add_(1)
    assert (hollow._version, hollow.numel(), is_unshared(storage)) == (1, 0, False)
    del tensor
    assert is_unshared(storage)
    assert values.view_of(storage, torch.float32, CPU, (1, (2,), (2,))).tolist() == [2, 4]
    assert values.can_checksum(CPU)

"""Each private torch API behind paceline._torch still does what Paceline relies on."""

import ast
import math
import multiprocessing
import os
import re
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn

import gpusim
from paceline import _torch

aten = torch.ops.aten


class Recording(_torch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


class Intercepting(torch.Tensor):
    """A subclass with its own dispatch, which refuses every op."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


def intercepting():
    return torch.Tensor._make_subclass(Intercepting, torch.ones(2))


def tensors():
    return [torch.tensor([2.0, -4.0]), torch.tensor([8.0])]


def as_lists(tensors):
    return [each.tolist() for each in tensors]


def in_backward(function):
    """Return what `function` returns when a backward pass calls it."""
    leaf, results = torch.ones((), requires_grad=True), []
    leaf.register_hook(lambda _: results.append(function()))
    leaf.backward()
    return results[0]


def traced_ops(function):
    """Return the names of the calls that torch.compile captures from a function of one tensor."""
    names = []

    def backend(graph, _):
        names.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    torch.compile(function, backend=backend)(torch.ones(2))
    return names


def test_every_name_is_tested_here():
    own = Path(__file__).read_text()
    nodes = ast.parse(Path(_torch.__file__).read_text()).body
    names = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [node.target.id for node in nodes if isinstance(node, ast.AnnAssign)]
    names = [name for name in names if not name.startswith("_")]
    assert [name for name in names if f"_torch.{name}(" not in own and f"(_torch.{name})" not in own] == []


def test_version_of_counts_writes_through_any_view():
    tensor = torch.zeros(4)
    assert _torch.version_of(tensor) == 0
    tensor.add_(1)
    tensor[:2].zero_()
    assert _torch.version_of(tensor) == _torch.version_of(tensor.detach()) == 2


def test_base_of_finds_the_root_of_a_view():
    tensor = torch.zeros(4)
    assert _torch.base_of(tensor) is None and _torch.base_of(tensor[1:][1:]) is tensor


def test_has_storage_is_false_for_sparse_tensors():
    assert _torch.has_storage(torch.eye(2)) and not _torch.has_storage(torch.eye(2).to_sparse())


def test_is_zero_tensor_is_true_only_for_zeros_without_data():
    assert _torch.is_zero_tensor(torch._efficientzerotensor(2)) and not _torch.is_zero_tensor(torch.zeros(2))


def test_has_own_storage_is_false_for_wrappers():
    def check(row):
        found.append(_torch.has_own_storage(row))
        return row

    found = [_torch.has_own_storage(each) for each in (nn.Parameter(torch.ones(2)), intercepting())]
    torch.vmap(check)(torch.eye(2))
    assert found == [True, False, False]


def test_is_unshared_is_true_once_no_tensor_uses_the_storage():
    tensor = torch.ones(2)
    storage = tensor.untyped_storage()
    assert not _torch.is_unshared(storage)
    del tensor
    assert _torch.is_unshared(storage)


def test_shares_storage_is_true_while_another_tensor_uses_it():
    tensor = torch.ones(2)
    assert not _torch.shares_storage(tensor)
    alias = tensor.detach()
    assert _torch.shares_storage(tensor)
    del alias
    assert not _torch.shares_storage(tensor) and not _torch.shares_storage(tensor.to_sparse())


def test_may_share_storage_rules_out_lone_tensors():
    lone = tensors()
    assert not _torch.may_share_storage(lone) and not _torch.may_share_storage([])
    assert _torch.may_share_storage([lone[0], lone[1].detach()])


def test_sparse_parts_takes_a_tensor_that_is_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert not tensor.is_coalesced() and as_lists(_torch.sparse_parts(tensor)) == [[[1, 1]], [2, 3]]


def test_stream_of_is_zero_on_cpu_and_has_its_call_for_a_gpu():
    assert _torch.stream_of(torch.device("cpu")) == 0
    assert not torch.backends.cuda.is_built() or callable(torch._C._cuda_getCurrentRawStream)


def streams():
    device, side = torch.device("cuda", 0), torch.cuda.Stream()
    with torch.cuda.stream(side):
        inside = _torch.stream_of(device)
    return [inside, _torch.stream_of(device)], [side.cuda_stream, torch.cuda.default_stream().cuda_stream]


def test_stream_of_follows_a_gpus_current_stream(cuda):
    ((found, expected),) = cuda(streams)
    assert found == expected and found[0] != found[1]


def test_copy_each_converts_and_takes_empty_lists():
    targets = [torch.zeros(2, dtype=torch.bfloat16), torch.zeros(1)]
    _torch.copy_each(targets, tensors())
    _torch.copy_each([], [])
    assert as_lists(targets) == [[2, -4], [8]]


def test_add_each():
    _torch.add_each(targets := tensors(), tensors(), 0.5)
    assert as_lists(targets) == [[3, -6], [12]]


def test_lerp_each():
    _torch.lerp_each(targets := tensors(), [torch.zeros(2), torch.zeros(1)], 0.25)
    assert as_lists(targets) == [[1.5, -3], [6]]


@pytest.mark.parametrize("factor", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_scale_each_takes_an_empty_list_too(factor):
    _torch.scale_each(targets := tensors(), factor)
    _torch.scale_each([], factor)
    assert as_lists(targets) == [[1, -2], [4]]


def test_divide_each():
    _torch.divide_each(targets := tensors(), torch.tensor(2.0))
    assert as_lists(targets) == [[1, -2], [4]]


def test_sum_norm_each_adds_in_a_wider_dtype():
    assert as_lists(_torch.sum_norm_each([torch.tensor([-256, 1]).bfloat16()], torch.float32)) == [257]


def test_max_norm_each_passes_on_nan():
    *norms, nan = _torch.max_norm_each([*tensors(), torch.tensor([1.0, math.nan])])
    assert as_lists(norms) == [4, 8] and nan.isnan()


@pytest.mark.parametrize(("last", "expected"), [(1.0, 0), (math.inf, 1), (math.nan, 1)])
def test_scale_and_check_flags_what_is_not_finite(last, expected):
    targets, flag = [*tensors(), torch.tensor([last])], torch.zeros(())
    _torch.scale_and_check(targets, torch.tensor(0.5), flag)
    assert as_lists(targets[:2]) == [[1, -2], [4]] and flag == expected


def test_tables_of_shows_later_changes():
    module = nn.Module()
    children, parameters, buffers, non_persistent = _torch.tables_of(module)
    module.child, module.weight = nn.ReLU(), nn.Parameter(torch.ones(1))
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert ([*children], [*parameters], [*buffers]) == (["child"], ["weight"], ["kept", "cache"])
    assert non_persistent == {"cache"} and parameters["weight"] is module.weight


def test_is_in_backward():
    assert in_backward(lambda: _torch.is_in_backward()) and not _torch.is_in_backward()


def test_backward_pass_id_differs_for_a_nested_pass_and_for_the_next():
    def ids():
        return _torch.backward_pass_id(), in_backward(_torch.backward_pass_id), _torch.backward_pass_id()

    outer, nested, outer_again = in_backward(ids)
    assert outer == outer_again and len({outer, nested, in_backward(_torch.backward_pass_id)}) == 3


def test_nodes_made_counts_the_ops_that_autograd_records():
    leaf, before = torch.ones(2, requires_grad=True), _torch.nodes_made()
    leaf.sin().cos()
    leaf.detach().sin()
    assert _torch.nodes_made() - before == 2


def test_no_python_dispatch_skips_modes_and_subclasses():
    tensor = intercepting()
    with Recording() as mode, _torch.no_python_dispatch():
        assert tensor.sum().item() == 2
    assert mode.ops == []


def test_no_dispatch_modes_skips_only_modes_and_puts_them_back():
    plain, subclassed = torch.ones(2), intercepting()
    with Recording() as mode:
        with _torch.no_dispatch_modes():
            plain.sin()
            with pytest.raises(LookupError):
                subclassed.sin()
        plain.cos()
    assert mode.ops == [aten.cos.default]


def test_below_autograd_skips_autocast_graphs_versions_and_function_modes():
    class Refusing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            raise LookupError(func)

    leaf, written = torch.eye(2, requires_grad=True), torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16), Refusing(), _torch.below_autograd():
        product = aten.mm.default(leaf, leaf)
        aten.neg_.default(written)
        assert torch.is_grad_enabled()
    assert (product.dtype, product.grad_fn) == (torch.float32, None)
    assert (written.tolist(), _torch.version_of(written)) == ([-1, -1], 0)


def test_edit_mode_stack_and_remove_mode_reach_below_the_top():
    tensor, inserted = torch.ones(2), Recording()
    with Recording() as lower, Recording() as upper:
        before = _torch.edit_mode_stack(lambda modes: [inserted, *modes])
        tensor.sin()
        during = _torch.remove_mode(inserted)
        tensor.cos()
    assert (before, during) == ([lower, upper], [inserted, lower, upper])
    assert inserted.ops == [aten.sin.default] and lower.ops == [aten.sin.default, aten.cos.default]
    assert _torch.edit_mode_stack(lambda modes: modes) == []


def test_schema_arguments_tells_writes_from_views():
    assert _torch.schema_arguments(aten.mul_.Tensor) == [("self", True), ("other", False)]
    assert _torch.schema_arguments(aten.sin.out) == [("self", False), ("out", True)]
    assert _torch.schema_arguments(aten.t.default) == [("self", False)]
    assert _torch.schema_arguments(torch.ops.higher_order.cond) is None


def test_entry_point_of_runs_the_op_with_no_python_frame():
    def note(frame, event, _):
        events.append(event)

    call, tensor, events, before = _torch.entry_point_of(aten.add.Tensor), torch.ones(1), [], sys.getprofile()
    sys.setprofile(note)
    try:
        total = call(tensor, tensor, alpha=2)
    finally:
        sys.setprofile(before)
    assert total.item() == 3 and "call" not in events


def test_fake_tensors_have_their_storage_on_the_meta_device():
    with torch._subclasses.FakeTensorMode():
        tensor = torch.ones(2)
    assert (
        type(tensor) is _torch.FakeTensor and tensor.is_cpu and tensor.untyped_storage().device.type == "meta"
    )


def test_real_tensors_can_be_made_inside_a_fake_mode():
    with _torch.FakeTensorMode(), _torch.unset_fake_temporarily():
        assert torch.ones(2).tolist() == [1, 1]


def test_ops_are_told_apart_by_their_schemas():
    assert _torch.returns_alias(aten.view.default) and not _torch.returns_alias(aten.clone.default)
    with Recording() as recording:
        torch.ones(()).item()
    assert [_torch.is_item_op(op) for op in recording.ops] == [False, True]


def test_is_profiling_only_inside_a_profiler():
    with torch.autograd.profiler.profile():
        assert _torch.is_profiling()
    assert not _torch.is_profiling()


def test_the_scaler_unscales_half_precision_gradients():
    weight, scaler = (
        torch.ones((), dtype=torch.float16, requires_grad=True),
        _torch.AnyDtypeGradScaler("cpu", 4),
    )
    scaler.scale(3 * weight).backward()
    scaler.unscale_(torch.optim.SGD([weight]))
    assert weight.grad == 3


def _cuda_calls():
    device = torch.device("cuda", 0)
    had_context = _torch.has_cuda_context(device)
    torch.ones(1, device=device)
    _torch.set_allocator_settings("max_split_size_mb:64")
    options = _torch.nccl_options(timedelta(seconds=7))
    return (
        (had_context, _torch.has_cuda_context(device)),
        _torch.allocator_settings()["max_split_size"],
        (options._timeout.seconds, options.is_high_priority_stream),
    )


def test_the_context_the_allocator_and_nccls_options_can_be_read_and_set(cuda):
    assert cuda(_cuda_calls, 1) == [((False, True), 64 * 2**20, (7, True))]


def _count_collectives():
    torch.distributed.init_process_group("gloo")
    group, seen = torch.distributed.new_group(), []
    if torch.distributed.get_rank() == 0:
        work = torch.distributed.all_reduce(torch.ones(1), group=group, async_op=True)
        seen = [_torch.groups_with_pending_collectives(each) for each in (threading.get_ident(), 0)]
    torch.distributed.barrier()
    torch.distributed.all_reduce(torch.ones(1), group=group) if not seen else work.wait()
    torch.distributed.barrier()
    return seen, {key: _torch.collectives_begun(each) for key, each in _torch.registered_backends().items()}


def test_a_groups_collectives_are_counted_and_seen_while_pending(cpu):
    assert cpu(_count_collectives, 2)[0] == ([{"1"}, set()], {("0", "gloo"): 2, ("1", "gloo"): 1})


def test_import_dynamo_loads_the_tracer():
    _torch.import_dynamo()
    assert "torch._dynamo.eval_frame" in sys.modules


def test_no_other_module_names_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._(version|base|schema|cdata)\b")
    files = set(Path(_torch.__file__).parent.rglob("*.py")) - {Path(_torch.__file__)}
    assert len(files) > 100 and [file.name for file in files if private.search(file.read_text())] == []


@pytest.fixture
def dynamo():
    """Leaves no sign of compiling, which would change what later runs in this process do and say."""
    from torch._dynamo.utils import compilation_time_metrics

    compilation_time_metrics.clear()
    yield
    torch.compiler.reset()
    compilation_time_metrics.clear()


def test_has_compiled_once_a_function_is_traced(dynamo):
    assert not _torch.has_compiled()
    assert traced_ops(lambda tensor: tensor.sin()) == ["sin"] and _torch.has_compiled()


def test_disable_dynamo_keeps_a_function_out_of_its_callers_graph(dynamo):
    inner = _torch.disable_dynamo(lambda tensor: tensor.cos())
    assert traced_ops(lambda tensor: inner(tensor.sin()).exp()) == ["sin", "exp"]


def test_hidden_from_dynamo_covers_what_the_function_calls_and_adds_no_wrapper(dynamo):
    def inner(tensor):
        return tensor.cos()

    def outer(tensor):
        return inner(tensor.sin())

    assert _torch.hidden_from_dynamo(outer) is outer and traced_ops(outer) == []
    assert traced_ops(inner) == ["cos"]


def test_an_unwrapped_mode_is_called_directly_and_does_not_stop_compiling(dynamo):
    @_torch.hidden_from_dynamo
    def dispatch(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))

    class Mode(_torch.UnwrappedDispatchMode):
        __torch_dispatch__ = dispatch

    assert Mode.__torch_dispatch__ is dispatch
    with Mode():
        assert traced_ops(lambda tensor: tensor.tanh()) == ["tanh"]


def test_place_of_loader_iterator_gives_the_sampler_and_the_batches_so_far():
    next(batches := iter(loader := torch.utils.data.DataLoader(range(8), 4)))
    assert _torch.place_of_loader_iterator(batches) == (loader.batch_sampler, 1)
    assert _torch.place_of_loader_iterator(iter([])) == (None, 0)


def _shard_on_each_rank():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    whole = torch.arange(10).view(5, 2)
    local, offset = _torch.shard_of(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    return local.tolist(), offset, _torch.shard_of(whole)


def test_shard_of_gives_a_local_part_and_its_offset(cpu):
    assert cpu(_shard_on_each_rank, 2)[1] == ([[6, 7], [8, 9]], [3, 0], None)


def _adapted_worker():
    calls, start = [], multiprocessing.process.BaseProcess.start
    multiprocessing.process.BaseProcess.start = lambda each: (
        calls.append(_torch.is_loader_worker(each)) or start(each)
    )
    multiprocessing.get_context("fork").Process(target=int).start()
    _torch.adapt_loader_worker(lambda: calls.append("handlers"), lambda: not calls.append("owner"))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": lambda _: calls[:4]}
    return next(iter(torch.utils.data.DataLoader([0], **options)))


def test_a_loaders_worker_is_recognised_and_adapted(cpu):
    assert cpu(_adapted_worker) == [[False, True, "handlers", "owner"]]


def test_lists_are_scaled_into_copies_and_their_norms_are_taken():
    assert as_lists(_torch.scaled_copies(given := tensors(), 0.5)) == [[1, -2], [4]]
    assert as_lists(given) == as_lists(tensors())
    norms = _torch.norm_each([torch.tensor([3.0, 4.0], dtype=torch.bfloat16)])
    assert [(each.item(), each.dtype) for each in norms] == [(5, torch.float32)]


def test_a_later_node_has_a_higher_number():
    first = torch.ones((), requires_grad=True).exp()
    assert _torch.number_of(first.exp().grad_fn) == _torch.number_of(first.grad_fn) + 1


def test_an_optimizers_hooks_can_be_listed_ordered_and_left_out():
    calls, optimizer = [], torch.optim.SGD([weight := torch.zeros(())], lr=1)
    weight.grad = torch.ones(())
    before = optimizer.register_step_pre_hook(first := lambda *_: calls.append("inner before"))
    optimizer.register_step_pre_hook(second := lambda *_: calls.append("outer before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("outer after"))
    after = optimizer.register_step_post_hook(lambda *_: calls.append("inner after"))
    optimizer.register_state_dict_pre_hook(calls.append)
    assert _torch.pre_hooks_of(optimizer) == [first, second]
    assert sum(len(getattr(optimizer, name)) for name in _torch.hook_tables_of(optimizer)) == 5
    _torch.step_without_hooks(optimizer)
    assert _torch.state_dict_without_hooks(optimizer, torch.optim.SGD)["param_groups"][0]["lr"] == 1
    assert (weight.item(), calls) == (-1, [])
    _torch.make_innermost(optimizer, before, after)
    optimizer.step()
    assert calls == ["outer before", "inner before", "inner after", "outer after"]


def _is_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("gloo")
    optimizer = ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD)
    return _torch.is_zero_redundancy(optimizer), _torch.is_zero_redundancy(optimizer.optim)


def test_zero_redundancy_optimizer_is_told_from_the_one_inside_it(cpu):
    assert cpu(_is_zero_redundancy, 2) == [(True, False)] * 2


def _broadcast_from_each():
    torch.cuda.set_device(device := torch.device("cuda", rank := int(os.environ["RANK"])))
    torch.distributed.init_process_group("nccl", device_id=device)
    values, before = [torch.full((2,), float(rank), device=device) for _ in range(2)], gpusim.counters()
    with _torch.as_one_launch(torch.distributed.group.WORLD, device):
        for source, value in enumerate(values):
            torch.distributed.broadcast(value, source, async_op=True)
    return (gpusim.counters() - before).nccl_launches, as_lists(values)


def test_broadcasts_from_several_ranks_take_one_launch(sim):
    assert sim(_broadcast_from_each, 2) == [(1, [[0, 0], [1, 1]])] * 2


def test_a_loaders_iterator_is_known_by_its_type():
    assert type(iter(torch.utils.data.DataLoader([0]))) in _torch.loader_iterator_types()


def _on_a_fake_group():
    from torch.distributed.fsdp import fully_shard

    _torch.init_fake_process_group(4)
    model = fully_shard(nn.Linear(3, 8), mesh=torch.distributed.init_device_mesh("cpu", (4,)))
    answers = [_torch.reduces_unused_parameters(model)]
    if hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True)
        answers.append(not _torch.reduces_unused_parameters(model))
    return [tuple(_torch.local_part_of(each).shape) for each in (model.weight, torch.ones(5))], any(answers)


def test_fsdp_shards_over_a_fake_group_and_shows_its_shard_and_its_setting(cpu):
    assert cpu(_on_a_fake_group, 1) == [([(2, 3), (5,)], False)]


@pytest.mark.process
def test_a_loader_that_has_forgotten_its_workers_starts_new_ones():
    loader = torch.utils.data.DataLoader([0], num_workers=1, persistent_workers=True)
    first = iter(loader)
    assert iter(loader) is first
    _torch.forget_workers(loader)
    assert iter(loader) is not first

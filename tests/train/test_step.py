"""run.step and own loops: precision, clipping, schedules, micro-batches and compiled models."""

import collections
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import paceline
import toy
from paceline.data.batch import tensors_of
from paceline.data.micro_batches import examples_in, split

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _beside_plain_torch(precision, own_loop):
    with toy.new_run(precision=precision, clip_norm=None if own_loop else 0.3) as run:
        model = toy.make_model().to(run.device)
        twin = copy.deepcopy(model)
        optimizer, twin_optimizer = toy.make_optimizer(model), toy.make_optimizer(twin)
        schedule, twin_schedule = (torch.optim.lr_scheduler.StepLR(o, 2) for o in (optimizer, twin_optimizer))
        twin_scaler = torch.amp.GradScaler(run.device.type, enabled=precision == "fp16")
        run.attach(model, optimizer, lr_scheduler=schedule)

        def step(model, optimizer, schedule, scaler, context, batch):
            optimizer.zero_grad()
            with context:
                loss = toy.loss_of(model, batch)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        for batch in run.batches(toy.stream(0, 5)):
            if own_loop:
                step(model, optimizer, schedule, run.scaler, run.forward(), batch)
            else:
                run.step(lambda batch: toy.loss_of(model, batch), batch)
            autocast = torch.autocast(run.device.type, DTYPES[precision], enabled=precision != "fp32")
            step(twin, twin_optimizer, twin_schedule, twin_scaler, autocast, batch)
        size = run.evaluate(lambda batch: {"size": model(batch[0]).element_size()}, toy.make_data(4))["size"]
        return toy.weights_of(model), toy.weights_of(twin), size


@pytest.mark.parametrize("own_loop", [False, True])
@pytest.mark.parametrize("precision", DTYPES)
def test_a_step_equals_plain_torch(cpu, tmp_path, precision, own_loop):
    ((ours, plain, size),) = cpu(_beside_plain_torch, 1, precision, own_loop)
    toy.assert_same(plain, ours)
    assert size == DTYPES[precision].itemsize
    assert "has no effect" not in (tmp_path / "run/rank0.log").read_text()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_on_a_gpu_equals_plain_torch(cuda, precision):
    ((ours, plain, size),) = cuda(_beside_plain_torch, 1, precision, False)
    toy.assert_near(ours, plain)
    assert size == 2


def _overflow_on_rank_1(rule, own_loop):
    with toy.new_run(sync=rule, precision="fp16") as run:
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run.attach(model, optimizer)

        def loss_fn(batch):
            return model(batch).float().sum() * (1e4 if (run.rank, run.steps) == (1, 1) else 2**-4)

        for batch in run.batches(iter(torch.ones(4, 1, 1))):
            if not own_loop:
                run.step(loss_fn, batch)
                continue
            optimizer.zero_grad()
            with run.forward():
                run.scaler.scale(loss_fn(batch)).backward()
            run.scaler.unscale_(optimizer)
            run.sync_gradients(optimizer)
            run.scaler.step(optimizer)
            run.scaler.update()
        return -16 * model.weight.item(), run.scaler.get_scale()


@pytest.mark.parametrize("own_loop", [False, True])
def test_a_rank_that_overflows_skips_its_update_and_still_syncs(cpu, own_loop):
    assert cpu(_overflow_on_rank_1, 2, paceline.Average(every=2), own_loop) == [(3.5, 2**16), (3.5, 2**15)]


@pytest.mark.parametrize("own_loop", [False, True])
def test_with_synced_gradients_all_ranks_skip_together(cpu, own_loop):
    assert cpu(_overflow_on_rank_1, 2, paceline.Gradient(reduce="sum"), own_loop) == [(6, 2**15)] * 2


def _half_weights(dtype, precision, rule):
    with toy.new_run(sync=rule, precision=precision, clip_norm=5.0, data={"micro_batch_size": 4}) as run:
        model = nn.Linear(6, 3).to(run.device, dtype)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.3))

        def loss_fn(batch):
            return F.cross_entropy(model(batch[0].to(dtype)).float(), batch[1])

        losses = [run.step(loss_fn, batch).item() for batch in run.batches(toy.stream(run.rank, 40))]
        return sum(losses[-10:]) / sum(losses[:3]) * 0.3, toy.weights_of(model)


@pytest.mark.parametrize("rule", [paceline.Gradient(), paceline.Easgd(every=2)], ids=lambda rule: rule.name)
@pytest.mark.parametrize(("weights", "precision"), [("bf16", "fp32"), ("bf16", "bf16"), ("fp16", "fp16")])
def test_half_precision_weights_learn(cpu, weights, precision, rule):
    ratios, results = zip(*cpu(_half_weights, 2, DTYPES[weights], precision, rule), strict=True)
    toy.assert_same(*results)
    assert max(ratios) < 0.6 and results[0]["weight"].dtype == DTYPES[weights]


def _whole_and_in_parts(size, by_tokens):
    with toy.new_run(data={"micro_batch_size": size}) as run:
        model = nn.Linear(6, 3).to(run.device)
        twin = copy.deepcopy(model)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=0.0))
        inputs, targets = (tensor.to(run.device) for tensor in toy.make_data(11).tensors)
        if by_tokens:
            targets[[0, 1, 2, 4, 9]] = -100
        sizes = []

        def loss_fn(batch):
            sizes.append(len(batch["names"]))
            (inputs, targets), weights = batch["pair"], batch["class weights"]
            counted = targets >= 0
            losses = F.cross_entropy(model(inputs), targets.clamp(min=0), weights, reduction="none")
            loss = (losses * counted).sum() / counted.sum()
            return (loss, counted.sum()) if by_tokens else loss

        batch = {"pair": (inputs, targets), "names": list("abcdefghijk"), "class weights": inputs.new_ones(3)}
        loss, whole = run.step(loss_fn, batch), F.cross_entropy(twin(inputs), targets)
        whole.backward()
        return (loss, model.weight.grad), (whole.detach(), twin.weight.grad), sizes


@pytest.mark.parametrize("by_tokens", [False, True])
@pytest.mark.parametrize(("size", "sizes"), [(3, [3, 3, 3, 2]), (10, [10, 1]), (64, [11])])
def test_micro_batches_give_the_whole_batchs_loss_and_gradient(cpu, size, sizes, by_tokens):
    ((parts, whole, seen),) = cpu(_whole_and_in_parts, 1, size, by_tokens)
    toy.assert_near(parts, whole)
    assert seen == sizes


def test_micro_batches_with_token_counts_on_a_gpu(cuda):
    ((parts, whole, _),) = cuda(_whole_and_in_parts, 1, 3, True)
    toy.assert_near(parts, whole)


class Encoding(collections.UserDict):
    """Shaped like Hugging Face's BatchEncoding."""

    def __getattr__(self, name):
        try:
            return vars(self)["data"][name]
        except KeyError:
            raise AttributeError(name) from None


class Fields(collections.abc.MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, name):
        return self.fields[name]

    def __setitem__(self, name, value):
        self.fields[name] = value

    def __delitem__(self, name):
        del self.fields[name]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


Pair = collections.namedtuple("Pair", "x y")
TWO, IMAGES = torch.arange(2), [torch.zeros(3, 4), torch.ones(3, 5)]


@pytest.mark.parametrize(
    ("batch", "second"),
    [
        ([TWO, TWO + 5], [TWO[1:], TWO[1:] + 5]),
        ((TWO, 0.5), (TWO[1:], 0.5)),
        (Fields(ids=TWO), Fields(ids=TWO[1:])),
        (Pair(TWO, 7), Pair(TWO[1:], 7)),
        (Encoding(ids=TWO, lists=[[1, 2, 3], [4]]), Encoding(ids=TWO[1:], lists=[[4]])),
        ((IMAGES, [{"label": 1}, {"label": 2}]), (IMAGES[1:], [{"label": 2}])),
        ({"mask": torch.ones(5, 5), "x": TWO}, {"mask": torch.ones(5, 5), "x": TWO[1:]}),
    ],
)
def test_nested_batches_are_split_by_example(batch, second):
    _, (part, count) = split(batch, examples_in(batch, step_examples=2), 1, step_examples=2)
    assert count == 1 and type(part) is type(second)
    torch.testing.assert_close(part, second)


def test_a_time_major_batch_is_not_cut_along_time():
    batch = (torch.zeros(12, 8, 3), torch.zeros(12, 8))
    with pytest.raises(paceline.PacelineError, match="batch_first=True"):
        split(batch, examples_in(batch, step_examples=8), 4, step_examples=8)


def test_an_encodings_word_ids_follow_its_rows():
    batch = Encoding(ids=TWO)
    batch._encodings = ["first", "second"]
    assert [part._encodings for part, _ in split(batch, 2, 1, step_examples=2)] == [["first"], ["second"]]


def _ignore_the_settings():
    with toy.new_run(precision="bf16", clip_norm=1.0, data={"micro_batch_size": 2}) as run:
        model = toy.make_model()
        run.attach(model, optimizer := toy.make_optimizer(model))
        for batch in run.batches(toy.stream(0, 3)):
            toy.loss_of(model, batch).backward()
            optimizer.step()


def test_settings_that_an_own_loop_ignores_are_pointed_out_once(cpu, tmp_path):
    cpu(_ignore_the_settings)
    assert (tmp_path / "run/rank0.log").read_text().count("has no effect on this loop") == 3


def _compiled_and_plain(rule):
    results = []
    for compiled in (True, False):
        with toy.new_run(run_dir=f"run{compiled}", sync=rule, data={"micro_batch_size": 4}) as run:
            model = toy.make_model()
            network = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
            run.attach(network, toy.make_optimizer(network))
            for batch in run.batches(toy.stream(run.rank, 7)):
                run.step(lambda batch, network=network: toy.loss_of(network, batch), batch)
                run.evaluate(lambda batch, network=network: {"x": network(batch[0]).sum()}, toy.make_data(8))
            results.append(toy.weights_of(model))
    return results


def test_a_compiled_model_trains_like_a_plain_one(cpu):
    for compiled, plain in cpu(_compiled_and_plain, 2, paceline.Diloco(every=2, warmup_steps=2)):
        toy.assert_near(compiled, plain)


def _train_once(run_dir):
    with toy.new_run(run_dir=run_dir) as run:
        model = toy.make_model().to(run.device)
        run.attach(model, toy.make_optimizer(model))
        for batch in run.batches(toy.stream(0, 1)):
            run.step(lambda batch: toy.loss_of(model, batch), batch)
    return weakref.ref(model)


def _outlives_its_run():
    gc.disable()
    model = _train_once("first")
    with toy.new_run(run_dir="second"):
        return model() is not None


def test_a_later_run_does_not_find_an_earlier_ones_model_on_the_gpu(cuda):
    assert cuda(_outlives_its_run) == [False]


@pytest.mark.parametrize("boxes", [(1, 2, 5), (2, 2), (1, 2, 4, 5)])
@pytest.mark.parametrize("is_sharded", [True, False])
def test_a_detection_batch_is_counted_and_cut_by_example(boxes, is_sharded):
    images = tuple(torch.rand(3, 8 + n, 9) for n in boxes)
    targets = tuple({"boxes": torch.rand(n, 4), "size": torch.tensor([8 + n, 9])} for n in boxes)
    dealt = len(boxes) if is_sharded else None
    assert examples_in((images, targets), dealt) == len(boxes)
    parts = [part for part, _ in split((images, targets), len(boxes), 1, dealt)]
    toy.assert_same([((image,), (target,)) for image, target in zip(images, targets, strict=True)], parts)


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize(
    "example",
    [
        lambda n: (torch.rand(3, 8 + n, 9), n),
        lambda n: [torch.rand(3, 8), torch.tensor(n)],
        lambda n: (torch.rand(3, 8 + n, 9), torch.zeros(8 + n, 9, dtype=torch.long)),
        lambda n: (torch.rand(3, 8, 8), {"boxes": torch.rand(3 + n, 4)}),
        lambda n: {"tokens": torch.arange(2 + n), "name": f"text {n}"},
    ],
)
def test_a_list_of_uncollated_examples_is_counted_and_cut_by_example(example, count):
    batch = [example(n) for n in range(count)]
    assert examples_in(batch, None) == count
    parts = [part for part, _ in split(batch, count, 1, None)]
    assert [[id(each) for each in part] for part in parts] == [[id(each)] for each in batch]


@pytest.mark.parametrize(("examples", "views"), [(2, 2), (8, 2), (3, 3), (8, 3)])
def test_views_of_a_whole_batch_are_not_taken_for_examples(examples, views):
    x, y, names = torch.rand(examples, 5), torch.arange(examples), ("name",) * examples
    records = [[x, names], {"x": x, "y": y, "task": "a"}, {"x": x, "mask": None}, (x, y, y, 0.3)]
    for record in records + [{"x": x, "size": 224}] * (views == 2):
        batch = [record] * views
        assert examples_in(batch, None) == examples
        for part, _ in split(batch, examples, 1, examples):
            assert len(part) == views
            assert {len(tensor) for tensor in tensors_of(part)} == {1}


def _step_in_pairs(examples):
    with toy.new_run(data={"micro_batch_size": 2}) as run:
        run.attach(model := toy.make_model(), toy.make_optimizer(model))
        for batch in run.batches(iter([toy.make_data(examples).tensors])):
            run.step(lambda batch: toy.loss_of(model, batch), batch)


def test_batch_norm_on_a_micro_batch_of_one_names_the_setting(cpu):
    toy.assert_all_fail(cpu.outcomes(_step_in_pairs, 1, 5), "micro_batch_size cut 5 examples", "3 or more")


def test_lists_of_stacked_fields_are_not_taken_for_examples():
    views, labels = [torch.rand(6, 3), torch.rand(6, 3)], torch.arange(6)
    domains = [[views[0], labels], [torch.ones(4, 4), torch.arange(4)]]
    named = [{"view": view, "names": list("abcdef")} for view in views]
    sequences = [tuple(torch.rand(1 + n) for n in range(6))] * 2
    unlike = [[views[0], labels], [torch.ones(4, 4), torch.ones(4)]]
    for batch in ([views, labels], [views, views], unlike, domains, named, sequences):
        assert examples_in(batch, None) == 6


@pytest.mark.parametrize("lengths", [(4, 2, 2, 1), (1, 4, 2, 3), (1, 2)])
def test_a_packed_sequence_is_cut_by_example(lengths):
    sequences, labels = [torch.rand(n, 2) for n in lengths], torch.arange(len(lengths))
    batch = [pack_sequence(sequences, enforce_sorted=lengths[0] == 4), labels]
    parts = [part for part, _ in split(batch, examples_in(batch, len(lengths)), 3, len(lengths))]
    toy.assert_same(sequences, [each for packed, _ in parts for each in unpack_sequence(packed)])
    toy.assert_same(labels, torch.cat([part for _, part in parts]))


def _step_on_one_row():
    with toy.new_run(data={"batch_size": 4, "micro_batch_size": 2}) as run:
        _, loss_fn = toy.attach(run)
        for row in run.batches(torch.ones(8, 9), collate_fn=lambda examples: torch.cat(examples)[None]):
            run.step(lambda row: loss_fn((row.view(6, 6), torch.zeros(6, dtype=torch.long))), row)


def test_examples_joined_into_one_row_get_one_warning(cpu, tmp_path):
    cpu(_step_on_one_row)
    assert (tmp_path / "run/rank0.log").read_text().count("4 examples are in one row") == 1
    assert "unused_setting" in (tmp_path / "run/memory.json").read_text()


def _packed_on_a_gpu():
    sequences = [torch.full((n, 2), float(n), device="cuda") for n in (1, 4, 2)]
    parts = split(pack_sequence(sequences, enforce_sorted=False), 3, 2, None)
    return [[each.tolist() for each in unpack_sequence(part)] for part, _ in parts]


def test_a_packed_sequence_is_cut_on_a_gpu(cuda):
    assert cuda(_packed_on_a_gpu) == [[[[[1.0] * 2], [[4.0] * 2] * 4], [[[2.0] * 2] * 2]]]

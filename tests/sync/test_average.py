"""sync=average and sync=none against the oracle, on every transport."""

import copy
import gc

import psutil
import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

import paceline
import toy
from oracle import Alone, Oracle

CPU_WORLDS = [(1, "auto"), (2, "shared"), (2, "collective"), (3, "shared"), (3, "collective")]
LOGGED_AS = {"auto": "none", "shared": "shared memory", "collective": "gloo"}


@pytest.mark.parametrize(("world", "transport"), CPU_WORLDS)
@pytest.mark.parametrize("counts", [(7, 7, 7), (7, 12, 0)])
def test_average_equals_the_oracle(cpu, tmp_path, world, transport, counts):
    oracle = Oracle(world, every=5)
    expected = oracle.train(counts[:world], epochs=2)
    weights = cpu(toy.train, world, counts, 2, sync=paceline.Average(every=5, transport=transport))
    toy.assert_near(weights, expected)
    toy.assert_same(*weights, load_file(tmp_path / "run/model.safetensors"))
    summary = toy.read(tmp_path, "summary.json")
    assert (summary["status"], summary["world_size"], summary["syncs"]) == ("finished", world, oracle.syncs)
    assert (summary["steps"], summary["samples"]) == (2 * max(counts[:world]), 16 * sum(counts[:world]))
    assert f"transport: {LOGGED_AS[transport]}" in (tmp_path / f"run/rank{world - 1}.log").read_text()


@pytest.mark.parametrize(
    ("world", "backend", "counts"), [(2, "nccl", (7, 7)), (3, "nccl", (7, 12, 0)), (2, "gloo", (4, 6))]
)
def test_average_equals_the_oracle_on_gpus(cuda, world, backend, counts):
    device = "cuda:0" if backend == "gloo" else "auto"
    weights = cuda(toy.train, world, counts, sync=paceline.Average(every=5), backend=backend, device=device)
    toy.assert_near(weights, Oracle(world, every=5).train(counts), tolerance=1e-4)
    toy.assert_same(*weights)


def test_without_sync_ranks_keep_their_own_and_rank_0_is_saved(cpu, tmp_path):
    weights = cpu(toy.train, 2, (5, 9), sync=paceline.NoSync(every=2))
    toy.assert_near(weights, Alone(2, every=2).train((5, 9)))
    toy.assert_same(weights[0], load_file(tmp_path / "run/model.safetensors"))
    assert toy.read(tmp_path, "summary.json")["syncs"] == 0


def _plain_and_paced():
    def fit(run):
        model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.3), nn.BatchNorm1d(16), nn.Linear(16, 3))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loader = torch.utils.data.DataLoader(toy.make_data(50), batch_size=8, shuffle=True)
        if run:
            run.attach(model, optimizer)
        for _ in run.epochs(3) if run else range(3):
            for batch in run.batches(loader) if run else loader:
                optimizer.zero_grad()
                toy.loss_of(model, batch).backward()
                optimizer.step()
        return toy.weights_of(model)

    torch.manual_seed(5)
    plain = fit(None)
    with toy.new_run(seed=5, sync=paceline.Average(every=2)) as run:
        return plain, fit(run), torch.distributed.is_initialized()


def test_one_rank_equals_a_plain_loop_bit_for_bit_with_no_process_group(cpu):
    ((plain, paced, has_group),) = cpu(_plain_and_paced)
    toy.assert_same(plain, paced)
    assert not has_group


class Odd(nn.Module):
    """Every awkward kind of tensor, several of them larger than a chunk."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)

        def parameter(*shape, dtype=torch.float32, change=lambda tensor: tensor):
            return nn.Parameter(change(torch.randn(shape, dtype=dtype).to(device)))

        self.large = parameter(1_300_003)
        self.tied = self.large
        self.alias = nn.Parameter(self.large.data)
        self.empty = parameter(0, 3)
        self.scalar = parameter()
        self.channels_last = parameter(64, 32, 3, 3, change=lambda t: t.to(memory_format=torch.channels_last))
        self.transposed = parameter(700, 900, change=torch.t)
        self.with_gaps = parameter(1500, 1001, change=lambda t: t[:, 1:800])
        self.brain = parameter(1_100_001, dtype=torch.bfloat16)
        self.near_overflow = parameter(1001, dtype=torch.float16, change=lambda t: t.sign() * 60_000)
        self.double_ = parameter(77, dtype=torch.float64)
        self.complex = parameter(5, dtype=torch.complex64)
        self.frozen = parameter(50_000).requires_grad_(False)
        self.ema = parameter(512, change=torch.zeros_like).requires_grad_(False)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1).to(device))
        self.register_buffer("table", torch.randn(999).to(device))
        self.register_buffer("expanded", torch.randn(3, 1).to(device).expand(3, 5))
        self.register_buffer("counter", torch.tensor(2**60 + 1, device=device))
        self.register_buffer("flags", torch.tensor([True, False, True], device=device))

    def drift(self, rank):
        for name, tensor in self.named_parameters():
            if name not in ("alias", "frozen"):
                tensor.data += 32 * rank if name == "near_overflow" else rank

    def layout(self):
        return [(t.data_ptr(), t.stride(), t.untyped_storage().nbytes()) for t in self.state_dict().values()]


def _sync_odd_model(transport):
    with toy.new_run(sync=paceline.Average(transport=transport)) as run:
        model = Odd(run.device)
        layout = model.layout()
        model.drift(run.rank)
        run.attach(model)
        attached = toy.weights_of(model)
        run.sync()
        agreed = toy.weights_of(model)
        model.drift(run.rank)
        run.sync()
        assert model.layout() == layout and model.tied is model.large
        return attached, agreed, toy.weights_of(model)


def _check_odd_model(results, tmp_path, in_place):
    replicas = [Odd("cpu") for _ in results]
    start = toy.weights_of(replicas[0])
    for rank, replica in enumerate(replicas):
        replica.drift(rank)
    expected = dict(start)
    for name, tensor in replicas[0].named_parameters(remove_duplicate=False):
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        total = sum(replica.state_dict()[name].to(wide) for replica in replicas)
        expected[name] = (total / len(replicas)).to(tensor.dtype)
    exact = ["brain", "near_overflow", "frozen", "mask", "table", "counter", "flags"] if in_place else start
    for attached, agreed, averaged in results:
        toy.assert_same(start, attached)
        toy.assert_same({name: start[name] for name in exact}, {name: agreed[name] for name in exact})
        torch.testing.assert_close(averaged, expected)
        toy.assert_same(results[0][2], averaged)
    saved = load_file(tmp_path / "run/model.safetensors")
    toy.assert_same({name: t for name, t in results[0][2].items() if name not in ("tied", "alias")}, saved)


@pytest.mark.parametrize(("world", "transport"), CPU_WORLDS)
def test_odd_tensors_are_averaged_where_they_lie(cpu, tmp_path, world, transport):
    _check_odd_model(cpu(_sync_odd_model, world, transport), tmp_path, in_place=False)


@pytest.mark.parametrize("world", [2, 3])
def test_odd_tensors_are_averaged_over_nccl(cuda, tmp_path, world):
    _check_odd_model(cuda(_sync_odd_model, world, "auto"), tmp_path, in_place=True)


def _tied_model():
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 11))
    model[1].weight = model[0].weight
    return model


def _save_tied():
    with toy.new_run() as run:
        model = _tied_model()
        run.attach(model, toy.make_optimizer(model))
        for batch in run.batches(torch.arange(11)):
            run.step(lambda batch: model(batch).square().mean(), batch)
            copy.deepcopy(model)
        return toy.weights_of(model)


def test_tied_weights_load_from_the_saved_model(cpu, tmp_path):
    weights = cpu(_save_tied, 2)
    model = _tied_model()
    load_model(model, tmp_path / "run/model.safetensors")
    toy.assert_same(weights[0], toy.weights_of(model))


def _change_after_attach():
    with toy.new_run() as run:
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(2, 2).requires_grad_(False))
        run.attach(model)
        seen = []
        changes = [
            lambda: model.to(torch.float64),
            lambda: model.to(memory_format=torch.channels_last),
            lambda: model.load_state_dict(toy.weights_of(model), assign=True),
            lambda: model.append(nn.Linear(1, 1)),
            lambda: model.requires_grad_(True),
        ]
        for offset, change in enumerate(changes):
            run.sync()
            change()
            for parameter in model.parameters():
                parameter.data.fill_(offset + run.rank)
            run.sync()
            seen.append({value for p in model.parameters() for value in p.flatten().tolist()})
        return seen


def test_changes_to_the_model_after_attach_are_followed(cpu):
    assert cpu(_change_after_attach, 2) == [[{0.5}, {1.5}, {2.5}, {3.5}, {4.5}]] * 2


def _replace_under_the_optimizer():
    with toy.new_run() as run:
        model, _ = toy.attach(run)
        model.load_state_dict(toy.weights_of(model), assign=True)
        list(run.batches(toy.stream(0, 1)))


def test_weights_replaced_under_the_optimizer_are_refused(cpu):
    toy.assert_all_fail(cpu.outcomes(_replace_under_the_optimizer, 2), "0.weight was replaced", "assign=True")


def _two_optimizers():
    with toy.new_run(sync=paceline.Average(every=4)) as run:
        model = nn.ModuleDict({"a": toy.make_model(), "b": toy.make_model()})
        optimizers = {name: toy.make_optimizer(network) for name, network in model.items()}
        run.attach(model, *optimizers.values())
        seen = []
        for batch in run.batches(toy.stream(run.rank, 10)):
            seen.append(model["a"][0].weight.sum().item())
            for name, optimizer in optimizers.items():
                run.step(lambda batch, name=name: toy.loss_of(model[name], batch), batch, optimizer)
        return seen


def test_the_period_counts_batches_and_not_optimizer_steps(cpu):
    first, second = cpu(_two_optimizers, 2)
    assert [step for step in range(10) if first[step] == second[step]] == [0, 4, 8]


def _many_syncs(transport):
    with toy.new_run(sync=paceline.Average(every=1, transport=transport)) as run:
        toy.attach(run)
        process, readings = psutil.Process(), []
        for _ in run.batches(iter(range(1700))):
            if run.steps in (300, 1699):
                gc.collect()
                readings.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
        return readings


@pytest.mark.parametrize("transport", ["shared", "collective"])
@pytest.mark.slow
def test_over_a_thousand_syncs_keep_memory_flat(cpu, transport):
    # gloo's flight recorder grows until it holds this many collectives.
    env = {"TORCH_FR_BUFFER_SIZE": 100}
    for early, late in cpu(_many_syncs, 2, transport, env=env, timeout_s=120):
        assert late[0] - early[0] < 2**20
        assert late[1:] == early[1:]


def _sync_nested_parameters(cut):
    with toy.new_run() as run:
        block = torch.ones(100_000, device=run.device)
        model = nn.ParameterList([block[:80_000], block[20_000:cut]])
        run.attach(model)
        for _ in run.batches(iter(range(1 + 2 * run.rank))):
            model[0].data += 1
        return model[0].unique().tolist()


def test_a_parameter_inside_another_is_synced_once(cuda):
    assert cuda(_sync_nested_parameters, 2, 60_000) == [[3.5]] * 2


def test_parameters_that_overlap_in_part_are_refused(cpu):
    toy.assert_all_fail(cpu.outcomes(_sync_nested_parameters, 2, 90_000), "1 and 0 overlap")


def _break_with_no_optimizer():
    with toy.new_run(sync=paceline.Average(every=2)) as run:
        run.attach(model := nn.ParameterList([torch.zeros(1)]))
        for _ in run.batches(iter(range(9))):
            model[0].data += 2 * run.rank
            if run.steps == 2:
                break
        return model[0].item()


def test_updates_by_hand_before_a_break_are_synced(cpu):
    assert cpu(_break_with_no_optimizer, 2) == [3, 3]

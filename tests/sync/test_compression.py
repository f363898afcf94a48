"""sync.compress: the codecs, the consensus, the bytes sent, and the state that it takes."""

import pytest
import torch
from torch import nn

import paceline
import resuming
import toy
from economy import expect_many_runs
from paceline.sync import footprint
from paceline.sync.compression.codecs import Int3, Int8, open_codec
from test_cuda_path import MiB, peak_alone, train_wide
from test_rules import _check_each, _train_each

BLOCK = Int8.block


def _round_trip(name, values, offset=0.3):
    codec = open_codec(name, torch.device("cpu"))
    wire = torch.zeros(len(values), codec.row_bytes(values.shape[1]), dtype=torch.uint8)
    codec.shift(offset)
    codec.encode(values.clone(), wire)
    codec.decode(wire, result := torch.empty_like(values))
    return result


@pytest.mark.parametrize("width", [1, 5, BLOCK, BLOCK + 1, 5 * BLOCK - 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_int8_is_within_a_level_of_its_own_block(width, dtype):
    generator = torch.Generator().manual_seed(width)
    sizes = 10.0 ** torch.randint(-30, 30, (3, 5), generator=generator).repeat_interleave(BLOCK, 1)
    values = (torch.randn(3, width, generator=generator) * sizes[:, :width]).to(dtype)
    errors = (_round_trip("int8", values) - values).abs()
    for error, block in zip(errors.split(BLOCK, 1), values.split(BLOCK, 1), strict=True):
        assert (error <= block.abs().amax(1, keepdim=True) / 127).all()


@pytest.mark.parametrize("width", [1, 2, 4, Int3.block, Int3.block + 1, 5 * Int3.block - 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_int3_is_within_a_level_of_its_own_block_and_right_on_average(width, dtype):
    generator = torch.Generator().manual_seed(width)
    sizes = 10.0 ** torch.randint(-30, 30, (20, 5), generator=generator).repeat_interleave(Int3.block, 1)
    values = (torch.randn(20, width, generator=generator) * sizes[:, :width]).to(dtype)
    errors = torch.stack([_round_trip("int3", values, turn / 100) - values for turn in range(100)])
    for error, block in zip(errors.split(Int3.block, 2), values.split(Int3.block, 1), strict=True):
        peaks = block.abs().amax(1, keepdim=True)
        assert (error.abs() <= 0.51 * peaks).all()
        assert (error.mean(0).abs() <= 0.01 * peaks).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_int3_keeps_any_three_levels_in_a_byte_and_gives_the_largest_value_the_longer_side(sign):
    triples = torch.cartesian_prod(*[torch.arange(-2.0, 4)] * 3)
    values = torch.full((3, 2 * len(triples)), 3.0)
    values[:, ::2] = triples.T
    values = sign * values.view(1, -1)
    results = torch.stack([_round_trip("int3", values, turn / 3) for turn in range(3)])
    torch.testing.assert_close(results.median(0).values, values, atol=0, rtol=0.01)


@pytest.mark.parametrize(("name", "slack"), [("bf16", 1e-6), ("int8", 1e-6), ("int3", 0.34)])
def test_zero_stays_zero_and_what_is_not_finite_stays_so(name, slack):
    values = torch.zeros(4, 3)
    values[1:, 0] = torch.tensor([1.0, torch.inf, torch.nan])
    for turn in range(50):
        result = _round_trip(name, values, turn / 50)
        torch.testing.assert_close(result[:2], values[:2], atol=0, rtol=slack)
        assert not result[2:, 0].isfinite().any()


def _creep_beside_a_large_change():
    with toy.new_run(sync=paceline.Average(every=1, compress="int8")) as run:
        run.attach(model := nn.ParameterList([torch.zeros(2 * BLOCK)]))
        for step in run.batches(iter(range(200))):
            model[0].data += 0.002 * run.rank
            model[0].data[::BLOCK] += (-1) ** step
        return model[0].detach()


def test_a_change_of_less_than_a_level_gets_through(cpu):
    weights = cpu(_creep_beside_a_large_change, 2)
    toy.assert_same(*weights)
    torch.testing.assert_close(weights[0], torch.full((2 * BLOCK,), 0.2), atol=0.06, rtol=0)
    assert weights[0].mean().item() == pytest.approx(0.2, rel=0.03)


CASES = [
    (name, {"compress": compress, **keys})
    for name, compress, keys in [
        ("Average", "int8", {"warmup_steps": 2, "optimizer_state": "average"}),
        ("Average", "bf16", {}),
        ("Gradient", "int8", {}),
        ("Gradient", "bf16", {"reduce": "sum"}),
        ("Easgd", "int8", {"offload": True}),
        ("Downpour", "bf16", {}),
        ("Diloco", "int8", {}),
    ]
]


@pytest.mark.parametrize(("world", "transport"), [(2, "collective"), (3, "shared"), (4, "collective")])
def test_each_rule_stays_near_the_oracle_and_ranks_agree_exactly(cpu, tmp_path, world, transport):
    counts = (4, 7, 0, 7)
    _check_each(cpu(_train_each, world, CASES, counts, 1, transport), CASES, counts, 1, tmp_path, 0.01)


@pytest.mark.parametrize(("backend", "counts"), [("nccl", (3, 4, 0)), ("gloo", (4, 3))])
def test_each_rule_stays_near_the_oracle_on_gpus(cuda, tmp_path, backend, counts):
    device = "cuda:0" if backend == "gloo" else "auto"
    results = cuda(_train_each, len(counts), CASES, counts, 1, backend=backend, device=device)
    _check_each(results, CASES, counts, 1, tmp_path, 0.01)


def _small_changes_to_large_weights(transport, numel=2_500_003):
    expect_many_runs()
    results = {}
    for compress in ("none", "bf16", "int8", "int3"):
        with toy.new_run(
            run_dir=compress, sync=paceline.Average(compress=compress, transport=transport)
        ) as run:
            torch.manual_seed(0)
            sizes = (numel, 5, 70_001)
            run.attach(model := nn.ParameterList(10 * torch.randn(size) for size in sizes).to(run.device))
            for parameter in model:
                parameter.data += 1e-2 * torch.randn(parameter.shape).to(run.device)
            run.sync()
            results[compress] = torch.cat(list(toy.weights_of(model).values()))
    return results


def _check_changes_and_bytes(results, tmp_path):
    toy.assert_same(*results)
    sent = {name: toy.read(tmp_path, "metrics.jsonl", name)[0]["sync_bytes"] for name in results[0]}
    for name, slack, ratio in (("bf16", 3e-4, 1.99), ("int8", 7e-4, 3.85), ("int3", 4e-2, 10.26)):
        assert 0 < (results[0][name] - results[0]["none"]).abs().max() < slack
        assert ratio < sent["none"] / sent[name] < ratio + 0.05


@pytest.mark.parametrize(("world", "transport"), [(2, "shared"), (3, "collective")])
def test_the_error_goes_by_the_change_and_the_bytes_fall(cpu, tmp_path, world, transport):
    _check_changes_and_bytes(cpu(_small_changes_to_large_weights, world, transport), tmp_path)


def test_the_error_goes_by_the_change_and_the_bytes_fall_over_nccl(cuda, tmp_path):
    _check_changes_and_bytes(cuda(_small_changes_to_large_weights, 3, "auto", 1_200_003), tmp_path)


def _gradients_over_many_steps(steps):
    with toy.new_run(sync=paceline.CompressedGradient(transport="collective")) as run:
        model = nn.ParameterList(torch.zeros(size) for size in (1001, 2, 333)).to(run.device)
        run.attach(model, torch.optim.SGD(model.parameters(), lr=1 / steps))
        slopes = torch.linspace(-1, 1, 1336, device=run.device).mul(50).sin() * (run.rank + 1)
        for batch in run.batches(iter(torch.zeros(steps, 1))):
            run.step(lambda _: -torch.cat(list(model)).dot(slopes), batch)
        return torch.cat(list(toy.weights_of(model).values())), slopes.cpu()


def _check_gradients(results):
    weights, slopes = zip(*results, strict=True)
    toy.assert_same(*weights)
    # In one step a level is at least 0.5.
    assert 1e-3 < (weights[0] - torch.stack(slopes).mean(0)).abs().max() < 0.15


def test_three_bit_gradients_add_up_to_the_exact_ones(cpu):
    _check_gradients(cpu(_gradients_over_many_steps, 3, 40))


def test_three_bit_gradients_add_up_to_the_exact_ones_over_nccl(cuda):
    _check_gradients(cuda(_gradients_over_many_steps, 2, 20))


def _load_after_attach_and_spoil():
    with toy.new_run(sync=paceline.Average(every=1, compress="int8")) as run:
        run.attach(model := nn.ParameterDict({"w": torch.zeros(300)}))
        model["w"].data.copy_(loaded := torch.linspace(-50, 50, 300))
        for step in run.batches(iter(range(4))):
            assert torch.equal(model["w"], loaded)
            if (run.rank, step) == (1, 2):
                model["w"].data[0] = torch.inf


def test_loaded_weights_stay_exact_and_infinity_is_named(cpu):
    toy.assert_all_fail(cpu.outcomes(_load_after_attach_and_spoil, 2), "w holds NaN", "rank 1 at step 3")


def test_bases_and_rounding_resume_exactly(cpu):
    rule = paceline.Average(every=2, warmup_steps=2, compress="int8")
    resuming.assert_all_resume_exactly(cpu(resuming.from_each_checkpoint, 3, resuming.training, sync=rule))


@pytest.mark.parametrize("offload", [False, True])
def test_the_base_over_nccl_is_a_line_of_the_report_and_is_foreseen(cuda, tmp_path, offload):
    alone = peak_alone(cuda, 2048)
    rule, size = (
        paceline.Average(every=2, compress="int8", offload=offload, check_finite=False),
        2048 * 2049 * 16,
    )
    peaks = cuda(train_wide, 2, 2048, sync=rule, values=False)
    for peak, record in zip(peaks, toy.read(tmp_path, "memory.json")["ranks"], strict=True):
        assert record["sync_parts"].get("compression base") == (None if offload else size)
        assert peak - alone == pytest.approx(record["items"]["sync"], abs=5 * MiB)
        assert peak - alone <= footprint.sync_bytes(rule, size, 2, "cuda")

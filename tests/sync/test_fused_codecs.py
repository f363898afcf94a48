"""The Triton codecs against the eager ones: in the interpreter, in the compiler, and on CUDA."""

import importlib.util
import itertools
import logging
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gpusim
from gpusim.triton_launches import interpret
from paceline.sync.compression.codecs import open_codec
from paceline.sync.compression.fused_codecs import MOST_ROWS, FusedInt3, FusedInt8

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
FUSED = {"int8": FusedInt8, "int3": FusedInt3}
EAGER_ONLY = {"GPUSIM_TRITON": "0"}
# Round the ends of blocks, thirds and tiles.
SIZES = (1, 2, 3, 4, 36, 37, 107, 108, 110, 128, 129, 513, 864, 865, 1733)
UNWRITTEN = 0xA5

needs_triton = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="needs Triton, which CPU builds of torch lack"
)
each_codec = pytest.mark.parametrize("name", FUSED)


def _sample(rows, numel):
    """Random values whose size changes every 50 columns, from denormal to nearly the largest."""
    generator = torch.Generator().manual_seed(numel)
    sizes = torch.tensor([0, 1e-43, 1e-38, 1e-36, 1e-20, 1e-3, 1, 1, 1e20, 3e38])
    picks = torch.randint(len(sizes), (rows, numel // 50 + 1), generator=generator)
    values = 2 * torch.rand(rows, numel, generator=generator) - 1
    return values * sizes[picks].repeat_interleave(50, 1)[:, :numel] + 0.0


def _inside_margins(rows, width, dtype, device):
    """A buffer, and rows in it that are apart and unaligned."""
    buffer = torch.full((rows, width + 8), UNWRITTEN, dtype=dtype, device=device)
    return buffer, buffer[:, 4:-4]


def _results(codec, sample, shares, device, offset=7.3):
    """Each method's output on the CPU. Those of `encode` and `decode` come with their margins."""
    rows, numel = sample.shape
    wire_buffer, wire = _inside_margins(rows, codec.row_bytes(numel), torch.uint8, device)
    buffer, values = _inside_margins(rows, numel, sample.dtype, device)
    codec.shift(offset)
    codec.encode(values.copy_(sample), wire)
    codec.decode(wire, values.fill_(torch.nan))
    decoded = buffer.to(CPU, copy=True)
    total = codec.decode_sum(wire, shares, values.fill_(torch.nan))
    assert total.data_ptr() in [row.data_ptr() for row in values]
    assert (buffer[:, :4] == UNWRITTEN).all() and (buffer[:, -4:] == UNWRITTEN).all()
    return wire_buffer.cpu(), decoded, total.cpu()


def _assert_same_results(got, expected):
    assert torch.equal(got[0], expected[0])
    assert torch.equal(got[1].view(torch.uint8), expected[1].view(torch.uint8))
    torch.testing.assert_close(got[2], expected[2], rtol=1e-6, atol=1e-44)


def _interpreted(name, cases):
    with mock.patch("triton.runtime.jit.JITFunction.run", interpret):
        return [_results(FUSED[name](CPU), sample, shares, CPU) for sample, shares in cases]


def _on_cuda(name, cases):
    codec = open_codec(name, GPU)
    return type(codec).__name__, [_results(codec, sample, shares, GPU) for sample, shares in cases]


def _check_against_the_cpu(name, cases, results):
    for (sample, shares), got in zip(cases, results, strict=True):
        _assert_same_results(got, _results(open_codec(name, CPU), sample, shares, CPU))


def _finite_cases():
    return [(_sample(2, numel), (0.25, 0.5)) for numel in SIZES]


@needs_triton
@each_codec
def test_the_kernels_give_the_eager_bits_and_write_nothing_else(cpu, name):
    cases = _finite_cases()
    _check_against_the_cpu(name, cases, cpu(_interpreted, 1, name, cases)[0])


@needs_triton
@each_codec
def test_cuda_gets_the_fused_codec_and_it_gives_the_eager_bits(cuda, name):
    cases = [*_finite_cases(), (_sample(3, 100).double().clamp(-1e30, 1e30), (0.5, 0, 0.5))]
    [(kind, results)] = cuda(_on_cuda, 1, name, cases)
    assert kind == FUSED[name].__name__
    _check_against_the_cpu(name, cases, results)


def _eager_on_cuda(name, cases):
    return [_results(FUSED[name].eager_type(GPU), sample, shares, GPU) for sample, shares in cases]


@each_codec
def test_the_eager_codec_gives_the_same_bits_on_cuda(cuda, name):
    cases = _finite_cases()
    _check_against_the_cpu(name, cases, cuda(_eager_on_cuda, 1, name, cases)[0])


def _many_programs(name):
    sample = _sample(3, 300_007)
    fused, eager = open_codec(name, GPU), FUSED[name].eager_type(GPU)
    wire, decoded, _ = _results(fused, sample, (0, 1, 0), GPU)
    eager.decode(wire[:, 4:-4].to(GPU), values := torch.empty_like(sample, device=GPU))
    differing = (wire != _results(eager, sample, (0, 1, 0), GPU)[0]).float().mean().item()
    return type(fused).__name__, differing, decoded[:, 4:-4], values


@needs_triton
@each_codec
def test_long_rows_decode_alike_on_a_fused_rank_and_an_eager_one(cuda, name):
    [(kind, differing, fused, eager)] = cuda(_many_programs, 1, name)
    assert kind == FUSED[name].__name__
    # A build of torch whose addcmul rounds twice puts a few values on the next level.
    assert differing < 1e-4
    assert torch.equal(fused.view(torch.int32), eager.view(torch.int32))


def _not_finite():
    """Row 0 is finite. Each other row has one bad value, and the last NaN has every bit set."""
    sample = torch.linspace(-1, 1, 300).repeat(6, 1)
    sample[:, 40:170] = 0
    places = (torch.arange(1, 6), torch.tensor([0, 299, 150, 100, 201]))
    sample[places] = torch.tensor([torch.inf, -torch.inf, torch.nan, -torch.nan, 0])
    sample.view(torch.int32)[5, 201] = -1
    return sample, places


@needs_triton
@each_codec
def test_what_is_not_finite_stays_so_unless_its_share_is_zero(cuda, name):
    sample, places = _not_finite()
    cases = [(sample, (2, 0, 0, 0, 0, 0)), (sample, (0, 1, 1, 1, 1, 1)), (sample, (0,) * 6)]
    [(kind, results)] = cuda(_on_cuda, 1, name, cases)
    assert kind == FUSED[name].__name__
    decoded, (first, others, none) = results[0][1][:, 4:-4], (result[2] for result in results)
    assert not decoded[places].isfinite().any()
    assert not decoded[0, 40:170].any()
    assert torch.equal(first, 2 * decoded[0])
    assert not others[places[1]].isfinite().any()
    assert not none.any()


@pytest.mark.parametrize("name", ["bf16", *FUSED])
@pytest.mark.parametrize("shares", [(0.5, 0, 0.125, 2), (0, 0, 1, 0), (0, 0, 0, 0)])
def test_the_eager_sum_weighs_the_decoded_rows_and_skips_those_with_no_share(name, shares):
    sample = torch.randn(4, 200, generator=torch.Generator().manual_seed(0))
    sample[1] = torch.nan
    _, decoded, total = _results(open_codec(name, CPU), sample, shares, CPU)
    terms = (share * row for share, row in zip(shares, decoded[:, 4:-4], strict=True) if share)
    assert torch.equal(total, sum(terms, torch.zeros(200)))


@needs_triton
def test_each_of_many_rows_gets_its_own_share(cpu):
    cases = [(torch.linspace(1, 2, rows)[:, None], range(rows)) for rows in (MOST_ROWS, MOST_ROWS + 1)]
    _check_against_the_cpu("int8", cases, cpu(_interpreted, 1, "int8", cases)[0])


def _rows_far_apart(name, sample):
    def far_apart(file, width, dtype):
        # The file is sparse, so only the pages that are touched exist.
        mapped = torch.from_file(file, shared=True, size=2**31 + width, dtype=dtype)
        return mapped.as_strided((3, width), (2**30, 1))

    codec, numel = FUSED[name](CPU), sample.shape[1]
    values = far_apart("values", numel, torch.float32)
    wire = far_apart("wire", codec.row_bytes(numel), torch.uint8)
    with mock.patch("triton.runtime.jit.JITFunction.run", interpret):
        codec.shift(7.3)
        codec.encode(values.copy_(sample), wire)
        codec.decode(wire, values.zero_())
        return values.clone(), codec.decode_sum(wire, (0, 0, 1), values).clone()


@needs_triton
@each_codec
def test_a_row_may_start_beyond_32_bit_offsets(cpu, tmp_path, name):
    sample = torch.linspace(-1, 2, 150).view(3, 50)
    try:
        [(decoded, total)] = cpu(_rows_far_apart, 1, name, sample)
    finally:
        for file in ("values", "wire"):
            (tmp_path / file).unlink(missing_ok=True)
    expected = _results(open_codec(name, CPU), sample, (0, 0, 1), CPU)
    assert torch.equal(decoded, expected[1][:, 4:-4])
    assert torch.equal(total, expected[2])


@needs_triton
def test_a_wire_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match=r"2 rows of 8 values need a wire of shape \(2, 12\), not \(2, 8\)"):
        FusedInt8(CPU).encode(torch.zeros(2, 8), torch.zeros(2, 8, dtype=torch.uint8))


def _compile_for(capability):
    """The PTX of each kernel that Triton compiles for calls of many shapes, alignments and shares."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        assert binary.asm["cubin"]
        compiled[id(binary)] = kernel.__name__, binary.asm["ptx"]

    triton.JITFunction.run = compile_only
    for codec in (fused(CPU) for fused in FUSED.values()):
        for numel, shares in ((1, [1]), (1024, [0.5, 0.5]), (77, [0, 1, 0.25]), (16, [1.0] * MOST_ROWS)):
            _results(codec, torch.zeros(len(shares), numel), shares, CPU, offset=numel)
            wire = torch.zeros(len(shares), codec.row_bytes(numel), dtype=torch.uint8)
            codec.encode(values := torch.zeros(len(shares), numel), wire)
            codec.decode(wire, values)
            codec.decode_sum(wire, shares, values)
    return list(compiled.values())


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_each_kernel_compiles_once_and_to_exactly_rounded_arithmetic(cpu, tmp_path, capability):
    [compiled] = cpu(_compile_for, 1, capability, env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    names = [name for name, _ in compiled]
    assert names == ["encode_int8", "decode", "decode_sum", "encode_int3", "decode", "decode_sum"]
    for _, ptx in compiled:
        assert f".target sm_{capability}" in ptx
        # Without .rn, ptxas may contract an op. With .ftz, it drops denormals.
        modes = re.findall(r"\b(?:add|sub|mul|fma|div|rcp)((?:\.\w+)*)\.f32\b", ptx)
        assert set(modes) == {".rn"}


def _costs(name, numel):
    """The launches of shift, encode, decode and decode_sum, and what the four cost together."""
    codec = open_codec(name, GPU)
    at_rest = torch.cuda.memory_allocated()
    values = torch.empty(4, numel, device=GPU)
    wire = torch.empty(4, codec.row_bytes(numel), dtype=torch.uint8, device=GPU)
    torch.cuda.reset_peak_memory_stats()
    readings = [gpusim.counters()]
    for method, *args in (
        (codec.shift, 0.3),
        (codec.encode, values, wire),
        (codec.decode, wire, values),
        (codec.decode_sum, wire, (0.5, 0, 0.25, 0.25), values),
    ):
        method(*args)
        readings.append(gpusim.counters())
    temporaries = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / values.nbytes
    del values, wire, args
    return SimpleNamespace(
        launches=[(after - before).launches for before, after in itertools.pairwise(readings)],
        syncs=(readings[-1] - readings[0]).syncs,
        temporaries=temporaries,
        kept_bytes=torch.cuda.memory_allocated() - at_rest,
    )


@needs_triton
@each_codec
@pytest.mark.parametrize("values", [True, False])
def test_a_fused_call_is_one_launch_with_no_wait_and_no_memory(sim, name, values):
    [costs] = sim(_costs, 1, name, 5000, values=values)
    assert costs == SimpleNamespace(launches=[0, 1, 1, 1], syncs=0, temporaries=0, kept_bytes=0)


@pytest.mark.parametrize(
    ("name", "numel", "launches", "temporaries"),
    [
        ("bf16", 1_000_001, [0, 1, 1, 4], 0),
        ("int8", 1_152_000, [1, 8, 1, 4], 0.01),
        ("int8", 1_000_001, [1, 10, 2, 5], 0.01),
        ("int3", 1_152_000, [1, 21, 9, 12], 0.09),
        ("int3", 1_000_001, [1, 24, 10, 13], 0.09),
    ],
)
def test_an_eager_call_takes_few_launches_no_wait_and_little_memory(sim, name, numel, launches, temporaries):
    [costs] = sim(_costs, 1, name, numel, values=False, env=EAGER_ONLY)
    assert all(got <= most for got, most in zip(costs.launches, launches, strict=True)), costs.launches
    assert costs.temporaries <= temporaries
    assert costs.syncs == costs.kept_bytes == 0


def _open_twice(name, fault):
    logging.basicConfig(format="%(levelname)s %(message)s")
    if fault == "missing":
        sys.modules["triton"] = None
    elif fault == "old card":
        torch.cuda.get_device_capability = lambda device: (7, 5)
    elif fault in ("encode", "decode", "decode_sum"):
        _spoil(FUSED[name], fault)
    return [type(open_codec(name, GPU)).__name__ for _ in range(2)]


def _spoil(fused, method):
    """Make one method slightly wrong: by a threshold, by the last bit of a value, or by a share."""
    right = getattr(fused, method)

    def encode(codec, values, wire):
        codec.shift(0.31)
        right(codec, values, wire)

    def decode(codec, wire, values):
        right(codec, wire, values)
        values.view(torch.int32)[-1, -1] += 1

    def decode_sum(codec, wire, shares, values):
        return right(codec, wire, [share or 1e-9 for share in shares], values)

    setattr(fused, method, {"encode": encode, "decode": decode, "decode_sum": decode_sum}[method])


@needs_triton
@pytest.mark.parametrize(
    ("name", "fault", "reason"),
    [
        ("int8", "missing", "ModuleNotFoundError"),
        ("int3", "launch", "GPUSIM_TRITON=0"),
        ("int8", "old card", "compute capability"),
        ("int8", "encode", "encode kernel disagrees"),
        ("int3", "encode", "encode kernel disagrees"),
        ("int3", "decode", "decode kernel disagrees"),
        ("int8", "decode_sum", "decode_sum kernel disagrees"),
    ],
)
def test_kernels_that_fail_or_are_wrong_give_way_to_the_eager_codec_with_one_warning(
    sim, name, fault, reason
):
    [outcome] = sim.outcomes(_open_twice, 1, name, fault, env=EAGER_ONLY if fault == "launch" else {})
    assert outcome.value == [FUSED[name].eager_type.__name__] * 2, outcome.traceback
    [warning] = (line for line in outcome.output.splitlines() if line.startswith("WARNING"))
    assert f"sync.compress={name}" in warning and reason in warning


@needs_triton
@pytest.mark.slow
def test_triton_is_imported_only_for_a_codec_that_has_kernels(sim, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch\n"
        "from paceline.sync.compression.codecs import open_codec\n"
        "for name, device in ('int8', 'cpu'), ('bf16', 'cuda:0'), ('int8', 'cuda:0'):\n"
        "    print(type(open_codec(name, torch.device(device))).__name__, 'triton' in sys.modules)\n"
    )
    printed = sim.script(tmp_path / "script.py").stdout
    assert printed.splitlines()[-3:] == ["Int8 False", "Bf16 False", "FusedInt8 True"]

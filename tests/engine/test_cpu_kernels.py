"""The C kernels against torch, and recorded steps against eager ones."""

import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from stallwatch.engine.kernels import fused, reference
from stallwatch.engine.kernels.cpu import build, graph, launch
from stallwatch.engine.kernels.cpu import fused as cpu_fused
from stallwatch.engine.kernels.cpu.attention import CpuAttention
from stallwatch.engine.kernels.cpu.encoder import CpuWholeAttention
from stallwatch.engine.kernels.cpu.graph import CpuGraph
from stallwatch.engine.kernels.cpu.linear import Int8Linear, PackedLinear, has_bfloat16_dot
from stallwatch.engine.kernels.cpu.products import CpuProducts
from stallwatch.engine.kernels.four_bit import FourBitMatrix, round_to_4_bits
from stallwatch.engine.kernels.fp8 import FP8
from stallwatch.engine.kernels.whole_attention import TorchWholeAttention
from support.batches import random_batch
from support.marks import slow

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="no GCC")
MIXED = [(0, 1), (15, 1), (16, 1), (140, 1), (300, 1), (0, 70), (37, 2), (100, 65)]
KV_DTYPES = [torch.float32, torch.bfloat16, FP8]
EMULATED_DOT = Path(__file__).parents[1] / "support/bfloat16_dot.h"
OTHER_WIDTHS = ["-DLANES=4", "-DLANES=8", f"-DLANES=16 -include {EMULATED_DOT}"]


@pytest.fixture(scope="module", params=["", *map(slow, OTHER_WIDTHS)])
def any_width(request):
    """The kernels as this machine has them, as Arm and AVX2 have them, and as AVX-512 with bfloat16 has them."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setenv("CC", f"gcc {request.param}")
        kernels = build.library.__wrapped__()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "library", lambda: kernels)
        assert has_bfloat16_dot() or "include" not in request.param
        yield


@pytest.fixture(autouse=True)
def same_inputs():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr(launch.threads, "_team", None)  # another test may have configured this process as a rank
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("columns", "depth", "has_bias"), [(64, 48, False), (37, 1101, True), (450, 800, True), (3, 1, True)]
)
def test_products_are_exact_but_for_float32s_rounding(any_width, threads, dtype, columns, depth, has_bias):
    weight, bias = torch.randn(columns, depth).to(dtype).float(), torch.randn(columns) if has_bias else None
    linear = PackedLinear(weight, bias, dtype)
    for rows in (*range(10), 13, 16, 17, 141):
        x = torch.randn(rows, depth)
        torch.testing.assert_close(linear(x), F.linear(x, weight, bias), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("columns", "depth", "has_bias"), [(1100, 48, False), (37, 1101, True)])
def test_8_bit_weights_are_the_nearest_of_255_steps_in_their_row(any_width, threads, columns, depth, has_bias):
    weight, bias = torch.randn(columns, depth) * torch.rand(columns, 1), torch.randn(columns) if has_bias else None
    weight[0] = 0
    rounded = Int8Linear(weight, None)(torch.eye(depth)).T
    assert ((rounded - weight).abs() <= weight.abs().amax(1, keepdim=True) / 253).all()
    for rows in (*range(10), 13, 16, 17, 141):
        x = torch.randn(rows, depth)
        torch.testing.assert_close(Int8Linear(weight, bias)(x), F.linear(x, rounded, bias), atol=2e-4, rtol=0)
        seen = x.bfloat16().float() if has_bfloat16_dot() else x
        torch.testing.assert_close(Int8Linear(weight, bias, True)(x), F.linear(seen, rounded, bias), atol=2e-4, rtol=0)


def test_every_finite_float16_weight_is_widened_exactly(any_width):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = values[values.isfinite()]
    assert torch.equal(PackedLinear(values[:, None], None, torch.float16)(torch.ones(1, 1))[0], values)


@pytest.mark.parametrize(("depth", "atol"), [(1100, 2e-4), (3200, 5e-4)])  # in one pass and in two
def test_the_bfloat16_dot_product_only_rounds_the_inputs(any_width, threads, depth, atol):
    weight, bias = torch.randn(45, depth).bfloat16().float(), torch.randn(45)
    linear = PackedLinear(weight, bias, torch.bfloat16, rounds_inputs=True)
    for rows in (*range(1, 14), 101, 141):
        x = torch.randn(rows, depth)
        seen = x.bfloat16().float() if has_bfloat16_dot() else x
        exact = F.linear(seen.double(), weight.double(), bias.double())
        torch.testing.assert_close(linear(x), exact.float(), atol=atol, rtol=0)


@pytest.mark.parametrize("kind", ["bfloat16 dot", "bfloat16", "float16", "float32", "int8", "int4"])
def test_a_rows_product_does_not_depend_on_the_other_rows(any_width, threads, kind):
    weight, bias, x = torch.randn(70, 3200), torch.randn(70), torch.randn(141, 3200)
    if kind == "int4":
        linear = CpuProducts().four_bit_linear(FourBitMatrix(*round_to_4_bits(weight)), bias)
    elif kind == "int8":
        linear = Int8Linear(weight, bias, rounds_inputs=True)
    else:
        linear = PackedLinear(weight, bias, getattr(torch, kind.split()[0]), rounds_inputs="dot" in kind)
    expected = linear(x)
    for rows in (*range(1, 18), 32):
        assert torch.equal(linear(x[-rows:]), expected[-rows:])


@pytest.mark.parametrize("shape", [(6, 2, 64), (3, 3, 22), (4, 1, 128), (2, 1, 256), (5, 5, 80)])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (1, False), (24, True), (100, False)])
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_attention_matches_the_reference(any_width, threads, shape, window, has_sinks, kv_dtype):
    for sequences in (MIXED, MIXED[4:5]):
        layout, queries, *cache = random_batch(sequences, *shape, torch.float32, "cpu")
        sinks = 3 * torch.randn(shape[0]) if has_sinks else None
        arguments = queries, *(each.to(kv_dtype) for each in cache), window, sinks
        expected = reference.attention(layout, *arguments)
        errors = (CpuAttention(layout)(*arguments) - expected).abs()
        if kv_dtype != torch.float32 and has_bfloat16_dot():  # queries and weights are rounded to 8 bits
            assert errors.max() < 2**-6
            assert errors.mean() < 2**-10
        else:
            assert errors.max() < 2e-5


@pytest.mark.parametrize(("shape", "window"), [((6, 2, 64), None), ((3, 3, 22), 100)])
@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_a_tokens_attention_does_not_depend_on_its_step(any_width, threads, shape, window, kv_dtype):
    layout, queries, *cache = random_batch([(0, 300)], *shape, torch.float32, "cpu")
    others = *(each.to(kv_dtype) for each in cache), window, torch.randn(shape[0])
    expected = CpuAttention(layout)(queries, *others)
    chunks = [[(start, count)] for start in (0, 60, 128, 250) for count in (1, 2, 7, 16, 40)]
    drafts = [(start, 1) for start in range(185, 201)]
    for sequences in (*chunks, drafts, [(290, 1), *drafts, (5, 3)], [(start, 1) for start in range(0, 300, 13)]):
        starts, counts = torch.tensor(sequences).T.contiguous()
        step = replace(layout, rows=0 * starts, offsets=counts.cumsum(0) - counts, starts=starts, counts=counts)
        tokens = torch.cat([torch.arange(start, start + count) for start, count in sequences])
        assert torch.equal(CpuAttention(step)(queries[tokens], *others), expected[tokens])


def test_every_fp8_value_is_read_exactly(any_width):
    layout, queries, *_ = random_batch([(0, 1)], 1, 1, 256, torch.float32, "cpu")
    values = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num(0).expand(2, 16, 1, 256)
    result = CpuAttention(layout)(0 * queries, values.to(FP8), values.to(FP8), None)
    assert torch.equal(result[0], values[0, 0])


@pytest.mark.parametrize("kv_dtype", KV_DTYPES)
def test_attention_ignores_what_a_former_owner_left_in_the_last_page(any_width, kv_dtype):
    layout, queries, *cache = random_batch([(20, 1), (3, 6), (16, 6)], 4, 2, 64, torch.float32, "cpu")
    keys, values = (each.to(kv_dtype) for each in cache)
    expected = CpuAttention(layout)(queries, keys, values, None)
    for row, end in zip(layout.rows, layout.starts + layout.counts, strict=True):
        page = layout.page_table[row, end // 16]
        keys[page, end % 16 :] = values[page, end % 16 :] = torch.nan
    assert torch.equal(CpuAttention(layout)(queries, keys, values, None), expected)


@pytest.mark.parametrize("dim", [20, 64])
@pytest.mark.parametrize("kv_dtype", KV_DTYPES[1:])
def test_a_narrow_cache_is_rounded_as_torch_does(any_width, threads, dim, kv_dtype):
    heads, slots = torch.randn(30, 8, dim) * 2.0 ** torch.randint(-12, 11, (30, 8, dim)), torch.randperm(64)[:30]
    heads[:15] = heads[:15].bfloat16()  # many of these are ties
    rotation = torch.randint(-1, 2, (30, 2, dim)).float()  # exact products, so a fused multiply-add changes nothing
    caches = torch.zeros(2, 2, 4, 16, 2, dim, dtype=kv_dtype)
    for each, cache in zip((cpu_fused, fused), caches, strict=True):
        each.rotate_and_store(heads, rotation, slots, *cache)
    assert caches[0].float().any()
    assert torch.equal(*caches.float())


@pytest.mark.parametrize("tokens", [3, 13])
def test_norms_and_gates_match_torchs(any_width, threads, tokens):
    x, delta, weight = 20 * torch.randn(tokens, 70), torch.randn(tokens, 70), torch.randn(70)
    torch.testing.assert_close(cpu_fused.gate(x), fused.gate(x))
    torch.testing.assert_close(*(each.add_and_norm(x.clone(), delta, weight, 0.1) for each in (cpu_fused, fused)))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize(("processor", "has_dot"), [("cooperlake", True), ("skylake-avx512", False)])
def test_an_avx512_build_has_its_instructions(monkeypatch, tmp_path, processor, has_dot):
    monkeypatch.setenv("CC", f"gcc -march={processor}")
    (library := tmp_path / "cpu.so").write_bytes(build._compile())
    code = subprocess.check_output(["objdump", "-d", library], text=True)
    assert "%zmm" in code
    assert ("vdpbf16ps" in code) == has_dot


@pytest.fixture
def layers():
    """A step of C kernels, with `between` applied after each layer."""
    up, down = (PackedLinear(torch.randn(shape) / 4, None, torch.float32) for shape in [(64, 16), (16, 32)])
    weight = torch.randn(16)

    def step(inputs, between):
        x, delta = inputs * 2, None
        for _ in range(6):
            delta = between(down(cpu_fused.gate(up(cpu_fused.add_and_norm(x, delta, weight, 0.1)))))
        return cpu_fused.add_and_norm(x, delta, weight, 0.1)

    return step


def overwrite_half(x):
    x[:, :8] = x[:, 8:].tanh()
    return x


@pytest.mark.parametrize(
    "between",
    [
        lambda x: x.view(3, 2, 8).flatten(1),
        lambda x: x.T.reshape(3, 16),
        lambda x: x.sort().values + torch.arange(16),
        lambda x: torch.empty_like(x).copy_(x[torch.tensor([2, 0, 1])]).mul_(2),
        overwrite_half,
    ],
    ids=["view", "copying reshape", "several results", "in place", "assignment"],
)
@torch.inference_mode()
def test_a_replay_equals_an_eager_run_on_new_inputs(layers, between):
    inputs = torch.randn(3, 16)
    recorded = CpuGraph(lambda: layers(inputs, between))
    assert torch.equal(recorded.result, layers(inputs, between))
    for _ in range(2):
        expected = layers(inputs.normal_(), between)
        assert torch.equal(recorded.replay(), expected)


@pytest.mark.parametrize(
    ("operators", "is_one_call"),
    [
        (lambda x: x * x[:1] + torch.cat((-x[..., 10:], x[..., :10]), -1) * x[:, :1], True),
        (lambda x: x.transpose(0, 2) * 0.1 + x[0, 0, 0] + 3, True),
        (lambda x: torch.cat((x[:1, ::2, ::3], 1.7 * x[:, 1::2, 1::3])), True),
        (lambda x: x[0, 0, 0] * x[1, 1, 1], True),
        (lambda x: torch.add(x, x[0], alpha=0.3) * 2, False),
        (lambda x: torch.cat((x, x[:, :0], x.double()), 1) * 2, False),
        (lambda x: (x > 0) * x + 1, False),
    ],
    ids=["rotation", "scalars", "strides", "one value", "alpha", "empty and wider", "mask"],
)
@torch.inference_mode()
def test_plain_operators_replay_as_kernels_with_torchs_bits(any_width, threads, monkeypatch, operators, is_one_call):
    monkeypatch.setattr(graph, "_PROGRESS_EVERY_S", 1000)
    inputs = torch.randn(3, 4, 21)
    recorded = CpuGraph(lambda: operators(inputs))
    for _ in range(2):
        expected = operators(inputs.normal_())
        assert torch.equal(recorded.replay(), expected)
    assert (len(recorded._recorder.calls) == 1) == is_one_call


@pytest.mark.parametrize(("every_s", "num_runs"), [(1000, 1), (-1, 26)])
@torch.inference_mode()
def test_kernels_replay_in_one_call_unless_progress_is_due(layers, monkeypatch, every_s, num_runs):
    monkeypatch.setattr(graph, "_PROGRESS_EVERY_S", every_s)
    inputs, reports = torch.randn(3, 16), []
    recorded = CpuGraph(lambda: layers(inputs, lambda x: x))
    recorded.replay(lambda: reports.append(None))
    assert len(reports) == num_runs


@pytest.mark.parametrize(
    "read",
    [lambda x: x.tolist(), lambda x: float(x[0]), lambda x: bool(x[0]), lambda x: x[x > 0], lambda x: x.nonzero()],
)
@torch.inference_mode()
def test_a_step_that_reads_values_on_the_host_is_not_replayed(read):
    assert not CpuGraph(lambda: read(torch.ones(3))).can_replay


@pytest.mark.parametrize("dim", [6, 32])
def test_an_encoders_attention_keeps_each_sequence_to_itself(any_width, threads, dim):
    counts = [1, 5, 48, 7, 131, 49]
    heads = torch.randn(sum(counts), 3, 2, dim)
    alone = [F.scaled_dot_product_attention(*each.permute(1, 2, 0, 3)).transpose(0, 1) for each in heads.split(counts)]
    for kind in (CpuWholeAttention, TorchWholeAttention):
        torch.testing.assert_close(kind(counts, heads.device)(heads), torch.cat(alone))

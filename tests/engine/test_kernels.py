"""Each fast path against its reference. Triton runs on the GPU if there is one, else in its interpreter."""

import shutil

import pytest
import torch

from stallwatch.engine.kernels import fused, reference
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels, triton_kernels
from stallwatch.engine.kernels.cpu.build import CannotBuild, library
from stallwatch.engine.kernels.linear import can_pack, packed_linear, plain_linear, widening_linear
from stallwatch.engine.loading.pinned_copy import PinnedCopier
from support.batches import random_batch
from support.marks import slow

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
MIXED = [(0, 1), (15, 1), (16, 1), (140, 1), (300, 1), (0, 70), (37, 2), (100, 65)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=["torch", TRITON])
def backend(request):
    return (
        (torch_kernels(), "cpu")
        if request.param == "torch"
        else (triton_kernels(num_multiprocessors=16), TRITON_DEVICE)
    )


@pytest.fixture(params=[TRITON, "c"])
def compiled(request):
    if request.param == "triton":
        return triton_kernels(), TRITON_DEVICE, (torch.float32, torch.float16)
    kernels, obstacle = float32_cpu_kernels()
    assert obstacle is None or not shutil.which("gcc")
    return kernels, "cpu", (torch.float32,)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@pytest.mark.parametrize(("tokens", "width"), [(1, 576), (3, 1100), (40, 515)])
def test_fused_norms_and_gates_match_torchs(compiled, tokens, width):
    kernels, device, dtypes = compiled
    for dtype in dtypes:
        x, delta, weight = (torch.randn(*shape, width).to(device, dtype) for shape in ([tokens], [tokens], []))
        close = {"atol": TOLERANCE[dtype], "rtol": TOLERANCE[dtype] / 4}
        for added in (delta, None):
            own = x.clone()
            normed = kernels.fused.add_and_norm(own, added, weight, 0.01)
            torch.testing.assert_close((normed, own), (fused.add_and_norm(x, added, weight, 0.01), x), **close)
        gates_and_ups = torch.cat([x * 30, delta], dim=1)
        torch.testing.assert_close(kernels.fused.gate(gates_and_ups), fused.gate(gates_and_ups), **close)


@pytest.mark.parametrize("shape", [(6, 2, 32), (3, 3, 20), (9, 3, 64)])
@pytest.mark.parametrize("rotates", [True, False])
def test_fused_rotation_and_cache_writes_match_torchs(compiled, shape, rotates):
    (kernels, device, dtypes), (num_heads, num_kv_heads, dim) = compiled, shape
    for dtype in dtypes:
        heads = torch.randn(30, num_heads + 2 * num_kv_heads, dim).to(device, dtype)
        rotation = (2 * torch.rand(30, 2, dim) - 1).to(device, dtype) if rotates else None
        slots, results = torch.randperm(64)[:30].to(device), []
        for each in (kernels.fused, fused):
            cache = torch.zeros(2, 4, 16, num_kv_heads, dim).to(device, dtype)
            results.append((each.rotate_and_store(heads, rotation, slots, *cache), cache))
        torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("shape", [(6, 2, 64), (3, 3, 20), (4, 1, 128)])
@pytest.mark.parametrize("window", [None, 1, 24])
def test_c_attention_matches_the_reference(shape, window):
    for sequences in (MIXED, MIXED[4:5], MIXED[5:]):
        assert_attention_matches(float32_cpu_kernels()[0], "cpu", sequences, shape, window, torch.float32)


@pytest.mark.parametrize(("compiler", "remark"), [("no-such-cc", "a C compiler would"), ("false", "try CC=gcc")])
def test_without_a_working_compiler_the_reason_is_given(monkeypatch, tmp_path, compiler, remark):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CannotBuild, match=remark):
        library.__wrapped__()


def assert_attention_matches(kernels, device, sequences, shape, window, dtype):
    layout, queries, keys, values = random_batch(sequences, *shape, dtype, device)
    expected = reference.attention(layout, queries, keys, values, window)
    actual = kernels.attention(layout)(queries, keys, values, window)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("sequences", "shape", "window", "dtype"),
    [
        (MIXED, (6, 2, 32), None, torch.float32),
        (MIXED, (3, 3, 20), 24, torch.float32),
        (MIXED, (4, 1, 64), 100, torch.float16),
        ([(2200, 1)], (18, 1, 16), None, torch.float32),
        ([(5, 3)], (2, 1, 128), 1, torch.float32),
    ],
)
def test_attention_matches_the_reference(backend, sequences, shape, window, dtype):
    assert_attention_matches(*backend, sequences, shape, window, dtype)


@pytest.mark.parametrize(("uses_tensor_cores", "dtype"), [(False, torch.float16), (True, torch.bfloat16)])
def test_attention_matches_the_reference_on_each_generation(cuda, uses_tensor_cores, dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    kernels = triton_kernels(uses_tensor_cores, num_multiprocessors=4)
    assert_attention_matches(kernels, "cuda", [(0, 1), (40, 1), (0, 5), (37, 20)], (4, 2, 32), 24, dtype)


@pytest.mark.real_gpu  # hours in the interpreter
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("window", [None, 1000])
def test_attention_matches_the_reference_at_llama_size(cuda, dtype, window):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    sequences = [(17 * place, 1) for place in range(200)] + [(8000, 1), (0, 2048), (3000, 777)]
    assert_attention_matches(cuda, "cuda", sequences, (32, 8, 128), window, dtype)


def draw(backend, logits, temperature, top_p, seeds, positions):
    kernels, device = backend
    count = len(seeds)
    columns = (logits.expand(count, -1), [float(temperature)] * count, [float(top_p)] * count, seeds, positions)
    return kernels.sample(*(torch.as_tensor(column, device=device) for column in columns)).cpu()


def test_temperature_0_takes_the_first_of_the_best(backend):
    logits = torch.randn(5000)
    logits[[4100, 4200, 4999]] = 9
    assert draw(backend, logits, 0, 0.5, [1, 2], [0, 0]).tolist() == [4100, 4100]


@pytest.mark.parametrize(("temperature", "top_p", "count"), [slow(1, 1, 240), (2, 0.7, 240), (0.5, 1e-6, 20)])
def test_samples_follow_the_reference_distribution(backend, temperature, top_p, count):
    logits = torch.tensor([0.3, 2.0, -1.0, 1.2, 1.0, -0.2, -torch.inf, 0.1, 0.6])
    tokens = draw(backend, logits, temperature, top_p, [n % 20 for n in range(count)], [n // 20 for n in range(count)])
    expected = reference.sampling_probabilities(logits, temperature, top_p)
    observed = tokens.bincount(minlength=len(logits)) / count
    assert ((observed - expected).abs() <= 3.5 * (expected * (1 - expected) / count).sqrt()).all()


def test_a_sample_depends_on_seed_and_position_but_not_on_the_batch(backend):
    logits = torch.zeros(3000)
    first = draw(backend, logits, 1, 0.9, [7, 7, 8, 2**63 - 1], [0, 1, 0, 5]).tolist()
    assert len(set(first)) == 4
    assert draw(backend, logits, 1, 0.9, [8, 7], [0, 1]).tolist() == [first[2], first[1]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_yield_some_valid_token(backend):
    assert 0 <= draw(backend, torch.full((10,), torch.nan), 1, 0.5, [0], [0]).item() < 10


def test_weights_arrive_whole_in_pieces(cuda):
    values, merged = torch.randn(50, 30).bfloat16()[:, 5:20], torch.zeros(50, 25, device="cuda")
    PinnedCopier(piece_bytes=100).copy_in_pieces(merged[:, 10:], values)
    assert torch.equal(merged.cpu(), torch.cat([torch.zeros(50, 10), values.float()], dim=1))


@pytest.mark.parametrize("rows", [1, 9])
def test_widened_products_match_plain_ones(rows):
    x, weight, bias = torch.randn(rows, 40).bfloat16(), torch.randn(2500, 40).bfloat16(), torch.randn(2500).bfloat16()
    torch.testing.assert_close(widening_linear(weight, bias)(x), plain_linear(weight, bias)(x))


@pytest.mark.skipif(not can_pack(), reason="torch has no FBGEMM here")
@pytest.mark.parametrize("largest", [1.0, 2.0**20])
def test_packed_products_match_plain_ones_even_beyond_float16s_range(largest):
    x, weight, bias = torch.randn(3, 40), torch.randn(33, 40).bfloat16().float(), torch.randn(33)
    weight[0, 0] = largest
    torch.testing.assert_close(packed_linear(weight, bias)(x), plain_linear(weight, bias)(x), atol=1e-4, rtol=1e-5)

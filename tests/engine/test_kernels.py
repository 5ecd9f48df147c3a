"""Each fast path against its reference. Triton runs on the GPU if there is one, else in its interpreter."""

import shutil

import pytest
import torch

from stallwatch.engine.kernels import fused, reference, torch_attention
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels, triton_kernels
from stallwatch.engine.kernels.cpu.build import CannotBuild, library
from stallwatch.engine.kernels.layout import BatchLayout
from stallwatch.engine.kernels.linear import plain_linear, widening_linear
from stallwatch.engine.loading.pinned_copy import PinnedCopier
from support.batches import random_batch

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
@pytest.mark.parametrize(("rotates", "normalises"), [(True, False), (False, False), (True, True)])
def test_fused_rotation_and_cache_writes_match_torchs(compiled, shape, rotates, normalises):
    (kernels, device, dtypes), (num_heads, num_kv_heads, dim) = compiled, shape
    for dtype in dtypes:
        heads = torch.randn(30, num_heads + 2 * num_kv_heads, dim).to(device, dtype)
        rotation = (2 * torch.rand(30, 2, dim) - 1).to(device, dtype) if rotates else None
        norm = fused.HeadNorm(torch.rand(2, dim).to(device), 0.1) if normalises else None
        slots, results = torch.randperm(64)[:30].to(device), []
        for each in (kernels.fused, fused):
            cache = torch.zeros(2, 4, 16, num_kv_heads, dim).to(device, dtype)
            results.append((each.rotate_and_store(heads, rotation, slots, *cache, norm), cache))
        torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(("compiler", "remark"), [("no-such-cc", "a C compiler would"), ("false", "try CC=gcc")])
def test_without_a_working_compiler_the_reason_is_given(monkeypatch, tmp_path, compiler, remark):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(CannotBuild, match=remark):
        library.__wrapped__()


def assert_attention_matches(kernels, device, sequences, shape, window, dtype, has_sinks=False, kv_dtype=None):
    layout, queries, *cache = random_batch(sequences, *shape, dtype, device, window)
    arguments = *(each.to(kv_dtype or dtype) for each in cache), window
    sinks = 3 * torch.randn(shape[0]).to(device) if has_sinks else None
    expected = reference.attention(layout, queries, *arguments, sinks)
    actual = kernels.attention(layout)(queries, *arguments, sinks)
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


def test_torchs_attention_copies_a_bounded_number_of_keys(monkeypatch):
    gathered, gather = [], torch_attention._gather
    monkeypatch.setattr(torch_attention, "_MAX_GATHERED_KEYS", 250)
    monkeypatch.setattr(torch_attention, "_gather", lambda *args: gathered.append(keys := gather(*args)) or keys)
    assert_attention_matches(torch_kernels(), "cpu", [(99, 1)] * 5 + [(299, 1)], (4, 2, 16), None, torch.float32)
    assert [len(keys) for keys in gathered[::2]] == [2, 2, 1, 1]


@pytest.mark.parametrize("window", [None, 24])
def test_attention_with_sinks_and_an_fp8_cache_matches_the_reference(backend, window):
    sequences = [(3, 1), (140, 1), (37, 5)]
    assert_attention_matches(*backend, sequences, (4, 2, 16), window, torch.float32, True, torch.float8_e4m3fn)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp8_is_rounded_and_read_as_torch_does_on_cards_without_it():
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    sizes = torch.cat([exact, ties, ties * 1.0001, ties * 0.9999, torch.tensor([449, 470, 1e9, 1e-9, 1e-40, 0, 0])])
    heads = torch.stack([sizes, -sizes, sizes * (-1) ** torch.arange(512)]).view(3, 4, 128).transpose(0, 1)
    kernels, slots, caches = triton_kernels(has_fp8=False), torch.arange(0, 64, 16, device=TRITON_DEVICE), []
    for each in (fused, kernels.fused):
        cache = torch.zeros(2, 4, 16, 1, 128, dtype=torch.float8_e4m3fn, device=TRITON_DEVICE)
        queries = each.rotate_and_store(heads.contiguous().to(TRITON_DEVICE), None, slots, *cache)
        caches.append(cache.view(torch.uint8))
    assert torch.equal(*caches)
    each, zeros = torch.arange(4, device=TRITON_DEVICE), torch.zeros_like(slots)
    layout = BatchLayout(each[:, None], each, each, zeros, zeros + 1, 4, 1)  # each token sees only itself
    assert torch.equal(kernels.attention(layout)(queries.zero_(), *cache, None), cache[1, :, 0].float())


@pytest.mark.gpu
def test_decodes_are_split_by_their_work():
    lengths = torch.tensor([500] * 299 + [30_000, 0], device=TRITON_DEVICE)  # the last is padding
    layout = BatchLayout(lengths, lengths, lengths, (lengths - 1).clamp(min=0), lengths.clamp(max=1), len(lengths), 1)
    attention = triton_kernels(num_multiprocessors=132).attention(layout)
    first_splits, owners = attention.splits(None, num_kv_heads=8)
    splits = first_splits.diff()
    assert splits.tolist() == [1] * 299 + [12, 0]
    assert torch.equal(owners[: first_splits[-1]], torch.repeat_interleave(splits).int())
    assert attention.splits(512, num_kv_heads=8)[0].diff().tolist() == [1] * 300 + [0]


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


def test_weights_arrive_whole_in_pieces(cuda):
    values, merged = torch.randn(50, 30).bfloat16()[:, 5:20], torch.zeros(50, 25, device="cuda")
    PinnedCopier(piece_bytes=100).copy_in_pieces(merged[:, 10:], values)
    assert torch.equal(merged.cpu(), torch.cat([torch.zeros(50, 10), values.float()], dim=1))


@pytest.mark.parametrize("rows", [1, 9])
def test_widened_products_match_plain_ones(rows):
    x, weight, bias = torch.randn(rows, 40).bfloat16(), torch.randn(2500, 40).bfloat16(), torch.randn(2500).bfloat16()
    torch.testing.assert_close(widening_linear(weight, bias)(x), plain_linear(weight, bias)(x))

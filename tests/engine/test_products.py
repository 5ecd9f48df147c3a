"""Each backend's products with quantised matrices and experts, against the plain product of the same values."""

import functools

import pytest
import torch
import torch.nn.functional as F

from stallwatch.engine.kernels import fp8, triton_four_bit
from stallwatch.engine.kernels.backend import triton_kernels
from stallwatch.engine.kernels.cpu import build, launch
from stallwatch.engine.kernels.cpu.linear import PackedLinear
from stallwatch.engine.kernels.cpu.products import CpuProducts
from stallwatch.engine.kernels.four_bit import select_columns
from stallwatch.engine.kernels.linear import plain_linear
from stallwatch.engine.kernels.products import Products, SigmoidGate
from support.marks import slow
from support.quantised import FP4, words_of

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.gpu)
KINDS = {  # the scales' dtype, the group's size, whether there are zero points, and whether columns are shuffled
    "symmetric": (torch.bfloat16, 128, False, False),
    "zero-points": (torch.float16, 64, True, False),
    "act-order": (torch.float32, 32, True, True),
    "mxfp4": (torch.uint8, 32, False, False),
}


@pytest.fixture(params=["torch", "c", slow("c -DLANES=4"), slow("c -DLANES=16"), TRITON])
def backend(request, monkeypatch):
    """Without AVX-512, 16 lanes take the C kernels' portable path."""
    torch.manual_seed(0)
    name, _, flags = request.param.partition(" ")
    if flags:
        monkeypatch.setenv("CC", f"gcc {flags}")
        monkeypatch.setattr(launch, "library", functools.cache(build.library.__wrapped__))
    if name == "triton":
        return triton_kernels().products, TRITON_DEVICE
    return CpuProducts() if name == "c" else Products(), "cpu"


def random_matrix(kind, rows, columns, device):
    """The last `columns` of a multiple of 256, as a rank would have them. Also the values."""
    if kind == "fp8":
        matrix = fp8.Fp8Matrix(*fp8.quantise(torch.randn(rows, columns, device=device) / 8))
        return matrix, matrix.dequantised().cpu()
    if kind == "plain":
        return (values := torch.randn(rows, columns).bfloat16().float() / 8).to(device), values
    dtype, size, has_zeros, is_shuffled = KINDS[kind]
    whole = -(-columns // 256) * 256
    codes = torch.randint(16, (rows, whole))
    groups = (torch.randperm(whole) if is_shuffled else torch.arange(whole)) // size
    zeros = torch.randint(16, (rows, whole // size)) if has_zeros else torch.full((rows, whole // size), 8)
    if kind == "mxfp4":
        scales, zeros = torch.randint(120, 124, zeros.shape), zeros * 0
        values = FP4[codes] * 2.0 ** (scales[:, groups] - 127)
    else:
        scales = (torch.randn(zeros.shape) / 40).to(dtype)
        values = (codes - zeros[:, groups]) * scales[:, groups].float()
    tensors = (each.to(device) for each in (words_of(codes), scales.to(dtype), zeros.byte()))
    return select_columns(*tensors, groups[-columns:], whole - columns), values[:, -columns:]


def assert_near(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 32, 256), (7, 21, 96), (70, 9, 75)])
def test_a_4_bit_product_is_that_of_the_dequantised_matrix(backend, kind, tokens, rows, columns):
    products, device = backend
    (matrix, values), x, bias = (
        random_matrix(kind, rows, columns, device),
        torch.randn(tokens, columns),
        torch.randn(rows),
    )
    assert_near(matrix.dequantised(), values, 0)
    assert_near(products.four_bit_linear(matrix, bias.to(device))(x.to(device)), F.linear(x, values, bias))


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_in_8_bits_are_off_by_half_a_step_and_the_same_in_any_batch(kind):
    torch.manual_seed(0)
    (matrix, values), x = random_matrix(kind, 21, 96, "cpu"), torch.randn(70, 96)
    linear = CpuProducts(allows_8_bits=True).four_bit_linear(matrix, None)
    # Each input's error is uniform within half a step, which bounds the deviation of their weighted sum.
    deviations = x.abs().amax(1, keepdim=True) / 127 / 12**0.5 * values.norm(dim=1)
    assert ((linear(x) - F.linear(x, values)).abs() < 5 * deviations).all()
    assert torch.equal(linear(x), torch.cat([linear(rows) for rows in x.split([1, 3, 66])]))


def test_a_4_bit_product_keeps_nan_to_its_token_and_zeros_as_they_are(backend):
    products, device = backend
    (matrix, values), x = random_matrix("zero-points", 16, 128, device), torch.randn(4, 128)
    x[0, 77], x[1], x[2] = torch.nan, 0, x[2] * 1e20
    product = products.four_bit_linear(matrix, None)(x.to(device)).cpu()
    assert product[0].isnan().all() and not product[1].any()
    assert_near(product[2] / 1e20, F.linear(x[2] / 1e20, values))


@pytest.mark.parametrize("kind", ["plain", "zero-points", "act-order", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_each_pair_is_multiplied_by_its_own_expert(backend, kind, tokens):
    check_grouped_product(*backend, kind, tokens, torch.float32, 2e-4)


@pytest.mark.parametrize(("kind", "tokens"), [("plain", 90), ("symmetric", 3), ("mxfp4", 90), ("fp8", 3)])
@pytest.mark.gpu
def test_grouped_products_in_16_bits(kind, tokens):
    if kind == "fp8" and TRITON_DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    check_grouped_product(triton_kernels().products, TRITON_DEVICE, kind, tokens, torch.float16, 1e-2)


def check_grouped_product(products, device, kind, tokens, dtype, tolerance):
    matrices, values = zip(*(random_matrix(kind, 20, 80, device) for _ in range(5)), strict=True)
    matrices = [each.to(dtype) for each in matrices] if kind == "plain" else matrices
    scores, biases = torch.randn(tokens, 5) + torch.tensor([0, -99, 2, 0, 0]), torch.randn(5, 20)
    routing = products.route(scores.to(device), 2, True, None)
    packed = functools.partial(PackedLinear, dtype=torch.bfloat16)
    multiply, chosen = products.grouped_linear(matrices, biases.to(device), packed), routing.chosen.flatten().cpu()
    for x in (torch.randn(tokens, 80), torch.randn(2 * tokens, 80)):  # for each token, and for each pair
        by_pair = x.repeat_interleave(len(chosen) // len(x), dim=0)
        expected = torch.einsum("pc,prc->pr", by_pair, torch.stack(values)[chosen]) + biases[chosen]
        assert_near(multiply(x.to(device, dtype), routing), expected, tolerance)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        *((kind, tokens) for kind in ("plain", "fp8") for tokens in (1, 3, 20)),
        *[("zero-points", 3), ("mxfp4", 20), slow("symmetric", 100), ("act-order", 300)],
    ],
)
def test_dense_products_in_16_bits(cuda, kind, tokens):
    check_dense_product(cuda.products, kind, tokens, 80, 1024 if tokens < 70 else 96, torch.float16)


@pytest.mark.real_gpu  # the interpreter runs no PTX, and would take hours
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [*KINDS, "fp8", "plain"])
def test_every_shape_of_tile_at_a_real_width(cuda, kind, dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    for tokens in (1, 5, 13, 30, 200, 2100):
        check_dense_product(cuda.products, kind, tokens, 1040, 2880, dtype)


def run_ptx(ptx, words):
    """The few instructions that unpack codes, on 32-bit words. Triton's interpreter runs none."""
    values = {"$1": words}
    operations = {
        "shl.b32": lambda a, b: a << b & 0xFFFFFFFF,
        "shr.b32": lambda a, b: a >> b,
        "and.b32": lambda a, b: a & b,
        "lop3.b32": lambda a, b, c, table: sum(
            (a if case & 4 else ~a) & (b if case & 2 else ~b) & (c if case & 1 else ~c)
            for case in range(8)
            if table >> case & 1
        ),
    }
    for statement in ptx.strip("{ };").split(";")[1:]:
        name, target, *operands = statement.replace(",", " ").split()
        values[target] = operations[name](*(values[x] if x in values else int(x, 0) for x in operands))
    return values["$0"]


@pytest.mark.parametrize(("dtype", "offset", "factor"), [(torch.bfloat16, 128, 2.0**126), (torch.half, 1024, 2.0**14)])
@pytest.mark.parametrize("place", range(4))
def test_the_ptx_unpacks_every_word(dtype, offset, factor, place):
    pairs = torch.stack([torch.arange(1 << 16), torch.randperm(1 << 16)], dim=1)
    codes, words = pairs >> 4 * place & 15, pairs[:, 0] | pairs[:, 1] << 16

    def unpacked(is_mxfp4):
        ptx = triton_four_bit._unpacking_ptx(place, is_mxfp4, dtype == torch.bfloat16)
        return run_ptx(ptx, words).to(torch.int32)[:, None].view(dtype).double()

    assert torch.equal(unpacked(False) - offset, codes.double())
    assert torch.equal(unpacked(True) * factor, FP4[codes].double())


def check_dense_product(products, kind, tokens, rows, columns, dtype):
    if kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    torch.manual_seed(0)
    matrix, values = random_matrix(kind, rows, columns, "cuda")
    matrix = matrix.to(dtype) if kind == "plain" else matrix
    x, bias = torch.randn(tokens, columns).to(dtype), torch.randn(rows).to(dtype)
    if kind == "fp8":  # values that rounding leaves as they are
        x = x.to(fp8.FP8).to(dtype).index_fill_(1, torch.tensor([0]), 7)
    multiply = products.linear(matrix, bias.cuda(), plain_linear)
    expected, product = F.linear(x.float(), values, bias.float()), multiply(x.cuda())
    assert torch.equal(multiply(x.cuda()), product)  # whichever split ends last
    errors = (product.cpu().float() - expected).abs() / expected.std()
    assert errors.max() < (0.03 if dtype == torch.bfloat16 or kind == "fp8" else 0.004), tokens


@pytest.mark.parametrize("tokens", [1, 300, pytest.param(1400, marks=pytest.mark.real_gpu)])
def test_pairs_are_sorted_by_expert_and_then_by_token(cuda, tokens):
    routing = cuda.products.route(torch.randn(tokens, 6).cuda(), 3, True, None)
    experts, order = routing.chosen.flatten().cpu().sort(stable=True)
    assert torch.equal(routing.order.cpu(), order)
    assert torch.equal(routing.starts.cpu(), torch.searchsorted(experts, torch.arange(7)))


@pytest.mark.parametrize(("renormalises", "is_scaled"), [(False, False), (True, True)])
def test_routing_and_combining_are_a_weighted_sum_of_the_best_experts(backend, renormalises, is_scaled):
    products, device = backend
    scores, scales, by_expert = torch.randn(4, 11) * 3, torch.rand(11), torch.randn(4, 11, 19)
    shares = scores.softmax(1) * (scores >= scores.topk(3).values[:, -1:])
    shares = shares / (shares.sum(1, keepdim=True) if renormalises else 1) * (scales if is_scaled else 1)
    routing = products.route(scores.to(device), 3, renormalises, scales.to(device) if is_scaled else None)
    results = by_expert.to(device).take_along_dim(routing.chosen[:, :, None], dim=1).flatten(0, 1)
    expected, shared, gate = (shares[:, :, None] * by_expert).sum(1), torch.randn(4, 19), torch.randn(4, 1)
    assert_near(products.combine(results, routing), expected)
    assert_near(
        products.combine(results, routing, (shared.to(device), gate.to(device))), expected + gate.sigmoid() * shared
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_scores_still_choose_experts_that_exist(backend):
    products, device = backend
    routing = products.route(torch.tensor([[torch.nan] * 5, [0, torch.inf, 1, torch.nan, 2]]).to(device), 2, True, None)
    assert all(len(set(row) & set(range(5))) == 2 for row in routing.chosen.tolist())
    assert sorted(routing.order.tolist()) == [0, 1, 2, 3] and routing.starts[-1] == 4


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_the_sigmoid_gate_clamps_as_gpt_oss_does_and_can_be_gelu(backend):
    (products, device), both = backend, torch.randn(3, 2 * 37) * 6
    gates, ups = both.chunk(2, dim=1)
    clamped = gates.clamp(max=7) * torch.sigmoid(1.702 * gates.clamp(max=7)) * (ups.clamp(-7, 7) + 1)
    assert_near(products.sigmoid_gate(SigmoidGate(1.702, limit=7, offset=1), both.to(device)), clamped)
    gelu = products.sigmoid_gate(SigmoidGate(1.5957691, 0.0713548), both.to(device))
    assert_near(gelu, F.gelu(gates, approximate="tanh") * ups)


@pytest.mark.parametrize("gates", [False, True])
def test_the_fp8_kernel_rounds_as_torch_does(cuda, gates):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    x = torch.randn(3, 600, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1.0], [0], [20]])
    (values, scales), (expected, expected_scales) = (
        cuda.products.quantise_to_fp8(x.cuda(), gates),
        fp8.quantise(x, gates),
    )
    torch.testing.assert_close(scales.cpu(), expected_scales, atol=0, rtol=1e-5)
    assert (values.float().cpu() != expected.float()).sum() <= 2  # a division's last bit may tip a rounding

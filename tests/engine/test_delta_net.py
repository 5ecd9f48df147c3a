"""The gated delta net's fast paths against the recurrence that they stand for."""

import pytest
import torch

from stallwatch.engine.kernels import delta_net_reference
from stallwatch.engine.kernels.backend import float32_cpu_kernels, torch_kernels, triton_kernels
from support.marks import slow
from support.recurrent_batches import random_recurrent_batch

MIXED = [(0, 1), (9, 1), (0, 2), (7, 2), (0, 16), (40, 67)]
SMALL, QWEN = (1, 2, 6, 7, 4), (1, 2, 128, 64, 4)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.gpu), slow("triton without tensor cores")])
def backend(request):
    if request.param == "torch":
        return torch_kernels().delta_net, "cpu"
    kernels = triton_kernels(uses_tensor_cores=request.param == "triton")
    return kernels.delta_net, "cuda" if torch.cuda.is_available() else "cpu"


def assert_matches(kernel, weights, batch, qkv, ba, conv, state, tolerance):
    own_conv, own_state = conv.clone(), state.clone()
    actual = kernel(weights, batch, qkv, ba, own_conv, own_state)
    expected = delta_net_reference.delta_net(weights, batch, qkv, ba, conv, state)
    assert torch.equal(own_conv, conv)
    torch.testing.assert_close((actual, own_state), (expected, state), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        (SMALL, torch.float32, 2e-4),
        slow((3, 3, 20, 40, 2), torch.float32, 2e-4),
        slow(QWEN, torch.float16, 5e-3),
        slow(QWEN, torch.bfloat16, 4e-2),
    ],
)
def test_decodes_and_chunks_match_the_reference(backend, shape, dtype, tolerance):
    kernel, device = backend
    assert_matches(kernel, *random_recurrent_batch(MIXED, shape, dtype, device), tolerance)


@pytest.mark.parametrize("shape", [SMALL, (3, 3, 20, 70, 2), QWEN])
def test_c_matches_the_reference(shape):
    assert_matches(
        float32_cpu_kernels()[0].delta_net, *random_recurrent_batch(MIXED, shape, torch.float32, "cpu"), 2e-4
    )


def test_a_repeated_token_that_is_written_in_full_stays_accurate(backend):
    """Equal keys are the worst case for the triangular system, and prompts with long runs of a token make them."""
    kernel, device = backend
    weights, batch, qkv, ba, conv, state = random_recurrent_batch([(0, 66)], SMALL, torch.float32, device)
    qkv[1:], ba[:, :2], ba[:, 2:] = qkv[0], 20, -20
    assert_matches(kernel, weights, batch, qkv, ba, conv, state, 2e-4)

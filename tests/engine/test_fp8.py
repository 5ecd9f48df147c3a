"""FP8 products and rounding at load. test_models.py compares FP8 checkpoints with transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.fp8 import Fp8Linear, Fp8Matrix, quantise
from stallwatch.engine.loading.checkpoint import locate_tensors, read_json
from stallwatch.engine.model_config.parsing import parse_spec
from support.models import fp8_copies, save_tiny_model
from support.ranks import logits_along_prompt

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its sizes are multiples of 16, as FP8 products need."""
    return save_tiny_model(tmp_path_factory.mktemp("even"), "llama", intermediate_size=96, head_dim=16)


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        if torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("this GPU has no FP8")
    return request.param


def test_rounding_at_load_gives_the_model_of_a_checkpoint_with_a_scale_for_each_row(model, tmp_path):
    _, wide = fp8_copies(model, tmp_path, "channel")
    rounded = logits_along_prompt(model, rounding="fp8")
    torch.testing.assert_close(rounded, logits_along_prompt(wide), atol=1e-4, rtol=0)
    assert not torch.allclose(rounded, logits_along_prompt(model), atol=1e-2)


def test_an_fp8_product_is_exact_for_values_that_fp8_can_hold(device):
    torch.manual_seed(0)
    x, weight = (Fp8Matrix(*quantise(torch.randn(rows, 64, device=device))) for rows in (5, 32))
    x, bias = x.dequantised(), torch.randn(32, device=device)
    expected = x @ weight.dequantised().T + bias
    torch.testing.assert_close(Fp8Linear(weight, bias, quantise)(x), expected, atol=1e-2, rtol=2**-8)  # of bfloat16


@pytest.mark.parametrize("form", ["tensor", "block"])
def test_fp8_products_stay_near_the_dequantised_model(model, tmp_path, form, device):
    narrow, wide = fp8_copies(model, tmp_path, form)
    expected = logits_along_prompt(wide)
    error = (logits_along_prompt(narrow, device=device, multiplies_fp8=True).cpu() - expected).norm() / expected.norm()
    assert 0.001 < error < 0.25


def test_an_fp8_matrix_with_a_scale_that_fits_nothing_is_refused(model, tmp_path):
    narrow, _ = fp8_copies(model, tmp_path, "channel")
    tensors = {name: tensor.clone() for name, tensor in load_file(narrow / "model.safetensors").items()}
    save_file(tensors | {"model.layers.1.mlp.up_proj.weight_scale": torch.ones(7)}, narrow / "model.safetensors")
    with pytest.raises(SetupError, match=r"layers.1.mlp.up_proj.weight .* has no scale"):
        locate_tensors(narrow, parse_spec(read_json(narrow / "config.json")))

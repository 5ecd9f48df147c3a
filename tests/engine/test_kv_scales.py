"""An FP8 cache uses the scales that come with a checkpoint."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from stallwatch.engine import LLM, SamplingParams
from stallwatch.engine.errors import SetupError
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.scheduler.plan import EngineRequest, Sampling
from support.models import altered_copy, save_tiny_model
from support.ranks import PROMPT, load_as_a_rank, scheduler_for

GROWTH = 2.0**12


def calibrated_copy(model, folder, scales, growth=1.0):
    """The same function, but with keys and values `growth` times as large. `scales` are added to each layer."""
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    factors = {"k_proj": growth, "v_proj": growth, "q_proj": 1 / growth, "o_proj": 1 / growth}
    for name, tensor in tensors.items():
        tensor *= factors.get(name.split(".")[-2], 1)
    for layer in range(parse_spec(read_json(model / "config.json")).num_layers):
        tensors |= {f"model.layers.{layer}.self_attn.{name}": torch.tensor(scale) for name, scale in scales.items()}
    save_file(tensors, altered_copy(model, folder, quantization_config={"quant_method": "fp8"}) / "model.safetensors")
    return folder


def logprobs(model, kv_cache_dtype="fp8"):
    runner = load_as_a_rank(model, device="cpu", dtype="float32", kv_cache_dtype=kv_cache_dtype)
    scheduler, found = scheduler_for(runner), []
    scheduler.add(EngineRequest(0, PROMPT, 1, sampling=Sampling(), num_prompt_logprobs=0))
    while step := scheduler.schedule():
        for output in scheduler.complete(step, runner.launch(step.plan).wait()):
            found += [position.chosen for position in output.prompt_logprobs or ()]
    return torch.tensor(found)


@pytest.mark.parametrize(
    "scales",
    [
        {"k_scale": GROWTH, "v_scale": GROWTH},
        {"k_proj.k_scale": [GROWTH], "v_proj.v_scale": [GROWTH]},
        {"k_proj.output_scale": GROWTH, "v_proj.output_scale": GROWTH},
        {"kv_scale": GROWTH},
    ],
)
def test_values_far_beyond_fp8_are_scaled_back_into_it(tiny_model, tmp_path, scales):
    scaled = calibrated_copy(tiny_model, tmp_path / "scaled", scales, GROWTH)
    torch.testing.assert_close(logprobs(scaled), logprobs(tiny_model), atol=1e-4, rtol=0)


def test_without_scales_they_would_be_clipped_and_a_wide_cache_needs_none(tiny_model, tmp_path):
    exact = logprobs(tiny_model, "auto")
    assert (logprobs(calibrated_copy(tiny_model, tmp_path / "bare", {}, GROWTH)) - exact).abs().max() > 1
    assert torch.equal(logprobs(calibrated_copy(tiny_model, tmp_path / "odd", {"kv_scale": 0.37}), "auto"), exact)


@pytest.mark.parametrize("variant", ["llama", "qwen3-yarn", "gpt-oss", "gemma4-text-shared-kv"])
def test_scales_for_each_head_change_only_the_rounding(tmp_path, variant):
    if variant == "gemma4-text-shared-kv":
        layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        shared = {"num_kv_shared_layers": 2, "attention_k_eq_v": False, "num_global_key_value_heads": 3}
        model = save_tiny_model(tmp_path / "model", "gemma4-moe", **layers, **shared)
    else:
        model = save_tiny_model(tmp_path / "model", variant)
    scales = {"k_scale": [[[1 / 2]], [[1 / 4]], [[1 / 8]]], "v_scale": [1 / 8, 1 / 2, 1 / 4]}
    exact, plain = logprobs(model, "auto"), logprobs(model)
    scaled = logprobs(calibrated_copy(model, tmp_path / "scaled", scales))
    assert 0 < (scaled - plain).norm() < (exact - plain).norm()


@pytest.mark.parametrize(("scale", "message"), [(0.0, "not a positive number"), ([1.0, 1.0], r"has the shape \[2\]")])
def test_a_scale_that_cannot_be_used_is_refused(tiny_model, tmp_path, scale, message):
    with pytest.raises(SetupError, match=f"k_scale .*{message}"):
        logprobs(calibrated_copy(tiny_model, tmp_path / "model", {"k_scale": scale}))


@pytest.mark.slow
def test_two_ranks_use_each_heads_own_scales(tiny_model, tmp_path):
    scales = {"k_scale": [GROWTH, GROWTH / 3, GROWTH / 5], "v_scale": [GROWTH / 7, GROWTH, GROWTH / 3]}
    model = calibrated_copy(tiny_model, tmp_path / "model", scales, GROWTH)
    with LLM(model, device="cpu", dtype="float32", kv_cache_dtype="fp8", tensor_parallel_size=2) as llm:
        (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [position[token] for position, token in zip(result.prompt_logprobs[1:], PROMPT[1:], strict=True)]
    assert found == pytest.approx(logprobs(model).tolist(), abs=1e-3)

"""Models that only transformers can run."""

import os
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.kernels.cpu.graph import CpuGraph
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import choose_spec
from stallwatch.engine.models.transformers_backend import TransformersModel
from stallwatch.engine.scheduler.plan import EngineRequest
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from support.crowded import CROWD, SMALL_CROWD, TOKEN_BUDGET, assert_matches, run_crowded
from support.marks import slow
from support.models import altered_copy, reference_model, save_tiny_model, with_changed_tensor
from support.ranks import PROMPT, load_as_a_rank, run_requests, scheduler_for
from support.through_transformers import load_through_transformers

GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(autouse=True)
def undo_going_offline(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", huggingface_hub.constants.HF_HUB_OFFLINE)


@torch.inference_mode()
def load(folder, **options):
    return load_through_transformers(folder, **options)


@pytest.mark.parametrize(
    ("variant", "is_replayed"),
    [
        ("neox", True),
        ("scaled-with-experts", True),
        ("llama-rope-dynamic", False),
        ("only-with-vision", True),
        ("experts-longrope", False),
        slow("learned-positions", True),
        slow("phi4-longrope", True),
        slow("gpt-oss", False),
        slow("gemma4-shared-kv", True),
    ],
)
def test_a_model_with_plain_attention_is_batched_and_equals_transformers(variant, is_replayed, tmp_path):
    runner = load(save_tiny_model(tmp_path, variant)).paged_runner
    with torch.inference_mode():
        results = run_crowded(runner, CROWD, scheduler_for(runner, TOKEN_BUDGET, 8, CROWD.num_pages, True))
    assert_matches(reference_model(tmp_path), results)
    assert runner._cpu_graphs.serves(1) == is_replayed


def test_a_checkpoint_in_16_bits_is_computed_in_float32_and_a_prefix_only_once(tmp_path):
    save_tiny_model(tmp_path / "wide", "scaled-with-experts")
    reference_model(tmp_path / "wide").half().save_pretrained(tmp_path / "narrow")
    model = load(tmp_path / "narrow")
    assert "float32 on float16 weights, through transformers" in model.description and model.can_cache_prefixes
    scheduler = scheduler_for(model.runner, TOKEN_BUDGET, 8, CROWD.num_pages, True)
    with torch.inference_mode():
        results = run_crowded(model.runner, CROWD._replace(prompts=[PROMPT[:30], PROMPT[:40], PROMPT[::-1]]), scheduler)
    assert_matches(reference_model(tmp_path / "narrow"), results)
    scheduler.add(EngineRequest(9, results[-1][0], 1))
    assert scheduler.schedule().plan.starts[0] > 0


def test_it_is_batched_on_a_gpu_too(cuda, tmp_path):
    save_tiny_model(tmp_path, "scaled-with-experts")
    runner = load(tmp_path, device="cuda", dtype="float32").paged_runner
    with torch.inference_mode():
        results = run_crowded(runner, SMALL_CROWD)
    assert_matches(reference_model(tmp_path), results, atol=1e-3)


@pytest.mark.parametrize("select", [torch.where, lambda mask: mask.nonzero(as_tuple=True)])
def test_a_layer_whose_shapes_depend_on_values_is_not_replayed(select):
    """Loops over experts pick their tokens like this."""
    with torch.inference_mode():
        assert not CpuGraph(lambda: select(torch.tensor([True, False]))[0]).can_replay


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("mamba", "it reads a layer's matrix"),
        ("without-a-cache", "it doesn't use transformers' attention interface"),
        ("mamba-hybrid", "its results differ"),
        ("capped-attention", "its attention takes softcap"),
        ("chunked-attention", "neither causal nor a sliding window"),
        ("positions-from-the-cache", "it takes positions or states from its cache"),
        slow("alibi", "slow: "),
        slow("latent-attention", "its keys and values differ in size"),
        slow("qwen3.5-with-vision", "its results differ"),
    ],
)
def test_any_other_runs_one_sequence_at_a_time_says_why_and_equals_transformers(variant, reason, tmp_path):
    model = load(save_tiny_model(tmp_path, variant))
    assert "one sequence at a time" in model.description and reason in model.description
    with torch.inference_mode():
        results = run_crowded(model.runner, CROWD, Scheduler(CROWD.num_pages, 8, TOKEN_BUDGET, False))
    assert_matches(reference_model(tmp_path), results)


def test_a_model_that_only_ranks_by_a_matrix_of_its_own_keeps_its_own_layers(tmp_path, monkeypatch):
    from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP

    def forward(self, x):
        return x * (torch.nn.functional.linear(x, self.dense_h_to_4h.weight).argmax(-1, keepdim=True) % 2)

    monkeypatch.setattr(GPTNeoXMLP, "forward", forward)
    assert "reads a layer's matrix" in load(save_tiny_model(tmp_path, "neox")).description


@pytest.mark.slow
def test_longrope_is_also_right_one_sequence_at_a_time(tmp_path):
    save_tiny_model(tmp_path, "experts-longrope")
    config = EngineConfig("m")
    backend = TransformersModel(choose_spec(read_json(tmp_path / "config.json"), tmp_path, config), config)
    with torch.inference_mode():
        model = backend.load(torch.float32, torch.device("cpu"), lambda: None)
        runner = TransformersRunner(model, torch_kernels(), 8, lambda: None, backend.rope_switch_len)
        scheduler = Scheduler(CROWD.num_pages, 8, TOKEN_BUDGET, False, None, backend.rope_switch_len)
        assert_matches(reference_model(tmp_path), run_crowded(runner, CROWD, scheduler))


@pytest.mark.parametrize(
    "options", [{"quantization": "int4"}, {"kv_cache_dtype": "fp8"}, slow({"quantization": "fp8"})]
)
def test_it_is_quantised_as_our_own_decoder_is(options, tmp_path):
    assert_quantised_as_our_decoder(tmp_path, device="cpu", **options)


@pytest.mark.slow
def test_it_is_quantised_so_on_a_gpu_too(cuda, tmp_path):
    small = {"max_num_batched_tokens": 16, "enforce_eager": True, "dtype": "float32"}
    assert_quantised_as_our_decoder(tmp_path, device="cuda", quantization="int4", kv_cache_dtype="fp8", **small)


def assert_quantised_as_our_decoder(tmp_path, **options):
    save_tiny_model(tmp_path, "mixtral", intermediate_size=64)
    with torch.inference_mode():
        ours = run_crowded(load_as_a_rank(tmp_path, max_num_seqs=2, **options), SMALL_CROWD)
        theirs = run_crowded(load(tmp_path, **options).runner, SMALL_CROWD)
    for (own_tokens, own_logprobs), (tokens, logprobs) in zip(ours, theirs, strict=True):
        assert tokens == own_tokens
        torch.testing.assert_close(logprobs, own_logprobs, atol=0.01, rtol=0)
    with pytest.raises(AssertionError):
        assert_matches(reference_model(tmp_path), theirs, atol=0.03)


@pytest.mark.parametrize("option", [{"quantization": "int4"}, {"kv_cache_dtype": "fp8"}])
def test_one_sequence_at_a_time_is_not_quantised(option, tmp_path):
    with pytest.raises(SetupError, match=r"because its attention takes softcap. Those take no --.*Leave it out"):
        load(save_tiny_model(tmp_path, "capped-attention"), **option)


@pytest.mark.slow
def test_every_logprob_of_a_real_model_is_transformers():
    folder = Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    runner = load(folder, dtype="float32", max_model_len=128).paged_runner
    with torch.inference_mode():
        results = run_crowded(runner, SMALL_CROWD, vocab_size=runner.model.spec.vocab_size)
    assert runner._cpu_graphs.serves(1)
    assert_matches(reference_model(folder), results, atol=1e-3)


@pytest.mark.parametrize(("variant", "is_eager"), [("mamba-hybrid", False), ("capped-attention", True)])
def test_a_long_prompt_never_has_all_its_attention_scores_in_memory(variant, is_eager, tmp_path):
    save_tiny_model(tmp_path, variant, max_position_embeddings=1024)
    runner, sizes = load(tmp_path).runner, []
    model = runner._model
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    with torch.inference_mode():
        run_requests(runner, [EngineRequest(0, PROMPT * 12, 2)], token_budget=1024)
    assert sizes == [512, 28, 1]
    assert (model.config._attn_implementation == "eager") == is_eager


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"model_type": "own", "kv_lora_rank": 8}, {"tensor_parallel_size": 2}, "latent attention.*only one rank"),
        (
            {"model_type": "own", "quantization_config": {"quant_method": "bitsandbytes"}},
            {"tensor_parallel_size": 2},
            r"\(bitsandbytes\). Use --tensor-parallel-size 1 and an unquantised checkpoint.*gpt_oss",
        ),
        ({"quantization_config": {"quant_method": "mxfp4"}}, {"model_impl": "transformers"}, "Leave out --model-impl"),
    ],
)
def test_one_refusal_names_every_obstacle_and_a_way_that_works(tiny_model, change, options, message):
    raw = read_json(tiny_model / "config.json") | {"architectures": None} | change
    with pytest.raises(SetupError, match=message):
        choose_spec(raw, tiny_model, EngineConfig("m", **options))


@pytest.mark.parametrize(
    ("change", "message"), [(lambda x: x * torch.nan, "NaN"), (lambda x: x.to(torch.float8_e4m3fn), "is quantised")]
)
def test_weights_that_would_give_nonsense_are_refused(tiny_model, tmp_path, change, message):
    folder = with_changed_tensor(tiny_model, tmp_path / "model", "model.layers.1.mlp.up_proj.weight", change)
    with pytest.raises(SetupError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel .* not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own, which never runs"),
        ({"num_hidden_layers": 3}, "lack 9 tensors"),
        ({"intermediate_size": 7}, "lack 6 tensors of the right shape"),
        ({"quantization_config": {"quant_method": "fp8"}}, "takes no quantised checkpoint"),
    ],
)
def test_what_cannot_run_is_refused_and_its_code_never_runs(tiny_model, tmp_path, change, message):
    folder = altered_copy(tiny_model, tmp_path / "model", **change)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match=message):
        load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_fallback_says_so_and_has_the_same_api_and_watchdog(serve, tmp_path):
    model = save_tiny_model(tmp_path / "model", "neox")
    server = serve(model, "--max-num-batched-tokens", 16, env={"OMP_NUM_THREADS": "1"}).wait_ready()
    server.wait_output("runs through transformers")
    assert server.complete(max_tokens=9, extra_body={"guided_choice": ["yes", "no"]}).choices[0].text in ("yes", "no")
    scores = server.complete([PROMPT, PROMPT[:20]], max_tokens=0, echo=True, logprobs=0).choices
    expected = reference_model(model)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(44), PROMPT[1:]].tolist()
    assert scores[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert scores[1].logprobs.token_logprobs[1:] == pytest.approx(expected[:19], abs=1e-4)
    assert server.wait_verdict("ready") and server.bundles() == []

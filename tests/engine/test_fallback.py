"""Models that only transformers can run."""

import os

import huggingface_hub.constants
import pytest
import torch

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import SetupError
from stallwatch.engine.kernels.backend import torch_kernels
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.model_config.parsing import choose_spec
from stallwatch.engine.models.transformers_backend import TransformersModel
from stallwatch.engine.scheduler.plan import EngineRequest
from stallwatch.engine.scheduler.scheduler import Scheduler
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from support.crowded import CROWD, TOKEN_BUDGET, assert_matches, run_crowded
from support.marks import slow
from support.models import FOREIGN_VARIANTS, altered_copy, reference_model, save_tiny_model, with_changed_tensor
from support.ranks import PROMPT, run_requests


@pytest.fixture(autouse=True)
def undo_going_offline(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", huggingface_hub.constants.HF_HUB_OFFLINE)


def load(folder, **options):
    config = EngineConfig("m", **options)
    foreign = TransformersModel(choose_spec(read_json(folder / "config.json"), folder, config), config)
    model = foreign.load(torch.float32, torch.device("cpu"), lambda: None)
    return TransformersRunner(model, torch_kernels().sample, 8, lambda: None, foreign.rope_switch_len)


@pytest.mark.parametrize("variant", [*FOREIGN_VARIANTS, "phi4-longrope", slow("qwen3.5-with-vision"), slow("gpt-oss")])
def test_batched_chunked_and_preempted_runs_equal_transformers_whatever_the_cache(variant, tmp_path):
    save_tiny_model(tmp_path, variant)
    with torch.inference_mode():
        runner = load(tmp_path, model_impl="transformers")
        results = run_crowded(
            runner, CROWD, Scheduler(CROWD.num_pages, 8, TOKEN_BUDGET, False, None, runner.rope_switch_len)
        )
    assert_matches(reference_model(tmp_path), results)


@pytest.mark.parametrize(("variant", "is_eager"), [("mamba-hybrid", False), ("capped-attention", True)])
def test_a_long_prompt_never_has_all_its_attention_scores_in_memory(variant, is_eager, tmp_path):
    save_tiny_model(tmp_path, variant, max_position_embeddings=1024)
    runner, sizes = load(tmp_path), []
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
        load(folder, model_impl="transformers")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel .* not a causal language model"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own, which never runs"),
        ({"num_hidden_layers": 3}, "lack 9 tensors"),
        ({"intermediate_size": 7}, "lack 6 tensors of the right shape"),
        ({"quantization_config": {"quant_method": "fp8"}}, "takes no quantisation"),
    ],
)
def test_what_cannot_run_is_refused_and_its_code_never_runs(tiny_model, tmp_path, change, message):
    folder = altered_copy(tiny_model, tmp_path / "model", **change)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match=message):
        load(folder, model_impl="transformers")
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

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
from stallwatch.engine.worker.transformers_runner import TransformersRunner
from support.models import FOREIGN_VARIANTS, altered_copy, reference_model, save_tiny_model
from support.ranks import PROMPT, run_requests


@pytest.fixture(autouse=True)
def undo_going_offline(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", huggingface_hub.constants.HF_HUB_OFFLINE)


def load(folder, **options):
    config = EngineConfig("m", **options)
    foreign = TransformersModel(choose_spec(read_json(folder / "config.json"), folder, config), config)
    return foreign.load(torch.float32, torch.device("cpu"), lambda: None)


@torch.no_grad()
def assert_greedy(reference, prompt, tokens):
    assert reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize("variant", FOREIGN_VARIANTS)
@torch.inference_mode()
def test_chunked_and_batched_runs_equal_transformers_whatever_the_cache(variant, tmp_path):
    runner = TransformersRunner(load(save_tiny_model(tmp_path, variant)), torch_kernels().sample, 8, lambda: None)
    prompts = [PROMPT[:20], PROMPT[5:6], PROMPT[9:30]]
    replies = run_requests(
        runner, [EngineRequest(number, each, 6) for number, each in enumerate(prompts)], token_budget=13
    )
    for prompt, tokens in zip(prompts, replies, strict=True):
        assert len(tokens) == 6
        assert_greedy(reference_model(tmp_path), prompt, tokens)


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

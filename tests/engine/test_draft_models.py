"""Drafts from a second model and from a checkpoint's MTP layer, and `--speculative-config`."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from stallwatch.engine import LLM, SamplingParams, SetupError
from stallwatch.engine.config import EngineConfig
from stallwatch.engine.loading.checkpoint import read_json
from stallwatch.engine.loading.speculative_config import check_draft_weights, find_speculation
from stallwatch.engine.model_config.parsing import parse_spec
from stallwatch.engine.scheduler.plan import EngineRequest, Sampling
from stallwatch.engine.worker.draft_runner import DraftRunner
from support.marks import slow
from support.models import save_tiny_model
from support.ranks import PROMPT, outputs_of, run_requests, start_rank

MTP = {"method": "mtp", "num_speculative_tokens": 3}
# So hot that the noise, which the draft shares, often decides. A random MTP layer is then right part of the time.
HOT = Sampling(temperature=6, seed=1)


def save_with_mtp_layer(folder, variant):
    """Return the model's folder, and a function from token ids and their predecessors' hidden states to the layer's."""
    one_layer = save_tiny_model(folder / "layer", variant, num_hidden_layers=1, layer_types=["full_attention"])
    served = save_tiny_model(folder / "model", variant)
    tensors = load_file(served / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    width = embedding.shape[1]
    join, (token_norm, hidden_norm) = torch.randn(width, 2 * width) / 8, torch.randn(2, width) / 4
    for name, tensor in load_file(one_layer / "model.safetensors").items():
        if name.startswith(("model.layers.", "model.norm.")):
            tensors[name.replace("model.", "mtp.", 1)] = tensor
    tensors["mtp.fc.weight"] = join
    tensors["mtp.pre_fc_norm_embedding.weight"] = token_norm.clone()
    tensors["mtp.pre_fc_norm_hidden.weight"] = hidden_norm.clone()
    save_file(tensors, served / "model.safetensors", {"format": "pt"})
    body = AutoModelForCausalLM.from_pretrained(one_layer, experts_implementation="eager").model

    def layer(token_ids, hidden):
        parts = (embedding[token_ids], token_norm), (hidden, hidden_norm)
        normed = [torch.rms_norm(x, [width], 1 + weight, body.config.rms_norm_eps) for x, weight in parts]
        return body(inputs_embeds=(torch.cat(normed, 1) @ join.T)[None]).last_hidden_state[0]

    return served, layer


@pytest.mark.parametrize("variant", ["qwen3.5", slow("qwen3-next"), slow("qwen3.5-moe")])
@torch.inference_mode()
def test_the_mtp_layer_computes_what_transformers_layer_does(tmp_path, monkeypatch, variant):
    folder, layer = save_with_mtp_layer(tmp_path, variant)
    options = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 32, "speculative_config": MTP}
    model, speculator = start_rank(folder, **options)
    speculator._costs.relative = lambda *_: 1
    passes, decode = [], DraftRunner.decode

    def recording_decode(runner, inputs):
        result = decode(runner, inputs)
        ((request, (start, token_ids)),) = inputs.items()
        passes.append((start < len(request.token_ids), start, token_ids, result.hidden_states.cpu()))
        return result

    monkeypatch.setattr(DraftRunner, "decode", recording_decode)
    request = EngineRequest(0, PROMPT * 2, 20, sampling=HOT)
    (outputs,) = outputs_of(model.runner, [request], speculator=speculator)
    text = request.prompt + [output.token_id for output in outputs]
    assert [text[len(request.prompt) :]] == run_requests(model.runner, [request])
    assert 0 < sum(each.num_accepted_tokens for each in outputs) < sum(each.num_draft_tokens for each in outputs)

    served = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    hidden = served.model(torch.tensor([text])).last_hidden_state[0]
    for is_own, start, token_ids, actual in passes:
        if is_own:
            seen, previous = text[: start + len(token_ids)], torch.cat([0 * hidden[:1], hidden])
        else:
            seen = seen + token_ids
        expected = layer(seen, previous[: len(seen)])
        torch.testing.assert_close(actual, expected[start:], atol=2e-3, rtol=2e-3)
        previous = torch.cat([previous[: len(seen)], expected[-1:]])
    assert not all(is_own for is_own, *_ in passes)


@pytest.mark.parametrize("variant", ["llama", slow("gemma3")])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, variant):
    """So the draft model's cache is right too, through shared prefixes, preemption and rows that change hands."""
    folder = save_tiny_model(tmp_path, variant)
    drafting = {"model": str(folder), "num_speculative_tokens": 4}
    model, speculator = start_rank(folder, device="cpu", max_num_batched_tokens=32, speculative_config=drafting)
    speculator._costs.relative = lambda *_: 1
    samplings = [Sampling(), Sampling(0.8, 0.9, seed=7)]
    requests = [EngineRequest(n, (PROMPT * 2)[: 20 + 15 * n], 30, sampling=samplings[n % 2]) for n in range(5)]
    outputs = outputs_of(model.runner, requests, speculator=speculator, num_pages=10, cache_prefixes=True)
    assert [[output.token_id for output in each] for each in outputs] == run_requests(model.runner, requests)
    for each in outputs:
        assert sum(output.num_accepted_tokens for output in each) == sum(output.num_draft_tokens for output in each) > 0
    assert any(each[-1].num_preemptions for each in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_change_no_reply_on_two_ranks_with_overlap(tmp_path, method):
    folder, _ = save_with_mtp_layer(tmp_path, "qwen3.5")
    draft = {"model": str(save_tiny_model(tmp_path / "draft", "llama"))} if method == "draft_model" else {}
    params = [SamplingParams(temperature=6, seed=seed, max_tokens=20, ignore_eos=True) for seed in range(2)]
    replies = []
    for options in ({"enable_speculative_decoding": False}, {"speculative_config": {"method": method, **draft}}):
        with LLM(folder, device="cpu", tensor_parallel_size=2, async_scheduling=True, **options) as llm:
            replies.append([result.outputs[0].token_ids for result in llm.generate([PROMPT, PROMPT[:9]], params)])
    assert replies[0] == replies[1]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "draft_model"])
@torch.inference_mode()
def test_a_draft_model_runs_in_graphs_on_a_gpu(cuda, tmp_path, method):
    folder, _ = save_with_mtp_layer(tmp_path, "qwen3.5")
    draft = {"model": str(save_tiny_model(tmp_path / "draft", "llama"))} if method == "draft_model" else {}
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 32}
    model, speculator = start_rank(folder, dtype="float32", speculative_config={"method": method, **draft}, **sizes)
    speculator._costs.relative = lambda _, num_drafted: 1 + num_drafted / 4
    requests, options = [EngineRequest(0, PROMPT[:6], 8, sampling=HOT)], {"max_num_seqs": 1, "token_budget": 8}
    (outputs,) = outputs_of(model.runner, requests, speculator=speculator, **options)
    assert [[output.token_id for output in outputs]] == run_requests(model.runner, requests, **options)
    assert any(output.num_accepted_tokens for output in outputs) and model.draft.runner._graphs


def speculation_for(folder, **given):
    spec = parse_spec(read_json(folder / "config.json"))
    return find_speculation(EngineConfig(str(folder), speculative_config=given), spec, folder)


def test_what_is_not_implemented_gets_a_notice_and_drafts_from_the_prompt(tiny_model, tmp_path, caplog):
    hybrid = save_tiny_model(tmp_path / "hybrid", "qwen3.5")
    other_vocabulary = save_tiny_model(tmp_path / "other", "llama", vocab_size=300)
    for given, reason in [
        ({"method": "medusa", "model": "org/heads"}, "`medusa` is not implemented"),
        ({"model": "org/EAGLE3-8B"}, "`eagle` is not implemented"),
        ({"method": "deepseek_mtp"}, "only the MTP layers of Qwen"),
        ({"model": str(hybrid)}, "recurrent layers"),
        ({"model": str(other_vocabulary)}, "has 300 tokens"),
        ({"method": "ngram", "prompt_lookup_max": 4}, "no effect here: prompt_lookup_max"),
    ]:
        assert speculation_for(tiny_model, **given).draft_model is None and reason in caplog.text
    check_draft_weights(speculation_for(hybrid, method="qwen3_next_mtp").draft_model)
    assert "has no MTP layer" in caplog.text
    assert start_rank(hybrid, device="cpu", speculative_config=MTP)[0].draft is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "draft_model"}, "names no draft model"),
        ({"model": "./nowhere"}, "no folder"),
    ],
)
def test_a_wrong_speculative_config_is_refused(tiny_model, given, message):
    with pytest.raises(SetupError, match=message):
        speculation_for(tiny_model, **given)

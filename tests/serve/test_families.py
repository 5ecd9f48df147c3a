"""The newer families over HTTP."""

import json

import pytest
import torch

from support.marks import slow
from support.models import reference_model, save_tiny_model, with_changed_tensor
from support.ranks import PROMPT

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
PROMPTS = [PROMPT[:27], PROMPT[:40], PROMPT[3:9], PROMPT[:20]]  # two share a page, either side of LongRoPE's switch
GREEDY = {"model": "", "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@torch.no_grad()
def assert_greedy_as_transformers(server, model):
    reference, expected = reference_model(model), []
    for prompt in PROMPTS:
        expected.append([])
        for _ in range(8):
            expected[-1].append(int(reference(torch.tensor([prompt + expected[-1]])).logits[0, -1].argmax()))
    for _ in range(2):  # the second time, prefixes may be cached
        _, reply = server.request("/v1/completions", {"prompt": PROMPTS, **GREEDY})
        assert [choice["token_ids"] for choice in reply["choices"]] == expected


def test_a_multimodal_hybrid_serves_text_and_refuses_an_image(serve, tmp_path):
    model = save_tiny_model(tmp_path / "model", "qwen3.5-with-vision")
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "<{{ messages[0].content[0].text }}>"}))
    server = serve(model, "--language-model-only", "--max-num-batched-tokens", 16, env=ONE_THREAD).wait_ready()
    assert_greedy_as_transformers(server, model)

    def chat(part):
        return server.request("/v1/chat/completions", {"messages": [{"role": "user", "content": [part]}], **GREEDY})

    assert chat({"type": "text", "text": "abc"})[1]["usage"]["prompt_tokens"] == len("<abc>")
    status, reply = chat({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}})
    assert status == 400 and "--language-model-only" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *(slow(name, ("-tp", 2)) for name in ("qwen3-next", "gemma4-shared-kv", "gpt-oss")),
        slow("gemma4-moe", ()),
        slow("phi4-longrope", ("--async-scheduling",)),
        slow("phi4-longrope", ("--model-impl", "transformers")),
    ],
)
def test_greedy_tokens_are_transformers(serve, tmp_path, variant, options):
    model = save_tiny_model(tmp_path / "model", variant)
    server = serve(model, "--max-num-batched-tokens", 16, *options, env=ONE_THREAD).wait_ready()
    assert_greedy_as_transformers(server, model)
    assert ("runs through transformers" in server.output) == ("transformers" in options)


@pytest.mark.slow
def test_nan_ends_the_start_on_every_rank(serve, tiny_model, tmp_path):
    model = with_changed_tensor(tiny_model, tmp_path / "model", "model.norm.weight", lambda x: x * torch.nan)
    server = serve(model, "-tp", 2, watch=False, env=ONE_THREAD)
    assert server.wait_exit() == 2
    assert server.output.count("logits are NaN") == 1

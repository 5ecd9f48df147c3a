"""The whole server on a GPU. With one card, two NCCL ranks share it."""

import json
import re
import signal

import pytest
import torch

from support import faults
from support.models import reference_greedy, reference_model, save_tiny_model
from support.ranks import PROMPT
from support.server import causes, culprit_ranks

pytestmark = pytest.mark.gpu
SMALL = ("--dtype", "float32", "--max-num-seqs", 8, "--kv-cache-memory-bytes", 10_000_000)
TWO_RANKS = ("-tp", 2, *(["--share-gpus"] if torch.cuda.device_count() < 2 else []))


@pytest.mark.parametrize("options", [(), ("--enforce-eager",), TWO_RANKS], ids=["graphs", "eager", "two-ranks"])
def test_tokens_equal_transformers(serve, tiny_model, options):
    server = serve(tiny_model, *SMALL, *options, device="cuda").wait_ready()
    reply = server.complete(PROMPT, max_tokens=30, extra_body={"ignore_eos": True, "return_token_ids": True})
    assert reply.choices[0].token_ids == reference_greedy(reference_model(tiny_model), PROMPT, 30)
    stages = {span["stage"] for span in server.wait_verdict("ready")["timeline"]}
    assert "compile" in stages and ("graph_capture" in stages) == ("--enforce-eager" not in options)
    assert server.bundles() == []


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        *((variant, ()) for variant in ("cohere", "gemma3", "gpt2", "qwen3-moe", "neox")),
        ("llama", ("--attention-backend", "TORCH_SDPA")),
    ],
)
def test_other_families_and_paths_equal_transformers(serve, tmp_path, variant, options):
    model = save_tiny_model(tmp_path / "model", variant)
    server = serve(model, *SMALL, *options, device="cuda").wait_ready()
    reply = server.complete(PROMPT, max_tokens=30, extra_body={"ignore_eos": True, "return_token_ids": True})
    assert reply.choices[0].token_ids == reference_greedy(reference_model(model), PROMPT, 30)


def test_grammars_penalties_and_logprobs_work_beside_graphs_in_half_and_fp8(serve, tiny_model):
    server = serve(tiny_model, *SMALL, "--dtype", "half", "--quantization", "fp8", device="cuda").wait_ready()
    extras = {"guided_regex": "[ab]{20}", "top_k": 5, "repetition_penalty": 1.2}
    choice = server.complete("x", max_tokens=30, temperature=1, echo=True, logprobs=2, extra_body=extras).choices[0]
    assert re.fullmatch("x[ab]{20}", choice.text) and len(choice.logprobs.token_logprobs) == 22


def test_default_settings_serve(serve, tiny_model):
    assert serve(tiny_model, device="cuda").wait_ready().complete(temperature=1, top_p=0.9).usage.completion_tokens == 4


def test_a_frozen_nccl_rank_is_named_with_the_gpus_state(serve, tiny_model):
    server = serve(tiny_model, *SMALL, *TWO_RANKS, device="cuda").wait_ready()
    server.member(1).suspend()
    with server.complete(stream=True):
        report = server.wait_verdict("stalled")
    assert (causes(report), culprit_ranks(report)) == (["process-stopped"], [1])
    evidence = json.loads(server.bundle_files()["evidence.json"])
    assert evidence["processes"][1]["member"]["facts"]["gpu_uuid"] in [gpu["uuid"] for gpu in evidence["gpus"]]


def test_the_rank_that_spins_on_its_gpu_is_not_the_culprit(serve, tiny_model, tmp_path):
    env = faults.distractable(tmp_path / "fault", "--rank 1")
    server = serve(tiny_model, *SMALL, *TWO_RANKS, "--stall-after", "serving=3", device="cuda", env=env).wait_ready()
    server.member(1).send_signal(signal.SIGUSR1)
    with server.complete(stream=True):
        report = server.wait_verdict("stalled")
    assert (causes(report), culprit_ranks(report)) == (["rank-stuck-elsewhere"], [1])


def test_a_fork_after_cuda(serve, tiny_model, tmp_path):
    env = faults.at_startup(tmp_path / "fault", "import torch; torch.cuda.init()", "--listen-fd")
    server = serve(tiny_model, *SMALL, "--start-method", "fork", device="cuda", env=env)
    assert (server.wait_exit(), causes(server.report())[0]) == (1, "fork-after-cuda")

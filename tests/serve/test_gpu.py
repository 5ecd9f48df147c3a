"""The whole server on a GPU. With one card, two NCCL ranks share it."""

import json
import signal

import pytest
import torch

from support import faults
from support.models import reference_greedy, reference_model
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

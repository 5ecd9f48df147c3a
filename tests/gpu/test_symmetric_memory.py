"""The custom all-reduce on GPUs. Only two real cards can show that torch's kernel works."""

import pytest
import torch

from support.collective_ranks import run_ranks, through_nccl, through_symmetric_memory
from support.gpus import HAS_CUDA, SMALL
from support.marks import slow
from support.models import reference_greedy, reference_model
from support.ranks import PROMPT
from support.simulated_gpu.host import H100

ASKED = {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}
two_cards = pytest.mark.skipif(HAS_CUDA and torch.cuda.device_count() < 2, reason="needs two GPUs")
only_simulated = pytest.mark.skipif(HAS_CUDA, reason="needs a card with a fault")


@two_cards
def test_small_tensors_are_summed_in_it_and_others_by_nccl_with_and_without_graphs(gpus, tmp_path):
    run_ranks(2, tmp_path, through_symmetric_memory, [ASKED, ASKED])


@two_cards
@pytest.mark.slow
def test_a_server_that_uses_it_equals_transformers(gpus, serve, tiny_model):
    server = serve(tiny_model, *SMALL, "--dtype", "float32", "-tp", 2, device="cuda", env=ASKED).wait_ready()
    reply = server.complete(PROMPT[:18], max_tokens=6, extra_body={"return_token_ids": True, "ignore_eos": True})
    assert reply.choices[0].token_ids == reference_greedy(reference_model(tiny_model), PROMPT[:18], 6)
    assert "can't be used" not in server.output


@only_simulated
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        slow("no_symmetric_memory", "rank 1: CUDA driver error"),
        slow("drops_peer_reads", "rank 1: its first result was wrong"),
    ],
)
def test_all_ranks_fall_back_to_nccl_if_it_fails_on_one(simulate, tmp_path, fault, reason):
    simulate(H100, H100).cards[1].set(**{fault: 1})
    notice, _ = run_ranks(2, tmp_path, through_nccl, [ASKED, ASKED])
    assert f"Symmetric memory can't be used ({reason}" in notice


@only_simulated
@pytest.mark.slow
def test_it_is_not_even_tried_unless_every_rank_is_asked_to(simulate, tmp_path):
    simulate(H100, H100).cards[1].set(no_symmetric_memory=1)
    assert "can't be used" not in run_ranks(2, tmp_path, through_nccl, [ASKED, {}])[0]


@only_simulated
@pytest.mark.parametrize("options", [slow(()), slow(("--disable-custom-all-reduce",))])
def test_ranks_that_share_a_card_get_a_notice_unless_the_flag_turns_it_off(simulate, serve, tiny_model, options):
    simulate(H100)
    shared = "-tp", 2, "--share-gpus", "--enforce-eager", "--attention-backend", "TORCH_SDPA"
    server = serve(tiny_model, *SMALL, *shared, *options, device="cuda", env=ASKED).wait_ready()
    assert ("overlapping devices" in server.output) == (not options)

"""The whole server on CUDA. With one real card, two NCCL ranks share it."""

import re

import pytest

from support import faults
from support.gpus import SMALL, TWO_RANKS
from support.marks import slow
from support.models import reference_greedy, reference_model, save_tiny_model
from support.ranks import PROMPT
from support.server import Servers, causes
from support.simulated_gpu.host import H100, T4, V100

EXACT = (*SMALL, "--dtype", "float32")
SHARE = ("--gpu-memory-utilization", 0.25)  # other tests use the card too
SHORT_PROMPT = PROMPT[:5]
REQUESTS = {
    "greedy": {"prompt": PROMPT[:18]},  # two chunks, and two pages
    "sampled": {"temperature": 0.9, "top_p": 0.8, "top_k": 40, "seed": 3},
    "penalised": {"repetition_penalty": 5.0, "frequency_penalty": 1.0},
    "logprobs": {"logprobs": 2, "echo": True},
    "grammar": {"guided_regex": "[a-f]{9}", "ignore_eos": False},
}
# A seed means other noise to the CPU's sampler, so the CPU draws with the GPU's, in Triton's interpreter.
WITH_THE_GPUS_SAMPLER = """
    os.environ["TRITON_INTERPRET"] = "1"
    from stallwatch.engine.kernels import triton_sampling
    from stallwatch.engine.kernels.cpu import sampling
    sampling.sample = triton_sampling.sample
"""


def complete(server, **fields):
    body = {"prompt": SHORT_PROMPT, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    status, reply = server.request("/v1/completions", {"model": "", **body, **fields})
    assert status == 200, reply
    return reply["choices"][0]


@pytest.fixture(scope="module")
def on_the_cpu(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    env = faults.at_startup(folder / "sampler", WITH_THE_GPUS_SAMPLER, "--rank") | {"SIMULATED_GPUS": ""}
    with Servers(folder) as servers:
        server = servers.start(tiny_model, *EXACT, env=env).wait_ready()
        return {name: complete(server, **fields) for name, fields in REQUESTS.items()}


@pytest.mark.parametrize("options", [TWO_RANKS, slow(()), slow(("--enforce-eager",))], ids=["tp2", "tp1", "eager"])
@pytest.mark.slow
def test_every_kind_of_request_gets_the_cpus_tokens(on_the_cpu, gpus, serve, tiny_model, options):
    server = serve(tiny_model, *EXACT, *options, device="cuda").wait_ready()
    replies = {name: complete(server, **fields) for name, fields in REQUESTS.items()}
    for name, reply in replies.items():
        assert reply["token_ids"] == on_the_cpu[name]["token_ids"], name
    logprobs, expected = (each["logprobs"]["logprobs"]["token_logprobs"][1:] for each in (replies, on_the_cpu))
    assert logprobs == pytest.approx(expected, abs=1e-3)
    assert len({tuple(reply["token_ids"]) for reply in replies.values()}) >= 4  # each option had an effect
    stages = {span["stage"] for span in server.wait_verdict("ready")["timeline"]}
    assert {"compile", "kv_cache", "warmup"} < stages
    assert ("graph_capture" in stages, "comm_init" in stages) == ("--enforce-eager" not in options, "-tp" in options)
    assert server.bundles() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3-moe", TWO_RANKS),
        ("gemma3", TWO_RANKS),
        *((name, TWO_RANKS) for name in ("qwen3.5-moe", "gemma4-shared-kv", "gpt-oss", "phi4-longrope")),
        ("neox", ()),
        ("llama", ("--attention-backend", "TORCH_SDPA")),
    ],
)
def test_other_paths_equal_transformers(gpus, serve, tmp_path, variant, options):
    model = save_tiny_model(tmp_path / "model", variant)
    server = serve(model, *EXACT, "--max-model-len", 64, *options, device="cuda").wait_ready()
    expected = reference_greedy(reference_model(model), PROMPT[:18], 8)
    assert complete(server, prompt=PROMPT[:18], max_tokens=8)["token_ids"] == expected


@pytest.mark.slow
def test_grammars_penalties_and_logprobs_work_beside_graphs_in_half_and_fp8(gpus, serve, tiny_model):
    server = serve(tiny_model, *SMALL, "--dtype", "half", "--quantization", "fp8", device="cuda").wait_ready()
    extras = {"guided_regex": "[ab]{20}", "top_k": 5, "repetition_penalty": 1.2}
    choice = server.complete("x", max_tokens=30, temperature=1, echo=True, logprobs=2, extra_body=extras).choices[0]
    assert re.fullmatch("x[ab]{20}", choice.text) and len(choice.logprobs.token_logprobs) == 22


@pytest.mark.real_gpu  # the interpreter would take an hour over a step of 8,192 tokens and 14 graphs
def test_default_settings_serve(serve, tiny_model):
    server = serve(tiny_model, *SHARE, device="auto").wait_ready()
    assert server.complete(temperature=1, top_p=0.9).usage.completion_tokens == 4


@pytest.mark.slow
def test_dummy_weights_serve(gpus, serve, tiny_model):
    assert (
        len(complete(serve(tiny_model, *SMALL, "--load-format", "dummy", device="auto").wait_ready())["token_ids"]) == 4
    )


@pytest.mark.slow
def test_a_fork_after_cuda(gpus, serve, tiny_model, tmp_path):
    env = faults.at_startup(tmp_path / "fault", "import torch; torch.cuda.init()", "--listen-fd")
    server = serve(tiny_model, *SMALL, "--start-method", "fork", device="cuda", env=env)
    assert (server.wait_exit(), causes(server.report())[0]) == (1, "fork-after-cuda")


@pytest.mark.slow
def test_unlike_cards_agree_on_a_dtype(simulate, serve, tiny_model):
    simulate(H100, T4)
    server = serve(tiny_model, *SMALL, "-tp", 2, device="cuda").wait_ready()
    assert complete(server)["token_ids"] == reference_greedy(reference_model(tiny_model), SHORT_PROMPT, 4)
    server.wait_output("Simulated H100 and Simulated T4, float16")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "cuda_version", "reason"), [(H100, 12020, "too old"), (V100, 13000, "no kernels")])
def test_a_card_that_torch_cannot_use_is_refused_not_replaced_by_the_cpu(
    simulate, serve, tiny_model, card, cuda_version, reason
):
    simulate(card).driver.set(cuda_version=cuda_version)
    refusal = " ".join(serve(tiny_model, *SMALL, device="auto").refusal().split())
    assert reason in refusal and "--device cpu" in refusal

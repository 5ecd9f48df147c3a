"""The real model on two ranks, under the watchdog, through the official client."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pydantic
import pytest

from support.server import Servers, wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def server(smollm, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("api")) as servers:
        names = ["--served-model-name", "smol", "--served-model-name", "alias"]
        yield servers.start(smollm, "-tp", 2, "--max-model-len", 4096, "--max-num-seqs", 4, *names).wait_ready()


def chat(server, **options):
    return server.client.chat.completions.create(**{"model": "smol", "messages": QUESTION, "temperature": 0, **options})


def test_chat_answers_and_stops_by_itself(server):
    reply = chat(server)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("smol", 37, 8)
    assert chat(server).usage.prompt_tokens_details.cached_tokens == 32


def test_a_chat_stream_opens_with_the_role_and_ends_with_usage(server):
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "The capital of France is Paris."
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], 45)


def test_token_limits_ignore_eos_and_content_parts(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    short = chat(server, messages=parts, max_completion_tokens=2).choices[0]
    assert (short.message.content, short.finish_reason) == ("The capital", "length")
    assert chat(server, max_tokens=11, extra_body={"ignore_eos": True}).usage.completion_tokens == 11


def test_a_stop_string_cuts_the_text_streamed_or_not(server):
    whole = server.complete(COUNTING, max_tokens=30, stop=[", 7", "never"]).choices[0]
    assert (whole.text, whole.finish_reason) == (" 5, 6", "stop")
    chunks = server.complete(COUNTING, max_tokens=30, stop=", 7", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 5, 6"


def test_a_prompt_of_token_ids(server):
    reply = server.complete([504, 3575, 282, 4649, 314], max_tokens=1, extra_body={"return_token_ids": True})
    assert reply.usage.prompt_tokens == 5
    assert reply.choices[0].text == server.complete("The capital of France is", max_tokens=1).choices[0].text
    assert len(reply.choices[0].token_ids) == 1 and reply.choices[0].prompt_token_ids == [504, 3575, 282, 4649, 314]


def test_a_chat_gives_the_ids_of_its_prompt_whole_or_in_its_first_chunk(server):
    expected = server.request("/tokenize", {"messages": QUESTION})[1]["tokens"]
    options = {"max_tokens": 2, "extra_body": {"return_token_ids": True}}
    first, *later = chat(server, stream=True, **options)
    assert chat(server, **options).prompt_token_ids == first.prompt_token_ids == expected
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in later)


def test_tools_reach_a_model_whose_template_has_no_place_for_them(server):
    schema = {"type": "object", "properties": {"country": {"type": "string"}}, "required": ["country"]}
    tool = {
        "type": "function",
        "function": {"name": "capital_of", "description": "Finds a capital", "parameters": schema},
    }
    reply = chat(server, tools=[tool], tool_choice=tool, max_tokens=40, extra_body={"return_token_ids": True})
    assert "Finds a capital" in server.request("/detokenize", {"tokens": reply.prompt_token_ids})[1]["prompt"]
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"country": "France"}


def test_choices_and_batched_prompts_keep_their_order_streamed_or_not(server):
    options = {"prompt": [COUNTING, "Once"], "n": 2, "temperature": 1.5, "seed": 3}
    whole = server.complete(**options)
    texts = [""] * 4
    for chunk in server.complete(**options, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] and len(set(texts)) == 4
    assert texts[2] == server.complete("Once", temperature=1.5, seed=3).choices[0].text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (12, 16)


def test_echo_scores_a_prompt_as_evaluation_harnesses_ask(server):
    prompt = "The capital of France is"
    continued = server.complete(prompt, max_tokens=2, logprobs=1).choices[0]
    reply = server.complete(prompt + continued.text, max_tokens=0, echo=True, logprobs=1)
    scores = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (prompt + continued.text, 0)
    assert "".join(scores.tokens) == reply.choices[0].text and scores.text_offset[:3] == [0, 3, 11]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[-2:] == pytest.approx(continued.logprobs.token_logprobs, abs=0.2)  # bfloat16 too


def test_chat_logprobs_have_the_top_tokens_and_their_bytes(server):
    choice = chat(server, max_tokens=3, logprobs=True, top_logprobs=2).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content == "The capital of"
    for entry in entries:
        first, second = entry.top_logprobs
        assert first.token == entry.token and 0 >= entry.logprob == first.logprob > second.logprob


def test_a_pydantic_model_comes_back_parsed(server):
    class Answer(pydantic.BaseModel):
        capital: Literal["Rome", "Paris", "Bern"]
        is_large: bool

    reply = server.client.chat.completions.parse(model="smol", messages=QUESTION, temperature=0, response_format=Answer)
    assert reply.choices[0].message.parsed.capital == "Paris"


def test_seeds_repeat_among_more_requests_than_rows_and_top_p_narrows(server):
    def log(seed, top_p=0.95):
        return server.complete("Once", max_tokens=6, temperature=1.2, top_p=top_p, seed=seed).choices[0].text

    with ThreadPoolExecutor(6) as pool:
        stories = list(pool.map(log, [1, 2, -3, 1, 2, -3]))
    assert stories[:3] == stories[3:] and len(set(stories)) == 3
    assert log(5, top_p=1e-6) == server.complete("Once", max_tokens=6).choices[0].text


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_its_request(server, stream):
    def steps():
        return server.status()["processes"][1]["done"]

    before = steps()
    body = json.dumps({"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": stream})
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(4)]  # they take every row
    for connection in connections:
        connection.request("POST", "/v1/completions", body)
    wait_for(lambda: steps() > before + 5)
    for connection in connections:
        connection.close()
    assert server.complete().usage.completion_tokens == 4
    assert steps() - before < 4000


def test_models_and_probes(server):
    assert [model.id for model in server.client.models.list()] == ["smol", "alias"]
    assert [server.code(path) for path in ("/health", "/readyz", "/livez", "/status")] == [200] * 4
    assert (server.status()["verdict"], server.wait_verdict("ready")["stage"]) == ("ready", "serving")
    with pytest.raises(openai.NotFoundError, match="Use `smol`"):
        chat(server, model="gpt-4")
    assert server.request("/v1/files")[1]["error"]["message"] == "Not Found: GET /v1/files"


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [49152]}, "prompt"),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": [5] * 4096}, "prompt"),
        ({"prompt": ["a", [1]]}, "prompt"),
        ({"max_tokens": 4096}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"stop": [""]}, "stop"),
        ({"n": 129}, "n"),
        ({"logprobs": 21}, "logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"prompt": "\ud800"}, None),
    ],
)
def test_a_bad_request_gets_400_and_names_its_field(server, body, field):
    code, reply = server.request("/v1/completions", {"prompt": "a", **body})
    assert (code, reply["error"]["param"], reply["error"]["type"]) == (400, field, "invalid_request_error")


def test_an_unknown_field_is_ignored_and_logged_once(server):
    assert [server.request("/v1/completions", {"prompt": "a", "max_tokens": 1, "made_up": 1})[0] for _ in "12"] == [
        200
    ] * 2
    server.wait_output("Ignoring unknown fields")
    assert server.output.count("made_up") == 1


def test_prompt_logprobs_have_vllms_shape_and_truncation_keeps_the_end(server):
    options = {"prompt_logprobs": 1, "truncate_prompt_tokens": 3}
    reply = server.complete("Say. " * 200_000 + "capital of zebra", max_tokens=1, extra_body=options)
    first, *rest = reply.choices[0].prompt_logprobs
    (of, likeliest), (zebra, _) = (list(each.values()) * (3 - len(each)) for each in rest)
    assert (first, reply.usage.prompt_tokens, likeliest["rank"]) == (None, 3, 1) and zebra["rank"] > 100
    assert "capital of zebra".endswith(of["decoded_token"] + zebra["decoded_token"])
    assert len(chat(server, max_tokens=1, extra_body={"prompt_logprobs": 0}).prompt_logprobs) == 37


def test_only_the_same_cache_salt_shares_a_prefix(server):
    replies = [server.complete(list(range(100, 120)), max_tokens=1, extra_body={"cache_salt": salt}) for salt in "aba"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 16]


def test_neutral_and_extreme_values_are_served(server):
    neutral = {"n": 1, "logprobs": None, "repetition_penalty": 1.0, "user": "u", "stream_options": None}
    for extreme in ({"temperature": 1e300, "top_p": 1e-300}, {"temperature": 1e-300}, {"seed": -(10**30)}):
        assert server.request("/v1/completions", {"prompt": ["a"], "max_tokens": 1, **neutral, **extreme})[0] == 200


def test_the_start_was_told_in_plain_lines_and_a_timeline(server):
    stages = ["spawn", "import", "rendezvous", "comm_init", "download", "weight_load", "kv_cache", "warmup", "serving"]
    for rank in (0, 1):
        assert [span["stage"] for span in server.wait_verdict("ready")["timeline"] if span["rank"] == rank] == stages
    server.wait_output("Start-up")
    assert "rank 1: weight_load" in server.output and re.search(r"Start-up .*import [\d.]+ s", server.output)
    assert "\x1b" not in server.output and "Traceback" not in server.output


def test_only_the_ranks_load_torch_and_every_listener_is_on_loopback(server):
    ranks = [server.member(0), server.member(1)]
    everyone = [psutil.Process(server.process.pid), server.member(None), *ranks]
    assert [each for each in everyone if any("libtorch" in part.path for part in each.memory_maps())] == ranks
    assert {each.laddr.ip for process in everyone for each in process.net_connections("inet")} == {"127.0.0.1"}


def test_drafts_are_accepted_under_a_grammar_and_past_a_stop_string_and_are_counted(server):
    def counter(name):
        connection = server.connect()
        connection.request("GET", "/metrics")
        found = re.findall(rf"^vllm:{name}_total\S* (\S+)", connection.getresponse().read().decode(), re.M)
        connection.close()
        return sum(map(float, found))

    line = " one two three four five six seven eight nine ten."
    in_a_grammar = {"max_tokens": 50, "extra_body": {"structured_outputs": {"regex": r"( [a-z]+){10}\."}}}
    for options, expected in ((in_a_grammar, line), ({"max_tokens": 50, "stop": " six"}, line[: line.index(" six")])):
        accepted, generated = counter("spec_decode_num_accepted_tokens"), counter("generation_tokens")
        reply = server.complete(line * 3, **options)
        assert reply.choices[0].text == expected
        assert counter("generation_tokens") == generated + reply.usage.completion_tokens
        assert counter("spec_decode_num_accepted_tokens") > accepted
    assert counter("spec_decode_num_accepted_tokens_per_pos") == counter("spec_decode_num_accepted_tokens")
    assert counter("spec_decode_num_draft_tokens") > counter("spec_decode_num_drafts") > 0

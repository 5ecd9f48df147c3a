"""Many clients send mixed requests to a watched server whose cache is too small for them, and some hang up.

Exits with 1 unless each request is answered or cleanly refused, every page is free afterwards, memory is flat,
requests were preempted, and the watchdog raised no alarm. Then a rank is killed, and no connection may be reset.
"""

import argparse
import base64
import contextlib
import http.client
import io
import itertools
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mixed_retrieval
import psutil
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from speed.random_adapter import write_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_SHAPE = {"num_hidden_layers": 2, "hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 256}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMALL_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1, "image_size": 512, "patch_size": 16}
LAYERS = {True: 30, False: SMALL_SHAPE["num_hidden_layers"]}
CACHE_TOKENS = 1024
MAX_LEN = 512
MAX_GROWTH = 0.03
PATIENCE_S = 900
ADAPTERS = ("first", "second", "third")  # for two slots
WORDS = ["river", "stone", "Köln", "🍰", "seven", "under", "bright", "語"]
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
CLOSED = SCHEMA | {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "vote", "parameters": SCHEMA}}]
KINDS = {
    "plain": {},
    "stream": {"stream": True, "stop": ["seven"]},
    "slow reader": {"stream": True},
    "choices": {"n": 3, "top_k": 40, "min_p": 0.01, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
    "scores": {"echo": True, "logprobs": 2, "max_tokens": 0},
    "regex": {"structured_outputs": {"regex": "[0-9]{4}-[a-f]{3}"}, "max_tokens": 20},
    "tool call": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200},
    "hangs up at once": {"max_tokens": 100, "ignore_eos": True},
    "hangs up in a stream": {"stream": True, "max_tokens": 100, "ignore_eos": True},
    "too long": {"max_tokens": MAX_LEN},
    "bad schema": {"guided_json": {"type": "nonsense"}},
    "response": {"text": {"format": {"type": "json_schema", "name": "vote", "schema": CLOSED}}, "max_tokens": 60},
    "response stream": {"stream": True},
    "response hangs up in a stream": {"stream": True, "max_tokens": 100, "ignore_eos": True},
    "message": {
        "tools": [{"name": "vote", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "vote"},
        "max_tokens": 200,
    },
    "message stream": {"stream": True},
    "message hangs up in a stream": {"stream": True, "max_tokens": 100},
    "costly schema": {"guided_json": {"type": "integer", "allOf": [{"multipleOf": n} for n in (65521, 65519, 65537)]}},
}
IMAGE_KINDS = {
    "image": {"n": 2},
    "image stream": {"stream": True},
    "image hangs up in a stream": {"stream": True, "max_tokens": 100, "ignore_eos": True},
    "image cut short": {"messages": []},
}
BAD_KINDS = ("too long", "bad schema", "costly schema", "image cut short")


def image_part(shade: int, is_cut_short: bool) -> dict:
    Image.new("L", (64, 48), shade).save(file := io.BytesIO(), "PNG")
    data = file.getvalue()[: 50 if is_cut_short else None]
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def kind_of(chance: random.Random) -> str:
    return chance.choice(list(KINDS))


def send(port: int, number: int) -> str:
    """Returns what became of the request. Anything that begins with WRONG fails the run."""
    chance = random.Random(number)
    kind = kind_of(chance)
    text = "Shared opening words. " * chance.choice([0, 6]) + " ".join(chance.choices(WORDS, k=chance.randint(1, 30)))
    body = {"max_tokens": chance.randint(1, 48), "seed": number, **KINDS[kind]}
    if number % 3 == 0:
        body["model"] = chance.choice(ADAPTERS)
    if kind.startswith("response"):
        path, body["input"], body["max_output_tokens"] = "/v1/responses", text, body.pop("max_tokens")
    elif kind.startswith("image"):
        content = [image_part(chance.randrange(40), kind == "image cut short"), {"type": "text", "text": text}]
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": content}]
    elif kind.startswith("message") or kind in ("stream", "tool call"):
        path = "/v1/messages" if kind.startswith("message") else "/v1/chat/completions"
        body["messages"] = [{"role": "user", "content": text}]
    else:
        path, body["prompt"] = "/v1/completions", text
    try:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
            connection.request("POST", path, json.dumps(body))
            return "hung up" if kind == "hangs up at once" else judge(kind, body, connection.getresponse())
    except (OSError, http.client.HTTPException, LookupError, TypeError, ValueError) as error:
        return f"WRONG: {kind}: {error!r}"


def judge(kind: str, body: dict, response: http.client.HTTPResponse) -> str:
    if response.status != 200:
        error = json.load(response)["error"]
        if response.status == 429:
            time.sleep(int(response.headers["Retry-After"]))
            return "refused with 429"
        is_due = response.status == 400 and kind in BAD_KINDS and error["param"] in KINDS[kind]
        return "refused with 400" if is_due else f"WRONG: {kind}: {response.status} {error['message']}"
    if kind.endswith("hangs up in a stream"):
        response.readline()
        return "hung up"
    if kind == "slow reader":
        time.sleep(2)
    if kind in ("response stream", "message stream"):
        *_, last = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: "))
        is_right = last["type"] in ("response.completed", "response.incomplete", "message_stop")
    elif body.get("stream"):
        *_, last, done = (line.removeprefix(b"data: ") for line in response if line.strip())
        is_right = done.strip() == b"[DONE]" and json.loads(last)["choices"][0]["finish_reason"] in ("stop", "length")
    else:
        is_right = kind not in BAD_KINDS and is_sound(kind, body, json.load(response))
    return "answered" if is_right else f"WRONG: {kind}: a bad answer"


def is_sound(kind: str, body: dict, reply: dict) -> bool:
    if kind == "response":
        return json.loads(reply["output"][0]["content"][0]["text"])["sure"] in (True, False)
    if kind == "message":
        return reply["stop_reason"] == "tool_use" and reply["content"][0]["input"]["sure"] in (True, False)
    choices = reply["choices"]
    if kind == "regex":
        return bool(re.fullmatch(body["structured_outputs"]["regex"], choices[0]["text"]))
    if kind == "tool call":
        return json.loads(choices[0]["message"]["tool_calls"][0]["function"]["arguments"])["sure"] in (True, False)
    if kind == "scores":
        return len(choices[0]["logprobs"]["token_logprobs"]) == reply["usage"]["prompt_tokens"]
    return len(choices) == body.get("n", 1) and all(each["finish_reason"] in ("stop", "length") for each in choices)


def get(port: int, path: str) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(port: int, name: str) -> float:
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    (value,) = (sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}")
    return value


def comes_true(condition: Callable[[], bool], within_s: float) -> bool:
    deadline = time.monotonic() + within_s
    while time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError):
            if condition():
                return True
        time.sleep(0.1)
    return False


def drill(
    server: psutil.Process, port: int, reports: Path, num_requests: int, num_clients: int, pools: bool
) -> dict[str, bool]:
    processes = [server, *server.children(recursive=True)]
    began, megabytes, health = time.monotonic(), {}, Counter()
    with ThreadPoolExecutor(num_clients) as clients:
        sent = [clients.submit(mixed_retrieval.send if pools else send, port, number) for number in range(num_requests)]
        while (num_done := sum(each.done() for each in sent)) < num_requests:
            health[get(port, "/health")[0]] += 1
            tenth, resident = 10 * num_done // num_requests, sum(each.memory_info().rss for each in processes)
            megabytes[tenth] = max(megabytes.get(tenth, 0), resident / 1e6)
            time.sleep(0.25)
    outcomes = Counter(each.result() for each in sent)
    gauges = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    is_empty = comes_true(lambda: not any(metric(port, name) for name in gauges), 60)
    preemptions = metric(port, "num_preemptions_total")
    early_peak = max(size for tenth, size in megabytes.items() if tenth < 5)
    growth = max(megabytes.values()) / early_peak - 1
    print(f"{num_requests} requests from {num_clients} clients in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
    print(f"{preemptions:.0f} preemptions; /health gave {dict(health)}")
    print("Peak resident MB of all processes in each tenth:", *(f"{size:.0f}" for size in megabytes.values()))
    return {
        "each request was answered or cleanly refused": not any(name.startswith("WRONG") for name in outcomes),
        **({} if pools else {"requests were preempted": preemptions > 0}),  # only a growing sequence is
        "every page is free": is_empty,
        f"the second half's peak of memory is under {MAX_GROWTH:.0%} above the first's": growth < MAX_GROWTH,
        "the watchdog raised no alarm": set(health) == {200} and not list(reports.glob("*.zip")),
    }


def kill_a_rank(port: int, num_clients: int, pools: bool) -> dict[str, bool]:
    """Each client sends request after request on one connection, until it gets an error."""

    def client(number: int) -> str:
        path = ("/v1/chat/completions", "/v1/responses", "/v1/messages")[number % 3]
        chat = [{"role": "user", "content": "Hello"}]
        body = {"input": chat, "max_output_tokens": 4} if "responses" in path else {"messages": chat, "max_tokens": 4}
        body["stream"] = number % 2 == 1
        if pools:
            path, body = mixed_retrieval.request_of(("embed", "rerank", "score")[number % 3], ["Hello"])
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
                while True:
                    connection.request("POST", path, json.dumps(body))
                    response = connection.getresponse()
                    reply = response.read()
                    if response.status == 429:  # a score takes two places in the queue
                        continue
                    if b'"error":{' in reply or response.status != 200:
                        return "error event" if response.status == 200 else str(response.status)
                    answered.add(number)
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__

    answered: set[int] = set()
    ranks = [each["pid"] for each in json.loads(get(port, "/status")[1])["processes"] if each["rank"] is not None]
    with ThreadPoolExecutor(num_clients) as clients:
        sent = [clients.submit(client, number) for number in range(num_clients)]
        was_loaded = comes_true(lambda: len(answered) == num_clients, PATIENCE_S)
        psutil.Process(ranks[-1]).kill()
    outcomes = Counter(each.result() for each in sent)
    print(f"A rank was killed under {num_clients} clients: {dict(outcomes)}")
    return {"each then got a 503 or an error event": was_loaded and outcomes.keys() <= {"503", "error event"}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--real-weights", action="store_true", help="The whole model, not two small random layers.")
    parser.add_argument("--retrieval", action="store_true", help="Embed, score and rerank, with --runner pooling.")
    parser.add_argument("--images", action="store_true", help="Serve SmolVLM, and also send images.")
    arguments = parser.parse_args()
    model, shape = MODEL, SMALL_SHAPE
    if arguments.images:
        KINDS.update(IMAGE_KINDS)
        model = f"{VISION_MODEL} --mm-processor-kwargs.do_image_splitting false"
        shape = {"text_config": SMALL_SHAPE, "vision_config": SMALL_TOWER}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cache_bytes = CACHE_TOKENS * LAYERS[arguments.real_weights] * 2 * 3 * 64 * 4  # 3 KV heads of 64 in float32
    with tempfile.TemporaryDirectory() as reports:
        flags = (
            f"serve {model} --watch --device cpu --dtype float32 --port {port} -tp {arguments.ranks} "
            f"--max-model-len {MAX_LEN} --kv-cache-memory-bytes {cache_bytes} "
            f"--max-num-queued-reqs {arguments.clients * 5 // 4} "
        )
        flags += "--runner pooling" if arguments.retrieval else "--enable-lora --max-loras 2"
        for seed, name in enumerate(() if arguments.retrieval else ADAPTERS):
            adapter = write_adapter(
                Path(reports, name), MODEL, 8, seed, None if arguments.real_weights else SMALL_SHAPE
            )
            flags += f" --lora-modules {name}={adapter}"
        small = [] if arguments.real_weights else ["--load-format", "dummy", "--hf-overrides", json.dumps(shape)]
        command = [sys.executable, "-m", "stallwatch.cli", *flags.split(), "--report-dir", reports, *small]
        with subprocess.Popen(command) as server:
            try:
                if not comes_true(lambda: server.poll() is not None or get(port, "/health")[0] == 200, PATIENCE_S):
                    sys.exit("The server never got ready.")
                if arguments.images:  # the first image loads the tower, which would look like a leak
                    send(port, next(seed for seed in itertools.count() if kind_of(random.Random(seed)) == "image"))
                checks = drill(
                    psutil.Process(server.pid),
                    port,
                    Path(reports),
                    arguments.requests,
                    arguments.clients,
                    arguments.retrieval,
                )
                checks |= kill_a_rank(port, arguments.clients, arguments.retrieval)
            finally:
                server.terminate()
    for claim, holds in checks.items():
        print("pass" if holds else "FAIL", claim)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())

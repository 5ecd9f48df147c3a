"""Streams completions from any OpenAI-compatible server. It shares the CPUs with the server, so it does little."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from tokenizers import Tokenizer


class Prompts:
    """Of random words that are one token each, so that no prefix cache helps."""

    def __init__(self, model: Path) -> None:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        words = (tokenizer.decode([token]).strip() for token in range(300, 4000))
        self._words = [f" {w}" for w in words if w.isalpha() and len(tokenizer.encode(f" {w}").ids) == 1]
        self._chance = random.Random(0)

    def take(self, count: int, length: int) -> list[str]:
        return ["".join(self._chance.choices(self._words, k=length)) for _ in range(count)]


@dataclass(frozen=True)
class Answer:
    sent_at: float
    first_token_at: float
    ended_at: float
    num_tokens: int


@dataclass(frozen=True)
class Rates:
    overall: float
    """Output tokens a second of the whole round, prefill included."""
    decode: float
    """From the first token on, which is of interest with one client."""


def rates_of(answers: list[Answer]) -> Rates:
    total, end = sum(each.num_tokens for each in answers), max(each.ended_at for each in answers)
    decoding_s = end - min(each.first_token_at for each in answers)
    return Rates(total / (end - min(each.sent_at for each in answers)), (total - len(answers)) / max(decoding_s, 1e-9))


def ask_at_once(url: str, prompts: list[str], num_tokens: int, fields: dict) -> list[Answer]:
    async def ask_all() -> list[Answer]:
        body = {"max_tokens": num_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        return await asyncio.gather(*(_ask(url, {**body, **fields, "prompt": prompt}) for prompt in prompts))

    return asyncio.run(ask_all())


async def _ask(url: str, request: dict) -> Answer:
    parts, body, sent_at = urlsplit(url), json.dumps(request).encode(), time.perf_counter()
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
    # HTTP/1.0, so that the stream comes without chunk headers.
    head = f"POST /v1/completions HTTP/1.0\r\nHost: {parts.netloc}\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    received, first_token_at = bytearray(), None
    while data := await reader.read(1 << 16):
        received += data
        if first_token_at is None and b"data: " in received:
            first_token_at = time.perf_counter()
    ended_at = time.perf_counter()
    writer.close()
    events = [json.loads(line[6:]) for line in received.splitlines() if line.startswith(b"data: {")]
    usages = [event["usage"] for event in events if event.get("usage")]
    if not usages:
        raise ConnectionError(received[-500:].decode(errors="replace"))
    return Answer(sent_at, first_token_at, ended_at, usages[-1]["completion_tokens"])

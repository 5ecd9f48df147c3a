"""Asks a ready server for the same completion twice, and saves the texts: `ask FILE PROMPT NUM_TOKENS`."""

from __future__ import annotations

import json
import os
import sys
import urllib.request
from pathlib import Path


def ask(prompt: str, num_tokens: int) -> str:
    body = {"model": "", "prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return str(json.load(response)["choices"][0]["text"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps([ask(sys.argv[2], int(sys.argv[3])) for _ in range(2)]))

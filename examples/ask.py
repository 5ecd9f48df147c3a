"""Asks the server at OPENAI_BASE_URL, which `stallwatch serve --watch --then` sets."""

import sys

from openai import OpenAI

client = OpenAI(api_key="unused")
question = " ".join(sys.argv[1:]) or "What is the capital of France?"
print(f"Q: {question}\nA: ", end="", flush=True)
for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": question}],
    temperature=0,
    max_tokens=100,
    stream=True,
):
    print(chunk.choices[0].delta.content, end="", flush=True)
print()

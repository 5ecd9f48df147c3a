"""A real Llama, scripted to act as an agent's model: it reasons, calls `weather`, and reports the result as JSON."""

import json
from typing import Literal

import pydantic

from support.models import save_reciting_model

QUESTION = "How is the sky in Bergen?"
FLAGS = [
    "--served-model-name=m",
    "--enable-auto-tool-choice",
    "--tool-call-parser=qwen3_coder",
    "--reasoning-parser=qwen3",
]
# Where a grammar forces text, it also forces its tokens, so the words end where a choice begins.
_CALL = [
    "<tool_call>",
    "\n<function=weather>\n",
    "<parameter=city>\n",
    "Bergen\n</parameter>\n</function>\n",
    "</tool_call>",
]
_SCRIPTS = [
    ["[ask]", "<think>", "Rain?", "</think>", *_CALL],
    ["[clear]", '{"city": "', 'Bergen"', ', "sky": "cl', 'ear"}'],
    ["[greet]", "Hello", " world"],
]
# The last token picks the script, so the answer comes only if the call and its result have come back.
_TEMPLATE = """
{{- tools | map(attribute="function.name") | join if tools }}{{ reasoning_effort }}{{ enable_thinking }}
{%- for m in messages if m.role != "developer" %}|{{ m.role }}:{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{%- endfor %}
{%- if messages[-1].role == "tool" and "cloudless" in messages[-1].content and messages[-2].tool_calls %}[clear]
{%- elif tools %}[ask]{% elif add_generation_prompt %}[greet]{% endif %}"""


class Forecast(pydantic.BaseModel):
    city: str
    sky: Literal["clear", "cloudy"]


EXPECTED = Forecast(city="Bergen", sky="clear")


def weather(city: str) -> str:
    """The weather in a city."""
    return "cloudless" if city == "Bergen" else "unknown"


def save_agent_model(folder):
    save_reciting_model(folder, _SCRIPTS, ["<tool_call>", "</tool_call>", "<think>", "</think>"])
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": 2}))
    return folder

"""How each model family writes tool calls: the formats of --tool-call-parser. Harmony has a file of its own."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from stallwatch.engine.parsers import call_grammars
from stallwatch.engine.parsers.arguments import GEMMA_QUOTE, Reader, read_gemma, read_glm, read_json, read_qwen
from stallwatch.engine.parsers.call_grammars import Schemas, json_calls
from stallwatch.engine.structured_output.grammar import tag


@dataclass(frozen=True)
class ToolFormat:
    marker: str
    """Where calls may begin. Empty: only at the start of the reply."""
    before_first: str
    """A pattern for all that precedes the first call's body. If it has a group, that is the function's name."""
    before_next: str
    after_last: str
    calls: str
    """The grammar of one or more calls, in terms of `call_rules`."""
    calls_in_prose: str
    """The grammar of a reply with any text and any number of calls."""
    tags: tuple[str, ...] = ()
    """Texts that may be special tokens. The first begins a call."""
    call_rules: Callable[[Schemas], str] = json_calls
    body_start: str = r"\{"
    read: Reader = read_json
    stop_tags: tuple[str, ...] = ()

    @property
    def shown_tags(self) -> tuple[str, ...]:
        """Those that the parser must see, even if they are special tokens."""
        return self.tags if self.marker else ()


def _between_tags(opening: str, closing: str, name: str = "", *inner_tags: str) -> functools.partial[ToolFormat]:
    rest = rf"/\s/? call /\s/? {tag(closing)}"
    return functools.partial(
        ToolFormat,
        marker=opening,
        before_first=rf"{re.escape(opening)}\s*{name}",
        before_next=rf"{re.escape(closing)}\s*{re.escape(opening)}\s*{name}",
        after_last=re.escape(closing),
        calls=rf"{tag(opening)} {rest} (/\s/? {tag(opening)} {rest})*",
        calls_in_prose=f"(prose_and_marker {rest})* prose",
        tags=(opening, closing, *inner_tags),
    )


_NAME = r"([^\s<>{]+)"
_LIST = '"[" call (", " call)* "]"'
_LLAMA_CALLS = rf"{tag('<|python_tag|>')}? /\s/? call (/[;,] / call)*"
_MISTRAL_NAMED = r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?"
_MISTRAL_CALLS = f'" "? ({_LIST} | named_call ({tag("[TOOL_CALLS]")} named_call)*)'
_QWEN_XML = _between_tags("<tool_call>", "</tool_call>", f"<function={_NAME}>", "</parameter>")(
    call_rules=call_grammars.QWEN, body_start="<", read=read_qwen
)
_GLM = _between_tags("<tool_call>", "</tool_call>", _NAME, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")(
    call_rules=call_grammars.GLM, body_start="<", read=read_glm
)
TOOL_FORMATS = {
    "hermes": _between_tags("<tool_call>", "</tool_call>")(),
    "llama3_json": ToolFormat(
        marker="",
        before_first=r"(?:<\|python_tag\|>)?",
        before_next="[;,]?",
        after_last=";",
        calls=_LLAMA_CALLS,
        calls_in_prose=rf"{_LLAMA_CALLS} | /\s*[^\s{{]/ prose",
        tags=("<|python_tag|>",),
    ),
    "mistral": ToolFormat(
        marker="[TOOL_CALLS]",
        before_first=rf"\[TOOL_CALLS\]\s*\[|{_MISTRAL_NAMED}",
        before_next=f",|{_MISTRAL_NAMED}",
        after_last=r"\]",
        calls=f"{tag('[TOOL_CALLS]')} {_MISTRAL_CALLS}",
        calls_in_prose=f"prose | prose_and_marker {_MISTRAL_CALLS}",
        tags=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
        call_rules=call_grammars.mistral_calls,
    ),
    "phi4_mini_json": ToolFormat(
        marker="functools[",
        before_first=r"functools\[",
        before_next=",",
        after_last=r"\]",
        calls=f'{tag("functools[")} call (", " call)* "]"',
        calls_in_prose='prose | prose_and_marker call (", " call)* "]"',
        tags=("functools[",),
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "glm45": _GLM,
    "glm47": _GLM,
    "gemma4": _between_tags("<|tool_call>", "<tool_call|>", f"call:{_NAME}", GEMMA_QUOTE)(
        call_rules=call_grammars.GEMMA, read=read_gemma, stop_tags=("<|tool_response>",)
    ),
}
JSON_LIST = ToolFormat(
    marker="",
    before_first=r"\[",
    before_next=",",
    after_last=r"\]",
    calls=_LIST,
    calls_in_prose=_LIST,
    call_rules=functools.partial(json_calls, keys='"arguments"'),
)
"""For calls that are required, of any model."""

"""Under `auto`, a strict tool leaves the text free and holds each call to its schema, in every parser's format."""

import functools
import json
import random
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from stallwatch.engine.api.output_format import ChatFormat
from stallwatch.engine.api.schemas import ChatRequest
from stallwatch.engine.config import EngineConfig, ServerConfig
from stallwatch.engine.parsers import harmony
from stallwatch.engine.parsers.parts import ToolCall
from stallwatch.engine.parsers.tool_formats import TOOL_FORMATS
from stallwatch.engine.structured_output.matcher import GrammarCompiler
from stallwatch.engine.tokenizer import Tokenizer
from support.models import save_byte_tokenizer

END = 2
FORMS = ["hermes", "llama3_json", "mistral", "phi4_mini_json", "qwen3_coder", "glm47", "gemma4", "openai"]
TAGS = ["<think>", "</think>", *harmony.TAGS, *sorted({tag for form in TOOL_FORMATS.values() for tag in form.tags})]
SIDE = {"properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
TURN = {"name": "turn", "parameters": SIDE, "strict": True}
LEFT, UP = '{"side": "left"}', '{"side": "up"}'


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def chat_format(form, *functions, **options):
    tools = [{"type": "function", "function": function} for function in functions]
    config = ServerConfig(EngineConfig("m"), (), True, tool_call_parser=form, reasoning_parser="qwen3")
    return ChatFormat(ChatRequest.model_validate({"tools": tools, **options}), "", config, is_harmony=form == "openai")


def grammar(form, *functions, **options):
    return chat_format(form, *functions, **options).grammar()


@pytest.fixture(scope="module", params=[TAGS, []], ids=["special tags", "plain tags"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_byte_tokenizer(folder, special_words=request.param)
    return Tokenizer(folder)


def allowed_by(mask):
    bits = int.from_bytes(mask, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@functools.cache
def compiler_for(tokenizer):
    return GrammarCompiler(tokenizer, [END])


def accepts(tokenizer, grammar, tokens):
    matcher = compiler_for(tokenizer).compile(grammar)
    steps = zip([None, *tokens], [*tokens, END], strict=True)
    return all(int.from_bytes(matcher.mask_after(last), "little") >> token & 1 for last, token in steps)


CALLS = [
    ("hermes", f"<tool_call>{call('turn_any', UP)}</tool_call>\n<tool_call>{call('turn', LEFT)}</tool_call>"),
    ("llama3_json", call("turn", LEFT)),
    ("mistral", f"[TOOL_CALLS]turn_any{UP}[TOOL_CALLS]turn[CALL_ID]abcde1234[ARGS]{LEFT}"),
    ("phi4_mini_json", f"functools[{call('turn', LEFT)}]"),
    (
        "qwen3_coder",
        "<tool_call>\n<function=turn>\n<parameter=side>\nleft\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=turn_any>\n<parameter=side>\nup\n</parameter>\n</function>\n</tool_call>",
    ),
    ("glm47", "<tool_call>turn<arg_key>side</arg_key><arg_value>left</arg_value></tool_call>"),
    ("glm45", "<tool_call>turn\n<arg_key>side</arg_key>\n<arg_value>left</arg_value>\n</tool_call>"),
    (
        "gemma4",
        '<|tool_call>call:turn{side:<|"|>left<|"|>}<tool_call|><|tool_call>call:turn_any{a:1,b:<|"|>c<|"|>}<tool_call|>',
    ),
    ("openai", f"<|channel|>commentary to=functions.turn <|constrain|>json<|message|>{LEFT}"),
    ("openai", f" to=functions.turn<|channel|>commentary json<|message|>{LEFT}"),
]
MORE_CALLS = [
    ("llama3_json", f"<|python_tag|>{call('turn', LEFT, 'parameters')}; {call('turn_any', UP)}"),
    ("hermes", f"<think>Hm.</think> A <tool is.\n<tool_call>\n{call('turn', LEFT)}\n</tool_call>\nDone."),
    ("mistral", f"Sure.[TOOL_CALLS] [{call('turn', LEFT)}, {call('turn_any', UP)}]"),
]
ANY_TURN = {"name": "turn_any", "parameters": SIDE}


def as_answer(form, text):
    return f"<|channel|>final<|message|>{text}" if form == "openai" else text


def after_reasoning(form, text):
    harmony_lead = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    return (harmony_lead if form == "openai" else "<think>Hm.</think>\n\n") + text


@pytest.mark.parametrize(("form", "text"), CALLS + MORE_CALLS)
def test_a_models_own_way_to_call_passes_unless_it_breaks_the_strict_schema(tokenizer, form, text):
    rules = grammar(form, TURN, ANY_TURN)
    as_text = [token for character in text for token in tokenizer.encode(character)]
    assert accepts(tokenizer, rules, tokenizer.encode(text)) and accepts(tokenizer, rules, as_text)
    assert not accepts(tokenizer, rules, tokenizer.encode(text.replace("left", "up")))
    assert accepts(tokenizer, rules, tokenizer.encode(as_answer(form, f"No call, though {UP} looks like one. é")))


@pytest.mark.parametrize(("form", "text"), CALLS)
def test_reasoning_before_the_call_does_not_loosen_it(tokenizer, form, text):
    replies = [after_reasoning(form, each) for each in (text, text.replace("left", "up"))]
    assert [accepts(tokenizer, grammar(form, TURN, ANY_TURN), tokenizer.encode(r)) for r in replies] == [True, False]


@pytest.mark.parametrize(("form", "text"), CALLS)
def test_beside_a_response_format_a_reply_is_calls_or_that_format(tokenizer, form, text):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}
    rules = grammar(form, TURN, ANY_TURN, response_format=wanted)
    replies = [text, after_reasoning(form, as_answer(form, "[1]")), as_answer(form, "Prose"), as_answer(form, LEFT)]
    assert [accepts(tokenizer, rules, tokenizer.encode(reply)) for reply in replies] == [True, True, False, False]


class Stop(pydantic.BaseModel, extra="forbid"):
    side: Literal["left", 7]


class Route(pydantic.BaseModel, extra="forbid"):
    name: str
    code: str = pydantic.Field(pattern="^[0-9]$")
    stops: list[Stop] = pydantic.Field(max_length=1)
    note: Path | None = None
    flags: set[bool] = pydantic.Field(set(), max_length=1)
    is_long: bool


@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_model_writes_within_the_masks_the_parser_finds_valid_calls_and_no_remains(tokenizer, form):
    schema, dice, num_calls = Route.model_json_schema(), random.Random(0), 0
    chat = chat_format(form, {"name": "go", "parameters": schema, "strict": True})
    tags = [*harmony.TAGS, "commentary"] if form == "openai" else TOOL_FORMATS[form].tags
    pieces = [*tags, "{", "a", '"', " ", "\n", "</s>"]
    hidden = tokenizer.special_ids - set(map(tokenizer.token_id, chat.shown_tags))
    for _ in range(8):
        matcher, tokens, wanted = compiler_for(tokenizer).compile(chat.grammar()), [], []
        while tokens[-1:] != [END]:
            allowed = allowed_by(matcher.mask_after(tokens[-1] if tokens else None))
            wanted = wanted or tokenizer.encode(dice.choice(pieces))
            tokens.append(token if (token := wanted.pop(0)) in allowed else dice.choice(allowed))
        text = tokenizer.decode([token for token in tokens if token not in hidden])
        for part in chat.new_parser().feed(text, is_last=True):
            if isinstance(part, ToolCall):
                jsonschema.validate(json.loads(part.arguments), schema)
                num_calls += 1
            else:
                assert "is_long" not in part.text, text
    assert num_calls


def test_without_a_strict_tool_nothing_is_constrained():
    assert grammar("hermes", TURN | {"strict": False}) is None

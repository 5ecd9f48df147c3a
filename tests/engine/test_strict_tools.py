"""Strict and forced calls are held to their schemas in every parser's own format, and reasoning to its budget."""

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
from stallwatch.engine.errors import RequestError
from stallwatch.engine.parsers import harmony
from stallwatch.engine.parsers.parts import Reasoning, ToolCall, merged
from stallwatch.engine.parsers.tool_formats import TOOL_FORMATS
from stallwatch.engine.structured_output.grammar import lark_grammar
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


def chat_format(form, *functions, prompt="", budget=None, **options):
    tools = [{"type": "function", "function": function} for function in functions]
    config = ServerConfig(EngineConfig("m"), (), True, tool_call_parser=form, reasoning_parser="qwen3")
    return ChatFormat(ChatRequest.model_validate({"tools": tools, **options}), prompt, config, form == "openai", budget)


def grammar(form, *functions, **options):
    return chat_format(form, *functions, **options).grammar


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


@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "go"}}], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_whatever_a_model_writes_within_the_masks_the_parser_finds_valid_calls_and_no_remains(tokenizer, form, choice):
    schema, dice, num_calls = Route.model_json_schema(), random.Random(0), 0
    chat = chat_format(form, {"name": "go", "parameters": schema, "strict": True}, tool_choice=choice)
    tags = [*harmony.TAGS, "commentary"] if form == "openai" else TOOL_FORMATS[form].tags
    tags = [tag for tag in tags if tag not in ("<arg_key>", "</arg_key>", "<arg_value>")]  # ambiguous within a value
    pieces = [*tags, "</think>", "<|end|>", "{", "a", '"', " ", "\n", "</s>"]
    hidden = tokenizer.special_ids - set(map(tokenizer.token_id, chat.shown_tags))
    for _ in range(8 if choice == "auto" else 2):
        matcher, tokens, wanted = compiler_for(tokenizer).compile(chat.grammar), [], []
        while tokens[-1:] != [END]:
            allowed = allowed_by(matcher.mask_after(tokens[-1] if tokens else None))
            wanted = wanted or tokenizer.encode(dice.choice(pieces))
            tokens.append(token if (token := wanted.pop(0)) in allowed else dice.choice(allowed))
            assert len(tokens) < 20_000, tokenizer.decode(tokens[:300])
        text = tokenizer.decode([token for token in tokens if token not in hidden])
        for part in merged(chat.new_parser().feed(text, is_last=True)):
            if isinstance(part, ToolCall):
                jsonschema.validate(json.loads(part.arguments), schema)
                num_calls += 1
            else:
                assert "is_long" not in part.text and (choice == "auto" or isinstance(part, Reasoning)), text
    assert num_calls


def test_without_a_strict_tool_nothing_is_constrained():
    assert grammar("hermes", TURN | {"strict": False}) is None


@pytest.mark.parametrize(("form", "text"), CALLS)
def test_a_required_call_is_in_the_models_own_format(tokenizer, form, text):
    rules = grammar(form, TURN, {"name": "turn_any", "parameters": {"type": "object"}}, tool_choice="required")
    replies = [text, text.replace("left", "up"), as_answer(form, "Prose"), f"[{call('turn', LEFT)}]"]
    assert [accepts(tokenizer, rules, tokenizer.encode(reply)) for reply in replies] == [True, False, False, False]


@pytest.mark.parametrize("form", [name for name in FORMS if name != "openai"])
def test_a_named_call_may_have_its_arguments_in_any_order(tokenizer, form):
    inner = {"type": "object", "properties": {"x": {"type": "string"}, "y": {"enum": ["é"]}}}
    schema = {"properties": {"a": {"type": "integer"}, "b": inner, "c": {"type": "string"}}, "required": ["b"]}
    chat = chat_format(form, {"name": "f", "parameters": schema}, TURN, tool_choice={"function": {"name": "f"}})
    write, arguments = TOOL_FORMATS[form].write, {"c": "Zürich", "b": {"y": "é", "x": "12"}, "a": 1}
    replies = [write("f", arguments), write("f", {"a": 1}), write("f", arguments) * 2, write("turn", {"side": "left"})]
    assert [accepts(tokenizer, chat.grammar, tokenizer.encode(reply)) for reply in replies] == [True, *[False] * 3]
    (found,) = merged(chat.new_parser().feed(replies[0], is_last=True))
    assert json.loads(found.arguments) == arguments


def test_a_schema_that_bare_arguments_cannot_follow_is_forced_as_json_and_refused_under_auto(tokenizer):
    either = {"name": "turn", "parameters": SIDE | {"anyOf": [{"properties": {"side": {"const": "left"}}}]}}
    rules = grammar("qwen3_coder", either, tool_choice="required")
    replies = [f"[{call('turn', LEFT)}]", f"[{call('turn', LEFT.replace('left', 'right'))}]"]
    assert [accepts(tokenizer, rules, tokenizer.encode(reply)) for reply in replies] == [True, False]
    with pytest.raises(RequestError, match="Simplify that of `turn`, or leave out `strict`"):
        grammar("qwen3_coder", either | {"strict": True})


def test_a_strict_call_may_end_the_reasoning_and_is_held_to_its_schema_there(tokenizer):
    rules, text = grammar("hermes", TURN, prompt="<think>"), f"So. <tool_call>{call('turn', LEFT)}</tool_call>"
    replies = [text, f"{text}</think>", text.replace("left", "up") + "</think>", "So."]
    assert [accepts(tokenizer, rules, tokenizer.encode(reply)) for reply in replies] == [True, True, False, False]


@pytest.mark.parametrize(
    ("form", "prompt", "wanted", "expected"),
    [
        ("hermes", "", "<think>abcdefg", "<think>abc</think>"),
        ("hermes", "<think>", "abcdefg", "abc</think>"),
        ("hermes", "<think>", "abéfg", "abé</think>"),
        ("hermes", "", "abcdefg", "abcdefg"),
        ("openai", "", "<|channel|>analysis<|message|>abcdefg", "<|channel|>analysis<|message|>abc<|end|>"),
        ("openai", "", "<|channel|>final<|message|>abcdefg", "<|channel|>final<|message|>abcdefg"),
    ],
)
def test_reasoning_is_closed_at_its_budget_and_an_answer_is_not(tokenizer, form, prompt, wanted, expected):
    rules, tokens = grammar(form, prompt=prompt, budget=3), []
    matcher, wishes = compiler_for(tokenizer).compile(rules), tokenizer.encode(wanted)
    while len(tokens) < len(tokenizer.encode(expected)):
        allowed = allowed_by(matcher.mask_after(tokens[-1] if tokens else None))
        tokens.append(wishes.pop(0) if wishes and wishes[0] in allowed else allowed[0])
    assert tokenizer.decode(tokens) == expected


def test_choices_that_outgrow_their_own_matchers_get_the_same_masks_from_a_shared_one(tokenizer):
    rules, compiler = grammar("hermes", TURN, tool_choice={"function": {"name": "turn"}}), compiler_for(tokenizer)
    start = compiler.compile(rules, num_at_once=2000)
    replies = [f"<think>{lead}</think><tool_call>{call('turn', LEFT)}</tool_call>" for lead in ("Hm.", "é.")]
    pairs = [(start.fresh(), compiler.compile(rules)) for _ in replies]
    for tokens in zip(*([None, *tokenizer.encode(reply)] for reply in replies), strict=False):
        for token, (sharing, alone) in zip(tokens, pairs, strict=True):
            assert sharing.mask_after(token) == alone.mask_after(token)
    assert all(sharing._small is None for sharing, _ in pairs)


@pytest.mark.parametrize("num_at_once", [1, 2, 2000])
@pytest.mark.parametrize("budget", [None, 3])
def test_masks_along_a_draft_are_those_of_its_tokens_and_leave_no_trace(tokenizer, num_at_once, budget):
    rules = grammar("hermes", TURN, tool_choice={"function": {"name": "turn"}}, budget=budget)
    tokens = tokenizer.encode(f"<think>Hm.</think><tool_call>{call('turn', LEFT)}</tool_call>")
    plain, drafting = (compiler_for(tokenizer).compile(rules, count).fresh() for count in (1, num_at_once))
    expected = [plain.mask_after(token) for token in tokens]
    for end in range(3, len(tokens) - 5, 3):
        right = tokens[end : end + 5]
        forbidden = next(token for token in range(tokenizer.vocab_size) if token not in allowed_by(expected[end + 4]))
        assert drafting.masks_after(tokens[end - 3 : end], [*right, forbidden, *right]) == expected[end - 1 : end + 5]


def test_a_grammar_that_cannot_roll_back_goes_on_without_drafts(tokenizer):
    rules = lark_grammar('start: word "!"\nword[stop="."]: /[a-z]*/', "field")
    plain, drafting = (compiler_for(tokenizer).compile(rules) for _ in range(2))
    tokens = tokenizer.encode("abcd")
    expected = [plain.mask_after(token) for token in tokens]
    assert drafting.masks_after(tokens[:1], tokens[1:]) == expected
    assert drafting.masks_after(tokens[1:2], tokens[2:]) == expected[1:2]

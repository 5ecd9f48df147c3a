"""Under `auto`, a strict tool leaves the text free and holds each call to its schema, in every parser's format."""

import json
import random

import pytest

from stallwatch.engine.api.constraints import grammar_of
from stallwatch.engine.api.schemas import ChatRequest
from stallwatch.engine.api.tool_calls import FORMATS, CallParser
from stallwatch.engine.structured_output.grammar import Thinking
from stallwatch.engine.structured_output.matcher import GrammarCompiler
from stallwatch.engine.tokenizer import Tokenizer
from support.models import save_byte_tokenizer

END = 2
TAGS = ["<think>", "</think>", *(tag for form in FORMATS.values() for tag in form.tags)]
SIDE = {"properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
TURN = {"name": "turn", "parameters": SIDE, "strict": True}
LEFT, UP = '{"side": "left"}', '{"side": "up"}'


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def grammar(form, *functions):
    tools = [{"type": "function", "function": function} for function in functions]
    return grammar_of(ChatRequest.model_validate({"messages": [], "tools": tools}), FORMATS[form])


@pytest.fixture(scope="module", params=[TAGS, []], ids=["special tags", "plain tags"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_byte_tokenizer(folder, special_words=request.param)
    return Tokenizer(folder)


def allowed_by(mask):
    bits = int.from_bytes(mask, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def accepts(tokenizer, grammar, tokens):
    guide = GrammarCompiler(tokenizer, [END]).compile(grammar)
    return all(
        token in allowed_by(guide.mask_after(last)) for last, token in zip([None, *tokens], [*tokens, END], strict=True)
    )


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", f"<think>Hm.</think> A <tool is.\n<tool_call>\n{call('turn', LEFT)}\n</tool_call>\nDone."),
        ("hermes", f"<tool_call>{call('turn_any', UP)}</tool_call>\n<tool_call>{call('turn', LEFT)}</tool_call>"),
        ("llama3_json", f"<|python_tag|>{call('turn', LEFT, 'parameters')}; {call('turn_any', UP)}"),
        ("llama3_json", call("turn", LEFT)),
        ("mistral", f"Sure.[TOOL_CALLS] [{call('turn', LEFT)}, {call('turn_any', UP)}]"),
        ("mistral", f"[TOOL_CALLS]turn_any{UP}[TOOL_CALLS]turn[CALL_ID]abcde1234[ARGS]{LEFT}"),
    ],
)
def test_a_models_own_way_to_call_passes_unless_it_breaks_the_strict_schema(tokenizer, form, text):
    rules = grammar(form, TURN, {"name": "turn_any", "parameters": SIDE})
    spelled_out = [token for character in text for token in tokenizer.encode(character)]
    assert accepts(tokenizer, rules, tokenizer.encode(text)) and accepts(tokenizer, rules, spelled_out)
    assert not accepts(tokenizer, rules, tokenizer.encode(text.replace(LEFT, UP)))
    assert accepts(tokenizer, rules, tokenizer.encode(f"No call, though {UP} looks like one. é"))


@pytest.mark.parametrize("form", FORMATS)
def test_a_thought_before_the_call_does_not_loosen_it(tokenizer, form):
    rules = grammar(form, TURN).after(Thinking("<think>", "</think>"))
    wrapping = {"hermes": "<tool_call>{}</tool_call>", "llama3_json": "{}", "mistral": "[TOOL_CALLS][{}]"}[form]
    replies = [f"<think>Hm.</think>\n\n{wrapping.format(call('turn', side))}" for side in (LEFT, UP)]
    assert [accepts(tokenizer, rules, tokenizer.encode(reply)) for reply in replies] == [True, False]


@pytest.mark.parametrize("form", FORMATS)
def test_whatever_a_model_writes_within_the_masks_the_parser_finds_valid_calls_and_no_remains(tokenizer, form):
    compiler, dice, num_calls = GrammarCompiler(tokenizer, [END]), random.Random(0), 0
    pieces = [*FORMATS[form].tags, "{", "a", " ", "\n", "</s>"]
    hidden = tokenizer.special_ids - set(map(tokenizer.token_id, FORMATS[form].shown_tags))
    for _ in range(40):
        guide, tokens, wanted = compiler.compile(grammar(form, TURN)), [], []
        while tokens[-1:] != [END]:
            allowed = allowed_by(guide.mask_after(tokens[-1] if tokens else None))
            wanted = wanted or tokenizer.encode(dice.choice(pieces))
            tokens.append(token if (token := wanted.pop(0)) in allowed else dice.choice(allowed))
        text = tokenizer.decode([token for token in tokens if token not in hidden])
        content, calls = CallParser(FORMATS[form], frozenset(["turn"]), only_one=False).feed(text, is_last=True)
        assert all(json.loads(each["function"]["arguments"]) in ({"side": "left"}, {"side": "right"}) for each in calls)
        assert '"side"' not in content and not (FORMATS[form].marker and FORMATS[form].marker in content), text
        num_calls += len(calls)
    assert num_calls


def test_without_a_strict_tool_nothing_is_constrained():
    assert grammar("hermes", TURN | {"strict": False}) is None

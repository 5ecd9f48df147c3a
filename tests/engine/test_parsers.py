"""Thoughts and tool calls come out the same however the text is cut into pieces."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.engine.api.reasoning import ThoughtSplitter, thinking_after
from stallwatch.engine.api.tool_calls import FORMATS, JSON_LIST, CallParser

ARGUMENTS = '{"q": "}</tool_call>é", "n": 1.10}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g"}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]


def cuttings(text):
    return [[text], [*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text)))]


def find_calls(form, pieces, only_one=False):
    parser = CallParser(FORMATS.get(form, JSON_LIST), frozenset("fg"), only_one)
    fed = [parser.feed(piece, is_last=place == len(pieces)) for place, piece in enumerate(pieces, 1)]
    calls = [call for _, calls in fed for call in calls]
    assert [call["index"] for call in calls] == list(range(len(calls)))
    return "".join(text for text, _ in fed), [tuple(call["function"].values()) for call in calls]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", f"On it.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "On it.", BOTH),
        ("hermes", f"<tool_call>{F}</tool_call> and <tool_call>{G}", " and", BOTH),
        ("hermes", '<tool_call>{"name": "g", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [("g", '{"a": 1}')]),
        ("llama3_json", f"<|python_tag|>{F.replace('arguments', 'parameters')}; {G}", "", BOTH),
        ("llama3_json", f" {G} Done.", " Done.", BOTH[1:]),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", BOTH),
        ("mistral", f"Sure[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}", "Sure", BOTH),
        ("required", f"[{F}, {G}]", "", BOTH),
    ],
)
def test_calls_are_found(form, text, content, calls):
    for pieces in cuttings(text):
        assert find_calls(form, pieces) == (content, calls), pieces
    assert find_calls(form, [text], only_one=True)[1] == calls[:1]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", "a <tool_ b <tool_call> is a tag \n"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"cut": '),
        ("hermes", '<tool_call>{"name": "made_up"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("llama3_json", '{"answer": 42} '),
        ("llama3_json", f"Write {G}."),
        ("llama3_json", " \n"),
        ("mistral", "[TOOL_CALLS][1, 2]"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(form, text):
    for pieces in cuttings(text):
        assert find_calls(form, pieces) == (text, []), pieces


WORDS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", G, "{", "}", "[", "]", ",", ";", " ", "\n", "f", "<"]


@given(st.sampled_from([*FORMATS, "required"]), st.lists(st.sampled_from(WORDS), max_size=12))
def test_a_stream_and_a_whole_reply_agree_on_any_text(form, words):
    text = "".join(words)
    whole = find_calls(form, [text])
    assert find_calls(form, [*words, ""]) == whole and (whole[1] or whole[0] == text)


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", "\n<think>a </thin b</think>\n\nc <think>", ("a </thin b", "c <think>")),
        ("assistant\n", "<thi", ("", "<thi")),
        ("assistant\n", "<think>cut off</", ("cut off</", "")),
        ("assistant\n<think>\n", "a</think>b", ("a", "b")),
        ("<think>\n\n</think>\n\n", "<think>a</think>", ("", "<think>a</think>")),
    ],
)
def test_thoughts_are_told_from_answers(prompt, text, expected):
    for pieces in cuttings(text):
        splitter = ThoughtSplitter(thinking_after(prompt))
        fed = [splitter.feed(piece, place == len(pieces)) for place, piece in enumerate(pieces, 1)]
        assert tuple(map("".join, zip(*fed, strict=True))) == expected, pieces

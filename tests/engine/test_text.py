import contextlib
import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.frontend.input_processor import InputProcessor
from stallwatch.engine.frontend.windowed_encoding import WINDOW
from stallwatch.engine.parsers.reasoning import REASONING_FORMATS
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.scheduler.plan import EngineRequest, Output
from stallwatch.engine.structured_output.grammar import choice_grammar
from stallwatch.engine.structured_output.matcher import GrammarCompiler
from stallwatch.engine.tokenizer import IncrementalDetokenizer, Tokenizer
from stallwatch.engine.worker.messages import Requests, Sibling


@pytest.fixture(scope="module")
def bytewise(tiny_model):
    return Tokenizer(tiny_model)


@pytest.fixture(scope="module")
def sentencepiece_style(tmp_path_factory):
    """As Llama 2 and Mistral decode: a leading space is dropped, and rare characters are runs of bytes."""
    from tokenizers import Tokenizer as Core
    from tokenizers import decoders, models, normalizers

    symbols = ["▁", "▁a", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    core.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@given(st.text("a 🍰é語", min_size=1, max_size=6), st.text("a 🍰é語", max_size=12))
def test_streamed_pieces_add_up_and_never_split_a_character(bytewise, sentencepiece_style, prompt, text):
    for tokenizer in (bytewise, sentencepiece_style):
        stream = IncrementalDetokenizer(tokenizer, tokenizer.encode(prompt))
        assert "".join(stream.add(token) for token in tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("text", "stops", "expected", "reason"),
    [
        ("one END two", ("END",), "one ", "stop"),
        ("one EN EN", ("END",), "one EN EN", "length"),
        ("abcd", ("cd", "bcd"), "a", "stop"),
        ("né🍰e", ("🍰",), "né", "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_ever_shown(bytewise, text, stops, expected, reason):
    tokens = bytewise.encode(text)
    generation = Generation(
        EngineRequest(0, [5], len(tokens)), IncrementalDetokenizer(bytewise, [5]), SamplingParams(stop=stops)
    )
    for place, token in enumerate(tokens, 1):
        generation.accept(Output(0, token, "length" if place == len(tokens) else None))
        assert expected.startswith(generation.text[: generation.settled_length])
        if generation.finish_reason:
            break
    assert (generation.text, generation.finish_reason) == (expected, reason)


@given(st.lists(st.sampled_from([b"\xf0", b"\x9f" * 30, b"\xf0" * 23, "🍰".encode(), b"a"]), max_size=8))
def test_bytes_that_make_no_character_are_not_held_for_ever(bytewise, pieces):
    token_of = {bytewise.token_text(token)[1][0]: token for token in range(3, 259)}
    stream, raw = IncrementalDetokenizer(bytewise, [5]), b"".join(pieces)
    streamed = "".join(stream.add(token_of[byte]) for byte in raw)
    assert streamed + stream.rest() == raw.decode(errors="replace") and len(stream.rest()) < 24


def test_a_tokens_spelling_keeps_its_space_and_its_bytes(bytewise, sentencepiece_style):
    for tokenizer in (bytewise, sentencepiece_style):
        assert b"".join(tokenizer.token_text(token)[1] for token in tokenizer.encode(" a é🍰")) == " a é🍰".encode()


@pytest.mark.parametrize(
    ("options", "expected"), [({"min_tokens": 2}, "a,b"), ({"include_stop_str_in_output": True}, "a,")]
)
def test_a_stop_string_can_be_put_off_or_kept(bytewise, options, expected):
    generation = Generation(
        EngineRequest(0, [5], 9), IncrementalDetokenizer(bytewise, [5]), SamplingParams(stop=[",", "long"], **options)
    )
    for token in bytewise.encode("a,b,c"):
        if not generation.finish_reason:
            generation.accept(Output(0, token))
    assert generation.text == expected


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("", "yes", "hm</think>yes"),
        ("", "<think>a\n</think>\n\nyes", "<think></think>no</think>yes"),
        ("<think>", "no</think>yes", "yes"),
    ],
)
def test_a_grammar_waits_for_think_tags_that_are_plain_text(bytewise, prompt, good, bad):
    grammar = REASONING_FORMATS["qwen3"].before(choice_grammar(["yes"], "field"), prompt)

    def follow(text):
        matcher = GrammarCompiler(bytewise, [2]).compile(grammar)
        return [matcher.mask_after(token) for token in [None, *bytewise.encode(text)]][-1]

    assert int.from_bytes(follow(good), "little") == 1 << 2
    with contextlib.suppress(RequestError):
        assert int.from_bytes(follow(bad), "little") != 1 << 2


@pytest.fixture(scope="module")
def real_tokenizers(smollm, tmp_path_factory):
    """A byte-level one, and one that puts a space and a special token in front, as Llama 2's does."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer as Core
    from tokenizers import models, normalizers, processors, trainers

    core = Core(models.BPE(byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>"], max_token_length=8, show_progress=False)
    core.train_from_iterator([*PROSE.splitlines(keepends=True), *(run * 20 for run in RUNS)], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.save(str((folder := tmp_path_factory.mktemp("prefixing")) / "tokenizer.json"))
    return Tokenizer(Path(hf_hub_download(smollm, "tokenizer.json")).parent), Tokenizer(folder)


PROSE = Path(__file__).read_text()
RUNS = ["a", " ", "1234567", "🧬", "\n ", "東京", "<|im_end|>"]


@pytest.mark.parametrize("run", [PROSE, *RUNS], ids=["prose", *map(ascii, RUNS)])
def test_a_long_text_gets_the_same_tokens_in_windows_as_whole(real_tokenizers, run):
    text = "So: " + run * (2 * WINDOW // len(run) + 1) + " end"
    for tokenizer in real_tokenizers:
        inputs = InputProcessor(tokenizer, frozenset(), tokenizer.vocab_size, 10**6, EngineConfig("m"))
        assert inputs.encode(text) == tokenizer.encode(text)


def test_a_text_far_past_the_context_is_refused_before_most_of_it_is_tokenised(bytewise, monkeypatch):
    ends, encode_span = [], bytewise.encode_span
    monkeypatch.setattr(bytewise, "encode_span", lambda *span: ends.append(span[2]) or encode_span(*span))
    with pytest.raises(RequestError, match="maximum context length is 512"):
        InputProcessor(bytewise, frozenset(), 259, 512, EngineConfig("m")).encode("a" * 100 * WINDOW)
    assert max(ends) < 3 * WINDOW


def test_the_prompts_of_a_request_share_its_bias_here_and_on_the_ranks(bytewise):
    inputs = InputProcessor(bytewise, frozenset({2}), 259, 512, EngineConfig("m"))
    params = SamplingParams(n=2, min_tokens=1, logit_bias={5: 1.0}, stop_token_ids=[7])
    requests = [generation.request for generation in inputs.prepare([[3], [4, 4]], params)]
    siblings = [Sibling.of(request, previous) for previous, request in itertools.pairwise(requests)]
    received = Requests(requests[0], siblings).unpacked()
    assert received == requests
    assert len({id(request.sampling.logits_params.logit_bias) for request in requests + received}) == 1

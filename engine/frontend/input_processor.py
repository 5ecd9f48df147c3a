"""Tokenises and validates prompts, and turns them into engine requests."""

from __future__ import annotations

import collections
import hashlib
import itertools
import random
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.frontend.windowed_encoding import WINDOW, NoAgreement, encode_in_windows
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.scheduler.plan import EngineRequest, Image, LogitsParams, Sampling
from stallwatch.engine.tokenizer import IncrementalDetokenizer, Tokenizer

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
_GREEDY_BELOW = 1e-5  # a lower temperature would only overflow
_PLAUSIBLE_CHARACTERS_PER_TOKEN = 8
_TOKENS_BEFORE_A_CUT = 16  # text is tokenised differently just after a cut
_CHOICE_SEED_STEP = 0x9E3779B97F4A7C15  # so that seed 1's second choice isn't seed 2's first


class InputProcessor:
    """Any thread may call this."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        eos_token_ids: frozenset[int],
        vocab_size: int,
        max_len: int,
        config: EngineConfig,
    ) -> None:
        self.tokenizer = tokenizer
        self.eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < vocab_size)
        self.vocab_size = vocab_size
        self.max_len = max_len
        # A list of these takes 8 bytes a token, and one of fresh integers 40.
        known_ids = [tokenizer.vocab_size, *tokenizer.added_ids] if tokenizer else []
        self._shared_ids = list(range(max([vocab_size, *known_ids]) + 1))
        self._max_logprobs = config.max_logprobs
        self._seeds = random.Random(config.seed)
        self._request_ids = itertools.count()

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"The model has no tokenizer.json, which `{field}` needs. Send only a prompt of token ids.", field
            )
        return self.tokenizer

    def encode(
        self,
        prompt: str | Sequence[int],
        field: str = "prompt",
        add_special_tokens: bool = True,
        limit: int | None = None,
    ) -> list[int]:
        """Gives up on a text as soon as it is far past `limit` tokens, which is the context by default."""
        if not isinstance(prompt, str):
            return prompt if isinstance(prompt, list) else list(prompt)
        token_ids: list[int] = []
        for stretch in self._encode_stretches(prompt, field, add_special_tokens):
            if len(token_ids) > (limit or self.max_len):
                raise self.too_long(f"and {len(prompt):,} characters can't fit. Shorten the prompt.", field)
            token_ids += map(self._shared_ids.__getitem__, stretch)
        return token_ids

    def encode_first(self, text: str, count: int, field: str) -> list[int]:
        """At least the first `count` tokens, without special ones. The rest of a long text is left unread."""
        token_ids: list[int] = []
        for stretch in self._encode_stretches(text, field, add_special_tokens=False):
            token_ids += map(self._shared_ids.__getitem__, stretch)
            if len(token_ids) >= count:
                break
        return token_ids

    def encode_last(self, prompt: str | Sequence[int], count: int, field: str, add_special_tokens: bool) -> list[int]:
        """The last `count` tokens, where `count` is from 1 to `max_len`."""
        if not isinstance(prompt, str):
            return list(prompt[-count:])
        if len(prompt) > count * _PLAUSIBLE_CHARACTERS_PER_TOKEN:
            prompt = prompt[-(count + _TOKENS_BEFORE_A_CUT) * self.need_tokenizer(field).longest_token :]
        stretches = self._encode_stretches(prompt, field, add_special_tokens)
        return list(collections.deque(itertools.chain.from_iterable(stretches), maxlen=count))

    def _encode_stretches(self, text: str, field: str, add_special_tokens: bool) -> Iterator[list[int]]:
        tokenizer = self.need_tokenizer(field)
        if len(text) <= WINDOW:
            yield tokenizer.encode(text, add_special_tokens)
            return
        before, after = tokenizer.special_ends if add_special_tokens else ([], [])
        yield before
        try:
            yield from encode_in_windows(len(text), lambda start, end: tokenizer.encode_span(text, start, end))
        except NoAgreement:
            problem = f"`{field}` has an unbroken run of thousands of characters that can't be tokenised in parts"
            raise RequestError(f"{problem}. Break it up, or send token ids.", field) from None
        if after:
            yield after

    def check_token_ids(self, token_ids: Iterable[int], field: str) -> None:
        vocabulary = range(self.vocab_size)
        if not all(type(token) is int and token in vocabulary for token in token_ids):
            raise RequestError(f"Token ids in `{field}` must be whole numbers from 0 to {vocabulary[-1]}.", field)

    def check_logprobs(self, count: int | None, field: str) -> None:
        if count is not None and not 0 <= count <= self._max_logprobs:
            limit = f"from 0 to {self._max_logprobs} (--max-logprobs)"
            raise RequestError(f"{field} must be {limit}, not {count}.", field)

    def prepare(
        self,
        prompts: Iterable[list[int]],
        params: SamplingParams,
        field: str = "prompt",
        shown: Collection[int] = (),
        cache_salt: str | None = None,
        usual_max_tokens: int | None = None,
        images: Sequence[Image] = (),
    ) -> list[Generation]:
        """Returns `params.n` for each prompt, which share all that they can.

        The special tokens in `shown` stay in the text. Without `params.max_tokens`, the usual one holds if it fits.
        """
        self._check_params(params)
        stop_ids = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else self.eos_token_ids)
        temperature = 0.0 if params.temperature < _GREEDY_BELOW else float(min(params.temperature, 1e30))
        top_p = float(max(params.top_p, 1e-30))  # both bounds keep within float32
        shared = self._logits_params(params, stop_ids, is_greedy=temperature == 0)
        tokenizer = self.tokenizer
        hidden = tokenizer.special_ids.difference(shown) if tokenizer and params.skip_special_tokens else frozenset()
        # Longer than a page's hash, so that no salt can stand for a cached prefix.
        salt = b"" if cache_salt is None else hashlib.sha256(cache_salt.encode()).digest()
        generations = []
        for prompt in prompts:
            max_tokens = self._max_tokens(prompt, params, field, usual_max_tokens)
            self.check_token_ids(prompt, field)
            prompt[:] = map(self._shared_ids.__getitem__, prompt)
            logits_params = shared
            if shared and shared.banned_early:
                logits_params = replace(shared, min_length=len(prompt) + params.min_tokens)
            seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
            for choice in range(params.n):
                own_seed = (seed + choice * _CHOICE_SEED_STEP) % 2**63
                sampling = Sampling(temperature, top_p, own_seed, logits_params, params.logprobs)
                request_id = next(self._request_ids)
                request = EngineRequest(
                    request_id,
                    prompt,
                    max_tokens,
                    stop_ids,
                    sampling,
                    params.prompt_logprobs,
                    cache_salt=salt,
                    has_own_seed=params.seed is not None,
                )
                if images:
                    request = replace(request, images=list(images))
                stream = IncrementalDetokenizer(tokenizer, prompt, hidden) if tokenizer and params.detokenize else None
                generations.append(Generation(request, stream, params))
        return generations

    def _check_params(self, params: SamplingParams) -> None:
        self.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        self.check_token_ids(params.logit_bias or (), "logit_bias")
        self.check_token_ids(params.allowed_token_ids or (), "allowed_token_ids")
        self.check_logprobs(params.logprobs, "logprobs")
        self.check_logprobs(params.prompt_logprobs, "prompt_logprobs")
        if params.stop_strings:
            self.need_tokenizer("stop")

    def _max_tokens(self, prompt: list[int], params: SamplingParams, field: str, usual: int | None) -> int:
        """The cache holds `max_len` tokens, so what passes here fits it too."""
        if not prompt:
            raise RequestError("The prompt is empty. Send at least one token.", field)
        room = self.max_len - len(prompt)
        asked = max(params.min_tokens, 1) if params.max_tokens is None else params.max_tokens
        if room < asked:
            limit = "min_tokens" if params.max_tokens is None and params.min_tokens else "max_tokens"
            raise self.too_long(
                f"but the prompt has {len(prompt)} and {asked} more are asked for. "
                f"Shorten the prompt or lower {limit}.",
                limit if room > 0 else field,
            )
        if params.max_tokens is not None:
            return max(params.max_tokens, 1)
        return usual if usual and asked <= usual <= room else room

    def too_long(self, details: str, field: str) -> RequestError:
        """LiteLLM looks for OpenAI's wording, and LangChain for OpenAI's code within the message."""
        message = f"This model's maximum context length is {self.max_len} tokens, {details} ({CONTEXT_LENGTH_EXCEEDED})"
        return RequestError(message, field, CONTEXT_LENGTH_EXCEEDED)

    def _logits_params(self, params: SamplingParams, stop_ids: frozenset[int], is_greedy: bool) -> LogitsParams | None:
        bans_early = bool(params.min_tokens and stop_ids)
        logits_params = LogitsParams(
            top_k=params.top_k if 0 < params.top_k < self.vocab_size and not is_greedy else 0,
            min_p=0.0 if is_greedy else float(params.min_p),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=min(max(float(params.repetition_penalty), 1e-9), 1e9),
            logit_bias={token: float(bias) for token, bias in (params.logit_bias or {}).items()},
            banned_early=sorted(stop_ids) if bans_early else [],
            allowed=sorted(set(params.allowed_token_ids or ())),
            bad_words=self._bad_words(params.bad_words or ()),
        )
        banned = {*logits_params.banned_early, *(word[-1] for word in logits_params.bad_words)}
        if logits_params.allowed and banned.issuperset(logits_params.allowed):
            problem = "`bad_words` and `min_tokens` can rule out all of `allowed_token_ids`"
            raise RequestError(f"{problem}. Allow another token.", "allowed_token_ids")
        return None if logits_params == LogitsParams() else logits_params

    def _bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """A word has other tokens at the start of a line than after a space."""
        spellings = sorted({space + word.lstrip() for word in words for space in ("", " ")})
        encoded = [self.need_tokenizer("bad_words").encode(text, add_special_tokens=False) for text in spellings]
        return [token_ids for token_ids in encoded if token_ids and max(token_ids) < self.vocab_size]

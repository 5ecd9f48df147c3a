"""From a completion or chat request to generations for the engine, with their grammar and parsers."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.output_format import ChatFormat, content_grammar
from stallwatch.engine.api.schemas import (
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationRequest,
    Json,
    SamplingOptions,
)
from stallwatch.engine.config import ServerConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.frontend.engine import Engine
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.parsers import harmony
from stallwatch.engine.parsers.output_parser import OutputParser
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.structured_output.grammar import Grammar
from stallwatch.engine.tokenizer import Tokenizer

MAX_LOGPROBS_IN_A_REPLY = 3_000_000


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


@dataclass(frozen=True)
class Prepared:
    model: str
    generations: list[Generation]
    """`n` choices for each prompt."""
    n: int
    parsers: list[OutputParser]
    grammar: Grammar | None
    tokenizer: Tokenizer | None
    echoes: Sequence[str] | None = None
    """The text of each prompt, if it is to be repeated."""

    @property
    def has_logprobs(self) -> bool:
        first = self.generations[0].request
        return first.sampling.num_logprobs is not None or first.num_prompt_logprobs is not None

    def usage(self) -> Usage:
        first_choices = self.generations[:: self.n]
        return Usage(
            sum(len(each.request.prompt) for each in first_choices),
            sum(each.num_cached_tokens for each in first_choices),
            sum(len(each.token_ids) for each in self.generations),
        )


class Preparer:
    """It tokenises, so call it off the event loop."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._inputs = engine.inputs
        self._defaults = engine.sampling_defaults
        self._config = config
        # As in vLLM, gpt-oss needs no flag: without its parser, the channels would run together.
        has_channels = len(self._token_ids(harmony.TAGS)) == len(harmony.TAGS)
        self._is_harmony = (
            has_channels or config.tool_call_parser == "openai" or config.reasoning_parser == "openai_gptoss"
        )

    def model_name(self, request: Body) -> str:
        served = self._config.model_names
        if request.model and request.model not in served:
            message = f"The model `{request.model}` is not served here. Use `{served[0]}`."
            raise ApiError(404, message, "model", "model_not_found")
        return request.model or served[0]

    def prepare(self, request: CompletionRequest | ChatRequest) -> Prepared:
        return self._chat(request) if isinstance(request, ChatRequest) else self._completion(request)

    def render_chat(self, chat: Conversation) -> str:
        if not chat.messages:
            raise RequestError("`messages` is missing or empty. Send at least one.", "messages")
        continues = bool(chat.continue_final_message)
        tools = [tool.model_dump(exclude_none=True) for tool in chat.tools or ()]
        for tool in tools if self._is_harmony else ():
            tool["function"].setdefault("description", "")  # its template fails without one
        return self._inputs.need_tokenizer("messages").render_chat(
            [message.for_template() for message in chat.messages],
            (self._config.default_chat_template_kwargs or {}) | self._effort(chat) | (chat.chat_template_kwargs or {}),
            tools=tools or None,
            add_generation_prompt=not continues if chat.add_generation_prompt is None else chat.add_generation_prompt,
            continue_final_message=continues,
        )

    def _completion(self, request: CompletionRequest) -> Prepared:
        model, grammar = self.model_name(request), content_grammar(request)
        if request.max_tokens == 0 and not request.echo and request.prompt_logprobs is None:
            raise RequestError("max_tokens must be 1 or more, unless `echo` is set.", "max_tokens")
        logprobs, of_prompt = request.num_logprobs, request.prompt_logprobs
        self._inputs.check_logprobs(of_prompt, "prompt_logprobs")
        if request.echo and (logprobs is not None or request.max_tokens == 0):
            of_prompt = max(logprobs or 0, of_prompt or 0)
        params = self._params(request, logprobs=logprobs, prompt_logprobs=of_prompt)
        generations: list[Generation] = []
        for prompt in request.prompts:
            token_ids = self._encode(request, prompt, "prompt", request.add_special_tokens is not False)
            generations += self._choices(request, token_ids, params, "prompt")
        _check_reply_size(generations, "logprobs")
        echoes = None
        if request.echo:
            kept = [each.request.prompt for each in generations[:: params.n]]
            echoes = list(map(self._text_of, kept if request.truncate_prompt_tokens else request.prompts))
        parsers = [OutputParser() for _ in generations]
        return Prepared(model, generations, params.n, parsers, grammar, self._inputs.tokenizer, echoes)

    def _chat(self, request: ChatRequest) -> Prepared:
        model, text = self.model_name(request), self.render_chat(request)
        form = ChatFormat(request, text, self._config, self._is_harmony)
        self._inputs.check_logprobs(request.top_logprobs, "top_logprobs")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs`. Set that to true.", "top_logprobs")
        params = self._params(
            request,
            logprobs=(request.top_logprobs or 0) if request.logprobs else None,
            prompt_logprobs=request.prompt_logprobs,
            stop_token_ids=(request.stop_token_ids or [])
            + self._token_ids(() if request.ignore_eos else form.stop_tags),
        )
        prompt = self._encode(request, text, "messages", bool(request.add_special_tokens))
        generations = self._choices(request, prompt, params, "messages", self._token_ids(form.shown_tags))
        _check_reply_size(generations, "top_logprobs")
        parsers = [form.new_parser() for _ in generations]
        return Prepared(model, generations, params.n, parsers, form.grammar(), self._inputs.tokenizer)

    def _effort(self, chat: Conversation) -> Json:
        """Templates have one variable or the other."""
        if (effort := chat.reasoning_effort) is None:
            return {}
        level = harmony.EFFORTS.get(effort, effort) if self._is_harmony else effort
        return {"reasoning_effort": level, "enable_thinking": effort != "none"}

    def _params(self, request: GenerationRequest, **more: Any) -> SamplingParams:
        given = {name: value for name in SamplingOptions.model_fields if (value := getattr(request, name)) is not None}
        return SamplingParams(**{**self._defaults, **given, **more, "max_tokens": None})

    def _encode(self, request: GenerationRequest, prompt: str | list[int], field: str, adds_special: bool) -> list[int]:
        count, max_len = request.truncate_prompt_tokens, self._inputs.max_len
        if count is None:
            return self._inputs.encode(prompt, field, adds_special)
        if count == -1:
            count = min(max(max_len - (request.token_limit or 1), 1), max_len)
        if not 1 <= count <= max_len:
            message = f"truncate_prompt_tokens must be from 1 to {max_len}, or -1 for what fits, not {count}."
            raise RequestError(message, "truncate_prompt_tokens")
        return self._inputs.encode_last(prompt, count, field, adds_special)

    def _choices(
        self,
        request: GenerationRequest,
        prompt: list[int],
        params: SamplingParams,
        field: str,
        shown: Collection[int] = (),
    ) -> list[Generation]:
        max_tokens, default = request.token_limit, self._defaults.get("max_tokens")
        if max_tokens is None and default and params.min_tokens <= default <= self._inputs.max_len - len(prompt):
            max_tokens = default
        params = dataclasses.replace(params, max_tokens=max_tokens)
        return self._inputs.prepare(prompt, params, field, shown, request.cache_salt)

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self._inputs.tokenizer
        return tokenizer.decode([token for token in prompt if token not in tokenizer.special_ids]) if tokenizer else ""

    def _token_ids(self, tags: Sequence[str]) -> list[int]:
        token_ids = map(self._inputs.tokenizer.token_id, tags) if self._inputs.tokenizer else ()
        return [token_id for token_id in token_ids if token_id is not None and token_id < self._inputs.vocab_size]


def _check_reply_size(generations: list[Generation], field: str) -> None:
    first, total = generations[0].request, 0
    if (top := first.sampling.num_logprobs) is not None:
        total += (top + 1) * sum(each.request.max_tokens for each in generations)
    if first.num_prompt_logprobs is not None:
        total += (first.num_prompt_logprobs + 1) * sum(len(each.request.prompt) for each in generations)
    if total > MAX_LOGPROBS_IN_A_REPLY:
        field = "prompt_logprobs" if top is None else field
        message = f"The reply could hold {total:,} logprobs, of at most {MAX_LOGPROBS_IN_A_REPLY:,}."
        raise RequestError(f"{message} Lower {field}, n or max_tokens.", field)

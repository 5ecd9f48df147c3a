"""From a parsed request to generations for the engine, and the reply that will present them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from stallwatch.engine.api import reasoning
from stallwatch.engine.api.constraints import grammar_of
from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.replies import ChatReply, CompletionReply, Reply
from stallwatch.engine.api.schemas import (
    Body,
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationRequest,
    SamplingOptions,
    Tool,
)
from stallwatch.engine.api.tool_calls import FORMATS, JSON_LIST, CallFinder, CallParser, NamedCall, NoCalls
from stallwatch.engine.config import ServerConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.frontend.engine import Engine
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.sampling_params import SamplingParams
from stallwatch.engine.structured_output.grammar import Grammar

MAX_LOGPROBS_IN_A_REPLY = 3_000_000


@dataclass(frozen=True)
class Prepared:
    reply: Reply
    grammar: Grammar | None


class Preparer:
    """It tokenises, so call it off the event loop."""

    def __init__(self, engine: Engine, config: ServerConfig) -> None:
        self._inputs = engine.inputs
        self._defaults = engine.sampling_defaults
        self._config = config

    def model_name(self, request: Body) -> str:
        served = self._config.model_names
        if request.model and request.model not in served:
            message = f"The model `{request.model}` is not served here. Use `{served[0]}`."
            raise ApiError(404, message, "model", "model_not_found")
        return request.model or served[0]

    def completion(self, request: CompletionRequest) -> Prepared:
        inputs, model, grammar = self._inputs, self.model_name(request), grammar_of(request)
        if request.max_tokens == 0 and not request.echo:
            raise RequestError("max_tokens must be 1 or more, unless `echo` is set.", "max_tokens")
        logprobs = request.num_logprobs
        scores_prompt = request.echo and (logprobs is not None or request.max_tokens == 0)
        params = self._params(request, logprobs=logprobs, prompt_logprobs=(logprobs or 0) if scores_prompt else None)
        generations: list[Generation] = []
        for prompt in request.prompts:
            token_ids = inputs.encode(prompt, "prompt", request.add_special_tokens is not False)
            generations += self._choices(token_ids, params, request.max_tokens, "prompt")
        _check_reply_size(generations, "logprobs")
        echoes = [self._text_of(prompt) for prompt in request.prompts] if request.echo else None
        return Prepared(CompletionReply(model, request, generations, inputs.tokenizer, echoes), grammar)

    def chat(self, request: ChatRequest) -> Prepared:
        model, make_finder = self.model_name(request), self._call_finder(request)
        grammar = grammar_of(request, FORMATS.get(str(self._config.tool_call_parser)))
        limit_field = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        self._inputs.check_logprobs(request.top_logprobs, "top_logprobs")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs`. Set that to true.", "top_logprobs")
        params = self._params(request, logprobs=(request.top_logprobs or 0) if request.logprobs else None)
        text, prompt = self.encode_chat(request)
        try:
            generations = self._choices(prompt, params, getattr(request, limit_field), "messages", self._tags(request))
        except RequestError as error:
            if error.field != "max_tokens":
                raise
            raise RequestError(str(error).replace("max_tokens", limit_field), limit_field) from None
        _check_reply_size(generations, "top_logprobs")
        thinking = reasoning.thinking_after(text) if self._config.reasoning_parser else None
        tokenizer = self._inputs.need_tokenizer("messages")
        reply = ChatReply(model, request, generations, tokenizer, thinking, make_finder)
        return Prepared(reply, grammar and grammar.after(thinking))

    def encode_chat(self, chat: Conversation) -> tuple[str, list[int]]:
        if not chat.messages:
            raise RequestError("`messages` is missing or empty. Send at least one.", "messages")
        continues = bool(chat.continue_final_message)
        text = self._inputs.need_tokenizer("messages").render_chat(
            [message.for_template() for message in chat.messages],
            (self._config.default_chat_template_kwargs or {}) | (chat.chat_template_kwargs or {}),
            tools=[tool.model_dump(exclude_none=True) for tool in chat.tools] if chat.tools else None,
            add_generation_prompt=not continues if chat.add_generation_prompt is None else chat.add_generation_prompt,
            continue_final_message=continues,
        )
        return text, self._inputs.encode(text, "messages", bool(chat.add_special_tokens))

    def _params(self, request: GenerationRequest, **more: Any) -> SamplingParams:
        given = {name: value for name in SamplingOptions.model_fields if (value := getattr(request, name)) is not None}
        return SamplingParams(**{**self._defaults, **given, **more, "max_tokens": None})

    def _choices(
        self, prompt: list[int], params: SamplingParams, max_tokens: int | None, field: str, shown: Collection[int] = ()
    ) -> list[Generation]:
        default = self._defaults.get("max_tokens")
        if max_tokens is None and default and params.min_tokens <= default <= self._inputs.max_len - len(prompt):
            max_tokens = default
        return self._inputs.prepare(prompt, dataclasses.replace(params, max_tokens=max_tokens), field, shown)

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self._inputs.tokenizer
        return tokenizer.decode([token for token in prompt if token not in tokenizer.special_ids]) if tokenizer else ""

    def _call_finder(self, request: ChatRequest) -> Callable[[], CallFinder]:
        choice = request.tool_choice or "auto"
        if not request.tools and choice not in ("none", "auto"):
            raise RequestError("`tool_choice` asks for a call, but there are no `tools`. Add them.", "tool_choice")
        if not request.tools or choice == "none":
            return NoCalls
        if isinstance(choice, Tool):
            return lambda: NamedCall(choice.function.name)
        if choice == "auto" and not self._config.enable_auto_tool_choice:
            raise RequestError(
                'tool_choice "auto" needs a server that was started with --enable-auto-tool-choice and '
                '--tool-call-parser. Without them, use "required", "none" or a named function.',
                "tool_choice",
            )
        form = FORMATS[str(self._config.tool_call_parser)] if choice == "auto" else JSON_LIST
        names = frozenset(tool.function.name for tool in request.tools)
        return lambda: CallParser(form, names, only_one=request.parallel_tool_calls is False)

    def _tags(self, request: ChatRequest) -> list[int]:
        """The tokens that the parsers must see, even if they are special."""
        tags: list[str] = list(reasoning.TAGS) if self._config.reasoning_parser else []
        if request.tools and request.tool_choice in (None, "auto"):
            tags += FORMATS[str(self._config.tool_call_parser)].shown_tags
        token_ids = map(self._inputs.need_tokenizer("messages").token_id, tags)
        return [token_id for token_id in token_ids if token_id is not None]


def _check_reply_size(generations: list[Generation], field: str) -> None:
    inputs = [generation.request for generation in generations]
    if (top := inputs[0].sampling.num_logprobs) is not None:
        num_tokens = sum(o.max_tokens + (0 if o.num_prompt_logprobs is None else len(o.prompt)) for o in inputs)
        if num_tokens * (top + 1) > MAX_LOGPROBS_IN_A_REPLY:
            message = (
                f"The reply could hold {num_tokens * (top + 1):,} logprobs, of at most {MAX_LOGPROBS_IN_A_REPLY:,}."
            )
            raise RequestError(f"{message} Lower {field}, n or max_tokens.", field)

"""Response bodies and stream chunks in OpenAI's shape. A whole reply is made of one delta for each choice."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from stallwatch.engine.api.logprobs import CompletionLogprobs, chat_logprobs
from stallwatch.engine.api.reasoning import ThoughtSplitter
from stallwatch.engine.api.request_stream import Delta
from stallwatch.engine.api.schemas import GenerationRequest, Json
from stallwatch.engine.api.tool_calls import CallFinder
from stallwatch.engine.frontend.generation import Generation
from stallwatch.engine.scheduler.plan import Logprobs
from stallwatch.engine.structured_output.grammar import Thinking
from stallwatch.engine.tokenizer import Tokenizer


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: GenerationRequest, generations: Sequence[Generation]) -> None:
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._request = request
        self.generations = generations
        self.has_logprobs = generations[0].request.sampling.num_logprobs is not None
        options = request.stream_options
        self.ends_with_usage = bool(options and options.include_usage)
        self._repeats_usage = bool(options and options.include_usage and options.continuous_usage_stats)

    def whole(self, everything: list[Delta]) -> Json:
        choices = [self._choice(delta, is_whole=True) for delta in everything]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def chunk(self, delta: Delta) -> Json:
        usage = {"usage": self._usage()} if self._repeats_usage else {}
        return {**self._header, "object": self.chunk_object, "choices": [self._choice(delta, is_whole=False)], **usage}

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, delta: Delta, is_whole: bool) -> Json:
        """It may override the finish reason."""

    def _choice(self, delta: Delta, is_whole: bool) -> Json:
        token_ids = {"token_ids": delta.token_ids} if self._request.return_token_ids else {}
        return {"index": delta.index, "finish_reason": delta.finish_reason, **token_ids} | self._content(
            delta, is_whole
        )

    def _usage(self) -> Json:
        first_choices = self.generations[:: self._request.n or 1]
        prompt_tokens = sum(len(generation.request.prompt) for generation in first_choices)
        completion_tokens = sum(len(generation.token_ids) for generation in self.generations)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.num_cached_tokens for each in first_choices)},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        model: str,
        request: GenerationRequest,
        generations: Sequence[Generation],
        tokenizer: Tokenizer | None,
        echoes: Sequence[str] | None,
    ) -> None:
        """`echoes`: the text of each prompt, if it is to be repeated."""
        super().__init__(model, request, generations)
        self._echoes = echoes
        self._logprobs = [CompletionLogprobs(tokenizer) for _ in generations]

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        text, token_ids = delta.text, delta.token_ids
        logprobs: Sequence[Logprobs | None] = delta.logprobs
        if self._echoes is not None and delta.is_first:
            generation = self.generations[delta.index]
            text = self._echoes[delta.index // (self._request.n or 1)] + text
            token_ids, logprobs = generation.request.prompt + token_ids, [None, *generation.prompt_logprobs, *logprobs]
        return {
            "text": text,
            "logprobs": self._logprobs[delta.index](token_ids, logprobs) if self.has_logprobs else None,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        model: str,
        request: GenerationRequest,
        generations: Sequence[Generation],
        tokenizer: Tokenizer,
        thinking: Thinking | None,
        make_finder: Callable[[], CallFinder],
    ) -> None:
        super().__init__(model, request, generations)
        self._tokenizer = tokenizer
        self._parsers = [(ThoughtSplitter(thinking), make_finder()) for _ in generations]

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        splitter, finder = self._parsers[delta.index]
        is_last = delta.finish_reason is not None
        thought, answer = splitter.feed(delta.text, is_last)
        content, calls = finder.feed(answer, is_last)
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message["content"] = content if content or not (thought or calls) else None
        if thought:  # vLLM has had both names, and clients read one or the other
            message |= {"reasoning": thought, "reasoning_content": thought}
        if calls:
            unnumbered = ({key: value for key, value in call.items() if key != "index"} for call in calls)
            message["tool_calls"] = list(unnumbered) if is_whole else calls
        return {
            "message" if is_whole else "delta": message,
            "logprobs": chat_logprobs(self._tokenizer, delta.token_ids, delta.logprobs) if self.has_logprobs else None,
            "finish_reason": "tool_calls"
            if finder.num_calls and delta.finish_reason == "stop"
            else delta.finish_reason,
        }

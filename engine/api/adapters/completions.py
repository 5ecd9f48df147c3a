"""OpenAI's completions and chat completions."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Sequence

from stallwatch.engine.api.adapters.logprobs import CompletionLogprobs, chat_logprobs, prompt_logprobs
from stallwatch.engine.api.adapters.reply import Reply
from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.preparation import Prepared
from stallwatch.engine.api.request_stream import Delta
from stallwatch.engine.api.schemas import GenerationRequest, Json
from stallwatch.engine.parsers.parts import Reasoning, Text, ToolCall
from stallwatch.engine.scheduler.plan import Logprobs


class _ChoicesReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, prepared: Prepared, request: GenerationRequest) -> None:
        super().__init__(prepared)
        self._request = request
        self._header = {"id": self.id, "created": int(time.time()), "model": prepared.model}
        options = request.stream_options
        self._ends_with_usage = bool(options and options.include_usage)
        self._repeats_usage = bool(options and options.include_usage and options.continuous_usage_stats)

    def whole(self, deltas: list[Delta]) -> Json:
        choices = [self._choice(delta, is_whole=True) for delta in deltas]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def events(self, delta: Delta) -> list[Json]:
        return [self._chunk([self._choice(delta, is_whole=False)], self._repeats_usage)]

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.openai_body]

    def closing(self, has_failed: bool) -> bytes:
        usage = [self._chunk([], with_usage=True)] if self._ends_with_usage and not has_failed else []
        return self.encode(usage) + b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, delta: Delta, is_whole: bool) -> Json: ...

    def _chunk(self, choices: list[Json], with_usage: bool) -> Json:
        usage = {"usage": self._usage()} if with_usage else {}
        return {**self._header, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, delta: Delta, is_whole: bool) -> Json:
        token_ids = {"token_ids": delta.token_ids} if self._request.return_token_ids else {}
        content = self._content(delta, is_whole)
        return {"index": delta.index, "finish_reason": delta.finish_reason, **token_ids, **content}

    def _prompt_logprobs(self, index: int) -> Json:
        if self._request.prompt_logprobs is None:
            return {}
        generation = self._prepared.generations[index]
        return {"prompt_logprobs": prompt_logprobs(self._prepared.tokenizer, generation, self._request.prompt_logprobs)}

    def _usage(self) -> Json:
        usage = self._prepared.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


class CompletionReply(_ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, prepared: Prepared, request: GenerationRequest) -> None:
        super().__init__(prepared, request)
        self._logprobs = [CompletionLogprobs(prepared.tokenizer) for _ in prepared.generations]

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        prepared, text, token_ids = self._prepared, delta.text, delta.token_ids
        generation = prepared.generations[delta.index]
        logprobs: Sequence[Logprobs | None] = delta.logprobs
        if prepared.echoes is not None and delta.is_first:
            text = prepared.echoes[delta.index // prepared.n] + text
            token_ids, logprobs = generation.request.prompt + token_ids, [None, *generation.prompt_logprobs, *logprobs]
        wants_logprobs = generation.request.sampling.num_logprobs is not None
        content = {
            "text": text,
            "logprobs": self._logprobs[delta.index](token_ids, logprobs) if wants_logprobs else None,
        }
        return content | (self._prompt_logprobs(delta.index) if delta.is_first else {})


class ChatReply(_ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, prepared: Prepared, request: GenerationRequest) -> None:
        super().__init__(prepared, request)
        self._call_ids: list[list[str]] = [[] for _ in prepared.generations]

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | self._prompt_logprobs(0)

    def events(self, delta: Delta) -> list[Json]:
        (chunk,) = super().events(delta)
        return [chunk | self._prompt_logprobs(0) if delta.is_first and delta.index == 0 else chunk]

    def _content(self, delta: Delta, is_whole: bool) -> Json:
        reasoning = "".join(part.text for part in delta.parts if isinstance(part, Reasoning))
        content = "".join(part.text for part in delta.parts if isinstance(part, Text))
        calls = [self._call(delta.index, part, is_whole) for part in delta.parts if isinstance(part, ToolCall)]
        message: Json = {"role": "assistant"} if delta.is_first else {}
        message["content"] = content if content or not (reasoning or calls) else None
        if reasoning:  # vLLM has had both names, and clients read one or the other
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = calls
        tokenizer, logprobs = self._prepared.tokenizer, None
        if tokenizer and self._prepared.generations[0].request.sampling.num_logprobs is not None:
            logprobs = chat_logprobs(tokenizer, delta.token_ids, delta.logprobs)
        ends_in_calls = self._call_ids[delta.index] and delta.finish_reason == "stop"
        finish_reason = "tool_calls" if ends_in_calls else delta.finish_reason
        return {"message" if is_whole else "delta": message, "logprobs": logprobs, "finish_reason": finish_reason}

    def _call(self, choice: int, call: ToolCall, is_whole: bool) -> Json:
        ids = self._call_ids[choice]
        if ids[-1:] == [call.id]:
            return {"index": len(ids) - 1, "function": {"arguments": call.arguments}}
        ids.append(call.id)
        index = {} if is_whole else {"index": len(ids) - 1}
        return {
            **index,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

"""Response bodies and stream chunks in OpenAI's shape."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any

from stallwatch.engine.api.dispatcher import Delta
from stallwatch.engine.api.schemas import GenerationRequest
from stallwatch.engine.front.generation import Generation

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, request: GenerationRequest, generation: Generation) -> None:
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._with_token_ids = request.return_token_ids
        self._generation = generation

    def whole(self, everything: Delta) -> Json:
        choice = self._choice(self._whole_content(everything.text), everything)
        return {**self._header, "object": self.whole_object, "choices": [choice], "usage": self._usage()}

    def chunk(self, delta: Delta, is_first: bool) -> Json:
        choice = self._choice(self._chunk_content(delta.text, is_first), delta)
        return {**self._header, "object": self.chunk_object, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str, is_first: bool) -> Json: ...

    def _choice(self, content: Json, delta: Delta) -> Json:
        token_ids = {"token_ids": delta.token_ids} if self._with_token_ids else {}
        return {"index": 0, **content, **token_ids, "logprobs": None, "finish_reason": delta.finish_reason}

    def _usage(self) -> Json:
        prompt_tokens, completion_tokens = len(self._generation.order.prompt), len(self._generation.token_ids)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._generation.num_cached_tokens},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, text: str, is_first: bool) -> Json:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_content(self, text: str, is_first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

"""Request bodies. An option that would change the output is implemented or refused by name, never ignored."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, StrictInt, ValidationError

from stallwatch.engine.errors import RequestError
from stallwatch.engine.sampling_params import SamplingParams

_NO_EFFECT_ON_OUTPUT = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "service_tier",
    "store",
    "user",
}
# Clients send these values as a matter of course, and they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "n": (1,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "tool_choice": ("none",),
    "tools": ([],),
    "top_k": (0, -1),
    "top_logprobs": (0,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def token_limit(self) -> int | None:
        raise NotImplementedError

    def sampling_params(self) -> SamplingParams:
        given = self.model_dump(include={"temperature", "top_p", "seed", "stop", "ignore_eos"}, exclude_none=True)
        return SamplingParams(max_tokens=self.token_limit(), **given)


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16

    def token_limit(self) -> int | None:
        return self.max_tokens

    def single_prompt(self) -> str | list[int]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise RequestError("Several prompts in one request are not supported. Send one each.", "prompt")
            prompt = prompt[0]
        return prompt if isinstance(prompt, str) else list(prompt)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | list[TextPart] | None = None

    def for_template(self) -> dict[str, object]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        return {**self.model_dump(exclude_none=True), "content": text or ""}


class ChatRequest(GenerationRequest):
    messages: list[ChatMessage]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


Parsed = TypeVar("Parsed", bound=GenerationRequest)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda each: len(each["loc"]))  # of a union, the nearest miss
        field = str(problem["loc"][0]) if problem["loc"] else None
        raise RequestError(f"{field or 'The body'}: {problem['msg']}.", field) from None
    for name, value in (request.model_extra or {}).items():
        if not (value is None or name in _NO_EFFECT_ON_OUTPUT or _is_neutral(name, value)):
            raise RequestError(f"`{name}` is not supported. Leave it out.", name)
    return request


def _is_neutral(name: str, value: object) -> bool:
    if name == "logprobs":
        return value is False  # 0 equals False, but asks for the chosen token's probability
    return value in _NEUTRAL_VALUES.get(name, ())

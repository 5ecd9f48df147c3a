"""Request bodies. An option that would change the output is implemented or refused by name, never ignored."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from stallwatch.engine.errors import RequestError

Json = dict[str, Any]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or a million bad items make a million errors

_NO_EFFECT_ON_OUTPUT = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Clients send these values as a matter of course, and they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(_Closed):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    json_schema: Json = Field(alias="schema")


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(_Closed):
    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Many[str] | None = None


class SamplingOptions(BaseModel):
    """Those that `SamplingParams` has under the same name."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    stop: str | Many[str] | None = None
    stop_token_ids: Many[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationRequest(SamplingOptions, Body):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None


class CompletionRequest(GenerationRequest):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
    max_tokens: int | None = 16
    echo: bool | None = None
    logprobs: StrictInt | Literal[False] | None = None
    add_special_tokens: bool | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return list(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    @property
    def num_logprobs(self) -> int | None:
        return None if self.logprobs is False else self.logprobs  # 0 asks for the chosen token's


class ContentPart(BaseModel):
    type: str
    text: str | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = None


class PastCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    def for_template(self) -> Json:
        """The API has the arguments as JSON text, and templates want them as an object."""
        arguments = self.function.arguments or {}
        parsed = parse_object(arguments, "messages", f"The arguments of the call of {self.function.name}")
        return {**self.model_dump(exclude_none=True), "function": {"name": self.function.name, "arguments": parsed}}


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Many[ContentPart] | None = None
    tool_calls: Many[PastCall] | None = None

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"content", "tool_calls"})
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return {**message, "content": self._text()}

    def _text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        for part in self.content:
            if part.type != "text" or part.text is None:
                raise RequestError(f"A content part of type `{part.type}` has no text. Send only text.", "messages")
        return "\n".join(str(part.text) for part in self.content)


class Function(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(BaseModel):
    """Also the form in which `tool_choice` names one."""

    type: Literal["function"] = "function"
    function: Function


class Conversation(BaseModel):
    """All that goes into the chat template."""

    messages: Many[ChatMessage] = []
    tools: Many[Tool] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None


class ChatRequest(GenerationRequest, Conversation):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class TokenizeRequest(Conversation, Body):
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Many[StrictInt]


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], body: bytes) -> Parsed:
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        problem = max(problems, key=lambda each: len(each["loc"]))  # of a union, the nearest miss
        field, *rest = map(str, problem["loc"] or [""])
        if problem["type"] == "extra_forbidden":
            raise RequestError(f"`{rest[-1]}` in `{field}` is not supported. Leave it out.", field) from None
        missing = f" (`{rest[-1]}`)" if rest and problem["type"] == "missing" else ""
        raise RequestError(f"{field or 'The body'}: {problem['msg']}{missing}.", field or None) from None
    for name, value in (request.model_extra or {}).items():
        if not (value is None or name in _NO_EFFECT_ON_OUTPUT or value in _NEUTRAL_VALUES.get(name, ())):
            raise RequestError(f"`{name}` is not supported. Leave it out.", name)
    return request


def parse_object(value: Json | str, field: str, what: str) -> Json:
    """For where a JSON object may come as text."""
    try:
        return value if isinstance(value, dict) else msgspec.json.decode(value, type=Json)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise RequestError(f"{what} must be a JSON object ({error}).", field) from None

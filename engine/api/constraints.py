"""Which grammar, if any, a request asks its reply to follow."""

from __future__ import annotations

from collections.abc import Iterator

from stallwatch.engine.api.schemas import ChatRequest, Function, GenerationRequest, Json, Tool, parse_object
from stallwatch.engine.api.tool_calls import JSON_LIST, CallFormat
from stallwatch.engine.errors import RequestError
from stallwatch.engine.structured_output.grammar import (
    Grammar,
    calls_grammar,
    choice_grammar,
    json_grammar,
    regex_grammar,
)

_ANY_OBJECT = {"type": "object"}


def grammar_of(request: GenerationRequest, call_format: CallFormat | None = None) -> Grammar | None:
    grammars = list(_formats(request))
    if isinstance(request, ChatRequest) and request.tools and request.tool_choice != "none":
        if grammars:
            field = grammars[0].field
            raise RequestError(
                f'`{field}` leaves no room for tool calls. Drop it, or set tool_choice to "none".', field
            )
        grammars += _calls(request, call_format)
    if len(grammars) > 1:
        first, second = grammars[0].field, grammars[1].field
        raise RequestError(f"`{first}` and `{second}` each set the reply's form. Send only one.", second)
    for name in ("min_tokens", "ignore_eos"):
        if grammars and getattr(request, name):
            raise RequestError(f"`{grammars[0].field}` decides where the reply ends. Leave out `{name}`.", name)
    return grammars[0] if grammars else None


def _formats(request: GenerationRequest) -> Iterator[Grammar]:
    if (wanted := request.response_format) and wanted.type != "text":
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise RequestError("`response_format` lacks its `json_schema`. Add it.", "response_format")
        yield json_grammar(wanted.json_schema.json_schema if wanted.json_schema else _ANY_OBJECT, "response_format")
    if given := request.structured_outputs:
        schema = _ANY_OBJECT if given.json_object and given.json_schema is None else given.json_schema
        yield from _vllm_formats(schema, given.regex, given.choice, ["structured_outputs"] * 3)
    fields = ["guided_json", "guided_regex", "guided_choice"]
    yield from _vllm_formats(request.guided_json, request.guided_regex, request.guided_choice, fields)


def _vllm_formats(
    schema: Json | str | None, regex: str | None, choices: list[str] | None, fields: list[str]
) -> Iterator[Grammar]:
    if schema is not None:
        yield json_grammar(parse_object(schema, fields[0], "The schema"), fields[0])
    if regex is not None:
        yield regex_grammar(regex, fields[1])
    if choices is not None:
        yield choice_grammar(choices, fields[2])


def _calls(request: ChatRequest, call_format: CallFormat | None) -> Iterator[Grammar]:
    functions = [tool.function for tool in request.tools or ()]
    schemas = {function.name: _arguments_schema(function) for function in functions}
    if isinstance(request.tool_choice, Tool):
        name = request.tool_choice.function.name
        if name not in schemas:
            raise RequestError(f"tool_choice names `{name}`, which is not among `tools`. Add it.", "tool_choice")
        yield json_grammar(schemas[name], "tools")
    elif request.tool_choice == "required":
        yield calls_grammar(schemas, '"[" call "]"' if request.parallel_tool_calls is False else JSON_LIST.answer)
    elif call_format and any(function.strict for function in functions):
        schemas |= {function.name: _ANY_OBJECT for function in functions if not function.strict}
        yield calls_grammar(schemas, call_format.answer, call_format.tags)


def _arguments_schema(function: Function) -> Json:
    """Models are told of no arguments beyond those listed, so there are none unless the schema says so."""
    schema = function.parameters or {"properties": {}}
    return {**_ANY_OBJECT, **({"additionalProperties": False} if "properties" in schema else {}), **schema}

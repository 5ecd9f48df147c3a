"""The form of one chat reply: the grammar that constrains it, and the parsers that read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stallwatch.engine.api.schemas import ChatRequest, Function, GenerationRequest, Json, Tool, parse_object
from stallwatch.engine.config import ServerConfig
from stallwatch.engine.errors import RequestError
from stallwatch.engine.parsers import harmony
from stallwatch.engine.parsers.output_parser import OutputParser
from stallwatch.engine.parsers.parts import Parser
from stallwatch.engine.parsers.reasoning import REASONING_FORMATS, ReasoningParser
from stallwatch.engine.parsers.tool_calls import NamedCallParser, ToolCallParser
from stallwatch.engine.parsers.tool_formats import JSON_LIST, TOOL_FORMATS
from stallwatch.engine.structured_output.grammar import Grammar, choice_grammar, json_grammar, regex_grammar

_ANY_OBJECT = {"type": "object"}


class ChatFormat:
    def __init__(self, request: ChatRequest, prompt: str, config: ServerConfig, is_harmony: bool) -> None:
        self._request = request
        self._prompt = prompt
        self._is_harmony = is_harmony
        self._choice = request.tool_choice or "auto"
        if not request.tools and self._choice not in ("none", "auto"):
            raise RequestError("`tool_choice` asks for a call, but there are no `tools`. Add them.", "tool_choice")
        self._functions = [tool.function for tool in request.tools or () if self._choice != "none"]
        self._schemas = {function.name: _arguments_schema(function) for function in self._functions}
        if isinstance(self._choice, Tool) and (name := self._choice.function.name) not in self._schemas:
            raise RequestError(f"tool_choice names `{name}`, which is not among `tools`. Add it.", "tool_choice")
        self._may_call = bool(self._functions) and self._choice == "auto"
        if self._may_call and not (config.enable_auto_tool_choice or is_harmony):
            raise RequestError(
                'tool_choice "auto" needs a server that was started with --enable-auto-tool-choice and '
                '--tool-call-parser. Without them, use "required", "none" or a named function.',
                "tool_choice",
            )
        self._reasoning = None if is_harmony else REASONING_FORMATS.get(str(config.reasoning_parser))
        self._calls = TOOL_FORMATS[str(config.tool_call_parser)] if self._may_call and not is_harmony else None

    @property
    def shown_tags(self) -> tuple[str, ...]:
        """What the parsers must see, even if it is a special token."""
        if self._is_harmony:
            return harmony.TAGS
        return (self._reasoning.tags if self._reasoning else ()) + (self._calls.shown_tags if self._calls else ())

    @property
    def stop_tags(self) -> tuple[str, ...]:
        return harmony.STOP_TAGS if self._is_harmony else self._calls.stop_tags if self._calls else ()

    def new_parser(self) -> OutputParser:
        outer: Parser | None = ReasoningParser(self._reasoning, self._prompt) if self._reasoning else None
        if self._is_harmony:
            outer = harmony.HarmonyParser(self._schemas, self._prompt)
        form = JSON_LIST if self._choice == "required" else self._calls
        inner: Parser | None = ToolCallParser(form, self._schemas) if form else None
        if isinstance(self._choice, Tool):
            inner = NamedCallParser(self._choice.function.name)
        return OutputParser(outer, inner, only_one_call=self._request.parallel_tool_calls is False)

    def grammar(self) -> Grammar | None:
        content = self._forced_calls() or content_grammar(self._request)
        if content and self._is_harmony:
            content = replace(content, start=f"{harmony.FINAL_HEADER} ({content.start})")
        is_strict = any(function.strict for function in self._functions)
        grammar = self._with_calls(content) if self._may_call and (content or is_strict) else content
        if grammar is None:
            return None
        _check_ending(self._request, grammar)
        if self._is_harmony:
            return harmony.after_analysis(grammar)
        return self._reasoning.before(grammar, self._prompt) if self._reasoning else grammar

    def _forced_calls(self) -> Grammar | None:
        if isinstance(self._choice, Tool):
            return json_grammar(self._schemas[self._choice.function.name], "tools")
        if self._choice == "required":
            start = '"[" call "]"' if self._request.parallel_tool_calls is False else JSON_LIST.calls
            return Grammar(start, JSON_LIST.call_rules(self._schemas), "tools")
        return None

    def _with_calls(self, content: Grammar | None) -> Grammar:
        """Calls in the model's own format, and otherwise `content`, or any text if that is None."""
        schemas = {each.name: self._schemas[each.name] if each.strict else None for each in self._functions}
        if form := self._calls:
            calls = Grammar(form.calls, form.call_rules(schemas), "tools", form.tags)
            free = replace(calls, start=form.calls_in_prose, marker=form.tags[0])
        else:
            calls = Grammar("calls", harmony.call_rules(schemas), "tools")
            free = replace(calls, start=f"calls | {harmony.FINAL_HEADER} TEXT?")
        if content is None:
            return free
        return Grammar(f"{calls.start} | {content.start}", f"{calls.rules}\n{content.rules}", content.field, calls.tags)


def content_grammar(request: GenerationRequest) -> Grammar | None:
    grammars = list(_formats(request))
    if len(grammars) > 1:
        first, second = grammars[0].field, grammars[1].field
        raise RequestError(f"`{first}` and `{second}` each set the reply's form. Send only one.", second)
    if grammars:
        _check_ending(request, grammars[0])
    return grammars[0] if grammars else None


def _check_ending(request: GenerationRequest, grammar: Grammar) -> None:
    for name in ("min_tokens", "ignore_eos"):
        if getattr(request, name):
            raise RequestError(f"`{grammar.field}` decides where the reply ends. Leave out `{name}`.", name)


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


def _arguments_schema(function: Function) -> Json:
    """Models are told of no arguments beyond those listed, so there are none unless the schema says so."""
    schema = function.parameters or {"properties": {}}
    return {**_ANY_OBJECT, **({"additionalProperties": False} if "properties" in schema else {}), **schema}

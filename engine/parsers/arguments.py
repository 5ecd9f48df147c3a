"""Reads the body of one tool call, in each model's syntax, into JSON arguments.

Numbers keep the model's own digits, so that none is rounded on the way.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from stallwatch.engine.parsers.parts import Tools
from stallwatch.engine.structured_output.json_schema import (
    Schema,
    alternatives,
    constants_of,
    is_free_text,
    properties_of,
)

GEMMA_QUOTE = '<|"|>'


class Body(NamedTuple):
    name: str
    arguments: str
    end: int


Reader = Callable[[str, int, str, Tools], Body | None]
"""Takes the text, the body's start in it, and the name that came before it, if any. None: not whole, or not valid."""


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object", type(None): "null"}
_QWEN_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S)
_GLM_PARAMETER = re.compile(r"\s*<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_GEMMA_TOKEN = re.compile(
    r'\s*(?:<\|"\|>(?P<raw>.*?)<\|"\|>|(?P<string>"(?:[^"\\]|\\.)*")|(?P<mark>[][{}:,])|(?P<word>[^][{}:,<"]+))', re.S
)


def is_json_object(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=dict)
    except (msgspec.MsgspecError, RecursionError):
        return False
    return True


def read_json(text: str, start: int, name: str, tools: Tools) -> Body | None:
    """The arguments if the name is known already, and otherwise `{"name": ..., "arguments": ...}`."""
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None
    arguments = text[start:end]
    if not name:
        try:
            call = msgspec.json.decode(arguments, type=_JsonCall)
            name, arguments = call.name, bytes(call.arguments or call.parameters or b"{}").decode()
            if arguments.startswith('"'):  # some models write them as the API does
                arguments = msgspec.json.decode(arguments, type=str)
        except (msgspec.MsgspecError, RecursionError):
            return Body("", "", end)
    return Body(name, arguments, end)


def read_qwen(text: str, start: int, name: str, tools: Tools) -> Body | None:
    pairs, end = _read_pairs(_QWEN_PARAMETER, text, start)
    closing = re.compile(r"\s*</function>").match(text, end)
    return Body(name, _typed_object(pairs, tools[name]), closing.end()) if closing else None


def read_glm(text: str, start: int, name: str, tools: Tools) -> Body | None:
    pairs, end = _read_pairs(_GLM_PARAMETER, text, start)
    is_whole = text[end:].lstrip().startswith("</tool_call>")
    return Body(name, _typed_object(pairs, tools[name]), end) if is_whole else None


def read_gemma(text: str, start: int, name: str, tools: Tools) -> Body | None:
    """JSON with bare keys, and strings between two `GEMMA_QUOTE`s that escape nothing. Commas are optional."""
    pieces: list[str] = []
    depth = 0
    while token := _GEMMA_TOKEN.match(text, start):
        start, mark = token.end(), token["mark"]
        if token["raw"] is not None:
            piece = _quoted(token["raw"])
        elif token["word"]:
            word = token["word"].strip()
            piece = _quoted(word) if text.startswith(":", start) else _PYTHON_CONSTANTS.get(word, word)
        else:
            piece = mark or token["string"]
        if mark == "," or not piece:
            continue
        if pieces and pieces[-1] not in ("{", "[", ": ") and mark not in ("}", "]", ":"):
            pieces.append(", ")
        pieces.append(": " if mark == ":" else piece)
        depth += (mark in ("{", "[")) - (mark in ("}", "]"))
        if depth == 0:
            return Body(name, "".join(pieces), start)
    return None


def _read_pairs(pattern: re.Pattern[str], text: str, start: int) -> tuple[dict[str, str], int]:
    pairs = {}
    while found := pattern.match(text, start):
        pairs[found[1].strip()], start = found[2], found.end()
    return pairs, start


def _typed_object(pairs: dict[str, str], schema: Schema) -> str:
    properties, _ = properties_of(schema) or ({}, [])
    values = {key: _typed(text, alternatives(properties.get(key), schema)) for key, text in pairs.items()}
    return "{" + ", ".join(f"{_quoted(key)}: {value}" for key, value in values.items()) + "}"


def _typed(text: str, options: list[Schema]) -> str:
    """Strings are written bare, so only the schema says whether `12` is one."""
    if any(text in (constants_of(option) or ()) for option in options):
        return _quoted(text)
    try:
        as_json = _as_json(text.strip())
        value = msgspec.json.decode(as_json)
    except (msgspec.MsgspecError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return _quoted(text)
    if isinstance(value, str):
        return _quoted(text) if any(map(is_free_text, options)) else as_json
    return as_json if _allows(options, value) else _quoted(text)


def _as_json(text: str) -> str:
    """Some templates print constants, lists and objects as Python does, and so do their models."""
    if text.startswith(("[", "{")):
        try:
            msgspec.json.decode(text)
        except msgspec.DecodeError:
            return json.dumps(ast.literal_eval(text), ensure_ascii=False)
    return _PYTHON_CONSTANTS.get(text, text)


def _allows(options: Iterable[Schema], value: Any) -> bool:
    name = _TYPE_NAMES[type(value)]
    return any(option.get("type", name) in (name, "integer" if name == "number" else name) for option in options)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""Reads clients' JSON schemas, which may be malformed in any way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_MAX_ALTERNATIVES = 256  # `$ref`s may loop


def enforceable(schema: Any) -> Any:
    """Without `uniqueItems`, which no grammar can express, and formats such as `path`, which only annotate."""
    if isinstance(schema, list):
        return [enforceable(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = {key: value for key, value in schema.items() if key != "uniqueItems"}
    if (name := result.get("format")) not in _ENFORCED_FORMATS:
        result.pop("format", None)
        if version := re.fullmatch(r"uuid([1-8])", str(name)):  # pydantic's UUID4 and the like
            digit = "[0-9a-f]"
            result["pattern"] = f"^{digit}{{8}}-{digit}{{4}}-{version[1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"
    for key, value in result.items():
        if key in _HOLD_SCHEMAS:
            result[key] = enforceable(value)
        elif key in _HOLD_SCHEMAS_BY_NAME and isinstance(value, Mapping):
            result[key] = {name: enforceable(each) for name, each in value.items()}
    return result


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Flattens `$ref`, `anyOf`, `oneOf` and lists of types. A schema that can't be read allows anything."""
    pending, found = [schema], list[Schema]()
    for _ in range(_MAX_ALTERNATIVES):
        each = pending.pop()
        if not isinstance(each, Mapping):
            found.append({})
        elif isinstance(reference := each.get("$ref"), str):
            pending.append(_resolve(reference, root))
        elif isinstance(options := each.get("anyOf") or each.get("oneOf"), list) and options:
            pending += reversed(options)
        elif isinstance(types := each.get("type"), list) and types:
            pending += ({**each, "type": name} for name in reversed(types[:_MAX_ALTERNATIVES]))
        else:
            found.append(each)
        if not pending:
            return found
    return [{}]


def properties_of(schema: Schema) -> tuple[Schema, list[Any]] | None:
    """The properties and the names of the required ones, if the schema is one object that lists them."""
    first, *others = alternatives(schema, schema)
    properties, required = first.get("properties"), first.get("required")
    if others or not isinstance(properties, Mapping):
        return None
    return properties, required if isinstance(required, list) else []


def constants_of(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def is_free_text(schema: Schema) -> bool:
    """Whether one of `alternatives` takes any string."""
    limits = {"enum", "const", "pattern", "format", "minLength", "maxLength", "allOf"}
    return schema.get("type", "string") == "string" and limits.isdisjoint(enforceable(schema))


def _resolve(reference: str, root: Schema) -> Any:
    target: Any = root
    for name in reference.split("/")[1:]:
        target = target.get(name) if isinstance(target, Mapping) else None
    return target

"""Rebuilds dataclasses from JSON, checking every value against its annotation."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, Literal


class RecordError(ValueError):
    """The message says where the data departs from its type."""


def load(kind: Any, data: Any, where: str = "record") -> Any:
    """Unknown fields are passed over and absent ones take their defaults, so records can grow."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else load(arguments[0], data, where)  # all our unions are `X | None`
    if origin is Literal and isinstance(data, str) and data in arguments:
        return data
    if origin is list and isinstance(data, list):
        return [load(arguments[0], item, f"{where}[]") for item in data]
    if origin is dict and isinstance(data, dict):
        return {load(str, key, where): load(arguments[1], item, f"{where}[]") for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        fields = {
            name: load(hint, data[name], f"{where}.{name}") for name, hint in hints_of(kind).items() if name in data
        }
        try:
            return kind(**fields)
        except TypeError:
            raise RecordError(f"{where} lacks a field") from None
    if kind is float and type(data) in (int, float) and abs(data) < 1e30:  # which NaN is not
        return data
    if kind is str and isinstance(data, str):
        return data.encode(errors="replace").decode()  # JSON can hold half a surrogate pair; no output can
    if kind is type(data) and (kind is bool or (kind is int and abs(data) < 1 << 70)):
        return data
    raise RecordError(f"{where} has a value of the wrong kind")


@functools.cache
def hints_of(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)

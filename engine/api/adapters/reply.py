"""What an API has to render: a whole reply, or server-sent events."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod

import msgspec

from stallwatch.engine.api.errors import ApiError
from stallwatch.engine.api.preparation import Prepared
from stallwatch.engine.api.request_stream import Delta
from stallwatch.engine.api.schemas import Json


class Reply(ABC):
    id_prefix: str

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self.id = self.id_prefix + uuid.uuid4().hex

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> Json:
        """Of one delta for each choice."""

    @abstractmethod
    def events(self, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]: ...

    def closing(self, has_failed: bool) -> bytes:
        return b""

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(map(_encode, events))


def _encode(event: Json) -> bytes:
    data = msgspec.json.encode(event)
    if not data.isascii():
        for character in "\x85\u2028\u2029":  # these end a line for clients that split with `str.splitlines`
            data = data.replace(character.encode(), f"\\u{ord(character):04x}".encode())
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + b"data: " + data + b"\n\n"

"""What the front and the ranks say to each other, and the socket that carries it.

    rank:         Hello                Loaded           Fits            Ready    Outputs ...
    front:  Seat         Join    Load          Proceed        Allocate           Submit, Allow, Abort ...

The front answers once every rank has spoken. So a slow rank keeps the others waiting here, asleep and
without a time limit, and never inside a collective, which would spin and then time out.
"""

from __future__ import annotations

import socket
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec
from msgspec import Struct

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.loading.checkpoint import Stored
from stallwatch.engine.models.anatomy import ForeignSpec, ModelSpec
from stallwatch.engine.scheduler.plan import Occupancy, Output, StepPlan, Submit


class Seat(Struct, tag=True):
    """A rank's place among those on its host."""

    local_rank: int
    num_local: int
    store_address: str | None = None
    """Rank 0's address, if the ranks span hosts."""


class Hello(Struct, tag=True):
    """Rank 0's says where the ranks meet."""

    store_path: str = ""
    """A file's, or else the prefix of the keys at `store_port`."""
    ras_port: int = 0
    store_port: int = 0


class Join(Struct, tag=True):
    config: EngineConfig
    spec: ModelSpec | ForeignSpec
    host: Hello


class Load(Struct, tag=True):
    files: dict[str, Stored] | None


class Loaded(Struct, tag=True):
    vocab_size: int
    max_len: int


class Proceed(Struct, tag=True):
    pass


class Fits(Struct, tag=True):
    num_pages: int


class Allocate(Struct, tag=True):
    num_pages: int


class Ready(Struct, tag=True):
    hardware: str


class Abort(Struct, tag=True):
    request_id: int


class Allow(Struct, tag=True):
    """The tokens that may come next in a request that follows a grammar."""

    request_id: int
    mask: bytes


class Outputs(Struct, tag=True):
    items: list[Output]
    occupancy: Occupancy


class Failed(Struct, tag=True):
    message: str
    traceback: str | None
    """None for a `SetupError`, whose message says it all."""


_StartUp = Seat | Hello | Join | Load | Loaded | Proceed | Fits | Allocate | Ready
Message = _StartUp | Submit | Allow | Abort | StepPlan | Outputs | Failed
Expected = TypeVar("Expected")
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def listen_on(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


class Link:
    """Raises EOFError or OSError once the other end is gone."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Message) -> None:
        self.connection.send_bytes(msgspec.msgpack.encode(message))

    def receive(self) -> Message:
        return _decoder.decode(self.connection.recv_bytes())

    def expect(self, kind: type[Expected]) -> Expected:
        message = self.receive()
        assert isinstance(message, kind), f"expected {kind.__name__}, got {type(message).__name__}"
        return message

    def receive_all(self, wait: bool) -> list[Message]:
        messages = [self.receive()] if wait else []
        while self.connection.poll():
            messages.append(self.receive())
        return messages

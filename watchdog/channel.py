"""The watchdog's end of the heartbeat channel: a Unix socket in a folder that only this user can enter."""

from __future__ import annotations

import contextlib
import json
import math
import selectors
import shutil
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from stallwatch.watchdog.heartbeat import MAX_MESSAGE_BYTES, peer_pid
from stallwatch.watchdog.progress import Failure

_MAX_FOLDER_LENGTH = 70  # a socket's whole path must fit in 108 bytes
_MAX_MESSAGES_A_TURN = 64  # so that one flooding sender can't starve the others
_MAX_STAGES = 16
_NONE = type(None)


@dataclass(frozen=True)
class StageCount:
    name: str
    done: float = 0
    total: float | None = None
    unit: str = ""


@dataclass(frozen=True)
class Outpost:
    """A host with ranks, and where its agent listens. Ranks are numbered host by host."""

    name: str
    address: str
    port: int
    num_ranks: int


@dataclass(frozen=True)
class Heartbeat:
    """A process's whole state. Only a rise of `work` is progress."""

    work: int = 0
    stages: list[StageCount] = field(default_factory=list)
    role: str = "process"
    rank: int | None = None
    facts: dict[str, str] = field(default_factory=dict)
    # The rest comes from the front.
    rank_pids: list[int] = field(default_factory=list)
    answers_http: bool = False
    has_requests: bool = False
    stopping: bool = False
    failure: Failure | None = None
    outposts: list[Outpost] = field(default_factory=list)
    secret: str = field(default="", repr=False)


class Channel:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        self._folder = tempfile.mkdtemp(
            prefix="stallwatch-", dir=parent if len(parent) < _MAX_FOLDER_LENGTH else "/tmp"
        )
        self.address = str(Path(self._folder, "heartbeat"))
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._connections: dict[int, socket.socket] = {}

    def receive(self, timeout_s: float) -> list[tuple[int, Heartbeat]]:
        """Heartbeats with their senders' pids, which the kernel vouches for. Garbage is dropped."""
        heard: list[tuple[int, Heartbeat]] = []
        for key, _ in self._selector.select(timeout_s):
            if key.fileobj is self._listener:
                self._accept()
            else:
                messages = self._read(cast(socket.socket, key.fileobj), key.data)
                heard += [(key.data, beat) for beat in map(parse_heartbeat, messages) if beat]
        return heard

    def tell(self, pid: int, message: bytes) -> bool:
        with contextlib.suppress(KeyError, OSError):
            self._connections[pid].send(message, socket.MSG_NOSIGNAL)
            return True
        return False

    def close(self, keep_folder: bool = False) -> None:
        for key in list(self._selector.get_map().values()):
            cast(socket.socket, key.fileobj).close()
        self._selector.close()
        if not keep_folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            pid = peer_pid(connection)
            self._connections[pid] = connection
            self._selector.register(connection, selectors.EVENT_READ, pid)

    def _read(self, connection: socket.socket, pid: int) -> list[bytes]:
        messages: list[bytes] = []
        while len(messages) < _MAX_MESSAGES_A_TURN:
            try:
                message = connection.recv(MAX_MESSAGE_BYTES)
            except BlockingIOError:
                break
            except ConnectionResetError:  # it left notices unread; its last words are still to come
                continue
            if not message:
                self._selector.unregister(connection)
                connection.close()
                self._connections.pop(pid, None)
                break
            messages.append(message)
        return messages


def parse_heartbeat(message: bytes) -> Heartbeat | None:
    try:
        return heartbeat_from(json.loads(message))
    except (RecursionError, ValueError):
        return None


def heartbeat_from(raw: Any) -> Heartbeat | None:
    try:
        _only(raw, dict)
        failure = _only(raw.get("failure"), dict, _NONE)
        return Heartbeat(
            work=_only(raw["work"], int),
            stages=[_parse_stage(each) for each in _only(raw["stages"], list)[-_MAX_STAGES:]],
            role=_only(raw.get("role", "process"), str)[:40],
            rank=_only(raw.get("rank"), int, _NONE),
            facts={name: _only(value, str) for name, value in _only(raw.get("facts", {}), dict).items()},
            rank_pids=[_only(pid, int) for pid in _only(raw.get("rank_pids", []), list)],
            answers_http=bool(raw.get("answers_http")),
            has_requests=bool(raw.get("has_requests")),
            stopping=bool(raw.get("stopping")),
            failure=_parse_failure(failure) if failure else None,
            outposts=[_parse_outpost(each) for each in _only(raw.get("outposts", []), list)],
            secret=_only(raw.get("secret", ""), str),
        )
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError):
        return None


def _parse_stage(raw: Any) -> StageCount:
    total = None if raw["total"] is None else _finite(raw["total"])
    return StageCount(_only(raw["name"], str)[:40], _finite(raw["done"]), total, _only(raw["unit"], str)[:20])


def _parse_outpost(raw: Any) -> Outpost:
    port, num_ranks = _only(raw["port"], int), _only(raw["num_ranks"], int)
    return Outpost(_only(raw["name"], str), _only(raw["address"], str), port, num_ranks)


def _parse_failure(raw: dict[str, Any]) -> Failure:
    return Failure(
        message=_only(raw["message"], str),
        traceback=_only(raw.get("traceback", ""), str),
        rank=_only(raw.get("rank"), int, _NONE),
        exit_code=_only(raw.get("exit_code"), int, _NONE),
        is_bad_input=bool(raw.get("is_bad_input")),
    )


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return cast(float, value)


def _only(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(value)
    return value

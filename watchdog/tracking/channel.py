"""The watchdog's end of the heartbeat channel: a Unix socket in a folder that only this user can enter."""

from __future__ import annotations

import contextlib
import selectors
import shutil
import socket
import tempfile
from pathlib import Path
from typing import cast

from stallwatch.watchdog.heartbeat import MAX_MESSAGE_BYTES, peer_pid
from stallwatch.watchdog.tracking.beats import Heartbeat, parse_heartbeat

_MAX_FOLDER_LENGTH = 70  # a socket's whole path must fit in 108 bytes
_MAX_MESSAGES_A_TURN = 64  # so that one flooding sender can't starve the others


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

"""A process's TCP connections, with the kernel's count of bytes received.

No /proc counter includes `recv`, so this is the only way to see a download move from outside.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from stallwatch.probes.deadline import Unavailable

# From linux/netlink.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_INET_DIAG_INFO = 2
_STATES = {1: "established", 2: "connecting", 8: "closed by peer"}
_HEADER = struct.Struct("=IHHII")
_DIAG_MESSAGE = struct.Struct("=BB2x2x2s16x16s12x16xI")  # family, state, peer's port and address, inode
_BYTES_RECEIVED_AT = 128


@dataclass(frozen=True)
class Connection:
    inode: int
    peer: str
    state: str
    bytes_received: int | None


def tcp_connections(pids: Collection[int]) -> list[Connection]:
    inodes = {inode for pid in pids for inode in _socket_inodes(pid)}
    try:
        found = [each for family in (socket.AF_INET, socket.AF_INET6) for each in _dump(family)]
    except OSError as error:
        raise Unavailable(f"the kernel offers no sock_diag ({error})") from None
    return [connection for connection in found if connection.inode in inodes]


def _socket_inodes(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := str(fd.readlink())).startswith("socket:["):
                    yield int(target[8:-1])


def _dump(family: int) -> Iterator[Connection]:
    states = sum(1 << state for state in _STATES)
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.settimeout(1)
        netlink.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            data, at = netlink.recv(1 << 16), 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind == _NLMSG_ERROR and family == socket.AF_INET:
                    raise OSError("request refused")
                if kind in (_NLMSG_DONE, _NLMSG_ERROR):  # a kernel may lack IPv6
                    return
                yield _parse(data[at + _HEADER.size : at + length])
                at += _aligned(length)


def _parse(message: bytes) -> Connection:
    family, state, port, address, inode = _DIAG_MESSAGE.unpack_from(message)
    host = socket.inet_ntoa(address[:4]) if family == socket.AF_INET else f"[{socket.inet_ntop(family, address)}]"
    received, at = None, _DIAG_MESSAGE.size
    while at < len(message):
        length, kind = struct.unpack_from("=HH", message, at)
        if kind == _INET_DIAG_INFO and length >= 4 + _BYTES_RECEIVED_AT + 8:
            (received,) = struct.unpack_from("=Q", message, at + 4 + _BYTES_RECEIVED_AT)
        at += _aligned(max(length, 4))
    return Connection(inode, f"{host}:{int.from_bytes(port, 'big')}", _STATES.get(state, str(state)), received)


def _aligned(length: int) -> int:
    return (length + 3) & ~3

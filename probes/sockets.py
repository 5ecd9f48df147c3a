"""A process's TCP sockets, with the kernel's count of bytes received.

No /proc counter includes `recv`, so this is the only way to see a download move from outside.
"""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from stallwatch.probes import procfs
from stallwatch.probes.deadline import run_in_daemon_thread

# From linux/netlink.h, inet_diag.h, tcp.h and sched.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_INET_DIAG_INFO = 2
_CLONE_NEWNET = 0x40000000
_STATES = {1: "established", 2: "connecting", 8: "closed by peer", 10: "listening"}
_HEADER = struct.Struct("=IHHII")
_DIAG_MESSAGE = struct.Struct("=BBBB2s2s16s16s12x16xI")  # family, state, timer, its count, ports, addresses, inode
_RESEND_TIMER = 1
_BYTES_RECEIVED_AT = 128


@dataclass(frozen=True)
class Connection:
    inode: int
    peer: str
    state: str
    bytes_received: int | None
    local_port: int = 0
    local_host: str = ""
    resends: int = 0
    """How often the oldest data that the peer hasn't acknowledged was sent again."""


def tcp_sockets(pids: Collection[int]) -> dict[int, list[Connection]]:
    """Each process's own, from within its network namespace."""
    by_namespace: dict[str | None, list[Connection]] = {}
    found = {}
    for pid in pids:
        namespace = procfs.namespace_of(pid, "net")
        if namespace not in by_namespace:
            by_namespace[namespace] = _all_sockets(pid)
        files = set(procfs.open_files(pid).values())
        found[pid] = [each for each in by_namespace[namespace] if f"socket:[{each.inode}]" in files]
    return found


def is_own_address(host: str) -> bool:
    """Only this host's addresses can be bound."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return True
    return False


def socket_beside(pid: int, family: int, kind: int, protocol: int = 0) -> socket.socket:
    """A new socket in the process's network namespace. Entering another one takes CAP_SYS_ADMIN."""

    def enter_and_open() -> socket.socket:
        with Path(f"/proc/{pid}/ns/net").open() as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
                raise PermissionError("the network namespace can't be entered")
        return socket.socket(family, kind, protocol)

    if procfs.namespace_of(pid, "net") in (None, procfs.namespace_of("self", "net")):
        return socket.socket(family, kind, protocol)
    return run_in_daemon_thread(enter_and_open).result()  # only that thread moves, and it ends at once


def _all_sockets(pid: int) -> list[Connection]:
    with (
        contextlib.suppress(OSError),
        socket_beside(pid, socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link,
    ):
        link.settimeout(1)
        return [each for family in (socket.AF_INET, socket.AF_INET6) for each in _dump(link, family)]
    return [*_listed_in_proc(pid, "tcp"), *_listed_in_proc(pid, "tcp6")]


def _listed_in_proc(pid: int, table: str) -> Iterator[Connection]:
    """All but the byte counts, for where there is no sock_diag."""
    for _, local, remote, state, *rest in map(str.split, procfs.text(f"/proc/{pid}/net/{table}").splitlines()[1:]):
        if int(state, 16) in _STATES:
            host, port = _from_hex(local)
            yield Connection(int(rest[5]), _address(*_from_hex(remote)), _STATES[int(state, 16)], None, port, host)


def _from_hex(address: str) -> tuple[str, int]:
    words, _, port = address.partition(":")
    packed = b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
    return _host(packed), int(port, 16)


def _dump(link: socket.socket, family: int) -> Iterator[Connection]:
    states = sum(1 << state for state in _STATES)
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    link.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
    while True:
        data, at = link.recv(1 << 16), 0
        while at < len(data):
            length, kind, *_ = _HEADER.unpack_from(data, at)
            if kind == _NLMSG_ERROR and family == socket.AF_INET:
                raise OSError("request refused")
            if kind in (_NLMSG_DONE, _NLMSG_ERROR):  # a kernel may lack IPv6
                return
            yield _parse(data[at + _HEADER.size : at + length])
            at += _aligned(length)


def _parse(message: bytes) -> Connection:
    family, state, timer, count, local_port, port, *addresses, inode = _DIAG_MESSAGE.unpack_from(message)
    local_host, host = (_host(each[:4] if family == socket.AF_INET else each) for each in addresses)
    peer = _address(host, int.from_bytes(port, "big"))
    received, at = None, _DIAG_MESSAGE.size
    while at < len(message):
        length, kind = struct.unpack_from("=HH", message, at)
        if kind == _INET_DIAG_INFO and length >= 4 + _BYTES_RECEIVED_AT + 8:
            (received,) = struct.unpack_from("=Q", message, at + 4 + _BYTES_RECEIVED_AT)
        at += _aligned(max(length, 4))
    own_port, resends = int.from_bytes(local_port, "big"), count if timer == _RESEND_TIMER else 0
    return Connection(inode, peer, _STATES.get(state, str(state)), received, own_port, local_host, resends)


def _host(packed: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _aligned(length: int) -> int:
    return (length + 3) & ~3

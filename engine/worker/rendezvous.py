"""How the ranks find each other."""

from __future__ import annotations

import os
import secrets
import socket

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from stallwatch.engine.distributed import LOOPBACK
from stallwatch.engine.worker.messages import Hello, listen_on


class Rendezvous:
    """The store at which the ranks find each other. `address` is rank 0's, if they span hosts.

    On one host it is a file in memory, which leaves nothing behind. torch's TCPStore asks DNS for the
    name of even a loopback address, and waits for a resolver that is down.
    """

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._listener: socket.socket | None = None

    def open(self) -> Hello:
        """Rank 0's part. It also finds a free port for NCCL's RAS service."""
        with listen_on(LOOPBACK) as probe:
            ras_port = probe.getsockname()[1]
        if self._address is None:
            return Hello(f"/proc/{os.getpid()}/fd/{os.memfd_create('stallwatch-store')}", ras_port)
        self._listener = listen_on(self._address)
        return Hello(secrets.token_hex(16), ras_port, self._listener.getsockname()[1])

    def join(self, host: Hello, size: int) -> Store:
        if self._address is None:
            return FileStore(host.store_path, size)
        os.environ.setdefault("RES_OPTIONS", "timeout:1 attempts:1")
        fd = self._listener.detach() if self._listener else None
        store = TCPStore(
            self._address, host.store_port, size, is_master=fd is not None, wait_for_workers=False, master_listen_fd=fd
        )
        return PrefixStore(host.store_path, store)

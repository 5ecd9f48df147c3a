"""Carries lines of text between the hosts of a check, through torch.distributed's store. It reads none of them."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from .reporting import Params, Reporter

NO_TIMEOUT = timedelta(days=1)  # the watchdog decides when it has been too long
_POLL_S = 0.1
_PING_EVERY_S = 2
_MAX_BACKLOG = 10_000


def relay(params: Params, reporter: Reporter) -> None:
    listener = _listen(params["address"], params["port"]) if params["is_host"] else None
    reporter.require("torch")
    import torch.distributed as dist

    address = params["address"]
    if listener is None:
        _wait_for_port(address, params["port"], reporter)
    elif ipaddress.ip_address(listener.getsockname()[0]).is_unspecified:
        address = "127.0.0.1"
    whole = dist.TCPStore(  # type: ignore[attr-defined]
        address,
        params["port"],
        is_master=listener is not None,
        timeout=NO_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener else None,
    )
    # torchrun's store outlives a check, so each has a name of its own.
    number = whole.add(f"stallwatch/checks-of-{params['node']}", 1)
    reporter.send(prefix=f"stallwatch/{number}")
    _exchange(dist.PrefixStore(f"stallwatch/{number}", whole), params, reporter)  # type: ignore[attr-defined]


def _listen(address: str, port: int) -> socket.socket:
    """On that address alone, if it is one of ours. A name may mean another address to the other hosts."""
    with contextlib.suppress(ValueError, OSError):
        family = socket.AF_INET if ipaddress.ip_address(address).version == 4 else socket.AF_INET6
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    return socket.create_server(("", port), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)


def _wait_for_port(address: str, port: int, reporter: Reporter) -> None:
    """torch would retry ever more slowly, and not say why."""
    while True:
        try:
            return socket.create_connection((address, port), timeout=3).close()
        except OSError as error:
            reporter.send(obstacle=error.strerror or str(error), is_dns_error=isinstance(error, socket.gaierror))
            time.sleep(0.3)


def _exchange(store: Any, params: Params, reporter: Reporter) -> None:
    """Lines are numbered in one sequence. A host that dies between taking a number and using it holds up nobody."""
    num_sent = num_known = 0
    awaited: list[int] = []
    pinged_at = 0.0
    while True:
        lines = Path(params["folder"], "outbox").read_text().split("\n")[num_sent:-1]
        num_sent += len(lines)
        if time.monotonic() - pinged_at >= _PING_EVERY_S:
            lines, pinged_at = [*lines, params["ping"]], time.monotonic()
        for line in lines:
            store.set(f"line-{store.add('count', 1)}", line)
        count = min(store.add("count", 0), num_known + _MAX_BACKLOG)
        awaited, num_known = [*awaited, *range(num_known + 1, count + 1)], count
        for number in [each for each in awaited if store.check([f"line-{each}"])]:
            awaited.remove(number)
            reporter.send(line=store.get(f"line-{number}").decode(errors="replace"))
        time.sleep(_POLL_S)

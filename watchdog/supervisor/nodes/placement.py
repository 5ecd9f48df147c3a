"""How many nodes a command is meant for, and whether this one is the head."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from stallwatch.probes.deadline import ProbeGroup
from stallwatch.probes.sockets import is_own_address
from stallwatch.watchdog.model.options import HeadAddress, OptionError

_NUM_NODES_FLAG = re.compile(r"--(?:nnodes|num[-_]machines|num[-_]nodes)[= ](\d{1,5})\b")
_NUM_NODES_VARIABLES = ("PET_NNODES", "LWS_GROUP_SIZE", "SLURM_STEP_NUM_NODES")
_SEVERAL_NODES = re.compile(r"vllm.* --headless\b|--data[-_]parallel[-_]address|\bray start\b")
_RESOLVE_S = 10


def stated_num_nodes(command: Sequence[str], environment: Mapping[str, str]) -> int | None:
    """The command knows better than the scheduler."""
    values = [*_NUM_NODES_FLAG.findall(" ".join(command)), *(environment.get(v, "") for v in _NUM_NODES_VARIABLES)]
    return next((int(each) for each in values if re.fullmatch(r"[0-9]{1,5}", each)), None)


def spans_nodes(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    return (stated_num_nodes(command, environment) or 1) > 1 or bool(_SEVERAL_NODES.search(" ".join(command)))


def is_this_node(head: HeadAddress) -> bool:
    """A pod's name may not be in DNS yet, but begins with its host name."""
    own = socket.gethostname().lower()
    if f"{head.host}.".startswith(f"{own}.") or f"{own}.".startswith(f"{head.host}."):
        return True
    return bool(ProbeGroup(_RESOLVE_S).start("", lambda: is_own_address(head.host))())


def listen_at(head: HeadAddress) -> socket.socket:
    """For a name, on every interface: on its own host it often resolves to loopback."""
    try:
        host, is_ipv6 = head.host, ipaddress.ip_address(head.host).version == 6
    except ValueError:
        host, is_ipv6 = ("127.0.0.1", False) if head.host == "localhost" else ("", socket.has_dualstack_ipv6())
    try:
        family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
        return socket.create_server((host, head.port), family=family, dualstack_ipv6=is_ipv6)
    except OSError as error:
        raise OptionError(f"This node is the head, and can't listen at {head} ({error}). Use another port.") from None

"""What the hosts of a check say of themselves, and what follows from that alone. Every host works out the same."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stallwatch.probes.deadline import ProbeGroup
from stallwatch.probes.host import Host
from stallwatch.watchdog.checks.cluster import Cluster
from stallwatch.watchdog.diagnosis.causes.network import INTERFACE_VARIABLES, unfit_interface_settings
from stallwatch.watchdog.model.differences import configuration_of, differences
from stallwatch.watchdog.model.evidence import Evidence
from stallwatch.watchdog.model.report import Check, Fix
from stallwatch.watchdog.redaction.redact import redact_for
from stallwatch.watchdog.trials.candidates import interface_fix, is_plain_name

_LOOKUP_S = 3
_BY_NODE = "/"  # joins the hosts' own names for an interface, and can't be part of one


@dataclass(frozen=True)
class Node:
    number: int
    name: str
    num_ranks: int
    num_gpus: int
    wants_collectives: bool = True
    addresses: dict[str, str] = field(default_factory=dict)
    toward_master: str | None = None
    """The interface through which node 0 is reached."""
    advertised: dict[str, str] = field(default_factory=dict)
    """For gloo and NCCL: the address to which it has the others connect."""
    invalid_settings: dict[str, str] = field(default_factory=dict)
    configuration: dict[str, str] = field(default_factory=dict)
    """Versions and settings that should be the same on all hosts."""

    def __str__(self) -> str:
        return f"node {self.number} ({self.name})"

    def interface_of(self, address: str | None) -> str | None:
        return next((name for name, own in self.addresses.items() if own.partition("/")[0] == address), None)

    def with_interface(self, address: str) -> str:
        return f"{address} ({self.interface_of(address) or 'on no usable interface'})"


def describe_this_node(node: Node, cluster: Cluster, evidence: Evidence) -> Node:
    host, probes = evidence.host or Host(), ProbeGroup(_LOOKUP_S)
    source = probes.start("", lambda: _source_toward(cluster.address, cluster.port))
    by_name = probes.start("", lambda: str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    addresses = {name: own for name, own in (host.addresses or {}).items() if is_plain_name(name)}
    plain = {name: own.partition("/")[0] for name, own in addresses.items()}
    gloo, nccl = map(evidence.variable, INTERFACE_VARIABLES)
    advertised = {"gloo": plain.get(gloo.partition(",")[0]) if gloo else by_name() or "127.0.0.1"}
    advertised["NCCL"] = plain.get(_nccl_choice(list(plain), nccl)) if node.num_gpus else None
    node = replace(
        node,
        addresses=addresses,
        advertised={library: address for library, address in advertised.items() if address},
        invalid_settings=unfit_interface_settings(evidence),
        configuration=configuration_of(evidence),
    )
    return redact_for(replace(node, toward_master=node.interface_of(source())))


def _source_toward(address: str, port: int) -> str:
    family, *_, target = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # this only picks the route; nothing is sent
        return str(probe.getsockname()[0])


def _nccl_choice(names: Sequence[str], setting: str | None) -> str:
    if not setting:
        return min(names, key=lambda name: (not name.startswith("ib"), name == "lo", "docker" in name), default="")
    listed, is_exact = tuple(setting.lstrip("^=").split(",")), setting.lstrip("^").startswith("=")
    fitting = (n for n in names if (n in listed if is_exact else n.startswith(listed)) != setting.startswith("^"))
    return next(fitting, "")


def compare(nodes: Sequence[Node]) -> Check:
    if found := differences({f"node {node.number}": node.configuration for node in nodes}):
        return Check("hosts-alike", "warn", " ".join(found))
    return Check("hosts-alike", "pass", "Versions and NCCL's settings are the same.")


def interface_fixes(nodes: Sequence[Node], variables: Sequence[str]) -> list[Fix]:
    """The way to node 0 first, then each subnet that all hosts are on, then each name that all have."""
    by_subnet = [_by_subnet(node.addresses) for node in nodes]
    choices = [
        *(tuple(each.get(subnet) for each in by_subnet) for subnet in by_subnet[0]),
        *(tuple(name if name in node.addresses else None for node in nodes) for name in nodes[0].addresses),
    ]

    def is_between_hosts(names: tuple[str | None, ...]) -> bool:
        """Loopback and Docker's bridge have one address everywhere."""
        return len({node.addresses.get(name or "") for node, name in zip(nodes, names, strict=True)}) > 1

    fixes = []
    for names in dict.fromkeys([tuple(node.toward_master for node in nodes), *filter(is_between_hosts, choices)]):
        plain = [name for name in names if name and is_plain_name(name)]
        if len(plain) == len(nodes) and (set(plain) == {"lo"} or "lo" not in plain):
            each = ", ".join(f"{name} on node {node.number}" for node, name in zip(nodes, plain, strict=True))
            where, value = (plain[0],) * 2 if len(set(plain)) == 1 else (each, _BY_NODE.join(plain))
            fixes.append(
                Fix(
                    f"Connect the ranks over {where}. It is free.",
                    dict.fromkeys(variables, value),
                    remedy_ids=["interface"],
                )
            )
    return fixes


def for_node(fix: Fix, node: Node) -> Fix:
    """With this host's own name for the interface."""
    env = dict(fix.env)
    for variable in INTERFACE_VARIABLES:
        if names := [name for name in (env.get(variable) or "").split(_BY_NODE) if name]:
            env |= interface_fix(names[node.number % len(names)], [variable], list(node.addresses)).env
    return replace(fix, env=env)


def _by_subnet(addresses: Mapping[str, str]) -> dict[object, str]:
    found: dict[object, str] = {}
    for name, address in addresses.items():
        with contextlib.suppress(ValueError):
            found.setdefault(ipaddress.ip_interface(address).network, name)
    return found

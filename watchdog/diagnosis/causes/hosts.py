"""What only the evidence of several hosts together can show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from stallwatch.watchdog.diagnosis.causes.cause import Cause, Match
from stallwatch.watchdog.diagnosis.causes.remedy import RESTART, Remedy
from stallwatch.watchdog.logs.parsed_log import ParsedLog
from stallwatch.watchdog.model.evidence import Evidence, Process, Site
from stallwatch.watchdog.wait_graph.processes import uses_nccl

_MIN_RETRANSMITS = 3  # each wait is twice the one before, so this is well over a second
_CONNECT_ERROR = re.compile(r"(?i)connect.{0,300}(?:unreachable|no route|timed out|timeout)")
_ADDRESS = re.compile(r"(?:\d{1,3}\.){3}\d{1,3}")


def _unreachable(evidence: Evidence, log: ParsedLog) -> Match | None:
    """A host that had been heard has sent nothing for some seconds, not even its kernel's acknowledgements."""
    lost = [site for site in evidence.sites if site.silent_s is not None]
    if not lost:
        return None
    facts = [f"Nothing has come from {each.name} ({each.address}) for {each.silent_s:.0f} s." for each in lost[:3]]
    facts.append(f"{len(evidence.sites) - len(lost)} of {len(evidence.sites)} hosts answer, the watchdog's included.")
    ranks = _ranks_on(evidence, lost)
    who = f"Host {lost[0].name}" + (f" and {len(lost) - 1} more don't" if len(lost) > 1 else " doesn't")
    return Match("confirmed", facts, f"{who} answer: it is down, or the link to it is cut.", ranks)


host_unreachable = Cause(
    "host-unreachable",
    "A host of the job no longer answers: it is down, or the link to it is cut.",
    [Remedy("Check that host's power, link and firewall. If it is back soon, the job goes on."), RESTART],
    ["firewall-or-route", "process-stopped"],
    note="If every other host is silent at once, suspect the watchdog's own.",
    verdict="stalled",
    action="replace-host",
    inspect=_unreachable,
)


def advertises_loopback(evidence: Evidence) -> Match | None:
    if evidence.condition not in ("silent", "dead") or evidence.stage not in ("rendezvous", "comm_init"):
        return None
    if len({rank.member.host for rank in evidence.workers}) < 2:
        return None
    wrong = [
        (site, site.host.name_resolves_to)
        for site, own in evidence.by_site()
        if site.host and str(site.host.name_resolves_to).startswith("127.") and _leaves_gloo_to_choose(own)
    ]
    if not wrong:
        return None
    facts = [f"The name of {site.name} resolves to {address} there (/etc/hosts)." for site, address in wrong[:3]]
    summary = f"On {wrong[0][0].name}, gloo advertises {wrong[0][1]}, which no other host can reach."
    remedies = [_interface_remedy(evidence, "GLOO_SOCKET_IFNAME"), Remedy("Or correct that host's /etc/hosts.")]
    return Match("likely", facts, summary, _ranks_on(evidence, [site for site, _ in wrong]), remedies)


def _leaves_gloo_to_choose(own: Evidence) -> bool:
    may_use_gloo = any(rank.member.facts.get("backend") != "nccl" for rank in own.workers)
    return may_use_gloo and not own.variable("GLOO_SOCKET_IFNAME")


def broken_path(evidence: Evidence) -> Match | None:
    owners = _owners(evidence)
    tries = [
        (rank, address, owners[address], fact)
        for rank, address, fact in _failed_connections(evidence)
        if address in owners and owners[address].name != rank.member.host and owners[address].silent_s is None
    ]
    if not tries:
        return None
    facts = list(dict.fromkeys(fact for *_, fact in tries))[:3]
    if misrouted := [(site, address) for _, address, site, _ in tries if site.address not in (None, address)]:
        site, address = misrouted[0]
        summary = f"The ranks on {site.name} listen on {_with_interface(site, address)}, which others can't reach."
        facts.append(f"Host {site.name} does answer at {_with_interface(site, site.address)}.")
        variable = "NCCL_SOCKET_IFNAME" if uses_nccl(tries[0][0]) else "GLOO_SOCKET_IFNAME"
        culprits = _ranks_on(evidence, [site for site, _ in misrouted])
        return Match("likely", facts, summary, culprits, [_interface_remedy(evidence, variable)])
    # Either end may drop the packets. Only a host that is part of more broken paths than any other stands out.
    paths = {frozenset((rank.member.host, site.name)) for rank, _, site, _ in tries}
    ends = Counter(host for path in paths for host in path)
    suspects = [site for site in evidence.sites if ends[site.name] == max(ends.values())]
    where = " and ".join(site.name for site in suspects[:2]) + " and its peers" * (len(suspects) == 1)
    remedy = Remedy("Open the firewall or security group between them for all TCP ports, or use host networking.")
    summary = f"The ranks' packets are dropped between {where}, though the hosts are up."
    return Match("likely", facts, summary, _ranks_on(evidence, suspects), [remedy])


def _failed_connections(evidence: Evidence) -> Iterator[tuple[Process, str, str]]:
    """A rank, the address that it can't reach, and how that shows."""
    failure = evidence.failure
    for rank in evidence.workers if evidence.condition in ("silent", "dead") else []:
        for each in rank.sockets or []:
            address = each.peer.rpartition(":")[0].strip("[]").removeprefix("::ffff:")
            if each.state == "connecting":
                yield rank, address, f"{rank.name} gets no answer from {each.peer} (SYN_SENT)."
            elif each.resends >= _MIN_RETRANSMITS:
                yield rank, address, f"{rank.name} has sent the same data to {each.peer} again and again."
        if failure and failure.rank == rank.member.rank and _CONNECT_ERROR.search(failure.message):
            for address in _ADDRESS.findall(failure.message):
                yield rank, address, f"{rank.name} failed to connect to {address}."


def _owners(evidence: Evidence) -> dict[str | None, Site]:
    """Loopback and Docker's bridge have one address everywhere, and so no owner."""
    claims = [(address, site) for site in evidence.sites for address in _interfaces(site)]
    counts = Counter(address for address, _ in claims)
    return {address: site for address, site in claims if counts[address] == 1}


def _interfaces(site: Site) -> dict[str | None, str]:
    """By address."""
    return {own.partition("/")[0]: name for name, own in ((site.host and site.host.addresses) or {}).items()}


def _with_interface(site: Site, address: str | None) -> str:
    return f"{address} ({_interfaces(site).get(address, 'its interface is unknown')})"


def _interface_remedy(evidence: Evidence, variable: str) -> Remedy:
    working = {site.name: _interfaces(site).get(site.address) for site in evidence.sites}
    if None in working.values():
        return Remedy(f"Set {variable} on each host to the interface that reaches the others. It is free.")
    if len(set(working.values())) == 1 and not evidence.variable(variable):
        name = next(iter(working.values()))
        return Remedy(
            "Use the interface on which the hosts reach each other. It is free.", f"{variable}={name}", "interface"
        )
    each = ", ".join(f"{name} on {host}" for host, name in list(working.items())[:4])
    return Remedy(f"Before `ray start`, set {variable} to the interface that reaches the others: {each}.")


def _ranks_on(evidence: Evidence, sites: list[Site]) -> list[Process]:
    hosts = {site.name for site in sites}
    return [rank for rank in evidence.workers if rank.member.host in hosts]

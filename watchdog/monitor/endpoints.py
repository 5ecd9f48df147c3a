"""Where a wrapped job may be asked over HTTP. A stray request can upset a rendezvous, so few ports qualify."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import urlsplit

from stallwatch.probes.http import url_for
from stallwatch.probes.sockets import is_own_address
from stallwatch.watchdog.engines.frames import wait_in
from stallwatch.watchdog.engines.profile import EngineProfile, Wait
from stallwatch.watchdog.model.evidence import Evidence, Process
from stallwatch.watchdog.monitor.sampler import Sample
from stallwatch.watchdog.wait_graph.processes import takes_requests

_PORT_FLAG = re.compile(r"\s(?:--port[= ]|-p )(\d{1,5})\b")


@dataclass(frozen=True)
class Endpoint:
    url: str
    """Without a path."""
    port: int
    pid: int


def find_endpoints(sample: Sample, profile: EngineProfile, logged_ports: Collection[int]) -> list[Endpoint]:
    """Only listeners in the job's own tree: a stale server on the same port would pass any health check."""
    environments = [node.environment for node in sample.nodes]
    commands = " ".join(node.command for node in sample.nodes)
    named = [*_PORT_FLAG.findall(commands), *(each.get("PORT", "") for each in environments)]
    wanted = {*logged_ports, *(int(port) for port in named if port.isdecimal()), profile.default_port}
    rendezvous = {each.get("MASTER_PORT") for each in environments}
    scheme = "https" if re.search(r"--ssl[-_]certfile", commands) else "http"
    listeners = [(each, own) for each, own in sample.listeners if str(own.local_port) not in rendezvous]
    chosen = [(each, own) for each, own in listeners if own.local_port in wanted]
    if not chosen and profile.default_port is None:
        chosen = [(each, own) for each, own in listeners if _is_a_server(each, sample)]
    endpoints = {
        own.local_port: Endpoint(url_for(own.local_host, own.local_port, scheme), own.local_port, each.member.pid or 0)
        for each, own in reversed(chosen)  # forked children inherit their parent's listener
    }
    return list(endpoints.values())


def named_endpoint(sample: Sample, ready_url: str) -> list[Endpoint]:
    """On another host it is taken on trust."""
    parts = urlsplit(ready_url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    owners = [each.member.pid or 0 for each, own in sample.listeners if own.local_port == port]
    if not owners and not is_own_address(parts.hostname or ""):
        owners = [node.pid for node in sample.nodes]
    return [Endpoint(f"{parts.scheme}://{parts.netloc}", port, pid) for pid in owners[:1]]


def count_clients(sample: Sample, endpoint: Endpoint) -> int:
    sockets = (own for each in sample.processes for own in each.sockets or [])
    return sum(own.state == "established" and own.local_port == endpoint.port for own in sockets)


def _is_a_server(process: Process, sample: Sample) -> bool:
    """A training job may have a thread that serves its metrics, and its ranks listen for each other."""
    if any(node.has_collective_threads for node in sample.nodes if node.pid == process.member.pid):
        return False
    evidence = Evidence("starting", None, sample.processes)
    if evidence.workers:
        return wait_in(process.main_frames) is Wait.REQUESTS
    return takes_requests(process, evidence)

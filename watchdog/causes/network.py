"""Causes between machines: addresses, interfaces, Ray and RDMA."""

from __future__ import annotations

import re

from stallwatch.watchdog.causes.cause import (
    ASK_NCCL,
    ONE_GPU,
    Cause,
    Match,
    confirmed,
    likely,
    names,
    possible,
    sentence,
)
from stallwatch.watchdog.causes.hosts import advertises_loopback, broken_path
from stallwatch.watchdog.causes.remedy import NO_RDMA, Remedy
from stallwatch.watchdog.evidence import Evidence
from stallwatch.watchdog.logs.story import Story
from stallwatch.watchdog.waits import Wait, waiting

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_PLACEMENT = "Waiting for creating a placement group"
_RAY_STATUS = "Run `ray status` and `ray list nodes`."
_NO_NODE_FITS = "No available node types can fulfill resource request"
_NO_SUCH_INTERFACE = ("Unable to find address for", "no socket interface found")
_REGISTRATION_FAILED = (
    "ibv_reg_mr ... failed ... Cannot allocate memory",
    "ibv_create_cq failed ... Cannot allocate memory",
    "ibv_create_qp failed ... Cannot allocate memory",
)


def spans_hosts(evidence: Evidence) -> bool:
    commands = " ".join(each.state.command for each in evidence.processes if each.state)
    if re.search(r"--nnodes[= ](?!1\b)\d", commands):
        return True
    master, world_size = evidence.variable("MASTER_ADDR") or "localhost", evidence.variable("WORLD_SIZE") or ""
    has_more_ranks = world_size.isdecimal() and int(world_size[:6]) > len(evidence.workers)
    return has_more_ranks and not re.match(r"localhost|127\.|::1", master)


def _gloo_on_loopback(evidence: Evidence, story: Story) -> Match | None:
    """A job on several hosts hangs in gloo's set-up, and a host's name resolves to loopback."""
    if evidence.sites:
        return advertises_loopback(evidence)
    resolved = evidence.host and evidence.host.name_resolves_to
    if (
        evidence.condition == "silent"
        and evidence.stage == "comm_init"
        and spans_hosts(evidence)
        and not evidence.variable("GLOO_SOCKET_IFNAME")
    ):
        return (
            Match("likely", [f"The host's name resolves to {resolved} (/etc/hosts)."])
            if str(resolved).startswith("127.")
            else None
        )
    return None


gloo_wrong_interface = Cause(
    "gloo-wrong-interface",
    "Gloo advertises the address that the host's name resolves to, which the other nodes can't reach.",
    [
        Remedy(
            "Set GLOO_SOCKET_IFNAME to the interface that reaches the others, on every node and before `ray start`."
        ),
        Remedy("Or make the host's name resolve to its real address in /etc/hosts."),
    ],
    ["firewall-or-route", "ifname-invalid"],
    note="The engines make gloo groups too, so NCCL's variable isn't enough. "
    "On one node the loopback warning is harmless.",
    stage="rendezvous",
    tells=[
        likely("connectFullMesh failed", "gloo ... connect ... Connection refused ... 127.0"),
        possible("Unable to resolve hostname to a (local) address", verdict="stalled"),
    ],
    inspect=_gloo_on_loopback,
    next_step="Run `getent hosts $(hostname)` on every node.",
    blames_speaker=False,
)


def unfit_interface_settings(evidence: Evidence) -> dict[str, str]:
    """Gloo needs every name in its list. NCCL takes prefixes, or whole names after `=`, and needs one to fit."""
    host = evidence.host
    present = (host.interfaces if host.addresses is None else list(host.addresses)) if host else None
    if not present:
        return {}
    gloo, nccl = map(evidence.variable, INTERFACE_VARIABLES)
    wrong = {"GLOO_SOCKET_IFNAME": gloo} if gloo and not set(gloo.split(",")) <= set(present) else {}
    if nccl and not nccl.startswith("^"):
        wanted = tuple(each.partition(":")[0] for each in nccl.lstrip("=").split(","))
        if not any(name in wanted if nccl.startswith("=") else name.startswith(wanted) for name in present):
            wrong["NCCL_SOCKET_IFNAME"] = nccl
    return wrong


def _absent_interface(evidence: Evidence, story: Story) -> Match | None:
    """GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME fits no usable interface in the job's network namespace."""
    host = evidence.host
    if not host or evidence.condition not in ("silent", "dead") or evidence.stage not in ("rendezvous", "comm_init"):
        return None
    wrong, present = unfit_interface_settings(evidence), list(host.addresses or host.interfaces or [])
    facts = [
        f"{name} is '{value}', and the usable interfaces are {', '.join(present[:12])}."
        for name, value in wrong.items()
    ]
    remedies = [Remedy("Name a real interface, or unset it. It is free.", " ".join(f"{name}=" for name in wrong))]
    return (
        Match("confirmed" if story.find(*_NO_SUCH_INTERFACE) else "possible", facts, remedies=remedies)
        if wrong
        else None
    )


ifname_invalid = Cause(
    "ifname-invalid",
    "A *_SOCKET_IFNAME variable names no interface of this host, holds an address, or uses NCCL's syntax for gloo.",
    [Remedy("Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to a name from `ip -br addr` on each node, or unset them.")],
    ["gloo-wrong-interface"],
    note="Names differ between nodes, so a copied `eth0` often fails. Gloo has no `^` for exclusion.",
    tells=[
        confirmed(*_NO_SUCH_INTERFACE),
        likely("is neither AF_INET(2) nor AF_INET6", "NET/Socket : no interface found"),
    ],
    inspect=_absent_interface,
    next_step="Run `stallwatch check` on each node with the job's variables. It tries each usable interface.",
)


def _unanswered(evidence: Evidence, wait: Wait) -> Match | None:
    stuck = [
        (rank, each) for rank in waiting(evidence, wait) for each in rank.sockets or [] if each.state == "connecting"
    ]
    facts = [f"{rank.name} gets no answer from {each.peer} (SYN_SENT)." for rank, each in stuck[:3]]
    return Match("likely", facts) if stuck else None


def _peer_unreachable(evidence: Evidence, story: Story) -> Match | None:
    """A rank in a collective has a connection that stays in SYN_SENT, or its data for another host is never taken."""
    if evidence.sites and evidence.stage != "rendezvous":
        return broken_path(evidence) or _unanswered(evidence, Wait.COLLECTIVE)
    return _unanswered(evidence, Wait.COLLECTIVE)


firewall_or_route = Cause(
    "firewall-or-route",
    "The rendezvous port is open, but NCCL's other ports are blocked, or it chose an interface that leads nowhere.",
    [
        Remedy("Set NCCL_SOCKET_IFNAME to the interface between the nodes. `^docker0` alone can let it pick loopback."),
        Remedy("Open the firewall or security group between the nodes, or use host networking."),
    ],
    ["p2p-broken", "gloo-wrong-interface"],
    note="A link-local or Docker-bridge address in the message points to the interface; "
    "a sensible one to the firewall.",
    stage="comm_init",
    tells=[
        likely(
            "socketPollConnect ... Connect",
            "socketStartConnect ... Connect",
            "connect to ... exceeded error retry count",
            "NCCL WARN ... No route to host",
            "could not connect to rank ... Open all TCP ports",
            unless=["Connection refused"],
        ),
        possible(
            "socketPollConnect ... Connect",
            "socketStartConnect ... Connect",
            "connect to ... exceeded error retry count",
        ),
        possible(
            *("NCCL ... unhandled system error", "NCCL ... remote process exited or there was a network error"),
            without=["NCCL WARN", "Last error"],
        ),
    ],
    inspect=_peer_unreachable,
    suspect_in=["comm_init"],
    cleared_by=[*ONE_GPU, "Connected all rings", "nRanks ... nNodes 1"],
    next_step=ASK_NCCL,
    blames_speaker=False,
)


def _store_unreachable(evidence: Evidence, story: Story) -> Match | None:
    """A rank at the rendezvous has a connection that stays in SYN_SENT."""
    return _unanswered(evidence, Wait.RENDEZVOUS)


wrong_host_ip = Cause(
    "wrong-host-ip",
    "The rendezvous address can't be reached, or every node claims the same one.",
    [
        Remedy(
            "Give each node its own reachable address in VLLM_HOST_IP, and all the right MASTER_ADDR. "
            "Unset a stray HOST_IP."
        ),
        Remedy("On a single node, use loopback.", vllm="VLLM_HOST_IP=127.0.0.1", sglang="SGLANG_HOST_IP=127.0.0.1"),
    ],
    ["missing-rank", "firewall-or-route", "hostname-unresolvable"],
    note="If rank 0 can't reach the store either, the address is wrong. One VLLM_HOST_IP for all nodes is a mistake.",
    stage="rendezvous",
    tells=[
        confirmed("Every node should have a unique IP address"),
        likely(
            "client socket has timed out after ... while trying to connect",
            "TCP client failed to connect/validate to host",
            "client socket has failed to connect to any network address",
            without=["gai error"],
        ),
    ],
    inspect=_store_unreachable,
    suspect_in=["rendezvous"],
    next_step="From each node, try the address and port in `distributed_init_method` with `nc -vz`.",
    blames_speaker=False,
)

hostname_unresolvable = Cause(
    "hostname-unresolvable",
    "The name of the rendezvous host doesn't resolve, and torch keeps retrying.",
    [Remedy("Use a numeric MASTER_ADDR, or add the name to /etc/hosts or DNS. It is free.")],
    ["wrong-host-ip"],
    note="The message says IPv6, but the fault is the name. `errno: 97` is another message, and harmless.",
    stage="rendezvous",
    verdict="stalled",
    tells=[likely("network addresses of ... cannot be retrieved (gai error", unless=["gai error: -9"])],
    next_step="Run `getent hosts NAME` on that node.",
    blames_speaker=False,
)

port_in_use = Cause(
    "port-in-use",
    "A port is taken: by an old process, or by another engine that chose the same one at the same moment.",
    [
        Remedy(
            "End the old process, which `ss -ltnp` names, "
            "or give each engine a different port range (VLLM_PORT, MASTER_PORT)."
        ),
        Remedy("Stagger the starts, or retry."),
    ],
    ["missing-rank"],
    note="If it is the rendezvous port, the HTTP `--port` changes nothing. NCCL's RAS port being taken is harmless.",
    stage="rendezvous",
    tells=[
        confirmed(
            "server socket has failed to listen on any local network address",
            "EADDRINUSE",
            "ZMQError: Address already in use",
            unless=["errno: 97"],
        ),
        likely("Errno 98 ... address already in use", "is in use ... another --port"),
    ],
    next_step="Run `ss -ltnp` to see who holds the port.",
    blames_speaker=False,
)


def _absent(evidence: Evidence, story: Story) -> Match | None:
    """Ranks wait at the rendezvous, and fewer are running than WORLD_SIZE says."""
    waiters = waiting(evidence, Wait.RENDEZVOUS)
    if not waiters:
        return None
    facts = [f"{names(waiters)} waits at the rendezvous (stack)."]
    absent = [
        each for each in evidence.workers if each.member.pid is None and not each.threads and evidence.source != "log"
    ]
    if absent:
        facts.append(f"WORLD_SIZE is {evidence.variable('WORLD_SIZE')}, and no process here is {names(absent)}.")
        return Match(
            "confirmed", facts, f"{sentence(names(absent))} never came to the rendezvous.", absent, stage="rendezvous"
        )
    everyone_waits = all(each in waiters for each in evidence.workers)
    return (
        Match("likely", facts, "Every rank here waits at the rendezvous for one that isn't here.")
        if everyone_waits
        else None
    )


missing_rank = Cause(
    "missing-rank",
    "A rank never came to the rendezvous: it died early, was never started, or went to another address.",
    [
        Remedy(
            "Read the absent rank's log, where the cause is. Check the node count (--nnodes), node rank and WORLD_SIZE."
        )
    ],
    ["wrong-host-ip", "rank-stuck-elsewhere"],
    note="A longer timeout only lengthens the wait.",
    stage="rendezvous",
    tells=[
        likely(
            "waiting for clients ... clients joined",
            "ranks has already checked in",
            "Timed out initializing process group in store based barrier",
        ),
        possible(
            "wait timeout after ... keys",
            "Timed out waiting ... for recv operation to complete",
            "RendezvousTimeoutError",
            "DistStoreError",
        ),
    ],
    inspect=_absent,
    suspect_in=["rendezvous"],
    cleared_by=ONE_GPU,
    next_step="Run `stallwatch diagnose` on every node, or give it all their logs.",
    is_symptom=True,
    blames_speaker=False,
)


def _ray_usage(story: Story) -> tuple[float, int] | None:
    """Free GPUs by `ray status`, and the number that the engine waits for."""
    waits = story.find(_PLACEMENT)
    usage = next(
        filter(None, (re.search(r"^\s*(\d+\.\d+)/(\d+\.\d+) GPU", each.message) for each in story.current)), None
    )
    return (float(usage[2]) - float(usage[1]), waits[-1].message.count("GPU")) if waits and usage else None


def _enough_gpus(evidence: Evidence, story: Story) -> Match | None:
    """The placement group waits though `ray status` shows enough free GPUs."""
    usage = _ray_usage(story)
    return (
        Match("likely", [f"Ray has {usage[0]:g} free GPUs, and {usage[1]} are asked for."])
        if usage and usage[0] >= usage[1] > 0
        else None
    )


def _too_few_gpus(evidence: Evidence, story: Story) -> Match | None:
    """`ray status`, or our engine's own count, shows fewer free GPUs or CPUs than the placement group asks for."""
    if evidence.condition in ("silent", "stopping") and (shortage := evidence.fact("ray_shortage")):
        return Match(
            "confirmed", ["The engine is waiting for its placement group."], f"Ray has too little room. {shortage}"
        )
    usage = _ray_usage(story)
    return (
        Match("likely", [f"Ray has {usage[0]:g} free GPUs, and {usage[1]} are asked for."])
        if usage and usage[0] < usage[1]
        else None
    )


ray_node_ip_mismatch = Cause(
    "ray-node-ip-mismatch",
    "The engine asks Ray for a node by an address under which Ray doesn't know it.",
    [Remedy("On each node, give VLLM_HOST_IP and `ray start --node-ip-address` the same value. Ray must restart.")],
    ["ray-insufficient-gpus"],
    note="Workers that Ray has started already don't get variables from the `vllm serve` line.",
    stage="spawn",
    verdict="stalled",
    tells=[likely(f"{_NO_NODE_FITS} ... node"), possible(f"{_PLACEMENT} ... node")],
    inspect=_enough_gpus,
    next_step=_RAY_STATUS,
)

ray_insufficient_gpus = Cause(
    "ray-insufficient-gpus",
    "Ray has fewer free GPUs than the engine wants: a node didn't join, a GPU wasn't detected, or it is reserved.",
    [
        Remedy("Join the missing node, or correct `ray start --num-gpus`, until `ray status` shows them all."),
        Remedy("Lower the parallel size."),
        Remedy("On one node, do without Ray.", vllm="--distributed-executor-backend mp"),
    ],
    ["ray-node-ip-mismatch"],
    note="The waiting line always mentions VLLM_HOST_IP, whether or not that matters.",
    stage="spawn",
    verdict="stalled",
    tells=[
        likely(
            "number of required GPUs exceeds the total number of available",
            "Ray does not allocate any GPUs on the driver node",
            "Current node has no GPU available",
        ),
        possible(_PLACEMENT, _NO_NODE_FITS, "pending placement groups"),
    ],
    inspect=_too_few_gpus,
    next_step=_RAY_STATUS,
)


def _low_memlock(evidence: Evidence, story: Story) -> Match | None:
    """Registering memory failed, and the process's limit on locked memory is finite."""
    limits = [limit for each in evidence.processes if each.state and (limit := each.state.limits.get("locked memory"))]
    failed = story.find(*_REGISTRATION_FAILED)
    facts = (
        [f"The log says {failed[0].quote}.", f"Locked memory is limited to {limits[0]} bytes."]
        if failed and limits
        else []
    )
    return Match("confirmed", facts) if facts else None


ib_memlock = Cause(
    "ib-memlock",
    "RDMA must pin memory, and the limit on locked memory is too low.",
    [
        Remedy(
            "Lift it: `--ulimit memlock=-1` in Docker, `LimitMEMLOCK=infinity` for the daemon, "
            "or `ulimit -l unlimited`."
        )
    ],
    ["rdma-path-broken"],
    note="A container takes the limit from its daemon, not your shell. "
    "The same message has also come with no limit set.",
    stage="comm_init",
    tells=[confirmed("Please set max locked memory"), likely(*_REGISTRATION_FAILED, "RLIMIT_MEMLOCK is ... bytes")],
    inspect=_low_memlock,
    next_step="Run `ulimit -l` or `stallwatch check` in the container.",
)

rdma_path_broken = Cause(
    "rdma-path-broken",
    "TCP works, but RDMA packets get no answer: a wrong GID, NICs on separate rails, or unequal MTUs.",
    [
        Remedy(
            "If the NICs are on separate rails, keep traffic on its own. NCCL_IB_HCA picks the NICs.",
            "NCCL_CROSS_NIC=0",
        ),
        Remedy("Match the MTUs. Leave NCCL_IB_GID_INDEX unset on new NCCL; on old, pick the RoCE v2 GID."),
        NO_RDMA,
    ],
    ["firewall-or-route", "worker-crashed"],
    note="A peer that has died gives the same completion error.",
    stage="comm_init",
    tells=[
        likely(
            "Got completion with error",
            "Got completion from peer",
            "IBV_WC_RETRY_EXC_ERR",
            "Call to ibv_modify_qp failed",
        )
    ],
    next_step="Start it once with `NCCL_IB_DISABLE=1`, or run `ib_write_bw` between the two nodes.",
    blames_speaker=False,
)

nvshmem_ibgda = Cause(
    "nvshmem-ibgda",
    "DeepEP's NVSHMEM can't set up IBGDA, which has needs of its own. NCCL's tests pass all the same.",
    [
        Remedy("Give the container /dev/infiniband and load `nvidia_peermem`. `--privileged` is for a test only."),
        Remedy("Rebuild NVSHMEM for this driver, with IBGDA."),
    ],
    ["rdma-path-broken"],
    tells=[
        likely(
            "cannot allocate mlx5dv_devx_uar",
            "init failed for transport: IBGDA",
            "neither nv_peer_mem, or nvidia_peermem detected",
            "create DCT share err",
        )
    ],
    next_step="Start it once in a privileged container.",
    blames_speaker=False,
)

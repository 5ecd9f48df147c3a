"""Starts the ranks in a Ray cluster, and tells the watchdog where they are."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import secrets
from collections import Counter
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from stallwatch.engine.config import EngineConfig
from stallwatch.engine.errors import EngineCrashed, SetupError
from stallwatch.engine.executor.ray_actor import Address, RayRankActor, connect_to_rank
from stallwatch.engine.executor.ray_cluster import ray_session, reserved
from stallwatch.engine.worker.messages import Channel, RankPlacement
from stallwatch.watchdog import heartbeat

_FORWARDED = re.compile(r"(NCCL|GLOO|TORCH|PYTORCH|TRITON|HF)_|OMP_NUM_THREADS$|(?i:(https?|all|no)_proxy$)")
_POLL_S = 0.2
_ANSWER_S = 1


@dataclass(frozen=True)
class _ActorInfo:
    actor: Any
    node: str
    host_name: str
    address: Address
    gpus: list[str]
    version: str


@dataclass
class RayRank:
    """See `Rank`."""

    rank: int
    name: str
    channel: Channel
    placement: RankPlacement
    ray: Any
    actor: Any

    def exit_code(self, timeout_s: float) -> int | None:
        if self.channel.connection.closed:
            return None
        with contextlib.suppress(self.ray.exceptions.RayError):
            code: int | None = self.ray.get(self.actor.exit_code.remote(timeout_s), timeout=timeout_s + _ANSWER_S)
            return code
        return None

    def kill(self) -> None:
        """Giving up the placement group ends its actor, and the kernel ends the rank with that."""
        self.channel.connection.close()


def launch_on_ray(config: EngineConfig, cleanup: contextlib.ExitStack) -> list[RayRank]:
    ray = cleanup.enter_context(ray_session(config.tensor_parallel_size))
    group, resource = cleanup.enter_context(reserved(ray, config))
    secret = secrets.token_hex(32)
    with heartbeat.stage("spawn") as spawning:
        infos = _create_actors(ray, group, resource, secret, spawning)
        hosts = [list(on_one) for _, on_one in itertools.groupby(infos, lambda info: info.node)]
        agents = [(0, "")] * len(hosts)
        if heartbeat.watchdog_pid() is not None:
            agents = _results(ray, [host[0].actor.start_agent.remote() for host in hosts], spawning)
        starts: list[Any] = []
        placements = []
        for host, (_, heartbeats) in zip(hosts, agents, strict=True):
            # A rank sees all of the job's GPUs on its host, or NCCL could use no peer-to-peer.
            gpus = ",".join(gpu for info in host for gpu in info.gpus)
            environment = {"CUDA_VISIBLE_DEVICES": gpus, heartbeat.ADDRESS_VARIABLE: heartbeats}
            for local_rank, info in enumerate(host):
                followers = [] if starts else [each.address for each in infos[1:]]
                starts.append(info.actor.start_rank.remote(len(starts), environment, followers))
                placements.append(RankPlacement(local_rank, len(host), infos[0].address[0] if len(hosts) > 1 else None))
        channels = [
            Channel(connect_to_rank(info.address, rank, secret, b"API server")) for rank, info in enumerate(infos)
        ]
        pids = _results(ray, starts, spawning)
        names = _host_names(hosts)
        addresses = [
            {"name": names[host[0].node], "address": host[0].address[0], "port": port, "num_ranks": len(host)}
            for host, (port, _) in zip(hosts, agents, strict=True)
        ]
        heartbeat.describe(agents=addresses, rank_pids=pids, secret=secret)
    return [
        RayRank(rank, f"Rank {rank} (pid {pid} on {names[info.node]})", channel, placement, ray, info.actor)
        for rank, (info, pid, channel, placement) in enumerate(zip(infos, pids, channels, placements, strict=True))
    ]


def _create_actors(ray: Any, group: Any, resource: str, secret: str, spawning: heartbeat.Stage) -> list[_ActorInfo]:
    """In rank order: host by host, the API server's first."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    settings = {name: value for name, value in os.environ.items() if _FORWARDED.match(name)}
    actor = ray.remote(num_cpus=int(resource == "CPU"), num_gpus=int(resource == "GPU"))(RayRankActor)
    actors = [
        actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(secret, settings)
        for index in range(group.bundle_count)
    ]
    located = _results(ray, [actor.locate.remote() for actor in actors], spawning)
    infos = [_ActorInfo(actor, *where) for actor, where in zip(actors, located, strict=True)]
    own_version, own_node = version("stallwatch"), ray.get_runtime_context().get_node_id()
    if odd := next((info for info in infos if info.version != own_version), None):
        raise SetupError(f"{odd.host_name} has stallwatch {odd.version}. Install {own_version} there, as here.")
    return sorted(infos, key=lambda info: (info.node != own_node, info.host_name, info.node, info.gpus))


def _host_names(hosts: list[list[_ActorInfo]]) -> dict[str, str]:
    """By node. Containers may share a name."""
    firsts = [host[0] for host in hosts]
    counts = Counter(first.host_name for first in firsts)
    return {each.node: each.host_name + f"-{each.node[:6]}" * (counts[each.host_name] > 1) for each in firsts}


def _results(ray: Any, calls: list[Any], progress: heartbeat.Stage) -> list[Any]:
    """The first error ends the wait."""
    pending = calls
    try:
        while pending:
            done, pending = ray.wait(pending, timeout=_POLL_S)
            if ray.get(done):
                progress.advance(0)
        return list(ray.get(calls))
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), EngineCrashed):
            raise cause from None
        last_line = str(error).strip().rpartition("\n")[2]
        raise EngineCrashed(
            f"Ray could not start a rank ({last_line}). Check that each host is up and has stallwatch[engine].",
            traceback=f"{error}\n",
        ) from None

"""Which engine a job is, and which of its processes is which rank."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stallwatch.probes.tree import Node
from stallwatch.watchdog.logs.prefixes import rank_in_name
from stallwatch.watchdog.model.progress import Member

_ENGINES = {
    "stallwatch": r"stallwatch(\.cli)? serve| -m stallwatch\.engine",
    "aphrodite": r"APHRODITE::|(^|[/ ])aphrodite[ .]",
    "sglang": r"sglang::|(^|[/ ])sglang[ .]",
    "tgi": r"text-generation-(launcher|server)",
    "tensorrt-llm": r"trtllm-",
    "vllm": r"VLLM::|(^|[/ ])vllm[ .]",
}
_WATCHDOG = r"stallwatch(\.cli)? (watch |serve .*--watch)|stallwatch\.(probes|watchdog\.collect)|/watch/relay\.py"
_ROLES = {
    "worker": r"Worker|sglang::scheduler|stallwatch-r\d",
    "engine core": r"EngineCore|EngineCor$",
    "api server": r"(?i:APIServer)",
    "helper": rf"multiprocessing\.resource_tracker|compile_worker|{_WATCHDOG}"
    r"|^ray::(Berth|DashboardAgent|RuntimeEnvAgent|IDLE)|/ray/(_private|autoscaler|dashboard)/",
}
_BEFORE_THE_PROGRAM = re.compile(r"env|uv|run|python[\d.]*|-[A-Za-z]|\w+=.*")
_TORCHRUN = re.compile(r"(^|[/ ])(torchrun|torch\.distributed\.(run|launch))( |$)")
_MAX_WORLD_SIZE = 64  # beyond this, absent ranks are on other hosts


def engine_of(nodes: list[Node]) -> str | None:
    return next((name for name, mark in _ENGINES.items() if any(re.search(mark, node.command) for node in nodes)), None)


def engine_started_by(command: Sequence[str]) -> str | None:
    """Only if it is the engine's own command, which takes the engine's flags."""
    words = list(itertools.dropwhile(_BEFORE_THE_PROGRAM.fullmatch, map(_without_folder, command)))
    program = f"{words[0]} {''.join(words[1:2])}" if words and not words[0].endswith((".py", ".sh")) else ""
    return next((name for name, mark in _ENGINES.items() if re.match(mark, program)), None)


def _without_folder(word: str) -> str:
    return word if "=" in word else word.rpartition("/")[2]


def is_a_watchdog(node: Node) -> bool:
    """Or one of its aides. What they read, they read about the job."""
    return node.is_python and bool(re.search(_WATCHDOG, node.command))


def role_in_title(title: str) -> str | None:
    return next((role for role, mark in _ROLES.items() if re.search(mark, title)), None)


def identify(nodes: list[Node], logged_ranks: Mapping[int, int] | None = None) -> list[Member]:
    """A worker whose rank nothing tells keeps None, unless it is the only one left."""
    by_pid = {node.pid: node for node in nodes}
    members = [_identify(node, by_pid, (logged_ranks or {}).get(node.pid)) for node in nodes]
    taken = {member.rank for member in members}
    nameless = [member for member in members if member.role == "worker"]
    world_size = local_world_size(nodes) or len(taken - {None}) + len(nameless)
    vacant = [rank for rank in range(world_size) if rank not in taken]
    title = by_pid[nameless[0].pid or 0].command if len(nameless) == len(vacant) == 1 else None
    # A lone child of multiprocessing may as well be an engine core that has no title yet. Ray's may be any rank.
    if title is not None and (world_size > 1 or "::" in title) and not title.startswith("ray::"):
        members[members.index(nameless[0])] = replace(nameless[0], role="rank", rank=vacant[0])
    return members


def local_world_size(nodes: list[Node]) -> int | None:
    """How many ranks the job has, if all of them are meant to be on this host."""
    for environment in (node.environment for node in nodes if "RANK" in node.environment):
        size = environment.get("WORLD_SIZE", "")
        on_loopback = re.fullmatch(r"localhost|127\.[\d.]+|::1", environment.get("MASTER_ADDR", ""))
        if (
            size.isdecimal()
            and int(size) <= _MAX_WORLD_SIZE
            and (on_loopback or environment.get("LOCAL_WORLD_SIZE") == size)
        ):
            return int(size)
    return None


def _identify(node: Node, by_pid: dict[int, Node], logged_rank: int | None) -> Member:
    if is_a_watchdog(node):
        return Member(node.pid, "helper")
    is_titled = "::" in node.command[:20] or not node.command  # a zombie has only its name left
    title = (node.command or node.name) if is_titled else node.name
    role = role_in_title(title) or ("helper" if role_in_title(node.command) == "helper" else None)
    own_name = re.fullmatch(r"stallwatch-r(\d+)", node.name)
    rank = int(own_name[1]) if own_name else rank_in_name(title) if role == "worker" else None
    if rank is None and role != "helper":
        rank = _rank_in_environment(node, by_pid)
    if rank is None and role in (None, "worker"):  # an engine core logs as rank 0 when it is its own worker
        rank = logged_rank
    if rank is not None:
        return Member(node.pid, "rank", rank)
    if (
        role is None
        and node.has_collective_threads
        and not any(each.parent_pid == node.pid for each in by_pid.values() if each.has_collective_threads)
    ):
        role = None if _TORCHRUN.search(node.command) else "worker"
    if role is None and node.is_python and "--multiprocessing-fork" in node.command:
        role = "worker"
    return Member(node.pid, role or ("process" if node.is_python else "helper"))


def _rank_in_environment(node: Node, by_pid: dict[int, Node]) -> int | None:
    """A rank's own children, such as data loaders, inherit its RANK. So does a launcher in a pod that sets one."""
    rank, parent = node.environment.get("RANK", ""), by_pid.get(node.parent_pid or 0)
    inherited = parent is not None and _may_be_a_rank(parent) and parent.environment.get("RANK") == rank
    return int(rank) if rank.isdecimal() and len(rank) < 9 and _may_be_a_rank(node) and not inherited else None


def _may_be_a_rank(node: Node) -> bool:
    return node.is_python and not _TORCHRUN.search(node.command)

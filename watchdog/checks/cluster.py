"""This host's place among several: from the options, or else from torchrun's or Slurm's variables."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from stallwatch.watchdog.model.options import OptionError

_DEFAULT_PORT = 29500
_MAX_NODES = 1024
_NUM_NODES = ("GROUP_WORLD_SIZE", "NNODES", "SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_NODE_RANK = ("GROUP_RANK", "NODE_RANK", "SLURM_NODEID")


@dataclass(frozen=True)
class Cluster:
    num_nodes: int
    node: int
    address: str
    port: int
    has_store: bool = False
    """torchrun's agent already keeps one at that address."""


def find_cluster(
    num_nodes: int | None, node: int | None, address: str | None, port: int | None, environment: Mapping[str, str]
) -> Cluster | None:
    """None for a single host."""

    def number(given: int | None, *names: str) -> int | None:
        name = next((name for name in names if environment.get(name)), None)
        if given is not None or name is None:
            return given
        if not re.fullmatch(r"[0-9]{1,9}", environment[name]):
            raise OptionError(f"{name} is {environment[name]!r}. Set it to a number, or give the option instead.")
        return int(environment[name])

    num_nodes = number(num_nodes, *_NUM_NODES)
    if num_nodes is None and (node, address, port) != (None, None, None):
        raise OptionError("Say how many hosts there are, with --nnodes.")
    if num_nodes is None or (num_nodes == 1 and not node):
        return None
    if not 1 <= num_nodes <= _MAX_NODES:
        raise OptionError(f"--nnodes is {num_nodes}. Use 1 to {_MAX_NODES}.")
    if node is None and ((number(None, "LOCAL_WORLD_SIZE") or 1) > 1 or number(None, "SLURM_LOCALID")):
        raise OptionError("Start one check on each host: `--nproc-per-node 1`, or `--ntasks-per-node 1` in Slurm.")
    node = number(node, *_NODE_RANK)
    if node is None or not 0 <= node < num_nodes:
        raise OptionError(f"Give each host its own --node-rank, from 0 to {num_nodes - 1}.")
    node_list = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_JOB_NODELIST") or ""
    address = address or environment.get("MASTER_ADDR") or _first_in(node_list)
    if not re.fullmatch(r"[\w.:%-]{1,253}", address, re.ASCII):
        raise OptionError("Give --master-addr a name or address of node 0 that all hosts can reach.")
    port = number(port, "MASTER_PORT")
    if port is not None and not 1 <= port <= 65535:
        raise OptionError(f"--master-port is {port}. Use 1 to 65535, and the same on all hosts.")
    has_store = environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and str(port) == environment.get(
        "MASTER_PORT"
    )
    return Cluster(num_nodes, node, address, port or _DEFAULT_PORT, has_store)


def _first_in(node_list: str) -> str:
    """Slurm writes `gpu[07-09,12],other`."""
    return re.sub(r"\[(\d{1,9})[^\[\]]*\]", r"\1", node_list).partition(",")[0]

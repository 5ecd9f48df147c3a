"""The ranks' collectives: NCCL on GPUs and gloo on the CPU, or a custom all-reduce where there is one."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._C._distributed_c10d import Store

from stallwatch.engine.errors import EngineError
from stallwatch.engine.kernels.custom_all_reduce import symmetric_memory
from stallwatch.engine.kernels.custom_all_reduce.agreement import Unavailable, on_all_ranks
from stallwatch.engine.kernels.custom_all_reduce.shared_memory import SharedMemory
from stallwatch.engine.kernels.custom_all_reduce.symmetric_memory import SymmetricMemory
from stallwatch.engine.model_config.sharding import even_part
from stallwatch.watchdog import heartbeat
from stallwatch.watchdog.engine_hooks import collectives, recorder

LOOPBACK = "127.0.0.1"

logger = logging.getLogger(__name__)
custom: SharedMemory | SymmetricMemory | None = None
"""Like torch's default group, it belongs to the process: a model is built before the ranks connect."""


class Group:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size

    def sum(self, partial: Tensor) -> Tensor:
        """The result may or may not take the place of `partial`."""
        if self.size == 1:
            return partial
        if custom and custom.takes(partial):
            return custom.sum(partial)
        dist.all_reduce(partial)
        return partial

    def join_columns(self, columns: Tensor, total: int) -> Tensor:
        """Each rank has its `even_part` of `total` columns; all get the whole."""
        if self.size == 1:
            return columns
        widths = [len(even_part(total, rank, self.size)) for rank in range(self.size)]
        padded = F.pad(columns, (0, max(widths) - columns.shape[1]))
        if isinstance(custom, SharedMemory) and custom.takes(padded):
            gathered = list(custom.all_gather(padded))
        else:
            gathered = [torch.empty_like(padded) for _ in widths]
            dist.all_gather(gathered, padded)
        return torch.cat([part[:, :width] for part, width in zip(gathered, widths, strict=True)], dim=1)


def connect(store: Store, rank: int, size: int, device: torch.device, tries_custom: bool = False) -> Group:
    """`tries_custom` is for ranks that share a host, and must be the same on all of them."""
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        device_id=device if on_gpu else None,
    )
    recorder.start(dist.group.WORLD)
    if recorder.current and on_gpu:
        collectives.follow_graphs(torch.cuda.graphs)
    if not on_gpu:
        _keep_gloo_from_preempting()
    group = Group(rank, size)
    if not _sums_rightly(group, device):
        raise EngineError(
            "The first all-reduce gave a wrong result, so data between the ranks is being corrupted. "
            "Try NCCL_P2P_DISABLE=1, and check the host's ACS and IOMMU settings."
        )
    if tries_custom and (not on_gpu or symmetric_memory.is_asked_for()):
        _use_custom(group, device)
    return group


def _sums_rightly(group: Group, device: torch.device) -> bool:
    """Connections are made lazily and drivers drop writes, so only a checked result proves a group."""
    pattern = torch.arange(1024, dtype=torch.float32, device=device)
    return torch.equal(group.sum(pattern * (group.rank + 1)), pattern * (group.size * (group.size + 1) // 2))


def _use_custom(group: Group, device: torch.device) -> None:
    global custom
    on_gpu = device.type == "cuda"
    try:
        custom = SymmetricMemory(device) if on_gpu else SharedMemory()
        with on_all_ranks():
            if not _sums_rightly(group, device):
                raise EngineError("its first result was wrong")
    except Unavailable as reason:
        custom = None
        if group.rank == 0:
            kind, backend = ("Symmetric", "NCCL") if on_gpu else ("Shared", "gloo")
            logger.warning("%s memory can't be used (%s), so all-reduces go through %s.", kind, reason, backend)


def _keep_gloo_from_preempting() -> None:
    """With every core busy, gloo's socket thread preempts the holder of a lock and then spins on it.

    A batch thread doesn't preempt on waking. On 2 cores that makes a small all-reduce 3 times as fast.
    """
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def apply_default_settings(rank: int, ras_port: int, shares_gpu: bool, spans_hosts: bool = False) -> None:
    """Keep one host's traffic on loopback, wherever the user hasn't chosen otherwise."""
    defaults = {} if spans_hosts else {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    defaults["NCCL_RAS_ADDR"] = f"{LOOPBACK}:{ras_port}"  # the fixed default port would mix up two servers
    if shares_gpu:  # NCCL refuses two ranks on one GPU unless they seem to be on different hosts
        defaults["NCCL_HOSTID"] = f"stallwatch-rank-{rank}"
    chosen = os.environ.keys() | _names_in_nccl_conf_files()
    added = {name: value for name, value in defaults.items() if name not in chosen}
    os.environ.update(added)
    heartbeat.add_facts(**{f"env:{name}": value for name, value in added.items()})


def _names_in_nccl_conf_files() -> set[str]:
    """A variable would override these."""
    user_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    paths = [Path(name) for name in (user_file, "/etc/nccl.conf") if os.access(name, os.R_OK)]
    return {line.partition("=")[0] for path in paths for line in path.read_text(errors="replace").splitlines()}

"""The kinds of trial."""

from __future__ import annotations

import socket
from collections.abc import Sequence

from stallwatch.watchdog.trials.trial import Trial

START_METHODS = ("spawn", "forkserver", "fork")
CUDA = Trial("cuda", "gpus.compute", ["cuda"], [{}])
GPU_PAIRS = Trial("gpu-pairs", "gpus.copy_between_pairs", ["gpu-pairs"], [{}])


def group_trial(
    num_ranks: int, num_gpus: int, first_rank: int = 0, world_size: int | None = None, store: Sequence[object] = ()
) -> Trial:
    """Without GPUs it runs on the CPU. Across hosts, `store` is a TCPStore's address, its port and a prefix."""
    device, ranks = "cuda" if num_gpus else "cpu", range(first_rank, first_rank + num_ranks)
    common = {"world_size": world_size or num_ranks, "device": device, "is_eager": False, "store": store}
    # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
    apart = [{"NCCL_HOSTID": f"{socket.gethostname()}-rank-{rank}"} for rank in ranks]
    return Trial(
        "collectives",
        "group.join",
        ["rendezvous", "collectives", *["cuda-graph"] * bool(num_gpus)],
        [{**common, "rank": rank, "local_rank": rank - first_rank} for rank in ranks],
        apart if num_ranks > num_gpus > 0 else (),
    )


def worker_trial(start_method: str, device: str, parent_uses: str | None = None) -> Trial:
    name = f"start-{start_method}"
    params = {"step": name, "start_method": start_method, "device": device, "parent_uses": parent_uses}
    return Trial(name, "workers.start", [name], [params])


def hub_trial(repo: str) -> Trial:
    return Trial("hub", "hub.fetch", ["hub"], [{"repo": repo}])

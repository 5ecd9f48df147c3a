"""One rank of a process group: rendezvous, collectives with checked results, and one inside a CUDA graph."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from .gpus import require_equal, uuid_of
from .reporting import Params, Reporter
from .store_relay import NO_TIMEOUT

if TYPE_CHECKING:
    import torch

_TIMED_ROUNDS = 5
# NCCL picks its protocol and algorithm by size, so a small one can work where a large one doesn't.
_SIZES = {"cpu": (1 << 10, 1 << 20), "cuda": (1 << 10, 1 << 18, 1 << 24)}


def join(params: Params, reporter: Reporter) -> None:
    reporter.require("torch")
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    rank, size = params["rank"], params["world_size"]
    with reporter.step("rendezvous", "rendezvous"):  # over gloo also for GPUs, as the engines need both
        dist.init_process_group("gloo", store=_store(params), rank=rank, world_size=size, timeout=NO_TIMEOUT)
        dist.all_reduce(torch.zeros(1))  # a barrier might choose a GPU
    with reporter.step("collectives", "comm_init") as result:
        device, group = torch.device("cpu"), None
        if params["device"] == "cuda":
            device = torch.device("cuda", params["local_rank"] % torch.cuda.device_count())
            torch.cuda.set_device(device)
            reporter.send(facts={"backend": "nccl", "gpu_uuid": uuid_of(device.index)})
            group = dist.new_group(backend="nccl", timeout=NO_TIMEOUT)
        collectives = _Collectives(rank, size, device, group)
        for num_values in _SIZES[device.type]:
            collectives.check(num_values)
            reporter.send()
        if size > 1:
            result["gb_per_s"] = collectives.bus_bandwidth(_SIZES[device.type][-1], reporter)
    if device.type == "cuda":
        with reporter.step("cuda-graph", "graph_capture"):
            collectives.check_replays(params["is_eager"])


def _store(params: Params) -> Any:
    """On one host a file, because torch's TCPStore asks DNS for the name of even a loopback address."""
    import torch.distributed as dist

    if params["store"]:
        address, port, prefix = params["store"]
        return dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=NO_TIMEOUT))  # type: ignore[attr-defined]
    return dist.FileStore(f"{params['folder']}/store", params["world_size"])  # type: ignore[attr-defined]


class _Collectives:
    def __init__(self, rank: int, size: int, device: torch.device, group: Any) -> None:
        self._rank, self._size, self._device, self._group = rank, size, device, group

    def check(self, num_values: int) -> None:
        import torch
        import torch.distributed as dist

        total = self._values(self._rank, num_values)
        dist.all_reduce(total, group=self._group)
        self._finish()
        require_equal(total, self._sum(num_values), "An all-reduce")
        part_size = max(num_values // self._size, 1)
        parts = [torch.zeros(part_size, device=self._device) for _ in range(self._size)]
        dist.all_gather(parts, self._values(self._rank, part_size), group=self._group)
        self._finish()
        for rank, part in enumerate(parts):
            require_equal(part, self._values(rank, part_size), f"An all-gather from rank {rank}")
        sent = self._values(self._rank, num_values)
        dist.broadcast(sent, self._size - 1, group=self._group)
        self._finish()
        require_equal(sent, self._values(self._size - 1, num_values), "A broadcast")

    def bus_bandwidth(self, num_values: int, reporter: Reporter) -> float:
        """In GB/s. An all-reduce sends 2(n-1)/n times its size over each rank's link."""
        import torch.distributed as dist

        values, times = self._values(self._rank, num_values).zero_(), []
        for _ in range(_TIMED_ROUNDS):
            self._finish()
            began = time.perf_counter()
            dist.all_reduce(values, group=self._group)
            self._finish()
            times.append(time.perf_counter() - began)
            reporter.send()
        num_bytes = num_values * values.element_size()
        return num_bytes * 2 * (self._size - 1) / self._size / sorted(times)[len(times) // 2] / 1e9

    def check_replays(self, is_eager: bool) -> None:
        import torch
        import torch.distributed as dist

        values = self._values(self._rank, 1 << 14)
        total = torch.zeros_like(values)

        def add_up() -> None:
            dist.all_reduce(total.copy_(values), group=self._group)

        add_up()  # NCCL connects on the first use of each algorithm, which shouldn't fall into a capture
        self._finish()
        graph = None if is_eager else torch.cuda.CUDAGraph()
        if graph:
            # NCCL's watchdog thread queries events meanwhile, which the default mode takes for an error.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                add_up()
        for factor in (2, 3, 4):  # new input each time, so that a replay which does nothing shows
            values.copy_(self._values(self._rank, len(values)) * factor)
            (graph.replay if graph else add_up)()
            self._finish()
            require_equal(total, self._sum(len(values)) * factor, "An all-reduce in a CUDA graph")

    def _values(self, rank: int, count: int) -> torch.Tensor:
        """Small whole numbers, which add up exactly in any order."""
        import torch

        return (torch.arange(count, device=self._device) % 251 + rank + 1).float()

    def _sum(self, count: int) -> torch.Tensor:
        return self._values(0, count) * self._size + sum(range(self._size))

    def _finish(self) -> None:
        """A hang then shows in the stack as a wait for the GPU, not as whichever operator came next."""
        import torch

        if self._device.type == "cuda":
            torch.cuda.synchronize()

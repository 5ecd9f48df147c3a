"""Ranks that use a custom all-reduce. As a script, one of them: `RANK SIZE FOLDER SCENARIO`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stallwatch.engine import distributed
from stallwatch.engine.errors import EngineError
from stallwatch.engine.kernels.cpu.graph import CpuGraph
from stallwatch.engine.kernels.custom_all_reduce.shared_memory import SharedMemory
from stallwatch.engine.kernels.custom_all_reduce.symmetric_memory import SymmetricMemory
from stallwatch.engine.model_config.sharding import even_part
from stallwatch.engine.worker.cuda_graphs import CudaCapture


def run_ranks(size, folder, scenario, environments=()):
    """Return each rank's stderr, once all have passed the scenario."""
    ranks = []
    try:
        for rank in range(size):
            command = [sys.executable, "-m", __name__, str(rank), str(size), folder, scenario.__name__]
            own = environments[rank] if environments else {}
            env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **own}
            with (folder / f"{rank}.log").open("w") as log:
                ranks.append(subprocess.Popen(command, cwd=Path(__file__).parents[1], env=env, stderr=log))
        statuses = [rank.wait(120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
        logs = [(folder / f"{rank}.log").read_text() for rank in range(len(ranks))]
        print(*logs)
    assert statuses == [0] * size
    return logs


def _parts(group, shape, seed, dtype=torch.float32):
    return torch.randn(group.size, *shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def through_shared_memory(connect):
    group = connect("cpu")
    assert isinstance(distributed.custom, SharedMemory)
    for seed, shape in enumerate([(1, 1), (3, 50), (3, 100_003), *[(2, 9)] * 300]):  # one takes several rounds
        parts = _parts(group, shape, seed)
        assert torch.equal(group.sum(parts[group.rank].clone()), sum(parts))
    whole = _parts(group, (2, 300_001), 0)[0]
    own = even_part(whole.shape[1], group.rank, group.size)
    assert torch.equal(group.join_columns(whole[:, own.start : own.stop], whole.shape[1]), whole)
    assert group.sum(torch.ones(3, dtype=torch.bfloat16)).tolist() == [group.size] * 3

    inputs = torch.zeros(2, 9)
    graph = CpuGraph(lambda: group.sum(inputs * 2) + 1)
    inputs.copy_((parts := _parts(group, (2, 9), 1))[group.rank])
    assert torch.equal(graph.replay(), sum(parts * 2) + 1)

    with pytest.raises(EngineError, match="another size"):
        group.sum(torch.ones(4 + group.rank))
    impatient = SharedMemory(timeout_s=1)
    if group.rank == 0:
        with pytest.raises(EngineError, match="Timed out after 1 s waiting for rank 1"):
            impatient.sum(torch.ones(4))


def through_gloo(connect):
    assert connect("cpu").sum(torch.ones(1)) == 2 and distributed.custom is None


def through_symmetric_memory(connect):
    group = connect("cuda")
    assert isinstance(distributed.custom, SymmetricMemory)
    cases = [((1, 64), torch.bfloat16, True), ((4, 48), torch.float32, True), ((32, 4096), torch.bfloat16, True)]
    cases += [((33, 4096), torch.bfloat16, False), ((1, 64), torch.float16, False), ((1, 3), torch.bfloat16, False)]
    for shape, dtype, is_taken in cases:
        inputs = torch.zeros(shape, dtype=dtype, device="cuda")
        assert distributed.custom.takes(inputs) == is_taken
        replay = CudaCapture()(lambda inputs=inputs: group.sum(group.sum(inputs * 1) / 2))
        for seed in range(3):
            inputs.copy_((parts := _parts(group, shape, seed, dtype))[group.rank])
            torch.testing.assert_close(replay().cpu(), sum(parts))
            torch.testing.assert_close(group.sum(inputs).cpu(), sum(parts))


def through_nccl(connect):
    assert connect("cuda").sum(torch.ones(4, device="cuda")).tolist() == [2] * 4 and distributed.custom is None


def _main(rank, size, folder, scenario):
    def connect(kind):
        device = torch.device(kind, rank % torch.cuda.device_count()) if kind == "cuda" else torch.device(kind)
        if kind == "cuda":
            torch.cuda.set_device(device)
        return distributed.connect(dist.FileStore(f"{folder}/store", size), rank, size, device, tries_custom=True)

    torch.set_num_threads(1)
    with torch.inference_mode():
        globals()[scenario](connect)
    dist.all_gather_object([None] * size, None)
    os._exit(0)  # NCCL's teardown may wait for the graphs


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
